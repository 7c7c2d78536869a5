"""Several devices: their options, their addresses, and the traffic between them."""

import re
import signal

import pytest

from harness import need, need_root, pair, wait_until
from harness.cm import TRANSPORTS, Shell, connect
from harness.device import stat

SECOND_LINK = """
ip link add eth1 up mtu 9000 type veth peer name eth2 mtu 9000
ip link set eth2 up
ip addr add 192.0.2.1/24 dev eth1
ip addr add 192.0.2.2/24 dev eth1
"""


def devices(host, options="", env=None):
    """Each device's name, and its addresses without repeats."""
    need("ibv_devinfo")
    host.need_namespace()
    text = host.run(host.rdma("ibv_devinfo -v", options), env=env).stdout
    parts = text.split("hca_id:")[1:]
    assert len(set(re.findall(r"node_guid.*", text))) == len(parts)
    return {part.split()[0]: list(dict.fromkeys(re.findall(r"GID.*\s(?:::ffff:)?(\S+),", part)))
            for part in parts}


def test_each_interface_gets_a_device_and_loopback_serves_the_rest(veth_host):
    veth_host.admin(SECOND_LINK + """ip link add unplugged up type veth
                                     ip addr add 198.51.100.1/24 dev unplugged""")
    assert devices(veth_host, "--devices 4") == {
        "verbena0": ["10.88.0.1", "fd88::1", "127.0.0.1", "::1"],
        "verbena1": ["192.0.2.1", "192.0.2.2"],
        "verbena2": ["127.2.0.1"],
        "verbena3": ["127.3.0.1"]}
    assert len(devices(veth_host, "--devices 16")) == 16
    assert devices(veth_host, "--devices 1") == devices(veth_host)


def test_specs_come_first_and_may_share_an_interface(veth_host):
    veth_host.admin(SECOND_LINK)
    options = "--device name=a,address=192.0.2.2 --device address=192.0.2.1 --devices 4"
    assert devices(veth_host, options) == {
        "a": ["192.0.2.2"], "verbena1": ["192.0.2.1"], "verbena2": ["10.88.0.1", "fd88::1"],
        "verbena3": ["127.3.0.1"]}


def test_a_link_that_goes_down_renumbers_no_device(veth_host):
    need("ibv_devinfo")
    veth_host.admin(SECOND_LINK)
    script = "ip link set eth0 down; ibv_devinfo -v"
    text = veth_host.run(veth_host.rdma(["sh", "-c", script], "--devices 2"), root=True).stdout
    assert re.findall(r"PORT_(?:DOWN|ACTIVE)(?= \()|(?<=  0\]:\t\t::ffff:)[\d.]+", text) == [
        "PORT_DOWN", "10.88.0.1", "PORT_ACTIVE", "192.0.2.1"]


@pytest.mark.parametrize("spec", [
    " name = a , address = 127.0.0.5 ", "NAME=a,Address=127.0.0.5,", "address=127.0.0.5,name=a\r\n",
    "name=a,address=::ffff:127.0.0.5,numa=-1;"])
def test_a_spec_as_people_type_it(lo_host, spec):
    assert devices(lo_host, ["--device", spec]) == {"a": ["127.0.0.5"]}
    assert devices(lo_host, env={"VERBENA_DEVICE": spec}) == {"a": ["127.0.0.5"]}


def test_env_carries_the_devices_and_an_option_replaces_them(lo_host):
    need("ibv_devices")
    script = 'eval "$(verbena env --device name=a --device name=b,numa=1 --devices 3)"; '
    names = re.compile(r"^ +(\w+)\s+[0-9a-f]{16}$", re.M)
    assert names.findall(lo_host.run(["sh", "-c", script + "ibv_devices"]).stdout) == [
        "a", "b", "verbena2"]
    inner = lo_host.run(["sh", "-c", script + "verbena run --device name=c ibv_devices"])
    assert names.findall(inner.stdout) == ["c"]


