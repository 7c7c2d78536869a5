/*
 * Who makes progress, and when.
 *
 * A process starts with one engine, the root. Threads of the program that would contend for it get
 * further engines (verbs/lanes.h), so code runs in one of two ways:
 *
 *  - With one engine's lock: posting, polling, pollers, tasks, and the watches and timers that are
 *    marked for it. It may change what runs on that engine, and only read all else.
 *  - With every engine's lock: whatever calls engine_enter, and all other watches and timers. It
 *    may change anything. So keys, tables and settings are read with no lock of their own, and a
 *    change to them is final once it is made.
 *
 * The order of locks is: a QP's batch or a CQ's poll lock; the root's; the other engines', as they
 * were made; and last a leaf, which is a mutex around the little that two engines both change (a
 * queue of events, say). A leaf is taken only under an engine's lock, so fork finds it free. The
 * holder of one engine's lock never waits for another's: it lets go of its own first.
 *
 * Callbacks run in the engine's thread, or in a thread of the program that polls or waits. So a
 * callback must not block, must leave errno alone on the data path, and must not reach a
 * cancellation point there: see util/sys.h.
 *
 * Unless it says otherwise, a function here needs the engine's lock.
 */
#pragma once

#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>

#include "common/util/cache.h"
#include "common/util/clock.h"
#include "common/util/list.h"
#include "common/util/table.h"

enum {
    ENGINE_MAX = 32, /* in a process */
    ENGINE_SLEEPER_FDS = 2
};

/* A zeroed timer with `expired` filled in is ready for use. */
struct engine_timer {
    void (*expired)(struct engine_timer *timer);
    uint64_t deadline;
    struct engine_timer *child, *sibling, *back; /* the engine's */
    bool armed;
    bool own_lock; /* `expired` needs no other engine's lock */
};

/* A descriptor. */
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
     * the others and with one lock, and the others with cancellation held off and errno kept.
     */
    bool data;
    bool own_lock;   /* `ready` needs no other engine's lock, though this is no data socket */
    uint32_t events; /* the engine's */
    bool watched;    /* the engine's */
};

/* A source of work that shows in memory. */
struct engine_poller {
    /* Does a bounded amount of work, and returns whether there was any. */
    bool (*poll)(struct engine_poller *poller);
    /*
     * A thread is about to sleep (true), or has woken (false). From a call with true until the
     * next, new work must make a watched descriptor ready. Returns whether work is there already.
     * It may be NULL.
     */
    bool (*sleep)(struct engine_poller *poller, bool sleeping);
    struct util_list node; /* the engine's */
};

/*
 * Work that is deferred so that it can share a system call with what comes next. A zeroed task with
 * `run` filled in is ready for use.
 */
struct engine_task {
    void (*run)(struct engine_task *task);
    struct util_list node; /* the engine's */
    bool queued;
};

/* One wait of a thread of the program, for something that the engine's work may bring about. */
struct engine_sleeper {
    struct pollfd *fds; /* what it waits for, and room for ENGINE_SLEEPER_FDS more */
    unsigned count;
    const sigset_t *mask; /* as for ppoll */
    uint64_t deadline;
    const void *queue;   /* it takes the first event for this; with NULL, any event ends the wait */
    bool done;           /* that has happened */
    uint64_t begin_time; /* the engine's */
};

/* An object's part in fork and exit. Either function may be NULL. The last added runs first. */
struct engine_hooks {
    /*
     * In the child, after fork. The engine has already forgotten every watch, timer, poller and
     * task; close your descriptors and forget your state, and send nothing to any peer.
     */
    void (*forked)(struct engine_hooks *hooks);
    /* The process is exiting: send what peers are still owed. */
    void (*exiting)(struct engine_hooks *hooks);
    struct engine_hooks *next; /* the engine's */
    bool added;                /* the engine's */
};

/* Other folders read the first group. The rest belongs to the file that is named beside it. */
struct engine {
    /* As of the last engine_now. While there is work it is at most a millisecond old. */
    _Alignas(UTIL_APART) uint64_t time;
    struct engine *root, *sibling; /* the first of its process, and the next */
    unsigned index;                /* the root's is 0 */
    bool contended;                /* the program has had to wait for it; anyone may clear this */

    uint64_t (*clock)(void);
    bool simulated;

    struct engine_lock {                       /* lock.c */
        uint32_t state;                        /* a futex */
        uint32_t waiters, sleepers, deferring; /* sleepers are waiters too */
        void *holder;
        bool all;                      /* the holder has taken every engine's */
        int cancel_state, saved_errno; /* what engine_leave restores */
    } lock;

    /* What the program has done since the thread last cleared the flag. */
    struct {
        bool called; /* took the lock on the data path */
        bool polled; /* polled a CQ */
        bool swept;  /* served the descriptors and the timers too */
    } program;

