/* What the engine's files share. */
#pragma once

#include "device/engine/engine.h"

/* For flags that the thread and the program read without the lock. They order nothing. */
#define ENGINE_GET(flag) __atomic_load_n(&(flag), __ATOMIC_RELAXED)
#define ENGINE_SET(flag, value) __atomic_store_n(&(flag), (value), __ATOMIC_RELAXED)

enum {
    ENGINE_MAX_EVENTS = 64
};

/* What the program has done since the thread last cleared the flag. */
struct engine_program {
    bool called; /* took the lock on the data path */
    bool polled; /* polled a CQ */
    bool swept;  /* got round to the descriptors and the timers */
};
extern struct engine_program engine_program;

/* lock.c */

/* Takes the lock behind every thread that is waiting for it. */
void engine_lock_last(void);
bool engine_try_lock(void);
void engine_lock_forget(void);

void engine_futex_wait(uint32_t *word, uint32_t value, uint64_t nanoseconds);
void engine_futex_wake(uint32_t *word, int threads);

/* timer.c */

void engine_timers_forget(void);

/* sources.c */

extern struct util_list engine_input_tasks, engine_idle_tasks;

/* Changes whenever events that were fetched without the lock may have gone stale. */
extern unsigned engine_generation;

/* The one data socket that has had all the recent work, or NULL; and when any last had some. */
extern struct engine_watch *engine_hot;
extern uint64_t engine_socket_work_time;

int engine_sources_open(void);
void engine_sources_forget(void);

/* Fetches events; it needs no lock. Returns their number. */
int engine_wait(struct epoll_event *events, int milliseconds);

/* These return whether there was work. engine_sweep serves every source, and then the timers. */
bool engine_run_pollers(void);
bool engine_serve(struct epoll_event *events, int count);
bool engine_sweep(void);
/* Each call with true needs one with false. The pollers sleep while any thread does. */
bool engine_pollers_sleep(bool sleeping);

/*
 * Lets go of the lock until a descriptor is ready, another thread makes a completion, or the time
 * is up. It takes no event.
 */
void engine_nap(uint64_t nanoseconds);

void engine_run_queued(struct util_list *tasks);

static inline void engine_run_tasks(struct util_list *tasks)
{
    if (!util_list_empty(tasks))
        engine_run_queued(tasks);
}

/* thread.c */

/* There is a new earliest deadline, or a new idle task. */
void engine_thread_deadline(uint64_t deadline);
void engine_thread_idle_task(void);
/*
 * The program has done work that a sleeping thread may be waiting for. The thread must look again:
 * the events may have been its bell or its alarm, and it may be time for it to rest.
 */
void engine_thread_bypassed(bool took_events);
void engine_thread_forget(void);
