/* no-receive: a message meets no receive, and its sender does not retry for long enough. */
#include <stdio.h>

#include "common/snapshot/snapshot.h"
#include "watch/layer/observer.h"
#include "watch/rules/origin.h"
#include "watch/rules/peers.h"

enum {
    RETRY_FOR_EVER = 7,
    MOST_POSTS = 4096,
};

struct post {
    _Atomic uint32_t sequence;
    const struct rules_stack *_Atomic stack;
};

struct messages {
    /* Written with the send queue's lock. `posts` is a ring, made at the first message. */
    uint64_t sent;           /* since the last reset */
    _Atomic uint64_t judged; /* the last of those that was reported as it was posted, or 0 */
    atomic_bool uncounted;   /* one of those was posted before the peer was known */
    struct post *_Atomic posts;
    const struct rules_stack *_Atomic latest;

    _Atomic uint64_t receives; /* that it has posted itself since the last reset */
};

WATCH_DECLARE_OBSERVER(no_receive);

static struct messages *messages_of(const struct watch_qp *qp)
{
    return watch_room(&no_receive, &qp->object);
}

static uint32_t ring_size(const struct watch_qp *qp)
{
    return util_power_of_two(UTIL_MIN(UTIL_MAX(qp->send.depth, 1U), (uint32_t)MOST_POSTS));
}

/* How often the QP sends a message again for want of a receive. UC and UD count as never failing.
 */
static unsigned retries_of(const struct watch_qp *qp)
{
    if (qp->object.context->device->is_iwarp)
        return 0;
    return qp->attr_mask & IBV_QP_RNR_RETRY ? qp->attr.rnr_retry : RETRY_FOR_EVER;
}

static const struct rules_stack *post_of(const struct watch_qp *qp, uint32_t sequence)
{
    const struct post *posts = messages_of(qp)->posts;
    const struct post *post = posts ? &posts[sequence % ring_size(qp)] : NULL;

    return post && post->stack && post->sequence == sequence ? post->stack
                                                             : messages_of(qp)->latest;
}

static void report(const struct watch_qp *qp, const struct rules_stack *posted,
                   const struct watch_qp *receiver, const char *text)
{
    rules_report(
        RULE_NO_RECEIVE, RULE_ERROR,
        RULES_STACKS({"posted", posted}, {"receiver connected",
                                          receiver ? rules_connected_at(receiver) : NULL, posted}),
        "QP 0x%06x: %s", qp->number, text);
}

/* The peer, if the posts alone show whether each message of the QP will have a receive. */
static const struct watch_qp *counted_peer(const struct watch_qp *qp)
{
    const struct watch_qp *peer = retries_of(qp) == 0 ? rules_local_peer(qp) : NULL;

    return peer && !peer->srq && peer->type == IBV_QPT_RC && !peer->unseen ? peer : NULL;
}

/* Whether each message that can meet no receive has been reported as it was posted. */
static bool is_judged_by_posts(const struct watch_qp *qp)
{
    return counted_peer(qp) && !messages_of(qp)->uncounted;
}

static bool is_working(const struct watch_qp *qp)
{
    return !qp->failed && qp->state != IBV_QPS_ERR && qp->state != IBV_QPS_SQD;
}

static void remember(struct watch_qp *qp, const struct watch_request *request)
{
    struct messages *messages = messages_of(qp);
    const struct rules_stack *stack = rules_stack_here();

    atomic_store_explicit(&messages->latest, stack, memory_order_release);
    if (!messages->posts)
        messages->posts = rules_allocate(ring_size(qp) * sizeof(struct post));
    if (!messages->posts)
        return;
    struct post *post = &messages->posts[(uint32_t)request->sequence % ring_size(qp)];

    atomic_store_explicit(&post->sequence, (uint32_t)request->sequence, memory_order_relaxed);
    atomic_store_explicit(&post->stack, stack, memory_order_release);
}

/* With the receive queue's lock. */
static void count_receives(const struct watch_qp *qp, int change)
{
    _Atomic uint64_t *receives = &messages_of(qp)->receives;

    atomic_store_explicit(receives, *receives + (uint64_t)change, memory_order_release);
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    if (queue->kind == WATCH_RECEIVE_QUEUE)
        count_receives(queue->qp, 1);
    if (queue->kind != WATCH_SEND_QUEUE || !snapshot_needs_receive(request->opcode) ||
        retries_of(queue->qp) == RETRY_FOR_EVER)
        return;
    messages_of(queue->qp)->sent++;
    if (!counted_peer(queue->qp))
        atomic_store_explicit(&messages_of(queue->qp)->uncounted, true, memory_order_relaxed);
    remember(queue->qp, request);
}

