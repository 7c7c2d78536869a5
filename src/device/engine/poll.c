/* Progress in a thread of the program: look where the work has been, and everywhere now and then.
 */
#include <sched.h>

#include "device/engine/internal.h"

/* While one source has all the work, how often the others get a look. */
#define SWEEP_PERIOD (50 * UTIL_US)
enum {
    POLLS_PER_CLOCK = 64
};

/* Sockets count as busy for this long after their last work. */
#define SOCKET_MEMORY (2 * UTIL_MS)

/*
 * A program that spins in vain may be keeping its peer off the CPU, so it yields. A yield that
 * takes long shows that other busy processes want the CPU too. For a while after that the program
 * naps instead, until there is work: that leaves them the CPU, and gets it back sooner.
 */
#define YIELD_AFTER (30 * UTIL_US)
#define YIELD_TOO_LONG UTIL_MS
#define CROWDED_FOR (100 * UTIL_MS)
#define NAP_AFTER (60 * UTIL_US)
#define NAP (500 * UTIL_US)
/* Only a program that does little but poll naps: one that polls this often in NAP_AFTER. */
enum {
    POLLS_BEFORE_NAP = 16
};

static unsigned polls_until_clock, polls_in_vain;
static bool rings_only; /* the recent work has all come from pollers, so a poll needs no syscall */
static bool worked, in_vain;
static uint64_t sweep_time, work_time, crowded_until;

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
        polls_in_vain = 0;
        engine_thread_bypassed(false);
    }
    worked = false;
    polls_in_vain += rings_only ? POLLS_PER_CLOCK : 1;
    in_vain = now - work_time >= YIELD_AFTER;
    polls_until_clock = rings_only ? POLLS_PER_CLOCK : 0;
}

static inline void poll_once(void)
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

static void nap(void)
{
    bool ready = engine_pollers_sleep(true);
    uint64_t next = engine_timers_next();
    uint64_t length = UTIL_MIN(NAP, next - UTIL_MIN(next, engine_time));

    if (!ready)
        engine_nap(length);
    engine_pollers_sleep(false);
    polls_until_clock = 0;
    sweep_time = 0;
}

static void yield(void)
{
    uint64_t before = engine_time;

    engine_unlock();
    sched_yield();
    engine_lock_to_poll();
    if (engine_now() - before > YIELD_TOO_LONG)
        crowded_until = engine_time + CROWDED_FOR;
}

static void UTIL_COLD give_way(void)
{
    uint64_t waited = engine_time - work_time;

    if (engine_time >= crowded_until) {
        yield();
    } else if (waited >= NAP_AFTER) {
        bool only_polls = polls_in_vain >= POLLS_BEFORE_NAP * (waited / NAP_AFTER);

        if (only_polls)
            nap();
        work_time = engine_now() - (only_polls ? YIELD_AFTER : 0);
        polls_in_vain = 0;
    }
}

UTIL_OUT_OF_LINE void engine_poll(void)
{
    poll_once();
    if (UTIL_UNLIKELY(in_vain)) {
        in_vain = false;
        give_way();
        /* So that "empty" is not a time slice old by when the program hears it. */
        poll_once();
        in_vain = false;
    }
}
