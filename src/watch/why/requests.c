/* Findings about QPs: requests that get no answer, failures, and states that were never left. */
#include "common/snapshot/snapshot.h"
#include "common/util/clock.h"
#include "watch/why/internal.h"

/* A longer message may simply still be on its way. */
#define QUICK_LENGTH (UINT32_C(1) << 20)

/* A sender that is told of no receive tries again within 655 ms. */
#define RNR_IS_RECENT (2 * UTIL_SECOND)

enum {
    ENDLESS = 7,        /* as rnr_retry */
    LEAST_TIMEOUT = 16, /* an adapter may raise a shorter one; 268 ms */
    TIMER_SLACK = 4,    /* how many times its timeout a try may last */
};

#define ABOUT(rank_)              \
    (struct why_subject)          \
    {                             \
        .rank = (rank_), .qp = qp \
    }

static bool is_reliable(const struct snapshot_qp *qp)
{
    return qp->type == IBV_QPT_RC || qp->type == IBV_QPT_XRC_SEND;
}

static struct snapshot_verdict judge_silence(struct why_process *process, const struct why_qp *qp,
                                             struct snapshot_request request, uint64_t failure_time)
{
    const struct snapshot_qp *now = qp->now;
    struct snapshot_verdict verdict = {0};
    struct snapshot_peer peer;

    snapshot_find_peer(&process->peers, now, qp->port, &peer);
    /* The stop of the process that is asked about is not why it hangs. */
    peer.stopped &= peer.pid != process->pid;
    snapshot_judge_silence(
        &(struct snapshot_silence){
            .writer = process->view.header.writer,
            .qp = now,
            .port = qp->port,
            .peer = &peer,
            .request = request,
            .failure_time = failure_time,
            .evidence.answered = now->state != IBV_QPS_ERR && (qp->oldest || now->rq.done),
        },
        &verdict);
    return verdict;
}

static void judge_failed_request(struct why_process *process, struct why_qp *qp, bool noticed)
{
    const struct snapshot_failure *failure = &qp->now->failure;
    struct why_text what = why_text(
        "QP 0x%06x: %s failed %s ago (%s)", qp->now->number,
        failure->receive ? why_text("receive %" PRIu64, failure->wr_id).text
                         : why_request_text(failure->opcode, failure->wr_id, failure->length).text,
        util_duration_text(why_age(process, failure->time)).text,
        util_wc_status_name(failure->status));
    const char *unnoticed = noticed ? "" : " The program has not polled that completion.";

    if (failure->status == IBV_WC_RETRY_EXC_ERR) {
        const struct snapshot_verdict *kept =
            why_sample_find(&process->now, SNAPSHOT_VERDICT, qp->now->delivery.verdict);
        struct snapshot_verdict verdict =
            kept ? *kept
                 : judge_silence(process, qp, (struct snapshot_request){.length = failure->length},
                                 failure->time);

        why_find(process,
                 (struct why_subject){.rank = WHY_PEER_SILENT, .qp = qp, .verdict = &verdict},
                 "%s, with no answer from %s: %s.%s", what.text, why_peer_text(qp).text,
                 verdict.text, unnoticed);
    } else if (failure->status == IBV_WC_RNR_RETRY_EXC_ERR) {
        why_find(process, ABOUT(WHY_PEER_HAS_NO_RECEIVE),
                 "%s, since %s had no receive posted; post receives there before sending, or raise "
                 "rnr_retry from %u.%s",
                 what.text, why_peer_text(qp).text, qp->now->path.rnr_retry, unnoticed);
    } else {
        why_find(process, ABOUT(noticed ? WHY_NOTICED_ERROR : WHY_QP_ERROR),
                 "%s, and the QP is in %s, where nothing more succeeds; check each completion's "
                 "status, and mend that request ('verbena run --explain' gives the reason).%s",
                 what.text, util_qp_state_name(qp->now->state), unnoticed);
    }
}

