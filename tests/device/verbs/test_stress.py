"""Threads that share QPs and CQs, or pass them around. CI runs this under the sanitizers."""

import pytest


@pytest.mark.parametrize("rounds", [300, pytest.param(10000, marks=pytest.mark.slow)])
def test_threads(host, build, link, rounds):
    host.run(host.rdma([build.program("verbs_stress"), "sharing", rounds, 1], link), timeout=600)


@pytest.mark.parametrize("rounds", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", ["", "--wire", "--transport iwarp"])
def test_queues_move_between_threads_in_mid_stream(host, build, options, rounds):
    host.run(host.rdma([build.program("verbs_stress"), "moving", rounds, 1], options), timeout=600)
