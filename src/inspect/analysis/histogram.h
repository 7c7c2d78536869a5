/* Percentiles in little memory. A zeroed histogram is empty. */
#pragma once

#include "inspect/support.h"

struct inspect_histogram {
    struct inspect_bucket *buckets; /* only those in use, in order */
    uint64_t minimum;
    uint64_t total;
    uint32_t count;
};

void inspect_histogram_add(struct inspect_histogram *histogram, uint64_t value);
void inspect_histogram_merge(struct inspect_histogram *into, const struct inspect_histogram *from);

/* A value that was added, and is at most 1/32 above the true percentile. There must be one. */
uint64_t inspect_histogram_percentile(const struct inspect_histogram *histogram, unsigned percent);
