"""Made-up sysfs trees of adapters."""

from pathlib import Path
from typing import Mapping

MLX5_COUNTERS = """port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets port_xmit_wait
    port_xmit_discards port_rcv_errors port_rcv_constraint_errors port_xmit_constraint_errors
    port_rcv_remote_physical_errors port_rcv_switch_relay_errors symbol_error link_downed
    link_error_recovery local_link_integrity_errors excessive_buffer_overrun_errors VL15_dropped
    unicast_rcv_packets unicast_xmit_packets multicast_rcv_packets multicast_xmit_packets""".split()
MLX5_HW_COUNTERS = """packet_seq_err implied_nak_seq_err out_of_sequence local_ack_timeout_err
    duplicate_request rnr_nak_retry_err out_of_buffer np_cnp_sent rp_cnp_handled rp_cnp_ignored
    np_ecn_marked_roce_packets roce_adp_retrans rx_icrc_encapsulated rx_read_requests
    rx_write_requests rx_atomic_requests req_cqe_error resp_cqe_error req_remote_access_errors
    resp_remote_access_errors req_remote_invalid_request lifespan""".split()


def write_files(folder: Path, files: Mapping[str, object]) -> None:
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def add_adapter(sysfs: Path, name: str, files: Mapping[str, object]) -> Path:
    """Adds a device with one active port, which has `files`. Returns the port's folder."""
    port = sysfs / "class/infiniband" / name / "ports/1"
    write_files(port, {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "Ethernet",
                       "rate": "400 Gb/sec (4X NDR)", **files})
    return port


def mlx5_tree(sysfs: Path, adapters: int = 8) -> Path:
    """A RoCE host whose counters are all 0."""
    for n in range(adapters):
        port = add_adapter(sysfs, f"mlx5_{n}", {
            **{f"counters/{name}": 0 for name in MLX5_COUNTERS},
            **{f"hw_counters/{name}": 0 for name in MLX5_HW_COUNTERS},
            "gid_attrs/ndevs/0": f"eth{n}", "gids/0": "fe80:0000:0000:0000:0000:00ff:fe00:0001",
            "gids/1": f"0000:0000:0000:0000:0000:ffff:0a{n:02x}:0001"})
        write_files(port.parents[1], {
            "hca_type": "MT4129", "fw_ver": "28.39.1002", "board_id": "MT_0000000838",
            "node_guid": "0000:00ff:fe00:0001", "device/current_link_width": 16,
            "device/max_link_width": 16, "device/current_link_speed": "32.0 GT/s PCIe"})
        write_files(sysfs, {f"class/net/eth{n}/mtu": 9000})
    return sysfs
