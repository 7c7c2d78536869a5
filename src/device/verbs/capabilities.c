/* The device's limits and features, as it reports them and as it enforces them. */
#include <stdio.h>

#include "device/verbs/internal.h"

enum {
    PART_ID = 1
};

/* Bits of device_cap_flags_ex, as rxe sets them. */
#define CAN_FLUSH (UINT64_C(3) << 38)
#define CAN_WRITE_ATOMICALLY (UINT64_C(1) << 40)

static const uint64_t own_limits[PROFILE_LIMITS] = {
    [PROFILE_MAX_QP] = VERBS_MAX_QP,
    [PROFILE_MAX_QP_WR] = VERBS_MAX_WR,
    [PROFILE_MAX_SGE] = VERBS_MAX_SGE,
    [PROFILE_MAX_INLINE_DATA] = VERBS_MAX_INLINE,
    [PROFILE_MAX_RD_ATOM] = VERBS_MAX_RD_ATOMIC,
    [PROFILE_MAX_CQ] = VERBS_MAX_OBJECTS,
    [PROFILE_MAX_CQE] = VERBS_MAX_CQE - 1,
    [PROFILE_MAX_MR] = VERBS_MAX_KEYS / 2,
    [PROFILE_MAX_MR_SIZE] = UINT64_MAX,
    [PROFILE_MAX_MW] = VERBS_MAX_KEYS / 2,
    [PROFILE_MAX_PD] = VERBS_MAX_OBJECTS,
    [PROFILE_MAX_AH] = VERBS_MAX_OBJECTS,
    [PROFILE_MAX_SRQ] = VERBS_MAX_OBJECTS,
    [PROFILE_MAX_SRQ_WR] = VERBS_MAX_WR,
    [PROFILE_MAX_SRQ_SGE] = VERBS_MAX_SGE,
    [PROFILE_MAX_MCAST_GRP] = VERBS_MAX_GROUPS,
    [PROFILE_MAX_MCAST_QP_ATTACH] = VERBS_MAX_QP,
    [PROFILE_MAX_MSG_SZ] = VERBS_MAX_MESSAGE,
    [PROFILE_MAX_CQ_COUNT] = UINT16_MAX,
    [PROFILE_MAX_CQ_PERIOD] = UINT16_MAX,
    [PROFILE_NUM_COMP_VECTORS] = 64,
    [PROFILE_GID_TBL_LEN] = UINT64_MAX,
};

uint64_t verbs_limit(const struct verbs_device *device, enum profile_limit limit)
{
    uint64_t adapters = profile_limit(device->profile, limit);

    return UTIL_MIN(own_limits[limit], adapters);
}

struct verbs_owner_text verbs_adapter(const struct verbs_device *device)
{
    struct verbs_owner_text out;

    snprintf(out.text, sizeof(out.text), "%s (--like %s)", device->profile->adapter,
             device->profile->name);
    return out;
}

struct verbs_owner_text verbs_limit_owner(const struct verbs_device *device,
                                          enum profile_limit limit)
{
    return device->profile && profile_limit(device->profile, limit) <= own_limits[limit]
               ? verbs_adapter(device)
               : (struct verbs_owner_text){"the device"};
}

int verbs_check_limit(const struct verbs_device *device, const char *verb, const char *name,
                      uint64_t value, enum profile_limit limit)
{
    if (value > verbs_limit(device, limit))
        return util_refuse(EINVAL, "%s: %s is %" PRIu64 ", and %s allows %" PRIu64, verb, name,
                           value, verbs_limit_owner(device, limit).text,
                           verbs_limit(device, limit));
    return 0;
}

int verbs_check_feature(const struct verbs_device *device, const char *verb,
                        enum profile_feature feature)
{
    if (profile_lacks(device->profile, feature))
        return util_refuse(EOPNOTSUPP, "%s: %s has no %s", verb, verbs_adapter(device).text,
                           profile_feature_name(feature));
    return 0;
}

enum profile_feature verbs_qp_type_needs(enum ibv_qp_type type)
{
    return type == IBV_QPT_UC                                     ? PROFILE_UC
           : type == IBV_QPT_RAW_PACKET                           ? PROFILE_RAW_PACKET
           : type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV ? PROFILE_XRC
                                                                  : 0;
}

enum profile_feature verbs_opcode_needs(unsigned opcode)
{
    switch (opcode) {
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return PROFILE_ATOMICS;
    case IBV_WR_ATOMIC_WRITE:
        return PROFILE_ATOMIC_WRITE;
    case IBV_WR_BIND_MW:
        return PROFILE_WINDOWS;
    case VERBS_WR_FLUSH:
        return PROFILE_FLUSH;
    default:
        return 0;
    }
}

static bool has(const struct verbs_device *device, enum profile_feature feature)
{
    return !profile_lacks(device->profile, feature);
}

static bool has_qp_type(const struct verbs_device *device, enum ibv_qp_type type)
{
    return (device->transport->qp_types & VERBS_BIT(type)) &&
           has(device, verbs_qp_type_needs(type));
}

static bool has_opcode(const struct verbs_device *device, unsigned opcode)
{
    return (device->transport->opcodes & VERBS_BIT(opcode)) &&
           has(device, verbs_opcode_needs(opcode));
}

