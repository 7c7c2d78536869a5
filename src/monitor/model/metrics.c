/* Writes the text format. */
#include "monitor/model/metrics.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/util/endpoint.h"
#include "common/util/text.h"
#include "monitor/model/work.h"

#define LABELS_SIZE 4096 /* eight labels of MONITOR_NAME bytes, each of which may become five */

/* A metric. Its heading is written with its first sample, so an empty one leaves no trace. */
struct family {
    FILE *out;
    const char *prefix, *name;
    const char *type, *help;
    bool started;
};

struct labels {
    size_t length;
    char text[LABELS_SIZE];
};

const struct monitor_flow_counter monitor_peer_counters[] = {
    {.counter = MONITOR_tx_bytes},
    {.counter = MONITOR_rx_bytes},
    {.counter = MONITOR_tx_payload_bytes},
    {.counter = MONITOR_rx_payload_bytes},
    {.counter = MONITOR_retransmitted_packets},
    {.counter = MONITOR_sequence_naks_received},
    {.counter = MONITOR_timeouts},
    {.counter = MONITOR_cnps_received},
    {.counter = MONITOR_completion_errors},
    {.counter = MONITOR_retries_exceeded},
};

const struct monitor_flow_counter monitor_sampled_counters[] = {
    {MONITOR_tx_bytes, "bytes", "Estimated RoCE bytes, without the FCS."},
    {MONITOR_tx_packets, "packets", "Estimated RoCE packets."},
    {MONITOR_cnps_sent, "cnps", "Estimated congestion notification packets."},
    {MONITOR_ecn_marks, "ecn_marked_packets", "Estimated packets marked CE."},
    {MONITOR_sequence_naks_sent, "sequence_naks", "Estimated sequence NAKs."},
    {MONITOR_rnr_naks_sent, "rnr_naks", "Estimated receiver-not-ready NAKs."},
};

static void add_label(struct labels *labels, const char *name, const char *value)
{
    char printable[4 * MONITOR_NAME + 1];

    if (!*value)
        return;
    char *end = labels->text + labels->length;
    end = stpcpy(stpcpy(stpcpy(end, labels->length ? "," : ""), name), "=\"");
    util_text_printable(printable, sizeof(printable), value, strlen(value));
    for (const char *c = printable; *c; c++) {
        if (*c == '"' || *c == '\\')
            *end++ = '\\';
        *end++ = *c;
    }
    labels->length = stpcpy(end, "\"") - labels->text;
}

static void add_number_label(struct labels *labels, const char *name, uint32_t value)
{
    char text[16];

    snprintf(text, sizeof(text), "%u", value);
    add_label(labels, name, text);
}

/* `part` follows the name in a sample of a histogram or summary, such as "_sum". */
static void start_part(struct family *family, const char *part, const char *labels)
{
    const char *suffix = strcmp(family->type, "counter") ? "" : "_total";

    if (!family->started)
        fprintf(family->out, "# HELP %s%s%s %s\n# TYPE %s%s%s %s\n", family->prefix, family->name,
                suffix, family->help, family->prefix, family->name, suffix, family->type);
    family->started = true;
    /* By pieces, as printf would take a tenth of a scrape. */
    const char *pieces[] = {family->prefix,     family->name, *part ? part : suffix,
                            *labels ? "{" : "", labels,       *labels ? "} " : " "};
    for (size_t i = 0; i < UTIL_COUNT(pieces); i++)
        fputs_unlocked(pieces[i], family->out);
}

static void start_sample(struct family *family, const char *labels)
{
    start_part(family, "", labels);
}

static void write_total(struct family *family, const char *labels, uint64_t total)
{
    char digits[sizeof("18446744073709551615")], *end = digits + sizeof(digits), *first = end;

    if (total == MONITOR_UNKNOWN)
        return;
    start_sample(family, labels);
    *--first = '\n';
    do
        *--first = (char)('0' + total % 10);
    while (total /= 10);
    fwrite_unlocked(first, 1, end - first, family->out);
}

