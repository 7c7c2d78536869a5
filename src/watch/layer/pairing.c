/*
 * Finds the request of each completion. Threads that poll one CQ may come here out of order, and a
 * QP may be destroyed meanwhile: so a queue is checked once its lock is held.
 */
#include "common/util/sys.h"
#include "watch/layer/queue.h"

/* Whether the CQ can still hold a completion of an earlier QP of that number, or from before a
 * reset. */
static bool may_be_stale(const struct watch_queue *queue)
{
    return queue->cq && (int32_t)(queue->stale_until - queue->cq->drains) > 0;
}

static bool serves(const struct watch_queue *queue, const struct watch_completion *by)
{
    return queue->open && queue->cq == by->cq && queue->qp->number == by->wc->qp_num;
}

/* The oldest request with the wr_id and all of the flags. A stale completion gets only one try. */
static UTIL_INLINE struct watch_request *search(struct watch_queue *queue, uint64_t wr_id,
                                                unsigned flags)
{
    if (queue->buckets)
        return watch_queue_look_up(queue, wr_id);
    watch_for_each_request (request, queue) {
        if (request->wr_id == wr_id && (request->flags & flags) == flags)
            return request;
        if (request->flags & IBV_SEND_SIGNALED && !queue->unordered && may_be_stale(queue))
            break;
    }
    return NULL;
}

/* Only a message can find no receive, and a plain Send names no memory of the peer's. */
static bool can_fail_with(const struct watch_request *request, enum ibv_wc_status status)
{
    if (status == IBV_WC_RNR_RETRY_EXC_ERR)
        return snapshot_needs_receive(request->opcode);
    return status != IBV_WC_REM_ACCESS_ERR ||
           (request->opcode != IBV_WR_SEND && request->opcode != IBV_WR_SEND_WITH_IMM);
}

/* A request that fails has a completion, signalled or not. It is none behind a signalled one. */
static UTIL_COLD struct watch_request *search_failed(struct watch_queue *queue,
                                                     struct watch_completion *by)
{
    struct watch_request *oldest = search(queue, by->wc->wr_id, 0), *found = NULL;

    for (struct watch_request *each = oldest; each && each != queue->free;
         each = watch_next_request(each)) {
        if (each->wr_id == by->wc->wr_id && can_fail_with(each, by->wc->status)) {
            by->in_doubt = found;
            found = found ?: each;
        }
        /* After the first failure, each request is flushed in its turn. */
        if (each->flags & IBV_SEND_SIGNALED || by->in_doubt || by->qp->failed)
            break;
    }
    return found ?: oldest;
}

/* Ends a send, and the unsignalled ones before it. Signalled ones there are another thread's. */
static UTIL_INLINE void end_send(struct watch_queue *queue, struct watch_request *request,
                                 const struct watch_completion *by)
{
    struct watch_request *each = atomic_load_explicit(&queue->oldest, memory_order_relaxed), *next;

    for (; each != request && !queue->unordered; each = next) {
        next = watch_next_request(each);
        if (!(each->flags & IBV_SEND_SIGNALED))
            watch_queue_end(queue, true, each, WATCH_END_IMPLIED, by);
    }
    watch_queue_end(queue, true, request, WATCH_END_COMPLETED, by);
}

/* With the lock of the QP's receive queue. */
static UTIL_INLINE void count_receive(const struct watch_completion *by, uint64_t posted,
                                      uint64_t length, uint32_t left)
{
    watch_counters_received(by->qp, by->wc);
    watch_snapshot_received(by->qp);
    watch_journal_received(by, posted, length, left);
}

static UTIL_INLINE struct watch_queue *complete_send(struct watch_completion *by)
{
    struct watch_queue *queue = &by->qp->send;
    WATCH_HOLD(&queue->lock);
    bool failed = by->wc->status != IBV_WC_SUCCESS;

    if (UTIL_UNLIKELY(!serves(queue, by))) {
        by->qp = NULL;
        return NULL;
    }
    struct watch_request *request = UTIL_UNLIKELY(failed)
                                        ? search_failed(queue, by)
                                        : search(queue, by->wc->wr_id, IBV_SEND_SIGNALED);

    if (UTIL_UNLIKELY(failed)) {
        watch_counters_failed(by->qp, by->wc);
        watch_snapshot_failed(by, request, false);
    }
    if (UTIL_UNLIKELY(!request)) {
        if (failed)
            watch_journal_sent(
                by->qp, &(struct watch_request){.wr_id = by->wc->wr_id, .opcode = IBV_WR_DRIVER1},
                WATCH_END_COMPLETED, by, watch_outstanding(queue));
        return NULL;
    }
    end_send(queue, request, by);
    if (UTIL_UNLIKELY(by->in_doubt)) {
        queue->guessed = true;
        by->cq->has_guesses = true;
    }
    return queue;
}

