"""Stock perftest on the device, beside UCX, sockperf, iperf3 and the kernel's rxe and siw.

Both ends share a namespace whose main address is on a 1500-byte veth. Nothing is pinned.
"""

import contextlib
import time
from functools import partial
from typing import Mapping, Optional

import device_sizes
from device_peers import (SECONDS, UCX_SHARED_MEMORY, UCX_TCP, congestion_controls, iperf3,
                          sockperf, ucx)
from frame import Bench
from harness import Build, Guest, Host, Lab, Machine, Process, Unavailable, need
from harness.device import Ends, cpu_nanoseconds, endless_pingpong, status_field
from harness.host import Command, words

MIDDLE = 4096
LARGE = 65536
IWARP = "--transport iwarp"
LINKS = {"one host": "", "wire": "--wire"}
LOSS = """table inet loss { chain input { type filter hook input priority 0;
    udp dport 4791 numgen random mod 100 < 1 drop; }; }"""


def latency(machine: Machine, options: str, tool: str, flags: str = "") -> float:
    """The median one-way latency of 8 bytes, in microseconds."""
    return Ends(machine, machine, options).perftest(tool, f"-s 8 -n 50000 {flags}")[0][4]


def message_rate(machine: Machine, options: str) -> float:
    """Millions of 8-byte Sends a second."""
    return Ends(machine, machine, options).perftest("ib_send_bw", f"-s 8 -D {SECONDS}")[0][4]


def bandwidth_between(ends: Ends, flags: str = "", tool: str = "ib_write_bw",
                      size: int = LARGE) -> float:
    """GB/s. perftest's own MB are MiB."""
    return ends.perftest(tool, f"-s {size} -D {SECONDS} {flags}")[0][3] * 2**20 / 1e9


def bandwidth(machine: Machine, options: str, flags: str = "", tool: str = "ib_write_bw",
              size: int = LARGE) -> float:
    return bandwidth_between(Ends(machine, machine, options), flags, tool, size)


def one_host(bench: Bench, host: Host) -> None:
    shared_memory = partial(ucx, host, UCX_SHARED_MEMORY)
    bench.compare("one host, ib_send_lat, 8 B", partial(latency, host, "", "ib_send_lat"),
                  "UCX tag_lat, shared memory", lambda: shared_memory("tag_lat", 8, 200_000)[0],
                  "us", at_most=1.0)
    bench.compare("one host, ib_send_bw, 8 B", partial(message_rate, host, ""),
                  "UCX tag_bw, shared memory",
                  lambda: shared_memory("tag_bw", 8, 5_000_000)[1] / 1e6, "M/s", at_least=1.0)
    bench.compare("one host, ib_write_bw, 4 KiB", partial(bandwidth, host, "", size=MIDDLE),
                  "UCX tag_bw, shared memory",
                  lambda: shared_memory("tag_bw", MIDDLE, 3_000_000)[1] * MIDDLE / 1e9,
                  "GB/s", at_least=1.2)
    bench.compare("one host, ib_write_bw, 64 KiB", partial(bandwidth, host, ""),
                  "UCX tag_bw, shared memory",
                  lambda: shared_memory("tag_bw", LARGE, 100_000)[1] * LARGE / 1e9,
                  "GB/s", at_least=1.5)
    bench.compare("one host, ib_write_lat, 8 B", partial(latency, host, "", "ib_write_lat"),
                  "sockperf UDP", partial(sockperf, host, "udp"), "us", at_most=1.5)


def wire_bandwidth(bench: Bench, host: Host) -> None:
    work = "wire, ib_write_bw, 64 KiB"
    if not bench.wants(work):
        return
    with bench.attempt(work):
        if not {"bbr", "cubic"} <= set(congestion_controls(host, "available_")):
            raise Unavailable("needs the kernel's tcp_bbr and tcp_cubic")
        runs = [(bandwidth(host, "--wire"), iperf3(host, "bbr") / 1e9, iperf3(host, "cubic") / 1e9,
                 ucx(host, UCX_TCP, "tag_bw", LARGE, 40_000)[1] * LARGE / 1e9)
                for _ in range(bench.pairs)]
        peers = [("iperf3, BBR", 1.0), ("iperf3, cubic", None), ("UCX tag_bw, TCP", None)]
        for column, (name, target) in enumerate(peers, 1):
            bench.record(work, name, [(run[0], run[column]) for run in runs], "GB/s",
                         at_least=target)
        bench.record(work, "the best of those three", [(run[0], max(run[1:])) for run in runs],
                     "GB/s", at_least=0.9)


