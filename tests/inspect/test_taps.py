"""analyze on several taps: one packet is one packet, and a loss is put on its hop."""

import json
import os
import random
import re
import signal
import struct
import subprocess

import pytest

from fabric import START, Fabric, changed
from harness import need, shared, wait_until
from harness.device import Ends
from harness.namespaces import Namespace
from inspect_helpers import (
    ACK,
    LAB,
    LOSS,
    MS,
    SEND,
    US,
    aeth,
    ethernet,
    finding,
    findings,
    ipv4,
    pcap,
    pcapng,
    read,
    roce,
    timed,
)

SECOND = 1000 * MS
HOUR = 3600 * SECOND
NAMES = ["first.pcap", "router.pcap", "last.pcap"]


@pytest.fixture
def analyze(verbena, tmp_path):
    """Analyzes lists of frames, as the files 0.pcap, 1.pcap and so on, or by their keywords."""

    def run(*taps, words=(), **named):
        files = {f"{i}.pcap": frames for i, frames in enumerate(taps)} | named
        for name, frames in files.items():
            (tmp_path / name).write_bytes(pcap(frames))
        done = subprocess.run([verbena.path, "analyze", "--json", *files, *words], cwd=tmp_path,
                              capture_output=True, check=True, timeout=120)
        return json.loads(done.stdout)

    return run


def lost(report):
    """Each frame that is said to be lost, as its file's name and its number there."""
    return {
        (report["files"][file], frame)
        for each in report["findings"]
        if each["id"] == "lost-between"
        for file, frame in zip(each["frame_files"], each["frames"])
    }


def dropped(fabric):
    return {(f"{tap}.pcap", frame) for tap, frame, _ in fabric.dropped}


def warnings(report):
    return {each["id"] for each in report["findings"] if each["severity"] != "info"}


def from_host(frames, host):
    return [frame for frame in frames if frame.data[29] == host]


@pytest.mark.parametrize("offset", [0, 3 * SECOND, -7 * SECOND, 5 * HOUR])
@pytest.mark.parametrize("path", sorted(LAB.glob("*.drops.tsv")), ids=lambda path: path.stem)
def test_just_the_frames_that_the_lab_dropped_are_lost(analyze, path, offset):
    drops = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    one, two = (path.name.replace("drops.tsv", f"guest{i}.pcap") for i in (1, 2))
    files = [(one, read(LAB / one)), (two, [f.later(offset) for f in read(LAB / two)])]
    cut = [(one, [frame.cut(96) for frame in files[0][1]]), files[1]]
    for given in (files, files[::-1], cut):
        report = analyze(**dict(given))
        assert lost(report) == {(name, int(frame)) for name, frame, _ in drops}
        assert finding(report, "lost-between")["count"] == len(drops)
        assert not any(tap["missed"] for tap in report["taps"])


def test_three_taps_of_a_clean_ring_show_no_loss(analyze):
    taps = [read(shared(f"captures/public/rxe-nccl-ring-node{i}.pcap")) for i in range(3)]
    for step in (0, 4 * SECOND):
        report = analyze(*([f.later(i * step) for f in tap] for i, tap in enumerate(taps)))
        assert not report["findings"] and len(report["hops"]) == 6
        assert 2 * report["totals"]["packets"] == sum(tap["packets"] for tap in report["taps"])


@pytest.mark.parametrize("ids", [True, False], ids=["ids", "equal resends"])
@pytest.mark.parametrize("routed", [False, True], ids=["switched", "routed"])
def test_losses_are_put_on_their_hops_whatever_the_clocks(analyze, routed, ids):
    for seed in range(6):
        dice = random.Random(seed)
        fabric = Fabric(4, loss={(seed % 3, False): 0.02, (1, False): 0.01}, routed=routed,
                        ids=ids, seed=seed, gap=dice.choice([10 * US, MS]))
        clocks = [(dice.randrange(-HOUR, HOUR), dice.randrange(-200, 200)) for _ in range(4)]
        taps = [(f"{i}.pcap", fabric.seen(i, *clock)) for i, clock in enumerate(clocks)]
        report = analyze(**dict(dice.sample(taps, 4)))
        assert lost(report) == dropped(fabric), seed
        assert report["totals"]["packets"] == (
            len(from_host(fabric.frames[0], 1)) + len(from_host(fabric.frames[3], 2))
        )