/* A message that is posted before its receive races with it, whichever wins here. */
static void posted(struct watch_queue *queue, int error,
                   const struct watch_request *refused UTIL_UNUSED)
{
    const struct watch_qp *qp = queue->qp;
    const struct watch_qp *peer = queue->kind == WATCH_SEND_QUEUE ? counted_peer(qp) : NULL;
    char text[160];

    if (!peer || error || !is_working(qp) || !is_working(peer) ||
        messages_of(qp)->sent <= messages_of(peer)->receives)
        return;
    if (messages_of(qp)->judged == messages_of(qp)->sent)
        return;
    messages_of(qp)->judged = messages_of(qp)->sent;
    snprintf(text, sizeof(text),
             "a message is posted while QP 0x%06x has no receive for it, and %s", peer->number,
             qp->object.context->device->is_iwarp ? "iWARP does not retry" : "rnr_retry is 0");
    report(qp, messages_of(qp)->latest, peer, text);
}

static void released(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by)
{
    struct watch_qp *qp = queue->qp;

    if (end == WATCH_END_REFUSED && queue->kind == WATCH_RECEIVE_QUEUE)
        count_receives(qp, -1);
    if (queue->kind != WATCH_SEND_QUEUE || !snapshot_needs_receive(request->opcode) ||
        retries_of(qp) == RETRY_FOR_EVER)
        return;
    if (end == WATCH_END_REFUSED)
        messages_of(qp)->sent--;
    if (end == WATCH_END_COMPLETED && by->wc->status == IBV_WC_RNR_RETRY_EXC_ERR)
        messages_of(qp)->latest = post_of(qp, (uint32_t)request->sequence);
}

/* Not in `released`: where wr_ids are equal, the layer may take another request for the one. */
static void completed(const struct watch_completion *completion,
                      struct watch_queue *queue UTIL_UNUSED)
{
    const struct watch_qp *qp = completion->qp;
    char text[160];

    /* Verbena's device has told of it already. */
    if (completion->wc->status != IBV_WC_RNR_RETRY_EXC_ERR || !qp ||
        qp->object.context->device->is_verbena || messages_of(qp)->judged)
        return;
    snprintf(text, sizeof(text),
             "a message found no receive posted at QP 0x%06x, and rnr_retry %u is used up",
             qp->peer_qp, qp->attr.rnr_retry);
    report(qp, messages_of(qp)->latest, rules_local_peer(qp), text);
}

void rules_no_receive_noticed(struct watch_qp *qp, const struct notice *notice)
{
    const struct watch_qp *peer = rules_local_peer(qp);

    if (notice->kind == NOTICE_DROPPED) {
        rules_report(RULE_NO_RECEIVE, RULE_WARNING,
                     RULES_STACKS({"receiver created", rules_origin(&qp->object)}), "QP 0x%06x: %s",
                     qp->number, notice->text);
    } else if (notice->kind == NOTICE_NO_RECEIVE) {
        if (!peer || !is_judged_by_posts(peer))
            report(qp, peer ? messages_of(peer)->latest : NULL, qp, notice->text);
    } else if (!is_judged_by_posts(qp) && !(peer && qp->object.context->device->is_iwarp)) {
        report(qp, notice->has_request ? post_of(qp, notice->request) : messages_of(qp)->latest,
               peer, notice->text);
    }
}

static void changed(struct watch_object *object)
{
    struct watch_qp *qp = (struct watch_qp *)object;

    if (object->kind != WATCH_QP || qp->state != IBV_QPS_RESET)
        return;
    WATCH_HOLD(&qp->send.lock);
    messages_of(qp)->sent = 0;
    messages_of(qp)->judged = 0;
    messages_of(qp)->uncounted = false;
    messages_of(qp)->receives = 0;
}

static void destroyed(struct watch_object *object)
{
    const struct watch_qp *qp = (const struct watch_qp *)object;

    if (object->kind == WATCH_QP && !object->inherited)
        rules_free(messages_of(qp)->posts, ring_size(qp) * sizeof(struct post));
}

WATCH_OBSERVER(no_receive) = {
    .room = {[WATCH_QP] = sizeof(struct messages)},
    .changed = changed,
    .destroyed = destroyed,
    .posting = posting,
    .posted = posted,
    .released = released,
    .completed = completed,
};
