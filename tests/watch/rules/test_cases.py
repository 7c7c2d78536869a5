"""The cases of this folder's C files: other shapes of each mistake, and legal programs."""

import pytest

from subjects import WAYS, cases, judge, matrix, run_check


def tier_of(subject, way):
    is_first = way == next(filter(subject.suits, WAYS))
    return None if is_first and "slow" not in subject.tags else "slow"


@pytest.mark.parametrize("subject, way", matrix(cases(), tier_of))
def test_case(lo_host, subject, way):
    process, findings = run_check(lo_host, subject, *WAYS[way])
    judge(subject, process.returncode, findings, process)
