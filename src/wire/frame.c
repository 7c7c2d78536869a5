/* From a link-layer header to the innermost payload. */
#include "wire/walk.h"

enum {
    LAYERS_MAX = 32,
    PORT_VXLAN = 4789,
    PORT_VXLAN_GPE = 4790,
    PORT_VXLAN_LINUX = 8472,
    PORT_GENEVE = 6081,
    PORT_MPLS = 6635,
    PORT_TZSP = 37008,
    PROTOCOL_ETHERNET = 143,
    ROUTING_SEGMENTS = 4,
    COOKED_OUTGOING = 4,
    GRH_SIZE = 40,
    GRH_NEXT_BTH = 0x1b,
    LRH_SIZE = 8,
    VCRC_SIZE = 2,
};

/* What follows is `length` bytes long, whatever trails it or is cut from it. */
static void limit(struct walk *walk, size_t length)
{
    walk->cursor.left = wire_min(walk->cursor.left, length);
    walk->missing = length - walk->cursor.left;
}

static enum layer deliver(struct walk *walk, enum verbena_protocol protocol)
{
    struct verbena_frame *frame = walk->frame;

    frame->protocol = protocol;
    frame->payload = walk->cursor.at;
    frame->captured = (uint32_t)walk->cursor.left;
    frame->length = (uint32_t)(walk->cursor.left + walk->missing);
    return LAYER_DONE;
}

/* The same, for the length that an IP header states, where it is not 0. */
static void limit_ip(struct walk *walk, size_t length)
{
    if (length > walk->cursor.left + walk->missing)
        walk->extra->shortened = WIRE_SHORT_FRAME;
    limit(walk, length);
}

static enum layer read_cooked(struct walk *walk, bool version2)
{
    const uint8_t *at = wire_take(&walk->cursor, version2 ? 20 : 16);
    struct wire_tap *tap = &walk->extra->tap;

    if (!at)
        return LAYER_CUT;
    tap->ifindex = version2 ? wire_get32(at + 4) : 0;
    tap->direction = at[version2 ? 10 : 1] == COOKED_OUTGOING ? WIRE_EGRESS : WIRE_INGRESS;
    return after_ethertype(walk, wire_get16(at + (version2 ? 0 : 14)));
}

static enum layer read_erf(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 16), *extension;

    if (!at)
        return LAYER_CUT;
    walk->frame->time_ns = wire_get32le(at + 4) * UINT64_C(1000000000) +
                           ((wire_get32le(at) * UINT64_C(1000000000) + (1U << 31)) >> 32);
    for (bool more = at[8] >> 7; more; more = extension[0] >> 7)
        if (!(extension = wire_take(&walk->cursor, 8)))
            return LAYER_CUT;
    switch (at[8] & 0x7f) {
    case 2:
    case 11:
    case 16:
    case 20:
        return wire_take(&walk->cursor, 2) ? LAYER_ETHERNET : LAYER_CUT;
    case 21:
        limit(walk, wire_get16(at + 14)); /* records are padded */
        return LAYER_LRH;
    case 22:
    case 23:
        return LAYER_IP;
    default:
        return LAYER_DONE;
    }
}

static enum layer read_ethernet(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 14);

    if (!at)
        return LAYER_CUT;
    walk->frame->layers |= VERBENA_LAYER_ETHERNET;
    walk->frame->destination_mac = at;
    walk->frame->source_mac = at + 6;
    return after_ethertype(walk, wire_get16(at + 12));
}

static enum layer read_vlan(struct walk *walk)
{
    struct verbena_frame *frame = walk->frame;
    const uint8_t *at = wire_take(&walk->cursor, 4);

    if (!at)
        return LAYER_CUT;
    if (!(frame->layers & VERBENA_LAYER_VLAN)) {
        frame->layers |= VERBENA_LAYER_VLAN;
        frame->priority = at[0] >> 5;
        frame->vlan = wire_get16(at) & 0xfff;
    }
    return after_ethertype(walk, wire_get16(at + 2));
}

static enum layer read_mac_control(struct walk *walk)
{
    struct verbena_pause *pause = &walk->frame->pause;
    const uint8_t *at = wire_take(&walk->cursor, 4), *quanta;

