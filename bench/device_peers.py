"""The programs that the device is measured against. Rates are in messages or bytes a second."""

import json
import re

from harness import Host, need, pair

SECONDS = 2
UCX_SHARED_MEMORY = "sm,self"
UCX_TCP = "tcp,self"


def ucx(host: Host, transports: str, test: str, size: int, count: int) -> tuple[float, float]:
    """The median one-way latency in microseconds, and the rate of messages."""
    need("ucx_perftest")
    port = host.free_port()
    command = f"env UCX_TLS={transports} ucx_perftest -p {port}"
    _, client = pair(host, command, host,
                     f"{command} {host.address} -t {test} -s {size} -n {count} -w {count // 20} -f",
                     port=port)
    row = re.findall(r"^ *\d+(?: +[\d.]+){7} *$", client.stdout, re.MULTILINE)
    assert row, f"no results: {client}"
    fields = row[-1].split()
    return float(fields[1]), float(fields[7])


def sockperf(host: Host, protocol: str, spins: bool = True) -> float:
    """The median one-way latency, in microseconds, of its smallest message."""
    need("sockperf")
    port = host.free_port()
    flags = (f"-i {host.address} -p {port} {'--nonblocked' if spins else ''} "
             f"{'--tcp' if protocol == 'tcp' else ''}")
    server = host.start(f"sockperf server {flags}")
    try:
        host.wait_port(port, server, protocol)
        client = host.run(f"sockperf ping-pong {flags} -m 14 -t 1")
    finally:
        server.stop()
    median = re.search(r"percentile 50\.000 = +([\d.]+)", client.stdout)
    assert median, f"no results: {client}"
    return float(median[1])


def iperf3(host: Host, congestion_control: str, flags: str = "") -> float:
    """Bytes a second over one TCP connection."""
    need("iperf3")
    port = host.free_port()
    # Choosing a congestion control other than the default takes privilege in the namespace.
    server = host.start(f"iperf3 -s -1 -p {port}", root=True)
    host.wait_port(port, server)
    client = host.run(f"iperf3 -c {host.address} -p {port} -t {SECONDS} -C {congestion_control} "
                      f"-J {flags}", root=True)
    server.wait()
    return float(json.loads(client.stdout)["end"]["sum_received"]["bits_per_second"]) / 8


def congestion_controls(host: Host, which: str) -> list[str]:
    """`which` is "available_" for all that the kernel has, or "" for the default."""
    return host.run(f"cat /proc/sys/net/ipv4/tcp_{which}congestion_control").stdout.split()
