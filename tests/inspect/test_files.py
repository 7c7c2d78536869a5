"""Files as people have them, good and bad, and dump's options."""

import gzip
import os
import pty
import re
import select
import struct
import subprocess

import pytest

from harness import need, wait_until
from inspect_helpers import (Frame, capture, essence, ethernet, ipv4, one_line, pcap, pcapng, read,
                             sflow, udp)

NAME = "roce4-rc-all-ops"


def outer(protocol, payload):
    return ethernet(ipv4("10.9.0.1", "10.9.0.2", protocol, payload))


def gre(kind, rest, flags=0):
    return outer(47, struct.pack(">HH", flags, kind) + rest)


def ipv6(protocol, payload):
    return ethernet(struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64)
                    + b"\xfd" + bytes(14) + b"\1\xfd" + bytes(14) + b"\2" + payload, 0x86DD)


def version(frame):
    """IP's protocol number for the frame's own IP packet."""
    return 41 if frame[12] == 0x86 else 4


def tagged(header):
    return lambda d: d[:12] + bytes.fromhex(header) + d[12:]


LABELS = bytes.fromhex("00064040 000c8140")
SEGMENTS = bytes.fromhex("02 04 00 00 00 0000") + bytes(16)
GPE = bytes.fromhex("0c0000")

