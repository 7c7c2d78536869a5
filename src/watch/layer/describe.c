/* A set-up call in words, for `trace --calls`: "ibv_alloc_pd(verbena0) = PD 1". */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "watch/journal/records.h"
#include "watch/layer/internal.h"

struct text {
    char *at, *end;
    bool has_argument;
};

static UTIL_PRINTF(2, 0) void vput(struct text *text, const char *format, va_list arguments)
{
    int length = vsnprintf(text->at, (size_t)(text->end - text->at), format, arguments);

    text->at += UTIL_MIN(UTIL_MAX(length, 0), text->end - text->at - 1);
}

static UTIL_PRINTF(2, 3) void put(struct text *text, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vput(text, format, arguments);
    va_end(arguments);
}

/* The same, as the next argument. */
static UTIL_PRINTF(2, 3) void argument(struct text *text, const char *format, ...)
{
    va_list arguments;

    put(text, "%s", text->has_argument ? ", " : "");
    text->has_argument = true;
    va_start(arguments, format);
    vput(text, format, arguments);
    va_end(arguments);
}

static void put_object(struct text *text, const struct watch_object *object)
{
    static const char *const kinds[WATCH_KINDS] = {
        [WATCH_PD] = "PD",    [WATCH_XRCD] = "XRCD", [WATCH_MR] = "MR",
        [WATCH_MW] = "MW",    [WATCH_AH] = "AH",     [WATCH_CHANNEL] = "channel",
        [WATCH_CQ] = "CQ",    [WATCH_SRQ] = "SRQ",   [WATCH_CM_CHANNEL] = "CM channel",
        [WATCH_CM_ID] = "id",
    };

    if (object->kind == WATCH_CONTEXT)
        put(text, "%s", object->context->device->name);
    else if (object->kind == WATCH_QP)
        put(text, "QP 0x%06x", ((const struct watch_qp *)object)->number);
    else
        put(text, "%s %u", kinds[object->kind], object->number);
}

static void object_argument(struct text *text, const char *name, const void *handle,
                            enum watch_kind kind)
{
    const struct watch_object *object = watch_find(handle, kind);

    if (object) {
        argument(text, "%s=", name);
        put_object(text, object);
    }
}

static void access_argument(struct text *text, unsigned access)
{
    static const char *const names[] = {
        "LOCAL_WRITE",
        "REMOTE_WRITE",
        "REMOTE_READ",
        "REMOTE_ATOMIC",
        "MW_BIND",
        "ZERO_BASED",
        "ON_DEMAND",
        "HUGETLB",
        "FLUSH_GLOBAL",
        "FLUSH_PERSISTENT",
        [20] = "RELAXED_ORDERING",
    };

    argument(text, "access=%s", access ? "" : "0");
    for (unsigned bit = 0; access; bit++) {
        if (!(access & 1U << bit))
            continue;
        access &= ~(1U << bit);
        if (bit < UTIL_COUNT(names) && names[bit])
            put(text, "%s%s", names[bit], access ? "|" : "");
        else
            put(text, "%#x%s", 1U << bit, access ? "|" : "");
    }
}

static void gid_argument(struct text *text, const char *name, const union ibv_gid *gid)
{
    struct in6_addr address;

    memcpy(&address, gid, sizeof(address));
    argument(text, "%s=%s", name, util_address_text(&address).text);
}

static void path_arguments(struct text *text, const struct ibv_ah_attr *path)
{
    if (path->is_global) {
        gid_argument(text, "dgid", &path->grh.dgid);
        argument(text, "sgid_index=%u", path->grh.sgid_index);
    }
    if (path->is_global && path->grh.traffic_class)
        argument(text, "traffic_class=%u", path->grh.traffic_class);
    if (!path->is_global || path->dlid)
        argument(text, "dlid=%u", path->dlid);
    if (path->sl)
        argument(text, "sl=%u", path->sl);
}

