/* cq-overflow: more completions than a CQ was made for. */
#include "watch/rules/cq_overflow.h"

#include "watch/layer/observer.h"
#include "watch/rules/origin.h"
#include "watch/rules/stall.h"

/*
 * An SRQ whose receives can complete on a CQ. It changes with watch.lock. A CQ's list is read with
 * no lock, so a feed stays in it, for another SRQ to use, until the CQ goes.
 */
struct feed {
    struct feed *next; /* of the CQ */
    struct watch_cq *cq;
    struct watch_srq *_Atomic srq; /* NULL while it is unused */
    struct util_list in_srq;
    uint32_t users; /* the QPs that have both, or an XRC SRQ itself */
    uint32_t depth; /* the SRQ's, as far as the CQ's `shared_depth` counts it */
};

struct load {
    _Atomic uint32_t owed; /* by QPs' own queues */
    struct feed *_Atomic feeds;
    _Atomic uint64_t shared_depth;            /* of all those SRQs */
    const struct rules_stack *_Atomic excess; /* the first post that the CQ might not hold */
    _Atomic bool warned, overflowed;
    bool may_overrun; /* the program asked for that */
};

struct outlet {
    struct util_list feeds;
    struct watch_cq *cq; /* the smallest of theirs; it changes with the SRQ's lock too */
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
    uint32_t owed = load->owed;

    for (const struct feed *feed = load->feeds; feed; feed = feed->next) {
        const struct watch_srq *srq = feed->srq;

        owed += srq ? watch_outstanding(&srq->queue) : 0;
    }
    return owed;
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

/* Spares most posts a walk through the feeds. */
static bool may_need_warning(const struct watch_cq *cq)
{
    const struct load *load = load_of(cq);

    return !load->warned && !load->may_overrun && load->owed + load->shared_depth > cq->asked;
}

static void weigh(struct watch_cq *cq)
{
    struct load *load = load_of(cq);
    uint32_t owed = may_need_warning(cq) ? rules_cq_owed(cq) : 0;

    if (owed <= cq->asked || atomic_exchange(&load->warned, true))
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
    if (may_need_warning(cq) && rules_cq_owed(cq) + !!queue->srq > cq->asked)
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

/* Which SRQs feed which CQs. With watch.lock. */

static void set_outlet(struct watch_srq *srq, struct watch_cq *cq)
{
    WATCH_HOLD(&srq->queue.lock);
    outlet_of(srq)->cq = cq;
}

/* None of its CQs is smaller than `least`. */
static void choose_outlet(struct watch_srq *srq, uint32_t least)
{
    struct watch_cq *smallest = NULL;

    util_list_for_each (feed, &outlet_of(srq)->feeds, struct feed, in_srq) {
        if (!smallest || feed->cq->asked < smallest->asked)
            smallest = feed->cq;
        if (smallest->asked <= least)
            break;
    }
    set_outlet(srq, smallest);
}

static void count_depth(struct feed *feed, uint32_t depth)
{
    load_of(feed->cq)->shared_depth += (uint64_t)depth - feed->depth;
    feed->depth = depth;
}

static struct feed *find_feed(const struct watch_cq *cq, const struct watch_srq *srq)
{
    struct feed *feed = load_of(cq)->feeds;

    while (feed && feed->srq != srq)
        feed = feed->next;
    return feed;
}

static struct feed *add_feed(struct watch_cq *cq)
{
    struct feed *feed = rules_allocate(sizeof(*feed));

    if (!feed)
        return NULL;
    *feed = (struct feed){.next = load_of(cq)->feeds, .cq = cq};
    load_of(cq)->feeds = feed;
    return feed;
}

static void use_feed(struct watch_srq *srq, struct watch_cq *cq)
{
    struct feed *feed = find_feed(cq, srq) ?: find_feed(cq, NULL) ?: add_feed(cq);
    struct outlet *outlet = outlet_of(srq);

    if (!feed || feed->users++)
        return;
    feed->srq = srq;
    count_depth(feed, srq->queue.depth);
    util_list_append(&outlet->feeds, &feed->in_srq);
    if (!outlet->cq || cq->asked < outlet->cq->asked)
        set_outlet(srq, cq);
    weigh(cq);
}

static void end_feed(struct feed *feed)
{
    struct watch_srq *srq = feed->srq;

    feed->srq = NULL;
    feed->users = 0;
    count_depth(feed, 0);
    util_list_remove(&feed->in_srq);
    if (outlet_of(srq)->cq == feed->cq)
        choose_outlet(srq, feed->cq->asked);
}

static void free_feeds(const struct watch_cq *cq)
{
    for (struct feed *feed = atomic_exchange(&load_of(cq)->feeds, NULL), *next; feed; feed = next) {
        next = feed->next;
        if (feed->srq)
            end_feed(feed);
        rules_free(feed, sizeof(*feed));
    }
}

static void created(struct watch_object *object)
{
    struct watch_qp *qp = object->kind == WATCH_QP ? (struct watch_qp *)object : NULL;
    struct watch_srq *srq = object->kind == WATCH_SRQ ? (struct watch_srq *)object : NULL;

    if (qp && qp->srq && qp->receive.cq)
        use_feed(qp->srq, qp->receive.cq);
    if (srq)
        util_list_init(&outlet_of(srq)->feeds);
    if (srq && srq->queue.cq)
        use_feed(srq, srq->queue.cq);
}

static void changed(struct watch_object *object)
{
    if (object->kind == WATCH_SRQ) {
        struct watch_srq *srq = (struct watch_srq *)object;

        util_list_for_each (feed, &outlet_of(srq)->feeds, struct feed, in_srq)
            count_depth(feed, srq->queue.depth);
    } else if (object->kind == WATCH_CQ) {
        for (struct feed *feed = load_of((struct watch_cq *)object)->feeds; feed; feed = feed->next)
            if (feed->srq)
                choose_outlet(feed->srq, 0);
    }
}

static void destroyed(struct watch_object *object)
{
    const struct watch_qp *qp = object->kind == WATCH_QP ? (struct watch_qp *)object : NULL;

    if (qp && qp->srq && qp->receive.cq) {
        struct feed *feed = find_feed(qp->receive.cq, qp->srq);

        if (feed && !--feed->users)
            end_feed(feed);
    } else if (object->kind == WATCH_SRQ) {
        struct outlet *outlet = outlet_of((struct watch_srq *)object);

        util_list_for_each (feed, &outlet->feeds, struct feed, in_srq)
            end_feed(feed);
    } else if (object->kind == WATCH_CQ) {
        free_feeds((struct watch_cq *)object);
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
    .changed = changed,
    .destroyed = destroyed,
    .tick = tick,
    .posting = posting,
    .posted = posted,
    .released = released,
    .polled = polled,
};
