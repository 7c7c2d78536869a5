"""The layer above the mock adapter of adapter.c, and the mock of a vendor's library."""

import json
import re

import pytest

from harness.needs import need_root
from harness.process import wait_until
from layers import audit, library, paired, stat_qps


def start(host, case, layer=None):
    return host.start([host.build.program("watch_on_adapter"), *case.split()],
                      env={"LD_PRELOAD": str(layer or library(host.build))})


def test_memory_is_flat_over_ten_million_requests(lo_host):
    assert int(start(lo_host, "growth").wait().stdout) < 256


def test_threads_share_a_qp_and_a_cq(lo_host, build):
    assert paired(start(lo_host, "threads", audit(build)).wait().stderr) == 3 * 50000
    lo_host.need_namespace()
    start(lo_host, "threads_and_stay").wait_for("ready")
    qp, = stat_qps(lo_host)
    assert (qp["device"], qp["peer"]) == ("mock0", "127.0.0.2")
    assert qp["operations"]["write"] == 3 * 100000 and qp["latency"]["count"] == 3 * 50000


def test_a_child_counts_only_its_own_qps(lo_host):
    lo_host.need_namespace()
    program = start(lo_host, "forks")
    wait_until(lambda: len(re.findall("ready", program.stdout)) == 2, "both processes")
    assert {qp["pid"] == program.pid: qp["operations"]["write"] for qp in stat_qps(lo_host)} \
        == {True: 5, False: 2}


def test_its_thread_does_not_keep_the_process_alive(lo_host):
    assert start(lo_host, "main_ends_first").wait().stdout == "last\n"


@pytest.mark.parametrize("case, number", [("exposes_its_qp", 0x100), ("makes_a_devx_qp", 0x123456)])
def test_every_command_says_what_it_cannot_see(lo_host, build, case, number):
    lo_host.need_namespace()
    program = start(lo_host, case)
    program.wait_for("ready")
    assert [(qp["qp"], qp["posts_seen"]) for qp in stat_qps(lo_host)] == [(number, False)]
    assert "vendor's own interface" in lo_host.run(f"verbena why {program.pid}").stdout
    for command in "trace", "check":
        run = lo_host.run(lo_host.rdma(["verbena", command, build.program("watch_guest"), case]))
        assert "vendor's own interface" in run.stderr


def findings(host, case, wrapper=(), **arguments):
    program = start(host, case)
    program.wait_for("ready")
    return lambda: json.loads(host.run([*wrapper, "verbena", "why", program.pid, "--json"],
                                       **arguments).stdout)["findings"]


def test_srd_goes_on_after_a_failure_and_counts_by_peer(lo_host):
    lo_host.need_namespace()
    assert findings(lo_host, "uses_srd")() == []
    assert [qp["state"] for qp in stat_qps(lo_host)] == ["RTS"]
    metrics = lo_host.run("verbena export --once").stdout
    assert dict(re.findall(r'^verbena_peer_(\w+)_payload_bytes_total.*"fe80::9"} (\d+)', metrics,
                           re.M)) == {"transmit": str(4096 + 100), "receive": "200", "read": "200"}


def test_a_send_that_outlasts_its_retries_has_met_no_receive(lo_host):
    ask = findings(lo_host, "sends_far 14")
    wait_until(lambda: [finding["id"] for finding in ask()] == ["no-receive"], "the verdict",
               20)


def test_until_then_that_is_one_of_the_causes(lo_host):
    finding, = findings(lo_host, "sends_far 31")()
    assert finding["cause"] == "unknown" and "no receive posted" in finding["text"]


def test_a_reset_qp_counts_its_messages_afresh(lo_host):
    assert findings(lo_host, "reuses_its_qp")()[0]["id"] == "no-receive"


def test_the_state_of_an_unseen_qp_is_not_judged(lo_host):
    assert findings(lo_host, "connects_unseen")() == []


def test_a_port_is_down_though_the_program_has_not_heard(lo_host):
    need_root("a mount namespace")
    port = "/sys/class/infiniband/mock0/ports/1"
    script = (f"mount -t tmpfs none /sys/class && mkdir -p {port} && echo '1: DOWN' >{port}/state"
              ' && exec "$@"')
    ask = findings(lo_host, "sends_far 31", ["unshare", "-m", "sh", "-c", script, "sh"], root=True)
    assert ask()[0]["cause"] == "port-down"


@pytest.mark.parametrize("requests, in_doubt", [("0 0 0s", True), ("0 1 2s", False),
                                                ("0s 0s", False)])
def test_a_story_says_when_another_request_may_have_failed(lo_host, build, requests, in_doubt):
    run = lo_host.run(["verbena", "trace", "--", "env", f"LD_PRELOAD={library(build)}",
                       build.program("watch_on_adapter"), "fails_with_equal_ids", requests])
    assert "remote access error" in run.stderr and ("same wr_id" in run.stderr) == in_doubt
