"""What `trace` and `check` cost, against plain `run`. Both ends are watched."""

import re
from functools import partial

from frame import Bench
from harness import Host, need, pair
from harness.device import perftest_rows

COMMANDS = {"trace": 0.85, "trace -o /dev/null": None, "check": 0.1}


def message_rate(host: Host, command: str, tool: str, worst: bool = False) -> float:
    """Millions of 4 KiB messages a second."""
    need(tool)
    port = host.free_port()
    line = f"verbena run -- verbena {command} -- {tool} -F -s 4096 -n 4000000 -N -p {port}"
    if worst:
        line = f"env VERBENA_WORST=1 {line}"
    _, client = pair(host, line, host, f"{line} {host.address}", port=port)
    return perftest_rows(client)[0][4]


def request_time(host: Host, command: str) -> float:
    """Nanoseconds for each Send or receive, with both ends in one thread."""
    done = host.run(["verbena", "run", "--", "verbena", *command.split(), "--",
                     host.build.program("trace_work"), "streams", 1_000_000])
    (time,) = re.findall(r"([\d.]+) ns a request", done.stdout)
    return float(time)


def added_time(bench: Bench, host: Host, command: str) -> float:
    runs = [(request_time(host, command), request_time(host, "run")) for _ in range(bench.pairs)]
    watched, plain = (min(side) for side in zip(*runs))
    return float(watched - plain)


def worst_devices_share(bench: Bench, host: Host, tool: str) -> float:
    """Microseconds for each request, without the layer and the rules."""
    runs = [[1 / message_rate(host, "run", tool, worst) for worst in (True, False)]
            for _ in range(bench.pairs)]
    worst, plain = (min(side) for side in zip(*runs))
    return float(worst - plain)


def run(bench: Bench) -> None:
    with bench.network() as network:
        host = network.host()
        for command, target in COMMANDS.items():
            name = command.removesuffix(" /dev/null")
            for tool in "ib_send_bw", "ib_write_bw":
                bench.compare(f"{name}, {tool}, 4 KiB", partial(message_rate, host, command, tool),
                              "run", partial(message_rate, host, "run", tool), "M/s",
                              at_least=target)
            bench.figure(f"{name}, time added to a request",
                         partial(added_time, bench, host, command), "ns")
        for tool in "ib_send_bw", "ib_read_bw":
            bench.figure(f"the worst device, time added to a request of {tool}, 4 KiB",
                         partial(worst_devices_share, bench, host, tool), "us", at_most=0.8)
