"""The rules that need only the layer, on the kernel's Soft-RoCE."""

import signal

import pytest

from subjects import cases, examples, judge, read_findings

# A guest's process cannot be signalled from outside, so a shell there ends one that hangs.
UNTIL_REPORTED = """
    file=$1 rule=$2; shift 2
    "$@" & check=$!
    until grep -qs "\\"$rule\\"" "$file" || ! kill -0 $check; do sleep 0.1; done
    kill -TERM $check; wait $check"""


def parameters():
    for subject in filter(lambda subject: subject.suits_rxe(), examples()):
        threads = [] if "no-threads" in subject.tags else ["--threads"]
        yield pytest.param(subject, [], id=subject.name, marks=pytest.mark.ci)
        yield pytest.param(subject, ["--wr", *threads], id=f"{subject.name}-wr",
                           marks=pytest.mark.ci if subject.broken else pytest.mark.slow)
    for subject in filter(lambda subject: subject.suits_rxe(), cases()):
        yield pytest.param(subject, [], id=subject.name,
                           marks=pytest.mark.ci if "rxe" in subject.tags else pytest.mark.slow)


@pytest.mark.parametrize("subject, flags", list(parameters()))
def test_on_rxe(rxe_lab, build, subject, flags):
    file = rxe_lab.share / f"{subject.name}{''.join(flags)}.json"
    command = [build.verbena, "check", "--json", file, "--", *subject.argv(build, flags)]
    hangs = subject.broken and "hangs" in subject.tags
    if hangs:
        command = ["sh", "-c", UNTIL_REPORTED, "sh", file, subject.rule, *command]
    process = rxe_lab.guest.run(command, status=128 + signal.SIGTERM if hangs else None)
    assert "rxe0" in process.stdout, process
    judge(subject, process.returncode, read_findings(file.read_text()), process)