def test_heavy_loss_with_equal_resends_does_not_pass_for_a_mirror(analyze):
    fabric = Fabric(3, loss={(1, False): 0.1}, ids=False, gap=5 * US)
    report = analyze(*(fabric.seen(i) for i in range(3)))
    assert finding(report, "lost-between")["count"] == len(fabric.dropped)
    assert not any(hop["lost"] for hop in report["hops"] if hop["from_tap"] != "1.pcap")


def test_lost_answers_are_put_on_their_hop_too(analyze):
    fabric = Fabric(3, loss={(1, True): 0.05}, gap=5 * MS, packets=100)
    fabric_with_timeouts = Fabric(3, loss={(1, True): 0.5}, gap=5 * MS, packets=30)
    for each in (fabric, fabric_with_timeouts):
        report = analyze(*(each.seen(i, i * SECOND) for i in range(3)))
        absent = [f for f in report["findings"] if f["id"] in ("lost-between", "unseen-between")]
        assert [(f["from_tap"], f["to_tap"], f["count"]) for f in absent] == [
            ("2.pcap", "1.pcap", len(each.dropped))
        ]


def test_a_clocks_offset_and_drift_and_a_hops_delay_are_measured(analyze):
    fabric = Fabric(packets=1000, gap=5 * MS)
    report = analyze(fabric.seen(0), fabric.seen(1, 2 * HOUR, 80))
    clock = report["taps"][1]
    assert clock["clock_offset_ns"] == pytest.approx(2 * HOUR, abs=5 * US)
    assert clock["clock_drift_ppb"] == pytest.approx(80_000, abs=1000)
    for hop in report["hops"]:
        assert hop["delay_ns"]["p50"] == pytest.approx(57 * US, abs=5 * US)
    alone = analyze(fabric.seen(0))["connections"][0]["directions"][0]
    assert report["connections"][0]["directions"][0]["latency_ns"] == alone["latency_ns"]


def test_a_clock_that_is_stepped_invents_nothing(analyze):
    fabric = Fabric(packets=1000, gap=5 * MS, loss={(0, False): 0.01})
    stepped = [f.later(30 * MS * (f.time > START + 2 * SECOND)) for f in fabric.seen(1)]
    report = analyze(fabric.seen(0), stepped)
    assert lost(report) == dropped(fabric)
    assert all(hop["delay_ns"]["p90"] < 200 * US for hop in report["hops"])


@pytest.mark.parametrize("ids", [True, False], ids=["ids", "equal resends"])
@pytest.mark.parametrize("tap", range(3))
def test_what_a_tap_missed_is_not_lost(analyze, tap, ids):
    fabric, dice = Fabric(3, ids=ids, gap=10 * US), random.Random(tap)
    taps = [fabric.seen(i, i * SECOND) for i in range(3)]
    taps[tap] = [frame for frame in taps[tap] if dice.random() > 0.1]
    report = analyze(*taps)
    assert findings(report) <= {"missed-by-tap", "unseen-between"}
    assert [each["missed"] > 20 for each in report["taps"]] == [i == tap for i in range(3)]
    assert report["totals"]["packets"] == 600


def two_ends(*flights):
    """Both ends' frames of flights that are 5 ms apart and take 50 us, and the frames lost.
    A flight is its packets, and the indexes of those that do not arrive."""
    ends, gone = ([], []), set()
    for i, (packets, drops) in enumerate(flights):
        for k, frame in enumerate(timed(packets, US)):
            sender = frame.data[29] - 1
            ends[sender].append(frame.later(i * 5 * MS))
            if k in drops:
                gone.add((f"{sender}.pcap", len(ends[sender])))
            else:
                ends[1 - sender].append(frame.later(i * 5 * MS + 50 * US))
    return ends, gone


MESSAGE = [roce(1, 2, opcode, 7, psn, bytes(256)) for psn, opcode in enumerate((0, 1, 1, 2))]
ANSWER = [roce(2, 1, ACK, 8, 3, aeth())]
IN_STEP = [roce(1, 2, SEND, qp, 0) for qp in (7, 9)]
ITS_ANSWERS = [roce(2, 1, ACK, qp, 0, aeth()) for qp in (8, 10)]


