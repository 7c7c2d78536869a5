"""--like: adapters' limits, features, locked memory and GID tables, as programs meet them.

The expected values are those of the sources that src/common/profile/adapters.c names.
"""

import errno
import os
import re

import pytest

from harness import need, pair, wait_until
from harness.conda import conda
from harness.device import Ends, stat
from harness.namespaces import Namespace

PROFILES = ["connectx-6", "bnxt", "e810", "rxe"]
ROUTABLE = {"connectx-6": 3, "bnxt": 3, "e810": 1, "rxe": 1}
DEVINFO = {
    "connectx-6": dict(max_sge=30, max_qp_rd_atom=16, max_srq_wr=32767, max_srq_sge=31,
                       num_comp_vectors=63, max_msg_sz=0x40000000, max_cq_period=4095),
    "bnxt": dict(max_sge=6, max_qp_rd_atom=126, max_cq=65536, max_mr_size=1 << 39, max_mcast_grp=0,
                 num_comp_vectors=8, gid_tbl_len=256),
    "e810": dict(max_qp=4092, max_qp_wr=8127, max_sge=6, max_cq=8189, max_cqe=1048574, max_srq=0,
                 max_qp_rd_atom=8, max_mw=0, gid_tbl_len=32),
    "rxe": dict(max_cqe=32767, max_ah=32767, max_srq_sge=27, max_mcast_qp_attach=56,
                num_comp_vectors=os.sysconf("SC_NPROCESSORS_CONF"), gid_tbl_len=1024),
}
INLINE = {"connectx-6": 1024, "bnxt": 96, "e810": 101, "rxe": 512}
EVERYTHING = set("uc ece xrc srq atomics atomic-write flush windows odp multicast timestamps "
                 "moderation".split())
FEATURES = {
    "connectx-6": EVERYTHING - {"atomic-write", "flush"},
    "bnxt": {"srq", "atomics", "windows"},
    "e810": {"multicast", "moderation"},
    "rxe": {"uc", "srq", "atomics", "atomic-write", "flush", "windows", "multicast"},
}
SMALL_POOLS = ["UCX_IB_RX_QUEUE_LEN=256", "UCX_IB_RX_BUFS_GROW=256", "UCX_IB_TX_BUFS_GROW=64",
               "UCX_IB_SEG_SIZE=2k"]


def limits(host, options, *arguments, before=()):
    command = [*before, host.build.program("verbs_limits"), *arguments]
    return host.run(host.rdma(command, options))


@pytest.mark.parametrize("like", PROFILES)
def test_devinfo_shows_the_adapters_limits_under_our_own_vendor(lo_host, like):
    need("ibv_devinfo")
    text = lo_host.run(lo_host.rdma("ibv_devinfo -v", f"--like {like}")).stdout
    for name, value in {**DEVINFO[like], "vendor_id": 0x25642, "port_lid": 0}.items():
        assert int(re.search(rf"\b{name}:\s+(\w+)", text)[1], 0) == value, name


@pytest.mark.parametrize("like", PROFILES)
def test_what_is_reported_is_enforced(lo_host, like):
    assert int(limits(lo_host, f"--like {like}", "enforced").stdout) == INLINE[like]


@pytest.mark.parametrize("like", PROFILES)
def test_the_features_that_work_are_the_adapters(veth_host, like):
    assert set(limits(veth_host, f"--like {like}", "features").stdout.split()) == FEATURES[like]


def test_the_default_has_everything(veth_host):
    assert set(limits(veth_host, "", "features").stdout.split()) == EVERYTHING
    assert int(limits(veth_host, "", "enforced").stdout) == 1024


def test_a_refusal_names_the_adapter_and_its_limit(veth_host):
    said = limits(veth_host, "--like bnxt --explain", "enforced").stderr
    assert "max_inline_data is 97, and a Broadcom NetXtreme-E (--like bnxt) allows 96" in said
    said = limits(veth_host, "--like e810 --explain", "features").stderr
    assert "ibv_create_qp: an Intel E810 (--like e810) has no UC QPs" in said
    assert "an Intel E810 (--like e810) has no atomic operations" in said


def test_only_an_e810_has_iwarp(lo_host):
    assert int(limits(lo_host, "--like e810 --transport iwarp", "enforced").stdout) == 101
    run = lo_host.run(lo_host.rdma("true", "--like connectx-6 --transport iwarp"), status=2)
    assert "an NVIDIA ConnectX-6 has no iWARP" in run.stderr


@pytest.mark.parametrize("options", ["--like mlx5", "--device like=mlx5"])
def test_an_unknown_profile_gets_the_known_ones(lo_host, options):
    said = lo_host.run(lo_host.rdma("true", options), status=2).stderr
    assert "mlx5" in said and "connectx-6, bnxt, e810 or rxe" in said.splitlines()[0]


