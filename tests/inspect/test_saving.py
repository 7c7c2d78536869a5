"""dump -w: what it writes, what it spares, rotation, and stopping at an event."""

import os
import subprocess

import pytest

from harness import need
from inspect_helpers import (ACK, MS, SEND, aeth, block, capture, essence, one_line, pcap, pcapng,
                             read, roce, timed)

NAME = "roce4-rc-all-ops"


def sends(count, step=MS):
    """Each takes 1,000 bytes of a pcap file, but for two."""
    return timed((roce(1, 2, SEND, 5, psn, bytes(924)) for psn in range(count)), step)


def files(folder):
    return {path.name: read(path) for path in folder.iterdir()}


def test_a_capture_is_private_also_where_it_replaces_one(verbena, tmp_path):
    (tmp_path / "old").touch(0o644)
    (tmp_path / "link").symlink_to("old")
    for name in ("new", "link"):
        verbena.on("dump", sends(3), "-w", tmp_path / name)
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    assert files(tmp_path) == dict.fromkeys(("old", "link", "new"), sends(3))


def test_a_failed_run_leaves_an_older_file_whole(verbena, tmp_path):
    verbena.on("dump", sends(2), "-w", tmp_path / "old")
    for name in ("old", "new"):
        verbena.on("dump", pcap(sends(5)) + b"\xff" * 99, "-w", tmp_path / name, status=1)
    verbena.on("dump", sends(5), "-w", tmp_path / "old", "udp udp", status=2)
    assert files(tmp_path) == {"old": sends(2), "new": sends(5)}


def test_a_reader_that_leaves_costs_no_file_and_leaves_no_other(verbena, tmp_path):
    (tmp_path / "in").write_bytes(pcap(sends(5000)))
    (tmp_path / "old").write_bytes(pcap(sends(2)))
    for name in ("old", "new"):
        done = subprocess.run(["sh", "-c", f'"$0" dump -r in -w {name} --print | head -1',
                               verbena.path], cwd=tmp_path, capture_output=True, timeout=60)
        assert done.stdout and not done.stderr
    saved = files(tmp_path)
    assert saved.keys() == {"in", "old", "new"} and saved["old"] == sends(2)
    assert saved["new"] and saved["new"] == saved["in"][:len(saved["new"])]


@pytest.mark.parametrize("words", [
    "-r a1 -w hard", "-r - -w a1 <a1", "-r a1 -w - >>a1", "-r a1 >>a1", "-r a1 -w a -C 0.001",
    "-r a1 -w a%w -G 1", "-r a1 -w /dev/stdout >>a1"])
def test_no_output_replaces_the_input(verbena, tmp_path, words):
    frames = [frame.later(-86400 * 10**9) for frame in sends(5)]  # on a Monday
    (tmp_path / "a1").write_bytes(pcap(frames))
    (tmp_path / "hard").hardlink_to(tmp_path / "a1")
    done = subprocess.run(["sh", "-c", f'TZ=UTC "$0" dump {words}', verbena.path], cwd=tmp_path,
                          capture_output=True, timeout=60)
    assert done.returncode == 2 and "is being read" in one_line(done)
    assert (tmp_path / "a1").read_bytes() == pcap(frames)


@pytest.mark.parametrize("options, expected", [
    ("-C 0.0025", {"t": (0, 3), "t1": (3, 6), "t2": (6, 9), "t3": (9, 10)}),
    ("-C 2k -W 3", {"t0": (9, 10), "t1": (3, 6), "t2": (6, 9)}),
    ("-C 0.0045 -W 11", {"t00": (0, 5), "t01": (5, 10)}),
    ("-G 2", {"t20": (0, 4), "t22": (4, 8), "t24": (8, 10)}),
    ("-G 2 -W 2", {"t20": (0, 4), "t22": (4, 8)}),
    ("-G 3 -C 0.0035", {"t20": (0, 4), "t201": (4, 6), "t23": (6, 10)}),
])
def test_rotation(verbena, tmp_path, options, expected):
    frames = sends(10, 500 * MS)
    verbena.on("dump", frames, "-w", tmp_path / ("t%S" if "G" in options else "t"),
               *options.split())
    assert files(tmp_path) == {name: frames[a:b] for name, (a, b) in expected.items()}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("options", [["-C", "1"], ["-C", "1", "-W", "2"]], ids=str)
def test_files_are_those_that_tcpdump_makes(verbena, tmp_path, options):
    need("tcpdump")
    data = pcap(sends(3500))
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    verbena.on("dump", data, "-w", tmp_path / "ours/t", *options)
    subprocess.run(["tcpdump", "-Z", "root", "-r", "-", "-w", tmp_path / "theirs/t", *options],
                   input=data, capture_output=True, check=True, timeout=60)
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")


