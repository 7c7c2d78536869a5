/* Creating and destroying queue pairs. */
#include "common/util/names.h"
#include "device/verbs/forward.h"
#include "device/verbs/internal.h"
#include "device/verbs/mixing.h"

#define SENDS (VERBS_BIT(IBV_WR_SEND) | VERBS_BIT(IBV_WR_SEND_WITH_IMM))
#define CONNECTED                                                                   \
    (SENDS | VERBS_BIT(IBV_WR_RDMA_WRITE) | VERBS_BIT(IBV_WR_RDMA_WRITE_WITH_IMM) | \
     VERBS_BIT(IBV_WR_BIND_MW) | VERBS_BIT(IBV_WR_LOCAL_INV))
#define RELIABLE                                                                      \
    (CONNECTED | VERBS_BIT(IBV_WR_RDMA_READ) | VERBS_BIT(IBV_WR_ATOMIC_CMP_AND_SWP) | \
     VERBS_BIT(IBV_WR_ATOMIC_FETCH_AND_ADD) | VERBS_BIT(IBV_WR_SEND_WITH_INV) |       \
     VERBS_BIT(IBV_WR_ATOMIC_WRITE))

static const uint32_t opcodes_of_type[IBV_QPT_XRC_RECV + 1] = {
    [IBV_QPT_RC] = RELIABLE | VERBS_BIT(VERBS_WR_FLUSH),
    [IBV_QPT_UC] = CONNECTED,
    [IBV_QPT_UD] = SENDS,
    [IBV_QPT_XRC_SEND] = RELIABLE,
};

static int orphan_modify(struct verbs_qp *qp, enum ibv_qp_state from UTIL_UNUSED,
                         int mask UTIL_UNUSED)
{
    if (qp->state == IBV_QPS_RESET || qp->state == IBV_QPS_ERR)
        return 0;
    if (qp->device->faults.health != FAULT_SOUND)
        return util_refuse(EIO, "QP 0x%06x: ibv_modify_qp: the device has had a fatal error",
                           qp->ibv.qp_num);
    return util_refuse(EIO,
                       "QP 0x%06x: ibv_modify_qp: the QP belongs to the process that created it, "
                       "and to an open context; after fork, create a new one",
                       qp->ibv.qp_num);
}

/* For QPs that can only be destroyed. They never reach a state in which they would be kicked. */
static const struct verbs_transport orphaned = {.modify = orphan_modify};

void verbs_qp_orphan(struct verbs_qp *qp, bool forked)
{
    if (qp->transport == &orphaned || qp->opened)
        return;
    if (qp->worst)
        worst_orphan(qp, forked);
    verbs_detach_all(qp, forked);
    verbs_forward_cancel(qp);
    if (!forked)
        qp->transport->destroy(qp);
    else if (qp->transport->forget)
        qp->transport->forget(qp);
    qp->transport = &orphaned;
    qp->transport_state = NULL;
    qp->state = IBV_QPS_ERR;
    qp->counters->state = IBV_QPS_ERR;
    verbs_publish_state(qp, 0);
    engine_timer_cancel(qp->engine, &qp->overrun);
    verbs_qp_forget_ports(qp);
    util_table_remove(&qp->device->qps, qp->ibv.qp_num);
    if (qp->device->qps_at_hand[(uint16_t)qp->ibv.qp_num] == qp)
        qp->device->qps_at_hand[(uint16_t)qp->ibv.qp_num] = NULL;
}

static const struct verbs_transport *transport_for(const struct verbs_device *device,
                                                   enum ibv_qp_type type)
{
    const struct verbs_transport *transport =
        type == IBV_QPT_RAW_PACKET ? device->raw_transport : device->transport;

    return transport && (unsigned)type < UTIL_COUNT(opcodes_of_type) &&
                   (transport->qp_types & VERBS_BIT(type))
               ? transport
               : NULL;
}

static bool sends(enum ibv_qp_type type)
{
    return type != IBV_QPT_XRC_RECV;
}

static bool has_recv_cq(enum ibv_qp_type type)
{
    return type != IBV_QPT_XRC_RECV && type != IBV_QPT_XRC_SEND;
}

