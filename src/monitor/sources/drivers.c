/* Each driver's names for the common counters. */
#include "monitor/sources/drivers.h"

#define RECIPE(name, ...)                      \
    {                                          \
        .counter = MONITOR_##name, __VA_ARGS__ \
    }
#define IB(counter, size, width, name) \
    RECIPE(counter, .folder = MONITOR_IN_COUNTERS, .unit = (size), .bits = (width), .names = {name})
#define IB64(counter, size, name) \
    RECIPE(counter, .folder = MONITOR_IN_COUNTERS_EXT, .unit = (size), .names = {name})
#define HW(counter, ...) \
    RECIPE(counter, .folder = MONITOR_IN_HW_COUNTERS, .unit = 1, .names = {__VA_ARGS__})
#define ETH(counter, ...) \
    RECIPE(counter, .folder = MONITOR_IN_ETHTOOL, .unit = 1, .names = {__VA_ARGS__})
#define PFC(counter, name) \
    RECIPE(counter, .folder = MONITOR_IN_ETHTOOL, .unit = 1, .names = {name}, .any_priority = true)
#define NET(counter, name) RECIPE(counter, .folder = MONITOR_IN_NET, .unit = 1, .names = {name})
#define VPORT(counter, way, what) \
    ETH(counter, way "_vport_rdma_unicast_" what, way "_vport_rdma_multicast_" what)

/*
 * For traffic, the first recipe that gives a value wins. For the rest, a counter's recipes tell of
 * the same events, and a driver may leave one of them at 0, so the largest wins.
 */
