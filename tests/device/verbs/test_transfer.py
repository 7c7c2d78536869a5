"""Every byte of every operation, between two processes."""

import pytest

from harness import pair
from harness.device import Ends, counters
from harness.effects import Arrivals, expect_faults


def test_within_one_host(host, build, link):
    Ends(host, host, link).transfer(build)


def test_with_only_lo(lo_host, build, link):
    Ends(lo_host, lo_host, link).transfer(build, seed=2)


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_between_hosts(two_hosts, build, ipv6):
    Ends(*two_hosts, ipv6=ipv6).transfer(build, seed=3)


@pytest.mark.parametrize("mtus", [(9000, 9000), (9000, 1500), (1280, 1500)], ids=str)
def test_the_path_mtu_follows_the_interfaces(network, build, mtus):
    Ends(*map(network.host, mtus)).transfer(build, seed=4)


def test_a_clean_wire_shows_no_gap(veth_host, build):
    """Reads and Writes share batches here, and no answer may overtake another."""
    process = veth_host.start(veth_host.rdma([build.program("verbs_scale"), "idle", 600], "--wire"))
    process.wait_for("idle")
    assert counters(veth_host)["out_of_sequence"] == 0


def test_hosts_exchange_batches_by_default(two_hosts, build):
    batches = [Arrivals(host, 1500) for host in two_hosts]
    Ends(*two_hosts).transfer(build, "rc", seed=5)
    assert all(each.count() for each in batches)


def test_without_batching(two_hosts, build):
    batches = [Arrivals(host, 1500) for host in two_hosts]
    Ends(*two_hosts, "--no-batching").transfer(build, seed=5)
    assert [each.count() for each in batches] == [0, 0]


def test_where_the_interface_takes_no_batches(two_hosts, build):
    for host in two_hosts:
        host.admin("ip link set eth0 gso_max_segs 1")
    batches = [Arrivals(host, 1500) for host in two_hosts]
    Ends(*two_hosts).transfer(build, seed=6)
    assert [each.count() for each in batches] == [0, 0]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow)
                                       for n in range(2, 21))])
def test_rc_through_every_fault(host, build, seed):
    fault = f"loss=2%,dup=2%,reorder=2%,corrupt=1%,seed={seed}"
    with expect_faults(host):
        Ends(host, host, f"--fault {fault}").transfer(build, "rc", seed)


def test_a_flush_between_hosts_through_faults(two_hosts, build):
    a, b = two_hosts
    program, port = build.program("verbs_flusher"), a.free_port()
    options = "--fault dup=30%,reorder=10%,seed=1"
    for process in pair(a, a.rdma([program, a.address, port], options),
                        b, b.rdma([program, b.address, port, a.address], options),
                        ready="listening"):
        assert "flushed" in process.stdout, process
