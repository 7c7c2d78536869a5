"""Hosts to run programs on, and the networks between them."""

import abc
import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Mapping, Optional, Sequence, Union

from .build import Build, open_directory
from .namespaces import Namespace
from .needs import PATH, Unavailable, need
from .process import TIMEOUT, Process, wait_until
from .watcher import Watcher

# A string is split as a shell would split it, but no shell runs.
Command = Union[str, Sequence[object]]
NOBODY = 65534


def words(command: Command) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


class Machine(abc.ABC):
    """A host or a lab guest."""

    address: str
    address6: str
    _ports = itertools.count(18600)

    def __init__(self) -> None:
        self.processes: list[Process] = []

    @abc.abstractmethod
    def start(self, command: Command, *, env: Optional[Mapping[str, str]] = None,
              root: bool = False, stdin: Optional[bytes] = None) -> Process:
        """Starts a process, which ends with the test at the latest."""

    @abc.abstractmethod
    def rdma(self, command: Command, options: Command = ()) -> list[str]:
        """The command line that runs `command` on this machine's RDMA device."""

    @abc.abstractmethod
    def _socket_table(self, protocol: str) -> str:
        """The text of /proc/net/PROTOCOL, for IPv4 and IPv6."""

    def run(self, command: Command, *, status: Optional[int] = 0, timeout: float = TIMEOUT,
            env: Optional[Mapping[str, str]] = None, root: bool = False,
            stdin: Optional[bytes] = None) -> Process:
        """Runs a command to its end, and checks the exit status unless `status` is None."""
        return self.start(command, env=env, root=root, stdin=stdin).wait(timeout, status)

    def free_port(self) -> int:
        return next(self._ports)

    def listens(self, port: int, protocol: str = "tcp") -> bool:
        rows = (line.split() for line in self._socket_table(protocol).splitlines())
        return any(row[1].endswith(f":{port:04X}") and (protocol == "udp" or row[3] == "0A")
                   for row in rows if len(row) > 3)

    def wait_port(self, port: int, server: Optional[Process] = None, protocol: str = "tcp",
                  timeout: float = TIMEOUT) -> None:
        """Waits for a listening socket, without connecting. Fails at once if `server` ends."""
        def ready() -> bool:
            if server and not server.running:
                raise AssertionError(f"ended before it listened on port {port}: {server}")
            return self.listens(port, protocol)
        wait_until(ready, f"{protocol} port {port}", timeout)

    def stop_processes(self) -> None:
        while self.processes:
            self.processes.pop().stop()


class Host(Machine):
    """A network namespace or, with none, the machine's own loopback.

    Programs run without privilege, in `dir`. `root=True` keeps the right to manage the namespace.
    """

    def __init__(self, build: Build, directory: Path, namespace: Optional[Namespace],
                 watcher: Optional[Watcher] = None) -> None:
        super().__init__()
        self.watcher = watcher
        self.build = build
        self.dir = directory
        self.namespace = namespace
        self.address, self.address6, self.interface = "127.0.0.1", "::1", "lo"

    def prefix(self, root: bool = False) -> list[str]:
        """The words that put a command on this host. Each execs the next, so the pid is kept."""
        drop = ["setpriv", "--pdeathsig=KILL"]
        if not root and os.geteuid() == 0:
            drop += [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        elif not root and self.namespace:
            drop += ["--inh-caps=-all", "--bounding-set=-all"]
        enter = self.namespace.enter if self.namespace else []
        return [*enter, *drop, "env", "-C", str(self.dir)]

    def start(self, command: Command, *, env: Optional[Mapping[str, str]] = None,
              root: bool = False, stdin: Optional[bytes] = None) -> Process:
        base = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
        base.update(PATH=f"{self.build.dir}/bin:/usr/bin:/usr/sbin:{PATH}", HOME=str(self.dir),
                    LANG="C.UTF-8", LD_LIBRARY_PATH=str(self.build.dir / "lib"))
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        argv = settings + words(command)
        self.processes.append(Process(self.prefix(root) + argv, argv, base, stdin))
        if self.watcher:
            self.watcher.started(self.processes[-1])
        return self.processes[-1]

    def rdma(self, command: Command, options: Command = ()) -> list[str]:
        flags = words(options)
        if not self.namespace and "--address" not in flags:
            flags += ["--address", self.address]
        tool = self.watcher.command() if self.watcher else [str(self.build.verbena), "run"]
        return [*tool, *flags, "--", *words(command)]

    def watched(self, command: Command) -> list[str]:
        """A command that brings its own device, under the test's `check` or `trace` if any."""
        return self.rdma(command) if self.watcher else words(command)

    def admin(self, script: str) -> Process:
        """Runs a shell script that changes this host's network: ip, nft, sysctl."""
        self.need_namespace()
        return self.run(["sh", "-ec", script], root=True)

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        """A socket in this host's namespace, for the caller to use and close. It may be raw."""
        ours, theirs = socket.socketpair()
        script = (f"import socket as s; made = s.socket({family:d}, {kind:d}, {protocol:d}); "
                  "s.send_fds(s.socket(fileno=0), [b'.'], [made.fileno()])")
        with ours, theirs:
            subprocess.run([*self.need_namespace().enter, sys.executable, "-Sc", script],
                           stdin=theirs.fileno(), check=True, timeout=TIMEOUT)
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])

    def need_namespace(self) -> Namespace:
        if not self.namespace:
            raise Unavailable("needs a network namespace")
        return self.namespace

    def pids(self) -> list[int]:
        """Every live process on this host, the broker included."""
        return self.need_namespace().pids()

    def free_port(self) -> int:
        if self.namespace:
            return super().free_port()
        with socket.create_server((self.address, 0)) as probe:
            return int(probe.getsockname()[1])

    def _socket_table(self, protocol: str) -> str:
        tables = Path(f"/proc/{self.namespace.pid if self.namespace else 'self'}/net")
        return "".join(path.read_text() for path in (tables / protocol, tables / f"{protocol}6")
                       if path.exists())

    def close(self) -> None:
        self.stop_processes()
        if self.namespace:
            self.namespace.close()


