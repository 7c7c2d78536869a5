#include "monitor/model/json.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/endpoint.h"
#include "common/util/text.h"
#include "monitor/model/work.h"

#define DUMP_FLAGS (JSON_COMPACT | JSON_ENSURE_ASCII | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15))

static void set(json_t *object, const char *key, json_t *value)
{
    json_object_set_new_nocheck(object, key, value);
}

static json_t *text_value(const char *text)
{
    char printable[4096];

    if (!*text)
        return json_null();
    json_t *value = json_string(text); /* fails unless it is UTF-8 */
    return value
               ? value
               : json_string(util_text_printable(printable, sizeof(printable), text, strlen(text)));
}

static json_t *total_value(uint64_t total)
{
    if (total == MONITOR_UNKNOWN)
        return json_null();
    return total <= INT64_MAX ? json_integer((json_int_t)total) : json_real((double)total);
}

static json_t *real_value(double value)
{
    if (!isfinite(value))
        return json_null();
    return value == floor(value) && fabs(value) < 1e18 ? json_integer((json_int_t)value)
                                                       : json_real(value);
}

/* For identifiers, of which 0 is none. */
static json_t *id_value(uint32_t id)
{
    return id ? json_integer(id) : json_null();
}

static void set_traffic(json_t *object, const struct monitor_row *row)
{
    for (int i = 0; monitor_counters[i].kind == MONITOR_TRAFFIC; i++)
        set(object, monitor_counters[i].key, total_value(row->total[i]));
}

static json_t *operations_value(const struct monitor_row *row, bool rates)
{
    if (!row->work)
        return json_null();
    json_t *object = json_object();

    for (int i = 0; i < COUNTERS_OPERATIONS; i++)
        set(object, monitor_operation_names[i],
            rates ? real_value(row->work->rate[i]) : total_value(row->work->total[i]));
    return object;
}

static json_t *latency_summary(const struct monitor_row *row, bool interval)
{
    json_t *object = json_object();

    set(object, "mean_seconds", real_value(monitor_latency_mean(row, interval)));
    set(object, "p50_seconds", real_value(monitor_latency_quantile(row, 0.5, interval)));
    set(object, "p99_seconds", real_value(monitor_latency_quantile(row, 0.99, interval)));
    return object;
}

static json_t *latency_value(const struct monitor_row *row)
{
    if (!row->work)
        return json_null();
    json_t *object = latency_summary(row, false), *buckets = json_array();

    set(object, "count", total_value(row->work->total[MONITOR_LATENCY_COUNT]));
    set(object, "sum_seconds",
        real_value(monitor_work_value(row, MONITOR_LATENCY_SUM, false) / 1e9));
    for (int i = 0; i < COUNTERS_LATENCY_BUCKETS; i++)
        json_array_append_new(buckets, total_value(row->work->total[MONITOR_LATENCY_BUCKET + i]));
    set(object, "buckets", buckets);
    return object;
}

static void set_rates(json_t *object, const struct monitor_row *row)
{
    json_t *rates = json_object();

    /* Traffic always, and of the rest what is happening. */
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (monitor_counters[i].kind == MONITOR_TRAFFIC || row->rate[i] > 0)
            set(rates, monitor_counters[i].key, real_value(row->rate[i]));
    if (row->work)
        set(rates, "operations", operations_value(row, true));
    set(object, "per_second", rates);
}

/* Returns the object `counters`, with the first `count` of them. */
static json_t *set_counts(json_t *object, const struct monitor_snapshot *snapshot,
                          const struct monitor_row *row, int count)
{
    json_t *counters = json_object();

    set_traffic(object, row);
    for (int i = 0; i < count; i++)
        set(counters, monitor_counters[i].key, total_value(row->total[i]));
    set(object, "counters", counters);
    if (snapshot->seconds)
        set_rates(object, row);
    return counters;
}

/* Of a process, a job or a QP. */
static void set_program_counts(json_t *object, const struct monitor_snapshot *snapshot,
                               const struct monitor_row *row)
{
    json_t *counters = set_counts(object, snapshot, row, MONITOR_retries_exceeded + 1);

    set(counters, "errors", total_value(monitor_error_total(row)));
    set(object, "operations", operations_value(row, false));
    set(object, "latency", latency_value(row));
    if (snapshot->seconds)
        set(object, "interval_latency", row->work ? latency_summary(row, true) : json_null());
}

