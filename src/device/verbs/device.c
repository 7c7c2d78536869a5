/* What the device and its port say about themselves. */
#include <endian.h>
#include <stdio.h>

#include "device/verbs/internal.h"

/* A locally administered OUI, so that no program takes us for a vendor's adapter. */
enum {
    VENDOR_ID = 0x025642,
    PART_ID = 1
};

/* The codes of the InfiniBand PortInfo attribute. */
enum {
    WIDTH_4X = 2,
    SPEED_EDR = 32,
    PHYSICAL_DISABLED = 3,
    PHYSICAL_LINK_UP = 5
};

/* Programs and scripts that were written for adapters name any of the first four indexes. */
enum {
    MAIN_GIDS = 4
};

struct verbs_device *verbs_devices;

static void change_port(struct engine_timer *timer);

struct verbs_device *verbs_add_device(const struct verbs_setup *setup)
{
    struct verbs_device *device = calloc(1, sizeof(*device)), **end = &verbs_devices;
    struct verbs_key **no_keys = calloc(1, sizeof(struct verbs_key *));

    if (!device || !no_keys) {
        free(device);
        free(no_keys);
        return NULL;
    }
    snprintf(device->ibv.name, sizeof(device->ibv.name), "%s", setup->name ?: "");
    device->ibv.transport_type = setup->transport->type;
    device->ibv.node_type =
        setup->transport->type == IBV_TRANSPORT_IB ? IBV_NODE_CA : IBV_NODE_RNIC;
    device->engine = setup->engine;
    device->transport = setup->transport;
    device->raw_transport = setup->raw_transport;
    device->strict = setup->strict;
    device->port_active = device->link.up = true;
    device->link.keeps_local = setup->keeps_local;
    device->addresses = setup->addresses ?: host_whole();
    device->shares_host = device->addresses != host_whole();
    device->gids = setup->gids;
    device->gid_count = setup->gid_count;
    device->keys.slots = no_keys;
    device->outages.timer.expired = change_port;
    if (setup->faults)
        fault_configure(&device->faults, setup->faults);
    counters_init(&device->counters);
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
    return device->gids ? device->gid_count : host_list_count(device->addresses) + MAIN_GIDS - 1;
}

const struct host_address *verbs_gid(const struct verbs_device *device, unsigned index)
{
    if (!device->gids)
        return host_list_at(device->addresses, index < MAIN_GIDS ? 0 : index - MAIN_GIDS + 1);
    return index < device->gid_count ? &device->gids[index] : NULL;
}

