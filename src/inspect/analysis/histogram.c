#include "inspect/analysis/histogram.h"

#define PRECISION 5 /* 32 buckets to a power of two */

struct inspect_bucket {
    uint64_t largest;
    uint64_t count;
};

/* The least value of the bucket that holds `value`. */
static uint64_t floor_of(uint64_t value)
{
    int shift = 63 - __builtin_clzll(value | 1U << PRECISION) - PRECISION;

    return value >> shift << shift;
}

static inline void add(struct inspect_histogram *histogram, uint64_t value, uint64_t count)
{
    uint64_t floor = floor_of(value);
    size_t low = 0, high = histogram->count;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (histogram->buckets[middle].largest >= floor)
            high = middle;
        else
            low = middle + 1;
    }
    if (low == histogram->count || floor_of(histogram->buckets[low].largest) != floor) {
        size_t size = sizeof(*histogram->buckets);

        if (!(histogram->count & (histogram->count - 1)))
            histogram->buckets =
                util_resize(histogram->buckets, UTIL_MAX(2 * histogram->count, 1), size);
        memmove(histogram->buckets + low + 1, histogram->buckets + low,
                (histogram->count++ - low) * size);
        histogram->buckets[low] = (struct inspect_bucket){0};
    }
    histogram->buckets[low].largest = UTIL_MAX(histogram->buckets[low].largest, value);
    histogram->buckets[low].count += count;
    histogram->minimum = histogram->total ? UTIL_MIN(histogram->minimum, value) : value;
    histogram->total += count;
}

void inspect_histogram_add(struct inspect_histogram *histogram, uint64_t value)
{
    add(histogram, value, 1);
}

void inspect_histogram_merge(struct inspect_histogram *into, const struct inspect_histogram *from)
{
    for (size_t i = 0; i < from->count; i++)
        add(into, from->buckets[i].largest, from->buckets[i].count);
    if (from->total)
        into->minimum = UTIL_MIN(into->minimum, from->minimum);
}

uint64_t inspect_histogram_percentile(const struct inspect_histogram *histogram, unsigned percent)
{
    uint64_t rank = (histogram->total * percent + 99) / 100, seen = 0;
    size_t i = 0;

    while ((seen += histogram->buckets[i].count) < rank)
        i++;
    return histogram->buckets[i].largest;
}
