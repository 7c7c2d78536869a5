"""Programs on Verbena, as stat and export see them."""

import shutil
import signal

import pytest

from harness import need, need_root, pair, wait_until
from monitor_helpers import Exporter, hold_qps, verbena_json


def stat(host, root=False):
    return verbena_json(host, "stat", root=root)


def pids(host, root=False):
    return {row["pid"] for row in stat(host, root)["processes"]}


@pytest.mark.parametrize("options, link", [
    ("", "ring"), ("--wire", "udp"), ("--transport iwarp", "tcp")])
def test_stat_shows_the_listener_both_processes_and_their_bytes(veth_host, options, link):
    need("rping")
    host, port = veth_host, veth_host.free_port()
    rping = f"rping -a {host.address} -p {port} -S 1000 -C 10000000"
    server = host.start(host.rdma(f"{rping} -s", options))
    listener, = wait_until(lambda: [row for row in stat(host)["endpoints"]
                                    if row["state"] == "LISTEN"], "the listener")
    assert (listener["local"], listener["peer"], listener["pid"]) == (
        f"{host.address}:{port}", None, server.pid)
    client = host.start(host.rdma(f"{rping} -c", options))
    wait_until(lambda: sum(qp["rx_payload_bytes"] > 100000 for qp in stat(host)["qps"]) == 2,
               "data")

    # With the client stopped, the numbers settle.
    client.signal(signal.SIGSTOP)

    def settled():
        shown = stat(host)
        a, b = shown["qps"]
        return abs(a["tx_payload_bytes"] - b["rx_payload_bytes"]) <= 1100 and shown
    shown = wait_until(settled, "both ends to agree")
    assert {(qp["pid"], qp["command"], qp["peer"], qp["link"]) for qp in shown["qps"]} == {
        (process.pid, "rping", host.address, link) for process in (server, client)}
    assert [row["state"] for row in shown["endpoints"]].count("ESTABLISHED") == 2
    device, = shown["ports"]
    assert (device["device"], device["interface"], device["mtu_bytes"]) == (
        "verbena0", "eth0", 1500)
    assert device["tx_bytes"] > device["tx_payload_bytes"] > 200000
    assert f"{host.address}:{port}" in host.run("verbena stat").stdout

    client.stop()
    assert client.pid not in pids(host)
    server.stop()
    assert [stat(host)[key] for key in ("ports", "qps", "endpoints")] == [[], [], []]


@pytest.mark.ci
def test_root_sees_every_user_and_a_user_only_its_own(veth_host, build):
    need_root("a second user")
    nobodys = hold_qps(veth_host, build, 1)
    roots = veth_host.start(veth_host.rdma([build.program("hold_qps"), 1], "--transport iwarp"),
                            root=True)
    roots.wait_for("ready")
    assert pids(veth_host, root=True) == {nobodys.pid, roots.pid}
    assert pids(veth_host) == {nobodys.pid}
    # Without capabilities, as under the systemd unit, root has to ask the process itself.
    bare = veth_host.run("setpriv --bounding-set=-all verbena stat --json", root=True)
    assert f'"pid":{nobodys.pid},' in bare.stdout


def test_export_keeps_what_ended_between_scrapes(two_hosts):
    need("ibv_rc_pingpong")
    a, b = two_hosts
    exporter = Exporter(a, "--details")
    assert exporter.scrape().values("port_transmit_bytes_total") == []
    for run in (1, 2):
        pingpong = f"ibv_rc_pingpong -g 0 -e -s 3000 -n 50 -p {18500 + run}"
        pair(b, b.rdma(pingpong), a, a.rdma(f"{pingpong} {b.address}"), port=18500 + run)
        got = wait_until(lambda: (scrape := exporter.scrape()).sum(
            "port_receive_payload_bytes_total") >= run * 50 * 3000 and scrape, "the run's bytes")
        for name in ("port", "peer", "command"):
            assert got.values(f"{name}_transmit_payload_bytes_total") == [run * 50 * 3000]
        assert got.values("peer_receive_payload_bytes_total", peer=b.address) == [run * 50 * 3000]
        assert got.values("port_processes") == [0]


