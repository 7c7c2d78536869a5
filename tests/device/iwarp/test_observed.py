"""--capture and --fault on iWARP."""

import signal
import subprocess
import time

import pytest
from harness import need
from iwarp_peer import (CRC, FLUSHED, PORT_ACTIVE, PORT_ERR, QP_FATAL, SEND, SUCCESS, join,
                        untagged)

FIELDS = ["tcp.srcport", "tcp.flags.str", "iwarp_mpa.key.req", "iwarp_mpa.key.rep",
          "iwarp_rdma.opcode"]


def tshark(path, *arguments):
    need("tshark")
    command = ["tshark", "-nr", path, "--disable-protocol", "rpcordma", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def story(path):
    """Each frame's RDMAP opcode, or else what it is to MPA or to TCP."""
    text = tshark(path, "-T", "fields", *(f"-e{field}" for field in FIELDS))
    return [int(opcode, 0) if opcode else "request" if request else "reply" if reply
            else "".join(filter(str.isupper, flags))
            for _, flags, request, reply, opcode in (row.split("\t") for row in text.splitlines())]


@pytest.mark.parametrize("recording", ["both", "client", "server"])
def test_tshark_finds_each_fpdu_once_even_after_a_kill(stage, workdir, recording):
    client, server = (stage.actor("--capture run.pcap" if recording in (side, "both") else "")
                      for side in ("client", "server"))
    join(client, server)
    server.do("recv", 0, 100)
    client.post("write", 0, 40_000, server.base, server.key)
    client.post("send", 0, 100)
    client.post("read", 0, 5, server.base, server.key)
    assert [client.poll().status for _ in range(3)] == [SUCCESS] * 3
    for actor in (client, server):
        actor.process.signal(signal.SIGSTOP)
    for actor in (client, server):
        actor.process.stop()

    path = workdir / "run.pcap"
    assert story(path)[:11] == ["S", "AS", "A", "request", "reply", 0, 0, 0, 3, 1, 2]
    assert set(story(path)[11:]) <= {"AF"}
    details = tshark(path, "-V", "-o", "tcp.check_checksum:TRUE")
    assert details.count("Good CRC32") == 6
    assert "Expert Info (Warning" not in details and "Expert Info (Error" not in details


def test_a_corrupt_fpdu_ends_the_connection(stage):
    client, server = stage.actor("--fault corrupt=100% --mpa 2"), stage.actor()
    join(client, server)
    server.do("recv", 0, 100)
    client.post("send", 0, 100)
    assert server.poll().status == FLUSHED
    for actor in (client, server):
        assert actor.numbers("async") == [QP_FATAL]
        actor.expect("DISCONNECTED")
        assert "CRC error" in actor.process.stderr
    assert server.counters()["icrc_errors"] == client.counters()["faults_injected"] == 1


def test_delay_holds_back_and_keeps_the_order(stage):
    actor, peer = stage.connected("--fault delay=100ms", flags=CRC)
    start = time.monotonic()
    for size in range(20):
        actor.post("send", 0, size)
    assert peer.receive().payload == b""
    assert time.monotonic() - start >= 0.1
    assert [len(peer.receive().payload) for _ in range(19)] == list(range(1, 20))
    assert [actor.poll().length for _ in range(20)] == list(range(20))


@pytest.mark.ci
def test_a_connection_stalls_while_the_port_is_down_and_then_goes_on(stage):
    start = time.monotonic()
    actor, peer = stage.connected("--fault down=2s+2s")
    actor.do("recv", 0, 10)
    assert actor.numbers("async") == [PORT_ERR]
    actor.post("send", 0, 3)
    peer.send(untagged(SEND, 1, b"late"))
    assert actor.poll().status == SUCCESS
    assert time.monotonic() - start >= 4
    assert actor.poll().status == SUCCESS
    assert peer.receive().opcode == SEND
    assert actor.numbers("async") == [PORT_ACTIVE]
