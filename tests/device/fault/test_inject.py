"""`verbena inject`, and the faults that are events or calls, as a program sees them."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import need, need_root, wait_until
from harness.device import Stream, counters, endless_pingpong, sent, stat

TRANSPORTS = {"roce": "", "iwarp": "--transport iwarp"}
transports = pytest.mark.parametrize("options", TRANSPORTS.values(), ids=TRANSPORTS)
TWO_DEVICES = "--device address=127.0.0.1 --device address=127.0.1.1"
FLUSHED = "Work Request Flushed Error"
QP_FATAL = "event local work queue catastrophic error"
DEVICE_FATAL = "event local catastrophic error"


@pytest.fixture
def host(lo_host):
    """Without --pid, inject reaches all of a user's programs on the host."""
    lo_host.need_namespace()
    return lo_host


def inject(host, arguments, **how):
    process = host.run(f"verbena inject {arguments}", **how)
    assert not process.stdout and process.stderr.count("\n") == bool(process.returncode), process
    return process.stderr


def start_subject(host, options="", address="127.0.0.1", **how):
    program = [host.build.program("fault_subject"), address, host.free_port()]
    return host.start(host.rdma(program, options), **how)


class Subject:
    def __init__(self, host, *arguments, **how):
        self.process = start_subject(host, *arguments, **how)
        self.pid = self.process.pid
        self.client, self.server = self.process.wait_for(r"ready (\w+) (\w+)\n").groups()

    def try_calls(self):
        """How each call went. All earlier events have then been printed."""
        before = self.process.stdout.count("tried\n")
        self.process.signal(signal.SIGUSR1)
        wait_until(lambda: self.process.stdout.count("tried\n") > before, "the calls")
        return self.results()

    def end(self):
        self.process.signal(signal.SIGUSR2)
        self.process.wait()
        return self.results()

    def results(self):
        return dict(re.findall(r"^(.*?): ?(.*)$", self.process.stdout, re.M))

    def events(self):
        return re.findall(r"^event (?!communication).*", self.process.stdout, re.M)


DESTROYS = ["ibv_destroy_qp", "ibv_dereg_mr", "ibv_destroy_cq", "ibv_dealloc_pd"]


@transports
def test_the_port_goes_down_and_comes_up(host, options):
    subject = Subject(host, options)
    for spec, up in [("down", False), ("up", True), ("down", False), ("clear", True)]:
        inject(host, spec)
        assert stat(host)["ports"][0]["up"] == up
    inject(host, "down=0s+1ms")
    wait_until(lambda: len(subject.events()) == 6, "the end of the outage")
    assert subject.events() == ["event port error", "event port active"] * 3


@transports
@pytest.mark.parametrize("spelling", [str, lambda text: int(text, 16)], ids=["hex", "decimal"])
def test_one_qp_goes_into_error(host, options, spelling):
    subject, other = Subject(host, options), Subject(host, options)
    inject(host, f"--qp {spelling(subject.server)} qp-error")
    subject.end(), other.end()
    assert subject.events() == [f"{QP_FATAL} on {subject.server}"] and not other.events()
    assert subject.results()[f"completion on {subject.server}"] == FLUSHED


def test_qp_error_at_a_time_hits_the_qp_that_was_created_second(host):
    subject = Subject(host, "--fault qp-error=2s@qp:2")
    subject.process.wait_for(FLUSHED)
    assert subject.events() == [f"{QP_FATAL} on {subject.server}"]


@pytest.mark.parametrize("options", ["", "--like connectx-6"])
def test_gids_move_and_connections_go_on(host, options):
    subject = Subject(host, options)
    before = subject.try_calls()["gids"].split()
    inject(host, "gid-change")
    after = subject.try_calls()["gids"].split()
    assert subject.events() == ["event GID table change"]
    assert sorted(after) == sorted(before) and all(after[i] != before[i] for i in range(4))
    wait_until(lambda: subject.process.stdout.count(": success") == 4, "the Writes")


def test_an_index_that_the_move_has_emptied_is_explained(host):
    need("ibv_rc_pingpong")
    command = f"ibv_rc_pingpong -g 0 -p {(port := host.free_port())}"
    server = host.start(host.rdma(command, "--address 127.0.0.1 --fault gid-change=0s --explain"))
    host.wait_port(port, server)
    host.run(host.rdma(f"{command} 127.0.0.1", "--address 127.0.0.2"), status=1)
    assert "has moved the GIDs, and the main address has index 4" in server.wait(status=1).stderr


def test_the_cm_finds_a_gid_that_has_moved(host):
    subject = Subject(host, "--fault gid-change=0s")
    subject.try_calls()
    wait_until(lambda: subject.process.stdout.count(": success") == 2, "the Writes")


