"""How the library gets into programs, and what it exports."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import need
from harness.conda import conda

LIBRARY = "lib/verbena/libverbena-preload.so"


def system_library(name):
    folder = subprocess.check_output(["pkg-config", "--variable=libdir", "libibverbs"], text=True)
    return Path(folder.strip()) / name


def exports(path):
    """The symbols that a program can link with, as NAME or NAME@VERSION."""
    need("nm")
    rows = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).splitlines()
    names = (row.split()[2] for row in rows if row.split()[1] != "A")
    return {name.replace("@@", "@") for name in names if "@@" in name or "@" not in name}


def public(path):
    return {name for name in exports(path) if "@IBVERBS_1." in name}


def device_seen(host, build, *arguments, **options):
    return host.run(host.rdma([build.program("preload_loader"), *arguments]), **options).stdout


@pytest.fixture(params=["system", pytest.param("conda", marks=pytest.mark.ci)])
def libibverbs(request):
    name = "libibverbs.so.1"
    return system_library(name) if request.param == "system" else conda(f"lib/{name}")


def test_every_public_verb_is_there_with_its_version(lo_host, build, libibverbs):
    wanted = public(libibverbs)
    assert len(wanted) >= 75
    assert wanted - exports(build.dir / LIBRARY) == set()
    assert device_seen(lo_host, build, "verbs", "libibverbs.so.1", *wanted) == "verbena0\n"


def test_all_else_that_it_exports_replaces_a_function_of_libc(build):
    libc = re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0]
    known = subprocess.check_output(["nm", "-D", "--defined-only", libc], text=True)
    others = exports(build.dir / LIBRARY) - public(build.dir / LIBRARY) - {"ibv_query_gid_type"}
    # The rules of `check` find the device by that one.
    assert others - set(re.findall(r" (\w+)@", known)) == {"verbena_private_device_2"}


def test_it_needs_only_libc_and_isal(build):
    need("readelf")
    dynamic = subprocess.check_output(["readelf", "-d", build.dir / LIBRARY], text=True)
    needed = set(re.findall(r"NEEDED.*\[([a-z]+)", dynamic))
    assert needed - {"ld", "libpthread", "libdl"} == {"libc", "libisal"}


def test_it_does_nothing_until_the_program_asks(lo_host, workdir):
    script = "ls /proc/self/fd; grep -E 'Threads|SigCgt' /proc/self/status"
    plain = lo_host.run(["sh", "-c", script]).stdout
    assert lo_host.run(lo_host.rdma(["sh", "-c", script], "--log l.%p --capture c.%p")).output \
        == plain
    assert list(workdir.iterdir()) == []


@pytest.mark.parametrize("name", ["libibverbs.so.1", "libibverbs.so", "path"])
def test_dlopen_and_dlvsym(lo_host, build, name):
    name = system_library("libibverbs.so.1") if name == "path" else name
    assert device_seen(lo_host, build, "verbs", name) == "verbena0\n"


def test_a_plug_in_is_found_through_its_callers_runpath(lo_host, build):
    assert device_seen(lo_host, build, "plugin", "libpreload_plugin.so") == "verbena0\n"


def test_dlopen_still_reports_what_is_missing(lo_host, build):
    loader = lo_host.rdma([build.program("preload_loader"), "verbs", "libibverbsish.so"])
    assert "libibverbsish.so: cannot open" in lo_host.run(loader, status=1).stderr


@pytest.mark.ci
def test_a_copy_that_a_wheel_bundles(lo_host, build, workdir):
    need("patchelf")
    name = "libibverbs-1a2b3c4d.so.1.14.44.0"
    copy = shutil.copy(system_library("libibverbs.so.1"), workdir / name)
    module = shutil.copy(build.program("plugins/libpreload_plugin.so"), workdir)
    subprocess.run(["patchelf", "--set-soname", name, copy], check=True)
    subprocess.run(["patchelf", "--replace-needed", "libibverbs.so.1", name, module], check=True)
    subprocess.run(["patchelf", "--set-rpath", "$ORIGIN", module], check=True)
    assert device_seen(lo_host, build, "plugin", module) == "verbena0\n"
    assert device_seen(lo_host, build, "verbs", copy) == "verbena0\n"


HELPERS = """
import ctypes, sys
verbs = ctypes.CDLL(sys.argv[1])
for name, values in dict(node_type=range(-1, 9), port_state=range(-1, 7), wc_status=range(22),
                         event_type=range(20)).items():
    function = getattr(verbs, f"ibv_{name}_str")
    function.restype = ctypes.c_char_p
    print([function(value) for value in values])
for rate in range(2, 19):
    multiple, mbps = verbs.ibv_rate_to_mult(rate), verbs.ibv_rate_to_mbps(rate)
    print(multiple, mbps, verbs.mult_to_ibv_rate(multiple), verbs.mbps_to_ibv_rate(mbps))
for name in "ah_attr_from", "qp_attr_from", "path_rec_from", "path_rec_to":
    out = ctypes.create_string_buffer(256)
    getattr(verbs, f"ibv_copy_{name}_kern")(out, bytes(range(1, 256)))
    print(out.raw.hex())
"""


def test_the_helpers_answer_as_the_real_ones_do(lo_host):
    command = ["/usr/bin/python3", "-c", HELPERS, "libibverbs.so.1"]
    assert lo_host.run(lo_host.rdma(command)).stdout == lo_host.run(command).stdout


LACKING = """
import ctypes, errno, sys
verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
verbs.ibv_get_device_list(None)
scratch = ctypes.create_string_buffer(256)
for name in sys.argv[1:]:
    ctypes.set_errno(0)
    ctypes.memset(scratch, 1, 256)
    getattr(verbs, name)(scratch, scratch, 8, scratch, 0, 0)
    assert ctypes.get_errno() == errno.EOPNOTSUPP, name
"""


def test_a_verb_that_is_not_built_fails_and_says_why(lo_host, build):
    pattern = r"import|dmabuf|dmah|comp_cntr|eth_l2"
    names = sorted(name.split("@")[0] for name in public(build.dir / LIBRARY)
                   if re.search(pattern, name))
    run = lo_host.run(lo_host.rdma(["/usr/bin/python3", "-c", LACKING, *names], "--explain"))
    said = re.findall(r"^verbena: (\w+): not supported: the device has no ", run.stderr, re.M)
    assert len(names) == 23 and said == [name.lstrip("_") for name in names]


def test_its_system_calls_pass_through_no_other_library(build):
    """Add what this finds to src/device/preload/direct.c."""
    need("nm", "cc")
    macros = subprocess.check_output(["cc", "-dM", "-E", "-include", "sys/syscall.h", "-"],
                                     input="", text=True)
    calls = set(re.findall(r"#define SYS_(\w+)", macros)) | {
        "syscall", "send", "recv", "pread", "pwrite", "waitpid", "eventfd", "poll", "open", "stat"}
    rows = subprocess.check_output(["nm", "-D", "--undefined-only", build.dir / LIBRARY], text=True)
    imported = set(re.findall(r" (\w+)@", rows))
    assert "malloc" in imported
    # libc reads the clock with no system call, and getcwd is only for the settings' paths.
    assert imported & calls <= {"clock_gettime", "getcwd"}
