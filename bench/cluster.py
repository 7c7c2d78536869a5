"""How long a cluster takes to start, run `true` and end."""

import statistics
import time
from functools import partial

from frame import Bench
from harness import Host
from harness.cluster import need_cluster


def seconds(host: Host, options: str, runs: int) -> float:
    need_cluster(host)
    times = []
    for _ in range(runs):
        start = time.monotonic()
        host.run(f"verbena cluster {options} true")
        times.append(time.monotonic() - start)
    return statistics.median(times)


def run(bench: Bench) -> None:
    with bench.network() as network:
        host = network.loopback_host()
        for hosts, rails, most in (32, 1, 2), (128, 8, None):
            bench.figure(f"start and end, --hosts {hosts} --rails {rails}",
                         partial(seconds, host, f"--hosts {hosts} --rails {rails}", bench.pairs),
                         "s", at_most=most)
