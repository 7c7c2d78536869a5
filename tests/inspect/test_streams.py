"""iWARP through what TCP and captures do to it."""

import json
import random
import re
import struct
import subprocess
from pathlib import Path

import pytest

from inspect_helpers import essence, ethernet, ipv4, pcap, read, timed

CLEAN = ["iwarp4-all-ops", "iwarp6-all-ops", "iwarp4-crc-rtr", "iwarp4-large", "iwarp4-iser-lio"]


def segments(verbena, source):
    return [packet for packet in verbena.packets(source) if "opcode" in packet]


def by_sender(packets):
    return sorted(essence(packets), key=lambda packet: packet[0])


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def send_stream(payloads, markers, crc):
    """The stream of those Sends, and where each FPDU starts and ends."""
    stream, spans = b"", []
    for msn, payload in enumerate(payloads, 1):
        plain = struct.pack(">HBB4I", 18 + len(payload), 0x41, 0x43, 0, 0, msn, 0) + payload
        plain += bytes(-len(plain) % 4 + 4)
        fpdu = b""
        for at in range(0, len(plain), 4):
            if markers and (len(stream) + len(fpdu)) % 512 == 0:
                fpdu += struct.pack(">I", len(fpdu) - 4 * (len(stream) % 512 == 0) if fpdu else 0)
            fpdu += plain[at:at + 4]
        spans.append((len(stream), len(stream) + len(fpdu)))
        stream += fpdu[:-4] + struct.pack("<I", crc32c(fpdu[:-4]) if crc else 0)
    return stream, spans


def tcp(stream, size, first=2**32 - 3000):
    return timed(
        ethernet(
            ipv4(
                "10.0.0.1",
                "10.0.0.2",
                6,
                struct.pack(">HHIIHHI", 40000, 7471, (first + at) % 2**32, 1, 0x5010, 65535, 0)
                + stream[at:at + size],
            )
        )
        for at in range(0, len(stream), size)
    )


@pytest.mark.parametrize("name", CLEAN)
def test_reordered_and_doubled_segments_change_nothing(verbena, name):
    frames, expected = read(name), by_sender(segments(verbena, name))
    shuffle = random.Random(1)
    for at in range(12, len(frames) - 4, 4):
        senders = [i for i in range(at, at + 4) if frames[i].data[6:12] == frames[at].data[6:12]]
        if senders == list(range(at, at + len(senders))):
            frames[at:at + len(senders)] = shuffle.sample(
                frames[at:at + len(senders)], len(senders)
            )
    assert by_sender(segments(verbena, frames)) == expected
    assert by_sender(segments(verbena, [f for f in frames for _ in range(2)])) == expected


def test_both_taps_of_a_lossy_run_show_the_same_segments(verbena):
    sender, receiver = (segments(verbena, f"iwarp4-loss.guest{i}") for i in (1, 2))
    assert by_sender(sender) == by_sender(receiver)
    assert [packet["frame"] for packet in receiver] == sorted(
        packet["frame"] for packet in receiver
    )


@pytest.mark.parametrize(
    "name", [*CLEAN, "iwarp4-mpa1-crc", "public/iwarp-read-write-long-run-mrkr"]
)
def test_a_capture_may_start_in_mid_stream(verbena, name):
    frames, whole = read(name), segments(verbena, name)
    for skipped in range(whole[0]["frame"] - 1, len(frames) - 8, max(3, len(frames) // 8)):
        found = {
            (p["frame"] + skipped, str(essence([p]))) for p in segments(verbena, frames[skipped:])
        }
        later = {(p["frame"], str(essence([p]))) for p in whole if p["frame"] > skipped}
        assert found <= later and len(found) >= len(later) - 2, skipped


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("crc", [False, True])
def test_the_framing_is_found_at_any_byte(verbena, markers, crc):
    dice = random.Random(2)
    stream, spans = send_stream(
        [dice.randbytes(dice.choice([0, 9, 130, 700, 2500])) for _ in range(24)], markers, crc
    )
    for start in (0, 5, 333, 1502, 4099):
        found = segments(verbena, tcp(stream[start:], 1000))
        expected = [
            (msn, (end - start - 1) // 1000 + 1, "good" if crc else "unknown")
            for msn, (begin, end) in enumerate(spans, 1)
            if begin >= start
        ]
        found = [(packet["ddp"]["msn"], packet["frame"], packet["crc"]) for packet in found]
        # With no CRC, an FPDU before the first marker has nothing to prove it.
        assert found in (expected, expected[markers and not crc:]), start


def test_a_frame_that_the_capture_missed_costs_only_its_own_segments(verbena):
    frames, whole = read("iwarp4-large"), segments(verbena, "iwarp4-large")
    for lost in (whole[5]["frame"], whole[60]["frame"], whole[120]["frame"]):
        found = by_sender(segments(verbena, frames[: lost - 1] + frames[lost:]))
        assert all(packet in by_sender(whole) for packet in found) and len(found) >= len(whole) - 2


def test_a_short_snap_length_keeps_the_headers(verbena):
    found = segments(verbena, [frame.cut(128) for frame in read("iwarp4-rping")])
    assert essence(found) == essence(segments(verbena, "iwarp4-rping"))


def test_a_damaged_fpdu_fails_its_crc(verbena):
    frames = read("iwarp4-crc-rtr")
    target = next(p["frame"] for p in segments(verbena, frames) if p["payload_length"] == 64) - 1
    frames[target] = frames[target].holding(
        frames[target].data[:-9] + b"\xee" + frames[target].data[-8:]
    )
    assert [p["frame"] for p in segments(verbena, frames) if p["crc"] != "good"] == [target + 1]


def test_other_tcp_is_not_taken_for_iwarp(verbena):
    dice = random.Random(3)
    floats = b"".join(
        struct.pack("<f", dice.choice([0, 0, 0, dice.uniform(4, 7)])) for _ in range(60000)
    )
    for stream in (dice.randbytes(240000), floats, b"GET / HTTP/1.1\r\nAC\0\0" * 9000):
        assert verbena.packets(tcp(stream, 1448)) == []


@pytest.mark.parametrize("command", [["dump", "--json", "-r"], ["analyze"]], ids=lambda w: w[0])
def test_unfinished_frames_hold_bounded_memory(verbena, tmp_path, command):
    """Each of many connections stops in the middle of a large Send. The first then goes on."""
    head = b"MPA ID Req Frame\0\1\0\0"
    stream, _ = send_stream([bytes(60000), b"next"], markers=False, crc=False)

    def segment(port, at, data):
        header = struct.pack(">HHIIHHI", port, 7471, at, 1, 0x5010, 65535, 0)
        return ethernet(ipv4("10.0.0.1", "10.0.0.2", 6, header + data))

    def peak_kib(process):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    with open(tmp_path / "out", "wb") as out, subprocess.Popen(
            [verbena.path, *command, "-"], stdin=subprocess.PIPE, stdout=out) as process:
        process.stdin.write(pcap([]))
        for port in range(10000, 15000):
            process.stdin.write(pcap(timed([segment(port, 0, head + stream[:40000])]))[24:])
        sanitized = "san.so" in Path(f"/proc/{process.pid}/maps").read_text()
        assert sanitized or peak_kib(process) < 100 << 10  # half of what was sent
        process.stdin.write(pcap(timed([segment(10000, 40020, stream[40000:])]))[24:])
    assert process.returncode == 0
    if command[0] == "dump":
        last = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()[-2:]]
        assert [(p["payload_length"], "cut" in p) for p in last] == [(60000, True), (4, False)]
