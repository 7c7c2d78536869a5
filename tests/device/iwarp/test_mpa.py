"""The MPA handshake, against a peer written from RFC 5044 and 6581."""

import contextlib
import errno
import random
import socket
import struct
import time

import pytest
from iwarp_peer import (CRC, ENHANCED, FLUSHED, MARKERS, PEER_TO_PEER, READ_REQUEST, READ_RESPONSE,
                        REJECTED, REPLY, REQUEST, RTR_READ, RTR_SEND, RTR_WRITE, SEND, SUCCESS,
                        WRITE, Peer, Stage, mpa_frame, read_request, tagged, tcp_socket, untagged)

ALL_MODES = PEER_TO_PEER | RTR_SEND | RTR_WRITE | RTR_READ
RTR = {RTR_WRITE: tagged(WRITE, 0, 0), RTR_READ: read_request(1, 0, 0, 0),
       RTR_SEND: untagged(SEND, 1)}


def requested(stage, actor, port, frame):
    peer = stage.dial(port)
    peer.socket.sendall(frame)
    return peer, actor.expect("CONNECT_REQUEST")


def still_serves(stage, actor, port):
    peer, _ = requested(stage, actor, port, mpa_frame(REQUEST))
    actor.do("accept", 1, 1)
    actor.expect("ESTABLISHED")
    return peer.frame().key == REPLY


@pytest.mark.parametrize("options, flags, revision, enhanced", [
    ("", CRC | ENHANCED, 2, ALL_MODES | 3 << 16 | 5),
    ("--no-crc --mpa 2", ENHANCED, 2, 3 << 16 | 5),
    ("--mpa 1", CRC, 1, None)])
def test_the_request_follows_the_options(stage, options, flags, revision, enhanced):
    peer = stage.called_by(stage.actor(options), 3, 5, b"hello")
    assert peer.frame() == (REQUEST, flags, revision, enhanced, b"hello")


@pytest.mark.parametrize("mode, opcode", [(RTR_WRITE, WRITE), (RTR_READ, READ_REQUEST),
                                          (RTR_SEND, SEND)])
def test_the_initiator_sends_the_chosen_rtr(stage, mode, opcode):
    actor = stage.actor()
    peer = stage.called_by(actor)
    peer.frame()
    peer.socket.sendall(mpa_frame(REPLY, ird=2, ord_=3, modes=PEER_TO_PEER | mode, private=b"yes"))
    assert actor.event() == ("ESTABLISHED", 0, 3, 2, b"yes")
    rtr = peer.receive()
    assert (rtr.opcode, rtr.last) == (opcode, True)
    if mode == RTR_READ:
        stag, offset, size = struct.unpack(">IQI", rtr.payload[:16])
        assert size == 0
        peer.send(tagged(READ_RESPONSE, stag, offset))
    actor.post("send", 0, 7, flags=3)
    assert peer.receive().msn == (2 if mode == RTR_SEND else 1)
    assert actor.poll()[:3] == (SUCCESS, 0, 7)


@pytest.mark.parametrize("mode", RTR)
def test_the_responder_is_silent_until_the_rtr(stage, mode):
    actor = stage.actor()
    peer, event = requested(stage, actor, actor.listen(),
                            mpa_frame(REQUEST, 0, 2, 9, PEER_TO_PEER | mode, b"may I"))
    assert event[2:] == (9, 2, b"may I")
    actor.do("recv", 0, 100)
    actor.do("accept", 9, 6, b"you may")
    actor.post("send", 0, 3)
    assert peer.frame() == (REPLY, CRC | ENHANCED, 2, PEER_TO_PEER | mode | 9 << 16 | 2, b"you may")
    peer.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        peer.socket.recv(1)
    peer.socket.settimeout(100)
    peer.send(RTR[mode])
    actor.expect("ESTABLISHED")
    expected = {SEND, READ_RESPONSE} if mode == RTR_READ else {SEND}
    assert {peer.receive().opcode for _ in expected} == expected
    assert actor.poll().length == 3
    peer.send(untagged(SEND, 2 if mode == RTR_SEND else 1, b"first"))
    assert actor.poll().length == 5


