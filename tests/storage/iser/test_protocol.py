"""The target's side of RFC 7143 and 7145, PDU by PDU."""

import hashlib
import os
import signal
import struct
from pathlib import Path

import pytest

from harness import wait_until
from iser_helpers import (IQN, MIB, POWER_ON, TEST_UNIT_READY, Answer, Target, cdb10, control,
                          data_out, login_pdu, make_file, noise, pdu, talk)

NO_TAG = 0xffffffff
READ, WRITE, SYNC, FUA = 0x28, 0x2a, 0x35, 0x08
NOP = pdu(0x40, 0x80, 99, NO_TAG, data=b"ping")
CHAP = {"VERBENA_CHAP_USERNAME": "me", "VERBENA_CHAP_PASSWORD": "a long secret"}


@pytest.fixture
def target(lo_host):
    return Target(lo_host)


def test_a_write_may_be_immediate_unsolicited_and_solicited_at_once(target):
    data = noise(5120)
    with target.connect() as raw:
        keys = raw.login(InitialR2T="No", FirstBurstLength=1536, MaxBurstLength=2048,
                         MaxRecvDataSegmentLength=1536).keys
        assert (keys["InitialR2T"], keys["FirstBurstLength"]) == ("No", "1536")
        tag = raw.command(cdb10(WRITE, 3, 10), 0x21, len(data), data[:512])
        raw.send(data_out(tag, NO_TAG, 0, 512, data[512:1024], False))
        raw.send(data_out(tag, NO_TAG, 1, 1024, data[1024:1536], True))
        for number, (offset, length) in enumerate([(1536, 2048), (3584, 1536)]):
            r2t = raw.receive()
            assert (r2t.data_sn, r2t.offset, r2t.residual) == (number, offset, length)
            raw.send(data_out(tag, r2t.ttt, 0, offset, data[offset:offset + length], True))
        assert raw.receive().header[:4] == b"\x21\x80\0\0"
        raw.command(cdb10(READ, 3, 10), 0xc1, len(data))
        pieces = [raw.receive() for _ in range(5)]
    assert [(len(piece.data), piece.flags) for piece in pieces] == [
        (1536, 0), (512, 0x80), (1536, 0), (512, 0x80), (1024, 0x81)]
    assert b"".join(piece.data for piece in pieces) == data
    assert target.image.read_bytes()[1536:1536 + len(data)] == data


def test_the_window_closes_and_what_lies_outside_is_ignored(target):
    with target.connect() as raw:
        window = raw.login().max_cmd_sn
        for _ in range(window + 1):
            raw.command(cdb10(WRITE, 0, 1), 0xa1, 512)
        raw.send(NOP)
        answers = [raw.receive() for _ in range(window + 1)]
        assert [answer.opcode for answer in answers] == [0x31] * window + [0x20]
        assert (answers[-1].exp_cmd_sn, answers[-1].max_cmd_sn) == (window + 1, window)
        raw.send(pdu(0x42, 0x82, 1000, NO_TAG, window + 1))  # ABORT TASK SET
        done = raw.receive()
        assert (done.opcode, done.response, done.max_cmd_sn) == (0x22, 0, 2 * window)


def test_an_ordered_command_waits_for_those_before_it(target):
    with target.connect() as raw:
        raw.login()
        write = raw.command(cdb10(WRITE, 0, 1), 0xa1, 512)
        ordered = raw.command(cdb10(READ, 0, 1), 0xc2, 512)
        later = raw.command(bytes(6))
        raw.send(NOP)
        r2t = raw.receive()
        assert raw.receive().data == b"ping"
        raw.send(data_out(write, r2t.ttt, 0, 0, b"x" * 512, True))
        answers = [raw.receive() for _ in range(3)]
    assert [answer.itt for answer in answers] == [write, ordered, later]
    assert answers[1].data == b"x" * 512


