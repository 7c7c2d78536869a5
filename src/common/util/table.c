#include "common/util/table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct util_table_slot *find(const struct util_table *table, uint64_t key)
{
    uint32_t i = util_table_home(table, key);

    while (table->slots[i].value && table->slots[i].key != key)
        i = (i + 1) & (table->capacity - 1);
    return &table->slots[i];
}

static int grow(struct util_table *table)
{
    struct util_table larger = {.capacity = UTIL_MAX(16, table->capacity * 2),
                                .count = table->count};

    larger.slots = calloc(larger.capacity, sizeof(*larger.slots));
    if (!larger.slots)
        return -ENOMEM;
    util_table_for_each (slot, table)
        *find(&larger, slot->key) = *slot;
    free(table->slots);
    *table = larger;
    return 0;
}

int util_table_put(struct util_table *table, uint64_t key, void *value)
{
    if (table->count >= table->capacity / 2 && grow(table))
        return -ENOMEM;
    struct util_table_slot *slot = find(table, key);
    table->count += !slot->value;
    *slot = (struct util_table_slot){key, value};
    return 0;
}

void *util_table_put_copy(struct util_table *table, uint64_t key, const void *value, size_t size)
{
    void *copy = util_table_get(table, key);

    if (!copy && (copy = malloc(size)) && util_table_put(table, key, copy)) {
        free(copy);
        return NULL;
    }
    return copy ? memcpy(copy, value, size) : NULL;
}

void *util_table_remove(struct util_table *table, uint64_t key)
{
    if (!table->count)
        return NULL;
    struct util_table_slot *hole = find(table, key);
    void *value = hole->value;
    if (!value)
        return NULL;

    /* Close the gap, so that no later entry of the run becomes unreachable. */
    uint32_t mask = table->capacity - 1;
    for (uint32_t i = (hole - table->slots + 1) & mask; table->slots[i].value; i = (i + 1) & mask) {
        uint32_t from_home = (i - util_table_home(table, table->slots[i].key)) & mask;
        if (from_home >= ((i - (uint32_t)(hole - table->slots)) & mask)) {
            *hole = table->slots[i];
            hole = &table->slots[i];
        }
    }
    hole->value = NULL;
    table->count--;
    return value;
}

void util_table_clear(struct util_table *table)
{
    free(table->slots);
    *table = (struct util_table){0};
}

void util_table_free_all(struct util_table *table)
{
    util_table_for_each (slot, table)
        free(slot->value);
    util_table_clear(table);
}
