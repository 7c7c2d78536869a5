/*
 * What glibc's malloc shows of the pages that a free takes: a block with a mapping of its own goes
 * whole, and the main arena lowers the break.
 */
#pragma once

#include "common/util/base.h"

enum {
    UNMAPPING_CHUNK_HEADER = 2 * sizeof(size_t),
    /* In the word before a block, which holds the size of its chunk. */
    UNMAPPING_CHUNK_IS_MAPPED = 2,
    UNMAPPING_CHUNK_FLAGS = 7,
};

extern void *__curbrk;

/* glibc's idea of the break, which costs no system call. */
static inline uintptr_t unmapping_known_break(void)
{
    return (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED);
}

static inline bool unmapping_chunk_is_mapped(const void *block)
{
    return ((const size_t *)block)[-1] & UNMAPPING_CHUNK_IS_MAPPED;
}

static inline size_t unmapping_chunk_size(const void *block)
{
    return ((const size_t *)block)[-1] & ~(size_t)UNMAPPING_CHUNK_FLAGS;
}

/* A mapped chunk's first word is its offset in the mapping. */
static inline uintptr_t unmapping_chunk_mapping(const void *block, size_t *length)
{
    size_t offset = ((const size_t *)block)[-2];

    *length = offset + unmapping_chunk_size(block);
    return (uintptr_t)block - UNMAPPING_CHUNK_HEADER - offset;
}
