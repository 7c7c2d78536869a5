"""What a program's end, hosts that are down and another holder of the port do to a live QP."""

import signal
import socket

import pytest

from harness import need_root

ENDINGS = {"exit": 0, "exec": 0, "syscall": 0, "kill": -signal.SIGKILL}


def play(server, client, how="exit", silent=(), options=("", ""), addresses=None, prefix=()):
    program, port = server.build.program("roce_ending"), server.free_port()
    there, here = addresses or (server.address, client.address)
    first = server.start([*prefix, *server.rdma([program, there, there, port, how], options[0])],
                         root=bool(prefix))
    server.wait_port(port, first)
    client.run(client.rdma([program, here, there, port, "client", *silent], options[1]))
    first.wait(status=ENDINGS[how])


@pytest.mark.parametrize("how", ENDINGS)
def test_a_received_send_succeeds_however_the_receiver_ends(lo_host, link, how):
    play(lo_host, lo_host, how, options=(link, link))


@pytest.mark.parametrize("how", ENDINGS)
def test_the_same_between_hosts(two_hosts, how):
    play(*two_hosts, how)


def test_the_same_when_its_container_and_broker_end_with_it(two_hosts):
    need_root("a PID namespace")
    play(*two_hosts, "syscall", prefix=["unshare", "--pid", "--mount-proc", "--kill-child"])


def test_hosts_that_are_down_do_not_fail_a_qp_to_a_live_one(two_hosts):
    play(*two_hosts, silent=[f"10.88.0.{last}" for last in range(20, 250)])


@pytest.mark.parametrize("held, options", [
    ("0.0.0.0", ("", "")),
    ("127.0.0.9", ("--address 127.0.0.2", "--address 127.0.0.3")),
])
def test_nothing_is_sent_to_another_users_port(lo_host, held, options):
    need_root("a second user")
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind((held, 4791))
        play(lo_host, lo_host, silent=["127.0.0.9"], options=options,
             addresses=options[0] and ("127.0.0.2", "127.0.0.3"))
        with pytest.raises(BlockingIOError):
            holder.recv(65536, socket.MSG_DONTWAIT)
