"""The broker: its death, its absence, and a port that it cannot have."""

import contextlib
import errno
import os
import shutil
import signal
from pathlib import Path
from socket import SOCK_DGRAM

import pytest

from harness import need_root, wait_until
from harness.cm import Shell, connect, converse

HERE = "127.0.0.1"


def brokers(host):
    """Those of the host's network namespace, in whatever other namespaces they are."""
    network = os.readlink(f"/proc/{host.need_namespace().pid}/ns/net")
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "comm").read_text() == "verbena-broker\n" and \
                    os.readlink(entry / "ns/net") == network:
                found.append(int(entry.name))
    return found


def replace_broker(host):
    (old,) = brokers(host)
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: set(brokers(host)) - {old}, "a new broker")


def test_it_comes_with_the_first_listener_and_leaves_after_the_last(lo_host):
    shell = Shell(lo_host)
    made = shell.new()
    shell.bind(made, HERE, 0)
    assert not brokers(lo_host) and not lo_host.listens(4791, "udp")
    shell.listen(made, 1)
    (broker,) = brokers(lo_host)
    assert lo_host.listens(4791, "udp")
    assert os.getsid(broker) == broker and os.readlink(f"/proc/{broker}/cwd") == "/"
    files = {os.readlink(path).split(":")[0] for path in Path(f"/proc/{broker}/fd").iterdir()}
    assert files == {"/dev/null", "socket", "anon_inode"}  # the last is a pidfd
    shell.destroy(made)
    wait_until(lambda: not brokers(lo_host), "the broker to leave")
    assert not lo_host.listens(4791, "udp")


def test_processes_that_start_together_share_one(lo_host):
    shells = [Shell(lo_host) for _ in range(8)]
    ids = [shell.new() for shell in shells]
    for shell, made in zip(shells, ids):
        shell.tell("listen", made, 1)
    assert [shell.answer()["errno"] for shell in shells] == [0] * 8
    assert len(brokers(lo_host)) == 1
    assert not any(shell.process.stderr for shell in shells)


@pytest.mark.parametrize("options", ["", "--wire"])
def test_a_successor_learns_the_listeners_and_the_exit_messages(lo_host, options):
    server, client = Shell(lo_host, options), Shell(lo_host, options)
    port = server.listener(HERE)[1]
    passive, active = connect(server, client, HERE, port)
    for _ in range(3):
        replace_broker(lo_host)
        converse(server, passive, client, active)
    newcomer = Shell(lo_host, options)
    connect(server, newcomer, HERE, port)
    client.process.signal(signal.SIGKILL)
    assert server.expect("DISCONNECTED")["id"] == passive
    assert server.process.stderr + newcomer.process.stderr == ""


def test_a_peer_that_dies_with_the_broker_still_disconnects(lo_host):
    server, client = Shell(lo_host), Shell(lo_host)
    connect(server, client, HERE, server.listener(HERE)[1])
    (broker,) = brokers(lo_host)
    os.kill(broker, signal.SIGSTOP)
    client.process.signal(signal.SIGKILL)
    client.process.wait(status=-signal.SIGKILL)
    os.kill(broker, signal.SIGKILL)
    server.expect("DISCONNECTED")


def test_in_a_pod_the_others_outlive_the_first_container(lo_host):
    need_root("a PID namespace")

    class Container:
        """The host, for programs that each get PID and mount namespaces of their own."""

        build, dir, start = lo_host.build, lo_host.dir, lo_host.start

        @staticmethod
        def rdma(command, options):
            return ["unshare", "--pid", "--mount-proc", "--kill-child",
                    *lo_host.rdma(command, options)]

    first, server, client = (Shell(Container, root=True) for _ in range(3))
    first.listener(HERE)
    (old,) = brokers(lo_host)
    port = server.listener(HERE)[1]
    doomed, _ = connect(server, first, HERE, port)
    passive, active = connect(server, client, HERE, port)
    first.process.signal(signal.SIGKILL)
    wait_until(lambda: old not in brokers(lo_host), "the broker to die with its container")
    assert server.expect("DISCONNECTED")["id"] == doomed
    converse(server, passive, client, active)
    connect(server, Shell(Container, root=True), HERE, port)


