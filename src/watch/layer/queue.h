/*
 * The outstanding requests of a queue. A post, with post_lock, goes: watch_queue_add for each
 * request, watch_queue_publish, the real call, watch_queue_settle. The requests are outstanding
 * before the real call, since another thread can poll their completions before it returns.
 *
 * `sends` says whether it is a send queue, so that the compiler can leave out the other kind's
 * part.
 */
#pragma once

#include "watch/layer/clock.h"
#include "watch/layer/counters.h"
#include "watch/layer/journal.h"
#include "watch/layer/snapshot.h"

#pragma GCC visibility push(hidden)

/* Call it once `kind`, `depth` and `max_sge` are set. */
void watch_queue_open(struct watch_queue *queue);

/* These two take the queue's lock. */
void watch_queue_end_all(struct watch_queue *queue, enum watch_end end);
void watch_queue_close(struct watch_queue *queue);

/* For the functions below. */
struct watch_request *watch_queue_grow(struct watch_queue *queue) UTIL_COLD;
void watch_queue_publish_locked(struct watch_queue *queue);
void watch_queue_take_back(struct watch_queue *queue, int error, uint32_t accepted) UTIL_COLD;
void watch_queue_trim(struct watch_queue *queue) UTIL_COLD;
void watch_queue_unlink(struct watch_queue *queue, struct watch_request *request);

/* With the lock: an SRQ's oldest request that has the wr_id, or NULL. */
struct watch_request *watch_queue_look_up(struct watch_queue *queue, uint64_t wr_id);

#pragma GCC visibility pop

/*
 * Some devices free a slot when its request is done, not when the completion is polled. So a queue
 * can have more outstanding than its depth, by what its CQs hold.
 */
static inline uint32_t watch_queue_limit(const struct watch_queue *queue)
{
    return 2 * queue->depth + 64 + (queue->cq ? queue->cq->size : queue->slack);
}

static inline struct watch_request *watch_queue_after(const struct watch_request *request)
{
    return UTIL_CONTAINER(__atomic_load_n(&request->node.next, __ATOMIC_ACQUIRE),
                          struct watch_request, node);
}

static inline void watch_queue_begin(struct watch_queue *queue)
{
    queue->first_in_call = queue->last_in_call = NULL;
    queue->in_call = queue->missed_in_call = 0;
    queue->flags_in_call = 0;
}

/* The call's next request, with no data yet; or NULL if it cannot be followed. */
static UTIL_INLINE struct watch_request *watch_queue_add(struct watch_queue *queue, uint64_t wr_id,
                                                         unsigned opcode, unsigned flags)
{
    struct watch_request *last = queue->last_in_call;
    struct watch_request *request =
        last ? watch_queue_after(last) : atomic_load_explicit(&queue->free, memory_order_relaxed);

    /* One always stays free. It may be the one that a poll has just ended, and still reads. */
    if (UTIL_UNLIKELY(!request || queue->missed_in_call ||
                      watch_queue_after(request) ==
                          atomic_load_explicit(&queue->oldest, memory_order_acquire)) &&
        !(request = watch_queue_grow(queue)))
        return NULL;
    *(last ? &last->next_in_call : &queue->first_in_call) = request;
    queue->last_in_call = request;
    queue->flags_in_call |= (uint8_t)flags;
    request->next_in_call = NULL;
    request->sequence =
        atomic_load_explicit(&queue->posted, memory_order_relaxed) + queue->in_call++;
    request->wr_id = wr_id;
    request->opcode = (uint8_t)opcode;
    request->flags = (uint8_t)flags;
    request->sge_count = 0;
    request->outstanding = true;
    request->length = request->remote_address = 0;
    request->rkey = 0;
    request->ah = NULL;
    return request;
}

static inline void watch_request_add_data(const struct watch_queue *queue,
                                          struct watch_request *request, struct ibv_sge sge)
{
    request->length += sge.length;
    if (UTIL_UNLIKELY(request->sge_count < queue->kept_sges))
        request->sges[request->sge_count++] = sge;
}

/* The device refuses a list that is far too long without reading it, and so must we. */
static inline void watch_request_set_sges(const struct watch_queue *queue,
                                          struct watch_request *request, const struct ibv_sge *list,
                                          size_t count)
{
    if (UTIL_UNLIKELY(!list || (count > 32 && count > queue->max_sge)))
        return;
    for (size_t i = 0; i < count; i++)
        watch_request_add_data(queue, request, list[i]);
}

static UTIL_INLINE void watch_queue_publish(struct watch_queue *queue, bool sends)
{
    if (UTIL_UNLIKELY(!queue->in_call))
        return;
    /* A latency and the timeline need the precise time. A send's age does with the coarse one. */
    bool timed =
        watch_journal_has_timeline() || (sends && queue->flags_in_call & IBV_SEND_SIGNALED);
    uint64_t now = timed || sends ? watch_now(timed) : 0;

    queue->last_post = UTIL_MAX(now, queue->last_post);
    for (struct watch_request *each = queue->first_in_call; each; each = each->next_in_call)
        each->posted = queue->last_post;
    if (UTIL_UNLIKELY(watch.observed || (!sends && queue->buckets))) {
        watch_queue_publish_locked(queue);
        return;
    }
    atomic_store_explicit(&queue->posted, queue->last_in_call->sequence + 1, memory_order_relaxed);
    atomic_store_explicit(&queue->free, watch_queue_after(queue->last_in_call),
                          memory_order_release);
}

/* The real call gave `error`; if that is not 0, it took only the first `accepted` requests. */
static UTIL_INLINE void watch_queue_settle(struct watch_queue *queue, bool sends, int error,
                                           uint32_t accepted)
{
    if (UTIL_UNLIKELY(error || watch.observed))
        watch_queue_take_back(queue, error, accepted);
    uint32_t depth = watch_outstanding(queue), behind = queue->in_call;

    if (sends) {
        for (struct watch_request *each = queue->first_in_call; behind; each = each->next_in_call) {
            behind--;
            watch_counters_posted(queue->qp, each);
            watch_snapshot_request(queue->qp, each);
            watch_journal_posted(queue->qp, each, depth > behind ? depth - behind : 1);
        }
    }
    watch_snapshot_posted(queue, sends);
    if (UTIL_UNLIKELY(depth > queue->depth || queue->missed_in_call ||
                      atomic_load_explicit(&queue->blind, memory_order_relaxed)))
        watch_queue_trim(queue);
}

/* With the lock: ends an outstanding request. What is counted of a receive is the caller's job. */
static UTIL_INLINE void watch_queue_end(struct watch_queue *queue, bool sends,
                                        struct watch_request *request, enum watch_end end,
                                        const struct watch_completion *by)
{
    uint64_t ended = atomic_load_explicit(&queue->ended, memory_order_relaxed) + 1;

    request->outstanding = false;
    if (UTIL_LIKELY((sends || !queue->buckets) &&
                    request == atomic_load_explicit(&queue->oldest, memory_order_relaxed)))
        atomic_store_explicit(&queue->oldest, watch_next_request(request), memory_order_release);
    else
        watch_queue_unlink(queue, request);
    atomic_store_explicit(&queue->ended, ended, memory_order_release);
    watch_snapshot_ended(queue, sends, ended);
    if (sends) {
        watch_counters_sent(queue->qp, request, end, by);
        watch_journal_sent(queue->qp, request, end, by, watch_outstanding(queue));
    }
    WATCH_TELL(released, queue, request, end, by);
}
