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

static int resolve_lid(struct verbs_device *device, const char *verb,
                       const struct ibv_ah_attr *attr, struct verbena_route *path)
{
    struct host_cluster_port port = host_cluster_port_of_lid(attr->dlid);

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

int verbs_resolve_path(struct verbs_device *device, const char *verb,
                       const struct ibv_ah_attr *attr, struct verbena_route *path)
{
    *path = (struct verbena_route){0};
    if (attr->port_num != VERBS_PORT)
        return util_refuse(EINVAL, "%s: the address has port_num %u; the device has port 1 alone",
                           verb, attr->port_num);
    if (!attr->is_global)
        return resolve_lid(device, verb, attr, path);

    const struct host_address *source = verbs_gid(device, attr->grh.sgid_index);
    if (!source && attr->grh.sgid_index < verbs_gid_count(device))
        return util_refuse(ENODATA, "%s: sgid_index %u is empty: its address has left %s", verb,
                           attr->grh.sgid_index, verbs_main_address(device)->interface);
    if (!source)
        return util_refuse(EINVAL, "%s: sgid_index is %u, and the GID table has %u entries", verb,
                           attr->grh.sgid_index, verbs_gid_count(device));
    path->source = source->address;
    if (!verbs_group_of(&attr->grh.dgid, &path->destination))
        memcpy(&path->destination, &attr->grh.dgid, sizeof(path->destination));
    /* The two ends may have exchanged their GIDs just before the main address changed. */
    if (!device->shares_host && source == verbs_main_address(device) &&
        host_former_main(&path->destination))
        path->source = path->destination;
    if (IN6_IS_ADDR_UNSPECIFIED(&path->destination))
        return util_refuse(EINVAL, "%s: is_global is set, and grh.dgid is all zeros", verb);
    if (util_address_is_ipv4(&path->source) != util_address_is_ipv4(&path->destination))
        return util_refuse(
            EINVAL, "%s: sgid_index %u is %s and dgid is %s; both must be IPv4, or both IPv6", verb,
            attr->grh.sgid_index, util_address_text(&path->source).text,
            util_address_text(&path->destination).text);
    path->flow_label = attr->grh.flow_label & 0xfffff;
    path->traffic_class = attr->grh.traffic_class;
    path->hop_limit = attr->grh.hop_limit;
    return 0;
}

static int create_ah(struct ibv_pd *pd, const struct verbena_route *path, struct ibv_ah **out)
{
    struct verbs_ah *ah = verbs_check_quota(pd->context, VERBS_AH) ? NULL : calloc(1, sizeof(*ah));

    if (!ah)
        return -ENOMEM;
    ah->ibv = (struct ibv_ah){.context = pd->context, .pd = pd};
    ah->ibv.handle = verbs_adopt(pd->context, &ah->object, VERBS_AH);
    ah->path = *path;
    verbs_pd(pd)->object.users++;
    *out = &ah->ibv;
    return 0;
}

int verbs_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *attr, struct ibv_ah **ah)
{
    struct verbs_device *device = verbs_device(pd->context);
    struct verbena_route path;

    if (!(device->transport->qp_types & VERBS_BIT(IBV_QPT_UD)))
        return util_refuse(EOPNOTSUPP,
                           "ibv_create_ah: iWARP has no datagrams; use --transport roce");
    int error = verbs_resolve_path(device, "ibv_create_ah", attr, &path);
    return error ? error : VERBS_LOCKED(pd->context, create_ah(pd, &path, ah));
}

int verbs_destroy_ah(struct ibv_ah *ah)
{
    struct engine *engine = verbs_engine(ah->context);

    engine_enter(engine);
    verbs_pd(ah->pd)->object.users--;
    verbs_disown(&verbs_ah(ah)->object);
    free(ah);
    engine_leave(engine);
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
    int index = verbs_gid_index(device, &path.source);
    if (index < 0 && host_route(host_list_only(device->addresses), &path.destination, &source) == 0)
        index = verbs_gid_index(device, &source.address);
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