MALFORMED = {
    "an unknown opcode": pdu(0x1b, 0x80),
    "a second login": login_pdu(),
    "a segment that is too long": pdu(0x40, 0x80, length=0xffffff),
    "immediate data for a read": pdu(0x01, 0xc1, 1, 512, 1, cdb10(READ, 0, 1), b"x" * 512),
    "too much immediate data": pdu(0x01, 0xa1, 1, 512, 1, cdb10(WRITE, 0, 1), b"x" * 1024),
    "data at a wrong offset": pdu(0x01, 0x21, 1, 512, 1, cdb10(WRITE, 0, 1)) +
    data_out(1, NO_TAG, 0, 0xfffffe00, b"x" * 512, True),
    "more data than the burst": pdu(0x01, 0x21, 1, 512, 1, cdb10(WRITE, 0, 1)) +
    data_out(1, NO_TAG, 0, 0, b"x" * 1024, True),
}


def test_a_malformed_pdu_ends_only_its_own_connection(target):
    with target.connect() as bystander:
        bystander.login()
        for name, message in MALFORMED.items():
            with target.connect() as raw:
                raw.login(InitialR2T="No")
                raw.send(message)
                assert raw.receive() is None, name
        with target.connect() as raw:
            raw.send(pdu(0x01, 0xa1, 1, 512, 1, cdb10(WRITE, 0, 1), b"x" * 512))
            assert raw.receive() is None
        assert bystander.execute(cdb10(READ, 0, 1), reads=512).data == bytes(512)
    assert target.process.stderr.count("malformed PDU") == len(MALFORMED) + 1


def test_a_refused_login_says_why(target):
    for status, flags, keys in [(0x0203, 0x87, {"TargetName": IQN + "x"}),
                                (0x0207, 0x87, {"InitiatorName": None}),
                                (0x0209, 0x87, {"SessionType": "Odd"}),
                                (0x0201, 0x81, {"AuthMethod": "KRB5"}),
                                (0x0200, 0x84, {}),
                                (0x0200, 0x87, {"MaxRecvDataSegmentLength": 0})]:
        with target.connect() as raw:
            assert raw.login(flags, **keys).login_status == status
            assert raw.receive() is None


def test_login_text_may_span_pdus(target):
    whole = login_pdu(TargetName=IQN.upper(), InitiatorName="iqn.x:\x1b[2J")
    with target.connect() as raw:
        raw.send(pdu(0x43, 0x44, data=whole[48:60]))
        assert raw.receive().header[:8] == b"\x23\x04" + bytes(6)
        raw.send(pdu(0x43, 0x87, data=whole[60:]))
        assert raw.receive().flags == 0x87
    target.process.wait_for(r"iqn.x:\\x1b\[2J at .* logged in")


def test_no_path_through_login_avoids_chap(lo_host):
    target = Target(lo_host, env=CHAP)
    offer = (0x83, {"AuthMethod": "CHAP"})
    for steps in ([(0x87, {})], [(0x83, {})], [(0x81, {"AuthMethod": "None"})],
                  [(0x00, {}), (0x83, {"SessionType": "Discovery"})],
                  [offer, (0x83, {})], [offer, (0x87, {})],
                  [offer, (0x83, {"CHAP_A": 5}), (0x83, {})],
                  [offer, (0x83, {"CHAP_A": 5}), (0x83, {"CHAP_N": "me", "CHAP_R": "0x00"})]):
        with target.connect() as raw:
            answers = [raw.login(flags, **keys) for flags, keys in steps]
            assert not any(answer.flags & 0x80 for answer in answers), steps
            assert answers[-1].login_status >> 8 == 2, steps
    with target.connect() as raw:
        assert raw.login(SessionType="Discovery").flags == 0x87
        assert raw.execute(cdb10(READ, 0, 1), reads=512) is None
    with target.connect() as raw:
        raw.login(0x00, AuthMethod="CHAP")
        keys = raw.login(0x00, CHAP_A="5").keys
        digest = hashlib.md5(bytes([int(keys["CHAP_I"])]) + b"a long secret" +
                             bytes.fromhex(keys["CHAP_C"][2:]))
        assert raw.login(0x83, CHAP_N="me", CHAP_R="0x" + digest.hexdigest()).flags == 0x83


def test_flushed_and_fua_writes_survive_kill(target):
    data = noise(8192)
    with target.connect() as raw:
        raw.login()
        assert raw.execute(cdb10(WRITE, 0, 8), data[:4096]).status == 0
        assert raw.execute(cdb10(SYNC, 0, 0)).status == 0
        assert raw.execute(cdb10(WRITE, 8, 8, FUA), data[4096:]).status == 0
        target.process.signal(signal.SIGKILL)
    assert target.image.read_bytes()[:8192] == data


