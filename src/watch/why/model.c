/* Joins the blocks of two samples into objects, and works out what is plain fact about each. */
#include <stdlib.h>

#include "common/snapshot/snapshot.h"
#include "watch/why/internal.h"

static const void *earlier(const struct why_process *process, const struct snapshot_block *now)
{
    const struct snapshot_block *before = why_sample_find(&process->before, now->kind, now->id);

    return before && before->serial == now->serial ? before : now;
}

static const struct snapshot_port *port_of(const struct why_process *process, uint32_t id)
{
    static const struct snapshot_port unknown = {.device = "unknown"};

    return why_sample_find(&process->now, SNAPSHOT_PORT, id) ?: &unknown;
}

struct why_channel *why_channel_of(const struct why_process *process, uint32_t id)
{
    const struct snapshot_channel *first = process->now.blocks[SNAPSHOT_CHANNEL],
                                  *found = why_sample_find(&process->now, SNAPSHOT_CHANNEL, id);

    return found ? &process->channels[found - first] : NULL;
}

static struct why_cq *cq_of(const struct why_process *process, uint32_t id)
{
    const struct snapshot_cq *first = process->now.blocks[SNAPSHOT_CQ],
                             *found = why_sample_find(&process->now, SNAPSHOT_CQ, id);

    return found ? &process->cqs[found - first] : NULL;
}

static void add_channel(struct why_process *process, const struct snapshot_channel *now)
{
    struct why_channel *channel = &process->channels[process->channel_count++];

    channel->now = now;
    channel->before = earlier(process, &now->block);
    channel->asleep = (int32_t)now->waiters > 0 && (int32_t)channel->before->waiters > 0 &&
                      now->calls == channel->before->calls;
    channel->blocked = (int32_t)now->waiters > 0 || now->calls != channel->before->calls;
    channel->awaited = channel->blocked || util_table_get(&process->threads.fds, (uint32_t)now->fd);
}

static void add_cq(struct why_process *process, const struct snapshot_cq *now)
{
    struct why_cq *cq = &process->cqs[process->cq_count++];
    const struct snapshot_cq *before = earlier(process, &now->block);

    *cq = (struct why_cq){
        .now = now,
        .before = before,
        .port = port_of(process, now->port),
        .channel = why_channel_of(process, now->channel),
        .polled = now->polls != before->polls,
        .still = now->added == before->added && now->taken == before->taken &&
                 now->events.read == before->events.read && (before != now || process->stopped),
        .held = why_is_device(process) && now->added - now->taken <= now->size
                    ? now->added - now->taken
                    : 0,
    };
    cq->awaited = cq->polled || (cq->channel && cq->channel->awaited);
    process->busy |= now->taken != before->taken;
    if (cq->channel && (now->arming || now->unread_events || cq->polled || !cq->still))
        cq->channel->can_wake = true;
}

static void count_sends(const struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    uint32_t done = 0, old = 0;

    qp->oldest = why_is_device(process) ? sq->done : sq->freed;
    qp->oldest_signalled = sq->posted;
    for (uint32_t i = sq->freed; i != sq->posted; i++) {
        if (!(why_request(process, qp, i).flags & IBV_SEND_SIGNALED))
            continue;
        qp->signalled++;
        old += (int32_t)(qp->before->sq.posted - i) > 0;
        if (i - sq->freed < qp->oldest - sq->freed)
            done++;
        else if (qp->oldest_signalled == sq->posted)
            qp->oldest_signalled = i;
    }
    if (!qp->send_cq)
        return;
    qp->send_cq->sends += qp->signalled - done;
    qp->send_cq->sends_held += why_is_device(process) ? done : old;
    if (!why_is_device(process))
        qp->send_cq->held += old;
}

static bool is_connected_to(const struct snapshot_qp *peer, const struct snapshot_qp *qp)
{
    return !peer->path.peer_qp || peer->path.peer_qp == qp->number;
}

static void look_at_peer(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_qp *now = qp->now;
    struct snapshot_peer peer;

    snapshot_find_peer(&process->peers, now, qp->port, &peer);
    qp->peer.sight = peer.sight;
    qp->peer.number = now->path.peer_qp;
    qp->peer_is_dead = peer.sight == SNAPSHOT_ABSENT && why_is_device(process);
    if (peer.sight != SNAPSHOT_FOUND)
        return;
    qp->peer.number = peer.qp.number;
    qp->peer.pid = peer.pid;
    qp->peer.stopped = peer.stopped;
    qp->peer.state = peer.qp.state;
    qp->peer.receives = snapshot_receives(&peer.rq);
    qp->peer.turned_away =
        peer.qp.drop.reason == SNAPSHOT_DROP_NO_RECEIVE && peer.qp.drop.received == peer.rq.done;
    qp->peer.idle =
        peer.qp.sq.posted == (why_is_device(process) ? peer.qp.sq.done : peer.qp.sq.freed);
    qp->peer_is_dead = peer.qp.state == IBV_QPS_ERR || !is_connected_to(&peer.qp, now) ||
                       (peer.stopped && !process->stopped);

    /* An adapter does not show what has arrived, but the peer shows what it has sent. */
    int32_t unpolled = (int32_t)(peer.qp.sq.messages - now->rq.done);
    if (!why_is_device(process) && qp->recv_cq && unpolled > 0 && is_connected_to(&peer.qp, now) &&
        now->type == IBV_QPT_RC && !peer.qp.failure.time) {
        qp->recv_cq->held += UTIL_MIN((uint32_t)unpolled, snapshot_receives(qp->rq));
        qp->peer.sending = !qp->peer.idle && !snapshot_receives(qp->rq);
    }
}

