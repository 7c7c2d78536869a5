"""Made-up hosts with each vendor's counters, and the monitor's verdict on them.

A port is a dictionary. Its counters are named FOLDER/NAME, with `ethtool` as a folder, and are
given as their growth in a second, or as a pair of values.
"""

import json
import random
import shlex
import tempfile
from pathlib import Path

from harness.sysfs import write_files
from monitor_helpers import Metrics, output

SECONDS = 60
PACKET = 4166


def named(folder, names):
    return [f"{folder}/{name}" for name in names.split()]


# Each has its counters of bytes (with their unit) and packets, and those that a healthy port leaves
# at 0 or nearly so.
DRIVERS = {
    "mlx5_core": dict(
        device="mlx5_", model="MT4129", unit=4,
        bytes=named("counters", "port_xmit_data port_rcv_data"),
        packets=named("counters", "port_xmit_packets port_rcv_packets"),
        loss=named("hw_counters",
                   "packet_seq_err out_of_sequence duplicate_request roce_adp_retrans"),
        cnps=named("hw_counters", "rp_cnp_handled np_cnp_sent np_ecn_marked_roce_packets"),
        pause=named("ethtool", "rx_prio3_pause_duration tx_prio3_pause_duration"),
        fec=["ethtool/rx_corrected_bits_phy"],
        quiet=named("counters", "link_downed symbol_error")
        + named("hw_counters", "implied_nak_seq_err local_ack_timeout_err")
        + named("ethtool", "rx_crc_errors_phy rx_discards_phy link_down_events_phy")),
    "bnxt_en": dict(
        device="bnxt_re", model="0x1760", unit=1,
        bytes=named("hw_counters", "tx_bytes rx_bytes"),
        packets=named("hw_counters", "tx_pkts rx_pkts"),
        loss=named("hw_counters", "seq_err_naks_rcvd oos_drop_count dup_req"),
        cnps=named("hw_counters", "rx_cnp_pkts tx_cnp_pkts"),
        pause=named("ethtool", "pfc_pri3_rx_duration_us pfc_pri3_tx_duration_us"),
        fec=["ethtool/rx_corrected_bits"],
        quiet=["hw_counters/to_retransmits",
               *named("ethtool", "rx_fcs_err_frames link_down_events")]),
    "ice": dict(
        device="irdma", model="0x1592", unit=1,
        bytes=named("hw_counters", "ip4OutOctets ip4InOctets"),
        packets=named("hw_counters", "ip4OutPkts ip4InPkts"),
        loss=["hw_counters/RetransSegs"], cnps=named("hw_counters", "cnpHandled cnpSent"), pause=[],
        fec=[],
        quiet=named("ethtool", "rx_crc_errors.nic rx_dropped.nic tx_priority_3_xoff.nic")),
    "ionic": dict(
        device="ionic_", model="0x1002", unit=1,
        bytes=named("hw_counters", "tx_rdma_ucast_bytes rx_rdma_ucast_bytes"),
        packets=named("hw_counters", "tx_rdma_ucast_pkts rx_rdma_ucast_pkts"),
        loss=named("hw_counters", "req_rx_pkt_seq_err resp_rx_outouf_seq tx_rdma_retx_pkts"),
        cnps=named("hw_counters", "rx_rdma_cnp_pkts rx_rdma_ecn_pkts"),
        pause=named("ethtool", "rx_pripause_3_1us_count tx_pripause_3_1us_count"), fec=[],
        quiet=["hw_counters/tx_rdma_ack_timeout", "ethtool/frames_rx_bad_fcs"]),
}


def port(driver="mlx5_core", **changes):
    return {"driver": driver, "gbps": 400, "load": 0.8, "mtu": 9000, "lanes": 16, "speed": 32,
            "state": "4: ACTIVE", "link_layer": "Ethernet", "legs": {}, **DRIVERS[driver],
            **changes}


def cluster(hosts=6, rails=2, **changes):
    """Ports by (host, rail); the hosts are numbered from 1."""
    return {(host, rail): port(**changes) for host in range(1, hosts + 1) for rail in range(rails)}


