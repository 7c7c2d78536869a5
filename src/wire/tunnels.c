/* The tags, tunnels and mirror headers that may stand around a frame. */
#include "wire/walk.h"

enum {
    GRE_CHECKSUM = 0x8000,
    GRE_KEY = 0x2000,
    GRE_SEQUENCE = 0x1000,
    TYPE_ETHERNET = 0x6558,
    NVIDIA_MIRROR_SIZE = 22,
    ARISTA_TIMESTAMP = 1,
    GPE_HAS_NEXT = 0x04,
    TZSP_PADDING = 0,
    TZSP_END = 1,
    ETHERNET_MIN = 60,
};

/* What was read so far describes the outer packet, so it is forgotten. */
static enum layer enter_tunnel(struct walk *walk, enum verbena_tunnel tunnel, uint32_t id,
                               enum layer inner)
{
    uint64_t time_ns = walk->frame->time_ns;

    if (inner == LAYER_DONE)
        return inner;
    WIRE_CLEAR(walk->frame);
    walk->frame->time_ns = time_ns;
    walk->frame->tunnel = tunnel;
    walk->frame->tunnel_id = id;
    walk->extra->shortened = WIRE_WHOLE;
    return inner;
}

/* `mirror` has all but the sender. */
static enum layer enter_mirror(struct walk *walk, struct wire_tap mirror, enum layer inner)
{
    struct wire_tap *tap = &walk->extra->tap;

    if (!tap->mirror) {
        mirror.ifindex = tap->ifindex;
        mirror.direction = tap->direction;
        mirror.sender = walk->frame->route.source;
        *tap = mirror;
    }
    return enter_tunnel(walk, mirror.mirror, mirror.session, inner);
}

/* A subtype, a version whose low byte's high half gives the size, seconds and nanoseconds. */
static enum layer read_arista(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 4), *stamp;

    if (!at)
        return LAYER_CUT;

    unsigned format = at[3] >> 4;
    size_t size = format == 1 ? 8 : 6;

    if (wire_get16(at) != ARISTA_TIMESTAMP || format < 1 || format > 2)
        return LAYER_DONE;
    if (!(stamp = wire_take(&walk->cursor, size)))
        return LAYER_CUT;
    walk->extra->has_switch_time = true;
    walk->extra->switch_time =
        (size == 8 ? wire_get32(stamp) : wire_get16(stamp)) * UINT64_C(1000000000) +
        wire_get32(stamp + size - 4);
    return skip_header(walk, 2, 0);
}

/* Whether an IP header stands at `offset` whose length fits the rest, but for padding and an FCS.
 */
static bool is_ip(const struct walk *walk, size_t offset)
{
    if (walk->cursor.left < offset + 6)
        return false;

    const uint8_t *at = walk->cursor.at + offset;
    size_t rest = walk->cursor.left - offset + walk->missing, length;

    if (at[0] >> 4 == 4 && (at[0] & 0xf) >= 5)
        length = wire_get16(at + 2);
    else if (at[0] >> 4 == 6)
        length = wire_get16(at + 4) + 40U;
    else
        return false;
    return length <= rest && rest - length < ETHERNET_MIN;
}

static bool is_ethernet(struct walk *walk, size_t offset)
{
    return walk->cursor.left >= offset + 14 &&
           after_ethertype(walk, wire_get16(walk->cursor.at + offset + 12)) != LAYER_DONE;
}

/* MPLS does not name its payload: IP, or Ethernet with or without a control word (RFC 4448). */
static enum layer read_mpls(struct walk *walk)
{
    uint16_t ethertype = walk->extra->ethertype;
    const uint8_t *at;

    do {
        if (!(at = wire_take(&walk->cursor, 4)) || !walk->cursor.left)
            return LAYER_CUT;
    } while (!(at[2] & 1));

    uint32_t label = wire_get24(at) >> 4;

    /* A MAC address can pass for the start of an IP header. */
    if (!is_ip(walk, 0) || (is_ethernet(walk, 0) && is_ip(walk, 14))) {
        if (!(walk->cursor.at[0] >> 4) && is_ethernet(walk, 4))
            wire_take(&walk->cursor, 4);
        if (is_ethernet(walk, 0))
            return enter_tunnel(walk, VERBENA_TUNNEL_MPLS, label, LAYER_ETHERNET);
        walk->extra->ethertype = ethertype;
    }
    if (walk->frame->network)
        return enter_tunnel(walk, VERBENA_TUNNEL_MPLS, label, LAYER_IP);
    walk->frame->tunnel = VERBENA_TUNNEL_MPLS; /* the link's addresses and priority still apply */
    walk->frame->tunnel_id = label;
    return LAYER_IP;
}

/* The payload of GRE or Geneve, which may be a whole Ethernet frame. */
static enum layer after_tunnel_type(struct walk *walk, uint16_t type)
{
    return type == TYPE_ETHERNET ? LAYER_ETHERNET : after_ethertype(walk, type);
}

static enum layer read_overlay(struct walk *walk, enum layer layer)
{
    static const uint8_t gpe_payloads[] = {
        [1] = LAYER_IP, [2] = LAYER_IP, [3] = LAYER_ETHERNET, [5] = LAYER_MPLS};
    const uint8_t *at = wire_take(&walk->cursor, 8);

