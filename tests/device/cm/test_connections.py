"""Connecting, refusing and disconnecting, with the kernel's events and errors."""

import errno
import signal

import pytest

from harness.cm import (ACK_TIMEOUT, SYNCHRONOUS, TOS, TRANSPORTS, UDP, Shell, connect, converse,
                        pattern)
from harness.device import counters

RTR, RTS = 2, 3
NO_SERVICE, CONSUMER, TIMEOUT = 8, 28, 4


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def server(lo_host, transport):
    return Shell(lo_host, f"--transport {transport} --explain")


@pytest.fixture
def client(lo_host, transport):
    return Shell(lo_host, f"--transport {transport} --explain")


@pytest.fixture
def port(server):
    return server.listener("127.0.0.1")[1]


roce_only = pytest.mark.parametrize("transport", ["roce"])


def test_private_data_and_depths_cross(server, client, port, transport):
    sizes = (56, 196) if transport == "roce" else (255, 255)
    active = client.routed("127.0.0.1", port)
    client.connect(active, sizes[0], 3, 5)
    request = server.expect("CONNECT_REQUEST")
    assert request["private"] == pattern(sizes[0])
    assert (request["responder_resources"], request["initiator_depth"]) == (5, 3)
    passive = request["id"]
    server.qp(passive)
    server.accept(passive, sizes[1], 4, 2)
    answer = client.expect("ESTABLISHED")
    assert answer["private"] == pattern(sizes[1])
    assert (answer["responder_resources"], answer["initiator_depth"]) == (2, 4)
    server.expect("ESTABLISHED")
    ours, theirs = client.info(active), server.info(passive)
    assert (ours["state"], ours["max_rd_atomic"]) == (RTS, 4)
    assert (theirs["state"], theirs["max_rd_atomic"], theirs["max_dest_rd_atomic"]) == (RTS, 2, 4)
    assert (ours["local"], ours["peer"]) == (theirs["peer"], theirs["local"])
    converse(server, passive, client, active)
    assert server.process.stderr + client.process.stderr == ""


@pytest.mark.parametrize("first", ["client", "server", "both"])
def test_each_side_hears_of_a_disconnect_once(server, client, port, first):
    passive, active = connect(server, client, "127.0.0.1", port)
    ends = [(server, passive), (client, active)]
    for name, (shell, made) in zip(["server", "client"], ends):
        if first in (name, "both"):
            shell.tell("disconnect", made)
    for shell, made in ends:
        assert shell.expect("DISCONNECTED")["id"] == made
        shell.disconnect(made)
        assert shell.receive(made)["status"] == 5  # flushed
    for shell, made in ends:
        shell.destroy(made)
        assert shell.error("event", 0, 0) == "EAGAIN"
        assert shell.answer()["readable"] == 0


@roce_only
def test_time_wait_ends_with_an_event(server, client, port):
    client.disconnect(connect(server, client, "127.0.0.1", port)[1])
    for shell in server, client:
        shell.expect("DISCONNECTED")
        shell.expect("TIMEWAIT_EXIT")


@pytest.mark.parametrize("then", ["nothing", "receive", "disconnect", "destroy"])
def test_a_disconnect_behind_an_unpolled_completion(server, client, port, then):
    passive, active = connect(server, client, "127.0.0.1", port)
    client.send(active, "last")
    client.disconnect(active)
    client.expect("DISCONNECTED")
    if then != "nothing":
        assert server.error(then, passive) is None
    if then == "destroy":
        assert server.readable(0, 150)["readable"] == 0
    else:
        server.expect("DISCONNECTED")


def test_destroying_an_id_disconnects(server, client, port):
    client.destroy(connect(server, client, "127.0.0.1", port)[1])
    server.expect("DISCONNECTED")


@pytest.mark.parametrize("victim", ["client", "server"])
def test_a_killed_peer_disconnects(server, client, port, victim):
    connect(server, client, "127.0.0.1", port)
    dead, alive = (client, server) if victim == "client" else (server, client)
    dead.process.signal(signal.SIGKILL)
    alive.expect("DISCONNECTED")


def test_a_peer_killed_on_another_host_disconnects(two_hosts, transport):
    server, client = (Shell(host, f"--transport {transport}") for host in two_hosts)
    connect(server, client, server.host.address, server.listener("0.0.0.0")[1])
    server.process.signal(signal.SIGKILL)
    client.expect("DISCONNECTED")


def test_a_rejection_carries_private_data(server, client, port, transport):
    client.connect(client.routed("127.0.0.1", port))
    server.reject(server.request(), 20)
    if transport == "roce":
        assert client.expect("REJECTED", CONSUMER)["private"] == pattern(20, 148)
    else:
        assert client.expect("REJECTED", -errno.ECONNRESET)["private"] == pattern(20)
    client.explained(f"peer 127.0.0.1:{port}", "reject")