static void set_workload(json_t *object, const struct monitor_workload *workload)
{
    set(object, "job", text_value(workload->job));
    set(object, "pod", text_value(workload->pod));
}

static json_t *owned_object(const struct monitor_owner *owner)
{
    json_t *object = json_object();

    set(object, "device", text_value(owner->device));
    set(object, "pid", id_value(owner->pid));
    set(object, "command", text_value(owner->command));
    set_workload(object, &owner->workload);
    return object;
}

static json_t *port_identity(const struct monitor_port *port)
{
    json_t *object = json_object();

    set(object, "host", text_value(port->row.host->name));
    set(object, "device", text_value(port->device));
    set(object, "port", json_integer(port->number));
    return object;
}

static json_t *port_summary(const struct monitor_port *port)
{
    json_t *object = port_identity(port), *stuck = json_array();

    set(object, "source", json_string(monitor_source_names[port->source]));
    set(object, "interface", text_value(port->interface));
    set(object, "up",
        isnan(port->fact[MONITOR_UP]) ? json_null() : json_boolean(port->fact[MONITOR_UP]));
    for (int i = MONITOR_UP + 1; i < MONITOR_FACTS; i++)
        set(object, monitor_facts[i].key, real_value(port->fact[i]));
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (port->stuck >> i & 1)
            json_array_append_new(stuck, json_string(monitor_counters[i].key));
    set(object, "stuck", stuck);
    set(object, "lacks", text_value(port->lacks));
    return object;
}

static json_t *by_priority(const struct monitor_port *port)
{
    json_t *result = json_object();

    for (int i = MONITOR_FIRST_BY_PRIORITY; i < MONITOR_COUNTERS; i++) {
        json_t *values = json_array();

        for (int priority = 0; priority <= MONITOR_LINK_WIDE; priority++)
            json_array_append_new(
                values, total_value(port->by_priority[i - MONITOR_FIRST_BY_PRIORITY][priority]));
        set(result, monitor_counters[i].key, values);
    }
    return result;
}

static json_t *port_object(const struct monitor_snapshot *snapshot, const void *item)
{
    const struct monitor_port *port = item;
    json_t *object = port_summary(port), *addresses = json_array(), *drivers = json_object();

    set(object, "link_layer", text_value(port->link_layer));
    set(object, "model", text_value(port->model));
    set(object, "driver", text_value(port->driver));
    set(object, "firmware", text_value(port->firmware));
    set(object, "pci_address", text_value(port->pci_address));
    for (unsigned i = 0; i < port->address_count; i++)
        json_array_append_new(addresses, json_string(util_address_text(&port->addresses[i]).text));
    set(object, "addresses", addresses);
    set(object, "gid",
        text_value(IN6_IS_ADDR_UNSPECIFIED(&port->gid) ? "" : util_address_text(&port->gid).text));
    set(object, "lid", id_value(port->lid));
    set_counts(object, snapshot, &port->row, MONITOR_COUNTERS);
    set(object, "by_priority", by_priority(port));
    for (size_t i = 0; i < port->driver_counter_count; i++)
        json_object_set_new(drivers, port->driver_counters[i].name,
                            total_value(port->driver_counters[i].value));
    set(object, "driver_counters", drivers);
    return object;
}

static json_t *process_object(const struct monitor_snapshot *snapshot, const void *item)
{
    const struct monitor_process *process = item;
    json_t *object = owned_object(&process->owner);

    set(object, "uid", process->uid < 0 ? json_null() : json_integer(process->uid));
    set(object, "qps", json_integer(process->qps));
    set(object, "traced", json_boolean(process->traced));
    set_program_counts(object, snapshot, &process->row);
    return object;
}

static json_t *job_object(const struct monitor_snapshot *snapshot, const void *item)
{
    const struct monitor_job *job = item;
    json_t *object = json_object();

    set(object, "device", text_value(job->owner.device));
    set_workload(object, &job->owner.workload);
    set(object, "uid", job->uid < 0 ? json_null() : json_integer(job->uid));
    set(object, "processes", json_integer(job->processes));
    set(object, "counted_processes", json_integer(job->counted));
    set(object, "qps", json_integer(job->qps));
    set_program_counts(object, snapshot, &job->row);
    return object;
}

