"""The rules that need only the layer, on the kernel's Soft-RoCE."""

import re
import shlex
import signal

import pytest

from subjects import cases, examples, judge, read_findings

# A guest's process cannot be signalled from outside, so a shell there ends one that hangs.
UNTIL_REPORTED = """
    file=$1 rule=$2; shift 2
    "$@" & check=$!
    until grep -qs "\\"$rule\\"" "$file" || ! kill -0 $check; do sleep 0.3; done
    kill -TERM $check; wait $check"""

FLAGS = {"post_send": [], "wr-threads": ["--wr", "--threads"]}
ON_RXE = [subject for subject in examples() if subject.suits_rxe()]


def hangs(subject):
    return subject.broken and "hangs" in subject.tags


def argv(subject, build, way):
    return subject.argv(build, [flag for flag in FLAGS[way]
                                if flag != "--threads" or "no-threads" not in subject.tags])


@pytest.mark.parametrize("broken, way", [
    pytest.param(True, "post_send", marks=pytest.mark.ci, id="broken"),
    pytest.param(True, "wr-threads", marks=pytest.mark.ci, id="broken-wr-threads"),
    pytest.param(False, "post_send", marks=pytest.mark.slow, id="mended"),
    pytest.param(False, "wr-threads", marks=pytest.mark.ci, id="mended-wr-threads"),
])
def test_the_examples_that_end(rxe_lab, build, broken, way):
    """Under one `check`, since the guest is slow to start a command."""
    subjects = [each for each in ON_RXE if each.broken == broken and not hangs(each)]
    file = rxe_lab.share / "all.json"
    script = "; ".join(f"{shlex.join(map(str, argv(each, build, way)))} & wait $!; "
                       f"echo ended {each.name} $! $?" for each in subjects)
    process = rxe_lab.guest.run([build.verbena, "check", "--json", file, "sh", "-c", script],
                                status=3 if broken else 0)
    assert "on rxe0" in process.stdout, process
    for subject in subjects:
        pid, status = map(int, re.search(rf"^ended {subject.name} (\d+) (\d+)$", process.stdout,
                                         re.M).groups())
        findings = [each for each in read_findings(file.read_text()) if each["pid"] == pid]
        has_error = any(each["severity"] == "error" for each in findings)
        judge(subject, status or 3 * has_error, findings, process)


def parameters():
    for subject in filter(hangs, ON_RXE):
        for way in FLAGS:
            yield pytest.param(subject, way, id=f"{subject.name}-{way}", marks=pytest.mark.ci)
    for subject in filter(lambda subject: subject.suits_rxe(), cases()):
        yield pytest.param(subject, "post_send", id=subject.name,
                           marks=pytest.mark.ci if "rxe" in subject.tags else pytest.mark.slow)


@pytest.mark.parametrize("subject, way", list(parameters()))
def test_one_program(rxe_lab, build, subject, way):
    file = rxe_lab.share / f"{subject.name}-{way}.json"
    command = [build.verbena, "check", "--json", file, "--", *argv(subject, build, way)]
    if hangs(subject):
        command = ["sh", "-c", UNTIL_REPORTED, "sh", file, subject.rule, *command]
    process = rxe_lab.guest.run(command, status=128 + signal.SIGTERM if hangs(subject) else None)
    judge(subject, process.returncode, read_findings(file.read_text()), process)
