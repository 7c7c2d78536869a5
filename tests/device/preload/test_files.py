"""The device's files in /sys and /dev."""

import ipaddress
import re

import pytest

from harness import need

DEVICE = "/sys/class/infiniband/verbena0"


def shell(host, script, options=""):
    run = host.run(host.rdma(["sh", "-ec", script], options))
    assert run.stderr == ""
    return run.stdout


def test_libc_reaches_them_in_every_way(lo_host, build):
    lo_host.run(lo_host.rdma([build.program("preload_files")]))


def test_ls_and_globs_list_them(host):
    assert shell(host, "ls /sys/class/infiniband /dev/infiniband").split() == [
        "/dev/infiniband:", "rdma_cm", "uverbs0", "/sys/class/infiniband:", "verbena0"]
    assert shell(host, f"ls {DEVICE}/device/net/") == f"{host.interface}\n"
    assert shell(host, "cat /sys/class/infiniband/*/ports/*/state") == "4: ACTIVE\n"
    nodes = shell(host, "ls -laR /dev/infiniband")
    assert re.search(r"^crw-rw-rw- .* 231, +192 .* uverbs0$", nodes, re.M)


def test_tools_that_walk_a_tree_agree(lo_host, workdir):
    walk = f"import os; [print(d + '/' + n) for d, _, names in os.walk('{DEVICE}') for n in names]"
    found = sorted(shell(lo_host, f"find {DEVICE}/ -type f").split())
    assert f"{DEVICE}/ports/1/gids/3" in found
    assert sorted(shell(lo_host, f"grep -rl '' {DEVICE}").split()) == found
    assert sorted(shell(lo_host, f'/usr/bin/python3 -c "{walk}"').split()) == found
    shell(lo_host, f"cp $(realpath {DEVICE}/ports/1/../1/link_layer) copy")
    assert (workdir / "copy").read_text() == "Ethernet\n"


def test_they_agree_with_the_verbs(host):
    need("ibv_devinfo")
    info = host.run(host.rdma("ibv_devinfo -v")).stdout
    assert re.search(r"node_guid:\s+(\S+)", info)[1] == shell(host, f"cat {DEVICE}/node_guid")[:-1]
    gids = re.findall(r"GID\[ *(\d+)\]:\s+(\S+),", info)
    files = shell(host, "cat " + " ".join(f"{DEVICE}/ports/1/gids/{index}" for index, _ in gids))
    assert len(gids) >= 4 and all(len(line) == 39 for line in files.split())
    assert list(map(ipaddress.ip_address, files.split())) == [
        ipaddress.ip_address(gid) for _, gid in gids]


@pytest.mark.parametrize("transport, kind", [("roce", "1: CA"), ("iwarp", "4: RNIC")])
def test_they_follow_the_settings(lo_host, transport, kind):
    script = "ls /sys/class/infiniband; cat /sys/class/infiniband/mlx5_0/node_type"
    assert shell(lo_host, script, f"--device-name mlx5_0 --transport {transport}") \
        == f"mlx5_0\n{kind}\n"


def test_other_files_of_such_names_are_left_alone(lo_host, workdir):
    script = "d=$PWD/sys/class/infiniband; mkdir -p $d; echo mine > $d/x; cat $d/*"
    assert shell(lo_host, script) == "mine\n"