static json_t *qp_object(const struct monitor_snapshot *snapshot, const void *item)
{
    const struct monitor_qp *qp = item;
    json_t *object = owned_object(&qp->owner);

    set(object, "port", id_value(qp->port));
    set(object, "qp", json_integer(qp->number));
    set(object, "type", text_value(qp->type));
    set(object, "state", text_value(qp->state));
    set(object, "link", text_value(qp->link));
    set(object, "peer", text_value(qp->peer));
    set(object, "peer_qp", id_value(qp->peer_qp));
    set(object, "traced", json_boolean(qp->traced));
    set(object, "posts_seen", qp->traced ? json_boolean(!qp->unseen) : json_null());
    set_program_counts(object, snapshot, &qp->row);
    return object;
}

static json_t *endpoint_object(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                               const void *item)
{
    const struct monitor_endpoint *endpoint = item;
    json_t *object = owned_object(&endpoint->owner);

    set(object, "protocol", text_value(endpoint->protocol));
    set(object, "local", text_value(endpoint->local));
    set(object, "peer", text_value(endpoint->peer));
    set(object, "state", text_value(endpoint->state));
    set(object, "qp", id_value(endpoint->qp));
    return object;
}

static json_t *host_object(const struct monitor_snapshot *snapshot UTIL_UNUSED, const void *item)
{
    const struct monitor_host *host = item;
    json_t *object = json_object();

    set(object, "host", text_value(host->name));
    set(object, "instance", text_value(host->instance));
    set(object, "switch", json_boolean(host->is_switch));
    set(object, "up", json_boolean(!*host->problem));
    set(object, "problem", text_value(host->problem));
    set(object, "ports", *host->problem ? json_null() : json_integer(host->ports));
    set_rates(object, &host->row);
    return object;
}

static json_t *cluster_port_object(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                                   const void *item)
{
    json_t *object = port_summary(item);

    set_rates(object, item);
    return object;
}

static json_t *pair_object(const struct monitor_snapshot *snapshot UTIL_UNUSED, const void *item)
{
    static const struct {
        enum monitor_counter counter;
        const char *total, *rate;
    } counts[] = {
        {MONITOR_retransmitted_packets, "retransmitted_packets",
         "retransmitted_packets_per_second"},
        {MONITOR_sequence_naks_received, "sequence_naks", "sequence_naks_per_second"},
        {MONITOR_cnps_received, "cnps", "cnps_per_second"},
        {MONITOR_tx_discards, "dropped_packets", "dropped_packets_per_second"},
        {MONITOR_completion_errors, "completion_errors", "completion_errors_per_second"},
    };
    const struct monitor_flow *pair = item;
    json_t *object = json_object();

    set(object, "src", text_value(pair->src));
    set(object, "dst", text_value(pair->dst));
    set(object, "source", json_string(monitor_source_names[pair->source]));
    set(object, "bytes", total_value(pair->row.total[MONITOR_tx_bytes]));
    set(object, "payload_bytes", total_value(pair->row.total[MONITOR_tx_payload_bytes]));
    set(object, "bytes_per_second", real_value(pair->row.rate[MONITOR_tx_bytes]));
    set(object, "payload_bytes_per_second", real_value(pair->row.rate[MONITOR_tx_payload_bytes]));
    set(object, "requests",
        real_value(monitor_work_operations(&pair->row, COUNTERS_RECEIVE, false)));
    set(object, "requests_per_second",
        real_value(monitor_work_operations(&pair->row, COUNTERS_RECEIVE, true)));
    set(object, "latency_seconds", real_value(monitor_latency_mean(&pair->row, true)));
    for (size_t i = 0; i < UTIL_COUNT(counts); i++) {
        set(object, counts[i].total, total_value(pair->row.total[counts[i].counter]));
        set(object, counts[i].rate, real_value(pair->row.rate[counts[i].counter]));
    }
    return object;
}

