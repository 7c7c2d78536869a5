/* ibv_modify_qp and ibv_query_qp: which transitions exist, and which attributes each takes. */
#include "common/util/names.h"
#include "device/verbs/internal.h"

/* The services, as columns of the table. */
enum {
    RC,
    UC,
    UD,
    RAW,
    SERVICES
};

#define TO_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT)
#define TO_RTR (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define RESPONDER (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define REQUESTER (IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
#define CONNECTED (IBV_QP_ACCESS_FLAGS | IBV_QP_ALT_PATH)
#define RUNNING (CONNECTED | IBV_QP_CUR_STATE | IBV_QP_PATH_MIG_STATE)
#define DRAINED (CONNECTED | IBV_QP_AV | IBV_QP_PKEY_INDEX | IBV_QP_PATH_MIG_STATE)

#define INIT_ATTRIBUTES                                                                      \
    {                                                                                        \
        TO_INIT | IBV_QP_ACCESS_FLAGS, TO_INIT | IBV_QP_ACCESS_FLAGS, TO_INIT | IBV_QP_QKEY, \
            IBV_QP_PORT                                                                      \
    }
#define RTS_OPTIONS                                                             \
    {                                                                           \
        RUNNING | IBV_QP_MIN_RNR_TIMER, RUNNING, IBV_QP_CUR_STATE | IBV_QP_QKEY \
    }

/* Besides these, any state leads to RESET, and any but RESET to ERR, with no attributes. */
static const struct transition {
    enum ibv_qp_state from, to;
    int required[SERVICES], optional[SERVICES];
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, INIT_ATTRIBUTES, {0}},
    {IBV_QPS_INIT, IBV_QPS_INIT, {0}, INIT_ATTRIBUTES},
    {IBV_QPS_INIT,
     IBV_QPS_RTR,
     {TO_RTR | RESPONDER, TO_RTR},
     {CONNECTED | IBV_QP_PKEY_INDEX, CONNECTED | IBV_QP_PKEY_INDEX,
      IBV_QP_PKEY_INDEX | IBV_QP_QKEY}},
    {IBV_QPS_RTR,
     IBV_QPS_RTS,
     {IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | REQUESTER, IBV_QP_SQ_PSN, IBV_QP_SQ_PSN},
     RTS_OPTIONS},
    {IBV_QPS_RTS, IBV_QPS_RTS, {0}, RTS_OPTIONS},
    {IBV_QPS_RTS,
     IBV_QPS_SQD,
     {0},
     {IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_EN_SQD_ASYNC_NOTIFY}},
    {IBV_QPS_SQD,
     IBV_QPS_SQD,
     {0},
     {DRAINED | IBV_QP_PORT | IBV_QP_TIMEOUT | REQUESTER | RESPONDER, DRAINED,
      IBV_QP_PKEY_INDEX | IBV_QP_QKEY}},
    {IBV_QPS_SQD, IBV_QPS_RTS, {0}, RTS_OPTIONS},
    {IBV_QPS_SQE,
     IBV_QPS_RTS,
     {0},
     {0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS, IBV_QP_CUR_STATE | IBV_QP_QKEY}},
};

/* The attributes that are plain numbers. `limit` is the highest value; a mask cuts instead. */
#define NUMBER(bit, member, least, limit, cut)                           \
    {                                                                    \
#member, bit, offsetof(struct ibv_qp_attr, member),              \
            sizeof(((struct ibv_qp_attr *)0)->member), least, limit, cut \
    }

static const struct number {
    const char *name;
    int bit;
    size_t offset, size;
    uint32_t least, limit;
    bool cut;
} numbers[] = {
    NUMBER(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, UINT32_MAX, false),
    NUMBER(IBV_QP_PKEY_INDEX, pkey_index, 0, 0, false),
    NUMBER(IBV_QP_PORT, port_num, VERBS_PORT, VERBS_PORT, false),
    NUMBER(IBV_QP_QKEY, qkey, 0, UINT32_MAX, false),
    NUMBER(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_256, IBV_MTU_4096, false),
    NUMBER(IBV_QP_TIMEOUT, timeout, 0, 31, false),
    NUMBER(IBV_QP_RETRY_CNT, retry_cnt, 0, 7, false),
    NUMBER(IBV_QP_RNR_RETRY, rnr_retry, 0, 7, false),
    NUMBER(IBV_QP_RQ_PSN, rq_psn, 0, 0xffffff, true),
    NUMBER(IBV_QP_SQ_PSN, sq_psn, 0, 0xffffff, true),
    NUMBER(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, UINT8_MAX, false),
    NUMBER(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, UINT8_MAX, false),
    NUMBER(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31, false),
    NUMBER(IBV_QP_PATH_MIG_STATE, path_mig_state, IBV_MIG_MIGRATED, IBV_MIG_MIGRATED, false),
    NUMBER(IBV_QP_DEST_QPN, dest_qp_num, 0, 0xffffff, false),
};

