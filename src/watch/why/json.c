/* The report as JSON. Its keys are a promise to users: only add. */
#include <jansson.h>
#include <stdlib.h>

#include "watch/why/internal.h"

enum {
    MOST_REQUESTS = 16 /* of each QP */
};

/* Lists are written one member at a time, so that 65,000 QPs need little memory. */
struct list {
    FILE *out;
    size_t count;
};

static void put(json_t *value, FILE *out)
{
    json_dumpf(util_need(value), out, JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
    json_decref(value);
}

static void add(struct list *list, json_t *value)
{
    if (list->count++)
        fputc(',', list->out);
    put(value, list->out);
}

static json_t *number_or_null(bool known, json_int_t number)
{
    return known ? json_integer(number) : json_null();
}

static json_t *age_of(const struct why_process *process, uint64_t time)
{
    return json_real((double)why_age(process, time) / 1e9);
}

static json_t *address_or_null(const struct in6_addr *address)
{
    return IN6_IS_ADDR_UNSPECIFIED(address) ? json_null()
                                            : json_string(util_address_text(address).text);
}

static json_t *cq_or_null(const struct why_cq *cq)
{
    return cq ? json_integer(cq->now->number) : json_null();
}

/* A wr_id is often a pointer, which JSON's readers would round. */
static json_t *wr_id_of(uint64_t wr_id)
{
    return json_sprintf("%" PRIu64, wr_id);
}

static json_t *requests_of(const struct why_process *process, const struct why_qp *qp)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    uint32_t first = qp->oldest == sq->posted ? sq->freed : qp->oldest;
    json_t *list = json_array();

    for (uint32_t i = first; i != sq->posted && i - first < MOST_REQUESTS; i++) {
        struct snapshot_request request = why_request(process, qp, i);

        json_array_append_new(
            list,
            json_pack("{s:o, s:s, s:I, s:b, s:o, s:o}", "wr_id", wr_id_of(request.wr_id), "opcode",
                      util_opcode_name(request.opcode), "bytes", (json_int_t)request.length,
                      "signalled", request.flags & IBV_SEND_SIGNALED, "finished",
                      why_is_device(process) ? json_boolean(first != qp->oldest) : json_null(),
                      "age_seconds", age_of(process, request.time)));
    }
    return list;
}

static json_t *failure_of(const struct why_process *process, const struct snapshot_failure *failure)
{
    if (!failure->time)
        return json_null();
    return json_pack("{s:s, s:o, s:o}", "text",
                     failure->status ? util_wc_status_name(failure->status)
                                     : util_event_name(failure->event),
                     "wr_id", failure->status ? wr_id_of(failure->wr_id) : json_null(),
                     "age_seconds", age_of(process, failure->time));
}

static void add_qps(struct list *list, const struct why_process *process)
{
    why_for_each (qp, process, qp) {
        const struct snapshot_qp *now = qp->now;
        bool found = qp->peer.sight == SNAPSHOT_FOUND;

        add(list,
            json_pack(
                "{s:i, s:s, s:I, s:s, s:s, s:o, s:o, s:o, s:s?, s:o, s:o, s:I, s:I, s:I, s:o, "
                "s:I, s:b, s:I, s:o}",
                "pid", process->pid, "device", qp->port->device, "qp", (json_int_t)now->number,
                "type", util_qp_type_name(now->type), "state", util_qp_state_name(now->state),
                "peer", address_or_null(&now->path.peer), "peer_qp",
                number_or_null(qp->peer.number, qp->peer.number), "peer_pid",
                number_or_null(found, qp->peer.pid), "peer_state",
                found ? util_qp_state_name(qp->peer.state) : NULL, "send_cq",
                cq_or_null(qp->send_cq), "recv_cq", cq_or_null(qp->recv_cq), "max_send_wr",
                (json_int_t)now->sq.size, "send_slots_used",
                (json_int_t)(now->sq.posted - now->sq.freed), "sends_outstanding",
                (json_int_t)(now->sq.posted - qp->oldest), "requests", requests_of(process, qp),
                "receives_posted", (json_int_t)snapshot_receives(qp->rq), "srq", now->srq != 0,
                "unacked_events", (json_int_t)why_unacknowledged(&now->async_events), "failure",
                failure_of(process, &now->failure)));
    }
}