@pytest.mark.parametrize("flights", [
    pytest.param([(MESSAGE, [3]), (MESSAGE, []), (ANSWER, [])], id="end of the first message"),
    pytest.param([(MESSAGE, [3]), (MESSAGE, [1]), (ANSWER, [])], id="and a needless resend"),
    pytest.param([(MESSAGE, [3]), (MESSAGE, []), (ANSWER, [0]),
                  ([roce(1, 2, SEND, 7, 4)], []), ([roce(2, 1, ACK, 8, 4, aeth())], [])],
                 id="and an ACK that the next replaces"),
    pytest.param([(IN_STEP, []), (ITS_ANSWERS, [0]), (IN_STEP[:1], []), (ITS_ANSWERS[:1], [])],
                 id="an ACK among QPs in step"),
])
def test_losses_that_no_nak_names(analyze, flights):
    ends, gone = two_ends(*flights)
    report = analyze(*ends)
    assert lost(report) == gone and not findings(report) & {"unseen-between", "missed-by-tap"}


def test_losses_that_are_repaired_together_cost_their_time_once(analyze):
    fabric = Fabric(loss={(0, False): 0.3}, packets=100)
    report = analyze(*fabric.frames)
    for each in report["findings"]:
        assert (each["cost_ns"] or 0) <= float(report["time"]["duration"]) * SECOND, each["id"]


def test_an_ack_of_the_original_does_not_show_that_its_resend_arrived(analyze):
    talk = [roce(1, 2, SEND, 7, 0), roce(2, 1, ACK, 8, 0, aeth()), roce(1, 2, SEND, 7, 1, ident=1),
            roce(1, 2, SEND, 7, 1, ident=2), roce(2, 1, ACK, 8, 1, aeth())]
    near = timed(talk, 20 * MS)
    far = [f.later(US if f.data[29] == 1 else -US) for f in near if f != near[3]]
    assert findings(analyze(near, far)) == {"timeout", "unseen-between"}


def test_uc_packets_are_lost_only_toward_a_tap_that_misses_none(analyze):
    frames = read("roce4-uc-pingpong")
    sent = [frame for frame in frames if len(frame.data) > 1000]
    out, back = from_host(sent, 1), from_host(sent, 2)

    def far_end(*lacking):
        return [f.later(SECOND + (US if f.data[29] == 1 else -US))
                for f in frames if f not in lacking]

    assert "no acknowledgments" in finding(analyze(frames, far_end(out[4])), "lost-between")["text"]
    report = analyze(frames, far_end(out[4], back[4]))
    assert findings(report) == {"missed-by-tap", "unseen-between"}


def test_a_tap_that_misses_packets_is_blamed_for_no_more_than_was_lost(analyze):
    fabric, dice = Fabric(loss={(0, False): 0.02}), random.Random(1)
    report = analyze(fabric.seen(0), [frame for frame in fabric.seen(1) if dice.random() > 0.1])
    assert lost(report) <= dropped(fabric) and 2 * len(lost(report)) > len(fabric.dropped)


@pytest.mark.parametrize("late", range(2))
def test_taps_may_start_and_stop_at_different_times(analyze, late):
    fabric = Fabric(packets=600, loss={(0, False): 0.02})
    taps = [fabric.seen(0), fabric.seen(1, 9 * SECOND)]
    whole = analyze(*taps)
    taps[late], taps[1 - late] = taps[late][300:], taps[1 - late][:-300]
    report = analyze(*taps)
    skipped = 300 * (late == 0)
    assert {(name, frame + skipped) for name, frame in lost(report)} < lost(whole)
    assert lost(report) and warnings(report) == warnings(whole)


@pytest.mark.parametrize("both", [False, True], ids=["one tap", "both taps"])
@pytest.mark.parametrize("offset", [0, -HOUR])
def test_taps_that_see_one_direction(analyze, both, offset):
    fabric = Fabric(loss={(0, False): 0.02}, gap=200 * US)
    first = from_host(fabric.seen(0), 1) if both else fabric.seen(0)
    report = analyze(**{"1.pcap": from_host(fabric.seen(1, offset), 1), "0.pcap": first})
    (hop,) = report["hops"]
    assert (hop["from_tap"], hop["lost"]) == ("0.pcap", len(fabric.dropped))
    assert hop["delay_ns"] is None and hop["queueing_ns"]


