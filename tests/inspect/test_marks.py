"""The remarks of dump that need more than one packet, and the filter's terms for time."""

import struct
import time

import pytest

from inspect_helpers import (ACK, LAB, MS, SEND, aeth, ethernet, findings, ipv4, one_line, pcap,
                             pcapng, read, roce, timed)


def marked(verbena, source, mark):
    return [packet["frame"] for packet in verbena.packets(source, mark)]


def go_back_n():
    """PSN 2 is lost before the tap."""
    packets = [roce(1, 2, SEND, 5, psn, bytes(8), ident=200 + i)
               for i, psn in enumerate((0, 1, 3, 4, 2, 3, 4, 5))]
    packets.insert(4, roce(2, 1, ACK, 6, 2, aeth(0x60)))
    return timed(packets)


def test_resends_and_gaps_are_marked(verbena):
    assert [line.partition("[")[2] for line in verbena.lines(go_back_n())] == [
        "", "", "gap of 1]", "", "", "resend]", "resend]", "resend]", ""]
    assert marked(verbena, go_back_n(), "resend") == [6, 7, 8]
    assert [(p["psn"], p["gap"]) for p in verbena.packets(go_back_n(), "gap")] == [(3, 1)]
    assert len(verbena.lines(go_back_n(), "--stop-on", "gap")) == 3
    assert "only dump" in one_line(verbena.on("analyze", go_back_n(), "resend", status=2))


@pytest.mark.parametrize("text, frames", [
    ("nak", [5]), ("not nak", [1, 2, 3, 4, 6, 7, 8, 9]), ("nak or psn 3", [3, 5, 7]),
    ("src host 10.0.0.1 and not cnp and roce", [1, 2, 3, 4, 6, 7, 8, 9]),
    ("not (host 10.0.0.9 or iwarp) and psn 3", [3, 7]), ("host 10.0.0.9 or nak", [5])])
def test_a_filter_changes_no_mark(verbena, text, frames):
    lines = verbena.lines(go_back_n())
    assert verbena.lines(go_back_n(), text) == [lines[frame - 1] for frame in frames]
    assert "frame 3" in one_line(verbena.on("dump", go_back_n(), "--stop-on", "gap", "udp and",
                                            f"({text} or psn 0)"))


@pytest.mark.parametrize("path", sorted(LAB.glob("*.pcap")), ids=lambda path: path.stem)
def test_the_resends_are_those_that_analyze_counts(verbena, path):
    assert len(marked(verbena, path, "resend")) == verbena.analyze(path)["totals"]["retransmitted"]


def cooked(frame, ifindex, outgoing):
    return frame.holding(frame.data[12:14] + struct.pack(">2xIHBB8x", ifindex, 1, 4 * outgoing, 6)
                         + frame.data[14:])


def mirrored(frame, session):
    header = struct.pack(">HHIHHI", 0x1000, 0x88BE, 0, 0x1000, session, 0)
    return frame.holding(ethernet(ipv4("10.9.0.1", "10.9.0.2", 47, header + frame.data)))


TAPS = {
    "interfaces": lambda seen: pcapng([(1, 0), (1, 0)], seen),
    "cooked": lambda seen: pcap([cooked(frame, 2 + tap, tap) for tap, frame in seen], 276),
    "sessions": lambda seen: pcap([mirrored(frame, 1 + tap) for tap, frame in seen]),
}


@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize("name", ["roce4-rc-all-ops", "roce6-rc-all-ops", "iwarp4-all-ops"])
def test_a_copy_at_a_second_tap_is_no_resend(verbena, taps, name):
    seen = sorted(((tap, frame.later(tap * 30 * MS)) for frame in read(name) for tap in (0, 1)),
                  key=lambda pair: pair[1].time)
    assert not marked(verbena, TAPS[taps](seen), "resend or gap")


def trimmed(frame, size, ip, udp, dscp):
    """Corrects the lengths of those headers."""
    data = bytearray(frame.data[:size])
    data[15] = dscp << 2
    if ip:
        struct.pack_into(">H", data, 16, size - 14)
    if udp:
        struct.pack_into(">H", data, 38, size - 34)
    return frame.holding(bytes(data))


@pytest.mark.parametrize("ip, udp, dscp, expected", [
    (True, False, 0, [3]), (True, True, 11, [3]), (False, False, 11, [3]),
    (False, False, 0, []), (True, True, 0, [])])
def test_a_trimmed_packet_is_told_from_a_cut_or_damaged_one(verbena, ip, udp, dscp, expected):
    frames = timed(roce(1, 2, SEND, 5, psn, bytes(1024)) for psn in range(4))
    frames[2] = trimmed(frames[2], 254, ip, udp, dscp)
    assert marked(verbena, frames, "trimmed") == expected
    assert verbena.lines(frames)[2].endswith("[trimmed by a switch]") == bool(expected)


def test_analyze_takes_a_trimmed_packet_for_loss_and_not_for_damage(verbena):
    frames = go_back_n()
    lost = frames[1].holding(roce(1, 2, SEND, 5, 2, bytes(1024))).later(1000)
    frames.insert(2, trimmed(lost, 254, True, False, 11))
    report = verbena.analyze(frames)
    assert findings(report) == {"trimmed", "fabric-loss"}
    assert (report["totals"]["retransmitted"], report["totals"]["icrc_errors"]) == (3, 0)


def clock(pattern, seconds):
    return time.strftime(pattern, time.localtime(1_700_000_000 + seconds))


@pytest.mark.parametrize("text", [
    "time 1-2.25", "after 1 and before 2.01", "after .75 and not after 1700000002.5",
    f"time {clock('%H:%M:%S', 1)}-{clock('%H:%M:%S', 2)}.5",
    f"time {clock('%Y-%m-%dT%H:%M:%S', 1)}-{clock('%Y-%m-%dT%H:%M:%S', 2)}.1"], ids=range(5))
def test_times(verbena, text):
    packets = [ethernet(bytes(46), 0x0806)] + [roce(1, 2, SEND, 5, psn) for psn in range(9)]
    assert marked(verbena, timed(packets, 500 * MS), text) == [3, 4, 5]


@pytest.mark.parametrize("first, last, frames", [(-13, 1.5, [1, 2]), (12.5, 14.5, [14, 15]),
                                                 (22.5, 23.5, [24])])
def test_a_span_of_the_day_is_the_first_that_the_capture_reaches(verbena, first, last, frames):
    packets = timed((roce(1, 2, SEND, 5, psn) for psn in range(24)), 3_600_000 * MS)
    text = f"time {clock('%H:%M', first * 3600)}-{clock('%H:%M', last * 3600)}"
    assert marked(verbena, packets, text) == frames


@pytest.mark.parametrize("name", ["roce4-iser-lio", "iwarp4-iser-lio"])
def test_a_key_is_followed_from_the_command_to_the_data(verbena, name):
    write = verbena.packets(name, "op write")[0]
    key = write["reth"]["rkey"] if "reth" in write else write["ddp"]["stag"]
    packets = verbena.packets(name, f"rkey {key:#x}")
    assert "iser" in packets[0] and write in packets and len(packets) < 20
