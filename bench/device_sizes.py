"""Throughput over message sizes from 8 B to 8 MiB, as sizes.csv and sizes.svg."""

import subprocess
from functools import partial
from pathlib import Path

from device_peers import UCX_SHARED_MEMORY, UCX_TCP, ucx
from harness import Host, need
from harness.device import Ends

SIZES = [8 << shift for shift in range(0, 21, 2)]

PLOT = """
set terminal svg size 820,460 font "sans-serif,13" background "white"
set output "sizes.svg"
set datafile separator ","
set key top left Left reverse autotitle columnhead
set logscale x 2
set logscale y
set xrange [8:8388608]
set xtics (%s)
set grid
set xlabel "message size"
set ylabel "GB/s"
plot for [i=2:%d] "sizes.csv" using 1:i with linespoints linewidth 2 pointsize 0.6 \
    dashtype 1 + (i > 4)
"""


def count(size: int) -> int:
    return min(200_000, (1 << 30) // size)


def writes(ends: Ends, flags: str, size: int) -> float:
    # With large messages the rate's six decimals say too little, and with small ones the MiB/s.
    row = ends.perftest("ib_write_bw", f"-s {size} -n {count(size)} -N {flags}")[0]
    return row[3] * 2**20 / size if size > 4096 else row[4] * 1e6


def tags(host: Host, transports: str, size: int) -> float:
    return ucx(host, transports, "tag_bw", size, count(size))[1]


def label(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB')[power]}"


def plot(host: Host, output: Path) -> None:
    need("gnuplot")
    series = {
        "Verbena on one host": partial(writes, Ends(host, host), ""),
        "Verbena --wire": partial(writes, Ends(host, host, "--wire"), ""),
        "Verbena iWARP": partial(writes, Ends(host, host, "--transport iwarp"), "-R"),
        "UCX over shared memory": partial(tags, host, UCX_SHARED_MEMORY),
        "UCX over TCP": partial(tags, host, UCX_TCP),
    }
    lines = [["bytes", *series]]
    lines += [[str(size), *(f"{rate(size) * size / 1e9:.4g}" for rate in series.values())]
              for size in SIZES]
    (output / "sizes.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    tics = ", ".join(f'"{label(size)}" {size}' for size in SIZES)
    subprocess.run("gnuplot", input=PLOT % (tics, len(lines[0])), text=True, cwd=output, check=True)
    print(f"The plot over message sizes is {output / 'sizes.svg'}")
