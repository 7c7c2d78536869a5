/* The outer headers of a packet, for those who have only a socket's view of it. */
#pragma once

#include <netinet/in.h>
#include <sys/uio.h>
#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

/* IPv4 addresses are mapped (::ffff:a.b.c.d), as in a GID. Ports are in host order. */
struct verbena_route {
    struct in6_addr source;
    struct in6_addr destination;
    uint16_t source_port;
    uint16_t destination_port;
    uint8_t traffic_class; /* DSCP and ECN. The ICRC covers neither this nor the next two. */
    uint8_t hop_limit;     /* the builders write 64 for 0 */
    uint32_t flow_label;
};

#define VERBENA_ADDRESS_TEXT_SIZE 46

/*
 * Writes a route's address or a GID as "10.0.0.1" or "fd00::1", in at most
 * VERBENA_ADDRESS_TEXT_SIZE bytes with the terminator. Returns `out`.
 */
const char *verbena_address_format(char *out, const struct in6_addr *address);

enum verbena_tcp_flag {
    VERBENA_TCP_FIN = 0x01,
    VERBENA_TCP_SYN = 0x02,
    VERBENA_TCP_RST = 0x04,
    VERBENA_TCP_PSH = 0x08,
    VERBENA_TCP_ACK = 0x10,
};

struct verbena_tcp {
    uint32_t sequence;
    uint32_t acknowledgment;
    uint16_t window;
    uint8_t flags; /* enum verbena_tcp_flag */
};

#define VERBENA_OUTER_HEADERS_MAX 74  /* Ethernet, IPv6 and TCP */
#define VERBENA_TCP_PAYLOAD_MAX 65495 /* what one IPv4 packet holds */

/*
 * Writes Ethernet, IP and UDP headers for `length` bytes of UDP payload. The MAC addresses are made
 * from the IP addresses, IPv4 has DF set, and the UDP checksum is 0, as RoCEv2 has it.
 */
size_t verbena_route_build_udp(void *out, const struct verbena_route *route, uint16_t ip_id,
                               size_t length);

/* The same for TCP. It reads the payload, at most VERBENA_TCP_PAYLOAD_MAX bytes, for the checksum.
 */
size_t verbena_route_build_tcp(void *out, const struct verbena_route *route,
                               const struct verbena_tcp *tcp, const struct iovec *payload,
                               size_t pieces);

VERBENA_END_DECLS
