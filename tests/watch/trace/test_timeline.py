"""The file that `verbena trace -o` writes."""

import re

import pytest

from harness import need
from harness.cluster import PRELUDE, need_cluster
from tracing import Timeline, mock, trace, work


def timeline(host, command, options="", **arguments):
    done = host.run(trace(host, command, f"-o t.json {options}"), **arguments)
    return Timeline(host.dir / "t.json"), done


def test_two_processes_on_two_hosts_share_one_clock(lo_host):
    need("ibv_rc_pingpong")
    need_cluster(lo_host)
    pingpong = "ibv_rc_pingpong -e -g 1 -n 50 -s 3000"
    script = f"{PRELUDE} on host2 {pingpong} & await listens host2 18515; {pingpong} host2; wait"
    found, _ = timeline(lo_host, ["verbena", "cluster", "--", "sh", "-ec", script])
    assert sorted(found.processes.values()) == [f"ibv_rc_pingpong on host{n}" for n in (1, 2)]
    first, second = found.qps()
    for sender, receiver in (first, second), (second, first):
        sends, receives = found.requests(sender, "Send"), found.requests(receiver, "Receive")
        assert [event["args"]["bytes"] for event in sends + receives] == [3000] * 100
        # Each message arrives after it was posted, and before the next but one is.
        assert all(send["ts"] < receive["ts"] for send, receive in zip(sends, receives))
        assert all(receive["ts"] < send["ts"] for send, receive in zip(sends[2:], receives))
        (created,) = [event for event in found.tracks[sender] if event["name"] == "created"]
        assert f" to QP {found.threads[receiver].split()[1]} at " in created["args"]["qp"]
    calls = {event["name"] for events in found.tracks.values() for event in events}
    assert {"ibv_create_qp", "ibv_modify_qp"} <= calls
    assert found.other == {"requests": 200, "requests_left_out": 0, "calls_left_out": 0}


def test_requests_that_overlap_are_shown_from_their_posting(lo_host):
    found, _ = timeline(lo_host, work(lo_host, "mixed"))
    (sender,) = [qp for qp in found.qps() if found.requests(qp, "Write")]
    assert [event["name"] for event in found.requests(sender)] == (
        ["Send"] * 10 + ["Write"] * 8 + ["Read"] * 3)
    spans = sorted((begin["ts"], end["ts"]) for begin, end in found.spans.values())
    assert [end - start for start, end in spans] == [
        event["args"]["latency_us"] for event in found.requests(sender)]
    assert max(sum(start <= time < end for start, end in spans) for time, _ in spans) == 8


def test_a_long_run_keeps_its_start_and_its_end_within_the_size(lo_host):
    found, done = timeline(lo_host, work(lo_host, "streams 20000"), "--max-size 262144")
    assert 0.9 < (lo_host.dir / "t.json").stat().st_size / (256 << 10) <= 1
    assert found.other["requests"] + found.other["requests_left_out"] == 40000
    assert f"leaves out {found.other['requests_left_out']} requests" in done.stderr
    for qp in found.qps():
        ids = [int(event["args"]["wr_id"], 16) for event in found.requests(qp)]
        assert ids == [*range(1, len(ids) - 15), *range(19985, 20001)] and len(ids) > 100
        (note,) = [event["name"] for event in found.tracks[qp] if event["cat"] == "note"]
        assert re.fullmatch(f"{20000 - len(ids)} re.* left out", note)


@pytest.mark.parametrize("mode, count", [("qps", 10_000), ("in-turn", 200)])
def test_the_size_holds_with_many_qps_or_processes(lo_host, mode, count):
    found, _ = timeline(lo_host, mock(lo_host, mode, count), "--max-size 64K")
    assert (lo_host.dir / "t.json").stat().st_size <= 64 << 10
    assert found.other["requests"] and sum(found.other.values()) == count


def test_a_failure_stands_out(lo_host):
    found, _ = timeline(lo_host, work(lo_host, "fails 1"))
    (failed,) = [event for qp in found.qps() for event in found.requests(qp, "Write failed")]
    assert (failed["args"]["status"], failed["args"]["rkey"]) == ("remote access error", "0xbad00")


def test_a_program_without_rdma_leaves_an_empty_timeline(lo_host):
    assert not timeline(lo_host, "true")[0].processes