@pytest.mark.parametrize("options", ["", "--strict"])
def test_revision_1_is_answered_in_kind_and_the_responder_may_start(stage, options):
    actor = stage.actor(f"--no-crc {options}")
    peer = stage.dial(actor.listen())
    for byte in mpa_frame(REQUEST, 0, revision=1, private=b"old"):
        peer.socket.sendall(bytes([byte]))
    assert actor.expect("CONNECT_REQUEST").private == b"old"
    actor.do("accept", 1, 1)
    actor.expect("ESTABLISHED")
    actor.post("send", 0, 3)
    assert peer.frame() == (REPLY, 0, 1, None, b"")
    peer.crc = False
    assert peer.receive().opcode == SEND


def test_depths_of_all_ones_are_left_to_the_programs(stage):
    actor = stage.actor()
    peer, _ = requested(stage, actor, actor.listen(), mpa_frame(REQUEST, ird=0x3FFF, ord_=0x3FFF))
    actor.do("accept", 2, 2)
    assert peer.frame().enhanced == 0x3FFF3FFF


def test_a_peer_that_demands_markers_gets_them(stage):
    actor, peer = stage.connected(flags=CRC | MARKERS)
    data = random.Random(1).randbytes(70000)
    actor.ask("put", 0, data)
    for size in (484, 0, 1, 480, 488, 2000, 70000):
        actor.post("send", 0, size)
        assert peer.message().payload == data[:size]


@pytest.mark.parametrize("reply, error", [(mpa_frame(REPLY, modes=PEER_TO_PEER), 0x2007),
                                          (mpa_frame(REPLY, ord_=1000), 0x2006)],
                         ids=["no RTR", "too deep"])
def test_impossible_terms_are_terminated(stage, reply, error):
    actor = stage.actor()
    peer = stage.called_by(actor)
    peer.frame()
    peer.socket.sendall(reply)
    assert peer.terminate()[0] == error
    assert actor.event()[:2] == ("CONNECT_ERROR", -errno.EPROTO)


def test_rejections_carry_private_data_both_ways(stage):
    actor = stage.actor()
    peer, _ = requested(stage, actor, actor.listen(), mpa_frame(REQUEST))
    actor.do("reject", b"go away")
    reply = peer.frame()
    assert (reply.flags & REJECTED, reply.private) == (REJECTED, b"go away")
    assert peer.ended()

    peer = stage.called_by(actor)
    peer.frame()
    peer.socket.sendall(mpa_frame(REPLY, REJECTED, private=b"busy"))
    event = actor.expect("REJECTED")
    assert (event.status, event.private) == (-errno.ECONNRESET, b"busy")


def test_a_client_is_told_what_it_has_reached(stage):
    actor = stage.actor()
    peer = stage.called_by(actor)
    peer.socket.sendall(b"SSH-2.0-OpenSSH\r\n")
    assert actor.event()[:2] == ("CONNECT_ERROR", -errno.EPROTO)
    assert "not an MPA Reply" in actor.process.stderr

    peer = stage.called_by(actor)
    peer.frame()
    peer.socket.close()
    assert actor.event()[:2] == ("REJECTED", -errno.ECONNRESET)
    assert "--mpa 1" in actor.process.stderr

    with tcp_socket(stage.host) as deaf:
        deaf.bind((stage.host.address, 0))
        actor.ask("resolve", *deaf.getsockname())
        actor.do("connect", 1, 1)
        assert actor.event()[:2] == ("REJECTED", -errno.ECONNREFUSED)
    assert "nothing listens" in actor.process.stderr


def test_a_listener_that_has_served_us_may_come_back(stage):
    actor = stage.actor()
    first = stage.called_by(actor)
    first.frame()
    first.socket.sendall(mpa_frame(REPLY))
    actor.expect("ESTABLISHED")
    with tcp_socket(stage.host) as door:
        for each in (door, first.socket):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        door.bind(first.socket.getsockname())
        actor.ask("resolve", *door.getsockname())
        actor.do("connect", 1, 1)
        door.listen()
        with door.accept()[0] as second:
            assert second.recv(16) == REQUEST
    actor.expect("REJECTED")
    actor.ask("resolve", *first.socket.getsockname())
    actor.do("connect", 1, 1)
    assert actor.event()[:2] == ("REJECTED", -errno.ECONNREFUSED)


def test_a_new_id_connects_from_the_same_port_while_the_old_connection_closes(stage):
    actor = stage.actor()
    with tcp_socket(stage.host) as door:
        door.bind((stage.host.address, 0))
        door.listen()
        source_port = 0
        for _ in range(3):
            actor.ask("resolve", *door.getsockname(), source_port)
            actor.do("connect", 1, 1)
            connection, (_, port) = door.accept()
            assert source_port in (0, port)
            source_port = port
            peer = Peer(stage.cleanup.enter_context(connection))
            peer.frame()
            peer.socket.sendall(mpa_frame(REPLY))
            actor.expect("ESTABLISHED")
            # The peer does not close, so its TCP puts off acknowledging our FIN.
            actor.do("destroy")


