/* A hash table from 64-bit keys to pointers. A zeroed table is an empty one. It has no lock. */
#pragma once

#include "common/util/base.h"

struct util_table_slot {
    uint64_t key;
    void *value; /* NULL in a free slot */
};

struct util_table {
    struct util_table_slot *slots;
    uint32_t capacity; /* a power of two, or 0 */
    uint32_t count;
};

static inline uint32_t util_table_home(const struct util_table *table, uint64_t key)
{
    return (uint32_t)(((key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15)) >> 32) &
           (table->capacity - 1);
}

static inline void *util_table_get(const struct util_table *table, uint64_t key)
{
    if (!table->count)
        return NULL;
    uint32_t i = util_table_home(table, key);
    while (table->slots[i].value && table->slots[i].key != key)
        i = (i + 1) & (table->capacity - 1);
    return table->slots[i].value;
}

/* Adds or replaces an entry; `value` is not NULL. Returns 0 or -ENOMEM. */
int util_table_put(struct util_table *table, uint64_t key, void *value);

/* The same with a copy of `size` bytes, in place of an earlier copy. Returns it, or NULL. */
void *util_table_put_copy(struct util_table *table, uint64_t key, const void *value, size_t size);

/* Returns the value that the key had, or NULL. */
void *util_table_remove(struct util_table *table, uint64_t key);

/* Frees the table's own memory and leaves it empty. The values are the caller's. */
void util_table_clear(struct util_table *table);

/* Frees the values too. */
void util_table_free_all(struct util_table *table);

/* Declares `slot`, a struct util_table_slot pointer. The body must not add or remove entries. */
#define util_table_for_each(slot, table)                                  \
    for (struct util_table_slot * (slot) = (table)->slots;                \
         (slot) && (slot) < (table)->slots + (table)->capacity; (slot)++) \
        if ((slot)->value)
