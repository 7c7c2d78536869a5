"""`verbena trace` as a wrapper: statuses, signals, streams, and processes of every kind."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from harness import need, wait_until
from harness.cluster import in_cluster, need_cluster
from harness.needs import need_root
from tracing import files_of, mock, moved, read_summary, summary, trace, work

ONE_SEND = {"send": (1, 100)}


def line(command):
    return shlex.join(map(str, command))


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("script, status", [("exit 7", 7), ("kill -USR1 $$", -signal.SIGUSR1)])
def test_it_ends_as_the_program_did(lo_host, script, status):
    found, done = summary(lo_host, ["sh", "-c", script], status=status)
    assert (found["status"], found["signal"]) == ((7, None) if status > 0 else (None, -status))
    assert done.stderr.startswith("verbena: sh used no RDMA device")


def test_standard_streams_are_the_programs(lo_host):
    script = f"cat; {line(mock(lo_host, 'one'))}"
    done = lo_host.run(trace(lo_host, ["sh", "-c", script], "--calls"), stdin=b"in\0put")
    assert done.stdout_bytes == b"in\0put" and "1 operation, 100 bytes" in done.stderr


def test_closed_streams_stay_closed_and_spoil_no_output(lo_host):
    inner = ["sh", "-c", f"! [ -e /proc/$$/fd/0 -o -e /proc/$$/fd/2 ] && "
                         f"{line(mock(lo_host, 'one'))}"]
    lo_host.run(["sh", "-c", line(trace(lo_host, inner, "--json summary.json")) + " <&- 2>&-"])
    assert moved(read_summary(lo_host)["total"]) == ONE_SEND


def test_the_program_inherits_the_callers_signals_and_limits(lo_host):
    show = "grep -hE '^(Sig(Blk|Ign)|Max open)' /proc/self/status /proc/self/limits"
    setup = ["prlimit", "--nofile=64:", "env", "--ignore-signal=HUP,CHLD", "--block-signal=USR2"]
    plain = lo_host.run([*setup, *shlex.split(show)]).stdout
    assert lo_host.run([*setup, *trace(lo_host, show)]).stdout == plain


@pytest.mark.parametrize("name, status, words", [
    ("no-such-program", 127, "command not found"), ("./plain", 126, "Permission denied")])
def test_a_program_that_cannot_run_costs_no_earlier_timeline(lo_host, name, status, words):
    lo_host.run(["sh", "-c", "echo earlier > t.json; touch plain"])
    assert words in lo_host.run(trace(lo_host, name, "-o t.json"), status=status).stderr
    assert (lo_host.dir / "t.json").read_text() == "earlier\n"


@pytest.mark.parametrize("options, status, words", [
    ("-o missing/t.json", 1, "cannot write missing/t.json: No such file"),
    ("--json /", 1, "cannot write /: Is a directory"),
    ("-o a --json ./a", 2, "another option names a too"),
    ("-o script", 2, "script is a program"),
    ("-o input", 2, "input is also an input"),
    ("--json", 2, "--json needs a file's name"),
    ("-o t.json --max-size 1K", 2, "from 64K to 1G"),
    ("--max-size 1M", 2, "needs -o")])
def test_a_bad_output_is_refused_before_the_program_starts(lo_host, options, status, words):
    lo_host.run(["sh", "-c", "echo '#!/bin/sh' > script; chmod +x script; echo data > input"])
    assert words in lo_host.run(trace(lo_host, "touch ran input", options), status=status).stderr
    assert sorted(path.name for path in lo_host.dir.iterdir()) == ["input", "script"]


def test_a_full_disk_is_an_error(lo_host):
    done = lo_host.run(trace(lo_host, mock(lo_host, "one"), "-o /dev/full"), status=1)
    assert "cannot write /dev/full: No space left" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_goes_to_the_program_and_the_summary_follows(lo_host, number):
    running = lo_host.start(["env", "--default-signal", *trace(lo_host, mock(lo_host, "stays"))])
    running.wait_for("pid")
    running.signal(number)
    assert "1 operation, 100 bytes" in running.wait(status=-number).stderr


def test_ctrl_c_reaches_the_program_once(lo_host):
    program = ("import signal as s; s.pthread_sigmask(s.SIG_BLOCK, {2, 10}); print('ready');"
               "print('sender', s.sigwaitinfo({2}).si_pid); s.sigwait({10});"
               "print('again' if 2 in s.sigpending() else 'once')")
    terminal, inner = pty.openpty()
    command = [lo_host.build.verbena, *trace(lo_host, ["/usr/bin/python3", "-uc", program])[1:]]
    child = subprocess.Popen(["setsid", "--ctty", *lo_host.prefix(), *command], stdin=inner,
                             stdout=inner, stderr=inner)
    seen = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            seen.extend(os.read(terminal, 4096))
        return text in seen

    try:
        wait_until(lambda: shows(b"ready"), "the program")
        os.write(terminal, b"\x03")
        wait_until(lambda: shows(b"sender 0"), "the terminal's signal")
        # The command takes signals in the order of their numbers.
        child.send_signal(signal.SIGUSR1)
        assert child.wait(60) == 0
        wait_until(lambda: shows(b"once") or shows(b"again"), "the program's last line")
        assert b"once" in seen
    finally:
        child.kill()
        os.close(terminal)
        os.close(inner)


def test_killing_the_command_ends_the_program_and_leaves_no_file(lo_host):
    running = lo_host.start(trace(lo_host, mock(lo_host, "stays")), env={"TMPDIR": lo_host.dir})
    pid = running.wait_for(r"pid (\d+)")[1]
    (socket,) = files_of(running, "verbena-collector").values()
    running.signal(signal.SIGKILL)
    wait_until(lambda: has_ended(pid), "the program's end", 30)
    assert socket.endswith(" (deleted)") and not list(lo_host.dir.iterdir())


def test_it_needs_no_folder_to_write_in(lo_host):
    lo_host.need_namespace()
    script = ("for folder in /dev/shm /tmp; do mount --rbind $folder $folder; "
              "mount -o remount,bind,ro $folder; done; ")
    script += line(trace(lo_host, mock(lo_host, "one")))
    done = lo_host.run(["unshare", "-m", "sh", "-ec", script], env={"TMPDIR": "/none"}, root=True)
    assert "1 operation, 100 bytes" in done.stderr


def trace_with_few_descriptors(host, limit, command):
    """As a user of its own if it can, since other tests' descriptors in flight would count too."""
    root = os.geteuid() == 0
    user = ["setpriv", "--reuid=54326", "--regid=54326", "--clear-groups"] if root else []
    return host.run([*user, "prlimit", f"--nofile={limit}",
                     *trace(host, command, "--json summary.json")], root=root)


