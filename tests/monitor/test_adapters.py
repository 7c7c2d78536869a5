"""Adapters' counters, from sysfs trees and from the kernel's rxe."""

import json
import os
import tarfile
from pathlib import Path

import pytest

from harness import shared, wait_until
from harness.sysfs import add_adapter, mlx5_tree, write_files
from monitor_helpers import Exporter, Metrics, verbena_json


def ports(host, sysfs, *options):
    return {(port["device"], port["port"]): port
            for port in verbena_json(host, "stat", "--sysfs", sysfs, *options)["ports"]
            if port["source"] == "adapter"}


def metrics(host, sysfs, *options):
    return Metrics(host.run(["verbena", "export", "--once", "--sysfs", sysfs, *options]).stdout)


def unpack(name, workdir):
    with tarfile.open(shared(f"sysfs/{name}")) as archive:
        archive.extractall(workdir)
    return next(workdir.glob("**/sys"))


@pytest.mark.parametrize("archive", [
    "public/procfs-mlx5.tar", "public/procfs-mlx4.tar", "public/node-exporter-mlx4-i40iw.tar",
    "public/rdma-exporter-basic.tar", "public/rdma-exporter-efa.tar", "public/rdma-exporter-vf.tar",
    "public/rdma-exporter-symlink.tar", "rxe.tar.gz", "siw.tar.gz"])
def test_every_shared_tree_gives_its_bytes(lo_host, workdir, archive):
    sysfs = unpack(archive, workdir)
    shown, exported = ports(lo_host, sysfs), metrics(lo_host, sysfs)
    folders = list((sysfs / "class/infiniband").glob("*/ports/*"))
    assert len(shown) == len(folders) > 0
    for folder in folders:
        device, number = folder.parents[1].name, folder.name
        for key, words, metric in (("tx_bytes", "port_xmit_data", "transmit"),
                                   ("rx_bytes", "port_rcv_data", "receive")):
            files = ((folder / "counters" / words, 4), (folder / "hw_counters" / key, 1))
            expected = [int(path.read_text()) * unit for path, unit in files
                        if path.exists() and "N/A" not in path.read_text()]
            assert shown[device, int(number)][key] == (expected[0] if expected else None)
            assert exported.values(f"port_{metric}_bytes_total", device=device,
                                   port=number) == expected


def test_values_agree_with_node_exporter(lo_host, workdir):
    common = {
        "port_data_transmitted_bytes_total": "transmit_bytes_total",
        "port_data_received_bytes_total": "receive_bytes_total",
        "port_packets_transmitted_total": "transmit_packets_total",
        "port_packets_received_total": "receive_packets_total",
        "port_discards_transmitted_total": "transmit_discards_total",
        "port_discards_received_total": "receive_discards_total",
        "port_errors_received_total": "receive_errors_total",
        "port_constraint_errors_received_total": "wrong_pkey_packets_total",
        "port_transmit_wait_total": "transmit_wait_ticks_total",
        "link_downed_total": "link_downs_total",
        "link_error_recovery_total": "link_recoveries_total",
        "rate_bytes_per_second": "link_rate_bytes_per_second",
        "state_id": "state_id", "physical_state_id": "physical_state_id"}
    ours = metrics(lo_host, unpack("public/node-exporter-mlx4-i40iw.tar", workdir))
    theirs = Metrics(shared("sysfs/public/node-exporter-mlx4-i40iw.expected.txt").read_text())
    for their_name, our_name in common.items():
        samples = [row for row in theirs.samples if row[0] == f"node_infiniband_{their_name}"]
        assert samples
        for _, labels, value in samples:
            assert ours.values(f"port_{our_name}", **labels) == [value]
    assert ours.values("port_stuck", device="mlx4_0", counter="transmit_wait_ticks") == [1]