static void modify_qp_arguments(struct text *text, const struct ibv_qp_attr *attr, int mask)
{
#define MEMBER(bit, name, format) \
    if (mask & IBV_QP_##bit)      \
    argument(text, #name "=" format, attr->name)

    if (mask & IBV_QP_STATE)
        argument(text, "state=%s", util_qp_state_name(attr->qp_state));
    MEMBER(PORT, port_num, "%u");
    MEMBER(PKEY_INDEX, pkey_index, "%u");
    MEMBER(QKEY, qkey, "%#x");
    if (mask & IBV_QP_ACCESS_FLAGS)
        access_argument(text, attr->qp_access_flags);
    if (mask & IBV_QP_AV)
        path_arguments(text, &attr->ah_attr);
    if (mask & IBV_QP_PATH_MTU)
        argument(text, "path_mtu=%u", journal_mtu(attr->path_mtu));
    MEMBER(DEST_QPN, dest_qp_num, "0x%06x");
    MEMBER(RQ_PSN, rq_psn, "%u");
    MEMBER(SQ_PSN, sq_psn, "%u");
    MEMBER(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, "%u");
    MEMBER(MAX_QP_RD_ATOMIC, max_rd_atomic, "%u");
    MEMBER(MIN_RNR_TIMER, min_rnr_timer, "%u");
    MEMBER(TIMEOUT, timeout, "%u");
    MEMBER(RETRY_CNT, retry_cnt, "%u");
    MEMBER(RNR_RETRY, rnr_retry, "%u");
    MEMBER(RATE_LIMIT, rate_limit, "%u");
}

static void create_qp_arguments(struct text *text, const struct ibv_qp_init_attr_ex *attr)
{
    const struct ibv_qp_cap *cap = &attr->cap;

    argument(text, "type=%s", util_qp_type_name(attr->qp_type));
    object_argument(text, "send_cq", attr->send_cq, WATCH_CQ);
    object_argument(text, "recv_cq", attr->recv_cq, WATCH_CQ);
    object_argument(text, "srq", attr->srq, WATCH_SRQ);
    argument(text,
             "max_send_wr=%u, max_recv_wr=%u, max_send_sge=%u, max_recv_sge=%u, max_inline_data=%u",
             cap->max_send_wr, cap->max_recv_wr, cap->max_send_sge, cap->max_recv_sge,
             cap->max_inline_data);
    if (attr->sq_sig_all)
        argument(text, "sq_sig_all");
    if (attr->send_ops_flags)
        argument(text, "send_ops_flags=%#" PRIx64, attr->send_ops_flags);
}

static void region_arguments(struct text *text, const struct watch_mr *mr)
{
    if (mr->memory == WATCH_MEMORY_HOST)
        argument(text, "addr=%#" PRIxPTR, mr->address);
    argument(text, "length=%" PRIu64, mr->length);
    if (mr->iova != mr->address)
        argument(text, "iova=%#" PRIx64, mr->iova);
    access_argument(text, mr->access);
}

static void connect_arguments(struct text *text, const struct rdma_conn_param *parameters)
{
    argument(text,
             "responder_resources=%u, initiator_depth=%u, retry_count=%u, rnr_retry_count=%u, "
             "private_data_len=%u",
             parameters->responder_resources, parameters->initiator_depth, parameters->retry_count,
             parameters->rnr_retry_count, parameters->private_data_len);
}

static void address_argument(struct text *text, const struct sockaddr *socket_address)
{
    uint16_t port;

    if (!socket_address ||
        (socket_address->sa_family != AF_INET && socket_address->sa_family != AF_INET6))
        return;
    struct in6_addr address = util_address_of(socket_address, &port);

    argument(text, "%s", util_endpoint_text(&address, port).text);
}

static void put_arguments(struct text *text, const struct watch_call *call)
{
    switch (call->verb) {
    case WATCH_ibv_reg_mr:
    case WATCH_ibv_rereg_mr:
        region_arguments(text, call->reg_mr);
        break;
    case WATCH_ibv_alloc_mw:
        argument(text, "type=%d", call->number);
        break;
    case WATCH_ibv_create_ah:
        path_arguments(text, call->create_ah);
        break;
    case WATCH_ibv_create_cq:
        argument(text, "cqe=%d", (int)call->create_cq->cqe);
        object_argument(text, "channel", call->create_cq->channel, WATCH_CHANNEL);
        break;
    case WATCH_ibv_resize_cq:
        argument(text, "cqe=%d", call->number);
        break;
    case WATCH_ibv_create_srq:
        argument(text, "max_wr=%u, max_sge=%u", call->create_srq->attr.max_wr,
                 call->create_srq->attr.max_sge);
        object_argument(text, "cq", call->create_srq->cq, WATCH_CQ);
        break;
    case WATCH_ibv_modify_srq:
        if (call->modify_srq.mask & IBV_SRQ_MAX_WR)
            argument(text, "max_wr=%u", call->modify_srq.attr->max_wr);
        if (call->modify_srq.mask & IBV_SRQ_LIMIT)
            argument(text, "srq_limit=%u", call->modify_srq.attr->srq_limit);
        break;
    case WATCH_ibv_create_qp:
    case WATCH_rdma_create_qp:
        create_qp_arguments(text, call->create_qp);
        break;
    case WATCH_ibv_modify_qp:
        modify_qp_arguments(text, call->modify_qp.attr, call->modify_qp.mask);
        break;
    case WATCH_ibv_attach_mcast:
    case WATCH_ibv_detach_mcast:
        gid_argument(text, "gid", call->group);
        break;
    case WATCH_rdma_bind_addr:
    case WATCH_rdma_resolve_addr:
        address_argument(text, call->address);
        break;
    case WATCH_rdma_listen:
        argument(text, "backlog=%d", call->number);
        break;
    case WATCH_rdma_connect:
    case WATCH_rdma_accept:
        if (call->connect)
            connect_arguments(text, call->connect);
        break;
    default:
        break;
    }
}

static void put_result(struct text *text, const struct watch_call *call, const char *event)
{
    const struct watch_object *object = call->result;

    if (call->error) {
        put(text, "%s (%s)", strerrorname_np(call->error) ?: "error",
            strerrordesc_np(call->error) ?: "unknown");
        return;
    }
    if (event) {
        put(text, "%s", event);
        if (call->verb == WATCH_rdma_get_cm_event && call->cm_event->status)
            put(text, " with status %d", call->cm_event->status);
        put(text, "%s", object ? " on " : "");
    }
    if (object)
        put_object(text, object);
    else if (!event)
        put(text, "0");
    if (object && object->kind == WATCH_MR)
        put(text, " (lkey %#x, rkey %#x)", ((const struct watch_mr *)object)->lkey,
            ((const struct watch_mr *)object)->rkey);
}

/* The name of the event that the call has got, or NULL. */
static const char *event_name(const struct watch_call *call)
{
    if (call->verb == WATCH_ibv_get_async_event && !call->error)
        return util_event_name(call->async_event->event_type);
    if (call->verb == WATCH_rdma_get_cm_event && !call->error)
        return WATCH_NEXT(rdma_event_str)(call->cm_event->event);
    return NULL;
}

void watch_describe(const struct watch_call *call, char *out, size_t size)
{
    struct text text = {.at = out, .end = out + size};
    const char *event = event_name(call);

    put(&text, "%s(", call->name);
    if (call->object) {
        text.has_argument = true;
        put_object(&text, call->object);
    }
    put_arguments(&text, call);
    put(&text, ") = ");
    put_result(&text, call, event);
}
