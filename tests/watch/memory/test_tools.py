"""The rules about memory beside other allocators, AddressSanitizer and Valgrind."""

import ctypes.util
import re
import subprocess
from pathlib import Path

import pytest

from checked import check, functions
from harness import ROOT, need

SOURCE = Path(__file__).parent / "tools.c"
LINKS = [[], ["--wire"], ["--transport", "iwarp"]]
TOUCHES = ["reads_a_receive", "writes_a_read"]


def line_of(case):
    lines = SOURCE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if f"/* {case} */" in line)


def assert_freed(errors, case):
    assert [(error["rule"], error["count"]) for error in errors] == [("buffer-freed", 1)]
    frames = errors[0]["stacks"][0]["frames"]
    assert frames[functions(errors[0]).index(case)]["line"] == line_of(case)


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("name", ["stdc++", "jemalloc", "tcmalloc_minimal"])
def test_other_allocators(lo_host, build, name, place):
    library = ctypes.util.find_library(name)
    if not library:
        pytest.skip(f"lib{name} is not installed")
    order = {"before": "$0:$LD_PRELOAD", "after": "$LD_PRELOAD:$0"}[place]
    command = ["sh", "-c", f'LD_PRELOAD={order} exec "$@"', library, build.program("memory_tools")]
    for case in "frees", "deletes":
        assert_freed(check(lo_host, [*command, case])[1], case)
    check(lo_host, [*command, "behaves"], status=0)


def compile_with(compiler, sanitizer, workdir):
    need(compiler)
    subprocess.run([compiler, f"-fsanitize={sanitizer}", "-g", "-w", "-D_GNU_SOURCE",
                    f"-I{ROOT}/tests", f"-I{ROOT}/examples/rules", SOURCE, "-libverbs", "-lrdmacm",
                    "-o", workdir / "tools"], check=True, umask=0o022)
    # The sanitizer's shadow memory clashes with the address randomisation of newer kernels.
    return ["setarch", "-R", "./tools"]


@pytest.mark.ci
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_address_sanitizer(lo_host, workdir, compiler):
    command = compile_with(compiler, "address", workdir)
    for options in [*LINKS, ["--friendly"]]:
        check(lo_host, [*command, "behaves"], options, status=0)
    assert_freed(check(lo_host, [*command, "frees"])[1], "frees")
    for case in TOUCHES:
        process = check(lo_host, [*command, case], status=1)[0]
        assert "use-after-poison" in process.stderr
        assert re.search(rf"#0 .* in {case} \S*tools.c:{line_of(case)}\b", process.stderr), process


@pytest.mark.ci
def test_thread_sanitizer(lo_host, workdir):
    command = compile_with("gcc", "thread", workdir)
    check(lo_host, [*command, "behaves", "--threads"], status=0)
    assert_freed(check(lo_host, [*command, "frees"])[1], "frees")


@pytest.mark.ci
def test_valgrind(lo_host, build):
    need("valgrind")
    command = ["valgrind", "-q", "--error-exitcode=9", build.program("memory_tools")]
    process = check(lo_host, [*command, "behaves"], status=0)[0]
    assert "free is hidden" in process.stderr
    process = check(lo_host, [*command, TOUCHES[0]], status=9)[0]
    assert re.search(rf"Invalid read.*\n.*tools.c:{line_of(TOUCHES[0])}\)", process.stderr), process


def test_a_heap_that_would_shrink_keeps_its_pages_under_run(lo_host, build):
    lo_host.run(lo_host.rdma([build.program("memory_tools"), "shrinks_the_heap"]))


@pytest.mark.slow
def test_a_heap_that_shrinks_on_rxe(rxe_lab, build):
    command = [build.verbena, "check", "--", build.program("memory_tools"), "shrinks_the_heap"]
    assert "free has taken the region's pages" in rxe_lab.guest.run(command, status=3).output