class Network:
    """Makes hosts that share one directory, and ends them and all their processes."""

    def __init__(self, build: Build, watcher: Optional[Watcher] = None) -> None:
        self.build = build
        self.watcher = watcher
        self.dir = open_directory()
        self.hosts: list[Host] = []
        self._switch: Optional[Host] = None

    def add(self, namespace: Optional[Namespace]) -> Host:
        self.hosts.append(Host(self.build, self.dir, namespace, self.watcher))
        return self.hosts[-1]

    def loopback_host(self) -> Host:
        """A host with only `lo`: a namespace where one can be made, or else plain loopback."""
        try:
            return self.add(Namespace())
        except Unavailable:
            return self.add(None)

    @property
    def switch(self) -> Host:
        """The namespace of the bridge `br0`, whose port `portN` leads to host N."""
        if not self._switch:
            need("ip")
            self._switch = self.add(Namespace())
            self._switch.admin("ip link add br0 up type bridge mcast_snooping 0")
        return self._switch

    def host(self, mtu: int = 1500) -> Host:
        """The next host on the bridge: 10.88.0.N and fd88::N on `eth0`, with N from 1."""
        switch = self.switch
        number = 1 + sum(host.interface == "eth0" for host in self.hosts)
        namespace = Namespace()
        host = self.add(namespace)
        host.address, host.address6, host.interface = f"10.88.0.{number}", f"fd88::{number}", "eth0"
        switch.admin(f"ip link add port{number} mtu {mtu} master br0 up "
                     f"type veth peer name eth0 mtu {mtu} netns {namespace.pid}")
        host.admin(f"""ip addr add {host.address}/24 dev eth0
                       ip addr add {host.address6}/64 dev eth0 nodad
                       ip link set eth0 up
                       ip route add default dev eth0 src {host.address}""")
        # The kernel notes a new carrier up to a second late, unless it is asked for the link.
        wait_until(lambda: "state UP" in host.admin("ip link show eth0").stdout, "eth0")
        wait_until(lambda: "state forwarding" in switch.admin(
            f"ip -d link show port{number}").stdout, "the bridge")
        for machine in (host, switch):
            machine.stop_processes()
        return host

    def close(self) -> None:
        while self.hosts:
            self.hosts.pop().close()
        shutil.rmtree(self.dir, ignore_errors=True)

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def pair(server_host: Machine, server: Command, client_host: Machine, client: Command, *,
         port: Optional[int] = None, ready: Optional[str] = None,
         timeout: float = TIMEOUT) -> tuple[Process, Process]:
    """Runs a server and, once it listens on TCP `port` or prints `ready`, a client.

    Both must exit with 0. Returns (server, client).
    """
    first = server_host.start(server)
    if port:
        server_host.wait_port(port, first, timeout=timeout)
    if ready:
        first.wait_for(ready, timeout)
    second = client_host.run(client, timeout=timeout)
    return first.wait(timeout), second
