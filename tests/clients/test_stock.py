"""rdma-core's example programs and perftest, unmodified and without privilege."""

import re

import pytest

from harness import need
from harness.device import LINKS, Ends, perftest_rows

PINGPONGS = ["rc", "uc", "ud", "srq"]
VARIANTS = ["", "-g 0", "-g 1", "-g 3", "-e"]
PERFTEST = [f"ib_{operation}_{measure}" for operation in ("send", "write", "read", "atomic")
            for measure in ("bw", "lat")]


def place(name, link, *marks):
    return pytest.param((name, LINKS[link]), id=f"{name}-{link}", marks=marks)


@pytest.fixture(params=[place("host", "ring"), place("lo_host", "wire"),
                        place("host", "wire", pytest.mark.ci),
                        place("lo_host", "ring", pytest.mark.slow)])
def ends(request):
    name, options = request.param
    host = request.getfixturevalue(name)
    return Ends(host, host, options)


@pytest.mark.parametrize("name", ["host", "lo_host"])
def test_devinfo_describes_one_active_port(request, name):
    need("ibv_devinfo")
    host = request.getfixturevalue(name)
    process = host.run(host.rdma("ibv_devinfo -v"))
    assert re.findall(r"hca_id:\s+(\S+)", process.stdout) == ["verbena0"]
    assert not process.stderr
    for line in (r"state:\s+PORT_ACTIVE", r"link_layer:\s+Ethernet", r"port_lid:\s+1$",
                 rf"active_mtu:\s+{4096 if host.interface == 'lo' else 1024} ",
                 *(rf"GID\[  {index}\]:\s+::ffff:{host.address}, RoCE v2" for index in range(4))):
        assert re.search(line, process.stdout, re.MULTILINE), line


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", PINGPONGS)
@pytest.mark.watched
def test_pingpong(ends, kind, variant):
    ends.pingpong(kind, f"-n 50 {variant}")


@pytest.mark.parametrize("tool", PERFTEST)
@pytest.mark.watched
def test_perftest(ends, tool):
    assert ends.perftest(tool, "-n 50")[0][1] == 50


@pytest.mark.ci
@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("kind", PINGPONGS)
def test_pingpong_between_hosts(two_hosts, kind, ipv6):
    Ends(*two_hosts, ipv6=ipv6).pingpong(kind, "-n 50 -g 1")


@pytest.mark.slow
@pytest.mark.parametrize("tool", PERFTEST)
def test_perftest_with_its_defaults(ends, tool):
    ends.perftest(tool)


@pytest.mark.slow
@pytest.mark.parametrize("command", [
    "ib_write_bw -a -n 100", "ib_read_bw -a -n 100", "ib_send_bw -a -n 100", "ib_send_lat -a -n 20",
    "ib_write_bw -b", "ib_write_bw -q 16 -l 8 -n 160", "ib_write_bw -c UC -n 100", "ib_send_bw -e",
    "ib_send_lat -c UD", "ib_send_lat -c UC", "ib_send_bw --use-srq", "ib_send_lat -I 64",
    "ib_read_lat -e", "ib_atomic_bw -A CMP_AND_SWAP", "ib_write_bw -c XRC", "ib_write_bw --odp",
    "ib_send_bw -b", "ib_read_bw -b",
])
@pytest.mark.watched
def test_perftest_options(ends, command):
    ends.perftest(*command.split(" ", 1))


@pytest.mark.slow
@pytest.mark.watched
@pytest.mark.parametrize("command", [
    *(tool for tool in PERFTEST if "atomic" not in tool), "ib_send_bw -n 2000", "ib_send_bw -e",
    "ib_send_bw -b", "ib_write_bw -b"])
@pytest.mark.finds(maybe=["ib_send_bw"])
def test_perftest_on_iwarp(host, command):
    need("ib_send_bw")
    port = host.free_port()
    line = f"{command} -F -R -p {port}"
    server = host.start(host.rdma(line, "--transport iwarp"))
    host.wait_port(port, server)
    perftest_rows(host.run(host.rdma(f"{line} {host.address}", "--transport iwarp")))
    server.wait()
