/* Shared receive queues, plain and XRC. */
#include "common/util/random.h"
#include "device/verbs/forward.h"
#include "device/verbs/internal.h"
#include "device/verbs/mixing.h"

enum {
    MAX_XRC_SRQS = 65000 /* of 65,536 numbers */
};

static int check_limits(const struct verbs_device *device, const char *verb, uint32_t max_wr,
                        uint32_t max_sge)
{
    if (max_wr < 1)
        return util_refuse(EINVAL, "%s: max_wr is 0, and must be from 1 to %" PRIu64, verb,
                           verbs_limit(device, PROFILE_MAX_SRQ_WR));
    return verbs_check_limit(device, verb, "max_wr", max_wr, PROFILE_MAX_SRQ_WR)
               ?: verbs_check_limit(device, verb, "max_sge", max_sge, PROFILE_MAX_SRQ_SGE);
}

static int size_srq(const struct verbs_device *device, struct verbs_rq *rq, uint32_t max_wr,
                    uint32_t max_sge)
{
    int error = verbs_rq_size(rq, max_wr, max_sge);

    rq->max_wr = (uint32_t)UTIL_MIN(rq->max_wr, verbs_limit(device, PROFILE_MAX_SRQ_WR));
    return error;
}

static int check_attributes(const struct verbs_device *device,
                            const struct ibv_srq_init_attr_ex *attr, enum ibv_srq_type type)
{
    const uint32_t xrc_needs = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;

    if (verbs_check_feature(device, "ibv_create_srq", PROFILE_SRQ))
        return -EOPNOTSUPP;
    if (type != IBV_SRQT_BASIC && type != IBV_SRQT_XRC)
        return util_refuse(EOPNOTSUPP, "ibv_create_srq_ex: srq_type %d is not supported", type);
    if (attr->comp_mask >= IBV_SRQ_INIT_ATTR_RESERVED)
        return util_refuse(EINVAL, "ibv_create_srq_ex: unknown comp_mask 0x%x", attr->comp_mask);
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
        return util_refuse(EINVAL, "ibv_create_srq: an SRQ needs a PD");
    if (type == IBV_SRQT_XRC &&
        ((attr->comp_mask & xrc_needs) != xrc_needs || !attr->xrcd || !attr->cq))
        return util_refuse(EINVAL, "ibv_create_srq_ex: an XRC SRQ needs an XRC domain and a CQ");
    return check_limits(device, "ibv_create_srq", attr->attr.max_wr, attr->attr.max_sge);
}

/*
 * Processes share XRC domains, so a number must name one SRQ on the whole host. It starts with the
 * byte that the process's QP numbers start with.
 */
static int take_number(struct verbs_device *device, struct verbs_srq *srq)
{
    uint8_t prefix;

    if (device->xrc_srqs.count >= MAX_XRC_SRQS)
        return util_refuse(ENOMEM, "cannot create another XRC SRQ: a process may have %d",
                           MAX_XRC_SRQS);
    int error = device->transport->hold_prefix(device, &prefix);
    if (error)
        return error;
    do
        srq->number = (uint32_t)prefix << 16 | (uint16_t)util_random();
    while (util_table_get(&device->xrc_srqs, srq->number));
    error = util_table_put(&device->xrc_srqs, srq->number, srq);
    if (error)
        device->transport->release_prefix(device);
    return error;
}

static void release_number(struct verbs_device *device, const struct verbs_srq *srq)
{
    util_table_remove(&device->xrc_srqs, srq->number);
    device->transport->release_prefix(device);
}

static int join_xrcd(struct verbs_device *device, struct verbs_srq *srq,
                     const struct ibv_srq_init_attr_ex *attr)
{
    int error = take_number(device, srq);

    if (error)
        return error;
    util_list_init(&srq->xrc_qps);
    srq->xrcd = verbs_xrcd(attr->xrcd);
    error = verbs_forward_offer(device, srq);
    if (error) {
        release_number(device, srq);
        return error;
    }
    srq->xrcd->object.users++;
    srq->rq.cq = verbs_cq(attr->cq);
    srq->rq.cq->object.users++;
    return 0;
}

static int check_devices(const struct ibv_context *context, const struct ibv_srq_init_attr_ex *attr,
                         enum ibv_srq_type type)
{
    const char *verb = "ibv_create_srq";
    int error = verbs_check_device(verb, context, "PD", attr->pd->context);

