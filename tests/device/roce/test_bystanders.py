"""What a program's end, hosts that are down and another holder of the port do to a live QP."""

import signal
import socket

import pytest

from harness import Unavailable, need_root

ENDINGS = {"exit": 0, "exec": 0, "syscall": 0, "kill": -signal.SIGKILL}


def play(server, client, how="exit", silent=(), options=("", ""), addresses=None, prefix=(),
         client_prefix=()):
    program, port = server.build.program("roce_ending"), server.free_port()
    there, here = addresses or (server.address, client.address)
    first = server.start([*prefix, *server.rdma([program, there, there, port, how], options[0])],
                         root=bool(prefix))
    server.wait_port(port, first)
    client.run([*client_prefix,
                *client.rdma([program, here, there, port, "client", *silent], options[1])])
    if how != "stop":
        first.wait(status=ENDINGS.get(how.split("-")[0], 0))


@pytest.mark.parametrize("how", ENDINGS)
def test_a_received_send_succeeds_however_the_receiver_ends(lo_host, link, how):
    play(lo_host, lo_host, how, options=(link, link))


@pytest.mark.parametrize("how", ENDINGS)
def test_the_same_between_hosts(two_hosts, how):
    play(*two_hosts, how)


def test_the_same_when_its_container_and_broker_end_with_it(two_hosts):
    need_root("a PID namespace")
    play(*two_hosts, "syscall", prefix=["unshare", "--pid", "--mount-proc", "--kill-child"])


def test_the_same_without_the_brokers_help(lo_host, link):
    lo_host.need_namespace()
    play(lo_host, lo_host, "kill-unbrokered", options=(link, link))


@pytest.mark.parametrize("how", ["kill-unbrokered", "stop"])
def test_no_ack_to_another_host_is_delayed(two_hosts, how):
    play(*two_hosts, how)


def test_a_process_without_descriptors_can_tell_who_holds_its_peers_port(lo_host):
    play(lo_host, lo_host, "no-descriptors", addresses=("127.0.0.2", "127.0.0.3"),
         options=("--wire --address 127.0.0.2", "--wire --address 127.0.0.3"))


def test_another_user_who_takes_a_peers_names_hangs_no_qp(lo_host):
    need_root("a second user")
    lo_host.need_namespace()
    script = """if True:
        import signal, socket as s
        name = "\\0verbena-port-holder-fe-host-"
        barrier, listener = s.socket(s.AF_UNIX, s.SOCK_DGRAM), s.socket(s.AF_UNIX, s.SOCK_SEQPACKET)
        barrier.bind(name + "barrier")
        listener.bind(name + "process")
        listener.listen(100)
        print("bound", flush=True)
        signal.pause()"""
    lo_host.start(["setpriv", "--reuid=54321", "python3", "-Sc", script],
                  root=True).wait_for("bound")
    play(lo_host, lo_host, silent=["127.0.0.1"])


def test_hosts_that_are_down_do_not_fail_a_qp_to_a_live_one(two_hosts):
    play(*two_hosts, silent=[f"10.88.0.{last}" for last in range(20, 250)])


APART = ("--address 127.0.0.2", "--address 127.0.0.3")
OVERFLOW_UID = ["unshare", "--map-user=65534"]


@pytest.mark.parametrize("held, options, prefix", [
    ("0.0.0.0", ("", ""), ()),
    ("127.0.0.9", APART, ()),
    ("127.0.0.9", APART, OVERFLOW_UID),
    ("10.7.0.5", APART, ()),
])
def test_nothing_is_sent_to_another_users_port(lo_host, held, options, prefix):
    need_root("a second user")
    lo_host.admin("ip route add local 10.7.0.0/24 dev lo")
    if lo_host.run([*prefix, "true"], status=None).returncode:
        raise Unavailable("needs user namespaces")
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind((held, 4791))
        play(lo_host, lo_host, silent=["127.0.0.9", "10.7.0.5", "0.0.0.0"], options=options,
             addresses=options[0] and ("127.0.0.2", "127.0.0.3"), client_prefix=prefix)
        with pytest.raises(BlockingIOError):
            holder.recv(65536, socket.MSG_DONTWAIT)


def test_a_process_with_neither_the_port_nor_descriptors_is_told_so(lo_host):
    need_root("a second user")
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("0.0.0.0", 4791))
        command = [lo_host.build.program("verbs_peers"), "no_link"]
        assert "lacks the descriptors" in lo_host.run(lo_host.rdma(command, "--explain")).stderr
