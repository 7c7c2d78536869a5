"""analyze: real losses are found, and nothing that a capture does passes for one."""

import html.parser
import random
import re
import struct

import pytest

from harness import need, shared
from inspect_helpers import (
    ACK,
    CNP,
    LAB,
    LOSS,
    MS,
    READ,
    RESPONSE,
    SEND,
    SEND_FIRST,
    SEND_LAST,
    US,
    WRITE,
    Frame,
    aeth,
    ethernet,
    finding,
    findings,
    pcap,
    read,
    reth,
    roce,
    timed,
)

TROUBLE = ("retransmitted", "naks", "rnr_naks", "uncaptured", "icrc_errors", "cnps")
CLEAN = [
    "roce4-rc-all-ops",
    "roce6-rc-all-ops",
    "roce4-rping",
    "roce4-iser-lio",
    "roce4-nvmeof",
    "roce4-nfs",
    "roce4-uc-pingpong",
    "roce4-vlan-rc",
    "iwarp4-large",
    "iwarp6-all-ops",
    "public/rxe-read-bw",
    "public/rxe-nccl-ring-node0",
    "public/huawei-rocev2-send-imm",
    "public/mlx-rocev2-nvmeof-discover",
    "public/mlx-rocev2-nvmeof-midstream",
]


def assert_no_loss(report):
    assert not findings(report) & LOSS
    assert not any(report["totals"][key] for key in TROUBLE)


def without_cm(frames):
    return [frame for frame in frames if frame.data[42:43] != b"\x64"]


def swapped(frames, start, keep_times):
    result = list(frames)
    for i in range(start, len(frames) - 1, 2):
        a, b = frames[i:i + 2]
        result[i:i + 2] = (a.holding(b.data), b.holding(a.data)) if keep_times else (b, a)
    return result


def pairs(report):
    return {
        frozenset([(c["src"], c["src_qp"]), (c["dst"], c["dest_qp"])])
        for c in report["connections"]
        if c["paired_by"]
    }


@pytest.mark.parametrize("path", sorted(LAB.glob("*.drops.tsv")), ids=lambda path: path.stem)
def test_every_dropped_frame_is_named_by_a_finding(verbena, path):
    drops = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    report = verbena.analyze(LAB / drops[0][0])
    named = {frame for f in report["findings"] if f["id"] in LOSS for frame in f["frames"]}
    assert {int(frame) for _, frame, _ in drops} <= named
    assert report["totals"]["retransmitted"] and not report["totals"]["uncaptured"]


@pytest.mark.parametrize(
    "name, expected, naks, retransmitted",
    [
        ("roce4-loss-write-data.guest1", {"fabric-loss"}, 2, 15),
        ("roce4-loss-write-data.guest2", {"fabric-loss"}, 2, 15),
        ("roce4-loss-ack-readresp.guest1", {"read-response-loss", "timeout"}, 0, 4),
        ("roce4-loss-ack-readresp.guest2", {"read-response-loss", "timeout"}, 0, 4),
        ("roce4-loss-retry-exceeded.guest1", {"no-answer", "timeout"}, 0, 3),
        ("roce4-rnr-recovers", {"rnr"}, 2, 4),
        ("roce4-nak-access-write", {"remote-error"}, 1, 0),
        ("iwarp4-loss.guest1", {"tcp-loss"}, 0, 2),
        ("iwarp4-loss.guest2", {"tcp-loss"}, 0, 1),
        ("iwarp4-terminate-no-recv", {"terminate"}, 0, 0),
    ],
)
def test_trouble_is_found_with_or_without_a_handshake_or_a_mirror(
    verbena, name, expected, naks, retransmitted
):
    frames = read(name)
    for variant in (
        frames,
        without_cm(frames) if "roce" in name else frames[8:],
        [copy for frame in frames for copy in (frame, frame.later(US))],
    ):
        report = verbena.analyze(variant)
        totals = report["totals"]
        assert findings(report) - {"capture-duplicates"} == expected
        assert (totals["naks"], totals["retransmitted"], totals["uncaptured"]) == (
            naks,
            retransmitted,
            0,
        )


