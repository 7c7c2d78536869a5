/*
 * Who makes progress, and when.
 *
 * One lock, the device lock, guards the verbs objects, the transports, the CM and everything here.
 * Every callback runs with it held, either in the engine's thread or in a thread of the program
 * that is polling a CQ. So a callback must not block, must leave errno alone on the data path, and
 * must not reach a cancellation point there: see util/sys.h.
 *
 * Unless it says otherwise, a function here needs the lock.
 */
#pragma once

#include <sys/epoll.h>

#include "common/util/clock.h"
#include "common/util/list.h"

/* The lock */

/* For the data path. The holder must not reach a cancellation point or change errno. */
void engine_lock(void);
void engine_unlock(void);

/* For everything else: also holds off cancellation, and restores errno on leaving. */
void engine_enter(void);
void engine_leave(void);

/* For exit, fork and munmap, which may come from a signal handler that interrupted the holder. */
bool engine_lock_is_mine(void);
bool engine_lock_until(uint64_t deadline);

/* Time */

/* The time at the last look at the clock. While there is work it is at most a millisecond old. */
extern uint64_t engine_time;

/* Where the time comes from: util_now, unless a simulation has put its own clock here. */
extern uint64_t (*engine_clock)(void);

/* Looks at the clock. */
static inline uint64_t engine_now(void)
{
    return engine_time = engine_clock();
}

/* A zeroed timer with `expired` filled in is ready for use. */
struct engine_timer {
    void (*expired)(struct engine_timer *timer);
    uint64_t deadline;
    struct engine_timer *child, *sibling, *back; /* the engine's */
    bool armed;
};

/* Arms the timer, or moves it, to fire once at `deadline`. It cannot fail. */
void engine_timer_set(struct engine_timer *timer, uint64_t deadline);
void engine_timer_cancel(struct engine_timer *timer);

/* The earliest deadline, or UTIL_NEVER. */
uint64_t engine_timers_next(void);

/* Fires what is due at engine_time. The engine does this itself; a simulation calls it instead. */
void engine_timers_run(void);

/* Descriptors */

struct engine_watch {
    /*
     * `events` are epoll's, level-triggered. Do a bounded amount of work, and return whether there
     * was any. It may remove and free any watch, itself included.
     */
    bool (*ready)(struct engine_watch *watch, uint32_t events);
    int fd;
    /*
     * A data socket. While it is the only busy one, polling threads save a system call by calling
     * `ready` with EPOLLIN on the chance that there is something. Data sockets are served before
     * the others, and the others with cancellation held off and errno kept.
     */
    bool data;
    uint32_t events; /* the engine's */
    bool watched;    /* the engine's */
};

/* Starts watching, or changes the events. The first call starts the thread. Returns 0 or -errno. */
int engine_watch(struct engine_watch *watch, uint32_t events);

/* Stops watching, if it was. Call it before closing the descriptor. */
void engine_unwatch(struct engine_watch *watch);

/* Work that shows in memory */

struct engine_poller {
    /* Does a bounded amount of work, and returns whether there was any. */
    bool (*poll)(struct engine_poller *poller);
    /*
     * The thread is about to sleep (true), or has woken (false). From a call with true until the
     * next, new work must make a watched descriptor ready. Returns whether work is there already.
     */
    bool (*sleep)(struct engine_poller *poller, bool sleeping);
    struct util_list node; /* the engine's */
};

void engine_add_poller(struct engine_poller *poller);
void engine_remove_poller(struct engine_poller *poller);

/* A poller has work that came about without the thread, which may be asleep. */
void engine_note_pending_work(void);

/* Work put off for a moment, so that it can share a system call with what comes next */

/* A zeroed task with `run` filled in is ready for use. */
struct engine_task {
    void (*run)(struct engine_task *task);
    struct util_list node; /* the engine's */
    bool queued;
};

/* Runs the task at the end of the current round of input. For callbacks only. */
void engine_task_after_input(struct engine_task *task);

/*
 * Runs the task when the program next polls in vain, and at the latest after about a millisecond or
 * when the process exits.
 */
void engine_task_when_idle(struct engine_task *task);
void engine_task_cancel(struct engine_task *task);

/* Runs those tasks now. */
void engine_run_idle_tasks(void);

/* Polling */

/* Takes the lock for a program that polls, behind every thread that has other business. */
void engine_lock_to_poll(void);

/*
 * One round of progress on behalf of a program that found its CQ empty. If nothing has happened for
 * a while, it lets go of the lock and of the CPU for a moment.
 */
void engine_poll(void);

/* One round of input over every source, for a caller that is about to stop listening. */
void engine_drain(void);

/* Threads that sleep inside engine_poll. */
extern unsigned engine_sleeping_pollers;
void engine_wake_pollers(void);

/* A CQ has a new entry, which one of those threads may be waiting for. */
static inline void engine_note_completion(void)
{
    if (UTIL_UNLIKELY(engine_sleeping_pollers))
        engine_wake_pollers();
}

/* The program may sleep until an event (+1), or no longer does (-1): the thread stays alert. */
void engine_count_sleepers(int change);

/* A transport has placed a write for which the program gets no completion, and so may not poll. */
void engine_note_silent_write(void);

/* The same, but another completion came with it, so the program is polling after all. */
void engine_note_accompanied_write(void);

/* The life of the process */

/* Starts the thread if it is not running; a user of timers alone needs this. Returns 0 or -errno.
 */
int engine_start(void);

/* Either function may be NULL. */
struct engine_hooks {
    /*
     * In the child, after fork. The engine has already forgotten every watch, timer, poller and
     * task; close your descriptors and forget your state, without a word to any peer.
     */
    void (*forked)(void);
    /* The process is exiting: send what peers are still owed. */
    void (*exiting)(void);
    struct engine_hooks *next; /* the engine's */
    bool added;                /* the engine's */
};

/* Adding the same hooks again does nothing. They stay, in children too. */
void engine_add_hooks(struct engine_hooks *hooks);

/* Runs the idle tasks and the `exiting` hooks. exit() does so itself. It needs no lock. */
void engine_exit(void);
