/* Who talks to whom: flows by address, as hosts and switches saw them, become pairs of hosts. */
#include <string.h>

#include "common/util/endpoint.h"
#include "monitor/model/judge.h"
#include "monitor/model/work.h"

/* Maps addresses to ports. One that several hosts have, such as a bridge's, names none. */
struct directory {
    const struct monitor_snapshot *snapshot;
    const struct monitor_pattern *chosen;
    struct util_table ports;
    struct monitor_port several;
};

static void list(struct directory *directory, uint64_t rail, const struct in6_addr *address,
                 struct monitor_port *port)
{
    uint64_t key = monitor_key_text(rail, monitor_peer_name(address).text);
    const struct monitor_port *known = util_table_get(&directory->ports, key);

    util_put(&directory->ports, key,
             known && known->row.host != port->row.host ? &directory->several : port);
}

static void list_addresses(struct directory *directory)
{
    monitor_each (struct monitor_port, port, &directory->snapshot->ports) {
        struct in6_addr lid = counters_lid_address(port->lid);

        for (unsigned i = 0; i < port->address_count; i++)
            list(directory, 0, &port->addresses[i], port);
        if (!IN6_IS_ADDR_UNSPECIFIED(&port->gid))
            list(directory, 0, &port->gid, port);
        /* Where each rail is a subnet of its own, a LID names a port only on its rail. */
        if (port->lid) {
            list(directory, 0, &lid, port);
            list(directory, monitor_key_text(0, port->device), &lid, port);
        }
    }
}

static struct monitor_port *look_up(const struct directory *directory, const char *device,
                                    const char *address)
{
    struct monitor_port *port = util_table_get(&directory->ports, monitor_key_text(0, address));

    if (port == &directory->several)
        port = util_table_get(&directory->ports,
                              monitor_key_text(monitor_key_text(0, device), address));
    return port == &directory->several ? NULL : port;
}

/* One end of a flow. */
struct end {
    const char *name;
    bool chosen;
};

static struct end end_of(const struct directory *directory, const struct monitor_flow *flow,
                         const char *address, struct monitor_port **port)
{
    bool loopback = !strncmp(address, "127.", 4) || !strcmp(address, "::1");

    *port = look_up(directory, flow->device, address);
    const struct monitor_host *host = *port ? (*port)->row.host : NULL;
    if (flow->source != MONITOR_SFLOW && (!*address || (loopback && !host))) {
        host = flow->row.host;
        *port = monitor_port_find(directory->snapshot, host, flow->device, 1);
    }
    if (host)
        return (struct end){host->name, !host->hidden};
    return (struct end){address, !directory->chosen->given ||
                                     monitor_pattern_matches(directory->chosen, address)};
}

/* A pair's counter, and the flow's counter that adds to it. */
struct transfer {
    enum monitor_counter to, from;
};

/* What a flow tells of one direction between its ends. The first counter shows that it has any. */
struct testimony {
    const char *witness; /* NULL for the switch that sampled it */
    bool reversed;
    size_t count;
    struct transfer transfers[6];
};

#define KEEP(counter)                        \
    {                                        \
        MONITOR_##counter, MONITOR_##counter \
    }

static const struct testimony of_sender = {
    "sender",
    false,
    6,
    {KEEP(tx_bytes), KEEP(tx_payload_bytes), KEEP(retransmitted_packets),
     KEEP(sequence_naks_received), KEEP(cnps_received), KEEP(completion_errors)}};
static const struct testimony of_receiver = {
    "receiver",
    true,
    2,
    {{MONITOR_tx_bytes, MONITOR_rx_bytes}, {MONITOR_tx_payload_bytes, MONITOR_rx_payload_bytes}}};
static const struct testimony of_samples = {NULL, false, 1, {KEEP(tx_bytes)}};
static const struct testimony of_drops = {NULL, false, 1, {KEEP(tx_discards)}};

/* NAKs and CNPs are about the data that goes the other way. */
static const struct testimony of_naks = {
    NULL, true, 1, {{MONITOR_sequence_naks_received, MONITOR_sequence_naks_sent}}};
static const struct testimony of_cnps = {
    NULL, true, 1, {{MONITOR_cnps_received, MONITOR_cnps_sent}}};

