/* Posting and polling. The versions that count calls are only for --fault fail=. */
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/verbs/verbs.h"

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    return preload_errno(verbs_post_send(qp, wr, bad));
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return preload_errno(verbs_post_recv(qp, wr, bad));
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return preload_errno(verbs_post_srq_recv(srq, wr, bad));
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return preload_errno(verbs_req_notify_cq(cq, solicited_only));
}

static int counted_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    int error = PRELOAD_FAULT(qp->context, ibv_post_send);

    if (error && bad)
        *bad = wr;
    return preload_errno(error) ?: post_send(qp, wr, bad);
}

static int counted_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    int error = PRELOAD_FAULT(qp->context, ibv_post_recv);

    if (error && bad)
        *bad = wr;
    return preload_errno(error) ?: post_recv(qp, wr, bad);
}

static int counted_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr,
                                 struct ibv_recv_wr **bad)
{
    int error = PRELOAD_FAULT(srq->context, ibv_post_srq_recv);

    if (error && bad)
        *bad = wr;
    return preload_errno(error) ?: post_srq_recv(srq, wr, bad);
}

static int counted_req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_req_notify_cq))
               ?: req_notify_cq(cq, solicited_only);
}

static int counted_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
    return -preload_errno(PRELOAD_FAULT(cq->context, ibv_poll_cq)) ?: verbs_poll_cq(cq, count, wc);
}

void preload_data_operations(struct verbs_context *context)
{
    struct ibv_context_ops *ops = &context->context.ops;
    bool count = verbs_device(&context->context)->faults.fails_calls;

    ops->post_send = count ? counted_post_send : post_send;
    ops->post_recv = count ? counted_post_recv : post_recv;
    ops->post_srq_recv = count ? counted_post_srq_recv : post_srq_recv;
    ops->req_notify_cq = count ? counted_req_notify_cq : req_notify_cq;
    ops->poll_cq = count ? counted_poll_cq : verbs_poll_cq;
}

static int counted_wr_complete(struct ibv_qp_ex *qp)
{
    int error = PRELOAD_FAULT(qp->qp_base.context, ibv_post_send);

    if (error)
        qp->wr_abort(qp);
    return preload_errno(error) ?: verbs_wr_complete(qp);
}

static int counted_start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_poll_cq)) ?: verbs_start_poll(cq, attr);
}

void preload_count_batches(struct ibv_qp *qp)
{
    struct ibv_qp_ex *extended =
        verbs_device(qp->context)->faults.fails_calls ? verbs_qp_to_qp_ex(qp) : NULL;

    if (extended)
        extended->wr_complete = counted_wr_complete;
}

void preload_count_polls(struct ibv_cq_ex *cq)
{
    if (verbs_device(cq->context)->faults.fails_calls)
        cq->start_poll = counted_start_poll;
}
