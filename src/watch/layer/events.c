/* Completion events and asynchronous events. */
#include <poll.h>

#include "common/util/sys.h"
#include "watch/layer/queue.h"

static bool event_may_be_on_its_way(const struct watch_channel *channel)
{
    struct pollfd source = {.fd = channel->fd, .events = POLLIN};

    return util_syscall(SYS_ppoll, (long)&source, 1, (long)&(struct timespec){0}, 0, 0) != 0 ||
           channel->waiters;
}

static int req_notify_cq(struct ibv_cq *handle, int solicited_only)
{
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    if (!cq || cq->object.inherited)
        return watch_real_ops(handle->context)->req_notify_cq(handle, solicited_only);
    enum watch_arming before = cq->arming;
    enum watch_arming wanted = solicited_only ? WATCH_ARMED_SOLICITED : WATCH_ARMED;

    /* If it has fired already, the event that the program has yet to get leaves it armed. */
    if (before && !cq->armed_again && cq->channel && event_may_be_on_its_way(cq->channel))
        cq->armed_again = true;
    cq->arming = UTIL_MAX(before, wanted);
    cq->arms++;
    watch_snapshot_events(cq);
    int result = cq->object.context->real.req_notify_cq(handle, solicited_only);

    if (result) {
        cq->arming = before;
        watch_snapshot_events(cq);
    }
    WATCH_TELL(armed, cq, watch_error(result));
    return result;
}

WATCH_EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **handle,
                                  void **cq_context)
{
    WATCH_REAL(ibv_get_cq_event, -1);
    struct watch_call call = WATCH_CALL(ibv_get_cq_event, watch_find(channel, WATCH_CHANNEL));

    watch_before_waiting(&call);
    int result = real(channel, handle, cq_context);
    struct watch_cq *cq = result ? NULL : watch_find(*handle, WATCH_CQ);

    /* While this thread still counts as a waiter: see event_may_be_on_its_way. */
    if (cq && !cq->object.inherited) {
        if (!atomic_exchange(&cq->armed_again, false))
            cq->arming = WATCH_NOT_ARMED;
        cq->events_got++;
        watch_snapshot_events(cq);
        watch_snapshot_read(call.object);
        call.result = &cq->object;
    }
    watch_returned(&call, watch_error(result));
    watch_after(&call);
    return result;
}

WATCH_EXPORT void ibv_ack_cq_events(struct ibv_cq *handle, unsigned count)
{
    __auto_type real = WATCH_NEXT(ibv_ack_cq_events);
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    /* First, since the real one may let a destroy in another thread go on. */
    if (cq && !cq->object.inherited) {
        cq->events_acked += count;
        watch_snapshot_events(cq);
    }
    if (real)
        real(handle, count);
}

/* The QP, CQ or SRQ that an event is about, or NULL. */
static struct watch_object *subject(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return watch_find(event->element.cq, WATCH_CQ);
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return watch_find(event->element.srq, WATCH_SRQ);
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return watch_find(event->element.qp, WATCH_QP);
    default:
        return NULL;
    }
}

static void note_on_object(struct watch_object *object, enum ibv_event_type type)
{
    struct watch_qp *qp = (struct watch_qp *)object;
    bool fails_qp = type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
                    type == IBV_EVENT_QP_ACCESS_ERR;

    object->events_got++;
    if (type == IBV_EVENT_CQ_ERR)
        ((struct watch_cq *)object)->overrun = true;
    if (object->kind == WATCH_QP)
        watch_journal_event(qp, type);
    if (fails_qp)
        watch_snapshot_event(qp, type);
    /* The program may have reset it since. */
    if ((fails_qp || type == IBV_EVENT_QP_LAST_WQE_REACHED) && qp->state >= IBV_QPS_RTR)
        qp->state = IBV_QPS_ERR;
    watch_changed(object);
}

static UTIL_OUT_OF_LINE void note_event(struct watch_call *call,
                                        const struct ibv_async_event *event)
{
    UTIL_HOLD_CANCELLATION;
    struct watch_context *context = (struct watch_context *)call->object;
    enum ibv_event_type type = event->event_type;

    call->async_event = event;
    if (!context || context->object.inherited)
        return;
    if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_LID_CHANGE)
        watch_query_port(context, (unsigned)event->element.port_num);
    WATCH_HOLD(&watch.lock);
    watch_snapshot_read(&context->object);
    if (type == IBV_EVENT_DEVICE_FATAL) {
        context->device->failed = true;
        for (unsigned port = 1; port <= context->device->attr.phys_port_cnt; port++)
            watch_snapshot_port(context->device, port);
    }
    if ((call->result = subject(event)))
        note_on_object(call->result, type);
}

WATCH_EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    WATCH_REAL(ibv_get_async_event, -1);
    struct watch_call call = WATCH_CALL(ibv_get_async_event, watch_find(context, WATCH_CONTEXT));

    watch_before_waiting(&call);
    int result = real(context, event);

    watch_returned(&call, watch_error(result));
    if (!result)
        note_event(&call, event);
    watch_after(&call);
    return result;
}

WATCH_EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
    __auto_type real = WATCH_NEXT(ibv_ack_async_event);
    struct watch_object *object = subject(event);

    if (object) {
        WATCH_HOLD(&watch.lock);
        object->events_acked++;
        watch_snapshot_update(object);
    }
    if (real)
        real(event);
}

void watch_event_operations(struct watch_context *context)
{
    WATCH_REPLACE(context, req_notify_cq, req_notify_cq);
}
