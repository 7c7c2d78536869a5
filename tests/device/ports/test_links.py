"""A port follows its interface."""

import json
import signal
import time

import pytest

from harness import wait_until
from harness.cm import Shell, connect, converse
from harness.device import Stream, cpu_nanoseconds, sent, stat

ALL = "10.88.0.1 fd88::1 127.0.0.1 ::1"


class Watcher:
    def __init__(self, host, options=""):
        self.host = host
        self.process = host.start(host.rdma([host.build.program("ports_watch"), 0], options))
        self.process.wait_for("START")

    def lines(self):
        return self.process.stdout.split("\n")[:-1]

    def after(self, script, line, host=None):
        """Changes the network, and waits until the watcher's last line is this one."""
        known = len(self.lines())
        (host or self.host).admin(script)
        wait_until(lambda: len(self.lines()) > known and self.lines()[-1] == line,
                   f"'{line}' from {self.process.label}")


@pytest.mark.parametrize("options", ["", "--devices 2", "--transport iwarp"])
def test_the_state_follows_the_carrier(network, options):
    host = network.host()
    watcher = Watcher(host, options)
    watcher.after("ip link set port1 down", f"PORT_ERR down 1024 {ALL}", network.switch)
    assert stat(host)["ports"][0]["up"] is False
    watcher.after("ip link set port1 up", f"PORT_ACTIVE active 1024 {ALL}", network.switch)
    assert len(watcher.lines()) == 3


def test_an_address_keeps_its_index_and_leaves_a_hole(veth_host):
    watcher = Watcher(veth_host, "--devices 2")
    start = "GID_CHANGE active 1024 "
    watcher.after("ip addr add 192.0.2.1/24 dev eth0", f"{start}{ALL} 192.0.2.1")
    watcher.after("ip addr del fd88::1/64 dev eth0", f"{start}10.88.0.1 - 127.0.0.1 ::1 192.0.2.1")
    watcher.after("ip addr del 10.88.0.1/24 dev eth0", f"{start}- - 127.0.0.1 ::1 192.0.2.1")
    watcher.after("ip addr add fd88::2/64 dev eth0 nodad",
                  f"{start}- fd88::2 127.0.0.1 ::1 192.0.2.1")
    watcher.after("ip link set eth0 mtu 700; ip addr add 10.88.0.1/24 dev eth0",
                  "GID_CHANGE active 512 10.88.0.1 - 127.0.0.1 ::1 192.0.2.1")


def test_another_interfaces_changes_are_no_event(veth_host):
    watcher = Watcher(veth_host, "--device address=10.88.0.1")
    veth_host.admin("ip link add other up type veth; ip addr add 192.0.2.1/24 dev other")
    watcher.after("ip link set eth0 down", "PORT_ERR down 1024 10.88.0.1")
    assert len(watcher.lines()) == 2


def test_stat_follows_the_mtu(veth_host):
    Watcher(veth_host)
    veth_host.admin("ip link set eth0 mtu 9000")
    wait_until(lambda: stat(veth_host)["ports"][0]["rdma_mtu_bytes"] == 4096, "the new MTU")


def test_loopback_stands_in_for_a_lost_main_address(veth_host):
    watcher = Watcher(veth_host)
    watcher.after("ip addr flush dev eth0", "GID_CHANGE active 4096 127.0.0.1 - 127.0.0.1 ::1")
    watcher.after("ip addr add 10.88.0.7/24 dev eth0",
                  "GID_CHANGE active 1024 10.88.0.7 - 127.0.0.1 ::1")


def test_watching_takes_no_cpu(veth_host):
    pids = [Watcher(veth_host, "--devices 2").process.pid]

    def stood_still():
        before = cpu_nanoseconds(pids)
        time.sleep(0.3)
        return cpu_nanoseconds(pids) == before
    wait_until(stood_still, "an idle process")


def progresses(client):
    count = sent(client)
    wait_until(lambda: sent(client) > count + 1000 or not client.running, "more messages")
    assert client.running, client


@pytest.mark.parametrize("change", ["ip link set eth0 down", "ip addr flush dev eth0",
                                    "ip link del eth0"])
def test_traffic_within_the_host_survives_on_the_default_device(veth_host, link, change):
    stream = Stream(veth_host, link)
    client = stream.client()
    progresses(client)
    veth_host.admin(change)
    progresses(client)


@pytest.mark.parametrize("mode, change", [("", "addr flush dev eth0"),
                                          ("--wire", "addr flush dev eth0"),
                                          ("--transport iwarp", "link set eth0 down")])
@pytest.mark.parametrize("end", ["disconnect", "kill"])
def test_a_connection_within_the_host_survives_and_ends_in_order(veth_host, mode, change, end):
    server, client = Shell(veth_host, mode), Shell(veth_host, mode)
    passive, active = connect(server, client, "10.88.0.1", server.listener("0.0.0.0")[1])
    veth_host.admin(f"ip {change}")
    converse(server, passive, client, active)
    if end == "kill":
        client.process.signal(signal.SIGKILL)
    else:
        client.disconnect(active)
    server.expect("DISCONNECTED")


def test_one_of_several_devices_stops_with_its_interface(veth_host):
    client = Stream(veth_host, "--devices 2").client("-t 8")
    progresses(client)
    veth_host.admin("ip link set eth0 down")
    assert "retry counter exceeded" in client.wait(status=3).output


BOND_FAILS_OVER = """
modprobe -a bonding veth
ip link set lo up
ip link add bond0 type bond mode active-backup fail_over_mac active
for n in 0 1; do
    ip link add leg$n master bond0 type veth peer name far$n
    ip link set far$n up
    ip link set leg$n up
done
ip link set bond0 up
ip addr add 192.0.2.1/24 dev bond0
answers=$(mktemp -p /run)
{
    printf '%s\\n' channel 'id 0 0x106' 'bind 0 192.0.2.1 0' 'listen 0 1'
    for _ in $(seq 600); do [ "$(wc -l <"$answers")" = 4 ] && break; sleep .1; done
    ip link set bond0 type bond active_slave leg1
    echo event 0 60000
} | "$@" >"$answers"
cat "$answers"
"""


@pytest.mark.ci
def test_a_bond_that_fails_over_to_another_mac_gives_addr_change(rxe_lab, build):
    """In a guest, whose kernel is sure to have the bonding driver."""
    shell = [build.tree / "bin/verbena", "run", "--", build.tree / "programs/cm_shell"]
    output = rxe_lab.guest.run(["unshare", "-n", "sh", "-ec", BOND_FAILS_OVER, "sh", *shell],
                               timeout=150).output
    event = json.loads(output.splitlines()[-1])
    assert (event["event"], event["id"]) == ("ADDR_CHANGE", 0), output
