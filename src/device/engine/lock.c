/*
 * The device lock. Threads that poll take it in a tight loop, and would keep it from one that has
 * to wake first; so they stand back while another waits. Nobody yields for it: on a busy machine a
 * yield costs a whole time slice, and sleeping does not.
 */
#include <linux/futex.h>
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

/*
 * Unlocking is a plain store, so it can miss a waiter that announces itself in the same instant.
 * That waiter spins once more, by when the store shows; should it not, its sleep has this limit.
 */
#define MISSED_WAKE (10 * UTIL_MS)

struct engine_program engine_program;

static uint32_t state;
static uint32_t waiters, blocked, standing_back; /* the blocked are waiters that sleep */
static __thread bool mine __attribute__((tls_model("initial-exec")));

/* What engine_leave restores. Only the holder touches them. */
static int entered_cancel_state, entered_errno;

void engine_futex_wait(uint32_t *word, uint32_t value, uint64_t nanoseconds)
{
    struct timespec limit = util_timespec(nanoseconds);

    util_syscall(SYS_futex, (long)word, FUTEX_WAIT_PRIVATE, value, (long)&limit, 0);
}

void engine_futex_wake(uint32_t *word, int threads)
{
    util_syscall(SYS_futex, (long)word, FUTEX_WAKE_PRIVATE, threads, 0, 0);
}

bool engine_try_lock(void)
{
    uint32_t expected = FREE;

    if (!__atomic_compare_exchange_n(&state, &expected, HELD, false, __ATOMIC_ACQUIRE,
                                     __ATOMIC_RELAXED))
        return false;
    mine = true;
    return true;
}

static bool spin_for_lock(void)
{
    for (int spins = 0; spins < SPINS; spins++) {
        util_pause();
        if (ENGINE_GET(state) == FREE && engine_try_lock())
            return true;
    }
    return false;
}

UTIL_OUT_OF_LINE bool engine_lock_until(uint64_t deadline)
{
    __atomic_fetch_add(&waiters, 1, __ATOMIC_SEQ_CST);
    if (!spin_for_lock()) {
        __atomic_fetch_add(&blocked, 1, __ATOMIC_SEQ_CST);
        while (!spin_for_lock() && util_now() < deadline)
            engine_futex_wait(&state, HELD, MISSED_WAKE);
        __atomic_fetch_sub(&blocked, 1, __ATOMIC_RELAXED);
    }
    __atomic_fetch_sub(&waiters, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&standing_back, __ATOMIC_SEQ_CST))
        engine_futex_wake(&waiters, INT32_MAX);
    return mine;
}

static inline void acquire(void)
{
    if (UTIL_UNLIKELY(!engine_try_lock()))
        engine_lock_until(UTIL_NEVER);
}

void engine_lock(void)
{
    acquire();
    engine_program.called = true;
}

void engine_unlock(void)
{
    mine = false;
    __atomic_store_n(&state, FREE, __ATOMIC_RELEASE);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (UTIL_UNLIKELY(ENGINE_GET(blocked)))
        engine_futex_wake(&state, 1);
}

static void UTIL_COLD stand_back(uint32_t seen)
{
    for (int spins = 0; spins < SPINS; spins++) {
        if (ENGINE_GET(waiters) != seen)
            return;
        util_pause();
    }
    __atomic_fetch_add(&standing_back, 1, __ATOMIC_SEQ_CST);
    engine_futex_wait(&waiters, seen, UTIL_MS);
    __atomic_fetch_sub(&standing_back, 1, __ATOMIC_RELAXED);
}

void engine_lock_last(void)
{
    uint32_t seen = ENGINE_GET(waiters);

    if (UTIL_UNLIKELY(seen))
        stand_back(seen);
    acquire();
}

void engine_lock_to_poll(void)
{
    ENGINE_SET(engine_program.polled, true);
    engine_lock_last();
}

void engine_enter(void)
{
    int cancel_state, saved_errno = errno;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    acquire();
    entered_cancel_state = cancel_state;
    entered_errno = saved_errno;
}

void engine_leave(void)
{
    int cancel_state = entered_cancel_state, saved_errno = entered_errno;

    engine_unlock();
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

bool engine_lock_is_mine(void)
{
    return mine;
}

void engine_lock_forget(void)
{
    waiters = blocked = standing_back = 0;
}