    if (!at)
        return LAYER_CUT;
    if (wire_get16(at) == 0x0001) {
        pause->priorities = 1;
        pause->quanta[0] = wire_get16(at + 2);
    } else if (wire_get16(at) == 0x0101) {
        if (!(quanta = wire_take(&walk->cursor, 16)))
            return LAYER_CUT;
        pause->per_priority = true;
        pause->priorities = at[3];
        for (size_t i = 0; i < 8; i++)
            pause->quanta[i] = wire_get16(quanta + 2 * i);
    } else {
        return LAYER_DONE;
    }
    return deliver(walk, VERBENA_PROTOCOL_PAUSE);
}

static enum layer after_ip(struct walk *walk, uint8_t protocol)
{
    walk->extra->ip_protocol = protocol;
    if (protocol == IPPROTO_UDP)
        return LAYER_UDP;
    switch (protocol) {
    case IPPROTO_IPIP:
    case IPPROTO_IPV6:
        return LAYER_IP_IN_IP;
    case PROTOCOL_ETHERNET:
        return LAYER_ETHERNET_IN_IP;
    case IPPROTO_MPLS:
        return LAYER_MPLS;
    case IPPROTO_TCP:
        return LAYER_TCP;
    case IPPROTO_GRE:
        return LAYER_GRE;
    default:
        return LAYER_DONE;
    }
}

static enum layer read_ipv4(struct walk *walk)
{
    struct verbena_frame *frame = walk->frame;
    size_t size = (size_t)(walk->cursor.at[0] & 0xf) * 4;

    if (size < 20)
        return LAYER_MALFORMED;

    const uint8_t *at = wire_take(&walk->cursor, size);

    if (!at)
        return LAYER_CUT;
    frame->layers |= VERBENA_LAYER_IPV4;
    frame->network = at;
    frame->ip_id = wire_get16(at + 4);
    frame->route.traffic_class = at[1];
    frame->route.hop_limit = at[8];
    wire_map_ipv4(frame->route.source.s6_addr, at + 12);
    wire_map_ipv4(frame->route.destination.s6_addr, at + 16);

    size_t length = wire_get16(at + 2);

    if (length && length < size)
        return LAYER_MALFORMED;
    if (length) /* TCP segmentation offload may leave it 0 */
        limit_ip(walk, length - size);
    walk->whole_datagram = length && !(wire_get16(at + 6) & 0x3fff);
    walk->segment_routed = false;
    return after_ip(walk, wire_get16(at + 6) & 0x1fff ? IPPROTO_FRAGMENT : at[9]);
}

/* An IPv6 header or a GRH. */
static const uint8_t *read_global(struct walk *walk, enum verbena_layer layer)
{
    struct verbena_route *route = &walk->frame->route;
    const uint8_t *at = wire_take(&walk->cursor, GRH_SIZE);

    if (!at)
        return NULL;
    walk->frame->layers |= layer;
    route->traffic_class = (uint8_t)(wire_get16(at) >> 4);
    route->flow_label = wire_get32(at) & 0xfffff;
    route->hop_limit = at[7];
    memcpy(&route->source, at + 8, 16);
    memcpy(&route->destination, at + 24, 16);
    return at;
}

static enum layer read_ipv6(struct walk *walk)
{
    const uint8_t *at = read_global(walk, VERBENA_LAYER_IPV6);

    if (!at)
        return LAYER_CUT;
    walk->frame->network = at;
    walk->segment_routed = false;
    if ((walk->whole_datagram = wire_get16(at + 4)))
        limit_ip(walk, wire_get16(at + 4));

    uint8_t next = at[6];

    while (next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS ||
           next == IPPROTO_FRAGMENT) {
        if (!(at = wire_take(&walk->cursor, 8)))
            return LAYER_CUT;
        if (next == IPPROTO_FRAGMENT && wire_get16(at + 2) >> 3)
            break;
        walk->whole_datagram &= next != IPPROTO_FRAGMENT;
        walk->segment_routed |= next == IPPROTO_ROUTING && at[2] == ROUTING_SEGMENTS;
        if (next != IPPROTO_FRAGMENT && !wire_take(&walk->cursor, (size_t)at[1] * 8))
            return LAYER_CUT;
        next = at[0];
    }
    return after_ip(walk, next);
}

