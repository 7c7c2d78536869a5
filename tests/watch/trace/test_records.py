"""Who can read a process's journal, what it holds, and what becomes of one that is no good."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import wait_until
from harness.device import status_field
from harness.needs import need_root
from tracing import Timeline, files_of, mock, moved, read_summary, summary, trace, work

STRANGER = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]


def journal_of(command):
    """The command opens the file afresh, maps it, and closes the descriptor that it was sent."""
    maps = Path(f"/proc/{command.pid}/maps")
    wait_until(lambda: "verbena-journal" in maps.read_text(), "the journal")
    wait_until(lambda: len(files_of(command, "verbena-journal")) == 1, "one descriptor")
    (link,) = files_of(command, "verbena-journal")
    return link


def used_parts(path):
    with open(path, "rb", buffering=0) as file:
        end = 0
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:
                return
            end = file.seek(start, os.SEEK_HOLE)
            yield os.pread(file.fileno(), end - start, start)


@pytest.mark.parametrize("posting", ["", "--wr"])
def test_no_payload_is_recorded(lo_host, posting):
    running = lo_host.start(trace(lo_host, work(lo_host, f"holds {posting}"), "--calls -o t.json"))
    running.wait_for("ready")
    journal = b"".join(used_parts(journal_of(running)))
    assert b"hallmark" in journal, "a wr_id is recorded, so this is the right memory"
    running.signal(signal.SIGTERM)
    running.wait(status=-signal.SIGTERM)
    for data in journal, (lo_host.dir / "t.json").read_bytes(), running.stderr.encode():
        assert not any(piece in data for piece in (b"not for ", b" the rec", b"e record"))


def test_another_user_can_read_neither_journal_nor_outputs(lo_host):
    need_root("two users")
    running = lo_host.start(trace(lo_host, mock(lo_host, "stays"), "-o t.json --json s.json"))
    pid = running.wait_for(r"pid (\d+)")[1]
    mapping = re.search(r"^(\S+) .*verbena-journal", Path(f"/proc/{pid}/maps").read_text(), re.M)[1]
    for path in (journal_of(running), f"/proc/{pid}/map_files/{mapping}", f"/proc/{pid}/environ",
                 "t.json", "s.json"):
        done = lo_host.run([*STRANGER, "head", "-c1", path], root=True, status=1)
        assert "Permission denied" in done.stderr


IMPOSTOR = """
import socket
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind("\\0verbena-collector-%016x" % 0xabc)
listener.listen()
print("listening", flush=True)
print(len(socket.recv_fds(listener.accept()[0], 999, 1)[1]), "files")
"""


@pytest.mark.parametrize("user, files", [(STRANGER, 0), ([], 1)], ids=["stranger", "root"])
def test_a_journal_is_handed_only_to_its_own_user_or_root(lo_host, user, files):
    need_root("two users")
    listener = lo_host.start([*user, "/usr/bin/python3", "-c", IMPOSTOR], root=True)
    listener.wait_for("listening")
    lo_host.run(mock(lo_host, "one"), env={"VERBENA_COLLECTOR": "abc:1:0:0:0"})
    assert f"{files} files" in listener.wait().stdout


CALLER = """
import os, socket, struct, sys
name, secret = (int(part, 16) for part in os.environ["VERBENA_COLLECTOR"].split(":")[:2])
caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
caller.connect("\\0verbena-collector-%016x" % name)
hello = struct.pack("QIiI16s68s", secret ^ int(sys.argv[1]), int(sys.argv[2]), 0, 77, b"old", b"")
socket.send_fds(caller, [hello], [os.memfd_create("empty")])
"""


@pytest.mark.parametrize("arguments, words, unreadable", [
    ("0 9999", "the record of old (pid 77) is from another release", 1),
    ("0 1", "the record of old (pid 77) cannot be read: it is damaged", 1),
    ("1 1", "used no RDMA device", 0)], ids=["release", "size", "wrong secret"])
def test_what_is_no_journal_of_ours(lo_host, arguments, words, unreadable):
    found, done = summary(lo_host, ["/usr/bin/python3", "-c", CALLER, *arguments.split()])
    assert words in done.stderr and found["unreadable_processes"] == unreadable


@pytest.mark.parametrize("part", ["header", "record", "count"])
def test_a_damaged_journal_gives_a_message(lo_host, part):
    found, done = summary(lo_host, mock(lo_host, "damage", part), "-o t.json")
    assert re.search(r"the record of trace_journals \(pid \d+\) is damaged", done.stderr)
    assert found["unreadable_processes"] == 1
    Timeline(lo_host.dir / "t.json")


def test_a_low_limit_on_file_sizes_is_named(lo_host):
    _, done = summary(lo_host, ["prlimit", "--fsize=1000000", *mock(lo_host, "one")])
    assert "could not be made: the limit on the size of files is too low" in done.stderr


def test_a_stopped_command_holds_no_program_up_and_drops_are_counted(lo_host):
    running = lo_host.start(trace(lo_host, mock(lo_host, "calls", 100_000),
                                  "--calls --json summary.json"))
    pid = int(running.wait_for(r"^pid (\d+)")[1])
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "the program to stop")
    running.signal(signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{running.pid}/stat").read_text(), "the command")
    os.kill(pid, signal.SIGCONT)
    running.wait_for("^done")
    running.signal(signal.SIGCONT)
    printed = running.wait().stderr.count("] call(")
    total = read_summary(lo_host)["total"]
    assert 0 < total["missing"]["calls"] == 100_000 - printed and moved(total)["send"] == (1, 100)
    assert f"faster than they were read: {100_000 - printed}\n" in running.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "-o t.json"])
def test_memory_is_flat_over_ten_million_requests(lo_host, options):
    running = lo_host.start(trace(lo_host, work(lo_host, "pauses 10000000"),
                                  f"--json summary.json {options}"))
    sizes = []
    for part in 1, 4:
        pid = int(running.wait_for(rf"pid (\d+) after part {part}")[1])
        sizes.append([status_field(each, "VmRSS") for each in (pid, running.pid)])
        os.kill(pid, signal.SIGUSR1)
    running.wait()
    assert all(after - before < 256 for before, after in zip(*sizes)), sizes
    assert moved(read_summary(lo_host)["total"])["send"] == (10_000_000, 80_000_000)