    struct engine_timer *timers; /* timer.c */

    struct engine_sources { /* sources.c */
        struct util_list pollers, idle_tasks;
        struct util_table watches; /* by address */
        int epoll_fd;
        /* Changes whenever events that were read without the lock may have gone stale. */
        unsigned generation;
        unsigned sleeping_threads;
        /* The events being served: a callback may remove a watch that has one. */
        struct epoll_event *events;
        int event_count;
        /* The data socket that last had work, when, and for how many rounds no other had any. */
        struct engine_watch *last_busy;
        uint64_t socket_time;
        unsigned last_busy_rounds;
        struct engine_watch *hot; /* the same, once it counts as the only busy one */
    } sources;

    struct engine_polling { /* poll.c */
        unsigned until_clock;
        bool pollers_only; /* the recent work has all come from pollers, and needs no system call */
        bool worked;
        uint64_t sweep_time, work_time, oversubscribed_until;
        uint64_t clock_time, spin_start; /* when it was last polled, and since when unbroken */
        uint64_t longest_sleep;
        unsigned sleepers; /* threads that sleep inside engine_poll */
        int wake_fd;
        bool woken;
    } polling;

    struct engine_sleepers { /* sleeper.c */
        bool trusted;        /* they serve the sources, and the thread stands by */
        bool began;          /* one has begun to serve since the thread last cleared this */
        bool recalled;
        uint64_t server, tickets; /* the ticket of the one that is serving, or 0; the last given */
        uint64_t end_time;        /* of the last wait */
        uint64_t streak;
        uint64_t debt;                /* the time between waits, beyond what is allowed for each */
        struct engine_sleeper *awake; /* the server, while it runs callbacks */
        unsigned penalty;
        /* The descriptor that last woke one, and for how many rounds no other was ready. */
        struct engine_watch *waker;
        unsigned waker_rounds;
    } sleepers;

    struct engine_thread { /* thread.c */
        bool running;
        uint32_t standby; /* a futex */
        bool sleeping;    /* it or a sleeper is, so a new deadline needs the alarm */
        bool serving;     /* the holder of the lock is this thread */
        bool placed;      /* this round, it placed a Write that the program may be spinning on */
        bool woken;
        int armed_cqs;
        unsigned alert_credit, spins, misses;
        unsigned awaited_writes; /* placed by the thread since the program last polled */
        uint64_t program_time, work_time, alarm_time, arming_time, wary_until;
        struct engine_watch wake_up, alarm;
        struct engine_timer idle_timer;
    } thread;

    struct engine_hooks *hooks; /* life.c */
    pid_t pid;                  /* a child of vfork shares our memory, and must leave it alone */
    bool forking, exited;
    struct engine *next;
};

/*
 * Makes a root, and opens nothing. It must last as long as the process. One with a `clock` of its
 * own is a simulation's, which may have several: it starts no thread.
 */
void engine_init(struct engine *engine, uint64_t (*clock)(void));

/* With every lock: adds an engine, whose lock is then held too. Returns NULL if it cannot. */
struct engine *engine_add(struct engine *root);

/* Declares `each`, for the root and every engine that has been added to it. */
#define engine_for_each(each, any) \
    for (struct engine * (each) = (any)->root; each; (each) = (each)->sibling)

/* Starts the thread if it is not running, as a user of timers alone must. Returns 0 or -errno. */
int engine_start(struct engine *engine);

/* The lock */

/* For the data path. The holder must not reach a cancellation point or change errno. */
void engine_lock(struct engine *engine);
void engine_unlock(struct engine *engine);

/* For everything else: takes every lock, holds off cancellation, and restores errno on leaving. */
void engine_enter(struct engine *engine);
void engine_leave(struct engine *engine);

static inline void engine_leave_block(struct engine *const *held)
{
    engine_leave(*held);
}

/* A declaration that enters the engine, and leaves it when the block ends. */
#define ENGINE_HOLD(engine_)                                                             \
    __attribute__((cleanup(engine_leave_block))) struct engine *held_engine = (engine_); \
    engine_enter(held_engine)

/* For a wait in the middle of a call: lets go of the locks, and keeps what engine_leave restores.
 */
struct engine_lock engine_suspend(struct engine *engine);
void engine_resume(struct engine *engine, struct engine_lock entry);

/* Whether the holder of this engine's lock has every engine's. */
static inline bool engine_holds_all(const struct engine *engine)
{
    return engine->lock.all || !engine->root->sibling;
}

/* Whether this thread holds any engine's lock, as it may in a signal handler. It needs none. */
bool engine_holds_any_lock(void);

/* Takes the lock for a program that polls, behind every thread that has other business. */
void engine_lock_to_poll(struct engine *engine);

