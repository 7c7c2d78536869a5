/* A stable hash of bytes (FNV-1a), for names that every process must derive alike. */
#pragma once

#include "common/util/base.h"

#define UTIL_HASH_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t util_hash(uint64_t hash, const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}
