/* Findings about CQs: completions that the program does not get, or that will never come. */
#include "watch/why/internal.h"

#define ABOUT(rank_)              \
    (struct why_subject)          \
    {                             \
        .rank = (rank_), .cq = cq \
    }

/* Where the program's attention is. Each is NULL if there is no such object. */
struct attention {
    const struct why_cq *polled, *receiving;
    const struct why_cq *serving; /* it is waited on, has receives, and has had completions */
    const struct why_channel *awaited;
};

static struct why_text holds(const struct why_process *process, const struct why_cq *cq)
{
    if (why_is_device(process))
        return why_text("holds %u completion%s", cq->held, why_plural(cq->held));
    return why_text("should hold %u completion%s by now", cq->held, why_plural(cq->held));
}

static bool sleeps_on(const struct why_process *process, const struct why_cq *cq)
{
    return cq->channel && (cq->channel->awaited || (process->threads.polls_unknown && cq->held));
}

/* No other thread can arm the CQ or post to it, and this one will not until an event has come. */
static bool sleeps_alone_on(const struct why_process *process, const struct why_cq *cq)
{
    return cq->channel && cq->channel->asleep && why_has_one_thread(process);
}

static bool judge_arming(struct why_process *process, const struct why_cq *cq)
{
    const struct snapshot_cq *now = cq->now;

    if (!sleeps_on(process, cq) || now->unread_events || now->arming != cq->before->arming)
        return false;
    if (now->arming == SNAPSHOT_ARMED_SOLICITED && cq->held) {
        why_find(process, ABOUT(WHY_SOLICITED_ONLY),
                 "CQ %u %s, but it is armed for solicited events only, so the program sleeps on; "
                 "call ibv_req_notify_cq with solicited_only 0, or send with IBV_SEND_SOLICITED.",
                 now->number, holds(process, cq).text);
        return true;
    }
    bool wanted =
        cq->sends + cq->receives || (!cq->channel->outstanding && sleeps_alone_on(process, cq));

    if (now->arming || !(cq->held || (!cq->channel->can_wake && wanted)))
        return false;
    /* Programs keep a send CQ on a channel that they arm only now and then. */
    if (cq->channel->can_wake && cq->held == cq->sends_held && now->taken)
        return false;
    why_find(process, ABOUT(WHY_CQ_NOT_ARMED),
             "The program waits for an event of CQ %u, which %s%sis not armed, so none will come; "
             "call ibv_req_notify_cq %s, and then poll before waiting.",
             now->number, cq->held ? holds(process, cq).text : "", cq->held ? " and " : "",
             now->ever_armed ? "again after each event" : "first");
    return true;
}

/* Many programs leave their sends' completions until they need the room. */
static bool is_left_for_later(const struct why_process *process, const struct why_cq *cq,
                              const struct attention *attention)
{
    return cq->held == cq->sends_held && cq->now->taken && !cq->awaited && !cq->full &&
           (attention->receiving || process->busy || process->listener);
}

/* The event would have woken it. An adapter does not show one, but an armed CQ raises it. */
static bool is_stopped_before_event(const struct why_process *process, const struct why_cq *cq)
{
    const struct snapshot_cq *now = cq->now;
    bool raised = why_is_device(process) ? now->unread_events : now->arming == SNAPSHOT_ARMED;

    return process->stopped && raised && (cq->awaited || now->events.read);
}

