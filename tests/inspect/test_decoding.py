"""dump against tshark and against what is known of each capture."""

import collections
import re
import struct
import subprocess

import pytest

from harness import need, shared
from inspect_helpers import (
    ACK,
    LAB,
    READ,
    SEND,
    Frame,
    aeth,
    capture,
    essence,
    ethernet,
    ipv4,
    pcap,
    read,
    reth,
    roce,
    timed,
    udp,
)


def tshark(path, *fields, options=()):
    """The fields of each frame, as lists of numbers."""
    need("tshark")
    command = ["tshark", "-n", "-r", path, *options, "-T", "fields", "-e", "frame.number"]
    text = subprocess.run(
        command + [f"-e{field}" for field in fields],
        capture_output=True,
        check=True,
        text=True,
        timeout=300,
    ).stdout
    rows = [
        [[int(value, 0) for value in cell.split(",") if value] for cell in line.split("\t")]
        for line in text.splitlines()
    ]
    return {row[0][0]: row[1:] for row in rows if row[1]}


def by_frame(packets, *keys):
    frames = collections.defaultdict(lambda: [[] for _ in keys])
    for packet in packets:
        for values, key in zip(frames[packet["frame"]], keys) if "opcode" in packet else ():
            values.append(packet[key])
    return dict(frames)


def joined(tmp_path, paths):
    """tshark is slow to start, so it gets many captures as one."""
    path = tmp_path / "joined.pcap"
    path.write_bytes(pcap(frame for path in sorted(paths) for frame in read(path)))
    return path


def compare_bth(verbena, path, options=()):
    fields = [f"infiniband.bth.{name}" for name in ("opcode", "destqp", "psn")]
    ours = by_frame(verbena.packets(path), "opcode", "dest_qp", "psn")
    return ours, tshark(path, *fields, options=options)


def test_the_labs_roce_agrees_with_tshark(verbena, tmp_path):
    ours, theirs = compare_bth(
        verbena, joined(tmp_path, [*LAB.glob("roce*.pcap"), *LAB.glob("udp*.pcap")])
    )
    assert ours == theirs and len(ours) > 2000


def test_public_roce_and_mirrors_agree_with_tshark(verbena, tmp_path):
    paths = [
        path
        for prefix in ("public/mlx", "public/mirror", "public/rxe", "public/other-[des]", "switch/")
        for path in shared("captures").glob(prefix + "*.pcap")
    ]
    ours, theirs = compare_bth(verbena, joined(tmp_path, paths))
    assert ours == theirs and len(ours) > 4800


def test_native_infiniband_agrees_with_tshark(verbena):
    ours, theirs = compare_bth(verbena, capture("public/ib-ipoib-cm"))
    assert ours == theirs and len(ours) == 43


def test_tshark_takes_source_port_69_for_tftp(verbena):
    """The ICRCs prove that all 105 are RoCE, and tshark agrees once it stops guessing."""
    path = capture("public/huawei-rocev2-send-imm")
    ours, theirs = compare_bth(verbena, path)
    assert len(ours) == 105 and theirs.items() <= ours.items()
    ours, theirs = compare_bth(verbena, path, ["--disable-protocol", "tftp"])
    assert ours == theirs


def test_extended_headers_and_cm_fields_agree_with_tshark(verbena):
    names = {
        "reth.va": "reth.va",
        "reth.r_key": "reth.rkey",
        "reth.dmalen": "reth.dma_length",
        "aeth.msn": "aeth.msn",
        "aeth.syndrome": "aeth.syndrome",
        "deth.q_key": "deth.qkey",
        "atomiceth.swapdt": "atomic_eth.swap_add",
        "atomiceth.cmpdt": "atomic_eth.compare",
        "atomicacketh.origremdt": "atomic_ack_eth.original",
        "cm.req.localqpn": "cm.qp",
        "cm.req.startpsn": "cm.starting_psn",
        "cm.req.responderres": "cm.responder_resources",
        "cm.req.pppmtu": "cm.path_mtu",
        "cm.req.retrcount": "cm.retry_count",
        "cm.req.rnrretrcount": "cm.rnr_retry_count",
        "cm.req.maxcmretr": "cm.max_cm_retries",
        "cm.req.prim_hoplim": "cm.primary_hop_limit",
        "cm.req.prim_localacktout": "cm.primary_ack_timeout",
        "cm.rep.localqpn": "cm.qp",
        "cm.rep.startpsn": "cm.starting_psn",
        "cm.rep.tgtackdelay": "cm.target_ack_delay",
        "cm.rep.localcaguid": "cm.ca_guid",
    }
    theirs = tshark(
        capture("roce4-rc-all-ops"),
        "infiniband.bth.opcode",
        *(f"infiniband.{name}" for name in names),
    )
    compared = set()
    for packet in verbena.packets("roce4-rc-all-ops"):
        for (name, key), values in zip(names.items(), theirs[packet["frame"]][1:]):
            header, field = key.split(".")
            if values:  # tshark files an atomic's address and key under the RETH's names
                assert (packet.get(header) or packet["atomic_eth"])[field] == values[0], name
                compared.add(name)
    assert compared == set(names)


