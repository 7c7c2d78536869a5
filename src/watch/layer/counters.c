#include "watch/layer/counters.h"

#include <stdlib.h>

#include "common/util/sys.h"

/* If it cannot be shown, the slots are private memory, and the next context tries again. */
static void open_device(struct watch_device *device)
{
    if (!device->counters && (device->counters = malloc(sizeof(struct counters))))
        counters_init(device->counters);
    struct counters *counters = device->counters;

    if (counters && counters->record.listener < 0 &&
        !counters_open_traced(counters, device->name, device->is_verbena))
        watch_wake_thread();
}

void watch_counters_add(struct watch_object *object)
{
    const struct watch_qp *qp = (struct watch_qp *)object;

    if (object->kind == WATCH_CONTEXT)
        open_device(object->context->device);
    if (object->kind != WATCH_QP || !object->context->device->counters)
        return;
    object->counters = counters_qp_acquire(object->context->device->counters, qp->number, qp->type);
    watch_counters_update(object);
}

static struct in6_addr address_of(const struct in6_addr *gid, uint16_t lid)
{
    return IN6_IS_ADDR_UNSPECIFIED(gid) && lid ? counters_lid_address(lid) : *gid;
}

void watch_counters_update(struct watch_object *object)
{
    const struct watch_qp *qp = (struct watch_qp *)object;
    struct counters_qp *slot = object->counters;

    if (!slot)
        return;
    struct in6_addr peer = address_of(&qp->peer, qp->attr.ah_attr.dlid);

    slot->state = (uint8_t)qp->state;
    slot->port = qp->attr.port_num;
    slot->unseen = qp->unseen != NULL;
    if (!IN6_IS_ADDR_UNSPECIFIED(&peer))
        counters_qp_connect(object->context->device->counters, slot, &peer, qp->peer_qp);
}

void watch_counters_remove(struct watch_object *object)
{
    if (object->counters)
        counters_qp_release(object->context->device->counters, object->counters);
    object->counters = NULL;
}

void watch_counters_forget(void)
{
    for (struct watch_device *device = watch.devices; device; device = device->next)
        if (device->counters)
            counters_close(device->counters);
}

void watch_counters_datagram(const struct watch_qp *qp, const struct watch_request *request,
                             enum counters_operation operation)
{
    struct in6_addr peer = address_of(&request->ah->peer, request->ah->attr.dlid);

    counters_datagram(qp->object.context->device->counters, qp->object.counters, &peer, operation,
                      request->length);
}
