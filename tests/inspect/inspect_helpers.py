"""Reading, changing and making captures, with no help from the code under test."""

import ipaddress
import json
import struct
import subprocess
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from harness import ROOT, shared

LAB = ROOT / "tests/captures"
US, MS = 1000, 1000_000
LOSS = {
    "no-answer",
    "fabric-loss",
    "read-response-loss",
    "timeout",
    "tcp-loss",
    "capture-loss",
    "capture-gap",
    "sequence-gaps",
}
SEND_FIRST, SEND_LAST, SEND, WRITE, READ, RESPONSE, ACK, CNP = 0, 2, 4, 10, 12, 16, 17, 0x81


@dataclass(frozen=True)
class Frame:
    time: int
    data: bytes
    length: int = 0

    def holding(self, data):
        return Frame(self.time, data)

    def cut(self, size):
        return Frame(self.time, self.data[:size], len(self.data))

    def later(self, nanoseconds):
        return replace(self, time=self.time + nanoseconds)


def capture(name):
    """A lab capture, or one of the reference data such as "public/rxe-cm"."""
    return shared(f"captures/{name}.pcap") if "/" in name else LAB / f"{name}.pcap"


def read(source):
    data = (source if isinstance(source, Path) else capture(source)).read_bytes()
    order = "<" if data[3] == 0xA1 else ">"
    unit = 1 if b"\x3c" in data[:4] else US
    frames, at = [], 24
    while at < len(data):
        seconds, fraction, size, length = struct.unpack_from(order + "4I", data, at)
        assert at + 16 + size <= len(data), "the file ends in the middle of a frame"
        frames.append(
            Frame(
                seconds * 10**9 + fraction * unit,
                data[at + 16:at + 16 + size],
                length if length > size else 0,
            )
        )
        at += 16 + size
    return frames


def pcap(frames, link=1, order="<"):
    parts = [struct.pack(order + "IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 262144, link)]
    for frame in frames:
        parts += [
            struct.pack(
                order + "4I",
                *divmod(frame.time, 10**9),
                len(frame.data),
                frame.length or len(frame.data),
            ),
            frame.data,
        ]
    return b"".join(parts)


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", kind) + size + body + size


def pcapng(interfaces, packets, order="<"):
    """An interface is a link type, a snap length and perhaps options; a packet, its number and a
    frame."""
    return b"".join([
        block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order),
        *(block(1, struct.pack(order + "HHI", link, 0, snap) + b"".join(options), order)
          for link, snap, *options in interfaces),
        *(block(6, struct.pack(order + "5I", interface, *divmod(frame.time // 1000, 2**32),
                               len(frame.data), frame.length or len(frame.data)) + frame.data,
                order)
          for interface, frame in packets),
    ])


def one_line(done):
    (line,) = done.stderr.decode().splitlines()
    assert line.startswith("verbena: ")
    return line


def ipv4(source, destination, protocol, payload, tos=0, ident=0):
    return (
        struct.pack(
            ">BBHHHBBH4s4s",
            0x45,
            tos,
            20 + len(payload),
            ident,
            0x4000,
            64,
            protocol,
            0,
            ipaddress.IPv4Address(source).packed,
            ipaddress.IPv4Address(destination).packed,
        )
        + payload
    )


def ethernet(payload, kind=0x0800):
    return bytes.fromhex("020000000002" "020000000001") + struct.pack(">H", kind) + payload


def udp(payload, port, source_port=50000):
    return struct.pack(">4H", source_port, port, 8 + len(payload), 0) + payload


def roce(source, destination, opcode, qp, psn, rest=b"", port=50000, tos=0, ident=0):
    """A RoCEv2 frame between 10.0.0.SOURCE and 10.0.0.DESTINATION, with its ICRC."""
    pad = -len(rest) % 4
    bth = struct.pack(">BBHII", opcode, pad << 4, 0xFFFF, qp, 1 << 31 | psn % 2**24)
    packet = ipv4(
        0x0A000000 + source,
        0x0A000000 + destination,
        17,
        udp(bth + rest + bytes(pad + 4), 4791, port),
        tos,
        ident,
    )[:-4]
    masked = bytearray(packet)
    for at in (1, 8, 10, 11, 26, 27, 32):
        masked[at] = 0xFF
    return ethernet(packet + struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked)))


def aeth(syndrome=0x1F, msn=0):
    return struct.pack(">I", syndrome << 24 | msn)


def reth(length):
    return struct.pack(">QII", 0x1000, 0x77, length)


def sflow(data):
    record = struct.pack(">4I", 1, len(data) + 4, 4, len(data)) + data + bytes(-len(data) % 4)
    sample = struct.pack(">10I", 1, 3, 64, 64, 0, 3, 4, 1, 1, len(record)) + record
    return struct.pack(">9I", 5, 1, 0x0A090001, 0, 1, 1000, 1, 1, len(sample)) + sample


def timed(packets, step=20 * US):
    return [Frame(1_700_000_000 * 10**9 + i * step, data) for i, data in enumerate(packets)]


class Verbena:
    """Runs the command on a named capture, a path, a list of frames or the bytes of a file."""

    def __init__(self, build):
        self.path = build.verbena

    def run(self, *words, stdin=b"", status=0):
        done = subprocess.run(
            [self.path, *map(str, words)], input=stdin, capture_output=True, timeout=120
        )
        assert done.returncode == status, done.stderr
        return done

    def on(self, command, source, *words, status=0):
        if isinstance(source, list):
            source = pcap(source)
        piped = isinstance(source, bytes)
        name = "-" if piped else capture(source) if isinstance(source, str) else source
        return self.run(
            command,
            *["-r"] * (command == "dump"),
            name,
            *words,
            stdin=source if piped else b"",
            status=status,
        )

    def packets(self, source, *words):
        lines = self.on("dump", source, "--json", *words).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def lines(self, source, *words):
        return self.on("dump", source, *words).stdout.decode().splitlines()

    def analyze(self, source, *words):
        return json.loads(self.on("analyze", source, "--json", *words).stdout)


def findings(report):
    return {finding["id"] for finding in report["findings"]}


def finding(report, name):
    return next(finding for finding in report["findings"] if finding["id"] == name)


def essence(packets):
    """What does not depend on how a packet was carried or numbered."""
    keys = ("src", "dst", "opcode", "dest_qp", "psn", "icrc", "ddp", "rdmap", "payload_length")
    return [[packet.get(key) for key in keys] for packet in packets]