/*
 * Calls `work` while no engine runs, from any thread or signal handler. An engine whose lock cannot
 * be had within `patience` is left running, and `stopped` is then false.
 */
void engine_stop_all(uint64_t patience, void (*work)(void *argument, bool stopped), void *argument);

/* Time */

/* Reads the clock. */
static inline uint64_t engine_now(struct engine *engine)
{
    return engine->time = engine->clock();
}

/* The time to within about a millisecond. It reads the clock only if the thread is asleep. */
static inline uint64_t engine_recent(struct engine *engine)
{
    return UTIL_UNLIKELY(engine->thread.sleeping) ? engine_now(engine) : engine->time;
}

/* Arms the timer, or moves it, to fire once at `deadline`; UTIL_NEVER cancels. It cannot fail. */
void engine_timer_set(struct engine *engine, struct engine_timer *timer, uint64_t deadline);
void engine_timer_cancel(struct engine *engine, struct engine_timer *timer);

/* With every lock: the timer, if it is armed, fires on another engine. */
void engine_timer_move(struct engine *from, struct engine *to, struct engine_timer *timer);

/* The earliest deadline, or UTIL_NEVER. */
uint64_t engine_timers_next(const struct engine *engine);

/* Fires what is due at engine->time. The engine does this itself; a simulation calls it instead. */
void engine_timers_run(struct engine *engine);

/* Sources of work */

/* Starts watching, or changes the events. The first call starts the thread. Returns 0 or -errno. */
int engine_watch(struct engine *engine, struct engine_watch *watch, uint32_t events);

/* Stops watching, if it was. Call it before closing the descriptor. */
void engine_unwatch(struct engine *engine, struct engine_watch *watch);

/* With every lock: another engine watches it, if it is watched. On failure none does. */
int engine_watch_move(struct engine *from, struct engine *to, struct engine_watch *watch);

void engine_add_poller(struct engine *engine, struct engine_poller *poller);
void engine_remove_poller(struct engine *engine, struct engine_poller *poller);

/* A poller has work that came about without the thread, which may be asleep. */
void engine_note_pending_work(struct engine *engine);

/*
 * Runs the task when the program next finds a CQ empty, and at the latest after about a millisecond
 * or when the process exits.
 */
void engine_task_when_idle(struct engine *engine, struct engine_task *task);
void engine_task_cancel(struct engine *engine, struct engine_task *task);

/* Runs those tasks now. */
void engine_run_idle_tasks(struct engine *engine);

/* Polling */

/*
 * One round of progress on behalf of a program that found its CQ empty. If nothing has happened for
 * a while, it lets go of the CPU for a moment. It may let go of the lock meanwhile.
 */
void engine_poll(struct engine *engine);

/* With every lock: reads every engine's sources, for a caller that is about to stop listening. */
void engine_drain(struct engine *engine);

void engine_wake_pollers(struct engine *engine);

/* A CQ has a new entry, which a thread that sleeps inside engine_poll may be waiting for. */
static inline void engine_note_completion(struct engine *engine)
{
    if (UTIL_UNLIKELY(engine->polling.sleepers))
        engine_wake_pollers(engine);
}

/*
 * A CQ has been armed (+1) or disarmed (-1). The program may sleep on one, so the thread serves,
 * until the program has shown that it polls instead.
 */
void engine_count_armed(struct engine *engine, int change);

/*
 * A transport has placed a Write for which the program gets no completion. Unless `polling`, which
 * says that another completion came with it, the program may be spinning on the memory instead.
 */
void engine_note_write(struct engine *engine, bool polling);

/* Sleeping */

/* Begins a wait. If it returns true, call one of the next two before letting go of the lock. */
bool engine_sleeper_begin(struct engine *engine, struct engine_sleeper *sleeper);

/*
 * Sleeps on the sleeper's descriptors and the engine's sources, and serves those, for about two
 * ticks. It lets go of the lock meanwhile, and is no cancellation point. Returns how many of the
 * descriptors are ready, or -errno: -EINTR if a signal handler has run. Unless one is ready or
 * `done` is set, the engine's thread serves again, and the caller may block as it likes.
 */
int engine_sleeper_serve(struct engine *engine, struct engine_sleeper *sleeper);
void engine_sleeper_decline(struct engine *engine);

/* An event has been put into `queue`. Returns whether the sleeper that brought it takes it. */
bool engine_sleeper_takes_event(struct engine *engine, const void *queue);

/* The thread goes back to the program. */
void engine_sleeper_end(struct engine *engine, const struct engine_sleeper *sleeper);

/* The life of the process */

/* They run with every lock. Adding the same again does nothing. They stay, in children too. */
void engine_add_hooks(struct engine *engine, struct engine_hooks *hooks);

/* Runs every engine's idle tasks and `exiting` hooks. exit() does so itself. It needs no lock. */
void engine_exit(void);
