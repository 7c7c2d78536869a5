"""Compressed files, pcapng's details, other formats, and captures that hold no RDMA."""

import bz2
import gzip
import io
import lzma
import random
import struct
import subprocess
import tarfile
import zipfile

import pytest

from harness import need
from inspect_helpers import (SEND, Frame, block, capture, essence, ethernet, ipv4, one_line, pcap,
                             pcapng, read, roce, timed, udp)

NAME = "roce4-rc-all-ops"


def through(tool):
    def pack(data):
        need(tool)
        return subprocess.run([tool, "-c"], input=data, capture_output=True, check=True).stdout
    return pack


def zipped(*members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README", "Taken at the switch.")
        for i, data in enumerate(members):
            archive.writestr(f"captures/{i}.pcap", data)
    return out.getvalue()


def tarred(data):
    out, member = io.BytesIO(), tarfile.TarInfo("a.pcap")
    member.size = len(data)
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


PACKERS = {
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "zstd": through("zstd"),
    "lz4": through("lz4"),
    "zip": zipped,
    "gzip in zip": lambda data: zipped(gzip.compress(data)),
    "tar.gz": tarred,
}


@pytest.mark.parametrize("packer", PACKERS)
def test_a_compressed_file_gives_the_same_output(verbena, packer):
    data = pcap(read(NAME) * 12)
    done = verbena.on("dump", PACKERS[packer](data))
    assert (done.stdout, done.stderr) == (verbena.on("dump", data).stdout, b"")


@pytest.mark.parametrize("packer", ["xz", "zstd", "zip"])
def test_a_compressed_file_that_is_cut_gives_its_start_and_a_warning(verbena, packer):
    data = pcap(timed(roce(1, 2, SEND, 5, psn, bytes(900)) for psn in range(2000)))
    packed = PACKERS[packer](data)
    done = verbena.on("dump", packed[:len(packed) * 3 // 4])
    assert done.stdout and verbena.on("dump", data).stdout.startswith(done.stdout)
    assert "cut short" in one_line(done)


@pytest.mark.parametrize("pack", [lambda data: gzip.compress(data, 0), lzma.compress, bz2.compress,
                                  zipped], ids=["gzip", "xz", "bzip2", "zip"])
def test_damage_to_a_compressed_file_is_an_error(verbena, pack):
    packed = bytearray(pack(pcap(read(NAME))))
    packed[len(packed) // 2] ^= 0x10
    assert "editcap" not in one_line(verbena.on("dump", bytes(packed), status=1))


def test_damage_that_spoils_the_header_is_not_taken_for_another_format(verbena):
    data = pcap(timed(roce(1, 2, SEND, 5, psn, random.Random(psn).randbytes(1024))
                      for psn in range(500)))
    packed = bytearray(bz2.compress(data))
    packed[16] ^= 1  # where the block starts, in its sorted order
    assert "cannot be unpacked" in one_line(verbena.on("dump", bytes(packed), status=1))


def test_the_crc_of_a_gzipped_archive_is_checked(verbena):
    packed = bytearray(gzip.compress(gzip.decompress(tarred(pcap(read(NAME)))) + bytes(1 << 20)))
    packed[-8] ^= 1
    assert "gzip data is corrupt" in one_line(verbena.on("dump", bytes(packed), status=1))


def test_an_archive_must_hold_one_capture(verbena):
    data = pcap(read(NAME))
    assert "several captures" in one_line(verbena.on("dump", zipped(data, data), status=1))
    assert "holds no pcap" in one_line(verbena.on("dump", zipped(), status=1))


@pytest.mark.parametrize("kind, name", [("netmon2", "Network Monitor"), ("snoop", "snoop")])
def test_another_format_is_named_with_a_command_that_works(verbena, tmp_path, kind, name):
    need("editcap")
    subprocess.run(["editcap", "-F", kind, capture(NAME), tmp_path / "a.cap"], check=True)
    line = one_line(verbena.on("dump", tmp_path / "a.cap", status=1))
    assert name in line
    subprocess.run(line.split("`")[1].split(), cwd=tmp_path, check=True)
    assert essence(verbena.packets(tmp_path / "out.pcapng")) == essence(verbena.packets(NAME))


def test_a_suggested_command_is_safe_to_paste(verbena, tmp_path):
    (tmp_path / "a;b.cap").write_bytes(b"GMBU" + bytes(99))
    line = one_line(verbena.on("dump", tmp_path / "a;b.cap", status=1))
    assert line.split("`")[1] == "editcap -F pcapng FILE out.pcapng"


def test_the_modified_pcap_format(verbena, tmp_path):
    need("editcap")
    subprocess.run(["editcap", "-F", "modpcap", capture(NAME), tmp_path / "a"], check=True)
    assert verbena.lines(tmp_path / "a") == verbena.lines(NAME)


def option(code, value):
    return struct.pack("<HH", code, len(value)) + value + bytes(-len(value) % 4)


@pytest.mark.parametrize("options, stamp, expected", [
    (option(9, b"\x09"), 1_700_000_000_123_456_789, "1700000000.123456789"),
    (option(9, b"\x03"), 1_700_000_000_123, "1700000000.123000000"),
    (option(9, b"\x8a"), 1_700_000_000 * 1024 + 256, "1700000000.250000000"),
    (option(9, b"\x0c") + option(14, struct.pack("<q", 1_700_000_000)), 2_500_000_000_000,
     "1700000002.500000000"),
], ids=range(4))
def test_pcapngs_units_of_time(verbena, options, stamp, expected):
    data = pcapng([(1, 0, options)], [(0, Frame(stamp * 1000, read(NAME)[8].data))])
    assert verbena.lines(data, "-tt", "--nano")[0].split()[1] == expected


def test_pcapng_sections_names_and_other_blocks(verbena):
    frame = read(NAME)[8]
    data = (pcapng([(1, 0, option(2, b'eth"\x1b0'))], [(0, frame)]) + block(0xBAD, bytes(300000))
            + block(3, struct.pack("<I", len(frame.data)) + frame.data)
            + pcapng([(101, 0)], [(0, frame.holding(frame.data[14:]))], ">"))
    assert [(p["icrc"], p["tap"]["name"]) for p in verbena.packets(data)] == [
        ("good", 'eth"\\x1b0'), ("good", 'eth"\\x1b0'), ("good", "interface 1")]
    assert "an interface that the file lacks" in one_line(
        verbena.on("dump", pcapng([(1, 0)], [(1, frame)]), status=1))


def on_port(port, count):
    return [ethernet(ipv4("10.0.0.1", "10.0.0.2", 17, udp(data[42:], port)))
            for data in (roce(1, 2, SEND, 5, psn, bytes(64)) for psn in range(count))]


def test_a_capture_without_rdma_says_what_it_holds(verbena):
    others = ([ethernet(ipv4("10.0.0.1", "10.0.0.2", 17, udp(bytes(32), 53)))] * 3
              + [ethernet(bytes(46), 0x0806)] * 2 + [ethernet(bytes(46), 0x1234)])
    line = one_line(verbena.on("dump", timed(others)))
    assert "3 frames of UDP port 53, 2 of ARP and 1 of ethertype 0x1234" in line
    assert "--roce-port" not in line


def test_roce_on_another_port(verbena):
    frames = timed(on_port(4792, 9))
    assert "--roce-port 4792" in one_line(verbena.on("dump", frames))
    assert "--roce-port 4792" in one_line(verbena.on("dump", [f.cut(60) for f in frames]))
    assert "--roce-port 4792" in one_line(verbena.on("dump", frames + read(NAME)))
    packets = verbena.packets(frames + read(NAME), "--roce-port", 4792, "psn 2-4 or cm")
    assert [p["psn"] for p in packets[:3]] == [2, 3, 4] and "cm" in packets[3]
