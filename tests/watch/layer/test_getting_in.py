"""How the layer gets into programs, and what it exports."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, need
from layers import CHECK, DEVICE, WATCH, library

SHOW = "sh -c 'echo $LD_PRELOAD'"


@pytest.mark.parametrize("nesting, layer", [
    ("run -- verbena trace", WATCH), ("trace -- verbena run", WATCH),
    ("trace -- verbena trace", WATCH), ("trace -- verbena check", CHECK),
    ("check -- verbena run -- verbena trace", CHECK)])
def test_one_layer_stands_before_the_device(lo_host, nesting, layer):
    hidden_from_check = nesting.startswith("check") and "trace" in nesting
    run = lo_host.run(f"verbena {nesting} -- {SHOW}", env={"LD_PRELOAD": "libm.so.6"},
                      status=int(hidden_from_check))
    assert [Path(path).name for path in run.stdout.strip().split(":")] \
        == ["libm.so.6", layer, DEVICE]


@pytest.mark.parametrize("name", [WATCH, CHECK])
def test_it_needs_only_libc(build, name):
    need("readelf")
    dynamic = subprocess.check_output(["readelf", "-d", library(build, name)], text=True)
    assert set(re.findall(r"NEEDED.*\[([a-z]+)", dynamic)) - {"ld"} == {"libc"}


def exports(path):
    need("nm")
    rows = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).splitlines()
    return {row.split()[2] for row in rows if row.split()[1] != "A"}


def test_it_exports_only_what_it_replaces(build):
    folder = Path(subprocess.check_output(["pkg-config", "--variable=libdir", "libibverbs"],
                                          text=True).strip())
    ours = exports(library(build))
    # The device has every verb up to rdma-core 65, with its version.
    known = exports(library(build, DEVICE)) | {
        name.split("@")[0] for name in exports(folder / "librdmacm.so.1")}
    assert {name for name in ours - known if not re.match(r"(mlx[45]|efa|mana|hns)dv_", name)} \
        == {"dlvsym", "verbena_layer_caller", "verbena_layer_is_asking"}
    libc = re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0]
    assert exports(library(build, CHECK)) - ours <= {name.split("@")[0] for name in exports(libc)}


@pytest.mark.parametrize("name", [WATCH, CHECK])
def test_it_does_nothing_until_the_program_asks(lo_host, build, name):
    command = ["sh", "-c", "ls /proc/self/fd; grep -E 'Threads|SigCgt' /proc/self/status"]
    assert lo_host.run(command, env={"LD_PRELOAD": str(library(build, name))}).output \
        == lo_host.run(command).output


@pytest.mark.parametrize("how, name", [("plugin", "libwatch_plugin.so"),
                                       ("dlsym", "libibverbs-ada.so"),
                                       ("dlvsym", "libibverbs-ada.so")])
@pytest.mark.parametrize("layer", [WATCH, CHECK])
def test_a_libibverbs_that_is_loaded_later(lo_host, build, layer, how, name):
    command = [build.program("watch_loader"), how, name]
    assert lo_host.run(command).stdout == "libibverbs-ada.so\n"
    assert lo_host.run(command, env={"LD_PRELOAD": str(library(build, layer))}).stdout \
        == f"{layer}\n"


@pytest.mark.parametrize("how", ["dlsym", "dlvsym"])
def test_the_device_is_loaded_later(lo_host, build, how):
    command = lo_host.rdma([build.program("watch_loader"), how, "libibverbs.so.1"])
    assert lo_host.run(command, env={"LD_PRELOAD": str(library(build))}).stdout == f"{WATCH}\n"


@pytest.mark.ci
@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_sanitizer_finds_nothing(lo_host, workdir, compiler, sanitizer):
    need(compiler)
    subprocess.run([compiler, f"-fsanitize={sanitizer}", "-w", "-D_GNU_SOURCE", f"-I{ROOT}/src",
                    f"-I{ROOT}/tests", ROOT / "tests/device/preload/guest.c",
                    *(ROOT / "tests/device/verbs/rig").glob("*.c"), "-libverbs", "-lrdmacm",
                    "-o", workdir / "guest"], check=True)
    for transport in "roce", "iwarp":
        # The sanitizer's shadow memory clashes with the address randomisation of newer kernels.
        run = lo_host.run(lo_host.rdma("verbena trace -- setarch -R ./guest exchange",
                                       f"--transport {transport}"))
        assert run.stdout == "passed\n" and "Sanitizer" not in run.stderr
        assert "operation" in run.stderr


@pytest.mark.ci
def test_valgrind_finds_nothing(lo_host, build):
    need("valgrind")
    command = ["verbena", "trace", "--", "valgrind", "-q", "--leak-check=full",
               "--show-possibly-lost=no", build.program("preload_guest"), "exchange"]
    run = lo_host.run(lo_host.rdma(command))
    assert run.stdout == "passed\n" and "==" not in run.stderr and "operation" in run.stderr
