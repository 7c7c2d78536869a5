"""Against the kernel's Soft-RoCE, in both directions, over IPv4 and IPv6."""

import re
import struct
import zlib

import pytest

from harness import wait_until
from harness.conda import conda
from harness.device import Ends

pytestmark = pytest.mark.ci


@pytest.fixture(params=["to-rxe-ipv4", "to-rxe-ipv6", "from-rxe-ipv4", "from-rxe-ipv6"])
def ends(request, rxe_lab):
    machines = [rxe_lab.guest, rxe_lab.host]
    if request.param.startswith("from"):
        machines.reverse()
    return Ends(*machines, ipv6=request.param.endswith("6"))


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_pingpong(ends, kind):
    ends.pingpong(kind, "-n 20 -g 1")


@pytest.mark.parametrize("tool", ["ib_write_bw", "ib_read_bw", "ib_atomic_bw"])
def test_perftest(ends, tool):
    # The emulated guest can stall for longer than the default timeout allows.
    assert ends.perftest(tool, "-n 20 -x 1 -u 18")[0][1] == 20


def test_every_byte(ends, build):
    ends.transfer(build)


def test_rxes_flush_has_our_headers_and_an_icrc_of_its_own(rxe_lab, build):
    """rxe sums a Flush's headers twice. Only conda-forge's rdma-core is new enough to post one."""
    host, guest = rxe_lab.host, rxe_lab.guest
    program, port = build.program("verbs_flusher"), host.free_port()
    server = host.start(host.rdma([program, host.address, port], "--capture flush.pcap"))
    server.wait_for("listening")
    guest.start(["env", f"LD_LIBRARY_PATH={conda('lib')}", program, guest.address, port,
                 host.address])
    # IPv4 and UDP; the BTH; a FETH for global visibility of a range; the RETH; the ICRC.
    flush = re.compile(rb"(\x45.{21}\x12\xb7.{4})(\x1c.{11}\0\0\0\x01.{12}\0\0\x20\0)(.{4})", re.S)
    wait_until(lambda: flush.search((host.dir / "flush.pcap").read_bytes()), "a Flush", 40)
    outer, headers, icrc = flush.search((host.dir / "flush.pcap").read_bytes()).groups()
    masked = bytearray(b"\xff" * 8 + outer + headers)
    for at in (1, 8, 10, 11, 26, 27, 32):
        masked[8 + at] = 0xff
    # A socket does not show the IPv4 identification, so the capture lacks that of a bad packet.
    assert any(struct.pack("<I", zlib.crc32(masked[:12] + struct.pack(">H", ip_id) + masked[14:]
                                            + headers)) == icrc for ip_id in range(65536))


@pytest.mark.slow
def test_every_byte_through_faults(ends, build):
    ends.options = "--fault loss=1%,dup=1%,reorder=1%,corrupt=1%,seed=1"
    ends.transfer(build, "rc")
