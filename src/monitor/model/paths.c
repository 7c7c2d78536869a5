/* Where between two hosts packets are lost: what pairs and switches tell. */
#include <stdlib.h>

#include "monitor/model/judge.h"
#include "monitor/views/table.h"

#define LOSSY 1e-4
#define LOSSY_SAMPLED 1e-3 /* one sample stands for thousands of packets */
#define NEARLY_ALL 0.9
#define FULL_PACKET 4200

/* A host at the end of lossy flows. */
struct end {
    double events, most;
    struct monitor_port *port; /* that of its worst flow */
};

struct tally {
    struct util_table ends; /* by host, or else by address */
    double events;
};

static double count_of(const struct monitor_row *row, int counter, bool past)
{
    if (!past)
        return fmax(row->rate[counter], 0);
    return row->total[counter] == MONITOR_UNKNOWN ? 0 : (double)row->total[counter];
}

static void add_end(struct tally *tally, struct monitor_port *port, const char *address,
                    double events)
{
    uint64_t key = port ? port->row.host->row.key : monitor_key_text(2, address);
    struct end *end = util_table_get(&tally->ends, key);

    if (!end) {
        end = util_allocate(sizeof(*end));
        util_put(&tally->ends, key, end);
    }
    end->events += events;
    if (events > end->most) {
        end->most = events;
        end->port = port;
    }
}

static void add_flow(struct tally *tally, const struct monitor_flow *flow, double events)
{
    if (events <= 0 || (flow->from && flow->to && flow->from->row.host == flow->to->row.host))
        return;
    tally->events += events;
    add_end(tally, flow->from, flow->src, events);
    add_end(tally, flow->to, flow->dst, events);
}

/* The packets of the data that a sampled flow's NAKs answer, which go the other way. */
static double answered_packets(const struct util_table *bytes, const struct monitor_flow *flow)
{
    uint64_t key =
        monitor_key_text(monitor_key_text(monitor_key_text(0, flow->device), flow->dst), flow->src);

    return (double)(uintptr_t)util_table_get(bytes, key) / FULL_PACKET;
}

static void add_sampled(struct tally *tally, const struct monitor_snapshot *snapshot)
{
    struct util_table bytes = {0};

    monitor_each (struct monitor_flow, flow, &snapshot->flows) {
        uint64_t key = monitor_key_text(
            monitor_key_text(monitor_key_text(0, flow->device), flow->src), flow->dst);
        uintptr_t rate = (uintptr_t)fmin(count_of(&flow->row, MONITOR_tx_bytes, false), 1e15);

        if (flow->source == MONITOR_SFLOW && rate)
            util_put(&bytes, key, (void *)((uintptr_t)util_table_get(&bytes, key) + rate));
    }
    monitor_each (struct monitor_flow, flow, &snapshot->flows) {
        double naks = count_of(&flow->row, MONITOR_sequence_naks_sent, false);

        if (flow->source == MONITOR_SFLOW && naks > 0 &&
            naks >= LOSSY_SAMPLED * answered_packets(&bytes, flow))
            add_flow(tally, flow, naks);
    }
    monitor_each (struct monitor_drop, drop, &snapshot->drops)
        add_flow(tally, &drop->flow, count_of(&drop->flow.row, MONITOR_tx_discards, false));
    util_table_clear(&bytes);
}

static void add_own(struct tally *tally, const struct monitor_snapshot *snapshot, bool past,
                    bool timeouts_are_loss)
{
    monitor_each (struct monitor_flow, flow, &snapshot->flows) {
        double events = count_of(&flow->row, MONITOR_sequence_naks_received, past) +
                        (timeouts_are_loss ? count_of(&flow->row, MONITOR_timeouts, past) : 0);

        if (flow->source == MONITOR_VERBENA &&
            events >= LOSSY * count_of(&flow->row, MONITOR_tx_bytes, past) / FULL_PACKET)
            add_flow(tally, flow, events);
    }
}

/* Totals count only beside a finding, which shows that their runs are over. */
static bool is_enough(const struct monitor_judge *judge, double events, bool past)
{
    if (!past)
        return events * judge->snapshot->seconds >= 6;
    for (size_t i = 0; i < judge->finding_count; i++)
        if (judge->findings[i].port->source == MONITOR_VERBENA)
            return true;
    return false;
}

void monitor_judge_pairs(struct monitor_judge *judge, enum monitor_source source, bool past,
                         bool timeouts_are_loss)
{
    struct tally tally = {0};
    struct end first = {0};
    double second = 0;

    if (source == MONITOR_SFLOW)
        add_sampled(&tally, judge->snapshot);
    else if (source == MONITOR_VERBENA)
        add_own(&tally, judge->snapshot, past, timeouts_are_loss);
    util_table_for_each (slot, &tally.ends) {
        struct end *end = slot->value;

        second = fmax(second, fmin(end->events, first.events));
        first = end->events > first.events ? *end : first;
        free(end);
    }
    /* With one lossy pair, both its ends have all of the loss. */
    if (first.port && first.events >= NEARLY_ALL * tally.events && second < 0.98 * first.events &&
        is_enough(judge, tally.events, past))
        monitor_report(
            judge, first.port, MONITOR_FAULT_SINGLE, 75 * (past ? MONITOR_PAST_WEIGHT : 1),
            first.events,
            monitor_format("the lossy pairs end here: %.0f%% of the loss among %zu hosts",
                           100 * first.events / tally.events, (size_t)tally.ends.count));
    util_table_clear(&tally.ends);
}

/* A switch port's drops, of which the largest is named. */
struct port_drops {
    const struct monitor_drop *worst;
    double rate;
};

static void report_switch(struct monitor_judge *judge, const struct port_drops *drops)
{
    const struct monitor_drop *worst = drops->worst;
    const struct monitor_flow *flow = &worst->flow;
    struct monitor_port *port =
        monitor_switch_port_get(judge->snapshot, flow->device, worst->ifindex);
    double decades = log10(1 + drops->rate);

    if (!*port->row.host->name)
        MONITOR_SET(port->row.host->name, flow->device);
    monitor_report(judge, port, MONITOR_FAULT_SINGLE, 76 + 16 * decades / (decades + 2),
                   drops->rate,
                   monitor_format("drops RoCE packets: %s/s, most for %s from %s to %s",
                                  monitor_quantity(drops->rate, "").text, worst->reason,
                                  monitor_end_name(flow->from, flow->src),
                                  monitor_end_name(flow->to, flow->dst)));
}

void monitor_judge_drops(struct monitor_judge *judge)
{
    struct util_table ports = {0};

    monitor_each (struct monitor_drop, drop, &judge->snapshot->drops) {
        double rate = drop->flow.row.rate[MONITOR_tx_discards];
        uint64_t key = monitor_key_text(drop->ifindex, drop->flow.device);
        struct port_drops *drops = util_table_get(&ports, key);

        if (!(rate > 0))
            continue;
        if (!drops) {
            drops = util_allocate(sizeof(*drops));
            util_put(&ports, key, drops);
        }
        drops->rate += rate;
        if (!drops->worst || rate > drops->worst->flow.row.rate[MONITOR_tx_discards])
            drops->worst = drop;
    }
    util_table_for_each (slot, &ports) {
        const struct port_drops *drops = slot->value;

        if (drops->rate * judge->snapshot->seconds >= 3)
            report_switch(judge, drops);
        free(slot->value);
    }
    util_table_clear(&ports);
}
