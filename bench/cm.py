"""The connection manager: the rate of connections, and how soon a killed peer is noticed."""

import signal
import time
from functools import partial

from frame import Bench
from harness import Host, need, wait_until
from harness.device import stat

CYCLES = 2000


def cycles_per_second(host: Host, options: str) -> float:
    """Each cycle resolves, creates QPs, connects, sends a message each way and tears down."""
    program, port = host.build.program("cm_churn"), host.free_port()
    server = host.start(host.rdma([program, "server", host.address, port, CYCLES, 1], options))
    server.wait_for("listening")
    start = time.monotonic()
    host.run(host.rdma([program, "client", host.address, port, CYCLES, 1], options))
    elapsed = time.monotonic() - start
    server.wait()
    return CYCLES / elapsed


def milliseconds_to_notice(near: Host, far: Host, options: str) -> float:
    need("rping")

    def reaches(state: str) -> bool:
        return any(each["state"] == state for each in stat(near)["endpoints"])

    rping = f"rping -a {near.address} -p {near.free_port()}"
    server = near.start(near.rdma(f"{rping} -s", options))
    wait_until(lambda: reaches("LISTEN"), "the listener")
    client = far.start(far.rdma(f"{rping} -c", options))
    wait_until(lambda: reaches("ESTABLISHED"), "the connection")
    start = time.monotonic()
    client.signal(signal.SIGKILL)
    server.wait_for("DISCONNECT EVENT")
    elapsed = time.monotonic() - start
    server.stop()
    return elapsed * 1000


def run(bench: Bench) -> None:
    for transport in "roce", "iwarp":
        options = f"--transport {transport}"
        with bench.network() as network:
            near, far = network.host(), network.host()
            bench.figure(f"{transport}, connect and disconnect on one host",
                         partial(cycles_per_second, near, options), "cycles/s")
            bench.figure(f"{transport}, from kill -9 on another host to DISCONNECTED",
                         partial(milliseconds_to_notice, near, far, options), "ms", at_most=1000)
