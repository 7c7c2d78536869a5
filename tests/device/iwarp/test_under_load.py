"""Two of our own ends, with full sockets and with many connections."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import need, wait_until
from harness.device import Ends, status_field
from iwarp_peer import SUCCESS, join

PART = 4 << 20


@pytest.mark.parametrize("options", ["", "--no-crc"])
def test_both_ends_write_read_and_send_at_once(stage, options):
    actors = stage.actor(options), stage.actor(options)
    join(*actors)
    data = [random.Random(seed).randbytes(PART) for seed in (1, 2)]
    for actor, own in zip(actors, data):
        actor.ask("put", 0, own)
        actor.do("recv", 3 * PART, PART)
    for actor, other in (actors, actors[::-1]):
        for _ in range(4):
            actor.post("read", PART, PART, other.base, other.key)
            actor.post("write", 0, PART, other.base + 2 * PART, other.key)
        actor.post("send", 0, PART)
    for actor in actors:
        assert [actor.poll().status for _ in range(10)] == [SUCCESS] * 10
    for actor, others in zip(actors, data[::-1]):
        assert actor.get(PART, 3 * PART) == others * 3


@pytest.mark.ci
def test_a_receiver_that_falls_behind_loses_nothing(lo_host):
    ends = Ends(lo_host, lo_host, "--transport iwarp")
    rows = ends.perftest("ib_send_bw", "-R -s 8 -n 100000 -N")
    assert rows[0][:2] == [8, 100000]


@pytest.mark.slow
def test_500_blocked_connections_hold_little_memory(lo_host):
    need("ib_write_bw")
    port = lo_host.free_port()
    command = f"ib_write_bw -R -F -q 500 -t 8 --run_infinitely -p {port}"
    lo_host.admin("echo 4096 16384 65536 >/proc/sys/net/ipv4/tcp_wmem")
    server = lo_host.start(lo_host.rdma(command, "--transport iwarp"))
    lo_host.wait_port(port, server)
    client = lo_host.start(lo_host.rdma(f"stdbuf -oL {command} 127.0.0.1", "--transport iwarp"))

    def blocked():
        rows = lo_host.run(f"ss -Htn dport = :{port}").stdout.splitlines()
        return sum(int(row.split()[2]) > 32768 for row in rows)

    wait_until(blocked, "traffic")
    server.signal(signal.SIGSTOP)
    wait_until(lambda: blocked() == 500, "every socket to fill")
    buffers = 500 * 2 * 64  # perftest's own, in KiB
    assert status_field(client.pid, "VmHWM") < buffers + 48 * 1024


def test_posts_that_wait_for_a_batch_leave_before_a_disconnect(stage):
    sender, receiver = stage.actor(), stage.actor()
    join(sender, receiver)
    for _ in range(10):
        receiver.do("recv", 0, 8)
    sender.do("burst", 10, 8, 1)
    for actor in (sender, receiver):
        assert [actor.poll().status for _ in range(10)] == [SUCCESS] * 10


def test_sends_that_arrived_succeed_though_the_rest_of_their_batch_never_goes(stage):
    stage.host.need_namespace()
    stage.host.admin("echo 4096 16384 65536 >/proc/sys/net/ipv4/tcp_wmem\n"
                     "echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem")
    sender, receiver = stage.actor(), stage.actor()
    join(sender, receiver)
    for _ in range(8):
        receiver.do("recv", 0, 4096)
    receiver.process.signal(signal.SIGSTOP)
    sender.do("burst", 200, 4096, 0)
    assert [sender.poll().status for _ in range(8)] == [SUCCESS] * 8


def test_exit_waits_for_a_stopped_peer_to_take_the_sends_that_have_completed(stage):
    stage.host.need_namespace()
    stage.host.admin("echo 4096 1000000 1000000 >/proc/sys/net/ipv4/tcp_wmem\n"
                     "echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem")
    sender, receiver = stage.actor(), stage.actor()
    join(sender, receiver)
    for _ in range(60):
        receiver.do("recv", 0, 4096)
    receiver.process.signal(signal.SIGSTOP)
    sender.do("burst", 60, 4096, 0)
    assert [sender.poll().status for _ in range(60)] == [SUCCESS] * 60
    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(sender.close)
        try:
            sender.process.wait_for("waiting to exit")
            assert sender.process.running
        finally:
            receiver.process.signal(signal.SIGCONT)
        leaving.result()
    assert [receiver.poll().status for _ in range(60)] == [SUCCESS] * 60
