"""Puts `verbena check` or `trace` where a test has `verbena run`, and judges the reports."""

import contextlib
import itertools
import re
import shutil
import signal
from typing import Optional, Sequence

from .build import ROOT, Build, open_directory
from .process import Process


def documented_errors() -> dict[str, str]:
    """The suppression for each error that docs/applications.md lists, by function or library."""
    section = (ROOT / "docs/applications.md").read_text().partition("\n### Errors\n")[2]
    lines = re.findall(r"^\|[^|]+\| `([^`]+)` \|", section.split("\n#")[0], re.M)
    return {line.split()[2]: line for line in lines}


class Watcher:
    """`errors` and `maybe` name the documented errors that must and may be found.

    Those are suppressed, so that each program keeps its own exit status.
    """

    def __init__(self, build: Build, tool: str, errors: Sequence[str],
                 maybe: Sequence[str]) -> None:
        self.build, self.tool, self.errors = build, tool, errors
        known = documented_errors()
        self.dir = open_directory()
        self._numbers = itertools.count()
        self._processes: list[Process] = []
        self._file = self.dir / "documented.supp"
        self._file.write_text("".join(f"{known[name]}\n" for name in (*errors, *maybe)))
        self._file.chmod(0o644)

    def command(self) -> list[str]:
        """The words that take the place of `verbena run`. Reports go to a file of their own."""
        known = ["--suppress", str(self._file)] if self.tool == "check" else []
        return [str(self.build.verbena), self.tool, *known,
                "--log", str(self.dir / f"{next(self._numbers)}.log")]

    def started(self, process: Process) -> None:
        if str(self.dir) in process.label:
            self._processes.append(process)

    @property
    def reports(self) -> str:
        return "".join(path.read_text(errors="replace") for path in sorted(self.dir.glob("*.log")))

    def judge(self, warnings: Optional[Sequence[str]]) -> None:
        """Ends the servers first. If `warnings` is given, each must hold one of its phrases."""
        for server in self._processes:
            if server.running:
                server.signal(signal.SIGTERM)
                with contextlib.suppress(AssertionError):  # tgtd ignores it, and is killed
                    server.wait(5, status=None)
        text = self.reports
        if self.tool == "trace":
            assert re.search(r"^verbena: traced [1-9]", text, re.M), text
            return
        assert re.search(r"^verbena: \d+ errors? and \d+ warnings? in [1-9]", text, re.M), text
        assert not re.search("^verbena: error|could not be checked", text, re.M), text
        for line, name in enumerate(self.errors, 1):
            assert f" by {self._file}, line {line}\n" in text, f"{name} was not found:\n{text}"
        for warning in re.findall(r"^verbena: warning.*\n.*", text, re.M):
            assert warnings is None or any(phrase in warning for phrase in warnings), text

    def close(self) -> None:
        shutil.rmtree(self.dir, ignore_errors=True)