def wires(bench: Bench, host: Host) -> None:
    bench.compare("wire, ib_send_lat, 8 B", partial(latency, host, "--wire", "ib_send_lat"),
                  "sockperf UDP", partial(sockperf, host, "udp"), "us", at_most=1.8)
    bench.compare("wire, ib_send_bw, 4 KiB",
                  partial(bandwidth, host, "--wire", tool="ib_send_bw", size=MIDDLE),
                  "iperf3, cubic, -l 4K", lambda: iperf3(host, "cubic", "-l 4K") / 1e9, "GB/s",
                  at_least=1.0)
    wire_bandwidth(bench, host)
    bench.compare("iWARP, ib_send_lat, 8 B", partial(latency, host, IWARP, "ib_send_lat", "-R"),
                  "sockperf TCP", partial(sockperf, host, "tcp"), "us", at_most=1.3)
    (default,) = congestion_controls(host, "")
    bench.compare("iWARP with CRC, ib_write_bw, 64 KiB", partial(bandwidth, host, IWARP, "-R"),
                  f"iperf3, {default} for both", lambda: iperf3(host, default) / 1e9, "GB/s",
                  at_least=0.85)


def epoll_latency(host: Host, options: str) -> float:
    command = [host.build.program("verbs_sleepers"), "latency", "epoll", "processes", "50000"]
    return float(host.run(host.rdma(command, options)).stdout.split()[0])


def sleeping(bench: Bench, host: Host) -> None:
    for name, target in ("one host", 1.2), ("wire", 1.8):
        bench.compare(f"{name}, ib_send_lat -e, 8 B",
                      partial(latency, host, LINKS[name], "ib_send_lat", "-e"),
                      "sockperf UDP, blocking", partial(sockperf, host, "udp", spins=False), "us",
                      at_most=target)
        bench.compare(f"{name}, a ping-pong in its own epoll, 8 B",
                      partial(epoll_latency, host, LINKS[name]),
                      "sockperf UDP, blocking", partial(sockperf, host, "udp", spins=False), "us")
    bench.compare("iWARP, ib_send_lat -e, 8 B",
                  partial(latency, host, IWARP, "ib_send_lat", "-e -R"),
                  "sockperf TCP, blocking", partial(sockperf, host, "tcp", spins=False), "us")


def against_itself(bench: Bench, host: Host) -> None:
    for name, options in LINKS.items():
        writes = partial(bandwidth, host, options)
        bench.compare(f"{name}, ib_read_bw, 64 KiB", partial(writes, "", "ib_read_bw"),
                      "its writes", writes, "GB/s", at_least=0.8)
        bench.compare(f"{name}, writes on 1,000 QPs", partial(writes, "-q 1000"),
                      "one QP", writes, "GB/s", at_least=0.7)


def with_loss(bench: Bench) -> None:
    """Between two hosts whose veths cut batches up, so that each packet is dropped by itself."""
    work = "two hosts, writes with 1 % loss each way"
    if not bench.wants(work):
        return
    with bench.attempt(work), bench.network() as network:
        need("nft")
        hosts = network.host(), network.host()

        def rate(rules: str) -> float:
            for host in hosts:
                host.admin(f"ip link set eth0 gso_max_segs 1; nft 'flush ruleset; {rules}'")
            return bandwidth_between(Ends(*hosts))

        bench.compare(work, partial(rate, LOSS), "no loss", partial(rate, ""), "GB/s", at_least=0.2)


def pingpong_memory(host: Host, options: str) -> float:
    """The peak resident MiB of the whole program, of which the device is a part."""
    processes = endless_pingpong(host, options)
    time.sleep(5)
    assert all(process.running for process in processes), processes
    peak = max(status_field(process.pid, "VmHWM") for process in processes)
    host.stop_processes()
    return peak / 1024