static void write_real(struct family *family, const char *labels, double value)
{
    if (value >= 0 && value < 1e15 && value == floor(value)) {
        write_total(family, labels, (uint64_t)value);
    } else if (!isnan(value)) {
        start_sample(family, labels);
        fprintf(family->out, "%.15g\n", value);
    }
}

void monitor_metrics_write_counter(const char *name, const char *help, uint64_t value, FILE *out)
{
    write_total(&(struct family){out, "verbena_", name, "counter", help, false}, "", value);
}

/* The ports of one prefix, each with its labels. */
struct port_list {
    FILE *out;
    const char *prefix;
    size_t count;
    struct labelled_port {
        const struct monitor_port *port;
        char *labels;
    } * items;
};

static void start_labels(struct labels *labels, const char *text)
{
    labels->length = stpcpy(labels->text, text) - labels->text;
}

static void write_info(struct family *family, const struct labelled_port *item)
{
    const struct monitor_port *port = item->port;
    struct labels labels;

    start_labels(&labels, item->labels);
    add_label(&labels, "source", monitor_source_names[port->source]);
    add_label(&labels, "interface", port->interface);
    add_label(&labels, "link_layer", port->link_layer);
    add_label(&labels, "model", port->model);
    add_label(&labels, "firmware", port->firmware);
    add_label(&labels, "pci_address", port->pci_address);
    add_label(&labels, "driver", port->driver);
    write_total(family, labels.text, 1);
}

/* Several gauges in one series, which costs a query of a large cluster much less. */
static void write_link_info(struct family *family, const struct labelled_port *item)
{
    static const enum monitor_fact facts[] = MONITOR_LINK_INFO_FACTS;
    static const char *const names[] = {MONITOR_LINK_INFO_LABELS};
    struct labels labels;

    start_labels(&labels, item->labels);
    for (size_t i = 0; i < UTIL_COUNT(facts); i++) {
        char text[32] = "";

        if (!isnan(item->port->fact[facts[i]]))
            snprintf(text, sizeof(text), "%.15g", item->port->fact[facts[i]]);
        add_label(&labels, names[i], text);
    }
    add_label(&labels, "model", item->port->model);
    add_label(&labels, "link_layer", item->port->link_layer);
    add_label(&labels, "driver", item->port->driver);
    add_label(&labels, "lacks", item->port->lacks);
    write_total(family, labels.text, 1);
}

/* Writes a sample that has one label more than its port. */
static void write_extended(struct family *family, const struct labelled_port *item,
                           const char *name, const char *value, uint64_t total)
{
    struct labels labels;

    start_labels(&labels, item->labels);
    add_label(&labels, name, value);
    write_total(family, labels.text, total);
}

static void write_addresses(struct family *family, const struct labelled_port *item)
{
    for (unsigned i = 0; i < item->port->address_count; i++)
        write_extended(family, item, "address", util_address_text(&item->port->addresses[i]).text,
                       1);
}

static void write_gid(struct family *family, const struct labelled_port *item)
{
    const struct monitor_port *port = item->port;
    struct labels labels;

    start_labels(&labels, item->labels);
    if (!IN6_IS_ADDR_UNSPECIFIED(&port->gid))
        add_label(&labels, "gid", util_address_text(&port->gid).text);
    if (port->lid)
        add_number_label(&labels, "lid", port->lid);
    if (labels.length > strlen(item->labels))
        write_total(family, labels.text, 1);
}

static void write_stuck(struct family *family, const struct labelled_port *item)
{
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (item->port->stuck >> i & 1)
            write_extended(family, item, "counter", monitor_counters[i].metric, 1);
}

static void write_driver_counters(struct family *family, const struct labelled_port *item)
{
    for (size_t i = 0; i < item->port->driver_counter_count; i++) {
        const struct monitor_driver_counter *counter = &item->port->driver_counters[i];
        if (!counter->mapped)
            write_extended(family, item, "counter", counter->name, counter->value);
    }
}

