/* Addresses: from the verbs' address vector to a pair of IP addresses, and back. */
#include <endian.h>
#include <netinet/ip.h>

#include "common/host/cluster.h"
#include "device/verbs/internal.h"

bool verbs_group_of(const union ibv_gid *gid, struct in6_addr *group)
{
    static const uint8_t ipv4_marker[10] = {[8] = 0xff, [9] = 0xff};

    memcpy(group, gid, sizeof(*group));
    /* The kernel has written IPv4 groups both as ::ffff:GROUP and as ff0e::ffff:GROUP. */
    if (gid->raw[0] == 0xff && memcmp(&gid->raw[2], ipv4_marker, sizeof(ipv4_marker)) == 0)
        *group = util_address_from_ipv4(&gid->raw[12]);
    return util_address_is_ipv4(group) ? group->s6_addr[12] >> 4 == 0xe : gid->raw[0] == 0xff;
}

uint16_t verbs_lid_of(const struct in6_addr *address)
{
    struct host_cluster_port port = host_cluster_port_at(address);

    return port.host ? host_cluster_lid(port) : VERBS_LID;
}

static int routable_index(const struct verbs_device *device, const struct host_address *address)
{
    return verbs_sgid_index(device, &address->address, VERBS_GID_ROUTABLE);
}

static int resolve_lid(struct verbs_device *device, const char *verb,
                       const struct ibv_ah_attr *attr, struct verbena_route *path)
{
    struct host_cluster_port port = host_cluster_port_of_lid(attr->dlid);

    if (device->profile)
        return util_refuse(EINVAL,
                           "%s: is_global is 0, and %s needs a GRH: set is_global, grh.dgid and "
                           "grh.sgid_index %d",
                           verb, verbs_adapter(device).text,
                           routable_index(device, verbs_main_address(device)));
    if (attr->dlid != VERBS_LID && !port.host)
        return util_refuse(EINVAL,
                           "%s: RoCE needs a GRH: set is_global and grh.dgid in the address "
                           "(is_global is 0, and dlid is %u)",
                           verb, attr->dlid);
    if (!verbs_accommodate(device, NULL, VERBS_LID_ADDRESS,
                           "%s: the address has dlid %u and no GRH, and a RoCE adapter needs "
                           "is_global and grh.dgid",
                           verb, attr->dlid))
        return -EINVAL;
    path->source = verbs_main_address(device)->address;
    path->destination = port.host ? host_cluster_address(port) : path->source;
    return 0;
}

static int refuse_index(const struct verbs_device *device, const char *verb, unsigned index)
{
    if (device->faults.gid_changes && index < verbs_gid_table_length(device))
        return util_refuse(ENODATA,
                           "%s: sgid_index %u is empty; the fault gid-change has moved the GIDs, "
                           "and the main address has index %d",
                           verb, index, routable_index(device, verbs_main_address(device)));
    if (verbs_has_gid_kinds(device) && index < verbs_gid_table_length(device))
        return util_refuse(
            ENODATA, "%s: sgid_index %u is empty; on %s the main address has index %d", verb, index,
            verbs_adapter(device).text, routable_index(device, verbs_main_address(device)));
    if (!verbs_has_gid_kinds(device) && index < verbs_gid_count(device))
        return util_refuse(ENODATA, "%s: sgid_index %u is empty: its address has left %s", verb,
                           index, verbs_main_address(device)->interface);
    return util_refuse(
        EINVAL, "%s: sgid_index is %u, and the GID table has %u entries", verb, index,
        verbs_has_gid_kinds(device) ? verbs_gid_table_length(device) : verbs_gid_count(device));
}

#define USE_INDEX "; use sgid_index %d at both ends"

/* Where a profile's table is in use, either GID may be link-local. */
static int resolve_link_local(const struct verbs_device *device, const char *verb,
                              const struct ibv_ah_attr *attr, const struct verbs_gid_entry *source,
                              struct verbena_route *path)
{
    struct in6_addr dgid = path->destination;

