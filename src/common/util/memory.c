#include "common/util/memory.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/util/log.h"

void *util_need(void *memory)
{
    if (!memory) {
        util_log("out of memory");
        /* Exit handlers would pull libraries from under other threads. */
        fflush(NULL);
        _Exit(EXIT_FAILURE);
    }
    return memory;
}

void *util_allocate(size_t size)
{
    return util_need(calloc(1, UTIL_MAX(size, 1)));
}

void *util_resize(void *memory, size_t count, size_t size)
{
    return util_need(reallocarray(memory, UTIL_MAX(count, 1), UTIL_MAX(size, 1)));
}

void util_put(struct util_table *table, uint64_t key, void *value)
{
    util_need(util_table_put(table, key, value) ? NULL : table);
}