static void join_cq(struct why_cq *cq, const struct why_qp *qp)
{
    const struct snapshot_qp *now = qp->now;

    cq->live_qps += now->unseen_posts ||
                    (now->state >= IBV_QPS_RTR && now->state != IBV_QPS_ERR && !qp->peer_is_dead);
    cq->unseen_posts |= now->unseen_posts;
}

static void add_qp(struct why_process *process, const struct snapshot_qp *now)
{
    struct why_qp *qp = &process->qps[process->qp_count++];
    const struct snapshot_srq *srq = why_sample_find(&process->now, SNAPSHOT_SRQ, now->srq);
    const struct snapshot_qp *before = earlier(process, &now->block);

    *qp = (struct why_qp){
        .now = now,
        .before = before,
        .port = port_of(process, now->port),
        .send_cq = cq_of(process, now->send_cq),
        .recv_cq = cq_of(process, now->recv_cq),
        .rq = srq ? &srq->rq : &now->rq,
    };
    process->busy |= now->sq.posted != before->sq.posted || now->sq.done != before->sq.done;
    count_sends(process, qp);
    look_at_peer(process, qp);
    if (qp->send_cq)
        join_cq(qp->send_cq, qp);
    if (qp->recv_cq && qp->recv_cq != qp->send_cq)
        join_cq(qp->recv_cq, qp);
    if (qp->send_cq && now->sq.refused != before->sq.refused && now->sq.posted == before->sq.posted)
        qp->send_cq->full = qp;
    if (qp->recv_cq && snapshot_receives(qp->rq)) {
        qp->recv_cq->receives += snapshot_receives(qp->rq);
        qp->recv_cq->hears_others |= qp->peer.pid != process->pid || !why_has_one_thread(process);
    }
}

/* What a reset or destroyed QP has left in a CQ may be dropped, and nobody need wait for it. */
static void discount_purged(struct why_cq *cq)
{
    uint32_t newer = cq->now->added - cq->now->purged_end;

    if (newer < cq->held)
        cq->held = UTIL_MAX(newer, UTIL_MIN(cq->sends_held, cq->held));
}

void why_build_model(struct why_process *process)
{
    const struct why_sample *now = &process->now;

    process->channels =
        util_allocate((now->counts[SNAPSHOT_CHANNEL] + 1) * sizeof(*process->channels));
    process->cqs = util_allocate((now->counts[SNAPSHOT_CQ] + 1) * sizeof(*process->cqs));
    process->qps = util_allocate((now->counts[SNAPSHOT_QP] + 1) * sizeof(*process->qps));
    why_for_each_block (channel, now, SNAPSHOT_CHANNEL, snapshot_channel)
        add_channel(process, channel);
    why_for_each_block (cq, now, SNAPSHOT_CQ, snapshot_cq)
        add_cq(process, cq);
    why_for_each_block (qp, now, SNAPSHOT_QP, snapshot_qp)
        add_qp(process, qp);
    why_for_each_block (srq, now, SNAPSHOT_SRQ, snapshot_srq) {
        struct why_cq *cq = cq_of(process, srq->cq);

        if (cq) {
            cq->receives += snapshot_receives(&srq->rq);
            cq->hears_others |= snapshot_receives(&srq->rq) != 0;
            cq->live_qps++; /* any XRC QP may bring it a message */
        }
    }
    why_for_each_block (id, now, SNAPSHOT_CM_ID, snapshot_cm_id)
        if (id->state == SNAPSHOT_CM_LISTENING)
            process->listener = id;
    why_for_each (cq, process, cq) {
        if (why_is_device(process))
            discount_purged(cq);
        if (cq->channel)
            cq->channel->outstanding += cq->sends + cq->receives + cq->held + cq->unseen_posts;
    }
}

void why_forget_model(struct why_process *process)
{
    free(process->channels);
    free(process->cqs);
    free(process->qps);
    free(process->findings);
    process->channels = NULL;
    process->cqs = NULL;
    process->qps = NULL;
    process->findings = NULL;
    process->channel_count = process->cq_count = process->qp_count = process->finding_count = 0;
    process->busy = false;
    process->listener = NULL;
}
