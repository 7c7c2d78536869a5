/* From a link-layer header to the innermost payload. Each layer's reader names the next. */
#include "wire/frame.h"

#include "wire/bytes.h"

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
    LAYER_GRE,
};

enum {
    LAYERS_MAX = 32,
    PORT_VXLAN = 4789,
    PORT_VXLAN_LINUX = 8472,
    PORT_GENEVE = 6081,
    GRE_CHECKSUM = 0x8000,
    GRE_KEY = 0x2000,
    GRE_SEQUENCE = 0x1000,
    NVIDIA_MIRROR_SIZE = 22,
    COOKED_OUTGOING = 4,
    GRH_SIZE = 40,
    GRH_NEXT_BTH = 0x1b,
    LRH_SIZE = 8,
    VCRC_SIZE = 2,
};

struct walk {
    struct verbena_frame *frame;
    struct wire_tap *tap;
    uint16_t roce_port;
    struct wire_cursor cursor;
    size_t missing; /* the bytes that the enclosing header counts but the capture lacks */
};

static enum layer after_ethertype(uint16_t type)
{
    switch (type) {
    case 0x0800:
    case 0x86dd:
        return LAYER_IP;
    case 0x8100:
    case 0x88a8:
    case 0x9100:
        return LAYER_VLAN;
    case 0x8915:
        return LAYER_GRH;
    case 0x8808:
        return LAYER_MAC_CONTROL;
    default:
        return LAYER_DONE;
    }
}

/* A header of fixed size that has an ethertype at `offset`. */
static enum layer skip_header(struct walk *walk, size_t size, size_t offset)
{
    const uint8_t *at = wire_take(&walk->cursor, size);

    return at ? after_ethertype(wire_get16(at + offset)) : LAYER_CUT;
}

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

static enum layer enter_tunnel(struct walk *walk, enum verbena_tunnel tunnel, uint32_t id,
                               enum layer inner)
{
    uint64_t time_ns = walk->frame->time_ns;

    WIRE_CLEAR(walk->frame);
    walk->frame->time_ns = time_ns;
    walk->frame->tunnel = tunnel;
    walk->frame->tunnel_id = id;
    return inner;
}

/* Call it before enter_tunnel, which forgets the sender. */
static void note_mirror(struct walk *walk, enum verbena_tunnel tunnel, uint32_t session,
                        uint32_t port, enum wire_direction direction)
{
    struct wire_tap *tap = walk->tap;

    if (tap->mirror)
        return;
    tap->mirror = tunnel;
    tap->mirror_direction = direction;
    tap->session = session;
    tap->port = port;
    tap->sender = walk->frame->route.source;
}

static enum layer enter_mirror(struct walk *walk, enum verbena_tunnel tunnel, uint32_t session,
                               enum layer inner)
{
    note_mirror(walk, tunnel, session, 0, WIRE_DIRECTION_UNKNOWN);
    return enter_tunnel(walk, tunnel, session, inner);
}

static enum layer read_cooked(struct walk *walk, bool version2)
{
    const uint8_t *at = wire_take(&walk->cursor, version2 ? 20 : 16);