@pytest.mark.parametrize("files, expected", [
    ({"hw_counters/packet_seq_err": 5, "hw_counters/implied_nak_seq_err": 2,
      "hw_counters/local_ack_timeout_err": 3, "hw_counters/rp_cnp_handled": 4,
      "hw_counters/np_ecn_marked_roce_packets": 6, "counters/port_xmit_data": 25}, "mlx5"),
    ({"hw_counters/seq_err_naks_rcvd": 7, "hw_counters/to_retransmits": 3,
      "hw_counters/rx_cnp_pkts": 4, "hw_counters/rx_ecn_marked_pkts": 6,
      "hw_counters/tx_roce_only_bytes": 100, "hw_counters/tx_bytes": 999}, "bnxt_re"),
    ({"hw_counters/Nak Sequence Error": 7, "hw_counters/RTO": 3, "hw_counters/cnpHandled": 4,
      "hw_counters/RxECNMrkd": 6, "hw_counters/ip4OutOctets": 60, "hw_counters/ip6OutOctets": 40,
      "counters/port_xmit_data": "N/A (no PMA)"}, "irdma"),
], ids=lambda value: value if isinstance(value, str) else "")
def test_each_vendor_gets_the_same_names(lo_host, workdir, files, expected):
    add_adapter(workdir, expected, files)
    exported = metrics(lo_host, workdir)
    assert [exported.values(f"port_{name}_total", device=expected) for name in (
        "sequence_errors", "timeouts", "cnps_received", "ecn_marked_packets", "transmit_bytes")
    ] == [[7], [3], [4], [6], [100]]


def test_a_port_gives_its_interface_addresses_mtu_and_pcie_width(lo_host, workdir):
    exported = metrics(lo_host, mlx5_tree(workdir, 2))
    assert exported.values("port_info", device="mlx5_1", interface="eth1", model="MT4129") == [1]
    assert [labels["address"] for name, labels, _ in exported.samples
            if "address_info" in name and "mlx5" in labels["device"]] == ["10.0.0.1", "10.1.0.1"]
    assert exported.values("port_mtu_bytes", device="mlx5_1") == [9000]
    assert exported.values("port_pcie_lanes", device="mlx5_1") == [16]
    assert "lifespan" not in exported.text


def test_bad_counters_are_unknown_and_hide_nothing(lo_host, workdir):
    add_adapter(workdir, "good", {"counters/port_xmit_data": 10})
    bad = add_adapter(workdir, "bad", {
        "counters/port_xmit_data": "N/A (no PMA)", "counters/port_rcv_data": 5,
        "counters/port_xmit_packets": -1, "counters/symbol_error": "9" * 30, "rate": "",
        "counters/port_rcv_packets/is-a-folder": 1, "counters/link_downed": 3,
        "hw_counters/rx_bytes": 777})
    (bad / "counters/port_rcv_data").chmod(0)
    os.mkfifo(bad / "counters/port_xmit_wait")
    (workdir / "class/infiniband/dangling").symlink_to("nowhere")
    shown = ports(lo_host, workdir)
    assert shown["good", 1]["tx_bytes"] == 40
    known = {key: value for key, value in shown["bad", 1]["counters"].items() if value is not None}
    assert known == {"link_downs": 3, "errors": 3}
    assert metrics(lo_host, workdir).values("port_transmit_bytes_total", device="bad") == []


def test_a_stuck_counter_is_flagged_unless_a_wider_one_stands_in(lo_host, workdir):
    add_adapter(workdir, "old", {
        "counters/port_xmit_data": 2**32 - 1, "counters_ext/port_xmit_data_64": 2**40,
        "counters/port_rcv_data": 2**32 - 1, "counters/symbol_error": 65535,
        "counters/port_xmit_packets": 65535})
    port = ports(lo_host, workdir)["old", 1]
    assert (port["tx_bytes"], port["stuck"]) == (2**42, ["rx_bytes", "symbol_errors"])
    assert "rx_bytes is stuck" in lo_host.run(["verbena", "stat", "--sysfs", workdir]).stdout


def test_a_reset_makes_no_spike(lo_host, workdir):
    port = add_adapter(workdir, "mlx5_0", {"counters/port_xmit_data": 10**15})
    stat = lo_host.start(["verbena", "stat", "--sysfs", workdir, "--json", "-i", "0.1", "-c", 1200])
    stat.wait_for("\n")
    write_files(port, {"next": 10**14})
    (port / "next").rename(port / "counters/port_xmit_data")
    stat.wait_for(r'"tx_bytes":400000000000000,.*\n.*\n')
    reports = [json.loads(line) for line in stat.stdout.split("\n")[:-1]]
    assert {report["ports"][0]["per_second"]["tx_bytes"] for report in reports} == {0, None}