    if (util_address_is_ipv4(&source->gid) != util_address_is_ipv4(&dgid))
        return util_refuse(
            EINVAL,
            "%s: sgid_index %u is %s and dgid is %s; both must be IPv4, or both IPv6" USE_INDEX,
            verb, attr->grh.sgid_index, util_address_text(&source->gid).text,
            util_address_text(&dgid).text, routable_index(device, source->address));
    if (!verbs_gid_is_link_local(source->kind) || !IN6_IS_ADDR_LINKLOCAL(&dgid) ||
        !verbs_link_local_address(&dgid, &path->source, &path->destination))
        return util_refuse(ENETUNREACH,
                           "%s: sgid_index %u is %s and dgid is %s; a link-local GID reaches only "
                           "that of another Verbena device" USE_INDEX,
                           verb, attr->grh.sgid_index, util_address_text(&source->gid).text,
                           util_address_text(&dgid).text, routable_index(device, source->address));
    return 0;
}

/* Gives the path of an entry that is not routable its hop limit. */
static int keep_to_subnet(const struct verbs_device *device, const char *verb,
                          const struct ibv_ah_attr *attr, const struct verbs_gid_entry *source,
                          struct verbena_route *path)
{
    path->hop_limit = source->kind;
    if (host_is_local(&path->destination) || host_is_on_link(&path->destination))
        return 0;
    util_explain(
        "%s: sgid_index %u is %s, which crosses no router, and %s is not on this subnet" USE_INDEX,
        verb, attr->grh.sgid_index, verbs_gid_is_v1(source->kind) ? "RoCE v1" : "link-local",
        util_address_text(&path->destination).text, routable_index(device, source->address));
    /* The kernel waits in vain for a RoCE v2 neighbour. RoCE v1 is sent, and the router drops it.
     */
    path->hop_limit = 1;
    return verbs_gid_is_v1(source->kind) ? 0 : -ETIMEDOUT;
}

int verbs_resolve_path(struct verbs_device *device, const char *verb,
                       const struct ibv_ah_attr *attr, struct verbena_route *path)
{
    *path = (struct verbena_route){0};
    if (attr->port_num != VERBS_PORT)
        return util_refuse(EINVAL, "%s: the address has port_num %u; the device has port 1 alone",
                           verb, attr->port_num);
    if (!attr->is_global)
        return resolve_lid(device, verb, attr, path);

    struct verbs_gid_entry source;

    if (!verbs_gid_entry(device, attr->grh.sgid_index, &source))
        return refuse_index(device, verb, attr->grh.sgid_index);
    path->source = source.address->address;
    bool group = verbs_group_of(&attr->grh.dgid, &path->destination);

    if (!group)
        memcpy(&path->destination, &attr->grh.dgid, sizeof(path->destination));
    if (IN6_IS_ADDR_UNSPECIFIED(&path->destination))
        return util_refuse(EINVAL, "%s: is_global is set, and grh.dgid is all zeros", verb);
    if (!group && verbs_has_gid_kinds(device) &&
        (verbs_gid_is_link_local(source.kind) || IN6_IS_ADDR_LINKLOCAL(&path->destination))) {
        int error = resolve_link_local(device, verb, attr, &source, path);

        if (error)
            return error;
    }
    /* The two ends may have exchanged their GIDs just before the main address changed. */
    if (!device->shares_host && source.address == verbs_main_address(device) &&
        host_former_main(&path->destination))
        path->source = path->destination;
    if (util_address_is_ipv4(&path->source) != util_address_is_ipv4(&path->destination))
        return util_refuse(
            EINVAL, "%s: sgid_index %u is %s and dgid is %s; both must be IPv4, or both IPv6", verb,
            attr->grh.sgid_index, util_address_text(&path->source).text,
            util_address_text(&path->destination).text);
    path->flow_label = attr->grh.flow_label & 0xfffff;
    path->traffic_class = attr->grh.traffic_class;
    /* For unicast the kernel puts the route's hop limit in place of the program's. */
    path->hop_limit = group ? attr->grh.hop_limit : 0;
    return group || source.kind == VERBS_GID_ROUTABLE
               ? 0
               : keep_to_subnet(device, verb, attr, &source, path);
}

