/* Finds the hosts that lack an adapter which they had, or which the hosts of their kind have. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"

#define COMMON_KINDS 64 /* a host is compared with only so many */

/* Hosts whose adapters have the same names and models. */
struct kind {
    struct monitor_port **ports; /* those of one of them */
    size_t port_count, adapters, hosts;
    const struct kind *fuller; /* what its hosts should be */
};

struct inventory {
    struct kind *kinds;
    size_t count;
    struct util_table by_signature, by_host;
    struct kind bare; /* no port of any sort */
};

static void add_host(struct inventory *inventory, struct monitor_port **ports, size_t count)
{
    uint64_t signature = 0;
    size_t adapters = 0;

    for (size_t i = 0; i < count; i++) {
        if (ports[i]->source == MONITOR_ADAPTER) {
            signature += monitor_key_text(monitor_rail_key(ports[i]), ports[i]->model);
            adapters++;
        }
    }
    if (!adapters)
        return;
    struct kind *kind = util_table_get(&inventory->by_signature, signature);
    if (!kind) {
        kind = &inventory->kinds[inventory->count++];
        *kind = (struct kind){.ports = ports, .port_count = count, .adapters = adapters};
        util_put(&inventory->by_signature, signature, kind);
    }
    kind->hosts++;
    util_put(&inventory->by_host, ports[0]->row.host->row.key, kind);
}

static bool is_part_of(const struct monitor_snapshot *snapshot, const struct kind *part,
                       const struct kind *whole)
{
    for (size_t i = 0; i < part->port_count; i++) {
        const struct monitor_port *port = part->ports[i];
        const struct monitor_port *other =
            monitor_port_find(snapshot, whole->ports[0]->row.host, port->device, port->number);

        if (port->source == MONITOR_ADAPTER && (!other || strcmp(other->model, port->model) != 0))
            return false;
    }
    return true;
}

/* Many hosts that are alike, or that have under half of the adapters, are built that way. */
static void find_fuller(const struct monitor_snapshot *snapshot, struct kind *kind,
                        struct kind **common, size_t count)
{
    for (size_t i = 0; i < count && !kind->fuller; i++) {
        const struct kind *other = common[i];

        if (other->adapters > kind->adapters &&
            other->hosts >= kind->hosts * (kind->hosts > 2 ? 3 : 2) &&
            (!kind->adapters || kind->adapters * 2 >= other->adapters) &&
            is_part_of(snapshot, kind, other))
            kind->fuller = other;
    }
}

static void report(struct monitor_judge *judge, struct monitor_host *host,
                   const struct kind *fuller)
{
    for (size_t i = 0; i < fuller->port_count; i++) {
        const struct monitor_port *peer = fuller->ports[i];

        if (peer->source == MONITOR_ADAPTER &&
            !monitor_port_find(judge->snapshot, host, peer->device, peer->number))
            monitor_report_missing_port(
                judge, host, peer, 89,
                monitor_format("adapter missing: %zu hosts that are otherwise alike have %s",
                               fuller->hosts, peer->device));
    }
}

static int by_hosts(const void *left, const void *right)
{
    const struct kind *a = *(void *const *)left, *b = *(void *const *)right;

    return (a->hosts < b->hosts) - (a->hosts > b->hosts);
}

/* A host without ports has lost them all, unless it is there to collect sFlow. */
static void add_bare_hosts(struct inventory *inventory, const struct monitor_snapshot *snapshot)
{
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        if (!host->ports && !*host->problem && !host->collects) {
            inventory->bare.hosts++;
            util_put(&inventory->by_host, host->row.key, &inventory->bare);
        }
    }
}

void monitor_judge_inventory(struct monitor_judge *judge)
{
    struct monitor_snapshot *snapshot = judge->snapshot;
    struct inventory inventory = {
        .kinds = util_resize(NULL, snapshot->hosts.count, sizeof(struct kind))};
    struct kind **common = util_resize(NULL, snapshot->hosts.count, sizeof(*common));

    for (size_t i = 0, end = 0; i < judge->port_count; i = end) {
        while (end < judge->port_count && judge->ports[end]->row.host == judge->ports[i]->row.host)
            end++;
        add_host(&inventory, &judge->ports[i], end - i);
    }
    add_bare_hosts(&inventory, snapshot);
    for (size_t i = 0; i < inventory.count; i++)
        common[i] = &inventory.kinds[i];
    qsort(common, inventory.count, sizeof(*common), by_hosts);
    size_t count = UTIL_MIN(inventory.count, COMMON_KINDS);
    for (size_t i = 0; i < inventory.count; i++)
        find_fuller(snapshot, &inventory.kinds[i], common, count);
    find_fuller(snapshot, &inventory.bare, common, count);
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        const struct kind *kind = util_table_get(&inventory.by_host, host->row.key);

        if (kind && kind->fuller)
            report(judge, host, kind->fuller);
    }
    monitor_each (struct monitor_port, port, &snapshot->vanished)
        if (!*port->row.host->problem)
            monitor_report_missing_port(
                judge, port->row.host, port, 89,
                monitor_format("adapter missing: an earlier reading had %s", port->device));
    util_table_clear(&inventory.by_signature);
    util_table_clear(&inventory.by_host);
    free(inventory.kinds);
    free(common);
}
