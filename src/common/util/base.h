/* Small macros that every folder uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UTIL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define UTIL_CONTAINER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Both evaluate their arguments twice. */
#define UTIL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define UTIL_MAX(a, b) ((a) > (b) ? (a) : (b))

#define UTIL_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UTIL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define UTIL_COLD __attribute__((cold, noinline))
/* For the root of a path that every message takes: inlines all that it calls and is not cold. */
#define UTIL_FLAT __attribute__((flatten))
#define UTIL_INLINE inline __attribute__((always_inline))
#define UTIL_OUT_OF_LINE __attribute__((noinline))
#define UTIL_UNUSED __attribute__((unused))
#define UTIL_FALLTHROUGH __attribute__((fallthrough))
#define UTIL_PRINTF(string, first) __attribute__((format(printf, string, first)))

/* Keeps earlier stores before later loads, as two sides that each set a flag and look need. */
static inline void util_full_fence(void)
{
    int word = 0;

    /* A locked instruction is cheaper than x86's own fence, and ThreadSanitizer knows no fences. */
#if defined(__x86_64__) || defined(__SANITIZE_THREAD__)
    __atomic_fetch_or((volatile int *)&word, 0, __ATOMIC_SEQ_CST);
#else
    (void)word;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

static inline void util_prefetch_to_write(const void *address)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* One turn of a loop that waits for another CPU. */
static inline void util_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* memcpy, but with no call for the lengths of one or two words. */
static inline void util_copy_short(void *to, const void *from, size_t length)
{
    if (length < 8 || length > 16) {
        __builtin_memcpy(to, from, length);
        return;
    }
    __builtin_memcpy(to, from, 8);
    __builtin_memcpy((char *)to + length - 8, (const char *)from + length - 8, 8);
}

/* The smallest power of two that is at least `value`, which is at most 2^31. */
static inline uint32_t util_power_of_two(uint32_t value)
{
    return value <= 1 ? 1 : 1U << (32 - __builtin_clz(value - 1));
}

/* Rounds up to a multiple of `unit`, a power of two. */
static inline size_t util_align(size_t value, size_t unit)
{
    return (value + unit - 1) & ~(unit - 1);
}
