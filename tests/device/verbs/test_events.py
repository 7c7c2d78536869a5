"""Events and completions, where the specification leaves the device a choice."""

import pytest

from harness import need
from harness.device import Ends
from harness.host import pair


@pytest.mark.parametrize("case", ["arm", "arm-strict", "fork", "purge", "destroy"])
def test_events(host, build, case):
    options = "--strict" if case.endswith("strict") else ""
    host.run(host.rdma([build.program("verbs_events"), case.removesuffix("-strict")], options))


@pytest.mark.parametrize("tool", ["ib_send_lat", "ib_read_lat", "ib_send_bw"])
def test_perftest_finds_a_completion_for_each_event(host, tool):
    Ends(host, host).perftest(tool, "-e -n 1000")


@pytest.mark.ci
def test_ucx_sleeps_between_messages(veth_host):
    need("ucx_perftest")
    host, port = veth_host, veth_host.free_port()
    command = f"env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -p {port}"
    client = f"{command} {host.address} -f -t tag_lat -n 1000 -w 10 -E sleep"
    pair(host, host.rdma(command), host, host.rdma(client), port=port)