    if (error || type != IBV_SRQT_XRC)
        return error;
    return verbs_check_device(verb, context, "XRC domain", attr->xrcd->context)
               ?: verbs_check_device(verb, context, "CQ", attr->cq->context);
}

int verbs_create_srq(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr,
                     struct ibv_srq **out)
{
    ENGINE_HOLD(verbs_engine(context));
    enum ibv_srq_type type =
        attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? attr->srq_type : IBV_SRQT_BASIC;
    int error =
        check_attributes(verbs_device(context), attr, type) ?: check_devices(context, attr, type);

    if (error)
        return error;
    struct verbs_srq *srq =
        verbs_check_quota(context, VERBS_SRQ) ? NULL : util_alloc_apart(sizeof(*srq));
    if (!srq)
        return -ENOMEM;
    error = size_srq(verbs_device(context), &srq->rq, attr->attr.max_wr, attr->attr.max_sge);
    if (!error && type == IBV_SRQT_XRC)
        error = join_xrcd(verbs_device(context), srq, attr);
    if (error) {
        free(srq->rq.slots);
        free(srq);
        return error;
    }
    srq->ibv = (struct ibv_srq){.context = context,
                                .srq_context = attr->srq_context,
                                .pd = attr->pd,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .cond = PTHREAD_COND_INITIALIZER};
    srq->ibv.handle = verbs_adopt(context, &srq->object, VERBS_SRQ);
    verbs_lanes_add_srq(verbs_device(context), srq);
    srq->rq.srq = srq;
    srq->rq.pd = verbs_pd(attr->pd)->base;
    verbs_pd(attr->pd)->object.users++;
    attr->attr.max_wr = srq->rq.max_wr;
    attr->attr.max_sge = srq->rq.max_sge;
    verbs_publish_srq(srq);
    *out = &srq->ibv;
    return 0;
}

int verbs_modify_srq(struct ibv_srq *handle, struct ibv_srq_attr *attr, int mask)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_srq *srq = verbs_srq(handle);
    struct verbs_rq *rq = &srq->rq;
    uint32_t max_wr = mask & IBV_SRQ_MAX_WR ? attr->max_wr : rq->max_wr;
    uint32_t limit = mask & IBV_SRQ_LIMIT ? attr->srq_limit : srq->limit;

    if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT))
        return util_refuse(EINVAL, "ibv_modify_srq: unknown mask 0x%x", mask);
    /* Drivers that cannot resize give EINVAL. */
    if ((mask & IBV_SRQ_MAX_WR) &&
        verbs_check_feature(srq->object.device, "ibv_modify_srq", PROFILE_SRQ_RESIZE))
        return -EINVAL;
    if (check_limits(srq->object.device, "ibv_modify_srq", max_wr, rq->max_sge))
        return -EINVAL;
    if (max_wr < rq->tail - rq->head)
        return util_refuse(EINVAL,
                           "ibv_modify_srq: the SRQ holds %u receives, more than the max_wr of %u",
                           rq->tail - rq->head, max_wr);
    if (limit > max_wr)
        return util_refuse(EINVAL, "ibv_modify_srq: srq_limit %u is above the max_wr of %u", limit,
                           max_wr);
    if (mask & IBV_SRQ_MAX_WR) {
        if (size_srq(srq->object.device, rq, max_wr, rq->max_sge))
            return -ENOMEM;
        rq->shown->size = attr->max_wr = rq->max_wr;
    }
    srq->limit = limit;
    return 0;
}

void verbs_query_srq(struct ibv_srq *handle, struct ibv_srq_attr *attr)
{
    const struct verbs_srq *srq = verbs_srq(handle);

    ENGINE_HOLD(verbs_engine(handle->context));
    *attr = (struct ibv_srq_attr){srq->rq.max_wr, srq->rq.max_sge, srq->limit};
}

int verbs_get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
    if (!verbs_srq(srq)->xrcd)
        return util_refuse(EOPNOTSUPP, "ibv_get_srq_num: only an XRC SRQ has a number");
    *number = verbs_srq(srq)->number;
    return 0;
}