static void write_by_priority(struct family *family, const struct labelled_port *item, int counter)
{
    static const char *const names[MONITOR_PRIORITIES] = {"0", "1", "2", "3",    "4",
                                                          "5", "6", "7", "link", "unknown"};

    for (int i = 0; i < MONITOR_PRIORITIES; i++) {
        uint64_t total = item->port->by_priority[counter - MONITOR_FIRST_BY_PRIORITY][i];
        struct labels labels;

        if (total == MONITOR_UNKNOWN)
            continue;
        start_labels(&labels, item->labels);
        add_label(&labels, "priority", names[i]);
        write_real(family, labels.text, (double)total / monitor_counter_scale(counter));
    }
}

static void write_port_families(const struct port_list *list)
{
    static const struct {
        const char *name, *type, *help;
        void (*write)(struct family *, const struct labelled_port *);
    } specials[] = {
        {"info", "gauge", "What the port is.", write_info},
        {"link_info", "gauge", "The gauges of the port's link, as labels.", write_link_info},
        {"address_info", "gauge", "An IP address of the port.", write_addresses},
        {"gid_info", "gauge", "The port's first GID, and its LID.", write_gid},
        {"stuck", "gauge", "The counter has stopped at its maximum.", write_stuck},
        {"driver_value", "untyped", "A driver's figure that has no common name, in its own unit.",
         write_driver_counters},
    };
    const struct labelled_port *end = list->items + list->count;

    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        const struct monitor_counter_info *info = &monitor_counters[i];
        struct family family = {list->out, list->prefix, info->metric,
                                "counter", info->help,   false};

        for (const struct labelled_port *item = list->items; item < end; item++)
            if (i >= MONITOR_FIRST_BY_PRIORITY)
                write_by_priority(&family, item, i);
            else
                write_total(&family, item->labels, item->port->row.total[i]);
    }
    for (int i = 0; i < MONITOR_FACTS; i++) {
        const struct monitor_fact_info *info = &monitor_facts[i];
        struct family family = {list->out, list->prefix, info->key, "gauge", info->help, false};

        for (const struct labelled_port *item = list->items; item < end; item++)
            write_real(&family, item->labels, item->port->fact[i]);
    }
    for (size_t i = 0; i < UTIL_COUNT(specials); i++) {
        struct family family = {list->out,        list->prefix,     specials[i].name,
                                specials[i].type, specials[i].help, false};

        for (const struct labelled_port *item = list->items; item < end; item++)
            specials[i].write(&family, item);
    }
}

static void write_ports(const struct monitor_snapshot *snapshot, bool switches, FILE *out)
{
    struct port_list list = {out, switches ? MONITOR_SWITCH_PREFIX : MONITOR_PORT_PREFIX, 0,
                             util_resize(NULL, snapshot->ports.count, sizeof(*list.items))};

    monitor_each (struct monitor_port, port, &snapshot->ports) {
        struct labels labels;

        if (port->row.host->is_switch != switches)
            continue;
        start_labels(&labels, "");
        add_label(&labels, switches ? "agent" : "device", port->device);
        add_number_label(&labels, switches ? "ifindex" : "port", port->number);
        list.items[list.count++] = (struct labelled_port){port, monitor_format("%s", labels.text)};
    }
    write_port_families(&list);
    while (list.count)
        free(list.items[--list.count].labels);
    free(list.items);
}

static bool label_peer(struct labels *labels, const void *item)
{
    const struct monitor_flow *flow = item;

    add_label(labels, "device", flow->device);
    add_label(labels, "peer", flow->dst);
    return flow->source != MONITOR_SFLOW;
}

static bool label_flow(struct labels *labels, const void *item)
{
    const struct monitor_flow *flow = item;

    add_label(labels, "agent", flow->device);
    add_label(labels, "src", flow->src);
    add_label(labels, "dst", flow->dst);
    if (flow->dscp >= 0)
        add_number_label(labels, "dscp", flow->dscp);
    return flow->source == MONITOR_SFLOW;
}

