"""Many connections, one after another and at once."""

import re

import pytest

from harness import pair
from harness.cm import TRANSPORTS


def churn(host, transport, rounds, width):
    """Returns each side's (descriptors, KiB) when warm and at the end."""
    port = host.free_port()
    server, client = (
        ["prlimit", "--nofile=1024", *host.rdma(
            [host.build.program("cm_churn"), side, host.address, port, rounds, width],
            f"--transport {transport}")]
        for side in ("server", "client"))
    return [[(int(count), int(size))
             for count, size in re.findall(r"(\d+) descriptors (\d+) KiB", process.stdout)]
            for process in pair(host, server, host, client, ready="listening", timeout=600)]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("cycles", [300, pytest.param(10_000, marks=pytest.mark.ci)])
def test_cycles_leave_memory_and_descriptors_flat(host, transport, cycles):
    for warm, end in churn(host, transport, cycles, 1):
        # A connection or two may be on their way in or out at either moment.
        assert end[0] <= warm[0] + 8
        assert end[1] <= warm[1] + 1024


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_500_connections_at_once(host, transport):
    assert [len(side) for side in churn(host, transport, 2, 500)] == [2, 2]