@pytest.mark.ci
def test_totals_only_rise_while_programs_come_and_go(veth_host):
    need("ibv_ud_pingpong", "ibv_rc_pingpong")
    host, exporter = veth_host, Exporter(veth_host, "--details")
    names = [f"{name}_transmit_payload_bytes_total" for name in ("port", "peer", "command")]
    seen = [[0] * 3]

    def look():
        scrape = exporter.scrape()
        seen.append([scrape.sum(name) for name in names])
        assert all(before <= now for before, now in zip(*seen[-2:]))
        return seen[-1]

    for run in range(10):
        port = host.free_port()
        command = f"ibv_{'ud' if run % 2 else 'rc'}_pingpong -g 0 -e -s 500 -n 200 -p {port}"
        server = host.start(host.rdma(command))
        host.wait_port(port, server)
        client = host.start(host.rdma(f"{command} {host.address}"))
        wait_until(lambda: look() and not client.running, "the client's end")
        client.wait()
        server.wait()
    wait_until(lambda: look() == [10 * 2 * 200 * 500] * 3, "every byte, once", 30)


def test_totals_do_not_fall_when_a_process_is_killed(two_hosts):
    need("ibv_rc_pingpong")
    a, b = two_hosts
    pingpong = "ibv_rc_pingpong -g 0 -e -n 10000000"
    b.wait_port(18515, b.start(b.rdma(pingpong)))
    client = a.start(a.rdma(f"{pingpong} {b.address}"))
    wait_until(lambda: any(qp["tx_bytes"] for qp in stat(a)["qps"]), "traffic")
    exporter = Exporter(a)
    client.stop()
    first, second = exporter.scrape(), exporter.scrape()
    for name in ("port_transmit_bytes_total", "peer_transmit_bytes_total"):
        assert first.sum(name) == second.sum(name) > 0


def test_labels_do_not_grow_with_qps_or_processes(veth_host, build):
    exporter = Exporter(veth_host)
    hold_qps(veth_host, build, 1)
    few = exporter.scrape()
    hold_qps(veth_host, build, 500)
    many = exporter.scrape()
    assert many.values("port_queue_pairs") == [501]
    assert len(many.samples) == len(few.samples)


def test_a_process_name_stays_text(veth_host, build, workdir):
    name = 'a"b\\\x1b[2J\n}\u00e9'
    shutil.copy(build.program("hold_qps"), workdir / name)
    veth_host.start(veth_host.rdma([workdir / name, 1])).wait_for("ready")
    assert stat(veth_host)["qps"][0]["command"] == name
    for command in ("stat", "top -i 0.1"):
        assert 'a"b\\\\x1b[2J\\x0a}\u00e9' in veth_host.run(f"verbena {command}").stdout
    assert Exporter(veth_host, "--details").scrape().values(
        "command_transmit_bytes_total", command=r'a\"b\\\\x1b[2J\\x0a}' + "\u00e9") == [0]


@pytest.mark.parametrize("program, peer_known", [("ibv_rc_pingpong", True),
                                                 ("ibv_ud_pingpong", False)])
def test_tracing_on_verbena_adds_operations_and_counts_no_byte_twice(two_hosts, program,
                                                                     peer_known):
    need(program)
    a, b = two_hosts
    exporter = Exporter(a, "--details")
    pingpong = f"{program} -g 0 -e -s 500"
    pair(b, b.rdma(f"{pingpong} -n 50"),
         a, a.rdma(f"verbena trace -- {pingpong} -n 50 {b.address}"), port=18515)
    got = wait_until(lambda: (scrape := exporter.scrape()).values("port_processes") == [0]
                     and scrape.sum("traced_operations_total") == 100 and scrape, "the run's end")
    for name in "port", "peer", "command":
        for direction in "transmit", "receive":
            assert got.values(f"{name}_{direction}_payload_bytes_total") == [50 * 500]
    assert got.values("peer_operations_total", peer=b.address, operation="send") == [50]
    assert got.values("traced_latency_seconds_count") == [50]

    b.wait_port(18516, b.start(b.rdma(f"{pingpong} -n 10000000 -p 18516")))
    a.start(a.rdma(f"verbena trace -- {pingpong} -n 10000000 -p 18516 {b.address}"))
    shown = wait_until(lambda: (view := stat(a)) and any(
        qp["latency"] and qp["latency"]["count"] for qp in view["qps"]) and view, "traffic")
    (qp,), (process,), (port,) = shown["qps"], shown["processes"], shown["ports"]
    assert (qp["traced"], qp["peer"]) == (True, b.address if peer_known else None)
    assert (process["traced"], process["qps"], port["processes"]) == (True, 1, 1)
    assert qp["tx_bytes"] > 0 and qp["operations"]["send"] > 0
