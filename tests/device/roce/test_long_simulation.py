"""The seeded simulation of RC, over far more schedules than its unit test runs."""

import subprocess

import pytest


@pytest.mark.slow
def test_two_hundred_thousand_more_schedules(build):
    program = build.tree / "tests/device/roce/test_roce_simulation"
    subprocess.run([program, "200000", "1000000"], check=True, timeout=1200)
