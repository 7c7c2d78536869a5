"""analyze says only what the capture shows, and finds what makes a job slow."""

import os
import struct

import pytest

from inspect_helpers import (
    ACK,
    CNP,
    MS,
    READ,
    SEND,
    US,
    WRITE,
    Frame,
    aeth,
    capture,
    ethernet,
    finding,
    findings,
    pcap,
    read,
    reth,
    roce,
    timed,
)

START, SECOND = 10**18, 1000 * MS
WRITE_FIRST, RESPONSE_FIRST, RESPONSE_MIDDLE, RESPONSE_LAST = 6, 13, 14, 15


def exchanges(peer, count, latency, period=20 * MS, size=64, first=0):
    """Writes from 10.0.0.1, each with its ACK."""
    return [
        Frame(START + i * period + delay, data)
        for i in range(first, first + count)
        for delay, data in (
            (0, roce(1, peer, WRITE, 100 + peer, 1000 * peer + i, reth(size) + bytes(size))),
            (latency, roce(peer, 1, ACK, 200 + peer, 1000 * peer + i, aeth())),
        )
    ]


def together(*lists):
    return sorted((frame for frames in lists for frame in frames), key=lambda frame: frame.time)


def test_a_mirrors_second_copy_keeps_its_mark(verbena):
    packets = [roce(1, 2, SEND, 7, psn, tos=tos, ident=1000 + psn)
               for psn in range(6) for tos in (0x6A, 0x6B)]
    totals = verbena.analyze(timed(packets, 2 * US))["totals"]
    assert (totals["ce_marks"], totals["capture_duplicates"]) == (6, 6)


def test_a_mirror_without_ipv4_ids_invents_no_timeout_after_a_loss(verbena):
    sends = [roce(1, 2, SEND, 7, psn) for psn in range(8)]
    nak, ack = roce(2, 1, ACK, 8, 5, aeth(0x60)), roce(2, 1, ACK, 8, 7, aeth())
    ingress = timed([*sends, *[None] * 9, nak, *[None] * 9, *sends[5:], *[None] * 9, ack], US)
    egress = [frame.later(3 * US) for i, frame in enumerate(ingress) if i != 5]
    report = verbena.analyze([frame for frame in together(ingress, egress) if frame.data])
    assert findings(report) == {"fabric-loss", "capture-duplicates"}
    assert (report["totals"]["retransmitted"], report["totals"]["naks"]) == (3, 1)


def read_responses(first, last, lost=()):
    return [
        roce(2, 1, RESPONSE_MIDDLE, 8, psn, bytes(256)) if first < psn < last else
        roce(2, 1, (RESPONSE_FIRST, RESPONSE_LAST)[psn == last], 8, psn, aeth() + bytes(256))
        for psn in range(first, last + 1)
        if psn not in lost
    ]


def test_goodput_counts_a_read_whole_though_its_ends_were_missed(verbena):
    packets = [
        packet
        for psn in range(0, 40, 8)
        for packet in (roce(1, 2, READ, 7, psn, reth(2048)),
                       *read_responses(psn, psn + 7, lost=range(12, 28)))
    ]
    (connection,) = verbena.analyze(timed(packets, MS))["connections"]
    assert connection["directions"][1]["goodput_bps"] == pytest.approx(
        8 * 5 * 2048 / ((len(packets) - 1) / 1000), 1e-4
    )


@pytest.mark.parametrize("lost", [(), (0,), (0, 5)])
def test_a_read_that_is_asked_for_again_at_once_is_no_copy_and_no_timeout(verbena, lost):
    request, first = roce(1, 2, READ, 7, 0, reth(2048)), read_responses(0, 7, lost)
    report = verbena.analyze(
        timed([request, *first[:2], request, *first[2:], *read_responses(0, 7)], US)
    )
    assert [(f["id"], f["count"]) for f in report["findings"]] == [
        ("read-response-loss", len(lost) or 1)
    ]


