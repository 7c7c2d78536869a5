/* cq-overflow: more completions than a CQ was made for. */
#include "watch/rules/cq_overflow.h"

#include "watch/layer/observer.h"
#include "watch/rules/origin.h"
#include "watch/rules/stall.h"

struct load {
    _Atomic uint32_t owed; /* by QPs' own queues */
    struct watch_srq *_Atomic srq;
    const struct rules_stack *_Atomic excess; /* the first post that the CQ might not hold */
    _Atomic bool warned, overflowed;
    bool may_overrun; /* the program asked for that */
};

/* Of the CQs on which an SRQ's receives complete, the smallest. */
struct outlet {
    struct watch_cq *_Atomic cq;
};

WATCH_DECLARE_OBSERVER(cq_overflow);

static struct load *load_of(const struct watch_cq *cq)
{
    return watch_room(&cq_overflow, &cq->object);
}

static struct outlet *outlet_of(const struct watch_srq *srq)
{
    return watch_room(&cq_overflow, &srq->object);
}

uint32_t rules_cq_owed(const struct watch_cq *cq)
{
    const struct load *load = load_of(cq);
    const struct watch_srq *srq = load->srq;

    return load->owed + (srq ? watch_outstanding(&srq->queue) : 0);
}

static void report_overflow(struct watch_cq *cq, uint32_t count, const char *outcome)
{
    struct load *load = load_of(cq);

    if (load->may_overrun || atomic_exchange(&load->overflowed, true))
        return;
    rules_report(RULE_CQ_OVERFLOW, RULE_ERROR,
                 RULES_STACKS({"one too many posted", load->excess},
                              {"CQ created", rules_origin(&cq->object)}),
                 "CQ %u was created for %u completions, and had to hold %u or more%s",
                 cq->object.number, cq->asked, count, outcome);
}

void rules_cq_overran(struct watch_cq *cq)
{
    report_overflow(cq, cq->size + 1, "; it has overrun");
}

static void found_holding(struct watch_cq *cq, int64_t count)
{
    if (count > cq->asked)
        report_overflow(cq, (uint32_t)count, ", which only the driver's spare entries allowed");
}

static void weigh(struct watch_cq *cq)
{
    struct load *load = load_of(cq);
    uint32_t owed = rules_cq_owed(cq);

    if (owed <= cq->asked || load->may_overrun || atomic_exchange(&load->warned, true))
        return;
    load->excess = load->excess ?: rules_stack_here();
    rules_report(RULE_CQ_OVERFLOW, RULE_WARNING,
                 RULES_STACKS({"one too many posted", load->excess},
                              {"CQ created", rules_origin(&cq->object)}),
                 "CQ %u was created for %u completions, and %u receives and signalled requests are "
                 "outstanding on it; it overflows if they complete before it is polled",
                 cq->object.number, cq->asked, owed);
}

static struct watch_cq *cq_of(const struct watch_queue *queue)
{
    return queue->srq ? outlet_of(queue->srq)->cq : queue->cq;
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    struct watch_cq *cq = cq_of(queue);

    if (!cq || !(request->flags & IBV_SEND_SIGNALED))
        return;
    struct load *load = load_of(cq);
    load->owed += !queue->srq;
    /* The CQ can overrun inside this very call. */
    if (rules_cq_owed(cq) + !!queue->srq > cq->asked && !load->warned)
        load->excess = rules_stack_here();
}

static void posted(struct watch_queue *queue, int error, const struct watch_request *refused)
{
    struct watch_cq *cq = cq_of(queue);

    if (cq && !error && !refused && !queue->blind && !cq->unseen)
        weigh(cq);
}

static void released(struct watch_queue *queue, struct watch_request *request,
                     enum watch_end end UTIL_UNUSED, const struct watch_completion *by UTIL_UNUSED)
{
    if (!queue->srq && queue->cq && (request->flags & IBV_SEND_SIGNALED))
        load_of(queue->cq)->owed--;
}