    if (!at)
        return LAYER_CUT;
    walk->tap->ifindex = version2 ? wire_get32(at + 4) : 0;
    walk->tap->direction = at[version2 ? 10 : 1] == COOKED_OUTGOING ? WIRE_EGRESS : WIRE_INGRESS;
    return after_ethertype(wire_get16(at + (version2 ? 0 : 14)));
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
    return after_ethertype(wire_get16(at + 12));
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
    return after_ethertype(wire_get16(at + 2));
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

static enum layer after_ip(uint8_t protocol)
{
    switch (protocol) {
    case IPPROTO_UDP:
        return LAYER_UDP;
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
        limit(walk, length - size);
    return wire_get16(at + 6) & 0x1fff ? LAYER_DONE : after_ip(at[9]);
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
    if (wire_get16(at + 4))
        limit(walk, wire_get16(at + 4));

    uint8_t next = at[6];

    while (next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS ||
           next == IPPROTO_FRAGMENT) {
        if (!(at = wire_take(&walk->cursor, 8)))
            return LAYER_CUT;
        if (next == IPPROTO_FRAGMENT && wire_get16(at + 2) >> 3)
            return LAYER_DONE;
        if (next != IPPROTO_FRAGMENT && !wire_take(&walk->cursor, (size_t)at[1] * 8))
            return LAYER_CUT;
        next = at[0];
    }
    return after_ip(next);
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

/* The payload of GRE or Geneve, which may be a whole Ethernet frame. */
static enum layer after_tunnel_type(uint16_t type)
{
    return type == 0x6558 ? LAYER_ETHERNET : after_ethertype(type);
}

static enum layer read_overlay(struct walk *walk, bool geneve)
{
    const uint8_t *at = wire_take(&walk->cursor, 8);

    if (!at || (geneve && !wire_take(&walk->cursor, (size_t)(at[0] & 0x3f) * 4)))
        return LAYER_CUT;
    if (geneve)
        return enter_tunnel(walk, VERBENA_TUNNEL_GENEVE, wire_get24(at + 4),
                            after_tunnel_type(wire_get16(at + 2)));
    return enter_tunnel(walk, VERBENA_TUNNEL_VXLAN, wire_get24(at + 4), LAYER_ETHERNET);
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
    if (wire_get16(at + 4) >= 8)
        limit(walk, wire_get16(at + 4) - 8);
    if (walk->roce_port && route->destination_port == walk->roce_port)
        return deliver(walk, VERBENA_PROTOCOL_ROCEV2);
    switch (route->destination_port) {
    case VERBENA_ROCE_PORT:
        return deliver(walk, VERBENA_PROTOCOL_ROCEV2);
    case PORT_VXLAN:
    case PORT_VXLAN_LINUX:
    case PORT_GENEVE:
        return read_overlay(walk, route->destination_port == PORT_GENEVE);
    default:
        return deliver(walk,
                       is_sflow(&walk->cursor) ? VERBENA_PROTOCOL_SFLOW : VERBENA_PROTOCOL_OTHER);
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

static enum layer read_erspan3(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 12);

    if (!at || (at[11] & 1 && !wire_take(&walk->cursor, 8)))
        return LAYER_CUT;

    unsigned type = at[10] >> 2 & 0x1f;
    enum layer inner = type == 2 ? LAYER_IP : LAYER_DONE;

    note_mirror(walk, VERBENA_TUNNEL_ERSPAN3, wire_get16(at + 2) & 0x3ff,
                wire_get16(at + 10) >> 4 & 0x3f, at[11] & 8 ? WIRE_EGRESS : WIRE_INGRESS);
    return enter_tunnel(walk, VERBENA_TUNNEL_ERSPAN3, wire_get16(at + 2) & 0x3ff,
                        type == 0 ? LAYER_ETHERNET : inner);
}

static enum layer read_gre(struct walk *walk)
{
    const uint8_t *gre = wire_take(&walk->cursor, 4), *at;

    if (!gre)
        return LAYER_CUT;

    uint16_t flags = wire_get16(gre), type = wire_get16(gre + 2);
    size_t options = __builtin_popcount(flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE));

    if (flags & 0x4007) /* source routes, or another version */
        return LAYER_DONE;
    if (!(at = wire_take(&walk->cursor, 4 * options)))
        return LAYER_CUT;

    uint32_t key = flags & GRE_KEY ? wire_get32(at + (flags & GRE_CHECKSUM ? 4 : 0)) : 0;

    switch (type) {
    case 0x88be: /* only the sequence number tells ERSPAN type II from type I */
        if (!(flags & GRE_SEQUENCE))
            return enter_mirror(walk, VERBENA_TUNNEL_ERSPAN1, 0, LAYER_ETHERNET);
        if (!(at = wire_take(&walk->cursor, 8)))
            return LAYER_CUT;
        note_mirror(walk, VERBENA_TUNNEL_ERSPAN2, wire_get16(at + 2) & 0x3ff,
                    wire_get32(at + 4) & 0xfffff, WIRE_DIRECTION_UNKNOWN);
        return enter_tunnel(walk, VERBENA_TUNNEL_ERSPAN2, wire_get16(at + 2) & 0x3ff,
                            LAYER_ETHERNET);
    case 0x22eb:
        return read_erspan3(walk);
    case 0x8949:
        if (!wire_take(&walk->cursor, NVIDIA_MIRROR_SIZE))
            return LAYER_CUT;
        return enter_mirror(walk, VERBENA_TUNNEL_NVIDIA, key, LAYER_ETHERNET);
    default:
        if (type == 0x6558 && !(flags & GRE_KEY)) /* with a key it is NVGRE, an overlay */
            return enter_mirror(walk, VERBENA_TUNNEL_GRE, 0, LAYER_ETHERNET);
        return enter_tunnel(walk, VERBENA_TUNNEL_GRE, key, after_tunnel_type(type));
    }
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
        return read_gre(walk);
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

int wire_frame_parse(struct verbena_frame *frame, struct wire_tap *tap, uint16_t roce_port,
                     int link, const void *bytes, size_t captured, size_t length)
{
    struct walk walk = {frame, tap, roce_port, wire_cursor(bytes, captured),
                        length - wire_min(captured, length)};
    enum layer layer = first_layer(link);

    WIRE_CLEAR(frame);
    WIRE_CLEAR(tap);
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
    struct wire_tap tap;

    return wire_frame_parse(frame, &tap, 0, link, bytes, captured, length);
}

const char *verbena_tunnel_name(enum verbena_tunnel tunnel)
{
    static const char *const names[] = {"none",    "vxlan",   "geneve",  "gre",
                                        "erspan1", "erspan2", "erspan3", "nvidia-mirror"};

    return WIRE_NAME(names, tunnel, "unknown");
}
