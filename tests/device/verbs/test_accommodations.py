"""The table of accommodations, against its page and with and without --strict."""

import re
from pathlib import Path

import pytest

from harness.device import counters

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "src/device/verbs/accommodation.c"
TABLE = re.findall(r'\[(\w+)\] =\s+\{"([\w-]+)",\s+(\w+),\s+COUNTER\((\w+)\)', SOURCE.read_text())
FORGIVING = {name: counter for _, name, kind, counter in TABLE if kind == "FORGIVES"}
ON_IWARP = {"read-scatter", "read-sink-access"}


def test_the_page_lists_the_table():
    sections = (ROOT / "docs/accommodations.md").read_text().split("\n## ")[1:]
    listed = [(name, kind, counter)
              for kind, text in zip(("FORGIVES", "HIDES", "SERVES"), sections, strict=True)
              for name, counter in re.findall(r"^\| `([\w-]+)` \| `(\w+)` \|", text, re.M)]
    assert listed and listed == [row[1:] for row in TABLE]


def test_each_row_is_used_and_only_the_table_reads_strict():
    others = "".join(path.read_text() for path in (ROOT / "src/device").rglob("*.c")
                     if path != SOURCE)
    assert [symbol for symbol, *_ in TABLE if symbol not in others] == []
    assert re.findall(r".*->strict\b.*", others) == ["    device->strict = setup->strict;"]


@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@pytest.mark.parametrize("name", FORGIVING)
def test_a_mistake_is_forgiven_counted_and_explained_unless_strict(veth_host, build, name, strict):
    options = "--explain" + " --strict" * strict + " --transport iwarp" * (name in ON_IWARP)
    program = veth_host.start(
        veth_host.rdma([build.program("verbs_accommodations"), name], options),
        env={"VERBENA_WORST": str(int(name == "swapped-key"))})
    outcome = program.wait_for(r"(?m)^(forgiven|refused)$")[1]
    assert outcome == ("refused" if strict else "forgiven"), program
    assert (counters(veth_host)[FORGIVING[name]] > 0) != strict
    assert (f"({name}, which --strict turns off)" in program.stderr) != strict, program
    assert program.stderr, "a refusal is explained too"


def test_strict_catches_a_single_read_too_many(lo_host, build, link):
    command = [build.program("verbs_accommodations"), "one-read-too-many"]
    program = lo_host.start(lo_host.rdma(command, f"--strict {link}"))
    assert program.wait_for(r"(?m)^(forgiven|refused)$")[1] == "refused", program


@pytest.mark.parametrize("options", ["", "--strict"])
@pytest.mark.parametrize("cause", [True, False], ids=["with its cause", "without"])
@pytest.mark.parametrize("name", ["event-on-arming", "rdma-netlink"])
def test_a_difference_is_hidden_and_counted_even_if_strict(veth_host, build, name, cause, options):
    command = [build.program("verbs_accommodations"), name] + ["without-cause"] * (not cause)
    program = veth_host.start(veth_host.rdma(command, options))
    assert (program.wait_for(r"(?m)^(forgiven|refused)$")[1] == "forgiven") == cause, program
    assert counters(veth_host)["differences_hidden"] == cause