@pytest.mark.ci
@pytest.mark.parametrize("options, status, phrase", [
    ("--device mlx5_0", 2, "a SPEC is any of name=NAME"),
    ("--device colour=red", 2, "a SPEC is any of"),
    ("--device 'name=a address=127.0.0.2'", 2, "joined by commas"),
    ("--device ''", 2, "it is empty"),
    ("--device name=", 2, "no value"),
    ("--device name=a,name=b", 2, "a --device of its own"),
    ("--device name=a/b", 2, "a name has letters"),
    ("--device address=10.0.0.1/24", 2, "no port, prefix length or zone"),
    ("--device numa=one", 2, "numa is a node"),
    ("--device name=a --device name=a", 2, "two devices have the name a"),
    ("--device name=verbena1 --devices 2", 2, "two devices have the name verbena1"),
    ("--device address=127.0.0.2 --device address=127.0.0.2", 2, "both have the address 127.0.0.2"),
    ("--device address=127.0.0.2 --address 127.0.0.3", 2, "--address gives the first device"),
    ("--device name=a --device-name b", 2, "--device-name calls the first device b"),
    ("--device numa=0 --device numa=1 --devices 1", 2, "--device describes 2"),
    ("--devices 17", 2, "at most 16"),
    ("--devices 0", 2, "from 1 to 16"),
    ("--device numa=0 " * 17, 2, "at most 16"),
    ("--device numa=0 --device address=192.0.2.77", 1, "has the address 192.0.2.77"),
])
def test_a_mistake_gets_one_line(lo_host, options, status, phrase):
    run = lo_host.run(f"verbena run {options} -- true", status=status)
    assert phrase in run.stderr and run.stderr.count("\n") == 1, run


def test_objects_of_two_devices_do_not_mix(lo_host, build):
    lo_host.run(lo_host.rdma([build.program("ports_pair"), "mix"], "--devices 2"))


def test_two_devices_of_one_process_talk(host, build, link):
    host.run(host.rdma([build.program("ports_pair"), "talk"], f"--devices 2 {link}"))


def test_packets_leave_from_their_devices_address(lo_host, build):
    lo_host.need_namespace()
    options = "--device address=127.0.0.2 --device address=127.0.0.3 --wire"
    lo_host.admin("""nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }
        add rule ip t in udp dport 4791 ip saddr != { 127.0.0.2, 127.0.0.3 } drop'""")
    lo_host.run(lo_host.rdma([build.program("ports_pair"), "talk"], options))


def endpoint_devices(host, shell):
    return sorted(each["device"] for each in stat(host)["endpoints"]
                  if each["pid"] == shell.process.pid and each["state"] == "ESTABLISHED")


@pytest.mark.parametrize("mode", ["", "--wire", "--transport iwarp"])
def test_the_cm_chooses_by_address_and_a_wildcard_hears_all(veth_host, mode):
    veth_host.admin(SECOND_LINK)
    server = Shell(veth_host, f"--devices 3 {mode}")
    several, default = Shell(veth_host, f"--devices 3 {mode}"), Shell(veth_host, mode)
    port = server.listener("0.0.0.0")[1]
    for address in ["127.0.0.1", "192.0.2.2", "127.2.0.1"]:
        connect(server, several, address, port)
        connect(server, default, address, port)
    bound = several.new()
    several.bind(bound, "192.0.2.1", 0)
    connect(server, several, "10.88.0.1", port, bound)
    names = ["verbena0", "verbena1", "verbena2"]
    assert endpoint_devices(veth_host, server) == sorted(names * 2 + ["verbena0"])
    assert endpoint_devices(veth_host, several) == sorted(names + ["verbena1"])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_another_host_reaches_each_device(two_hosts, transport):
    here, there = two_hosts
    here.admin("ip addr add 10.88.0.101/24 dev eth0")
    options = f"--transport {transport} "
    server = Shell(here, options + "--device address=10.88.0.1 --device address=10.88.0.101")
    client, port = Shell(there, options), server.listener("0.0.0.0")[1]
    connect(server, client, "10.88.0.101", port)
    connect(server, client, "10.88.0.1", port)
    assert endpoint_devices(here, server) == ["verbena0", "verbena1"]


def test_a_route_by_an_interface_without_a_device_is_refused(veth_host):
    veth_host.admin(SECOND_LINK)
    shell = Shell(veth_host, "--device numa=0 --device address=127.0.0.2 --explain")
    assert shell.error("resolve", shell.new(), "192.0.2.9", 1, 1000, "-", 0) == "ENODEV"
    shell.explained("eth1, which has no device")
    assert shell.error("bind", shell.new(), "192.0.2.1", 0) == "EADDRNOTAVAIL"


@pytest.mark.parametrize("first, second", [
    ("--address 127.0.0.2", "--devices 2"), ("--address 127.0.0.2", ""),
    ("--device address=127.0.0.2", ""), ("--device address=127.0.0.2", "--address 127.0.0.3")])
@pytest.mark.parametrize("order", [1, -1], ids=["as given", "reversed"])
def test_programs_with_different_options_talk(lo_host, link, first, second, order):
    lo_host.need_namespace()
    shells = {options: Shell(lo_host, f"{options} {link}") for options in (first, second)}
    ports = {each: shells[each].listener("0.0.0.0")[1] for each in (first, second)[::order]}
    connect(shells[first], shells[second], "127.0.0.2", ports[first])
    connect(shells[second], shells[first], "127.0.0.3" if "0.3" in second else "127.0.0.1",
            ports[second])
    assert not any(shell.process.stderr for shell in shells.values())


