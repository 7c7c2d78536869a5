"""From the last commit to a working Verbena, in each of the ways that docs/installing.md gives."""

import shutil
import time

import pytest

from debian_root import Root, bootstrap
from harness import ROOT, need
from installed import USER_OUTPUT, USER_PROGRAM, check_demo, check_pkg_config, run

pytestmark = pytest.mark.slow

NO_CAPABILITIES = "setpriv --inh-caps=-all --bounding-set=-all"
AS_USER = f"{NO_CAPABILITIES} --reuid=65534 --regid=65534 --clear-groups"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("roots")
    untouched = bootstrap(scratch)
    yield lambda name: Root(untouched, scratch / name)
    shutil.rmtree(scratch)


@pytest.fixture(scope="module")
def builder(roots):
    """A root with git, make and a clone, in which `make demo` has been run."""
    root = roots("builder")
    root.clone()
    root.download("build")
    started = time.monotonic()
    root.demo = root.offline("make -C /verbena demo")
    print(f"make demo took {time.monotonic() - started:.0f} s after its downloads")
    return root


def test_make_demo(builder):
    assert "RC_WRITE" in builder.demo


def test_make_test(builder):
    builder.download("test")
    assert "100% tests passed" in builder.offline("make -C /verbena test")


def test_the_tarball_needs_only_glibc(builder, roots):
    builder.online("make -C /verbena dist")
    bare = roots("bare")
    (tarball,) = (builder.path / "verbena/build/packages").glob("*.tar.gz")
    run("tar", "-xf", tarball, "--strip-components=1", "-C", bare.path / "opt")
    for who in NO_CAPABILITIES, AS_USER:
        assert "RC_WRITE" in bare.offline(f"{who} /opt/bin/verbena demo")
    loaded = bare.offline("ldd /opt/bin/* /opt/lib/*.so /opt/lib/verbena/*verbena*")
    glibc = bare.offline("dpkg-query -L libc6").split()
    paths = [line.split()[2] for line in loaded.splitlines() if "=>" in line]
    assert paths and not [path for path in paths if not path.startswith("/opt/")
                          and path not in glibc]


def test_the_debian_packages(builder, roots):
    need("lintian")
    builder.online("make -C /verbena deb")
    packages = sorted((builder.path / "verbena/build/packages").glob("*.deb"))
    print(run("lintian", "--allow-root", "--fail-on", "error", *packages))

    user = roots("user")
    for package in packages:
        shutil.copy(package, user.path / "tmp")
    user.install("/tmp/*.deb rdmacm-utils")
    output = user.offline(f"""
        {AS_USER} timeout 120 verbena run -- rping -s -a 127.0.0.1 -C 3 & server=$!
        for try in $(seq 600); do
            verbena stat --json | grep -qi '"listen' && break; sleep 0.1
        done
        {AS_USER} timeout 120 verbena run -- rping -c -a 127.0.0.1 -C 3 -v -V; wait $server""")
    assert output.count("ping data: rdma-ping-") == 3

    user.install("gcc libc6-dev pkgconf")
    (user.path / "user.c").write_text(USER_PROGRAM)
    assert user.offline("gcc user.c $(pkg-config --cflags --libs verbena-wire verbena-iser)\n"
                        "./a.out") == USER_OUTPUT


def test_the_cross_build_for_aarch64(roots):
    root = roots("cross")
    root.clone()
    root.online("dpkg --add-architecture arm64")
    root.install("gcc-aarch64-linux-gnu cmake pkgconf:arm64 lowdown $(awk '$1 == \"build\" && "
                 "$2 ~ /-dev$/ { print $2 \":arm64\" }' /verbena/packages/*.txt)")
    output = root.offline("""
        CC=aarch64-linux-gnu-gcc PKG_CONFIG=aarch64-linux-gnu-pkg-config make -C /verbena \\
            CMAKE_FLAGS='-DCMAKE_SYSTEM_NAME=Linux -DVERBENA_WERROR=ON'""")
    assert "warning" not in output
    for name in "bin/verbena", "lib/verbena/libverbena-preload.so", "lib/libverbena-iser.so":
        assert "AArch64" in run("readelf", "--file-header", root.path / "verbena/build" / name)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_clone_installs_without_warnings_and_can_be_deleted(compiler, lo_host, tmp_path):
    need("git", compiler)
    clone, prefix = tmp_path / "clone", lo_host.dir / "prefix"
    run("git", "clone", "--quiet", ROOT.as_uri(), clone)
    output = run("make", "install", f"PREFIX={prefix}", "CMAKE_FLAGS=-DVERBENA_WERROR=ON",
                 cwd=clone, env={"CC": compiler})
    assert "warning" not in output.lower()
    shutil.rmtree(clone)
    check_demo(lo_host, prefix)
    check_pkg_config(prefix, tmp_path, "cc", "c")
    check_pkg_config(prefix, tmp_path, "g++", "cc")
