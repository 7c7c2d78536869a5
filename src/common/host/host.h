/*
 * The host's addresses, routes and MTUs, and each device's share of them. A host is one network
 * namespace. Addresses are as in GIDs, with IPv4 mapped. Any thread may call these, with or without
 * the engine's lock; they leave errno alone and are not cancellation points.
 */
#pragma once

#include <net/if.h>

#include "common/util/endpoint.h"

enum {
    HOST_MAX_ADDRESSES = 253, /* in one list */
};

/* Those that this folder hands out never change, and last as long as the process. */
struct host_address {
    struct in6_addr address;
    unsigned ifindex;
    unsigned mtu; /* when the address was first seen, that of the interface, or of `way_out` */
    char interface[IF_NAMESIZE];
    unsigned way_out; /* for a main address that is routed to lo, the default route's interface */
    bool is_bond;
};

static inline bool host_is_loopback(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (util_address_is_ipv4(address) && address->s6_addr[12] == IN_LOOPBACKNET);
}

/*
 * The addresses of one device: all the host's, an interface's, or a single one. The main address
 * has index 0; then come the other IPv4 addresses, the IPv6 ones that are not link-local, and
 * loopback's. An address keeps its index. One that goes leaves a hole, which a later one may take.
 */
struct host_list;

/*
 * The list of all the host's addresses. It also takes in any address of 127.0.0.0/8 that is looked
 * up. When its main address goes, the next best stands in at index 0.
 */
struct host_list *host_whole(void);

/*
 * Makes the lists of the process's devices, once and before any other thread uses this folder.
 * Each has its `wanted` address alone, or if that is all zero the next interface, or else an
 * address on loopback. A single device that wants none gets the whole host, except in a cluster.
 * Returns 0 or -ENOMEM.
 */
int host_share_out(unsigned count, const struct in6_addr wanted[], struct host_list *lists[]);

/*
 * Notes in the environment which interfaces host_share_out would choose now, so that it chooses the
 * same in every process that descends from this one. Returns 0 or -ENOMEM. It may change errno.
 */
int host_export_shares(unsigned count, const struct in6_addr wanted[]);

/* One more than the highest index that has been in use. */
unsigned host_list_count(struct host_list *list);

/* NULL for a hole, and past the end. */
const struct host_address *host_list_at(struct host_list *list, unsigned index);

/* The address that has index 0, or last had it. */
const struct host_address *host_list_main(struct host_list *list);

/* The first index that holds the address, or -1. It may look at the interfaces afresh. */
int host_list_index(struct host_list *list, const struct in6_addr *address);

/* The address of a list that was made for one alone, or NULL. */
const struct in6_addr *host_list_only(const struct host_list *list);

/* Whether the main address's interface is up and has a carrier. */
bool host_list_has_link(struct host_list *list);

/* A number that grows whenever an interface's address enters or leaves the list. */
unsigned host_list_changes(struct host_list *list);

/* Brings every list up to date. */
void host_rescan(void);

/* The address of a process that has one device with one address (--address), or NULL. */
const struct in6_addr *host_confined(void);

/* Whether the first of several devices has the address; with one device, true. It asks no kernel.
 */
bool host_first_list_has(const struct in6_addr *address);

/* Whether an interface has the address now, be it up or down. */
bool host_has_address(const struct in6_addr *address);

/* The entry of an address that has been the whole list's main one and is not now; or NULL. */
const struct host_address *host_former_main(const struct in6_addr *address);

/* Whether the address is such a one, and no interface has it: the kernel will not route it here. */
bool host_has_lost(const struct in6_addr *address);

/* Whether the address is this host's, whichever device has it. A lost one still counts. */
bool host_is_local(const struct in6_addr *address);

/* Returns a non-blocking socket that is readable when interfaces have changed, or -errno. */
int host_changes_open(void);

/*
 * Empties that socket, and then brings the lists up to date if anything came, which it returns. It
 * calls `failed_over` for each bond that has changed its active interface.
 */
bool host_changes_read(int fd, void (*failed_over)(unsigned ifindex, void *context), void *context);

/*
 * The address and interface that packets to `remote` leave from: `from`, unless that is NULL.
 * Returns 0 or a negative errno.
 */
int host_route(const struct in6_addr *from, const struct in6_addr *remote,
               struct host_address *source);

/* Whether the route to a peer leads there with no router on the way. */
bool host_is_on_link(const struct in6_addr *peer);

/*
 * False while a peer on our own link has not answered ARP or neighbour discovery. One behind a
 * router, or about which the kernel will not say, counts as known: connecting finds out.
 */
bool host_neighbor_is_known(const struct in6_addr *peer);

/* Has the kernel ask for it, by an empty UDP datagram to the discard port. */
void host_neighbor_solicit(const struct in6_addr *peer);

/* The interface's MAC address as a number, or 0. */
uint64_t host_link_address(unsigned ifindex);

/* The MTU that the address's interface has now. */
unsigned host_link_mtu(const struct host_address *address);

/* The largest RoCE path MTU, in bytes from 256 to 4096, whose packets fit the interface now. */
unsigned host_path_mtu(const struct host_address *address);

/* The same, for packets that must also fit the route to `remote`. */
unsigned host_path_mtu_to(const struct host_address *address, const struct in6_addr *remote);

/*
 * The node GUID of the device with this list, in host order: not 0, the same in every process of a
 * host, and unlike that of another host or of another device of the run.
 */
uint64_t host_guid(struct host_list *list);
