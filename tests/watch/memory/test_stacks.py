"""The frame under the rules: exact stacks, counted findings, and bounded memory."""

import signal

import pytest

from checked import check, functions


def errors(host, case, **more):
    return check(host, [host.build.program("memory_stacks"), case], **more)[1]


def caller(finding):
    names = functions(finding)
    return names[names.index("offend") + 1]


def counts(findings):
    return sorted((caller(finding), finding["count"]) for finding in findings)


def test_equal_findings_are_counted_and_their_callers_told_apart(lo_host):
    assert counts(errors(lo_host, "three_ways")) == [
        ("by_alloca", 300), ("by_another", 100), ("by_one", 300)]


def test_a_library_that_is_unloaded_keeps_its_frames(lo_host):
    assert counts(errors(lo_host, "plugins")) == [("in_first", 2), ("in_other", 2)]


@pytest.mark.parametrize("case, function", [("small_stack", "on_a_small_stack"),
                                            ("coroutine", "in_a_coroutine")])
def test_unusual_stacks(lo_host, case, function):
    finding, = errors(lo_host, case)
    assert caller(finding) == function
    assert not {"posting", "begin_thread", "rules_stack_here"} & set(functions(finding))


def test_a_finding_survives_kill(lo_host):
    process, (finding,) = check(lo_host, [lo_host.build.program("memory_stacks"), "killed"],
                                status=None)
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
    assert (finding["rule"], functions(finding)[0]) == ("buffer-freed", "killed")


def test_a_child_has_findings_of_its_own(lo_host):
    found = errors(lo_host, "parent_and_child")
    assert sum(finding["count"] for finding in found) == 2
    assert {caller(finding) for finding in found} == {"parent_and_child"}


@pytest.mark.parametrize("requests", [300_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_memory_is_flat(lo_host, requests):
    process, (finding,) = check(lo_host, [lo_host.build.program("memory_stacks"), "stream"],
                                env={"REQUESTS": str(requests)}, timeout=300)
    assert finding["count"] == requests // 1024
    assert int(process.stdout) < 1024, "KiB"