#define CHECK_CAPACITY(member, limit) \
    verbs_check_limit(device, "ibv_create_qp", #member, attr->cap.member, limit)

static int check_queues(const struct verbs_device *device, const struct ibv_qp_init_attr_ex *attr)
{
    if (!sends(attr->qp_type))
        return (attr->comp_mask & IBV_QP_INIT_ATTR_XRCD) && attr->xrcd
                   ? 0
                   : util_refuse(EINVAL, "ibv_create_qp: an XRC receive QP needs an XRC domain");
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd)
        return util_refuse(EINVAL, "ibv_create_qp: the QP needs a PD");
    if (!attr->send_cq || (has_recv_cq(attr->qp_type) && !attr->recv_cq))
        return util_refuse(EINVAL, "ibv_create_qp: %s is NULL",
                           attr->send_cq ? "recv_cq" : "send_cq");
    if (attr->send_cq->context != attr->pd->context ||
        (has_recv_cq(attr->qp_type) && attr->recv_cq->context != attr->pd->context))
        return util_refuse(EINVAL,
                           "ibv_create_qp: the PD and the CQs come from different contexts");
    if (CHECK_CAPACITY(max_send_wr, PROFILE_MAX_QP_WR) ||
        CHECK_CAPACITY(max_send_sge, PROFILE_MAX_SGE) ||
        CHECK_CAPACITY(max_inline_data, PROFILE_MAX_INLINE_DATA))
        return -EINVAL;
    if (!has_recv_cq(attr->qp_type))
        return 0;
    if (attr->srq)
        return verbs_srq(attr->srq)->xrcd
                   ? util_refuse(EINVAL, "ibv_create_qp: an XRC SRQ serves XRC receive QPs alone")
                   : 0;
    return CHECK_CAPACITY(max_recv_wr, PROFILE_MAX_QP_WR)
               ?: CHECK_CAPACITY(max_recv_sge, PROFILE_MAX_SGE);
}

/* The IBV_QP_EX_WITH_ flag that stands for an opcode. */
static uint64_t send_op_of(unsigned opcode)
{
    return opcode == IBV_WR_ATOMIC_WRITE ? IBV_QP_EX_WITH_ATOMIC_WRITE
           : opcode == VERBS_WR_FLUSH    ? VERBS_QP_EX_WITH_FLUSH
                                         : VERBS_BIT(opcode);
}

static uint32_t opcodes_of(const struct verbs_device *device,
                           const struct verbs_transport *transport, enum ibv_qp_type type)
{
    uint32_t opcodes = opcodes_of_type[type] & transport->opcodes;

    for (unsigned opcode = 0; opcode < 32; opcode++)
        if (profile_lacks(device->profile, verbs_opcode_needs(opcode)))
            opcodes &= ~VERBS_BIT(opcode);
    return opcodes;
}

static int check_send_ops(const struct verbs_device *device,
                          const struct verbs_transport *transport,
                          const struct ibv_qp_init_attr_ex *attr)
{
    uint32_t opcodes = opcodes_of_type[attr->qp_type] & transport->opcodes;
    uint64_t left = attr->send_ops_flags;

    for (unsigned opcode = 0; opcode < 32; opcode++) {
        if (!(opcodes & VERBS_BIT(opcode)) || !(left & send_op_of(opcode)))
            continue;
        if (verbs_check_feature(device, "ibv_create_qp_ex", verbs_opcode_needs(opcode)))
            return -EOPNOTSUPP;
        left &= ~send_op_of(opcode);
    }
    if (left)
        return util_refuse(EOPNOTSUPP,
                           "ibv_create_qp_ex: this %s QP cannot do the send_ops_flags 0x%" PRIx64,
                           util_qp_type_name(attr->qp_type), left);
    return 0;
}

