"""What threads cost, and what becomes of their engines when the process is disturbed."""

import signal
from pathlib import Path

import pytest

from harness import wait_until

LINKS = ["", "--wire", "--transport iwarp"]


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