@pytest.mark.parametrize("folder", ["lab", "public", "switch"])
def test_clean_captures_raise_no_loss(verbena, folder):
    paths = (LAB if folder == "lab" else shared(f"captures/{folder}")).glob("*.pcap")
    clean = [path for path in paths if not re.search("loss|rnr|nak|icrc|mirror|cnp|smb", path.name)]
    assert clean
    for path in clean:
        assert_no_loss(verbena.analyze(path))


@pytest.mark.parametrize("name", ["mlx-rocev1-send-lossy-capture", "mlx-rocev2-send-lossy-capture"])
def test_the_mellanox_gaps_are_capture_loss(verbena, name):
    report = verbena.analyze(f"public/{name}")
    assert findings(report) & LOSS == {"capture-loss"} and len(pairs(report)) == 16
    assert report["totals"]["uncaptured"] > 5000 and not report["totals"]["retransmitted"]


@pytest.mark.parametrize("name", ["rc-write", "dc-write", "uc-truncated"])
def test_failing_every_icrc_suggests_a_mirror(verbena, name):
    report = verbena.analyze(f"public/mirror-rocev2-{name}")
    assert "rewriting-mirror" in findings(report) and "bad-crc" not in findings(report)
    assert name != "rc-write" or "source port 53427" in finding(report, "rewriting-mirror")["text"]


def test_failing_some_icrcs_does_not(verbena):
    report = verbena.analyze("udp-socket-to-rxe-icrc")
    assert findings(report) == {"bad-crc"} and report["totals"]["icrc_errors"] == 9


@pytest.mark.parametrize("name", CLEAN)
def test_mirrors_do_not_fool_it(verbena, name):
    frames, clean = read(name), verbena.analyze(name)
    for delay in (0, US, 300 * US):
        report = verbena.analyze(
            sorted(frames + [f.later(delay) for f in frames], key=lambda f: f.time)
        )
        assert_no_loss(report)
        assert len(report["connections"]) == len(clean["connections"])
        assert report["totals"]["payload_bytes"] == clean["totals"]["payload_bytes"]
        if "iwarp" not in name:
            assert report["totals"]["capture_duplicates"] == clean["totals"]["packets"]
    for sender in {frame.data[6:12] for frame in frames}:
        assert_no_loss(verbena.analyze([frame for frame in frames if frame.data[6:12] != sender]))
    for start, keep_times in ((0, False), (1, False), (0, True), (1, True)):
        assert_no_loss(verbena.analyze(swapped(frames, start, keep_times)))


def test_packets_taken_out_of_a_capture_are_uncaptured(verbena):
    frames = read("roce4-rc-all-ops")
    missing = [11, 30, 31, 49]  # a Send, two of a Write, and a Read response
    for variant in (lambda all: all, without_cm):
        report = verbena.analyze(variant([f for i, f in enumerate(frames, 1) if i not in missing]))
        assert findings(report) == {"capture-loss"} and report["totals"]["uncaptured"] == len(
            missing
        )


def test_a_hole_that_a_timeout_fills_is_loss_not_reordering(verbena):
    report = verbena.analyze(
        timed(
            [
                *(roce(1, 2, SEND, 7, psn, b"data") for psn in (4, 6, 7, 5, 6, 7)),
                roce(2, 1, ACK, 8, 7, aeth()),
            ],
            5 * MS,
        )
    )
    assert findings(report) == {"timeout"} and report["totals"]["retransmitted"] == 3


def test_an_empty_write_that_asks_for_an_ack_is_no_retransmission(verbena):
    write_only, first = 10, 2**24 - 100
    packets = [roce(2, 1, ACK, 8, 2**24 - 1, aeth())]  # rxe's answer before its first request
    for psn in range(first, first + 3):
        packets += [roce(1, 2, SEND, 7, psn, b"data"), roce(2, 1, ACK, 8, psn, aeth()),
                    roce(1, 2, write_only, 7, psn, bytes(16)), roce(2, 1, ACK, 8, psn, aeth())]
    report = verbena.analyze(timed(packets, 20 * MS))
    assert not report["findings"]
    assert_no_loss(report)


