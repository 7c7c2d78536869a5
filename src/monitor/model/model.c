#include "monitor/model/model.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/hash.h"
#include "monitor/model/work.h"

/* What the kernel sets aside: GRH, UDP, BTH, the XRC and atomic headers, and the ICRC. */
#define ROCE_HEADERS (40 + 8 + 12 + 4 + 28 + 4)

char *monitor_format(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return util_need(length < 0 ? NULL : text);
}

void monitor_copy(char *to, size_t size, const char *text)
{
    size_t length = strnlen(text, size - 1);

    memmove(to, text, length);
    to[length] = '\0';
}

void monitor_raise_descriptor_limit(void)
{
    struct rlimit files;

    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

uint64_t monitor_key_number(uint64_t key, uint64_t number)
{
    /* The key is mixed first, as it may be a small number itself. */
    return util_mix(util_mix(key, UTIL_HASH_START), number);
}

uint64_t monitor_key_bytes(uint64_t key, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        uint64_t word = 0;

        memcpy(&word, (const char *)bytes + i, UTIL_MIN(sizeof(word), size - i));
        key = monitor_key_number(key, word);
    }
    return monitor_key_number(key, size);
}

uint64_t monitor_key_text(uint64_t key, const char *text)
{
    return monitor_key_bytes(key, text, strlen(text));
}

void *monitor_row_find(const struct monitor_rows *rows, uint64_t key)
{
    return util_table_get(&rows->index, key);
}

void *monitor_row_get(struct monitor_rows *rows, uint64_t key, struct monitor_host *host,
                      size_t size)
{
    struct monitor_row *row = monitor_row_find(rows, key);

    if (row)
        return row;
    row = util_allocate(size);
    row->key = key;
    row->host = host;
    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        row->total[i] = MONITOR_UNKNOWN;
        row->rate[i] = NAN;
    }
    if (rows->count == rows->capacity) {
        rows->capacity = rows->capacity * 2 + 16;
        rows->items = util_resize(rows->items, rows->capacity, sizeof(*rows->items));
    }
    rows->items[rows->count++] = row;
    util_put(&rows->index, key, row);
    return row;
}

void monitor_row_rekey(struct monitor_rows *rows, struct monitor_row *row, uint64_t key)
{
    util_table_remove(&rows->index, row->key);
    row->key = key;
    util_put(&rows->index, key, row);
}

void monitor_add_total(uint64_t *total, uint64_t amount)
{
    if (amount != MONITOR_UNKNOWN)
        *total = *total == MONITOR_UNKNOWN ? amount : *total + amount;
}

void monitor_add_rate(double *rate, double amount)
{
    if (!isnan(amount))
        *rate = isnan(*rate) ? amount : *rate + amount;
}

void monitor_row_add(struct monitor_row *sum, const struct monitor_row *row)
{
    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        monitor_add_total(&sum->total[i], row->total[i]);
        monitor_add_rate(&sum->rate[i], row->rate[i]);
    }
    monitor_work_add(sum, row);
}

enum monitor_counter monitor_bytes_counter(const struct monitor_row *row,
                                           enum monitor_counter counter)
{
    if (row->total[counter] != MONITOR_UNKNOWN || !isnan(row->rate[counter]))
        return counter;
    return counter == MONITOR_tx_bytes ? MONITOR_tx_payload_bytes : MONITOR_rx_payload_bytes;
}

uint64_t monitor_error_total(const struct monitor_row *row)
{
    uint64_t sum = row->total[MONITOR_errors];

    if (sum != MONITOR_UNKNOWN)
        return sum;
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (monitor_counters[i].kind == MONITOR_ERROR)
            monitor_add_total(&sum, row->total[i]);
    return sum;
}

double monitor_error_rate(const struct monitor_row *row)
{
    double sum = row->rate[MONITOR_errors];

    if (!isnan(sum))
        return sum;
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (monitor_counters[i].kind == MONITOR_ERROR)
            monitor_add_rate(&sum, row->rate[i]);
    return sum;
}