    if (!at || (layer == LAYER_GENEVE && !wire_take(&walk->cursor, (size_t)(at[0] & 0x3f) * 4)))
        return LAYER_CUT;

    uint32_t vni = wire_get24(at + 4);

    if (layer == LAYER_VXLAN)
        return enter_tunnel(walk, VERBENA_TUNNEL_VXLAN, vni, LAYER_ETHERNET);
    if (layer == LAYER_GENEVE)
        return enter_tunnel(walk, VERBENA_TUNNEL_GENEVE, vni,
                            after_tunnel_type(walk, wire_get16(at + 2)));
    return enter_tunnel(walk, VERBENA_TUNNEL_VXLAN_GPE, vni,
                        at[0] & GPE_HAS_NEXT ? WIRE_NAME(gpe_payloads, at[3], LAYER_DONE)
                                             : LAYER_ETHERNET);
}

/* Version 1, a received or a transmitted packet, Ethernet; then tags. */
static enum layer read_tzsp(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 4), *size;

    if (!at)
        return LAYER_CUT;
    if (at[0] != 1 || at[1] > 1 || wire_get16(at + 2) != 1)
        return LAYER_DONE;
    while ((at = wire_take(&walk->cursor, 1)) && *at != TZSP_END)
        if (*at != TZSP_PADDING &&
            (!(size = wire_take(&walk->cursor, 1)) || !wire_take(&walk->cursor, *size)))
            return LAYER_CUT;
    if (!at)
        return LAYER_CUT;
    return enter_mirror(walk, (struct wire_tap){.mirror = VERBENA_TUNNEL_TZSP}, LAYER_ETHERNET);
}

static enum layer read_erspan2(struct walk *walk)
{
    const uint8_t *at = wire_take(&walk->cursor, 8);

    if (!at)
        return LAYER_CUT;
    return enter_mirror(walk,
                        (struct wire_tap){.mirror = VERBENA_TUNNEL_ERSPAN2,
                                          .session = wire_get16(at + 2) & 0x3ff,
                                          .port = wire_get32(at + 4) & 0xfffff},
                        LAYER_ETHERNET);
}

static enum layer read_erspan3(struct walk *walk)
{
    static const uint8_t payloads[] = {[0] = LAYER_ETHERNET, [2] = LAYER_IP};
    const uint8_t *at = wire_take(&walk->cursor, 12);

    if (!at || (at[11] & 1 && !wire_take(&walk->cursor, 8)))
        return LAYER_CUT;

    unsigned type = at[10] >> 2 & 0x1f;
    struct wire_tap tap = {.mirror = VERBENA_TUNNEL_ERSPAN3,
                           .mirror_direction = at[11] & 8 ? WIRE_EGRESS : WIRE_INGRESS,
                           .session = wire_get16(at + 2) & 0x3ff,
                           .port = wire_get16(at + 10) >> 4 & 0x3f};

    return enter_mirror(walk, tap, WIRE_NAME(payloads, type, LAYER_DONE));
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
        if (flags & GRE_SEQUENCE)
            return read_erspan2(walk);
        return enter_mirror(walk, (struct wire_tap){.mirror = VERBENA_TUNNEL_ERSPAN1},
                            LAYER_ETHERNET);
    case 0x22eb:
        return read_erspan3(walk);
    case 0x8949:
        if (!wire_take(&walk->cursor, NVIDIA_MIRROR_SIZE))
            return LAYER_CUT;
        return enter_mirror(walk,
                            (struct wire_tap){.mirror = VERBENA_TUNNEL_NVIDIA, .session = key},
                            LAYER_ETHERNET);
    default:
        if (type == TYPE_ETHERNET && !(flags & GRE_KEY)) /* with a key it is NVGRE, an overlay */
            return enter_mirror(walk, (struct wire_tap){.mirror = VERBENA_TUNNEL_GRE},
                                LAYER_ETHERNET);
        return enter_tunnel(walk, VERBENA_TUNNEL_GRE, key, after_tunnel_type(walk, type));
    }
}

enum layer wire_read_tunnel(struct walk *walk, enum layer layer)
{
    switch (layer) {
    case LAYER_ARISTA:
        return read_arista(walk);
    case LAYER_VN_TAG:
        return skip_header(walk, 6, 4);
    case LAYER_MPLS:
        return read_mpls(walk);
    case LAYER_IP_IN_IP:
        return enter_tunnel(walk, walk->segment_routed ? VERBENA_TUNNEL_SRV6 : VERBENA_TUNNEL_IPIP,
                            0, LAYER_IP);
    case LAYER_ETHERNET_IN_IP:
        return enter_tunnel(walk, VERBENA_TUNNEL_SRV6, 0, LAYER_ETHERNET);
    case LAYER_GRE:
        return read_gre(walk);
    case LAYER_TZSP:
        return read_tzsp(walk);
    default:
        return read_overlay(walk, layer);
    }
}

const char *verbena_tunnel_name(enum verbena_tunnel tunnel)
{
    static const char *const names[] = {"none",    "vxlan",     "geneve",        "gre",  "erspan1",
                                        "erspan2", "erspan3",   "nvidia-mirror", "mpls", "ipip",
                                        "srv6",    "vxlan-gpe", "tzsp"};

    return WIRE_NAME(names, tunnel, "unknown");
}