int verbs_gid_index(const struct verbs_device *device, const struct in6_addr *address)
{
    if (!device->gids) {
        int index = host_list_index(device->addresses, address);

        return index > 0 ? index + MAIN_GIDS - 1 : index;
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

/* There is always an empty slot, for a new address of the host to take. */
static unsigned gid_slots(const struct verbs_device *device)
{
    return (unsigned)util_align(verbs_gid_count(device) + 1, 8);
}

uint32_t verbs_port_mtu(const struct verbs_device *device)
{
    return host_path_mtu(verbs_main_address(device));
}

static bool has_qp_type(const struct verbs_device *device, enum ibv_qp_type type)
{
    return device->transport->qp_types & VERBS_BIT(type);
}

static void query_limits(const struct verbs_device *device, struct ibv_device_attr *attr)
{
    attr->max_mr_size = UINT64_MAX;
    attr->page_size_cap = ~(uint64_t)0xfff;
    attr->max_qp = VERBS_MAX_QP;
    attr->max_qp_wr = attr->max_srq_wr = VERBS_MAX_WR;
    attr->max_sge = attr->max_sge_rd = attr->max_srq_sge = VERBS_MAX_SGE;
    if (device->transport->type == IBV_TRANSPORT_IWARP &&
        !verbs_accommodates(device, VERBS_READ_SCATTER))
        attr->max_sge_rd = 1;
    attr->max_cq = attr->max_pd = attr->max_srq = VERBS_MAX_OBJECTS;
    attr->max_cqe = VERBS_MAX_CQE - 1;
    attr->max_mr = attr->max_mw = VERBS_MAX_KEYS / 2;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = VERBS_MAX_RD_ATOMIC;
    attr->max_res_rd_atom = VERBS_MAX_QP * VERBS_MAX_RD_ATOMIC;
    attr->max_pkeys = 1;
    attr->phys_port_cnt = 1;
    if (has_qp_type(device, IBV_QPT_UD)) {
        attr->max_ah = VERBS_MAX_OBJECTS;
        attr->max_mcast_grp = VERBS_MAX_GROUPS;
        attr->max_mcast_qp_attach = VERBS_MAX_QP;
        attr->max_total_mcast_qp_attach = VERBS_MAX_GROUPS * VERBS_MAX_QP;
    }
}

/* Registration pins nothing, so every region already behaves as one that is paged on demand. */
static void query_paging(const struct verbs_device *device, struct ibv_device_attr_ex *attr)
{
    uint32_t datagram = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    uint32_t reliable =
        datagram | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;

    attr->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    attr->odp_caps.per_transport_caps.rc_odp_caps = reliable;
    if (has_qp_type(device, IBV_QPT_UC))
        attr->odp_caps.per_transport_caps.uc_odp_caps = datagram | IBV_ODP_SUPPORT_WRITE;
    if (has_qp_type(device, IBV_QPT_UD))
        attr->odp_caps.per_transport_caps.ud_odp_caps = datagram;
    if (has_qp_type(device, IBV_QPT_XRC_SEND))
        attr->xrc_odp_caps = reliable & ~IBV_ODP_SUPPORT_RECV;
}

void verbs_query_device(const struct verbs_device *device, struct ibv_device_attr_ex *attr)
{
    struct ibv_device_attr *base = &attr->orig_attr;

    memset(attr, 0, sizeof(*attr));
    snprintf(base->fw_ver, sizeof(base->fw_ver), "%s", VERBENA_VERSION);
    base->node_guid = base->sys_image_guid = verbs_device_guid(device);
    base->vendor_id = VENDOR_ID;
    base->vendor_part_id = PART_ID;
    base->device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT |
                             IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_SRQ_RESIZE |
                             IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                             IBV_DEVICE_MEM_MGT_EXTENSIONS;
    if (device->transport->type == IBV_TRANSPORT_IB)
        base->device_cap_flags |=
            IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR;
    if (has_qp_type(device, IBV_QPT_XRC_SEND))
        base->device_cap_flags |= IBV_DEVICE_XRC;
    base->atomic_cap = IBV_ATOMIC_HCA;
    base->local_ca_ack_delay = 12; /* 17 ms */
    query_limits(device, base);
    query_paging(device, attr);
    attr->completion_timestamp_mask = UINT64_MAX;
    attr->hca_core_clock = 1000000; /* in kHz: timestamps count nanoseconds */
    attr->device_cap_flags_ex = base->device_cap_flags;
    attr->phys_port_cnt_ex = 1;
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
    uint32_t mtu = verbs_port_mtu(device), gids = gid_slots(device); /* these ask the kernel */

    engine_enter(device->engine);
    *attr = (struct ibv_port_attr){
        .state = device->link.up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .phys_state = device->link.up ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = (enum ibv_mtu)(__builtin_ctz(mtu) - 7),
        .gid_tbl_len = (int)gids,
        .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        .max_msg_sz = VERBS_MAX_MESSAGE,
        .bad_pkey_cntr = (uint32_t)device->counters.port->wrong_pkey,
        .qkey_viol_cntr = (uint32_t)device->counters.port->wrong_qkey,
        .pkey_tbl_len = 1,
        .lid = verbs_lid_of(&verbs_main_address(device)->address),
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = verbs_accommodates(device, VERBS_LID_ADDRESS) ? 0 : IBV_QPF_GRH_REQUIRED,
    };
    engine_leave(device->engine);
    return 0;
}

int verbs_query_gid(const struct verbs_device *device, uint32_t port, uint32_t index,
                    struct ibv_gid_entry *entry)
{
    const struct host_address *address = verbs_gid(device, index);

    *entry = (struct ibv_gid_entry){0};
    if (verbs_check_port("ibv_query_gid", port))
        return -EINVAL;
    if (index >= gid_slots(device))
        return util_refuse(EINVAL, "ibv_query_gid: there is no index %u; the table has %u", index,
                           gid_slots(device));
    if (!address)
        return -ENODATA;
    *entry = (struct ibv_gid_entry){
        .gid_index = index,
        .port_num = port,
        .gid_type =
            device->transport->type == IBV_TRANSPORT_IB ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB,
        .ndev_ifindex = address->ifindex,
    };
    memcpy(&entry->gid, &address->address, sizeof(entry->gid));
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

/* --fault down= */

static void plan_next_change(struct verbs_device *device)
{
    unsigned step = device->outages.step;

    if (step / 2 == device->faults.spec.outage_count)
        return;
    const struct fault_outage *outage = &device->faults.spec.outages[step / 2];
    uint64_t time = step % 2 ? outage->up : outage->down;
    if (time != UTIL_NEVER)
        engine_timer_set(device->engine, &device->outages.timer, device->outages.origin + time);
}

static void change_port(struct engine_timer *timer)
{
    struct verbs_device *device = UTIL_CONTAINER(timer, struct verbs_device, outages.timer);
    bool up = device->outages.step++ % 2;

    util_explain("the port %s, as --fault down= asks", up ? "comes up" : "goes down");
    verbs_set_port_active(device, up);
    plan_next_change(device);
}

/* A child keeps its parent's clock, and goes on when it uses the device. */
void verbs_schedule_outages(struct verbs_device *device)
{
    if (!device->faults.spec.outage_count)
        return;
    engine_enter(device->engine);
    if (!device->outages.timer.armed && !engine_start(device->engine)) {
        device->outages.origin = device->outages.origin ?: engine_now(device->engine);
        /* down=0s holds from the first query on. */
        if (!device->outages.step && !device->faults.spec.outages[0].down)
            change_port(&device->outages.timer);
        else
            plan_next_change(device);
    }
    engine_leave(device->engine);
}
