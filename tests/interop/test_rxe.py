"""Against the kernel's Soft-RoCE, in both directions, over IPv4 and IPv6."""

import pytest

from harness.device import Ends

pytestmark = pytest.mark.ci


@pytest.fixture(params=["to-rxe-ipv4", "to-rxe-ipv6", "from-rxe-ipv4", "from-rxe-ipv6"])
def ends(request, rxe_lab):
    machines = [rxe_lab.guest, rxe_lab.host]
    if request.param.startswith("from"):
        machines.reverse()
    return Ends(*machines, ipv6=request.param.endswith("6"))


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_pingpong(ends, kind):
    ends.pingpong(kind, "-n 20 -g 1")


@pytest.mark.parametrize("tool", ["ib_write_bw", "ib_read_bw", "ib_atomic_bw"])
def test_perftest(ends, tool):
    # The emulated guest can stall for longer than the default timeout allows.
    assert ends.perftest(tool, "-n 20 -x 1 -u 18")[0][1] == 20


def test_every_byte(ends, build):
    ends.transfer(build)


@pytest.mark.slow
def test_every_byte_through_faults(ends, build):
    ends.options = "--fault loss=1%,dup=1%,reorder=1%,corrupt=1%,seed=1"
    ends.transfer(build, "rc")