def test_a_full_or_truncated_image_gives_sense_data(lo_host):
    target = Target(lo_host, prefix=["prlimit", f"--fsize={MIB}"])
    with target.connect() as raw:
        raw.login()
        assert raw.execute(cdb10(WRITE, 2047, 2), bytes(1024)).sense == 0x072707
        os.truncate(target.image, 512)
        assert raw.execute(cdb10(READ, 0, 2), reads=1024).sense == 0x031100
        assert raw.execute(cdb10(READ, 0, 1), reads=512).status == 0
    target.process.wait_for("failed on LUN 0: File too large")


def test_unmap_frees_space_and_a_bad_list_unmaps_nothing(lo_host):
    data = noise(MIB)
    target = Target(lo_host, images=[make_file(lo_host.dir, "full.img", data)])

    def unmap(*ranges):
        body = b"".join(struct.pack(">QI4x", *one) for one in ranges)
        return raw.execute(cdb10(0x42, 0, 8 + len(body)),
                           struct.pack(">HH4x", 6 + len(body), len(body)) + body)

    with target.connect() as raw:
        raw.login()
        assert unmap((0, 8), (2047, 2)).sense == 0x052100
        assert target.image.read_bytes() == data
        assert unmap((1, 1024)).status == 0
        assert raw.execute(cdb10(0x41, 2046, 2, 0x08), b"s" * 512).status == 0  # WRITE SAME, UNMAP
    expected = data[:512] + bytes(MIB // 2) + data[512 + MIB // 2:-1024] + b"s" * 1024
    assert target.image.read_bytes() == expected
    assert target.image.stat().st_blocks * 512 < MIB


def test_blocks_past_two_tebibytes_are_reached(lo_host):
    target = Target(lo_host, images=[make_file(lo_host.dir, "huge.img", size=3 << 40)])
    with target.connect() as raw:
        raw.login()
        assert raw.execute(cdb10(0x25, 0, 0), reads=8).data == b"\xff\xff\xff\xff\0\0\2\0"
        assert raw.execute(struct.pack(">BxQIxx", 0x8a, 5 << 30, 1), b"y" * 512).status == 0
    with target.image.open("rb") as image:
        assert os.pread(image.fileno(), 513, 5 << 39) == b"y" * 512 + b"\0"
    assert f"{3 << 40} bytes (3 TiB)" in target.client("info", target.url).stdout


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_iser_messages(lo_host, transport):
    target = Target(lo_host, f"--transport {transport}")
    data = noise(1024)
    hello, written, pong = talk(
        target, (b"\x20\xaa\0\4" + bytes(24)).hex(),
        "+" + control(pdu(0x01, 0x21, 1, 1024, 1, cdb10(WRITE, 0, 2), data[:512])),
        control(data_out(1, NO_TAG, 0, 512, data[512:], True)), control(NOP))
    assert hello == b"\x30\xaa\0\4" + bytes(24)
    assert written[28:32] == b"\x21\x80\0\0" and Answer(pong[28:76], pong[76:]).data == b"ping"

    read = pdu(0x01, 0xc1, 1, 512, 1, cdb10(READ, 0, 1))
    write = pdu(0x01, 0xa1, 1, 512, 1, cdb10(WRITE, 0, 1))
    for message in ("10", "70" + "00" * 75, control(NOP)[:-2], control(read), control(write),
                    control(read, read_stag=0x1234), control(write, write_stag=0x1234)):
        assert talk(target, message) == [None]
    target.client("info", target.url)
    assert target.process.stderr.count("malformed PDU") == 5
    assert target.image.read_bytes()[:1024] == data


def test_obsolete_marker_intervals_are_rejected(target):
    with target.connect() as raw:
        keys = raw.login(OFMarkInt="2048~8192", IFMarkInt="2048", OFMarker="Yes").keys
    assert (keys["OFMarkInt"], keys["IFMarkInt"], keys["OFMarker"]) == ("Reject", "Reject", "No")


def test_power_on_is_reported_until_the_initiator_has_acknowledged_it(lo_host, target):
    login = login_pdu()

    def first_sense(target, acknowledges):
        with target.connect() as raw:
            raw.send(login)
            raw.receive()
            assert raw.execute(b"\x12\0\0\0\x24", reads=36).status == 0  # INQUIRY is exempt
            first = raw.execute(bytes(6))
            raw.send(NOP[:28] + struct.pack(">I", first.stat_sn + acknowledges) + NOP[32:])
            raw.receive()
            assert raw.execute(bytes(6)).status == 0
        return first.sense

    assert [first_sense(target, ack) for ack in (False, True, True)] == [POWER_ON, POWER_ON, 0]
    target.process.signal(signal.SIGKILL)
    assert first_sense(Target(lo_host), True) == POWER_ON


@pytest.mark.parametrize("keys, answers, stored", [
    ({}, {}, b"B"),
    ({"TaggedBufferForSolicitedDataOnly": "No", "ImmediateData": "Yes"}, {"ImmediateData": "Yes"},
     b"B"),
    ({"TaggedBufferForSolicitedDataOnly": "Yes", "InitialR2T": "No"}, {"InitialR2T": "No"}, b"A"),
    ({"ImmediateData": "Yes", "InitialR2T": "No"}, {"ImmediateData": "No", "InitialR2T": "Yes"},
     b"\0")], ids=["default", "whole", "solicited", "undeclared"])
def test_the_start_of_a_write_stag_is_never_guessed(build, lo_host, keys, answers, stored):
    """The STag leads to 512 bytes of A and 512 of B. A write's first block is immediate."""
    target = Target(lo_host, "--transport roce")
    write = pdu(0x01, 0xa1, 1, 1024, 1, cdb10(WRITE, 0, 2), b"A" * 512)
    lines = lo_host.run(target.wrap([
        build.program("iser_raw"), lo_host.address, target.port,
        control(login_pdu(RDMAExtensions="Yes", **keys)), control(TEST_UNIT_READY),
        "w" + control(write, write_stag=1)])).stdout.split()
    login = bytes.fromhex(lines[0])
    assert answers.items() <= Answer(login[28:76], login[76:]).keys.items()
    assert (lines[2] == "closed") == (stored == b"\0")
    assert target.image.read_bytes()[512:1024] == stored * 512


def test_a_reset_does_not_wait_for_another_initiators_rdma_read(build, lo_host):
    def await_stop(process):
        tasks = Path(f"/proc/{process.pid}/task")
        wait_until(lambda: all("State:\tT" in status.read_text()
                               for status in tasks.glob("*/status")), "it to stop")

    target = Target(lo_host, "--transport iwarp")
    stalled = lo_host.start(target.wrap([
        build.program("iser_raw"), lo_host.address, target.port,
        control(login_pdu(RDMAExtensions="Yes")), control(TEST_UNIT_READY),
        "s" + control(pdu(0x01, 0xa1, 1, 1024, 1, cdb10(WRITE, 0, 2)), write_stag=1)]))
    # The target gets the write only when its initiator can no longer answer the RDMA Read.
    stalled.wait_for("stopping before")
    await_stop(stalled)
    target.process.signal(signal.SIGSTOP)
    await_stop(target.process)
    stalled.signal(signal.SIGCONT)
    stalled.wait_for("stopping after")
    await_stop(stalled)
    target.process.signal(signal.SIGCONT)

    reset, = talk(target, control(pdu(0x42, 0x85, 7, NO_TAG)))  # LOGICAL UNIT RESET
    assert reset[28:31] == b"\x22\x80\0"
    stalled.signal(signal.SIGCONT)
    assert bytes.fromhex(stalled.wait().stdout.split()[2])[31] == 0x40  # TASK ABORTED
    assert target.image.read_bytes()[:1024] == bytes(1024)


def test_more_signals_do_not_skip_the_last_flush(target):
    with target.connect() as raw:
        raw.login()
        tag = raw.command(cdb10(WRITE, 0, 1), 0xa1, 512)
        r2t = raw.receive()
        status = Path(f"/proc/{target.process.pid}/status")
        for _ in range(3):
            target.process.signal(signal.SIGTERM)
            wait_until(lambda: not target.process.running or
                       "ShdPnd:\t0000000000000000" in status.read_text(), "the signal's delivery")
        raw.send(data_out(tag, r2t.ttt, 0, 0, b"x" * 512, True))
    target.process.wait()