# tshark loses the framing in these; the FPDU counts in the README, walked apart, are our check.
TSHARK_MISSES = {
    "iwarp4-nvmeof": "its NVMe/TCP dissector claims port 4420",
    "iwarp4-loss.guest1": "it shows resent segments again, and the rest in the order of capture",
    "iwarp4-loss.guest2": "it shows segments in the order of capture, not of the stream",
    "iwarp-read-write-long-run-mrkr": "the sender's markers slip by four bytes an FPDU",
    "iwarp-smb-direct": "it needs to be told to try MPA first, and stops at a gap",
}


@pytest.mark.parametrize("folder", ["lab", "public"])
def test_iwarp_opcodes_agree_with_tshark(verbena, tmp_path, folder):
    paths = (LAB if folder == "lab" else shared("captures/public")).glob("iwarp*.pcap")
    path = joined(tmp_path, [path for path in paths if path.stem not in TSHARK_MISSES])
    ours = by_frame(verbena.packets(path), "opcode")
    assert ours == tshark(path, "iwarp_rdma.opcode") and len(ours) >= 16


def readme_rows(pattern):
    rows = re.findall(rf"^\| (\S+)\.pcap \|.*{pattern}.*\|$", (LAB / "README.md").read_text(), re.M)
    assert len(rows) >= 15
    return rows


def test_icrc_verdicts_agree_with_the_labs_readme(verbena):
    for name, good, bad in readme_rows(r"\| ICRC good (\d+)(?:, bad (\d+))?"):
        verdicts = collections.Counter(packet["icrc"] for packet in verbena.packets(name))
        assert verdicts == +collections.Counter(good=int(good), bad=int(bad or 0)), name


def test_fpdu_counts_agree_with_the_labs_readme(verbena):
    for name, count in readme_rows(r"\| (\d+) FPDUs"):
        segments = [packet for packet in verbena.packets(name) if "opcode" in packet]
        assert len(segments) == int(count), name
        assert {packet["crc"] for packet in segments} <= {"good" if "crc" in name else "unknown"}


def test_verdicts_agree_with_the_public_readme(verbena):
    paths = list(shared("captures/public").glob("*.pcap"))
    assert paths
    for path in paths:
        packets = verbena.packets(path)
        verdicts = collections.Counter(packet.get("icrc") for packet in packets)
        if path.stem == "mirror-rocev2-uc-truncated":
            assert verdicts == {"unknown": 489, "bad": 20}
        else:
            expected = {"mirror": {"bad"}, "iwarp": {None}, "other": set()}
            assert set(verdicts) == expected.get(path.stem.split("-")[0], {"good"}), path
        assert not any(
            p.get("malformed") or "bad" in (p.get("vcrc"), p.get("crc")) for p in packets
        )


def test_markers_that_slip_lose_no_segment(verbena):
    operations = collections.Counter(
        packet["op"]
        for packet in verbena.packets("public/iwarp-read-write-long-run-mrkr")
        if "opcode" in packet
    )
    assert operations == {"SEND": 3, "WRITE": 20, "READ_REQUEST": 20, "READ_RESPONSE": 20}


def test_a_real_cnp_is_named(verbena):
    (line,) = verbena.lines("public/mlx-rocev2-cnp")
    assert " CNP " in line and "BECN" in line
    assert (
        "expected=0x82fd002a actual=0x82fd002a" in verbena.lines("public/mlx-rocev2-cnp", "-v")[-1]
    )


def test_xrc_flush_and_atomic_write(verbena):
    xrc, flush, atomic = verbena.packets(
        timed(
            [
                roce(1, 2, 0xAB, 5, 1, struct.pack(">I", 0x123) + reth(3) + b"\1\2\3\4abc"),
                roce(1, 2, 0x1C, 5, 2, struct.pack(">I", 0x12) + reth(4096)),
                roce(1, 2, 0x1D, 5, 3, reth(8) + bytes(8)),
            ]
        )
    )
    assert (xrc["op"], xrc["xrceth"], xrc["immdt"], xrc["payload_length"]) == (
        "XRC_WRITE_ONLY_IMM",
        {"srq": 0x123},
        {"data": 0x01020304},
        3,
    )
    assert (flush["op"], flush["feth"]) == ("RC_FLUSH", {"selectivity": 1, "placement": 2})
    assert (atomic["op"], atomic["reth"]["rkey"]) == ("RC_ATOMIC_WRITE", 0x77)


