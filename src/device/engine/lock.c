/*
 * An engine's lock: a futex mutex. Threads that poll take it in a tight loop, and would
 * starve one that has to wake first; so they defer to any thread that is waiting. Nobody
 * yields for it: on a busy machine a yield costs a whole time slice, and sleeping does not.
 */
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <pthread.h>

#include "common/util/sys.h"
#include "device/engine/internal.h"

enum {
    FREE,
    HELD
};
enum {
    SPINS = 100
};

int engine_futex_wait(uint32_t *word, uint32_t value, uint64_t nanoseconds)
{
    struct timespec limit = util_timespec(nanoseconds);

    return (int)util_syscall(SYS_futex, (long)word, FUTEX_WAIT_PRIVATE, value,
                             nanoseconds == UTIL_NEVER ? 0 : (long)&limit, 0);
}

UTIL_OUT_OF_LINE void engine_futex_wake(uint32_t *word, int threads)
{
    util_syscall(SYS_futex, (long)word, FUTEX_WAKE_PRIVATE, threads, 0, 0);
}

/*
 * A program's ThreadSanitizer sees our copies and allocations, but not our atomic operations. So it
 * has to be told of the lock, or it reports races.
 */
extern void __tsan_acquire(void *address) __attribute__((weak));
extern void __tsan_release(void *address) __attribute__((weak));

static inline void note_taken(struct engine_lock *lock)
{
    ENGINE_SET(lock->holder, __builtin_thread_pointer());
    if (UTIL_UNLIKELY(__tsan_acquire))
        __tsan_acquire(lock);
}

bool engine_lock_is_mine(const struct engine *engine)
{
    return ENGINE_GET(engine->lock.holder) == __builtin_thread_pointer();
}

bool engine_try_lock(struct engine *engine)
{
    uint32_t expected = FREE;

    if (!__atomic_compare_exchange_n(&engine->lock.state, &expected, HELD, false, __ATOMIC_ACQUIRE,
                                     __ATOMIC_RELAXED))
        return false;
    note_taken(&engine->lock);
    return true;
}

static bool spin_for_lock(struct engine *engine)
{
    for (int spins = 0; spins < SPINS; spins++) {
        util_pause();
        if (ENGINE_GET(engine->lock.state) == FREE && engine_try_lock(engine))
            return true;
    }
    return false;
}

void engine_lock_init(void)
{
    util_syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0, 0, 0);
}

/*
 * Unlocking is a store and then a load of `sleepers`, with no fence: one there would wait for the
 * stores into a ring, and cost a fifth of the message rate. membarrier stands in for it, so either
 * the holder sees us or we see the lock free. Where a sandbox denies that call, we look each tick.
 */
static bool sleep_for_lock(struct engine *engine, uint64_t deadline)
{
    struct engine_lock *lock = &engine->lock;
    bool taken;

    __atomic_fetch_add(&lock->sleepers, 1, __ATOMIC_SEQ_CST);
    bool fenced = !util_syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0, 0, 0);

    while (!(taken = engine_try_lock(engine))) {
        uint64_t now = deadline == UTIL_NEVER ? 0 : util_now();

        if (now >= deadline)
            break;
        engine_futex_wait(&lock->state, HELD,
                          UTIL_MIN(deadline - now, fenced ? UTIL_NEVER : ENGINE_TICK));
    }
    __atomic_fetch_sub(&lock->sleepers, 1, __ATOMIC_RELAXED);
    return taken;
}

UTIL_OUT_OF_LINE bool engine_lock_until(struct engine *engine, uint64_t deadline)
{
    struct engine_lock *lock = &engine->lock;

    __atomic_fetch_add(&lock->waiters, 1, __ATOMIC_SEQ_CST);
    bool taken = spin_for_lock(engine) || sleep_for_lock(engine, deadline);
    __atomic_fetch_sub(&lock->waiters, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&lock->deferring, __ATOMIC_SEQ_CST))
        engine_futex_wake(&lock->waiters, INT32_MAX);
    return taken;
}

static UTIL_OUT_OF_LINE void contend(struct engine *engine)
{
    engine_lock_until(engine, UTIL_NEVER);
    engine->contended = true;
}