static enum layer read_ip(struct walk *walk)
{
    if (!walk->cursor.left)
        return LAYER_CUT;
    if (walk->cursor.at[0] >> 4 == 4)
        return read_ipv4(walk);
    return walk->cursor.at[0] >> 4 == 6 ? read_ipv6(walk) : LAYER_DONE;
}

static enum layer read_lrh(struct walk *walk)
{
    struct verbena_frame *frame = walk->frame;
    const uint8_t *at = wire_take(&walk->cursor, LRH_SIZE);

    if (!at)
        return LAYER_CUT;
    frame->layers |= VERBENA_LAYER_LRH;
    frame->network = at;
    frame->lrh = (struct verbena_lrh){.destination_lid = wire_get16(at + 2),
                                      .source_lid = wire_get16(at + 6),
                                      .length = (wire_get16(at + 4) & 0x7ff) * 4,
                                      .virtual_lane = at[0] >> 4,
                                      .service_level = at[1] >> 4};
    if (!(at[1] & 2)) /* a raw packet */
        return LAYER_DONE;
    if (frame->lrh.length < LRH_SIZE + (at[1] & 1 ? GRH_SIZE : 0))
        return LAYER_MALFORMED;
    frame->has_vcrc = walk->cursor.left >= (size_t)frame->lrh.length - LRH_SIZE + VCRC_SIZE;
    limit(walk, frame->lrh.length - LRH_SIZE);
    if (at[1] & 1 && !read_global(walk, VERBENA_LAYER_GRH))
        return LAYER_CUT;
    return deliver(walk, VERBENA_PROTOCOL_IB);
}

static enum layer read_rocev1(struct walk *walk)
{
    const uint8_t *at = read_global(walk, VERBENA_LAYER_GRH);

    if (!at)
        return LAYER_CUT;
    walk->frame->network = at;
    limit(walk, wire_get16(at + 4));
    return at[6] == GRH_NEXT_BTH ? deliver(walk, VERBENA_PROTOCOL_ROCEV1) : LAYER_DONE;
}

/* Collectors listen on any port, so sFlow is known by its version and its agent's address type. */
static bool is_sflow(const struct wire_cursor *cursor)
{
    return cursor->left >= 28 && wire_get32(cursor->at) == 5 && wire_get32(cursor->at + 4) <= 2;
}

static enum layer read_udp(struct walk *walk)
{
    struct verbena_route *route = &walk->frame->route;
    const uint8_t *at = wire_take(&walk->cursor, 8);

    if (!at)
        return LAYER_CUT;
    walk->frame->layers |= VERBENA_LAYER_UDP;
    route->source_port = wire_get16(at);
    route->destination_port = wire_get16(at + 2);
    if (wire_get16(at + 4) >= 8) {
        size_t length = wire_get16(at + 4) - 8U;

        if (length > walk->cursor.left + walk->missing && walk->whole_datagram &&
            !walk->extra->shortened)
            walk->extra->shortened = WIRE_SHORT_DATAGRAM;
        limit(walk, length);
    }
    if (route->destination_port == VERBENA_ROCE_PORT ||
        (walk->roce_port && route->destination_port == walk->roce_port))
        return deliver(walk, VERBENA_PROTOCOL_ROCEV2);
    deliver(walk, VERBENA_PROTOCOL_OTHER); /* unless a tunnel's header proves sound */
    switch (route->destination_port) {
    case PORT_VXLAN:
    case PORT_VXLAN_LINUX:
        return LAYER_VXLAN;
    case PORT_GENEVE:
        return LAYER_GENEVE;
    case PORT_VXLAN_GPE:
        return LAYER_VXLAN_GPE;
    case PORT_MPLS:
        return LAYER_MPLS;
    case PORT_TZSP:
        return LAYER_TZSP;
    default:
        return is_sflow(&walk->cursor) ? deliver(walk, VERBENA_PROTOCOL_SFLOW) : LAYER_DONE;
    }
}

