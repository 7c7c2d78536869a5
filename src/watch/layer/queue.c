#include "watch/layer/queue.h"

#include <stdlib.h>

#include "common/util/sys.h"

enum {
    FIRST_REQUESTS = 8,
    MOST_AT_ONCE = 4096,
    MOST_BUCKETS = 65536,
};

struct watch_chunk {
    struct watch_chunk *next;
    _Alignas(64) char requests[];
};

/* In the order of posting, so that of equal wr_ids the oldest is found. */
struct watch_bucket {
    struct watch_request *first, *last;
};

static uint32_t room_at(const struct watch_queue *queue)
{
    return (uint32_t)(sizeof(struct watch_request) + queue->kept_sges * sizeof(struct ibv_sge));
}

void watch_queue_open(struct watch_queue *queue)
{
    WATCH_HOLD(&queue->lock);

    queue->kept_sges = watch.observed ? UTIL_MIN(UTIL_MAX(queue->max_sge, 1), UINT8_MAX) : 0;
    queue->request_size = room_at(queue) + watch_rooms[WATCH_REQUEST];
    if (queue->kind == WATCH_SHARED_QUEUE) {
        queue->bucket_mask = util_power_of_two(UTIL_MIN(queue->depth, MOST_BUCKETS)) - 1;
        queue->buckets = calloc(queue->bucket_mask + 1, sizeof(*queue->buckets));
    }
    queue->open = true;
}

void watch_queue_end_all(struct watch_queue *queue, enum watch_end end)
{
    WATCH_HOLD(&queue->lock);

    while (queue->oldest != queue->free)
        watch_queue_end(queue, queue->kind == WATCH_SEND_QUEUE, queue->oldest, end, NULL);
    queue->guessed = false;
}

