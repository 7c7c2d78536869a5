"""The programs that the rules are tried on, and what `verbena check` must say of each.

An example has its tags in a comment, `/* tested as: TAG... */`, and a case as its last argument.

    warning        the finding is a warning, and the program gets no error
    hangs          the broken program never ends: it is terminated once the report is out
    no-iwarp       RoCE only
    iwarp          iWARP only
    no-rxe         it needs Verbena's device
    rxe            only on the kernel's rxe
    slow           only in the slow tier
    no-threads     not from several threads at once
    clean          a legal program gets no warning either
    unportable     with `clean`: but for not-portable, since it needs what some adapter lacks
    --OPTION[=X]   an option for `verbena check`; implies no-rxe
"""

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import ROOT

EXAMPLES = ROOT / "examples/rules"
TAGS = {"warning", "hangs", "no-iwarp", "iwarp", "no-rxe", "rxe", "slow", "no-threads", "clean",
        "unportable"}
MARK = re.compile(r"/\* reported\b")
CASE = re.compile(r'^(?:BROKEN\((\w+),\s+"([\w-]+)",|LEGAL\((\w+),)\s+"([^"]*)"\)\n\{\n.*?^\}$',
                  re.M | re.S)

# The options of `check`, and of the program.
WAYS = {
    "post_send": ([], []),
    "wr": ([], ["--wr"]),
    "threads": ([], ["--threads"]),
    "wire": (["--wire"], ["--wr", "--threads"]),
    "iwarp": (["--transport", "iwarp"], []),
    "iwarp-wr": (["--transport", "iwarp"], ["--wr", "--threads"]),
}


@dataclass
class Subject:
    name: str
    source: Path
    command: list      # the program's path in the build, and its first words
    rule: str          # that it is about, if any
    broken: bool
    lines: set         # that the finding's stacks must name
    tags: set

    def __post_init__(self):
        self.options = sorted(tag for tag in self.tags if tag.startswith("--"))
        assert not self.tags - TAGS - set(self.options), f"{self.name} has an unknown tag"

    def suits(self, way):
        options, flags = WAYS[way]
        return not (self.tags & {"rxe", "no-iwarp" if "iwarp" in options else "iwarp"} or
                    "--threads" in flags and "no-threads" in self.tags)

    def suits_rxe(self):
        return not (self.options or self.tags & {"no-rxe", "iwarp"})

    def argv(self, build, flags=()):
        return [build.dir / self.command[0], *self.command[1:], *flags]


def marked(text, first=1):
    return {number for number, line in enumerate(text.splitlines(), first) if MARK.search(line)}


def examples():
    for source in sorted(EXAMPLES.glob("*.c")):
        text, rule = source.read_text(), source.stem
        tags = set(" ".join(re.findall(r"/\* tested as: (.*?) \*/", text)).split())
        assert marked(text), f"{source.name} marks no line as reported"
        yield Subject(rule, source, [f"examples/rules/{rule}"], rule, True, marked(text), tags)
        yield Subject(f"{rule}-mended", source, [f"examples/rules/{rule}-mended"], rule, False,
                      set(), tags | {"clean"})


def cases():
    for source in sorted(Path(__file__).parent.glob("*.c")):
        text = source.read_text()
        found = list(CASE.finditer(text))
        assert len(found) == len(re.findall(r"^(BROKEN|LEGAL)\(", text, re.M)), source
        for match in found:
            broken, rule, legal, tags = match.groups()
            yield Subject(f"{source.stem}.{broken or legal}", source,
                          [f"programs/rules_{source.stem}", broken or legal], rule, bool(broken),
                          marked(match[0], text.count("\n", 0, match.start()) + 1),
                          set(tags.split()))


def matrix(subjects, tier_of):
    """Parameters (subject, way). `tier_of` gives a mark's name or None."""
    return [pytest.param(subject, way, id=f"{subject.name}-{way}",
                         marks=[getattr(pytest.mark, tier)] if tier else [])
            for subject in subjects for way in WAYS if subject.suits(way)
            for tier in [tier_of(subject, way)]]


def read_findings(text):
    return [json.loads(line) for line in text.splitlines()]


def run_check(host, subject, options=(), flags=()):
    """Returns the ended process and its findings."""
    own = [] if host.namespace else ["--address", host.address]
    process = host.start(["verbena", "check", "--json", "findings.json", *own, *options,
                          *subject.options, "--", *subject.argv(host.build, flags)])
    if subject.broken and "hangs" in subject.tags:
        process.wait_for(rf"(error|warning): {subject.rule}\b", timeout=60)
        process.signal(signal.SIGTERM)
    process.wait(status=None)
    return process, read_findings((host.dir / "findings.json").read_text())


def lines_named(finding, source):
    return {frame["line"] for stack in finding["stacks"] for frame in stack["frames"]
            if Path(frame["file"] or "").name == source.name}


def judge(subject, status, findings, shown):
    errors = {finding["rule"] for finding in findings if finding["severity"] == "error"}
    if not subject.broken:
        assert not errors and status == 0, shown
        # An example may need a feature that some adapter lacks.
        unportable = subject.rule not in (None, "not-portable") or "unportable" in subject.tags
        others = {"not-portable"} if unportable else set()
        assert "clean" not in subject.tags or {each["rule"] for each in findings} <= others, shown
        return
    severity = "warning" if "warning" in subject.tags else "error"
    assert errors == ({subject.rule} if severity == "error" else set()), shown
    named = [lines_named(finding, subject.source) for finding in findings
             if (finding["rule"], finding["severity"]) == (subject.rule, severity)]
    assert any(subject.lines <= lines for lines in named), f"{subject.lines}, {named}: {shown}"
    if "hangs" not in subject.tags:  # 1 is the program's own, where the mistake made it fail
        assert status in (1, 3 if errors else 0), shown
