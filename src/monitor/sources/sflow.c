#include "monitor/sources/sflow.h"

#include <stdlib.h>
#include <verbena/wire.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "wire/sampling.h"

#define MAX_AGENTS 1024
#define MAX_PORTS 32768
#define MAX_FLOWS 8192
#define MAX_DROPS 4096
#define SILENCE_SECONDS 900
#define REORDERING_MS 10000
#define ECN_CE 3

static const char *const operation_names[] = {
    [VERBENA_KIND_NONE] = "other",
    [VERBENA_KIND_SEND] = "send",
    [VERBENA_KIND_WRITE] = "write",
    [VERBENA_KIND_READ] = "read",
    [VERBENA_KIND_COMPARE_SWAP] = "compare_swap",
    [VERBENA_KIND_FETCH_ADD] = "fetch_add",
    [VERBENA_KIND_FLUSH] = "flush",
    [VERBENA_KIND_ATOMIC_WRITE] = "atomic_write",
    [VERBENA_KIND_RESYNC] = "resync",
    [VERBENA_KIND_READ_RESPONSE] = "read_response",
    [VERBENA_KIND_ACK] = "ack",
    [VERBENA_KIND_ATOMIC_ACK] = "atomic_ack",
    [VERBENA_KIND_CNP] = "cnp",
};

/* The common counter of each of a port's 32-bit ones, in the order of narrow_values. */
static const enum monitor_counter narrow_counters[] = {
    MONITOR_rx_packets, MONITOR_rx_packets,  MONITOR_rx_packets,    MONITOR_tx_packets,
    MONITOR_tx_packets, MONITOR_tx_packets,  MONITOR_rx_discards,   MONITOR_tx_discards,
    MONITOR_rx_errors,  MONITOR_send_errors, MONITOR_symbol_errors, MONITOR_fcs_errors,
    MONITOR_fcs_errors,
};
#define NARROW UTIL_COUNT(narrow_counters)

/* What every entry of the tables starts with. */
struct entry {
    double heard;
    struct in6_addr agent;
};

struct agent {
    struct entry entry;
    struct {
        uint64_t packets, bytes, messages;
    } operations[UTIL_COUNT(operation_names)];
    uint64_t lost_samples;
    bool notifies; /* it sends drop notifications */
};

struct sampler {
    struct entry entry;
    struct wire_sampler state;
};

struct port {
    struct entry entry;
    uint32_t index, sequence, uptime_ms, status;
    uint64_t speed, in_octets, out_octets;
    uint32_t last[NARROW];
    uint64_t widened[NARROW];
    char name[32];
};

struct flow_key {
    struct in6_addr src, dst;
    int dscp; /* -1 in an agent's flow for all that is over the limit */
};

struct flow {
    struct entry entry;
    struct flow_key key;
    uint64_t bytes, packets, cnps, ecn_marks, sequence_naks, rnr_naks;
    struct wire_directions directions;
};

struct drop_key {
    struct in6_addr src, dst; /* zero in an agent's drop for all that is over the limit */
    uint32_t input, output, reason;
};

struct drop {
    struct entry entry;
    struct drop_key key;
    uint64_t packets;
};

struct monitor_sflow {
    uint64_t seed; /* so that a sender cannot choose keys that collide */
    struct util_table agents, samplers, ports, flows, drops;
    struct monitor_sflow_statistics statistics;
};

/* The datagram that is being taken. */
struct arrival {
    struct monitor_sflow *collector;
    struct agent *agent;
    uint64_t agent_key;
    uint32_t sub_agent, uptime_ms;
};

static void *entry_get(struct util_table *table, uint64_t key, size_t size, size_t limit,
                       const struct entry *stamp)
{
    struct entry *entry = util_table_get(table, key);

    if (!entry && table->count < limit) {
        entry = util_allocate(size);
        util_put(table, key, entry);
    }
    if (entry)
        *entry = *stamp;
    return entry;
}

static struct flow *flow_get(const struct arrival *arrival, const struct flow_key *key,
                             size_t limit)
{
    struct flow *flow = entry_get(&arrival->collector->flows,
                                  monitor_key_bytes(arrival->agent_key, key, sizeof(*key)),
                                  sizeof(*flow), limit, &arrival->agent->entry);

    if (flow)
        flow->key = *key;
    return flow;
}

/* The packets that a sample stands for. */
static uint64_t weigh(const struct arrival *arrival, const struct verbena_sflow_sample *sample)
{
    uint64_t key =
        monitor_key_number(arrival->agent_key + arrival->sub_agent, wire_sampler_id(sample));
    struct sampler *sampler = entry_get(&arrival->collector->samplers, key, sizeof(*sampler),
                                        2 * (size_t)MAX_PORTS, &arrival->agent->entry);

    return wire_sampler_weigh(sampler ? &sampler->state : &(struct wire_sampler){0}, sample,
                              arrival->uptime_ms, &arrival->agent->lost_samples);
}

