/* What the device and its port say about themselves. */
#include <endian.h>
#include <stdio.h>

#include "common/host/host.h"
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

struct verbs_setup verbs_settings;
bool verbs_strict;
bool verbs_port_active = true;

void verbs_configure(const struct verbs_setup *setup)
{
    verbs_settings = *setup;
    verbs_strict = setup->strict;
}

__be64 verbs_device_guid(void)
{
    return htobe64(host_guid());
}

uint32_t verbs_port_mtu(void)
{
    return host_path_mtu(host_gid(0));
}

static bool has_qp_type(enum ibv_qp_type type)
{
    return verbs_settings.transport->qp_types & VERBS_BIT(type);
}

static void query_limits(struct ibv_device_attr *attr)
{
    attr->max_mr_size = UINT64_MAX;
    attr->page_size_cap = ~(uint64_t)0xfff;
    attr->max_qp = VERBS_MAX_QP;
    attr->max_qp_wr = attr->max_srq_wr = VERBS_MAX_WR;
    attr->max_sge = attr->max_sge_rd = attr->max_srq_sge = VERBS_MAX_SGE;
    attr->max_cq = attr->max_pd = attr->max_srq = VERBS_MAX_OBJECTS;
    attr->max_cqe = VERBS_MAX_CQE - 1;
    attr->max_mr = attr->max_mw = VERBS_MAX_KEYS / 2;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = VERBS_MAX_RD_ATOMIC;
    attr->max_res_rd_atom = VERBS_MAX_QP * VERBS_MAX_RD_ATOMIC;
    attr->max_pkeys = 1;
    attr->phys_port_cnt = 1;
    if (has_qp_type(IBV_QPT_UD)) {
        attr->max_ah = VERBS_MAX_OBJECTS;
        attr->max_mcast_grp = VERBS_MAX_GROUPS;
        attr->max_mcast_qp_attach = VERBS_MAX_QP;
        attr->max_total_mcast_qp_attach = VERBS_MAX_GROUPS * VERBS_MAX_QP;
    }
}

/* Registration pins nothing, so every region already behaves as one that is paged on demand. */
static void query_paging(struct ibv_device_attr_ex *attr)
{
    uint32_t datagram = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    uint32_t reliable =
        datagram | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;

    attr->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    attr->odp_caps.per_transport_caps.rc_odp_caps = reliable;
    if (has_qp_type(IBV_QPT_UC))
        attr->odp_caps.per_transport_caps.uc_odp_caps = datagram | IBV_ODP_SUPPORT_WRITE;
    if (has_qp_type(IBV_QPT_UD))
        attr->odp_caps.per_transport_caps.ud_odp_caps = datagram;
    if (has_qp_type(IBV_QPT_XRC_SEND))
        attr->xrc_odp_caps = reliable & ~IBV_ODP_SUPPORT_RECV;
}

void verbs_query_device(struct ibv_device_attr_ex *attr)
{
    struct ibv_device_attr *base = &attr->orig_attr;

    memset(attr, 0, sizeof(*attr));
    snprintf(base->fw_ver, sizeof(base->fw_ver), "%s", VERBENA_VERSION);
    base->node_guid = base->sys_image_guid = verbs_device_guid();
    base->vendor_id = VENDOR_ID;
    base->vendor_part_id = PART_ID;
    base->device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT |
                             IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_SRQ_RESIZE |
                             IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                             IBV_DEVICE_MEM_MGT_EXTENSIONS;
    if (verbs_settings.transport->type == IBV_TRANSPORT_IB)
        base->device_cap_flags |=
            IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR;
    if (has_qp_type(IBV_QPT_XRC_SEND))
        base->device_cap_flags |= IBV_DEVICE_XRC;
    base->atomic_cap = IBV_ATOMIC_HCA;
    base->local_ca_ack_delay = 12; /* 17 ms */
    query_limits(base);
    query_paging(attr);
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

int verbs_query_port(uint32_t port, struct ibv_port_attr *attr)
{
    if (verbs_check_port("ibv_query_port", port))
        return -EINVAL;
    engine_enter();
    *attr = (struct ibv_port_attr){
        .state = verbs_port_active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .phys_state = verbs_port_active ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = (enum ibv_mtu)(__builtin_ctz(verbs_port_mtu()) - 7),
        .gid_tbl_len = (int)host_gid_count(),
        .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        .max_msg_sz = VERBS_MAX_MESSAGE,
        .bad_pkey_cntr = (uint32_t)counters_port->wrong_pkey,
        .qkey_viol_cntr = (uint32_t)counters_port->wrong_qkey,
        .pkey_tbl_len = 1,
        .lid = VERBS_LID,
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = verbs_strict ? IBV_QPF_GRH_REQUIRED : 0,
    };
    engine_leave();
    return 0;
}

int verbs_query_gid(uint32_t port, uint32_t index, struct ibv_gid_entry *entry)
{
    const struct host_address *address = host_gid(index);

    if (verbs_check_port("ibv_query_gid", port))
        return -EINVAL;
    if (!address)
        return util_refuse(EINVAL, "ibv_query_gid: there is no index %u; the table has %u entries",
                           index, host_gid_count());
    *entry = (struct ibv_gid_entry){
        .gid_index = index,
        .port_num = port,
        .gid_type = verbs_settings.transport->type == IBV_TRANSPORT_IB ? IBV_GID_TYPE_ROCE_V2
                                                                       : IBV_GID_TYPE_IB,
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

void verbs_set_port_active(bool active)
{
    struct ibv_async_event event = {.element.port_num = VERBS_PORT,
                                    .event_type =
                                        active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR};

    if (active == verbs_port_active)
        return;
    verbs_port_active = active;
    counters_set_port_down(!active);
    util_list_for_each (owner, &verbs_owners, struct verbs_owner, node)
        verbs_raise(&owner->ibv.context, NULL, event);
}
