#include "inspect/source/census.h"

#include <inttypes.h>
#include <stdio.h>
#include <verbena/wire/icrc.h>

#include "wire/bytes.h"

#define KINDS_SHOWN 4
#define KEY(class, number) ((uint32_t)(class) << 16 | (uint16_t)(number))

enum class {
    LINK,
    UNREADABLE,
    ETHERTYPE,
    IP_PROTOCOL,
    TCP_PORT,
    UDP_PORT,
    ROCE_PORT,
};

/* The ICRC proves it. Where that was cut off, a BTH with the default partition must do. */
static bool looks_like_roce(const struct verbena_frame *frame)
{
    const uint8_t *bth = frame->payload;

    if (frame->captured < VERBENA_BTH_SIZE || frame->length % 4 ||
        frame->length < VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE || !verbena_opcodes[bth[0]].name ||
        bth[1] & 0xf || bth[4] & 0x3f || bth[8] & 0x7f)
        return false;
    if (frame->captured == frame->length &&
        verbena_icrc_rocev2(frame->network, bth, frame->length) ==
            wire_get32le(bth + frame->length - VERBENA_ICRC_SIZE))
        return true;
    return (wire_get16(bth + 2) & 0x7fff) == 0x7fff && wire_get24(bth + 5);
}

static uint32_t key_of(int link, int status, const struct verbena_frame *frame,
                       const struct wire_extra *extra)
{
    const struct verbena_route *route = &frame->route;
    uint16_t service = UTIL_MIN(route->source_port, route->destination_port);

    if (status)
        return status == VERBENA_UNKNOWN ? KEY(LINK, link) : KEY(UNREADABLE, status == VERBENA_CUT);
    if (frame->layers & VERBENA_LAYER_TCP)
        return KEY(TCP_PORT, service);
    if (frame->layers & VERBENA_LAYER_UDP)
        return looks_like_roce(frame) ? KEY(ROCE_PORT, route->destination_port)
                                      : KEY(UDP_PORT, service);
    if (frame->layers & (VERBENA_LAYER_IPV4 | VERBENA_LAYER_IPV6))
        return KEY(IP_PROTOCOL, extra->ip_protocol);
    return KEY(ETHERTYPE, extra->ethertype < 0x600 ? 0 : extra->ethertype);
}

/* The kinds stay in order, most frames first. The last place is taken from the rarest. */
static void count(struct inspect_census *census, uint32_t key, uint64_t frames)
{
    struct inspect_census_kind *kinds = census->kinds;
    unsigned i = 0;

    while (i < census->count && kinds[i].key != key)
        i++;
    if (i == UTIL_COUNT(census->kinds)) {
        if (kinds[--i].key >> 16 == ROCE_PORT)
            return;
        kinds[i] = (struct inspect_census_kind){key, 0};
    } else if (i == census->count) {
        kinds[census->count++] = (struct inspect_census_kind){key, 0};
    }

    struct inspect_census_kind kind = {key, kinds[i].frames + frames};

    for (; i && kinds[i - 1].frames < kind.frames; i--)
        kinds[i] = kinds[i - 1];
    kinds[i] = kind;
}

void inspect_census_add(struct inspect_census *census, int link, int status,
                        const struct verbena_frame *frame, const struct wire_extra *extra)
{
    census->frames++;
    count(census, key_of(link, status, frame, extra), 1);
}

void inspect_census_merge(struct inspect_census *census, const struct inspect_census *other)
{
    census->frames += other->frames;
    for (unsigned i = 0; i < other->count; i++)
        count(census, other->kinds[i].key, other->kinds[i].frames);
}

uint16_t inspect_census_roce_port(const struct inspect_census *census)
{
    for (unsigned i = 0; i < census->count; i++)
        if (census->kinds[i].key >> 16 == ROCE_PORT)
            return (uint16_t)census->kinds[i].key;
    return 0;
}

static char *put_kind(char *at, uint32_t key)
{
    static const struct {
        uint32_t key;
        const char *name;
    } names[] = {
        {KEY(UNREADABLE, 0), "malformed headers"},
        {KEY(UNREADABLE, 1), "headers that the snap length cuts"},
        {KEY(ETHERTYPE, 0), "LLC or other link protocols"},
        {KEY(ETHERTYPE, 0x0806), "ARP"},
        {KEY(ETHERTYPE, 0x8808), "flow control"},
        {KEY(ETHERTYPE, 0x8809), "LACP"},
        {KEY(ETHERTYPE, 0x88cc), "LLDP"},
        {KEY(ETHERTYPE, 0x88e5), "MACsec (encrypted)"},
        {KEY(ETHERTYPE, 0x88f7), "PTP"},
        {KEY(IP_PROTOCOL, IPPROTO_ICMP), "ICMP"},
        {KEY(IP_PROTOCOL, IPPROTO_ICMPV6), "ICMPv6"},
        {KEY(IP_PROTOCOL, IPPROTO_IGMP), "IGMP"},
        {KEY(IP_PROTOCOL, IPPROTO_GRE), "GRE with another payload"},
        {KEY(IP_PROTOCOL, IPPROTO_ESP), "IPsec (encrypted)"},
        {KEY(IP_PROTOCOL, IPPROTO_FRAGMENT), "IP fragments"},
    };
    static const char *const classes[] = {[LINK] = "link type",
                                          [IP_PROTOCOL] = "IP protocol",
                                          [TCP_PORT] = "TCP port",
                                          [UDP_PORT] = "UDP port",
                                          [ROCE_PORT] = "UDP port"};

    for (size_t i = 0; i < UTIL_COUNT(names); i++)
        if (names[i].key == key)
            return stpcpy(at, names[i].name);
    if (key >> 16 == ETHERTYPE)
        return at + sprintf(at, "ethertype 0x%04x", key & 0xffff);
    return at + sprintf(at, "%s %u", classes[key >> 16], key & 0xffff);
}

struct inspect_census_text inspect_census_text(const struct inspect_census *census)
{
    unsigned shown = UTIL_MIN(census->count, KINDS_SHOWN), port = inspect_census_roce_port(census);
    struct inspect_census_text out = {0};
    uint64_t rest = census->frames;
    char *at = out.text;

    for (unsigned i = 0; i < shown; i++) {
        uint64_t frames = census->kinds[i].frames;

        rest -= frames;
        if (i)
            at += sprintf(at, "%s%" PRIu64 " of ", i + 1 < shown || rest ? ", " : " and ", frames);
        else
            at += sprintf(at, "It holds %" PRIu64 " frame%s of ", frames, frames == 1 ? "" : "s");
        at = put_kind(at, census->kinds[i].key);
    }
    if (rest)
        at += sprintf(at, " and %" PRIu64 " more", rest);
    at = stpcpy(at, shown ? ". " : "");
    if (port)
        sprintf(at, "UDP port %u looks like RoCE: add --roce-port %u.", port, port);
    return out;
}