def test_a_tap_that_hears_nothing_more_is_the_far_side_of_a_dead_link(analyze):
    sender, receiver = (read(f"roce4-loss-retry-exceeded.guest{i}") for i in (1, 2))
    report = analyze(sender[:11], receiver[:7])
    assert lost(report) == {("0.pcap", frame) for frame in (8, 9, 10, 11)}


def test_a_qp_that_takes_another_route_is_not_lost(analyze):
    fabric = Fabric(loss={(0, False): 0.02})
    other = timed([roce(1, 2, SEND, 99, 5000 + psn) for psn in range(40)], MS)
    report = analyze(sorted(fabric.seen(0) + other, key=lambda f: f.time), other)
    assert "lost-between" not in findings(report)


def test_rotated_sets_of_several_taps_in_any_order(analyze):
    fabric = Fabric(packets=900, loss={(0, False): 0.02}, ids=False)
    for offset in (0, 20 * MS, HOUR):
        pieces = [
            (f"host{tap}.pcap{i}", frames[start:start + size])
            for tap, size in ((0, 190), (1, 450))
            for frames in [fabric.seen(tap, tap * offset)]
            for i, start in enumerate(range(0, len(frames), size))
        ]
        report = analyze(**dict(random.Random(offset).sample(pieces, len(pieces))))
        assert len(report["taps"]) == 2
        assert lost(report) == {
            (f"host0.pcap{(frame - 1) // 190}", (frame - 1) % 190 + 1)
            for _, frame, _ in fabric.dropped
        }


@pytest.mark.parametrize("name", ["roce4-loss-write-data.guest1", "iwarp4-loss.guest1"])
def test_a_rotated_capture_reads_as_the_whole(analyze, name):
    frames = read(name)
    whole = analyze(frames)
    for at in range(1, len(frames), 5):
        report = analyze(frames[at:], frames[:at])
        assert (report["totals"], findings(report)) == (whole["totals"], findings(whole)), at


def test_marks_rewrites_and_damage_are_put_on_their_hops(analyze):
    fabric = Fabric(3, packets=50, routed=True)

    def past(tap, change):
        return [f.holding(change(f.data)) if f.data[29] == 1 else f for f in fabric.seen(tap)]

    last = past(2, lambda data: changed(data, tos=0x6B))
    last[0] = last[0].holding(last[0].data[:-6] + b"\xff" + last[0].data[-5:])
    report = analyze(fabric.seen(0), past(1, lambda data: changed(data, tos=0x68)), last)
    assert [
        (each["from_tap"], each["count"])
        for each in (finding(report, "rewritten-between"), finding(report, "marked-between"))
    ] == [("0.pcap", 50), ("1.pcap", 50)]
    assert "DSCP 0 to 26" in finding(report, "rewritten-between")["text"]
    assert report["totals"]["ce_marks"] == 50 and "dscp-mismatch" not in findings(report)
    assert finding(report, "bad-crc")["to_tap"] == "2.pcap"


def test_a_mirror_of_both_directions_beside_another_tap(analyze):
    fabric = Fabric(loss={(0, False): 0.02})
    for doubled in range(2):
        taps = [fabric.seen(0), fabric.seen(1, SECOND)]
        taps[doubled] = [copy for f in taps[doubled] for copy in (f, f.later(300))]
        report = analyze(*taps)
        assert sum(hop["lost"] for hop in report["hops"]) == len(fabric.dropped)
        assert not any(tap["missed"] for tap in report["taps"])


def cooked(frame, ifindex):
    return frame.holding(struct.pack(">HHIHBB8x", 0x0800, 0, ifindex, 1, 4, 6) + frame.data[14:])


def older_cooked(frame, outgoing):
    return frame.holding(struct.pack(">HHH8xH", 4 * outgoing, 1, 6, 0x0800) + frame.data[14:])


def mirrored(frame, session):
    erspan = struct.pack(">HHIHHI", 0x1000, 0x88BE, 0, 0x1000, session, 0)
    return frame.holding(ethernet(ipv4("10.9.9.1", "10.9.9.2", 47, erspan + frame.data)))


