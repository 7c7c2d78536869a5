#include "device/verbs/failure.h"

#include "common/util/interpose.h"
#include "device/verbs/internal.h"

static void raise_everywhere(struct verbs_device *device, struct ibv_async_event event)
{
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node)
        verbs_raise(&ucontext->ibv.context, NULL, event);
}

static void fail_qp(struct verbs_qp *qp)
{
    if (qp->state != IBV_QPS_ERR)
        verbs_qp_explain(qp, "goes into error, as the fault qp-error asks");
    verbs_qp_fail(qp, IBV_EVENT_QP_FATAL);
}

void verbs_fail_qps(struct verbs_device *device, uint32_t number)
{
    if (number) {
        if (verbs_qp_find(device, number))
            fail_qp(verbs_qp_find(device, number));
        return;
    }
    util_table_for_each (slot, &device->qps)
        if (((struct verbs_qp *)slot->value)->state != IBV_QPS_RESET)
            fail_qp(slot->value);
}

void verbs_move_gids(struct verbs_device *device)
{
    __atomic_add_fetch(&device->faults.gid_changes, 1, __ATOMIC_RELAXED);
    raise_everywhere(device, (struct ibv_async_event){.element.port_num = VERBS_PORT,
                                                      .event_type = IBV_EVENT_GID_CHANGE});
}

/* The QPs go before the port does, so that an iWARP peer sees its connections end. */
static void stop_device(struct verbs_device *device)
{
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        util_list_for_each (qp, &ucontext->objects[VERBS_QP], struct verbs_qp, object.node) {
            if (qp->opened)
                continue;
            verbs_qp_fail(qp, VERBS_NO_EVENT);
            verbs_qp_orphan(qp, false);
        }
    }
    verbs_set_port_active(device, false);
}

void verbs_fail_device(struct verbs_device *device)
{
    fault_set_health(&device->faults, FAULT_FAILED);
    raise_everywhere(device, (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
    stop_device(device);
}

void verbs_remove_device(struct verbs_device *device)
{
    raise_everywhere(device, (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
    fault_set_health(&device->faults, FAULT_REMOVED); /* no asynchronous event follows */
    stop_device(device);
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        verbs_queue_hang_up(&ucontext->async);
        util_list_for_each (channel, &ucontext->objects[VERBS_CHANNEL], struct verbs_channel,
                            object.node)
            verbs_queue_hang_up(&channel->queue);
    }
}

void verbs_visit(struct verbs_device *device, void (*context)(struct ibv_context *),
                 void (*qp)(struct ibv_qp *), void (*cq)(struct ibv_cq_ex *))
{
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        context(&ucontext->ibv.context);
        util_list_for_each (each, &ucontext->objects[VERBS_QP], struct verbs_qp, object.node)
            qp(&each->ibv);
        util_list_for_each (each, &ucontext->objects[VERBS_CQ], struct verbs_cq, object.node)
            cq(&each->ex);
    }
}

int verbs_count_call(struct verbs_device *device, enum fault_verb verb, uint32_t qp)
{
    if (verbena_layer_is_asking && verbena_layer_is_asking())
        return 0;
    ENGINE_HOLD(device->engine);
    return fault_count_call(&device->faults, verb, qp);
}
