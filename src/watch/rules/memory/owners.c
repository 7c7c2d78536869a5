/* Follows each request from its post until the device no longer owns its bytes. */
#include "watch/layer/observer.h"
#include "watch/rules/memory.h"
#include "watch/rules/memory/owned.h"

struct rules_srq {
    uint32_t receiving_qps;
};

WATCH_DECLARE_OBSERVER(owners);

struct rules_qp *rules_qp(const struct watch_qp *qp)
{
    return watch_room(&owners, &qp->object);
}

static struct rules_srq *srq_of(const struct watch_srq *srq)
{
    return watch_room(&owners, &srq->object);
}

bool rules_is_receiving(const struct watch_queue *queue)
{
    return queue->qp ? rules_qp(queue->qp)->receiving : srq_of(queue->srq)->receiving_qps;
}

static struct rules_hold *hold_of(struct rules_owner *owner, size_t sge)
{
    return sge ? &owner->further[sge - 1] : &owner->first;
}

static size_t hold_count(const struct rules_owner *owner)
{
    return owner->further ? owner->request->sge_count : 1;
}

/* Posting */

/* Programs that post a buffer several times over, as the pingpongs do, also touch it meanwhile. */
static void hold_target(struct rules_hold *hold, uintptr_t start, uintptr_t end)
{
    bool alone = hold->region->may_poison &&
                 !util_intervals_next(rules_memory.targets, start, end, NULL) &&
                 !util_intervals_next(rules_memory.sources, start, end, NULL);

    rules_hold(hold, start, end, true);
    if (!rules_memory.told)
        rules_exempt(start, end);
    if (hold->span && alone && !hold->region->has_holes)
        rules_poison(hold->span);
}

static void hold_sge(struct rules_owner *owner, size_t index, enum rules_use use)
{
    const struct ibv_sge *sge = &owner->request->sges[index];
    const struct watch_mr *mr = rules_region_of(owner->queue, sge);
    struct rules_hold *hold = hold_of(owner, index);

    if (!mr || !rules_region(mr)->mr)
        return;
    uintptr_t start = rules_host_address(mr, sge->addr), end = start + sge->length;

    if (end < start)
        return;
    hold->owner = owner;
    hold->region = rules_region(mr);
    rules_unpoison_range(start, end);
    if (use == RULES_TARGET) {
        hold_target(hold, start, end);
        return;
    }
    rules_hold(hold, start, end, false);
    if (hold->span)
        rules_watch(hold);
}

static void unpoison_inline_data(const struct watch_request *request)
{
    WATCH_HOLD(&rules_memory.lock);

    for (const struct ibv_sge *sge = request->sges; sge < request->sges + request->sge_count; sge++)
        rules_unpoison_range(sge->addr, sge->addr + sge->length);
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    struct rules_owner *owner = watch_request_room(&owners, request);
    struct rules_qp *qp = queue->qp ? rules_qp(queue->qp) : NULL;
    enum rules_use use = rules_use_of(request);

    if (qp && rules_writes_remotely(request))
        atomic_store_explicit(&qp->writes_remotely, true, memory_order_relaxed);
    if (use == RULES_INLINE && rules_is_sanitized())
        unpoison_inline_data(request);
    if (use == RULES_NO_USE || use == RULES_INLINE || !request->sge_count)
        return;
    owner->posted = rules_stack_here();
    WATCH_HOLD(&rules_memory.lock);

    if (qp && qp->dead)
        return;
    owner->queue = queue;
    owner->request = request;
    if (request->sge_count > 1)
        owner->further = rules_allocate((request->sge_count - 1) * sizeof(struct rules_hold));
    util_list_init(&owner->in_qp);
    util_list_init(&owner->in_unanswered);
    if (qp)
        util_list_append(&qp->owners, &owner->in_qp);
    if (qp && use == RULES_SOURCE) {
        util_list_append(&qp->unanswered, &owner->in_unanswered);
        atomic_store_explicit(&qp->has_sent, true, memory_order_relaxed);
    }
    for (size_t i = 0; i < hold_count(owner); i++)
        hold_sge(owner, i, use);
}

/* Ending */

static void compare_owner(struct rules_owner *owner, const char *when)
{
    for (size_t i = 0; i < hold_count(owner); i++)
        if (hold_of(owner, i)->span)
            rules_compare(hold_of(owner, i)->span, when);
}

static void drop_owner(struct rules_owner *owner)
{
    for (size_t i = 0; i < hold_count(owner); i++)
        rules_drop(hold_of(owner, i));
    util_list_remove(&owner->in_qp);
    util_list_remove(&owner->in_unanswered);
    owner->freed = NULL;
}

static void released(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by)
{
    static const char *const when[WATCH_END_LOST + 1] = {
        [WATCH_END_COMPLETED] = "at the completion",
        [WATCH_END_IMPLIED] = "at a later request's completion",
        [WATCH_END_RESET] = "when the QP was reset",
        [WATCH_END_DESTROYED] = "when the QP was destroyed",
    };
    struct rules_owner *owner = watch_request_room(&owners, request);

    if (!owner->queue || (queue->qp ? &queue->qp->object : &queue->srq->object)->inherited)
        return;
    WATCH_HOLD(&rules_memory.lock);

    if (when[end])
        compare_owner(owner, when[end]);
    if (end == WATCH_END_COMPLETED && owner->freed)
        rules_freed_request_completed(owner, by->wc->status);
    drop_owner(owner);
    if (owner->further)
        rules_free(owner->further, (request->sge_count - 1) * sizeof(struct rules_hold));
}

/* What the QP receives */

