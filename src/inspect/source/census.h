/* What a source holds besides RoCE and InfiniBand, for the user who expected RDMA and finds none.
 */
#pragma once

#include "inspect/support.h"
#include "wire/frame.h"

/* A zeroed one is empty. */
struct inspect_census {
    struct inspect_census_kind {
        uint32_t key;
        uint64_t frames;
    } kinds[64];
    unsigned count;
    uint64_t frames;
};

/* Counts a frame in which wire_frame_parse, which returned `status`, found no RDMA. */
void inspect_census_add(struct inspect_census *census, int link, int status,
                        const struct verbena_frame *frame, const struct wire_extra *extra);

/* Adds the counts of `other`. */
void inspect_census_merge(struct inspect_census *census, const struct inspect_census *other);

/* The UDP port that most datagrams which look like RoCE go to; 0 if there are none. */
uint16_t inspect_census_roce_port(const struct inspect_census *census);

struct inspect_census_text {
    char text[512];
};

/* "It holds 9 frames of UDP port 53 and 2 of ARP. ", and any advice on a port. It may be "". */
struct inspect_census_text inspect_census_text(const struct inspect_census *census);
