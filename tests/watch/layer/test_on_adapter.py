"""The layer above the mock adapter of adapter.c, and the mock of a vendor's library."""

import re

import pytest

from harness.process import wait_until
from layers import audit, library, paired, stat_qps


def start(host, case, layer=None):
    return host.start([host.build.program("watch_on_adapter"), case],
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
