/* Kinds of address. */
#pragma once

#include "common/util/endpoint.h"

static inline bool cm_is_wildcard(const struct in6_addr *address)
{
    return IN6_IS_ADDR_UNSPECIFIED(address) ||
           (util_address_is_ipv4(address) && address->s6_addr32[3] == INADDR_ANY);
}

static inline bool cm_is_loopback(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) ? address->s6_addr[12] == IN_LOOPBACKNET
                                         : IN6_IS_ADDR_LOOPBACK(address);
}

static inline bool cm_is_multicast(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) ? IN_MULTICAST(ntohl(address->s6_addr32[3]))
                                         : IN6_IS_ADDR_MULTICAST(address);
}

static inline struct in6_addr cm_ipv4_wildcard(void)
{
    return util_address_from_ipv4(&(in_addr_t){INADDR_ANY});
}

/* 127.0.0.1 or ::1 */
static inline struct in6_addr cm_loopback_like(const struct in6_addr *address)
{
    return util_address_is_ipv4(address)
               ? util_address_from_ipv4(&(in_addr_t){htonl(INADDR_LOOPBACK)})
               : in6addr_loopback;
}
