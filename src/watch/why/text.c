/* The report for a person. It stays short: with many objects it shows those that matter most. */
#include <stdlib.h>

#include "watch/why/internal.h"

enum {
    MOST_PROCESSES = 4,
    MOST_OBJECTS = 6, /* of each kind */
    MOST_REQUESTS = 3,
    MOST_FINDINGS = 6,
    INTERESTS = 3,
};

static void print_left_out(size_t total, size_t shown, const char *what, FILE *out)
{
    if (total > shown)
        fprintf(out, "... and %zu more %s; --json lists them all\n", total - shown, what);
}

static void print_requests(const struct why_process *process, const struct why_qp *qp, FILE *out)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    uint32_t first = qp->oldest == sq->posted ? sq->freed : qp->oldest;

    for (uint32_t i = first; i != sq->posted && i - first < MOST_REQUESTS; i++) {
        struct snapshot_request request = why_request(process, qp, i);

        fprintf(out, "    %s, %s, posted %s ago\n",
                why_request_text(request.opcode, request.wr_id, request.length).text,
                request.flags & IBV_SEND_SIGNALED ? "signalled" : "not signalled",
                util_duration_text(why_age(process, request.time)).text);
    }
}

static void print_qp(const struct why_process *process, const struct why_qp *qp, FILE *out)
{
    const struct snapshot_qp *now = qp->now;
    uint32_t finished = qp->oldest - now->sq.freed;

    fprintf(out, "QP 0x%06x  %s  %s  %s", now->number, util_qp_type_name(now->type),
            util_qp_state_name(now->state), qp->port->device);
    if (qp->peer.number || !IN6_IS_ADDR_UNSPECIFIED(&now->path.peer))
        fprintf(out, "  to %s", why_peer_text(qp).text);
    if (qp->peer.pid)
        fprintf(out, " (process %d, %s%s)", qp->peer.pid, util_qp_state_name(qp->peer.state),
                qp->peer.stopped ? ", stopped" : "");
    fputc('\n', out);
    if (qp->send_cq) {
        fprintf(out, "  sends, to CQ %u: %u outstanding of %u", qp->send_cq->now->number,
                now->sq.posted - qp->oldest, now->sq.size);
        if (finished)
            fprintf(out, ", and %u finished that no polled completion has freed", finished);
        fputc('\n', out);
        print_requests(process, qp, out);
    }
    if (qp->recv_cq)
        fprintf(out, "  receives, to CQ %u: %u posted of %u%s\n", qp->recv_cq->now->number,
                snapshot_receives(qp->rq), qp->rq->size, now->srq ? ", in an SRQ" : "");
    if (why_unacknowledged(&now->async_events))
        fprintf(out, "  events: %u not acknowledged\n", why_unacknowledged(&now->async_events));
}

static void print_cq(const struct why_process *process, const struct why_cq *cq, FILE *out)
{
    static const char *const armings[] = {"not armed", "armed for solicited events", "armed"};
    const struct snapshot_cq *now = cq->now;
    uint32_t unacknowledged =
        why_unacknowledged(&now->events) + why_unacknowledged(&now->async_events);

    fprintf(out, "CQ %u  ", now->number);
    if (!why_is_device(process))
        fprintf(out, "contents unknown, room for %u", now->size);
    else if (!cq->held)
        fprintf(out, "empty, room for %u", now->size);
    else
        fprintf(out, "holds %u of %u (%u of sends)", cq->held, now->size,
                UTIL_MIN(cq->sends_held, cq->held));
    fprintf(out, ", %s, %s",
            cq->channel ? armings[UTIL_MIN(now->arming, SNAPSHOT_ARMED)] : "no channel",
            cq->polled    ? "being polled"
            : !now->polls ? "never polled"
                          : "not being polled");
    if (cq->channel && cq->channel->awaited)
        fputs(", its event awaited", out);
    if (now->unread_events)
        fprintf(out, ", %u event%s unread", now->unread_events, why_plural(now->unread_events));
    if (unacknowledged)
        fprintf(out, ", %u event%s not acknowledged", unacknowledged, why_plural(unacknowledged));
    fputc('\n', out);
}

static int interest_of_qp(const struct why_qp *qp)
{
    return qp->flagged ? 0 : qp->oldest != qp->now->sq.posted ? 1 : 2;
}

