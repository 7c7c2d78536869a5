"""qperf, fio, and rdma-core's own examples."""

import re

import pytest

from harness import need, pair, wait_until
from harness.conda import conda
from harness.device import Ends, stat

pytestmark = pytest.mark.ci
QPERF = """rc_bw rc_bi_bw rc_lat uc_bw uc_bi_bw uc_lat ud_bw ud_bi_bw ud_lat rc_rdma_read_bw
rc_rdma_read_lat rc_rdma_write_bw rc_rdma_write_lat rc_rdma_write_poll_lat uc_rdma_write_bw
uc_rdma_write_lat uc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr ver_rc_compare_swap
ver_rc_fetch_add""".split()
QPERF_CI = "rc_bw uc_lat ud_lat rc_rdma_read_bw ver_rc_compare_swap ver_rc_fetch_add".split()


@pytest.mark.parametrize("flags, tests", [
    ("", QPERF_CI), ("-cm1", ["rc_lat"]),
    pytest.param("", QPERF, marks=pytest.mark.slow),
    pytest.param("-cm1", [test for test in QPERF if "rc_" in test], marks=pytest.mark.slow),
], ids=["lid", "cm", "lid-all", "cm-all"])
@pytest.mark.watched
def test_qperf(network, flags, tests):
    need("qperf")
    host = network.host(mtu=9000)  # ud_bw sends datagrams of 2 KiB
    port = host.free_port()
    host.wait_port(port, host.start(host.rdma(f"qperf -lp {port}")))
    client = f"qperf -lp {port} -t 1 -to 60 {flags} {host.address}"
    run = host.run(host.rdma([*client.split(), *tests]))
    assert re.findall(r"^(\w+):\n +\w+ += +(?!0 )\d", run.stdout, re.M) == tests and not run.stderr


def listening(host, port):
    return any(endpoint["state"].lower() == "listen" and endpoint["local"].endswith(f":{port}")
               for endpoint in stat(host)["endpoints"])


def through_the_cm(server_host, server, client_host, client, port, options=""):
    first = server_host.start(server_host.rdma(server, options))
    wait_until(lambda: not first.running or listening(server_host, port), "the listener")
    second = client_host.run(client_host.rdma(client, options))
    return first.wait(), second


def fio(server, client, verb, size, options=""):
    need("fio")
    port = server.free_port()
    common = f"fio --name=job --thread --ioengine=rdma --port={port} --bs=64k --iodepth=8 " \
             f"--size={size}m"
    _, sender = through_the_cm(
        server, f"{common} --rw=read",
        client, f"{common} --rw=write --hostname={server.address} --verb={verb}", port, options)
    assert "err= 0" in sender.stdout and f"io={size}.0MiB" in sender.stdout, sender


@pytest.mark.parametrize("verb", [
    "write", "read", pytest.param("send", marks=pytest.mark.finds(maybe=["td_io_commit"]))])
@pytest.mark.watched
def test_fio(two_hosts, verb):
    fio(*two_hosts, verb, 16)


def ucmatose(host, options):
    need("ucmatose")
    port = host.free_port()
    command = f"ucmatose -c 4 -C 20 -p {port}"
    client = f"{command} -s {host.address}"
    for process in through_the_cm(host, command, host, client, port, options):
        assert "return status 0" in process.stdout, process


@pytest.mark.parametrize("link", [pytest.param("", marks=pytest.mark.slow), "--wire"])
def test_ucmatose_allows_no_rnr_retry_and_passes_100_times(veth_host, link):
    for _ in range(100):
        ucmatose(veth_host, link)


@pytest.mark.slow
def test_fio_allows_no_rnr_retry_and_passes_100_times(veth_host, link):
    for _ in range(100):
        fio(veth_host, veth_host, "send", 16, link)


@pytest.mark.watched
def test_xrc_pingpong(two_hosts):
    need("ibv_xsrq_pingpong")
    server, client = two_hosts
    port = server.free_port()
    command = f"ibv_xsrq_pingpong -g 1 -n 200 -p {port}"
    for process in pair(server, server.rdma(command), client,
                        client.rdma(f"{command} {server.address}"), port=port):
        assert "success" in process.stdout, process


def test_xrc_pingpong_with_clients_that_share_a_domain_file(veth_host, link):
    """The program's file is /tmp/xrc_domain, and one that it cannot open means a private domain.

    So the host's mount namespace gets a file of its own there, whoever has made the machine's.
    """
    need("ibv_xsrq_pingpong")
    host = veth_host
    host.run("touch xrc_domain")
    host.admin("[ -e /tmp/xrc_domain ] || touch /tmp/xrc_domain; "
               "mount --bind xrc_domain /tmp/xrc_domain")
    port = host.free_port()
    command = f"ibv_xsrq_pingpong -g 1 -n 200 -p {port}"
    server = host.start(host.rdma(f"{command} -c 2", link))
    host.wait_port(port, server)
    clients = [host.start(host.rdma(f"{command} {host.address}", link)) for _ in range(2)]
    for process in server, *clients:
        assert "success" in process.wait().stdout, process


@pytest.mark.watched
def test_pingpong_with_the_new_interfaces_and_timestamps(host, link):
    Ends(host, host, link).pingpong("rc", "-g 1 -N -t")


@pytest.mark.parametrize("kind", ["rc", "ud"])
@pytest.mark.watched
def test_newer_pingpongs(host, kind):
    port = host.free_port()
    command = [conda(f"bin/ibv_{kind}_pingpong"), "-c", "-g", 1, "-n", 100, "-p", port]
    for process in pair(host, host.rdma(command), host, host.rdma([*command, host.address]),
                        port=port):
        assert "100 iters in" in process.stdout and "invalid" not in process.output, process


@pytest.mark.watched
def test_newer_librdmacm(two_hosts):
    """Release 65's rping client has a race of its own at exit, so rstream checks the data."""
    server, client = two_hosts
    port = server.free_port()
    command = f"{conda('bin/rstream')} -T v -T b -I 1 -C 50 -S 5000 -p {port}"
    for process in through_the_cm(server, f"{command} -b {server.address}",
                                  client, f"{command} -s {server.address}", port):
        assert re.search(r"^custom ", process.stdout, re.M) and not process.stderr, process


@pytest.mark.watched
def test_mckey(two_hosts):
    need("mckey")
    receiver, sender = two_hosts
    command = "stdbuf -oL mckey -m 239.1.2.3 -C 20 -S 500"
    for process in pair(receiver, receiver.rdma(f"{command} -b {receiver.address}"),
                        sender, sender.rdma(f"{command} -b {sender.address} -s"), ready="joined"):
        assert "return status 0" in process.stdout, process