@pytest.mark.parametrize("mode, count", [
    ("together", 300), ("in-turn", 300),
    pytest.param("in-turn", 5000, marks=pytest.mark.slow)])
def test_many_processes_are_all_counted_in_a_short_summary(lo_host, mode, count):
    done = trace_with_few_descriptors(lo_host, "64:400", mock(lo_host, mode, count))
    found = read_summary(lo_host)
    assert len(found["processes"]) == count
    assert moved(found["total"])["send"] == (count, 100 * count)
    assert len(done.stderr.splitlines()) < 12


def test_processes_beyond_the_commands_descriptors_wait_their_turn(lo_host):
    trace_with_few_descriptors(lo_host, 100, mock(lo_host, "together", 90))
    assert moved(read_summary(lo_host)["total"])["send"] == (90, 9000)


def test_it_waits_for_a_daemon_that_uses_rdma(lo_host):
    script = f"{{ setsid {line(mock(lo_host, 'stays'))} & }} | head -1; exit 5"
    running = lo_host.start(trace(lo_host, ["sh", "-c", script], "--json summary.json"))
    pid = running.wait_for(r"sh has ended; waiting for trace_journals \(pid (\d+)\)")[1]
    os.kill(int(pid), signal.SIGKILL)
    running.wait(status=5)
    assert moved(read_summary(lo_host)["total"]) == ONE_SEND


