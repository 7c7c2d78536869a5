"""The port space: an id's port is an ordinary port of the host."""

import signal
from socket import SOCK_DGRAM, SOCK_STREAM

import pytest

from harness.cm import AFONLY, REUSEADDR, TCP, UDP, Shell, connect

SEPARATE = "--port-space separate"
unified = pytest.mark.parametrize("options", ["--transport roce", "--transport iwarp"])
every_way = pytest.mark.parametrize("options", ["--transport roce", "--transport iwarp", SEPARATE])
each_space = pytest.mark.parametrize("space, kind", [(TCP, SOCK_STREAM), (UDP, SOCK_DGRAM)],
                                     ids=["tcp", "udp"])
HERE = "127.0.0.1"


@pytest.fixture
def port(lo_host):
    return lo_host.free_port()


@pytest.fixture
def other(lo_host):
    """Another process, for its sockets."""
    return Shell(lo_host)


@every_way
@pytest.mark.parametrize("bound", ["address", "wildcard", "none"])
def test_the_server_sees_the_clients_port(lo_host, options, port, bound):
    server, client = Shell(lo_host, options), Shell(lo_host, options)
    made = client.new()
    if bound != "none":
        client.bind(made, HERE if bound == "address" else "0.0.0.0", port)
    passive, active = connect(server, client, HERE, server.listener(HERE)[1], made)
    own = client.info(active)
    assert server.info(passive)["peer"] == own["local"] == [HERE, own["src_port"]]
    assert own["src_port"] == port if bound != "none" else own["src_port"] >= 1024
    assert server.error("bind", server.new(), HERE, own["src_port"]) == "EADDRINUSE"


@unified
@pytest.mark.parametrize("reuse", [0, 1])
def test_an_id_keeps_sockets_out_until_it_is_destroyed(lo_host, options, other, reuse):
    server, client = Shell(lo_host, options), Shell(lo_host, options)
    listener, port = server.listener(HERE)
    passive, active = connect(server, client, HERE, port)
    ports = port, client.info(active)["src_port"]
    for number in ports:
        assert other.error("socket", SOCK_STREAM, "0.0.0.0", number, reuse) == "EADDRINUSE"
    client.disconnect(active)
    server.expect("DISCONNECTED")
    client.expect("DISCONNECTED")
    for number in ports:
        assert other.error("socket", SOCK_STREAM, HERE, number, reuse) == "EADDRINUSE"
    server.destroy(passive)
    server.destroy(listener)
    client.destroy(active)
    for number in ports:
        other.listener(HERE, number)


@unified
@pytest.mark.parametrize("reuse, listens", [(0, False), (1, False), (1, True)])
def test_a_socket_keeps_ids_out(lo_host, options, other, port, reuse, listens):
    fd = other.socket(SOCK_STREAM, "0.0.0.0", port, reuse)["fd"]
    if listens:
        other.socket_listen(fd)
    shell = Shell(lo_host, f"{options} --explain")
    made = shell.new()
    assert shell.error("bind", made, HERE, port) == "EADDRINUSE"
    shell.explained("holds TCP port", f":{port}")
    other.socket_close(fd)
    shell.bind(made, HERE, port)


def test_a_datagram_id_holds_a_udp_port(lo_host, other, port):
    shell = Shell(lo_host)
    shell.bind(shell.new(UDP), HERE, port)
    assert other.error("socket", SOCK_DGRAM, HERE, port, 1) == "EADDRINUSE"
    other.socket(SOCK_STREAM, HERE, port, 0)


@every_way
@pytest.mark.parametrize("first", ["client", "server"])
def test_both_ports_serve_again_at_once_after_a_connection(lo_host, options, port, first):
    server, client = Shell(lo_host, options), Shell(lo_host, options)
    own = lo_host.free_port()
    for _ in range(3):
        listener, made = server.listener(HERE, port)[0], client.new()
        client.bind(made, HERE, own)
        passive, active = connect(server, client, HERE, port, made)
        client.disconnect(active) if first == "client" else server.disconnect(passive)
        for shell, made in (server, passive), (client, active):
            shell.expect("DISCONNECTED")
            shell.destroy(made)
        server.destroy(listener)


@every_way
def test_death_frees_the_port(lo_host, options, port):
    first, second = Shell(lo_host, options), Shell(lo_host, options)
    first.listener(HERE, port)
    assert second.error("bind", second.new(), "0.0.0.0", port) == "EADDRINUSE"
    first.process.signal(signal.SIGKILL)
    first.process.wait(status=-signal.SIGKILL)
    connect(second, Shell(lo_host, options), HERE, second.listener(HERE, port)[1])


@each_space
@pytest.mark.parametrize("reuse", [0, 1])
@pytest.mark.parametrize("first", ["socket", "id"])
def test_one_process_has_a_socket_and_a_listener_on_one_number(lo_host, other, port, space, kind,
                                                               first, reuse):
    server = Shell(lo_host)
    if first == "id":
        server.listener("0.0.0.0", port, space=space)
    fd = server.socket(kind, "0.0.0.0", port, reuse)["fd"]
    if first == "socket":
        server.listener("0.0.0.0", port, space=space)
    if kind == SOCK_STREAM:
        server.socket_listen(fd)
    for _ in range(8):
        sender = other.socket(kind, HERE, 0, 0)["fd"]
        other.socket_connect(sender, HERE, port)
        other.socket_send(sender)
        server.socket_take(fd)
    other.connect(other.routed(HERE, port, space=space))
    server.expect("CONNECT_REQUEST")
    for shell in other, server:
        assert shell.error("socket", kind, HERE, port, 0) == "EADDRINUSE"
        assert shell.error("bind", shell.new(space), HERE, port) == "EADDRINUSE"