struct monitor_snapshot *monitor_snapshot_new(void)
{
    struct monitor_snapshot *snapshot = util_allocate(sizeof(*snapshot));

    snapshot->time = (double)util_clock(CLOCK_REALTIME) / UTIL_SECOND;
    return snapshot;
}

void monitor_snapshot_free(struct monitor_snapshot *snapshot)
{
    if (!snapshot)
        return;
    struct monitor_rows *all[] = {
        &snapshot->hosts,      &snapshot->ports,  &snapshot->processes, &snapshot->qps,
        &snapshot->flows,      &snapshot->pairs,  &snapshot->endpoints, &snapshot->commands,
        &snapshot->operations, &snapshot->agents, &snapshot->drops,     &snapshot->suspects,
        &snapshot->vanished,   &snapshot->traced, &snapshot->jobs,      &snapshot->job_totals};

    monitor_each (struct monitor_port, port, &snapshot->ports)
        free(port->driver_counters);
    monitor_each (struct monitor_suspect, suspect, &snapshot->suspects)
        free(suspect->reason);
    for (size_t i = 0; i < UTIL_COUNT(all); i++) {
        monitor_each (struct monitor_row, row, all[i]) {
            free(row->work);
            free(row);
        }
        free(all[i]->items);
        util_table_clear(&all[i]->index);
    }
    while (snapshot->unseen_count)
        free(snapshot->unseen[--snapshot->unseen_count]);
    free(snapshot);
}

void monitor_unseen_add(struct monitor_snapshot *snapshot, const char *format, ...)
{
    va_list arguments;
    char text[512];

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    for (unsigned i = 0; i < snapshot->unseen_count; i++)
        if (!strcmp(snapshot->unseen[i], text))
            return;
    if (snapshot->unseen_count == MONITOR_UNSEEN - 1)
        MONITOR_SET(text, "more than can be listed");
    if (snapshot->unseen_count < MONITOR_UNSEEN)
        snapshot->unseen[snapshot->unseen_count++] = monitor_format("%s", text);
}

static struct monitor_host *host_get(struct monitor_snapshot *snapshot, const char *instance,
                                     bool is_switch)
{
    struct monitor_host *host = monitor_row_get(
        &snapshot->hosts, monitor_key_text(is_switch, instance), NULL, sizeof(*host));

    if (!host->row.host) {
        host->row.host = host;
        host->is_switch = is_switch;
        host->time = util_now();
        MONITOR_SET(host->instance, instance);
    }
    return host;
}

struct monitor_host *monitor_host_find(const struct monitor_snapshot *snapshot,
                                       const char *instance)
{
    return monitor_row_find(&snapshot->hosts, monitor_key_text(false, instance));
}

struct monitor_host *monitor_host_get(struct monitor_snapshot *snapshot, const char *instance)
{
    return host_get(snapshot, instance, false);
}

static uint64_t port_key(const struct monitor_host *host, const char *device, uint32_t number)
{
    return monitor_key_number(monitor_key_text(host->row.key, device), number);
}

struct monitor_port *monitor_port_find(const struct monitor_snapshot *snapshot,
                                       const struct monitor_host *host, const char *device,
                                       uint32_t number)
{
    return monitor_row_find(&snapshot->ports, port_key(host, device, number));
}

struct monitor_port *monitor_port_get(struct monitor_snapshot *snapshot, struct monitor_host *host,
                                      const char *device, uint32_t number)
{
    uint64_t key = port_key(host, device, number);
    struct monitor_port *port = monitor_row_find(&snapshot->ports, key);

    if (port)
        return port;
    port = monitor_row_get(&snapshot->ports, key, host, sizeof(*port));
    MONITOR_SET(port->device, device);
    port->number = number;
    memset(port->by_priority, 0xff, sizeof(port->by_priority));
    for (int i = 0; i < MONITOR_FACTS; i++)
        port->fact[i] = NAN;
    host->ports++;
    return port;
}

