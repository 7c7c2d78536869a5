/* Progress in a thread of the program: it polls the busy sources, and all of them now and then. */
#include <poll.h>
#include <sched.h>

#include "common/util/sys.h"
#include "device/engine/internal.h"

/*
 * A thread that keeps finding its CQ empty may be keeping its peer off the CPU, so it yields. A
 * yield that takes a whole tick shows that the CPU is oversubscribed. For a while after that the
 * thread sleeps instead, until there is work: that leaves others the CPU, and gets it back sooner.
 */
#define YIELD_AFTER (30 * UTIL_US)
#define SLEEP_AFTER (2 * YIELD_AFTER)
#define OVERSUBSCRIBED_FOR (100 * UTIL_MS)
/* Within a spin. A loop that sleeps in poll or epoll_wait pauses for a millisecond at least. */
#define LONGEST_PAUSE (ENGINE_TICK / 2)
#define SHORTEST_SPIN (4 * ENGINE_SPIN)

enum {
    POLLS_PER_CLOCK = 64,
    /* Only a thread that does little but poll sleeps: one that polls this often in SLEEP_AFTER. */
    POLLS_BEFORE_SLEEP = 16
};

/* Since when this thread has seen no work, and how often it has polled meanwhile. */
static __thread struct {
    uint64_t since;
    unsigned polls;
} idle __attribute__((tls_model("initial-exec")));

bool engine_program_spins(const struct engine *engine)
{
    const struct engine_polling *polling = &engine->polling;

    return engine->time - polling->clock_time <= LONGEST_PAUSE &&
           polling->clock_time - polling->spin_start >= SHORTEST_SPIN;
}

/* Reads the clock, and serves the sockets if it is time. Returns whether to back off. */
static UTIL_OUT_OF_LINE bool poll_sockets(struct engine *engine)
{
    struct engine_polling *polling = &engine->polling;
    struct engine_watch *hot = engine->sources.hot;
    uint64_t now = engine_now(engine);

    if (now - polling->clock_time > LONGEST_PAUSE)
        polling->spin_start = now;
    polling->clock_time = now;
    if (now - engine->sources.socket_time < ENGINE_RECENT)
        polling->pollers_only = false;
    if (hot && !polling->pollers_only && hot->ready(hot, EPOLLIN)) {
        engine->sources.socket_time = now;
        polling->worked = true;
    } else if (!(engine->sources.hot || polling->pollers_only) ||
               engine_timers_next(engine) <= now) {
        polling->sweep_time = 0;
    }
    /* What has just arrived goes to the program first, unless the others have waited long. */
    if (now - polling->sweep_time >= (polling->worked ? 4 * ENGINE_SPIN : ENGINE_SPIN)) {
        polling->worked |= engine_sweep(engine);
        polling->sweep_time = now;
        ENGINE_SET(engine->program.swept, true);
    }
    if (polling->worked) {
        polling->work_time = now;
        engine_thread_bypassed(engine, false);
    }
    polling->worked = false;
    polling->until_clock = polling->pollers_only ? POLLS_PER_CLOCK : 0;
    if (idle.since < polling->work_time) {
        idle.since = polling->work_time;
        idle.polls = 0;
    }
    return now - idle.since >= YIELD_AFTER;
}

static inline bool poll_once(struct engine *engine)
{
    struct engine_polling *polling = &engine->polling;

    engine_run_idle_tasks(engine);
    if (engine_run_pollers(engine))
        polling->worked = polling->pollers_only = true;
    idle.polls++;
    if (!polling->until_clock)
        return poll_sockets(engine);
    polling->until_clock--;
    return false;
}

void engine_wake_pollers(struct engine *engine)
{
    const uint64_t one = 1;

    if (!engine->polling.woken)
        util_write(engine->polling.wake_fd, &one, sizeof(one));
    engine->polling.woken = true;
}

/* Lets go of the lock until a descriptor is ready, a CQ gets an entry, or the time is up. */
static void wait_for_work(struct engine *engine, uint64_t nanoseconds)
{
    struct engine_polling *polling = &engine->polling;
    struct pollfd sources[] = {{.fd = engine->sources.epoll_fd, .events = POLLIN},
                               {.fd = polling->wake_fd, .events = POLLIN}};
    struct timespec limit = util_timespec(nanoseconds);
    uint64_t count;

    polling->sleepers++;
    engine_unlock(engine);
    util_syscall(SYS_ppoll, (long)sources, UTIL_COUNT(sources), (long)&limit, 0, 0);
    engine_lock_to_poll(engine);
    if (--polling->sleepers == 0 && polling->woken) {
        util_read(polling->wake_fd, &count, sizeof(count));
        polling->woken = false;
    }
}

static void sleep_briefly(struct engine *engine)
{
    bool ready = engine_pollers_sleep(engine, true);
    uint64_t next = engine_timers_next(engine);
    uint64_t until_timer = next - UTIL_MIN(next, engine->time);

    /* The last thread to wake clears wake_fd, so none may join them meanwhile. */
    if (!ready && !engine->polling.woken)
        wait_for_work(engine, UTIL_MIN(engine->polling.longest_sleep, until_timer));
    engine_pollers_sleep(engine, false);
    engine->polling.until_clock = 0;
    engine->polling.sweep_time = 0;
}

static void yield(struct engine *engine)
{
    uint64_t before = engine->time;

    engine_unlock(engine);
    sched_yield();
    engine_lock_to_poll(engine);
    if (engine_now(engine) - before > ENGINE_TICK)
        engine->polling.oversubscribed_until = engine->time + OVERSUBSCRIBED_FOR;
}

static void UTIL_COLD back_off(struct engine *engine)
{
    uint64_t waited = engine->time - idle.since;

    if (engine->time >= engine->polling.oversubscribed_until) {
        yield(engine);
    } else if (waited >= SLEEP_AFTER) {
        bool only_polls = idle.polls >= POLLS_BEFORE_SLEEP * (waited / SLEEP_AFTER);

        if (only_polls)
            sleep_briefly(engine);
        idle.since = engine_now(engine) - (only_polls ? YIELD_AFTER : 0);
        idle.polls = 0;
    }
    /* So that "empty" is not a time slice old by when the program hears it. */
    poll_once(engine);
}

UTIL_OUT_OF_LINE UTIL_FLAT void engine_poll(struct engine *engine)
{
    if (UTIL_UNLIKELY(poll_once(engine)))
        back_off(engine);
}