@pytest.mark.parametrize("options", ["--like ConnectX6", "--like=CONNECTX_6",
                                     "--like rxe --device like=connectx-6"])
def test_a_profile_is_found_as_people_write_it(lo_host, options):
    assert "v1" in limits(lo_host, options, "gids").stdout


def locks(host, options, kib, requests):
    need("prlimit")
    run = limits(host, options, "lock", *requests.split(),
                 before=["prlimit", f"--memlock={kib << 10}"])
    return [int(word) for word in run.stdout.split()], run.stderr


def test_regions_count_against_ulimit_l(lo_host):
    """The same pages count again for each region, and a part of a page counts whole."""
    results, said = locks(lo_host, "--like connectx-6 --explain", 256, "128 127 1 - 129 64 odp 512")
    assert results == [0, 0, errno.ENOMEM, errno.ENOMEM, 0, 0]
    assert "ConnectX-6 (--like connectx-6) would lock" in said and "ulimit -l is 256 KiB" in said
    assert locks(lo_host, "--like rxe", 0, "4")[0] == [errno.EPERM]
    assert locks(lo_host, "", 0, "512")[0] == [0]


def test_a_connectxs_cq_counts_too(lo_host):
    need("prlimit", "ibv_rc_pingpong")
    command = "prlimit --memlock=65536 ibv_rc_pingpong -g 3 -r 4000"
    run = lo_host.run(lo_host.rdma(command, "--like connectx-6 --explain"), status=1)
    assert "ibv_create_cq: an NVIDIA ConnectX-6 (--like connectx-6) would lock 256" in run.stderr


def test_cap_ipc_lock_counts_only_outside_user_namespaces(lo_host):
    need("prlimit", "unshare")
    lo_host.need_namespace()
    command = ["prlimit", "--memlock=4096", lo_host.build.program("verbs_limits"), "lock", 512]
    inside = lo_host.run(lo_host.rdma(["unshare", "-r", *command], "--like rxe"), root=True)
    assert int(inside.stdout) == errno.ENOMEM
    status = lo_host.run("cat /proc/self/status /proc/self/uid_map", root=True).stdout
    capable = int(re.search(r"CapEff:\s+(\w+)", status)[1], 16) >> 14 & 1 and "4294967295" in status
    outside = lo_host.run(lo_host.rdma(command, "--like rxe"), root=True)
    assert int(outside.stdout) == (0 if capable else errno.ENOMEM)


@pytest.mark.parametrize("like", PROFILES)
def test_the_gid_table_is_the_adapters_in_verbs_and_in_sysfs(veth_host, like):
    listing = limits(veth_host, f"--like {like}", "gids").stdout
    table = [line.split() for line in listing.splitlines()]
    versions = ["v1", "v2"] if ROUTABLE[like] == 3 else ["v2"]
    wanted = [[gid, version] for gid in ("fe80::aff:fe58:1", "::ffff:10.88.0.1", "fd88::1")
              for version in versions]
    assert table[:len(wanted)] == [[str(index), *row] for index, row in enumerate(wanted)]
    folder = "/sys/class/infiniband/verbena0/ports/1/gid_attrs"
    for kind, rows in (("types", [{"v1": "IB/RoCE v1", "v2": "RoCE v2"}[v] for _, v in wanted]),
                       ("ndevs", ["eth0"] * len(wanted))):
        command = ["cat", *(f"{folder}/{kind}/{index}" for index in range(len(wanted)))]
        assert veth_host.run(veth_host.rdma(command, f"--like {like}")).stdout.splitlines() == rows


def pingpong(hosts, indexes, options="--like connectx-6 --explain", kind="rc", status=0):
    """Returns both ends' output. A server that waits for a lost message is stopped."""
    need(f"ibv_{kind}_pingpong")
    port = hosts[0].free_port()
    commands = [f"ibv_{kind}_pingpong -n 20 -s 600 -c -p {port} -g {index}" for index in indexes]
    server = hosts[0].start(hosts[0].rdma(commands[0], options))
    hosts[0].wait_port(port, server)
    client = hosts[1].run(hosts[1].rdma(f"{commands[1]} {hosts[0].address}", options),
                          status=status)
    if status:
        server.stop()
    else:
        server.wait()
    return server.output, client.output


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("kind", ["rc", "ud"])
def test_ends_that_choose_alike_work_on_one_host(lo_host, link, kind, index):
    pingpong([lo_host] * 2, [index] * 2, f"--like connectx-6 {link}", kind)


def test_ends_that_choose_alike_work_within_a_subnet(two_hosts):
    for index in range(6):
        pingpong(two_hosts, [index] * 2)