static int check_attributes(const struct verbs_device *device,
                            const struct ibv_qp_init_attr_ex *attr,
                            const struct verbs_transport *transport)
{
    const uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                           IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

    if (verbs_check_feature(device, "ibv_create_qp", verbs_qp_type_needs(attr->qp_type)))
        return -EOPNOTSUPP;
    if (!transport)
        return util_refuse(EOPNOTSUPP, "ibv_create_qp: %s has no %s QPs (qp_type %d)",
                           device->transport->type == IBV_TRANSPORT_IWARP ? "iWARP" : "the device",
                           util_qp_type_name(attr->qp_type), attr->qp_type);
    if (attr->comp_mask & ~known)
        return util_refuse(EOPNOTSUPP, "ibv_create_qp_ex: comp_mask 0x%x is not supported",
                           attr->comp_mask & ~known);
    if ((attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr->create_flags)
        return util_refuse(EOPNOTSUPP, "ibv_create_qp_ex: create_flags 0x%x are not supported",
                           attr->create_flags);
    if ((attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
        check_send_ops(device, transport, attr))
        return -EOPNOTSUPP;
    return check_queues(device, attr);
}

static int size_send_queue(struct verbs_qp *qp, const struct ibv_qp_cap *asked)
{
    struct ibv_qp_cap *cap = &qp->attr.cap;
    size_t data = UTIL_MAX(asked->max_send_sge * sizeof(struct ibv_sge), asked->max_inline_data);
    size_t stride = util_align(sizeof(struct verbs_wqe) + UTIL_MAX(data, 1), 64);
    uint32_t slots = util_power_of_two(asked->max_send_wr);

    qp->sq = util_malloc_apart(sizeof(*qp->sq) + slots * stride);
    qp->shown = qp->sq ? snapshot_add_qp(verbs_snapshot(), slots) : NULL;
    if (!qp->shown) {
        free(qp->sq);
        return -ENOMEM;
    }
    *qp->sq = (struct verbs_sq){.stride = (uint32_t)stride, .mask = slots - 1, .shown = qp->shown};
    if (sends(qp->ibv.qp_type)) {
        cap->max_send_wr =
            asked->max_send_wr
                ? (uint32_t)UTIL_MIN(slots, verbs_limit(qp->device, PROFILE_MAX_QP_WR))
                : 0;
        cap->max_send_sge = UTIL_MAX(asked->max_send_sge, 1);
        cap->max_inline_data = (uint32_t)UTIL_MIN(stride - sizeof(struct verbs_wqe),
                                                  verbs_limit(qp->device, PROFILE_MAX_INLINE_DATA));
    }
    return 0;
}

static int make_queues(struct verbs_qp *qp, const struct ibv_qp_cap *asked)
{
    if (qp->ibv.srq || qp->xrcd) {
        qp->rq = qp->ibv.srq ? &verbs_srq(qp->ibv.srq)->rq : NULL;
        qp->shared_recv =
            util_malloc_apart(sizeof(struct verbs_recv) + VERBS_MAX_SGE * sizeof(struct ibv_sge));
        return qp->shared_recv ? 0 : -ENOMEM;
    }
    if (!qp->ibv.recv_cq)
        return 0;
    qp->rq = &qp->own_rq;
    qp->own_rq.shown = &qp->shown->rq;
    qp->own_rq.pd = qp->pd;
    qp->own_rq.cq = verbs_cq(qp->ibv.recv_cq);
    if (verbs_rq_size(qp->rq, asked->max_recv_wr, asked->max_recv_sge))
        return -ENOMEM;
    qp->rq->max_wr = (uint32_t)UTIL_MIN(qp->rq->max_wr, verbs_limit(qp->device, PROFILE_MAX_QP_WR));
    qp->attr.cap.max_recv_wr = qp->rq->max_wr;
    qp->attr.cap.max_recv_sge = qp->rq->max_sge;
    return 0;
}

static void on_overrun(struct engine_timer *timer)
{
    verbs_qp_fail(UTIL_CONTAINER(timer, struct verbs_qp, overrun), IBV_EVENT_QP_FATAL);
}

static struct verbs_qp *new_handle(struct ibv_context *context, enum ibv_qp_type type,
                                   void *qp_context, const struct ibv_qp_cap *cap)
{
    struct verbs_qp *qp =
        verbs_check_quota(context, VERBS_QP) ? NULL : util_alloc_apart(sizeof(*qp));

    if (!qp)
        return NULL;
    qp->ibv = (struct ibv_qp){.context = context,
                              .qp_context = qp_context,
                              .qp_type = type,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .cond = PTHREAD_COND_INITIALIZER};
    qp->device = verbs_device(context);
    if (size_send_queue(qp, sends(type) ? cap : &(struct ibv_qp_cap){0})) {
        free(qp);
        return NULL;
    }
    pthread_mutex_init(&qp->batch.lock, NULL);
    util_list_init(&qp->groups);
    util_list_init(&qp->windows);
    util_list_init(&qp->xrc_node);
    qp->overrun.expired = on_overrun;
    qp->transport = &orphaned;
    qp->ibv.handle = verbs_adopt(context, &qp->object, VERBS_QP);
    return qp;
}

/* Counts the QP as a user (+1) of the objects that it names, or no longer (-1). */
static void count_as_user(struct verbs_qp *qp, int change)
{
    struct verbs_object *used[] = {
        qp->ibv.pd ? &verbs_pd(qp->ibv.pd)->object : NULL,
        qp->ibv.send_cq ? &verbs_cq(qp->ibv.send_cq)->object : NULL,
        qp->ibv.recv_cq && qp->ibv.recv_cq != qp->ibv.send_cq ? &verbs_cq(qp->ibv.recv_cq)->object
                                                              : NULL,
        qp->ibv.srq ? &verbs_srq(qp->ibv.srq)->object : NULL,
        qp->xrcd ? &qp->xrcd->object : NULL,
        qp->opened ? &qp->opened->object : NULL,
    };

    for (size_t i = 0; i < UTIL_COUNT(used); i++)
        if (used[i])
            used[i]->users += (uint32_t)change;
}

static void free_qp(struct verbs_qp *qp)
{
    verbs_lanes_remove_qp(qp);
    verbs_unpublish(&qp->shown->block);
    free(qp->sq);
    if (qp->worst)
        worst_free_qp(qp);
    free(qp->own_rq.slots);
    free(qp->shared_recv);
    free(qp);
}

static void take_attributes(struct verbs_qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    if (sends(attr->qp_type)) {
        qp->ibv.pd = attr->pd;
        qp->ibv.send_cq = attr->send_cq;
        qp->pd = verbs_pd(attr->pd)->base;
    } else {
        qp->xrcd = verbs_xrcd(attr->xrcd);
        /* It has no use for a PD, but librdmacm reads it back. */
        qp->ibv.pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL;
    }
    if (has_recv_cq(attr->qp_type)) {
        qp->ibv.recv_cq = attr->recv_cq;
        qp->ibv.srq = attr->srq;
    }
    qp->signal_all = attr->sq_sig_all;
    qp->extended = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    if (qp->extended)
        verbs_wr_init(&qp->ex);
    qp->attr.port_num = VERBS_PORT;
    qp->attr.path_mtu = (enum ibv_mtu)(__builtin_ctz(verbs_port_mtu(qp->device)) - 7);
}

static int create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                     struct ibv_qp **out)
{
    struct verbs_device *device = verbs_device(context);
    const struct verbs_transport *transport = transport_for(device, attr->qp_type);
    int error = check_attributes(device, attr, transport) ?: verbs_check_qp_device(context, attr);

    if (error)
        return error;
    struct verbs_qp *qp = new_handle(context, attr->qp_type, attr->qp_context, &attr->cap);
    if (!qp)
        return -ENOMEM;
    take_attributes(qp, attr);
    verbs_lanes_add_qp(qp);
    if (!transport->move)
        verbs_lanes_pin(qp);
    /* An ibv_send_wr has no fields for a Flush, so only ibv_wr_flush posts one. */
    qp->opcodes = opcodes_of(device, transport, attr->qp_type) & ~VERBS_BIT(VERBS_WR_FLUSH);
    error = make_queues(qp, &attr->cap);
    if (!error && device->worst.on)
        error = worst_create_qp(qp);
    if (!error)
        error = transport->create(qp);
    if (error) {
        verbs_disown(&qp->object);
        free_qp(qp);
        return error;
    }
    /* Not earlier: `create` may let go of the lock, and a fork must then pass the QP over. */
    qp->transport = transport;
    qp->counters = counters_qp_acquire(&device->counters, qp->ibv.qp_num, attr->qp_type);
    verbs_publish_qp(qp);
    count_as_user(qp, 1);
    *out = &qp->ibv;
    attr->cap = qp->attr.cap;
    device->qps_at_hand[(uint16_t)qp->ibv.qp_num] = qp;
    return util_table_put(&qp->device->qps, qp->ibv.qp_num, qp);
}

int verbs_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                    struct ibv_qp **out)
{
    struct ibv_qp *qp = NULL;
    int error = VERBS_LOCKED(context, create_qp(context, attr, &qp));

    if (error && qp)
        verbs_destroy_qp(qp);
    else if (!error)
        *out = qp;
    return error;
}

