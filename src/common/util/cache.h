/* Memory that shares no cache line with any other, for what different threads write. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "common/util/base.h"

#define UTIL_APART 128 /* CPUs fetch lines in pairs */

/* As malloc. */
static inline void *util_malloc_apart(size_t size)
{
    return aligned_alloc(UTIL_APART, util_align(size, UTIL_APART));
}

/* The same, zeroed. */
static inline void *util_alloc_apart(size_t size)
{
    void *memory = util_malloc_apart(size);

    return memory ? memset(memory, 0, size) : NULL;
}
