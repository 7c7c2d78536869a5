/* What the device and its port say about themselves. */
#include <endian.h>
#include <stdio.h>

#include "device/verbs/internal.h"

/* The codes of the InfiniBand PortInfo attribute. */
enum {
    WIDTH_4X = 2,
    SPEED_EDR = 32,
    PHYSICAL_DISABLED = 3,
    PHYSICAL_LINK_UP = 5
};

struct verbs_device *verbs_devices;

struct verbs_device *verbs_add_device(const struct verbs_setup *setup)
{
    struct verbs_device *device = calloc(1, sizeof(*device)), **end = &verbs_devices;
    struct verbs_key **no_keys = calloc(1, sizeof(struct verbs_key *));

    if (device)
        device->engine = setup->engine;
    if (!device || !no_keys || verbs_lanes_attach(device)) {
        free(device);
        free(no_keys);
        return NULL;
    }
    snprintf(device->ibv.name, sizeof(device->ibv.name), "%s", setup->name ?: "");
    device->ibv.transport_type = setup->transport->type;
    device->ibv.node_type =
        setup->transport->type == IBV_TRANSPORT_IB ? IBV_NODE_CA : IBV_NODE_RNIC;
    device->transport = setup->transport;
    device->raw_transport = setup->raw_transport;
    device->profile = setup->profile;
    device->strict = setup->strict;
    device->worst = setup->worst;
    util_list_init(&device->worst_state.waiting);
    util_list_init(&device->worst_state.spare);
    device->port_active = device->link.up = true;
    device->link.keeps_local = setup->keeps_local;
    device->addresses = setup->addresses ?: host_whole();
    device->shares_host = device->addresses != host_whole();
    device->gids = setup->gids;
    device->gid_count = setup->gid_count;
    device->keys.slots = no_keys;
    if (setup->faults)
        fault_add(&device->faults, setup->faults, device->ibv.name, UTIL_NEVER);
    counters_init(&device->counters);
    device->snapshot = (struct snapshot)SNAPSHOT_INITIALIZER(SNAPSHOT_BY_DEVICE);
    verbs_contexts_init(device);
    for (; *end; end = &(*end)->next)
        device->index++;
    return *end = device;
}

__be64 verbs_device_guid(const struct verbs_device *device)
{
    return htobe64(host_guid(device->addresses) ^ (device->gids ? device->index : 0));
}

const struct host_address *verbs_main_address(const struct verbs_device *device)
{
    return device->gids ?: host_list_main(device->addresses);
}

unsigned verbs_gid_count(const struct verbs_device *device)
{
    return device->gids ? device->gid_count
                        : host_list_count(device->addresses) + VERBS_MAIN_GIDS - 1;
}

const struct host_address *verbs_gid(const struct verbs_device *device, unsigned index)
{
    if (!device->gids)
        return host_list_at(device->addresses,
                            index < VERBS_MAIN_GIDS ? 0 : index - VERBS_MAIN_GIDS + 1);
    return index < device->gid_count ? &device->gids[index] : NULL;
}

int verbs_gid_index(const struct verbs_device *device, const struct in6_addr *address)
{
    if (!device->gids) {
        int index = host_list_index(device->addresses, address);

        return index > 0 ? index + VERBS_MAIN_GIDS - 1 : index;
    }
    for (unsigned i = 0; i < device->gid_count; i++)
        if (util_address_equal(&device->gids[i].address, address))
            return (int)i;
    return -1;
}

bool verbs_may_receive_at(const struct verbs_device *device, const struct in6_addr *address)
{
    struct in6_addr group;

    return verbs_group_of((const union ibv_gid *)address, &group) ||
           verbs_gid_index(device, address) >= 0;
}

uint32_t verbs_port_mtu(const struct verbs_device *device)
{
    return host_path_mtu(verbs_main_address(device));
}

int verbs_check_port(const char *verb, uint32_t port)
{
    if (port != VERBS_PORT)
        return util_refuse(EINVAL, "%s: there is no port %u; the device has port 1 alone", verb,
                           port);
    return 0;
}

int verbs_query_port(struct verbs_device *device, uint32_t port, struct ibv_port_attr *attr)
{
    if (verbs_check_port("ibv_query_port", port))
        return -EINVAL;
    verbs_refresh_port(device);
    uint32_t mtu = verbs_port_mtu(device),
             gids = verbs_gid_table_length(device); /* these ask the kernel */

    ENGINE_HOLD(device->engine);
    *attr = (struct ibv_port_attr){
        .state = device->link.up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .phys_state = device->link.up ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = (enum ibv_mtu)(__builtin_ctz(mtu) - 7),
        .gid_tbl_len = (int)gids,
        .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        .max_msg_sz = (uint32_t)verbs_limit(device, PROFILE_MAX_MSG_SZ),
        .bad_pkey_cntr = __atomic_load_n(&device->wrong_pkeys, __ATOMIC_RELAXED),
        .qkey_viol_cntr = __atomic_load_n(&device->wrong_qkeys, __ATOMIC_RELAXED),
        .pkey_tbl_len = 1,
        .lid = device->profile ? 0 : verbs_lid_of(&verbs_main_address(device)->address),
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = !device->profile && verbs_accommodates(device, VERBS_LID_ADDRESS)
                     ? 0
                     : IBV_QPF_GRH_REQUIRED,
    };
    return 0;
}

int verbs_query_pkey(uint32_t port, int index, __be16 *pkey)
{
    if (verbs_check_port("ibv_query_pkey", port))
        return -EINVAL;
    if (index != 0)
        return util_refuse(EINVAL, "ibv_query_pkey: there is no index %d; the table has 1 entry",
                           index);
    *pkey = htobe16(VERBS_PKEY);
    return 0;
}

int verbs_query_rt_values(struct ibv_values_ex *values)
{
    if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
        return util_refuse(EINVAL, "ibv_query_rt_values_ex: unknown comp_mask 0x%x",
                           values->comp_mask);
    /* As on adapters, the whole count of the clock stands in tv_nsec. */
    if (values->comp_mask)
        values->raw_clock = (struct timespec){.tv_nsec = (long)util_now()};
    return 0;
}
