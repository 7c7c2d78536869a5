"""A container on a stock kernel: RDMA netlink answers, and /dev has no infiniband folder."""

import pytest

from harness import need

OPEN_NETLINK = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
NETLINK_ROUTE, NETLINK_RDMA = 0, 20
assert libc.socket(16, 3, NETLINK_ROUTE) >= 0
assert libc.socket(16, 3, NETLINK_RDMA) < 0 and ctypes.get_errno() == errno.EPROTONOSUPPORT
"""

IN_A_CONTAINER = """
set -e
ip link set lo up
mount -t tmpfs none /dev/infiniband
cut -d' ' -f1 /proc/modules >/dev/infiniband/modules
for transport in roce iwarp; do
    {verbena} doctor --transport $transport
done
cut -d' ' -f1 /proc/modules | diff /dev/infiniband/modules -
{verbena} run -- rdma link
"""


def test_only_rdma_netlink_is_refused(lo_host):
    lo_host.run(lo_host.rdma(["/usr/bin/python3", "-c", OPEN_NETLINK]))


@pytest.mark.ci
def test_librdmacm_works_where_the_kernel_has_its_own_rdma_cm(rxe_lab, build):
    need("rdma")
    script = IN_A_CONTAINER.format(verbena=build.tree / "bin/verbena")
    output = rxe_lab.guest.run(["unshare", "-mn", "sh", "-c", script], timeout=120).output
    assert output.count("librdmacm connects on 127.0.0.1") == 2
    assert "link rxe" in output