@transports
def test_a_fatal_device_flushes_and_lets_its_objects_be_destroyed(host, options):
    subject = Subject(host, options)
    inject(host, "fatal")
    calls = subject.try_calls()
    assert subject.events()[0] == DEVICE_FATAL
    assert (calls["ibv_reg_mr"], calls["ibv_query_device"], calls["devices"]) == ("EIO", "ok", "1")
    assert "fatal error, for good" in inject(host, "up", status=1)
    calls = subject.end()
    assert all(calls[call] == "ok" for call in DESTROYS)
    assert subject.process.stdout.count(FLUSHED) == 4


@transports
@pytest.mark.parametrize("env, destroys",
                         [({}, "EIO"), ({"RDMAV_ALLOW_DISASSOC_DESTROY": "1"}, "ok")])
def test_a_removed_device_leaves_only_ids_to_destroy(host, options, env, destroys):
    subject = Subject(host, options, env=env)
    inject(host, "remove")
    calls = subject.try_calls()
    assert subject.events() == [DEVICE_FATAL]
    for name in "listener", "client", "server":
        assert calls[name] == "RDMA_CM_EVENT_DEVICE_REMOVAL"
    for name in "ibv_reg_mr", "ibv_query_device", "ibv_get_async_event", "ibv_get_cq_event":
        assert calls[name] == "EIO"
    assert (calls["rdma_set_option"], calls["devices"], calls["sysfs"]) == ("ENXIO", "0", "ENOENT")
    calls = subject.end()
    assert [calls[call] for call in DESTROYS] == [destroys] * 4 and calls["rdma_destroy_id"] == "ok"


@transports
def test_the_peer_of_a_removed_device_is_disconnected(host, options):
    command = f"stdbuf -oL rping -a 127.0.0.1 -p {host.free_port()} -v"
    server = host.start(host.rdma(f"{command} -s", options))
    wait_until(lambda: any(end["state"].lower() == "listen" for end in stat(host)["endpoints"]),
               "the listener")
    client = host.start(host.rdma(f"{command} -c", options))
    client.wait_for("rdma-ping-1:")
    inject(host, f"--pid {client.pid} remove")
    client.wait_for("device removal")
    server.wait_for("DISCONNECT EVENT")


def test_a_wildcard_listener_turns_away_those_who_ask_for_a_removed_device(host):
    options, port = f"--transport iwarp {TWO_DEVICES}", host.free_port()
    server = host.start(host.rdma(f"rping -s -a 0.0.0.0 -p {port}", options))
    host.wait_port(port, server)
    inject(host, "--device verbena0 remove")
    client = f"rping -c -C 1 -p {port} -a"
    refused = host.run(host.rdma(f"{client} 127.0.0.1", options), status=None)
    assert "RDMA_CM_EVENT_REJECTED" in refused.output
    host.run(host.rdma(f"{client} 127.0.1.1", options))


def test_a_fault_stays_on_its_device(host):
    first, second = (Subject(host, TWO_DEVICES, f"127.0.{n}.1") for n in range(2))
    inject(host, "--device verbena1 remove")
    assert (first.try_calls()["ibv_reg_mr"], second.try_calls()["ibv_reg_mr"]) == ("ok", "EIO")
    assert not first.events() and first.results()["devices"] == "1"

    options = f"{TWO_DEVICES} --fault fail=ibv_reg_mr:2@verbena1"
    assert [Subject(host, options, f"127.0.{n}.1").try_calls()["ibv_reg_mr"]
            for n in range(2)] == ["ok", "ENOMEM"]


@transports
def test_calls_count_from_the_injection(host, options):
    subject = Subject(host, options)
    inject(host, "fail=ibv_reg_mr:2:EFAULT")
    inject(host, f"--qp {subject.server} fail=ibv_post_send:1+")
    seen = [subject.try_calls() for _ in range(3)]
    assert [calls["ibv_reg_mr"] for calls in seen] == ["ok", "EFAULT", "ok"]
    assert {(calls["client's ibv_post_send"], calls["server's ibv_post_send"])
            for calls in seen} == {("ok", "ENOMEM")}
    inject(host, "clear")
    assert subject.try_calls()["server's ibv_post_send"] == "ok"


@pytest.mark.parametrize("call", "create_event_channel create_id bind_addr listen resolve_addr "
                                 "resolve_route connect accept get_cm_event".split())
def test_a_cm_call_fails_with_the_chosen_errno(host, call):
    process = start_subject(host, f"--fault fail=rdma_{call}:1:EPERM").wait(status=1)
    assert process.stdout.endswith(f"rdma_{call}: EPERM\n")


def test_a_program_without_a_qp_takes_faults(host):
    process = host.start(host.rdma("stdbuf -oL ibv_asyncwatch"))
    process.wait_for("async event FD")
    inject(host, f"--pid {process.pid} down")
    process.wait_for("IBV_EVENT_PORT_ERR")


