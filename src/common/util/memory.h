/*
 * Allocation that ends the process, with a message, when memory runs out. It is for the verbena
 * command alone: a library inside someone's program returns the error.
 */
#pragma once

#include "common/util/table.h"

void *util_allocate(size_t size); /* zeroed */
void *util_resize(void *memory, size_t count, size_t size);
void util_put(struct util_table *table, uint64_t key, void *value);

/* Returns `memory`, the result of some other allocation, unless it is NULL. */
void *util_need(void *memory);
