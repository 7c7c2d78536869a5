"""What monitoring costs: a scrape, a refresh at scale, and the sFlow collector."""

import re
import statistics
import time
from pathlib import Path
from typing import Callable

from frame import Bench
from harness import Host, Process, need
from harness.sysfs import mlx5_tree
from monitor import monitor_helpers as helpers, sflow_helpers as sflow

SCRAPES = 200


def cpu_seconds(process: Process) -> float:
    """By the clock that clock_getcpuclockid gives, which includes threads that have ended."""
    return time.clock_gettime(~process.pid << 3 | 2)


def peak_mib(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024


def scrape_cost(host: Host, server: Process, instance: str, expected: str) -> Callable[[], float]:
    def measure() -> float:
        before = cpu_seconds(server)
        text = helpers.output(host, ["curl", "-sS", *[f"http://{instance}/metrics"] * SCRAPES])
        assert text.count(expected) == SCRAPES
        return (cpu_seconds(server) - before) / SCRAPES * 1000
    return measure


def scrape(bench: Bench, host: Host, work: str) -> None:
    need("prometheus-node-exporter", "curl")
    tree = mlx5_tree(host.dir / "sys")
    ours = helpers.Exporter(host, "--sysfs", tree)
    port = host.free_port()
    theirs = host.start([
        "prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{port}",
        f"--path.sysfs={tree}", "--collector.disable-defaults", "--collector.infiniband",
        "--web.disable-exporter-metrics"])
    host.wait_port(port, theirs)
    last = '_bytes_total{device="mlx5_7"'
    bench.compare(work, scrape_cost(host, ours.process, ours.instance, f"port_transmit{last}"),
                  "node_exporter",
                  scrape_cost(host, theirs, f"127.0.0.1:{port}", f"port_data_transmitted{last}"),
                  "ms", at_most=1)


def timed(bench: Bench, host: Host, command: list[object], mark: str,
          count: int) -> Callable[[], float]:
    """The median time of a command, whose output must hold `mark` `count` times."""
    def once() -> float:
        start = time.monotonic()
        text = helpers.output(host, ["verbena", *command])
        assert text.count(mark) == count, text[:500]
        return time.monotonic() - start
    return lambda: statistics.median(once() for _ in range(bench.pairs))


def many_qps(bench: Bench, host: Host, work: str) -> None:
    helpers.hold_qps(host, bench.build, 10000)
    bench.figure(f"{work}, as a table", timed(bench, host, ["stat"], "RESET", 10000), "s",
                 at_most=1)
    bench.figure(f"{work}, as JSON", timed(bench, host, ["stat", "--json"], "RESET", 10000), "s",
                 at_most=1)


def many_hosts(bench: Bench, host: Host, work: str) -> None:
    end = int(time.time()) - 3600
    url = helpers.simulated_history(host, 1000, "slow link", end).url
    command = ["top", "--once", "--prometheus", url, "--at", end]
    bench.figure(work, timed(bench, host, command, "ACTIVE", 8000), "s", at_most=1)


def collector(bench: Bench, host: Host, work: str) -> None:
    """Offers 250,000 samples a second for four seconds, from more flows than it may keep."""
    exporter = helpers.Exporter(host, "--sflow", "127.0.0.1:0")
    datagrams = [sflow.datagram(*(sflow.flow_sample(f"10.0.{i // 250}.{i % 250}", f"10.9.9.{j}", 7)
                                  for j in range(7))) for i in range(14300)] * 10
    before = cpu_seconds(exporter.process)
    seconds = sflow.send(host, exporter.sflow_port, datagrams, 250000 / 7)
    spent = cpu_seconds(exporter.process) - before
    taken = exporter.scrape().sum("sflow_rdma_samples_total")
    bench.figure(f"{work}: samples taken of 250,000/s", lambda: taken / seconds, "/s",
                 at_least=200000)
    bench.figure(f"{work}: samples for a second of CPU", lambda: taken / spent, "")
    bench.figure(f"{work}: memory after 100,000 flows and a scrape",
                 lambda: peak_mib(exporter.process), "MiB", at_most=64)


def run(bench: Bench) -> None:
    for work, part in (("CPU for a scrape of 8 adapters", scrape), ("10,000 QPs", many_qps),
                       ("1,000 hosts of 8 adapters from Prometheus", many_hosts),
                       ("sFlow", collector)):
        if bench.wants(work):
            with bench.attempt(work), bench.network() as network:
                part(bench, network.loopback_host(), work)
