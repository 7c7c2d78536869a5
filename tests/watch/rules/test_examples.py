"""Each rule's broken program gets that rule at the marked lines, and the mended one nothing."""

import pytest

from subjects import WAYS, examples, judge, matrix, run_check

TIERS = {"post_send": None, "wire": "slow", "iwarp-wr": "slow"}


@pytest.mark.parametrize("subject, way", matrix(examples(), lambda _, way: TIERS.get(way, "ci")))
def test_example(lo_host, subject, way):
    process, findings = run_check(lo_host, subject, *WAYS[way])
    judge(subject, process.returncode, findings, process)
