/* Buffered output, with number formatting that is fast enough for millions of lines a second. */
#pragma once

#include <endian.h>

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

/* The rest write at `at` and return the place after what they wrote, without a terminator.
 * They may change bytes past that place. */

static inline char *inspect_put_text(char *at, const char *text)
{
    size_t length = strlen(text);

    return (char *)memcpy(at, text, length) + length; /* NOLINT: not meant to be terminated */
}

#define INSPECT_EIGHT_DIGITS 100000000
#define INSPECT_EACH_BYTE(byte) (UINT64_C(0x0101010101010101) * (byte))

/* The eight decimal digits as characters, the first in the lowest byte. */
static inline uint64_t inspect_spread_digits(uint32_t value)
{
    extern const char inspect_four_digits[40001];
    uint32_t high, low;

    memcpy(&high, inspect_four_digits + (size_t)(value / 10000) * 4, sizeof(high));
    memcpy(&low, inspect_four_digits + (size_t)(value % 10000) * 4, sizeof(low));
    return le32toh(high) | (uint64_t)le32toh(low) << 32;
}

/* The last `width` of eight such characters. */
static inline char *inspect_put_spread(char *at, uint64_t digits, unsigned width)
{
    digits = htole64(digits >> 8 * (8 - width));
    memcpy(at, &digits, sizeof(digits));
    return at + width;
}

/* Exactly `width` digits, from 1 to 16, of a value that has no more. */
static inline char *inspect_put_digits(char *at, uint64_t value, unsigned width)
{
    if (width > 8) {
        at = inspect_put_spread(at, inspect_spread_digits((uint32_t)(value / INSPECT_EIGHT_DIGITS)),
                                width - 8);
        value %= INSPECT_EIGHT_DIGITS;
    }
    return inspect_put_spread(at, inspect_spread_digits((uint32_t)value), UTIL_MIN(width, 8));
}

char *inspect_put_long_number(char *at, uint64_t value);

static inline char *inspect_put_number(char *at, uint64_t value)
{
    if (value < 10) {
        *at = (char)('0' + value);
        return at + 1;
    }
    if (value >= INSPECT_EIGHT_DIGITS)
        return inspect_put_long_number(at, value);

    uint64_t digits = inspect_spread_digits((uint32_t)value);
    unsigned zeros = (unsigned)__builtin_ctzll(digits ^ INSPECT_EACH_BYTE('0')) / 8;

    return inspect_put_spread(at, digits, 8 - zeros);
}

static inline char *inspect_put_nibbles(char *at, uint32_t value, unsigned width)
{
    uint64_t digits = value;

    digits = (digits | digits << 16) & UINT64_C(0x0000ffff0000ffff);
    digits = (digits | digits << 8) & UINT64_C(0x00ff00ff00ff00ff);
    digits = __builtin_bswap64((digits | digits << 4) & INSPECT_EACH_BYTE(0xf));

    uint64_t letters = (digits + INSPECT_EACH_BYTE(6)) >> 4 & INSPECT_EACH_BYTE(1);

    return inspect_put_spread(at, digits + INSPECT_EACH_BYTE('0') + letters * ('a' - '0' - 10),
                              width);
}

/* "0x" and at least `width` digits, up to 16. */
static inline char *inspect_put_hex(char *at, uint64_t value, unsigned width)
{
    unsigned needed = (67 - (unsigned)__builtin_clzll(value | 1)) / 4;

    width = UTIL_MAX(width, needed);
    at = inspect_put_text(at, "0x");
    if (width > 8)
        at = inspect_put_nibbles(at, (uint32_t)(value >> 32), width - 8);
    return inspect_put_nibbles(at, (uint32_t)value, UTIL_MIN(width, 8));
}

/* As inspect_host_text, from a cache. */
char *inspect_put_host(char *at, const struct in6_addr *host);
