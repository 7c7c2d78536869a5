"""Failures that all end in "retry counter exceeded": --explain names the cause, and so does why."""

import json
import re
import shlex
from typing import NamedTuple

import pytest

from harness import need
from harness.cluster import in_cluster
from staging import ask, stage


class Failure(NamedTuple):
    cause: str
    says: str
    b: str = "rts recv=4 sleep"
    a: str = ""  # its settings
    request: str = "send"
    then: str = ":"  # a command, once both ends are ready


def drop(host, rule):
    return (f"on {host} nft 'add table ip t;"
            " add chain ip t c { type filter hook input priority 0; };"
            f" add rule ip t c udp dport 4791 {rule} drop'")


ANYWHERE = {
    "destroyed": Failure("peer-gone", "is gone", "rts destroy_qp sleep"),
    "ended": Failure("peer-gone", "is gone", "rts tell=staged", then="wait $b"),
    "our_number_is_wrong": Failure("peer-gone", "is connected to ours; make that our dest_qp_num",
                                   a="wrong_qp=64"),
    "in_init": Failure("peer-not-ready", "in INIT, not yet in RTR", "init sleep"),
    "in_error": Failure("peer-in-error", "error state", "rts state=ERR sleep"),
    "another_qp": Failure("wrong-qp", "connected to another QP", "wrong_qp=64 rts recv sleep"),
    "another_gid": Failure("wrong-gid", "connected to another GID", "wrong_gid=9 rts recv sleep"),
    "another_psn": Failure("wrong-psn", "expects PSN 99", "wrong_psn=-1 rts recv sleep",
                           "size=1024"),
    "a_later_psn": Failure("wrong-psn", "expects PSN 5100", "wrong_psn=5000 rts recv sleep"),
    "another_type": Failure("wrong-type", "type is UC", "uc rts recv sleep"),
    "injected_down_there": Failure("peer-port-down", "peer's port is down",
                                   then="there verbena inject --pid $b down"),
    "injected_down_here": Failure("port-down", "own port is down",
                                  then="verbena inject --pid $a down"),
    "injected_loss": Failure("packets-lost", "injected", then="verbena inject --pid $a loss=100%"),
}
LARGE = "mtu=5 size=4096"
WIDE = f"{LARGE} rts recv sleep"
BETWEEN_HOSTS = {
    "our_gid_is_wrong": Failure("wrong-gid", "make that our dgid", a="wrong_gid=9"),
    "cable_there": Failure("peer-port-down", "peer's port is down",
                           then="on host2 ip link set eth0 down"),
    "cable_here": Failure("port-down", "own port is down", then="ip link set eth0 down"),
    "narrow_link_there": Failure("large-packets-lost", "the peer's link takes a path MTU of 1024",
                                 WIDE, LARGE,
                                 then="on host2 ip link set eth0 mtu 1500"),
    "narrow_link_here": Failure("large-packets-lost", "our own link", WIDE, LARGE,
                                then="ip link set eth0 mtu 1500"),
    "narrow_hop": Failure("large-packets-lost", "answers small ones", WIDE, LARGE,
                          then=drop("host2", "meta length > 1500")),
    "narrow_way_back": Failure("large-packets-lost", "answers small ones", WIDE, LARGE,
                               "read", drop("host1", "meta length > 1500")),
    "firewall": Failure("packets-lost", "small ones too", WIDE, LARGE,
                        then=drop("host2", "")),
    "firewall_on_the_way_back": Failure("answers-lost", "way back", then=drop("host1", "")),
}
CASES = {**ANYWHERE, **BETWEEN_HOSTS}
TIMES = "timeout=14 retry=3"


def script(build, failure, there, options):
    a = stage(build, "a",
              f"{TIMES} {failure.a} rts tell=ready await=go {failure.request} take sleep")
    return f"""
        there() {{ {there} "$@"; }}
        {there} verbena run {options} -- {shlex.join(map(str, stage(build, "b", failure.b)))} >&2 &
        b=$!
        verbena run --explain {options} -- {shlex.join(map(str, a))} >&2 &
        a=$!
        await test -e a.ready -a -e b.staged
        {failure.then}
        touch b.go
        await test -e a.staged
        kill $b || :
        verbena why $a --json
        """


def check(run, failure):
    line = re.search(r"\(transport retry counter exceeded\).*retry_cnt 3\); (.*)", run.stderr)
    assert line and failure.says in line[1], run
    finding = json.loads(run.stdout)["findings"][0]
    assert (finding["id"], finding["cause"]) == ("peer-silent", failure.cause), run
    assert line[1] in finding["text"]


def slow_but(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but(ANYWHERE, ["in_init"]))
def test_within_a_host(lo_host, link, name):
    steps = script(lo_host.build, CASES[name], "", link)
    check(in_cluster(lo_host, steps, "--hosts 1"), CASES[name])


@pytest.mark.parametrize("name", slow_but(CASES, [
    "our_number_is_wrong",
    "ended", "another_qp", "in_error", "another_gid", "another_psn", "cable_there", "cable_here",
    "narrow_link_there", "narrow_hop", "firewall", "firewall_on_the_way_back"]))
def test_across_a_cluster(lo_host, name):
    need("nft")
    steps = script(lo_host.build, CASES[name], "verbena on host2", "")
    check(in_cluster(lo_host, steps), CASES[name])


def fail_out_of_sight(two_hosts, request, spoil, options="--explain"):
    """Out of sight, a peer that waits for a CPU uses up retries, so they last longer."""
    here, there = two_hosts
    there.start(there.rdma(stage(there.build, "b", "rts recv=4 sleep")))
    a = here.start(here.rdma(stage(
        here.build, "a", f"timeout=17 retry=3 rts await=staged {request} tell=ready await=go "
        "size=1024 send take sleep"), options))
    here.run(["sh", "-c", "until test -e a.ready; do sleep 0.01; done"])
    spoil()
    (here.dir / "b.go").touch()
    a.wait_for("staged")
    finding = ask(here, a.pid)[0]["findings"][0]
    assert finding["id"] == "peer-silent"
    return a, finding


def test_a_narrow_hop_to_a_peer_that_is_out_of_sight(two_hosts, network):
    a, finding = fail_out_of_sight(two_hosts, "",
                                   lambda: network.switch.admin("ip link set port2 mtu 600"))
    assert finding["cause"] == "large-packets-lost" and "answers small ones" in a.stderr


def test_a_peer_out_of_sight_that_has_answered_before(two_hosts, network):
    a, finding = fail_out_of_sight(two_hosts, "send take",
                                   lambda: network.switch.admin("ip link set port2 nomaster"), "")
    assert finding["cause"] == "unknown" and "answered earlier" in finding["text"]
    assert not a.stderr
