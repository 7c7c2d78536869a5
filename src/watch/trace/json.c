/* The summary as JSON. The keys are a promise to users: only add. */
#include <stdlib.h>
#include <sys/wait.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "watch/trace/internal.h"

#define DUMP_FLAGS (JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15))

static json_t *number(uint64_t value)
{
    return json_integer((json_int_t)UTIL_MIN(value, (uint64_t)INT64_MAX));
}

static json_t *number_if(bool known, uint64_t value)
{
    return known ? number(value) : json_null();
}

static json_t *microseconds_if(bool known, uint64_t nanoseconds)
{
    return known ? json_real((double)nanoseconds / 1000) : json_null();
}

static json_t *text_or_null(const char *text)
{
    return text[0] ? json_string(text) : json_null();
}

static json_t *operation_json(const struct trace_operation *operation)
{
    const struct journal_traffic *traffic = &operation->traffic;

    return json_pack(
        "{so so so so so}", "count", number(traffic->count), "bytes", number(traffic->bytes),
        "min_bytes", number_if(traffic->count, (uint32_t)~traffic->least_inverted), "max_bytes",
        number_if(traffic->count, traffic->most), "mean_latency_us",
        microseconds_if(operation->timed, operation->latency_sum / (operation->timed ?: 1)));
}

static json_t *sizes_json(const uint64_t *sizes)
{
    json_t *list = json_array();

    for (unsigned i = 0; i < JOURNAL_SIZE_BUCKETS; i++)
        if (sizes[i])
            json_array_append_new(list, json_pack("{so so}", "up_to", number(UINT64_C(1) << i),
                                                  "count", number(sizes[i])));
    return list;
}

static json_t *latency_json(const struct trace_tally *tally)
{
    struct trace_operation all = trace_operations(tally, 0, JOURNAL_SEND_OPERATIONS);

    return json_pack("{so so so so so}", "count", number(all.timed), "p50",
                     microseconds_if(all.timed, trace_percentile(tally, 0.5)), "p90",
                     microseconds_if(all.timed, trace_percentile(tally, 0.9)), "p99",
                     microseconds_if(all.timed, trace_percentile(tally, 0.99)), "max",
                     microseconds_if(all.timed, all.latency_most));
}

static json_t *errors_json(const struct trace_tally *tally)
{
    json_t *list = json_array();

    for (unsigned status = 0; status < JOURNAL_STATUSES; status++)
        if (tally->errors[status] && status != IBV_WC_WR_FLUSH_ERR)
            json_array_append_new(list, json_pack("{si ss so}", "status", status, "text",
                                                  trace_status_name(status), "count",
                                                  number(tally->errors[status])));
    return list;
}

static json_t *tally_json(const struct trace_tally *tally)
{
    static const char *const keys[JOURNAL_OPERATIONS] = {
        "send", "write", "read", "atomic", "other", "receive", "write_received"};
    json_t *operations = json_object();
    json_t *mean_depth =
        tally->posted ? json_real((double)tally->depth_sum / (double)tally->posted) : json_null();

    for (unsigned i = 0; i < JOURNAL_OPERATIONS; i++)
        json_object_set_new(operations, keys[i], operation_json(&tally->operations[i]));
    return json_pack("{so so so so so so so so so so so}", "qp_count", number(tally->qps),
                     "operations", operations, "posted_sizes", sizes_json(tally->sizes[0]),
                     "received_sizes", sizes_json(tally->sizes[1]), "latency_us",
                     latency_json(tally), "mean_send_depth", mean_depth, "max_send_depth",
                     number_if(tally->posted, tally->depth_most), "min_receive_depth",
                     number_if(tally->left_least_inverted, ~tally->left_least_inverted),
                     "unconfirmed", number(tally->unconfirmed), "errors", errors_json(tally),
                     "flushed", number(tally->errors[IBV_WC_WR_FLUSH_ERR]));
}

static json_t *row_json(const struct trace_row *row)
{
    const struct journal_qp_info *info = &row->info;
    bool alike = row->level != TRACE_REST, single = row->level == TRACE_BY_QP;
    json_t *object = json_pack(
        "{so ss? ss? ss? ss? so so so so}", "pid", number_if(alike, row->process->pid), "command",
        alike ? row->process->command : NULL, "host", alike ? row->process->host : NULL, "device",
        alike ? trace_printable(info->device).text : NULL, "type",
        alike ? util_qp_type_name(info->type) : NULL, "qp", number_if(single, info->number), "peer",
        text_or_null(alike ? trace_peer_host(info).text : ""), "peer_qp",
        number_if(single && trace_peer_qp(info), trace_peer_qp(info)), "peer_port",
        number_if(single && info->peer_port, info->peer_port));

    json_object_update_new(object, tally_json(&row->tally));
    return object;
}

static json_t *totals_json(const uint64_t *totals)
{
    return json_pack(
        "{s{so so so so so so} so s{so so so so so so}}", "registrations", "count",
        number(totals[JOURNAL_REGISTRATIONS]), "bytes", number(totals[JOURNAL_REGISTERED_BYTES]),
        "time_us", microseconds_if(true, totals[JOURNAL_REGISTERING_TIME]), "failed",
        number(totals[JOURNAL_FAILED_REGISTRATIONS]), "deregistered",
        number(totals[JOURNAL_DEREGISTRATIONS]), "deregistering_time_us",
        microseconds_if(true, totals[JOURNAL_DEREGISTERING_TIME]), "refused_posts",
        number(totals[JOURNAL_REFUSED_POSTS]), "missing", "vendor_calls",
        number(totals[JOURNAL_VENDOR_CALLS]), "unpaired_completions",
        number(totals[JOURNAL_UNPAIRED]), "unfollowed", number(totals[JOURNAL_UNFOLLOWED]), "qps",
        number(totals[JOURNAL_QPS_WITHOUT_ROOM]), "calls",
        number(totals[JOURNAL_DROPPED + JOURNAL_CALLS]), "failures",
        number(totals[JOURNAL_DROPPED + JOURNAL_FAILURES]));
}

static json_t *process_json(const struct trace_process *process)
{
    json_t *object =
        json_pack("{so ss ss sb}", "pid", number(process->pid), "command", process->command, "host",
                  process->host, "running", process->running);

    json_object_update_new(object, totals_json(process->totals));
    return object;
}

/* A piece at a time, since the whole may have thousands of QPs. */
static void put(FILE *out, const char *before, json_t *value)
{
    fputs(before, out);
    json_dumpf(value, out, DUMP_FLAGS);
    json_decref(value);
}

void trace_write_json(struct trace *trace, FILE *out)
{
    int status = trace->collector->status;
    json_t *total = tally_json(&trace->all);

    json_object_update_new(total, totals_json(trace->totals));
    put(out, "{\"status\":", number_if(WIFEXITED(status), WEXITSTATUS(status)));
    put(out, ",\"signal\":", number_if(WIFSIGNALED(status), WTERMSIG(status)));
    put(out, ",\"unreadable_processes\":", number(trace->collector->unreadable));
    put(out, ",\"total\":", total);
    fputs(",\"processes\":[", out);
    for (const struct trace_process *process = trace->processes; process; process = process->next)
        put(out, process == trace->processes ? "" : ",", process_json(process));
    fputs("],\"qps\":[", out);
    for (size_t i = 0; i < trace->rows.count; i++)
        put(out, i ? "," : "", row_json(trace->rows.items[i]));
    fputs("]}\n", out);
}
