/* What the layer knows of a CM id, and what that says of its QP. */
#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "watch/layer/internal.h"

static void read_address(const struct sockaddr *from, struct in6_addr *address, uint16_t *port)
{
    if (from->sa_family == AF_INET || from->sa_family == AF_INET6)
        *address = util_address_of(from, port);
    /* A wildcard is all zeros in either family. */
    if (util_address_is_ipv4(address) && !address->s6_addr32[3])
        *address = in6addr_any;
}

static void read_id(struct watch_cm_id *id)
{
    const struct rdma_cm_id *handle = id->object.handle;
    struct watch_context *context = watch_find(handle->verbs, WATCH_CONTEXT);

    read_address(&handle->route.addr.src_addr, &id->local, &id->local_port);
    read_address(&handle->route.addr.dst_addr, &id->peer, &id->peer_port);
    id->port_space = handle->ps;
    id->channel = watch_find(handle->channel, WATCH_CM_CHANNEL);
    id->device = context ? context->device : NULL;
    if (handle->qp)
        id->qp = watch_find(handle->qp, WATCH_QP);
    else if (id->has_ours && id->device && !id->qp && id->state == WATCH_CM_CONNECTING)
        id->qp = watch_find_qp(id->device, id->ours.qp_num);
}

/* On iWARP the kernel connects the QP, so only the CM has its addresses. */
static void pass_on(struct watch_cm_id *id, struct watch_qp *qp)
{
    bool has_peer = qp->type != IBV_QPT_UD && id->peer_port;
    bool news = qp->cm_id != id || qp->local_port != id->local_port ||
                (has_peer && qp->peer_port != id->peer_port);

    if (qp->cm_id && qp->cm_id != id && qp->cm_id->qp == qp)
        qp->cm_id->qp = NULL;
    qp->cm_id = id;
    qp->local_port = id->local_port;
    qp->peer_port = has_peer ? id->peer_port : 0;
    if (has_peer && qp->object.context->device->is_iwarp) {
        news |= !util_address_equal(&qp->local, &id->local);
        qp->local = id->local;
        qp->peer = id->peer;
    }
    if (news)
        watch_changed(&qp->object);
}

void watch_sync_id(struct watch_cm_id *id)
{
    if (!id->object.serial || id->object.dying)
        return;
    read_id(id);
    if (id->qp)
        pass_on(id, id->qp);
    watch_changed(&id->object);
}

struct watch_cm_id *watch_id_created(struct watch_call *call, struct rdma_cm_id *handle,
                                     enum watch_cm_state state)
{
    struct watch_cm_id *id = watch_new(WATCH_CM_ID, handle, NULL);
    WATCH_HOLD(&watch.lock);

    if (!id)
        return NULL;
    id->state = state;
    id->passive = state == WATCH_CM_REQUESTED;
    read_id(id);
    watch_revive((struct watch_object *)id->channel);
    if (!watch_add(call, &id->object))
        return NULL;
    if (id->qp)
        pass_on(id, id->qp);
    return id;
}

static enum watch_cm_state state_after(const struct watch_cm_id *id, enum rdma_cm_event_type type)
{
    switch (type) {
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return WATCH_CM_RESOLVED;
    case RDMA_CM_EVENT_ADDR_ERROR:
        return WATCH_CM_IDLE;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED:
        return WATCH_CM_ESTABLISHED;
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_DISCONNECTED:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        return WATCH_CM_CLOSED;
    default:
        return id->state;
    }
}

/* Returns the QP's serial if the kernel has just connected it, or else 0. */
static uint64_t apply(struct watch_cm_id *id, const struct rdma_cm_event *event,
                      struct watch_qp **qp)
{
    WATCH_HOLD(&watch.lock);
    enum rdma_cm_event_type type = event->event;
    bool answer = type == RDMA_CM_EVENT_ESTABLISHED || type == RDMA_CM_EVENT_CONNECT_RESPONSE;
    bool connected = id->port_space == RDMA_PS_TCP || id->port_space == RDMA_PS_IB;

    id->state = state_after(id, type);
    if (connected && (type == RDMA_CM_EVENT_CONNECT_REQUEST || (answer && !id->passive))) {
        id->theirs = event->param.conn;
        id->theirs.private_data = NULL;
        id->has_theirs = true;
    }
    watch_sync_id(id);
    if (!(*qp = id->qp) || !id->device || !id->device->is_iwarp)
        return 0;
    if (type == RDMA_CM_EVENT_DISCONNECTED) {
        (*qp)->state = IBV_QPS_ERR;
        watch_changed(&(*qp)->object);
    }
    return answer ? (*qp)->object.serial : 0;
}

void watch_note_cm_event(struct watch_cm_id *id, const struct rdma_cm_event *event)
{
    const int depths = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;
    struct ibv_qp_attr attr = {0};
    struct watch_qp *qp;
    uint64_t serial = apply(id, event, &qp);

    if (!serial)
        return;
    bool known = watch_query_qp(qp, serial, &attr, depths);
    WATCH_HOLD(&watch.lock);

    if (qp->object.serial != serial)
        return;
    if (known) {
        qp->attr.max_rd_atomic = attr.max_rd_atomic;
        qp->attr.max_dest_rd_atomic = attr.max_dest_rd_atomic;
        qp->attr_mask |= depths;
    }
    if (qp->state < IBV_QPS_RTS)
        qp->state = IBV_QPS_RTS;
    watch_changed(&qp->object);
}