/*
 * The worst device tells of an overrun itself. To look at another takes the completions out, so
 * that arming raises no late event: a CQ that the program arms is left alone.
 */
static bool is_worth_a_look(const struct watch_cq *cq)
{
    const struct load *load = load_of(cq);

    return load->warned && !load->overflowed && !cq->arms && rules_cq_owed(cq) > cq->asked &&
           !cq->object.inherited &&
           (cq->size > cq->asked || !cq->object.context->device->is_verbena);
}

static bool has_asynchronous_event(const struct watch_cq *cq)
{
    const struct ibv_context *context = cq->object.context->object.handle;

    return rules_is_readable(context->async_fd);
}

/* With watch.lock. */
static void look(struct watch_cq *cq)
{
    int count = watch_cq_look(cq, NULL, 0);

    if (count >= (int64_t)cq->size && has_asynchronous_event(cq))
        rules_cq_overran(cq);
    found_holding(cq, count);
}

static void polled(struct watch_cq *cq, int wanted, int got)
{
    if (got <= 0)
        return;
    found_holding(cq, got);
    if (got == wanted && !cq->extended && is_worth_a_look(cq)) {
        WATCH_HOLD(&watch.lock);
        look(cq);
    }
}

static void tick(uint64_t now UTIL_UNUSED)
{
    watch_for_each (cq, WATCH_CQ, struct watch_cq)
        if (is_worth_a_look(cq))
            look(cq);
}

static void feed(struct watch_srq *srq, struct watch_cq *cq)
{
    struct outlet *outlet = outlet_of(srq);
    const struct watch_cq *other = outlet->cq;

    load_of(cq)->srq = srq;
    if (!other || cq->asked < other->asked)
        outlet->cq = cq;
    weigh(cq);
}

static void created(struct watch_object *object)
{
    struct watch_qp *qp = object->kind == WATCH_QP ? (struct watch_qp *)object : NULL;
    struct watch_srq *srq = object->kind == WATCH_SRQ ? (struct watch_srq *)object : NULL;

    if (qp && qp->srq)
        srq = qp->srq;
    struct watch_cq *cq = !srq ? NULL
                          : qp ? watch_find(((struct ibv_qp *)object->handle)->recv_cq, WATCH_CQ)
                               : srq->queue.cq;
    if (cq)
        feed(srq, cq);
}

static void destroyed(struct watch_object *object)
{
    if (object->kind == WATCH_SRQ) {
        watch_for_each (cq, WATCH_CQ, struct watch_cq)
            if (load_of(cq)->srq == (struct watch_srq *)object)
                load_of(cq)->srq = NULL;
    } else if (object->kind == WATCH_CQ && load_of((struct watch_cq *)object)->srq) {
        watch_for_each (srq, WATCH_SRQ, struct watch_srq)
            if (outlet_of(srq)->cq == (struct watch_cq *)object)
                outlet_of(srq)->cq = NULL;
    }
}

static void after(const struct watch_call *call)
{
    if (call->error || !call->result || call->result->kind != WATCH_CQ)
        return;
    struct watch_cq *cq = (struct watch_cq *)call->result;

    if (call->verb == WATCH_ibv_create_cq)
        load_of(cq)->may_overrun = call->create_cq->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS &&
                                   call->create_cq->flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    /* A CQ can also fail with its device. */
    else if (call->verb == WATCH_ibv_get_async_event && load_of(cq)->warned &&
             call->async_event->event_type == IBV_EVENT_CQ_ERR)
        rules_cq_overran(cq);
}

WATCH_OBSERVER(cq_overflow) = {
    .room = {[WATCH_CQ] = sizeof(struct load), [WATCH_SRQ] = sizeof(struct outlet)},
    .after = after,
    .created = created,
    .destroyed = destroyed,
    .tick = tick,
    .posting = posting,
    .posted = posted,
    .released = released,
    .polled = polled,
};
