"""libverbena-iser, and its examples."""

import signal

import pytest

from iser_helpers import make_file


def test_the_api_over_tcp(build, lo_host):
    lo_host.run([build.program("iser_api"), "iscsi", lo_host.address])


@pytest.mark.parametrize("link", ["", "--wire", "--transport iwarp"], ids=["ring", "wire", "iwarp"])
@pytest.mark.watched(warnings=["memlock"])
def test_the_api_over_rdma(build, lo_host, link):
    lo_host.run(lo_host.rdma([build.program("iser_api"), "iser", lo_host.address], link))


@pytest.mark.ci
def test_the_api_needs_no_forgiveness_from_the_device(build, two_hosts):
    host = two_hosts[0]
    command = [build.program("iser_api"), "iser", f"[{host.address6}]"]
    host.run(host.rdma(command, "--strict --wire"))


@pytest.mark.watched(ci=True, warnings=[])
def test_the_examples(build, lo_host):
    examples = build.dir / "examples/iser"
    target = lo_host.start(lo_host.rdma([examples / "iser_ramdisk", f"{lo_host.address}:0"]))
    port = target.wait_for(r"port (\d+)")[1]
    url = f"://{lo_host.address}:{port}/iqn.2026-01.com.example:ram/0"
    lo_host.run(["verbena", "iser", "copy", make_file(lo_host.dir, "a", b"\1\2"), "iscsi" + url])
    assert lo_host.run(lo_host.rdma([examples / "iser_read", "iser" + url])).stdout == \
        f"VERBENA DISK, {64 << 20} bytes\n01 02{' 00' * 14}\n"
    target.signal(signal.SIGTERM)
    target.wait()
