/*
 * read-depth: more Reads and atomics under way than the peer allows. This end tells the command how
 * many it has had under way, and the command compares that with the other end's limit.
 */
#include "watch/layer/observer.h"
#include "watch/rules/peers.h"

/* Under the send queue's lock. The first three count Reads and atomics from the QP's creation. */
struct reads {
    uint64_t posted, ended;
    uint64_t fenced;        /* those before this are finished when a later request starts */
    uint32_t in_call, most; /* the most under way: during this call, and since the last reset */
    const struct rules_stack *_Atomic latest;
};

WATCH_DECLARE_OBSERVER(read_depth);

static struct reads *reads_of(const struct watch_qp *qp)
{
    return watch_room(&read_depth, &qp->object);
}

static bool is_rd_atomic(const struct watch_request *request)
{
    return request->opcode == IBV_WR_RDMA_READ || request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
           request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || request->opcode == WATCH_WR_FLUSH;
}

const struct rules_stack *rules_read_posted_at(const struct watch_qp *qp)
{
    return qp ? reads_of(qp)->latest : NULL;
}

static bool has_no_depth(const struct watch_qp *qp)
{
    return qp->attr_mask & IBV_QP_MAX_QP_RD_ATOMIC && !qp->attr.max_rd_atomic;
}

/* Soft-RoCE sends a Flush whatever the depth. */
static void check_own_depth(const struct watch_qp *qp, const struct watch_request *request)
{
    if (UTIL_LIKELY(!has_no_depth(qp)) || qp->object.context->device->is_iwarp ||
        request->opcode == WATCH_WR_FLUSH)
        return;
    rules_report(RULE_NOT_PORTABLE, RULE_WARNING,
                 RULES_STACKS({"posted", reads_of(qp)->latest},
                              RULES_INCIDENTAL("connected", rules_connected_at(qp))),
                 "QP 0x%06x has a Read or atomic and a max_rd_atomic (initiator_depth) of 0. Some "
                 "adapters take that for 1, but Soft-RoCE (rxe) never sends the request",
                 qp->number);
}

/* On iWARP the ends agree on a depth as they connect. Not every driver reports it, so wait for
 * proof. */
static void check_failure(const struct watch_qp *qp, enum ibv_wc_status status)
{
    if (status == IBV_WC_LOC_QP_OP_ERR && qp->object.context->device->is_iwarp && has_no_depth(qp))
        rules_report_evidence(qp, RULE_READ_DEPTH, reads_of(qp)->latest,
                              "a Read or atomic failed, and the connection allows none: our "
                              "initiator_depth or the peer's responder_resources is 0");
}

/* One is under way until the program has seen it end: nothing else keeps the next one back. */
static void posting(struct watch_queue *queue, struct watch_request *request)
{
    if (queue->kind != WATCH_SEND_QUEUE)
        return;
    struct reads *reads = reads_of(queue->qp);

    if (request->flags & IBV_SEND_FENCE)
        reads->fenced = reads->posted;
    if (!is_rd_atomic(request))
        return;
    uint64_t under_way = ++reads->posted - UTIL_MAX(reads->ended, reads->fenced);

    /* Adapters keep the depth as a logarithm, so to them 0 means 1. */
    under_way = UTIL_MIN(under_way, UTIL_MAX(queue->qp->attr.max_rd_atomic, 1U));
    reads->in_call = UTIL_MAX(reads->in_call, (uint32_t)under_way);
    reads->latest = rules_stack_here();
    check_own_depth(queue->qp, request);
}

static void posted(struct watch_queue *queue, int error,
                   const struct watch_request *refused UTIL_UNUSED)
{
    struct reads *reads = queue->kind == WATCH_SEND_QUEUE ? reads_of(queue->qp) : NULL;

    if (!reads || !reads->in_call)
        return;
    if (!error && reads->in_call > reads->most && !queue->qp->failed &&
        queue->qp->state == IBV_QPS_RTS) {
        struct findings_end note = {.kind = FINDINGS_END_READS, .reads = reads->in_call};

        reads->most = reads->in_call;
        rules_note_end(queue->qp, RULE_READ_DEPTH, reads->latest, &note, sizeof(note.reads));
    }
    reads->in_call = 0;
}

static void released(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by)
{
    if (queue->kind != WATCH_SEND_QUEUE || !is_rd_atomic(request))
        return;
    struct reads *reads = reads_of(queue->qp);

    if (end == WATCH_END_COMPLETED)
        check_failure(queue->qp, by->wc->status);
    if (end == WATCH_END_REFUSED)
        reads->posted--;
    else
        reads->ended++;
    reads->fenced = UTIL_MIN(reads->fenced, reads->posted);
}

static void changed(struct watch_object *object)
{
    struct watch_qp *qp = (struct watch_qp *)object;

    if (object->kind != WATCH_QP || qp->state != IBV_QPS_RESET)
        return;
    WATCH_HOLD(&qp->send.lock);
    reads_of(qp)->most = 0;
}

void rules_read_depth_noticed(struct watch_qp *qp, const struct notice *notice)
{
    const struct watch_qp *peer = rules_local_peer(qp);

    if (notice->kind == NOTICE_READ_DEPTH)
        rules_report_evidence(qp, RULE_READ_DEPTH, rules_read_posted_at(peer), notice->text);
    else if (!peer) /* which has reported it */
        rules_report_evidence(qp, RULE_READ_DEPTH, rules_read_posted_at(qp), notice->text);
}

WATCH_OBSERVER(read_depth) = {
    .room = {[WATCH_QP] = sizeof(struct reads)},
    .changed = changed,
    .posting = posting,
    .posted = posted,
    .released = released,
};
