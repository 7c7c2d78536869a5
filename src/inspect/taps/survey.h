/* What the first pass collects. */
#pragma once

#include "inspect/taps/taps.h"

/* Packets are sampled by their key, so that all taps sample the same ones. */
struct inspect_sample {
    uint64_t key;
    uint64_t time;  /* by its own clock */
    uint32_t hosts; /* the same in both directions, but for the lowest bit */
    uint16_t owner; /* a file while rotation is judged, and then a clock */
    uint8_t hop_limit;
};

/* One owner's samples, by key, each key once. */
struct inspect_samples {
    const struct inspect_sample *items;
    size_t count;
};

/* A packet that two owners share. */
struct inspect_shared {
    uint64_t time; /* by the second's clock */
    int64_t ahead; /* the second's time less the first's */
    uint32_t hosts;
    int16_t hops; /* the first's hop limit less the second's */
};

/* Writes them to `out`, which has room for all of either. Returns how many there are. */
size_t inspect_find_shared(struct inspect_samples first, struct inspect_samples second,
                           struct inspect_shared *out);

/* rotation.c. Fills in `captures`, from each file's samples. */
void inspect_find_rotations(struct inspect_taps *taps, const struct inspect_samples *samples);

/* clocks.c. Relates the clocks, from the samples of each. */
void inspect_align_clocks(struct inspect_taps *taps, const struct inspect_samples *samples);
