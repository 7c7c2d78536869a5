"""DDP and RDMAP, against a peer written from RFC 5040, 5041 and 7306."""

import errno
import random
import socket
import struct
import sys

import pytest
from harness import wait_until
from iwarp_peer import (ATOMIC_REQUEST, ATOMIC_RESPONSE, BAD_RESP_ERR, CRC, FENCE, FLUSHED,
                        IMMEDIATE, IMMEDIATE_SE, LOC_LEN_ERR, LOC_PROT_ERR, LOC_QP_OP_ERR, ONES,
                        QP_ACCESS_ERR, QP_FATAL, QP_REQ_ERR, READ_REQUEST, READ_RESPONSE,
                        REGION_SIZE, REM_ACCESS_ERR, SEND, SEND_INV, SEND_SE, SEND_SE_INV,
                        SIGNALED, SOLICITED, SUCCESS, TERMINATE, WR, WRITE, atomic_request,
                        read_request, tagged, untagged)

DATA = random.Random(7).randbytes(100_000)
SIZES = [0, 1, 2, 3, 4, 4095, 4096, 32767, 32768, 32769, 65536, 100_000]
both_ways = pytest.mark.parametrize("options, flags", [("", CRC), ("--no-crc", 0)],
                                    ids=["crc", "no crc"])


def answer(peer, request, data):
    stag, offset, size = struct.unpack(">IQI", request.payload[:16])
    assert (request.opcode, size) == (READ_REQUEST, len(data))
    peer.send(*(tagged(READ_RESPONSE, stag, offset + at, data[at:at + 9001], at + 9001 >= size)
                for at in range(0, size or 1, 9001)))


@both_ways
def test_what_we_send_is_what_the_rfcs_describe(stage, options, flags):
    actor, peer = stage.connected(options, flags=flags)
    actor.ask("put", 0, DATA)
    for msn, size in enumerate(SIZES, 1):
        actor.post("send", 0, size)
        actor.post("write", 0, size, 0x5000, 0xABCD)
        actor.post("read", 200_000, size, 0x6000, 0xBCDE)
        assert peer.message() == (SEND, True, 0, 0, 0, msn, DATA[:size])
        assert peer.message() == (WRITE, True, 0xABCD, 0x5000, None, None, DATA[:size])
        request = peer.message()
        assert (request.msn, request.payload[16:]) == (msn, struct.pack(">IQ", 0xBCDE, 0x6000))
        answer(peer, request, DATA[-size:] if size else b"")
        assert [actor.poll()[:2] for _ in range(3)] == [(SUCCESS, 0), (SUCCESS, 1), (SUCCESS, 2)]
        assert actor.get(200_000, size) == (DATA[-size:] if size else b"")


@both_ways
def test_a_stream_may_be_cut_anywhere(stage, options, flags):
    actor, peer = stage.connected(options, flags=flags)
    actor.do("recv", 100_000, 70_000)
    stream = b"".join(map(peer.fpdu, [
        untagged(SEND, 1, DATA[:65517], last=False),
        tagged(WRITE, actor.key, actor.base, DATA[:65521], last=False),
        tagged(WRITE, actor.key, actor.base + 65521, DATA[65521:]),
        untagged(SEND, 1, DATA[65517:70_000], offset=65517),
        read_request(1, len(DATA), actor.key, actor.base)]))
    chance = random.Random(3)
    while stream:
        size = chance.choice([1, 2, 3, 17, 1000, 20_000])
        peer.socket.sendall(stream[:size])
        stream = stream[size:]
    assert peer.message() == (READ_RESPONSE, True, 0x77, 0x1000, None, None, DATA)
    assert actor.poll()[:3] == (SUCCESS, 128, 70_000)
    assert actor.get(100_000, 70_000) == DATA[:70_000]


def test_flags_invalidation_and_immediate_data_choose_the_opcode(stage):
    actor, peer = stage.connected()
    actor.post("send", flags=SOLICITED)
    actor.post("send_inv", a=0x1234)
    actor.post("send_inv", a=0x2345, flags=SOLICITED)
    actor.post("write_imm", 0, 5, 8, 9, a=0x01020304)
    actor.post("write_imm", a=5, flags=SOLICITED)
    got = [peer.receive() for _ in range(7)]
    assert [(each.opcode, each.msn) for each in got] == [
        (SEND_SE, 1), (SEND_INV, 2), (SEND_SE_INV, 3), (WRITE, None), (IMMEDIATE, 4),
        (WRITE, None), (IMMEDIATE_SE, 5)]
    assert (got[1].stag, got[2].stag, got[4].payload) == (0x1234, 0x2345, b"\1\2\3\4\0\0\0\0")
    assert actor.numbers("post", WR["send_imm"], 0, 0, 0) == [errno.EINVAL]


