"""Registration caches hear of a heap that shrinks under `check`, and so use no stale region."""

import subprocess
from pathlib import Path

import pytest

from harness import need
from harness.cluster import need_cluster

LAYERS = {
    "ucx": {"pml": "ucx", "opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any"},
    "libfabric": {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "verbs;ofi_rxm"},
}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_open_mpi_frees_cached_buffers(lo_host, layer):
    need("mpirun", "mpicc")
    need_cluster(lo_host)
    subprocess.run(["mpicc", "-o", lo_host.dir / "heap", Path(__file__).parent / "mpi_heap.c"],
                   check=True, umask=0o022)
    (lo_host.dir / "known").write_text("buffer-freed function uct_iface_mp_chunk_release\n")
    settings = {**LAYERS[layer], "btl": "self", "mpi_yield_when_idle": 1, "rtc": "^hwloc"}
    job = lo_host.start(["verbena", "check", "--suppress", "known", "--", "verbena", "cluster",
                         "--", "mpirun", "--bind-to", "none", "-H", "host1,host2",
                         *(word for item in settings.items() for word in ("--mca", *item)),
                         "env", "UCX_TLS=rc_verbs,ud_verbs", "FI_MR_CACHE_MONITOR=memhooks",
                         "./heap"], env={"TMPDIR": lo_host.dir})
    job.wait()
    assert job.stdout.count("verified") == 2