#define REFUSED "QP 0x%06x: ibv_modify_qp: "

static struct verbs_text verb_of(const struct verbs_qp *qp)
{
    return verbs_text("QP 0x%06x: ibv_modify_qp", qp->ibv.qp_num);
}

static int service_of(enum ibv_qp_type type)
{
    return type == IBV_QPT_UC           ? UC
           : type == IBV_QPT_UD         ? UD
           : type == IBV_QPT_RAW_PACKET ? RAW
                                        : RC;
}

/* An XRC QP is half of an RC one, and ignores the other half's attributes. */
static int ignored_by(enum ibv_qp_type type)
{
    return type == IBV_QPT_XRC_SEND ? RESPONDER : type == IBV_QPT_XRC_RECV ? REQUESTER : 0;
}

static const struct transition *find_transition(enum ibv_qp_state from, enum ibv_qp_state to)
{
    static const struct transition plain;

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return &plain;
    for (size_t i = 0; i < UTIL_COUNT(transitions); i++)
        if (transitions[i].from == from && transitions[i].to == to)
            return &transitions[i];
    return NULL;
}

static int check_transition(const struct verbs_qp *qp, enum ibv_qp_state to, int mask)
{
    const struct transition *transition = find_transition(qp->state, to);
    const char *from_name = util_qp_state_name(qp->state), *to_name = util_qp_state_name(to);
    const char *type_name = util_qp_type_name(qp->ibv.qp_type);
    int service = service_of(qp->ibv.qp_type), ignored = ignored_by(qp->ibv.qp_type);

    if (!transition)
        return util_refuse(EINVAL,
                           REFUSED
                           "there is no transition from %s to %s; the way is RESET, INIT, RTR, RTS",
                           qp->ibv.qp_num, from_name, to_name);
    int missing = transition->required[service] & ~ignored & ~mask;
    int extra = mask & ~(transition->required[service] | transition->optional[service] | ignored |
                         IBV_QP_STATE);
    if (missing)
        return util_refuse(EINVAL, REFUSED "%s to %s on this %s QP needs %s, which attr_mask lacks",
                           qp->ibv.qp_num, from_name, to_name, type_name,
                           verbs_mask_text(missing).text);
    if (extra)
        return util_refuse(
            EINVAL, REFUSED "%s to %s on this %s QP does not take %s, which attr_mask has",
            qp->ibv.qp_num, from_name, to_name, type_name, verbs_mask_text(extra).text);
    if (mask & IBV_QP_ALT_PATH)
        return util_refuse(EOPNOTSUPP, REFUSED "the device has no path migration (IBV_QP_ALT_PATH)",
                           qp->ibv.qp_num);
    if (qp->draining && to == IBV_QPS_SQD)
        return util_refuse(EBUSY,
                           REFUSED "attributes cannot change until the send queue has drained",
                           qp->ibv.qp_num);
    return 0;
}

static uint32_t load(const struct ibv_qp_attr *attr, const struct number *number)
{
    const void *field = (const char *)attr + number->offset;

    return number->size == 1   ? *(const uint8_t *)field
           : number->size == 2 ? *(const uint16_t *)field
                               : *(const uint32_t *)field;
}

/* Checks each attribute that the mask names, and copies it into `to`. */
static int copy_attributes(const struct verbs_qp *qp, struct ibv_qp_attr *to,
                           const struct ibv_qp_attr *from, int mask)
{
    for (const struct number *number = numbers; number < numbers + UTIL_COUNT(numbers); number++) {
        if (!(mask & number->bit))
            continue;
        uint32_t value = load(from, number);
        if (!number->cut && (value < number->least || value > number->limit))
            return util_refuse(
                EINVAL, REFUSED "%s is %u, and must be %s", qp->ibv.qp_num, number->name, value,
                number->least == number->limit
                    ? verbs_text("%u", number->limit).text
                    : verbs_text("from %u to %u", number->least, number->limit).text);
        if ((number->bit & (IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC)) &&
            verbs_check_limit(qp->device, verb_of(qp).text, number->name, value,
                              PROFILE_MAX_RD_ATOM))
            return -EINVAL;
        memcpy((char *)to + number->offset, (const char *)from + number->offset, number->size);
    }
    to->rq_psn &= 0xffffff;
    to->sq_psn &= 0xffffff;
    if (mask & IBV_QP_AV)
        to->ah_attr = from->ah_attr;
    return 0;
}