static bool label_drop(struct labels *labels, const void *item)
{
    const struct monitor_drop *drop = item;

    add_label(labels, "agent", drop->flow.device);
    add_number_label(labels, "ifindex", drop->ifindex);
    add_number_label(labels, "input", drop->input);
    add_label(labels, "reason", drop->reason);
    add_label(labels, "src", drop->flow.src);
    add_label(labels, "dst", drop->flow.dst);
    return true;
}

static bool label_command(struct labels *labels, const void *item)
{
    const struct monitor_group *group = item;

    add_label(labels, "device", group->device);
    add_label(labels, "command", group->name);
    return true;
}

/* `job` and `pod` are the names of labels that Prometheus adds. */
static bool label_job(struct labels *labels, const void *item)
{
    const struct monitor_owner *owner = &((const struct monitor_job *)item)->owner;

    add_label(labels, "device", owner->device);
    add_label(labels, "slurm_job", owner->workload.job);
    add_label(labels, "pod_uid", owner->workload.pod);
    return true;
}

static bool label_operation(struct labels *labels, const void *item)
{
    const struct monitor_group *group = item;

    add_label(labels, "agent", group->device);
    add_label(labels, "operation", group->name);
    return true;
}

/* `label` returns whether the row belongs under this prefix. */
static void write_rows(const struct monitor_rows *rows, const char *prefix,
                       const struct monitor_flow_counter *counters, size_t count,
                       bool (*label)(struct labels *, const void *), FILE *out)
{
    for (const struct monitor_flow_counter *c = counters; c < counters + count; c++) {
        const struct monitor_counter_info *info = &monitor_counters[c->counter];
        struct family family = {out,
                                prefix,
                                c->name ? c->name : info->metric,
                                "counter",
                                c->help ? c->help : info->help,
                                false};

        monitor_each (struct monitor_row, row, rows) {
            struct labels labels;

            start_labels(&labels, "");
            if (label(&labels, row))
                write_total(&family, labels.text, row->total[c->counter]);
        }
    }
}

static void write_operations(struct family *family, const char *labels, const uint64_t *total)
{
    for (int i = 0; i < COUNTERS_OPERATIONS; i++) {
        struct labels all;

        start_labels(&all, labels);
        add_label(&all, "operation", monitor_operation_names[i]);
        write_total(family, all.text, total[i]);
    }
}

static void write_read_bytes(struct family *family, const char *labels, const uint64_t *total)
{
    write_total(family, labels, total[MONITOR_READ_BYTES]);
}

static void write_summary(struct family *family, const char *labels, const uint64_t *total)
{
    start_part(family, "_sum", labels);
    fprintf(family->out, "%.9f\n", (double)total[MONITOR_LATENCY_SUM] / 1e9);
    start_part(family, "_count", labels);
    fprintf(family->out, "%" PRIu64 "\n", total[MONITOR_LATENCY_COUNT]);
}

static void write_histogram(struct family *family, const char *labels, const uint64_t *total)
{
    uint64_t count = 0;

    for (int i = 0; i < COUNTERS_LATENCY_BUCKETS; i++) {
        char end[32] = "+Inf";
        struct labels all;

        if (i + 1 < COUNTERS_LATENCY_BUCKETS)
            snprintf(end, sizeof(end), "%.15g", monitor_latency_bucket_end(i));
        start_labels(&all, labels);
        add_label(&all, "le", end);
        start_part(family, "_bucket", all.text);
        fprintf(family->out, "%" PRIu64 "\n", count += total[MONITOR_LATENCY_BUCKET + i]);
    }
    write_summary(family, labels, total);
}

