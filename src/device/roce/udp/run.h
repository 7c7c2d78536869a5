/*
 * A run: packets that have a bare BTH and a full payload, and differ only in PSN and IPv4 id. Long
 * messages are little else, so runs are built and checked without a look at each header.
 */
#pragma once

#include "device/roce/link.h"

enum {
    RUN_OVERHEAD = VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE
};

/* The ICRC that any one packet of `length` bytes should end with. */
uint32_t roce_packet_icrc(const struct verbena_route *route, uint16_t id, const uint8_t *packet,
                          size_t length);

struct udp_run {
    const struct verbena_route *route;
    const uint8_t *bth; /* the first packet's */
    uint16_t id;        /* likewise */
    uint32_t mtu, count;
};

/*
 * Writes the packets, with their payload from `from`. The ICRC is that of the copy, so it holds
 * even while the program changes the memory.
 */
void roce_run_build(const struct udp_run *run, uint8_t *to, const uint8_t *from);

/*
 * Checks up to `count` packets that lie at run->bth, and joins their payloads at `to`. Returns how
 * many belong to the run and have a good ICRC. One that asks for an ACK is the last.
 */
uint32_t roce_run_check(const struct udp_run *run, uint8_t *to);
