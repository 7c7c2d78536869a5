"""dump and analyze beside tshark and tcpdump, in CPU time, and their memory on a long capture."""

import functools
import os
import resource
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Iterator, Union

from frame import Bench
from harness import need
from harness.device import status_field

PACKETS = 500_000
QPS = 16
Command = list[Union[str, Path]]

OUTER = struct.Struct(">BBHHHBBH4s4sHHHHBBHB3s")  # IPv4, UDP and the BTH up to its PSN

# What each QP does in turn: (is an answer, opcode, PSN, extended headers, payload).
RETH = struct.pack(">QII", 0x7F0000001000, 0x1234, 3000)
AETH = struct.pack(">I", 0x1F000000)
ROUND = [
    (0, 4, 0, b"", 64),
    (1, 17, 0, AETH, 0),
    (0, 6, 1, RETH, 1024),
    (0, 7, 2, b"", 1024),
    (0, 8, 3, b"", 952),
    (1, 17, 3, AETH, 0),
    (0, 12, 4, RETH[:12] + struct.pack(">I", 512), 0),
    (1, 16, 4, AETH, 512),
    (0, 4, 5, b"", 16),
    (1, 17, 5, AETH, 0),
]


def frames(rounds: int) -> Iterator[bytes]:
    """RoCEv2 with correct ICRCs and PSNs that go on, so that nothing is skipped as a repeat."""
    hosts = (bytes([10, 0, 0, 1]), bytes([10, 0, 0, 2]))
    for turn in range(rounds):
        qp = turn % QPS
        for answer, opcode, psn, headers, size in ROUND:
            psn = (qp * 1_000_000 + turn // QPS * 6 + psn) % 2**24
            rest = struct.pack(">I", 1 << 31 | psn) + headers + bytes(size)
            sent, masked = (
                OUTER.pack(
                    0x45,
                    ones,
                    40 + len(rest),
                    0,
                    0x4000,
                    64 | ones,
                    17,
                    ones * 257,
                    hosts[answer],
                    hosts[1 - answer],
                    50000 + qp,
                    4791,
                    20 + len(rest),
                    ones * 257,
                    opcode,
                    0,
                    0xFFFF,
                    ones,
                    bytes([0, 1 + answer, qp]),
                )
                for ones in (0, 0xFF)
            )
            icrc = struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked + rest))
            yield b"\2" + bytes(5) + b"\2" + bytes(4) + b"\1\x08\0" + sent + rest + icrc


def capture(packets: int) -> Iterator[bytes]:
    yield struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
    for number, frame in enumerate(frames(packets // len(ROUND))):
        seconds, microseconds = divmod(3 * number, 10**6)
        yield struct.pack(
            "<4I", 1_700_000_000 + seconds, microseconds, len(frame), len(frame)
        ) + frame


def packets_a_cpu_second(command: Command) -> float:
    need(str(command[0]))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
        env={**os.environ, "TZ": "UTC"},
        timeout=900,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return PACKETS / (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def peak_mib(commands: list[Command]) -> list[float]:
    """Pipes ten times the packets to all at once, and reads their peaks just before the end."""
    processes = [
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=1 << 20,
            pipesize=1 << 20,
        )
        for command in commands
    ]
    pipes = [process.stdin for process in processes if process.stdin]
    for piece in capture(10 * PACKETS):
        for pipe in pipes:
            pipe.write(piece)
    peaks = [status_field(process.pid, "VmHWM") / 1024 for process in processes]
    for pipe in pipes:
        pipe.close()
    assert not any([process.wait(timeout=120) for process in processes]), "a command failed"
    return peaks


def run(bench: Bench) -> None:
    verbena = bench.build.verbena
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "roce.pcap"
        with path.open("wb") as file:
            file.writelines(capture(PACKETS))
        tshark: Command = ["tshark", "-n", "-r", path]
        rows: list[tuple[str, Command, str, Command, float]] = [
            ("dump", [verbena, "dump", "-r", path], "tshark", tshark, 25),
            ("analyze", [verbena, "analyze", path], "tshark", tshark, 25),
            (
                "dump",
                [verbena, "dump", "-r", path],
                "tcpdump -nn",
                ["tcpdump", "-nn", "-r", path],
                1.5,
            ),
        ]
        for name, ours, peer, theirs, target in rows:
            bench.compare(
                f"{name}, 500,000 packets",
                functools.partial(packets_a_cpu_second, ours),
                peer,
                functools.partial(packets_a_cpu_second, theirs),
                "packets/CPU s",
                at_least=target,
            )

    peaks = functools.cache(
        lambda: peak_mib([[verbena, "dump", "-r", "-"], [verbena, "analyze", "-", "--html", "-"]])
    )
    bench.figure("dump, memory at 5,000,000 packets", lambda: peaks()[0], "MiB", at_most=64)
    bench.figure("analyze, memory at 5,000,000 packets", lambda: peaks()[1], "MiB", at_most=64)
