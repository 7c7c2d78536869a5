/*
 * The part of journal.h that runs for each request. For one QP, each of journal_posted,
 * journal_sent and journal_received has one caller at a time; different ones may run at once.
 */
#pragma once

#include "watch/journal/journal.h"

/* Not for callers. */
void journal_request_failed(struct journal_qp *qp, bool receive,
                            const struct journal_request *request, uint32_t outstanding) UTIL_COLD;
void journal_timeline_add(struct journal_qp *qp, bool receive,
                          const struct journal_request *request);

/* The collector samples some counts while they rise. */
static inline void journal_count(struct journal_traffic *traffic, uint64_t *sizes, uint32_t length)
{
    traffic->count++;
    __atomic_store_n(&traffic->bytes, traffic->bytes + length, __ATOMIC_RELAXED);
    traffic->least_inverted = UTIL_MAX(traffic->least_inverted, ~length);
    traffic->most = UTIL_MAX(traffic->most, length);
    sizes[journal_size_bucket(length)]++;
}

/* Only copies are passed on, so that the caller's request need not be put together in memory. */
static UTIL_INLINE void journal_end(struct journal_qp *qp, struct journal_endings *endings,
                                    bool receive, const struct journal_request *request,
                                    uint32_t outstanding)
{
    endings->count += request->status != JOURNAL_UNFINISHED;
    if (UTIL_UNLIKELY(request->status == IBV_WC_WR_FLUSH_ERR)) {
        struct journal_request flushed = *request;

        journal_request_failed(qp, receive, &flushed, outstanding);
        return;
    }
    struct journal_request *kept = &endings->recent[endings->recent_count++ % JOURNAL_RECENT];

    *kept = *request;
    if (UTIL_UNLIKELY(request->status && request->status != JOURNAL_UNFINISHED))
        journal_request_failed(qp, receive, kept, outstanding);
    if (qp->timeline[receive].wanted)
        journal_timeline_add(qp, receive, kept);
}

/* The send queue has accepted a request of an enum ibv_wr_opcode, and with it holds `depth`. */
static inline void journal_posted(struct journal_qp *qp, unsigned opcode, uint32_t length,
                                  uint32_t depth)
{
    struct journal_statistics *statistics = qp->statistics;
    enum journal_operation operation = journal_send_operation(opcode);

    if (!statistics)
        return;
    journal_count(&statistics->posted.traffic[operation], statistics->posted.sizes,
                  operation == JOURNAL_OTHER ? 0 : length);
    statistics->posted.depth_sum += depth;
    statistics->posted.depth_most = UTIL_MAX(statistics->posted.depth_most, depth);
}

/* A request, signalled or not, has left the send queue, and `outstanding` are behind it. */
static UTIL_INLINE void journal_sent(struct journal_qp *qp, const struct journal_request *request,
                                     uint32_t outstanding)
{
    struct journal_statistics *statistics = qp->statistics;

    if (!statistics)
        return;
    if (request->flags & IBV_SEND_SIGNALED && request->posted && !request->status) {
        __auto_type operation =
            &statistics->sent.operations[journal_send_operation(request->opcode)];
        uint64_t latency = request->completed - UTIL_MIN(request->posted, request->completed);

        operation->timed++;
        operation->latency_sum += latency;
        operation->latency_most = UTIL_MAX(operation->latency_most, latency);
        statistics->sent.latencies[journal_latency_bucket(latency)]++;
    }
    journal_end(qp, &statistics->sent.endings, false, request, outstanding);
}

/* A receive has completed on the QP, and its queue or SRQ still has `outstanding`. */
static UTIL_INLINE void
journal_received(struct journal_qp *qp, const struct journal_request *request, uint32_t outstanding)
{
    struct journal_statistics *statistics = qp->statistics;

    if (!statistics || request->status == JOURNAL_UNFINISHED)
        return;
    if (!request->status) {
        unsigned index = journal_receive_operation(request->opcode) - JOURNAL_RECEIVE;
        uint32_t header = UTIL_MIN(request->length, qp->receive_header);

        journal_count(&statistics->received.traffic[index], statistics->received.sizes,
                      request->length - header);
        statistics->received.left_least_inverted =
            UTIL_MAX(statistics->received.left_least_inverted, ~(uint64_t)outstanding);
    }
    journal_end(qp, &statistics->received.endings, true, request, outstanding);
}
