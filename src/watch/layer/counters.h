/* The layer's only calls to the counters, which stat, top and export read. */
#pragma once

#include "common/counters/traced.h"
#include "watch/layer/internal.h"

#pragma GCC visibility push(hidden)

/* With watch.lock. */
void watch_counters_add(struct watch_object *object);
void watch_counters_update(struct watch_object *object);
void watch_counters_remove(struct watch_object *object);
void watch_counters_forget(void);

void watch_counters_datagram(const struct watch_qp *qp, const struct watch_request *request,
                             enum counters_operation operation);

#pragma GCC visibility pop

/* A QP that is followed has a slot unless memory ran out. */

static UTIL_INLINE void watch_counters_posted(const struct watch_qp *qp,
                                              const struct watch_request *request)
{
    struct counters_qp *slot = qp->object.counters;

    if (UTIL_UNLIKELY(!slot))
        return;
    switch (request->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_TSO:
        counters_posted(slot, COUNTERS_SEND, request->length);
        if (request->ah)
            watch_counters_datagram(qp, request, COUNTERS_SEND);
        break;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case WATCH_WR_ATOMIC_WRITE:
        counters_posted(slot, COUNTERS_WRITE, request->length);
        if (UTIL_UNLIKELY(request->ah))
            watch_counters_datagram(qp, request, COUNTERS_WRITE);
        break;
    case IBV_WR_RDMA_READ:
        counters_posted(slot, COUNTERS_READ, 0);
        break;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        counters_posted(slot, COUNTERS_ATOMIC, 0);
        break;
    default:
        break;
    }
}

static UTIL_INLINE void watch_counters_sent(const struct watch_qp *qp,
                                            const struct watch_request *request, enum watch_end end,
                                            const struct watch_completion *by)
{
    struct counters_qp *slot = qp->object.counters;

    if (!slot || !by || (end == WATCH_END_COMPLETED && by->wc->status))
        return;
    if (request->opcode == IBV_WR_RDMA_READ) {
        counters_read_completed(slot, request->length);
        if (UTIL_UNLIKELY(request->ah))
            watch_counters_datagram(qp, request, COUNTERS_READ);
    }
    if (end == WATCH_END_COMPLETED)
        counters_latency(slot, by->time - UTIL_MIN(request->posted, by->time));
}

static inline void watch_counters_failed(const struct watch_qp *qp, const struct ibv_wc *wc)
{
    if (qp->object.counters)
        counters_failed(qp->object.counters, wc->status);
}

static UTIL_INLINE void watch_counters_received(const struct watch_qp *qp, const struct ibv_wc *wc)
{
    uint32_t header = qp->type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0;

    if (UTIL_UNLIKELY(wc->status))
        watch_counters_failed(qp, wc);
    else if (qp->object.counters)
        counters_received(qp->object.counters, wc->byte_len - UTIL_MIN(header, wc->byte_len));
}
