/* Progress in a thread of the program: look where the work has been, and everywhere now and then.
 */
#include <sched.h>

#include "engine/internal.h"

/* While one source has all the work, how often the others get a look. */
#define SWEEP_PERIOD (50 * UTIL_US)
enum {
    POLLS_PER_CLOCK = 64
};

/* Sockets count as busy for this long after their last work. */
#define SOCKET_MEMORY (2 * UTIL_MS)

/*
 * A program that spins in vain may be keeping its peer off the CPU, so it yields. A yield that
 * takes long went to some other busy process instead, and is not tried again for a while.
 */
#define YIELD_AFTER (30 * UTIL_US)
#define YIELD_TOO_LONG UTIL_MS
#define YIELD_PAUSE (50 * UTIL_MS)

static unsigned polls_until_clock;
static bool rings_only; /* the recent work has all come from pollers, so a poll needs no syscall */
static bool worked, wants_yield;
static uint64_t sweep_time, work_time, no_yield_until;

static void look_around(void)
{
    uint64_t now = engine_now();
    bool sockets_busy = now - engine_socket_work_time < SOCKET_MEMORY;

    if (sockets_busy)
        rings_only = false;
    if (engine_hot && !rings_only && engine_hot->ready(engine_hot, EPOLLIN)) {
        engine_socket_work_time = now;
        worked = true;
    } else if (!(engine_hot || rings_only) || engine_timers_next() <= now) {
        sweep_time = 0;
    }
    /* What has just arrived goes to the program first, unless the others have waited long. */
    if (now - sweep_time >= (worked ? 4 * SWEEP_PERIOD : SWEEP_PERIOD)) {
        worked |= engine_sweep();
        sweep_time = now;
        ENGINE_SET(engine_program.swept, true);
    }
    if (worked) {
        work_time = now;
        engine_thread_bypassed(false);
    }
    worked = false;
    wants_yield = now - work_time >= YIELD_AFTER && now >= ENGINE_GET(no_yield_until);
    polls_until_clock = rings_only ? POLLS_PER_CLOCK : 0;
}

void engine_poll(void)
{
    engine_run_tasks(&engine_idle_tasks);
    if (engine_run_pollers())
        worked = rings_only = true;
    if (polls_until_clock)
        polls_until_clock--;
    else
        look_around();
    engine_run_tasks(&engine_input_tasks);
}

void engine_poll_done(void)
{
    if (UTIL_LIKELY(!wants_yield)) {
        engine_unlock();
        return;
    }
    uint64_t before = engine_time;

    wants_yield = false;
    engine_unlock();
    sched_yield();
    uint64_t after = util_now();
    if (after - before > YIELD_TOO_LONG)
        ENGINE_SET(no_yield_until, after + YIELD_PAUSE);
}