def test_no_listener(client, transport, lo_host):
    port = lo_host.free_port()
    client.connect(client.routed("127.0.0.1", port))
    client.expect("REJECTED", NO_SERVICE if transport == "roce" else -errno.ECONNREFUSED)
    client.explained(f"peer 127.0.0.1:{port}", "listen")


def test_destroying_a_listener_refuses_its_unread_requests(server, client):
    listener, port = server.listener("127.0.0.1")
    client.connect(client.routed("127.0.0.1", port))
    assert server.readable(0, 100_000)["readable"]
    server.destroy(listener)
    assert server.readable(0, 0)["readable"] == 0
    assert client.event(0, 100_000)["event"] == "REJECTED"


def test_a_connection_outlives_its_listener(server, client):
    listener, port = server.listener("127.0.0.1")
    passive, active = connect(server, client, "127.0.0.1", port)
    server.destroy(listener)
    converse(server, passive, client, active)


def test_an_id_that_is_bound_and_never_listens_is_no_listener(server, client, transport):
    made = server.new()
    server.bind(made, "127.0.0.1", 0)
    client.connect(client.routed("127.0.0.1", server.info(made)["src_port"]))
    client.expect("REJECTED", NO_SERVICE if transport == "roce" else -errno.ECONNREFUSED)


def test_a_server_may_be_between_two_listeners(server, client):
    listener, port = server.listener("127.0.0.1")
    connect(server, client, "127.0.0.1", port)
    server.destroy(listener)
    again = client.routed("127.0.0.1", port)
    listener = server.new()
    server.bind(listener, "127.0.0.1", port)
    client.connect(again)
    server.listen(listener, 1)
    server.accept(server.request())
    client.expect("ESTABLISHED")


def test_a_server_that_dies_before_it_answers_refuses(server, client, port):
    client.connect(client.routed("127.0.0.1", port))
    server.request()
    server.process.signal(signal.SIGKILL)
    assert client.event(0, 100_000)["event"] == "REJECTED"


@roce_only
@pytest.mark.parametrize("how", ["destroy", "kill"])
def test_a_client_that_leaves_early_ends_the_request(server, client, port, how):
    active = client.routed("127.0.0.1", port)
    client.connect(active)
    passive = server.request()
    if how == "destroy":
        client.destroy(active)
    else:
        client.process.signal(signal.SIGKILL)
    server.process.wait_for(f"rejected with reason {TIMEOUT}")
    assert server.error("accept", passive) == "EINVAL"


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_a_host_that_is_not_there(veth_host, transport, ipv6):
    client = Shell(veth_host, f"--transport {transport} --explain")
    address = "fd88::99" if ipv6 else "10.88.0.99"
    client.resolve(client.new(), address, 7000, 100, "-", 0)
    client.expect("ADDR_ERROR", -errno.ETIMEDOUT)
    client.explained(address, "did not answer", "100 ms")


def test_no_route(client, lo_host):
    lo_host.need_namespace()
    assert client.error("resolve", client.new(), "10.88.0.2", 7000, 100, "-", 0) == "ENETUNREACH"
    client.explained("no route to 10.88.0.2")


@pytest.mark.ci
def test_a_silent_host_and_a_backlog_that_stays_full_time_out(two_hosts):
    near, far = two_hosts
    server, client = Shell(near, "--explain"), Shell(near, "--explain")
    port = server.listener(near.address, backlog=1)[1]
    waiting, *doomed = [client.routed(address, port)
                        for address in (near.address, near.address, far.address)]
    for made in waiting, *doomed:
        client.connect(made)
    assert {client.expect("UNREACHABLE", -errno.ETIMEDOUT)["id"] for _ in doomed} == set(doomed)
    client.explained(f"peer {far.address}:{port}", "no answer")
    # An MRA has kept the first request alive meanwhile.
    server.accept(server.request())
    assert client.expect("ESTABLISHED")["id"] == waiting


def test_a_full_backlog(server, client, transport):
    port = server.listener("127.0.0.1", backlog=1)[1]
    first, second = client.routed("127.0.0.1", port), client.routed("127.0.0.1", port)
    client.connect(first)
    assert server.readable(0, 100_000)["readable"]
    client.connect(second)
    server.process.wait_for("backlog")
    if transport == "iwarp":
        assert client.expect("REJECTED", -errno.ECONNRESET)["id"] == second
    else:
        # The request comes again by itself, and fits once the first has been read.
        ports = {server.info(server.request())["peer"][1] for _ in range(2)}
        assert ports == {client.info(made)["src_port"] for made in (first, second)}