int verbs_open_qp(struct ibv_context *context, const struct ibv_qp_open_attr *attr,
                  struct ibv_qp **out)
{
    ENGINE_HOLD(verbs_engine(context));
    const uint32_t needs = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;

    if ((attr->comp_mask & ~IBV_QP_OPEN_ATTR_CONTEXT) != needs || attr->qp_type != IBV_QPT_XRC_RECV)
        return util_refuse(
            EINVAL,
            "ibv_open_qp: it needs a QP number, an XRC domain and the type IBV_QPT_XRC_RECV");
    if (verbs_check_device("ibv_open_qp", context, "XRC domain", attr->xrcd->context))
        return -EINVAL;
    struct verbs_qp *real = verbs_qp_find(verbs_device(context), attr->qp_num);
    if (!real || !verbs_same_xrcd(real->xrcd, verbs_xrcd(attr->xrcd)))
        return util_refuse(EINVAL,
                           "ibv_open_qp: this process has no QP 0x%06x in that XRC domain, and "
                           "another process's cannot be opened",
                           attr->qp_num);
    struct verbs_qp *qp =
        new_handle(context, attr->qp_type,
                   attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL, NULL);
    if (!qp)
        return -ENOMEM;
    qp->ibv.qp_num = attr->qp_num;
    qp->ibv.state = real->state;
    qp->opened = real;
    verbs_lanes_add_qp(qp);
    count_as_user(qp, 1);
    *out = &qp->ibv;
    return 0;
}