static void add_cqs(struct list *list, const struct why_process *process)
{
    bool known = why_is_device(process);

    why_for_each (cq, process, cq) {
        const struct snapshot_cq *now = cq->now;

        add(list,
            json_pack("{s:i, s:s, s:I, s:I, s:o, s:o, s:s, s:o, s:b, s:b, s:o, s:I, s:b}", "pid",
                      process->pid, "device", cq->port->device, "cq", (json_int_t)now->number,
                      "size", (json_int_t)now->size, "completions", number_or_null(known, cq->held),
                      "send_completions", number_or_null(known, UTIL_MIN(cq->sends_held, cq->held)),
                      "armed", why_arming_name(now->arming), "channel",
                      cq->channel ? json_integer(cq->channel->now->fd) : json_null(), "polled",
                      cq->polled, "awaited", cq->awaited, "unread_events",
                      number_or_null(known, now->unread_events), "unacked_events",
                      (json_int_t)why_unacknowledged(&now->events) +
                          why_unacknowledged(&now->async_events),
                      "overrun", now->overrun));
    }
}

static void add_channels(struct list *list, const struct why_process *process)
{
    why_for_each (channel, process, channel) {
        const struct snapshot_channel *now = channel->now;
        bool known = why_is_device(process) && now->type != SNAPSHOT_COMPLETION_EVENTS;

        add(list,
            json_pack("{s:i, s:s, s:i, s:b, s:o, s:s?}", "pid", process->pid, "type",
                      why_channel_type_name(now->type), "fd", now->fd, "awaited", channel->awaited,
                      "unread_events", number_or_null(known, now->unread), "oldest_event",
                      !known || !now->unread            ? NULL
                      : now->type == SNAPSHOT_CM_EVENTS ? why_cm_event_name(now->oldest)
                                                        : util_event_name(now->oldest)));
    }
}

static void add_cm_ids(struct list *list, const struct why_process *process)
{
    why_for_each_block (id, &process->now, SNAPSHOT_CM_ID, snapshot_cm_id)
        add(list,
            json_pack("{s:i, s:s, s:s?, s:s?, s:o, s:o}", "pid", process->pid, "state",
                      why_cm_state_name(id->state), "local",
                      id->local_port ? util_endpoint_text(&id->local, id->local_port).text : NULL,
                      "peer",
                      id->peer_port ? util_endpoint_text(&id->peer, id->peer_port).text : NULL,
                      "qp", number_or_null(id->qp_number, id->qp_number), "unacked_events",
                      number_or_null(!why_is_device(process), why_unacknowledged(&id->events))));
}

static void add_process(struct list *list, const struct why_process *process)
{
    add(list, json_pack("{s:i, s:s, s:s?, s:b, s:b, s:b}", "pid", process->pid, "command",
                        process->command, "seen_by",
                        !process->view.memory    ? NULL
                        : why_is_device(process) ? "device"
                                                 : "layer",
                        "stopped", process->stopped, "busy", process->busy, "incomplete",
                        process->view.header.incomplete));
}

static json_t *finding_object(const struct why_finding *finding)
{
    char *text = why_finding_text(finding);
    json_t *object = json_pack(
        "{s:s, s:s, s:s?, s:i, s:o, s:o, s:I}", "id", why_finding_id(finding), "text", text,
        "cause", finding->cause == SNAPSHOT_CAUSES ? NULL : snapshot_cause_name(finding->cause),
        "pid", finding->process->pid, "qp",
        finding->qp ? json_integer(finding->qp->now->number) : json_null(), "cq",
        cq_or_null(finding->cq), "count", (json_int_t)finding->count);

    free(text);
    return object;
}

void why_print_json(const struct why_report *report, FILE *out)
{
    static const struct {
        const char *key;
        void (*add)(struct list *list, const struct why_process *process);
    } parts[] = {{"processes", add_process},
                 {"qps", add_qps},
                 {"cqs", add_cqs},
                 {"channels", add_channels},
                 {"cm_ids", add_cm_ids}};
    const struct why_finding **findings;
    size_t count = why_sorted_findings(report, &findings);
    char *verdict = count ? why_finding_text(findings[0]) : NULL;
    struct list list = {.out = out};

    fprintf(out, "{\"pid\":%d,\"verdict\":", report->pid);
    put(json_string(verdict ?: why_all_is_well(report).text), out);
    fputs(",\"findings\":[", out);
    for (size_t i = 0; i < count; i++)
        add(&list, finding_object(findings[i]));
    for (size_t part = 0; part < UTIL_COUNT(parts); part++) {
        fprintf(out, "],\"%s\":[", parts[part].key);
        list.count = 0;
        for (size_t i = 0; i < report->count; i++)
            parts[part].add(&list, &report->processes[i]);
    }
    fputs("]}\n", out);
    free(verdict);
    free(findings);
}
