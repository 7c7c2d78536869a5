/* This host's ports and their GIDs. */
#include "cli/ping/host.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/ip.h>
#include <stdio.h>

#define HOP_LIMIT 64
/* ECT(0), as RoCE traffic is: a full queue marks it, and does not drop it. */
#define ECN_CAPABLE 2

static bool is_ip(const struct ifaddrs *entry)
{
    return entry->ifa_addr && entry->ifa_netmask &&
           (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6);
}

static unsigned prefix_of(const struct ifaddrs *interfaces, const struct in6_addr *address)
{
    for (const struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        if (!is_ip(entry))
            continue;
        struct in6_addr own = util_address_of(entry->ifa_addr, NULL);
        struct in6_addr mask = util_address_of(entry->ifa_netmask, NULL);
        unsigned first = util_address_is_ipv4(address) ? 3 : 0, length = 32 * first;

        if (!util_address_equal(&own, address))
            continue;
        for (unsigned i = first; i < 4; i++)
            length += __builtin_popcount(mask.s6_addr32[i]);
        return length;
    }
    return 128;
}

/* A GID that a port has at several indexes is tried at the first. */
static void add_gid(struct ping_host *host, const struct ping_gid *gid, struct ping_queue *queue)
{
    struct ping_gids *gids = &host->gids;

    for (const struct ping_gid *old = gids->items; old < gids->items + gids->count; old++)
        if (old->kind == gid->kind && old->port == gid->port && !strcmp(old->device, gid->device) &&
            util_address_equal(&old->address, &gid->address))
            return;
    if (gids->count == PING_MAX_GIDS)
        return;
    host->gid_queues[gids->count] = queue;
    gids->items[gids->count++] = *gid;
}

static void add_port(struct ping_host *host, struct ibv_context *context, uint8_t port,
                     const struct ifaddrs *interfaces)
{
    struct ping_gid gid = {.port = port};
    struct ibv_port_attr attr;
    struct ibv_gid_entry entry;

    if (ibv_query_port(context, port, &attr))
        return;
    snprintf(gid.device, sizeof(gid.device), "%s", ibv_get_device_name(context->device));
    gid.mtu = UTIL_MIN(128U << attr.active_mtu, PING_MAX_SIZE);
    gid.lid = attr.lid;
    gid.error =
        attr.state < IBV_PORT_ACTIVE ? ENETDOWN : -ping_queue_add(host, context, port, NULL);
    struct ping_queue *queue = gid.error ? NULL : &host->queues[host->queue_count - 1];
    gid.qpn = queue ? queue->qp->qp_num : 0;
    bool ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    for (; gid.index < (ethernet ? (unsigned)attr.gid_tbl_len : 1); gid.index++) {
        if (ibv_query_gid_ex(context, port, gid.index, &entry, 0))
            continue;
        memcpy(&gid.address, &entry.gid, sizeof(gid.address));
        gid.kind = !ethernet                                ? PING_INFINIBAND
                   : entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? PING_ROCE_V2
                                                            : PING_ROCE_V1;
        gid.prefix = ethernet ? prefix_of(interfaces, &gid.address) : 128;
        add_gid(host, &gid, queue);
    }
}

static int add_device(struct ping_host *host, struct ibv_device *device,
                      const struct ifaddrs *interfaces)
{
    struct ibv_context *context = ibv_open_device(device);
    struct ibv_device_attr attr;

    if (!context)
        return -errno;
    host->contexts[host->context_count++] = context;
    int error = -ibv_query_device(context, &attr);
    for (unsigned port = 1; !error && port <= attr.phys_port_cnt; port++)
        add_port(host, context, (uint8_t)port, interfaces);
    return error;
}

