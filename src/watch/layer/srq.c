/* Making, changing and destroying SRQs. */
#include "watch/layer/internal.h"

static void describe(struct watch_srq *srq, const struct ibv_srq_init_attr_ex *asked,
                     const struct ibv_srq_attr *got)
{
    struct watch_queue *queue = &srq->queue;

    srq->pd = watch_protection(asked->pd);
    srq->real_post = srq->object.context->real.post_srq_recv;
    queue->kind = WATCH_SHARED_QUEUE;
    queue->srq = srq;
    queue->cq = asked->srq_type == IBV_SRQT_XRC ? watch_find(asked->cq, WATCH_CQ) : NULL;
    queue->asked = asked->attr.max_wr;
    queue->depth = got->max_wr;
    queue->max_sge = got->max_sge;
    queue->unordered = true;
}

static struct ibv_srq *created(struct watch_call *call, struct ibv_srq *handle,
                               const struct ibv_srq_attr *got)
{
    watch_returned(call, watch_error_if_null(handle));
    struct watch_srq *srq = handle ? watch_new(WATCH_SRQ, handle, handle->context) : NULL;

    if (srq) {
        describe(srq, call->create_srq, got);
        WATCH_HOLD(&watch.lock);
        struct watch_cq *cq = srq->queue.cq;

        watch_revive((struct watch_object *)cq);
        if (watch_add(call, &srq->object)) {
            if (cq)
                cq->last_srq = srq;
            /* Tagged receives are posted and completed in a way of their own. */
            if (call->create_srq->srq_type == IBV_SRQT_TM)
                watch_mark_unseen(&srq->object, "ibv_post_srq_ops");
            else if (cq && cq->unseen)
                watch_mark_unseen(&srq->object, cq->unseen);
        }
    }
    watch_after(call);
    return handle;
}

WATCH_EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    WATCH_REAL(ibv_create_srq, NULL);
    struct ibv_srq_init_attr_ex asked = {.srq_context = attr->srq_context,
                                         .attr = attr->attr,
                                         .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                                         .pd = pd};
    struct watch_call call =
        WATCH_CALL(ibv_create_srq, watch_find(pd, WATCH_PD), .create_srq = &asked);

    watch_before(&call);
    return created(&call, real(pd, attr), &attr->attr);
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    uint32_t mask = attr->comp_mask;
    struct ibv_srq_init_attr_ex asked = {
        .srq_context = attr->srq_context,
        .attr = attr->attr,
        .comp_mask = mask,
        .srq_type = mask & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC,
        .pd = mask & IBV_SRQ_INIT_ATTR_PD ? attr->pd : NULL,
        .xrcd = mask & IBV_SRQ_INIT_ATTR_XRCD ? attr->xrcd : NULL,
        .cq = mask & IBV_SRQ_INIT_ATTR_CQ ? attr->cq : NULL,
    };
    struct watch_call call =
        WATCH_CALL(ibv_create_srq, watch_find(context, WATCH_CONTEXT), .create_srq = &asked);

    call.name = "ibv_create_srq_ex";
    watch_before(&call);
    return created(&call, watch_real_ex(context)->create_srq_ex(context, attr), &attr->attr);
}

WATCH_EXPORT int ibv_modify_srq(struct ibv_srq *handle, struct ibv_srq_attr *attr, int mask)
{
    WATCH_REAL(ibv_modify_srq, ENOSYS);
    struct watch_srq *srq = watch_find(handle, WATCH_SRQ);
    struct ibv_srq_attr asked = *attr;
    struct watch_call call = WATCH_CALL(ibv_modify_srq, srq, .modify_srq = {&asked, mask});

    watch_before(&call);
    int result = real(handle, attr, mask);

    watch_returned(&call, watch_error(result));
    if (srq && !result) {
        WATCH_HOLD(&watch.lock);
        if (mask & IBV_SRQ_MAX_WR) {
            srq->queue.asked = asked.max_wr;
            srq->queue.depth = attr->max_wr;
        }
        watch_changed(&srq->object);
    }
    watch_after(&call);
    return result;
}

WATCH_EXPORT int ibv_destroy_srq(struct ibv_srq *handle)
{
    WATCH_REAL(ibv_destroy_srq, ENOSYS);

    return WATCH_DESTROY(ibv_destroy_srq, WATCH_SRQ, handle, real);
}

void watch_srq_operations(struct watch_context *context)
{
    WATCH_REPLACE_EX(context, create_srq_ex, create_srq_ex);
}