/* iWARP has no RNR NAK: the connection ends, with an event that does not name the cause. */
static bool judge_iwarp_receives(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_qp *now = qp->now;
    struct util_quantity age = util_duration_text(why_age(process, now->failure.time));

    if (qp->port->transport != SNAPSHOT_IWARP)
        return false;
    if (now->drop.reason == SNAPSHOT_DROP_NO_RECEIVE)
        why_find(process, ABOUT(WHY_MET_NO_RECEIVE),
                 "QP 0x%06x had no receive posted for a message from %s, and iWARP does not retry, "
                 "so the connection ended %s ago; post receives%s before the peer sends.",
                 now->number, why_peer_text(qp).text, age.text, now->srq ? " to its SRQ" : "");
    else if (now->delivery.rnr_time)
        why_find(process, ABOUT(WHY_PEER_HAS_NO_RECEIVE),
                 "QP 0x%06x: %s had no receive posted for a message, and iWARP does not retry, so "
                 "the connection ended %s ago; post receives there before sending.",
                 now->number, why_peer_text(qp).text, age.text);
    else
        return false;
    return true;
}

static void judge_failure(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_failure *failure = &qp->now->failure;
    const struct why_cq *cq = failure->receive ? qp->recv_cq : qp->send_cq;
    bool read = qp->now->async_events.read;

    if (judge_iwarp_receives(process, qp))
        return;
    if (failure->status) {
        judge_failed_request(process, qp, !why_is_device(process) || !cq || !cq->held);
    } else if (!qp->port->fatal && !(qp->send_cq && qp->send_cq->now->overrun) &&
               !(qp->recv_cq && qp->recv_cq->now->overrun)) {
        why_find(
            process, ABOUT(read ? WHY_NOTICED_ERROR : WHY_QP_ERROR),
            "QP 0x%06x went into the error state %s ago (%s), where nothing more succeeds; %s.",
            qp->now->number, util_duration_text(why_age(process, failure->time)).text,
            util_event_name(failure->event),
            read ? "connect it afresh"
                 : "the program has not read that event: call ibv_get_async_event, and check "
                   "each completion's status");
    }
}

static void find_no_receive_at_peer(struct why_process *process, struct why_qp *qp, uint32_t index)
{
    struct snapshot_request request = why_request(process, qp, index);

    why_find(process, ABOUT(WHY_PEER_HAS_NO_RECEIVE),
             "QP 0x%06x: %s has waited %s, since %s has no receive posted%s; post one there%s.",
             qp->now->number, why_request_text(request.opcode, request.wr_id, request.length).text,
             util_duration_text(why_age(process, request.time)).text, why_peer_text(qp).text,
             qp->now->path.rnr_retry == ENDLESS ? " and rnr_retry 7 retries for ever" : "",
             qp->peer.pid ? why_text(", in process %d%s", qp->peer.pid,
                                     qp->peer.stopped ? ", which is stopped" : "")
                                .text
                          : "");
}

/* On an adapter: the oldest request for which the peer has never posted a receive, or `posted`. */
static uint32_t first_without_receive(struct why_process *process, const struct why_qp *qp)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    uint32_t found = sq->posted;
    struct snapshot_peer peer;

    snapshot_find_peer(&process->peers, qp->now, qp->port, &peer);
    if (peer.sight != SNAPSHOT_FOUND || peer.qp.unseen_posts)
        return found;
    int64_t lacking =
        (int32_t)(sq->messages - peer.qp.rq.done) - (int64_t)snapshot_receives(&peer.rq);

    for (uint32_t i = sq->posted; i != sq->freed && lacking > 0; i--) {
        if (snapshot_needs_receive(why_request(process, qp, i - 1).opcode)) {
            found = i - 1;
            lacking--;
        }
    }
    return found;
}

