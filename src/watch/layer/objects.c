/* The life of every object: its memory, its place in the lists, and what shows it. */
#include <stdlib.h>

#include "common/util/sys.h"
#include "watch/layer/queue.h"

enum {
    CACHE_LINE = 64,
    /* So many of a kind lie unused, so that a stale pointer rarely meets another object. */
    QUARANTINE = 16,
};

static const size_t sizes[WATCH_KINDS] = {
    [WATCH_CONTEXT] = sizeof(struct watch_context),
    [WATCH_PD] = sizeof(struct watch_pd),
    [WATCH_XRCD] = sizeof(struct watch_object),
    [WATCH_MR] = sizeof(struct watch_mr),
    [WATCH_MW] = sizeof(struct watch_object),
    [WATCH_AH] = sizeof(struct watch_ah),
    [WATCH_CHANNEL] = sizeof(struct watch_channel),
    [WATCH_CQ] = sizeof(struct watch_cq),
    [WATCH_SRQ] = sizeof(struct watch_srq),
    [WATCH_QP] = sizeof(struct watch_qp),
    [WATCH_CM_CHANNEL] = sizeof(struct watch_cm_channel),
    [WATCH_CM_ID] = sizeof(struct watch_cm_id),
};

/* Under watch.lock. */
static struct {
    struct util_list unused;
    uint32_t unused_count, made;
} kinds[WATCH_KINDS];
static uint64_t last_serial;

void watch_count_lost(_Atomic uint64_t *count, uint64_t amount)
{
    *count += amount;
    journal_add(&watch_journal,
                count == &watch.unpaired_completions ? JOURNAL_UNPAIRED : JOURNAL_UNFOLLOWED,
                amount);
}

void watch_discard(struct watch_object *object)
{
    if (!kinds[object->kind].unused_count++)
        util_list_init(&kinds[object->kind].unused);
    util_list_append(&kinds[object->kind].unused, &object->node);
}

/* Zeroes from `from` up to the queue's locks, and returns what follows them. */
static char *wipe_around_locks(char *from, struct watch_queue *queue)
{
    memset(from, 0, (size_t)((char *)&queue->post_lock - from));
    return (char *)(queue + 1);
}

static struct watch_object *allocate(enum watch_kind kind)
{
    size_t size = util_align(sizes[kind] + watch_rooms[kind], CACHE_LINE);

    if (kinds[kind].unused_count <= QUARANTINE) {
        void *memory = aligned_alloc(CACHE_LINE, size);

        return memory ? memset(memory, 0, size) : NULL;
    }
    struct watch_object *object = util_list_first(&kinds[kind].unused, struct watch_object, node);
    char *rest = (char *)object;

    util_list_remove(&object->node);
    kinds[kind].unused_count--;
    if (kind == WATCH_QP) {
        rest = wipe_around_locks(rest, &((struct watch_qp *)object)->send);
        rest = wipe_around_locks(rest, &((struct watch_qp *)object)->receive);
    } else if (kind == WATCH_SRQ) {
        rest = wipe_around_locks(rest, &((struct watch_srq *)object)->queue);
    }
    memset(rest, 0, size - (size_t)(rest - (char *)object));
    return object;
}

void *watch_new(enum watch_kind kind, void *handle, struct ibv_context *context_handle)
{
    struct watch_context *context =
        context_handle ? watch_adopt_context(NULL, context_handle) : NULL;
    WATCH_HOLD(&watch.lock);
    struct watch_object *object = context || !context_handle ? allocate(kind) : NULL;

    if (!object) {
        watch_count_lost(&watch.lost_objects, 1);
        return NULL;
    }
    object->kind = kind;
    object->handle = handle;
    object->context = kind == WATCH_CONTEXT ? (struct watch_context *)object : context;
    object->room = (char *)object + sizes[kind];
    return object;
}

void *watch_made_inside(struct watch_call *call, const void *handle, enum watch_kind kind)
{
    struct watch_object *object = watch_find(handle, kind);

    if (!object || object->dying || object->created <= call->began)
        return NULL;
    return call->result = object;
}

static void show(struct watch_object *object)
{
    watch_counters_add(object);
    watch_snapshot_add(object);
    watch_journal_add(object);
}

void watch_revive(struct watch_object *object)
{
    if (!object || !object->inherited)
        return;
    if (object->kind == WATCH_CQ)
        watch_revive((struct watch_object *)((struct watch_cq *)object)->channel);
    object->inherited = false;
    show(object);
}

