"""The frame of the benchmarks: alternated runs, median ratios, and one table.

An area is a module bench/AREA.py with a function `run(bench: Bench) -> None`.
"""

import contextlib
import re
import statistics
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Optional

from harness import Build, Network, Unavailable

Measure = Callable[[], float]


@dataclass
class Row:
    """`value` and `peer` are medians. `ratio` is the median of the pairs' ratios."""

    area: str
    work: str
    unit: str
    value: float
    against: str = ""
    peer: Optional[float] = None
    ratio: Optional[float] = None
    spread: Optional[tuple[float, float]] = None
    at_least: Optional[float] = None
    at_most: Optional[float] = None

    def verdict(self) -> str:
        judged = self.value if self.ratio is None else self.ratio
        if self.at_least is not None:
            return f">= {self.at_least:g} {'met' if judged >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"<= {self.at_most:g} {'met' if judged <= self.at_most else 'MISSED'}"
        return ""

    def cells(self) -> list[str]:
        spread = f" ({self.spread[0]:.2f} to {self.spread[1]:.2f})" if self.spread else ""
        return [self.area, self.work, amount(self.value, self.unit), self.against,
                amount(self.peer, self.unit),
                "" if self.ratio is None else f"{self.ratio:.2f}{spread}", self.verdict()]


def amount(value: Optional[float], unit: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def table(rows: list[Row]) -> str:
    """Markdown, aligned so that it reads well in a terminal too."""
    lines = [["area", "work", "Verbena", "against", "peer", "ratio (range)", "target"]]
    lines += [row.cells() for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


class Bench:
    """What an area measures with. Files that it makes, such as plots, go to `output`."""

    def __init__(self, build: Build, pairs: int, only: str, output: Path) -> None:
        self.build = build
        self.pairs = pairs
        self.output = output
        self.area = ""
        self.rows: list[Row] = []
        self.skipped: list[str] = []
        self.failed: list[str] = []
        self._only = re.compile(only)

    def network(self) -> Network:
        """Use it in a `with` statement: `network.host()` is a namespace on a 1500-byte veth."""
        return Network(self.build)

    def wants(self, work: str) -> bool:
        return bool(self._only.search(work))

    @contextlib.contextmanager
    def attempt(self, work: str) -> Iterator[None]:
        """Notes a part that cannot run here, or that fails, and lets the others go on."""
        try:
            yield
        except Unavailable as lack:
            self.skipped.append(f"{work}: {lack}")
        except Exception:
            self.failed.append(f"{work}: {traceback.format_exc()}")

    def compare(self, work: str, ours: Measure, against: str, theirs: Measure, unit: str, *,
                at_least: Optional[float] = None, at_most: Optional[float] = None) -> None:
        """Runs the two in turn. The target is for the ratio of ours to theirs."""
        if not self.wants(work):
            return
        with self.attempt(work):
            runs = [(ours(), theirs()) for _ in range(self.pairs)]
            self.record(work, against, runs, unit, at_least=at_least, at_most=at_most)

    def record(self, work: str, against: str, runs: list[tuple[float, float]], unit: str, *,
               at_least: Optional[float] = None, at_most: Optional[float] = None) -> None:
        """Adds a row from pairs (ours, theirs) that the caller has measured in turn."""
        ratios = [ours / theirs for ours, theirs in runs]
        value, peer = (statistics.median(side) for side in zip(*runs))
        self._add(Row(self.area, work, unit, value, against, peer, statistics.median(ratios),
                      (min(ratios), max(ratios)), at_least, at_most))

    def figure(self, work: str, measure: Measure, unit: str, *, at_least: Optional[float] = None,
               at_most: Optional[float] = None) -> None:
        """Measures, once, something that has no peer, such as memory."""
        if not self.wants(work):
            return
        with self.attempt(work):
            self._add(Row(self.area, work, unit, measure(), at_least=at_least, at_most=at_most))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        print("  ".join(filter(None, row.cells())), file=sys.stderr, flush=True)