def test_devices_get_the_port_beside_another_users_address(lo_host):
    need_root("a second user")
    lo_host.need_namespace()
    need("rping")
    other = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    lo_host.start([*other, *lo_host.rdma("rping -s", "--address 127.0.0.9")], root=True)
    lo_host.wait_port(4791, protocol="udp")
    server, client = (Shell(lo_host, "--devices 2 --wire") for _ in range(2))
    connect(server, client, "127.1.0.1", server.listener("0.0.0.0")[1])


@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_uc_pingpong"])
def test_lid_1_connects_two_devices(lo_host, link, program):
    need(program)
    port = lo_host.free_port()
    command, options = f"{program} -e -n 5 -p {port}", f"--devices 2 {link}"
    pair(lo_host, lo_host.rdma(f"{command} -d verbena0", options),
         lo_host, lo_host.rdma(f"{command} -d verbena1 127.0.0.1", options), port=port)


def pingpong(host, device):
    need("ibv_rc_pingpong")
    port = host.free_port()
    command = f"ibv_rc_pingpong -d {device} -g 0 -n 5 -p {port}"
    pair(host, host.rdma(command, "--devices 2"),
         host, host.rdma(f"{command} 127.0.0.1", "--devices 2"), port=port)


def test_dump_shows_each_device_apart(lo_host):
    lo_host.need_namespace()
    dumps = [lo_host.start(f"verbena dump -l -i verbena{index}") for index in (0, 1)]
    for dump in dumps:
        dump.wait_for("listening on")
    for device in ("verbena0", "verbena1", "verbena0"):
        pingpong(lo_host, device)
    for dump, address in zip(dumps, ["127.0.0.1", "127.1.0.1"]):
        dump.wait_for(re.escape(address))
        dump.signal(signal.SIGINT)
        assert set(re.findall(r"127\.\d+\.0\.1", dump.wait().stdout)) == {address}


def test_stat_top_and_export_show_each_device_apart(lo_host):
    lo_host.need_namespace()
    server, client = Shell(lo_host, "--devices 2"), Shell(lo_host, "--devices 2")
    connect(server, client, "127.1.0.1", server.listener("0.0.0.0")[1])
    sent = {port["device"]: port["counters"]["tx_payload_bytes"] for port in stat(lo_host)["ports"]}
    assert sent["verbena0"] == 0 < sent["verbena1"]
    screen = lo_host.run("verbena top --once -i 0.1s").stdout
    assert "verbena0" in screen and "verbena1" in screen
    metrics = lo_host.run("verbena export --once").stdout
    assert set(re.findall(r'device="(verbena\d)"', metrics)) == {"verbena0", "verbena1"}


def test_stat_writes_qp_numbers_as_inject_takes_them(lo_host):
    lo_host.need_namespace()
    server, client = Shell(lo_host, "--devices 2"), Shell(lo_host, "--devices 2")
    connect(server, client, "127.1.0.1", server.listener("0.0.0.0")[1])
    numbers = re.findall(r"\b0x[0-9a-f]{6}\b", lo_host.run("verbena stat").stdout)
    assert len(numbers) == 6 and len(set(numbers)) == 2  # as QP, as peer, and at its endpoint
    lo_host.run(f"verbena inject --qp {numbers[0]} qp-error")
    assert sorted(qp["state"] for qp in stat(lo_host)["qps"]) == ["ERR", "RTS"]


@pytest.mark.ci
def test_ucx_stripes_one_transfer_over_two_devices(lo_host):
    need("ucx_perftest")
    lo_host.need_namespace()
    port, size = lo_host.free_port(), 4 << 20
    command = ("env UCX_TLS=rc_verbs,ud_verbs UCX_MAX_RNDV_RAILS=2 "
               f"ucx_perftest -p {port} -t tag_bw -s {size} -n 1000000 -w 0")
    server = lo_host.start(lo_host.rdma(command, "--devices 2"))
    lo_host.wait_port(port, server)
    client = lo_host.start(lo_host.rdma(f"{command} 127.0.0.1", "--devices 2"))

    def carried():
        assert server.running and client.running, (server, client)
        sent = [port["counters"]["tx_payload_bytes"] for port in stat(lo_host)["ports"]]
        return sum(sent) > 50 * size and sent
    sent = wait_until(carried, "50 messages")
    assert len(sent) == 2 and min(sent) >= sum(sent) / 3, sent
