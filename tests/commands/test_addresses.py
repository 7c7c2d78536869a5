"""Which addresses the device takes from its host."""

import re

import pytest

from harness import need

SECOND_LINK = """
ip link add eth1 mtu 9000 type veth peer name eth2 mtu 9000
ip addr add 192.0.2.1/24 dev eth1
ip addr add 192.0.2.2/24 dev eth1 label eth1:b
ip link set eth1 up
ip link set eth2 up
"""


def devinfo(host, options=""):
    need("ibv_devinfo")
    text = host.run(host.rdma("ibv_devinfo -v", options)).stdout
    gids = [gid.removeprefix("::ffff:") for gid in re.findall(r"GID\[.*\]:\s+(\S+),", text)]
    return gids, int(re.search(r"active_mtu:\s+(\d+)", text)[1]), re.search(r"node_guid.*", text)[0]


def test_the_main_address_comes_four_times_and_the_others_follow(veth_host):
    veth_host.admin(SECOND_LINK)
    gids, mtu, _ = devinfo(veth_host)
    assert gids == ["10.88.0.1"] * 4 + ["192.0.2.1", "192.0.2.2", "fd88::1", "127.0.0.1", "::1"]
    assert mtu == 1024


@pytest.mark.parametrize("change, main, mtu", [
    ("ip route replace default dev eth1", "192.0.2.1", 4096),
    ("ip route replace default dev eth1 src 192.0.2.2", "192.0.2.2", 4096),
    ("ip route add default dev eth1 metric 5", "10.88.0.1", 1024),
    ("ip addr add 198.51.100.1/24 dev eth1; ip route replace default via 198.51.100.254",
     "198.51.100.1", 4096),
    ("ip addr add 169.254.7.7/16 scope link dev eth1; ip route del default; "
     "ip route add default nexthop via 192.0.2.253 nexthop via 192.0.2.254", "192.0.2.1", 4096),
    ("ip addr add 198.51.100.1/32 dev lo; ip route replace default dev eth0 src 198.51.100.1",
     "198.51.100.1", 1024),
    ("ip link set eth0 down", "192.0.2.1", 4096),
    ("ip link del eth1; ip -4 addr flush dev eth0; ip -6 route add default dev eth0",
     "fd88::1", 1024),
    ("ip link del eth1; ip link set eth0 down", "127.0.0.1", 4096),
])
def test_the_main_address_follows_the_default_route(veth_host, change, main, mtu):
    veth_host.admin(SECOND_LINK + change)
    gids, active_mtu, _ = devinfo(veth_host)
    assert (gids[:4], active_mtu) == ([main] * 4, mtu)


@pytest.mark.parametrize("address", ["fd88::1", "127.0.0.9"])
def test_one_address_hides_the_others(veth_host, address):
    assert devinfo(veth_host, f"--address {address}")[0] == [address] * 4


def test_an_address_whose_label_is_not_an_interfaces_name(veth_host):
    veth_host.admin(SECOND_LINK + "ip addr add 192.0.2.3/24 dev eth1 label eth1vip")
    assert devinfo(veth_host, "--address 192.0.2.3")[:2] == (["192.0.2.3"] * 4, 4096)


def test_a_guid_is_its_hosts_alone(two_hosts):
    first, second = two_hosts
    assert devinfo(first)[2] == devinfo(first, "--address 127.0.0.1")[2] != devinfo(second)[2]
