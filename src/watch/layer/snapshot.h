/*
 * The layer's only calls to the snapshot, which `why` reads. Verbena's device keeps a fuller one of
 * its own, so above it no object has a block.
 */
#pragma once

#include "common/snapshot/snapshot.h"
#include "watch/layer/internal.h"

#pragma GCC visibility push(hidden)

/* With watch.lock. */
void watch_snapshot_add(struct watch_object *object);
void watch_snapshot_update(struct watch_object *object);
void watch_snapshot_remove(struct watch_object *object);
void watch_snapshot_port(struct watch_device *device, unsigned number);
void watch_snapshot_event(const struct watch_qp *qp, enum ibv_event_type event);
void watch_snapshot_forget(void);

/* For a channel of either kind, or a context. The second takes NULL too. */
void watch_snapshot_wait(const struct watch_object *object, bool begins);
void watch_snapshot_read(const struct watch_object *object);

/* After a change of its arming or its counts of events. */
void watch_snapshot_events(const struct watch_cq *cq);

/* With the queue's lock. `request` may be NULL. */
void watch_snapshot_failed(const struct watch_completion *by, const struct watch_request *request,
                           bool receive) UTIL_COLD;
void watch_snapshot_refused(const struct watch_queue *queue, int error);

#pragma GCC visibility pop

static UTIL_INLINE struct snapshot_rq *watch_snapshot_rq(const struct watch_queue *queue)
{
    if (queue->srq)
        return queue->srq->object.snapshot
                   ? &((struct snapshot_srq *)queue->srq->object.snapshot)->rq
                   : NULL;
    return queue->qp->object.snapshot ? &((struct snapshot_qp *)queue->qp->object.snapshot)->rq
                                      : NULL;
}

/* Only once it is accepted: in a full queue it would take the place of the oldest. */
static UTIL_INLINE void watch_snapshot_request(const struct watch_qp *qp,
                                               const struct watch_request *request)
{
    struct snapshot_qp *block = qp->object.snapshot;

    if (!block)
        return;
    block->requests[request->sequence & block->mask] = (struct snapshot_request){
        .wr_id = request->wr_id,
        .opcode = request->opcode,
        .flags = request->flags,
        .length = (uint32_t)request->length,
        .time = request->posted,
    };
    block->sq.messages += snapshot_needs_receive(request->opcode);
}

/* Until then another thread may have moved `freed` or `done` past it. */
static UTIL_INLINE void watch_snapshot_posted(const struct watch_queue *queue, bool sends)
{
    uint32_t posted = (uint32_t)atomic_load_explicit(&queue->posted, memory_order_relaxed);

    if (sends && queue->qp->object.snapshot)
        ((struct snapshot_qp *)queue->qp->object.snapshot)->sq.posted = posted;
    else if (!sends && watch_snapshot_rq(queue))
        watch_snapshot_rq(queue)->posted = posted - queue->ended_at_reset;
}

static UTIL_INLINE void watch_snapshot_ended(const struct watch_queue *queue, bool sends,
                                             uint64_t ended)
{
    if (sends && queue->qp->object.snapshot)
        ((struct snapshot_qp *)queue->qp->object.snapshot)->sq.freed = (uint32_t)ended;
    else if (!sends && watch_snapshot_rq(queue))
        watch_snapshot_rq(queue)->done = (uint32_t)ended - queue->ended_at_reset;
}

static UTIL_INLINE void watch_snapshot_received(const struct watch_qp *qp)
{
    if (qp->srq && qp->object.snapshot)
        ((struct snapshot_qp *)qp->object.snapshot)->rq.done++;
}

static UTIL_INLINE void watch_snapshot_polled(const struct watch_cq *cq)
{
    struct snapshot_cq *block = cq->object.snapshot;

    /* Threads that poll one CQ at once may lose a count. Readers only look for a change. */
    if (block) {
        __atomic_store_n(&block->polls,
                         (uint32_t)atomic_load_explicit(&cq->polls, memory_order_relaxed),
                         __ATOMIC_RELAXED);
        __atomic_store_n(&block->taken,
                         (uint32_t)atomic_load_explicit(&cq->completions, memory_order_relaxed),
                         __ATOMIC_RELAXED);
    }
}