static void judge_polling(struct why_process *process, const struct why_cq *cq,
                          const struct attention *attention)
{
    const struct snapshot_cq *now = cq->now;
    struct why_text instead = {""};

    if (!cq->held || is_left_for_later(process, cq, attention) ||
        (process->stopped && now->taken && !process->threads.all_asleep))
        return;
    /* On an adapter the event would have come, so the requests have not completed. */
    if (!why_is_device(process) && cq->awaited)
        return;
    if (now->unread_events && !cq->awaited && attention->awaited) {
        why_find(process, ABOUT(WHY_WRONG_CHANNEL),
                 "CQ %u %s, and its event is unread on the channel with descriptor %d, while the "
                 "program waits on the one with descriptor %d; wait on the CQ's own channel.",
                 now->number, holds(process, cq).text, cq->channel ? cq->channel->now->fd : -1,
                 attention->awaited->now->fd);
        return;
    }
    if (is_stopped_before_event(process, cq))
        return;
    if (cq->full)
        instead = why_text(", so the send queue of QP 0x%06x stays full and refuses its posts",
                           cq->full->now->number);
    else if (cq->awaited && !now->unread_events)
        instead = why_text(", and waits for an event that only a new completion would raise");
    else if (attention->polled)
        instead = why_text(", and polls CQ %u instead", attention->polled->now->number);
    else if (attention->awaited && !cq->awaited)
        instead = why_text(", and waits for another CQ's event instead");
    else if (now->unread_events)
        instead = why_text(", or read its event");
    why_find(process, ABOUT(WHY_CQ_NOT_POLLED),
             "CQ %u %s, and the program %s it%s; poll %s until it is empty.", now->number,
             holds(process, cq).text, now->polls ? "has stopped polling" : "has never polled",
             instead.text, cq->awaited ? "it after each event and each arming," : "it");
}

static void judge_empty_wait(struct why_process *process, const struct why_cq *cq)
{
    if (cq->channel && cq->channel->blocked && !cq->channel->outstanding && cq->live_qps &&
        why_has_one_thread(process) && !process->busy && !process->finding_count)
        why_find(process, ABOUT(WHY_NOTHING_POSTED),
                 "The program waits for an event of CQ %u, but has no receive and no signalled "
                 "request outstanding there, so nothing can complete; post before waiting, and "
                 "check what the post returns.",
                 cq->now->number);
}

static void judge_signalling(struct why_process *process, struct why_qp *qp,
                             const struct attention *attention)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    const struct why_cq *cq = qp->send_cq;
    uint32_t count = sq->posted - sq->freed;
    struct why_subject subject = {.rank = WHY_NOTHING_SIGNALLED, .qp = qp, .cq = cq};

    if (!cq || !count || qp->signalled || qp->flagged || qp->now->state != IBV_QPS_RTS ||
        sq->posted != qp->before->sq.posted || qp->now->unseen_posts)
        return;
    if (count == sq->size || (sq->refused && !sq->freed)) {
        why_find(process, subject,
                 "QP 0x%06x: the send queue is full with %u requests, and none is signalled, so no "
                 "completion will ever free it; set IBV_SEND_SIGNALED at least once in every "
                 "max_send_wr requests.",
                 qp->now->number, count);
        return;
    }
    /* A program that waits for messages, as UCX does, looks at its send CQ on the way. */
    if (why_may_be_awaited(process, cq) && cq->still && !cq->sends && !cq->held &&
        !attention->serving && !process->busy && !why_awaits_reply(process, qp))
        why_find(process, subject,
                 "QP 0x%06x: the program waits on CQ %u, but %s, so no completion will come%s; set "
                 "IBV_SEND_SIGNALED, or sq_sig_all.",
                 qp->now->number, cq->now->number,
                 count == 1 ? "its send request is not signalled"
                            : why_text("none of its %u send requests is signalled", count).text,
                 cq->hears_others ? " unless the peer sends" : "");
}

void why_judge_completions(struct why_process *process)
{
    struct attention attention = {0};

    why_for_each (cq, process, cq) {
        if (cq->polled)
            attention.polled = cq;
        if (cq->awaited && cq->receives)
            attention.receiving = cq;
        if (why_may_be_awaited(process, cq) && cq->hears_others && cq->now->taken)
            attention.serving = cq;
        if (cq->channel && cq->channel->awaited)
            attention.awaited = cq->channel;
    }
    why_for_each (qp, process, qp)
        judge_signalling(process, qp, &attention);
    why_for_each (cq, process, cq) {
        if (cq->now->overrun)
            why_find(process, ABOUT(WHY_CQ_OVERRUN),
                     "CQ %u has overrun its %u entries, so completions were lost and its QPs have "
                     "failed; poll it sooner, or create it larger.",
                     cq->now->number, cq->now->size);
        else if (!cq->polled && cq->still && !cq->now->destroying && !judge_arming(process, cq))
            judge_polling(process, cq, &attention);
    }
    why_for_each (cq, process, cq)
        judge_empty_wait(process, cq);
}
