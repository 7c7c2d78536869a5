#include "watch/layer/clock.h"

#define LONGEST_READING 1000            /* cycles; a longer one was interrupted */
#define MEASUREMENT (UINT64_C(1) << 22) /* cycles, at least */

WATCH_THREAD_LOCAL struct watch_clock watch_clock;

uint64_t watch_read_clock(void)
{
#if defined(__x86_64__)
    struct watch_clock *clock = &watch_clock;
    uint64_t before = __builtin_ia32_rdtsc(), time = util_now(), cycles = __builtin_ia32_rdtsc();

    if (cycles - before > LONGEST_READING)
        return time;
    if (cycles - clock->earlier_cycles >= MEASUREMENT) {
        uint64_t rate = (uint64_t)(((unsigned __int128)(time - clock->earlier_time) << 32) /
                                   (cycles - clock->earlier_cycles));

        clock->steady = UTIL_MAX(rate, clock->rate) - UTIL_MIN(rate, clock->rate) < rate / 1024;
        clock->rate = rate;
        clock->earlier_cycles = cycles;
        clock->earlier_time = time;
    }
    clock->cycles = cycles;
    clock->time = time;
    clock->span = clock->steady ? WATCH_CLOCK_SPAN : 0;
    return time;
#else
    return util_now();
#endif
}
