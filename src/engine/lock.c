/* The device lock. Threads that poll, and the engine's own, give way to threads that wait for it.
 */
#include <errno.h>
#include <pthread.h>
#include <sched.h>

#include "engine/internal.h"

struct engine_program engine_program;

static pthread_mutex_t mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static unsigned waiters;
static __thread bool mine __attribute__((tls_model("initial-exec")));

/* What engine_leave restores. Only the holder touches them. */
static int entered_cancel_state, entered_errno;

static void acquire(void)
{
    if (UTIL_UNLIKELY(pthread_mutex_trylock(&mutex))) {
        __atomic_fetch_add(&waiters, 1, __ATOMIC_RELAXED);
        pthread_mutex_lock(&mutex);
        __atomic_fetch_sub(&waiters, 1, __ATOMIC_RELAXED);
    }
    mine = true;
}

void engine_lock(void)
{
    acquire();
    engine_program.called = true;
}

void engine_unlock(void)
{
    mine = false;
    pthread_mutex_unlock(&mutex);
}

void engine_lock_last(void)
{
    /* A thread that takes the lock in a tight loop would otherwise keep it from a waking one. */
    for (int turns = 0; UTIL_UNLIKELY(ENGINE_GET(waiters)) && turns < 16; turns++)
        sched_yield();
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

bool engine_lock_within(uint64_t nanoseconds)
{
    uint64_t limit = util_clock(CLOCK_REALTIME) + nanoseconds;
    struct timespec until = {(time_t)(limit / UTIL_SECOND), (long)(limit % UTIL_SECOND)};

    __atomic_fetch_add(&waiters, 1, __ATOMIC_RELAXED);
    mine = pthread_mutex_timedlock(&mutex, &until) == 0;
    __atomic_fetch_sub(&waiters, 1, __ATOMIC_RELAXED);
    return mine;
}

void engine_lock_forget(void)
{
    waiters = 0;
}
