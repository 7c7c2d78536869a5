/* What the first pass collects. */
#pragma once

#include "inspect/taps/taps.h"

/* Packets are sampled by their key, so that all taps sample the same ones. */
struct inspect_sample {
    uint64_t key;
    uint64_t time;  /* by its own clock */
    uint32_t hosts; /* inspect_short_hosts */
    uint16_t owner; /* a file while rotation is judged, and then a clock */
    uint16_t ip_id;
    uint8_t hop_limit;
    uint8_t copies; /* that its owner has, resends included */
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
    int16_t hops;   /* the first's hop limit less the second's */
    int16_t copies; /* the same */
};

/*
 * Writes them to `out`, which has room for all of either. Returns how many there are. Without
 * `by_id`, their IPv4 identifications may differ.
 */
size_t inspect_find_shared(struct inspect_samples first, struct inspect_samples second, bool by_id,
                           struct inspect_shared *out);

/* rotation.c. Fills in `captures`, from each file's samples. */
void inspect_find_rotations(struct inspect_taps *taps, const struct inspect_samples *samples);

/* clocks.c. Relates the clocks, from the samples of each. */
void inspect_align_clocks(struct inspect_taps *taps, const struct inspect_samples *samples);
