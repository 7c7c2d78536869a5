/* What the engine's files share. */
#pragma once

#include "device/engine/engine.h"

/* For flags that the thread and the program read without the lock. They order nothing. */
#define ENGINE_GET(flag) __atomic_load_n(&(flag), __ATOMIC_RELAXED)
#define ENGINE_SET(flag, value) __atomic_store_n(&(flag), (value), __ATOMIC_RELAXED)

/* How long work may wait for a thread that is on standby, and about a scheduler's time slice. */
#define ENGINE_TICK UTIL_MS
/* A socket or the program counts as active for this long after it last did something. */
#define ENGINE_RECENT (2 * ENGINE_TICK)
/* How long a thread spins on the busy sources before it looks at the others, or sleeps. */
#define ENGINE_SPIN (50 * UTIL_US)

enum {
    ENGINE_MAX_EVENTS = 64
};

/* lock.c */

/* Takes the lock behind every thread that is waiting for it. */
void engine_lock_last(struct engine *engine);
void engine_lock_init(void);
bool engine_try_lock(struct engine *engine);
/* For exit, fork and munmap, which may come from a signal handler that interrupted the holder. */
bool engine_lock_is_mine(const struct engine *engine);
/* `deadline` is util_now's time, whatever the engine's clock. */
bool engine_lock_until(struct engine *engine, uint64_t deadline);

/* Takes every lock, or none by `deadline`. */
bool engine_lock_all(struct engine *engine, uint64_t deadline);
void engine_unlock_all(struct engine *engine);
/* From one lock to all, and back. On any but the root, the first lets go of the lock meanwhile. */
void engine_lock_others(struct engine *engine);
void engine_unlock_others(struct engine *engine);

/* `nanoseconds` may be UTIL_NEVER. Returns 0 or -errno. */
int engine_futex_wait(uint32_t *word, uint32_t value, uint64_t nanoseconds);
void engine_futex_wake(uint32_t *word, int threads);

/* sources.c */

/* Calls epoll_wait; it needs no lock. Returns their number. */
int engine_wait(struct engine *engine, struct epoll_event *events, int milliseconds);

/* These return whether there was work. engine_sweep serves every source, and then the timers. */
bool engine_run_pollers(struct engine *engine);
bool engine_serve(struct engine *engine, struct epoll_event *events, int count);
bool engine_sweep(struct engine *engine);
/* Each call with true needs one with false. The pollers sleep while any thread does. */
bool engine_pollers_sleep(struct engine *engine, bool sleeping);

/* In the child after fork. */
void engine_sources_forget(struct engine *engine);

/* poll.c */

/* Whether the program has been polling without a pause, up to engine->time. */
bool engine_program_spins(const struct engine *engine);

/* sleeper.c */

/* The thread has stood by for a tick in which nothing was served. Returns whether it takes over. */
bool engine_sleepers_recall(struct engine *engine);

/* thread.c */

enum engine_mode {
    ENGINE_STAND_BY, /* the program polls or sleeps, and serves every source itself */
    ENGINE_BUSY_POLL,
    ENGINE_SLEEP, /* on every source at once */
};

/* What the thread does next, given whether its last round found work. */
enum engine_mode engine_thread_choose(struct engine *engine, bool worked);
/* After a standby that `began` then, and the round that follows it. */
void engine_thread_judge_standby(struct engine *engine, uint64_t began);

/* The program needs the thread, which leaves its standby. */
void engine_thread_alert(struct engine *engine);
/* The program may be about to sleep for an event. Unless it serves meanwhile, the thread must. */
void engine_thread_expect_sleep(struct engine *engine);
/* Waits a tick at most for the thread to stand by, and lets go of the lock. Returns 0 or -EINTR. */
int engine_thread_await_standby(struct engine *engine);

/* There is a new earliest deadline, or a new idle task. */
void engine_thread_deadline(struct engine *engine, uint64_t deadline);
void engine_thread_idle_task(struct engine *engine);
/*
 * The program has done work that the sleeping thread may be waiting for. The thread must look
 * again: the events may have been a doorbell or its alarm, and it may be time to stand by.
 */
void engine_thread_bypassed(struct engine *engine, bool took_events);

/* Leaves the engine as it was before engine_start, but for what others have added to it. */
void engine_thread_reset(struct engine *engine);
