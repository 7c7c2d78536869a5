"""Driving the connection manager call by call, through cm_shell."""

import errno
import itertools
import json
import os
from typing import Any, Callable

from .host import Host
from .process import wait_until

TCP, UDP, IB = 0x106, 0x111, 0x13f
TOS, REUSEADDR, AFONLY, ACK_TIMEOUT = range(4)
SYNCHRONOUS = -1
TRANSPORTS = ["roce", "iwarp"]
PATIENCE_MS = 100_000


def pattern(length: int, room: int = 0) -> str:
    """cm_shell's private data in hex, padded as RoCE pads it."""
    return bytes(range(1, length + 1)).ljust(room, b"\0").hex()


class Shell:
    """One cm_shell process with channel 0 open. An unknown method is one of its commands."""

    _numbers = itertools.count()

    def __init__(self, host: Host, options: str = "", root: bool = False) -> None:
        path = host.dir / f"commands{next(self._numbers)}"
        os.mkfifo(path)
        path.chmod(0o666)
        self._input = open(path, "r+b", buffering=0)
        self._asked = 0
        self.host = host
        command = host.rdma([host.build.program("cm_shell")], options)
        self.process = host.start(["sh", "-c", f'exec "$@" <{path.name}', "sh", *command],
                                  root=root)
        self.channel()

    def __del__(self) -> None:
        self._input.close()

    def tell(self, *words: object) -> None:
        self._input.write(" ".join(map(str, words)).encode() + b"\n")
        self._asked += 1

    def answer(self) -> Any:
        def line() -> Any:
            running = self.process.running
            lines = self.process.stdout.split("\n")[:-1]
            assert running or len(lines) >= self._asked, self.process
            return len(lines) >= self._asked and lines[self._asked - 1]
        return json.loads(wait_until(line, f"answer {self._asked} of {self.process.label}"))

    def error(self, *words: object) -> str | None:
        """The name of the errno that a command gives, or None."""
        self.tell(*words)
        return errno.errorcode.get(self.answer()["errno"])

    def __getattr__(self, command: str) -> Callable[..., Any]:
        def call(*words: object) -> Any:
            assert self.error(command, *words) is None, f"{command} {words}: {self.process}"
            return self.answer()
        return call

    def new(self, space: int = TCP, channel: int = 0) -> Any:
        return self.id(channel, space)["id"]

    def expect(self, event: str, status: int = 0, channel: int = 0) -> Any:
        got = self.event(channel, PATIENCE_MS)
        while got["event"] == "TIMEWAIT_EXIT" != event:
            got = self.event(channel, PATIENCE_MS)
        assert (got["event"], got["status"], got["readable"]) == (event, status, 1), self.process
        return got

    def listener(self, address: str, port: int = 0, backlog: int = 16,
                 space: int = TCP) -> tuple[int, int]:
        """Returns the id and its port."""
        made = self.new(space)
        self.bind(made, address, port)
        self.listen(made, backlog)
        return made, self.info(made)["src_port"]

    def routed(self, address: str, port: int, made: int | None = None, space: int = TCP,
               qp: bool = True) -> int:
        """An id that is ready to connect."""
        made = self.new(space) if made is None else made
        self.resolve(made, address, port, PATIENCE_MS, "-", 0)
        self.expect("ADDR_RESOLVED")
        self.route(made)
        self.expect("ROUTE_RESOLVED")
        if qp:
            self.qp(made)
        return made

    def request(self) -> int:
        """The id of the next request, with a QP."""
        made: int = self.expect("CONNECT_REQUEST")["id"]
        self.qp(made)
        return made

    def explained(self, *phrases: str) -> None:
        lines = self.process.stderr.splitlines()
        assert any(line.startswith("verbena: ") and all(phrase in line for phrase in phrases)
                   for line in lines), self.process


def connect(server: Shell, client: Shell, address: str, port: int,
            made: int | None = None) -> tuple[int, int]:
    """Connects to a listener, sends a message each way, and returns (passive id, active id)."""
    active = client.routed(address, port, made)
    client.connect(active)
    passive = server.request()
    server.accept(passive)
    client.expect("ESTABLISHED")
    server.expect("ESTABLISHED")
    converse(server, passive, client, active)
    return passive, active


def converse(server: Shell, passive: int, client: Shell, active: int) -> None:
    assert client.send(active, "ping")["status"] == 0
    assert server.receive(passive)["text"] == "ping"
    assert server.send(passive, "pong")["status"] == 0
    assert client.receive(active)["text"] == "pong"
