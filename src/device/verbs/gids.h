/*
 * The GID table that a program sees. Without a profile it is the device's list of addresses. With
 * one it is laid out as Linux does for an adapter: a link-local GID and then each address, with an
 * entry for each version of RoCE that the adapter has. No lock is needed.
 *
 * Packets are RoCE v2 between IP addresses whatever the entry. So a link-local GID is made from the
 * main address and leads back to it, and an entry that no router would pass shows in the hop limit.
 */
#pragma once

#include <verbena/wire/route.h>

#include "device/verbs/device.h"

/* The kinds of entry. Each but the first is also the hop limit of its packets. */
enum verbs_gid_kind {
    VERBS_GID_ROUTABLE,
    VERBS_GID_V1,
    VERBS_GID_V1_LINK_LOCAL,
    VERBS_GID_V2_LINK_LOCAL,
};

struct verbs_gid_entry {
    struct in6_addr gid;
    enum verbs_gid_kind kind;
    const struct host_address *address; /* that its packets come from */
};

static inline bool verbs_gid_is_v1(enum verbs_gid_kind kind)
{
    return kind == VERBS_GID_V1 || kind == VERBS_GID_V1_LINK_LOCAL;
}

static inline bool verbs_gid_is_link_local(enum verbs_gid_kind kind)
{
    return kind >= VERBS_GID_V1_LINK_LOCAL;
}

/* The next header of RoCE v1's GRH, where RoCE v2's IPv6 header has UDP. */
enum {
    VERBS_NEXT_HEADER_BTH = 0x1b
};

/* Whether the table has entries of more than one kind. */
static inline bool verbs_has_gid_kinds(const struct verbs_device *device)
{
    return device->profile && device->ibv.transport_type == IBV_TRANSPORT_IB;
}

static inline bool verbs_has_roce_v1(const struct verbs_device *device)
{
    return verbs_has_gid_kinds(device) && !profile_lacks(device->profile, PROFILE_ROCE_V1);
}

/* The kind of entry that a path was made from, or that a packet was sent from. */
static inline enum verbs_gid_kind verbs_gid_kind(const struct verbs_device *device,
                                                 const struct verbena_route *route)
{
    return device->profile && route->hop_limit <= VERBS_GID_V2_LINK_LOCAL ? route->hop_limit
                                                                          : VERBS_GID_ROUTABLE;
}

/* gid_tbl_len. There are empty slots among and after the entries. */
unsigned verbs_gid_table_length(const struct verbs_device *device);

/* Returns false for an empty slot. */
bool verbs_gid_entry(const struct verbs_device *device, unsigned index,
                     struct verbs_gid_entry *entry);

/* The index of the entry of that kind for one of the device's addresses, or -1. */
int verbs_sgid_index(const struct verbs_device *device, const struct in6_addr *address,
                     enum verbs_gid_kind kind);

/* The link-local GID of a device with this main address. */
struct in6_addr verbs_link_local_gid(const struct in6_addr *address);

/* The other way, for a GID on the link of our address `own`. False if no device can have it. */
bool verbs_link_local_address(const struct in6_addr *gid, const struct in6_addr *own,
                              struct in6_addr *address);