def healthy_cluster(seed):
    """Several kinds of host, some idle, with a slower rail, an uncabled one, and noise."""
    dice, ports, host = random.Random(seed), {}, 0
    for kind, driver in enumerate(dice.choices(list(DRIVERS), k=dice.randint(1, 3))):
        gbps, rails = dice.choice([100, 200, 400]), dice.randint(1, 3)
        uncabled, storage, job = dice.random() < 0.4, dice.random() < 0.4, dice.uniform(0.3, 0.9)
        for _ in range(dice.randint(2, 4)):
            host += 1
            load = 0 if dice.random() < 0.25 else job * dice.uniform(0.7, 1.1)
            for rail in range(rails):
                ports[host, rail] = one = port(
                    driver, model=f"model{kind}", gbps=gbps, load=load * dice.uniform(0.95, 1),
                    mtu=dice.choice([4200, 9000, 9216]), speed=32 if gbps == 400 else 16)
                if rail == 1 and storage:
                    one.update(gbps=25, load=load / 10)
                if rail == 2 and uncabled:
                    one.update(state="1: DOWN", load=0, gbps=40, mtu=1500)
                packets = one["load"] * one["gbps"] * 1e9 / 8 / PACKET
                for group, most in (("loss", packets * 2e-6), ("cnps", packets * 0.02),
                                    ("pause", 3e4 * one["load"]), ("fec", 1e4)):
                    one.update({name: dice.uniform(0, most) for name in one[group]})
                one.update({name: (old := dice.choice([0, 3, 200]), old) for name in one["quiet"]})
    return ports


def at(value, reading):
    return value[reading] if isinstance(value, tuple) else value


def counters(one, reading):
    rate = one["load"] * one["gbps"] * 1e9 / 8
    values = {**dict.fromkeys([*one["quiet"], *one["loss"], *one["pause"]], 0),
              **dict.fromkeys(one["bytes"], rate / one["unit"]),
              **dict.fromkeys(one["packets"], rate / PACKET),
              **{name: value for name, value in one.items() if "/" in name}}
    return {name: value[reading] if isinstance(value, tuple) else int(value * SECONDS * reading)
            for name, value in values.items()}


def interface_files(name, values):
    statistics = [f"{key[8:]}: {value}"
                  for key, value in values.items() if key.startswith("ethtool/")]
    return {**({f"ethtool/{name}": "\n".join(statistics)} if statistics else {}),
            **{f"class/net/{name}/{key[4:]}": value
               for key, value in values.items() if key.startswith("net/")}}


def write_port(sysfs, rail, one, reading):
    values, interface = counters(one, reading), f"rail{rail}"
    device = sysfs / "class/infiniband" / f"{one['device']}{rail}"
    write_files(device, {
        "hca_type": one["model"], "device/current_link_width": one["lanes"],
        "device/max_link_width": 16,
        "device/current_link_speed": f"{one['speed']} GT/s PCIe",
        "device/max_link_speed": "32.0 GT/s PCIe",
        "ports/1/state": at(one["state"], reading), "ports/1/rate": f"{one['gbps']} Gb/sec",
        "ports/1/link_layer": one["link_layer"], "ports/1/gid_attrs/ndevs/0": interface,
        **{f"ports/1/{name}": value for name, value in values.items() if "counters/" in name}})
    (device / "device/driver").symlink_to(f"../drivers/{one['driver']}")
    write_files(sysfs, {f"class/net/{interface}/mtu": one["mtu"]})
    if not one["legs"]:
        write_files(sysfs, interface_files(interface, values))
        return
    write_files(sysfs,
                {f"class/net/{interface}/bonding/slaves": " ".join(interface + leg
                                                                   for leg in one["legs"])})
    for leg, own in one["legs"].items():
        write_files(sysfs, interface_files(interface + leg, counters({**one, **own}, reading)))


class Verdict:
    """`view` is what `top --json` gives, and `pages` has each host's metrics at both times."""

    def __init__(self, host, build, ports):
        # On a disk, making and removing so many small files takes most of the time.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            Path(folder).chmod(0o755)
            self.judge(host, build, Path(folder), ports)

    def judge(self, host, build, folder, ports):
        hosts = sorted({f"gpu{number}" for number, _ in ports})
        for reading in 0, 1:
            for (number, rail), one in ports.items():
                sysfs = folder / f"{reading}/gpu{number}"
                (sysfs / "class").mkdir(parents=True, exist_ok=True)
                if not at(one.get("gone"), reading):
                    write_port(sysfs, rail, one, reading)
            (folder / str(reading)).chmod(0o777)
        command = shlex.join([str(build.program("judge_hosts")), str(SECONDS), *hosts])
        self.view = json.loads(output(host,
                                      ["sh", "-c", f"cd {shlex.quote(str(folder))} && {command}"]))
        self.pages = {name: [Metrics((folder / f"{reading}/{name}.txt").read_text())
                             for reading in (0, 1)]
                      for name in hosts}

    def series(self):
        """Each series that did not fall, with its later value and its growth in a second."""
        for host, (before, now) in self.pages.items():
            earlier = {(name, str(labels)): value for name, labels, value in before.samples}
            for name, labels, value in [*now.samples, ("up", {}, 1)]:
                growth = value - earlier.get((name, str(labels)),
                                             value) if name.endswith("_total") else 0
                text = ",".join(f'{key}="{word}"'
                                for key,
                                word in {**labels, "job": "verbena", "instance": host}.items())
                if growth >= 0:
                    yield f"{name}{{{text}}}", value, growth / SECONDS