@pytest.mark.parametrize("kind", ["interfaces", "cooked", "older cooked", "sessions"])
def test_the_taps_within_one_file(verbena, tmp_path, kind):
    fabric = Fabric(loss={(0, False): 0.02}, ids=False)
    offset = 3 * MS * (kind == "interfaces")
    both = sorted(((tap, f) for tap in range(2) for f in fabric.seen(tap, tap * offset)),
                  key=lambda pair: pair[1].time)
    data = {
        "interfaces": lambda: pcapng([(1, 0), (1, 0)], both),
        "cooked": lambda: pcap([cooked(f, 2 + tap) for tap, f in both], 276),
        "older cooked": lambda: pcap([older_cooked(f, tap ^ (f.data[29] == 2)) for tap, f in both],
                                     113),
        "sessions": lambda: pcap([mirrored(f, 1 + tap) for tap, f in both]),
    }[kind]()
    (tmp_path / "all").write_bytes(data)
    alone = verbena.analyze(fabric.seen(0))["totals"]
    for source in (tmp_path / "all", data):
        report = verbena.analyze(source)
        assert finding(report, "lost-between")["count"] == len(fabric.dropped)
        assert report["totals"]["retransmitted"] == alone["retransmitted"]


def test_tcp_that_offload_cuts_differently_at_each_tap(analyze):
    frames, merged = read("iwarp4-large"), []
    for frame in frames:
        last = merged[-1].data if merged else b""
        if len(frame.data) > 1000 < len(last) < 9000 and last[26:38] == frame.data[26:38]:
            data = last + frame.data[34 + (frame.data[46] >> 4) * 4:]
            length = struct.pack(">H", len(data) - 14)
            merged[-1] = merged[-1].holding(data[:16] + length + data[18:])
        else:
            merged.append(frame)
    assert len(merged) < len(frames) - 20
    report = analyze(merged, [frame.later(2 * SECOND) for frame in frames])
    assert not report["findings"]
    assert report["totals"]["payload_bytes"] == analyze(frames)["totals"]["payload_bytes"]


def test_a_filter_follows_the_files_and_a_missing_file_is_named(verbena, analyze):
    fabric = Fabric(packets=20)
    report = analyze(fabric.seen(0), fabric.seen(1), words=["src", "host", "10.0.0.2"])
    assert report["totals"]["packets"] == 20
    done = verbena.on("analyze", "roce4-rping", "absent.pcap", status=1)
    assert b"absent.pcap: No such file" in done.stderr


def test_the_ladder_has_a_column_for_each_tap_and_keeps_names_as_text(analyze, tmp_path):
    fabric = Fabric(3, loss={(1, False): 0.01})
    named = {"<i>": fabric.seen(2)}
    analyze(fabric.seen(0), fabric.seen(1), words=["--html", "page.html"], **named)
    page = (tmp_path / "page.html").read_text()
    ladder = re.search("<svg class=ladder.*?</svg>", page)[0]
    assert re.findall("<title>(.*?)</title>", ladder) == ["0.pcap", "1.pcap", "&#60;i&#62;"]
    assert "(lost)" in ladder and "<i>" not in page


@pytest.fixture
def row(network):
    """Two hosts and a router between them."""
    need("ip", "nft")
    first, router, last = hosts = [network.add(Namespace()) for _ in range(3)]
    for net, host in ((1, first), (2, last)):
        host.address, host.interface = f"10.89.{net}.1", "eth0"
        router.admin(f"""ip link add to{net} up type veth peer name eth0 netns {host.namespace.pid}
                         ip addr add 10.89.{net}.2/24 dev to{net}""")
        host.admin(f"""ip addr add {host.address}/24 dev eth0
                       ip link set eth0 up
                       ip route add default via 10.89.{net}.2""")
        wait_until(lambda: "state UP" in host.admin("ip link show eth0").stdout, "eth0")
    router.admin("echo 1 > /proc/sys/net/ipv4/ip_forward; ip link show")
    return hosts


def run_through(verbena, row, workdir, interface):
    """Returns the report of a run, and how many frames the router dropped."""
    first, router, last = row
    router.admin(f"""nft 'table inet loss {{ chain loss {{ type filter hook forward priority 0;
        ip saddr {first.address} udp dport 4791 numgen inc mod 37 5 counter drop; }}; }}'""")
    dumps = [
        host.start(f"verbena dump -i {device} -w {name}", root=True)
        for host, device, name in zip(row, ("eth0", interface, "eth0"), NAMES)
    ]
    for dump in dumps:
        dump.wait_for("listening on")
    Ends(last, first).perftest("ib_write_bw", "-n 200 -s 4096 -m 1024 -x 1")
    for dump in dumps:
        dump.signal(signal.SIGINT)
        assert ", 0 dropped" in dump.wait().stderr
    count = int(re.search(r"counter packets (\d+)", router.admin("nft list ruleset").stdout)[1])
    return verbena.analyze(*(workdir / name for name in NAMES)), count