static UTIL_INLINE struct watch_queue *complete_receive(struct watch_completion *by)
{
    struct watch_queue *queue = &by->qp->receive;
    WATCH_HOLD(&queue->lock);

    if (UTIL_UNLIKELY(!serves(queue, by))) {
        by->qp = NULL;
        return NULL;
    }
    if (UTIL_UNLIKELY(may_be_stale(queue)) && !by->wc->status && by->qp->state < IBV_QPS_RTR &&
        !by->qp->object.context->device->is_iwarp)
        return NULL;
    struct watch_request *request = search(queue, by->wc->wr_id, 0);

    if (UTIL_UNLIKELY(!request && may_be_stale(queue)))
        return NULL;
    if (UTIL_UNLIKELY(by->wc->status))
        watch_snapshot_failed(by, request, true);
    count_receive(by, request ? request->posted : 0, request ? request->length : 0,
                  watch_outstanding(queue) - !!request);
    if (UTIL_UNLIKELY(!request))
        return NULL;
    watch_queue_end(queue, false, request, WATCH_END_COMPLETED, by);
    return queue;
}

/* What an SRQ's request was, for the QP that took it. */
struct taken {
    uint64_t posted, length;
    uint32_t left;
};

static struct watch_queue *take_shared(struct watch_srq *srq, const struct watch_completion *by,
                                       struct taken *taken)
{
    struct watch_queue *queue = &srq->queue;
    WATCH_HOLD(&queue->lock);
    bool ours = queue->open && srq->object.context == by->cq->object.context &&
                (!queue->cq || queue->cq == by->cq);
    struct watch_request *request = ours ? search(queue, by->wc->wr_id, 0) : NULL;

    if (!request)
        return NULL;
    *taken = (struct taken){request->posted, request->length, watch_outstanding(queue) - 1};
    watch_queue_end(queue, false, request, WATCH_END_COMPLETED, by);
    return queue;
}

/* On XRC the sender chooses the SRQ, and a completion does not name it. */
static struct watch_queue *take_from_any(const struct watch_completion *by, struct taken *taken)
{
    struct watch_srq *likely = by->cq->last_srq;
    struct watch_queue *queue = likely ? take_shared(likely, by, taken) : NULL;

    if (queue || !likely)
        return queue;
    WATCH_HOLD(&watch.lock);
    watch_for_each (srq, WATCH_SRQ, struct watch_srq) {
        if (srq->queue.cq == by->cq && (queue = take_shared(srq, by, taken))) {
            by->cq->last_srq = srq;
            break;
        }
    }
    return queue;
}

static UTIL_OUT_OF_LINE struct watch_queue *complete_shared(struct watch_completion *by)
{
    struct watch_qp *qp = by->qp;
    struct watch_srq *srq = qp && qp->receive.cq == by->cq ? qp->srq : NULL;
    struct taken taken = {0};

    if (qp && !srq && qp->type != IBV_QPT_XRC_RECV)
        qp = by->qp = NULL;
    struct watch_queue *queue = srq ? take_shared(srq, by, &taken) : take_from_any(by, &taken);

    if (!qp)
        return queue;
    WATCH_HOLD(&qp->receive.lock);
    if (!qp->receive.open || qp->number != by->wc->qp_num) {
        by->qp = NULL;
        return queue;
    }
    if (by->wc->status)
        watch_snapshot_failed(by, NULL, true);
    count_receive(by, taken.posted, taken.length, taken.left);
    return queue;
}

static UTIL_INLINE struct watch_queue *complete_in(struct watch_completion *by, bool receive)
{
    struct watch_qp *qp = by->qp;

    if (!receive)
        return qp ? complete_send(by) : NULL;
    return qp && qp->receive.cq == by->cq && !qp->srq ? complete_receive(by) : complete_shared(by);
}

static bool has_request(struct watch_queue *queue, uint64_t wr_id)
{
    WATCH_HOLD(&queue->lock);
    bool as_oldest = queue->kind == WATCH_RECEIVE_QUEUE && !queue->unordered;

    if (!queue->open || queue->oldest == queue->free)
        return false;
    return as_oldest ? queue->oldest->wr_id == wr_id : search(queue, wr_id, 0) != NULL;
}

