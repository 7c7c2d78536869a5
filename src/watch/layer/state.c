/* A QP's state and attributes. */
#include "common/util/sys.h"
#include "watch/layer/queue.h"

#define MEMBER(bit, name)                                                                         \
    {                                                                                             \
        IBV_QP_##bit, offsetof(struct ibv_qp_attr, name), sizeof(((struct ibv_qp_attr *)0)->name) \
    }

static const struct {
    int bit;
    uint16_t offset, size;
} members[] = {
    MEMBER(ACCESS_FLAGS, qp_access_flags),
    MEMBER(PKEY_INDEX, pkey_index),
    MEMBER(PORT, port_num),
    MEMBER(QKEY, qkey),
    MEMBER(AV, ah_attr),
    MEMBER(PATH_MTU, path_mtu),
    MEMBER(TIMEOUT, timeout),
    MEMBER(RETRY_CNT, retry_cnt),
    MEMBER(RNR_RETRY, rnr_retry),
    MEMBER(RQ_PSN, rq_psn),
    MEMBER(MAX_QP_RD_ATOMIC, max_rd_atomic),
    MEMBER(MIN_RNR_TIMER, min_rnr_timer),
    MEMBER(SQ_PSN, sq_psn),
    MEMBER(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
    MEMBER(DEST_QPN, dest_qp_num),
    MEMBER(RATE_LIMIT, rate_limit),
};

static void reset(struct watch_qp *qp)
{
    watch_expect_stale(qp);
    watch_queue_end_all(&qp->send, WATCH_END_RESET);
    watch_queue_end_all(&qp->receive, WATCH_END_RESET);
    qp->receive.ended_at_reset = (uint32_t)qp->receive.ended;
    qp->attr = (struct ibv_qp_attr){.cap = qp->attr.cap};
    qp->attr_mask = 0;
    qp->failed = false;
    qp->local = qp->peer = in6addr_any;
    qp->peer_qp = 0;
    qp->local_port = qp->peer_port = 0;
}

static void apply(struct watch_qp *qp, const struct ibv_qp_attr *attr, int mask,
                  const union ibv_gid *source)
{
    struct watch_device *device = qp->object.context->device;

    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET) {
        reset(qp);
        mask = IBV_QP_STATE;
    }
    for (size_t i = 0; i < UTIL_COUNT(members); i++)
        if (mask & members[i].bit)
            memcpy((char *)&qp->attr + members[i].offset, (const char *)attr + members[i].offset,
                   members[i].size);
    qp->attr_mask |= mask;
    if (mask & IBV_QP_STATE)
        qp->state = qp->attr.qp_state = attr->qp_state;
    if (mask & IBV_QP_DEST_QPN && !device->is_iwarp)
        qp->peer_qp = attr->dest_qp_num;
    if (mask & IBV_QP_AV && attr->ah_attr.is_global && !device->is_iwarp) {
        memcpy(&qp->peer, &attr->ah_attr.grh.dgid, sizeof(qp->peer));
        memcpy(&qp->local, source, sizeof(qp->local));
    }
    const struct watch_port *port = watch_port(device, qp->attr.port_num);

    qp->port_mtu = port ? port->attr.active_mtu : 0;
    qp->lid = port ? port->attr.lid : 0;
}

static UTIL_OUT_OF_LINE void modified(struct watch_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    UTIL_HOLD_CANCELLATION;
    struct watch_context *context = qp->object.context;
    uint8_t port = mask & IBV_QP_PORT ? attr->port_num : qp->attr.port_num;
    union ibv_gid source = {0};

    if (mask & IBV_QP_PATH_MTU || (mask & IBV_QP_PORT && qp->type != IBV_QPT_RC))
        watch_query_port(context, port);
    if (mask & IBV_QP_AV && attr->ah_attr.is_global)
        WATCH_ASK(ibv_query_gid, context->object.handle, port, attr->ah_attr.grh.sgid_index,
                  &source);
    WATCH_HOLD(&watch.lock);
    if (qp->object.serial) {
        apply(qp, attr, mask, &source);
        watch_changed(&qp->object);
    }
}

WATCH_EXPORT int ibv_modify_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, int mask)
{
    WATCH_REAL(ibv_modify_qp, ENOSYS);
    struct watch_qp *qp = watch_find(handle, WATCH_QP);
    struct watch_call call = WATCH_CALL(ibv_modify_qp, qp, .modify_qp = {attr, mask});

    watch_before(&call);
    int result = real(handle, attr, mask);

    watch_returned(&call, watch_error(result));
    if (qp && !result && !qp->object.inherited)
        modified(qp, attr, mask);
    watch_after(&call);
    return result;
}

static bool hold_for_query(struct watch_qp *qp, uint64_t serial)
{
    WATCH_HOLD(&watch.lock);

    return serial && qp->object.serial == serial && !qp->object.dying &&
           !qp->object.context->object.dying && watch_try_lock(&qp->query_lock);
}

bool watch_query_qp(struct watch_qp *qp, uint64_t serial, struct ibv_qp_attr *attr, int mask)
{
    UTIL_HOLD_CANCELLATION;
    struct ibv_qp_init_attr unused;

    if (!hold_for_query(qp, serial))
        return false;
    struct ibv_qp *handle = qp->object.handle;
    enum ibv_qp_state before = handle->state;
    bool answered = !WATCH_ASK(ibv_query_qp, handle, attr, mask, &unused);

    /* The query also writes the state to the program's structure. */
    if (answered && mask & IBV_QP_STATE && handle->state == attr->qp_state)
        handle->state = before;
    watch_unlock(&qp->query_lock);
    return answered;
}