def test_a_flap_counts_once_whenever_the_carrier_returns(lo_host, workdir):
    mlx5_tree(workdir, 1)
    exporter, downs = Exporter(lo_host, "--sysfs", workdir), []
    for down_count, changes in (1, 2), (2, 3), (2, 4):
        write_files(workdir / "class/net/eth0",
                    {"carrier_down_count": down_count, "carrier_changes": changes})
        downs.append(exporter.scrape().sum("port_link_downs_total"))
    assert [count - downs[0] for count in downs] == [0, 1, 1]


def test_files_that_stay_open_follow_their_tree(lo_host, workdir):
    port = add_adapter(workdir, "mlx5_0", {"counters/port_xmit_data": 1})
    exporter = Exporter(lo_host, "--sysfs", workdir)
    descriptors = Path(f"/proc/{exporter.process.pid}/fd")
    wait_until(lambda: exporter.scrape() and any(
        os.path.realpath(fd).endswith("/state") for fd in descriptors.iterdir()), "open files")
    write_files(port, {"counters/port_xmit_data": 2})
    assert exporter.scrape().sum("port_transmit_bytes_total") == 8
    write_files(port, {"next": "1: DOWN", "counters/port_rcv_data": 3})
    (port / "next").rename(port / "state")
    after = exporter.scrape()
    assert (after.values("port_up"), after.sum("port_receive_bytes_total")) == ([0], 12)


def test_an_excluded_device_is_never_read(lo_host, workdir):
    mlx5_tree(workdir, 3)
    # A reader would take the word out of this pipe.
    trap = workdir / "class/infiniband/mlx5_1/ports/1/state"
    trap.unlink()
    os.mkfifo(trap)
    pipe = os.open(trap, os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, b"unread")
    assert list(ports(lo_host, workdir, "--device-exclude", r"mlx5_1")) == [
        ("mlx5_0", 1), ("mlx5_2", 1)]
    assert "mlx5_1" not in metrics(lo_host, workdir, "--device-include", r"mlx\d_[02]").text
    assert os.read(pipe, 10) == b"unread"
    os.close(pipe)


@pytest.mark.ci
@pytest.mark.parametrize("driver", ["rxe", pytest.param("siw", marks=pytest.mark.slow)])
def test_kernel_qps_and_processes_agree_with_rdma_res(request, build, driver):
    guest = request.getfixturevalue(f"{driver}_lab").guest
    port = guest.free_port()

    def stat():
        return json.loads(guest.run([build.verbena, "stat", "--json"]).stdout)

    def resources(kind):
        return json.loads(guest.run(f"rdma -j res show {kind}").stdout)

    guest.start(f"rping -s -a {guest.address} -p {port} -C 100000")
    wait_until(lambda: any(row["state"] == "LISTEN" for row in resources("cm_id")), "the listener")
    guest.start(f"rping -c -a {guest.address} -p {port} -C 100000")
    wait_until(lambda: sum(row.get("comm") == "rping" and row["state"] == "RTS"
                           for row in resources("qp")) == 2, "the connection")
    first, second = stat(), stat()
    assert ({(qp["qp"], qp["type"], qp["state"], qp["pid"], qp["command"].strip("[]"))
             for qp in second["qps"]}
            == {(qp["lqpn"], qp["type"], qp["state"], qp.get("pid"), qp["comm"])
                for qp in resources("qp")})
    assert {qp["peer"] for qp in second["qps"] if qp["command"] == "rping"} == {guest.address}
    assert [row["local"] for row in second["endpoints"] if row["state"] == "LISTEN"] == [
        f"{guest.address}:{port}"]
    shown, = second["ports"]
    assert (shown["interface"], shown["mtu_bytes"], shown["tx_bytes"]) == ("lab0", 1500, None)
    assert guest.address in shown["addresses"]
    if driver == "rxe":
        kernel, = json.loads(guest.run("rdma -j statistic show").stdout)
        assert first["ports"][0]["tx_packets"] < shown["tx_packets"] <= kernel["sent_pkts"]
