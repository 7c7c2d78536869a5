/* From many hosts' reports to one view: names, who talks to whom, and order. */
#include <stdlib.h>

#include "common/util/endpoint.h"
#include "monitor/sources/watch.h"

/* The instance without its port. */
static void short_instance(const struct monitor_host *host, char out[MONITOR_HOST_NAME])
{
    monitor_copy(out, MONITOR_HOST_NAME, host->instance);
    char *colon = strrchr(out, ':');
    if (colon && !host->is_switch && !colon[1 + strspn(colon + 1, "0123456789")])
        *colon = '\0';
}

/* Gives the next best name to every host that has none, or shares it. */
static void rename_hosts(struct monitor_snapshot *snapshot, bool with_port)
{
    struct util_table uses = {0};

    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        uint64_t key = monitor_key_text(0, host->name);
        monitor_put(&uses, key, (void *)((uintptr_t)util_table_get(&uses, key) + 1));
    }
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        if (*host->name && (uintptr_t)util_table_get(&uses, monitor_key_text(0, host->name)) == 1)
            continue;
        if (with_port || (*host->problem && !*host->name))
            MONITOR_SET(host->name, host->instance);
        else
            short_instance(host, host->name);
    }
    util_table_clear(&uses);
}

static void choose_hosts(struct monitor_snapshot *snapshot, const struct monitor_pattern *pattern)
{
    bool any = false;

    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        char address[MONITOR_HOST_NAME];

        short_instance(host, address);
        host->hidden = !monitor_pattern_matches(pattern, host->name) &&
                       !monitor_pattern_matches(pattern, host->instance) &&
                       !monitor_pattern_matches(pattern, address);
        any |= !host->hidden;
    }
    if (!any && snapshot->hosts.count)
        snprintf(snapshot->note, sizeof(snapshot->note),
                 "--hosts matches no host's whole name; one of them is %.100s",
                 snapshot->hosts.items[0]->host->name);
}

/* Maps addresses to hosts. One that several hosts have, such as a bridge's, names none. */
struct directory {
    struct util_table hosts;
    struct monitor_host several;
};

static void list_addresses(struct directory *directory, const struct monitor_snapshot *snapshot)
{
    monitor_each (struct monitor_port, port, &snapshot->ports) {
        for (unsigned i = 0; i < port->address_count; i++) {
            uint64_t key = monitor_key_text(0, util_address_text(&port->addresses[i]).text);
            const struct monitor_host *known = util_table_get(&directory->hosts, key);

            monitor_put(&directory->hosts, key,
                        known && known != port->row.host ? &directory->several : port->row.host);
        }
    }
}

/* One end of a flow. */
struct end {
    const char *name;
    bool chosen;
};

static struct end end_of(const struct directory *directory, const struct monitor_flow *flow,
                         const char *address, const struct monitor_pattern *pattern)
{
    const struct monitor_host *host =
        util_table_get(&directory->hosts, monitor_key_text(0, address));
    bool loopback = !strncmp(address, "127.", 4) || !strcmp(address, "::1");

    if (flow->source == MONITOR_VERBENA &&
        (!*address || (loopback && (!host || host == &directory->several))))
        host = flow->row.host;
    if (host && host != &directory->several)
        return (struct end){host->name, !host->hidden};
    return (struct end){address, !pattern->given || monitor_pattern_matches(pattern, address)};
}

/* Adds one direction of a flow to what one witness saw between two ends. */
static void witness(struct monitor_rows *reports, const struct monitor_flow *flow, struct end from,
                    struct end to, bool received)
{
    const char *who = flow->source == MONITOR_SFLOW ? flow->device
                      : received                    ? "receiver"
                                                    : "sender";
    int bytes = received ? MONITOR_rx_bytes : MONITOR_tx_bytes;
    int payload = received ? MONITOR_rx_payload_bytes : MONITOR_tx_payload_bytes;
    uint64_t total = flow->row.total[bytes];

    if ((!from.chosen && !to.chosen) ||
        ((!total || total == MONITOR_UNKNOWN) && !(flow->row.rate[bytes] > 0)))
        return;
    struct monitor_flow *report = monitor_flow_get(reports, NULL, who, from.name, to.name, -1);
    report->source = flow->source;
    monitor_add_total(&report->row.total[MONITOR_tx_bytes], total);
    monitor_add_total(&report->row.total[MONITOR_tx_payload_bytes], flow->row.total[payload]);
    monitor_add_rate(&report->row.rate[MONITOR_tx_bytes], flow->row.rate[bytes]);
}

