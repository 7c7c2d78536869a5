/*
 * The ICRC covers the IPv4 identification field, which a UDP socket does not show. One damaged
 * packet in 65,536 has some id that makes its ICRC right, so an id that was solved for counts only
 * if it is among 256 that were predicted, or if the same bytes have come before. No I/O.
 */
#pragma once

#include <verbena/wire/route.h>

#include "common/util/base.h"

enum {
    IPV4_ID_OWN = 64, /* Verbena's ids are a packet's place in its batch, so they are below this */
    /*
     * A doubtful id is confirmed if the next packet's is at most this far on. Linux skips up to one
     * id for each tick of its clock between two packets.
     */
    IPV4_ID_STEP = 64,
    IPV4_ID_FLOWS = 1024,
    IPV4_ID_HOSTS = 1024,
    IPV4_ID_DOUBTS = 4096,
};

/* What has been seen of senders' ids. Start with a zeroed one. A collision only costs a resend. */
struct ipv4_ids {
    struct ipv4_id_flow {
        uint32_t tag;
        uint16_t last;
        uint8_t zeros; /* recent packets with id 0, which mark the sender as Verbena */
    } flows[IPV4_ID_FLOWS];
    uint16_t hosts[IPV4_ID_HOSTS][2]; /* counters that a host's flows share, the newer first */
    uint32_t doubts[IPV4_ID_DOUBTS];  /* the sums of doubtful packets */
};

enum ipv4_id_verdict {
    IPV4_ID_GOOD,
    IPV4_ID_DOUBTFUL, /* probably a counter that has jumped; a resend will be good */
    IPV4_ID_DAMAGED,  /* this sender uses no such id */
};

/* A packet was right with the id that was tried first. */
void ipv4_id_note(struct ipv4_ids *ids, const struct verbena_route *route, uint16_t id);

/* Judges an id that was solved for. `packet` is `length` bytes, from the BTH to the ICRC's end. */
enum ipv4_id_verdict ipv4_id_judge(struct ipv4_ids *ids, const struct verbena_route *route,
                                   uint16_t id, const uint8_t *packet, size_t length);
