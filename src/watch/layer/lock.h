/*
 * The layer's lock. Taking it is one atomic instruction and releasing it a plain store. A thread
 * may take it again. It passes on if its holder is gone: cancelled inside a driver, or left behind
 * by fork. A zeroed one is free. No function here changes errno or is a cancellation point.
 */
#pragma once

#include <stdatomic.h>

#include "common/util/base.h"

#define WATCH_HIDDEN __attribute__((visibility("hidden")))
#define WATCH_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

struct watch_lock {
    _Atomic uint32_t holder; /* a thread's id, or 0 */
    uint32_t depth;          /* how often it has taken the lock again */
    atomic_bool starved;     /* a thread has waited long, so others let it go first */
};

extern WATCH_HIDDEN WATCH_THREAD_LOCAL uint32_t watch_thread_id;
uint32_t watch_learn_thread(void) UTIL_COLD;
void watch_lock_wait(struct watch_lock *lock) UTIL_COLD;

/* Returns once the lock has been free, or after a second or two if its holder keeps it. */
void watch_lock_pass(struct watch_lock *lock);

/* A program's ThreadSanitizer sees our calls of libc, so it has to hear of our locks too. */
void __tsan_acquire(void *address) __attribute__((weak, visibility("default")));
void __tsan_release(void *address) __attribute__((weak, visibility("default")));

/* The kernel's id of the calling thread. */
static inline uint32_t watch_thread(void)
{
    return UTIL_LIKELY(watch_thread_id) ? watch_thread_id : watch_learn_thread();
}

static inline bool watch_holds(const struct watch_lock *lock)
{
    return atomic_load_explicit(&lock->holder, memory_order_relaxed) == watch_thread();
}

static inline bool watch_try_lock(struct watch_lock *lock)
{
    uint32_t self = watch_thread(), holder = 0;

    if (UTIL_UNLIKELY(!atomic_compare_exchange_strong_explicit(
            &lock->holder, &holder, self, memory_order_acquire, memory_order_relaxed))) {
        if (holder != self)
            return false;
        lock->depth++;
    }
    if (UTIL_UNLIKELY(__tsan_acquire))
        __tsan_acquire(lock);
    return true;
}

static inline void watch_lock(struct watch_lock *lock)
{
    if (UTIL_UNLIKELY(atomic_load_explicit(&lock->starved, memory_order_relaxed) ||
                      !watch_try_lock(lock)))
        watch_lock_wait(lock);
}

static inline void watch_unlock(struct watch_lock *lock)
{
    if (UTIL_UNLIKELY(lock->depth)) {
        lock->depth--;
        return;
    }
    if (UTIL_UNLIKELY(__tsan_release))
        __tsan_release(lock);
    atomic_store_explicit(&lock->holder, 0, memory_order_release);
}

static inline void watch_unlock_at_end(struct watch_lock **lock)
{
    watch_unlock(*lock);
}

/* A declaration, which holds the lock until its block ends. */
#define WATCH_HOLD(lock)                                                                 \
    __attribute__((cleanup(watch_unlock_at_end), unused)) struct watch_lock *held_lock = \
        (watch_lock(lock), (lock))
