#include "watch/layer/lock.h"

#include "common/util/sys.h"

enum {
    SPINS = 200,
    YIELDS = 20,
    SLEEPS_FOR_OTHERS = 20,
    SLEEPS_TO_PASS = 20000, /* counted and not timed, since the process may be stopped meanwhile */
};

#define SLEEP (50 * UTIL_US)

WATCH_THREAD_LOCAL uint32_t watch_thread_id;

uint32_t watch_learn_thread(void)
{
    return watch_thread_id = (uint32_t)gettid();
}

static void free_if_abandoned(struct watch_lock *lock)
{
    uint32_t holder = lock->holder;

    if (holder && util_syscall(SYS_tgkill, getpid(), holder, 0, 0, 0) == -ESRCH &&
        atomic_compare_exchange_strong(&lock->holder, &holder, watch_thread())) {
        lock->depth = 0;
        watch_unlock(lock);
    }
}

void watch_lock_wait(struct watch_lock *lock)
{
    if (lock->holder == watch_thread() && watch_try_lock(lock))
        return;
    for (int i = 0; lock->starved; i++) {
        if (i == SLEEPS_FOR_OTHERS)
            lock->starved = false;
        util_sleep(SLEEP);
    }
    for (uint64_t turn = 0;; turn++) {
        if (!atomic_load_explicit(&lock->holder, memory_order_relaxed) && watch_try_lock(lock)) {
            if (turn > SPINS + YIELDS)
                lock->starved = false;
            return;
        }
        if (turn < SPINS) {
            util_pause();
        } else if (turn < SPINS + YIELDS) {
            util_syscall(SYS_sched_yield, 0, 0, 0, 0, 0);
        } else {
            lock->starved = true;
            free_if_abandoned(lock);
            util_sleep(SLEEP);
        }
    }
}

void watch_lock_pass(struct watch_lock *lock)
{
    for (int i = 0; !watch_try_lock(lock); i++) {
        if (i == SLEEPS_TO_PASS)
            return;
        free_if_abandoned(lock);
        util_sleep(SLEEP);
    }
    watch_unlock(lock);
}
