/* Addresses: from the verbs' address vector to a pair of IP addresses, and back. */
#include <endian.h>
#include <netinet/ip.h>

#include "common/host/host.h"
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

static int resolve_lid(const char *verb, const struct ibv_ah_attr *attr, struct verbs_path *path)
{
    if (verbs_strict || attr->dlid != VERBS_LID)
        return util_refuse(EINVAL,
                           "%s: RoCE needs a GRH: set is_global and grh.dgid in the address "
                           "(is_global is 0, and dlid is %u; %s)",
                           verb, attr->dlid,
                           verbs_strict ? "--strict forgives none"
                                        : "dlid 1 alone means this host");
    path->local = path->remote = host_gid(0)->address;
    util_explain("%s: took dlid 1 with no GRH for this host (%s); a RoCE adapter needs is_global "
                 "and grh.dgid, as --strict does",
                 verb, util_address_text(&path->local).text);
    return 0;
}

int verbs_resolve_path(const char *verb, const struct ibv_ah_attr *attr, struct verbs_path *path)
{
    *path = (struct verbs_path){0};
    if (attr->port_num != VERBS_PORT)
        return util_refuse(EINVAL, "%s: the address has port_num %u; the device has port 1 alone",
                           verb, attr->port_num);
    if (!attr->is_global)
        return resolve_lid(verb, attr, path);

    const struct host_address *source = host_gid(attr->grh.sgid_index);
    if (!source)
        return util_refuse(EINVAL, "%s: sgid_index is %u, and the GID table has %u entries", verb,
                           attr->grh.sgid_index, host_gid_count());
    path->local = source->address;
    if (!verbs_group_of(&attr->grh.dgid, &path->remote))
        memcpy(&path->remote, &attr->grh.dgid, sizeof(path->remote));
    if (IN6_IS_ADDR_UNSPECIFIED(&path->remote))
        return util_refuse(EINVAL, "%s: is_global is set, and grh.dgid is all zeros", verb);
    if (util_address_is_ipv4(&path->local) != util_address_is_ipv4(&path->remote))
        return util_refuse(
            EINVAL, "%s: sgid_index %u is %s and dgid is %s; both must be IPv4, or both IPv6", verb,
            attr->grh.sgid_index, util_address_text(&path->local).text,
            util_address_text(&path->remote).text);
    path->flow_label = attr->grh.flow_label & 0xfffff;
    path->traffic_class = attr->grh.traffic_class;
    path->hop_limit = attr->grh.hop_limit;
    return 0;
}

static int create_ah(struct ibv_pd *pd, const struct verbs_path *path, struct ibv_ah **out)
{
    struct verbs_ah *ah = verbs_check_quota(VERBS_AH) ? NULL : calloc(1, sizeof(*ah));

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
    struct verbs_path path;

    if (!(verbs_settings.transport->qp_types & VERBS_BIT(IBV_QPT_UD)))
        return util_refuse(EOPNOTSUPP,
                           "ibv_create_ah: iWARP has no datagrams; use --transport roce");
    int error = verbs_resolve_path("ibv_create_ah", attr, &path);
    return error ? error : VERBS_LOCKED(create_ah(pd, &path, ah));
}

int verbs_destroy_ah(struct ibv_ah *ah)
{
    engine_enter();
    verbs_pd(ah->pd)->object.users--;
    verbs_disown(&verbs_ah(ah)->object);
    free(ah);
    engine_leave();
    return 0;
}

/* The 40 bytes before a datagram hold an IPv6 header, or an IPv4 header in their second half. */
static bool read_grh(const struct ibv_grh *grh, struct verbs_path *path)
{
    uint32_t first = be32toh(grh->version_tclass_flow);
    struct iphdr ip;

    if (first >> 28 == 6) {
        memcpy(&path->remote, &grh->sgid, sizeof(path->remote));
        memcpy(&path->local, &grh->dgid, sizeof(path->local));
        path->flow_label = first & 0xfffff;
        path->traffic_class = (uint8_t)(first >> 20);
        return true;
    }
    memcpy(&ip, (const char *)grh + VERBS_GRH_SIZE - sizeof(ip), sizeof(ip));
    path->remote = util_address_from_ipv4(&ip.saddr);
    path->local = util_address_from_ipv4(&ip.daddr);
    path->traffic_class = ip.tos;
    return ip.version == 4;
}

int verbs_init_ah_from_wc(uint8_t port, const struct ibv_wc *wc, const struct ibv_grh *grh,
                          struct ibv_ah_attr *attr)
{
    struct verbs_path path = {0};
    struct host_address source;

    *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;
    if (!read_grh(grh, &path))
        return util_refuse(EINVAL,
                           "ibv_init_ah_from_wc: the GRH holds no IP header; pass the first "
                           "40 bytes of the receive buffer");
    /* What was sent to a group is answered from the address that leads to the sender. */
    int index = host_gid_index(&path.local);
    if (index < 0 && host_route(&path.remote, &source) == 0)
        index = host_gid_index(&source.address);
    if (index < 0)
        return util_refuse(ENOENT, "ibv_init_ah_from_wc: %s is not in the GID table",
                           util_address_text(&path.local).text);
    attr->is_global = 1;
    attr->grh = (struct ibv_global_route){.flow_label = path.flow_label,
                                          .sgid_index = (uint8_t)index,
                                          .hop_limit = 0xff,
                                          .traffic_class = path.traffic_class};
    memcpy(&attr->grh.dgid, &path.remote, sizeof(attr->grh.dgid));
    return 0;
}
