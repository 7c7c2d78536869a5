#include "watch/layer/snapshot.h"

#include <stdio.h>

enum {
    RXE_VENDOR_ID = 0xffffff /* on older kernels it has none */
};

static struct snapshot snapshot = SNAPSHOT_INITIALIZER(SNAPSHOT_BY_LAYER);

static uint32_t id_of(const void *object)
{
    const struct snapshot_block *block =
        object ? ((const struct watch_object *)object)->snapshot : NULL;

    return block ? block->id : 0;
}

void watch_snapshot_port(struct watch_device *device, unsigned number)
{
    struct watch_port *port = watch_port(device, number);

    if (!port || device->is_verbena)
        return;
    struct snapshot_port *block = port->snapshot ?: snapshot_add_port(&snapshot);
    bool ethernet = port->attr.link_layer == IBV_LINK_LAYER_ETHERNET;

    port->snapshot = block;
    snprintf(block->device, sizeof(block->device), "%s", device->name);
    block->address = device->is_iwarp ? in6addr_any : port->gid;
    block->mtu = port->attr.active_mtu ? 128U << port->attr.active_mtu : 0;
    block->lid = port->attr.lid;
    block->number = (uint8_t)number;
    block->transport = device->is_iwarp ? SNAPSHOT_IWARP
                       : ethernet       ? SNAPSHOT_ROCE
                                        : SNAPSHOT_INFINIBAND;
    block->fatal = device->failed;
    block->endless_retry = !device->attr.vendor_id || device->attr.vendor_id == RXE_VENDOR_ID;
    snapshot_set_port_down(block, port->attr.state && port->attr.state != IBV_PORT_ACTIVE,
                           util_now());
}

static uint32_t port_id(struct watch_device *device, unsigned number)
{
    struct watch_port *port = device ? watch_port(device, number ?: 1) : NULL;

    if (port && !port->snapshot)
        watch_snapshot_port(device, number ?: 1);
    return port ? ((struct snapshot_port *)port->snapshot)->block.id : 0;
}

static struct snapshot_events async_events(const struct watch_object *object)
{
    return (struct snapshot_events){object->events_got, object->events_acked};
}

void watch_snapshot_events(const struct watch_cq *cq)
{
    static const uint8_t armings[] = {[WATCH_NOT_ARMED] = SNAPSHOT_UNARMED,
                                      [WATCH_ARMED_SOLICITED] = SNAPSHOT_ARMED_SOLICITED,
                                      [WATCH_ARMED] = SNAPSHOT_ARMED};
    struct snapshot_cq *block = cq->object.snapshot;

    if (!block)
        return;
    block->arming = armings[cq->arming];
    block->ever_armed = cq->arms != 0;
    block->events = (struct snapshot_events){(uint32_t)cq->events_got, (uint32_t)cq->events_acked};
}

static void update_cq(const struct watch_cq *cq, struct snapshot_cq *block)
{
    block->overrun = cq->overrun;
    block->destroying = cq->object.dying;
    block->async_events = async_events(&cq->object);
    block->size = cq->size;
    block->channel = id_of(cq->channel);
    watch_snapshot_events(cq);
}

static void update_srq(const struct watch_srq *srq, struct snapshot_srq *block)
{
    block->rq.size = srq->queue.depth;
    block->async_events = async_events(&srq->object);
    block->cq = id_of(srq->queue.cq);
    block->destroying = srq->object.dying;
}

static void update_qp(const struct watch_qp *qp, struct snapshot_qp *block)
{
    snapshot_set_state(block, qp->state, util_now());
    snapshot_set_attributes(block, &qp->attr, qp->attr_mask);
    if (qp->state == IBV_QPS_RESET)
        block->sq.messages = block->rq.posted = block->rq.done = 0;
    block->path.local = qp->local;
    block->path.peer = qp->peer;
    block->path.peer_qp = qp->peer_qp;
    block->sq.size = qp->send.depth;
    block->rq.size = qp->receive.depth;
    block->number = qp->number;
    block->type = (uint8_t)qp->type;
    block->destroying = qp->object.dying;
    block->unseen_posts = qp->unseen != NULL;
    block->port = port_id(qp->object.context->device, qp->attr.port_num);
    block->send_cq = id_of(qp->send.cq);
    block->recv_cq = id_of(qp->receive.cq);
    block->srq = id_of(qp->srq);
    block->async_events = async_events(&qp->object);
}

static void update_cm_id(const struct watch_cm_id *id, struct snapshot_cm_id *block)
{
    static const uint8_t states[] = {
        [WATCH_CM_LISTENING] = SNAPSHOT_CM_LISTENING,
        [WATCH_CM_RESOLVED] = SNAPSHOT_CM_RESOLVED,
        [WATCH_CM_REQUESTED] = SNAPSHOT_CM_REQUESTED,
        [WATCH_CM_CONNECTING] = SNAPSHOT_CM_CONNECTING,
        [WATCH_CM_ESTABLISHED] = SNAPSHOT_CM_CONNECTED,
        [WATCH_CM_DISCONNECTING] = SNAPSHOT_CM_CLOSED,
        [WATCH_CM_CLOSED] = SNAPSHOT_CM_CLOSED,
    };
    uint8_t state =
        id->state == WATCH_CM_CONNECTING && id->passive ? SNAPSHOT_CM_ACCEPTED : states[id->state];

    if (state != block->state || !block->state_time)
        block->state_time = util_now();
    block->state = state;
    block->local = id->local;
    block->peer = id->peer;
    block->local_port = id->local_port;
    block->peer_port = id->peer_port;
    block->channel = id_of(id->channel);
    block->port = port_id(id->device, id->qp ? id->qp->attr.port_num : 0);
    block->qp_number = id->qp ? id->qp->number : 0;
    block->events = async_events(&id->object);
    block->destroying = id->object.dying;
}