bool verbs_has_flush(const struct verbs_device *device)
{
    return has_opcode(device, VERBS_WR_FLUSH);
}

static int count(const struct verbs_device *device, enum profile_limit limit)
{
    return (int)verbs_limit(device, limit);
}

static void query_limits(const struct verbs_device *device, struct ibv_device_attr *attr)
{
    attr->max_mr_size = verbs_limit(device, PROFILE_MAX_MR_SIZE);
    attr->page_size_cap = ~(uint64_t)0xfff;
    attr->max_qp = count(device, PROFILE_MAX_QP);
    attr->max_qp_wr = count(device, PROFILE_MAX_QP_WR);
    attr->max_sge = attr->max_sge_rd = count(device, PROFILE_MAX_SGE);
    if (device->transport->type == IBV_TRANSPORT_IWARP &&
        !verbs_accommodates(device, VERBS_READ_SCATTER))
        attr->max_sge_rd = 1;
    attr->max_cq = count(device, PROFILE_MAX_CQ);
    attr->max_cqe = count(device, PROFILE_MAX_CQE);
    attr->max_pd = count(device, PROFILE_MAX_PD);
    attr->max_mr = count(device, PROFILE_MAX_MR);
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = count(device, PROFILE_MAX_RD_ATOM);
    attr->max_res_rd_atom = attr->max_qp * attr->max_qp_rd_atom;
    attr->max_pkeys = 1;
    attr->phys_port_cnt = 1;
    if (has(device, PROFILE_WINDOWS))
        attr->max_mw = count(device, PROFILE_MAX_MW);
    if (has(device, PROFILE_SRQ)) {
        attr->max_srq = count(device, PROFILE_MAX_SRQ);
        attr->max_srq_wr = count(device, PROFILE_MAX_SRQ_WR);
        attr->max_srq_sge = count(device, PROFILE_MAX_SRQ_SGE);
    }
    if (has_qp_type(device, IBV_QPT_UD))
        attr->max_ah = count(device, PROFILE_MAX_AH);
    if (has_qp_type(device, IBV_QPT_UD) && has(device, PROFILE_MULTICAST)) {
        attr->max_mcast_grp = count(device, PROFILE_MAX_MCAST_GRP);
        attr->max_mcast_qp_attach = count(device, PROFILE_MAX_MCAST_QP_ATTACH);
        attr->max_total_mcast_qp_attach = attr->max_mcast_grp * attr->max_mcast_qp_attach;
    }
}

static unsigned capability_flags(const struct verbs_device *device)
{
    unsigned flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT |
                     IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_MEM_MGT_EXTENSIONS;

    if (has(device, PROFILE_SRQ_RESIZE))
        flags |= IBV_DEVICE_SRQ_RESIZE;
    if (has(device, PROFILE_WINDOWS))
        flags |= IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (device->transport->type == IBV_TRANSPORT_IB)
        flags |= IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR;
    if (has_qp_type(device, IBV_QPT_XRC_SEND))
        flags |= IBV_DEVICE_XRC;
    return flags;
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
    base->vendor_id = VERBS_VENDOR_ID;
    base->vendor_part_id = PART_ID;
    base->device_cap_flags = capability_flags(device);
    base->atomic_cap = has(device, PROFILE_ATOMICS) ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
    base->local_ca_ack_delay = 12; /* 17 ms */
    query_limits(device, base);
    if (has(device, PROFILE_ON_DEMAND))
        query_paging(device, attr);
    if (has(device, PROFILE_TIMESTAMPS)) {
        attr->completion_timestamp_mask = UINT64_MAX;
        attr->hca_core_clock = 1000000; /* in kHz: timestamps count nanoseconds */
    }
    if (has(device, PROFILE_CQ_MODERATION)) {
        attr->cq_mod_caps.max_cq_count = (uint16_t)count(device, PROFILE_MAX_CQ_COUNT);
        attr->cq_mod_caps.max_cq_period = (uint16_t)count(device, PROFILE_MAX_CQ_PERIOD);
    }
    attr->device_cap_flags_ex =
        base->device_cap_flags | (verbs_has_flush(device) ? CAN_FLUSH : 0) |
        (has_opcode(device, IBV_WR_ATOMIC_WRITE) ? CAN_WRITE_ATOMICALLY : 0);
    attr->phys_port_cnt_ex = 1;
}

/*
 * ECE lets two adapters of one vendor agree on options of that vendor's own. The device has none,
 * so it offers none and accepts none of those that it is asked for.
 */

/* librdmacm tries on every connection and does without, so that refusal explains nothing. */
static bool has_ece(const struct verbs_device *device)
{
    return device->transport->type == IBV_TRANSPORT_IB && has(device, PROFILE_ECE);
}

/* All of `ece` is output: UCX passes it uninitialised. */
int verbs_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    if (!has_ece(verbs_qp(qp)->device))
        return -EOPNOTSUPP;
    *ece = (struct ibv_ece){.vendor_id = VERBS_VENDOR_ID};
    return 0;
}

int verbs_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    if (!has_ece(verbs_qp(qp)->device))
        return -EOPNOTSUPP;
    if (ece->comp_mask)
        return util_refuse(EINVAL, "ibv_set_ece: unknown comp_mask 0x%x", ece->comp_mask);
    ece->options = 0;
    return 0;
}
