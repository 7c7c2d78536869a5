"""Connections while the host changes: its MTUs, its free ports, and peers that are stopped."""

import signal

import pytest

from harness.cm import TRANSPORTS, Shell, connect, converse

LONGEST_LIMIT_MS = 21000


def test_the_path_mtu_fits_the_route(network):
    server, client = Shell(network.host(9000)), Shell(network.host(9000))
    client.host.admin(f"ip route add {server.host.address} dev {client.host.interface} mtu 1500")
    passive, active = connect(server, client, server.host.address, server.listener("0.0.0.0")[1])
    assert server.info(passive)["mtu"] == client.info(active)["mtu"] == 1024


def test_the_path_mtu_follows_the_interface(network):
    server, client = Shell(network.host(9000)), Shell(network.host(9000))
    port = server.listener("0.0.0.0")[1]
    for link_mtu, path_mtu in ((9000, 4096), (1500, 1024), (9000, 4096)):
        server.host.admin(f"ip link set {server.host.interface} mtu {link_mtu}")
        active = connect(server, client, server.host.address, port)[1]
        assert client.info(active)["mtu"] == path_mtu


def test_iwarp_takes_ports_that_only_time_wait_holds(lo_host):
    lo_host.need_namespace()
    lo_host.admin("echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range\n"
                  "echo 40003 >/proc/sys/net/ipv4/ip_local_reserved_ports")
    server, client = Shell(lo_host, "--transport iwarp"), Shell(lo_host, "--transport iwarp")
    server.listener("127.0.0.1", 7000)
    kept = client.info(connect(server, client, "127.0.0.1", 7000)[1])["src_port"]
    for _ in range(20):
        passive, active = connect(server, client, "127.0.0.1", 7000)
        assert client.info(active)["src_port"] in set(range(40000, 40008)) - {40003, kept}
        client.disconnect(active)
        for shell, made in ((client, active), (server, passive)):
            shell.expect("DISCONNECTED")
            shell.destroy(made)


def test_an_iwarp_id_holds_its_port_while_its_peer_has_yet_to_close(lo_host):
    server, client = Shell(lo_host, "--transport iwarp"), Shell(lo_host, "--transport iwarp")
    active = connect(server, client, "127.0.0.1", server.listener("127.0.0.1")[1])[1]
    server.process.signal(signal.SIGSTOP)
    client.disconnect(active)
    port = client.info(active)["src_port"]
    assert Shell(lo_host).error("socket", 1, "127.0.0.1", port, 1) == "EADDRINUSE"


@pytest.mark.ci
def test_a_handshake_waits_for_a_stopped_peer(lo_host):
    """Each transport, stopped at each end, all within one wait."""
    pairs = []
    for transport in TRANSPORTS:
        for server_stops in (True, False):
            server, client = (Shell(lo_host, f"--transport {transport}") for _ in range(2))
            active = client.routed("127.0.0.1", server.listener("127.0.0.1")[1])
            passive = None
            if server_stops:
                server.process.signal(signal.SIGSTOP)
            client.connect(active)
            if not server_stops:
                passive = server.request()
                client.process.signal(signal.SIGSTOP)
                server.accept(passive)
            pairs.append((server, passive, client, active))
    assert pairs[0][2].error("event", 0, LONGEST_LIMIT_MS) is not None
    for server, passive, client, active in pairs:
        server.process.signal(signal.SIGCONT)
        client.process.signal(signal.SIGCONT)
        if passive is None:
            passive = server.request()
            server.accept(passive)
        client.expect("ESTABLISHED")
        server.expect("ESTABLISHED")
        converse(server, passive, client, active)
