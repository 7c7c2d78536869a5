"""The stock librdmacm programs, as an ordinary user, on both transports."""

import pytest

from cm_helpers import await_listener, run_stock
from harness import need
from harness.cm import TRANSPORTS
from harness.effects import expect_faults

PLACES = ["127.0.0.1", "::1", "interface"]
BOTH = ["rping", "ucmatose", "rdma_server", "rstream", "ib_write_bw"]
CASES = [(name, transport) for name in BOTH for transport in TRANSPORTS] + [("udaddy", "roce")]


# Debian's perftest 4.5 resolves only IPv4 for the CM, and spends two seconds on its clock.
@pytest.mark.parametrize("name, transport, place", [
    pytest.param(name, transport, place, marks=[pytest.mark.ci] * (name == "ib_write_bw"))
    for name, transport in CASES for place in PLACES if (name, place) != ("ib_write_bw", "::1")])
@pytest.mark.watched
def test_within_one_host(host, name, transport, place):
    if place == "::1":
        host.need_namespace()
    address = host.address if place == "interface" else place
    for process in run_stock(name, host, host, address, f"--transport {transport}"):
        assert "verbena:" not in process.stderr


@pytest.mark.parametrize("name, transport", [
    ("rping", "roce"), ("rping", "iwarp"), ("rdma_server", "roce"), ("udaddy", "roce")])
def test_the_commands_of_threads_that_race_librdmacms_start(host, name, transport):
    first = f'LD_PRELOAD={host.build.program("libcm_any_family.so")}:$LD_PRELOAD exec "$@"'
    run_stock(name, host, host, host.address, f"--transport {transport}", ["sh", "-c", first, "sh"])


@pytest.mark.parametrize("name", ["rping-own-qp", "ucmatose-migrate"])
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.watched
def test_own_qps_options_and_migration(lo_host, name, transport):
    run_stock(name, lo_host, lo_host, "127.0.0.1", f"--transport {transport}")


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
@pytest.mark.parametrize("name", ["rping", "ib_write_bw"])
def test_programs_that_win_their_races_on_adapters_pass_under_strict(lo_host, name, transport):
    ends = run_stock(name, lo_host, lo_host, "127.0.0.1",
                     f"--transport {transport} --strict --explain")
    assert not any("--strict" in each.stderr for each in ends), ends


@pytest.mark.watched
def test_xrc_in_the_infiniband_port_space(lo_host):
    run_stock("rdma_xserver", lo_host, lo_host, "127.0.0.1")


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("name, transport", [("rping", "roce"), ("rping", "iwarp"),
                                             ("udaddy", "roce")])
def test_between_hosts(two_hosts, name, transport, ipv6):
    server, client = two_hosts
    run_stock(name, server, client, server.address6 if ipv6 else server.address,
              f"--transport {transport}")


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow)
                                       for seed in range(2, 12))])
def test_through_spoilt_packets(host, seed):
    with expect_faults(host):
        run_stock("rping", host, host, host.address,
                  f"--fault loss=5%,dup=10%,corrupt=5%,delay=1ms,seed={seed}")


@pytest.mark.ci
def test_tshark_reads_each_message_of_a_capture_once(host, workdir):
    need("tshark")
    run_stock("rdma_server", host, host, host.address, "--capture cm.pcap")
    rows = host.run("tshark -r cm.pcap -Y infiniband.mad -T fields -e infiniband.mad.attributeid "
                    "-e infiniband.cm.req.ip_cm.dip4 -e _ws.malformed").stdout.splitlines()
    assert rows[0].split() == ["0x0010", host.address]
    assert {row.strip() for row in rows if "0x0010" not in row} - {"0x0011", "0x0016"} == {
        "0x0013", "0x0014", "0x0015"}


@pytest.mark.ci
@pytest.mark.parametrize("group", ["239.1.2.3", "ff0e::1234"])
def test_mckey(two_hosts, group):
    need("mckey")
    receiver, sender = two_hosts

    def line(host, flags):
        address = host.address6 if ":" in group else host.address
        return host.rdma(f"mckey -m {group} -b {address} -C 5 {flags}")

    listening = receiver.start(["stdbuf", "-oL", *line(receiver, "")])
    listening.wait_for("joined")
    sender.run(line(sender, "-s"))
    assert "data transfers complete" in listening.wait().stdout


def test_an_iwarp_listener_without_descriptors_refuses_and_then_serves(lo_host):
    port = lo_host.free_port()
    server = lo_host.start(lo_host.rdma(f"rping -s -a 127.0.0.1 -p {port} -C 1",
                                        "--transport iwarp"))
    await_listener(lo_host, port, server)
    client = lo_host.rdma(f"rping -c -a 127.0.0.1 -p {port} -C 1", "--transport iwarp")
    lo_host.run(f"prlimit --pid {server.pid} --nofile=3:")
    lo_host.start(client).wait_for("REJECTED, error -104")
    assert "Too many open files" in server.stderr
    lo_host.run(f"prlimit --pid {server.pid} --nofile=200:")
    lo_host.run(client)
