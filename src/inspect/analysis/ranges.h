/* A sorted set of PSN ranges: the holes in a sequence. A zeroed set is empty. */
#pragma once

#include "inspect/support.h"

#define INSPECT_RANGES_MAX 256

struct inspect_range {
    int64_t start, end;
    uint64_t frame; /* the first after the hole */
    float bytes;    /* the likely payload of each PSN */
};

struct inspect_ranges {
    struct inspect_range *items;
    uint16_t count, capacity;
};

/* Adds a range that overlaps none. The set must have fewer than INSPECT_RANGES_MAX. */
void inspect_ranges_add(struct inspect_ranges *ranges, struct inspect_range range);

/* Takes out what lies from `start` to before `end`. A split may add one range. */
void inspect_ranges_remove(struct inspect_ranges *ranges, int64_t start, int64_t end);

/* The range that holds `value`, or NULL. */
const struct inspect_range *inspect_ranges_find(const struct inspect_ranges *ranges, int64_t value);

/* Adds one value unless it is there. A full set forgets its lowest. */
void inspect_ranges_remember(struct inspect_ranges *ranges, int64_t value);

/* How many values from `start` to before `end` are not in the set. */
uint64_t inspect_ranges_lacking(const struct inspect_ranges *ranges, int64_t start, int64_t end);

void inspect_ranges_clear(struct inspect_ranges *ranges);
