"""What threads cost, and what becomes of their engines when the process is disturbed."""

import signal
from pathlib import Path

import pytest

from harness import wait_until

LINKS = ["", "--wire", "--transport iwarp"]
UC, UD = 3, 4


def writers(host, build, options, *, workers, pairs=1, milliseconds):
    return host.rdma([build.program("verbs_writers"), "threads", workers, pairs, "several", 4096,
                      milliseconds], options)


def engines(pid):
    return [task for task in Path(f"/proc/{pid}/task").iterdir()
            if (task / "comm").read_text() == "verbena\n"]


@pytest.mark.parametrize("options", ["", "--wire"])
def test_one_threads_cqs_cost_no_threads_or_descriptors(host, build, options):
    def costs(pairs):
        run = host.run(writers(host, build, options, workers=1, pairs=pairs, milliseconds=200))
        return int(run.stdout.split()[1]), int(run.stdout.split()[2])

    (threads, descriptors), (many_threads, many_descriptors) = costs(1), costs(40)
    assert threads == many_threads == 3  # the main one, the worker and the root engine's
    assert many_descriptors <= descriptors + 2  # a barrier may be under way


@pytest.mark.parametrize("options", LINKS)
def test_two_threads_get_two_engines(host, build, options):
    program = host.start(writers(host, build, options, workers=2, milliseconds=60000))
    wait_until(lambda: len(engines(program.pid)) == 2, "a second engine")
    program.signal(signal.SIGKILL)


def case(host, build, *arguments, options=""):
    host.run(host.rdma([build.program("verbs_engines"), *arguments], options))


def test_workers_get_their_engines_though_one_thread_visits_them_all(host, build):
    case(host, build, "visited_workers", 0)


@pytest.mark.parametrize("staying", [0, 500, 20000, pytest.param(64999, marks=pytest.mark.slow)])
def test_a_qp_number_rests_before_it_is_used_again(host, build, staying):
    case(host, build, "numbers_rest", staying)


@pytest.mark.parametrize("kind", [UC, UD], ids=["uc", "ud"])
@pytest.mark.parametrize("name", ["backlog_meets_window", "backlog_meets_straddling_qp"])
def test_messages_to_a_stopped_receiver_stay_in_order_when_their_qp_moves(host, build, name, kind):
    for end in range(2):  # either may be the one that moves
        case(host, build, name, kind, end)


@pytest.mark.parametrize("name,options", [("sender_without_descriptors", ""),
                                          ("receiver_without_descriptors", ""),
                                          ("socket_without_descriptor", "--wire")])
def test_a_second_engine_loses_no_datagram_for_want_of_descriptors(host, build, name, options):
    case(host, build, name, UD, options=options)