void watch_snapshot_update(struct watch_object *object)
{
    if (!object->snapshot)
        return;
    if (object->kind == WATCH_CQ)
        update_cq((struct watch_cq *)object, object->snapshot);
    else if (object->kind == WATCH_SRQ)
        update_srq((struct watch_srq *)object, object->snapshot);
    else if (object->kind == WATCH_QP)
        update_qp((struct watch_qp *)object, object->snapshot);
    else if (object->kind == WATCH_CM_ID)
        update_cm_id((struct watch_cm_id *)object, object->snapshot);
}

static void *add_channel(enum snapshot_channel_type type, int fd, uint32_t port)
{
    struct snapshot_channel *block = snapshot_add_channel(&snapshot, type, fd);

    block->port = port;
    return block;
}

static void *add_block(const struct watch_object *object)
{
    uint32_t port = port_id(object->context ? object->context->device : NULL, 1);
    struct snapshot_cq *cq;
    struct snapshot_srq *srq;

    switch (object->kind) {
    case WATCH_CONTEXT:
        return add_channel(SNAPSHOT_ASYNC_EVENTS, ((struct ibv_context *)object->handle)->async_fd,
                           port);
    case WATCH_CHANNEL:
        return add_channel(SNAPSHOT_COMPLETION_EVENTS, ((struct watch_channel *)object)->fd, port);
    case WATCH_CM_CHANNEL:
        return add_channel(SNAPSHOT_CM_EVENTS, ((struct watch_cm_channel *)object)->fd, 0);
    case WATCH_CQ:
        cq = snapshot_add_cq(&snapshot);
        cq->number = object->number;
        cq->port = port;
        return cq;
    case WATCH_SRQ:
        srq = snapshot_add_srq(&snapshot);
        srq->number = object->number;
        srq->port = port;
        return srq;
    case WATCH_QP:
        return snapshot_add_qp(&snapshot, ((struct watch_qp *)object)->send.depth);
    case WATCH_CM_ID:
        return snapshot_add_cm_id(&snapshot);
    default:
        return NULL;
    }
}

void watch_snapshot_add(struct watch_object *object)
{
    if (watch.on_verbena)
        return;
    object->snapshot = add_block(object);
    watch_snapshot_update(object);
}

void watch_snapshot_remove(struct watch_object *object)
{
    struct snapshot_block *block = object->snapshot;

    object->snapshot = NULL;
    if (block)
        snapshot_remove(&snapshot, block);
}

void watch_snapshot_forget(void)
{
    snapshot_forked(&snapshot);
    for (struct watch_device *device = watch.devices; device; device = device->next)
        for (unsigned i = 0; i < device->attr.phys_port_cnt; i++)
            device->ports[i].snapshot = NULL;
}

void watch_snapshot_wait(const struct watch_object *object, bool begins)
{
    struct snapshot_channel *block = object->snapshot;

    if (block)
        (begins ? snapshot_wait_begin : snapshot_wait_end)(block);
}

void watch_snapshot_read(const struct watch_object *object)
{
    struct snapshot_channel *block = object ? object->snapshot : NULL;

    if (block)
        __atomic_fetch_add(&block->read, 1, __ATOMIC_RELAXED);
}

void watch_snapshot_event(const struct watch_qp *qp, enum ibv_event_type event)
{
    if (qp->object.snapshot)
        snapshot_set_failure(qp->object.snapshot, (struct snapshot_failure){
                                                      .time = util_now(), .event = (uint8_t)event});
}

void watch_snapshot_failed(const struct watch_completion *by, const struct watch_request *request,
                           bool receive)
{
    if (!by->qp->object.snapshot || by->wc->status == IBV_WC_WR_FLUSH_ERR)
        return;
    snapshot_set_failure(by->qp->object.snapshot,
                         (struct snapshot_failure){
                             .time = by->time,
                             .wr_id = by->wc->wr_id,
                             .length = request ? (uint32_t)request->length : 0,
                             .status = (uint8_t)by->wc->status,
                             .opcode = request && !receive ? request->opcode : 0,
                             .receive = receive,
                         });
}

void watch_snapshot_refused(const struct watch_queue *queue, int error)
{
    struct snapshot_qp *block = queue->kind == WATCH_SEND_QUEUE ? queue->qp->object.snapshot : NULL;

    /* Drivers differ in how they say that the queue is full. */
    if (block && (error == ENOMEM || error == ENOSPC))
        block->sq.refused++;
}
