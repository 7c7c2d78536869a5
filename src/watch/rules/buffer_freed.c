/* buffer-freed: the program gives back bytes that a request owns. */
#include "watch/layer/observer.h"
#include "watch/rules/memory/owned.h"

#define FREED "%s gave back the %zu bytes at %#jx while " RULES_REQUEST " owned them%s"

/*
 * A receive whose buffer was deregistered and then freed. Programs do so on the way to destroying
 * the QP, and work on adapters. If the QP stays in use instead, its next message will break it.
 */
struct doomed {
    const struct rules_owner *_Atomic receive; /* or NULL; written with rules_memory.lock */
};

WATCH_DECLARE_OBSERVER(buffer_freed);

static struct doomed *doomed_in(const struct watch_queue *queue)
{
    return watch_room(&buffer_freed, queue->qp ? &queue->qp->object : &queue->srq->object);
}

static void judge(struct rules_hold *hold, void *context)
{
    const struct rules_taking *taking = context;
    struct rules_owner *owner = hold->owner;
    const struct util_interval *range = &hold->span->range;
    uintptr_t start = UTIL_MAX(range->start, taking->start),
              end = UTIL_MIN(range->end, taking->end);
    bool is_receive = owner->queue->kind != WATCH_SEND_QUEUE;
    const char *doubt = "";

    if (hold->serial > taking->serial)
        return;
    if (owner->answered)
        doubt = RULES_ANSWERED;
    else if (is_receive && !hold->region)
        doubt = ". Their region is deregistered, so a message would fail the QP and harm no memory";

    /* No message can come before a QP is connected, or when an SRQ's QPs have gone. */
    bool harmless = is_receive && !rules_is_receiving(owner->queue);
    if (harmless || (is_receive && !hold->region)) {
        owner->freed = taking->stack;
        owner->freed_deregistered = !hold->region;
    }
    if (!harmless && is_receive && !hold->region)
        doomed_in(owner->queue)->receive = owner;
    /* One free of a pool is one mistake, from however many places its buffers were posted. */
    if (!harmless)
        rules_report(
            RULE_BUFFER_FREED, *doubt ? RULE_WARNING : RULE_ERROR,
            RULES_STACKS({"freed", taking->stack}, RULES_INCIDENTAL("posted", owner->posted)),
            FREED, taking->call, end - start, (uintmax_t)start,
            RULES_REQUEST_OF(owner->queue, owner->request), doubt);
    rules_drop(hold);
}

void rules_buffers_freed(const struct rules_taking *taking)
{
    rules_visit_holds(taking->start, taking->end, judge, (void *)taking);
}

/* With no region, only a message that came before the free can have succeeded. */
void rules_freed_request_completed(const struct rules_owner *owner, enum ibv_wc_status status)
{
    if (status == IBV_WC_WR_FLUSH_ERR || (status == IBV_WC_SUCCESS && owner->freed_deregistered))
        return;
    rules_report(RULE_BUFFER_FREED, RULE_ERROR,
                 RULES_STACKS({"freed", owner->freed}, {"posted", owner->posted},
                              RULES_INCIDENTAL("polled", rules_stack_here())),
                 "a message came for " RULES_REQUEST ", whose buffer the program had given back",
                 RULES_REQUEST_OF(owner->queue, owner->request));
}

static void stays_in_use(const struct watch_qp *qp, const char *how)
{
    struct doomed *doomed = doomed_in(qp->srq ? &qp->srq->queue : &qp->receive);

    if (UTIL_LIKELY(!doomed->receive) || qp->object.inherited)
        return;
    WATCH_HOLD(&rules_memory.lock);
    const struct rules_owner *owner = doomed->receive;

    if (!owner || !owner->freed || !rules_qp(qp)->receiving)
        return;
    doomed->receive = NULL;
    rules_report(RULE_BUFFER_FREED, RULE_ERROR,
                 RULES_STACKS({"freed", owner->freed}, RULES_INCIDENTAL("posted", owner->posted),
                              RULES_INCIDENTAL("noticed", rules_stack_here())),
                 "the program deregistered and gave back the buffer of " RULES_REQUEST
                 ", and then %s; a message for that receive would fail the QP",
                 RULES_REQUEST_OF(owner->queue, owner->request), how);
}

static void posting(struct watch_queue *queue, struct watch_request *request UTIL_UNUSED)
{
    if (queue->qp)
        stays_in_use(queue->qp, "went on posting to the QP");
}

static void released(struct watch_queue *queue, struct watch_request *request,
                     enum watch_end end UTIL_UNUSED, const struct watch_completion *by UTIL_UNUSED)
{
    struct doomed *doomed = doomed_in(queue);

    if (UTIL_LIKELY(!doomed->receive))
        return;
    WATCH_HOLD(&rules_memory.lock);

    if (doomed->receive && doomed->receive->request == request)
        doomed->receive = NULL;
}

static void exiting(void)
{
    watch_for_each (qp, WATCH_QP, struct watch_qp)
        stays_in_use(qp, "left the QP connected");
}

WATCH_OBSERVER(buffer_freed) = {
    .room = {[WATCH_QP] = sizeof(struct doomed), [WATCH_SRQ] = sizeof(struct doomed)},
    .posting = posting,
    .released = released,
    .exiting = exiting,
};