def test_on_iwarp_a_process_cannot_share_with_itself(lo_host, port):
    shell = Shell(lo_host, "--transport iwarp")
    shell.listener(HERE, port)
    assert shell.error("socket", SOCK_STREAM, HERE, port, 1) == "EADDRINUSE"


def test_the_separate_space_and_sockets_ignore_each_other(lo_host, other, port):
    server = Shell(lo_host, SEPARATE)
    other.socket_listen(other.socket(SOCK_STREAM, HERE, port, 0)["fd"])
    server.listener(HERE, port)
    passive, active = connect(server, other, HERE, port)
    other.socket(SOCK_STREAM, HERE, server.listener(HERE)[1], 0)


@every_way
def test_which_addresses_clash(veth_host, options):
    first, second = Shell(veth_host, options), Shell(veth_host, options)
    only6 = ":: only"
    cases = [("0.0.0.0", HERE, True), ("0.0.0.0", "::", True), ("::", "10.88.0.1", True),
             (only6, "::1", True), (only6, "::", True), (HERE, HERE, True),
             (HERE, "10.88.0.1", False), (only6, "0.0.0.0", False), ("0.0.0.0", "::1", False)]

    def bind(shell, address, port):
        made = shell.new()
        if address == only6:
            shell.option(made, AFONLY, 1, 4)
        return shell.error("bind", made, address.split()[0], port)

    for one, another, clash in cases:
        for rival, order in (first, 1), (second, 1), (second, -1):
            port = veth_host.free_port()
            held, wanted = (one, another)[::order]
            assert bind(first, held, port) is None
            assert bind(rival, wanted, port) == ("EADDRINUSE" if clash else None), (held, wanted)


@pytest.mark.parametrize("where, attached", [("veth_host", 0), ("lo_host", 1)])
def test_loopback_attaches_the_device_only_where_it_is_the_main_address(request, where, attached):
    shell = Shell(request.getfixturevalue(where))
    assert shell.info(shell.listener(HERE)[0])["device"] == attached
    assert shell.info(shell.listener(shell.host.address)[0])["device"] == 1


@every_way
def test_afonly_may_follow_bind(lo_host, options, port):
    lo_host.need_namespace()
    server, client = Shell(lo_host, options), Shell(lo_host, options)
    made = server.new()
    server.bind(made, "::", port)
    server.option(made, AFONLY, 1, 4)
    server.listen(made, 1)
    client.connect(client.routed(HERE, port))
    assert client.event(0, 100_000)["event"] == "REJECTED"
    connect(server, client, "::1", port)


@every_way
def test_address_reuse_is_for_ids_that_do_not_listen(lo_host, options, port):
    server, shell = Shell(lo_host, options), Shell(lo_host, options)
    ids = [shell.new() for _ in range(4)]
    for made in ids[:3]:
        shell.option(made, REUSEADDR, 1, 4)
    shell.bind(ids[0], HERE, port)
    shell.bind(ids[1], HERE, port)
    assert shell.error("bind", ids[3], HERE, port) == "EADDRINUSE"
    assert shell.error("listen", ids[0], 1) == "EADDRINUSE"
    shell.destroy(ids[1])
    shell.listen(ids[0], 1)
    assert shell.error("bind", ids[2], HERE, port) == "EADDRINUSE"
    connect(shell, server, HERE, port)


@every_way
def test_addresses_and_ports_that_are_not_ours(lo_host, options):
    lo_host.admin("echo 1024 >/proc/sys/net/ipv4/ip_unprivileged_port_start")
    shell = Shell(lo_host, f"{options} --explain")
    assert shell.error("bind", shell.new(), "10.88.0.1", 0) == "EADDRNOTAVAIL"
    shell.explained("10.88.0.1 is not an address of this host")
    assert shell.error("bind", shell.new(), HERE, 1023) == "EACCES"
    shell.explained("port 1023 needs privilege")


@unified
def test_runs_with_their_own_addresses_share_a_host(veth_host, options):
    veth_host.admin("ip addr add 10.88.0.101/24 dev eth0")
    addresses = veth_host.address, "10.88.0.101"
    first, second = (Shell(veth_host, f"{options} --address {each}") for each in addresses)
    for shell in first, second:
        shell.listener("0.0.0.0", 7000)
    connect(first, second, addresses[0], 7000)
    connect(second, first, addresses[1], 7000)
    assert first.error("bind", first.new(), addresses[1], 0) == "EADDRNOTAVAIL"


def test_loopback_can_be_bound_under_any_address(veth_host):
    shell = Shell(veth_host, "--address 127.0.0.5")
    listener, port = shell.listener(HERE)
    assert shell.info(listener)["local"] == ["127.0.0.5", port]
    shell = Shell(veth_host, f"--address {veth_host.address} --explain")
    made = shell.new()
    shell.bind(made, HERE, 0)
    assert shell.info(made)["device"] == 0
    assert shell.error("listen", made, 1) == "EADDRNOTAVAIL"
    assert shell.error("resolve", made, veth_host.address, 1, 100, "-", 0) == "EADDRNOTAVAIL"
    shell.explained("rdma_listen: --address allows only 10.88.0.1, not 127.0.0.1")
