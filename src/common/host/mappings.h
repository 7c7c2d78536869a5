/* The process's mappings, as /proc/self/maps lists them. */
#pragma once

#include "common/util/base.h"

struct host_mapping {
    uintptr_t start, end;
    uint64_t offset, device, inode;
    bool readable, writable, shared;
};

/*
 * Calls `visit` for each mapping that ends above `from`, upwards, until it returns false. It
 * allocates nothing and leaves errno alone. Returns whether the list could be opened.
 */
bool host_visit_mappings(uintptr_t from,
                         bool (*visit)(const struct host_mapping *mapping, void *context),
                         void *context);

/* Writes the name of the mapping's file. Returns false if it has none that fits. */
bool host_mapping_name(const struct host_mapping *mapping, char *name, size_t size);
