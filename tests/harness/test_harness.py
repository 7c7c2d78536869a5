"""The promises of the harness that other tests rest on."""

import re
from pathlib import Path

import pytest

from harness import pair, wait_until

SERVER = "import socket; print(socket.create_server(('', 7), family=%s).accept()[1][0])"
CLIENT = "import socket; socket.create_connection(('%s', 7))"


def test_programs_have_no_privilege_and_can_write_to_their_directory(host, workdir):
    status = host.run("cat /proc/self/status").stdout
    assert re.search(r"^CapEff:\s+0+$", status, re.MULTILINE)
    host.run("touch made")
    assert (workdir / "made").exists()
    host.run("verbena --help")


@pytest.mark.parametrize("family, address", [("socket.AF_INET", "address"),
                                             ("socket.AF_INET6", "address6")])
def test_two_hosts_reach_each_other(two_hosts, family, address):
    first, second = two_hosts
    first.admin("echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start")
    server, _ = pair(first, ["python3", "-c", SERVER % family],
                     second, ["python3", "-c", CLIENT % getattr(first, address)], port=7)
    assert server.stdout.strip() == getattr(second, address)


def test_a_process_that_overstays_is_ended(lo_host):
    process = lo_host.start("sleep 600")
    with pytest.raises(AssertionError, match="still running"):
        process.wait(timeout=0.1)
    assert not Path(f"/proc/{process.pid}").exists()


def test_a_daemon_counts_among_the_processes_of_its_host(veth_host):
    veth_host.run("setsid --fork sleep 600")
    assert len(wait_until(veth_host.pids, "the daemon")) == 1


@pytest.mark.slow
def test_a_guest_job_ends_with_its_test(rxe_lab):
    guest = rxe_lab.guest
    guest.wait_port(7100, guest.start("busybox nc -l -p 7100"))
    guest.stop_processes()
    wait_until(lambda: not guest.listens(7100), "the port to close")
    assert rxe_lab.host.address in rxe_lab.host.run("ip addr").stdout