@roce_only
def test_oversized_private_data(server, client, port):
    active = client.routed("127.0.0.1", port)
    assert client.error("connect", active, 57) == "EINVAL"
    client.explained("57 bytes", "56")
    client.connect(active, 56)
    passive = server.request()
    assert server.error("reject", passive, 149) == "EINVAL"
    assert server.error("accept", passive, 197) == "EINVAL"
    server.explained("197 bytes", "196")
    client.expect("REJECTED", CONSUMER)


def test_calls_out_of_order_are_refused_with_the_reason(client):
    made = client.new()
    client.bind(made, "127.0.0.1", 0)
    for command, needs in [("route", "a resolved address"),
                           ("disconnect", "begun to connect"),
                           ("reject", "a request"), ("establish", "CONNECT_RESPONSE")]:
        assert client.error(command, made) == "EINVAL"
        client.explained(needs, "is bound")
    assert client.error("bind", made, "127.0.0.1", 0) == "EINVAL"
    assert client.error("resolve", made, "::1", 1, 100, "-", 0) == "EINVAL"
    assert client.error("connect", made) == "EINVAL"
    client.explained("rdma_connect needs", "is bound")
    client.listen(made, 1)
    assert client.error("listen", made, 1) == "EINVAL"


@roce_only
def test_a_program_that_manages_its_own_qp(server, client, port):
    active = client.routed("127.0.0.1", port, qp=False)
    assert client.error("attributes", active, RTR) == "EINVAL"
    client.connect(active, 0, 1, 1, 0x123456)
    request = server.expect("CONNECT_REQUEST")
    passive = request["id"]
    assert request["qp"] == server.attributes(passive, RTR)["dest_qp"] == 0x123456
    server.accept(passive, 0, 1, 1, 0x654321)
    assert client.expect("CONNECT_RESPONSE")["qp"] == 0x654321
    assert client.attributes(active, RTS)["sq_psn"] == server.attributes(passive, RTR)["rq_psn"]
    assert server.attributes(passive, RTS)["sq_psn"] == client.attributes(active, RTR)["rq_psn"]
    # Data that overtakes the RTU lets the passive side go on without it.
    server.notify(passive)
    server.expect("ESTABLISHED")
    client.establish(active)
    assert server.error("notify", passive) == "EISCONN"
    client.disconnect(active)
    server.expect("DISCONNECTED")


@roce_only
def test_options_reach_both_qps(server, client, port):
    made = client.new()
    client.option(made, TOS, 0x68, 1)
    client.option(made, ACK_TIMEOUT, 12, 1)
    assert client.error("option", made, TOS, 1, 4) == "EINVAL"
    assert client.error("option", made, 9, 1, 4) == "ENOSYS"
    passive, active = connect(server, client, "127.0.0.1", port, made)
    for info in server.info(passive), client.info(active):
        assert (info["traffic_class"], info["timeout"], info["retry_cnt"]) == (0x68, 12, 6)


def test_migration_takes_unread_events_along(server, client):
    listener, port = server.listener("127.0.0.1")
    other = server.channel()["channel"]
    client.connect(client.routed("127.0.0.1", port))
    assert server.readable(0, 100_000)["readable"]
    server.migrate(listener, other)
    assert server.readable(0, 0)["readable"] == 0
    passive = server.expect("CONNECT_REQUEST", channel=other)["id"]
    server.qp(passive)
    server.migrate(passive, 0)
    server.accept(passive)
    client.expect("ESTABLISHED")
    server.expect("ESTABLISHED")


def test_a_synchronous_id_reports_failure_as_errno(client, lo_host):
    made = client.new(channel=SYNCHRONOUS)
    client.resolve(made, "127.0.0.1", lo_host.free_port(), 1000, "-", 0)
    client.route(made)
    client.qp(made)
    assert client.error("connect", made) == "ECONNREFUSED"


def test_closing_a_channel_ends_its_ids(server, client, port):
    connect(server, client, "127.0.0.1", port)
    server.close(0)
    client.expect("DISCONNECTED")
    client.bind(client.new(), "127.0.0.1", port)


def test_a_wildcard_listener_answers_from_the_address_that_was_asked(two_hosts, transport):
    two_hosts[0].admin("ip addr add 10.88.0.101/24 dev eth0;"
                       "ip addr add fd88::101/64 dev eth0 nodad")
    server, client = (Shell(host, f"--transport {transport}") for host in two_hosts)
    listener, port = server.listener("::")
    assert server.info(listener)["device"] == 0
    for address in "10.88.0.1", "10.88.0.101", "fd88::1", "fd88::101":
        passive, _ = connect(server, client, address, port)
        assert server.info(passive)["local"] == [address, port]


