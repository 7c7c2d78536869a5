#include "device/verbs/gids.h"

#include "device/verbs/internal.h"

enum {
    MOST_ENTRIES = UINT8_MAX + 1 /* that sgid_index can name */
};

/* fe80::/64 and the EUI-64 of the MAC address 02:00:A:B:C:D, which captures give A.B.C.D too. */
static const struct in6_addr ipv4_pattern = {.s6_addr = {0xfe, 0x80, [11] = 0xff, 0xfe}};

/* 64 bits cannot hold an IPv6 address, so it gives its interface identifier. */
struct in6_addr verbs_link_local_gid(const struct in6_addr *address)
{
    struct in6_addr gid = ipv4_pattern;

    if (util_address_is_ipv4(address)) {
        gid.s6_addr[10] = address->s6_addr[12];
        memcpy(&gid.s6_addr[13], &address->s6_addr[13], 3);
    } else {
        memcpy(&gid.s6_addr[8], &address->s6_addr[8], 8);
    }
    return gid;
}

bool verbs_link_local_address(const struct in6_addr *gid, const struct in6_addr *own,
                              struct in6_addr *address)
{
    *address = *own;
    if (util_address_is_ipv4(own)) {
        address->s6_addr[12] = gid->s6_addr[10];
        memcpy(&address->s6_addr[13], &gid->s6_addr[13], 3);
    } else {
        memcpy(&address->s6_addr[8], &gid->s6_addr[8], 8);
    }
    struct in6_addr again = verbs_link_local_gid(address);

    return util_address_equal(&again, gid);
}

/*
 * A profile's table has rows, each with an entry for each version. Row 0 is link-local, and row 1
 * the main address, which the list of addresses repeats.
 */

static unsigned versions(const struct verbs_device *device)
{
    return verbs_has_roce_v1(device) ? 2 : 1;
}

static unsigned slot_of(unsigned row)
{
    return row <= 1 ? 0 : row - 2 + VERBS_MAIN_GIDS;
}

static unsigned row_of(unsigned slot)
{
    return slot < VERBS_MAIN_GIDS ? 1 : slot - VERBS_MAIN_GIDS + 2;
}

unsigned verbs_gid_table_length(const struct verbs_device *device)
{
    unsigned used = verbs_gid_count(device);

    if (verbs_has_gid_kinds(device) && device->profile->limits[PROFILE_GID_TBL_LEN])
        return (unsigned)device->profile->limits[PROFILE_GID_TBL_LEN];
    if (verbs_has_gid_kinds(device))
        used = UTIL_MIN(row_of(UTIL_MAX(used, VERBS_MAIN_GIDS)) * versions(device), MOST_ENTRIES);
    /* There is always an empty slot, for a new address of the host to take. */
    return (unsigned)util_align(used + 1, 8);
}

static bool fits(const struct verbs_device *device, unsigned index)
{
    return index < MOST_ENTRIES && index < verbs_limit(device, PROFILE_GID_TBL_LEN);
}

/*
 * Each gid-change turns the table by four places, which leaves no entry of the main address where
 * it was. Returns where the entry at `index` has gone or, if `back`, where it has come from.
 */
static unsigned turn(const struct verbs_device *device, unsigned index, bool back)
{
    unsigned changes = __atomic_load_n(&device->faults.gid_changes, __ATOMIC_RELAXED);
    unsigned length = changes ? UTIL_MIN(verbs_gid_table_length(device), MOST_ENTRIES) : 0;

    if (index >= length)
        return index;
    unsigned places = changes % length * VERBS_MAIN_GIDS % length;

    return (index + (back ? length - places : places)) % length;
}

bool verbs_gid_entry(const struct verbs_device *device, unsigned index,
                     struct verbs_gid_entry *entry)
{
    *entry = (struct verbs_gid_entry){0};
    index = turn(device, index, true);
    if (!verbs_has_gid_kinds(device)) {
        entry->address = verbs_gid(device, index);
    } else if (fits(device, index)) {
        unsigned row = index / versions(device);
        bool v1 = versions(device) == 2 && index % 2 == 0;

        entry->address = verbs_gid(device, slot_of(row));
        entry->kind = row ? (v1 ? VERBS_GID_V1 : VERBS_GID_ROUTABLE)
                          : (v1 ? VERBS_GID_V1_LINK_LOCAL : VERBS_GID_V2_LINK_LOCAL);
    }
    if (!entry->address)
        return false;
    entry->gid = verbs_gid_is_link_local(entry->kind)
                     ? verbs_link_local_gid(&entry->address->address)
                     : entry->address->address;
    return true;
}

int verbs_sgid_index(const struct verbs_device *device, const struct in6_addr *address,
                     enum verbs_gid_kind kind)
{
    int slot = verbs_gid_index(device, address);

    if (slot < 0 || !verbs_has_gid_kinds(device))
        return slot < 0 ? slot : (int)turn(device, (unsigned)slot, false);
    unsigned row = verbs_gid_is_link_local(kind) ? 0 : row_of((unsigned)slot);
    unsigned index = row * versions(device) + (versions(device) == 2 && !verbs_gid_is_v1(kind));

    return fits(device, index) ? (int)turn(device, index, false) : -1;
}

int verbs_query_gid(const struct verbs_device *device, uint32_t port, uint32_t index,
                    struct ibv_gid_entry *out)
{
    struct verbs_gid_entry entry;

    *out = (struct ibv_gid_entry){0};
    if (verbs_check_port("ibv_query_gid", port))
        return -EINVAL;
    if (index >= verbs_gid_table_length(device))
        return util_refuse(EINVAL, "ibv_query_gid: there is no index %u; the table has %u", index,
                           verbs_gid_table_length(device));
    if (!verbs_gid_entry(device, index, &entry))
        return -ENODATA;
    *out = (struct ibv_gid_entry){
        .gid_index = index,
        .port_num = port,
        .gid_type = device->transport->type != IBV_TRANSPORT_IB ? IBV_GID_TYPE_IB
                    : verbs_gid_is_v1(entry.kind)               ? IBV_GID_TYPE_ROCE_V1
                                                                : IBV_GID_TYPE_ROCE_V2,
        .ndev_ifindex = entry.address->ifindex,
    };
    memcpy(&out->gid, &entry.gid, sizeof(out->gid));
    return 0;
}
