"""The look-up tables, against rdma-core's headers, Verbena's device and the kernel's."""

import functools
import re
from pathlib import Path

import pytest

from transcripts import GUIDE

HEADERS = [Path("/usr/include", name)
           for name in ("infiniband/verbs.h", "rdma/rdma_cma.h", "rdma/rdma_verbs.h")]


def table(first_heading, page="tables.md"):
    """The rows of the tables that start with that heading, as dictionaries."""
    rows = []
    for text in re.findall(r"(?:^\|.*\n)+", (GUIDE / page).read_text(), re.M):
        headings, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]]
                              for line in text.splitlines())
        if headings[0] == first_heading:
            rows += [dict(zip(headings, cells, strict=True)) for cells in body]
    assert rows
    return rows


def names(cell):
    return re.findall(r"`(\w+)`", cell)


@functools.cache
def enum(name):
    """The values of an enum of <infiniband/verbs.h>."""
    body = re.search(rf"enum {name} {{(.*?)}}", HEADERS[0].read_text(), re.S)[1]
    values, value = {}, -1
    for member, number, shift in re.findall(r"^\t(IBV_\w+)(?:\s*= (\w+)(?: <<\s*(\d+))?)?", body,
                                            re.M):
        value = int(number, 0) << int(shift or 0) if number else value + 1
        values[member] = value
    return values


def check_transitions(build, machine):
    bits = enum("ibv_qp_attr_mask")
    for kind in "RC", "UC", "UD":
        masks = [sum(bits[f"IBV_QP_{name}"] for name in names(row[kind]))
                 for row in table("transition")]
        machine.run(machine.rdma([build.program("guide_probe"), "transitions",
                                  enum("ibv_qp_type")[f"IBV_QPT_{kind}"], *masks]))


def test_transitions_need_just_those_attributes(build, lo_host):
    check_transitions(build, lo_host)


@pytest.mark.ci
def test_the_kernel_needs_the_same(build, rxe_lab):
    check_transitions(build, rxe_lab.guest)


@pytest.mark.parametrize("column, kind, options", [
    ("RC", "RC", ""), ("UC", "UC", ""), ("UD", "UD", ""), ("iWARP", "RC", "--transport iwarp")])
def test_a_qp_takes_just_those_operations(build, lo_host, column, kind, options):
    probe = [build.program("guide_probe"), "opcodes", enum("ibv_qp_type")[f"IBV_QPT_{kind}"]]
    taken = set(map(int, lo_host.run(lo_host.rdma(probe, options)).stdout.split()))
    assert taken == {enum("ibv_wr_opcode")["IBV_WR_" + names(row["opcode"])[0]]
                     for row in table("opcode") if row[column]}


def test_statuses_have_the_librarys_numbers_and_texts(build, lo_host):
    texts = lo_host.run([build.program("guide_probe"), "statuses"]).stdout.splitlines()
    for row in table(""):
        number = enum("ibv_wc_status")["IBV_WC_" + names(row["status"])[0]]
        assert (row[""], row["`ibv_wc_status_str`"]) == (str(number), texts[number])
    page = (GUIDE / "tables.md").read_text()
    assert not [name for name in enum("ibv_wc_status") if f"`{name[7:]}`" not in page]


@pytest.mark.ci
def test_every_call_is_listed_with_a_page_that_exists():
    """The table is of the rdma-core that CI has."""
    declared = {name for header in HEADERS
                for name in re.findall(r"\b((?:ibv|rdma|\w+_to_ibv)_\w+)\(", header.read_text())
                if name[0] != "_"}
    rows = table("call", "calls.md")
    assert sorted(name for row in rows for name in names(row["call"])) == \
        sorted(declared - {"rdma_seterrno"})
    # A slim system leaves the pages out, but its packages still list them.
    files = "".join(path.read_text() for package in ("libibverbs-dev", "librdmacm-dev")
                    for path in Path("/var/lib/dpkg/info").glob(f"{package}*.list"))
    for page in {row["manual page"] for row in rows} - {"none"}:
        assert f"/man3/{page.removesuffix('(3)')}.3.gz" in files
