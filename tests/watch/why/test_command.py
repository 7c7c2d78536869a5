"""What `verbena why` prints, whom it finds, and what it refuses."""

import os
import signal
from pathlib import Path

import pytest

from harness import need_root, wait_until
from staging import ask


def alone(host, steps, wrapper=()):
    """A program whose QPs are connected to themselves."""
    command = [host.build.program("why_stage"), "a", "a", *steps.split()]
    process = host.start([*wrapper, *host.rdma(command)])
    process.wait_for("staged")
    return process


def snapshot_of(pid):
    return next(path for path in Path(f"/proc/{pid}/fd").iterdir()
                if "verbena-snapshot" in os.readlink(path))


def refusal(host, pid):
    run = host.run(["verbena", "why", pid, "--json"], status=1)
    assert not run.stdout and run.stderr.count("\n") == 1
    return run.stderr


def test_the_report_has_requests_cqs_and_events(lo_host):
    program = alone(lo_host, "channels rts recv arm send event size=100 send=2 sleep")
    number = program.wait_for(r"qp (\w+)")[1]
    report, = ask(lo_host, program.pid)
    qp, = report["qps"]
    assert (qp["qp"], qp["peer_qp"], qp["peer_pid"]) == (int(number, 16),) * 2 + (program.pid,)
    assert (qp["state"], qp["sends_outstanding"], qp["send_slots_used"]) == ("RTS", 2, 3)
    assert [(r["wr_id"], r["opcode"], r["bytes"]) for r in qp["requests"]] == [
        ("2", "send", 100), ("3", "send", 100)]
    assert all(0.15 < request["age_seconds"] < 120 for request in qp["requests"])
    cq, = report["cqs"]
    assert [cq[key] for key in ("completions", "send_completions", "armed", "unacked_events")] == [
        2, 1, "no", 1]
    text = lo_host.run(["verbena", "why", program.pid]).stdout
    assert f"QP {number}  RC  RTS  verbena0" in text and "send 2 (100 bytes), signalled" in text
    assert "holds 2 of 127 (1 of sends), not armed, never polled, 1 event not acknowledged" in text
    assert f"Verdict (no-receive): QP {number}: send 2" in text


@pytest.mark.parametrize("qps", [1000, pytest.param(65000, marks=pytest.mark.slow)])
def test_many_qps_give_a_short_report(lo_host, qps):
    program = alone(lo_host, f"qps={qps} depth=1 cqe={qps} timeout=0 rtr send spin")
    lines = lo_host.run(["verbena", "why", program.pid]).stdout.splitlines()
    assert len(lines) < 40 and f"The same goes for {qps - 1} more QPs" in lines[-1]
    assert len(ask(lo_host, program.pid)[0]["qps"]) == qps
    assert snapshot_of(program.pid).stat().st_blocks * 512 < 65536 + 400 * qps


def test_it_takes_a_thread_or_whatever_started_the_program(lo_host):
    program = alone(lo_host, "thread rts send spin", ["sh", "-c", 'timeout 100 "$@"; :', "sh"])
    pid = int(program.wait_for(r"staged (\d+)")[1])
    for report in ask(lo_host, program.pid, program.wait_for(r"thread (\d+)")[1]):
        assert (report["findings"][0]["id"], report["findings"][0]["pid"]) == ("no-receive", pid)


def test_a_program_whose_name_begins_like_ours_keeps_its_threads(lo_host):
    program = lo_host.dir / "verbena-test"
    program.symlink_to(lo_host.build.program("why_stage"))
    process = lo_host.start(lo_host.rdma(
        [program, "a", "a", "channels", "rts", "write", "end_main=poll"]))
    process.wait_for("staged")
    assert ask(lo_host, process.pid)[0]["findings"][0]["id"] == "cq-not-armed"


def test_a_cq_has_the_number_that_trace_gives_it(lo_host):
    program = alone(lo_host, "split rts write sleep", ["verbena", "trace", "--calls", "--"])
    wait_until(lambda: "ibv_create_qp" in program.stderr, "the calls")
    report, = ask(lo_host, program.pid)
    assert "send_cq=CQ 2, recv_cq=CQ 1" in program.stderr
    assert (report["qps"][0]["send_cq"], report["qps"][0]["recv_cq"]) == (2, 1)
    assert report["verdict"].startswith("CQ 2 holds")


def test_a_child_shows_its_own_objects_on_an_inherited_cq(lo_host):
    parent = alone(lo_host, "open fork rts recv send sleep")
    mine, childs = ask(lo_host, parent.pid, parent.wait_for(r"staged (\d+)")[1])
    assert childs["findings"][0]["id"] == "cq-not-polled" and childs["cqs"][0]["completions"] == 2
    assert [cq["completions"] for cq in mine["cqs"] if cq["pid"] == parent.pid] == [0]


def test_the_snapshot_has_no_payload_and_no_key(lo_host):
    program = alone(lo_host, "rts write take secret sleep")
    rkey = int(program.wait_for(r"rkey (\d+)")[1])
    content = snapshot_of(program.pid).read_bytes()
    assert b"verbena0" in content
    for secret in (b"PAYLOAD", b"IMMD", b"DMMI", *(rkey.to_bytes(4, o) for o in ("little", "big"))):
        assert secret not in content


def test_pids_that_it_cannot_use(lo_host):
    assert "not a process id" in lo_host.run("verbena why 12x", status=2).stderr
    assert "give one process id" in lo_host.run("verbena why", status=2).stderr
    assert "there is no process" in refusal(lo_host, 2 ** 22 + 1)
    plain = lo_host.start(["sh", "-c", "echo up; exec sleep 100"])
    plain.wait_for("up")
    assert "does not run under Verbena" in refusal(lo_host, plain.pid)
    plain.signal(signal.SIGKILL)
    plain.wait(status=None)
    assert "has ended" in refusal(lo_host, plain.pid)


def test_a_program_that_has_opened_no_device(lo_host):
    idle = lo_host.start(lo_host.rdma(["sh", "-c", "echo up; sleep 100; :"]))
    idle.wait_for("up")
    report, = ask(lo_host, idle.pid)
    assert report["findings"] == report["qps"] == [] and "has not opened" in report["verdict"]


@pytest.mark.ci
def test_only_its_own_user_and_root_may_look(lo_host):
    need_root("a second user")
    program = alone(lo_host, "rts send spin")
    other = ["setpriv", "--reuid=12345", "--regid=12345", "--clear-groups"]
    assert "another user" in lo_host.run([*other, "verbena", "why", program.pid], root=True,
                                         status=1).stderr
    assert "denied" in lo_host.run([*other, "cat", snapshot_of(program.pid)], root=True,
                                   status=1).stderr
    assert "no-receive" in lo_host.run(["verbena", "why", program.pid], root=True).stdout


@pytest.mark.parametrize("offset, said", [(0, "is damaged"), (4, "another release"),
                                          (8, "is damaged"), (64 + 8, "is damaged")])
def test_a_snapshot_that_it_cannot_read(lo_host, offset, said):
    program = alone(lo_host, "rts sleep")
    path = snapshot_of(program.pid)
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)
    assert said in refusal(lo_host, program.pid)


def test_a_program_runs_on_where_its_snapshot_cannot_be_written(lo_host):
    program = lo_host.start(["prlimit", "--fsize=60000", *lo_host.rdma(
        [lo_host.build.program("why_stage"), "a", "a", "open", "sleep"])])
    program.wait_for("staged")
    assert "ulimit -f" in refusal(lo_host, program.pid) and program.running
