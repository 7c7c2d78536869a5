/* What the inspector needs of a frame beyond struct verbena_frame, whose layout is fixed. */
#pragma once

#include <verbena/wire/frame.h>

enum wire_direction {
    WIRE_DIRECTION_UNKNOWN,
    WIRE_INGRESS,
    WIRE_EGRESS,
};

/* What a frame's own headers say about where it was captured. */
struct wire_tap {
    uint32_t ifindex;  /* of a Linux cooked capture, version 2; else 0 */
    uint8_t direction; /* of a Linux cooked capture: enum wire_direction */

    /* The outermost tunnel of a kind that mirrors use. The rest is 0 if there is none. */
    uint8_t mirror;           /* enum verbena_tunnel */
    uint8_t mirror_direction; /* at the mirrored port: enum wire_direction */
    uint32_t session;
    uint32_t port; /* ERSPAN II's index, or ERSPAN III's hardware ID */
    struct in6_addr sender;
};

/* Whether the innermost packet had lost its end before it was captured. */
enum wire_shortened {
    WIRE_WHOLE,
    WIRE_SHORT_FRAME,    /* the frame on the wire was shorter than its IP header says */
    WIRE_SHORT_DATAGRAM, /* the IP header says less than the UDP header */
};

struct wire_extra {
    struct wire_tap tap;
    uint16_t ethertype;  /* the last that was read */
    uint8_t ip_protocol; /* the same; IPPROTO_FRAGMENT for a later fragment */
    uint8_t shortened;   /* enum wire_shortened */
    bool has_switch_time;
    uint64_t switch_time; /* Arista's timestamp, in nanoseconds */
};

/* As verbena_frame_parse. UDP to `roce_port`, if that is not 0, is RoCEv2 too. */
int wire_frame_parse(struct verbena_frame *frame, struct wire_extra *extra, uint16_t roce_port,
                     int link, const void *bytes, size_t captured, size_t length);
