/* What identifies a packet at any tap, whatever its snap length, link layer or offloads. */
#pragma once

#include "inspect/taps/taps.h"

/* A frame that is being taken apart. */
struct inspect_tap_frame {
    struct verbena_frame frame;
    struct wire_extra extra;
    int status;                 /* of wire_frame_parse */
    struct inspect_event event; /* only its place, time and hosts */
    bool done;
};

struct inspect_identity {
    uint64_t flow;     /* its hosts, and its QP or ports; 0 if it cannot be matched */
    uint64_t key;      /* the flow, and the sequence number and opcode */
    uint32_t sequence; /* TCP's */
    uint32_t length;   /* from the BTH on, or of TCP's payload */
    uint32_t captured; /* of that */
    uint32_t icrc;     /* if `check` is good */
    uint32_t aeth;     /* 0 if it has none, or that is cut off */
    uint16_t index;    /* in its batch */
    uint16_t ip_id;
    uint8_t check; /* enum verbena_check */
    bool has_ip_id;
    bool is_tcp_data;
    bool in_batch;
};

/* Returns false for a frame that cannot hold RDMA or a pause. */
bool inspect_tap_frame_parse(struct inspect_tap_frame *frame, const struct inspect_record *record,
                             uint16_t roce_port);

/* Gives each of the frame's packets in turn. */
bool inspect_tap_frame_next(struct inspect_tap_frame *frame, struct inspect_identity *identity);

/* Of two packets with one key, whether anything shows that they are two transmissions. */
bool inspect_identities_differ(const struct inspect_taps *taps, const struct inspect_identity *a,
                               const struct inspect_identity *b);

/* The event's hosts: the same in both directions, but for the lowest bit. */
static inline uint32_t inspect_short_hosts(const struct inspect_event *event)
{
    uint64_t back = inspect_hosts_key(&event->destination, &event->source);

    return (uint32_t)(event->hosts + back) << 1 | (event->hosts < back);
}

#define INSPECT_DOUBLING_TIME 2000000 /* nanoseconds between a mirror's two copies, at most */

static inline uint64_t inspect_doubling_key(unsigned tap, uint32_t hosts)
{
    return (uint64_t)tap << 32 | hosts;
}
