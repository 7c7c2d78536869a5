"""RC between two hosts whose firewalls drop 3 % of the packets that arrive."""

import re

import pytest

from harness import need
from harness.device import Ends

RULES = """table inet loss { chain input { type filter hook input priority 0;
    udp dport 4791 numgen random mod 100 < 3 counter drop; }; }"""


@pytest.fixture(params=["packets", pytest.param("batches", marks=pytest.mark.ci)])
def lossy(request, two_hosts):
    """A veth hands over a batch in one piece, to be dropped whole, unless it must cut it up."""
    need("nft")
    for host in two_hosts:
        host.admin(f"nft '{RULES}'")
        if request.param == "packets":
            host.admin("ip link set eth0 gso_max_segs 1")
    yield Ends(*two_hosts)
    rules = "".join(host.admin("nft list ruleset").stdout for host in two_hosts)
    assert sum(map(int, re.findall(r"counter packets (\d+)", rules))) > 0


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_every_byte_arrives(lossy, build, ipv6):
    lossy.ipv6 = ipv6
    lossy.transfer(build, "rc")


@pytest.mark.parametrize("kind", ["rc", "srq"])
def test_pingpong(lossy, kind):
    lossy.pingpong(kind, "-n 500 -g 1")


@pytest.mark.ci
@pytest.mark.parametrize("tool", ["ib_send_bw", "ib_write_bw", "ib_read_bw"])
def test_bandwidth(lossy, tool):
    lossy.perftest(tool, "-n 400")


@pytest.mark.ci
@pytest.mark.parametrize("tool", ["ib_atomic_lat", "ib_write_lat"])
def test_latency(lossy, tool):
    lossy.perftest(tool, "-n 500")
