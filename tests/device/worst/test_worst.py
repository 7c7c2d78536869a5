"""The worst legal device: it breaks a friendly device's habits, and keeps every promise."""

import re

import pytest

from harness.device import Ends

TRANSPORTS = {"ring": "", "wire": "--wire", "iwarp": "--transport iwarp"}
HABITS = ["buffer_is_read_at_the_post", "receive_shows_before_the_poll",
          "read_shows_before_the_poll", "unsignalled_read_shows_before_a_later_poll",
          "atomic_shows_before_the_poll", "failed_completion_has_its_opcode",
          "cq_has_spare_entries", "keys_are_equal"]
ORDER = "qps_keep_the_order_of_their_posts"
LAST_BYTE = "last_byte_of_a_write_comes_last"

transports = pytest.mark.parametrize("transport", TRANSPORTS.values(), ids=TRANSPORTS)


def said(host, command, options, habit, way=""):
    """The lines of worst_habits under `verbena COMMAND`. The rules may object to it."""
    line = host.rdma([host.build.program("worst_habits"), habit, *way.split()], options)
    line[1] = command
    process = host.run(line, status=None)
    assert process.returncode in ((0, 3) if command == "check" else (0,)), process
    return process.stdout.split()


def verdicts(host, options, habit, way=""):
    return [said(host, command, options, habit, way)[-1] for command in ("run", "check")]


@pytest.fixture
def worst_host(host, monkeypatch):
    """Its `verbena run` gives the worst device, with a seed and without the rules."""
    plain = host.rdma
    monkeypatch.setattr(host, "rdma", lambda *arguments: [
        "env", "VERBENA_WORST=1", "VERBENA_SEED=3", *plain(*arguments)])
    return host


@transports
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_holds_under_run_and_breaks_under_check(lo_host, transport, habit):
    assert verdicts(lo_host, transport, habit) == ["holds", "broken"]


@pytest.mark.parametrize("way", ["--wr --cq-ex", "--srq", "--uc", "--ud", "--ud --srq --wr"])
@pytest.mark.parametrize("habit", HABITS[:2])
def test_every_kind_of_queue_reads_late_and_withholds(lo_host, habit, way):
    assert verdicts(lo_host, "", habit, way) == ["holds", "broken"]


@pytest.mark.parametrize("habit", ["failed_completion_has_its_opcode", "cq_has_spare_entries"])
def test_an_extended_cq_is_no_kinder(lo_host, habit):
    assert verdicts(lo_host, "", habit, "--cq-ex") == ["holds", "broken"]


def test_a_completion_comes_between_the_last_poll_and_arming(lo_host, link):
    habit = "nothing_completes_between_poll_and_arming"
    assert verdicts(lo_host, link, habit) == ["holds", "broken"]


def test_friendly_turns_it_off(lo_host):
    assert said(lo_host, "check", "--friendly", "receive_shows_before_the_poll") == ["holds"]


def test_a_seed_varies_the_order_between_qps_and_repeats_it(lo_host):
    assert verdicts(lo_host, "", ORDER) == ["holds", "holds"]
    first, again, other = (said(lo_host, "check", f"--seed {seed}", ORDER) for seed in (1, 1, 2))
    assert first[-1] == other[-1] == "broken"

    # A try in which the program lost its CPU for the whole wait may differ.
    def alike(these, those):
        return sum(a == b for a, b in zip(these[:-1], those[:-1], strict=True))

    assert alike(first, again) > 4 > alike(first, other)


@transports
def test_writes_are_scrambled_only_on_request(lo_host, transport):
    assert said(lo_host, "check", transport, LAST_BYTE) == ["holds"]
    assert said(lo_host, "check", f"{transport} --scramble", LAST_BYTE) == ["broken"]


@transports
def test_it_keeps_what_legal_programs_count_on(worst_host, build, transport):
    output = worst_host.run(worst_host.rdma([build.program("worst_promises")], transport)).stdout
    # It withholds 64 MiB at most, and a sanitizer keeps 256 MiB of freed memory.
    assert int(re.search(r"grew by (\d+) MiB", output)[1]) < 400


@transports
def test_it_conforms(worst_host, build, transport):
    command = [build.program("verbs_conformance"), "-multicast.*"]
    worst_host.run(worst_host.rdma(command, transport), timeout=300)


def test_it_moves_every_byte_between_processes(worst_host, build, link):
    Ends(worst_host, worst_host, link).transfer(build)


def test_threads_share_its_queues(worst_host, build, link):
    """The mode `moving` waits for QPs to change engines, and this device has only one."""
    command = [build.program("verbs_stress"), "sharing", 300, 1]
    worst_host.run(worst_host.rdma(command, link), timeout=600)


@pytest.mark.parametrize("flags", ["", "-e"], ids=["polling", "events"])
def test_a_stock_pingpong_runs(worst_host, flags):
    Ends(worst_host, worst_host).pingpong("rc", f"-n 200 {flags}")