void watch_queue_close(struct watch_queue *queue)
{
    watch_lock(&queue->lock);
    watch_queue_end_all(queue, WATCH_END_DESTROYED);
    struct watch_chunk *chunk = queue->chunks;
    struct watch_bucket *buckets = queue->buckets;

    queue->open = false;
    queue->oldest = queue->free = NULL;
    queue->chunks = NULL;
    queue->buckets = NULL;
    watch_unlock(&queue->lock);

    /* Outside the lock, since the rules replace free. */
    free(buckets);
    for (struct watch_chunk *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

/* A post reads `next` of free requests without the lock. */
static void insert_after(struct util_list *place, struct util_list *node)
{
    node->prev = place;
    __atomic_store_n(&node->next, place->next, __ATOMIC_RELAXED);
    place->next->prev = node;
    __atomic_store_n(&place->next, node, __ATOMIC_RELEASE);
}

struct watch_request *watch_queue_grow(struct watch_queue *queue)
{
    UTIL_KEEP_ERRNO;
    uint32_t count = UTIL_MIN(UTIL_MAX(queue->capacity, FIRST_REQUESTS), MOST_AT_ONCE);
    size_t size = util_align(sizeof(struct watch_chunk) + (size_t)count * queue->request_size, 64);
    bool may = !queue->missed_in_call && queue->in_call < watch_queue_limit(queue);
    struct watch_chunk *chunk = may ? aligned_alloc(64, size) : NULL;

    if (!chunk) {
        queue->missed_in_call++;
        return NULL;
    }
    WATCH_HOLD(&queue->lock);
    struct watch_request *next =
        queue->last_in_call ? watch_next_request(queue->last_in_call) : queue->free;
    struct util_list *place = next ? &next->node : NULL;

    chunk->next = queue->chunks;
    queue->chunks = chunk;
    queue->capacity += count;
    for (uint32_t i = 0; i < count; i++) {
        struct watch_request *request = (void *)&chunk->requests[(size_t)i * queue->request_size];

        request->room_at = room_at(queue);
        if (place) {
            insert_after(place, &request->node);
        } else {
            util_list_init(&request->node);
            queue->oldest = queue->free = next = request;
        }
        place = &request->node;
    }
    return next;
}

static struct watch_bucket *bucket_of(const struct watch_queue *queue, uint64_t wr_id)
{
    return &queue->buckets[watch_map_hash(wr_id ^ wr_id >> 32) & queue->bucket_mask];
}

static void hash(struct watch_queue *queue, struct watch_request *request)
{
    struct watch_bucket *bucket = bucket_of(queue, request->wr_id);

    request->next_in_bucket = NULL;
    *(bucket->first ? &bucket->last->next_in_bucket : &bucket->first) = request;
    bucket->last = request;
}

static void unhash(struct watch_queue *queue, const struct watch_request *request)
{
    struct watch_bucket *bucket = bucket_of(queue, request->wr_id);
    struct watch_request *before = NULL;

    for (struct watch_request *each = bucket->first; each != request; each = each->next_in_bucket)
        before = each;
    *(before ? &before->next_in_bucket : &bucket->first) = request->next_in_bucket;
    if (bucket->last == request)
        bucket->last = before;
}

struct watch_request *watch_queue_look_up(struct watch_queue *queue, uint64_t wr_id)
{
    struct watch_request *request = bucket_of(queue, wr_id)->first;

    while (request && request->wr_id != wr_id)
        request = request->next_in_bucket;
    return request;
}

void watch_queue_unlink(struct watch_queue *queue, struct watch_request *request)
{
    struct watch_request *oldest = atomic_load_explicit(&queue->oldest, memory_order_relaxed);
    struct util_list *node = &request->node;

    if (queue->buckets)
        unhash(queue, request);
    if (request == oldest) {
        atomic_store_explicit(&queue->oldest, watch_next_request(request), memory_order_release);
        return;
    }
    __atomic_store_n(&node->prev->next, node->next, __ATOMIC_RELEASE);
    node->next->prev = node->prev;
    insert_after(oldest->node.prev, node);
}

void watch_queue_publish_locked(struct watch_queue *queue)
{
    WATCH_HOLD(&queue->lock);

    for (struct watch_request *each = queue->first_in_call; each; each = each->next_in_call) {
        if (watch_rooms[WATCH_REQUEST])
            memset((char *)each + each->room_at, 0, watch_rooms[WATCH_REQUEST]);
        WATCH_TELL(posting, queue, each);
        if (queue->buckets)
            hash(queue, each);
        atomic_store_explicit(&queue->posted, each->sequence + 1, memory_order_relaxed);
        atomic_store_explicit(&queue->free, watch_next_request(each), memory_order_release);
    }
}

void watch_queue_take_back(struct watch_queue *queue, int error, uint32_t accepted)
{
    WATCH_HOLD(&queue->lock);
    struct watch_request *refused = error ? queue->first_in_call : NULL;

    for (uint32_t i = 0; refused && i < accepted; i++)
        refused = refused->next_in_call;
    /* A reset in another thread, or a stale completion, may have ended some of them. */
    bool first = true;

    for (struct watch_request *each = refused; each; each = each->next_in_call) {
        if (!each->outstanding)
            continue;
        if (first)
            queue->free = each;
        first = false;
        queue->posted--;
        if (queue->buckets)
            unhash(queue, each);
    }
    if (error) {
        queue->in_call = UTIL_MIN(queue->in_call, accepted);
        queue->missed_in_call = accepted - queue->in_call;
        watch_snapshot_refused(queue, error);
        journal_add(&watch_journal, JOURNAL_REFUSED_POSTS, 1);
    }
    WATCH_TELL(posted, queue, error, refused);
    for (struct watch_request *each = refused; each; each = each->next_in_call) {
        if (each->outstanding)
            WATCH_TELL(released, queue, each, WATCH_END_REFUSED, NULL);
        each->outstanding = false;
    }
}

void watch_queue_trim(struct watch_queue *queue)
{
    uint32_t limit = queue->blind ? 0 : watch_queue_limit(queue), lost = queue->missed_in_call;

    if (watch_outstanding(queue) > limit) {
        WATCH_HOLD(&queue->lock);
        for (; watch_outstanding(queue) > limit; lost += !queue->blind)
            watch_queue_end(queue, queue->kind == WATCH_SEND_QUEUE, queue->oldest, WATCH_END_LOST,
                            NULL);
    }
    if (lost)
        watch_count_lost(&watch.lost_requests, lost);
}
