"""Running the stock RDMA programs, and our own on plain verbs, between two machines."""

import ipaddress
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .build import Build
from .host import Command, Host, Machine, pair, words
from .needs import need
from .process import Process

# The options of `verbena run` that choose each link within one host.
LINKS = {"ring": "", "wire": "--wire"}


def stat(host: Host) -> Any:
    """What `verbena stat` says of the live processes on a host."""
    return json.loads(host.run("verbena stat --json").stdout)


def counters(host: Host) -> dict[str, int]:
    (port,) = stat(host)["ports"]
    return dict(port["counters"])


def gid_index(machine: Machine, address: str) -> int:
    need("ibv_devinfo")
    listing = machine.run(machine.rdma("ibv_devinfo -v")).stdout
    wanted = ipaddress.ip_address(address if ":" in address else f"::ffff:{address}")
    for index, gid in re.findall(r"GID\[ *(\d+)\]:\s+(\S+), RoCE v2", listing):
        if ipaddress.ip_address(gid) == wanted:
            return int(index)
    raise AssertionError(f"no GID for {address} in:\n{listing}")


@dataclass
class Ends:
    """Where a server and its client run, and with which options of `verbena run`."""

    server: Machine
    client: Machine
    options: str = ""
    ipv6: bool = False

    def address(self, machine: Machine) -> str:
        return machine.address6 if self.ipv6 else machine.address

    def _stock(self, command: Command, gid_flag: str) -> tuple[Process, Process]:
        need(words(command)[0])
        port = self.server.free_port()

        def line(machine: Machine, *more: str) -> list[str]:
            gid = [gid_flag, gid_index(machine, machine.address6)] if self.ipv6 else []
            return machine.rdma([*words(command), *gid, "-p", port, *more], self.options)

        return pair(self.server, line(self.server),
                    self.client, line(self.client, self.server.address), port=port)

    def pingpong(self, kind: str, flags: str = "") -> None:
        """These programs exit with 0 after a mismatch, so their output is checked too."""
        for process in self._stock(f"ibv_{kind}_pingpong -c {flags}", "-g"):
            assert " iters in " in process.stdout and "invalid data" not in process.output, process

    def perftest(self, tool: str, flags: str = "") -> list[list[float]]:
        """Returns the rows of the client's table."""
        _, client = self._stock(f"{tool} -F {flags} {'--ipv6' if self.ipv6 else ''}", "-x")
        return perftest_rows(client)

    def transfer(self, build: Build, types: str = "rc,uc,ud", seed: int = 1) -> None:
        """Compares every byte, for each operation of those QP types."""
        port = self.server.free_port()
        program = [build.program("verbs_transfer"), types, seed]
        server = [*program, self.address(self.server), port]
        client = [*program, self.address(self.client), port, self.address(self.server)]
        operations = sum({"rc": 8, "uc": 6, "ud": 3}[name] for name in types.split(","))
        for process in pair(self.server, self.server.rdma(server, self.options),
                            self.client, self.client.rdma(client, self.options), ready="listening"):
            assert process.stdout.count(" verified\n") == operations, process


def perftest_rows(client: Process) -> list[list[float]]:
    rows = re.findall(r"^ *\d+(?:[ \t]+(?:[\d.]+|inf|-?nan)){3,}[ \t]*$", client.stdout, re.M)
    assert rows, f"no results: {client}"
    return [[float(field) for field in row.split()] for row in rows]


class Stream:
    """The server of verbs_stream, which checks every message of its clients."""

    def __init__(self, host: Host, options: str = "", flags: str = "") -> None:
        self._program = host.build.program("verbs_stream")
        self.host = host
        self.options = options
        self.port = host.free_port()
        self.server = host.start(host.rdma([self._program, *words(flags), host.address, self.port],
                                           options))
        self.server.wait_for("listening")

    def client(self, flags: str = "", host: Host | None = None) -> Process:
        """Starts one. Without `-n COUNT` it sends until SIGUSR1."""
        host = host or self.host
        return host.start(host.rdma([self._program, *words(flags), host.address, self.port,
                                     self.host.address], self.options))

    def verified(self) -> list[int]:
        """How many messages came from each client that finished."""
        return [int(count) for count in re.findall(r"(\d+) messages verified, done",
                                                   self.server.stdout)]


def sent(client: Process) -> int:
    """How many messages a client of `Stream` has reported so far."""
    return max(map(int, re.findall(r"^sent (\d+)$", client.stdout, re.M)), default=0)


def status_field(pid: int, name: str) -> int:
    """A number from /proc/PID/status, such as VmHWM in KiB."""
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{name}:"))


def cpu_nanoseconds(pids: list[int]) -> int:
    """How long all threads of those processes have run."""
    return sum(int((task / "schedstat").read_text().split()[0])
               for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())


def endless_pingpong(host: Host, options: str, flags: str = "") -> tuple[Process, Process]:
    need("ibv_rc_pingpong")
    port = host.free_port()
    command = f"ibv_rc_pingpong -n 2000000000 -p {port} {flags}"
    server = host.start(host.rdma(command, options))
    host.wait_port(port, server)
    return server, host.start(host.rdma(f"{command} {host.address}", options))