def test_goodput_counts_what_was_acknowledged_captured_or_not(verbena):
    packets = [
        packet
        for psn in range(0, 400, 10)
        for packet in (roce(1, 2, WRITE_FIRST, 7, psn, reth(10000) + bytes(1024)),
                       roce(2, 1, ACK, 8, psn + 9, aeth()))
    ]
    unanswered = [roce(1, 2, SEND, 7, 400, bytes(1024))]
    (connection,) = verbena.analyze(timed(packets + unanswered, 5 * US))["connections"]
    assert connection["directions"][0]["goodput_bps"] == pytest.approx(8 * 400_000 / 400e-6, 1e-4)


def test_a_nak_for_one_of_several_qps_in_step_claims_no_side(verbena):
    packets = [roce(1, 2, SEND, qp, psn) for psn in range(4) for qp in (7, 9)]
    report = verbena.analyze(timed(packets + [roce(2, 1, ACK, 8, 2, aeth(0x60))]))
    assert "cannot tell on which side" in finding(report, "fabric-loss")["text"]


def test_crcs_that_could_not_be_checked_are_counted(verbena):
    frames = [frame.cut(60) for frame in exchanges(2, 5, US)]
    assert verbena.analyze(frames)["crc_unchecked"] == 10
    assert b"The CRCs of 10 packets could not be checked" in verbena.on("analyze", frames).stdout


@pytest.mark.parametrize("at_requester", [True, False])
def test_each_lost_read_response_is_counted_once_under_its_sender(verbena, at_requester):
    def responses(first, last, lost=None):
        return read_responses(first, last, [lost] * at_requester)

    both = [roce(1, 2, READ, 7, psn, reth(1280)) for psn in (5, 10)]
    report = verbena.analyze(timed([
        roce(1, 2, READ, 7, 0, reth(1280)), *responses(0, 4),
        *both, *responses(5, 9, lost=5), *responses(10, 14),
        *both, *responses(5, 9), *responses(10, 14, lost=12),
        roce(1, 2, READ, 7, 12, reth(768)), *responses(12, 14),
    ], 400 * US))
    assert [(f["id"], f["host"], f["count"]) for f in report["findings"]] == [
        ("read-response-loss", "10.0.0.2", 2)
    ]


@pytest.mark.parametrize("answered", [False, True])
def test_a_request_that_waits_is_a_stall(verbena, answered):
    hung = exchanges(2, 1, 13 * SECOND, first=3)[:1 + answered]
    others = exchanges(3, 14, 5 * US, SECOND)
    report = verbena.analyze(together(exchanges(2, 3, 5 * US), hung, others))
    (stall,) = report["findings"]
    assert (stall["id"], stall["host"], stall["peer"]) == ("stall", "10.0.0.1", "10.0.0.2")
    assert stall["cost_ns"] == pytest.approx(13 * SECOND, rel=0.01)


def test_a_message_that_stops_halfway_is_a_stall(verbena):
    half = [Frame(START + SECOND, roce(1, 2, WRITE_FIRST, 102, 2003, reth(9000) + bytes(1024)))]
    report = verbena.analyze(together(exchanges(2, 3, 5 * US), half, exchanges(3, 6, US, SECOND)))
    (stall,) = report["findings"]
    assert (stall["id"], stall["share"]) == ("stall", 1 / 4)
    assert stall["cost_ns"] == pytest.approx(4 * SECOND, rel=0.01)


def test_neither_an_idle_connection_nor_a_missed_ack_is_a_stall(verbena):
    frames = exchanges(2, 6, 5 * US, 5 * SECOND)
    del frames[5]
    assert not verbena.analyze(frames)["findings"]
    assert findings(verbena.analyze(frames[0:5:2])) == {"one-direction"}


def test_a_qp_whose_answers_take_another_route_is_no_stall(verbena):
    unanswered = [Frame(START + i * MS, roce(1, 2, SEND, 9, 50000 + i)) for i in range(50)]
    report = verbena.analyze(together(unanswered, exchanges(2, 5, 5 * US, SECOND)))
    assert findings(report) == {"unpaired"}


@pytest.mark.parametrize("latency, size, slow", [(10 * MS, 64, True), (20 * US, 64, False),
                                                 (400 * US, 4096, False)])