def test_a_stream_on_rings_takes_faults_and_returns_to_them(host):
    def links():
        return {qp["link"] for qp in stat(host)["qps"]}

    def goes_on():
        before = sent(client)
        wait_until(lambda: sent(client) > before, "more messages")

    stream = Stream(host)
    client = stream.client()
    goes_on()
    on_rings = links()
    inject(host, "loss=1%,ecn=1%,reorder=1%")
    wait_until(lambda: min(map(counters(host).get, ["retransmitted_packets", "cnps_received"])),
               "resends and CNPs")
    assert links() != on_rings
    inject(host, "clear")
    wait_until(lambda: links() == on_rings, "the rings")
    inject(host, f"--pid {stream.server.pid} down=0s+20ms")
    goes_on()
    client.signal(signal.SIGUSR1)
    client.wait()
    wait_until(stream.verified, "the server's check")


@pytest.mark.parametrize("side", [0, 1])
def test_a_port_that_is_down_stops_rings_both_ways(host, side):
    ends = endless_pingpong(host, "", "-g 0")
    wait_until(lambda: stat(host)["qps"] and counters(host)["rx_packets"] > 100, "traffic")
    inject(host, f"--pid {ends[side].pid} down")
    wait_until(lambda: any("retry counter exceeded" in end.stderr for end in ends), "the failure")


def test_iwarp_takes_the_nth_fpdu_and_refuses_what_tcp_hides(host):
    subject = Subject(host, TRANSPORTS["iwarp"])
    for spec in "drop=1", "ecn=1%", "gid-change", "corrupt=ack:1":
        assert re.match(rf"verbena: process {subject.pid}: '{spec}': .*iWARP",
                        inject(host, spec, status=1))
    inject(host, "corrupt=packet:1")
    subject.try_calls()
    wait_until(lambda: counters(host)["icrc_errors"] == 1, "the CRC error")


def test_in_a_cluster_it_reaches_the_host_that_it_runs_on(host):
    script = """verbena on host2 stdbuf -oL ibv_asyncwatch >events &
        until grep -q FD events; do sleep 0.01; done
        verbena inject down
        verbena on host2 verbena inject down
        until grep PORT_ERR events; do sleep 0.01; done"""
    process = host.run(["verbena", "cluster", "--", "sh", "-c", script])
    assert "no program of yours on this host" in process.stderr and "PORT_ERR" in process.stdout


def test_each_mistake_gets_one_line(host):
    assert "no program of yours" in inject(host, "down", status=1)
    subject, plain = Subject(host), host.start("sleep 600")
    for arguments, status, line in [
        ("", 2, "no fault is named"),
        ("drop=akc:2", 2, "'drop=akc:2': no such kind of packet"),
        ("--qp 5 down", 2, "cannot be limited"),
        ("--qp five qp-error", 2, "'five' is not a QP number"),
        ("--pid -1 down", 2, "'-1' is not a process id"),
        ("--device mlx5_9 down", 1, "no program has a device mlx5_9; there is verbena0"),
        ("down@mlx5_9", 1, "no program has a device mlx5_9"),
        (f"--pid {subject.pid} --qp 77 qp-error", 1, f"process {subject.pid} has no QP 0x00004d"),
        ("--pid 2147483647 down", 1, "there is no process 2147483647"),
    ]:
        assert line in inject(host, arguments, status=status)
    wait_until(lambda: Path(f"/proc/{plain.pid}/comm").read_text() == "sleep\n", "sleep")
    assert "has no Verbena device open" in inject(host, f"--pid {plain.pid} down", status=1)
    assert "no device mlx5_9" in host.run(host.rdma("true", "--fault down=1s@mlx5_9"),
                                          status=2).stderr
    subject.end()
    assert not subject.events()


def test_a_stopped_program_is_named_and_gets_nothing(host):
    subject = Subject(host)
    subject.process.signal(signal.SIGSTOP)
    os.waitid(os.P_PID, subject.pid, os.WSTOPPED | os.WNOWAIT)
    assert f"process {subject.pid} is stopped" in inject(host, "fatal", status=1)
    subject.process.signal(signal.SIGCONT)
    inject(host, "gid-change")
    subject.end()
    assert subject.events() == ["event GID table change"]


# It skips the command's own check of whose program it is.
RAW_REQUEST = """
import re, socket, struct
for name in set(re.findall(r"@(verbena-inject-\\w+)", open("/proc/net/unix").read())):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect("\\0" + name)
        try:
            connection.send(struct.pack("II64s1024s", 1, 0, b"", b"down"))
            print("answered" if connection.recv(1024) else "closed")
        except ConnectionError:
            print("closed")
"""


def test_only_root_reaches_another_users_program(host):
    need_root("to be two users")
    roots = Subject(host, root=True)
    assert "belongs to another user" in inject(host, f"--pid {roots.pid} down", status=1)
    assert "no program of yours" in inject(host, "down", status=1)
    assert host.run(["python3", "-c", RAW_REQUEST]).stdout == "closed\n"
    roots.end()
    ours = Subject(host)
    assert host.run(["python3", "-c", RAW_REQUEST]).stdout == "answered\n"
    inject(host, "up", root=True)
    ours.end()
    assert not roots.events() and ours.events() == ["event port error", "event port active"]