const struct monitor_recipe monitor_recipes[] = {
    /* The InfiniBand port counters. Data counts 4-byte words, whatever the link's width. */
    IB(tx_bytes, 4, 32, "port_xmit_data"),
    IB(rx_bytes, 4, 32, "port_rcv_data"),
    IB(tx_packets, 1, 32, "port_xmit_packets"),
    IB(rx_packets, 1, 32, "port_rcv_packets"),
    IB(link_downs, 1, 8, "link_downed"),
    IB(link_recoveries, 1, 8, "link_error_recovery"),
    IB(symbol_errors, 1, 16, "symbol_error"),
    IB(rx_errors, 1, 16, "port_rcv_errors"),
    IB(rx_discards, 1, 16, "port_rcv_discards"),
    IB(tx_discards, 1, 16, "port_xmit_discards"),
    IB(wrong_pkey, 1, 8, "port_rcv_constraint_errors"),
    IB(tx_wait_ticks, 1, 32, "port_xmit_wait"),
    IB(buffer_overruns, 1, 4, "excessive_buffer_overrun_errors"),
    IB(link_integrity_errors, 1, 4, "local_link_integrity_errors"),
    IB(remote_physical_errors, 1, 16, "port_rcv_remote_physical_errors"),
    IB64(tx_bytes, 4, "port_xmit_data_64"),
    IB64(rx_bytes, 4, "port_rcv_data_64"),
    IB64(tx_packets, 1, "port_xmit_packets_64"),
    IB64(rx_packets, 1, "port_rcv_packets_64"),

    /* mlx5 */
    HW(sequence_naks_received, "packet_seq_err", "implied_nak_seq_err"),
    HW(out_of_sequence, "out_of_sequence"),
    HW(timeouts, "local_ack_timeout_err"),
    HW(duplicates, "duplicate_request"),
    HW(retransmitted_packets, "roce_adp_retrans"),
    HW(adaptive_timeouts, "roce_adp_retrans_to"),
    HW(rnr_naks_received, "rnr_nak_retry_err"),
    HW(no_receive_drops, "out_of_buffer"),
    HW(icrc_errors, "rx_icrc_encapsulated"),
    HW(remote_access_errors, "resp_remote_access_errors"),
    HW(naks_received, "req_remote_access_errors", "req_remote_invalid_request"),
    HW(completion_errors, "req_cqe_error", "resp_cqe_error"),
    HW(retries_exceeded, "req_transport_retries_exceeded", "req_rnr_retries_exceeded"),
    HW(cnps_sent, "np_cnp_sent"),
    HW(cnps_received, "rp_cnp_handled", "rp_cnp_ignored"),
    HW(ecn_marks, "np_ecn_marked_roce_packets"),

    /* bnxt_re; the plain names are also EFA's */
    HW(tx_bytes, "tx_roce_only_bytes"),
    HW(rx_bytes, "rx_roce_only_bytes"),
    HW(tx_packets, "tx_roce_only_pkts"),
    HW(rx_packets, "rx_roce_only_pkts"),
    HW(tx_bytes, "tx_bytes"),
    HW(rx_bytes, "rx_bytes"),
    HW(tx_packets, "tx_pkts"),
    HW(rx_packets, "rx_pkts"),
    HW(sequence_naks_received, "seq_err_naks_rcvd"),
    HW(out_of_sequence, "oos_drop_count", "res_oos_drop_count"),
    HW(timeouts, "to_retransmits"),
    HW(duplicates, "dup_req"),
    HW(rnr_naks_received, "rnr_naks_rcvd"),
    HW(no_receive_drops, "rx_out_of_buffer"),
    HW(retries_exceeded, "max_retry_exceeded"),
    HW(rx_errors, "rx_roce_errors"),
    HW(rx_discards, "rx_roce_discards"),
    HW(tx_discards, "tx_roce_discards"),
    HW(cnps_sent, "tx_cnp_pkts"),
    HW(cnps_received, "rx_cnp_pkts"),
    HW(ecn_marks, "rx_ecn_marked_pkts"),

    /* EFA */
    HW(rx_discards, "rx_drops"),
    HW(retransmitted_packets, "retrans_pkts"),
    HW(timeouts, "retrans_timeout_events"),

    /* irdma and i40iw */
    HW(tx_bytes, "ip4OutOctets", "ip6OutOctets"),
    HW(rx_bytes, "ip4InOctets", "ip6InOctets"),
    HW(tx_packets, "ip4OutPkts", "ip6OutPkts"),
    HW(rx_packets, "ip4InPkts", "ip6InPkts"),
    HW(rx_discards, "ip4InDiscards", "ip6InDiscards"),
    HW(retransmitted_packets, "RetransSegs", "tcpRetransSegs"),
    HW(sequence_naks_received, "Nak Sequence Error", "Nak Sequence Error Implied"),
    HW(out_of_sequence, "Rcvd Out of order packets"),
    HW(timeouts, "RTO"),
    HW(rnr_naks_sent, "RNR sent"),
    HW(rnr_naks_received, "RNR received"),
    HW(icrc_errors, "CRC errors"),
    HW(cnps_sent, "cnpSent"),
    HW(cnps_received, "cnpHandled", "cnpIgnored"),
    HW(ecn_marks, "RxECNMrkd"),

    /* ionic, whose firmware gives the names */
    HW(tx_bytes, "tx_rdma_ucast_bytes", "tx_rdma_mcast_bytes"),
    HW(rx_bytes, "rx_rdma_ucast_bytes", "rx_rdma_mcast_bytes"),
    HW(tx_packets, "tx_rdma_ucast_pkts", "tx_rdma_mcast_pkts"),
    HW(rx_packets, "rx_rdma_ucast_pkts", "rx_rdma_mcast_pkts"),
    HW(sequence_naks_received, "req_rx_pkt_seq_err", "req_rx_impl_nak_seq_err"),
    HW(sequence_naks_sent, "resp_tx_pkt_seq_err"),
    HW(out_of_sequence, "resp_rx_outouf_seq"),
    HW(timeouts, "tx_rdma_ack_timeout"),
    HW(retransmitted_packets, "tx_rdma_retx_pkts"),
    HW(duplicates, "resp_rx_dup_request"),
    HW(rnr_naks_received, "req_rx_rnr_retry_err"),
    HW(rnr_naks_sent, "resp_tx_rnr_retry_err"),
    HW(no_receive_drops, "resp_rx_outof_buf"),
    HW(retries_exceeded, "req_tx_retry_excd_err"),
    HW(naks_received, "req_rx_rmt_acc_err", "req_rx_rmt_req_err"),
    HW(remote_access_errors, "resp_tx_rmt_acc_err"),
    HW(completion_errors, "req_rx_cqe_err", "resp_rx_cqe_err"),
    HW(rx_discards, "rx_rdma_mtu_discard_pkts"),
    HW(cnps_sent, "tx_rdma_cnp_pkts"),
    HW(cnps_received, "rx_rdma_cnp_pkts"),
    HW(ecn_marks, "rx_rdma_ecn_pkts"),

    /* erdma */
    HW(tx_bytes, "hw_tx_bytes_cnt", "tx_bytes_cnt"),
    HW(rx_bytes, "hw_rx_bytes_cnt", "rx_bytes_cnt"),
    HW(tx_packets, "hw_tx_packets_cnt", "tx_packets_cnt"),
    HW(rx_packets, "hw_rx_packets_cnt", "rx_packets_cnt"),

    /* rxe */
    HW(tx_packets, "sent_pkts"),
    HW(rx_packets, "rcvd_pkts"),
    HW(sequence_naks_received, "rcvd_seq_err"),
    HW(out_of_sequence, "out_of_seq_request"),
    HW(rnr_naks_sent, "send_rnr_err"),
    HW(rnr_naks_received, "rcvd_rnr_err"),
    HW(retries_exceeded, "retry_exceeded_err", "retry_rnr_exceeded_err"),
    HW(send_errors, "send_err"),
    HW(link_downs, "link_downed"),

    /* The interface. Each time that the carrier goes and returns is two changes. */
    NET(link_downs, "carrier_down_count"),
    NET(link_downs, "carrier_changes"),

    /* mlx5_core. Its outbound_pci_stalled_rd and _wr are percentages, not counters. */
    VPORT(tx_bytes, "tx", "bytes"),
    VPORT(rx_bytes, "rx", "bytes"),
    VPORT(tx_packets, "tx", "packets"),
    VPORT(rx_packets, "rx", "packets"),
    ETH(pause_frames_sent, "tx_prio#_pause", "tx_global_pause"),
    ETH(pause_frames_received, "rx_prio#_pause", "rx_global_pause"),
    ETH(pause_microseconds_sent, "tx_prio#_pause_duration", "tx_global_pause_duration"),
    ETH(pause_microseconds_received, "rx_prio#_pause_duration", "rx_global_pause_duration"),
    ETH(pause_storms, "tx_pause_storm_error_events"),
    ETH(fcs_errors, "rx_crc_errors_phy"),
    ETH(symbol_errors, "rx_symbol_err_phy"),
    ETH(symbol_errors, "rx_pcs_symbol_err_phy"),
    ETH(fec_corrected_bits, "rx_corrected_bits_phy"),
    ETH(rx_errors, "rx_in_range_len_errors_phy", "rx_out_of_range_len_phy", "rx_oversize_pkts_phy"),
    ETH(rx_discards, "rx_discards_phy"),
    ETH(rx_discards, "outbound_pci_buffer_overflow"),
    ETH(priority_discards, "rx_prio#_discards", "rx_prio#_buf_discard", "rx_prio#_cong_discard"),
    ETH(tx_discards, "tx_discards_phy"),
    ETH(link_downs, "link_down_events_phy"),
    ETH(pcie_stalled_seconds, "outbound_pci_stalled_rd_events"),
    ETH(pcie_stalled_seconds, "outbound_pci_stalled_wr_events"),
    ETH(pcie_errors, "rx_pci_signal_integrity", "tx_pci_signal_integrity"),

    /* mlx4_en */
    ETH(pause_frames_sent, "tx_pause_prio_#"),
    ETH(pause_frames_received, "rx_pause_prio_#"),

    /* bnxt_en. It counts discards by queue, which is not the priority. */
    ETH(pause_frames_sent, "tx_pfc_ena_frames_pri#", "tx_pause_frames"),
    ETH(pause_frames_received, "rx_pfc_ena_frames_pri#", "rx_pause_frames"),
    ETH(pause_microseconds_sent, "pfc_pri#_tx_duration_us"),
    ETH(pause_microseconds_received, "pfc_pri#_rx_duration_us"),
    ETH(fcs_errors, "rx_fcs_err_frames", "rx_align_err_frames"),
    ETH(symbol_errors, "rx_pcs_symbol_err"),
    ETH(fec_corrected_bits, "rx_corrected_bits"),
    ETH(fec_uncorrectable_blocks, "rx_fec_uncorrectable_blocks"),
    ETH(rx_discards, "rx_stat_discard"),
    ETH(rx_discards, "rx_discard_packets_cos#"),
    ETH(tx_discards, "tx_stat_discard"),
    ETH(link_downs, "link_down_events"),

    /* ice. Its rx_length_errors.nic is left out: the adapter reports it wrongly. */
    ETH(pause_frames_sent, "tx_priority_#_xoff.nic", "link_xoff_tx.nic"),
    ETH(pause_frames_received, "rx_priority_#_xoff.nic", "link_xoff_rx.nic"),
    ETH(fcs_errors, "rx_crc_errors.nic"),
    ETH(symbol_errors, "illegal_bytes.nic"),
    ETH(rx_errors, "rx_oversize.nic", "rx_jabber.nic", "rx_fragments.nic"),
    ETH(rx_discards, "rx_dropped.nic"),
    ETH(link_recoveries, "mac_local_faults.nic", "mac_remote_faults.nic"),

    /* ionic */
    PFC(pause_frames_sent, "frames_tx_pripause"),
    PFC(pause_frames_received, "frames_rx_pripause"),
    ETH(pause_frames_sent, "frames_tx_pause"),
    ETH(pause_frames_received, "frames_rx_pause"),
    ETH(pause_microseconds_sent, "tx_pripause_#_1us_count"),
    ETH(pause_microseconds_received, "rx_pripause_#_1us_count", "rx_pause_1us_count"),
    ETH(fcs_errors, "frames_rx_bad_fcs"),
    ETH(remote_physical_errors, "frames_rx_stomped_crc"),
    ETH(rx_errors, "frames_rx_bad_length", "frames_rx_too_long"),
    ETH(rx_discards, "frames_rx_dropped"),
};

const size_t monitor_recipe_count = UTIL_COUNT(monitor_recipes);
_Static_assert(UTIL_COUNT(monitor_recipes) < MONITOR_NO_RECIPE, "a recipe's index is a byte");