def test_with_the_port_taken_connections_stay_within_the_host(two_hosts):
    host, far = two_hosts
    squatter = Shell(host)
    fd = squatter.socket(SOCK_DGRAM, "0.0.0.0", 4791, 0)["fd"]
    server, client = Shell(host), Shell(host)
    port = server.listener(host.address)[1]
    passive, _ = connect(server, client, host.address, port)
    client.connect(client.routed(host.address, port + 1))
    client.expect("REJECTED", 8)
    client.connect(client.routed(far.address, port))
    client.expect("UNREACHABLE", -errno.EADDRINUSE)
    for shell in server, client:
        (line,) = shell.process.stderr.splitlines()
        assert "4791" in line and "--address" in line and "--transport iwarp" in line
    client.process.signal(signal.SIGKILL)
    assert server.expect("DISCONNECTED")["id"] == passive

    # Once the port is free, new processes get it, and still reach the old ones.
    squatter.socket_close(fd)
    newcomer = Shell(host)
    connect(server, newcomer, host.address, port)
    assert newcomer.process.stderr == ""


def test_a_users_client_of_roots_server_is_told_the_remedy(lo_host):
    need_root("a second user")
    server, client = Shell(lo_host, root=True), Shell(lo_host)
    client.connect(client.routed(HERE, server.listener(HERE)[1]))
    client.expect("REJECTED", 8)
    (line,) = client.process.stderr.splitlines()
    assert "another user" in line and "--address" in line


def test_two_users_connect_with_an_address_each(lo_host):
    need_root("a second user")
    server = Shell(lo_host, "--address 127.0.0.2", root=True)
    client = Shell(lo_host, "--address 127.0.0.3")
    connect(server, client, "127.0.0.2", server.listener("0.0.0.0")[1])
    assert server.process.stderr + client.process.stderr == ""


def test_junk_on_the_port_harms_nothing(lo_host):
    lo_host.need_namespace()
    server = Shell(lo_host)
    port = server.listener(HERE)[1]
    before = brokers(lo_host)
    lo_host.run(["python3", "-c", """if True:
        import random, socket
        random.seed(1)
        out = socket.socket(type=socket.SOCK_DGRAM)
        for size in [*range(300), *[280] * 300, 9000]:
            header = bytes.fromhex("6400ffff00000001000000008001000000000001")
            out.sendto((header + random.randbytes(size))[:size], ("127.0.0.1", 4791))"""])
    connect(server, Shell(lo_host), HERE, port)
    assert brokers(lo_host) == before


@pytest.mark.parametrize("stand_in, reason", [(None, "No such file"), ("/bin/false", "it ends")])
def test_a_broker_that_cannot_run_gets_one_line(lo_host, build, workdir, stand_in, reason):
    lo_host.need_namespace()
    for name in "bin", "lib":
        shutil.copytree(build.dir / name, workdir / name, symlinks=True)
    (workdir / "lib/verbena/verbena-broker").unlink()
    if stand_in:
        shutil.copy(stand_in, workdir / "lib/verbena/verbena-broker")
    process = lo_host.run([workdir / "bin/verbena", "run", build.program("cm_shell")],
                          stdin=b"channel\nid 0 0x106\nlisten 0 1\nlisten 0 1\n")
    (line,) = process.stderr.splitlines()
    assert f"verbena-broker: {reason}" in line


def test_started_by_hand_it_says_what_it_is(lo_host, build):
    process = lo_host.run([build.dir / "lib/verbena/verbena-broker"], status=2)
    assert "Verbena starts" in process.stderr


def test_a_successor_keeps_steering_to_the_sockets_of_further_engines(lo_host, build):
    """The program's UC and UD streams fail if a packet is lost or out of order."""
    def sockets():
        tables = Path(f"/proc/{lo_host.need_namespace().pid}/net").glob("udp*")
        return sum(table.read_text().count(f":{4791:04X} ") for table in tables)

    lo_host.need_namespace()
    command = [build.program("verbs_stress"), "moving", 24, 2]
    program = lo_host.start(lo_host.rdma(command, "--wire"))
    wait_until(lambda: sockets() > 2, "a socket beside the broker's and the process's")
    replace_broker(lo_host)
    program.wait()
