"""verbena demo."""

import json
import re

import pytest

from harness import wait_until


def demo(host, options="", **more):
    address = "" if host.namespace else f"--address {host.address}"
    return host.run(host.watched(f"verbena demo {options} {address}"), **more)


@pytest.mark.parametrize("options, links", [
    ("", ["UDP packets", "shared memory"]),
    ("--transport iwarp", ["TCP"]),
    ("--fault loss=2%,seed=1", ["UDP packets"]),
])
@pytest.mark.watched(warnings=[])
def test_it_shows_packets_rate_and_latency_on_loopback_alone(lo_host, workdir, options, links):
    run = demo(lo_host, options)
    rows = re.findall(r"^  (\S.*?) +([\d.]+) GB/s = +[\d.]+ Gb/s +([\d.]+) us$", run.stdout, re.M)
    assert [link for link, _, _ in rows] == links
    assert int(re.search(r"every byte of (\d+) MiB", run.stdout)[1]) >= 8
    assert re.search(r"127\.0\.0\.1.*write", run.stdout, re.I)
    assert re.search(r"127\.0\.0\.1.*read", run.stdout, re.I)
    assert list(workdir.iterdir()) == []


def test_its_packets_stay_on_loopback_and_nothing_is_left(veth_host):
    assert demo(veth_host, "--capture demo.pcap").stderr == ""
    packets = veth_host.run("verbena dump --json -r demo.pcap").stdout.splitlines()
    assert len(packets) >= 10
    assert {json.loads(line)[end] for line in packets for end in ("src", "dst")} == {"127.0.0.1"}
    wait_until(lambda: not veth_host.pids(), "the broker to leave")


def test_a_failure_is_reported(lo_host):
    run = demo(lo_host, "--fault fail=ibv_reg_mr:2", status=1)
    assert "ibv_reg_mr: Cannot allocate memory" in run.stderr and "verified" not in run.stdout


def test_the_client_does_not_wait_for_a_server_that_has_failed(lo_host):
    run = demo(lo_host, "--fault fail=ibv_post_recv:2", status=1)
    assert "ibv_post_recv" in run.stderr and "did not finish" not in run.stderr


def test_it_works_in_an_odd_folder_for_a_parent_that_ignores_children(lo_host, workdir):
    script = "mkdir 100%p; cd 100%p; echo old > c; " \
             "env --ignore-signal=CHLD verbena demo --address 127.0.0.1 --capture c"
    assert "verified" in lo_host.run(["sh", "-ec", script]).stdout
