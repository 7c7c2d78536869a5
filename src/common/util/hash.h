/* Hashes. None is cryptographic. */
#pragma once

#include "common/util/base.h"

#define UTIL_HASH_START UINT64_C(0xcbf29ce484222325)

/* A stable hash of bytes (FNV-1a), for names that every process must derive alike. */
static inline uint64_t util_hash(uint64_t hash, const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

/* Extends a table's key by a number. The result depends only on key ^ value. */
static inline uint64_t util_mix(uint64_t key, uint64_t value)
{
    key = (key ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    key = (key ^ key >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return key ^ key >> 32;
}
