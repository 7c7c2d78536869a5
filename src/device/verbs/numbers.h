/*
 * The QP numbers of a device on RoCE.
 *
 * A packet or a completion can outlive its QP, and must not meet a new one of the same number. So
 * each lane's free numbers form a queue, and the first is *rested* once half as many QPs have been
 * destroyed after its own as there are free numbers. A new QP goes to a lane that has a rested one,
 * and there is always such a lane: that of the number which has been free longest.
 */
#pragma once

#include "device/verbs/lanes.h"

enum {
    VERBS_LANE_NUMBERS = (1 << VERBS_LANE_SHIFT) - 2, /* none ends in 0 or 1 */
};

/* A zeroed one is ready for use. Few of its pages are touched until QPs come and go. */
struct verbs_numbers {
    uint8_t prefix;
    uint16_t start; /* where each lane's count begins */
    uint32_t taken;
    uint64_t releases;
    struct verbs_lane_numbers {
        uint16_t begun;        /* those that have ever been taken */
        uint16_t first, count; /* of its queue */
    } lanes[VERBS_LANES];
    struct verbs_free_number {
        uint64_t release : 48; /* `releases` when it was given back */
        uint64_t low_half : 16;
    } queues[VERBS_LANES][VERBS_LANE_NUMBERS];
};

/* Sets the top byte. While numbers are taken it must stay the same. */
void verbs_numbers_set_prefix(struct verbs_numbers *numbers, uint8_t prefix);

bool verbs_numbers_has_rested(const struct verbs_numbers *numbers, unsigned lane);

/* The lane must have a free number. */
uint32_t verbs_numbers_take(struct verbs_numbers *numbers, unsigned lane);
void verbs_numbers_release(struct verbs_numbers *numbers, uint32_t number);
