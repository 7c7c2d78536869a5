/* Made-up Ethernet, IP, UDP and TCP headers. */
#include <verbena/wire/route.h>

#include "wire/bytes.h"

enum {
    IPV4_SIZE = 20,
    UDP_SIZE = 8,
    TCP_SIZE = 20,
    DEFAULT_HOP_LIMIT = 64,
};

static uint16_t fold(uint64_t sum)
{
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)sum;
}

/* The ones' complement sum of big-endian 16-bit words. */
static uint16_t sum_words(const void *bytes, size_t count)
{
    const uint8_t *at = bytes;
    uint64_t sum = 0;
    size_t i = 0;

    for (; i + 4 <= count; i += 4)
        sum += wire_get32(at + i);
    for (; i < count; i++)
        sum += (uint32_t)at[i] << (i & 1 ? 0 : 8);
    return fold(sum);
}

/* A locally administered address, or the multicast one that belongs to a group. */
static uint8_t *put_mac(uint8_t *at, const struct in6_addr *address)
{
    uint32_t low = wire_get32(&address->s6_addr[12]);

    if (IN6_IS_ADDR_V4MAPPED(address) && IN_MULTICAST(low))
        return wire_put32(wire_put16(at, 0x0100), 0x5e000000 | (low & 0x7fffff));
    return wire_put32(wire_put16(at, IN6_IS_ADDR_MULTICAST(address) ? 0x3333 : 0x0200), low);
}

static uint8_t *put_ethernet_and_ip(uint8_t *at, const struct verbena_route *route,
                                    uint8_t protocol, uint16_t ip_id, size_t length)
{
    uint8_t hop_limit = route->hop_limit ? route->hop_limit : DEFAULT_HOP_LIMIT;

    at = put_mac(put_mac(at, &route->destination), &route->source);
    if (!IN6_IS_ADDR_V4MAPPED(&route->destination)) {
        at = wire_put16(at, 0x86dd);
        at = wire_put32(at, 6U << 28 | (uint32_t)route->traffic_class << 20 |
                                (route->flow_label & 0xfffff));
        at = wire_put32(at, (uint32_t)length << 16 | (uint32_t)protocol << 8 | hop_limit);
        at = wire_put_bytes(at, &route->source, 16);
        return wire_put_bytes(at, &route->destination, 16);
    }

    uint8_t *ip = wire_put16(at, 0x0800);

    at = wire_put16(ip, 0x4500 | route->traffic_class);
    at = wire_put16(at, (uint16_t)(IPV4_SIZE + length));
    at = wire_put32(at, (uint32_t)ip_id << 16 | 0x4000);
    at = wire_put32(at, (uint32_t)hop_limit << 24 | (uint32_t)protocol << 16);
    at = wire_put_bytes(at, &route->source.s6_addr[12], 4);
    at = wire_put_bytes(at, &route->destination.s6_addr[12], 4);
    wire_put16(ip + 10, (uint16_t)~sum_words(ip, IPV4_SIZE));
    return at;
}

size_t verbena_route_build_udp(void *out, const struct verbena_route *route, uint16_t ip_id,
                               size_t length)
{
    uint8_t *at = put_ethernet_and_ip(out, route, IPPROTO_UDP, ip_id, UDP_SIZE + length);

    at = wire_put16(wire_put16(at, route->source_port), route->destination_port);
    at = wire_put16(wire_put16(at, (uint16_t)(UDP_SIZE + length)), 0);
    return (size_t)(at - (uint8_t *)out);
}

size_t verbena_route_build_tcp(void *out, const struct verbena_route *route,
                               const struct verbena_tcp *tcp, const struct iovec *payload,
                               size_t pieces)
{
    size_t length = TCP_SIZE;
    uint64_t sum = IPPROTO_TCP;

    for (size_t i = 0; i < pieces; i++) {
        uint16_t piece = sum_words(payload[i].iov_base, payload[i].iov_len);

        sum += length & 1 ? __builtin_bswap16(piece) : piece;
        length += payload[i].iov_len;
    }

    uint8_t *header = put_ethernet_and_ip(out, route, IPPROTO_TCP, 0, length);
    size_t addresses = IN6_IS_ADDR_V4MAPPED(&route->destination) ? 8 : 32;
    uint8_t *at = wire_put16(wire_put16(header, route->source_port), route->destination_port);

    at = wire_put32(wire_put32(at, tcp->sequence), tcp->acknowledgment);
    at = wire_put16(wire_put16(at, (TCP_SIZE / 4) << 12 | tcp->flags), tcp->window);
    at = wire_put32(at, 0);
    sum += length + sum_words(header - addresses, addresses + TCP_SIZE);
    wire_put16(header + 16, (uint16_t)~fold(sum));
    return (size_t)(at - (uint8_t *)out);
}