static bool parse_roce(const struct verbena_sflow_sample *sample, struct verbena_frame *frame,
                       uint32_t *length)
{
    *length = sample->frame_length - UTIL_MIN(sample->stripped, sample->frame_length);
    return sample->header &&
           !verbena_frame_parse(frame, sample->link, sample->header, sample->header_length,
                                *length) &&
           (frame->protocol == VERBENA_PROTOCOL_ROCEV2 ||
            frame->protocol == VERBENA_PROTOCOL_ROCEV1);
}

static void count_drop(const struct arrival *arrival, const struct verbena_sflow_sample *sample,
                       const struct verbena_frame *frame, uint64_t packets)
{
    struct util_table *drops = &arrival->collector->drops;
    struct drop_key key = {frame->route.source, frame->route.destination, sample->input,
                           sample->output, sample->discard_reason};
    struct drop *drop = entry_get(drops, monitor_key_bytes(arrival->agent_key, &key, sizeof(key)),
                                  sizeof(*drop), MAX_DROPS, &arrival->agent->entry);

    if (!drop) {
        arrival->collector->statistics.over_limit++;
        key = (struct drop_key){.reason = WIRE_DROP_UNKNOWN};
        drop =
            entry_get(drops, arrival->agent_key, sizeof(*drop), SIZE_MAX, &arrival->agent->entry);
    }
    drop->key = key;
    drop->packets += packets;
}

static void take_notification(const struct arrival *arrival,
                              const struct verbena_sflow_sample *sample)
{
    uint64_t weight = weigh(arrival, sample);
    struct verbena_frame frame;
    uint32_t length;

    arrival->agent->notifies = true;
    if (parse_roce(sample, &frame, &length))
        count_drop(arrival, sample, &frame, weight);
}