def test_a_listener_on_one_address_does_not_answer_another(veth_host, transport):
    server, client = (Shell(veth_host, f"--transport {transport}") for _ in range(2))
    port = server.listener(veth_host.address)[1]
    client.connect(client.routed("127.0.0.1", port))
    assert client.event(0, 100_000)["event"] == "REJECTED"


@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.2"])
def test_other_names_of_this_host(server, client, lo_host, address):
    lo_host.need_namespace()
    connect(server, client, address, server.listener("0.0.0.0")[1])


def test_the_smaller_mtu_wins(network):
    server, client = Shell(network.host(1500)), Shell(network.host(9000))
    passive, active = connect(server, client, server.host.address, server.listener("0.0.0.0")[1])
    assert server.info(passive)["mtu"] == client.info(active)["mtu"] == 1024


@roce_only
def test_datagram_service(server, client):
    port = server.listener("127.0.0.1", space=UDP)[1]
    active = client.routed("127.0.0.1", port, space=UDP)
    assert client.error("connect", active, 181) == "EINVAL"
    client.connect(active, 180)
    request = server.expect("CONNECT_REQUEST")
    assert request["private"] == pattern(180)
    number = server.qp(request["id"])["qp"]
    server.accept(request["id"], 136)
    answer = client.expect("ESTABLISHED")
    assert (answer["qp"], answer["qkey"], answer["private"]) == (number, 0x01234567, pattern(136))
    client.send(active, "hello")
    assert server.receive(request["id"])["text"] == "hello"

    client.connect(client.routed("127.0.0.1", port, space=UDP))
    server.reject(server.request(), 0)
    client.expect("UNREACHABLE", 2)
    client.connect(client.routed("127.0.0.1", client.host.free_port(), space=UDP))
    client.expect("UNREACHABLE", 1)


def test_multicast(veth_host):
    member, sender = Shell(veth_host), Shell(veth_host, "--explain")
    ids = []
    for shell in member, sender:
        ids.append(shell.new(UDP))
        assert shell.error("join", ids[-1], "239.1.2.3", 0) == "EINVAL"
        shell.bind(ids[-1], veth_host.address, 0)
        shell.qp(ids[-1])
        assert shell.error("join", ids[-1], "10.88.0.7", 0) == "EINVAL"
        shell.join(ids[-1], "239.1.2.3", 0)
        assert shell.expect("MULTICAST_JOIN")["qp"] == 0xffffff
    sender.explained("10.88.0.7 is not a multicast address")
    sender.send(ids[1], "all")
    assert member.receive(ids[0])["text"] == "all"
    member.leave(ids[0], "239.1.2.3", 0)
    member.join(ids[0], "239.1.2.4", 0)
    member.destroy(ids[0])
    assert member.readable(0, 0)["readable"] == 0


@pytest.mark.parametrize("transport", ["iwarp"])
def test_iwarp_refuses_datagrams(client):
    assert client.error("listen", client.new(UDP), 1) == "ENOTSUP"
    client.explained("iWARP has only reliable connections")


@pytest.mark.parametrize("case", ["interrupted", "restarted", "cancelled", "many_waiters", "forked",
                                  "childless", "closed_after_disconnect", "closed_and_signalled"])
def test_signals_threads_and_fork(lo_host, build, transport, case):
    lo_host.run(lo_host.rdma([build.program("cm_blocking"), case, "127.0.0.1"],
                             f"--transport {transport}"))


@pytest.mark.parametrize("case", ["closed_after_disconnect", "closed_and_signalled"])
def test_strict_closes_a_channel_in_the_same_way(lo_host, build, case):
    lo_host.run(lo_host.rdma([build.program("cm_blocking"), case, "127.0.0.1"], "--strict"))


@pytest.mark.parametrize("options", ["", "--strict"])
@pytest.mark.parametrize("polled", [True, False])
def test_only_an_unpolled_completion_defers_a_disconnect(lo_host, transport, options, polled):
    server, client = (Shell(lo_host, f"--transport {transport} {options}") for _ in range(2))
    passive, active = connect(server, client, "127.0.0.1", server.listener("127.0.0.1")[1])
    client.send(active, "last")
    if polled:
        server.receive(passive)
    before = counters(lo_host)["differences_hidden"]
    client.disconnect(active)
    client.expect("DISCONNECTED")
    server.expect("DISCONNECTED")
    assert (counters(lo_host)["differences_hidden"] > before) != polled