/* Ends a QP that no handle stands for any more. */
static void end_qp(struct verbs_qp *qp)
{
    struct verbs_qp *real = qp->opened;

    if (!real) {
        verbs_qp_sum_up_flushes(qp);
        verbs_qp_orphan(qp, false);
        verbs_qp_enter(qp, IBV_QPS_RESET, 0);
        verbs_unbind_windows_of(qp);
        counters_qp_release(&qp->device->counters, qp->counters);
    }
    util_list_remove(&qp->xrc_node);
    count_as_user(qp, -1);
    verbs_disown(&qp->object);
    free_qp(qp);
    if (real && real->closed && !real->object.users)
        end_qp(real);
}

static int close_qp(struct verbs_qp *qp)
{
    if (!util_list_empty(&qp->groups))
        return util_refuse(
            EBUSY,
            "QP 0x%06x: ibv_destroy_qp: it still has a multicast group or a flow; detach it first",
            qp->ibv.qp_num);
    qp->shown->destroying = qp->closed = true;
    qp->object.users++; /* so that it outlives the wait for its events */
    verbs_withdraw_events(qp->ibv.context, &qp->object);
    return 0;
}

int verbs_destroy_qp(struct ibv_qp *handle)
{
    struct verbs_qp *qp = verbs_qp(handle);
    int error = VERBS_LOCKED(handle->context, close_qp(qp));

    if (error)
        return error;
    verbs_await_acks("ibv_destroy_qp", &handle->mutex, &handle->cond, &handle->events_completed,
                     qp->object.events);
    ENGINE_HOLD(qp->device->engine);
    if (--qp->object.users == 0)
        end_qp(qp);
    return 0;
}

struct ibv_qp_ex *verbs_qp_to_qp_ex(struct ibv_qp *qp)
{
    return verbs_qp(qp)->extended ? &verbs_qp(qp)->ex : NULL;
}
