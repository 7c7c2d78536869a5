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
                     const struct watch_completion *by UTIL_UNUSED)
{
    if (queue->kind != WATCH_SEND_QUEUE || !is_rd_atomic(request))
        return;
    struct reads *reads = reads_of(queue->qp);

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
