"""The layer's snapshot, on the kernel's Soft-RoCE, where nobody can see what a CQ holds."""

import json
import shlex

import pytest

from staging import HANGS, HEALTHY, check_verdict, stage

pytestmark = pytest.mark.ci

QUICK = ["never_armed", "not_armed_under_epoll", "solicited_only", "wrong_cq", "nothing_signalled",
         "no_receive", "peer_in_init", "unacked_completion_event", "unacked_cm_event",
         "failed_write", "blocked_for_a_message", "spinning_for_a_message"]
ALL = {**HANGS, **HEALTHY}


def script(build, address, name, port):
    def traced(end, steps):
        words = stage(build, end, steps.replace("7471", str(port)), address)
        return shlex.join(map(str, [build.verbena, "trace", "--", *words]))

    return f"""(mkdir {name}; cd {name}
        {traced("b", ALL[name].b)} >b.out 2>&1 & b=$!
        {traced("a", ALL[name].a)} >a.out 2>&1 & a=$!
        until test -e a.staged || ! kill -0 $a; do sleep 0.2; done
        echo $a >pid; echo $a $b >>../pids) &"""


@pytest.mark.parametrize("names", [QUICK, pytest.param(sorted(set(ALL) - set(QUICK)),
                                                       marks=pytest.mark.slow)],
                         ids=["quick", "the_rest"])
def test_hangs_on_rxe(rxe_lab, build, names):
    guest = rxe_lab.guest
    stages = "\n".join(script(build, guest.address, name, guest.free_port()) for name in names)
    run = guest.run(["sh", "-c", f"""cd $(mktemp -d)
        {stages}
        wait
        for name in {" ".join(names)}; do
            {build.verbena} why $(cat $name/pid) --json >$name/json &
        done
        wait
        for name in {" ".join(names)}; do cat $name/json; cat $name/*.out >&2; done
        kill $(cat pids)"""])
    reports = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert len(reports) == len(names), run
    for name, report in zip(names, reports):
        assert report["processes"][0]["seen_by"] == "layer"
        assert all(cq["completions"] is None for cq in report["cqs"])
        check_verdict(name, report, ALL[name])