static enum layer read_tcp(struct walk *walk)
{
    struct verbena_frame *frame = walk->frame;
    const uint8_t *at = wire_take(&walk->cursor, 20);

    if (!at)
        return LAYER_CUT;
    if (at[12] >> 4 < 5)
        return LAYER_MALFORMED;
    frame->layers |= VERBENA_LAYER_TCP;
    frame->route.source_port = wire_get16(at);
    frame->route.destination_port = wire_get16(at + 2);
    frame->tcp = (struct verbena_tcp){.sequence = wire_get32(at + 4),
                                      .acknowledgment = wire_get32(at + 8),
                                      .window = wire_get16(at + 14),
                                      .flags = at[13]};
    if (!wire_take(&walk->cursor, (size_t)(at[12] >> 4) * 4 - 20))
        return LAYER_CUT;
    return deliver(walk, VERBENA_PROTOCOL_TCP);
}

static enum layer read_layer(struct walk *walk, enum layer layer)
{
    switch (layer) {
    case LAYER_LOOPBACK:
        return wire_take(&walk->cursor, 4) ? LAYER_IP : LAYER_CUT;
    case LAYER_SLL:
    case LAYER_SLL2:
        return read_cooked(walk, layer == LAYER_SLL2);
    case LAYER_IPOIB:
        return skip_header(walk, 44, 40);
    case LAYER_ERF:
        return read_erf(walk);
    case LAYER_ETHERNET:
        return read_ethernet(walk);
    case LAYER_VLAN:
        return read_vlan(walk);
    case LAYER_MAC_CONTROL:
        return read_mac_control(walk);
    case LAYER_IP:
        return read_ip(walk);
    case LAYER_LRH:
        return read_lrh(walk);
    case LAYER_GRH:
        return read_rocev1(walk);
    case LAYER_UDP:
        return read_udp(walk);
    case LAYER_TCP:
        return read_tcp(walk);
    default:
        return wire_read_tunnel(walk, layer);
    }
}

static enum layer first_layer(int link)
{
    switch (link) {
    case VERBENA_LINK_ETHERNET:
        return LAYER_ETHERNET;
    case VERBENA_LINK_NULL:
    case VERBENA_LINK_LOOP:
        return LAYER_LOOPBACK;
    case 12:
    case 14:
    case VERBENA_LINK_RAW:
    case VERBENA_LINK_IPV4:
    case VERBENA_LINK_IPV6:
        return LAYER_IP;
    case VERBENA_LINK_LINUX_SLL:
        return LAYER_SLL;
    case VERBENA_LINK_LINUX_SLL2:
        return LAYER_SLL2;
    case VERBENA_LINK_IPOIB:
        return LAYER_IPOIB;
    case VERBENA_LINK_ERF:
        return LAYER_ERF;
    case VERBENA_LINK_INFINIBAND:
        return LAYER_LRH;
    default:
        return LAYER_DONE;
    }
}

bool verbena_link_known(int link)
{
    return first_layer(link) != LAYER_DONE;
}

int wire_frame_parse(struct verbena_frame *frame, struct wire_extra *extra, uint16_t roce_port,
                     int link, const void *bytes, size_t captured, size_t length)
{
    struct walk walk = {.frame = frame,
                        .extra = extra,
                        .cursor = wire_cursor(bytes, captured),
                        .missing = length - wire_min(captured, length),
                        .roce_port = roce_port};
    enum layer layer = first_layer(link);

    WIRE_CLEAR(frame);
    WIRE_CLEAR(extra);
    if (layer == LAYER_DONE)
        return VERBENA_UNKNOWN;
    for (unsigned depth = 0; layer > LAYER_MALFORMED && depth < LAYERS_MAX; depth++)
        layer = read_layer(&walk, layer);
    if (layer == LAYER_DONE)
        return VERBENA_OK;
    return layer == LAYER_CUT ? VERBENA_CUT : VERBENA_MALFORMED;
}

int verbena_frame_parse(struct verbena_frame *frame, int link, const void *bytes, size_t captured,
                        size_t length)
{
    struct wire_extra extra;

    return wire_frame_parse(frame, &extra, 0, link, bytes, captured, length);
}