static void witness(struct monitor_rows *reports, const struct monitor_flow *flow,
                    const struct end ends[2], const struct testimony *testimony)
{
    int first = testimony->transfers[0].from;
    uint64_t total = flow->row.total[first];

    if ((!ends[0].chosen && !ends[1].chosen) ||
        ((!total || total == MONITOR_UNKNOWN) && !(flow->row.rate[first] > 0)))
        return;
    struct monitor_flow *report =
        monitor_flow_get(reports, NULL, testimony->witness ? testimony->witness : flow->device,
                         ends[testimony->reversed].name, ends[!testimony->reversed].name, -1);
    report->source = flow->source;
    for (size_t i = 0; i < testimony->count; i++) {
        const struct transfer *transfer = &testimony->transfers[i];

        monitor_add_total(&report->row.total[transfer->to], flow->row.total[transfer->from]);
        monitor_add_rate(&report->row.rate[transfer->to], flow->row.rate[transfer->from]);
    }
    if (testimony == &of_sender)
        monitor_work_add(&report->row, &flow->row);
}

/*
 * A layer sees only its own program's requests. So a direction's data is what the sender posted or
 * the receiver received, whichever is more, and what the receiver fetched with Reads. A report
 * keeps these three as its tx_payload_bytes, its rx_payload_bytes and its rx_bytes.
 */
static void witness_traced(struct monitor_rows *reports, const struct monitor_flow *flow,
                           const struct end ends[2])
{
    static const enum monitor_counter kept[] = {MONITOR_tx_payload_bytes, MONITOR_completion_errors,
                                                MONITOR_retries_exceeded};
    const struct monitor_row *row = &flow->row;

    if (!ends[0].chosen && !ends[1].chosen)
        return;
    struct monitor_row *out =
        &monitor_flow_get(reports, NULL, "", ends[0].name, ends[1].name, -1)->row;
    struct monitor_row *in =
        &monitor_flow_get(reports, NULL, "", ends[1].name, ends[0].name, -1)->row;
    uint64_t all = row->total[MONITOR_rx_payload_bytes];
    uint64_t read = row->work ? row->work->total[MONITOR_READ_BYTES] : MONITOR_UNKNOWN;
    double read_rate = monitor_work_value(row, MONITOR_READ_BYTES, true);

    for (size_t i = 0; i < UTIL_COUNT(kept); i++) {
        monitor_add_total(&out->total[kept[i]], row->total[kept[i]]);
        monitor_add_rate(&out->rate[kept[i]], row->rate[kept[i]]);
    }
    monitor_work_add(out, row);
    monitor_add_total(&in->total[MONITOR_rx_payload_bytes],
                      all != MONITOR_UNKNOWN && read <= all ? all - read : all);
    monitor_add_rate(&in->rate[MONITOR_rx_payload_bytes],
                     row->rate[MONITOR_rx_payload_bytes] - fmax(read_rate, 0));
    monitor_add_total(&in->total[MONITOR_rx_bytes], read);
    monitor_add_rate(&in->rate[MONITOR_rx_bytes], read_rate);
}

static void add_traced_pair(struct monitor_snapshot *snapshot, const struct monitor_flow *report)
{
    const struct monitor_row *row = &report->row;
    uint64_t sent = row->total[MONITOR_tx_payload_bytes];
    uint64_t received = row->total[MONITOR_rx_payload_bytes];
    uint64_t total = sent + 1 > received + 1 ? sent : received; /* an unknown one is the least */
    double rate = fmax(row->rate[MONITOR_tx_payload_bytes], row->rate[MONITOR_rx_payload_bytes]);

    monitor_add_total(&total, row->total[MONITOR_rx_bytes]);
    monitor_add_rate(&rate, row->rate[MONITOR_rx_bytes]);
    if (total + 1 <= 1 && !(rate > 0) &&
        !(monitor_work_operations(row, COUNTERS_RECEIVE, false) > 0))
        return;
    struct monitor_flow *pair = monitor_flow_get(
        &snapshot->pairs, NULL, monitor_source_names[MONITOR_TRACE], report->src, report->dst, -1);

    pair->source = MONITOR_TRACE;
    monitor_row_add(&pair->row, row);
    pair->row.total[MONITOR_tx_payload_bytes] = total;
    pair->row.rate[MONITOR_tx_payload_bytes] = rate;
    pair->row.total[MONITOR_rx_bytes] = pair->row.total[MONITOR_rx_payload_bytes] = MONITOR_UNKNOWN;
    pair->row.rate[MONITOR_rx_bytes] = pair->row.rate[MONITOR_rx_payload_bytes] = NAN;
}

