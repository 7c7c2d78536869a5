"""What `verbena trace` counts of UCX and MPI, against what they say that they sent."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import need, pair
from harness.cluster import need_cluster
from tracing import moved, read_summary, summary, trace

pytestmark = pytest.mark.ci
UCX = ["env", "UCX_TLS=rc_verbs,ud_verbs", "UCX_WARN_UNUSED_ENV_VARS=n"]


def ucx_perftest(hosts, arguments):
    """Returns the count of iterations that the client printed, and its QPs."""
    need("ucx_perftest")
    server, client = hosts
    port = server.free_port()
    command = [*UCX, "ucx_perftest", "-p", port, *arguments.split(), "-n", 300, "-w", 0, "-f", "-v"]
    _, done = pair(server, server.rdma(command),
                   client, trace(client, [*command, server.address], "--json summary.json"),
                   port=port)
    found = read_summary(client)
    assert not any(found["total"]["missing"].values()) and not found["total"]["errors"]
    return int(re.findall(r"^ *(\d+),", done.stdout, re.M)[-1]), found["qps"]


@pytest.mark.parametrize("test, operation, extra", [("ucp_put_bw", "write", 1),
                                                    ("ucp_get", "read", 0)])
def test_ucx(two_hosts, test, operation, extra):
    """One more put tells the peer of the end (`send_last_iter`). UCX's flushes are empty."""
    said, qps = ucx_perftest(two_hosts, f"-t {test} -s 65536")
    (qp,) = [qp for qp in qps if operation in moved(qp)]
    sizes = {size["up_to"]: size["count"] for size in qp["posted_sizes"]}
    assert said == sizes[65536] - extra == 300 and qp["peer"] == two_hosts[0].address
    assert moved(qp)[operation][1] == (said + extra) * 65536


def test_open_mpi_in_a_cluster(lo_host):
    """The receiver fetches each large message with one Read; Sends carry only MPI's own headers."""
    need("mpirun", "mpicc")
    need_cluster(lo_host)
    subprocess.run(["mpicc", "-o", lo_host.dir / "ring", Path(__file__).parent / "mpi_ring.c"],
                   check=True, umask=0o022)
    settings = {"pml": "ucx", "btl": "self", "opal_common_ucx_tls": "any",
                "opal_common_ucx_devices": "any", "mpi_yield_when_idle": 1, "rtc": "^hwloc"}
    mpirun = ["mpirun", "--bind-to", "none", "-H", "host1,host2",
              *(word for item in settings.items() for word in ("--mca", *item))]
    found, done = summary(lo_host, ["verbena", "cluster", "--", *mpirun, *UCX,
                                    "UCX_RNDV_SCHEME=get_zcopy", "./ring"],
                          env={"TMPDIR": lo_host.dir})
    messages, size = map(int, re.search(r"sent (\d+) messages, (\d+) bytes", done.stdout).groups())
    total = moved(found["total"])
    large = {size["up_to"]: size["count"] for size in found["total"]["posted_sizes"]}[1 << 20]
    assert (large, total["read"][1]) == (messages, size) and total["send"][1] < size / 1000
    assert {qp["host"] for qp in found["qps"] if "read" in moved(qp)} == {"host1", "host2"}
