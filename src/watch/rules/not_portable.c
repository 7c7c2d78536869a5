/* not-portable: what this device allows, and an adapter of common/profile does not. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/profile/profile.h"
#include "watch/layer/observer.h"
#include "watch/rules/rule.h"

/* All that one call asks too much of. */
struct complaint {
    size_t length;
    char text[700];
};

static struct {
    uint64_t objects[WATCH_KINDS]; /* with watch.lock; a child counts those that it inherits */
    uint64_t longest_message;      /* that every adapter takes */
} portable;

WATCH_DECLARE_OBSERVER(not_portable);

static UTIL_PRINTF(2, 3) void add(struct complaint *complaint, const char *format, ...)
{
    size_t room = sizeof(complaint->text) - complaint->length;
    va_list arguments;

    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(complaint->text + complaint->length, room, format, arguments);
    va_end(arguments);
    complaint->length += UTIL_MIN(length, room - 1);
}

/* A program that has read a device's limit, and asks for just that, will do so anywhere. With
 * watch.lock. */
static bool follows_device(enum profile_limit limit, uint64_t value)
{
    for (const struct watch_device *device = watch.devices; device; device = device->next) {
        const int limits[PROFILE_LIMITS] = {
            [PROFILE_MAX_QP_WR] = device->attr.max_qp_wr,
            [PROFILE_MAX_SGE] = device->attr.max_sge,
            [PROFILE_MAX_RD_ATOM] = device->attr.max_qp_rd_atom,
            [PROFILE_MAX_CQE] = device->attr.max_cqe,
            [PROFILE_MAX_SRQ_WR] = device->attr.max_srq_wr,
            [PROFILE_MAX_SRQ_SGE] = device->attr.max_srq_sge,
        };

        if (device->queried && value == (uint64_t)limits[limit])
            return true;
    }
    return false;
}

static void check_limit(struct complaint *complaint, const char *name, uint64_t value,
                        enum profile_limit limit)
{
    bool first = true;

    if (limit != PROFILE_MAX_MSG_SZ &&
        follows_device(limit, value)) /* a post holds no watch.lock */
        return;
    for (const struct profile *profile = profiles; profile < profiles + PROFILE_COUNT; profile++) {
        if (!profile->limits[limit] || value <= profile->limits[limit])
            continue;
        if (first)
            add(complaint, "%s%s is %" PRIu64, complaint->length ? "; " : "", name, value);
        add(complaint, ", %s%s (%s) allows %" PRIu64, first ? "but " : "and ", profile->adapter,
            profile->name, profile->limits[limit]);
        first = false;
    }
}

static void check_feature(struct complaint *complaint, bool used, enum profile_feature feature)
{
    unsigned lacking = 0;

    for (const struct profile *profile = profiles; profile < profiles + PROFILE_COUNT; profile++)
        if (used && profile_lacks(profile, feature))
            add(complaint, "%s%s (%s)",
                lacking++           ? " and "
                : complaint->length ? "; "
                                    : "",
                profile->adapter, profile->name);
    if (lacking)
        add(complaint, " %s no %s", lacking == 1 ? "has" : "have", profile_feature_name(feature));
}

static void report(const char *call, const struct complaint *complaint)
{
    if (complaint->length)
        rules_report_by_text(RULE_NOT_PORTABLE, RULE_WARNING,
                             RULES_STACKS({"called", rules_stack_here()}), "%s: %s", call,
                             complaint->text);
}

static void check_qp(struct complaint *complaint, const struct ibv_qp_init_attr_ex *attr)
{
    check_limit(complaint, "max_inline_data", attr->cap.max_inline_data, PROFILE_MAX_INLINE_DATA);
    check_limit(complaint, "max_send_wr", attr->cap.max_send_wr, PROFILE_MAX_QP_WR);
    check_limit(complaint, "max_send_sge", attr->cap.max_send_sge, PROFILE_MAX_SGE);
    if (!attr->srq) {
        check_limit(complaint, "max_recv_wr", attr->cap.max_recv_wr, PROFILE_MAX_QP_WR);
        check_limit(complaint, "max_recv_sge", attr->cap.max_recv_sge, PROFILE_MAX_SGE);
    }
    check_feature(complaint, attr->qp_type == IBV_QPT_UC, PROFILE_UC);
    check_feature(complaint, attr->qp_type == IBV_QPT_XRC_SEND, PROFILE_XRC);
    check_feature(complaint, attr->qp_type == IBV_QPT_RAW_PACKET, PROFILE_RAW_PACKET);
}

