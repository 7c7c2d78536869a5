/* Polling, in both forms. With observers, one thread at a time polls a CQ. */
#include "watch/layer/queue.h"

static inline void count(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

static UTIL_INLINE void polled(struct watch_cq *cq, int wanted, int got)
{
    count(&cq->polls, 1);
    if (got > 0)
        count(&cq->completions, (uint64_t)got);
    watch_snapshot_polled(cq);
    if (UTIL_UNLIKELY(atomic_load_explicit(&cq->may_be_stale, memory_order_relaxed) ||
                      atomic_load_explicit(&cq->has_guesses, memory_order_relaxed)) &&
        got >= 0 && got < wanted)
        watch_drained(cq);
    WATCH_TELL(polled, cq, wanted, got);
}

/* The time is for a send's latency, for a failure, and for the timeline. */
static UTIL_INLINE bool needs_time(const struct ibv_wc *wc)
{
    return wc->status || !watch_is_receive(wc->opcode) || watch_journal_has_timeline();
}

static UTIL_INLINE void complete_all(struct watch_cq *cq, const struct ibv_wc *wc, int got)
{
    uint64_t now = 0;

    for (int i = 0; i < got; i++) {
        if (!now && needs_time(&wc[i]))
            now = watch_now(true);
        watch_complete(cq, &wc[i], now);
    }
}

static UTIL_OUT_OF_LINE int poll_observed(struct watch_cq *cq, int wanted, struct ibv_wc *wc)
{
    WATCH_HOLD(&cq->lock);
    int got =
        cq->held ? watch_held_poll(cq, wanted, wc) : cq->real_poll(cq->object.handle, wanted, wc);

    if (got > 0)
        complete_all(cq, wc, got);
    polled(cq, wanted, got);
    return got;
}

static int poll_cq(struct ibv_cq *handle, int wanted, struct ibv_wc *wc)
{
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    if (UTIL_UNLIKELY(!cq || cq->object.inherited))
        return watch_real_ops(handle->context)->poll_cq(handle, wanted, wc);
    if (UTIL_UNLIKELY(watch.observed))
        return poll_observed(cq, wanted, wc);
    int got = cq->real_poll(handle, wanted, wc);

    if (got > 0)
        complete_all(cq, wc, got);
    polled(cq, wanted, got);
    return got;
}

void watch_poll_operations(struct watch_context *context)
{
    WATCH_REPLACE(context, poll_cq, poll_cq);
}

/* Reads only what is defined for the completion. */
static int advanced(struct watch_cq *cq, struct ibv_cq_ex *handle, int result)
{
    if (!result) {
        struct ibv_wc wc = {.wr_id = handle->wr_id, .status = handle->status};

        wc.qp_num = handle->read_qp_num ? handle->read_qp_num(handle) : 0;
        if (wc.status)
            wc.vendor_err = handle->read_vendor_err ? handle->read_vendor_err(handle) : 0;
        else
            wc.opcode = handle->read_opcode(handle);
        bool receive = watch_is_receive(wc.opcode);

        if ((receive || wc.opcode == IBV_WC_RDMA_READ) && handle->read_byte_len)
            wc.byte_len = handle->read_byte_len(handle);
        if (receive && handle->read_wc_flags)
            wc.wc_flags = handle->read_wc_flags(handle);
        complete_all(cq, &wc, 1);
    }
    polled(cq, 1, result == ENOENT ? 0 : result ? -1 : 1);
    return result;
}

static int start_poll(struct ibv_cq_ex *handle, struct ibv_poll_cq_attr *attr)
{
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    if (UTIL_UNLIKELY(cq->object.inherited))
        return cq->real_ex.start_poll(handle, attr);
    if (UTIL_LIKELY(!watch.observed))
        return advanced(cq, handle, cq->real_ex.start_poll(handle, attr));
    watch_lock(&cq->lock);
    int result = cq->held ? watch_held_start(cq, attr) : cq->real_ex.start_poll(handle, attr);

    if (advanced(cq, handle, result))
        watch_unlock(&cq->lock);
    return result;
}

static int next_poll(struct ibv_cq_ex *handle)
{
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    if (UTIL_UNLIKELY(cq->object.inherited))
        return cq->real_ex.next_poll(handle);
    return advanced(cq, handle, cq->held ? watch_held_next(cq) : cq->real_ex.next_poll(handle));
}

static void end_poll(struct ibv_cq_ex *handle)
{
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);

    if (cq->held && !cq->object.inherited)
        watch_held_end(cq);
    else
        cq->real_ex.end_poll(handle);
    /* Some programs end a poll that did not start. */
    if (watch_holds(&cq->lock))
        watch_unlock(&cq->lock);
}

void watch_wrap_polling(struct watch_cq *cq)
{
    struct ibv_cq_ex *handle = cq->object.handle;

    cq->real_ex.start_poll = handle->start_poll;
    cq->real_ex.next_poll = handle->next_poll;
    cq->real_ex.end_poll = handle->end_poll;
    if (!handle->start_poll)
        return;
    handle->start_poll = start_poll;
    handle->next_poll = next_poll;
    if (watch.observed) {
        handle->end_poll = end_poll;
        watch_wrap_readers(cq);
    }
}