def test_nor_is_one_before_the_first_request(verbena):
    write_only, packets = 10, []
    for psn in range(3):
        packets += [roce(2, 1, SEND, 8, psn, b"data"),
                    roce(1, 2, write_only, 7, 500, bytes(16)),
                    roce(2, 1, ACK, 8, 2**24 - 1, aeth()), roce(1, 2, ACK, 7, psn, aeth())]
    report = verbena.analyze(timed(packets, 20 * MS))
    assert not report["findings"]
    assert_no_loss(report)


def test_but_a_keep_alive_that_is_resent_is_one(verbena):
    write_only = 10
    report = verbena.analyze(
        timed([roce(1, 2, write_only, 7, psn, bytes(16)) for psn in (500, 501, 502, 502)], 20 * MS))
    assert report["totals"]["retransmitted"] == 1


def test_also_if_it_is_the_first_request_and_gets_no_answer(verbena):
    write_only = 10
    report = verbena.analyze(timed([roce(1, 2, write_only, 7, 500, bytes(16))] * 8, 70 * MS))
    assert "timeout" in findings(report) and report["totals"]["retransmitted"] == 6


@pytest.mark.parametrize("missed", [0, 2])
def test_the_psn_in_rxes_answer_after_only_reads_acknowledges_nothing(verbena, missed):
    write_only, read, read_response_only, first = 10, 12, 16, 2**24 - 1000
    packets = []
    for msn, psn in enumerate(range(first, first + 3), 1):
        packets += [roce(1, 2, read, 7, psn, struct.pack(">QII", 4096, 5, 4)),
                    roce(2, 1, read_response_only, 8, psn, struct.pack(">I", msn) + b"data"),
                    roce(1, 2, write_only, 7, psn, bytes(16)),
                    roce(2, 1, ACK, 8, 2**24 - 1, struct.pack(">I", msn))]
    report = verbena.analyze(timed(packets[missed:], 20 * MS))
    assert not report["findings"] and not report["totals"]["uncaptured"]


def test_a_psn_that_wraps_is_no_retransmission(verbena):
    report = verbena.analyze(
        timed(
            packet
            for psn in range(2**24 - 5, 2**24 + 5)
            for packet in (roce(1, 2, SEND, 7, psn, b"data"), roce(2, 1, ACK, 8, psn, aeth()))
        )
    )
    assert not report["findings"] and len(report["connections"]) == 1
    assert_no_loss(report)


