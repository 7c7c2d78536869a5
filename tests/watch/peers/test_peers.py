"""The rules that need the peer, with the two ends in two processes, checked together or apart."""

import json
import shlex

import pytest

from harness import pair

# Each mistake's rule, and the ends that Verbena's device tells of it when they are checked alone.
MISTAKES = {
    "depth": ("read-depth", {"server"}),
    "mtu": ("path-mismatch", {"server"}),
    "psn-ahead": ("path-mismatch", {"server", "client"}),
    "psn-behind": ("path-mismatch", {"server", "client"}),
    "gid": ("path-mismatch", {"server"}),
    "receive": ("no-receive", {"client"}),
    "stale": ("stale-region", {"server"}),
    "key": ("not-portable", {"server"}),
}


def commands(machine, build, mistake, program="peers_end"):
    server = [str(build.program(program)), mistake, machine.address, str(machine.free_port())]
    return server, [*server, machine.address]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def both(server, client):
    """One command, whose client starts once the server has printed its first line."""
    return ["sh", "-c", f"{shlex.join(server)} | {{ read line; {shlex.join(client)}; cat; }}"]


def check(host, file, options, command):
    line = host.rdma(command, f"--json {file} {options}")
    return [line[0], "check", *line[2:]]


def functions(finding):
    return [{frame["function"] for frame in stack["frames"]} for stack in finding["stacks"]]


def expect_one(findings, mistake, shown):
    rule, _ = MISTAKES[mistake]
    assert [finding["rule"] for finding in findings] == [rule], shown
    if rule in ("read-depth", "no-receive"):
        assert "post_requests" in functions(findings[0])[0], shown
    if rule == "path-mismatch":
        assert ["connect_end" in each for each in functions(findings[0])] == [True, True], shown


@pytest.mark.parametrize("mistake", MISTAKES)
def test_under_one_check_each_mistake_is_reported_once(lo_host, build, link, mistake):
    command = both(*commands(lo_host, build, mistake))
    process = lo_host.run(check(lo_host, "both.json", link, command),
                          status=0 if mistake == "key" else 3)
    expect_one(read(lo_host.dir / "both.json"), mistake, process)
    assert "other end was not checked" not in process.stderr


def test_a_requester_that_is_not_checked_is_seen_to_exceed_the_depth(lo_host, build, link):
    found, processes = run_apart(lo_host, commands(lo_host, build, "depth"), ["server"], link)
    assert found == {"server": {"read-depth"}}, processes


def test_two_correct_ends_get_no_finding(lo_host, build):
    process = lo_host.run(check(lo_host, "both.json", "", both(*commands(lo_host, build, "none"))))
    assert "success" in process.stdout and not read(lo_host.dir / "both.json"), process


def run_apart(host, lines, checked, options=""):
    """Returns the rules that each end's own `check` reports, and the two processes."""
    ends = dict(zip(("server", "client"), lines))
    server, client = (["sh", "-c", shlex.join(check(host, f"{end}.json", options, line)
                                              if end in checked else host.rdma(line, options))
                       + " || [ $? = 3 ]"] for end, line in ends.items())
    processes = pair(host, server, host, client, ready="listening")
    return {end: {finding["rule"] for finding in read(host.dir / f"{end}.json")}
            for end in checked}, processes


@pytest.mark.parametrize("checked", [
    "server client", *(pytest.param(end, marks=pytest.mark.slow) for end in ("server", "client"))])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_apart_the_end_that_meets_the_mistake_reports_it(lo_host, build, mistake, checked):
    rule, ends = MISTAKES[mistake]
    found, processes = run_apart(lo_host, commands(lo_host, build, mistake), checked.split())
    assert found == {end: {rule} if end in ends else set() for end in checked.split()}, processes
    assert any("other end was not checked" in process.stderr for process in processes)


def test_on_iwarp_either_end_reports_a_missing_receive(lo_host, build):
    lines = commands(lo_host, build, "receive", "peers_cm_end")
    found, processes = run_apart(lo_host, lines, ["server", "client"], "--transport iwarp")
    assert all("no-receive" in rules for rules in found.values()), processes


def test_an_mtu_above_the_ports_is_reported(veth_host, build):
    command = [build.program("verbs_accommodations"), "path-mtu"]
    process = veth_host.start(check(veth_host, "own.json", "", command))
    process.wait_for(r"error: path-mismatch(.|\n)*active_mtu\s+is\s+1024")


@pytest.mark.parametrize("mistake", ["lid-address", "inline-read", "flush-read", "iova-offset",
                                     "inaccessible-pages"])
def test_what_run_forgives_is_forgiven_and_reported(lo_host, build, mistake):
    command = [build.program("verbs_accommodations"), mistake]
    process = lo_host.start(check(lo_host, "own.json", "", command))
    process.wait_for(r"(?m)^forgiven$")
    process.wait_for(r"warning: not-portable(.|\n)*accommodations\.c:\d+")


@pytest.mark.parametrize("mistake", [
    *(pytest.param(name, marks=pytest.mark.ci) for name in ("psn-ahead", "receive")),
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("depth", "mtu", "gid"))])
def test_on_rxe_the_command_compares_the_ends(rxe_lab, build, mistake):
    file = rxe_lab.share / f"peers-{mistake}.json"
    command = both(*commands(rxe_lab.guest, build, mistake))
    process = rxe_lab.guest.run([build.verbena, "check", "--json", file, "--", *command], status=3)
    expect_one([each for each in read(file) if each["severity"] == "error"], mistake, process)
