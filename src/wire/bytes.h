/* Loads, stores and the bounds-checked cursor through which every parser reads. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define WIRE_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* The entry of a sparse table of names, or `otherwise`. */
#define WIRE_NAME(table, index, otherwise) \
    ((size_t)(index) < WIRE_COUNT(table) && (table)[index] ? (table)[index] : (otherwise))

/* Zeroes a struct in short pieces: for one long memset, compilers choose a slow string instruction.
 */
#define WIRE_CLEAR(pointer) wire_clear(pointer, sizeof(*(pointer)))

static inline void wire_clear(void *bytes, size_t count)
{
#pragma GCC unroll 8
    for (size_t done = 0; done < count; done += 64)
        memset((char *)bytes + done, 0, count - done < 64 ? count - done : 64);
}

static inline size_t wire_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline uint16_t wire_get16(const uint8_t *at)
{
    uint16_t value;

    memcpy(&value, at, sizeof(value));
    return be16toh(value);
}

static inline uint32_t wire_get24(const uint8_t *at)
{
    return (uint32_t)at[0] << 16 | wire_get16(at + 1);
}

static inline uint32_t wire_get32(const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof(value));
    return be32toh(value);
}

static inline uint64_t wire_get64(const uint8_t *at)
{
    uint64_t value;

    memcpy(&value, at, sizeof(value));
    return be64toh(value);
}

static inline uint16_t wire_get16le(const uint8_t *at)
{
    return __builtin_bswap16(wire_get16(at));
}

static inline uint32_t wire_get32le(const uint8_t *at)
{
    return __builtin_bswap32(wire_get32(at));
}

static inline uint64_t wire_get64le(const uint8_t *at)
{
    return __builtin_bswap64(wire_get64(at));
}

/* The stores return the place after the value. */
static inline uint8_t *wire_put16(uint8_t *at, uint16_t value)
{
    value = htobe16(value);
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

static inline uint8_t *wire_put24(uint8_t *at, uint32_t value)
{
    at[0] = (uint8_t)(value >> 16);
    return wire_put16(at + 1, (uint16_t)value);
}

static inline uint8_t *wire_put32(uint8_t *at, uint32_t value)
{
    value = htobe32(value);
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

static inline uint8_t *wire_put64(uint8_t *at, uint64_t value)
{
    value = htobe64(value);
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

static inline uint8_t *wire_put32le(uint8_t *at, uint32_t value)
{
    return wire_put32(at, __builtin_bswap32(value));
}

static inline uint8_t *wire_put_bytes(uint8_t *at, const void *bytes, size_t count)
{
    if (count)
        memcpy(at, bytes, count);
    return at + count;
}

/* Writes the 16 bytes of ::ffff:a.b.c.d in one store, so that a copy of them need not wait. */
static inline void wire_map_ipv4(uint8_t *mapped, const uint8_t *ipv4)
{
    uint32_t address;

    memcpy(&address, ipv4, sizeof(address));

    uint32_t __attribute__((vector_size(16))) words = {0, 0, htobe32(0xffff), address};

    memcpy(mapped, &words, sizeof(words));
}

struct wire_cursor {
    const uint8_t *at;
    size_t left;
};

static inline struct wire_cursor wire_cursor(const void *bytes, size_t count)
{
    return (struct wire_cursor){.at = bytes, .left = count};
}

/* Returns the next `count` bytes and steps over them, or NULL, without moving, if there are fewer.
 */
static inline const uint8_t *wire_take(struct wire_cursor *cursor, size_t count)
{
    const uint8_t *start = cursor->at;

    if (__builtin_expect(count > cursor->left || !start, 0))
        return NULL;
    cursor->at += count;
    cursor->left -= count;
    return start;
}
