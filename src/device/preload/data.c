/*
 * Posting and polling. The versions that count calls are in place only while a fail= is, or under
 * the watch layer, which keeps the functions that it first finds.
 */
#include "common/util/interpose.h"
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/verbs/objects.h"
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
    int error = PRELOAD_QP_FAULT(qp, ibv_post_send);

    if (error && bad)
        *bad = wr;
    return preload_errno(error) ?: post_send(qp, wr, bad);
}

static int counted_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    int error = PRELOAD_QP_FAULT(qp, ibv_post_recv);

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

static int counted_wr_complete(struct ibv_qp_ex *qp)
{
    int error = PRELOAD_QP_FAULT(&qp->qp_base, ibv_post_send);

    if (error)
        qp->wr_abort(qp);
    return preload_errno(error) ?: verbs_wr_complete(qp);
}

static int counted_start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_poll_cq)) ?: verbs_start_poll(cq, attr);
}

/*
 * Puts the plain or the counting version of a function in its place, from which other threads are
 * calling it. What a layer above us has put there stays.
 */
#define CHOOSE(context, place, plain, counting)                                           \
    do {                                                                                  \
        bool count = verbena_layer_is_asking || verbs_fails_calls(verbs_device(context)); \
        __typeof__(place) old = count ? (plain) : (counting);                             \
        __atomic_compare_exchange_n(&(place), &old, count ? (counting) : (plain), false,  \
                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED);                  \
    } while (0)

static void choose_for_context(struct ibv_context *context)
{
    struct ibv_context_ops *ops = &context->ops;

    CHOOSE(context, ops->post_send, post_send, counted_post_send);
    CHOOSE(context, ops->post_recv, post_recv, counted_post_recv);
    CHOOSE(context, ops->post_srq_recv, post_srq_recv, counted_post_srq_recv);
    CHOOSE(context, ops->req_notify_cq, req_notify_cq, counted_req_notify_cq);
    CHOOSE(context, ops->poll_cq, verbs_poll_cq, counted_poll_cq);
}

static void choose_for_qp(struct ibv_qp *qp)
{
    struct ibv_qp_ex *extended = verbs_qp(qp)->extended ? &verbs_qp(qp)->ex : NULL;

    if (extended)
        CHOOSE(qp->context, extended->wr_complete, verbs_wr_complete, counted_wr_complete);
}

static void choose_for_cq(struct ibv_cq_ex *cq)
{
    CHOOSE(cq->context, cq->start_poll, verbs_start_poll, counted_start_poll);
}

void preload_count_data_calls(struct verbs_device *device)
{
    verbs_visit(device, choose_for_context, choose_for_qp, choose_for_cq);
}

/* These take the lock, so that a new object cannot miss a fault that is injected meanwhile. */

void preload_data_operations(struct verbs_context *context)
{
    struct ibv_context_ops *ops = &context->context.ops;
    struct engine *engine = verbs_device(&context->context)->engine;

    engine_enter(engine);
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->req_notify_cq = req_notify_cq;
    ops->poll_cq = verbs_poll_cq;
    choose_for_context(&context->context);
    engine_leave(engine);
}

void preload_count_batches(struct ibv_qp *qp)
{
    engine_enter(verbs_device(qp->context)->engine);
    choose_for_qp(qp);
    engine_leave(verbs_device(qp->context)->engine);
}

void preload_count_polls(struct ibv_cq_ex *cq)
{
    engine_enter(verbs_device(cq->context)->engine);
    choose_for_cq(cq);
    engine_leave(verbs_device(cq->context)->engine);
}