/* On iWARP the connection manager starts the QP; a program can only prepare or stop it. */
static int modify_managed(struct verbs_qp *qp, enum ibv_qp_state to)
{
    if (to == IBV_QPS_SQD || to == IBV_QPS_SQE)
        to = IBV_QPS_ERR; /* how librdmacm closes an iWARP connection */
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR || qp->state < IBV_QPS_RTS)
        return verbs_qp_enter(qp, to, IBV_QP_STATE);
    /* The peer may have come and gone while librdmacm was still preparing the QP. */
    return 0;
}

/* The MTU of the interface that has the address, or 0 if the device has no such address. */
static unsigned mtu_at(const struct verbs_device *device, const struct in6_addr *address)
{
    int index = verbs_gid_index(device, address);
    const struct host_address *entry = verbs_gid(device, (unsigned)index);

    return entry ? host_path_mtu(entry) : 0;
}

/* The one port stands for every interface, and the CM takes a path's MTU from either end's. */
static int check_path_mtu(struct verbs_qp *qp, enum ibv_mtu mtu, const struct verbena_route *path)
{
    unsigned bytes = 128U << mtu, active = verbs_port_mtu(qp->device);

    if (bytes <= active || bytes <= mtu_at(qp->device, &path->source) ||
        bytes <= mtu_at(qp->device, &path->destination) ||
        verbs_accommodate(qp->device, qp, VERBS_PATH_MTU,
                          "ibv_modify_qp: path_mtu is %u bytes, and the port's active_mtu is %u",
                          bytes, active))
        return 0;
    return -EINVAL;
}

static int modify_qp(struct verbs_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    if (qp->worst)
        worst_ring(qp);
    /* What has already arrived would have been acknowledged by an adapter long ago. */
    if ((mask & IBV_QP_STATE) && qp->state >= IBV_QPS_RTR &&
        (attr->qp_state == IBV_QPS_ERR ||
         (attr->qp_state == IBV_QPS_SQD && qp->transport->manages_states)))
        engine_drain(qp->engine);

    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->state;
    struct ibv_qp_attr old_attr = qp->attr, new_attr = qp->attr;
    struct verbena_route old_path = qp->path, new_path = qp->path;

    if ((unsigned)to > IBV_QPS_ERR)
        return util_refuse(EINVAL, REFUSED "%d is not a state", qp->ibv.qp_num, to);
    if (qp->transport->manages_states)
        return modify_managed(qp, to);
    if ((mask & IBV_QP_CUR_STATE) && attr->cur_qp_state != qp->state)
        return util_refuse(EINVAL, REFUSED "cur_qp_state is %s, and the QP is in %s",
                           qp->ibv.qp_num, util_qp_state_name(attr->cur_qp_state),
                           util_qp_state_name(qp->state));
    int error = check_transition(qp, to, mask);
    mask &= ~ignored_by(qp->ibv.qp_type);
    if (!error)
        error = copy_attributes(qp, &new_attr, attr, mask);
    if (!error && (mask & IBV_QP_AV))
        error = verbs_resolve_path(qp->device, verb_of(qp).text, &attr->ah_attr, &new_path);
    if (!error && (mask & IBV_QP_PATH_MTU))
        error = check_path_mtu(qp, attr->path_mtu, &new_path);
    if (error)
        return error;

    qp->attr = new_attr;
    qp->path = new_path;
    qp->drain_event = (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && attr->en_sqd_async_notify;
    error = verbs_qp_enter(qp, to, mask);
    if (error) {
        qp->attr = old_attr;
        qp->path = old_path;
    }
    return error;
}

static struct verbs_qp *real_qp(struct ibv_qp *handle)
{
    return verbs_qp(handle)->opened ? verbs_qp(handle)->opened : verbs_qp(handle);
}

int verbs_modify_qp(struct ibv_qp *handle, const struct ibv_qp_attr *attr, int mask)
{
    int error = VERBS_LOCKED(handle->context, modify_qp(real_qp(handle), attr, mask));

    if (!error && (mask & IBV_QP_STATE))
        handle->state = attr->qp_state;
    return error;
}

void verbs_query_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init)
{
    struct verbs_qp *qp = real_qp(handle);

    ENGINE_HOLD(qp->device->engine);
    *attr = qp->attr;
    attr->qp_state = attr->cur_qp_state = handle->state = qp->state;
    attr->sq_draining = qp->draining;
    if (qp->transport->query)
        qp->transport->query(qp, attr);
    *init = (struct ibv_qp_init_attr){.qp_context = handle->qp_context,
                                      .send_cq = handle->send_cq,
                                      .recv_cq = handle->recv_cq,
                                      .srq = handle->srq,
                                      .cap = qp->attr.cap,
                                      .qp_type = handle->qp_type,
                                      .sq_sig_all = qp->signal_all};
}