def test_immediate_data_completes_a_receive_with_the_length_of_its_write(stage):
    actor, peer = stage.connected()
    actor.do("recv", 0, 0)
    peer.send(tagged(WRITE, actor.key, actor.base, b"abc", last=False),
              tagged(WRITE, actor.key, actor.base + 3, b"de"),
              untagged(IMMEDIATE, 1, b"\1\2\3\4\0\0\0\0"))
    assert actor.poll() == (SUCCESS, 129, 5, 2, 0x01020304)


def test_a_send_invalidates_a_window(stage):
    actor, peer = stage.connected()
    (window,) = actor.numbers("window")
    assert actor.poll().status == SUCCESS
    actor.do("recv", 100, 10)
    peer.send(tagged(WRITE, window, actor.base, b"in"), untagged(SEND_INV, 1, b"x", stag=window),
              tagged(WRITE, window, actor.base, b"no"))
    assert actor.poll() == (SUCCESS, 128, 1, 8, window)
    assert peer.terminate()[0] == 0x1100
    assert actor.get(0, 2) == b"in"


def test_our_atomics_carry_the_masks_of_plain_ones(stage):
    actor, peer = stage.connected()
    actor.post("fetch_add", 0, 8, 0x80, 0x99, a=5)
    actor.post("cmp_swap", 8, 8, 0x88, 0x99, a=6, b=7)
    for msn, fields in enumerate([(0, 0x99, 0x80, 5, 0, 0, ONES),
                                  (2, 0x99, 0x88, 7, ONES, 6, ONES)], 1):
        request = peer.receive()
        code, name, *rest = struct.unpack(">IIIQQQQQ", request.payload)
        assert (request.opcode, request.msn, code, *rest) == (ATOMIC_REQUEST, msn, *fields)
        peer.send(untagged(ATOMIC_RESPONSE, msn, struct.pack(">IQ", name, 40 + msn)))
        assert actor.poll().status == SUCCESS
    assert actor.get(0, 16) == struct.pack("=QQ", 41, 42)


@both_ways
def test_a_peers_atomics_obey_their_masks_and_wait_for_earlier_reads(stage, options, flags):
    actor, peer = stage.connected(options, flags=flags)
    actor.ask("put", 0, struct.pack("=Q", 0x1_FFFF_FFFF))
    where = actor.key, actor.base
    peer.send(read_request(1, 8192, *where),
              atomic_request(2, 0, *where, 0x1_0000_0002, 1 << 31),
              atomic_request(3, 2, *where, 0xAABB, 0xFF00, 0x7700_0001, 0xFF),
              atomic_request(4, 2, *where, 0, ONES, 1))
    assert int.from_bytes(peer.receive().payload[:8], sys.byteorder) == 0x1_FFFF_FFFF
    assert [struct.unpack(">IQ", peer.receive().payload) for _ in range(3)] == [
        (1002, 0x1_FFFF_FFFF), (1003, 0x2_0000_0001), (1004, 0x2_0000_AA01)]
    assert actor.get(0, 8) == struct.pack("=Q", 0x2_0000_AA01)


def test_reads_keep_to_the_depth_and_a_fence_waits_for_them(stage):
    actor, peer = stage.connected(depth=1)
    actor.ask("put", 0, b"old")
    actor.post("read", 10, 3)
    actor.post("read", 0, 3)
    actor.post("send", 0, 3, flags=SIGNALED | FENCE)
    first = peer.receive()
    peer.send(read_request(1, 0, 0, 0))
    assert peer.receive().opcode == READ_RESPONSE
    answer(peer, first, b"one")
    answer(peer, peer.receive(), b"new")
    assert peer.receive().payload == b"new"


def with_byte(ulpdu, index, value):
    return ulpdu[:index] + bytes([value]) + ulpdu[index + 1:]


def other_key(actor, rights, foreign=0):
    return actor.numbers("register", rights, foreign)[0]


