/*
 * The host's addresses, routes and MTUs, and the GID table. A host is one network namespace.
 * Addresses are as in GIDs, with IPv4 mapped. Any thread may call these, with or without the
 * engine's lock; they leave errno alone and are not cancellation points.
 */
#pragma once

#include <net/if.h>

#include "common/util/endpoint.h"

enum {
    HOST_MAIN_GIDS = 4,
    HOST_MAX_GIDS = 256,
};

struct host_address {
    struct in6_addr address;
    unsigned ifindex;
    unsigned mtu; /* when the address was first seen, that of the interface, or of `way_out` */
    char interface[IF_NAMESIZE];
    unsigned way_out; /* for a main address that is routed to lo, the default route's interface */
};

/* Confines the device to one address (--address). Call it before anything else here. */
void host_confine(const struct in6_addr *address);

/* That address, or NULL. */
const struct in6_addr *host_confined(void);

/*
 * The GID table: the main address at indexes 0 to 3, then the other IPv4 addresses, the IPv6 ones
 * that are not link-local, and loopback's. An index keeps its address. The table grows when a
 * look-up meets an address that is new, or one of 127.0.0.0/8 that no interface lists.
 */
unsigned host_gid_count(void);

/* NULL past the end. The entry stays valid for the life of the process. */
const struct host_address *host_gid(unsigned index);

/* The first index that holds the address, or -1. */
int host_gid_index(const struct in6_addr *address);

/* Whether packets to the address stay in this host, whatever the device is confined to. */
bool host_is_local(const struct in6_addr *address);

/* The address and interface that packets to `remote` leave from. Returns 0 or a negative errno. */
int host_route(const struct in6_addr *remote, struct host_address *source);

/*
 * False while a peer on our own link has not answered ARP or neighbour discovery. One behind a
 * router, or about which the kernel will not say, counts as known: connecting finds out.
 */
bool host_neighbor_is_known(const struct in6_addr *peer);

/* Has the kernel ask for it, by an empty UDP datagram to the discard port. */
void host_neighbor_solicit(const struct in6_addr *peer);

/* The largest RoCE path MTU, in bytes from 256 to 4096, whose packets fit the interface now. */
unsigned host_path_mtu(const struct host_address *address);

/* The same, for packets that must also fit the route to `remote`. */
unsigned host_path_mtu_to(const struct host_address *address, const struct in6_addr *remote);

/* The node GUID in host order: not 0, the same in every process of a host, and unlike other hosts'.
 */
uint64_t host_guid(void);
