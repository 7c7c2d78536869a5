"""Runs the benchmarks of every area, or of those named, and prints one table."""

import argparse
import dataclasses
import importlib
import json
import signal
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from frame import Bench, table  # noqa: E402
from harness import Build  # noqa: E402


def parse_arguments() -> argparse.Namespace:
    areas = sorted(path.stem for path in HERE.glob("*.py") if "\ndef run(bench" in path.read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(areas))
    parser.add_argument("--pairs", type=int, default=5, help="alternated pairs for each row (5)")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose work matches")
    arguments = parser.parse_args()
    if unknown := set(arguments.areas) - set(areas):
        parser.error(f"no area {', '.join(sorted(unknown))}: choose from {', '.join(areas)}")
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    arguments.areas = arguments.areas or areas
    return arguments


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    build = Build()
    bench = Bench(build, arguments.pairs, arguments.only, build.tree / "bench-results")
    try:
        bench.output.mkdir(exist_ok=True)
        for bench.area in arguments.areas:
            with bench.attempt(bench.area):
                importlib.import_module(bench.area).run(bench)
    finally:
        build.close()
    rows = [dataclasses.asdict(row) for row in bench.rows]
    (bench.output / "table.json").write_text(json.dumps(rows, indent=1) + "\n")
    print(table(bench.rows))
    for label, notes in (("SKIPPED", bench.skipped), ("FAILED", bench.failed)):
        for note in notes:
            print(label, note)
    return 1 if bench.failed else 0


if __name__ == "__main__":
    sys.exit(main())
