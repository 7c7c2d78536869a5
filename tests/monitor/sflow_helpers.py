"""sFlow version 5 datagrams, built from the specification, and a way to send them."""

import socket
import struct
from typing import Sequence

from harness import Host

SENDER = """
import socket, struct, sys, time
data, at, pause = sys.stdin.buffer.read(), 0, float(sys.argv[2])
out = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
due = began = time.monotonic()
while at < len(data):
    size, = struct.unpack_from("!H", data, at)
    out.sendto(data[at + 2:at + 2 + size], ("127.0.0.1", int(sys.argv[1])))
    at += 2 + size
    due += pause
    if due - time.monotonic() > 0.001:
        time.sleep(max(due - time.monotonic(), 0))
print(time.monotonic() - began)
"""


def send(host: Host, port: int, datagrams: Sequence[bytes], per_second: float = 500) -> float:
    """Sends to a port on the host's loopback, and returns the seconds that it took."""
    data = b"".join(struct.pack("!H", len(one)) + one for one in datagrams)
    return float(host.run(["python3", "-c", SENDER, port, 1 / per_second], stdin=data).stdout)


def tagged(tag: int, body: bytes) -> bytes:
    return struct.pack("!II", tag, len(body)) + body


def datagram(*samples: bytes, agent: str = "192.0.2.1", uptime: int = 60000) -> bytes:
    return (struct.pack("!II4sIIII", 5, 1, socket.inet_aton(agent), 0, 1, uptime, len(samples))
            + b"".join(samples))


def flow_sample(src: str, dst: str, opcode: int, length: int = 1082, rate: int = 1000,
                tos: int = 0, after_bth: bytes = b"", udp_port: int = 4791,
                sequence: int = 1, source: int = 2, pool: int = 0, drops: int = 0) -> bytes:
    """A RoCEv2 frame of `length` bytes, FCS apart, on its way from port 2 to port 3."""
    return tagged(1, struct.pack("!8I", sequence, source, rate, pool, drops, 2, 3, 1)
                  + header_record(src, dst, opcode, length, tos, after_bth, udp_port))


def drop_notification(src: str, dst: str, reason: int, sequence: int, output: int = 3,
                      drops: int = 0) -> bytes:
    return tagged(5, struct.pack("!8I", sequence, 0, 2, drops, 2, output, reason, 1)
                  + header_record(src, dst, 4, 1082, 0, b"", 4791))


def header_record(src: str, dst: str, opcode: int, length: int, tos: int, after_bth: bytes,
                  udp_port: int) -> bytes:
    header = (bytes(12) + b"\x08\x00"
              + struct.pack("!BBHHHBBH4s4s", 0x45, tos, length - 14, 0, 0x4000, 64, 17, 0,
                            socket.inet_aton(src), socket.inet_aton(dst))
              + struct.pack("!HHHH", 49152, udp_port, length - 34, 0)
              + struct.pack("!BBHII", opcode, 0, 0xffff, 17, 1) + after_bth)
    header = header.ljust(min(length, 128), b"\0")
    return tagged(1, struct.pack("!IIII", 1, length + 4, 4, len(header))
                  + header + bytes(-len(header) % 4))


def counter_sample(index: int, octets: int, packets: int, sequence: int = 1,
                   name: bytes = b"", fcs_errors: int = 0) -> bytes:
    """A 100 Gb/s port that counts only its incoming octets and unicast packets."""
    none = 0xffffffff
    records = [tagged(1, struct.pack("!IIQIIQ6IQ6I", index, 6, 10**11, 1, 3, octets, packets,
                                     *[none] * 5, 2**64 - 1, *[none] * 5, 0))]
    if fcs_errors:
        records.append(tagged(2, struct.pack("!13I", 0, fcs_errors, *[0] * 11)))
    if name:
        records.append(tagged(1005, struct.pack("!I", len(name)) + name + bytes(-len(name) % 4)))
    return tagged(2, struct.pack("!III", sequence, index, len(records)) + b"".join(records))
