/* unacked-event: a destroy that waits for an acknowledgement which will not come. */
#include <stdio.h>

#include "common/util/clock.h"
#include "watch/layer/observer.h"
#include "watch/rules/origin.h"
#include "watch/rules/stall.h"

/* For another thread to acknowledge. */
#define PATIENCE (5 * UTIL_SECOND)

struct events {
    const struct rules_stack *completion_read, *other_read; /* the last of each kind */
    const struct rules_stack *destroyed;
    struct rules_stall stall;
};

struct debt {
    int64_t count;
    const struct rules_stack *read;
    char text[256];
};

WATCH_DECLARE_OBSERVER(unacked_event);

static struct events *events_of(const struct watch_object *object)
{
    return watch_room(&unacked_event, object);
}

/* Writes the objects whose events a call waits for, and returns their number. */
static unsigned awaited_by(const struct watch_call *call, struct watch_object *objects[2])
{
    struct watch_object *object = call->object;
    unsigned count = 0;

    if (!object || object->inherited)
        return 0;
    switch (call->verb) {
    case WATCH_rdma_destroy_qp:
    case WATCH_rdma_destroy_ep:
        if (object->kind == WATCH_CM_ID && ((struct watch_cm_id *)object)->qp)
            objects[count++] = &((struct watch_cm_id *)object)->qp->object;
        if (object->kind == WATCH_CM_ID && call->verb == WATCH_rdma_destroy_qp)
            return count;
        UTIL_FALLTHROUGH;
    case WATCH_ibv_destroy_cq:
    case WATCH_ibv_destroy_qp:
    case WATCH_ibv_destroy_srq:
    case WATCH_rdma_destroy_id:
    case WATCH_rdma_migrate_id:
        objects[count++] = object;
        return count;
    default:
        return 0;
    }
}

/* Returns whether the object has events that were read and not acknowledged. */
static bool find_debt(const struct watch_call *call, const struct watch_object *object,
                      struct debt *debt)
{
    const struct watch_cq *cq = object->kind == WATCH_CQ ? (const struct watch_cq *)object : NULL;
    bool of_completions = cq && (int64_t)(cq->events_got - cq->events_acked) > 0;
    bool of_cm = object->kind == WATCH_CM_ID;

    /* librdmacm holds a synchronous id's last event itself, and acknowledges it in the destroy. */
    if (of_cm && !((const struct watch_cm_id *)object)->channel)
        return false;
    debt->count = of_completions ? (int64_t)(cq->events_got - cq->events_acked)
                                 : (int32_t)(object->events_got - object->events_acked);
    if (debt->count <= 0)
        return false;
    debt->read =
        of_completions ? events_of(object)->completion_read : events_of(object)->other_read;
    snprintf(debt->text, sizeof(debt->text),
             "%s waits for %s: %lld %s event%s of %s %s read and not acknowledged", call->name,
             of_completions ? "ibv_ack_cq_events"
             : of_cm        ? "rdma_ack_cm_event"
                            : "ibv_ack_async_event",
             (long long)debt->count,
             of_completions ? "completion"
             : of_cm        ? "CM"
                            : "asynchronous",
             debt->count == 1 ? "" : "s", rules_name_of(object).text,
             debt->count == 1 ? "was" : "were");
    return true;
}

static void report(const struct watch_call *call, const struct watch_object *object)
{
    struct events *events = events_of(object);
    struct debt debt;

    /* A thread that was found to have ended or blocked may have acknowledged just before. */
    if (!find_debt(call, object, &debt))
        return;
    rules_report(RULE_UNACKED_EVENT, RULE_ERROR,
                 RULES_STACKS({"destroyed", events->destroyed}, {"last event read", debt.read}),
                 "%s", debt.text);
    rules_stall_withdraw(&events->stall, RULE_UNACKED_EVENT);
    events->stall.told = true;
}

/* The destroy of a CQ or an SRQ that is in use fails, and does not wait. */
static bool is_sure_to_wait(const struct watch_object *object)
{
    if (object->kind != WATCH_CQ && object->kind != WATCH_SRQ)
        return true;
    watch_for_each (qp, WATCH_QP, struct watch_qp) {
        const struct ibv_qp *handle = qp->object.handle;

        if (qp->object.inherited)
            continue;
        if (qp->object.dying || object->handle == handle->send_cq ||
            object->handle == handle->recv_cq || object->handle == handle->srq)
            return false;
    }
    return true;
}

static void before(const struct watch_call *call)
{
    struct watch_object *objects[2];
    struct debt debt;

    for (unsigned i = awaited_by(call, objects); i--;) {
        events_of(objects[i])->destroyed = rules_stack_here();
        rules_stall_end(&events_of(objects[i])->stall, RULE_UNACKED_EVENT);
        if (find_debt(call, objects[i], &debt) && is_sure_to_wait(objects[i]) &&
            rules_company_of(watch_thread()) == RULES_ALONE)
            report(call, objects[i]);
    }
}

static bool has_events(const struct watch_object *object)
{
    return unacked_event.room[object->kind];
}

static void after(const struct watch_call *call)
{
    if (call->error || !call->result || !has_events(call->result))
        return;
    if (call->verb == WATCH_ibv_get_cq_event)
        events_of(call->result)->completion_read = rules_stack_here();
    else if (call->verb == WATCH_ibv_get_async_event || call->verb == WATCH_rdma_get_cm_event)
        events_of(call->result)->other_read = rules_stack_here();
}

static void end_wait(struct watch_object *object)
{
    if (has_events(object) && !object->inherited)
        rules_stall_end(&events_of(object)->stall, RULE_UNACKED_EVENT);
}

static void follow(const struct watch_wait *wait, struct watch_object *object, uint64_t now)
{
    struct events *events = events_of(object);
    struct debt debt;

    if (!object->serial || !find_debt(wait->call, object, &debt)) {
        end_wait(object);
        return;
    }
    enum rules_stage stage = rules_stall_go_on(&events->stall, wait->thread, now, PATIENCE);
    if (stage == RULES_SUSPECT)
        rules_stall_suspect(&events->stall, RULE_UNACKED_EVENT, events->destroyed, debt.text);
    else if (stage != RULES_UNDECIDED)
        report(wait->call, object);
}

static void tick(uint64_t now)
{
    struct watch_object *objects[2];

    util_list_for_each (wait, &watch_waits, struct watch_wait, node)
        for (unsigned i = awaited_by(wait->call, objects); i--;)
            follow(wait, objects[i], now);
}

WATCH_OBSERVER(unacked_event) = {
    .room = {[WATCH_CQ] = sizeof(struct events),
             [WATCH_QP] = sizeof(struct events),
             [WATCH_SRQ] = sizeof(struct events),
             [WATCH_CM_ID] = sizeof(struct events)},
    .before = before,
    .after = after,
    .changed = end_wait, /* an id that has migrated */
    .destroyed = end_wait,
    .tick = tick,
};
