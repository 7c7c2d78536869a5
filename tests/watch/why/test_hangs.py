"""Each staged hang gets the right first verdict, and a healthy program none."""

import os
import signal
from pathlib import Path

import pytest

from harness import need, wait_until
from staging import HANGS, HANGS_ON_THE_DEVICE, HEALTHY, Hang, ask, check_verdict, stage

ALL = {**HANGS, **HANGS_ON_THE_DEVICE, **HEALTHY}
# Each kind of finding once.
TEN = ["never_armed", "solicited_only", "wrong_cq", "queue_full", "no_receive", "peer_in_init",
       "unacked_completion_event", "left_in_init", "failed_write", "never_accepted"]


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def start(host, hang, name, options="", wrapper=()):
    """Both ends, in a folder of their own. Returns a function that gives `a` once it is staged."""
    folder = host.dir / name
    folder.mkdir()
    folder.chmod(0o777)
    b, a = (host.start(["env", "-C", folder, *host.rdma(
        [*wrapper, *stage(host.build, end, steps, host.address)], options)])
        for end, steps in (("b", hang.b), ("a", hang.a)))

    def staged():
        if hang.b.endswith(" stop"):
            pid = b.wait_for(r"staged (\d+)")[1]
            wait_until(lambda: is_stopped(pid), "the peer to stop")
            (folder / "b.stopped").touch()
        a.wait_for("staged")
        return a
    return staged


def judge_together(host, names, options="", wrapper=()):
    """`why` watches for a second, so they are asked at once. Each listener has its own port."""
    hangs = {}
    for name in names:
        port = str(host.free_port())
        hangs[name] = ALL[name]._replace(a=ALL[name].a.replace("7471", port),
                                         b=ALL[name].b.replace("7471", port))
    started = {name: start(host, hang, name, options, wrapper) for name, hang in hangs.items()}
    pids = {name: staged().pid for name, staged in started.items()}
    for name, report in zip(pids, ask(host, *pids.values())):
        check_verdict(name, report, hangs[name])


def test_under_run(lo_host, link):
    judge_together(lo_host, ALL, link)


@pytest.mark.parametrize("command", ["trace", "check"])
def test_under_the_layer_by_the_commands_pid(lo_host, command):
    names = [*TEN, "blocked_for_a_message"]
    judge_together(lo_host, names, wrapper=["verbena", command, "--"])


def test_on_iwarp(lo_host):
    judge_together(lo_host, ["never_accepted", "request_unread", "unacked_cm_event", "listening"],
                   "--transport iwarp")


def test_on_iwarp_both_ends_are_told_of_the_missing_receive(lo_host):
    where = f"{lo_host.address}:{lo_host.free_port()}"
    steps = {"b": f"listen={where} tell=go accept cm_event cm_event sleep",
             "a": f"await=go connect={where} cm_event cm_send cm_event sleep"}
    ends = [lo_host.start(lo_host.rdma(stage(lo_host.build, name, steps[name]),
                                       "--transport iwarp")) for name in steps]
    for end in ends:
        end.wait_for("staged")
    for report, advice in zip(ask(lo_host, *(end.pid for end in ends)),
                              ["before the peer sends", "there before sending"]):
        check_verdict(advice, report, Hang("no-receive", "", says=advice))


def test_a_peer_that_is_stopped_after_refusing_a_message(lo_host):
    sender = start(lo_host, ALL["no_receive"], "ends")()
    peer = ask(lo_host, sender.pid)[0]["qps"][0]["peer_pid"]
    wait_until(lambda: ask(lo_host, peer)[0]["findings"], "the refusal")
    os.kill(peer, signal.SIGSTOP)
    wait_until(lambda: is_stopped(peer), "the stop")
    check_verdict("sender", ask(lo_host, sender.pid)[0],
                  Hang("no-receive", "", says="which is stopped"))


def test_a_program_that_is_stopped_in_its_sleep(lo_host):
    names = ["never_armed", "not_armed_under_epoll", "not_armed_under_poll", "solicited_only",
             "blocked_for_a_message", "under_epoll"]
    ends = [staged() for staged in [start(lo_host, ALL[name], name) for name in names]]
    ask(lo_host, *(end.pid for end in ends))  # by its end, they have reached their waits
    for end in ends:
        end.signal(signal.SIGSTOP)
        wait_until(lambda: is_stopped(end.pid), "the stop")
    for name, report in zip(names, ask(lo_host, *(end.pid for end in ends))):
        assert report["processes"][0]["stopped"]
        check_verdict(name, report, ALL[name])


SERVERS = {
    "rping": ("rping -s -a {address} -p {port}", "rping -c -a {address} -p {port}"),
    "ib_write_bw": ("ib_write_bw -p {port} -D 60", "ib_write_bw -p {port} -D 60 {address}"),
    "ib_send_lat": ("ib_send_lat -R -e -p {port} -n 1000000",
                    "ib_send_lat -R -e -p {port} -n 1000000 {address}"),
    "ibv_rc_pingpong": ("ibv_rc_pingpong -e -g 1 -n 100000000 -p {port}",
                        "ibv_rc_pingpong -e -g 1 -n 100000000 -p {port} {address}"),
    "ibv_srq_pingpong": ("ibv_srq_pingpong -g 1 -p {port}", None),
    "ibv_ud_pingpong": ("ibv_ud_pingpong -g 1 -p {port}", None),
    "ucx_perftest": ("env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -p {port}",
                     "env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -p {port} {address} -t tag_lat "
                     "-n 100000000"),
    "fi_pingpong": ("fi_pingpong -p verbs -e msg -B {port}", None),
    "qperf": ("qperf -lp {port}", None),
    "verbena": ("verbena iser serve disk.img --iqn iqn.2026-01.example:a "
                "--listen {address}:{port}", None),
}


def await_verdict(host, process, words):
    wait_until(lambda: words in host.run(["verbena", "why", process.pid], status=None).stdout,
               f"{words!r} about {process.label}", 30)


def serve(host, name):
    if name == "verbena":
        host.run("truncate -s 1M disk.img")
    else:
        need(name)
    port = host.free_port()
    server = host.start(host.rdma(SERVERS[name][0].format(address=host.address, port=port)))
    if name in ("rping", "ib_send_lat"):
        await_verdict(host, server, "listens on")
    else:
        host.wait_port(port, server)
    return server, port


def test_idle_stock_servers_get_no_finding(host):
    servers = [serve(host, name)[0] for name in SERVERS]
    for name, report in zip(SERVERS, ask(host, *(server.pid for server in servers))):
        assert report["findings"] == [], (name, report)
        assert report["verdict"].startswith("Nothing is seen to be stuck")


@pytest.mark.ci
@pytest.mark.parametrize("name", [
    pytest.param(name, marks=() if name == "ib_write_bw" else pytest.mark.slow)
    for name in SERVERS if SERVERS[name][1]])
def test_busy_stock_programs_get_no_finding(host, name):
    server, port = serve(host, name)
    client = host.start(host.rdma(SERVERS[name][1].format(address=host.address, port=port)))
    await_verdict(host, client, "is busy")
    for report in ask(host, server.pid, client.pid):
        assert report["findings"] == [] and report["qps"], report
