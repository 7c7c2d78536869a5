"""rdma-core's own test suite."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

from harness import Network, Unavailable, need_module, shared

pytestmark = pytest.mark.ci
SUITE = Path("/usr/share/doc/rdma-core/tests")
RUNNER = Path(__file__).parent / "programs/pyverbs_runner.py"


def run_suite(network, options=""):
    need_module("pyverbs")
    if not (SUITE / "run_tests.py").exists():
        raise Unavailable(f"needs {SUITE}, from the package rdma-core")
    (network.dir / "tests").mkdir(mode=0o755)
    for path in SUITE.glob("*.py*"):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (network.dir / "tests" / path.name.removesuffix(".gz")).write_bytes(text)
    shutil.copyfile(RUNNER, network.dir / "run.py")
    host = network.host()
    host.run(host.rdma("/usr/bin/python3 -B run.py", options), timeout=600)
    return json.loads((network.dir / "outcomes.json").read_text())


@pytest.fixture(scope="module", params=["", pytest.param("--wire", marks=pytest.mark.slow)],
                ids=["ring", "wire"])
def outcomes(request, build):
    with Network(build) as network:
        return run_suite(network, request.param)


def test_none_fails_and_at_least_110_pass(outcomes):
    assert not outcomes["failed"], "\n".join(map("\n".join, outcomes["failed"].items()))
    assert len(outcomes["passed"]) >= 110
    assert sum(".test_rdmacm.CMTestCase." in name for name in outcomes["passed"]) == 10


def test_all_pass_that_pass_on_soft_roce(outcomes):
    wanted = re.findall(r"^(?:# )?(tests\.\S+)$", shared("lab/pyverbs-rxe-passes.txt").read_text(),
                        re.M)
    assert len(wanted) == 96 and set(wanted) - set(outcomes["passed"]) == set()


@pytest.mark.slow
@pytest.mark.watched
@pytest.mark.finds("mem_alloc.cpython-*", "mr.cpython-*")
def test_the_suite_when_watched(network):
    test_none_fails_and_at_least_110_pass(run_suite(network))
