"""The device's files in /sys and /dev."""

import ipaddress
import os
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


def test_each_device_stands_in_a_pci_tree(lo_host):
    """The paths are those that NCCL, Mooncake, UCCL and UCX make."""
    def resolve(*paths):
        return set(shell(lo_host, "realpath -e " + " ".join(paths), options).split())

    options, adapters = "--device name=a --device name=b,numa=1", set()
    for index, (name, numa) in enumerate([("a", "-1"), ("b", "1")]):
        entry = f"/sys/class/infiniband/{name}"
        (adapter,) = resolve(f"{entry}/device", f"{entry}/../..",
                             f"/sys/class/infiniband_verbs/uverbs{index}/device")
        slot = r"[0-9a-f]{4}:[0-9a-f]{2}"
        bus = re.fullmatch(rf"/sys/devices/pci{slot}/{slot}:00\.0/({slot}):00\.0", adapter)[1]
        assert resolve(f"/sys/bus/pci/devices/{bus}:00.0",
                       f"/sys/class/pci_bus/{bus}/../../{bus}:00.0") == {adapter}
        files = ["numa_node", "vendor", "class", "current_link_width", "../max_link_speed",
                 f"infiniband_verbs/uverbs{index}/ibdev"]
        script = f"test -c /dev/infiniband/uverbs{index}; cat " + " ".join(
            f"{adapter}/{file}" for file in files)
        assert shell(lo_host, script, options).splitlines() == [
            numa, "0x5642", "0x020000", "16", "16.0 GT/s PCIe", name]
        adapters.add(bus)
    assert len(adapters) == 2


def test_a_device_on_no_node_is_near_every_cpu(lo_host):
    mask = shell(lo_host, f"cat {DEVICE}/device/local_cpus").replace(",", "")
    assert int(mask, 16).bit_count() == os.sysconf("SC_NPROCESSORS_ONLN")


def test_the_machines_own_pci_devices_stay_as_they_are(lo_host):
    script = ["sh", "-c", "ls /sys/devices /sys/bus/pci/devices; cat /sys/bus/pci/devices/*/vendor;"
                          "realpath /sys/bus/pci/devices/* /sys/class/pci_bus/*; true"]
    assert lo_host.run(lo_host.rdma(script, "--devices 2")).output == lo_host.run(script).output


def test_other_files_of_such_names_are_left_alone(lo_host, workdir):
    script = "d=$PWD/sys/class/infiniband; mkdir -p $d; echo mine > $d/x; cat $d/*"
    assert shell(lo_host, script) == "mine\n"
