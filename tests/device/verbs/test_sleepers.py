"""Threads that sleep for events, and serve the device meanwhile."""

import pytest

WAYS = ["call", "poll", "epoll"]


@pytest.fixture
def play(host, build):
    def run(case, way, options="", ends="processes", rounds=4):
        command = [build.program("verbs_sleepers"), case, way, ends, rounds]
        host.run(host.rdma(command, options), timeout=60 + rounds)
    return run


@pytest.mark.parametrize("rounds", [8, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options, ends", [("", "processes"), ("--wire", "processes"),
                                           ("", "threads"), ("--transport iwarp", "threads")])
def test_no_wake_up_is_lost_or_spurious(play, way, options, ends, rounds):
    play("pausing", way, options, ends, rounds)


@pytest.mark.parametrize("way", ["call", "epoll"])
def test_a_peer_reads_and_writes_while_the_program_sleeps_or_is_away(play, way, link):
    play("away", way, link)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["interrupted", "cancelled"])
def test_a_sleep_can_be_ended(play, case, way):
    play(case, way)


def test_sa_restart_keeps_ibv_get_cq_event_waiting(play):
    play("restarted", "call")


def test_poll_keeps_its_time_limit(play):
    play("timed", "poll")