static json_t *drop_object(const struct monitor_snapshot *snapshot UTIL_UNUSED, const void *item)
{
    const struct monitor_drop *drop = item;
    json_t *object = json_object();

    set(object, "agent", text_value(drop->flow.device));
    set(object, "ifindex", id_value(drop->ifindex));
    set(object, "input", id_value(drop->input));
    set(object, "reason", text_value(drop->reason));
    set(object, "src", text_value(monitor_end_name(drop->flow.from, drop->flow.src)));
    set(object, "dst", text_value(monitor_end_name(drop->flow.to, drop->flow.dst)));
    set(object, "packets", total_value(drop->flow.row.total[MONITOR_tx_discards]));
    set(object, "packets_per_second", real_value(drop->flow.row.rate[MONITOR_tx_discards]));
    return object;
}

static json_t *suspect_object(const struct monitor_snapshot *snapshot UTIL_UNUSED, const void *item)
{
    static const char *const extents[] = {"port", "rail", "cluster"};
    const struct monitor_suspect *suspect = item;
    bool all = suspect->extent == MONITOR_CLUSTER;
    json_t *object = json_object();

    set(object, "host", text_value(suspect->row.host ? suspect->row.host->name : "*"));
    set(object, "device", text_value(all ? "*" : suspect->port->device));
    set(object, "port", json_integer(all ? 0 : suspect->port->number));
    set(object, "reason", text_value(suspect->reason));
    set(object, "score", real_value(round(suspect->score * 10) / 10));
    set(object, "scope", json_string(extents[suspect->extent]));
    set(object, "ports", json_integer(suspect->ports));
    return object;
}

static void write_value(json_t *value, FILE *out)
{
    char *text = json_dumps(value, DUMP_FLAGS);

    fputs(text ? text : "null", out);
    free(text);
    json_decref(value);
}

/* Row by row, so that memory does not grow with the number of QPs. */
static void write_rows(const struct monitor_snapshot *snapshot, const char *key,
                       const struct monitor_rows *rows,
                       json_t *(*describe)(const struct monitor_snapshot *, const void *),
                       FILE *out)
{
    const char *separator = "";

    fprintf(out, ",\"%s\":[", key);
    monitor_each (struct monitor_row, row, rows) {
        json_t *object = monitor_row_shown(row) ? describe(snapshot, row) : NULL;
        if (!object)
            continue;
        fputs(separator, out);
        write_value(object, out);
        separator = ",";
    }
    fputc(']', out);
}

static void write_opening(const struct monitor_snapshot *snapshot, FILE *out)
{
    fprintf(out, "{\"time\":%.3f,\"interval_seconds\":", snapshot->time);
    write_value(real_value(snapshot->seconds ? snapshot->seconds : NAN), out);
    fputs(",\"note\":", out);
    write_value(text_value(snapshot->note), out);

    json_t *unseen = json_array();
    for (unsigned i = 0; i < snapshot->unseen_count; i++)
        json_array_append_new(unseen, text_value(snapshot->unseen[i]));
    fputs(",\"not_seen\":", out);
    write_value(unseen, out);
}

void monitor_json_write_host(const struct monitor_snapshot *snapshot, FILE *out)
{
    write_opening(snapshot, out);
    write_rows(snapshot, "ports", &snapshot->ports, port_object, out);
    write_rows(snapshot, "jobs", &snapshot->jobs, job_object, out);
    write_rows(snapshot, "processes", &snapshot->processes, process_object, out);
    write_rows(snapshot, "qps", &snapshot->qps, qp_object, out);
    write_rows(snapshot, "endpoints", &snapshot->endpoints, endpoint_object, out);
    fputs("}\n", out);
}

void monitor_json_write_cluster(const struct monitor_snapshot *snapshot, FILE *out)
{
    write_opening(snapshot, out);
    write_rows(snapshot, "suspects", &snapshot->suspects, suspect_object, out);
    write_rows(snapshot, "hosts", &snapshot->hosts, host_object, out);
    write_rows(snapshot, "ports", &snapshot->ports, cluster_port_object, out);
    write_rows(snapshot, "pairs", &snapshot->pairs, pair_object, out);
    write_rows(snapshot, "drops", &snapshot->drops, drop_object, out);
    write_rows(snapshot, "jobs", &snapshot->jobs, job_object, out);
    write_rows(snapshot, "processes", &snapshot->processes, process_object, out);
    write_rows(snapshot, "qps", &snapshot->qps, qp_object, out);
    fputs("}\n", out);
}