static uint32_t waits_for_receive(struct why_process *process, const struct why_qp *qp)
{
    const struct snapshot_delivery *delivery = &qp->now->delivery;

    if (!why_is_device(process))
        return first_without_receive(process, qp);
    bool refused = delivery->rnr_time > delivery->timeout_time && delivery->rnr_index == qp->oldest;

    /* A process that has stopped may not have heard the refusal. */
    if (snapshot_needs_receive(why_request(process, qp, qp->oldest).opcode) &&
        (qp->peer.sight == SNAPSHOT_FOUND ? !qp->peer.receives : refused))
        return qp->oldest;
    return qp->now->sq.posted;
}

/* Whether the request is known to be unanswered, and not merely slow or unseen. */
static bool is_overdue(const struct why_process *process, const struct why_qp *qp,
                       const struct snapshot_request *request)
{
    const struct snapshot_delivery *now = &qp->now->delivery, *before = &qp->before->delivery;
    const struct why_cq *cq = qp->send_cq;
    bool quick = request->length <= QUICK_LENGTH && !process->busy && !process->stopped;

    if (why_is_device(process))
        return quick ||
               (before->timeout_time > request->time && now->timeout_psn == before->timeout_psn &&
                (process->stopped || now->timeout_time != before->timeout_time));
    /* Had it completed, the program would have found that. */
    return quick && cq && (cq->polled || (cq->awaited && cq->now->arming == SNAPSHOT_ARMED));
}

/*
 * An adapter hides its RNR NAKs. This gives the oldest request, up to `last`, that it may be
 * retrying for ever for want of a receive, where the peer's snapshot does not settle that; or else
 * `posted`.
 */
static uint32_t may_wait_for_receive(struct why_process *process, const struct why_qp *qp,
                                     uint32_t last)
{
    const struct snapshot_qp *now = qp->now;
    struct snapshot_peer peer;

    if (why_is_device(process) || qp->port->transport == SNAPSHOT_IWARP ||
        now->path.rnr_retry != ENDLESS)
        return now->sq.posted;
    snapshot_find_peer(&process->peers, now, qp->port, &peer);
    if (peer.sight == SNAPSHOT_FOUND && !peer.qp.unseen_posts && !peer.qp.srq)
        return now->sq.posted;
    for (uint32_t i = qp->oldest; i != last + 1; i++)
        if (snapshot_needs_receive(why_request(process, qp, i).opcode))
            return i;
    return now->sq.posted;
}

/* Whether the request would have failed by now, had the peer been silent. */
static bool has_outlasted_retries(const struct why_process *process, const struct why_qp *qp,
                                  const struct snapshot_request *request)
{
    const struct snapshot_path *path = &qp->now->path;
    uint64_t try_lasts = TIMER_SLACK * UINT64_C(4096)
                         << UTIL_MAX(path->timeout & 31, LEAST_TIMEOUT);

    return path->timeout && !(qp->port->endless_retry && path->retry_cnt == ENDLESS) &&
           why_age(process, request->time) > try_lasts * (path->retry_cnt + 1U);
}

static void judge_outstanding(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_sq *now = &qp->now->sq, *before = &qp->before->sq;
    bool device = why_is_device(process);
    uint32_t index = device ? qp->oldest : qp->oldest_signalled;

    if (qp->oldest == now->posted || (device ? before->done : before->freed) != qp->oldest ||
        before->posted == qp->oldest || (qp->before == qp->now && !process->stopped))
        return;
    struct snapshot_request request =
        why_request(process, qp, index == now->posted ? qp->oldest : index);
    struct snapshot_verdict verdict = judge_silence(process, qp, request, 0);
    bool barred = verdict.cause < SNAPSHOT_CAUSE_LARGE_PACKETS;
    /* A peer that turned the message away before it was stopped would go on doing so. */
    bool refused = verdict.cause == SNAPSHOT_CAUSE_PEER_STOPPED && qp->peer.turned_away;
    uint32_t waiting = barred && !refused ? now->posted : waits_for_receive(process, qp);

    if (waiting != now->posted) {
        find_no_receive_at_peer(process, qp, waiting);
        return;
    }
    if (index == now->posted || !(barred || is_overdue(process, qp, &request)))
        return;
    waiting = barred ? now->posted : may_wait_for_receive(process, qp, index);
    if (waiting != now->posted && has_outlasted_retries(process, qp, &request)) {
        find_no_receive_at_peer(process, qp, waiting);
    } else {
        why_find(
            process, (struct why_subject){.rank = WHY_PEER_SILENT, .qp = qp, .verdict = &verdict},
            "QP 0x%06x: %s has waited %s for an answer from %s%s: %s.%s", qp->now->number,
            why_request_text(request.opcode, request.wr_id, request.length).text,
            util_duration_text(why_age(process, request.time)).text, why_peer_text(qp).text,
            qp->now->path.timeout || !qp->now->path.peer_qp ? "" : ", and timeout 0 waits for ever",
            verdict.text,
            waiting == now->posted
                ? ""
                : " Or it has no receive posted, and rnr_retry 7 retries for ever.");
    }
}