struct monitor_port *monitor_switch_port_get(struct monitor_snapshot *snapshot, const char *agent,
                                             uint32_t ifindex)
{
    struct monitor_port *port =
        monitor_port_get(snapshot, host_get(snapshot, agent, true), agent, ifindex);

    port->source = MONITOR_SFLOW;
    return port;
}

struct monitor_flow *monitor_flow_get(struct monitor_rows *rows, struct monitor_host *host,
                                      const char *device, const char *src, const char *dst,
                                      int dscp)
{
    uint64_t key = monitor_key_number(monitor_key_text(host ? host->row.key : 0, device), dscp);
    struct monitor_flow *flow = monitor_row_get(
        rows, monitor_key_text(monitor_key_text(key, src), dst), host, sizeof(*flow));

    MONITOR_SET(flow->device, device);
    MONITOR_SET(flow->src, src);
    MONITOR_SET(flow->dst, dst);
    flow->source = *src ? MONITOR_SFLOW : MONITOR_VERBENA;
    flow->dscp = dscp;
    flow->row.starts_at_zero = true;
    return flow;
}

struct monitor_drop *monitor_drop_get(struct monitor_snapshot *snapshot, struct monitor_host *host,
                                      const char *agent, const char *src, const char *dst,
                                      uint32_t ifindex, uint32_t input, const char *reason)
{
    uint64_t key = monitor_key_text(monitor_key_text(host->row.key, agent), reason);

    key = monitor_key_number(key, (uint64_t)ifindex << 32 | input);
    struct monitor_drop *drop = monitor_row_get(
        &snapshot->drops, monitor_key_text(monitor_key_text(key, src), dst), host, sizeof(*drop));

    MONITOR_SET(drop->flow.device, agent);
    MONITOR_SET(drop->flow.src, src);
    MONITOR_SET(drop->flow.dst, dst);
    MONITOR_SET(drop->reason, reason);
    drop->flow.source = MONITOR_SFLOW;
    drop->flow.row.starts_at_zero = true;
    drop->ifindex = ifindex;
    drop->input = input;
    return drop;
}

struct monitor_group *monitor_group_get(struct monitor_rows *rows, struct monitor_host *host,
                                        const char *device, const char *name)
{
    uint64_t key = monitor_key_text(monitor_key_text(host->row.key, device), name);
    struct monitor_group *group = monitor_row_get(rows, key, host, sizeof(*group));

    MONITOR_SET(group->device, device);
    MONITOR_SET(group->name, name);
    return group;
}

struct util_endpoint_text monitor_peer_name(const struct in6_addr *address)
{
    struct util_endpoint_text name;
    uint16_t lid = counters_address_lid(address);

    if (!lid)
        return util_address_text(address);
    snprintf(name.text, sizeof(name.text), "lid:%u", lid);
    return name;
}

void monitor_port_add_address(struct monitor_port *port, const struct in6_addr *address)
{
    if (IN6_IS_ADDR_UNSPECIFIED(address) || IN6_IS_ADDR_LINKLOCAL(address) ||
        port->address_count == MONITOR_ADDRESSES)
        return;
    for (unsigned i = 0; i < port->address_count; i++)
        if (util_address_equal(&port->addresses[i], address))
            return;
    port->addresses[port->address_count++] = *address;
}

const char *monitor_port_label(const struct monitor_port *port, char *out, size_t size)
{
    if (port->source != MONITOR_SFLOW)
        snprintf(out, size, "%s/%u", port->device, port->number);
    else if (*port->interface)
        snprintf(out, size, "%s", port->interface);
    else
        snprintf(out, size, "ifindex %u", port->number);
    return out;
}

double monitor_roce_mtu(double interface_mtu)
{
    unsigned mtu = 4096;

    while (mtu > 256 && mtu + ROCE_HEADERS > interface_mtu)
        mtu /= 2;
    return isnan(interface_mtu) ? NAN : (double)mtu;
}

