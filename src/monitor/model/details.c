/* Reads an exporter's processes and QPs back from the JSON of its /stat. */
#include <jansson.h>
#include <string.h>

#include "monitor/model/json.h"
#include "monitor/model/work.h"

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));

    return text ? text : "";
}

static uint32_t number_of(const json_t *object, const char *key)
{
    return (uint32_t)json_integer_value(json_object_get(object, key));
}

static uint64_t total_of(const json_t *value)
{
    return json_is_integer(value) ? (uint64_t)json_integer_value(value) : MONITOR_UNKNOWN;
}

static void read_work(struct monitor_row *row, const json_t *object)
{
    const json_t *operations = json_object_get(object, "operations");
    const json_t *latency = json_object_get(object, "latency");
    double sum = json_number_value(json_object_get(latency, "sum_seconds")) * 1e9;

    if (!json_is_object(operations))
        return;
    uint64_t *total = monitor_work_of(row)->total;

    for (int i = 0; i < COUNTERS_OPERATIONS; i++)
        total[i] = total_of(json_object_get(operations, monitor_operation_names[i]));
    total[MONITOR_LATENCY_COUNT] = total_of(json_object_get(latency, "count"));
    total[MONITOR_LATENCY_SUM] = sum >= 0 && sum < 0x1p63 ? (uint64_t)round(sum) : MONITOR_UNKNOWN;
    for (int i = 0; i < COUNTERS_LATENCY_BUCKETS; i++)
        total[MONITOR_LATENCY_BUCKET + i] =
            total_of(json_array_get(json_object_get(latency, "buckets"), i));
}

/* Reads what processes and QPs have in common. `size` is that of the row's type. */
static void *read_row(struct monitor_rows *rows, struct monitor_host *host, const json_t *object,
                      size_t size, size_t owner_offset)
{
    struct monitor_owner owner = {.pid = (int)number_of(object, "pid")};
    const json_t *counters = json_object_get(object, "counters");

    MONITOR_SET(owner.device, text_of(object, "device"));
    MONITOR_SET(owner.command, text_of(object, "command"));
    MONITOR_SET(owner.workload.job, text_of(object, "job"));
    MONITOR_SET(owner.workload.pod, text_of(object, "pod"));
    uint64_t key = monitor_key_bytes(host->row.key, &owner, sizeof(owner));
    key = monitor_key_number(monitor_key_number(key, number_of(object, "port")),
                             number_of(object, "qp"));
    struct monitor_row *row = monitor_row_get(rows, key, host, size);
    memcpy((char *)row + owner_offset, &owner, sizeof(owner));
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        row->total[i] = total_of(json_object_get(counters, monitor_counters[i].key));
    read_work(row, object);
    return row;
}

bool monitor_json_read_details(struct monitor_snapshot *snapshot, struct monitor_host *host,
                               const char *text, size_t length)
{
    json_t *root = json_loadb(text, length, 0, NULL), *object;
    bool valid = json_is_array(json_object_get(root, "qps"));
    size_t i;

    json_array_foreach (json_object_get(root, "processes"), i, object) {
        struct monitor_process *process =
            read_row(&snapshot->processes, host, object, sizeof(*process),
                     offsetof(struct monitor_process, owner));
        process->traced = json_is_true(json_object_get(object, "traced"));
        process->qps = number_of(object, "qps");
        process->uid = json_is_integer(json_object_get(object, "uid"))
                           ? (int64_t)number_of(object, "uid")
                           : -1;
    }
    json_array_foreach (json_object_get(root, "qps"), i, object) {
        struct monitor_qp *qp =
            read_row(&snapshot->qps, host, object, sizeof(*qp), offsetof(struct monitor_qp, owner));
        qp->traced = json_is_true(json_object_get(object, "traced"));
        qp->unseen = json_is_false(json_object_get(object, "posts_seen"));
        qp->port = number_of(object, "port");
        qp->number = number_of(object, "qp");
        qp->peer_qp = number_of(object, "peer_qp");
        MONITOR_SET(qp->type, text_of(object, "type"));
        MONITOR_SET(qp->state, text_of(object, "state"));
        MONITOR_SET(qp->link, text_of(object, "link"));
        MONITOR_SET(qp->peer, text_of(object, "peer"));
    }
    json_decref(root);
    return valid;
}