def idle_cpu(host: Host) -> float:
    """Microseconds that a connected process and the broker run in two quiet seconds."""
    host.start(host.rdma([host.build.program("verbs_scale"), "idle", 60])).wait_for("idle")
    time.sleep(2)
    before = cpu_nanoseconds(host.pids())
    time.sleep(2)
    used = cpu_nanoseconds(host.pids()) - before
    host.stop_processes()
    return used / 1000


def instructions(host: Host, pattern: str) -> float:
    """For each 8-byte Send, its receive and both completions, with both ends in one thread."""
    def total(sends: int) -> int:
        run = host.run(host.rdma(["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null",
                                  host.build.program("roce_small_sends"), pattern, sends]))
        return int(run.stderr.rpartition("Collected :")[2].split()[0])  # earlier ones are forks

    return (total(32_000) - total(6_400)) / 25_600


def costs(bench: Bench, host: Host) -> None:
    for name, options in LINKS.items():
        bench.figure(f"{name}, a pingpong's whole resident size",
                     partial(pingpong_memory, host, options), "MiB", at_most=16)
    for pattern in ("pingpong", "stream"):
        bench.figure(f"one host, an 8-byte Send in a {pattern}, by callgrind",
                     partial(instructions, host, pattern), "instructions")
    bench.figure("an idle process's CPU time in 2 s", partial(idle_cpu, host), "us", at_most=0)


class GuestNamespace(Machine):
    """A network namespace inside a lab guest, where programs run on Verbena."""

    address = "10.88.0.1"

    def __init__(self, guest: Guest, build: Build) -> None:
        super().__init__()
        self._guest = guest
        self._verbena = str(build.verbena)
        guest.run(["sh", "-ec", "modprobe veth; ip netns add own"])
        self.run(["sh", "-ec", "ip link set lo up; ip link add eth0 up type veth peer name eth1; "
                  f"ip link set eth1 up; ip addr add {self.address}/24 dev eth0"])

    def start(self, command: Command, *, env: Optional[Mapping[str, str]] = None,
              root: bool = True, stdin: Optional[bytes] = None) -> Process:
        return self._guest.start(["ip", "netns", "exec", "own", *words(command)], env=env)

    def rdma(self, command: Command, options: Command = ()) -> list[str]:
        return [self._verbena, "run", *words(options), "--", *words(command)]

    def _socket_table(self, protocol: str) -> str:
        return self.run(f"cat /proc/net/{protocol} /proc/net/{protocol}6").stdout


def in_guest(bench: Bench, work: str, driver: str, options: str, flags: str, target: float) -> None:
    if not bench.wants(work):
        return
    with bench.attempt(work), contextlib.closing(Lab(driver, cpus=2)) as lab:
        own = GuestNamespace(lab.guest, bench.build)

        def rate(machine: Machine, settings: str) -> float:
            # An emulated guest stalls for longer than the default timeout allows, and may complete
            # nothing within a fixed time, so this counts messages.
            ends = Ends(machine, machine, settings)
            row = ends.perftest("ib_write_bw", f"-s {LARGE} -n 2000 -N -u 18 {flags}")[0]
            return row[3] * 2**20 / 1e6

        bench.compare(work, partial(rate, own, options), f"the kernel's {driver}",
                      partial(rate, lab.guest, ""), "MB/s", at_least=target)


def run(bench: Bench) -> None:
    with bench.network() as network:
        host = network.host()
        for part in (one_host, wires, sleeping, against_itself, costs):
            part(bench, host)
        if bench.wants("plot over sizes"):
            with bench.attempt("plot over sizes"):
                device_sizes.plot(host, bench.output)
    with_loss(bench)
    in_guest(bench, "lab guest, wire, 64 KiB writes", "rxe", "--wire", "-x 1", 3)
    in_guest(bench, "lab guest, iWARP without CRC, 64 KiB writes", "siw", f"{IWARP} --no-crc",
             "-R", 1)
