/* From each driver's names for its counters to the common ones. */
#include <string.h>

#include "monitor/sources/sources.h"

#define MAX_DRIVER_COUNTERS 512
#define GROWTH 64

/* One way to get a common counter: the sum of those of `names` that the port has. */
struct recipe {
    enum monitor_counter counter;
    enum monitor_folder folder;
    uint8_t unit;
    uint8_t bits; /* an InfiniBand counter of this width stops at its maximum; 0 for others */
    const char *names[4];
};

#define IB(counter, unit, bits, name)                       \
    {                                                       \
        MONITOR_##counter, MONITOR_IN_COUNTERS, unit, bits, \
        {                                                   \
            name                                            \
        }                                                   \
    }
#define IB64(counter, unit, name)                            \
    {                                                        \
        MONITOR_##counter, MONITOR_IN_COUNTERS_EXT, unit, 0, \
        {                                                    \
            name                                             \
        }                                                    \
    }
#define HW(counter, ...)                                 \
    {                                                    \
        MONITOR_##counter, MONITOR_IN_HW_COUNTERS, 1, 0, \
        {                                                \
            __VA_ARGS__                                  \
        }                                                \
    }
#define VPORT(counter, way, what)                                              \
    {                                                                          \
        MONITOR_##counter, MONITOR_IN_ETHTOOL, 1, 0,                           \
        {                                                                      \
            way "_vport_rdma_unicast_" what, way "_vport_rdma_multicast_" what \
        }                                                                      \
    }

/* The first recipe that gives a value wins. */
static const struct recipe recipes[] = {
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

    VPORT(tx_bytes, "tx", "bytes"),
    VPORT(rx_bytes, "rx", "bytes"),
    VPORT(tx_packets, "tx", "packets"),
    VPORT(rx_packets, "rx", "packets"),
};

static struct monitor_driver_counter *find(const struct monitor_port *port, const char *name)
{
    for (size_t i = 0; i < port->driver_counter_count; i++) {
        struct monitor_driver_counter *counter = &port->driver_counters[i];
        if (counter->name[0] == name[0] && !strcmp(counter->name, name))
            return counter;
    }
    return NULL;
}

struct monitor_driver_counter *
monitor_driver_counter_add(struct monitor_port *port, enum monitor_folder folder, const char *name)
{
    size_t count = port->driver_counter_count;

    if (count == MAX_DRIVER_COUNTERS || strlen(name) >= sizeof(port->driver_counters->name) ||
        find(port, name))
        return NULL;
    if (count % GROWTH == 0)
        port->driver_counters =
            monitor_resize(port->driver_counters, count + GROWTH, sizeof(*port->driver_counters));
    struct monitor_driver_counter *counter = &port->driver_counters[port->driver_counter_count++];
    *counter = (struct monitor_driver_counter){.folder = folder, .value = MONITOR_UNKNOWN};
    MONITOR_SET(counter->name, name);
    return counter;
}

/* Returns whether the counter is settled: known and moving, or unreadable for now. */
static bool follow(struct monitor_port *port, const struct recipe *recipe)
{
    uint64_t sum = MONITOR_UNKNOWN, bit = UINT64_C(1) << recipe->counter;

    for (const char *const *name = recipe->names; *name; name++) {
        struct monitor_driver_counter *part = find(port, *name);
        if (!part || part->folder != recipe->folder)
            continue;
        part->mapped = true;
        /* Standing in another source, or a part of the sum, would look like a jump. */
        if (part->failed)
            return true;
        monitor_add_total(&sum, part->value);
    }
    if (sum == MONITOR_UNKNOWN || sum > UINT64_MAX / recipe->unit)
        return false;
    bool stuck = recipe->bits && sum == (UINT64_C(1) << recipe->bits) - 1;
    port->row.total[recipe->counter] = sum * recipe->unit;
    port->stuck = stuck ? port->stuck | bit : port->stuck & ~bit;
    return !stuck;
}

void monitor_driver_counters_map(struct monitor_port *port)
{
    bool settled[MONITOR_COUNTERS] = {0};

    for (const struct recipe *recipe = recipes; recipe < recipes + UTIL_COUNT(recipes); recipe++)
        if (!settled[recipe->counter])
            settled[recipe->counter] = follow(port, recipe);
}
