"""Programs for several hosts, across `verbena cluster`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, Unavailable, need
from harness.cluster import in_cluster

pytestmark = pytest.mark.watched
PROGRAMS = Path(__file__).parent / "programs"
HOSTS = "host1,host2,host3,host4"


def compile_program(workdir, compiler, source, *flags, header=None):
    need(compiler)
    if header and not Path("/usr/include", header).exists():
        raise Unavailable(f"needs the header {header}")
    subprocess.run([compiler, "-O1", f"-I{ROOT}/tests", "-o", workdir / Path(source).stem,
                    PROGRAMS / source, *flags], check=True, umask=0o022)


def payload(workdir, host, way):
    """The bytes that a host's QPs had moved when its `stat` was taken, by peer."""
    totals = {}
    for qp in json.loads((workdir / f"{host}.json").read_text())["qps"]:
        totals[qp["peer"]] = totals.get(qp["peer"], 0) + qp[f"{way}_payload_bytes"]
    return totals


OPEN_MPI = (f"mpirun.openmpi -H {HOSTS} --bind-to none --mca mpi_yield_when_idle 1 --mca pml ucx "
            "--mca osc ucx --mca btl self --mca opal_common_ucx_tls any "
            "--mca opal_common_ucx_devices any")


@pytest.mark.parametrize("kind, launcher", [
    pytest.param("mpich", f"mpiexec.mpich -hosts {HOSTS}", marks=pytest.mark.ci, id="mpich"),
    pytest.param("openmpi", f"{OPEN_MPI} --mca plm_rsh_agent 'verbena on'", marks=pytest.mark.ci,
                 id="openmpi"),
    pytest.param("openmpi", OPEN_MPI, marks=pytest.mark.slow, id="openmpi-default-agent"),
])
@pytest.mark.finds("uct_iface_mp_chunk_release")
def test_four_ranks_on_four_hosts(lo_host, workdir, kind, launcher):
    compile_program(workdir, f"mpicc.{kind}", "collectives.c")
    in_cluster(lo_host, f"""
        export UCX_TLS=rc_verbs,ud_verbs,self
        {launcher} ./collectives counted > output &
        ended() {{ grep -q '4 ranks verified' output || ! kill -0 $!; }}
        await ended
        for n in 1 2 3 4; do on host$n verbena stat --json > host$n.json; done
        touch counted
        wait $!""", "--hosts 4")
    assert "4 ranks verified" in (workdir / "output").read_text()
    for host in range(1, 5):
        for way in "tx", "rx":
            moved = payload(workdir, f"host{host}", way)
            # MPI_Alltoall alone sends 512 KiB from each rank to each other.
            assert all(moved[f"10.0.0.{peer}"] >= 512 << 10 for peer in {1, 2, 3, 4} - {host})


def recipe(heading):
    """The first block of commands under a heading of the manual."""
    section = (ROOT / "docs/applications.md").read_text().split(f"\n## {heading}\n")[1]
    return re.sub(r"(?m)^    ", "", re.search(r"(?m)^    .*\n(?:(?:    .*)?\n)*", section)[0])


@pytest.mark.slow
def test_ceph(lo_host, workdir):
    need("ceph-mon", "ceph-osd", "rados")
    data = os.urandom(6 << 20)
    (workdir / "original").write_bytes(data)
    in_cluster(lo_host, recipe("Ceph") + """
        for n in 3 4; do on host$n verbena stat --json > host$n.json; done""", "--hosts 4")
    assert (workdir / "copy").read_bytes() == data
    # The primary OSD passes the object on to the other.
    assert max(payload(workdir, "host3", "rx").get("10.0.0.4", 0),
               payload(workdir, "host4", "rx").get("10.0.0.3", 0)) >= len(data)


@pytest.mark.slow
def test_gloo(lo_host, workdir):
    compile_program(workdir, "g++", "gloo_allreduce.cc", "-lgloo", "-pthread",
                    header="gloo/transport/ibverbs/device.h")
    run = in_cluster(lo_host, recipe("Gloo"), "--hosts 4")
    assert sorted(run.stdout.splitlines()) == [f"rank {n} verified" for n in range(4)], run


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_librpma(lo_host, workdir, transport):
    compile_program(workdir, "gcc", "rpma_file.c", "-D_GNU_SOURCE", "-lrpma", header="librpma.h")
    data = os.urandom(4 << 20)
    for name, contents in ("original", data), ("copy", bytes(len(data))):
        (workdir / name).write_bytes(contents)
        (workdir / name).chmod(0o666)
    in_cluster(lo_host, """
        on host2 ./rpma_file 10.0.0.2 copy > output &
        await grep -qs listening output
        ./rpma_file 10.0.0.1 original 10.0.0.2
        wait $!""", f"--transport {transport}")
    assert (workdir / "copy").read_bytes() == data
