/* Monotonic time, in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define UTIL_US UINT64_C(1000)
#define UTIL_MS UINT64_C(1000000)
#define UTIL_SECOND UINT64_C(1000000000)
#define UTIL_NEVER UINT64_MAX

static inline uint64_t util_clock(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * UTIL_SECOND + (uint64_t)time.tv_nsec;
}

static inline struct timespec util_timespec(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / UTIL_SECOND),
                             (long)(nanoseconds % UTIL_SECOND)};
}

static inline uint64_t util_now(void)
{
    return util_clock(CLOCK_MONOTONIC);
}
