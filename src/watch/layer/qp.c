/* Making and destroying QPs. */
#include "common/util/sys.h"
#include "watch/layer/queue.h"

enum {
    MOST_SLACK = 1 << 20
};

struct ibv_qp_init_attr_ex watch_qp_attributes(struct ibv_pd *pd,
                                               const struct ibv_qp_init_attr *attr)
{
    return (struct ibv_qp_init_attr_ex){
        .qp_context = attr->qp_context,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .srq = attr->srq,
        .cap = attr->cap,
        .qp_type = attr->qp_type,
        .sq_sig_all = attr->sq_sig_all,
        .comp_mask = pd ? IBV_QP_INIT_ATTR_PD : 0,
        .pd = pd,
    };
}

/* An older program's structure ends after the last member that its mask names. */
struct ibv_qp_init_attr_ex watch_qp_attributes_ex(const struct ibv_qp_init_attr_ex *attr)
{
    uint32_t mask = attr->comp_mask;
    struct ibv_qp_init_attr plain;

    memcpy(&plain, attr, sizeof(plain));
    struct ibv_qp_init_attr_ex copy =
        watch_qp_attributes(mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL, &plain);

    copy.comp_mask = mask;
    copy.xrcd = mask & IBV_QP_INIT_ATTR_XRCD ? attr->xrcd : NULL;
    copy.create_flags = mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? attr->create_flags : 0;
    copy.send_ops_flags = mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? attr->send_ops_flags : 0;
    return copy;
}

static void expect_stale(struct watch_queue *queue)
{
    if (queue->cq) {
        queue->cq->may_be_stale = true;
        queue->stale_until = queue->cq->drains + 1;
    }
}

void watch_expect_stale(struct watch_qp *qp)
{
    if (watch_outstanding(&qp->send))
        expect_stale(&qp->send);
    if (watch_outstanding(&qp->receive) || qp->srq)
        expect_stale(&qp->receive);
}

static void describe_queue(struct watch_qp *qp, struct watch_queue *queue, struct ibv_cq *cq)
{
    bool sends = queue == &qp->send;

    queue->kind = sends ? WATCH_SEND_QUEUE : WATCH_RECEIVE_QUEUE;
    queue->qp = qp;
    queue->cq = watch_find(cq, WATCH_CQ);
    watch_revive((struct watch_object *)queue->cq);
    if (sends || !qp->srq) {
        queue->asked = sends ? qp->asked.max_send_wr : qp->asked.max_recv_wr;
        queue->depth = sends ? qp->attr.cap.max_send_wr : qp->attr.cap.max_recv_wr;
        queue->max_sge = sends ? qp->attr.cap.max_send_sge : qp->attr.cap.max_recv_sge;
    }
    /* It may have the number of a QP whose completions are still there. */
    if (queue->cq)
        queue->stale_until = queue->cq->drains + queue->cq->may_be_stale;
}

static void describe(struct watch_qp *qp, const struct ibv_qp_init_attr_ex *asked,
                     const struct ibv_qp_cap *cap)
{
    const struct ibv_qp *handle = qp->object.handle;
    bool sends = asked->qp_type != IBV_QPT_XRC_RECV;
    bool receives = sends && asked->qp_type != IBV_QPT_XRC_SEND;

    qp->pd = watch_protection(asked->pd);
    qp->srq = receives ? watch_find(asked->srq, WATCH_SRQ) : NULL;
    qp->number = handle->qp_num;
    qp->type = asked->qp_type;
    qp->signals_all = asked->sq_sig_all;
    qp->send_ops = asked->send_ops_flags;
    qp->asked = asked->cap;
    qp->attr.cap = *cap;
    qp->state = handle->state <= IBV_QPS_ERR ? handle->state : IBV_QPS_RESET;
    qp->real_post_send = qp->object.context->real.post_send;
    qp->real_post_recv = qp->object.context->real.post_recv;
    describe_queue(qp, &qp->send, sends ? asked->send_cq : NULL);
    describe_queue(qp, &qp->receive, receives ? asked->recv_cq : NULL);
    if (qp->srq && qp->receive.cq && qp->receive.cq->last_srq != qp->srq) {
        qp->srq->queue.slack = UTIL_MIN(qp->srq->queue.slack + qp->receive.cq->size, MOST_SLACK);
        qp->receive.cq->last_srq = qp->srq;
    }
}