static bool was_sent(struct rules_owner *owner)
{
    for (size_t i = 0; rules_memory.told && i < hold_count(owner); i++) {
        const struct rules_hold *hold = hold_of(owner, i);

        if (hold->span && hold->span->read_at < hold->serial)
            return false;
    }
    return true;
}

/* A change until now came before the program could know that the peer has the bytes. */
static void answer(struct rules_qp *qp)
{
    if (util_list_empty(&qp->unanswered))
        return;
    rules_memory.round++;
    util_list_for_each (owner, &qp->unanswered, struct rules_owner, in_unanswered) {
        if (!was_sent(owner))
            break;
        compare_owner(owner, "when the QP next received something");
        owner->answered = true;
        util_list_remove(&owner->in_unanswered);
    }
    rules_memory.round++;
}

void rules_device_touching(struct ibv_qp *handle, const void *address, size_t length,
                           enum notice_touch how)
{
    uintptr_t start = (uintptr_t)address, end = start + length;
    struct watch_qp *qp = handle && how == NOTICE_PEER_WRITES ? watch_find(handle, WATCH_QP) : NULL;

    /* A QP that has never had a source has nothing to answer. */
    if (qp && (qp->object.inherited || !rules_qp(qp)->has_sent))
        qp = NULL;
    if (!qp && !rules_may_be_owned(start, end))
        return;
    WATCH_HOLD(&rules_memory.lock);

    rules_unpoison_range(start, end);
    if (how == NOTICE_READS)
        rules_before_device_reads(start, end);
    if (how == NOTICE_PLACES)
        rules_for_each_span (span, targets, start, end)
            span->landing = true;
    if (qp)
        answer(rules_qp(qp));
    if (how == NOTICE_PLACES || how == NOTICE_PEER_WRITES)
        rules_before_device_writes(start, end);
}

/* The QP's life */

static void set_receiving(const struct watch_qp *qp, bool receiving)
{
    if (qp->srq)
        srq_of(qp->srq)->receiving_qps += (int)receiving - (int)rules_qp(qp)->receiving;
    rules_qp(qp)->receiving = receiving;
}

static void review(const struct watch_qp *qp)
{
    struct rules_qp *ours = rules_qp(qp);
    enum ibv_qp_state state = qp->state;

    ours->disconnected &= state != IBV_QPS_RESET;
    ours->dead = qp->failed || state == IBV_QPS_ERR || ours->disconnected;
    set_receiving(qp, !ours->dead && state >= IBV_QPS_RTR);
    if (!ours->dead)
        return;
    rules_memory.round++;
    util_list_for_each (owner, &ours->owners, struct rules_owner, in_qp) {
        compare_owner(owner, "when the QP stopped");
        drop_owner(owner);
    }
    rules_memory.round++;
}

static void completed(const struct watch_completion *completion, struct watch_queue *queue)
{
    const struct watch_qp *qp = completion->qp;

    if (!qp || !queue || queue->kind == WATCH_SEND_QUEUE || completion->wc->status ||
        qp->object.inherited || !rules_qp(qp)->has_sent)
        return;
    WATCH_HOLD(&rules_memory.lock);
    answer(rules_qp(qp));
}

static void polled(struct watch_cq *cq UTIL_UNUSED, int wanted UTIL_UNUSED, int got)
{
    if (got > 0)
        rules_memory.round++;
}

static void after(const struct watch_call *call UTIL_UNUSED)
{
    rules_memory.round++;
}

static void changed(struct watch_object *object)
{
    const struct watch_cm_id *id = object->kind == WATCH_CM_ID ? (void *)object : NULL;
    const struct watch_qp *qp = id ? id->qp : object->kind == WATCH_QP ? (void *)object : NULL;

    if (!qp || qp->object.inherited)
        return;
    WATCH_HOLD(&rules_memory.lock);

    if (id && (id->state == WATCH_CM_DISCONNECTING || id->state == WATCH_CM_CLOSED))
        rules_qp(qp)->disconnected = true;
    review(qp);
}

/* The device may be asked only once a context is open. */
static void learn_of_device(const struct watch_context *context)
{
    const struct notice_device *device = context->device->is_verbena ? notice_find_device() : NULL;
    bool told = device && device->is_worst();
    WATCH_HOLD(&rules_memory.lock);

    rules_memory.told = told;
    /* A sanitizer would report our copy of bytes that the program has freed or is changing. */
    rules_memory.read = device && !rules_is_sanitized() ? device->read : NULL;
    rules_memory.copies_untold = context->device->is_verbena && !told;
}

static void created(struct watch_object *object)
{
    if (object->kind == WATCH_CONTEXT)
        learn_of_device((struct watch_context *)object);
    if (object->kind != WATCH_QP)
        return;
    struct rules_qp *qp = watch_room(&owners, object);
    WATCH_HOLD(&rules_memory.lock);

    util_list_init(&qp->owners);
    util_list_init(&qp->unanswered);
}

static void destroyed(struct watch_object *object)
{
    if (object->kind != WATCH_QP || object->inherited)
        return;
    WATCH_HOLD(&rules_memory.lock);
    set_receiving((struct watch_qp *)object, false);
}

/* The process */

static void start(void)
{
    rules_find_sanitizers();
    rules_memory.round++;
}

static void after_fork(bool in_child)
{
    if (in_child)
        rules_forget_spans();
}

WATCH_OBSERVER(owners) = {
    .room = {[WATCH_QP] = sizeof(struct rules_qp),
             [WATCH_SRQ] = sizeof(struct rules_srq),
             [WATCH_REQUEST] = sizeof(struct rules_owner)},
    .order = -1,
    .start = start,
    .after = after,
    .created = created,
    .changed = changed,
    .destroyed = destroyed,
    .after_fork = after_fork,
    .posting = posting,
    .released = released,
    .completed = completed,
    .polled = polled,
};
