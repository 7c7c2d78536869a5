"""Two threads that each write between two QPs of their own, beside the same as two processes."""

from functools import partial

from frame import Bench
from harness import Host

MILLISECONDS = 1000

ROWS = [
    ("one host, 8 B", "", 8, "several"),
    ("one host, 8 B, one CQ a pair", "", 8, "one"),
    ("one host, 64 KiB", "", 65536, "several"),
    ("--wire, 64 KiB", "--wire", 65536, "several"),
    ("iWARP, 64 KiB", "--transport iwarp", 65536, "several"),
]


def thousands_a_second(host: Host, workers: str, options: str, size: int, cqs: str) -> float:
    command = [host.build.program("verbs_writers"), workers, 2, 1, cqs, size, MILLISECONDS]
    return float(host.run(host.rdma(command, options)).stdout.split()[0]) / 1000


def run(bench: Bench) -> None:
    with bench.network() as network:
        host = network.host()
        for work, options, size, cqs in ROWS:
            bench.compare(f"two threads, {work}",
                          partial(thousands_a_second, host, "threads", options, size, cqs),
                          "two processes",
                          partial(thousands_a_second, host, "processes", options, size, cqs),
                          "k/s", at_least=0.9)
