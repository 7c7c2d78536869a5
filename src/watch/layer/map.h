/*
 * A table from 64-bit keys to pointers that any thread reads without writing to shared memory. One
 * thread at a time changes it. A zeroed one is empty. It never shrinks.
 */
#pragma once

#include "watch/layer/lock.h"

struct watch_map_slots {
    struct watch_map_slots *smaller; /* kept, since a reader may still be in it */
    uint32_t mask;
    struct watch_map_slot {
        _Atomic uint64_t key;
        void *_Atomic value; /* NULL in a free slot */
    } slot[];
};

struct watch_map {
    struct watch_map_slots *_Atomic slots;
    _Atomic uint32_t version; /* odd while entries move */
    uint32_t count;
};

static inline uint32_t watch_map_hash(uint64_t key)
{
    return (uint32_t)((key * UINT64_C(0x9e3779b97f4a7c15)) >> 32);
}

void watch_map_wait(void) UTIL_COLD;

static inline void *watch_map_get(const struct watch_map *map, uint64_t key)
{
    for (;; watch_map_wait()) {
        uint32_t version = atomic_load_explicit(&map->version, memory_order_acquire);
        struct watch_map_slots *slots = atomic_load_explicit(&map->slots, memory_order_acquire);
        void *value;

        if (UTIL_UNLIKELY(!slots))
            return NULL;
        for (uint32_t i = watch_map_hash(key);; i++) {
            struct watch_map_slot *slot = &slots->slot[i & slots->mask];

            value = atomic_load_explicit(&slot->value, memory_order_acquire);
            if (!value || atomic_load_explicit(&slot->key, memory_order_acquire) == key)
                break;
        }
        if (UTIL_LIKELY(atomic_load_explicit(&map->version, memory_order_relaxed) ==
                        (version & ~1U)))
            return value;
    }
}

/* Adds or replaces an entry; `value` is not NULL. Returns 0 or -ENOMEM. */
int watch_map_put(struct watch_map *map, uint64_t key, void *value);

/* Removes the entry if it has that value. */
void watch_map_remove(struct watch_map *map, uint64_t key, const void *value);