def test_a_peer_far_slower_than_the_others_is_a_straggler(verbena, latency, size, slow):
    report = verbena.analyze(together(exchanges(2, 10, 5 * US), exchanges(3, 10, 5 * US),
                                      exchanges(4, 10, latency, size=size)))
    assert [(f["id"], f["host"]) for f in report["findings"]] == [("straggler", "10.0.0.4")] * slow
    assert not slow or report["findings"][0]["cost_ns"] == pytest.approx(100 * MS, rel=0.01)


@pytest.mark.parametrize("peers, slow", [(2, 1), (3, 2), (8, 4)])
def test_stragglers_among_few_peers_and_few_answers(verbena, peers, slow):
    report = verbena.analyze(together(*(exchanges(2 + i, 3, 10 * MS if i < slow else 5 * US)
                                        for i in range(peers))))
    assert {(f["id"], f["host"]) for f in report["findings"]} == {
        ("straggler", f"10.0.0.{2 + i}") for i in range(slow)
    }
    assert report["findings"][0]["share"] == pytest.approx(1 / peers)


def test_a_stragglers_answers_may_be_spread_over_its_qps(verbena):
    slow = [Frame(START + qp * 20 * MS + delay, data) for qp in range(6) for delay, data in (
        (0, roce(1, 4, SEND, 10 + qp, 100 * qp, bytes(64))),
        (10 * MS, roce(4, 1, ACK, 20 + qp, 100 * qp, aeth())))]
    report = verbena.analyze(together(exchanges(2, 6, 5 * US), exchanges(3, 6, 5 * US), slow))
    assert [(f["id"], f["host"], f["count"]) for f in report["findings"]] == [
        ("straggler", "10.0.0.4", 6)
    ]


def test_a_lost_syn_makes_an_iwarp_connection_slow(verbena):
    frames = read("iwarp4-rping")
    report = verbena.analyze(frames[:1] + [frame.later(3 * SECOND) for frame in frames])
    (slow,) = report["findings"]
    assert slow["id"] == "slow-connect" and slow["frames"][0] == 1 and "TCP's" in slow["text"]


@pytest.mark.parametrize("back, differ",
                         [((0, 0), True), ((0x68, 0x68), False), ((0, 0x68), False)])
def test_priorities_of_qps_that_cannot_be_paired(verbena, back, differ):
    packets = [roce(1, 2, SEND, qp, 0, tos=0x68) for qp in (7, 9)]
    packets += [roce(2, 1, ACK, qp, 0, aeth(), tos=tos) for qp, tos in zip((8, 10), back)]
    assert findings(verbena.analyze(timed(packets))) - {"unpaired"} == (
        {"dscp-mismatch"} if differ else set()
    )


@pytest.mark.parametrize("name", ["roce4-rping", "iwarp4-rping"])
def test_a_connection_that_took_seconds(verbena, name):
    frames = read(name)
    at = verbena.packets(frames)[1]["frame"] - 1  # the reply
    report = verbena.analyze(frames[:at] + [frame.later(4 * SECOND) for frame in frames[at:]])
    assert findings(report) == {"slow-connect"}
    assert finding(report, "slow-connect")["cost_ns"] == pytest.approx(4 * SECOND, rel=0.1)


@pytest.mark.parametrize("back", [0, 3])
def test_priorities_that_differ_by_direction(verbena, back):
    tags = [struct.pack(">HH", 0x8100, priority << 13 | 5) for priority in (3, back)]
    frames = [
        f.holding(f.data[:12] + tags[i % 2] + f.data[12:])
        for i, f in enumerate(exchanges(2, 3, US))
    ]
    assert findings(verbena.analyze(frames)) == ({"priority-mismatch"} if back != 3 else set())


def test_loss_on_one_route_names_its_source_port_share_and_cost(verbena):
    packets = []
    for psn in range(0, 6, 2):
        for qp in range(4):
            sends = [roce(1, 2, SEND, 10 + qp, 1000 * qp + psn + i, b"data", port=50000 + qp)
                     for i in range(2)]
            nak, ack = (roce(2, 1, ACK, 20 + qp, 1000 * qp + psn + i, aeth(syndrome))
                        for i, syndrome in enumerate((0x60, 0x1F)))
            packets += sends + [nak, *sends] * (qp == 3) + [ack]
    loss = finding(verbena.analyze(timed(packets, MS)), "fabric-loss")
    assert (loss["share"], loss["cost_ns"]) == (3 / 30, 9 * MS)
    assert [(w["dest_qp"], w["src_port"], w["count"]) for w in loss["worst"]] == [(13, 50003, 3)]
    assert "source port 50003" in loss["text"] and "only 1 of 4 source ports" in loss["text"]