@pytest.mark.parametrize("hop", [0, pytest.param(1, marks=pytest.mark.ci)])
def test_a_rule_that_drops_on_one_hop_of_three_namespaces(verbena, row, workdir, hop):
    """The router drops as it forwards, and is captured after that or before."""
    first = row[0]
    first.admin("ip link set eth0 gso_max_segs 1")
    report, count = run_through(verbena, row, workdir, ("to2", "to1")[hop])
    hops = [(os.path.basename(h["from_tap"]), os.path.basename(h["to_tap"]), h["src"])
            for h in report["hops"] if h["lost"]]
    assert hops == [(NAMES[hop], NAMES[hop + 1], first.address)]
    assert finding(report, "lost-between")["count"] == count
    assert not any(tap["missed"] for tap in report["taps"])


def test_offloaded_batches_and_any_on_the_router(verbena, row, workdir):
    report, count = run_through(verbena, row, workdir, "any")
    (hop,) = [hop for hop in report["hops"] if hop["lost"]]
    assert NAMES[1] in hop["from_tap"] and NAMES[1] in hop["to_tap"] and hop["lost"] >= count
    assert len(report["taps"]) == 4 and not any(tap["missed"] for tap in report["taps"])


def test_what_the_device_itself_records_at_both_ends_shows_no_loss(verbena, two_hosts, workdir):
    need("ibv_rc_pingpong")
    server, client = two_hosts
    port = server.free_port()
    command = f"ibv_rc_pingpong -n 20 -s 8192 -g 1 -p {port}"
    serving = server.start(server.rdma(command, "--capture server.pcap"))
    server.wait_port(port, serving)
    client.run(client.rdma(f"{command} {server.address}", "--capture client.pcap"))
    serving.wait()
    report = verbena.analyze(workdir / "client.pcap", workdir / "server.pcap")
    assert len(report["hops"]) == 2
    assert not findings(report) & (LOSS - {"timeout"} | {"lost-between"})
    assert report["totals"]["payload_bytes"] == 2 * 20 * 8192


def write_long_tap(path, tap, seconds):
    """Each second, 256 QPs send 256 packets each and get ACKs. zstd spares the disk."""
    heads = [(roce(1, 2, SEND, 100 + qp, qp << 16, bytes(1024))[:53],
              roce(2, 1, ACK, 400 + qp, qp << 16, aeth())[:53]) for qp in range(256)]
    second = bytearray(b"".join(
        struct.pack("<4I53sB4x", 0, (psn * 256 + qp) * 15 * US + delay, 58, length, head, psn)
        for psn in range(256)
        for qp in range(256)
        for head, delay, length in zip(heads[qp], (tap * 800, (16 - tap) * 800), (1082, 62))
    ))
    with open(path, "wb") as file, subprocess.Popen(["zstd", "-1"], stdin=subprocess.PIPE,
                                                    stdout=file) as packer:
        packer.stdin.write(pcap([]))
        for number in range(seconds):
            second[0::74] = bytes([100 + 3 * tap + number]) * 131072  # the time
            second[16 + 52::74] = bytes([number]) * 131072  # the PSN's middle byte
            packer.stdin.write(second)


@pytest.mark.slow
def test_eight_taps_of_five_million_packets_need_under_256_mib(verbena, tmp_path):
    need("zstd")
    paths = [tmp_path / f"{tap}.pcap.zst" for tap in range(8)]
    for tap, path in enumerate(paths):
        write_long_tap(path, tap, 39)
    command = [verbena.path, "analyze", "--json", "--html", tmp_path / "page.html", *paths]
    with open(tmp_path / "report.json", "wb") as file:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=file).pid, 0)
    report = json.loads((tmp_path / "report.json").read_text())
    print(f"{usage.ru_maxrss // 1024} MiB, {usage.ru_utime:.1f} CPU seconds")
    assert not status and usage.ru_maxrss < 256 * 1024
    assert report["totals"]["packets"] == 39 * 131072 and len(report["hops"]) == 14
    assert findings(report) == {"cut-frames", "shared-source-port"}
