"""What conda-forge's rdma-core has and Debian's lacks."""

import pytest

from harness.conda import conda

pytestmark = pytest.mark.ci

EVENTS = """
import ctypes, socket, struct, sys
from ctypes import byref, c_uint64, c_void_p
cm = ctypes.CDLL(sys.argv[1], use_errno=True)
cm.rdma_create_event_channel.restype = c_void_p
ADDRINFO_RESOLVED, USER, RAI_DNS = 16, 18, 0x20
channel, made = c_void_p(cm.rdma_create_event_channel()), c_void_p()
assert not cm.rdma_create_id(channel, byref(made), None, 0x106)

def event():
    got = c_void_p()
    assert not cm.rdma_get_cm_event(channel, byref(got))
    owner, _, kind, status, argument = struct.unpack("PPiiQ", ctypes.string_at(got, 32))
    assert owner == made.value and not cm.rdma_ack_cm_event(got)
    return kind, status, argument

assert not cm.rdma_write_cm_event(made, USER, -7, c_uint64(0x1122334455667788))
assert event() == (USER, -7, 0x1122334455667788)
hints = struct.pack("iiii", RAI_DNS, socket.AF_INET, 2, 0x106).ljust(128, bytes(1))
assert not cm.rdma_resolve_addrinfo(made, b"127.0.0.1", b"7471", hints)
assert event()[:2] == (ADDRINFO_RESOLVED, 0)
assert not cm.rdma_query_addrinfo(made, byref(c_void_p()))
assert not cm.rdma_destroy_id(made)
"""

ECHO = """
import socket, sys
ours = socket.socket()
if len(sys.argv) > 2:
    ours.bind((sys.argv[1], 7471))
    ours.listen()
    print("listening", flush=True)
    ours = socket.socket(fileno=ours._accept()[0], family=2, type=1, proto=0)
    ours.send(ours.recv(5))
    ours.recv(1)
else:
    ours.connect((sys.argv[1], 7471))
    ours.send(b"hello")
    print(ours.recv(5).decode())
"""


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_written_events_and_resolve_addrinfo(lo_host, transport):
    lo_host.run(lo_host.rdma(["/usr/bin/python3", "-c", EVENTS, conda("lib/librdmacm.so.1")],
                             f"--transport {transport}"))


@pytest.mark.parametrize("order", ["$RS:$LD_PRELOAD", "$LD_PRELOAD:$RS"])
def test_librspreload_on_either_side_of_us(veth_host, order):
    def echo(*words):
        return veth_host.start(veth_host.rdma(
            ["sh", "-c", f'LD_PRELOAD={order} exec "$@"', "sh", "/usr/bin/python3", "-c", ECHO,
             veth_host.address, *words]), env={"RS": str(conda("lib/rsocket/librspreload.so"))})

    echo("serve").wait_for("listening")
    assert not veth_host.listens(7471), "it is a plain TCP socket"
    assert echo().wait().stdout == "hello\n"
