#include "inspect/analysis/ranges.h"

/* The index of the first range that ends after `value`. */
static size_t first_after(const struct inspect_ranges *ranges, int64_t value)
{
    size_t low = 0, high = ranges->count;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (ranges->items[middle].end > value)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

void inspect_ranges_add(struct inspect_ranges *ranges, struct inspect_range range)
{
    size_t i = first_after(ranges, range.start);

    if (ranges->count == ranges->capacity) {
        ranges->capacity = ranges->capacity ? 2 * ranges->capacity : 1;
        ranges->items = util_resize(ranges->items, ranges->capacity, sizeof(range));
    }
    memmove(ranges->items + i + 1, ranges->items + i, (ranges->count++ - i) * sizeof(range));
    ranges->items[i] = range;
}

void inspect_ranges_remove(struct inspect_ranges *ranges, int64_t start, int64_t end)
{
    for (size_t i = first_after(ranges, start);
         i < ranges->count && ranges->items[i].start < end;) {
        struct inspect_range *range = &ranges->items[i],
                             rest = {end, range->end, range->frame, range->bytes};

        if (range->start < start) {
            range->end = start;
            if (rest.end > end)
                inspect_ranges_add(ranges, rest);
            i++;
        } else if (rest.end > end) {
            *range = rest;
        } else {
            memmove(range, range + 1, (--ranges->count - i) * sizeof(*range));
        }
    }
}

const struct inspect_range *inspect_ranges_find(const struct inspect_ranges *ranges, int64_t value)
{
    size_t i = first_after(ranges, value);

    return i < ranges->count && ranges->items[i].start <= value ? &ranges->items[i] : NULL;
}

void inspect_ranges_remember(struct inspect_ranges *ranges, int64_t value)
{
    if (inspect_ranges_find(ranges, value))
        return;
    if (ranges->count && ranges->items[ranges->count - 1].end == value) {
        ranges->items[ranges->count - 1].end++;
        return;
    }
    if (ranges->count == INSPECT_RANGES_MAX)
        inspect_ranges_remove(ranges, ranges->items[0].start, ranges->items[0].end);
    inspect_ranges_add(ranges, (struct inspect_range){.start = value, .end = value + 1});
}

uint64_t inspect_ranges_lacking(const struct inspect_ranges *ranges, int64_t start, int64_t end)
{
    int64_t count = end - start;

    for (size_t i = first_after(ranges, start); i < ranges->count && ranges->items[i].start < end;
         i++)
        count -= UTIL_MIN(ranges->items[i].end, end) - UTIL_MAX(ranges->items[i].start, start);
    return (uint64_t)count;
}

void inspect_ranges_clear(struct inspect_ranges *ranges)
{
    free(ranges->items);
    *ranges = (struct inspect_ranges){0};
}
