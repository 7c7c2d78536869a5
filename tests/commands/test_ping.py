"""`verbena ping`: healthy pairs pass, each staged fault is named, and the server is bounded."""

import json
import signal
import socket
import struct

import pytest

from harness import need

PORT = 9792
HELLO, OPEN, ACCEPT, COUNT, HAIL = range(5)


def serve(host, *options):
    server = host.start(host.watched(["verbena", "ping", "--serve", *options]))
    server.wait_for("listening")
    return server


def ping(host, target, *options, status=0):
    return json.loads(host.run(host.watched(["verbena", "ping", target, "--json", *options]),
                               status=status).stdout)


def path_to(report, address, source=None):
    return next(path for path in report["paths"] if path["remote"]["address"] == address
                and source in (None, path["local"]["address"]))


def filter_on(host, hook, rule, family="inet"):
    need("nft")
    host.admin(f"nft 'table {family} t {{ chain {hook} {{ "
               f"type filter hook {hook} priority 0; {rule}; }}; }}'")


def add_rail(a, b, first, second):
    a.admin(f"ip link add rail up type veth peer name rail netns {b.namespace.pid}\n"
            f"ip addr add {first} dev rail")
    b.admin(f"ip addr add {second} dev rail; ip link set rail up")


@pytest.mark.watched(warnings=[])
def test_a_healthy_pair(two_hosts):
    a, b = two_hosts
    server = serve(b)
    report = ping(a, b.address)
    assert report["ok"] and {path["remote"]["address"] for path in report["paths"]} == {
        b.address, b.address6}
    for path in report["paths"]:
        assert (path["verdict"], path["dscp_there"], path["dscp_back"]) == ("ok", 26, 26)
        assert [(size["bytes"], size["sent"], size["lost"]) for size in path["sizes"]] == [
            (size, 100, 0) for size in (64, 256, 512, 1024)]
    index = path_to(report, b.address6)["local"]["gid_index"]
    assert f"GID[{index:3}]:\t\t{a.address6}," in a.run(a.rdma("ibv_devinfo -v")).stdout
    ending = a.run(a.rdma(f"verbena ping {b.address6}")).stdout.splitlines()[-2]
    assert f"NCCL_IB_GID_INDEX={index} UCX_IB_GID_INDEX={index}" in ending
    server.signal(signal.SIGTERM)
    server.wait()


@pytest.mark.parametrize("transport, kind", [("roce", "RoCEv2"), ("iwarp", "iWARP")])
@pytest.mark.watched(warnings=[])
def test_within_one_host(lo_host, transport, kind):
    options = ["--transport", transport, "--address", "127.0.0.1"]
    target = f"127.0.0.1:{lo_host.free_port()}"
    serve(lo_host, "--listen", target, *options)
    path = path_to(ping(lo_host, target, *options), "127.0.0.1")
    assert (path["type"], path["verdict"], path["sizes"][-1]["bytes"]) == (kind, "ok", 4096)