def test_link_local_gids_work_between_hosts_that_use_ipv6(two_hosts):
    a, b = two_hosts
    port = a.free_port()
    command = f"ibv_rc_pingpong -n 20 -g 0 -p {port}"
    server = a.start(a.rdma(command, f"--like connectx-6 --address {a.address6}"))
    a.wait_port(port, server)
    b.run(b.rdma(f"{command} {a.address}", f"--like connectx-6 --address {b.address6}"))
    server.wait()


@pytest.mark.parametrize("indexes", [(0, 1), (3, 2)])
def test_roce_v1_and_v2_do_not_hear_each_other(lo_host, link, indexes):
    options = f"--like connectx-6 --explain {link}"
    server, client = pingpong([lo_host] * 2, indexes, options, status=1)
    assert "transport retry counter exceeded (12)" in client
    assert "both ends must choose alike" in server


def test_a_link_local_gid_cannot_address_an_ipv4_one(lo_host):
    server, _ = pingpong([lo_host] * 2, (0, 3), status=1)
    assert "Failed to modify QP to RTR" in server and "use sgid_index 3 at both ends" in server


def test_a_lid_is_no_address(lo_host):
    server, _ = pingpong([lo_host] * 2, (-1, -1), status=1)
    assert "Failed to modify QP to RTR" in server and "needs a GRH" in server


@pytest.fixture
def subnets(network):
    """Two hosts, and a router between them."""
    need("ip")
    router, hosts = network.add(Namespace()), []
    router.admin("echo 1 > /proc/sys/net/ipv4/ip_forward")
    for n in (1, 2):
        host = network.add(Namespace())
        host.address, host.interface = f"10.89.{n}.2", "eth0"
        router.admin(f"""ip link add port{n} up type veth peer name eth0 netns {host.namespace.pid}
                         ip addr add 10.89.{n}.1/24 dev port{n}""")
        host.admin(f"""ip addr add {host.address}/24 dev eth0
                       ip link set eth0 up
                       ip route add default via 10.89.{n}.1""")
        for machine, name in ((host, "eth0"), (router, f"port{n}")):
            wait_until(lambda: "state UP" in machine.admin(f"ip link show {name}").stdout, name)
        hosts.append(host)
    return hosts


def test_only_index_3_crosses_a_router(subnets):
    for index in (0, 2):
        _, client = pingpong(subnets, [index] * 2, status=1)
        assert "transport retry counter exceeded (12)" in client
        assert re.search(r"failed \(transport retry.*use sgid_index 3 at both ends", client)
    # The kernel looks for a RoCE v2 neighbour as the QP moves to RTR.
    server, _ = pingpong(subnets, (1, 1), status=1)
    assert "Failed to modify QP to RTR" in server and "use sgid_index 3 at both ends" in server
    pingpong(subnets, (3, 3))


def test_the_default_device_crosses_a_router_whatever_the_hop_limit(subnets):
    """ibv_rc_pingpong asks for a hop limit of 1, and the kernel puts the route's in its place."""
    pingpong(subnets, (0, 0), "")


def rping(hosts, options):
    need("rping")
    a, b = hosts
    command = f"rping -V -C 5 -a {a.address} -p {a.free_port()}"
    server = a.start(a.rdma(f"{command} -s", options))
    wait_until(lambda: any(each["state"] == "LISTEN" for each in stat(a)["endpoints"]), "rping")
    assert "rdma-ping-4:" in b.run(b.rdma(f"{command} -c -v", options)).stdout
    server.wait()


def test_the_cm_picks_the_index_that_crosses_a_router(subnets):
    rping(subnets, "--like connectx-6")


@pytest.mark.parametrize("like", PROFILES)
def test_stock_programs_work(two_hosts, like):
    rping(two_hosts, f"--like {like}")
    for tool in ("ib_send_lat", "ib_read_bw"):
        Ends(*two_hosts, f"--like {like}").perftest(tool, "-n 50")


def test_an_e810_connects_on_iwarp(two_hosts):
    rping(two_hosts, "--like e810 --transport iwarp")


@pytest.mark.ci
@pytest.mark.parametrize("origin", ["debian", "conda"])
@pytest.mark.parametrize("like", PROFILES)
def test_ucx_works(two_hosts, like, origin):
    """Its default pools need more than the usual ulimit -l of 8 MiB, on adapters too."""
    need("ucx_perftest")
    server, client = two_hosts
    port = server.free_port()
    command = ["env", "UCX_TLS=ud_verbs" + ",rc_verbs" * (like != "e810"), *SMALL_POOLS,
               conda("bin/ucx_perftest") if origin == "conda" else "ucx_perftest",
               "-p", port, "-t", "tag_lat", "-s", 16384, "-n", 100, "-w", 10]
    both = pair(server, server.rdma(command, f"--like {like}"),
                client, client.rdma([*command, server.address], f"--like {like}"), port=port)
    assert "Final:" in both[1].stdout and not any("ERROR" in each.output for each in both), both
