"""Language runtimes and debugging tools, which all have their own use for signals and memory."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, need

pytestmark = [pytest.mark.ci, pytest.mark.watched]
PROGRAMS = Path(__file__).parent / "programs"
VERDICT = "50 verified, 50 recovered, lost memory survived: true\n"


def make(*command, **env):
    subprocess.run(command, check=True, umask=0o022, env={**os.environ, **env})


def traffic_flags(build):
    folder = build.program("libtraffic.so").parent
    return [f"-L{folder}", "-ltraffic", f"-Wl,-rpath,{folder}"]


def test_go(lo_host, build, workdir, tmp_path):
    need("go")
    make("go", "build", "-o", workdir / "main", PROGRAMS / "main.go", GOCACHE=str(tmp_path),
         GOPATH=str(tmp_path), CGO_ENABLED="1", CGO_LDFLAGS=" ".join(traffic_flags(build)))
    for link in "", "--wire":
        assert lo_host.run(lo_host.rdma("./main", link)).output == VERDICT


def test_java(lo_host, build, workdir):
    need("javac")
    include = Path(shutil.which("javac")).resolve().parents[1] / "include"
    make("javac", "-d", workdir, PROGRAMS / "Traffic.java")
    make("cc", "-shared", "-fPIC", f"-I{include}", f"-I{include}/linux", "-o", workdir / "jni.so",
         PROGRAMS / "traffic_jni.c", *traffic_flags(build))
    for link in "", "--wire":
        command = ["java", "-XX:-UsePerfData", "-cp", ".", "Traffic", workdir / "jni.so"]
        assert lo_host.run(lo_host.rdma(command, link)).output == VERDICT


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_sanitizers(lo_host, workdir, compiler, sanitizer):
    need(compiler)
    make(compiler, f"-fsanitize={sanitizer}", "-w", "-D_GNU_SOURCE", f"-I{ROOT}/src",
         f"-I{ROOT}/tests", ROOT / "tests/device/preload/guest.c",
         *(ROOT / "tests/device/verbs/rig").glob("*.c"), "-libverbs", "-lrdmacm",
         "-o", workdir / "guest")

    def run(case, status=0, options=""):
        # The sanitizer's shadow memory clashes with the address randomisation of newer kernels.
        return lo_host.run(lo_host.rdma(f"setarch -R ./guest {case}", options),
                           status=status).output

    for case in "exchange", "lose_a_region", "handler_set_after":
        assert run(case) == "passed\n"
    # LeakSanitizer must find a pointer to all that the device keeps, whichever link has run.
    for options in "--wire", "--fault delay=1ms", "--transport iwarp":
        assert run("exchange", options=options) == "passed\n"
    report = run("crash", 1 if sanitizer == "address" else 66)
    assert "Sanitizer: SEGV on unknown address 0x000000000000" in report


def test_valgrind_finds_nothing_of_ours(lo_host, build, link):
    need("valgrind")
    command = ["valgrind", "-q", "--leak-check=full", "--show-possibly-lost=no",
               build.program("preload_guest"), "exchange"]
    assert lo_host.run(lo_host.rdma(command, link)).output == "passed\n"


def test_gdb_stops_in_a_verb_and_the_program_goes_on(lo_host, build):
    need("gdb")
    steps = ["set breakpoint pending on", "set debuginfod enabled off", "tbreak ibv_create_qp",
             "run", "backtrace", "continue"]
    command = ["gdb", "-nx", "-batch", *(f"-ex={step}" for step in steps), "--args",
               build.program("preload_guest"), "exchange"]
    output = lo_host.run(lo_host.rdma(command)).output
    assert re.search(r"^#0 .*ibv_create_qp", output, re.M)
    assert "passed\n" in output and "exited normally" in output


def test_a_copy_that_faults_is_caught_under_valgrind(lo_host, build):
    need("valgrind")
    lo_host.run(lo_host.rdma(["valgrind", "--tool=none", build.program("verbs_conformance"),
                              "unmapped.memory_that_is_protected*"]), timeout=120)
