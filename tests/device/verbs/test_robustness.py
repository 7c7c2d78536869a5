"""Peers that die, stall or misbehave, a broker that dies, and a port that is taken."""

import os
import random
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import wait_until
from harness.device import Ends, Stream, sent


def own_lines(process):
    return [line for line in process.stderr.splitlines() if line.startswith("verbena")]


def expect_progress(client):
    before = sent(client)
    wait_until(lambda: not client.running or sent(client) > before + 100, "more messages")
    assert client.running, client


def finish(stream, *clients, status=0):
    for client in clients:
        client.signal(signal.SIGUSR1)
        client.wait()
    stream.server.wait(status=status)
    assert len(stream.verified()) == len(clients), stream.server


def run_afresh(host, link):
    stream = Stream(host, link)
    stream.client("-n 50").wait()
    stream.server.wait()


def brokers(host):
    return [pid for pid in host.pids() if "broker" in Path(f"/proc/{pid}/comm").read_text()]


def test_a_peer_that_is_gone_gives_a_completion_error(host, link):
    stream = Stream(host, f"{link} --explain")
    client = stream.client("-t 15")
    client.wait_for("sent")
    stream.server.signal(signal.SIGKILL)
    assert "transport retry counter exceeded" in client.wait(status=3).stdout
    assert "its process has ended" in client.stderr and "rq_psn" not in client.stderr
    run_afresh(host, link)


def test_a_peer_that_stalls_for_a_while_loses_nothing(host, link):
    stream = Stream(host, link)
    client = stream.client("-t 21")
    client.wait_for("sent")
    stream.server.signal(signal.SIGSTOP)
    run_afresh(host, link)
    stream.server.signal(signal.SIGCONT)
    expect_progress(client)
    finish(stream, client)


def test_a_receiver_serves_others_while_one_sender_is_stopped_and_then_killed(host, link):
    stream = Stream(host, link, "-c 2")
    victim, survivor = stream.client(), stream.client()
    victim.wait_for("sent")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        victim.signal(number)
        expect_progress(survivor)
    finish(stream, survivor, status=1)


def test_nothing_is_left_after_kill(veth_host, link):
    host, writable = veth_host, "/tmp /var/tmp /dev/shm /run"
    # Fresh file systems for this host alone, with only the build and the work directory in /tmp.
    host.admin(f"""mount -t tmpfs -o mode=1777 tmp /mnt
        for kept in {host.dir} {host.build.dir}; do
            mkdir /mnt/${{kept#/tmp/}}; mount --bind $kept /mnt/${{kept#/tmp/}}
        done
        mount --rbind /mnt /tmp
        for place in /var/tmp /dev/shm /run; do mount -t tmpfs -o mode=1777 tmp $place; done""")
    before = host.admin(f"find {writable}").stdout
    stream = Stream(host, link)
    client = stream.client()
    client.wait_for("sent")
    for process in (stream.server, client):
        process.signal(signal.SIGKILL)
    wait_until(lambda: not host.pids(), "the broker to leave")
    assert host.admin(f"find {writable}").stdout == before
    assert "verbena" not in host.run("cat /proc/net/unix").stdout
    assert not host.listens(4791, "udp")


def test_traffic_outlives_the_broker_and_new_programs_start(veth_host, link):
    stream = Stream(veth_host, link)
    client = stream.client()
    client.wait_for("sent")
    for _ in range(2):
        for pid in wait_until(lambda: brokers(veth_host), "a broker"):
            os.kill(pid, signal.SIGKILL)
        expect_progress(client)
        run_afresh(veth_host, link)
    finish(stream, client)
    wait_until(lambda: not veth_host.pids(), "the broker to leave")


def scribble(pid, chance):
    """Overwrites parts of the rings that our own client shares with its peer, headers first."""
    rings = re.findall(r"^(\w+)-(\w+) rw-s .*ring", Path(f"/proc/{pid}/maps").read_text(), re.M)
    assert rings
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for start, end in ((int(start, 16), int(end, 16)) for start, end in rings):
            reach = chance.choice([512, 8192, end - start])
            for _ in range(reach // 64):
                memory.seek(start + chance.randrange(reach // 8) * 8)
                memory.write(chance.choice([b"\xff" * 8, bytes(8), chance.randbytes(8)]))


@pytest.mark.parametrize("seed", [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.slow)
                                  for seed in range(30)])
def test_a_scribbled_ring_neither_crashes_nor_hangs_the_receiver(veth_host, seed):
    stream = Stream(veth_host, "", "-c 2")
    vandal, bystander = stream.client("-s 100"), stream.client()
    vandal.wait_for("sent")
    vandal.signal(signal.SIGSTOP)
    scribble(vandal.pid, random.Random(seed))
    vandal.signal(signal.SIGCONT)
    expect_progress(bystander)
    vandal.signal(signal.SIGKILL)
    assert vandal.wait(status=None).returncode in (0, 3, -signal.SIGKILL), vandal
    expect_progress(bystander)
    finish(stream, bystander, status=1)


@pytest.fixture
def crowded_host(veth_host):
    with veth_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("", 4791))
        yield veth_host


def test_with_port_4791_taken_a_run_works_within_the_host_and_says_so_once(crowded_host, build):
    stream = Stream(crowded_host, "", "-c 2")
    for process in (stream.client("-n 50"), stream.client("-n 50"), stream.server):
        (line,) = own_lines(process.wait())
        assert "4791" in line
    Ends(crowded_host, crowded_host).transfer(build)


def test_with_port_4791_taken_the_wire_is_refused_in_one_line(crowded_host, build):
    command = crowded_host.rdma([build.program("verbs_scale"), "qps", 2], "--wire")
    (line,) = own_lines(crowded_host.run(command, status=1))
    assert "4791" in line and "--address" in line


def test_a_missing_program_gets_one_line(lo_host):
    (line,) = lo_host.run(lo_host.rdma("no-such-program"), status=127).stderr.splitlines()
    assert "no-such-program" in line


def test_a_bad_fault_text_gets_one_line(lo_host):
    (line,) = lo_host.run(lo_host.rdma("true", "--fault loss=much"), status=2).stderr.splitlines()
    assert "much" in line


def test_a_fork_while_the_first_qp_is_made_spares_the_child(lo_host, build):
    lo_host.run(lo_host.rdma([build.program("verbs_forking")]))
