/* Seeded spoiling of what a run sends. */
#pragma once

#include "util/base.h"

/* What is to happen to one packet. */
struct fault_verdict {
    bool drop;
    bool duplicate;
    bool reorder; /* send it after the next packet */
    bool corrupt;
    uint32_t random; /* for a corrupt packet: picks the one bit to flip */
    uint64_t delay;  /* in nanoseconds */
};

/* Whether packets are being spoiled at all. */
extern bool fault_spoils_packets;

/* Draws the verdict for the next packet. The caller holds the device lock. */
struct fault_verdict fault_judge_packet(void);