/* Puts it in the tables through which other threads find it. */
static int open_object(struct watch_object *object)
{
    struct watch_qp *qp = (struct watch_qp *)object;
    int error = watch_map_put(&watch.handles, (uintptr_t)object->handle, object);

    if (error)
        return error;
    if (object->kind == WATCH_MR)
        watch_index_region((struct watch_mr *)object, true);
    if (object->kind == WATCH_QP && watch_map_put(&object->context->device->qps, qp->number, qp))
        watch_count_lost(&watch.lost_objects, 1);
    return 0;
}

bool watch_add(struct watch_call *call, struct watch_object *object)
{
    UTIL_HOLD_CANCELLATION;
    WATCH_HOLD(&watch.lock);
    struct watch_object *old = watch_map_get(&watch.handles, (uintptr_t)object->handle);

    /* It went by a way that the layer does not see. */
    if (old && !old->dying && !(old->context && old->context->object.dying))
        watch_remove(old);
    object->number = ++kinds[object->kind].made;
    object->serial = ++last_serial;
    object->created = util_now();
    object->by_library = call && watch_code_is_in(call->caller, "librdmacm");
    if (open_object(object)) {
        object->serial = 0;
        watch_discard(object);
        watch_count_lost(&watch.lost_objects, 1);
        return false;
    }
    util_list_append(&watch.objects[object->kind], &object->node);
    show(object);
    if (object->kind == WATCH_QP) {
        watch_queue_open(&((struct watch_qp *)object)->send);
        watch_queue_open(&((struct watch_qp *)object)->receive);
    } else if (object->kind == WATCH_SRQ) {
        watch_queue_open(&((struct watch_srq *)object)->queue);
    }
    if (call)
        call->result = object;
    WATCH_TELL(created, object);
    return true;
}

void watch_changed(struct watch_object *object)
{
    UTIL_HOLD_CANCELLATION;

    if (object->inherited)
        return;
    watch_counters_update(object);
    watch_snapshot_update(object);
    watch_journal_update(object);
    WATCH_TELL(changed, object);
}

/* Closing a context destroys all that it has. One that is dying is left to the call that does it.
 */
static void remove_children(const struct watch_context *context)
{
    for (int kind = WATCH_QP; kind > WATCH_CONTEXT; kind--)
        util_list_for_each (child, &watch.objects[kind], struct watch_object, node)
            if (child->context == context && !child->dying)
                watch_remove(child);
}

void watch_remove(struct watch_object *object)
{
    struct watch_cm_id *id = (struct watch_cm_id *)object;

    if (!object->serial)
        return;
    if (object->kind == WATCH_CONTEXT)
        remove_children((struct watch_context *)object);
    else if (object->kind == WATCH_QP)
        watch_close_qp((struct watch_qp *)object);
    else if (object->kind == WATCH_SRQ)
        watch_queue_close(&((struct watch_srq *)object)->queue);
    WATCH_TELL(destroyed, object);

    if (object->kind == WATCH_MR)
        watch_index_region((struct watch_mr *)object, false);
    else if (object->kind == WATCH_CQ)
        free(((struct watch_cq *)object)->held);
    else if (object->kind == WATCH_CM_ID && id->qp)
        id->qp->cm_id = NULL;
    object->serial = 0;
    watch_counters_remove(object);
    watch_snapshot_remove(object);
    watch_journal_remove(object);
    watch_map_remove(&watch.handles, (uintptr_t)object->handle, object);
    util_list_remove(&object->node);
    watch_discard(object);
}

/* Another thread of the parent may have been in the middle of it, so its requests are let go. */
static void inherit_queue(struct watch_queue *queue)
{
    queue->open = false;
    queue->oldest = queue->free;
    queue->ended = queue->posted;
    queue->lock = queue->post_lock = (struct watch_lock){0};
}

void watch_inherit_objects(void)
{
    watch_forget_devx();
    watch_counters_forget();
    watch_snapshot_forget();
    journal_forget(&watch_journal);
    watch.lost_objects = watch.lost_requests = watch.unpaired_completions = 0;
    for (int kind = 0; kind < WATCH_KINDS; kind++) {
        util_list_for_each (object, &watch.objects[kind], struct watch_object, node) {
            object->inherited = true;
            object->counters = object->snapshot = NULL;
        }
    }
    watch_for_each (qp, WATCH_QP, struct watch_qp) {
        inherit_queue(&qp->send);
        inherit_queue(&qp->receive);
        qp->query_lock = (struct watch_lock){0};
    }
    watch_for_each (srq, WATCH_SRQ, struct watch_srq)
        inherit_queue(&srq->queue);
    watch_for_each (cq, WATCH_CQ, struct watch_cq)
        cq->lock = (struct watch_lock){0};
    watch_for_each (channel, WATCH_CHANNEL, struct watch_channel)
        channel->waiters = 0;
}
