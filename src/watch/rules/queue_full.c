/* queue-full: a send queue that nothing can ever empty. */
#include <errno.h>

#include "common/util/clock.h"
#include "watch/layer/observer.h"
#include "watch/rules/cq_overflow.h"
#include "watch/rules/origin.h"

#define PATIENCE (2 * UTIL_SECOND)

/* Under the send queue's lock. */
struct send_queue {
    uint32_t signalled;
    bool in_call;
    uint64_t ended_before_call;
    const struct rules_stack *filled; /* the post that filled it, with nothing signalled */
    uint64_t polls, polled_since;     /* of its CQ, from then on */
};

WATCH_DECLARE_OBSERVER(queue_full);

static struct send_queue *state_of(const struct watch_queue *queue)
{
    return queue->kind == WATCH_SEND_QUEUE ? watch_room(&queue_full, &queue->qp->object) : NULL;
}

/* A QP that has failed flushes unsignalled requests too, with a completion for each. */
static bool is_judged(const struct watch_queue *queue)
{
    return !queue->blind && !queue->qp->failed && queue->qp->state != IBV_QPS_ERR;
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    struct send_queue *state = state_of(queue);

    if (!state)
        return;
    if (!state->in_call)
        state->ended_before_call = queue->ended;
    state->in_call = true;
    state->signalled += !!(request->flags & IBV_SEND_SIGNALED);
}

static void report(struct watch_queue *queue, uint32_t held, const char *outcome)
{
    rules_report(RULE_QUEUE_FULL, RULE_ERROR,
                 RULES_STACKS({"posted", rules_stack_here()},
                              RULES_INCIDENTAL("QP created", rules_origin(&queue->qp->object))),
                 "QP 0x%06x %s: its send queue of %u holds %u requests, and none is signalled",
                 queue->qp->number, outcome, queue->depth, held);
    state_of(queue)->filled = NULL;
}

static void posted(struct watch_queue *queue, int error, const struct watch_request *refused)
{
    struct send_queue *state = state_of(queue);

    if (!state)
        return;
    uint32_t held = watch_outstanding(queue), signalled = state->signalled, wanted = held;
    state->in_call = false;
    if (!error) {
        state->filled = !signalled && held >= queue->asked ? rules_stack_here() : NULL;
        state->polled_since = 0;
        /* Soft-RoCE frees a request's place as soon as it is done. */
        if (!signalled && held > queue->depth && is_judged(queue))
            report(queue, held, "took a post that adapters refuse");
        return;
    }
    for (; refused; refused = refused->next_in_call, wanted++)
        signalled -= !!(refused->flags & IBV_SEND_SIGNALED);
    /* Drivers differ in the error. Another thread may have polled meanwhile, and made room. */
    bool full =
        held >= queue->depth || (wanted > queue->depth && (error == ENOMEM || error == ENOSPC));
    if (!full || !held || signalled || queue->ended != state->ended_before_call ||
        !is_judged(queue))
        return;
    report(queue, held, "refused a post");
}

static void released(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by UTIL_UNUSED)
{
    struct send_queue *state = state_of(queue);

    if (!state)
        return;
    state->signalled -= !!(request->flags & IBV_SEND_SIGNALED);
    if (end != WATCH_END_REFUSED)
        state->filled = NULL;
}

/* A program that keeps count is never refused. It polls for room, which cannot come. */
static void look_for_futile_polling(struct watch_queue *queue, uint64_t now)
{
    WATCH_HOLD(&queue->lock);
    struct send_queue *state = state_of(queue);

    if (!state->filled || !queue->cq)
        return;
    uint64_t polls = queue->cq->polls;
    if (polls == state->polls || rules_cq_owed(queue->cq) || !state->polled_since)
        state->polled_since = now;
    state->polls = polls;
    if (now - state->polled_since < PATIENCE || !is_judged(queue))
        return;
    rules_report(RULE_QUEUE_FULL, RULE_WARNING,
                 RULES_STACKS({"filled", state->filled},
                              RULES_INCIDENTAL("QP created", rules_origin(&queue->qp->object))),
                 "QP 0x%06x: its send queue of %u is full, and no request is signalled, yet the "
                 "program keeps polling CQ %u, on which nothing can complete",
                 queue->qp->number, queue->asked, queue->cq->object.number);
    state->filled = NULL;
}

static void tick(uint64_t now)
{
    watch_for_each (qp, WATCH_QP, struct watch_qp)
        if (!qp->object.inherited && watch_outstanding(&qp->send) >= qp->send.asked)
            look_for_futile_polling(&qp->send, now);
}

WATCH_OBSERVER(queue_full) = {
    .room = {[WATCH_QP] = sizeof(struct send_queue)},
    .posting = posting,
    .posted = posted,
    .released = released,
    .tick = tick,
};
