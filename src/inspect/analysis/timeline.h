/* Amounts over time, in a fixed number of bins that widen as the capture goes on. */
#pragma once

#include "inspect/support.h"

#define INSPECT_BINS 256

enum inspect_series {
    INSPECT_SERIES_BYTES,
    INSPECT_SERIES_RESENT,
    INSPECT_SERIES_NAKS,
    INSPECT_SERIES_CONGESTION,
    INSPECT_SERIES_PAUSES,
    INSPECT_SERIES_COUNT,
};

/* A zeroed one is empty. */
struct inspect_timeline {
    unsigned shift; /* a bin is 2^shift nanoseconds wide */
    uint64_t bins[INSPECT_SERIES_COUNT][INSPECT_BINS];
};

static inline void inspect_timeline_widen(struct inspect_timeline *timeline)
{
    for (size_t series = 0; series < INSPECT_SERIES_COUNT; series++) {
        uint64_t *bins = timeline->bins[series];

        for (size_t i = 0; i < INSPECT_BINS; i++)
            bins[i] = i < INSPECT_BINS / 2 ? bins[2 * i] + bins[2 * i + 1] : 0;
    }
    timeline->shift++;
}

/* `offset` counts nanoseconds from the timeline's start. A NULL timeline takes nothing. */
static inline void inspect_timeline_add(struct inspect_timeline *timeline,
                                        enum inspect_series series, uint64_t offset,
                                        uint64_t amount)
{
    if (!timeline)
        return;
    while (offset >> timeline->shift >= INSPECT_BINS)
        inspect_timeline_widen(timeline);
    timeline->bins[series][offset >> timeline->shift] += amount;
}
