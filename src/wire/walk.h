/* The walk through a frame's headers, shared by frame.c and tunnels.c. */
#pragma once

#include "wire/bytes.h"
#include "wire/frame.h"

/* Each layer's reader returns the next. */
enum layer {
    LAYER_DONE,
    LAYER_CUT,
    LAYER_MALFORMED,
    LAYER_LOOPBACK,
    LAYER_SLL,
    LAYER_SLL2,
    LAYER_IPOIB,
    LAYER_ERF,
    LAYER_ETHERNET,
    LAYER_VLAN,
    LAYER_MAC_CONTROL,
    LAYER_IP,
    LAYER_LRH,
    LAYER_GRH,
    LAYER_UDP,
    LAYER_TCP,

    /* Those of tunnels.c. */
    LAYER_ARISTA,
    LAYER_VN_TAG,
    LAYER_MPLS,
    LAYER_IP_IN_IP,
    LAYER_ETHERNET_IN_IP,
    LAYER_GRE,
    LAYER_VXLAN,
    LAYER_VXLAN_GPE,
    LAYER_GENEVE,
    LAYER_TZSP,
};

struct walk {
    struct verbena_frame *frame;
    struct wire_extra *extra;
    struct wire_cursor cursor;
    size_t missing; /* the bytes that the enclosing header counts but the capture lacks */
    uint16_t roce_port;

    /* Of the latest IP header. */
    bool whole_datagram; /* it states its length, and is no fragment */
    bool segment_routed;
};

static inline enum layer after_ethertype(struct walk *walk, uint16_t type)
{
    walk->extra->ethertype = type;
    if (type == 0x0800 || type == 0x86dd)
        return LAYER_IP;
    switch (type) {
    case 0x8100:
    case 0x88a8:
    case 0x9100:
        return LAYER_VLAN;
    case 0x8915:
        return LAYER_GRH;
    case 0x8808:
        return LAYER_MAC_CONTROL;
    case 0x8847:
    case 0x8848:
        return LAYER_MPLS;
    case 0x8926:
        return LAYER_VN_TAG;
    case 0xd28b:
        return LAYER_ARISTA;
    default:
        return LAYER_DONE;
    }
}

/* A header of fixed size that has an ethertype at `offset`. */
static inline enum layer skip_header(struct walk *walk, size_t size, size_t offset)
{
    const uint8_t *at = wire_take(&walk->cursor, size);

    return at ? after_ethertype(walk, wire_get16(at + offset)) : LAYER_CUT;
}

enum layer wire_read_tunnel(struct walk *walk, enum layer layer);