@pytest.mark.parametrize(
    "name, key, operations",
    [
        ("roce4-iser-lio", "iser", ["Login Request", "SCSI Command WRITE(10)", "SCSI Response"]),
        ("iwarp4-iser-lio", "iser", ["Login Response", "SCSI Command READ(10)", "Logout Request"]),
        ("roce4-nvmeof", "nvmeof", ["Connect", "Identify", "Write", "Read", "Completion"]),
        ("iwarp4-nvmeof", "nvmeof", ["Connect", "Identify", "Write", "Read", "Completion"]),
        ("roce4-nfs", "nfs", ["NFSv4 NULL", "SEQUENCE PUTFH WRITE", "Reply"]),
        ("public/mlx-rocev2-nvmeof-discover", "nvmeof", ["Get Log Page"]),
        ("public/iwarp-smb-direct", "smb_direct", ["Negotiate Request", "SMB2 NEGOTIATE Response"]),
    ],
)
def test_upper_protocols_are_named(verbena, name, key, operations):
    named = "\n".join(packet[key]["op"] for packet in verbena.packets(name) if key in packet)
    assert all(operation in named for operation in operations)


def test_upper_protocols_are_not_guessed(verbena):
    without_cm = [frame for frame in read("roce4-nvmeof") if frame.data[42:43] != b"\x64"]
    for source in (without_cm, "roce4-rping", "iwarp4-rping", "roce4-rc-all-ops"):
        lines = verbena.lines(source)
        assert lines and not any("|" in line for line in lines)


def batch(frames):
    """Joins packets as UDP segmentation offload has them before they are split."""
    first = frames[0]
    return ethernet(
        ipv4(first[26:30], first[30:34], 17, udp(b"".join(f[42:] for f in frames), 4791))
    )


def test_an_unsplit_batch_gives_each_packet(verbena):
    for packets in (
        [
            roce(1, 2, 1 + (i == 9), 7, i, bytes([i]) * (1024 if i < 9 else 77), ident=i)
            for i in range(10)
        ],
        [roce(1, 2, ACK, 7 + i, i, aeth(), ident=i) for i in range(5)],
    ):
        split = verbena.packets(timed([batch(packets)]))
        assert essence(split) == essence(verbena.packets(timed(packets)))
        assert {(packet["frame"], packet["icrc"]) for packet in split} == {(1, "good")}


def test_damage_in_a_batch_stays_with_its_packet(verbena):
    whole = bytearray(batch([roce(1, 2, SEND, 7, i, bytes(64), ident=i) for i in range(4)]))
    whole[60] ^= 1
    assert [p["icrc"] for p in verbena.packets(timed([bytes(whole)]))] == ["bad"] + 3 * ["good"]


def test_a_cut_packet_says_where_it_ends(verbena):
    frame = timed([roce(1, 2, READ, 7, 9, reth(100))])[0]
    (packet,) = verbena.packets([frame.cut(60)])
    assert (packet["psn"], packet["icrc"], packet["cut"], "reth" in packet) == (
        9,
        "unknown",
        True,
        False,
    )
    assert verbena.lines([frame.cut(60)])[0].endswith("[cut at 18 of 32]")
    assert verbena.packets([frame.cut(50)])[0]["opcode"] is None


def test_pause_frames(verbena):
    pfc = Frame(0, ethernet(struct.pack(">10H", 0x0101, 0x18, 0, 0, 0, 65535, 0, 0, 0, 0), 0x8808))
    assert "PFC pause priority 3 quanta 65535 priority 4 resume" in verbena.lines([pfc])[0]
    assert verbena.packets([pfc]) == []
    assert verbena.packets([pfc], "pause")[0]["quanta"] == {"priority_3": 65535, "priority_4": 0}


@pytest.mark.parametrize("name", ["roce4-rc-all-ops", "iwarp4-all-ops", "roce4-iser-lio",
                                  "roce4-nvmeof"])
@pytest.mark.parametrize("options", [[], ["-v"]], ids=["line", "fields"])
def test_a_memory_key_has_eight_digits_as_in_explanations(verbena, name, options):
    text = "\n".join(verbena.lines(name, *options))
    keys = re.findall(r"\b(?:r?key|\w*stag|invalidate)[ :=]+0x(\w+)", text)
    assert keys and {len(key) for key in keys} == {8}
