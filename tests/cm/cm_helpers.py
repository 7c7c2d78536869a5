"""Driving cm_shell, and running the stock librdmacm programs."""

import errno
import itertools
import json
import os

from harness import Guest, need, wait_until
from harness.device import stat

TCP, UDP, IB = 0x106, 0x111, 0x13f
TOS, REUSEADDR, AFONLY, ACK_TIMEOUT = range(4)
SYNCHRONOUS = -1
TRANSPORTS = ["roce", "iwarp"]
UDADDY_PORT = 7174
PATIENCE_MS = 100_000


def pattern(length, room=0):
    """cm_shell's private data in hex, padded as RoCE pads it."""
    return bytes(range(1, length + 1)).ljust(room, b"\0").hex()


class Shell:
    """One cm_shell process with channel 0 open. An unknown method is one of its commands."""

    _numbers = itertools.count()

    def __init__(self, host, options="", root=False):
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

    def __del__(self):
        self._input.close()

    def tell(self, *words):
        self._input.write(" ".join(map(str, words)).encode() + b"\n")
        self._asked += 1

    def answer(self):
        def line():
            running = self.process.running
            lines = self.process.stdout.split("\n")[:-1]
            assert running or len(lines) >= self._asked, self.process
            return len(lines) >= self._asked and lines[self._asked - 1]
        return json.loads(wait_until(line, f"answer {self._asked} of {self.process.label}"))

    def error(self, *words):
        """The name of the errno that a command gives, or None."""
        self.tell(*words)
        return errno.errorcode.get(self.answer()["errno"])

    def __getattr__(self, command):
        def call(*words):
            assert self.error(command, *words) is None, f"{command} {words}: {self.process}"
            return self.answer()
        return call

    def new(self, space=TCP, channel=0):
        return self.id(channel, space)["id"]

    def expect(self, event, status=0, channel=0):
        got = self.event(channel, PATIENCE_MS)
        while got["event"] == "TIMEWAIT_EXIT" != event:
            got = self.event(channel, PATIENCE_MS)
        assert (got["event"], got["status"], got["readable"]) == (event, status, 1), self.process
        return got

    def listener(self, address, port=0, backlog=16, space=TCP):
        """Returns the id and its port."""
        made = self.new(space)
        self.bind(made, address, port)
        self.listen(made, backlog)
        return made, self.info(made)["src_port"]

    def routed(self, address, port, made=None, space=TCP, qp=True):
        """An id that is ready to connect."""
        made = self.new(space) if made is None else made
        self.resolve(made, address, port, PATIENCE_MS, "-", 0)
        self.expect("ADDR_RESOLVED")
        self.route(made)
        self.expect("ROUTE_RESOLVED")
        if qp:
            self.qp(made)
        return made

    def request(self):
        """The id of the next request, with a QP."""
        made = self.expect("CONNECT_REQUEST")["id"]
        self.qp(made)
        return made

    def explained(self, *phrases):
        lines = self.process.stderr.splitlines()
        assert any(line.startswith("verbena: ") and all(phrase in line for phrase in phrases)
                   for line in lines), self.process


def connect(server, client, address, port, made=None):
    """Connects to a listener, sends a message each way, and returns (passive id, active id)."""
    active = client.routed(address, port, made)
    client.connect(active)
    passive = server.request()
    server.accept(passive)
    client.expect("ESTABLISHED")
    server.expect("ESTABLISHED")
    converse(server, passive, client, active)
    return passive, active


def converse(server, passive, client, active):
    assert client.send(active, "ping")["status"] == 0
    assert server.receive(passive)["text"] == "ping"
    assert server.send(passive, "pong")["status"] == 0
    assert client.receive(active)["text"] == "pong"


def await_listener(machine, port, server):
    """Waits until an id listens. On RoCE no TCP socket shows it."""
    def listens():
        assert server.running, server
        if isinstance(machine, Guest):
            rows = machine.run("rdma resource show cm_id").stdout.splitlines()
            return any("LISTEN" in row and f":{port} " in row + " " for row in rows)
        return any(each["state"] == "LISTEN" and each["local"].endswith(f":{port}")
                   for each in stat(machine)["endpoints"])
    wait_until(listens, f"a listener on port {port}")


# The server's command, the client's, and what the client must print.
STOCK = {
    "rping": ("rping -s -V -C 20 -S 3000 -a {address} -p {port}",
              "rping -c -V -v -C 20 -S 3000 -a {address} -p {port}", "rdma-ping-19:"),
    "rping-own-qp": ("rping -s -q -V -C 5 -a {address} -p {port}",
                     "rping -c -q -V -v -C 5 -a {address} -p {port}", "rdma-ping-4:"),
    "ucmatose": ("ucmatose -c 4 -b {address} -p {port}",
                 "ucmatose -c 4 -s {address} -p {port}", "return status 0"),
    "ucmatose-migrate": ("ucmatose -m -b {address} -p {port}",
                         "ucmatose -m -t 32 -a 14 -s {address} -p {port}", "return status 0"),
    "rdma_server": ("rdma_server -s {address} -p {port}",
                    "rdma_client -s {address} -p {port}", "rdma_client: end 0"),
    "rstream": ("rstream -T v -S 70000 -C 20 -I 2 -b {address} -p {port}",
                "rstream -T v -S 70000 -C 20 -I 2 -s {address} -p {port}", "custom"),
    "ib_write_bw": ("ib_write_bw -F -R -q 16 -n 20 -p {port}",
                    "ib_write_bw -F -R -q 16 -n 20 -p {port} {address}", "65536"),
    "udaddy": ("udaddy -c 3 -b {address}", "udaddy -c 3 -s {address}", "return status 0"),
    "rdma_xserver": ("rdma_xserver -c x -p {port}",
                     "rdma_xclient -c x -s {address} -p {port}", "end 0"),
}


def run_stock(name, server_machine, client_machine, address, options=""):
    *commands, proof = STOCK[name]
    port = UDADDY_PORT if name == "udaddy" else server_machine.free_port()
    server_line, client_line = (
        command.format(address=address, port=port)
        for command in commands)
    need(server_line.split()[0])
    server = server_machine.start(server_machine.rdma(server_line, options))
    await_listener(server_machine, port, server)
    client = client_machine.run(client_machine.rdma(client_line, options))
    assert proof in client.stdout, client
    return server.wait(), client