/* No QP can serve the CQ, and nothing else could change that. */
static bool stays_empty(const struct why_process *process, const struct why_cq *cq)
{
    return cq->still && !cq->live_qps && !cq->held && !process->listener && !process->busy;
}

static bool waits_in_vain(const struct why_process *process, const struct why_cq *cq)
{
    return cq && cq->awaited && stays_empty(process, cq);
}

static bool is_waited_for(const struct why_process *process, const struct why_qp *qp)
{
    return waits_in_vain(process, qp->recv_cq) || waits_in_vain(process, qp->send_cq);
}

static void judge_state(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_qp *now = qp->now;
    const char *state = util_qp_state_name(now->state);
    struct util_quantity age = util_duration_text(why_age(process, now->state_time));

    if (now->state < IBV_QPS_RTR && now->drop.reason == SNAPSHOT_DROP_NOT_READY)
        why_find(
            process, ABOUT(WHY_QP_NOT_READY),
            "QP 0x%06x has been in %s for %s, and drops the packets that a peer sends it; move "
            "it to RTR before the peer sends.",
            now->number, state, age.text);
    else if (now->state < IBV_QPS_RTS && now->delivery.early_posts)
        why_find(process, ABOUT(WHY_QP_NOT_READY),
                 "QP 0x%06x has been in %s for %s, so a send request was refused; move it to RTS, "
                 "and check what ibv_post_send returns.",
                 now->number, state, age.text);
    else if (now->state == IBV_QPS_SQD && qp->oldest_signalled != now->sq.posted)
        why_find(process, ABOUT(WHY_QP_NOT_READY),
                 "QP 0x%06x has been in SQD for %s, where its send requests wait; move it back to "
                 "RTS.",
                 now->number, age.text);
    else if (now->state < IBV_QPS_RTR && is_waited_for(process, qp) &&
             why_has_one_thread(process) && !process->now.counts[SNAPSHOT_CM_ID])
        why_find(process, ABOUT(WHY_QP_NOT_READY),
                 "The program waits for a completion of QP 0x%06x, which has been in %s for %s and "
                 "can receive nothing; move it to RTR and RTS.",
                 now->number, state, age.text);
    else if (now->state == IBV_QPS_ERR && is_waited_for(process, qp) && why_has_one_thread(process))
        why_find(process, ABOUT(WHY_NOTICED_ERROR),
                 "The program waits for a completion of QP 0x%06x, which was disconnected or moved "
                 "to ERR %s ago; stop waiting when a completion has the status \"flushed\", or at "
                 "the CM's DISCONNECTED.",
                 now->number, age.text);
}

static void find_no_receive(struct why_process *process, struct why_qp *qp)
{
    why_find(process, ABOUT(WHY_NO_RECEIVE),
             "QP 0x%06x has no receive posted, so it turns away a message from %s; post one%s.",
             qp->now->number, why_peer_text(qp).text, qp->now->srq ? " to its SRQ" : "");
}