static double rate_of(uint64_t total, uint64_t start, double seconds)
{
    return total != MONITOR_UNKNOWN && start <= total ? (double)(total - start) / seconds : NAN;
}

static void rate_row(struct monitor_row *row, const struct monitor_row *earlier, double seconds)
{
    const struct monitor_work *work = earlier ? earlier->work : NULL;

    for (int i = 0; i < MONITOR_COUNTERS; i++)
        row->rate[i] = rate_of(row->total[i], earlier ? earlier->total[i] : 0, seconds);
    for (int i = 0; row->work && i < MONITOR_WORK_COUNTERS; i++)
        row->work->rate[i] = rate_of(row->work->total[i], work ? work->total[i] : 0, seconds);
}

static void rate_rows(struct monitor_rows *rows, const struct monitor_rows *earlier_rows,
                      const struct monitor_snapshot *before)
{
    monitor_each (struct monitor_row, row, rows) {
        const struct monitor_host *host = monitor_row_find(&before->hosts, row->host->row.key);
        const struct monitor_row *earlier = monitor_row_find(earlier_rows, row->key);

        if (!host || *host->problem || host->time >= row->host->time ||
            (!earlier && !row->starts_at_zero))
            continue;
        rate_row(row, earlier, (double)(row->host->time - host->time) / UTIL_SECOND);
    }
}

void monitor_compute_detail_rates(struct monitor_snapshot *now,
                                  const struct monitor_snapshot *before)
{
    rate_rows(&now->processes, &before->processes, before);
    rate_rows(&now->qps, &before->qps, before);
}

/* A switch reports at its own pace, so its rates hold from one report to the next. */
static void rate_switch_port(struct monitor_port *port, const struct monitor_port *earlier)
{
    double seconds = port->fact[MONITOR_REPORTED_AT] - earlier->fact[MONITOR_REPORTED_AT];

    if (seconds > 0)
        rate_row(&port->row, &earlier->row, seconds);
    else
        memcpy(port->row.rate, earlier->row.rate, sizeof(port->row.rate));
}

static void note_vanished(struct monitor_snapshot *now, const struct monitor_rows *earlier)
{
    monitor_each (struct monitor_port, port, earlier) {
        /* Virtual functions, which have no PCIe lanes, come and go with containers. */
        if (isnan(port->fact[MONITOR_PCIE_LANES]) || monitor_row_find(&now->ports, port->row.key))
            continue;
        struct monitor_host *host = monitor_row_find(&now->hosts, port->row.host->row.key);
        if (!host)
            continue;
        struct monitor_port *gone =
            monitor_row_get(&now->vanished, port->row.key, host, sizeof(*gone));
        MONITOR_SET(gone->device, port->device);
        gone->number = port->number;
        gone->fact[MONITOR_PCIE_LANES] = port->fact[MONITOR_PCIE_LANES];
    }
}

void monitor_forget_stuck_rates(struct monitor_row *row, uint64_t stuck)
{
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (stuck >> i & 1 && (monitor_counters[i].kind == MONITOR_TRAFFIC || !(row->rate[i] > 0)))
            row->rate[i] = NAN;
}

void monitor_compute_rates(struct monitor_snapshot *now, const struct monitor_snapshot *before)
{
    now->seconds = fmax(now->time - before->time, 1e-3);
    note_vanished(now, &before->ports);
    note_vanished(now, &before->vanished);
    rate_rows(&now->ports, &before->ports, before);
    rate_rows(&now->flows, &before->flows, before);
    rate_rows(&now->drops, &before->drops, before);
    monitor_compute_detail_rates(now, before);
    monitor_each (struct monitor_port, port, &now->ports) {
        const struct monitor_port *earlier = monitor_row_find(&before->ports, port->row.key);

        if (earlier && port->source == MONITOR_SFLOW)
            rate_switch_port(port, earlier);
        monitor_forget_stuck_rates(&port->row, port->stuck | (earlier ? earlier->stuck : 0));
    }
}
