"""The devices of a cluster."""

import collections
import json
import os
import re

import pytest

from harness import need
from harness.cluster import in_cluster

PINGPONG = """
    on host2 {0} > server &
    await listens host2 18515
    {0} host2
    wait $!
"""


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_a_pingpong_by_lid(lo_host, kind):
    need("ibv_rc_pingpong")
    run = in_cluster(lo_host, PINGPONG.format(f"ibv_{kind}_pingpong -n 50"))
    assert re.findall(r"LID (\w+)", run.stdout) == ["0x0101", "0x0102"]
    assert "50 iters" in run.stdout


def test_a_datagram_names_its_senders_lid_and_lid_1_is_this_host(lo_host):
    run = in_cluster(lo_host, """
        on host3 {0} > server &
        await listens host3 18515
        {0} 10.0.0.3
        wait $!
        tail -n 1 server
        on host2 {0} to 1""".format(lo_host.build.program("cluster_lids")), "--hosts 3")
    assert run.stdout == "0x101 heard 0x103\n0x103 heard 0x101\n0x102 heard 0x102\n"


@pytest.mark.parametrize("options", ["--strict", "--like connectx-6"])
def test_adapters_refuse_both_kinds_of_lid(lo_host, options):
    program = lo_host.build.program("cluster_lids")
    run = in_cluster(lo_host, f"! {program} to 1; ! {program} to 0x102", f"{options} --explain")
    assert run.stderr.count("is_global") >= 2 and "GRH" in run.stderr
    assert run.stderr.count("failed: Invalid argument") == 2


@pytest.mark.parametrize("index", [0, 3])
def test_a_connectx_works_within_a_rail_with_any_gid(lo_host, index):
    need("ibv_rc_pingpong")
    run = in_cluster(lo_host, PINGPONG.format(f"ibv_rc_pingpong -n 50 -d verbena1 -g {index}"),
                     "--rails 2 --like connectx-6")
    assert "50 iters" in run.stdout


def test_the_same_addresses_have_no_lids_outside_a_cluster(lo_host):
    need("ibv_devinfo")
    lo_host.admin("ip address add 10.0.0.1/24 dev lo")
    listing = lo_host.run(lo_host.rdma("ibv_devinfo", "--address 10.0.0.1")).stdout
    assert re.search(r"port_lid:\s+1\n", listing)


def test_the_capture_has_each_packet_once(lo_host):
    """On UC, which never sends again."""
    need("ibv_uc_pingpong")
    pingpong = PINGPONG.format("ibv_uc_pingpong -n 20 -s 64")
    for name in "all.pcap", "%h.pcap":
        in_cluster(lo_host, pingpong + pingpong.replace("\n    ibv", "\n    on host3 ibv"),
                   f"--hosts 3 --capture {name}")

    def sources(capture):
        lines = lo_host.run(f"verbena dump -r {capture} --json").stdout.splitlines()
        return collections.Counter(json.loads(line)["src"] for line in lines)

    assert sources("all.pcap") == {"10.0.0.1": 20, "10.0.0.2": 40, "10.0.0.3": 20}
    assert sources("host3.pcap") == {"10.0.0.2": 20, "10.0.0.3": 20}


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_the_cm_by_name_and_the_monitor(lo_host, workdir, transport):
    need("rping")
    run = in_cluster(lo_host, """
        on host2 rping -s -P -V &
        listening() { on host2 verbena stat --json > stat.json; grep -q LISTEN stat.json; }
        await listening
        on host2 verbena top --once --interval 0.1 > top
        rping -c -V -v -C 3 -a host2""", f"--transport {transport}")
    assert run.stdout.count("ping data") == 3
    assert len(json.loads((workdir / "stat.json").read_text())["endpoints"]) == 1
    assert "verbena0" in (workdir / "top").read_text()


STREAM = """
    verbena on host2 {0} 10.0.0.2 7000 > server &
    server=$!
    await grep -q listening server
    {0} -t 14 10.0.0.1 7000 10.0.0.2 > client &
    await grep -q sent client
"""