@pytest.mark.parametrize("marks, severity", [(1, "info"), (40, "warning")])
def test_the_severity_of_congestion_follows_its_share(verbena, marks, severity):
    packets = []
    for psn in range(400):
        packets.append(roce(1, 2, SEND, 7, psn, tos=2 + (psn < marks)))
        packets += [roce(2, 1, CNP, 8, 0, bytes(16), ident=psn)] * (psn < marks)
    report = verbena.analyze(timed(packets + [roce(2, 1, ACK, 8, 399, aeth())]))
    assert {(f["id"], f["severity"], f["share"]) for f in report["findings"]} == {
        (name, severity, marks / 400) for name in ("congestion", "cnp")
    }


@pytest.mark.parametrize("ttl, host", [(64, "10.0.0.2"), (63, "02:00:00:00:00:09")])
def test_pauses_are_a_share_of_the_time_under_their_host_unless_it_is_a_router(verbena, ttl, host):
    def from_port(data):
        return data[:11] + b"\x09" + data[12:]

    def pause(quanta):
        return from_port(ethernet(struct.pack(">HH6xH8x", 0x0101, 8, quanta), 0x8808))

    talk = [
        f.holding(from_port(f.data[:22] + bytes([ttl]) + f.data[23:])) if i % 2 else f
        for i, f in enumerate(exchanges(2, 2, 0, 10 * MS))
    ]
    pauses = [Frame(START + i * MS + delay, pause(quanta))
              for i in range(10) for delay, quanta in ((US, 0xFFFF), (251 * US, 0))]
    (found,) = verbena.analyze(together(talk, pauses))["findings"]
    assert (found["id"], found["host"], found["share"]) == ("pause", host, 0.25)
    assert "assumed_link_gbps" not in found and "Gbit/s" not in found["text"]


@pytest.mark.parametrize("words, gbits", [((), 100), (("--link-speed", "25G"), 25)])
def test_a_pause_that_runs_out_says_which_speed_it_assumes(verbena, words, gbits):
    pause = Frame(START + US, ethernet(struct.pack(">HH6xH8x", 0x0101, 8, 1000), 0x8808))
    report = verbena.analyze(together(exchanges(2, 2, 5 * US), [pause]), *words)
    found = finding(report, "pause")
    assert found["cost_ns"] == 512_000 // gbits
    assert found.get("assumed_link_gbps") == (None if words else 100)
    assert ("if it runs at 100 Gbit/s" in found["text"]) == (not words)
    verbena.on("analyze", [pause], "--link-speed", "25M", status=2)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_page_never_replaces_a_capture(verbena, tmp_path, link):
    other, data = tmp_path / "a.pcap", capture("roce4-rping").read_bytes()
    other.write_bytes(data)
    target = tmp_path / "page.html" if link else other
    if link:
        link(other, target)
    done = verbena.run("analyze", "--html", target, capture("roce4-nfs"), status=2)
    assert other.read_bytes() == data and b"is a capture" in done.stderr


def test_a_failed_run_leaves_the_older_page_whole(verbena, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("older")
    verbena.on("analyze", pcap(read("roce4-rping")) + b"\xff" * 99, "--html", page, status=1)
    assert page.read_text() == "older" and list(tmp_path.iterdir()) == [page]
    verbena.on("analyze", "roce4-rping", "--html", page)
    assert page.read_text().startswith("<!DOCTYPE html>")


@pytest.mark.parametrize("private", ["a.pcap", "page.html"])
def test_the_page_is_as_private_as_its_capture_or_the_older_page(verbena, tmp_path, private):
    (tmp_path / "a.pcap").write_bytes(capture("roce4-rping").read_bytes())
    (tmp_path / private).touch()
    (tmp_path / private).chmod(0o600)
    verbena.on("analyze", tmp_path / "a.pcap", "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600