/* Totals of programs. Buckets are for rows that are few, as each is a series. */
static void write_programs(const struct monitor_rows *rows, const char *prefix, bool buckets,
                           bool (*label)(struct labels *, const void *), FILE *out)
{
    const struct {
        const char *name, *type, *help;
        void (*write)(struct family *, const char *labels, const uint64_t *total);
    } families[] = {
        {MONITOR_OPERATIONS, "counter", "Traced programs' requests posted, and receives completed.",
         write_operations},
        {MONITOR_READ_PAYLOAD, "counter", "Data that traced programs fetched with Reads.",
         write_read_bytes},
        {MONITOR_LATENCY, buckets ? "histogram" : "summary",
         "Time from a traced program's post of a signalled request to the poll of its completion.",
         buckets ? write_histogram : write_summary},
    };

    write_rows(rows, prefix, monitor_peer_counters, UTIL_COUNT(monitor_peer_counters), label, out);
    for (size_t i = 0; i < UTIL_COUNT(families); i++) {
        struct family family = {out,  prefix, families[i].name, families[i].type, families[i].help,
                                false};

        monitor_each (struct monitor_row, row, rows) {
            struct labels labels;

            start_labels(&labels, "");
            if (row->work && label(&labels, row))
                families[i].write(&family, labels.text, row->work->total);
        }
    }
}

static void write_sampled(const struct monitor_snapshot *snapshot, FILE *out)
{
    static const struct monitor_flow_counter dropped = {
        MONITOR_tx_discards, MONITOR_DROPPED, "RoCE packets that a switch reports as dropped."};
    const struct monitor_flow_counter *counters = monitor_sampled_counters;
    struct family lost = {out,
                          MONITOR_SFLOW_PREFIX,
                          "lost_samples",
                          "counter",
                          "Samples that the agent dropped, or that did not arrive.",
                          false};
    struct family messages = {out,
                              "verbena_sflow_operation_",
                              "messages",
                              "counter",
                              "Estimated packets that start a message.",
                              false};

    write_rows(&snapshot->flows, MONITOR_FLOW_PREFIX, counters,
               UTIL_COUNT(monitor_sampled_counters), label_flow, out);
    write_rows(&snapshot->operations, messages.prefix, counters, 2, label_operation, out);
    monitor_each (struct monitor_group, group, &snapshot->operations) {
        struct labels labels;

        start_labels(&labels, "");
        label_operation(&labels, group);
        write_total(&messages, labels.text, group->messages);
    }
    write_rows(&snapshot->drops, MONITOR_SFLOW_PREFIX, &dropped, 1, label_drop, out);
    monitor_each (struct monitor_group, agent, &snapshot->agents) {
        struct labels labels;

        start_labels(&labels, "");
        add_label(&labels, "agent", agent->device);
        write_total(&lost, labels.text, agent->messages);
    }
}

void monitor_metrics_write(const struct monitor_snapshot *snapshot, FILE *out)
{
    const struct monitor_host *host = (const void *)snapshot->hosts.items[0];
    struct labels labels;

    start_labels(&labels, "");
    add_label(&labels, "nodename", host->name);
    add_label(&labels, "version", VERBENA_VERSION);
    write_total(&(struct family){out, MONITOR_HOST_INFO, "", "gauge", "The host's name.", false},
                labels.text, 1);
    write_total(&(struct family){out, "verbena_host_", "unread_processes", "gauge",
                                 "Processes whose counters could not be read.", false},
                "", snapshot->unread_processes);
    write_total(&(struct family){out, "verbena_host_", "unseen_queue_pairs", "gauge",
                                 "Traced QPs whose posts cannot be seen.", false},
                "", snapshot->unseen_qps);
    write_ports(snapshot, false, out);
    write_programs(&snapshot->traced, "verbena_traced_", true, label_command, out);
    write_programs(&snapshot->flows, MONITOR_PEER_PREFIX, false, label_peer, out);
    write_programs(&snapshot->commands, "verbena_command_", false, label_command, out);
    write_programs(&snapshot->job_totals, "verbena_job_", false, label_job, out);
    write_ports(snapshot, true, out);
    write_sampled(snapshot, out);
}