static void take_flow_sample(const struct arrival *arrival,
                             const struct verbena_sflow_sample *sample)
{
    struct monitor_sflow_statistics *statistics = &arrival->collector->statistics;
    uint64_t weight = weigh(arrival, sample);
    struct verbena_frame frame;
    struct verbena_ib ib;
    uint32_t length;

    statistics->flow_samples++;
    if (!parse_roce(sample, &frame, &length))
        return;
    /* Notifications tell of the same packets, and exactly. */
    if (sample->discarded && !arrival->agent->notifies)
        count_drop(arrival, sample, &frame, weight);
    verbena_ib_parse_cut(&ib, frame.payload, frame.captured, frame.length);
    statistics->rdma_samples++;

    struct flow_key key = {frame.route.source, frame.route.destination,
                           frame.route.traffic_class >> 2};
    struct flow *flow = flow_get(arrival, &key, MAX_FLOWS);
    if (!flow) {
        statistics->over_limit++;
        flow = flow_get(arrival, &(struct flow_key){.dscp = -1}, SIZE_MAX);
    }
    const struct verbena_opcode *opcode = &verbena_opcodes[ib.opcode];
    unsigned kind = ib.headers & VERBENA_BTH && opcode->kind < UTIL_COUNT(operation_names)
                        ? opcode->kind
                        : VERBENA_KIND_NONE;
    bool acknowledges = ib.headers & VERBENA_AETH;

    weight = wire_directions_count(&flow->directions, sample, weight);
    flow->packets += weight;
    flow->bytes += weight * length;
    flow->cnps += weight * (kind == VERBENA_KIND_CNP);
    flow->ecn_marks += weight * ((frame.route.traffic_class & ECN_CE) == ECN_CE);
    flow->sequence_naks += weight * (acknowledges && ib.syndrome == VERBENA_NAK_SEQUENCE);
    flow->rnr_naks +=
        weight * (acknowledges && (ib.syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_RNR);
    arrival->agent->operations[kind].packets += weight;
    arrival->agent->operations[kind].bytes += weight * length;
    arrival->agent->operations[kind].messages += weight * (kind && opcode->flags & VERBENA_FIRST);
}

/* Follows the 32-bit counters through their wraps, which at 400 Gb/s come every few minutes. */
static void widen(struct port *port, const struct verbena_sflow_sample *sample, bool afresh)
{
    const struct verbena_sflow_interface *in = &sample->interface;
    const uint32_t narrow_values[NARROW] = {
        in->in_unicast,
        in->in_multicast,
        in->in_broadcast,
        in->out_unicast,
        in->out_multicast,
        in->out_broadcast,
        in->in_discards,
        in->out_discards,
        in->in_errors,
        in->out_errors,
        sample->has_ethernet ? sample->symbol_errors : UINT32_MAX,
        sample->has_ethernet ? sample->fcs_errors : UINT32_MAX,
        sample->has_ethernet ? sample->alignment_errors : UINT32_MAX,
    };

    for (size_t i = 0; i < NARROW; i++) {
        uint32_t value = narrow_values[i], step = value - port->last[i];

        if (value == UINT32_MAX)
            port->widened[i] = MONITOR_UNKNOWN;
        else if (afresh || port->widened[i] == MONITOR_UNKNOWN)
            port->widened[i] = value;
        else
            port->widened[i] += value < port->last[i] && step > INT32_MAX ? value : step;
        port->last[i] = value;
    }
}

static void take_counter_sample(const struct arrival *arrival,
                                const struct verbena_sflow_sample *sample)
{
    struct monitor_sflow *collector = arrival->collector;
    const struct verbena_sflow_interface *in = &sample->interface;

    collector->statistics.counter_samples++;
    if (!sample->has_interface)
        return;
    uint64_t key = monitor_key_number(arrival->agent_key, in->index);
    struct port *port = util_table_get(&collector->ports, key);
    bool afresh = !port || in->in_octets < port->in_octets || in->out_octets < port->out_octets;

    /* A report that was overtaken on its way would look like a reset. */
    if (port && sample->sequence < port->sequence && arrival->uptime_ms < port->uptime_ms &&
        port->uptime_ms - arrival->uptime_ms < REORDERING_MS)
        return;
    port = entry_get(&collector->ports, key, sizeof(*port), MAX_PORTS, &arrival->agent->entry);
    if (!port) {
        collector->statistics.over_limit++;
        return;
    }
    widen(port, sample, afresh);
    port->index = in->index;
    port->sequence = sample->sequence;
    port->uptime_ms = arrival->uptime_ms;
    port->status = in->status;
    port->speed = in->speed;
    port->in_octets = in->in_octets;
    port->out_octets = in->out_octets;
    if (sample->port_name) {
        size_t length = UTIL_MIN(sample->port_name_length, sizeof(port->name) - 1);
        memcpy(port->name, sample->port_name, length);
        port->name[length] = '\0';
    }
}

static bool is_whole(struct verbena_sflow datagram)
{
    struct verbena_sflow_sample sample;
    int result;

    while ((result = verbena_sflow_next(&datagram, &sample)) > 0)
        if (sample.type == VERBENA_SFLOW_FLOW && !sample.sampling_rate)
            return false;
    return result == 0;
}

void monitor_sflow_take(struct monitor_sflow *collector, const void *bytes, size_t length,
                        const struct in6_addr *sender, double now)
{
    struct verbena_sflow datagram;
    struct verbena_sflow_sample sample;

    collector->statistics.datagrams++;
    if (verbena_sflow_parse(&datagram, bytes, length) || !is_whole(datagram)) {
        collector->statistics.malformed++;
        return;
    }
    struct entry stamp = {now, IN6_IS_ADDR_UNSPECIFIED(&datagram.agent) ? *sender : datagram.agent};
    struct arrival arrival = {
        .collector = collector,
        .agent_key = monitor_key_bytes(collector->seed, &stamp.agent, sizeof(stamp.agent)),
        .sub_agent = datagram.sub_agent,
        .uptime_ms = datagram.uptime_ms,
    };
    arrival.agent =
        entry_get(&collector->agents, arrival.agent_key, sizeof(struct agent), MAX_AGENTS, &stamp);
    if (!arrival.agent) {
        collector->statistics.over_limit++;
        return;
    }
    while (verbena_sflow_next(&datagram, &sample) > 0) {
        if (sample.type == VERBENA_SFLOW_FLOW)
            take_flow_sample(&arrival, &sample);
        else if (sample.type == VERBENA_SFLOW_COUNTERS)
            take_counter_sample(&arrival, &sample);
        else
            take_notification(&arrival, &sample);
    }
}

static void expire_table(struct util_table *table, double oldest)
{
    struct util_table kept = {0};

    util_table_for_each (slot, table) {
        if (((struct entry *)slot->value)->heard >= oldest)
            util_put(&kept, slot->key, slot->value);
        else
            free(slot->value);
    }
    util_table_clear(table);
    *table = kept;
}

void monitor_sflow_expire(struct monitor_sflow *collector, double now)
{
    expire_table(&collector->agents, now - SILENCE_SECONDS);
    expire_table(&collector->ports, now - SILENCE_SECONDS);
    expire_table(&collector->flows, now - SILENCE_SECONDS);
    expire_table(&collector->samplers, now - SILENCE_SECONDS);
    expire_table(&collector->drops, now - SILENCE_SECONDS);
}

struct monitor_sflow *monitor_sflow_new(void)
{
    struct monitor_sflow *collector = util_allocate(sizeof(*collector));

    collector->seed = util_random();
    return collector;
}

void monitor_sflow_free(struct monitor_sflow *collector)
{
    monitor_sflow_expire(collector, INFINITY);
    free(collector);
}

static void read_port(const struct port *from, struct monitor_snapshot *snapshot)
{
    struct monitor_port *port =
        monitor_switch_port_get(snapshot, util_address_text(&from->entry.agent).text, from->index);

    MONITOR_SET(port->interface, from->name);
    port->fact[MONITOR_UP] = from->status >> 1 & 1;
    port->fact[MONITOR_REPORTED_AT] = from->entry.heard;
    if (from->speed && from->speed != UINT64_MAX)
        port->fact[MONITOR_LINK_RATE] = (double)from->speed / 8;
    port->row.total[MONITOR_rx_bytes] = from->in_octets;
    port->row.total[MONITOR_tx_bytes] = from->out_octets;
    for (size_t i = 0; i < NARROW; i++)
        monitor_add_total(&port->row.total[narrow_counters[i]], from->widened[i]);
}

static void read_flow(const struct flow *from, struct monitor_snapshot *snapshot,
                      struct monitor_host *host)
{
    struct util_endpoint_text src = util_address_text(&from->key.src);
    struct util_endpoint_text dst = util_address_text(&from->key.dst);
    bool other = from->key.dscp < 0;
    struct monitor_flow *flow =
        monitor_flow_get(&snapshot->flows, host, util_address_text(&from->entry.agent).text,
                         other ? "other" : src.text, other ? "other" : dst.text, from->key.dscp);

    flow->row.total[MONITOR_tx_bytes] = from->bytes;
    flow->row.total[MONITOR_tx_packets] = from->packets;
    flow->row.total[MONITOR_cnps_sent] = from->cnps;
    flow->row.total[MONITOR_ecn_marks] = from->ecn_marks;
    flow->row.total[MONITOR_sequence_naks_sent] = from->sequence_naks;
    flow->row.total[MONITOR_rnr_naks_sent] = from->rnr_naks;
}

static void read_drop(const struct drop *from, struct monitor_snapshot *snapshot,
                      struct monitor_host *host)
{
    const struct drop_key *key = &from->key;
    struct util_endpoint_text src = util_address_text(&key->src),
                              dst = util_address_text(&key->dst);
    const char *name = wire_drop_reason_name(key->reason);
    bool other = IN6_IS_ADDR_UNSPECIFIED(&key->src);
    char number[16];

    snprintf(number, sizeof(number), "%u", key->reason);
    struct monitor_drop *drop =
        monitor_drop_get(snapshot, host, util_address_text(&from->entry.agent).text,
                         other ? "other" : src.text, other ? "other" : dst.text,
                         key->output ? key->output : key->input, key->input, name ? name : number);
    monitor_add_total(&drop->flow.row.total[MONITOR_tx_discards], from->packets);
}

static void read_agent(const struct agent *agent, struct monitor_snapshot *snapshot,
                       struct monitor_host *host)
{
    monitor_group_get(&snapshot->agents, host, util_address_text(&agent->entry.agent).text, "")
        ->messages = agent->lost_samples;
    for (size_t i = 0; i < UTIL_COUNT(operation_names); i++) {
        if (!agent->operations[i].packets)
            continue;
        struct monitor_group *group =
            monitor_group_get(&snapshot->operations, host,
                              util_address_text(&agent->entry.agent).text, operation_names[i]);
        group->row.total[MONITOR_tx_packets] = agent->operations[i].packets;
        group->row.total[MONITOR_tx_bytes] = agent->operations[i].bytes;
        group->messages = agent->operations[i].messages;
    }
}

struct monitor_sflow_statistics monitor_sflow_read(const struct monitor_sflow *collector,
                                                   struct monitor_snapshot *snapshot,
                                                   struct monitor_host *host)
{
    util_table_for_each (slot, &collector->ports)
        read_port(slot->value, snapshot);
    util_table_for_each (slot, &collector->flows)
        read_flow(slot->value, snapshot, host);
    util_table_for_each (slot, &collector->drops)
        read_drop(slot->value, snapshot, host);
    util_table_for_each (slot, &collector->agents)
        read_agent(slot->value, snapshot, host);
    return collector->statistics;
}
