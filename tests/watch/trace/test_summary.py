"""What `verbena trace` prints, for work whose figures are known."""

import json
import re
import signal

import pytest

from harness import need, pair
from harness.device import stat
from tracing import Timeline, mock, moved, summary, trace, work

MIXED = {"send": (10, 55), "write": (8, 8000), "read": (3, 15000), "receive": (10, 55)}


@pytest.mark.parametrize("posting, options", [("", ""), ("--wr", "--wire"),
                                              ("", "--transport iwarp")])
def test_operations_sizes_and_depths(lo_host, posting, options):
    found, done = summary(lo_host, work(lo_host, f"mixed {posting}"), options)
    total = found["total"]
    assert moved(total) == MIXED
    sender, receiver = sorted(found["qps"], key=lambda qp: -qp["operations"]["send"]["count"])
    assert moved(receiver) == {"receive": MIXED["receive"]}
    assert (sender["device"], sender["type"], sender["peer"]) == ("verbena0", "RC", "127.0.0.1")
    assert sender["peer_qp"] == (None if "iwarp" in options else receiver["qp"])
    assert {size["up_to"]: size["count"] for size in sender["posted_sizes"]} == {
        1: 1, 2: 1, 4: 2, 8: 4, 16: 2, 1024: 8, 8192: 3}
    assert (sender["max_send_depth"], receiver["min_receive_depth"]) == (8, 0)
    assert (sender["latency_us"]["count"], sender["unconfirmed"], total["errors"]) == (14, 0, [])
    assert (total["registrations"]["count"], total["registrations"]["bytes"]) == (2, 32768)
    assert total["registrations"]["time_us"] > 0 and not any(total["missing"].values())
    for text in (f"QP 0x{sender['qp']:06x} (RC) on verbena0 to ", "at most 8 of 16",
                 "10 operations, 55 bytes; 1 B to 10 B each", "2 regions, 32 KiB, in "):
        assert text in done.stderr


def test_threads_with_their_own_qps(lo_host):
    found, _ = summary(lo_host, work(lo_host, "streams 5000 --threads"))
    assert moved(found["total"]) == {"send": (15000, 120000), "receive": (15000, 120000)}


def test_a_datagram_counts_without_its_routing_header(lo_host):
    found, _ = summary(lo_host, work(lo_host, "datagrams"))
    assert moved(found["total"]) == {"send": (5, 500), "receive": (5, 500)}


def test_totals_survive_kill_9(lo_host):
    found, _ = summary(lo_host, work(lo_host, "killed"), status=-signal.SIGKILL)
    assert moved(found["total"]) == MIXED


def test_percentiles_are_within_a_sixteenth(lo_host):
    """Latencies of 1 to 1000 us."""
    latency = summary(lo_host, mock(lo_host, "latencies", 1000))[0]["total"]["latency_us"]
    assert latency == pytest.approx({"count": 1000, "p50": 500, "p90": 900, "p99": 990,
                                     "max": 1000}, rel=1 / 16)


@pytest.mark.parametrize("mode, count, rows", [("qps", 1000, 1000), ("churn", 20_000, 4196)])
def test_many_qps_give_a_short_summary_with_exact_totals(lo_host, mode, count, rows):
    """They have a hundred peers."""
    found, done = summary(lo_host, mock(lo_host, mode, count))
    assert len(found["qps"]) == rows and sum(qp["qp_count"] for qp in found["qps"]) == count
    assert sum(moved(qp)["send"][1] for qp in found["qps"]) == 100 * count
    assert len(done.stderr.splitlines()) < 25
    table = re.findall(r"^(?:trace_journals|others) .* (\d+) +0 +0 .* 0$", done.stderr, re.M)
    assert sum(map(int, table)) == 100 * count
    assert f"{count} operations, {100 * count} bytes" in done.stderr


def test_qps_to_one_peer_share_a_line(lo_host):
    _, done = summary(lo_host, work(lo_host, "connects 30"))
    assert re.search(r"\) +60 RC +verbena0 +127.0.0.1 +30 +3000 +30 +3000 ", done.stderr)


def test_the_first_failure_is_told_at_once_with_its_story(lo_host):
    running = lo_host.start(trace(lo_host, work(lo_host, "fails")))
    running.wait_for("The peer has no region with that rkey")
    story = running.stderr
    running.wait_for("^ready")
    assert re.match(r"verbena: trace_work \(pid \d+\): QP 0x\w{6}: Write failed: "
                    r"remote access error \(status 10", story)
    assert re.search(r"MTU \d+.*\n.*timeout \d+ \(.*\), retry_cnt \d", story)
    requests = re.findall(r"wr_id (\w+): Write of 100 bytes at \w+, rkey (\w+), signalled: (.*)",
                          story)
    assert [int(request[0], 16) for request in requests] == list(range(6, 22))
    assert requests[-1][1:] == ("0xbad00", "remote access error") and "2 more behind it" in story
    running.signal(signal.SIGTERM)
    rest = running.wait(status=-signal.SIGTERM).stderr
    assert rest.count("failed:") == 1
    for text in "20 operations, 2000 bytes", "1 remote access error (status 10)", "2 requests":
        assert text in rest


