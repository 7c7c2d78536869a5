"""Events and completions, where the specification leaves the device a choice."""

import pytest


@pytest.mark.parametrize("case", ["arm", "arm-strict", "fork", "purge", "destroy"])
def test_events(host, build, case):
    options = "--strict" if case.endswith("strict") else ""
    host.run(host.rdma([build.program("verbs_events"), case], options))