CARRIERS = {
    "Arista, 64 bits": (1, tagged("d28b 0001 0010 6553f100 00000005")),
    "Arista, 48 bits UTC": (1, tagged("d28b 0001 0120 f100 00000005 81006064")),
    "VN-Tag": (1, tagged("8926 80010002")),
    "MPLS": (1, lambda d: ethernet(LABELS + d[14:], 0x8847)),
    "Ethernet over MPLS": (1, lambda d: ethernet(LABELS + bytes(4) + d, 0x8847)),
    "the same with no control word": (1, lambda d: ethernet(LABELS + b"\x46" + d[1:], 0x8847)),
    "MPLS in UDP": (1, lambda d: outer(17, udp(LABELS + d[14:], 6635))),
    "IP in IPv4": (1, lambda d: outer(version(d), d[14:])),
    "IP in IPv6": (1, lambda d: ipv6(version(d), d[14:])),
    "SRv6": (1, lambda d: ipv6(43, bytes([version(d)]) + SEGMENTS + d[14:])),
    "Ethernet over SRv6": (1, lambda d: ipv6(43, bytes([143]) + SEGMENTS + d)),
    "VXLAN-GPE": (1, lambda d: outer(17, udp(GPE + b"\3" + bytes(4) + d, 4790))),
    "IP over VXLAN-GPE": (1, lambda d: outer(17, udp(
        GPE + bytes([1 + (version(d) == 41)]) + bytes(4) + d[14:], 4790))),
    "TZSP": (1, lambda d: outer(17, udp(bytes.fromhex("01000001 00 29020040 01") + d, 37008))),
    "two VLANs": (1, lambda d: d[:12] + bytes.fromhex("88a80005 81006064") + d[12:]),
    "a trailing FCS": (1, lambda d: d + b"\1\2\3\4"),
    "Linux cooked": (113, lambda d: struct.pack(">HHH8s", 0, 1, 6, d[6:12]) + d[12:]),
    "Linux cooked 2": (276, lambda d: d[12:14] + bytes(18) + d[14:]),
    "raw IP": (101, lambda d: d[14:]),
    "ERF": (197, lambda d: struct.pack("<QBB", 1 << 32, 2, 4) + bytes(8) + d),
    "VXLAN": (1, lambda d: outer(17, udp(bytes.fromhex("0800000000002a00") + d, 4789))),
    "ERSPAN I": (1, lambda d: gre(0x88BE, d)),
    "ERSPAN II": (1, lambda d: gre(0x88BE, bytes.fromhex("00000001 1000000200000000") + d, 0x1000)),
    "ERSPAN III": (1, lambda d: gre(0x22EB, b"\x20" + bytes(10) + b"\1" + bytes(8) + d)),
    "NVIDIA": (1, lambda d: gre(0x8949, bytes(22) + d)),
    "sFlow": (1, lambda d: outer(17, udp(sflow(d), 6343))),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_every_carrier_gives_the_same_packets(verbena, carrier):
    link, wrap = CARRIERS[carrier]
    for name in (NAME, "roce6-rc-all-ops", *["iwarp4-all-ops"] * (carrier != "sFlow")):
        wrapped = pcap([frame.holding(wrap(frame.data)) for frame in read(name)], link)
        assert essence(verbena.packets(wrapped)) == essence(verbena.packets(name))


@pytest.mark.ci
def test_tshark_finds_the_same_packets_in_the_carriers(verbena):
    need("tshark")
    unknown_to_it = ("the same with no control word", "NVIDIA", "ERSPAN III")
    frames = [frame.holding(wrap(frame.data)) for name, (link, wrap) in CARRIERS.items()
              if link == 1 and name not in unknown_to_it for frame in read(NAME)[8:12]]
    theirs = subprocess.run(["tshark", "-r", "-", "-Tfields", "-einfiniband.bth.psn"],
                            input=pcap(frames), capture_output=True, check=True, timeout=120)
    assert theirs.stdout.decode().splitlines() == [str(p["psn"]) for p in verbena.packets(frames)]


def test_aristas_time_is_shown(verbena):
    frame = read(NAME)[8]
    (packet,) = verbena.packets([frame.holding(CARRIERS["Arista, 64 bits"][1](frame.data))])
    assert packet["arista"]["time"] == 1_700_000_000.000000005


@pytest.mark.parametrize("carrier", ["VXLAN", "SRv6", "sFlow"])
def test_a_snap_length_cuts_what_is_saved(verbena, tmp_path, carrier):
    frames = [frame.holding(CARRIERS[carrier][1](frame.data)) for frame in read(NAME)[8:]]
    verbena.on("dump", frames, "-s", 64, "-w", tmp_path / "cut")
    assert read(tmp_path / "cut") == [frame.cut(64) for frame in frames]


def test_link_type_247(verbena):
    bare = [frame.holding(frame.data[16:]) for frame in read("public/ib-ipoib-cm")]
    packets = verbena.packets(pcap(bare, 247))
    assert essence(packets) == essence(verbena.packets("public/ib-ipoib-cm"))
    assert len(verbena.packets(pcap(bare, 247), "src lid 4")) == sum(
        p["src"] == "lid:4" for p in packets
    )
    assert "only qp, op, lid" in one_line(verbena.on("dump", pcap(bare, 247), "udp", status=2))


def test_file_formats_give_the_same_output(verbena):
    frames = read(NAME) * 12  # more than one buffer
    plain, expected = pcap(frames), verbena.packets(frames)
    ng = pcapng([(1, 65535)], [(0, frame) for frame in frames])
    for data in (
        pcap(frames, order=">"),
        ng,
        gzip.compress(plain),
        gzip.compress(ng),
        gzip.compress(plain[:5001]) + gzip.compress(plain[5001:]),
        pcapng([(1, 0)], [(0, frame) for frame in frames], ">"),
    ):
        assert verbena.packets(data) == expected


def test_pcapng_with_interfaces_that_differ(verbena):
    frames = read(NAME) * 12
    mixed = pcapng(
        [(105, 100), (1, 65535), (101, 262144)],
        [
            (2, frame.holding(frame.data[14:])) if i % 3 else (1, frame)
            for i, frame in enumerate(frames)
        ],
    )
    assert essence(verbena.packets(mixed)) == essence(verbena.packets(frames))


def test_nanoseconds_are_kept(verbena):
    frame = Frame(1_700_000_000_123_456_789, read(NAME)[8].data)
    assert b'"time":1700000000.123456789,' in verbena.on("dump", [frame], "--json").stdout
    assert verbena.lines([frame], "-tt", "--nano")[0].startswith("1 1700000000.123456789 ")
    assert verbena.on("dump", [frame], "-w", "-").stdout == pcap([frame])


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)[:-8]])
def test_a_cut_file_gives_all_before_and_a_warning(verbena, pack):
    frames = read(NAME)
    data = pack(pcap(frames[:30])[:-10])
    done = verbena.on("dump", data)
    assert done.stdout == verbena.on("dump", frames[:29]).stdout
    assert "warning" in one_line(done) and "frame 30" in one_line(done)
    report = verbena.analyze(data)
    assert report["partial"] and report["totals"]["frames"] == 29


