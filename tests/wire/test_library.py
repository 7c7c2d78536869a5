"""libverbena-wire as its users meet it: through pkg-config, from C and C++."""

import os
import subprocess

import pytest

from harness import ROOT, need


def output(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=120,
                          **options).stdout


@pytest.mark.parametrize("compiler, language", [("cc", "c"), ("c++", "c++")])
def test_the_example_builds_and_reads_a_capture(build, tmp_path, compiler, language):
    need(compiler, "pkg-config")
    flags = output("pkg-config", "--cflags", "--libs", "verbena-wire", "libpcap",
                   env={**os.environ, "PKG_CONFIG_PATH": str(build.tree / "lib/pkgconfig")}).split()
    if "libasan" in output("ldd", build.tree / "lib/libverbena-wire.so"):
        flags.append("-fsanitize=address,undefined")
    output(compiler, "-x", language, "-Wall", "-Wextra", "-pedantic", "-Werror",
           ROOT / "examples/wire/read_capture.c", "-o", tmp_path / "example", *flags)
    lines = output(tmp_path / "example", ROOT / "tests/captures/udp-socket-to-rxe-icrc.pcap")
    assert (lines.count("UD_SEND_ONLY"), lines.count("bad ICRC")) == (23, 9)
    for name, hosts in (("roce4", "10.77.0.1 > 10.77.0.2"), ("roce6", "fd77::1 > fd77::2")):
        lines = output(tmp_path / "example", ROOT / f"tests/captures/{name}-rc-all-ops.pcap")
        assert f" {hosts} RC_SEND_ONLY " in lines


def test_it_exports_only_its_own_names_and_needs_no_allocator(build):
    need("nm")
    symbols = [line.split()[-2:] for line in
               output("nm", "-D", build.tree / "lib/libverbena-wire.so").splitlines()]
    defined = {name.split("@")[0] for kind, name in symbols if kind in "TDRB"}
    needed = {name.split("@")[0] for kind, name in symbols if kind == "U"}
    assert "verbena_frame_parse" in defined
    assert {name for name in defined if not name.startswith(("verbena_", "__odr_asan"))} == set()
    assert not needed & {"malloc", "calloc", "realloc", "free", "read", "write"}