static int interest_of_cq(const struct why_process *process, const struct why_cq *cq)
{
    why_for_each (finding, process, finding)
        if (finding->cq == cq)
            return 0;
    return cq->held || cq->awaited ? 1 : 2;
}

static void print_events(const struct why_process *process, FILE *out)
{
    size_t total = 0;

    why_for_each (channel, process, channel) {
        const struct snapshot_channel *now = channel->now;
        bool cm = now->type == SNAPSHOT_CM_EVENTS;

        if (now->unread && ++total <= MOST_OBJECTS)
            fprintf(out, "%s events on descriptor %d: %u unread, the oldest \"%s\"\n",
                    cm ? "CM" : "Asynchronous", now->fd, now->unread,
                    cm ? why_cm_event_name(now->oldest) : util_event_name(now->oldest));
    }
    print_left_out(total, MOST_OBJECTS, "channels", out);
    total = 0;
    why_for_each_block (id, &process->now, SNAPSHOT_CM_ID, snapshot_cm_id) {
        uint32_t unacknowledged = why_is_device(process) ? 0 : why_unacknowledged(&id->events);

        if (((id->state == SNAPSHOT_CM_IDLE || id->state == SNAPSHOT_CM_CONNECTED) &&
             !unacknowledged) ||
            ++total > MOST_OBJECTS)
            continue;
        fprintf(out, "CM id  %s  %s", why_cm_state_name(id->state),
                util_endpoint_text(&id->local, id->local_port).text);
        if (id->peer_port)
            fprintf(out, "  to %s", util_endpoint_text(&id->peer, id->peer_port).text);
        if (unacknowledged)
            fprintf(out, ", %u event%s not acknowledged", unacknowledged,
                    why_plural(unacknowledged));
        fputc('\n', out);
    }
    print_left_out(total, MOST_OBJECTS, "CM ids", out);
}

static void print_process(const struct why_process *process, FILE *out)
{
    size_t qps = 0, cqs = 0;

    fprintf(out, "Process %d (%s)%s: %zu QP%s, %zu CQ%s%s\n", process->pid, process->command,
            process->stopped ? ", stopped" : "", process->qp_count, why_plural(process->qp_count),
            process->cq_count, why_plural(process->cq_count),
            process->view.header.incomplete ? ", and more that did not fit its snapshot" : "");
    why_for_each_block (port, &process->now, SNAPSHOT_PORT, snapshot_port)
        if (port->down)
            fprintf(out, "Port %u of %s is down\n", port->number, port->device);
    for (int interest = 0; interest < INTERESTS; interest++)
        why_for_each (qp, process, qp)
            if (interest_of_qp(qp) == interest && qps++ < MOST_OBJECTS)
                print_qp(process, qp, out);
    print_left_out(qps, MOST_OBJECTS, "QPs", out);
    for (int interest = 0; interest < INTERESTS; interest++)
        why_for_each (cq, process, cq)
            if (interest_of_cq(process, cq) == interest && cqs++ < MOST_OBJECTS)
                print_cq(process, cq, out);
    print_left_out(cqs, MOST_OBJECTS, "CQs", out);
    print_events(process, out);
    fputc('\n', out);
}

void why_print_text(const struct why_report *report, FILE *out)
{
    const struct why_finding **findings;
    size_t count = why_sorted_findings(report, &findings), shown = 0;

    for (int troubled = 1; troubled >= 0; troubled--)
        for (size_t i = 0; i < report->count; i++)
            if ((report->processes[i].finding_count > 0) == troubled && shown++ < MOST_PROCESSES)
                print_process(&report->processes[i], out);
    print_left_out(shown, MOST_PROCESSES, "processes", out);
    if (!count)
        fprintf(out, "%s\n", why_all_is_well(report).text);
    for (size_t i = 0; i < UTIL_MIN(count, MOST_FINDINGS); i++) {
        char *text = why_finding_text(findings[i]);

        fprintf(out, "%s (%s)%s: %s\n", i ? "Also" : "Verdict", why_finding_id(findings[i]),
                report->count > 1 ? why_text(" in process %d", findings[i]->process->pid).text : "",
                text);
        free(text);
    }
    print_left_out(count, MOST_FINDINGS, "findings", out);
    free(findings);
}