def test_a_signal_ends_the_wait_for_a_daemon(lo_host):
    script = f"trap '' TERM; {{ {line(mock(lo_host, 'stays'))} & }} | head -1"
    running = lo_host.start(trace(lo_host, ["sh", "-c", script], "--json summary.json"))
    running.wait_for("waiting for")
    running.signal(signal.SIGTERM)
    assert "is still running" in running.wait(30, status=-signal.SIGTERM).stderr
    found = read_summary(lo_host)
    assert found["processes"][0]["running"] and moved(found["total"]) == ONE_SEND


def test_it_does_not_wait_for_a_daemon_without_rdma(lo_host):
    done = lo_host.run(trace(lo_host, ["sh", "-c", "sleep 100 &"]), timeout=60)
    assert re.search(r"sleep \(pid \d+\) is still running", done.stderr)


def test_children_and_exec_each_count_once(lo_host):
    found, _ = summary(lo_host, work(lo_host, "forks"))
    assert len(found["processes"]) == 3 and moved(found["total"])["send"] == (30, 165)


def test_around_a_cluster_whose_launcher_closes_descriptors(lo_host):
    need_cluster(lo_host)
    launcher = ["/usr/bin/python3", "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    found, done = summary(lo_host, ["verbena", "cluster", "--", *launcher, "verbena", "on", "host2",
                                    *work(lo_host, "mixed")])
    assert [process["host"] for process in found["processes"]] == ["host2"]
    assert moved(found["total"])["send"] == (10, 55) and " on host2): QP" in done.stderr


def test_inside_check_the_program_counts_as_not_checked(lo_host):
    done = lo_host.run(lo_host.rdma(["verbena", "check", "--", "verbena", "trace", "--",
                                     *work(lo_host, "mixed")]), status=1)
    assert "INCOMPLETE: 1 process could not be checked" in done.stderr


def test_inside_a_cluster(lo_host):
    one = line(work(lo_host, "mixed"))
    script = f"{one}; verbena on host2 {one}"
    in_cluster(lo_host, f"verbena trace --json summary.json -- sh -c '{script}'")
    assert [process["host"] for process in read_summary(lo_host)["processes"]] == ["host1", "host2"]


@pytest.mark.parametrize("nesting", ["verbena run -- verbena trace --json summary.json --",
                                     "verbena trace --json summary.json -- verbena run --",
                                     "verbena trace -- verbena trace --json summary.json --"])
def test_with_run_on_either_side(lo_host, nesting):
    lo_host.need_namespace()
    lo_host.run([*nesting.split(), *work(lo_host, "mixed")])
    assert moved(read_summary(lo_host)["total"])["send"] == (10, 55)


def test_root_follows_a_program_that_changes_its_user(lo_host):
    need_root("two users")
    found, _ = summary(lo_host, mock(lo_host, "user", 4242), root=True)
    assert moved(found["total"]) == ONE_SEND


def test_a_process_that_cannot_reach_the_command_says_so_and_goes_on(lo_host):
    done = lo_host.run(lo_host.rdma(mock(lo_host, "one")), env={"VERBENA_COLLECTOR": "1:2:0:0:0"})
    assert "will be missing from the report" in done.stderr


def test_a_static_program_is_named_as_such(lo_host):
    need("cc")
    lo_host.run("cc -static -xc - -o static", stdin=b"int main(void) { return 4; }")
    done = lo_host.run(trace(lo_host, "./static"), status=4)
    assert "could not be watched: ./static is statically linked" in done.stderr


def test_a_set_uid_program_is_named_as_such(lo_host):
    need_root("another user's program")
    lo_host.run(["sh", "-ec", "cp /bin/true privileged; chown 4242 privileged; "
                 "chmod 4755 privileged"], root=True)
    assert "./privileged is set-uid" in lo_host.run(trace(lo_host, "./privileged")).stderr
