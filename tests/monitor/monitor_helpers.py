"""Made-up sysfs trees, exporters and Prometheus servers, for the monitor's tests and benchmarks."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, Mapping, Sequence

from harness import Build, Host, Machine, Process, need, wait_until

HERE = Path(__file__).parent
MLX5_COUNTERS = """port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets port_xmit_wait
    port_xmit_discards port_rcv_errors port_rcv_constraint_errors port_xmit_constraint_errors
    port_rcv_remote_physical_errors port_rcv_switch_relay_errors symbol_error link_downed
    link_error_recovery local_link_integrity_errors excessive_buffer_overrun_errors VL15_dropped
    unicast_rcv_packets unicast_xmit_packets multicast_rcv_packets multicast_xmit_packets""".split()
MLX5_HW_COUNTERS = """packet_seq_err implied_nak_seq_err out_of_sequence local_ack_timeout_err
    duplicate_request rnr_nak_retry_err out_of_buffer np_cnp_sent rp_cnp_handled rp_cnp_ignored
    np_ecn_marked_roce_packets roce_adp_retrans rx_icrc_encapsulated rx_read_requests
    rx_write_requests rx_atomic_requests req_cqe_error resp_cqe_error req_remote_access_errors
    resp_remote_access_errors req_remote_invalid_request lifespan""".split()


def write_files(folder: Path, files: Mapping[str, object]) -> None:
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def add_adapter(sysfs: Path, name: str, files: Mapping[str, object]) -> Path:
    """Adds a device with one active port, which has `files`. Returns the port's folder."""
    port = sysfs / "class/infiniband" / name / "ports/1"
    write_files(port, {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "Ethernet",
                       "rate": "400 Gb/sec (4X NDR)", **files})
    return port


def mlx5_tree(sysfs: Path, adapters: int = 8) -> Path:
    """A RoCE host whose counters are all 0."""
    for n in range(adapters):
        port = add_adapter(sysfs, f"mlx5_{n}", {
            **{f"counters/{name}": 0 for name in MLX5_COUNTERS},
            **{f"hw_counters/{name}": 0 for name in MLX5_HW_COUNTERS},
            "gid_attrs/ndevs/0": f"eth{n}", "gids/0": "fe80:0000:0000:0000:0000:00ff:fe00:0001",
            "gids/1": f"0000:0000:0000:0000:0000:ffff:0a{n:02x}:0001"})
        write_files(port.parents[1], {
            "hca_type": "MT4129", "fw_ver": "28.39.1002", "board_id": "MT_0000000838",
            "node_guid": "0000:00ff:fe00:0001", "device/current_link_width": 16,
            "device/max_link_width": 16, "device/current_link_speed": "32.0 GT/s PCIe"})
        write_files(sysfs, {f"class/net/eth{n}/mtu": 9000})
    return sysfs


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


def hold_qps(host: Host, build: Build, count: int, root: bool = False) -> Process:
    process = host.start(host.rdma([build.program("hold_qps"), count]), root=root)
    process.wait_for("ready")
    return process