int verbs_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *attr, struct ibv_ah **out)
{
    struct verbs_device *device = verbs_device(pd->context);
    struct verbena_route path;

    if (!(device->transport->qp_types & VERBS_BIT(IBV_QPT_UD)))
        return util_refuse(EOPNOTSUPP,
                           "ibv_create_ah: iWARP has no datagrams; use --transport roce");
    int error = verbs_resolve_path(device, "ibv_create_ah", attr, &path);
    if (error)
        return error;
    ENGINE_HOLD(verbs_engine(pd->context));
    struct verbs_ah *ah = verbs_check_quota(pd->context, VERBS_AH) ? NULL : calloc(1, sizeof(*ah));

    if (!ah)
        return -ENOMEM;
    ah->ibv = (struct ibv_ah){.context = pd->context, .pd = pd};
    ah->ibv.handle = verbs_adopt(pd->context, &ah->object, VERBS_AH);
    ah->path = path;
    verbs_pd(pd)->object.users++;
    *out = &ah->ibv;
    return 0;
}

int verbs_destroy_ah(struct ibv_ah *ah)
{
    ENGINE_HOLD(verbs_engine(ah->context));
    verbs_pd(ah->pd)->object.users--;
    verbs_disown(&verbs_ah(ah)->object);
    free(ah);
    return 0;
}

/* The 40 bytes before a datagram hold an IPv6 header, or an IPv4 header in their second half. */
static bool read_grh(const struct ibv_grh *grh, struct verbena_route *path)
{
    uint32_t first = be32toh(grh->version_tclass_flow);
    struct iphdr ip;

    if (first >> 28 == 6) {
        memcpy(&path->destination, &grh->sgid, sizeof(path->destination));
        memcpy(&path->source, &grh->dgid, sizeof(path->source));
        path->flow_label = first & 0xfffff;
        path->traffic_class = (uint8_t)(first >> 20);
        return true;
    }
    memcpy(&ip, (const char *)grh + VERBS_GRH_SIZE - sizeof(ip), sizeof(ip));
    path->destination = util_address_from_ipv4(&ip.saddr);
    path->source = util_address_from_ipv4(&ip.daddr);
    path->traffic_class = ip.tos;
    return ip.version == 4;
}

/* The entry that a datagram was sent to, or -1. */
static int index_of_receiver(const struct verbs_device *device, const struct in6_addr *gid,
                             const struct ibv_grh *grh)
{
    bool v1 =
        be32toh(grh->version_tclass_flow) >> 28 == 6 && grh->next_hdr == VERBS_NEXT_HEADER_BTH;

    if (verbs_has_gid_kinds(device) && IN6_IS_ADDR_LINKLOCAL(gid))
        return verbs_sgid_index(device, &verbs_main_address(device)->address,
                                v1 ? VERBS_GID_V1_LINK_LOCAL : VERBS_GID_V2_LINK_LOCAL);
    return verbs_sgid_index(device, gid, v1 ? VERBS_GID_V1 : VERBS_GID_ROUTABLE);
}

int verbs_init_ah_from_wc(struct ibv_context *context, uint8_t port, const struct ibv_wc *wc,
                          const struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    const struct verbs_device *device = verbs_device(context);
    struct verbena_route path = {0};
    struct host_address source;

    *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;
    if (!read_grh(grh, &path))
        return util_refuse(EINVAL,
                           "ibv_init_ah_from_wc: the GRH holds no IP header; pass the first "
                           "40 bytes of the receive buffer");
    /* What was sent to a group is answered from the address that leads to the sender. */
    int index = index_of_receiver(device, &path.source, grh);
    if (index < 0 && host_route(host_list_only(device->addresses), &path.destination, &source) == 0)
        index = routable_index(device, &source);
    if (index < 0)
        return util_refuse(ENOENT, "ibv_init_ah_from_wc: %s is not in the GID table",
                           util_address_text(&path.source).text);
    attr->is_global = 1;
    attr->grh = (struct ibv_global_route){.flow_label = path.flow_label,
                                          .sgid_index = (uint8_t)index,
                                          .hop_limit = 0xff,
                                          .traffic_class = path.traffic_class};
    memcpy(&attr->grh.dgid, &path.destination, sizeof(attr->grh.dgid));
    return 0;
}
