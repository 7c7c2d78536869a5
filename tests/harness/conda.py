"""conda-forge's builds, which are newer than Debian's. .ci/setup.d/conda installs them."""

import os
from pathlib import Path

from .needs import Unavailable


def conda(name: str) -> Path:
    """A file of that environment, such as bin/ucx_perftest."""
    path = Path(os.environ.get("VERBENA_TEST_CONDA", "/var/tmp/verbena-conda")) / name
    if not path.exists():
        raise Unavailable("needs conda-forge's rdma-core and UCX: run .ci/setup.d/conda")
    return path
