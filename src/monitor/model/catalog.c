/* The names under which counters and facts appear. Users program against them: only add. */
#include "monitor/model/model.h"

#define COUNTER(key, metric, kind, help) [MONITOR_##key] = {#key, metric, MONITOR_##kind, help}
#define SAME(key, kind, help) COUNTER(key, #key, kind, help)

_Static_assert(MONITOR_COUNTERS <= 64, "a port's `stuck` has one bit for each counter");

const struct monitor_counter_info monitor_counters[MONITOR_COUNTERS] = {
    COUNTER(tx_bytes, "transmit_bytes", TRAFFIC, "Bytes sent, headers included."),
    COUNTER(rx_bytes, "receive_bytes", TRAFFIC, "Bytes received, headers included."),
    COUNTER(tx_packets, "transmit_packets", TRAFFIC, "Packets sent."),
    COUNTER(rx_packets, "receive_packets", TRAFFIC, "Packets received."),
    COUNTER(tx_payload_bytes, "transmit_payload_bytes", TRAFFIC, "Programs' data sent."),
    COUNTER(rx_payload_bytes, "receive_payload_bytes", TRAFFIC, "Programs' data received."),
    SAME(retransmitted_packets, DETAIL, "Packets sent again."),
    SAME(naks_sent, DETAIL, "Fatal NAKs and Terminates sent."),
    SAME(naks_received, ERROR, "Fatal NAKs and Terminates received."),
    SAME(sequence_naks_sent, DETAIL, "Sequence NAKs sent."),
    COUNTER(sequence_naks_received, "sequence_errors", ERROR,
            "Sequence NAKs received: a packet from this port was lost or overtaken."),
    SAME(rnr_naks_sent, CONGESTION, "Receiver-not-ready NAKs sent."),
    SAME(rnr_naks_received, CONGESTION, "Receiver-not-ready NAKs received."),
    SAME(rnr_forgiven, DETAIL, "Late receives waited for where an adapter would have failed."),
    SAME(timeouts, ERROR, "Times that no acknowledgement came in time."),
    COUNTER(duplicates, "duplicate_packets", DETAIL, "Requests received a second time."),
    COUNTER(out_of_sequence, "out_of_sequence_packets", ERROR,
            "Packets that arrived ahead of their turn."),
    SAME(icrc_errors, ERROR, "Packets with a bad ICRC or MPA CRC."),
    SAME(malformed_packets, ERROR, "Packets that could not be parsed."),
    COUNTER(wrong_source, "wrong_source_packets", ERROR, "Packets not from their QP's peer."),
    COUNTER(unknown_qp, "unknown_qp_packets", DETAIL, "Packets for no QP that could take them."),
    COUNTER(wrong_qkey, "wrong_qkey_packets", ERROR, "Datagrams with a wrong Q_Key."),
    COUNTER(wrong_pkey, "wrong_pkey_packets", ERROR, "Packets with a wrong P_Key."),
    SAME(remote_access_errors, ERROR, "Peers' requests refused for their key, range or rights."),
    SAME(invalid_requests, ERROR, "Peers' requests refused as invalid."),
    SAME(no_receive_drops, CONGESTION, "Messages dropped because no receive was posted."),
    SAME(send_errors, ERROR, "Packets that could not be sent."),
    SAME(cnps_sent, CONGESTION, "Congestion notification packets sent."),
    SAME(cnps_received, CONGESTION, "Congestion notification packets received."),
    COUNTER(ecn_marks, "ecn_marked_packets", CONGESTION, "Packets marked Congestion Experienced."),
    SAME(faults_injected, DETAIL, "Packets spoilt by --fault."),
    SAME(completion_errors, DETAIL, "Work requests that completed with an error."),
    SAME(sniffer_drops, DETAIL, "Packets that a sniffer was too slow for."),
    SAME(read_depth_forgiven, DETAIL, "Reads and atomics let through beyond max_dest_rd_atomic."),
    SAME(retries_exceeded, ERROR, "Times that a QP ran out of retries."),
    SAME(link_downs, ERROR, "Times that the link went down."),
    SAME(link_recoveries, ERROR, "Times that the link recovered from an error."),
    SAME(symbol_errors, ERROR, "Errors on the link's lanes."),
    COUNTER(rx_errors, "receive_errors", ERROR, "Packets received with an error."),
    COUNTER(rx_discards, "receive_discards", ERROR, "Incoming packets that were dropped."),
    COUNTER(tx_discards, "transmit_discards", ERROR, "Outgoing packets that were dropped."),
    COUNTER(tx_wait_ticks, "transmit_wait_ticks", CONGESTION,
            "Ticks of the device's clock in which it had data but might not send."),
    SAME(errors, SUMMARY, "Errors of all kinds, which also have counters of their own."),
    COUNTER(pause_frames_sent, "pause_sent_frames", CONGESTION, "Pause frames sent."),
    COUNTER(pause_frames_received, "pause_received_frames", CONGESTION, "Pause frames received."),
    COUNTER(pause_microseconds_sent, "pause_sent_seconds", CONGESTION,
            "Time for which this port paused its link partner."),
    COUNTER(pause_microseconds_received, "pause_received_seconds", CONGESTION,
            "Time for which this port was paused."),
};

const struct monitor_fact_info monitor_facts[MONITOR_FACTS] = {
    [MONITOR_UP] = {"up", "1 if the port is active."},
    [MONITOR_STATE] = {"state_id", "Port state: 1 down, 2 init, 3 armed, 4 active."},
    [MONITOR_PHYSICAL_STATE] = {"physical_state_id",
                                "Physical state: 2 polling, 3 disabled, 5 up."},
    [MONITOR_LINK_RATE] = {"link_rate_bytes_per_second", "The link's speed."},
    [MONITOR_MTU] = {"mtu_bytes", "The MTU of the port's network interface."},
    [MONITOR_RDMA_MTU] = {"rdma_mtu_bytes", "The port's active RDMA MTU."},
    [MONITOR_PCIE_LANES] = {"pcie_lanes", "The PCIe width in use."},
    [MONITOR_PCIE_MAX_LANES] = {"pcie_max_lanes", "The PCIe width that the adapter can use."},
    [MONITOR_PCIE_RATE] = {"pcie_transfers_per_second", "The speed of one PCIe lane."},
    [MONITOR_PROCESS_COUNT] = {"processes", "Processes that have the device open."},
    [MONITOR_QP_COUNT] = {"queue_pairs", "Queue pairs that exist."},
    [MONITOR_REPORTED_AT] = {"report_timestamp_seconds", "When the switch last sent its counters."},
};

const char *const monitor_source_names[] = {
    [MONITOR_ADAPTER] = "adapter", [MONITOR_VERBENA] = "verbena", [MONITOR_SFLOW] = "sflow"};
