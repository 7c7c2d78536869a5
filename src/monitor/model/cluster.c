/* From many hosts' reports to one view: names, verdicts and order. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"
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
        util_put(&uses, key, (void *)((uintptr_t)util_table_get(&uses, key) + 1));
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

static int compare_suspects(const void *left, const void *right)
{
    const struct monitor_suspect *a = *(void *const *)left, *b = *(void *const *)right;
    int order = descending(a->score, b->score);

    if (!order && a->row.host && b->row.host)
        order = compare_hosts(&a->row.host, &b->row.host);
    order = order ? order : !b->row.host - !a->row.host;
    return order ? order : compare_ports(&a->port, &b->port);
}

static double byte_rate(const struct monitor_row *row)
{
    return fmax(row->rate[monitor_bytes_counter(row, MONITOR_tx_bytes)], 0) +
           fmax(row->rate[monitor_bytes_counter(row, MONITOR_rx_bytes)], 0);
}

/* Adding one puts an unknown total last. */
static double bytes_sent(const struct monitor_row *row)
{
    return (double)(row->total[monitor_bytes_counter(row, MONITOR_tx_bytes)] + 1);
}

/* The busiest first. */
static int compare_traffic(const void *left, const void *right)
{
    const struct monitor_row *a = *(void *const *)left, *b = *(void *const *)right;
    int order = descending(byte_rate(a), byte_rate(b));

    return order ? order : descending(bytes_sent(a), bytes_sent(b));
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
    monitor_pairs_find(snapshot, hosts);
    monitor_jobs_find(snapshot);
    monitor_suspects_find(snapshot);
    monitor_unseen_find(snapshot);
    monitor_each (struct monitor_port, port, &snapshot->ports)
        monitor_row_add(&port->row.host->row, &port->row);
    sort(&snapshot->suspects, compare_suspects);
    sort(&snapshot->hosts, compare_hosts);
    sort(&snapshot->ports, compare_ports);
    sort(&snapshot->pairs, compare_traffic);
    sort(&snapshot->processes, compare_traffic);
    sort(&snapshot->jobs, compare_traffic);
    sort(&snapshot->qps, compare_traffic);
}
