"""UCX, libfabric and Open MPI."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import need, pair
from harness.conda import conda
from harness.device import stat

pytestmark = [pytest.mark.ci, pytest.mark.watched]
UCX = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_WARN_UNUSED_ENV_VARS": "n"}
OLD_UCX = pytest.mark.finds("uct_iface_mp_chunk_release")
UCX_TESTS = """\
tag_small -t tag_lat -s 8
tag_large -t tag_bw -s 262144
put -t ucp_put_bw -s 65536
get -t ucp_get -s 65536
add -t ucp_add -s 8
fetch_add -t ucp_fadd -s 8
compare_swap -t ucp_cswap -s 8
"""


def with_env(variables, *command):
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *command]


@pytest.fixture(params=["one_host", "two_hosts"])
def ends(request, network):
    first = network.host()
    return first, first if request.param == "one_host" else network.host()


@pytest.mark.finds(maybe=["ucx_perftest"])
@pytest.mark.parametrize("origin", [pytest.param("debian", marks=OLD_UCX), "conda"])
def test_ucx(ends, workdir, origin):
    need("ucx_perftest")
    server, client = ends
    port = server.free_port()
    (workdir / "batch").write_text(UCX_TESTS)
    program = conda("bin/ucx_perftest") if origin == "conda" else "ucx_perftest"
    command = with_env(UCX, program, "-p", port, "-b", "batch", "-n", 100, "-w", 10, "-f", "-v")
    both = pair(server, server.rdma(command), client, client.rdma([*command, server.address]),
                port=port)
    finished = re.findall(r"^(\w+), *100,", both[1].stdout, re.M)
    assert finished == re.findall(r"^\w+", UCX_TESTS, re.M), both[1]
    assert not any(re.search("ERROR|WARN", process.output) for process in both), both


@pytest.mark.watched(ci=True)
def test_newer_ucx_with_checked_data_through_the_cm(two_hosts):
    server, client = two_hosts
    port = server.free_port()
    command = with_env({**UCX, "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm"},
                       conda("bin/io_demo"), "-q", "-d", "16:262144", "-p", port)
    listener = server.start(server.rdma(command))
    listener.wait_for("started listener")
    work = ["-o", "read,write", "-i", 200, "-w", 8, server.address]
    run = client.run(client.rdma([*command, *work]))
    assert "ERROR" not in run.output + listener.output
    assert "Client exit with status 'OK'" in run.output


def fi_pingpong(server, client, endpoint, options=""):
    need("fi_pingpong")
    port = server.free_port()
    provider = "verbs;ofi_rxm" if endpoint == "rdm" else "verbs"
    command = ["fi_pingpong", "-p", provider, "-e", endpoint, "-c", "-I", 10]
    both = pair(server, server.rdma([*command, "-B", port], options),
                client, client.rdma([*command, "-P", port, server.address], options), port=port)
    for process in both:
        assert len(re.findall(r"^\w+ +10 +=10 ", process.stdout, re.M)) >= 3, process
        assert "verbena:" not in process.stderr


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_libfabric(two_hosts, endpoint):
    fi_pingpong(*two_hosts, endpoint, "--explain")


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_libfabric_with_only_loopback(lo_host, endpoint):
    fi_pingpong(lo_host, lo_host, endpoint)


def test_libfabric_with_only_loopback_under_strict(lo_host):
    fi_pingpong(lo_host, lo_host, "msg", "--strict")


@pytest.mark.watched(ci=True)
def test_libfabric_over_iwarp(two_hosts):
    fi_pingpong(*two_hosts, "msg", "--transport iwarp --explain")


MPI_LAYERS = {
    "ucx": {"pml": "ucx", "osc": "ucx", "opal_common_ucx_tls": "any",
            "opal_common_ucx_devices": "any"},
    "libfabric": {"pml": "cm", "mtl": "ofi", "osc": "pt2pt",
                  "mtl_ofi_provider_include": "verbs;ofi_rxm"},
}


@pytest.mark.parametrize("layer", [pytest.param("ucx", marks=OLD_UCX), "libfabric"])
def test_open_mpi_across_two_hosts(two_hosts, workdir, layer):
    need("mpirun", "mpicc")
    first, second = two_hosts
    subprocess.run(["mpicc", "-O1", "-o", workdir / "collectives",
                    Path(__file__).parent / "programs/collectives.c"], check=True, umask=0o022)
    # In place of ssh: the command goes through a pipe to a shell on the second host.
    os.mkfifo(workdir / "remote")
    (workdir / "remote").chmod(0o666)
    (workdir / "agent").write_text('#!/bin/sh\nshift\necho "$*" > remote\nexec sleep 300\n')
    (workdir / "agent").chmod(0o755)
    second.start(["sh", "-c", "mkdir second; TMPDIR=$PWD/second sh < remote"])
    settings = {**MPI_LAYERS[layer], "btl": "self", "plm_rsh_agent": workdir / "agent",
                "mpi_yield_when_idle": 1, "rtc": "^hwloc"}
    job = first.start(["mpirun", "--bind-to", "none", "-H", f"{first.address}:2,{second.address}:2",
                       *(word for item in settings.items() for word in ("--mca", *item)),
                       *with_env(UCX, *first.rdma("./collectives counted"))],
                      env={"TMPDIR": str(workdir)})
    job.wait_for("4 ranks verified")
    for host, peer in (first, second), (second, first):
        qps = [qp for qp in stat(host)["qps"] if qp["peer"] == peer.address]
        assert len({qp["pid"] for qp in qps}) == 2
        # MPI_Alltoall alone sends 512 KiB from each rank here to each rank there.
        assert min(sum(qp[f"{way}_payload_bytes"] for qp in qps) for way in ("tx", "rx")) > 2 << 20
    (workdir / "counted").touch()
    job.wait()
