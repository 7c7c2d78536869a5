"""The layer's snapshot, on the kernel's Soft-RoCE, where nobody can see what a CQ holds."""

import json
import shlex

import pytest

from staging import HANGS, HEALTHY, check_verdict, stage

pytestmark = pytest.mark.ci

QUICK = ["never_armed", "no_receive", "retries_ran_out"]
ALL = {**HANGS, **HEALTHY}


def script(build, address, name, port):
    def traced(end, steps):
        words = stage(build, end, steps.replace("7471", str(port)), address)
        return shlex.join(map(str, [build.verbena, "trace", "--", *words]))

    return f"""cd $(mktemp -d)
        {traced("b", ALL[name].b)} & b=$!
        {traced("a", ALL[name].a)} & a=$!
        for try in $(seq 400); do test -e a.staged && break; sleep 0.2; done
        {build.verbena} why $a --json >json
        kill -KILL $a; kill $b; wait; cat json"""


@pytest.mark.parametrize("name", [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ALL])
def test_on_rxe(rxe_lab, build, name):
    guest = rxe_lab.guest
    run = guest.run(["sh", "-c", script(build, guest.address, name, guest.free_port())])
    assert "staged" in run.stdout, run
    report = json.loads(run.stdout.splitlines()[-1])
    assert report["processes"][0]["seen_by"] == "layer"
    assert all(cq["completions"] is None for cq in report["cqs"])
    check_verdict(name, report, ALL[name])
