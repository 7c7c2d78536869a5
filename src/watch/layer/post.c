/* ibv_post_send, ibv_post_recv, ibv_post_srq_recv and ibv_bind_mw. */
#include "watch/layer/queue.h"

/* The thread is in ibv_bind_mw, which some drivers carry out with ibv_post_send. */
static WATCH_THREAD_LOCAL bool binding;

/* How many of a list the device took before `*bad`. If that is not in the list, it took none. */
#define ACCEPTED(queue, list, bad)                                                            \
    ({                                                                                        \
        uint32_t count = 0;                                                                   \
        __auto_type each = (list);                                                            \
        for (; (bad) && each && each != *(bad) && count <= watch_queue_limit(queue); count++) \
            each = each->next;                                                                \
        (bad) && each &&each == *(bad) ? count : 0;                                           \
    })

/* The rest of a list that the device took, though the layer had no room for it. */
#define COUNT_MISSED(queue, rest)                                  \
    for (__auto_type each = (rest)->next; each; each = each->next) \
    (queue)->missed_in_call++

static UTIL_INLINE void describe_send(const struct watch_qp *qp, struct watch_request *request,
                                      const struct ibv_send_wr *wr)
{
    switch ((unsigned)wr->opcode) {
    case IBV_WR_LOCAL_INV:
        request->rkey = wr->invalidate_rkey;
        return;
    case IBV_WR_BIND_MW:
        request->rkey = wr->bind_mw.rkey;
        return;
    case IBV_WR_SEND_WITH_INV:
        request->rkey = wr->invalidate_rkey;
        break;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        request->rkey = wr->wr.atomic.rkey;
        request->remote_address = wr->wr.atomic.remote_addr;
        break;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_RDMA_READ:
    case WATCH_WR_ATOMIC_WRITE:
    case WATCH_WR_FLUSH:
        request->rkey = wr->wr.rdma.rkey;
        request->remote_address = wr->wr.rdma.remote_addr;
        break;
    default:
        break;
    }
    if (qp->type == IBV_QPT_UD || qp->is_srd) {
        request->ah = watch_find(wr->wr.ud.ah, WATCH_AH);
        request->rkey = wr->wr.ud.remote_qkey;
    }
    watch_request_set_sges(&qp->send, request, wr->sg_list, (size_t)wr->num_sge);
}

static int post_send(struct ibv_qp *handle, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
    struct watch_qp *qp = watch_find(handle, WATCH_QP);

    if (UTIL_UNLIKELY(!qp || qp->object.inherited || binding))
        return watch_real_ops(handle->context)->post_send(handle, list, bad);
    struct watch_queue *queue = &qp->send;
    unsigned always = qp->signals_all ? IBV_SEND_SIGNALED : 0;
    struct ibv_send_wr *wr = list;

    watch_lock(&queue->post_lock);
    watch_queue_begin(queue);
    for (struct watch_request *request;
         wr && (request = watch_queue_add(queue, wr->wr_id, wr->opcode, wr->send_flags | always));
         wr = wr->next)
        describe_send(qp, request, wr);
    watch_queue_publish(queue, true);
    int result = qp->real_post_send(handle, list, bad);

    if (UTIL_UNLIKELY(wr && !result))
        COUNT_MISSED(queue, wr);
    watch_queue_settle(queue, true, watch_error(result), result ? ACCEPTED(queue, list, bad) : 0);
    watch_unlock(&queue->post_lock);
    return result;
}

/* Returns the first that it has no room for, or NULL. */
static UTIL_INLINE struct ibv_recv_wr *begin_receives(struct watch_queue *queue,
                                                      struct ibv_recv_wr *wr)
{
    watch_lock(&queue->post_lock);
    watch_queue_begin(queue);
    for (struct watch_request *request;
         wr && (request = watch_queue_add(queue, wr->wr_id, WATCH_WR_RECV, IBV_SEND_SIGNALED));
         wr = wr->next)
        watch_request_set_sges(queue, request, wr->sg_list, (size_t)wr->num_sge);
    watch_queue_publish(queue, false);
    return wr;
}

static UTIL_INLINE int end_receives(struct watch_queue *queue, int result, struct ibv_recv_wr *list,
                                    struct ibv_recv_wr *rest, struct ibv_recv_wr **bad)
{
    if (UTIL_UNLIKELY(rest && !result))
        COUNT_MISSED(queue, rest);
    watch_queue_settle(queue, false, watch_error(result), result ? ACCEPTED(queue, list, bad) : 0);
    watch_unlock(&queue->post_lock);
    return result;
}

static int post_recv(struct ibv_qp *handle, struct ibv_recv_wr *list, struct ibv_recv_wr **bad)
{
    struct watch_qp *qp = watch_find(handle, WATCH_QP);

    if (UTIL_UNLIKELY(!qp || qp->object.inherited))
        return watch_real_ops(handle->context)->post_recv(handle, list, bad);
    struct ibv_recv_wr *rest = begin_receives(&qp->receive, list);

    return end_receives(&qp->receive, qp->real_post_recv(handle, list, bad), list, rest, bad);
}

static int post_srq_recv(struct ibv_srq *handle, struct ibv_recv_wr *list, struct ibv_recv_wr **bad)
{
    struct watch_srq *srq = watch_find(handle, WATCH_SRQ);

    if (UTIL_UNLIKELY(!srq || srq->object.inherited))
        return watch_real_ops(handle->context)->post_srq_recv(handle, list, bad);
    struct ibv_recv_wr *rest = begin_receives(&srq->queue, list);

    return end_receives(&srq->queue, srq->real_post(handle, list, bad), list, rest, bad);
}

/* Binding a window of type 1 is a request too. */
static int bind_mw(struct ibv_qp *handle, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct watch_qp *qp = watch_find(handle, WATCH_QP);
    __auto_type real = watch_real_ops(handle->context)->bind_mw;

    if (!qp || qp->object.inherited)
        return real(handle, mw, bind);
    WATCH_HOLD(&qp->send.post_lock);
    watch_queue_begin(&qp->send);
    struct watch_request *request =
        watch_queue_add(&qp->send, bind->wr_id, IBV_WR_BIND_MW,
                        bind->send_flags | (qp->signals_all ? IBV_SEND_SIGNALED : 0));

    if (request)
        request->rkey = ibv_inc_rkey(mw->rkey);
    watch_queue_publish(&qp->send, true);
    binding = true;
    int result = real(handle, mw, bind);

    binding = false;
    watch_queue_settle(&qp->send, true, watch_error(result), 0);
    return result;
}

void watch_post_operations(struct watch_context *context)
{
    WATCH_REPLACE(context, post_send, post_send);
    WATCH_REPLACE(context, post_recv, post_recv);
    WATCH_REPLACE(context, post_srq_recv, post_srq_recv);
    WATCH_REPLACE(context, bind_mw, bind_mw);
}