@pytest.mark.parametrize("ending", ["disconnect", "destroy", "exit"])
@pytest.mark.parametrize("options", ["", "--strict"])
def test_a_fin_to_another_host_does_not_chase_its_last_message(two_hosts, ending, options):
    stage = Stage(two_hosts[0])
    with stage.cleanup:
        actor, peer = stage.connected(options, machine=two_hosts[1])
        actor.do("recv", 0, 100)
        sent = time.monotonic()
        peer.send(untagged(SEND, 1, b"last"))
        assert actor.poll().length == 4
        if ending == "exit":
            actor.close()
        else:
            actor.do(ending)
        # A responder that was silent for 20 ms has been sent empty Writes.
        with contextlib.suppress(ConnectionResetError):
            while peer.socket.recv(1, socket.MSG_PEEK):
                segment = peer.receive()
                assert (segment.opcode, segment.payload) == (WRITE, b"")
        assert time.monotonic() - sent > 0.08  # TCP counts in ticks of up to 10 ms


@pytest.mark.parametrize("options", ["", "--strict"])
def test_a_silent_responder_on_another_host_gets_empty_writes(two_hosts, options):
    stage = Stage(two_hosts[0])
    with stage.cleanup:
        _, peer = stage.connected(options, machine=two_hosts[1])
        for segment in peer.receive(), peer.receive():
            assert (segment.opcode, segment.payload) == (WRITE, b"")


def test_garbage_and_cut_or_stalled_requests_harm_nobody_else(stage):
    actor = stage.actor()
    port = actor.listen()
    good = mpa_frame(REQUEST, private=b"private")
    stage.dial(port)
    stage.dial(port).socket.sendall(good[:22])
    for bad in (b"GET / HTTP/1.1\r\n\r\n", random.Random(2).randbytes(5000), mpa_frame(REPLY),
                REQUEST + b"\0\1\xff\xff", REQUEST + b"\x10\2\0\3abc"):
        peer = stage.dial(port)
        peer.socket.sendall(bad)
        assert peer.ended()
    for refused in (mpa_frame(REQUEST, revision=0), mpa_frame(REQUEST, private=bytes(300))):
        peer = stage.dial(port)
        peer.socket.sendall(refused)
        assert peer.frame().flags & REJECTED and peer.ended()
    for length in range(len(good)):
        peer = stage.dial(port)
        peer.socket.sendall(good[:length])
        peer.socket.shutdown(socket.SHUT_WR)
        assert peer.ended()
    assert still_serves(stage, actor, port)
    assert "300 bytes of private data" in actor.process.stderr


def test_a_full_backlog_rejects(stage):
    actor = stage.actor()
    port = actor.listen(backlog=1)
    peers = [stage.dial(port) for _ in range(2)]
    for peer in peers:
        peer.socket.sendall(mpa_frame(REQUEST))
    actor.process.wait_for("the backlog is full")
    actor.expect("CONNECT_REQUEST")
    actor.do("accept", 1, 1)
    assert sorted(peer.frame().flags & REJECTED for peer in peers) == [0, REJECTED]


def test_an_initiator_that_leaves_before_its_rtr_fails_the_accept(stage):
    actor = stage.actor()
    peer, _ = requested(stage, actor, actor.listen(), mpa_frame(REQUEST, modes=ALL_MODES))
    peer.socket.close()
    actor.do("recv", 0, 10)
    actor.do("accept", 1, 1)
    actor.expect("CONNECT_ERROR")
    assert actor.poll().status == FLUSHED


@pytest.mark.slow
def test_every_stalled_step_times_out(stage):
    server, client = stage.actor(), stage.actor()
    port = server.listen()
    silent = stage.dial(port)
    stage.called_by(client)
    requested(stage, server, port, mpa_frame(REQUEST, modes=ALL_MODES))
    server.do("accept", 1, 1)
    assert server.event()[:2] == ("CONNECT_ERROR", -errno.ETIMEDOUT)
    assert silent.ended()
    assert client.event()[:2] == ("UNREACHABLE", -errno.ETIMEDOUT)
    assert still_serves(stage, server, port)