def test_a_stopped_peer_on_another_host_uses_up_no_retries(lo_host, workdir):
    """All tries together last 0.54 s. The sleep can only hide a fault."""
    in_cluster(lo_host, STREAM.format(lo_host.build.program("verbs_stream")) + """
        kill -STOP $server; sleep 1.5; kill -CONT $server
        kill -USR1 $!; wait $!; wait $server""")
    assert "messages verified, done" in (workdir / "server").read_text()


@pytest.mark.parametrize("mishap", ["kill -KILL $server", "on host2 ip link set eth0 down"])
def test_a_dead_or_unplugged_peer_is_noticed(lo_host, workdir, mishap):
    script = STREAM.format(lo_host.build.program("verbs_stream")) + f"{mishap}; ! wait $!"
    run = in_cluster(lo_host, script)
    assert "retry counter exceeded" in run.output + (workdir / "client").read_text()


@pytest.mark.parametrize("hosts, rounds", [pytest.param(16, 10, marks=pytest.mark.ci),
                                           pytest.param(48, 10, marks=pytest.mark.slow)])
def test_all_to_all_on_two_cores_loses_no_qp(lo_host, hosts, rounds):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    program = lo_host.build.program("cluster_mesh")
    run = in_cluster(lo_host, f"""
        for n in $(seq {hosts}); do
            on host$n taskset -c {cores} {program} $n {hosts} {rounds} &
            [ $n = {hosts} ] || await listens host$n 18515
        done
        wait""", f"--hosts {hosts}")
    assert run.stdout.count(f"verified {hosts - 1} peers") == hosts, run


def ports(listing):
    return re.findall(r"hca_id:\s+(\S+).*?state:\s+PORT_(\w+).*?port_lid:\s+(\d+)", listing, re.S)


@pytest.mark.parametrize("options, expected", [
    ("", [("verbena0", "DOWN", "258")]),
    ("--rails 2", [("verbena0", "DOWN", "258"), ("verbena1", "ACTIVE", "514")]),
    ("--device name=a --device name=b", [("a", "DOWN", "258"), ("b", "ACTIVE", "514")]),
    ("--rails 2 --device name=a", [("a", "DOWN", "258"), ("verbena1", "ACTIVE", "514")]),
])
def test_each_device_keeps_to_its_rail(lo_host, options, expected):
    need("ibv_devinfo")
    run = in_cluster(lo_host, "on host2 'ip link set eth0 down; ibv_devinfo'", options)
    assert ports(run.stdout) == expected


def test_the_second_rail_works_without_the_first(lo_host):
    need("ibv_rc_pingpong")
    run = in_cluster(lo_host, """
        on host2 ibv_rc_pingpong -n 50 -d verbena1 > server &
        await listens host2 18515
        on host2 ip link set eth0 down
        ibv_rc_pingpong -n 50 -d verbena1 host2-eth1
        wait $!""", "--rails 2")
    assert re.findall(r"LID (\w+)", run.stdout) == ["0x0201", "0x0202"]


@pytest.mark.parametrize("addressing", ["", "-g 1"])
def test_a_device_does_not_reach_another_rail(lo_host, addressing):
    need("ibv_rc_pingpong")
    run = in_cluster(lo_host, f"""
        on host2 ibv_rc_pingpong {addressing} -d verbena1 > server &
        await listens host2 18515
        ibv_rc_pingpong {addressing} -d verbena0 host2""", "--rails 2", status=1)
    assert "retry counter exceeded" in run.stderr


def test_inject_reaches_its_own_hosts_programs_alone(lo_host):
    holder = lo_host.build.program("hold_qps")
    run = in_cluster(lo_host, f"""
        for host in host1 host2; do
            verbena on $host {holder} 1 > $host &
            await grep -qs ready $host
        done
        on host2 verbena inject --pid $! --device verbena0 down >&2
        for host in host1 host2; do on $host verbena stat --json | tr -d '\\n'; echo; done""")
    states = [json.loads(line)["ports"][0]["up"] for line in run.stdout.splitlines()]
    assert states == [True, False]
