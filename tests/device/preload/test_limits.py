"""Under a low limit, a CM connection works, fails or waits: no signal, and no spinning."""

import pytest

pytestmark = pytest.mark.parametrize("transport", ["roce", "iwarp"])


def converse(host, options, limit=(), status=0):
    program = host.build.program("preload_small_stack")
    # Through a pipe, since a limit on the size of files would hit the test's own output.
    script = 'set -o pipefail; "$@" 2>&1 | cat'
    command = host.rdma(["prlimit", *limit, program, 1 if limit else 60], options)
    return host.run(["bash", "-c", script, "bash", *command], status=status)


@pytest.mark.parametrize("more", ["", "--wire --explain --log log --capture c.pcap"])
def test_the_smallest_stack_is_enough(lo_host, transport, more):
    assert converse(lo_host, f"--transport {transport} {more}").stdout == "passed\n"


@pytest.mark.parametrize("limits", [
    [f"--nofile={count}:4096" for count in range(4, 40, 3)],
    ["--fsize=0", "--fsize=4096", "--fsize=1000000"],
    [f"--as={megabytes << 20}" for megabytes in (12, 16, 24, 48, 96)],
    ["--nproc=1"],
], ids=["descriptors", "file-size", "address-space", "threads"])
def test_low_limits(lo_host, transport, limits):
    for limit in limits:
        run = converse(lo_host, f"--transport {transport} --explain", [limit], status=None)
        assert run.returncode in (0, 1), run
