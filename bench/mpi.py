"""Open MPI's collectives between two ranks, over UCX on the device and on UCX's own transports."""

import subprocess
from functools import partial
from pathlib import Path

from device_peers import UCX_SHARED_MEMORY, UCX_TCP
from frame import Bench
from harness import Host, need

SOURCE = Path(__file__).parents[1] / "tests/applications/programs/collective_times.c"
UCX_VERBS = "rc_verbs,ud_verbs,self"
MPIRUN = ("mpirun.openmpi -n 2 --oversubscribe --bind-to none --mca pml ucx --mca btl self "
          "--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any")
SIZES = {"4 KiB": 4096, "1 MiB": 1 << 20}


def microseconds(host: Host, program: list[str], transports: str, options: str = "") -> float:
    rank = host.rdma(program, options) if transports == UCX_VERBS else program
    job = host.run([*MPIRUN.split(), "-x", f"UCX_TLS={transports}", *rank],
                   env={"TMPDIR": str(host.dir)})
    return float(job.stdout.split()[-2])


def run(bench: Bench) -> None:
    with bench.attempt("MPI"), bench.network() as network:
        need("mpirun.openmpi", "mpicc.openmpi")
        host = network.host()
        program = host.dir / SOURCE.stem
        subprocess.run(["mpicc.openmpi", "-O2", "-o", program, SOURCE], check=True, umask=0o022)
        for collective in "alltoall", "allreduce":
            for label, size in SIZES.items():
                time = partial(microseconds, host, [str(program), collective, str(size)])
                bench.compare(f"one host, MPI {collective}, {label}", partial(time, UCX_VERBS),
                              "UCX, shared memory", partial(time, UCX_SHARED_MEMORY), "us")
                bench.compare(f"wire, MPI {collective}, {label}",
                              partial(time, UCX_VERBS, "--wire"),
                              "UCX, TCP", partial(time, UCX_TCP), "us")