void verbs_srq_limit_reached(struct verbs_srq *srq)
{
    srq->limit = 0;
    verbs_raise(srq->ibv.context, &srq->object,
                (struct ibv_async_event){.element.srq = &srq->ibv,
                                         .event_type = IBV_EVENT_SRQ_LIMIT_REACHED});
}

static struct verbs_srq *find_xrc_srq(struct verbs_qp *qp, uint32_t number)
{
    struct verbs_srq *srq = util_table_get(&qp->device->xrc_srqs, number);

    if (srq && verbs_same_xrcd(srq->xrcd, qp->xrcd))
        return srq;
    verbs_qp_explain(qp,
                     "refused the peer's request: this process has no SRQ 0x%06x in the QP's XRC "
                     "domain, and only a Send without Invalidate can reach another process's",
                     number);
    return NULL;
}

enum verbs_refusal verbs_xrc_map_read(struct verbs_qp *qp, uint32_t srq_number, uint32_t rkey,
                                      uint64_t address, uint32_t length, void **memory)
{
    const struct verbs_srq *srq = find_xrc_srq(qp, srq_number);
    struct verbs_pd *selected = qp->pd;

    if (!srq)
        return VERBS_NO_SUCH_KEY;
    qp->pd = srq->rq.pd;
    enum verbs_refusal refusal =
        verbs_map_remote(qp, rkey, address, length, IBV_ACCESS_REMOTE_READ, memory);
    qp->pd = selected;
    return refusal;
}

bool verbs_xrc_select(struct verbs_qp *qp, uint32_t srq_number)
{
    struct verbs_srq *srq = find_xrc_srq(qp, srq_number);

    if (!srq)
        return false;
    if (qp->recv && qp->rq != &srq->rq) {
        verbs_qp_explain(
            qp,
            "refused the peer's request: it names SRQ 0x%06x in the middle of a message to another",
            srq_number);
        return false;
    }
    util_list_remove(&qp->xrc_node);
    util_list_append(&srq->xrc_qps, &qp->xrc_node);
    qp->rq = &srq->rq;
    qp->pd = srq->rq.pd;
    return true;
}

/* XRC receive QPs do not hold on to an SRQ: they only remember the last one that was named. */
static void leave_xrcd(struct verbs_srq *srq)
{
    struct verbs_device *device = srq->object.device;

    util_list_for_each (qp, &srq->xrc_qps, struct verbs_qp, xrc_node) {
        util_list_remove(&qp->xrc_node);
        qp->rq = NULL;
        qp->recv = NULL;
        qp->pd = NULL;
    }
    /* One that came through fork has lost its number already. */
    if (util_table_get(&device->xrc_srqs, srq->number) == srq) {
        verbs_forward_withdraw(srq);
        release_number(device, srq);
    }
    srq->xrcd->object.users--;
    srq->rq.cq->object.users--;
}

static int retire_srq(struct verbs_srq *srq)
{
    int error = verbs_check_unused(&srq->object, "ibv_destroy_srq", "QPs");

    if (error)
        return error;
    if (srq->object.device->worst.on)
        worst_show_all(srq->rq.cq);
    if (srq->xrcd)
        leave_xrcd(srq);
    verbs_pd(srq->ibv.pd)->object.users--;
    verbs_withdraw_events(srq->ibv.context, &srq->object);
    verbs_lanes_remove_srq(srq);
    verbs_disown(&srq->object);
    srq->shown->destroying = true;
    return 0;
}

int verbs_destroy_srq(struct ibv_srq *handle)
{
    struct verbs_srq *srq = verbs_srq(handle);
    int error = VERBS_LOCKED(handle->context, retire_srq(srq));

    if (error)
        return error;
    verbs_await_acks("ibv_destroy_srq", &handle->mutex, &handle->cond, &handle->events_completed,
                     srq->object.events);
    verbs_unpublish(&srq->shown->block);
    free(srq->rq.slots);
    free(srq);
    return 0;
}

int verbs_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct verbs_lane **lane = &verbs_srq(srq)->lane;
    struct engine *engine =
        __atomic_load_n(&__atomic_load_n(lane, __ATOMIC_ACQUIRE)->engine, __ATOMIC_ACQUIRE);

    engine_lock(engine);
    engine = verbs_lane_confirm(lane, engine);
    int error = verbs_rq_post(&verbs_srq(srq)->rq, "ibv_post_srq_recv", wr, bad);
    engine_unlock(engine);
    return error;
}