static void judge_drops(struct why_process *process, struct why_qp *qp)
{
    const struct snapshot_qp *now = qp->now;
    const struct snapshot_drop *drop = &now->drop;
    bool awaited = why_may_be_awaited(process, qp->recv_cq);
    struct util_quantity age = util_duration_text(why_age(process, drop->time));

    if (drop->received != qp->rq->done || (qp->recv_cq && !qp->recv_cq->still))
        return;
    if (drop->reason == SNAPSHOT_DROP_NO_RECEIVE && is_reliable(now)) {
        if (!snapshot_receives(qp->rq) &&
            (awaited || process->stopped || why_age(process, drop->time) < RNR_IS_RECENT))
            find_no_receive(process, qp);
    } else if (drop->reason == SNAPSHOT_DROP_NO_RECEIVE &&
               (awaited || !snapshot_receives(qp->rq))) {
        why_find(process, ABOUT(WHY_NO_RECEIVE),
                 "QP 0x%06x dropped a message %s ago since no receive was posted, and %s does not "
                 "send again; post receives before the peer sends.",
                 now->number, age.text, util_qp_type_name(now->type));
    } else if (drop->reason == SNAPSHOT_DROP_QKEY && awaited && !qp->rq->done) {
        why_find(process, ABOUT(WHY_PACKETS_DROPPED),
                 "QP 0x%06x dropped a datagram %s ago for its Q_Key, and has received none; the "
                 "sender's remote_qkey must be this QP's qkey.",
                 now->number, age.text);
    } else if (drop->reason == SNAPSHOT_DROP_STRANGER && awaited && !qp->rq->done) {
        why_find(process, ABOUT(WHY_PACKETS_DROPPED),
                 "QP 0x%06x dropped a packet %s ago that did not come from its peer's GID, %s, and "
                 "has received nothing; check its dgid, and the peer's sgid_index.",
                 now->number, age.text, util_address_text(&now->path.peer).text);
    } else if (drop->reason == SNAPSHOT_DROP_NOT_READY && awaited && !qp->rq->done &&
               !is_reliable(now)) {
        why_find(process, ABOUT(WHY_PACKETS_DROPPED),
                 "QP 0x%06x dropped a message %s ago since it was not yet in RTR, and %s does not "
                 "send again; let the peer send only once this end is ready.",
                 now->number, age.text, util_qp_type_name(now->type));
    }
}

static void judge_dead_peer(struct why_process *process, struct why_qp *qp)
{
    if (!qp->peer_is_dead || qp->flagged || !snapshot_receives(qp->rq) ||
        !why_may_be_awaited(process, qp->recv_cq) || !stays_empty(process, qp->recv_cq))
        return;
    struct snapshot_verdict verdict = judge_silence(process, qp, (struct snapshot_request){0}, 0);

    why_find(process, (struct why_subject){.rank = WHY_PEER_DEAD, .qp = qp, .verdict = &verdict},
             "QP 0x%06x waits for a message that cannot come from %s: %s.", qp->now->number,
             why_peer_text(qp).text, verdict.text);
}

void why_judge_requests(struct why_process *process)
{
    why_for_each (qp, process, qp) {
        const struct snapshot_qp *now = qp->now;

        if (now->failure.time && now->state >= IBV_QPS_SQE) {
            judge_failure(process, qp);
            continue;
        }
        if (now->state != qp->before->state || now->destroying || qp->port->fatal)
            continue;
        judge_state(process, qp);
        if (now->state < IBV_QPS_RTR || now->state == IBV_QPS_ERR)
            continue;
        if (now->state == IBV_QPS_RTS && is_reliable(now))
            judge_outstanding(process, qp);
        /* An adapter shows no drops, but a traced peer shows what it sends. */
        if (qp->peer.sending && qp->recv_cq->still && !now->unseen_posts)
            find_no_receive(process, qp);
        judge_drops(process, qp);
        judge_dead_peer(process, qp);
    }
}