static void check_cq(struct complaint *complaint, const struct ibv_cq_init_attr_ex *attr)
{
    check_limit(complaint, "cqe", attr->cqe, PROFILE_MAX_CQE);
    check_limit(complaint, "the number of completion vectors needed", attr->comp_vector + 1ULL,
                PROFILE_NUM_COMP_VECTORS);
    check_feature(complaint,
                  attr->wc_flags & (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK),
                  PROFILE_TIMESTAMPS);
}

static void check_srq(struct complaint *complaint, const struct ibv_srq_attr *attr)
{
    check_feature(complaint, true, PROFILE_SRQ);
    check_limit(complaint, "max_wr", attr->max_wr, PROFILE_MAX_SRQ_WR);
    check_limit(complaint, "max_sge", attr->max_sge, PROFILE_MAX_SRQ_SGE);
}

static void check_region(struct complaint *complaint, const struct watch_mr *mr)
{
    if (mr->access & IBV_ACCESS_ON_DEMAND)
        check_feature(complaint, true, PROFILE_ON_DEMAND);
    else if (mr->memory != WATCH_MEMORY_NULL)
        check_limit(complaint, "length", mr->length, PROFILE_MAX_MR_SIZE);
}

/* For a QP of the CM's, these come from the connection's terms, which are judged instead. */
static void check_modification(struct complaint *complaint, const struct watch_call *call)
{
    const struct ibv_qp_attr *attr = call->modify_qp.attr;

    if (call->object && ((const struct watch_qp *)call->object)->cm_id)
        return;
    if (call->modify_qp.mask & IBV_QP_MAX_QP_RD_ATOMIC)
        check_limit(complaint, "max_rd_atomic", attr->max_rd_atomic, PROFILE_MAX_RD_ATOM);
    if (call->modify_qp.mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        check_limit(complaint, "max_dest_rd_atomic", attr->max_dest_rd_atomic, PROFILE_MAX_RD_ATOM);
}

/* A server that grants what its client asked for leaves the choice to the client. */
static void check_terms(struct complaint *complaint, const struct watch_call *call)
{
    const struct watch_cm_id *id = (const struct watch_cm_id *)call->object;
    const struct rdma_conn_param *terms = call->connect;
    const struct rdma_conn_param asked =
        id && id->passive && id->has_theirs ? id->theirs : (struct rdma_conn_param){0};

    if (!terms)
        return;
    if (terms->initiator_depth != RDMA_MAX_INIT_DEPTH &&
        terms->initiator_depth != asked.initiator_depth)
        check_limit(complaint, "initiator_depth", terms->initiator_depth, PROFILE_MAX_RD_ATOM);
    if (terms->responder_resources != RDMA_MAX_RESP_RES &&
        terms->responder_resources != asked.responder_resources)
        check_limit(complaint, "responder_resources", terms->responder_resources,
                    PROFILE_MAX_RD_ATOM);
}

static void check_number(struct complaint *complaint, enum watch_kind kind)
{
    static const struct {
        const char *name;
        enum profile_limit limit;
    } counted[WATCH_KINDS] = {
        [WATCH_PD] = {"the number of PDs", PROFILE_MAX_PD},
        [WATCH_MR] = {"the number of regions", PROFILE_MAX_MR},
        [WATCH_MW] = {"the number of windows", PROFILE_MAX_MW},
        [WATCH_AH] = {"the number of address handles", PROFILE_MAX_AH},
        [WATCH_CQ] = {"the number of CQs", PROFILE_MAX_CQ},
        [WATCH_SRQ] = {"the number of SRQs", PROFILE_MAX_SRQ},
        [WATCH_QP] = {"the number of QPs", PROFILE_MAX_QP},
    };

    if (counted[kind].name)
        check_limit(complaint, counted[kind].name, portable.objects[kind], counted[kind].limit);
}

/* A call that failed is passed over: that is how portable programs find a device's limits. */
static void after(const struct watch_call *call)
{
    struct complaint complaint;

    if (call->error)
        return;
    complaint.length = 0;
    switch (call->verb) {
    case WATCH_ibv_create_qp:
    case WATCH_rdma_create_qp:
        if (call->create_qp)
            check_qp(&complaint, call->create_qp);
        break;
    case WATCH_ibv_create_cq:
        check_cq(&complaint, call->create_cq);
        break;
    case WATCH_ibv_resize_cq:
        check_limit(&complaint, "cqe", (uint64_t)call->number, PROFILE_MAX_CQE);
        break;
    case WATCH_ibv_create_srq:
        check_srq(&complaint, &call->create_srq->attr);
        break;
    case WATCH_ibv_modify_srq:
        check_feature(&complaint, call->modify_srq.mask & IBV_SRQ_MAX_WR, PROFILE_SRQ_RESIZE);
        break;
    case WATCH_ibv_reg_mr:
        check_region(&complaint, call->reg_mr);
        break;
    case WATCH_ibv_modify_qp:
        check_modification(&complaint, call);
        break;
    case WATCH_rdma_connect:
    case WATCH_rdma_accept:
        check_terms(&complaint, call);
        break;
    case WATCH_ibv_alloc_mw:
        check_feature(&complaint, true, PROFILE_WINDOWS);
        break;
    case WATCH_ibv_open_xrcd:
        check_feature(&complaint, true, PROFILE_XRC);
        break;
    case WATCH_ibv_attach_mcast:
        check_feature(&complaint, true, PROFILE_MULTICAST);
        break;
    case WATCH_ibv_alloc_pd:
    case WATCH_ibv_create_ah:
        break;
    default:
        return;
    }
    if (call->result)
        check_number(&complaint, call->result->kind);
    report(call->name, &complaint);
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    bool atomic = request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
                  request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    bool newer = request->opcode == WATCH_WR_ATOMIC_WRITE || request->opcode == WATCH_WR_FLUSH;

    if (queue->kind != WATCH_SEND_QUEUE ||
        (!atomic && !newer && request->length <= portable.longest_message))
        return;
    /* Once for each QP and opcode, to keep the formatting of text off the data path. */
    uint32_t *told = watch_room(&not_portable, &queue->qp->object),
             bit = 1U << request->opcode % 32;
    struct complaint complaint;

    if (*told & bit)
        return;
    *told |= bit;
    complaint.length = 0;
    check_feature(&complaint, atomic, PROFILE_ATOMICS);
    check_feature(&complaint, request->opcode == WATCH_WR_ATOMIC_WRITE, PROFILE_ATOMIC_WRITE);
    check_feature(&complaint, request->opcode == WATCH_WR_FLUSH, PROFILE_FLUSH);
    if (!newer)
        check_limit(&complaint, "the length", request->length, PROFILE_MAX_MSG_SZ);
    report("a work request", &complaint);
}

static void created(struct watch_object *object)
{
    portable.objects[object->kind]++;
}

static void destroyed(struct watch_object *object)
{
    portable.objects[object->kind]--;
}

static void start(void)
{
    portable.longest_message = UINT64_MAX;
    for (const struct profile *profile = profiles; profile < profiles + PROFILE_COUNT; profile++)
        portable.longest_message =
            UTIL_MIN(portable.longest_message, profile_limit(profile, PROFILE_MAX_MSG_SZ));
}

WATCH_OBSERVER(not_portable) = {
    .room = {[WATCH_QP] = sizeof(uint32_t)},
    .start = start,
    .after = after,
    .created = created,
    .destroyed = destroyed,
    .posting = posting,
};
