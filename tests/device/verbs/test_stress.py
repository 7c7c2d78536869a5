"""Threads that share QPs and CQs while others destroy theirs. CI runs this under the sanitizers."""

import pytest


@pytest.mark.parametrize("rounds", [300, pytest.param(10000, marks=pytest.mark.slow)])
def test_threads(host, build, link, rounds):
    host.run(host.rdma([build.program("verbs_stress"), rounds, 1], link), timeout=600)
