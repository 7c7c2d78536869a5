/* IP addresses and ports. Inside Verbena an address is an in6_addr, with IPv4 mapped as in a GID.
 */
#pragma once

#include <netinet/in.h>
#include <string.h>

#include "common/util/base.h"

/* Returned by value, so that it can stand in an argument list: util_address_text(&a).text */
struct util_endpoint_text {
    char text[INET6_ADDRSTRLEN + sizeof("[]:65535")];
};

static inline bool util_address_is_ipv4(const struct in6_addr *address)
{
    uint64_t high;

    memcpy(&high, address, sizeof(high));
    return address->s6_addr32[2] == htonl(0xffff) && !high;
}

static inline bool util_address_equal(const struct in6_addr *a, const struct in6_addr *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* Maps four bytes in network order. */
static inline struct in6_addr util_address_from_ipv4(const void *bytes)
{
    struct in6_addr address = {.s6_addr = {[10] = 0xff, [11] = 0xff}};

    memcpy(&address.s6_addr[12], bytes, 4);
    return address;
}

/* Whether a socket that is bound to `bound`, which may be :: or 0.0.0.0, has the address. */
static inline bool util_address_covers(const struct in6_addr *bound, bool ipv6_only,
                                       const struct in6_addr *address)
{
    if (IN6_IS_ADDR_UNSPECIFIED(bound))
        return !ipv6_only || !util_address_is_ipv4(address);
    if (util_address_is_ipv4(bound) && bound->s6_addr32[3] == INADDR_ANY)
        return util_address_is_ipv4(address);
    return util_address_equal(bound, address);
}

enum {
    UTIL_UDP_HEADER_SIZE = 8,
    UTIL_TCP_HEADER_SIZE = 20,
};

/* The size of the Ethernet and IP headers of a packet to or from the address. */
static inline uint32_t util_frame_overhead(const struct in6_addr *address)
{
    return 14 + (util_address_is_ipv4(address) ? 20 : 40);
}

/* The address of an AF_INET or AF_INET6 socket address, and its port unless `port` is NULL. */
struct in6_addr util_address_of(const struct sockaddr *socket_address, uint16_t *port);

/* Fills in an AF_INET socket address for a mapped address, else AF_INET6. Returns its length. */
socklen_t util_socket_address(struct sockaddr_storage *out, const struct in6_addr *address,
                              uint16_t port);

/* bind, getsockname and getpeername for an IP socket, as in sys.h. Each returns 0 or -errno. */
int util_bind(int fd, const struct in6_addr *address, uint16_t port);
int util_local_endpoint(int fd, struct in6_addr *address, uint16_t *port);
int util_peer_endpoint(int fd, struct in6_addr *address, uint16_t *port);

/* Reads an IPv4 or IPv6 address in numbers. Returns false if the text is neither. */
bool util_address_parse(const char *text, struct in6_addr *address);

/* "10.0.0.1" or "fd00::1" */
struct util_endpoint_text util_address_text(const struct in6_addr *address);

/* "10.0.0.1:80" or "[fd00::1]:80" */
struct util_endpoint_text util_endpoint_text(const struct in6_addr *address, uint16_t port);

/*
 * Parses and resolves HOST, HOST:PORT, [IPV6], [IPV6]:PORT, a bare IPv6 address or :PORT. A part
 * that is left out takes the default. Returns NULL, or a phrase that says what is wrong.
 */
const char *util_endpoint_parse(const char *text, const char *default_host, uint16_t default_port,
                                struct sockaddr_storage *out);

/* Checks only the form of such a text, and resolves nothing. */
const char *util_endpoint_check(const char *text);
