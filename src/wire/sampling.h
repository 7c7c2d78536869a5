/* From sFlow's samples to estimates of packets. Zeroed structures are ready for use. */
#pragma once

#include <verbena/wire/sflow.h>

#define WIRE_DROP_UNKNOWN 256

/* What one data source of an agent last reported. */
struct wire_sampler {
    bool started;
    uint32_t sequence, pool, drops, uptime_ms;
    uint32_t skipped; /* samples that were made up for, and may yet arrive */
};

/* Tells the samplers of one sub-agent apart. */
static inline uint64_t wire_sampler_id(const struct verbena_sflow_sample *sample)
{
    return (uint64_t)sample->type << 56 ^ (uint64_t)sample->source_type << 32 ^
           sample->source_index;
}

/*
 * The packets that a flow sample or a drop notification stands for: its own share, and that of the
 * samples which were lost since the last one. Adds their number to *lost.
 */
uint64_t wire_sampler_weigh(struct wire_sampler *sampler, const struct verbena_sflow_sample *sample,
                            uint32_t uptime_ms, uint64_t *lost);

/* One flow's packets, as estimated where they enter a switch and where they leave it. */
struct wire_directions {
    uint64_t ingress, egress;
};

/* Both estimate the same packets, so the larger counts. Returns what a sample adds to it. */
uint64_t wire_directions_count(struct wire_directions *directions,
                               const struct verbena_sflow_sample *sample, uint64_t weight);

/* sFlow's name for the reason of a drop, or NULL. */
const char *wire_drop_reason_name(uint32_t reason);