# The errors are those of RFC 5040, section 4.8, and RFC 5041, section 7.2.
REFUSALS = {
    "write, wrong key": (lambda a: tagged(WRITE, a.key ^ 256, a.base, b"x"), 0x1100),
    "write, too far": (lambda a: tagged(WRITE, a.key, a.base + REGION_SIZE - 1, b"xy"), 0x1101),
    "write, other PD": (lambda a: tagged(WRITE, other_key(a, 7, 1), a.base, b"x"), 0x1102),
    "write, wrapping": (lambda a: tagged(WRITE, a.key, ONES, b"xyz"), 0x1103),
    "write, no right": (lambda a: tagged(WRITE, other_key(a, 5), a.base, b"x"), 0x0102),
    "write, version": (lambda a: with_byte(tagged(WRITE, a.key, a.base, b"x"), 0, 0xC2), 0x1104),
    "read, wrong key": (lambda a: read_request(1, 1, a.key ^ 256, a.base), 0x0100),
    "read, too far": (lambda a: read_request(1, REGION_SIZE + 1, a.key, a.base), 0x0101),
    "read, no right": (lambda a: read_request(1, 1, other_key(a, 3), a.base), 0x0102),
    "read, other PD": (lambda a: read_request(1, 1, other_key(a, 7, 1), a.base), 0x0103),
    "read, wrapping": (lambda a: read_request(1, 3, a.key, ONES), 0x0104),
    "read, too long": (lambda a: read_request(1, 1, a.key, a.base) + bytes(99), 0x1205),
    "read, cut short": (lambda a: read_request(1, 1, a.key, a.base)[:-1], 0x02FF),
    "atomic, misaligned": (lambda a: atomic_request(1, 0, a.key, a.base + 4, 1, 0), 0x0207),
    "atomic, reserved": (lambda a: atomic_request(1, 1, a.key, a.base, 1, 0), 0x0206),
    "send, wrong MSN": (lambda a: untagged(SEND, 2, b"x"), 0x1203),
    "send, wrong offset": (lambda a: untagged(SEND, 1, b"x", offset=1), 0x1204),
    "send, no receive": (lambda a: untagged(SEND, 1, b"x"), 0x1202),
    "queue": (lambda a: with_byte(untagged(SEND, 1), 9, 4), 0x1201),
    "DDP version": (lambda a: with_byte(untagged(SEND, 1), 0, 0x40), 0x1206),
    "RDMAP version": (lambda a: with_byte(untagged(SEND, 1), 1, 0x83), 0x0205),
    "opcode": (lambda a: untagged(15, 1), 0x0206),
    "response to nothing": (lambda a: tagged(READ_RESPONSE, a.key, a.base, b"x"), 0x0206),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_segment_touches_nothing_and_gets_its_terminate(stage, case):
    make, expected = REFUSALS[case]
    actor, peer = stage.connected()
    ulpdu = make(actor)
    peer.send(ulpdu, tagged(WRITE, actor.key, actor.base, b"after"))
    error, rest = peer.terminate()
    protection = expected >> 8 == 0x01
    quotes_read = protection and case.startswith("read")
    quoted = 46 if quotes_read else 14 if ulpdu[0] & 0x80 else 18
    assert error == expected
    assert struct.unpack(">HH", rest[:4]) == (0xE000 if quotes_read else 0xC000, len(ulpdu))
    assert rest[4:] == ulpdu[:quoted]
    access = protection or 0x1100 <= expected <= 0x1103
    assert actor.numbers("async") == [QP_ACCESS_ERR if access else QP_REQ_ERR]
    actor.expect("DISCONNECTED")
    assert actor.get(0, 16) + actor.get(REGION_SIZE - 16, 16) == bytes(32)
    assert "verbena: QP" in actor.process.stderr


def test_a_bad_crc_places_nothing(stage):
    actor, peer = stage.connected()
    fpdu = peer.fpdu(tagged(WRITE, actor.key, actor.base, b"data"))
    peer.socket.sendall(fpdu.replace(b"data", b"dbta"))
    assert peer.terminate() == (0x2002, b"\0\0")
    assert actor.numbers("async") == [QP_FATAL]
    assert actor.get(0, 4) == bytes(4)
    counters = actor.counters()
    assert (counters["icrc_errors"], counters["naks_sent"]) == (1, 1)


def test_earlier_reads_are_answered_before_a_terminate(stage):
    actor, peer = stage.connected(depth=2)
    peer.send(*(read_request(msn, 4, actor.key, actor.base) for msn in (1, 2, 3)))
    assert [peer.receive().opcode for _ in range(2)] == [READ_RESPONSE] * 2
    assert peer.terminate()[0] == 0x1202


def test_a_receive_that_is_too_small_fails(stage):
    actor, peer = stage.connected()
    actor.do("recv", 0, 3)
    peer.send(untagged(SEND, 1, b"four"))
    assert peer.terminate()[0] == 0x1205
    assert actor.poll().status == LOC_LEN_ERR
    assert actor.get(3, 1) == b"\0"


def test_a_response_cannot_leave_its_buffer(stage):
    actor, peer = stage.connected()
    actor.post("read", 0, 3)
    stag, offset = struct.unpack(">IQ", peer.receive().payload[:12])
    peer.send(tagged(READ_RESPONSE, stag, offset, b"four"))
    assert peer.terminate()[0] == 0x1101
    assert actor.poll().status == BAD_RESP_ERR
    assert actor.get(0, 4) == bytes(4)


@pytest.mark.parametrize("msn, statuses", [(1, [REM_ACCESS_ERR, FLUSHED]), (2, [FLUSHED, FLUSHED])])
def test_a_terminate_fails_only_the_request_that_it_quotes(stage, msn, statuses):
    actor, peer = stage.connected()
    for _ in range(2):
        actor.post("read", 0, 3)
        peer.receive()
    peer.send(untagged(TERMINATE, 1, struct.pack(">HHH", 0x0100, 0xC000, 46)
                       + untagged(READ_REQUEST, msn)))
    assert [actor.poll().status for _ in range(2)] == statuses
    actor.expect("DISCONNECTED")
    assert "RDMAP: invalid STag" in actor.process.stderr


@both_ways
def test_a_local_error_comes_after_earlier_requests_and_tells_the_peer(stage, options, flags):
    actor, peer = stage.connected(options, flags=flags)
    actor.do("unmap", 8192, 8192)
    actor.post("read", 0, 2)
    actor.post("send", 4096, 8192)
    answer(peer, peer.receive(), b"ok")
    assert [actor.poll().status for _ in range(2)] == [SUCCESS, LOC_PROT_ERR]
    assert peer.terminate() == (0x0000, b"\0\0")


def test_a_read_needs_a_depth(stage):
    actor, _ = stage.connected(depth=0)
    actor.post("read", 0, 2)
    assert actor.poll().status == LOC_QP_OP_ERR
    assert "initiator_depth" in actor.process.stderr


def test_strict_grants_no_grace(stage):
    actor, peer = stage.connected("--strict")
    peer.send(untagged(SEND, 1, b"x"))
    assert peer.terminate()[0] == 0x1202
    counters = actor.counters()
    assert (counters["no_receive_drops"], counters["rnr_forgiven"]) == (1, 0)


def test_a_late_receive_is_waited_for(stage):
    actor, peer = stage.connected()
    actor.do("recv", 0, 10)
    peer.send(untagged(SEND, 1, b"one"), read_request(1, 0, 0, 0), untagged(SEND, 2, b"three"))
    peer.receive()
    actor.do("recv", 10, 10)
    assert [actor.poll()[:3] for _ in range(2)] == [(SUCCESS, 128, 3), (SUCCESS, 128, 5)]
    assert actor.counters()["rnr_forgiven"] == 1
    assert "--strict" in actor.process.stderr


@pytest.mark.parametrize("reset", [False, True])
def test_a_cut_stream_flushes_and_disconnects(stage, reset):
    actor, peer = stage.connected()
    actor.do("recv", 0, 10)
    peer.socket.sendall(peer.fpdu(untagged(SEND, 1, b"whole"))[:-3])
    peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    peer.socket.close()
    actor.expect("DISCONNECTED")
    assert actor.poll().status == FLUSHED
    assert actor.get(0, 5) == bytes(5)
    assert ("is lost" if reset else "middle of a message") in actor.process.stderr


def test_a_peer_that_does_not_read_holds_back_requests_and_loses_none(stage):
    actor, peer = stage.connected("--no-crc", flags=0)
    data = random.Random(5).randbytes(REGION_SIZE)
    actor.ask("put", 0, data)
    for _ in range(4):
        actor.post("write", 0, REGION_SIZE)
    assert actor.counters()["tx_payload_bytes"] < 4 * REGION_SIZE
    for _ in range(4):
        assert peer.message().payload == data
        assert actor.poll().status == SUCCESS


@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_what_has_completed_arrives_though_the_sender_leaves(stage, ending):
    actor, peer = stage.connected("--no-crc", flags=0)
    actor.post("write", 0, 400_000)
    assert actor.poll().status == SUCCESS
    if ending == "destroy":
        actor.do("destroy")
    else:
        actor.close()
    peer.send(tagged(WRITE, 0, 0))
    assert len(peer.message().payload) == 400_000
    assert peer.ended()


def test_counters_agree_with_the_stream(stage):
    actor, peer = stage.connected()
    actor.post("write", 0, 1000)
    peer.receive()
    peer.send(tagged(WRITE, actor.key, actor.base, bytes(100)))
    wait_until(lambda: actor.counters()["rx_payload_bytes"], "the Write")
    counters = actor.counters()
    handshake = 54 + 24
    assert [counters[name] for name in ("tx_packets", "tx_bytes", "tx_payload_bytes", "rx_packets",
                                        "rx_bytes", "rx_payload_bytes")] == [
        2, handshake + 54 + 1020, 1000, 2, handshake + 54 + 120, 100]