/* A failed completion has no opcode, and one CQ may serve both queues. */
static bool failure_is_of_receive(struct watch_qp *qp, const struct watch_completion *by)
{
    const struct ibv_wc *wc = by->wc;
    struct watch_srq *srq = qp->srq;

    if (qp->send.cq != by->cq || qp->receive.cq != by->cq)
        return qp->send.cq != by->cq;
    switch (wc->status) {
    case IBV_WC_MW_BIND_ERR:
    case IBV_WC_BAD_RESP_ERR:
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RNR_RETRY_EXC_ERR:
        return false;
    default:
        break;
    }
    bool received = has_request(srq ? &srq->queue : &qp->receive, wc->wr_id);

    if (!received || !has_request(&qp->send, wc->wr_id))
        return received;
    /* Both have the wr_id. Every receive of a QP is flushed, while an SRQ keeps its own. */
    if (wc->status == IBV_WC_WR_FLUSH_ERR)
        return !srq;
    return wc->status == IBV_WC_LOC_LEN_ERR || wc->status == IBV_WC_LOC_ACCESS_ERR;
}

/* A QP that works cannot have failed a request, so the completion is from its earlier life. */
static bool failure_is_stale(struct watch_qp *qp, uint64_t serial)
{
    struct ibv_qp_attr attr;

    return !qp->failed && !qp->is_srd && (may_be_stale(&qp->send) || may_be_stale(&qp->receive)) &&
           watch_query_qp(qp, serial, &attr, IBV_QP_STATE) && attr.qp_state != IBV_QPS_ERR &&
           attr.qp_state != IBV_QPS_SQE;
}

static void note_failure(struct watch_qp *qp, uint64_t serial, const struct ibv_wc *wc,
                         bool receive)
{
    /* An unreliable QP whose send fails goes on receiving. */
    bool sends_only = !receive && (qp->type == IBV_QPT_UD || qp->type == IBV_QPT_UC) &&
                      (wc->status != IBV_WC_WR_FLUSH_ERR || qp->state == IBV_QPS_SQE);
    enum ibv_qp_state state = sends_only && qp->state != IBV_QPS_ERR ? IBV_QPS_SQE : IBV_QPS_ERR;

    if (qp->is_srd || (qp->failed && qp->state == state))
        return;
    WATCH_HOLD(&watch.lock);
    if (!serial || qp->object.serial != serial)
        return;
    qp->failed = true;
    qp->state = state;
    watch_changed(&qp->object);
}

static UTIL_COLD struct watch_queue *complete_failed(struct watch_completion *by)
{
    UTIL_KEEP_ERRNO;
    uint64_t serial = by->qp ? by->qp->object.serial : 0;

    if (by->qp && failure_is_stale(by->qp, serial))
        by->qp = NULL;
    bool receive = !by->qp || failure_is_of_receive(by->qp, by);
    struct watch_queue *queue = complete_in(by, receive);

    if (by->qp)
        note_failure(by->qp, serial, by->wc, receive);
    return queue;
}

/* Whether it is no fault of the layer's that the completion has no request. */
static bool is_expected_alone(const struct watch_completion *by)
{
    const struct watch_qp *qp = by->qp;

    if (!qp)
        return by->cq->may_be_stale || watch.unseen;
    return qp->failed || qp->send.blind || qp->receive.blind || (qp->srq && qp->srq->queue.blind) ||
           may_be_stale(&qp->send) || may_be_stale(&qp->receive);
}

void watch_complete(struct watch_cq *cq, const struct ibv_wc *wc, uint64_t now)
{
    struct watch_completion by = {.cq = cq,
                                  .qp = watch_find_qp(cq->object.context->device, wc->qp_num),
                                  .wc = wc,
                                  .time = now};
    struct watch_queue *queue = UTIL_LIKELY(wc->status == IBV_WC_SUCCESS)
                                    ? complete_in(&by, watch_is_receive(wc->opcode))
                                    : complete_failed(&by);

    if (UTIL_UNLIKELY(!queue) && !is_expected_alone(&by))
        watch_count_lost(&watch.unpaired_completions, 1);
    WATCH_TELL(completed, &by, queue);
}

/*
 * Of unsignalled sends with one wr_id, the oldest was taken for the one that failed. If it was a
 * later one, fewer were flushed than seem outstanding.
 */
static void settle_guesses(const struct watch_cq *cq)
{
    WATCH_HOLD(&watch.lock);

    watch_for_each (qp, WATCH_QP, struct watch_qp)
        if (qp->send.cq == cq && qp->send.guessed)
            watch_queue_end_all(&qp->send, WATCH_END_FLUSHED);
}

void watch_drained(struct watch_cq *cq)
{
    if (atomic_exchange(&cq->may_be_stale, false))
        cq->drains++;
    if (atomic_exchange(&cq->has_guesses, false))
        settle_guesses(cq);
}