def test_many_failures_are_counted_and_few_are_told(lo_host):
    found, done = summary(lo_host, work(lo_host, "fails 30"))
    assert found["total"]["errors"] == [{"status": 10, "text": "remote access error", "count": 30}]
    assert done.stderr.count("last requests") == 4 and done.stderr.count("failed:") == 16


def test_flushes_are_no_failure(lo_host):
    found, done = summary(lo_host, work(lo_host, "flushes"))
    assert (found["total"]["flushed"], found["total"]["errors"]) == (5, [])
    assert "failed" not in done.stderr and "error" not in done.stderr


def test_calls_and_events_of_the_cm(lo_host):
    need("rping")
    port = lo_host.free_port()
    server, client = pair(
        lo_host, trace(lo_host, f"rping -s -a 127.0.0.1 -p {port} -C 1", "--calls"),
        lo_host, trace(lo_host, f"rping -c -a 127.0.0.1 -p {port} -C 1", "--calls"),
        ready=r"rdma_listen\(")
    assert re.search(rf"rdma_resolve_addr\(id 1, 127.0.0.1:{port}\) = 0.*rdma_create_qp\(.*type=RC"
                     r".*ibv_reg_mr\(.*length=64.*rdma_connect\(", client.stderr, re.S)
    assert "ESTABLISHED" in client.stderr and "CONNECT_REQUEST" in server.stderr
    assert not re.search("verbena: .* failed", server.stderr + client.stderr)


def test_a_failed_call_shows_its_error(lo_host):
    done = lo_host.run(trace(lo_host, work(lo_host, "mixed"),
                             "--calls --fault fail=ibv_reg_mr:2:EFAULT"), status=1)
    good, bad = re.findall(r"^\[pid \d+\] ibv_reg_mr\w*\(.*16384.*\) = (.*) <.*s>$",
                           done.stderr, re.M)
    assert "EFAULT" in bad and "EFAULT" not in good and "; 1 failed" in done.stderr


def test_a_commands_name_stays_text(lo_host):
    name = '"\\\x1b[2J\n%s\udcff'
    found, done = summary(lo_host, mock(lo_host, "name", name), "-o t.json")
    shown = '"\\\\x1b[2J\\x0a%s\\xff'
    assert found["processes"][0]["command"] == shown and shown in done.stderr
    assert list(Timeline(lo_host.dir / "t.json").processes.values()) == [shown]


def test_the_summary_goes_to_the_log_if_there_is_one(lo_host):
    assert not lo_host.run(trace(lo_host, work(lo_host, "mixed"), "--log log")).stderr
    assert "8 operations, 8000 bytes" in (lo_host.dir / "log").read_text()


def test_env_lets_stat_see_operations_with_no_command_around_the_program(lo_host):
    lo_host.need_namespace()
    running = lo_host.start(["sh", "-c", 'eval "$(verbena env --trace --wire)"; exec "$@"', "sh",
                             *work(lo_host, "holds")])
    running.wait_for("ready")
    assert sorted(qp["tx_payload_bytes"] for qp in stat(lo_host)["qps"]) == [0, 4060]
    assert "libverbena-watch" in open(f"/proc/{running.pid}/maps").read() and not running.stderr
    why = lo_host.run(["verbena", "why", running.pid, "--json"])
    assert len(json.loads(why.stdout)["qps"]) == 2


def test_env_can_leave_the_device_out(lo_host):
    lines = lo_host.run("verbena env --trace --no-device --format dotenv").stdout.splitlines()
    assert re.fullmatch(r"LD_PRELOAD=[^:]*/libverbena-watch.so", lines[0]) and len(lines) == 2
    assert "needs --trace" in lo_host.run("verbena env --no-device", status=2).stderr


@pytest.mark.slow
def test_env_keeps_a_hosts_own_device(rxe_lab, build):
    guest = rxe_lab.guest
    running = guest.start(["sh", "-c", f'eval "$({build.verbena} env --trace)"; '
                           f'echo "$LD_PRELOAD"; exec {build.program("trace_work")} holds'])
    running.wait_for("ready")
    qps = json.loads(guest.run([build.verbena, "stat", "--json"]).stdout)["qps"]
    assert ("rxe0", 4060) in [(qp["device"], qp["tx_payload_bytes"]) for qp in qps]
    assert "libverbena-preload" not in running.stdout and not running.stderr
