"""Exporters and Prometheus servers, for the monitor's tests and benchmarks."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, Sequence

from harness import Build, Host, Machine, Process, need, wait_until
from harness.sysfs import mlx5_tree

HERE = Path(__file__).parent
TRACED_METRICS = "verbena_(traced|job|peer_read)_"


class Metrics:
    """An exporter's text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)]

    def values(self, name: str, **labels: str) -> list[float]:
        return [value for found, has, value in self.samples
                if found == f"verbena_{name}" and labels.items() <= has.items()]

    def sum(self, name: str, **labels: str) -> float:
        return sum(self.values(name, **labels))


def output(host: Machine, command: Sequence[object], root: bool = False) -> str:
    """Runs a command that a test may repeat many times."""
    process = host.run(command, root=root)
    host.processes.remove(process)
    process.stop()
    return process.stdout


def verbena_json(host: Host, *arguments: object, root: bool = False) -> Any:
    return json.loads(output(host, ["verbena", *arguments, "--json"], root))


def get(host: Host, url: str, *options: str) -> str:
    need("curl")
    return output(host, ["curl", "-sSg", "--max-time", "60", *options, url])


class Exporter:
    def __init__(self, host: Host, *options: object, root: bool = False) -> None:
        self.host = host
        self.process: Process = host.start(
            ["verbena", "export", "--listen", f"{host.address}:0", *options], root=root)
        self.instance = self.process.wait_for(r"http://(\S+)/metrics")[1]
        if "--sflow" in options:
            self.sflow_port = int(self.process.wait_for(r"sFlow on \S+:(\d+)\n")[1])

    def scrape(self) -> Metrics:
        return Metrics(get(self.host, f"http://{self.instance}/metrics"))

    def wait_for_datagrams(self, count: int) -> None:
        wait_until(lambda: f"\nverbena_sflow_datagrams_total {count}\n" in get(
            self.host, f"http://{self.instance}/metrics"), f"{count} datagrams")


class Prometheus:
    """A server on `host`, with its data in the folder `data` of the working directory."""

    def __init__(self, host: Host, targets: Sequence[str] = ()) -> None:
        need("prometheus")
        self.host = host
        self.url = f"http://{host.address}:{host.free_port()}"
        (host.dir / "prometheus.yml").write_text(json.dumps({"scrape_configs": [{
            "job_name": "rdma", "scrape_interval": "1s", "scrape_timeout": "1s",
            "static_configs": [{"targets": list(targets)}]}]}))
        self.process = host.start(
            ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
             "--storage.tsdb.retention.time=10y",
             f"--web.listen-address={self.url.removeprefix('http://')}"])
        self.process.wait_for("ready to receive web requests")

    def query(self, expression: str) -> Any:
        answer = json.loads(get(self.host, f"{self.url}/api/v1/query", "--data-urlencode",
                                f"query={expression}"))
        assert answer["status"] == "success", (expression, answer)
        return answer["data"]["result"]

    def wait_for(self, expression: str) -> None:
        wait_until(lambda: bool(self.query(expression)), expression)


def simulator(host: Host) -> list[str]:
    """The command of fabric_sim.py, whose hosts look as the exporter shows `mlx5_tree`."""
    tree = mlx5_tree(host.dir / "simulated")
    (host.dir / "template.txt").write_text(output(
        host, ["verbena", "export", "--once", "--sysfs", tree, "--device-include", "mlx5_.*"]))
    shutil.copy(HERE / "fabric_sim.py", host.dir)
    return ["python3", "fabric_sim.py", "template.txt"]


def simulated_exporters(host: Host, hosts: int, fault: str = "none") -> list[str]:
    server = host.start([*simulator(host), "serve", hosts, fault])
    port = server.wait_for(r"port (\d+)\n")[1]
    return [f"127.0.0.1:{port}/{n}" for n in range(hosts)]


def simulated_history(host: Host, hosts: int, fault: str, end: int) -> Prometheus:
    """A server that holds the simulated hosts' two minutes before the Unix time `end`."""
    need("promtool")
    host.run([*simulator(host), "record", hosts, fault, end, "history.txt"], timeout=900)
    host.run("promtool tsdb create-blocks-from openmetrics history.txt data", timeout=900)
    (host.dir / "history.txt").unlink()
    return Prometheus(host)


def dashboard_queries() -> list[str]:
    panels = json.loads((HERE.parents[1] / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$instance", ".*").replace("$__rate_interval", "5m")
            for panel in panels for target in panel["targets"]]


def hold_qps(host: Host, build: Build, count: int, root: bool = False) -> Process:
    process = host.start(host.rdma([build.program("hold_qps"), count]), root=root)
    process.wait_for("ready")
    return process
