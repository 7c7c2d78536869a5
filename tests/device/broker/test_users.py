"""Who is the same user across user namespaces, and what one user's programs leave for the rest."""

import json
import os
import signal

import pytest

from harness import Unavailable, need_root, wait_until
from harness.cm import Shell, connect, converse
from test_broker import HERE, brokers

ROOTLESS = ["unshare", "--map-root-user"]
CONTAINERS = {"root": ROOTLESS, "unmapped": ["unshare", "--user"], "nested": ROOTLESS * 2}


class Account:
    """The host, for the programs of one uid under a prefix such as unshare or prlimit."""

    def __init__(self, host, uid, *prefix):
        need_root("a second user")
        host.need_namespace()
        self.build, self.dir, self.host = host.build, host.dir, host
        self.prefix = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *prefix]
        if host.run([*self.prefix, "true"], root=True, status=None).returncode:
            raise Unavailable("needs user namespaces")

    def start(self, command, root=False):
        return self.host.start(command, root=True)

    def rdma(self, command, options):
        return [*self.prefix, *self.host.rdma(command, options)]

    def run(self, *command):
        return self.host.run([*self.prefix, *command], root=True).stdout

    def sees(self, shell):
        report = json.loads(self.run(self.build.verbena, "stat", "--json"))
        return f'"pid": {shell.process.pid},' in json.dumps(report)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_two_users_in_containers_are_two_users(lo_host, container):
    first, second = (Account(lo_host, uid, *container) for uid in (54321, 54322))
    server, other_user = Shell(first), Shell(second)
    port = server.listener(HERE)[1]
    other_user.connect(other_user.routed(HERE, port))
    other_user.expect("REJECTED", 8)
    assert len(brokers(lo_host)) == 2
    assert first.sees(server) and not second.sees(server)
    connect(other_user, Shell(second), HERE, other_user.listener(HERE)[1])


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("order", [1, -1], ids=["inside first", "outside first"])
def test_one_user_is_one_inside_and_outside(lo_host, container, order):
    accounts = [Account(lo_host, 54321, *container), Account(lo_host, 54321)][::order]
    server, client = map(Shell, accounts)
    connect(server, client, HERE, server.listener(HERE)[1])
    assert len(brokers(lo_host)) == 1
    assert accounts[1].sees(server)
    assert server.process.stderr + client.process.stderr == ""


def test_the_hosts_root_sees_into_a_rootless_container(lo_host):
    shell = Shell(Account(lo_host, 54321, *ROOTLESS))
    shell.listener(HERE)
    assert Account(lo_host, 0).sees(shell)


def test_brokers_leave_room_for_other_descriptors_in_flight(lo_host):
    user = Account(lo_host, 54323, "prlimit", "--nofile=64")
    shells = [Shell(user, f"--address 127.0.0.{last}") for last in range(2, 7)]
    for shell in shells:
        shell.listener("0.0.0.0")
    user.run("python3", "-Sc", "import socket as s; a, b = s.socketpair(); "
             "s.send_fds(a, [b'.'], [0])")


def test_a_broker_at_its_limit_says_so_and_serves_on(lo_host):
    server = Shell(Account(lo_host, 54324, "prlimit", "--nofile=30"), "--wire")
    port = server.listener(HERE)[1]
    user = Account(lo_host, 54324)
    shells = [Shell(user, "--wire") for _ in range(6)]
    errors = [shell.error("listen", shell.new(), 1) for shell in shells]
    assert errors == [None] * 5 + ["EMFILE"]
    assert "limit of 30 open files" in shells[-1].process.stderr
    connect(server, shells[0], HERE, port)


def test_a_limit_on_processes_is_named(lo_host):
    shell = Shell(Account(lo_host, 54325, "prlimit", "--nproc=2"))
    assert shell.error("listen", shell.new(), 1) == "ENOMEM"
    assert "limit on processes" in shell.process.stderr


def test_a_paused_broker_disconnects_nobody(lo_host):
    lo_host.need_namespace()
    server, client = Shell(lo_host), Shell(lo_host)
    passive, active = connect(server, client, HERE, server.listener(HERE)[1])
    (broker,) = brokers(lo_host)
    os.kill(broker, signal.SIGSTOP)
    wait_until(lambda: ") T " in open(f"/proc/{broker}/stat").read(), "the broker to stop")
    # Each listener is two messages, and these are more than the connection holds.
    for _ in range(1200):
        made = client.new()
        client.tell("listen", made, 1)
        client.tell("destroy", made)
    converse(server, passive, client, active)
    os.kill(broker, signal.SIGCONT)
    connect(client, server, HERE, client.listener(HERE)[1])
    converse(server, passive, client, active)
    assert brokers(lo_host) == [broker]