struct watch_qp *watch_qp_created(struct watch_call *call, struct ibv_qp *handle,
                                  const struct ibv_qp_cap *cap)
{
    watch_returned(call, watch_error_if_null(handle));
    if (watch_made_inside(call, handle, WATCH_QP))
        return (struct watch_qp *)call->result;
    struct watch_qp *qp = handle ? watch_new(WATCH_QP, handle, handle->context) : NULL;

    if (!qp)
        return NULL;
    __auto_type extend = WATCH_NEXT(ibv_qp_to_qp_ex);
    bool extended =
        extend && call->create_qp->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && extend(handle);
    WATCH_HOLD(&watch.lock);

    describe(qp, call->create_qp, cap);
    if (!watch_add(call, &qp->object))
        return NULL;
    if (extended)
        watch_wrap_batches(qp);
    const char *unseen = (qp->send.cq ? qp->send.cq->unseen : NULL)
                             ?: (qp->receive.cq ? qp->receive.cq->unseen : NULL)
                             ?: (qp->srq ? qp->srq->unseen : NULL);
    if (unseen)
        watch_mark_unseen(&qp->object, unseen);
    return qp;
}

WATCH_EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    WATCH_REAL(ibv_create_qp, NULL);
    struct ibv_qp_init_attr_ex asked = watch_qp_attributes(pd, attr);
    struct watch_call call =
        WATCH_CALL(ibv_create_qp, watch_find(pd, WATCH_PD), .create_qp = &asked);

    watch_before(&call);
    watch_caller = call.caller;
    struct ibv_qp *handle = real(pd, attr);

    watch_caller = NULL;
    watch_qp_created(&call, handle, &attr->cap);
    watch_after(&call);
    return handle;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp_init_attr_ex asked = watch_qp_attributes_ex(attr);
    struct watch_call call =
        WATCH_CALL(ibv_create_qp, watch_find(context, WATCH_CONTEXT), .create_qp = &asked);

    call.name = "ibv_create_qp_ex";
    watch_before(&call);
    struct ibv_qp *handle = watch_real_ex(context)->create_qp_ex(context, attr);

    watch_qp_created(&call, handle, &attr->cap);
    watch_after(&call);
    return handle;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    struct ibv_qp_init_attr_ex asked = {.qp_type = IBV_QPT_XRC_RECV};
    struct watch_call call =
        WATCH_CALL(ibv_open_qp, watch_find(context, WATCH_CONTEXT), .create_qp = &asked);

    watch_before(&call);
    struct ibv_qp *handle = watch_real_ex(context)->open_qp(context, attr);

    watch_qp_created(&call, handle, &asked.cap);
    watch_after(&call);
    return handle;
}

void watch_close_qp(struct watch_qp *qp)
{
    watch_expect_stale(qp);
    if (qp->srq && qp->receive.cq)
        qp->receive.cq->last_srq = qp->srq;
    watch_queue_close(&qp->send);
    watch_queue_close(&qp->receive);
    watch_map_remove(&qp->object.context->device->qps, qp->number, qp);
    if (qp->cm_id && qp->cm_id->qp == qp) {
        qp->cm_id->qp = NULL;
        watch_snapshot_update(&qp->cm_id->object);
    }
}

WATCH_EXPORT int ibv_destroy_qp(struct ibv_qp *handle)
{
    WATCH_REAL(ibv_destroy_qp, ENOSYS);

    return WATCH_DESTROY(ibv_destroy_qp, WATCH_QP, handle, real);
}

static int change_group(struct watch_call *call, __typeof__(&ibv_attach_mcast) real,
                        struct ibv_qp *handle, uint16_t lid)
{
    watch_before(call);
    int result = real(handle, call->group, lid);

    watch_returned(call, watch_error(result));
    watch_after(call);
    return result;
}

WATCH_EXPORT int ibv_attach_mcast(struct ibv_qp *handle, const union ibv_gid *group, uint16_t lid)
{
    WATCH_REAL(ibv_attach_mcast, ENOSYS);
    struct watch_call call =
        WATCH_CALL(ibv_attach_mcast, watch_find(handle, WATCH_QP), .group = group);

    return change_group(&call, real, handle, lid);
}

WATCH_EXPORT int ibv_detach_mcast(struct ibv_qp *handle, const union ibv_gid *group, uint16_t lid)
{
    WATCH_REAL(ibv_detach_mcast, ENOSYS);
    struct watch_call call =
        WATCH_CALL(ibv_detach_mcast, watch_find(handle, WATCH_QP), .group = group);

    return change_group(&call, real, handle, lid);
}

void watch_qp_operations(struct watch_context *context)
{
    WATCH_REPLACE_EX(context, create_qp_ex, create_qp_ex);
    WATCH_REPLACE_EX(context, open_qp, open_qp);
}
