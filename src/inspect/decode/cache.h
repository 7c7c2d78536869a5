/* A table that knows which entry was used least recently, so that its owner can bound it. */
#pragma once

#include "common/util/list.h"
#include "common/util/table.h"
#include "inspect/support.h"

/* The first member of every entry. */
struct inspect_cached {
    struct util_list by_age;
    uint64_t key;
};

struct inspect_cache {
    struct util_table table;
    struct util_list by_age;
};

static inline void inspect_cache_init(struct inspect_cache *cache)
{
    *cache = (struct inspect_cache){0};
    util_list_init(&cache->by_age);
}

static inline void *inspect_cache_get(struct inspect_cache *cache, uint64_t key)
{
    struct inspect_cached *entry = util_table_get(&cache->table, key);

    if (entry) {
        util_list_remove(&entry->by_age);
        util_list_append(&cache->by_age, &entry->by_age);
    }
    return entry;
}

/* Returns a zeroed entry for a key that has none. */
static inline void *inspect_cache_add(struct inspect_cache *cache, uint64_t key, size_t size)
{
    struct inspect_cached *entry = util_allocate(size);

    entry->key = key;
    util_put(&cache->table, key, entry);
    util_list_append(&cache->by_age, &entry->by_age);
    return entry;
}

/* Takes out the oldest entry, for the caller to free, if there are more than `limit`. */
static inline void *inspect_cache_evict(struct inspect_cache *cache, uint32_t limit)
{
    if (cache->table.count <= limit)
        return NULL;

    struct inspect_cached *entry = util_list_first(&cache->by_age, struct inspect_cached, by_age);

    util_list_remove(&entry->by_age);
    util_table_remove(&cache->table, entry->key);
    return entry;
}