/* Every switch on a path samples the same packets, so take the one that saw most. */
static bool is_better(const struct monitor_flow *report, const struct monitor_row *pair)
{
    double rate = fmax(report->row.rate[MONITOR_tx_bytes], 0);
    double best = fmax(pair->rate[MONITOR_tx_bytes], 0);

    if (pair->total[MONITOR_tx_bytes] == MONITOR_UNKNOWN && isnan(pair->rate[MONITOR_tx_bytes]))
        return true;
    if (report->source == MONITOR_VERBENA)
        return !strcmp(report->device, "sender");
    return rate > best ||
           (rate == best && report->row.total[MONITOR_tx_bytes] > pair->total[MONITOR_tx_bytes]);
}

static void pair_flows(struct monitor_snapshot *snapshot, const struct monitor_pattern *pattern)
{
    struct monitor_snapshot *reports = monitor_snapshot_new();
    struct directory directory = {0};

    if (snapshot->flows.count)
        list_addresses(&directory, snapshot);
    monitor_each (struct monitor_flow, flow, &snapshot->flows) {
        struct end src = end_of(&directory, flow, flow->src, pattern);
        struct end dst = end_of(&directory, flow, flow->dst, pattern);

        witness(&reports->pairs, flow, src, dst, false);
        witness(&reports->pairs, flow, dst, src, true);
    }
    monitor_each (struct monitor_flow, report, &reports->pairs) {
        struct monitor_flow *pair =
            monitor_flow_get(&snapshot->pairs, NULL, monitor_source_names[report->source],
                             report->src, report->dst, -1);

        pair->source = report->source;
        if (is_better(report, &pair->row)) {
            memcpy(pair->row.total, report->row.total, sizeof(pair->row.total));
            memcpy(pair->row.rate, report->row.rate, sizeof(pair->row.rate));
        }
    }
    util_table_clear(&directory.hosts);
    monitor_snapshot_free(reports);
}

static int descending(double a, double b)
{
    return (a < b) - (a > b);
}

/* Those that are down, then by name; switches last. */
static int compare_hosts(const void *left, const void *right)
{
    const struct monitor_host *a = *(void *const *)left, *b = *(void *const *)right;
    int order = !*a->problem - !*b->problem;

    order = order ? order : a->is_switch - b->is_switch;
    return order ? order : strverscmp(a->name, b->name);
}

/* The worst suspect first. */
static int compare_ports(const void *left, const void *right)
{
    const struct monitor_port *a = *(void *const *)left, *b = *(void *const *)right;
    int order = descending(a->suspicion, b->suspicion);

    if (!order && a->row.host != b->row.host)
        order = compare_hosts(&a->row.host, &b->row.host);
    order = order ? order : strverscmp(a->device, b->device);
    return order ? order : -descending(a->number, b->number);
}

/* The busiest first. */
static int compare_traffic(const void *left, const void *right)
{
    const struct monitor_row *a = *(void *const *)left, *b = *(void *const *)right;
    int order = descending(fmax(a->rate[MONITOR_tx_bytes], 0) + fmax(a->rate[MONITOR_rx_bytes], 0),
                           fmax(b->rate[MONITOR_tx_bytes], 0) + fmax(b->rate[MONITOR_rx_bytes], 0));

    /* Adding one puts an unknown total last. */
    return order ? order
                 : descending((double)(a->total[MONITOR_tx_bytes] + 1),
                              (double)(b->total[MONITOR_tx_bytes] + 1));
}

static void sort(struct monitor_rows *rows, int (*compare)(const void *, const void *))
{
    if (rows->count)
        qsort(rows->items, rows->count, sizeof(*rows->items), compare);
}

void monitor_cluster_finish(struct monitor_snapshot *snapshot, const struct monitor_pattern *hosts)
{
    rename_hosts(snapshot, false);
    rename_hosts(snapshot, true);
    if (hosts->given)
        choose_hosts(snapshot, hosts);
    monitor_suspects_find(snapshot);
    monitor_each (struct monitor_port, port, &snapshot->ports) {
        monitor_row_add(&port->row.host->row, &port->row);
        port->row.host->suspects += port->reason != NULL;
    }
    pair_flows(snapshot, hosts);
    sort(&snapshot->hosts, compare_hosts);
    sort(&snapshot->ports, compare_ports);
    sort(&snapshot->pairs, compare_traffic);
    sort(&snapshot->processes, compare_traffic);
    sort(&snapshot->qps, compare_traffic);
}
