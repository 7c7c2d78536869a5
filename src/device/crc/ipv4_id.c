#include "device/crc/ipv4_id.h"

#include <verbena/wire.h>

#include "wire/bytes.h"

/* With our own 64, the id that is tried first and IPV4_ID_STEP, three windows make under 256. */
enum {
    BEHIND = 6,
    WINDOW = 42,
    MOST_ZEROS = 8,
    QP_AT = 4,
    PSN_AT = 8,
};

static uint32_t mix(uint64_t key)
{
    return (uint32_t)((key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> 32);
}

static uint32_t host_key(const struct verbena_route *route)
{
    return mix((uint64_t)route->source.s6_addr32[3] << 32 | mix(route->destination.s6_addr32[3]));
}

static struct ipv4_id_flow *flow_of(struct ipv4_ids *ids, const struct verbena_route *route)
{
    uint32_t tag = mix((uint64_t)route->source_port << 32 | host_key(route));
    struct ipv4_id_flow *flow = &ids->flows[tag % IPV4_ID_FLOWS];

    if (flow->tag != tag)
        *flow = (struct ipv4_id_flow){.tag = tag};
    return flow;
}

static bool follows(uint16_t id, uint16_t last)
{
    return (uint16_t)(id - last + BEHIND) < WINDOW;
}

void ipv4_id_note(struct ipv4_ids *ids, const struct verbena_route *route, uint16_t id)
{
    struct ipv4_id_flow *flow = flow_of(ids, route);

    /* A counter that wraps comes to 0 from far above. */
    flow->zeros += !id && flow->last < IPV4_ID_OWN && flow->zeros < MOST_ZEROS;
    flow->last = id;
    if (id < IPV4_ID_OWN)
        return;
    uint16_t *counters = ids->hosts[host_key(route) % IPV4_ID_HOSTS];
    if (!follows(id, counters[0]))
        counters[1] = counters[0];
    counters[0] = id;
    flow->zeros = 0;
}

/* Remembers the packet, and returns whether it was known. One QP's PSNs do not collide. */
static bool is_repeat(struct ipv4_ids *ids, const struct verbena_route *route,
                      const uint8_t *packet, size_t length)
{
    uint32_t qp = wire_get32(packet + QP_AT) & VERBENA_PSN_MASK;
    uint32_t start = mix((uint64_t)qp << 8 | packet[0]);
    uint32_t *doubt = &ids->doubts[(start + wire_get32(packet + PSN_AT)) % IPV4_ID_DOUBTS];
    uint32_t sum = verbena_icrc_begin(route, 0, length, packet, length - VERBENA_ICRC_SIZE);
    bool known = *doubt == sum;

    *doubt = sum;
    return known;
}

enum ipv4_id_verdict ipv4_id_judge(struct ipv4_ids *ids, const struct verbena_route *route,
                                   uint16_t id, const uint8_t *packet, size_t length)
{
    struct ipv4_id_flow *flow = flow_of(ids, route);
    const uint16_t *counters = ids->hosts[host_key(route) % IPV4_ID_HOSTS];

    /* The mark wears off, since another sender may have come by the port. */
    if (id >= IPV4_ID_OWN && flow->zeros && id != flow->last + 1) {
        flow->zeros--;
        return IPV4_ID_DAMAGED;
    }
    bool good = id < IPV4_ID_OWN || follows(id, flow->last) || follows(id, counters[0]) ||
                follows(id, counters[1]) || is_repeat(ids, route, packet, length);
    ipv4_id_note(ids, route, id);
    return good ? IPV4_ID_GOOD : IPV4_ID_DOUBTFUL;
}
