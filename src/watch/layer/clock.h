/* CLOCK_MONOTONIC for the data path, where reading it twice would cost as much as all the rest. */
#pragma once

#include "common/util/clock.h"
#include "watch/layer/lock.h"

/* For so many cycles after a reading of the clock, the time is reckoned from the CPU's counter. */
#define WATCH_CLOCK_SPAN (UINT64_C(1) << 18)

struct watch_clock {
    uint64_t cycles, time; /* at that reading */
    uint64_t span;         /* WATCH_CLOCK_SPAN, or 0 while the counter's rate is in doubt */
    uint64_t rate;         /* nanoseconds in 2^32 cycles */
    uint64_t earlier_cycles, earlier_time; /* a reading to measure the rate from */
    bool steady;                           /* the last two measurements agreed */
};

extern WATCH_HIDDEN WATCH_THREAD_LOCAL struct watch_clock watch_clock;

uint64_t watch_read_clock(void) WATCH_HIDDEN;

/* If `precise`, it is within a fraction of a microsecond of util_now; else up to 10 ms early. */
static UTIL_INLINE uint64_t watch_now(bool precise)
{
    if (!precise)
        return util_clock(CLOCK_MONOTONIC_COARSE);
#if defined(__x86_64__)
    uint64_t cycles = __builtin_ia32_rdtsc() - watch_clock.cycles;

    if (UTIL_LIKELY(cycles < watch_clock.span))
        return watch_clock.time + (cycles * watch_clock.rate >> 32);
#endif
    return watch_read_clock();
}