@pytest.mark.parametrize("command", ["dump", "analyze"])
@pytest.mark.parametrize(
    "data, words",
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"just some text, long enough for a header\n", "not a pcap or pcapng capture"),
        (b"\xd4\xc3\xb2\xa1\2", "not a pcap or pcapng capture"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 40, "cannot be unpacked"),
        (b"\x1f\x8b" + bytes(40), "gzip data is corrupt"),
        (pcap([Frame(0, bytes(60))], 105), "link type 105"),
        (pcapng([(147, 0)], [(0, Frame(0, bytes(60)))]), "link type 147"),
        (pcap([]) + b"\xff" * 99, "damaged after frame 0"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_one_clear_line(verbena, command, data, words):
    done = verbena.on(command, data, status=1)
    assert words in one_line(done) and not done.stdout


def test_a_missing_file_and_a_folder(verbena, tmp_path):
    assert "No such file" in one_line(verbena.on("dump", tmp_path / "absent", status=1))
    assert "Is a directory" in one_line(verbena.on("analyze", tmp_path, status=1))


def test_a_capture_without_rdma_says_why_and_what_would_see_it(verbena):
    done = verbena.on("dump", "iwarp4-no-listener")
    assert (
        not done.stdout
        and "bypasses the kernel" in one_line(done)
        and "-i mlx5_0" in one_line(done)
    )


def test_the_input_is_never_overwritten(verbena, tmp_path):
    path, link = tmp_path / "a.pcap", tmp_path / "b.pcap"
    path.write_bytes(capture(NAME).read_bytes())
    link.symlink_to(path)
    verbena.on("dump", path, "-w", link, status=2)
    verbena.on("analyze", path, "--html", link, status=2)
    assert path.read_bytes() == capture(NAME).read_bytes()


def test_a_full_disk_is_an_error(verbena):
    assert "No space left" in one_line(verbena.on("dump", NAME, "-w", "/dev/full", status=1))
    assert "No space left" in one_line(verbena.on("analyze", NAME, "--html", "/dev/full", status=1))


def test_saved_frames_decode_alike_and_tcpdump_reads_them(verbena, tmp_path):
    need("tcpdump")
    for name in (NAME, "iwarp4-large"):
        assert not verbena.on("dump", name, "-w", tmp_path / "out").stdout
        assert essence(verbena.packets(tmp_path / "out")) == essence(verbena.packets(name))
    saved = verbena.on("dump", NAME, "-w", "-", "-c", 7, "op ack").stdout
    listing = subprocess.run(["tcpdump", "-nr", "-"], input=saved, capture_output=True, check=True)
    assert listing.stdout.count(b".4791: UDP") == 7


FILTERS = {
    "qp 1": lambda p: p["dest_qp"] == 1,
    "dst qp 0x11 and src host 10.77.0.2": lambda p: p["dest_qp"] == 17 and p["src"] == "10.77.0.2",
    "op write": lambda p: "WRITE" in p["op"],
    "OP Rdma-Write-Only": lambda p: "WRITE_ONLY" in p["op"],
    "opcode 4 or 17": lambda p: p["opcode"] in (4, 17),
    "op atomic": lambda p: p["opcode"] in (18, 19, 20),
    "not (op ack or cm)": lambda p: p["opcode"] not in (17, 18, 100),
    "!cm&&dst 10.77.0.1": lambda p: p["opcode"] != 100 and p["dst"] == "10.77.0.1",
    "psn 11570520-11570522": lambda p: 11570520 <= p["psn"] <= 11570522,
    "src net 10.77.0.2/31": lambda p: p["src"] == "10.77.0.2",
    "frame 9-12 or 20": lambda p: p["frame"] in (9, 10, 11, 12, 20),
    "rkey 0x22f": lambda p: 0x22F in (p.get(h, {}).get("rkey") for h in ("reth", "atomic_eth")),
    "qkey 0x80010000 and pkey 0xffff": lambda p: p["opcode"] == 100,
    "greater 1000": lambda p: p["length"] >= 1000,
    "op send and udp and (udp[8] & 0x1f) != 4": lambda p: "SEND" in p["op"]
    and p["opcode"] % 32 != 4,
    "op ack and (udp dst port 80 or 4791)": lambda p: p["opcode"] in (17, 18),
    "cm or op ack and less 62": lambda p: p["opcode"] == 17,
}


@pytest.mark.parametrize("text", FILTERS)
def test_filters(verbena, text):
    everything = verbena.packets(NAME)
    expected = [packet for packet in everything if FILTERS[text](packet)]
    assert 0 < len(expected) < len(everything)
    assert verbena.packets(NAME, text) == verbena.packets(NAME, *text.split()) == expected


def test_an_address_filter_looks_inside_a_tunnel(verbena):
    mirrored = [frame.holding(gre(0x88BE, frame.data)) for frame in read(NAME)]
    assert essence(verbena.packets(mirrored, "src 10.77.0.1")) == essence(
        verbena.packets(NAME, "src 10.77.0.1")
    )


@pytest.mark.parametrize(
    "words",
    [
        ["qp"],
        ["qp banana"],
        ["qp 0x1000000"],
        ["op wirte"],
        ["nak and"],
        ["(qp 1"],
        ["src nak"],
        ["udp udp udp"],
        ["(" * 99 + "nak" + ")" * 99],
        ["-c", "0"],
        ["-c", "ten"],
        ["frame 9-3"],
        ["after noon"],
        ["time 5"],
        ["time 5-2"],
        ["rkey 0x100000000"],
        ["--roce-port", "0"],
        ["--stop-after", "5"],
        ["--stop-on", "nka nka"],
        ["--stop-on", " "],
        ["-C", "1"],
        ["-w", "-", "-C", "1"],
        ["-w", "/dev/null", "-C", "1x"],
        ["-w", "/dev/null", "-W", "3"],
        ["-w", "/dev/null", "-G", "3"],
        ["--color", "pink"],
        ["-i", "lo"],
        ["-w", "-", "--json"],
        ["--bogus"],
    ],
    ids=str,
)
def test_wrong_usage_gets_one_line(verbena, words):
    done = verbena.on("dump", NAME, *words, status=2)
    assert one_line(done) and not done.stdout


def test_count_and_hex(verbena):
    lines = verbena.lines(NAME, "-c", 1, "-nn", "-x", "op ack")
    assert "".join("".join(line.split()[1:]) for line in lines[1:]) == read(NAME)[9].data[14:].hex()


@pytest.mark.parametrize("variables, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_is_for_terminals(verbena, variables, coloured):
    ours, theirs = pty.openpty()
    subprocess.run(
        [verbena.path, "dump", "-r", capture(NAME), "-c", "2"],
        stdout=theirs,
        check=True,
        env={"TERM": "xterm", **variables},
        timeout=60,
    )
    assert (b"\033[" in os.read(ours, 4096)) == coloured
    assert b"\033" not in verbena.on("dump", NAME).stdout
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("command", [["dump", "-r"], ["analyze"]], ids=lambda words: words[0])
def test_a_long_run_shows_progress_on_a_terminal(verbena, command):
    ours, theirs = pty.openpty()
    data = pcap(read(NAME)[8:12] * 5000)
    with subprocess.Popen(
        [verbena.path, *command, "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=theirs,
    ) as process:
        process.stdin.write(data[:24])
        wait_until(
            lambda: process.stdin.write(data[24:]) and select.select([ours], [], [], 0)[0],
            "a line of progress",
        )
        assert re.match(rb"\rverbena: \d+ frames read", os.read(ours, 4096))
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "text", ["vlan and roce and udp", "vlan and (udp or op ack)", "vlan and not (nak or not udp)"]
)
def test_vlan_reaches_past_an_rdma_term(verbena, text):
    assert verbena.lines("roce4-vlan-rc", text) == verbena.lines("roce4-vlan-rc")