/* A peer's metrics do not name their source, but only Verbena's devices know bytes on the wire. */
static bool is_traced(const struct monitor_snapshot *snapshot, const struct monitor_flow *flow)
{
    const struct monitor_port *port = monitor_port_find(snapshot, flow->row.host, flow->device, 1);

    return flow->source == MONITOR_VERBENA && (!port || port->source != MONITOR_VERBENA) &&
           monitor_bytes_counter(&flow->row, MONITOR_tx_bytes) != MONITOR_tx_bytes &&
           monitor_bytes_counter(&flow->row, MONITOR_rx_bytes) != MONITOR_rx_bytes;
}

static void take_flow(struct monitor_snapshot *all, const struct directory *directory,
                      struct monitor_flow *flow, bool dropped)
{
    const struct end ends[] = {end_of(directory, flow, flow->src, &flow->from),
                               end_of(directory, flow, flow->dst, &flow->to)};
    struct monitor_rows *reports = &all->pairs;

    if (dropped) {
        witness(reports, flow, ends, &of_drops);
    } else if (is_traced(directory->snapshot, flow)) {
        flow->source = MONITOR_TRACE;
        witness_traced(&all->flows, flow, ends);
    } else if (flow->source == MONITOR_VERBENA) {
        witness(reports, flow, ends, &of_sender);
        witness(reports, flow, ends, &of_receiver);
    } else {
        witness(reports, flow, ends, &of_samples);
        witness(reports, flow, ends, &of_naks);
        witness(reports, flow, ends, &of_cnps);
    }
}

/* Every switch on a path samples the same packets, so the most counts; but each drops its own. */
static void merge_sampled(struct monitor_row *pair, const struct monitor_row *report)
{
    static const enum monitor_counter sampled[] = {MONITOR_tx_bytes, MONITOR_sequence_naks_received,
                                                   MONITOR_cnps_received};

    for (size_t i = 0; i < UTIL_COUNT(sampled); i++) {
        int counter = sampled[i];

        /* Adding one puts an unknown total last. */
        if (report->total[counter] + 1 > pair->total[counter] + 1)
            pair->total[counter] = report->total[counter];
        pair->rate[counter] = fmax(pair->rate[counter], report->rate[counter]);
    }
    monitor_add_total(&pair->total[MONITOR_tx_discards], report->total[MONITOR_tx_discards]);
    monitor_add_rate(&pair->rate[MONITOR_tx_discards], report->rate[MONITOR_tx_discards]);
}

void monitor_pairs_find(struct monitor_snapshot *snapshot, const struct monitor_pattern *hosts)
{
    struct monitor_snapshot *reports = monitor_snapshot_new();
    struct directory directory = {.snapshot = snapshot, .chosen = hosts};

    if (snapshot->flows.count || snapshot->drops.count)
        list_addresses(&directory);
    monitor_each (struct monitor_flow, flow, &snapshot->flows)
        take_flow(reports, &directory, flow, false);
    monitor_each (struct monitor_drop, drop, &snapshot->drops)
        take_flow(reports, &directory, &drop->flow, true);
    monitor_each (struct monitor_flow, report, &reports->pairs) {
        size_t known = snapshot->pairs.count;
        struct monitor_flow *pair =
            monitor_flow_get(&snapshot->pairs, NULL, monitor_source_names[report->source],
                             report->src, report->dst, -1);

        pair->source = report->source;
        if (report->source == MONITOR_SFLOW) {
            merge_sampled(&pair->row, &report->row);
        } else if (snapshot->pairs.count > known || !strcmp(report->device, of_sender.witness)) {
            memcpy(pair->row.total, report->row.total, sizeof(pair->row.total));
            memcpy(pair->row.rate, report->row.rate, sizeof(pair->row.rate));
            monitor_work_add(&pair->row, &report->row);
        }
    }
    monitor_each (struct monitor_flow, report, &reports->flows)
        add_traced_pair(snapshot, report);
    util_table_clear(&directory.ports);
    monitor_snapshot_free(reports);
}