/* An iWARP device's GID is no address, so its interfaces' addresses stand in. */
static void add_iwarp_addresses(struct ping_host *host, const struct ifaddrs *interfaces)
{
    for (const struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        struct ping_gid gid = {.kind = PING_IWARP, .port = 1, .mtu = PING_MAX_SIZE};

        if (!is_ip(entry))
            continue;
        gid.address = util_address_of(entry->ifa_addr, NULL);
        struct ibv_device *device =
            IN6_IS_ADDR_LINKLOCAL(&gid.address) ? NULL : ping_iwarp_device(&gid.address);
        if (!device)
            continue;
        gid.prefix = prefix_of(interfaces, &gid.address);
        snprintf(gid.device, sizeof(gid.device), "%s", ibv_get_device_name(device));
        add_gid(host, &gid, NULL);
    }
}

int ping_host_open(struct ping_host *host)
{
    struct ifaddrs *interfaces = NULL;
    int count = 0, error = -ENODEV;
    bool any_iwarp = false;

    if (getifaddrs(&interfaces))
        return -errno;
    struct ibv_device **devices = ibv_get_device_list(&count);
    for (int i = 0; devices && i < UTIL_MIN(count, PING_MAX_QUEUES); i++) {
        if (devices[i]->transport_type == IBV_TRANSPORT_IWARP)
            any_iwarp = true;
        else
            error = add_device(host, devices[i], interfaces) ?: error;
    }
    if (any_iwarp)
        add_iwarp_addresses(host, interfaces);
    if (devices)
        ibv_free_device_list(devices);
    freeifaddrs(interfaces);
    return host->gids.count ? 0 : error;
}

void ping_host_close(struct ping_host *host)
{
    while (host->queue_count)
        ping_queue_remove_last(host);
    while (host->context_count)
        ibv_close_device(host->contexts[--host->context_count]);
}

int ping_target_open(struct ping_target *target, const struct ping_host *host, unsigned gid,
                     const struct in6_addr *address, uint16_t lid, unsigned dscp)
{
    const struct ping_gid *source = &host->gids.items[gid];
    struct ibv_ah_attr attr = {
        .is_global = source->kind != PING_INFINIBAND,
        .dlid = source->kind == PING_INFINIBAND ? lid : 0,
        .port_num = (uint8_t)source->port,
        .grh = {.sgid_index = (uint8_t)source->index,
                .hop_limit = HOP_LIMIT,
                .traffic_class = (uint8_t)(dscp << 2 | ECN_CAPABLE)},
    };

    memcpy(&attr.grh.dgid, address, sizeof(*address));
    target->queue = host->gid_queues[gid];
    target->ah = ibv_create_ah(target->queue->pd, &attr);
    return target->ah ? 0 : -(errno ?: EINVAL);
}

/* RoCEv2 over IPv4 puts its IP header in the second half of the GRH's room. */
static struct iphdr ipv4_header(const struct ping_arrival *arrival)
{
    struct iphdr header;

    memcpy(&header, arrival->grh + sizeof(arrival->grh) - sizeof(header), sizeof(header));
    return header;
}

bool ping_came_from(const struct ping_arrival *arrival, enum ping_kind kind,
                    const struct in6_addr *address, uint16_t lid)
{
    if (kind == PING_IWARP)
        return true;
    if (kind == PING_INFINIBAND)
        return arrival->lid == lid;
    if (kind == PING_ROCE_V2 && util_address_is_ipv4(address))
        return arrival->has_grh && ipv4_header(arrival).saddr == address->s6_addr32[3];
    return arrival->has_grh &&
           !memcmp(arrival->grh + offsetof(struct ibv_grh, sgid), address, sizeof(*address));
}

uint32_t ping_arrival_dscp(const struct ping_arrival *arrival, const struct ping_gid *gid)
{
    if (gid->kind != PING_ROCE_V2 || !arrival->has_grh)
        return PING_NO_DSCP;
    if (util_address_is_ipv4(&gid->address))
        return ipv4_header(arrival).tos >> 2;
    return (arrival->grh[0] & 0xfU) << 2 | arrival->grh[1] >> 6;
}