def test_it_stops_some_packets_after_the_first_match(verbena, tmp_path):
    frames = sends(20)
    for i in (8, 10):
        frames[i] = frames[i].holding(roce(2, 1, ACK, 6, 7, aeth(0x60)))
    done = verbena.on("dump", frames, "-w", tmp_path / "t", "--stop-on", "nak", "--stop-after", 4)
    assert read(tmp_path / "t") == frames[:13] and "frame 9" in one_line(done)
    assert len(verbena.lines(frames, "--stop-on", "nak")) == 9
    assert [p["frame"] for p in verbena.packets(frames, "--stop-on", "nak", "--stop-after", 2,
                                                "op send")][-3:] == [8, 10, 12]
    assert "matched no packet" in one_line(verbena.on("dump", frames, "--stop-on", "rnr"))


def two_link_types(late):
    frames = read(NAME)
    raw = [(1, frame.holding(frame.data[14:])) for frame in frames[20:]]
    if not late:
        return pcapng([(1, 0), (101, 0)], [(0, frame) for frame in frames[:20]] + raw)
    return (pcapng([(1, 0)], [(0, frame) for frame in frames[:20]]) + block(1, b"e" + bytes(7))
            + pcapng([], raw)[28:])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_several_interfaces_are_saved_as_pcapng(verbena, tmp_path, late, exists):
    need("editcap")
    if exists:
        (tmp_path / "t").touch()
    verbena.on("dump", two_link_types(late), "-w", tmp_path / "t")
    assert [path.name for path in tmp_path.iterdir()] == ["t"]
    subprocess.run(["editcap", tmp_path / "t", tmp_path / "copy"], check=True)
    for name in ("t", "copy"):
        packets = verbena.packets(tmp_path / name)
        assert essence(packets) == essence(verbena.packets(NAME))
        assert [p["time"] for p in packets] == [p["time"] for p in verbena.packets(NAME)]


def test_a_pipe_that_cannot_hold_the_frames_is_an_error(verbena):
    data = two_link_types(late=True)
    assert "--pcapng" in one_line(verbena.on("dump", data, "-w", "-", status=1))
    saved = verbena.on("dump", data, "-w", "-", "--pcapng").stdout
    assert essence(verbena.packets(saved)) == essence(verbena.packets(NAME))


def test_a_pipe_takes_the_interfaces_that_it_can(verbena):
    saved = verbena.on("dump", two_link_types(late=False), "-w", "-").stdout
    assert essence(verbena.packets(saved)) == essence(verbena.packets(NAME))
    sections = b"".join(pcapng([(1, 0)], [(0, frame)]) for frame in sends(3))
    done = verbena.on("dump", sections, "-w", "-")
    assert len(verbena.packets(done.stdout)) == 3 and "--pcapng" in one_line(done)


def test_an_interface_has_one_number_in_all_pieces(verbena, tmp_path):
    frames = [(tap, frame.later(tap * 5000)) for frame in sends(30) for tap in (0, 1)]
    verbena.on("dump", pcapng([(1, 0), (1, 0)], frames), "-w", tmp_path / "t", "-C", "0.003")
    pieces = sorted(tmp_path.iterdir())
    assert len(pieces) == 20
    report = verbena.analyze(*pieces)
    assert (report["totals"]["packets"], report["totals"]["retransmitted"]) == (30, 0)
    assert [packet.get("tap", {}).get("name") for packet in verbena.packets(tmp_path / "t1")] == [
        "interface 1", None, "interface 1"]


def test_a_name_that_is_coarser_than_the_period_loses_nothing(verbena, tmp_path):
    frames = sends(10, 10_000 * MS)
    verbena.on("dump", frames, "-w", tmp_path / "t%M", "-G", 10)
    assert sorted(files(tmp_path).values(), key=len) == [frames[:4], frames[4:]]


def test_the_name_asks_for_pcapng(verbena, tmp_path):
    verbena.on("dump", capture(NAME), "-w", tmp_path / "t.pcapng", "nak")
    assert (tmp_path / "t.pcapng").read_bytes()[:4] == b"\n\r\r\n"
    assert "no frames at all" in one_line(verbena.on("dump", tmp_path / "t.pcapng"))


def test_another_users_file_does_not_pass_its_access_on(verbena, tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (tmp_path / "in").write_bytes(pcap(sends(3)))
    (tmp_path / "in").chmod(0o644)
    for command, option in (("dump", "-w"), ("analyze", "--html")):
        old = tmp_path / command
        old.touch()
        old.chmod(0o640)
        os.chown(old, 12345, 12345)
        verbena.on(command, tmp_path / "in", option, old)
        assert (old.stat().st_uid, old.stat().st_mode & 0o777) == (0, 0o600)
