/*
 * A program that sends an unsignalled request and waits for the reply looks like one that waits for
 * the request's own completion. Only its peer can tell them apart, so that is watched too.
 */
#include "common/snapshot/snapshot.h"
#include "watch/why/internal.h"

static uint64_t key_of(pid_t pid, uint32_t qp_number)
{
    return (uint64_t)pid << 32 | qp_number;
}

static bool may_await_reply(const struct why_process *process, const struct why_qp *qp)
{
    const struct snapshot_sq *sq = &qp->now->sq;

    return qp->peer.pid && qp->peer.pid != process->pid && sq->posted != sq->freed &&
           !qp->signalled &&
           snapshot_needs_receive(why_request(process, qp, sq->posted - 1).opcode) &&
           snapshot_receives(qp->rq) && why_may_be_awaited(process, qp->recv_cq);
}

static bool has_process(const struct why_report *report, pid_t pid)
{
    for (size_t i = 0; i < report->count; i++)
        if (report->processes[i].pid == pid)
            return true;
    return false;
}

/* A program that has had completions where it waits gets no finding, whatever its peer does. */
void why_add_repliers(struct why_report *repliers, const struct why_process *process)
{
    why_for_each (qp, process, qp)
        if (may_await_reply(process, qp) && !qp->recv_cq->now->taken &&
            !has_process(repliers, qp->peer.pid))
            why_add_process(repliers, qp->peer.pid, &(struct snapshot_view){0});
}

/* It has polled every message that came, and has not gone back to wait for another. */
static bool is_being_served(const struct why_process *process, const struct why_qp *qp)
{
    const struct why_cq *cq = qp->recv_cq;

    return process->threads.works && cq && qp->now->rq.done && cq->held == cq->sends_held &&
           !why_may_be_awaited(process, cq);
}

void why_note_served(struct util_table *served, const struct why_process *replier)
{
    why_for_each (qp, replier, qp)
        if (is_being_served(replier, qp))
            util_put(served, key_of(replier->pid, qp->now->number), served);
}

bool why_awaits_reply(const struct why_process *process, const struct why_qp *qp)
{
    return process->served && may_await_reply(process, qp) &&
           util_table_get(process->served, key_of(qp->peer.pid, qp->peer.number));
}
