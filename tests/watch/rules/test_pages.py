"""A rule's page quotes its example, and what `verbena check` really says of it.

With VERBENA_TEST_UPDATE=1, the report is written into the page's `console` block instead. That
block needs only its command: `$ verbena check [OPTIONS] -- ./NAME`.
"""

import os
import re
import shutil
import signal

import pytest

from harness import ROOT
from subjects import EXAMPLES, examples

PAGES = ROOT / "docs/rules"
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
VARIABLE = [(r"0x[0-9a-f]{4,}", "0xN"), (r"\b(pid|process|thread|seed|PSN) \d+", r"\1 N"),
            # Which thread first notices a changed buffer, and when, is up to the scheduler.
            (r"(?<=it was noticed) .*|  noticed:\n(    #.*\n)+", ""),
            (r"(\.h):\d+", r"\1:N"), (r"\s+", " ")]

broken = pytest.mark.parametrize("subject", [each for each in examples() if each.broken],
                                 ids=lambda subject: subject.name)


def mask(text):
    for pattern, replacement in VARIABLE:
        text = re.sub(pattern, replacement, text)
    return text


def blocks(subject, kind):
    return [body for found, body in FENCE.findall((PAGES / f"{subject.name}.md").read_text())
            if found == kind]


@broken
def test_the_quoted_code_is_the_example(subject):
    def unindented(text):
        return re.sub(r"^ +", "", text, flags=re.M)

    assert blocks(subject, "c")
    for quote in blocks(subject, "c"):
        assert unindented(quote) in unindented(subject.source.read_text()), quote


@broken
def test_the_quoted_report_is_real(lo_host, subject):
    quoted = blocks(subject, "console")[0]
    command = quoted.splitlines()[0]
    assert command.startswith("$ verbena check ") and command.endswith(f" ./{subject.name}")
    shutil.copy(subject.argv(lo_host.build)[0], lo_host.dir)
    process = lo_host.start(command[2:], env={"VERBENA_ADDRESS": "127.0.0.1"})
    heading = rf"^verbena: (error|warning): {subject.name}\b"
    if "hangs" in subject.tags:
        process.wait_for(heading)
        process.signal(signal.SIGTERM)
    report = re.search(heading + r".*\n(( .*)?\n)*", process.wait(status=None).stderr, re.M)
    assert report, process
    real = "\n".join([command, re.sub(r"(?<= at ).*examples/rules/", "", report[0]).rstrip(), ""])
    page = PAGES / f"{subject.name}.md"
    if os.environ.get("VERBENA_TEST_UPDATE") and mask(real) != mask(quoted):
        page.write_text(page.read_text().replace(quoted, real))
    else:
        assert mask(quoted) == mask(real), real


def listed_rules(host):
    """(name, severity, where, mistake), from the table that the command holds."""
    text = host.run("verbena check --rules").stdout
    return [(*head, " ".join(mistake.split()))
            for *head, mistake in re.findall(r"^(\S+): (\w+), (.*)\n((?: .*\n)+)", text, re.M)]


def test_the_index_is_the_table_of_rules(lo_host):
    page = PAGES / "README.md"
    rows = "".join(f"| [`{name}`]({name}.md) | {mistake} | {severity} | {where} |\n"
                   for name, severity, where, mistake in listed_rules(lo_host))
    real = re.sub(r"(?<=---\|\n)(\|.*\n)*", lambda _: rows, page.read_text(), 1)
    if os.environ.get("VERBENA_TEST_UPDATE"):
        page.write_text(real)
    assert rows and page.read_text() == real


def test_every_rule_has_an_example_and_a_page(lo_host):
    names = {name for name, *_ in listed_rules(lo_host)}
    assert {path.stem for path in EXAMPLES.glob("*.c")} == names
    assert {path.stem for path in PAGES.glob("*.md")} == names | {"README"}
