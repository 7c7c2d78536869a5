#include "device/verbs/publish.h"

#include "device/verbs/internal.h"

static uint32_t port_of(const struct ibv_context *context)
{
    const struct snapshot_port *port = verbs_device(context)->shown_port;

    return port ? port->block.id : 0;
}

static uint32_t id_of_cq(struct ibv_cq *cq)
{
    return cq ? verbs_cq(cq)->shown->block.id : 0;
}

void verbs_publish_port(struct verbs_device *device)
{
    struct snapshot_port *port = device->shown_port;

    if (!port)
        return;
    port->address = verbs_main_address(device)->address;
    port->mtu = verbs_port_mtu(device);
    port->lid = verbs_lid_of(&port->address);
    port->fatal = device->faults.health != FAULT_SOUND;
    port->lossy = device->faults.spoils_packets;
    port->keeps_local = device->link.keeps_local && !device->link.disabled;
    snapshot_set_port_down(port, !device->link.up, engine_now(device->engine));
}

void verbs_publish_context(struct verbs_ucontext *ucontext)
{
    struct verbs_queue *queue = &ucontext->async;

    queue->shown = snapshot_add_channel(verbs_snapshot(), SNAPSHOT_ASYNC_EVENTS, queue->fd);
    queue->shown->port = port_of(&ucontext->ibv.context);
}

void verbs_publish_channel(struct verbs_channel *channel)
{
    struct verbs_queue *queue = &channel->queue;

    queue->shown = snapshot_add_channel(verbs_snapshot(), SNAPSHOT_COMPLETION_EVENTS, queue->fd);
    queue->shown->port = port_of(channel->ibv.context);
}

void verbs_publish_cq(struct verbs_cq *cq)
{
    struct snapshot_cq *shown = cq->shown = snapshot_add_cq(verbs_snapshot());

    shown->number = cq->object.number;
    shown->size = (uint32_t)cq->ibv.cqe;
    shown->port = port_of(cq->ibv.context);
    shown->channel = cq->ibv.channel ? verbs_channel(cq->ibv.channel)->queue.shown->block.id : 0;
    shown->added = shown->purged_end = cq->tail - cq->head;
    shown->arming = (uint8_t)cq->arming;
    shown->events = (struct snapshot_events){cq->events_read, cq->ibv.comp_events_completed};
}

void verbs_publish_srq(struct verbs_srq *srq)
{
    struct snapshot_srq *shown = srq->shown = snapshot_add_srq(verbs_snapshot());

    srq->rq.shown = &shown->rq;
    shown->rq = (struct snapshot_rq){srq->rq.tail, srq->rq.head, srq->rq.max_wr};
    shown->number = srq->object.number;
    shown->port = port_of(srq->ibv.context);
    shown->cq = srq->rq.cq ? srq->rq.cq->shown->block.id : 0;
}

void verbs_publish_device(struct verbs_device *device)
{
    struct snapshot_port *port = device->shown_port = snapshot_add_port(verbs_snapshot());

    memcpy(port->device, device->ibv.name, sizeof(port->device));
    port->number = VERBS_PORT;
    port->transport = device->transport->type == IBV_TRANSPORT_IB ? SNAPSHOT_ROCE : SNAPSHOT_IWARP;
    verbs_publish_port(device);
    if (!device->inherited)
        return;
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        struct util_list *objects = ucontext->objects;

        verbs_publish_context(ucontext);
        util_list_for_each (channel, &objects[VERBS_CHANNEL], struct verbs_channel, object.node)
            verbs_publish_channel(channel);
        util_list_for_each (cq, &objects[VERBS_CQ], struct verbs_cq, object.node)
            verbs_publish_cq(cq);
        util_list_for_each (srq, &objects[VERBS_SRQ], struct verbs_srq, object.node)
            verbs_publish_srq(srq);
    }
}

void verbs_publish_qp(struct verbs_qp *qp)
{
    struct snapshot_qp *shown = qp->shown;

    shown->type = (uint8_t)qp->ibv.qp_type;
    shown->port = port_of(qp->ibv.context);
    shown->send_cq = id_of_cq(qp->ibv.send_cq);
    shown->recv_cq = id_of_cq(qp->ibv.recv_cq);
    shown->srq = qp->ibv.srq ? verbs_srq(qp->ibv.srq)->shown->block.id : 0;
    shown->sq.size = qp->attr.cap.max_send_wr;
    shown->rq.size = qp->own_rq.max_wr;
    verbs_publish_state(qp, 0);
    /* Readers pass over a QP until it has its number. */
    __atomic_store_n(&shown->number, qp->ibv.qp_num, __ATOMIC_RELEASE);
}

void verbs_publish_state(struct verbs_qp *qp, int mask)
{
    struct snapshot_qp *shown = qp->shown;

    snapshot_set_attributes(shown, &qp->attr, mask);
    if (mask & IBV_QP_AV) {
        shown->path.local = qp->path.source;
        shown->path.peer = qp->path.destination;
        shown->path.peer_is_local = !qp->engine->simulated && host_is_local(&qp->path.destination);
        shown->path.roce_v1 = verbs_gid_is_v1(verbs_gid_kind(qp->device, &qp->path));
    }
    snapshot_set_state(shown, qp->state, engine_now(qp->engine));
    if (qp->state != IBV_QPS_RESET)
        return;
    shown->sq.posted = shown->sq.done = shown->sq.freed = qp->sq->posted;
    shown->rq.done = qp->own_rq.tail;
    if (shown->delivery.verdict)
        snapshot_remove_verdict(verbs_snapshot(), shown);
    shown->delivery = (struct snapshot_delivery){0};
    shown->drop = (struct snapshot_drop){0};
}

void verbs_publish_failure(struct verbs_qp *qp, struct snapshot_failure failure)
{
    failure.time = engine_now(qp->engine);
    snapshot_set_failure(qp->shown, failure);
}

void verbs_publish_drop(struct verbs_qp *qp, enum snapshot_drop_reason reason)
{
    qp->shown->drop = (struct snapshot_drop){
        .time = qp->engine->time,
        .received = qp->rq ? qp->rq->head : 0,
        .reason = (uint8_t)reason,
    };
}
