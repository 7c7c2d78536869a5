/* Two processes that move data through the CM and plain verbs, and check every byte. */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

struct demo_plan {
    struct in6_addr address; /* a local one */
    uint32_t write_size;
    uint32_t writes;    /* in a round */
    uint32_t rounds;    /* at most... */
    uint32_t pings;     /* at most... */
    uint64_t time_each; /* ...and at least one, within this many nanoseconds */
};

struct demo_result {
    uint64_t verified; /* bytes */
    double write_rate; /* bytes a second */
    double latency;    /* seconds: half the median round trip of a small send */
};

/*
 * Runs both ends as children, on the device that the environment describes. The caller must not
 * have used RDMA itself. Returns false if either failed, which it has then said.
 */
bool demo_run(const struct demo_plan *plan, struct demo_result *result);
