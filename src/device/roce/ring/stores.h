/*
 * How to store large payloads in memory that another process reads next. Where the reader shares
 * our cache, plain stores are fastest. Where it does not, each line has to be won back from the
 * reader first, and stores that bypass the caches are twice as fast. Processes move between CPUs,
 * so the writer keeps timing both.
 */
#pragma once

#include "device/roce/link.h"

struct roce_stores {
    bool streaming; /* the way to use now */
    bool on_trial;
    uint32_t lap, until_sample, sample_bytes;
    uint64_t sample_cost, usual_cost;
};

/* `lap` is how much is written before the same memory comes round again. */
void roce_stores_init(struct roce_stores *stores, uint32_t lap);

/* Put these around each copy. The second takes what the first returned. */
uint64_t roce_stores_begin(const struct roce_stores *stores);
void roce_stores_end(struct roce_stores *stores, uint64_t begun, uint32_t length);

/* verbs_gather between those two. If the payload is large, `to` is aligned to a cache line. */
bool roce_stores_gather(struct roce_stores *stores, uint8_t *to, const struct verbs_iov *from);
