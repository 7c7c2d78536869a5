/* What every wrapper of a set-up call does before and after the real one. */
#include "common/util/sys.h"
#include "watch/layer/internal.h"
#include "watch/layer/journal.h"
#include "watch/layer/snapshot.h"

struct util_list watch_waits;

/* Not on the stack: a thread may leave its wait by cancellation, or by longjmp from a handler. */
static WATCH_THREAD_LOCAL struct {
    struct watch_wait wait;
    struct watch_call call;
    const struct watch_call *owner; /* or NULL; only compared */
    uint64_t serial;
    bool has_key;
} waiting;

static pthread_key_t ending;
static bool has_ending;

static bool reads_event(const struct watch_call *call)
{
    return call->verb == WATCH_ibv_get_cq_event || call->verb == WATCH_ibv_get_async_event ||
           call->verb == WATCH_rdma_get_cm_event;
}

static void count_waiter(const struct watch_call *call, bool begins)
{
    if (!reads_event(call) || !call->object || call->object->serial != waiting.serial)
        return;
    if (call->object->kind == WATCH_CHANNEL)
        ((struct watch_channel *)call->object)->waiters += begins ? 1 : UINT32_MAX;
    watch_snapshot_wait(call->object, begins);
}

static void end_wait(void *value UTIL_UNUSED)
{
    if (!waiting.owner)
        return;
    waiting.owner = NULL;
    count_waiter(&waiting.call, false);
    if (watch.observed) {
        WATCH_HOLD(&watch.lock);
        util_list_remove(&waiting.wait.node);
    }
}

static void thread_ends(void *value)
{
    waiting.has_key = false;
    end_wait(value);
}

static void make_key(void)
{
    has_ending = !pthread_key_create(&ending, thread_ends);
}

static void begin_wait(const struct watch_call *call)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    end_wait(NULL);
    if (!waiting.has_key) {
        UTIL_KEEP_ERRNO;

        pthread_once(&once, make_key);
        waiting.has_key = has_ending && !pthread_setspecific(ending, &waiting);
    }
    if (!waiting.has_key)
        return;
    waiting.owner = call;
    waiting.serial = call->object ? call->object->serial : 0;
    waiting.call = (struct watch_call){
        .verb = call->verb, .name = call->name, .object = call->object, .began = call->began};
    count_waiter(call, true);
    if (watch.observed) {
        WATCH_HOLD(&watch.lock);
        waiting.wait = (struct watch_wait){.thread = watch_thread(), .call = &waiting.call};
        util_list_append(&watch_waits, &waiting.wait.node);
    }
}

void watch_forget_waits(void)
{
    waiting.owner = NULL;
    util_list_init(&watch_waits);
}

void watch_before(struct watch_call *call)
{
    watch_start();
    call->began = util_now();
    if (watch.observed) {
        UTIL_HOLD_CANCELLATION;
        WATCH_HOLD(&watch.lock);
        WATCH_TELL(before, call);
    }
}

void watch_before_waiting(struct watch_call *call)
{
    watch_before(call);
    begin_wait(call);
}

void watch_returned(struct watch_call *call, int error)
{
    call->kept_errno = errno;
    call->error = error;
    call->ended = util_now();
    if (waiting.owner == call)
        end_wait(NULL);
}

void watch_after(struct watch_call *call)
{
    /* Completion events belong to the data path, and a look for any event may be in a loop. */
    bool routine =
        call->verb == WATCH_ibv_get_cq_event || (reads_event(call) && call->error == EAGAIN);

    if (!routine)
        watch_journal_call(call);
    if (watch.observed) {
        UTIL_HOLD_CANCELLATION;
        WATCH_HOLD(&watch.lock);
        WATCH_TELL(after, call);
    }
    errno = call->kept_errno;
}

static void set_dying(struct watch_object *object, bool dying)
{
    WATCH_HOLD(&watch.lock);
    object->dying = dying;
    watch_snapshot_update(object);
}

/*
 * A program may destroy a queue as soon as it has polled the last completion, while the thread that
 * posted it is still in the layer. One that has left a batch open must not keep the destroy
 * waiting.
 */
static void await_posts(struct watch_object *object)
{
    if (object->kind == WATCH_QP) {
        watch_lock_pass(&((struct watch_qp *)object)->send.post_lock);
        watch_lock_pass(&((struct watch_qp *)object)->receive.post_lock);
    } else if (object->kind == WATCH_SRQ) {
        watch_lock_pass(&((struct watch_srq *)object)->queue.post_lock);
    }
}

void watch_before_destroying(struct watch_call *call)
{
    struct watch_object *object = call->object;
    enum watch_kind kind = object ? object->kind : WATCH_KINDS;

    if (kind == WATCH_CQ || kind == WATCH_SRQ || kind == WATCH_QP || kind == WATCH_CM_ID)
        watch_before_waiting(call);
    else
        watch_before(call);
    if (!object)
        return;
    set_dying(object, true);
    await_posts(object);
    if (kind == WATCH_QP) {
        watch_lock(&((struct watch_qp *)object)->query_lock);
        watch_unlock(&((struct watch_qp *)object)->query_lock);
    }
}

void watch_after_destroying(struct watch_call *call, int error)
{
    watch_returned(call, error);
    UTIL_HOLD_CANCELLATION;
    /* To the end, so that its memory is not used again while the call still names it. */
    WATCH_HOLD(&watch.lock);

    if (call->object && error)
        set_dying(call->object, false);
    else if (call->object)
        watch_remove(call->object);
    watch_after(call);
}