FAULTS = {
    "blocked": ("udp dport 4791 drop", "port-blocked", "port 4791 is blocked"),
    "blocked there": ("ip daddr 10.88.0.2 udp dport 4791 drop", "one-way",
                      "none gets from 10.88.0.1 to 10.88.0.2. TCP does, so UDP port 4791"),
    "blocked back": ("ip daddr 10.88.0.1 udp dport 4791 drop", "one-way",
                     "none gets from 10.88.0.2 to 10.88.0.1"),
    "rewritten": ("ip daddr 10.88.0.1 udp dport 4791 ip dscp set 8", "dscp-rewritten",
                  "from 26 to 8 on the way back"),
    "lossy": ("ip daddr 10.88.0.2 udp dport 4791 numgen inc mod 50 == 25 drop", "loss",
              "8 of 400 probes were lost on the way there, and 0 on the way back"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_filter_is_named(two_hosts, fault):
    a, b = two_hosts
    rule, verdict, cause = FAULTS[fault]
    for host in two_hosts:
        filter_on(host, "prerouting", rule)
    serve(b)
    path = path_to(ping(a, b.address, status=1), b.address)
    assert (path["verdict"], path["broken"]) == (verdict, True) and cause in path["cause"]


def test_a_small_mtu_on_the_way_is_blamed(network):
    a, b = network.host(9000), network.host(9000)
    network.switch.admin("ip link set port2 mtu 1500")
    serve(b)
    text = a.run(f"verbena ping {b.address}", status=1).stdout
    assert "1024 bytes pass and 2048 do not, so the MTU" in text.splitlines()[-1]
    assert "Use " not in text


def test_ports_of_different_mtus(network):
    a, b = network.host(9000), network.host(1500)
    serve(b)
    assert "4096 here and 1024" in path_to(ping(a, b.address, status=1), b.address)["cause"]


@pytest.mark.parametrize("side, words", [(0, "this host has no route"), (1, "server has no route")])
def test_a_missing_route_is_named(two_hosts, side, words):
    a, b = two_hosts
    two_hosts[side].admin("ip route del fd88::/64")
    serve(b)
    report = ping(a, b.address, status=1)
    path = path_to(report, b.address6)
    assert path["verdict"] == "no-route" and words in path["cause"]
    assert report["use"]["remote"]["address"] == b.address


@pytest.mark.ci
def test_rails_need_not_reach_each_other_but_each_must_work(two_hosts):
    a, b = two_hosts
    add_rail(a, b, "10.99.0.1/24", "10.99.0.2/24")
    for host in two_hosts:
        host.admin("ip addr add 172.17.0.1/16 dev lo")
        filter_on(host, "input", "ip saddr 10.99.0.0/24 ip daddr != 10.99.0.0/24 drop; "
                                 "ip saddr != 10.99.0.0/24 ip daddr 10.99.0.0/24 drop")
    serve(b)
    assert path_to(ping(a, b.address), "10.99.0.2", a.address)["verdict"] == "unreachable"
    filter_on(b, "prerouting", "iif rail udp dport 4791 drop")
    assert [(path["remote"]["address"], path["verdict"])
            for path in ping(a, b.address, status=1)["paths"] if path["broken"]] == [
        ("10.99.0.2", "port-blocked")]


def test_a_name_that_is_not_utf8_still_gives_json(lo_host):
    assert "cannot find '[\\xff'" in ping(lo_host, "[\udcff", status=1)["problem"]


def test_different_transports_are_named(two_hosts):
    a, b = two_hosts
    serve(b, "--transport", "iwarp")
    problem = ping(a, b.address, status=1)["problem"]
    assert "RoCEv2" in problem and "iWARP" in problem
    assert ping(a, b.address, "--transport", "iwarp")["use"]["remote"]["address"] == b.address


def request(control, kind, address="0.0.0.0"):
    """Returns the reply's error and count, or None if the server hangs up."""
    control.sendall(struct.pack("!10I16s8x", 0x76706e01, kind, 0, 0, 0, 0, 0x99, 0, 0, 0,
                                socket.inet_pton(socket.AF_INET6, f"::ffff:{address}")))
    reply = control.recv(64, socket.MSG_WAITALL)
    if not reply:
        return None
    error, count = struct.unpack_from("!8xI20xI", reply)
    if kind == HELLO and count:
        control.recv(112 * count, socket.MSG_WAITALL)
    return error, count


def connect(host, server):
    control = host.open_socket(socket.AF_INET, socket.SOCK_STREAM)
    control.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 60, 0))
    control.connect((server.address, PORT))
    return control


def test_the_server_sends_to_no_address_on_a_clients_word(network):
    a, b, other = network.host(), network.host(), network.host()
    filter_on(b, "output", f"ip daddr {other.address} counter; "
                           f"ip daddr {a.address} udp dport 4791 counter")
    serve(b)
    for named in (other, a):
        with connect(a, b) as control:
            assert request(control, HELLO)[0] == 0
            assert request(control, OPEN, named.address) == (0, 0)
            for _ in range(30):
                request(control, HAIL)
            assert request(control, OPEN, named.address) is None
    counts = [line.split("packets ")[1].split()[0]
              for line in b.admin("nft list ruleset").stdout.splitlines() if "counter" in line]
    assert counts == ["0", "10"]


def test_one_host_cannot_take_every_seat(network):
    a, b, other = network.host(), network.host(), network.host()
    serve(b)
    held = [connect(a, b) for _ in range(4)]
    assert [request(control, HELLO)[0] for control in held] == [0] * 4
    assert "try again later" in ping(a, b.address, status=1)["problem"]
    assert ping(other, b.address)["ok"]
    for control in held:
        control.close()


@pytest.mark.parametrize("options, status, message", [
    ("", 2, "either --serve or one HOST"),
    ("--serve 127.0.0.1", 2, "either --serve or one HOST"),
    ("127.0.0.1 --dscp 106", 2, "0 to 63"),
    ("127.0.0.1:1 --address 127.0.0.1", 1, "run 'verbena ping --serve' there"),
])
def test_mistakes_name_their_cause(lo_host, options, status, message):
    assert message in lo_host.run(f"verbena ping {options}", status=status).stderr


def both_ways(lab, build, device, *options):
    host, guest = lab.host, lab.guest
    serve(host, *options)
    guest.start([build.verbena, "ping", "--serve"]).wait_for("listening")
    to_kernel = ping(host, guest.address, *options)
    from_kernel = json.loads(guest.run([build.verbena, "ping", host.address, "--json"]).stdout)
    assert to_kernel["use"]["remote"]["device"] == from_kernel["use"]["local"]["device"] == device
    return to_kernel, from_kernel


@pytest.mark.ci
def test_to_and_from_the_kernels_rxe(rxe_lab, build):
    to_kernel, from_kernel = both_ways(rxe_lab, build, "rxe0")
    assert from_kernel["use"]["local"]["environment"]["NCCL_IB_GID_INDEX"] == "1"
    for report in (to_kernel, from_kernel):
        assert {(path["verdict"], path["dscp_there"], path["dscp_back"])
                for path in report["paths"]} == {("ok", 26, 26)}
    assert path_to(to_kernel, rxe_lab.guest.address6)["remote"]["gid_index"] == 2


@pytest.mark.slow
def test_to_and_from_the_kernels_siw(siw_lab, build):
    both_ways(siw_lab, build, "siw0", "--transport", "iwarp")