def nccl_like(schedule, seed):
    """16 QP pairs that all start at PSN 0, their numbers and ports unrelated."""
    dice = random.Random(seed)
    peers = dict(zip(range(0x100, 0x110), dice.sample(range(0x100, 0x110), 16)))
    requests, acks = (
        [
            [roce(a, b, opcode, qp, psn, rest, port=50000 + source) for psn in range(12)]
            for qp, source in ends
        ]
        for a, b, opcode, rest, ends in (
            (1, 2, SEND, b"data", zip(peers.values(), peers)),
            (2, 1, ACK, aeth(), peers.items()),
        )
    )
    if schedule == "lockstep":
        packets = [
            p
            for psn in range(12)
            for side in (requests, acks)
            for p in dice.sample([qp[psn] for qp in side], 16)
        ]
    else:
        queues = [[p for both in zip(*sides) for p in both] for sides in zip(requests, acks)]
        step = 2 if schedule == "in turn" else 1
        turns = dice.sample(list(range(16)) * (24 // step), 16 * 24 // step)
        packets = [queues[turn].pop(0) for turn in turns for _ in range(step)]
    return timed(packets), {frozenset([("10.0.0.1", a), ("10.0.0.2", b)]) for a, b in peers.items()}


@pytest.mark.parametrize("schedule", ["in turn", "at random", "lockstep"])
def test_qps_that_all_start_at_zero_are_paired_rightly_or_not_at_all(verbena, schedule):
    for seed in range(8):
        frames, truth = nccl_like(schedule, seed)
        report = verbena.analyze(frames)
        assert_no_loss(report)
        assert pairs(report) <= truth, seed
        assert (pairs(report) == truth) != ("unpaired" in findings(report))
        assert schedule != "in turn" or pairs(report) == truth


def test_a_port_that_many_qps_share_pairs_none_by_chance(verbena):
    port = 0xC000 + 9 * 20  # what Linux would choose for QPs 9 and 20
    requests = [roce(1, 2, SEND, qp, 0, b"data", port=port) for qp in (7, 8, 9)]
    acks = [roce(2, 1, ACK, qp, 0, aeth(), port=port) for qp in (20, 21, 22)]
    assert not pairs(verbena.analyze(timed(requests + acks)))
    (connection,) = verbena.analyze(timed([requests[2], acks[0]]))["connections"]
    assert connection["paired_by"] == "source-port"


@pytest.mark.parametrize("name", ["roce4-nvmeof", "public/rxe-cm"])
def test_pairing_without_the_handshake_finds_what_the_handshake_says(verbena, name):
    assert pairs(verbena.analyze(without_cm(read(name)))) == pairs(verbena.analyze(name))


def test_operations_and_sizes_are_those_of_the_readme(verbena):
    for name, writes, atomics in (("roce4-rc-all-ops", 5, 2), ("iwarp4-all-ops", 3, 0)):
        (connection,) = verbena.analyze(name)["connections"]
        out, back = connection["directions"]
        assert out["operations"] == {
            "send": 6 if atomics else 4,
            "write": writes,
            "read": 3,
            "atomic": atomics,
            "flush": 0,
        }
        assert (out["size_bytes"]["min"], out["size_bytes"]["max"], back["payload_bytes"]) == (
            0,
            5000,
            5200,
        )
        assert out["latency_ns"]["count"] == (16 if atomics else 3)


def test_latency_percentiles_goodput_and_the_time_covered(verbena):
    frames = [
        frame
        for i in range(100)
        for frame in (
            Frame(10**18 + i * MS, roce(1, 2, READ, 7, i, reth(200))),
            Frame(
                10**18 + i * MS + (i + 1) * US, roce(2, 1, RESPONSE, 8, i, aeth() + bytes(200))
            ),
        )
    ]
    report = verbena.analyze(frames)
    out, back = report["connections"][0]["directions"]
    assert out["latency_ns"] == pytest.approx(
        {"count": 100, "min": 1000, "p50": 50000, "p90": 90000, "p99": 99000, "max": 100000},
        rel=1 / 32,
    )
    assert report["time"]["duration"] == 0.0991
    assert back["goodput_bps"] == int(8 * 20000 / 0.0991)
    assert b"Covers 99.1 ms, from 2001-09-0" in verbena.on("analyze", frames).stdout


def test_congestion_marks_cnps_and_pauses(verbena):
    packets = []
    for psn in range(40):
        packets += [
            roce(1, 2, SEND, 7, psn, b"data", tos=0x6A + (psn % 4 == 0)),
            roce(2, 1, ACK, 8, psn, aeth(), tos=0x6A),
            *[roce(2, 1, CNP, 8, 0, bytes(16), tos=0xC2)] * (psn % 4 == 0),
        ]
    packets.append(ethernet(struct.pack(">10H", 0x0101, 8, 0, 0, 0, 500, 0, 0, 0, 0), 0x8808))
    report = verbena.analyze(timed(packets))
    assert findings(report) == {"congestion", "cnp", "pause"}
    assert [report["totals"][key] for key in ("ce_marks", "cnps", "pauses", "packets")] == [
        10,
        10,
        1,
        90,
    ]
    assert "priority 3" in finding(report, "pause")["text"]


def test_a_dscp_and_an_mtu_that_differ(verbena):
    report = verbena.analyze(
        timed(
            [
                roce(1, 2, SEND_FIRST, 7, 100, bytes(1024), tos=104),
                roce(1, 2, SEND_LAST, 7, 101, b"x", tos=104),
                roce(2, 1, ACK, 8, 101, aeth()),
                roce(2, 1, SEND_FIRST, 8, 900, bytes(4096)),
            ]
        )
    )
    assert re.search("DSCP 26.*DSCP 0", finding(report, "dscp-mismatch")["text"])
    assert re.search("MTU of 1024.*4096", finding(report, "mtu-mismatch")["text"])


@pytest.mark.parametrize("ports, found", [((5, 5), True), ((5, 6), False)])
def test_busy_qps_that_share_a_source_port(verbena, ports, found):
    report = verbena.analyze(
        timed(
            roce(1, 2, WRITE, 7 + i, psn, reth(1024) + bytes(1024), port=50000 + port)
            for psn in range(100)
            for i, port in enumerate(ports)
        )
    )
    assert ("shared-source-port" in findings(report)) == found


def test_findings_come_worst_first_and_fail_only_on_request(verbena):
    lossy = "roce4-loss-retry-exceeded.guest1"
    assert [f["severity"] for f in verbena.analyze(lossy)["findings"]] == ["error", "warning"]
    assert (
        b"10.77.0.1\n    error: no-answer"
        in verbena.on("analyze", lossy, "--fail-on=error", status=1).stdout
    )
    verbena.on("analyze", "roce4-rnr-recovers", "--fail-on", "error")
    verbena.on("analyze", "roce4-rnr-recovers", "--fail-on", "Warning", status=1)
    verbena.on("analyze", "roce4-rping", "--fail-on", "info")
    verbena.on("analyze", "roce4-rping", "--fail-on", "sometimes", status=2)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_a_name_as_text(verbena, tmp_path):
    path = tmp_path / '<i>"it\'s" & \udcff\x1b.pcap'
    path.write_bytes(pcap(read("roce4-loss-write-data.guest1")))
    report = verbena.analyze(path, "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert '<i>"it\'s" & \\xff\\x1b.pcap' in page.text and report["file"].endswith(
        "\\xff\\x1b.pcap"
    )
    assert not {"i", "script", "img"} & {tag for tag, _ in page.tags}
    assert [a["href"] for _, a in page.tags if "href" in a or "src" in a] == ["data:,"]
    assert [a["class"] for tag, a in page.tags if tag == "svg"] == ["timeline", "ladder"]
    assert (
        "NAK sequence error, PSN 2945476" in page.text
        and "PSN 2945476, 1024 B (sent again)" in page.text
    )


MEASURE = """<script>
const outside = [...document.querySelectorAll('svg text')].filter(text => {
    const box = text.getBoundingClientRect(), all = text.closest('svg').getBoundingClientRect();
    return !box.width || box.left < all.left || box.right > all.right || box.bottom > all.bottom;
});
const steps = document.querySelectorAll('.step').length;
const width = document.documentElement.scrollWidth > innerWidth ? 'too wide' : 'fits';
document.title = `${steps} steps, ${outside.length} outside, ${width}`;
</script>"""


@pytest.mark.ci
def test_a_browser_lays_the_page_out(verbena, lo_host, workdir):
    lo_host.need_namespace()
    need("chromium")
    page = verbena.on("analyze", "roce4-loss-ack-readresp.guest1", "--html", "-").stdout.decode()
    (workdir / "page.html").write_text(page.replace("</body>", MEASURE + "</body>"))
    dom = lo_host.run(
        [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            f"--user-data-dir={workdir}/profile",
            "--window-size=1200,900",
            "--dump-dom",
            f"file://{workdir}/page.html",
        ],
        env={"HOME": str(workdir)},
        timeout=240,
    ).stdout
    assert re.search(r"<title>[2-9]\d steps, 0 outside, fits</title>", dom)


def test_fifty_thousand_qps_make_a_small_page(verbena, tmp_path):
    frames = timed(
        packet
        for i in range(50000)
        for packet in (
            roce(1 + i % 500, 999, SEND, 2 + i, 7 * i, b"data"),
            roce(999, 1 + i % 500, ACK, 2 + i, 7 * i, aeth(0x60)),
        )
    )
    text = verbena.on("analyze", frames, "--html", tmp_path / "page.html").stdout
    assert b"50000 connections" in text and len(text) < 100_000
    assert (tmp_path / "page.html").stat().st_size < 10_000_000


@pytest.mark.parametrize(
    "name, snap",
    [("roce4-rc-all-ops", 64), ("roce4-rc-all-ops", 80), ("roce6-rc-all-ops", 96)],
)
def test_a_snap_length_inside_the_extended_headers_loses_no_request(verbena, name, snap):
    whole, cut = verbena.analyze(name), verbena.analyze([frame.cut(snap) for frame in read(name)])
    assert findings(cut) == {"cut-frames"}
    assert cut["totals"] == whole["totals"]
    assert [way["operations"] for way in cut["connections"][0]["directions"]] == [
        way["operations"] for way in whole["connections"][0]["directions"]
    ]


def test_answers_that_overtake_their_requests_pair_no_strangers(verbena):
    packets = [
        packet
        for psn in range(9)
        for qp in range(16)
        for packet in (roce(2, 1, ACK, 200 + qp, psn, aeth()), roce(1, 2, SEND, 100 + qp, psn))
    ]
    report = verbena.analyze(timed(packets))
    assert findings(report) == {"unpaired"}
    assert not any(connection["paired_by"] for connection in report["connections"])


@pytest.mark.parametrize("step", [US, 50 * US])
def test_cnps_that_are_all_alike_are_each_counted(verbena, step):
    talk = [roce(1, 2, SEND, 17, 0), roce(2, 1, ACK, 18, 0, aeth())]
    report = verbena.analyze(timed(talk + [roce(2, 1, CNP, 18, 0, bytes(16))] * 5, step))
    assert findings(report) == {"cnp"}
    assert report["totals"]["cnps"] == finding(report, "cnp")["count"] == 5


def test_the_findings_count_every_copy(verbena):
    talk = [
        packet
        for psn in range(10)
        for packet in [roce(1, 2, SEND, 17, psn)] * 2 + [roce(2, 1, ACK, 18, psn, aeth())] * 2
    ]
    report = verbena.analyze(timed(talk))
    assert report["totals"]["capture_duplicates"] == 20
    assert [each["count"] for each in report["findings"]] == [10, 10]


def test_a_terminate_from_siw_is_explained(verbena):
    report = verbena.analyze("iwarp4-terminate-no-recv")
    assert "DDP: no receive buffer available" in finding(report, "terminate")["text"]
    (packet,) = verbena.packets("iwarp4-terminate-no-recv", "op terminate")
    fields = ("layer", "error_type", "error_code", "segment_length")
    assert [packet["rdmap"][field] for field in fields] == [1, 2, 2, 64]


def test_a_packet_that_only_the_capture_damaged_is_not_uncaptured(verbena):
    frames = read("roce4-rc-all-ops")
    for packet in verbena.packets(frames, "not mad"):
        at = packet["frame"] - 1
        data = frames[at].data
        damaged = frames[at].holding(data[:-1] + bytes([data[-1] ^ 1]))
        report = verbena.analyze(frames[:at] + [damaged] + frames[at + 1:])
        assert (findings(report), report["totals"]["uncaptured"]) == ({"bad-crc"}, 0), packet


def test_a_missed_read_request_is_one_psn_since_its_responses_show_the_rest(verbena):
    frames = read("roce4-rc-all-ops")
    longest = max(verbena.packets(frames, "op read_request"), key=lambda p: p["reth"]["dma_length"])
    assert longest["reth"]["dma_length"] > 1024
    del frames[longest["frame"] - 1]
    assert verbena.analyze(frames)["totals"]["uncaptured"] == 1
