/* Buffered output, with number formatting that is fast enough for millions of lines a second. */
#pragma once

#include "inspect/support.h"

#define INSPECT_OUT_SIZE 65536
#define INSPECT_OUT_ROOM 2048

struct inspect_out {
    int fd;
    int error; /* the errno of the first write that failed */
    size_t used;
    char buffer[INSPECT_OUT_SIZE];
};

void inspect_out_flush(struct inspect_out *out);

/* Returns a place for up to INSPECT_OUT_ROOM bytes. inspect_out_end takes the place after them. */
static inline char *inspect_out_begin(struct inspect_out *out)
{
    if (out->used > INSPECT_OUT_SIZE - INSPECT_OUT_ROOM)
        inspect_out_flush(out);
    return out->buffer + out->used;
}

static inline void inspect_out_end(struct inspect_out *out, const char *end)
{
    out->used = (size_t)(end - out->buffer);
}

void inspect_out_text(struct inspect_out *out, const char *text);

/* The result is cut at INSPECT_OUT_ROOM bytes. */
void inspect_out_format(struct inspect_out *out, const char *format, ...) UTIL_PRINTF(2, 3);

/* The rest write at `at` and return the place after what they wrote, without a terminator. */

static inline char *inspect_put_text(char *at, const char *text)
{
    size_t length = strlen(text);

    return (char *)memcpy(at, text, length) + length; /* NOLINT: not meant to be terminated */
}

/* Exactly `width` digits. */
static inline char *inspect_put_digits(char *at, uint64_t value, unsigned width)
{
    extern const char inspect_digit_pairs[200];
    unsigned left = width;

    for (; left >= 2; left -= 2, value /= 100)
        memcpy(at + left - 2, inspect_digit_pairs + value % 100 * 2, 2);
    if (left)
        at[0] = (char)('0' + value % 10);
    return at + width;
}

static inline char *inspect_put_number(char *at, uint64_t value)
{
    unsigned width = 1;

    for (uint64_t limit = 10; width < 20 && value >= limit; limit *= 10)
        width++;
    return inspect_put_digits(at, value, width);
}

/* "0x" and at least `width` digits. */
static inline char *inspect_put_hex(char *at, uint64_t value, unsigned width)
{
    unsigned needed = (67 - (unsigned)__builtin_clzll(value | 1)) / 4;

    width = UTIL_MAX(width, needed);
    *at++ = '0';
    *at++ = 'x';
    for (unsigned i = width; i--; value >>= 4)
        at[i] = "0123456789abcdef"[value & 0xf];
    return at + width;
}

/* As inspect_host_text, from a cache. */
char *inspect_put_host(char *at, const struct in6_addr *host);