static inline void acquire(struct engine *engine)
{
    if (UTIL_UNLIKELY(!engine_try_lock(engine)))
        contend(engine);
}

void engine_lock(struct engine *engine)
{
    acquire(engine);
    engine->program.called = true;
}

void engine_unlock(struct engine *engine)
{
    if (UTIL_UNLIKELY(__tsan_release))
        __tsan_release(&engine->lock);
    ENGINE_SET(engine->lock.holder, NULL);
    __atomic_store_n(&engine->lock.state, FREE, __ATOMIC_RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (UTIL_UNLIKELY(ENGINE_GET(engine->lock.sleepers)))
        engine_futex_wake(&engine->lock.state, 1);
}

/* Waits until a waiter has had the lock, or for a tick if the scheduler keeps it from running. */
static void UTIL_COLD defer(struct engine_lock *lock, uint32_t waiters)
{
    for (int spins = 0; spins < SPINS; spins++) {
        if (ENGINE_GET(lock->waiters) != waiters)
            return;
        util_pause();
    }
    __atomic_fetch_add(&lock->deferring, 1, __ATOMIC_SEQ_CST);
    engine_futex_wait(&lock->waiters, waiters, ENGINE_TICK);
    __atomic_fetch_sub(&lock->deferring, 1, __ATOMIC_RELAXED);
}

void engine_lock_last(struct engine *engine)
{
    uint32_t waiters = ENGINE_GET(engine->lock.waiters);

    if (UTIL_UNLIKELY(waiters))
        defer(&engine->lock, waiters);
    acquire(engine);
}

void engine_lock_to_poll(struct engine *engine)
{
    ENGINE_SET(engine->program.polled, true);
    engine_lock_last(engine);
}

/* Lets go of the engines before `end`, but for `kept`. The root's lock guards the list of them. */
static void release(struct engine *root, const struct engine *end, const struct engine *kept)
{
    for (struct engine *each = root->sibling; each != end; each = each->sibling) {
        each->lock.all = false;
        if (each != kept)
            engine_unlock(each);
    }
    root->lock.all = false;
    if (root != kept)
        engine_unlock(root);
}

static bool lock_siblings(struct engine *root, uint64_t deadline)
{
    engine_for_each (each, root) {
        if (each != root && !engine_try_lock(each) && !engine_lock_until(each, deadline)) {
            release(root, each, NULL);
            return false;
        }
        each->lock.all = true;
    }
    return true;
}

bool engine_lock_all(struct engine *engine, uint64_t deadline)
{
    struct engine *root = engine->root;

    return (engine_try_lock(root) || engine_lock_until(root, deadline)) &&
           lock_siblings(root, deadline);
}

void engine_unlock_all(struct engine *engine)
{
    release(engine->root, NULL, NULL);
}

void engine_lock_others(struct engine *engine)
{
    bool serving = engine->thread.serving;

    if (engine == engine->root) {
        lock_siblings(engine, UTIL_NEVER);
        return;
    }
    engine->thread.serving = false;
    engine_unlock(engine);
    engine_lock_all(engine, UTIL_NEVER);
    engine->thread.serving = serving;
}

void engine_unlock_others(struct engine *engine)
{
    release(engine->root, NULL, engine);
}

void engine_enter(struct engine *engine)
{
    int saved_errno = errno, cancel_state = util_hold_cancellation();

    engine_resume(engine,
                  (struct engine_lock){.cancel_state = cancel_state, .saved_errno = saved_errno});
}

void engine_leave(struct engine *engine)
{
    struct engine_lock entry = engine_suspend(engine);

    pthread_setcancelstate(entry.cancel_state, NULL);
    errno = entry.saved_errno;
}

struct engine_lock engine_suspend(struct engine *engine)
{
    struct engine_lock entry = {.cancel_state = engine->root->lock.cancel_state,
                                .saved_errno = engine->root->lock.saved_errno};

    engine_unlock_all(engine);
    return entry;
}

void engine_resume(struct engine *engine, struct engine_lock entry)
{
    engine_lock_all(engine, UTIL_NEVER);
    engine->root->lock.cancel_state = entry.cancel_state;
    engine->root->lock.saved_errno = entry.saved_errno;
}
