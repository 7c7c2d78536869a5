/* Completion channels and queues, shared receive queues, and queue pairs. */
#include "common/util/interpose.h"
#include "device/preload/context.h"
#include "device/preload/faults.h"
#include "device/preload/preload.h"
#include "device/verbs/capabilities.h"
#include "device/verbs/verbs.h"

PRELOAD_EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return PRELOAD_MAKE(ibv_comp_channel, PRELOAD_FAULT(context, ibv_create_comp_channel)
                                              ?: verbs_create_comp_channel(context, &made));
}

PRELOAD_EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    return preload_errno(PRELOAD_FAULT(channel->context, ibv_destroy_comp_channel)
                             ?: verbs_destroy_comp_channel(channel));
}

PRELOAD_EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq,
                                    void **cq_context)
{
    return (int)preload_minus_one(PRELOAD_FAULT(channel->context, ibv_get_cq_event)
                                      ?: verbs_get_cq_event(channel, cq, cq_context));
}

PRELOAD_EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    verbs_ack_cq_events(cq, count);
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_ex *cq = NULL;
    int error = PRELOAD_FAULT(context, ibv_create_cq) ?: verbs_create_cq(context, attr, &cq);

    if (!error)
        preload_count_polls(cq);
    return preload_object(error, cq);
}

PRELOAD_EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries,
                                            void *cq_context, struct ibv_comp_channel *channel,
                                            int vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = (uint32_t)entries,
        .cq_context = cq_context,
        .channel = channel,
        .comp_vector = (uint32_t)vector,
    };

    return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

PRELOAD_EXPORT int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_resize_cq) ?: verbs_resize_cq(cq, entries));
}

static int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_modify_cq) ?: verbs_modify_cq(cq, attr));
}

PRELOAD_EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    return preload_errno(PRELOAD_FAULT(cq->context, ibv_destroy_cq) ?: verbs_destroy_cq(cq));
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    return PRELOAD_MAKE(ibv_srq, PRELOAD_FAULT(context, ibv_create_srq)
                                     ?: verbs_create_srq(context, attr, &made));
}

PRELOAD_EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {
        .srq_context = attr->srq_context,
        .attr = attr->attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_srq *srq = create_srq_ex(pd->context, &extended);

    attr->attr = extended.attr;
    return srq;
}

PRELOAD_EXPORT int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    return preload_errno(PRELOAD_FAULT(srq->context, ibv_modify_srq)
                             ?: verbs_modify_srq(srq, attr, mask));
}

PRELOAD_EXPORT int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    int error = PRELOAD_FAULT(srq->context, ibv_query_srq);

    if (!error)
        verbs_query_srq(srq, attr);
    return preload_errno(error);
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
    return preload_errno(verbs_get_srq_num(srq, number));
}

PRELOAD_EXPORT int ibv_destroy_srq(struct ibv_srq *srq)
{
    return preload_errno(PRELOAD_FAULT(srq->context, ibv_destroy_srq) ?: verbs_destroy_srq(srq));
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp *qp = NULL;
    /* The child of a fork may use a context that it inherited, and never open one. */
    int error = preload_start() ?: PRELOAD_FAULT(context, ibv_create_qp);

    error = error ?: verbs_create_qp(context, attr, &qp);
    if (!error) {
        preload_count_batches(qp);
        preload_faults_note_qp(qp);
    }
    return preload_object(error, qp);
}

PRELOAD_EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = {
        .qp_context = attr->qp_context,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .srq = attr->srq,
        .cap = attr->cap,
        .qp_type = attr->qp_type,
        .sq_sig_all = attr->sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    bool was_probing = util_probing;

    /* libfabric finds the largest inline size by trying. */
    if (util_explaining &&
        attr->cap.max_inline_data > verbs_limit(verbs_device(pd->context), PROFILE_MAX_INLINE_DATA))
        util_probing |= preload_code_is_libfabric(UTIL_CALLER());
    struct ibv_qp *qp = create_qp_ex(pd->context, &extended);

    util_probing = was_probing;
    attr->cap = extended.cap;
    return qp;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    return PRELOAD_MAKE(ibv_qp,
                        PRELOAD_FAULT(context, ibv_open_qp) ?: verbs_open_qp(context, attr, &made));
}

PRELOAD_EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return verbs_qp_to_qp_ex(qp);
}

PRELOAD_EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_modify_qp) ?: verbs_modify_qp(qp, attr, mask));
}

PRELOAD_EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask UTIL_UNUSED,
                                struct ibv_qp_init_attr *init)
{
    int error = PRELOAD_QP_FAULT(qp, ibv_query_qp);

    if (!error)
        verbs_query_qp(qp, attr, init);
    return preload_errno(error);
}

PRELOAD_EXPORT int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_query_ece) ?: verbs_query_ece(qp, ece));
}

PRELOAD_EXPORT int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_set_ece) ?: verbs_set_ece(qp, ece));
}

/* A write's last byte lands last, but the bytes before it land in any order. */
PRELOAD_EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp UTIL_UNUSED,
                                              enum ibv_wr_opcode opcode UTIL_UNUSED,
                                              uint32_t flags UTIL_UNUSED)
{
    return 0;
}

PRELOAD_EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_destroy_qp) ?: verbs_destroy_qp(qp));
}

PRELOAD_EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid,
                                    uint16_t lid UTIL_UNUSED)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_attach_mcast) ?: verbs_attach_mcast(qp, gid));
}

PRELOAD_EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid,
                                    uint16_t lid UTIL_UNUSED)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_detach_mcast) ?: verbs_detach_mcast(qp, gid));
}

static struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr)
{
    struct ibv_flow *flow = NULL;
    int error = PRELOAD_QP_FAULT(qp, ibv_create_flow) ?: verbs_create_flow(qp, attr, &flow);

    return preload_object(error, flow);
}

static int destroy_flow(struct ibv_flow *flow)
{
    return preload_errno(PRELOAD_FAULT(flow->context, ibv_destroy_flow)
                             ?: verbs_destroy_flow(flow));
}

void preload_queue_operations(struct verbs_context *context)
{
    context->create_cq_ex = create_cq_ex;
    context->modify_cq = modify_cq;
    context->create_srq_ex = create_srq_ex;
    context->get_srq_num = get_srq_num;
    context->create_qp_ex = create_qp_ex;
    context->open_qp = open_qp;
    context->ibv_create_flow = create_flow;
    context->ibv_destroy_flow = destroy_flow;
}
