/*
 * When to send again. Only the QP's own timeout uses up retry_cnt, and only once the peer's device
 * has had its chance to answer, where the network can tell. Where packets have been seen to
 * get lost, a much earlier timer, drawn from the round trip, resends without counting.
 */
#include <stdio.h>

#include "device/roce/protocol/protocol.h"

/* The peer shares its CPU with others, so no try is shorter than this, whatever the QP asks. */
#define LEAST_TIMEOUT (16 * UTIL_MS)

/* While the peer has not read a try, the QP looks again after a quarter of the delay so far. */
#define LEAST_RECHECK (200 * UTIL_US)

#define LEAST_EARLY (150 * UTIL_US)
#define MOST_EARLY (64 * UTIL_MS)
#define EARLY_WITHOUT_SAMPLE (5 * UTIL_MS)

/* How long a late receive is waited for once rnr_retry has run out, unless --strict is on. */
#define RNR_GRACE (200 * UTIL_MS)
#define RNR_GRACE_STEP (500 * UTIL_US)
/* Healthy programs post receives a little late all the time. */
#define RNR_WORTH_TELLING (500 * UTIL_MS)
/* A delay this long, within the host, is a process that had no CPU. */
#define DESCHEDULED (2 * UTIL_MS)
enum {
    RNR_RETRY_FOR_EVER = 7,
    /* Free tries in a row, so that a QP that has gone is found at a peer that is always flooded. */
    MOST_OVERFLOWS = 32,
};

static uint64_t timeout_deadline(const struct roce_qp *rq)
{
    uint8_t code = rq->qp->attr.timeout;

    return code ? rq->requester.waiting_since + UTIL_MAX(UINT64_C(4096) << code, LEAST_TIMEOUT)
                : UTIL_NEVER;
}

static uint64_t early_deadline(const struct roce_qp *rq)
{
    const struct roce_requester *requester = &rq->requester;
    const struct roce_peer *peer = rq->peer;
    uint64_t wait =
        peer->round_trip ? peer->round_trip + 4 * peer->round_trip_spread : EARLY_WITHOUT_SAMPLE;

    /* With no sign of loss, it only keeps a silent QP from holding the window, or from hanging. */
    if (peer->link == COUNTERS_LINK_RING || (!roce_peer_is_lossy(peer) && !requester->unasked)) {
        bool holds_others_up =
            !requester->probing && !peer->full_since && !util_list_empty(&peer->waiters.qps);

        if (rq->qp->attr.timeout && !holds_others_up)
            return UTIL_NEVER;
        wait = MOST_EARLY;
    }
    return requester->resent_time + (UTIL_MAX(wait, LEAST_EARLY) << requester->backoff);
}

/*
 * The timer is moved only to bring it forward: when it fires it looks at the time again. It never
 * sleeps long, since another QP may come to need this one's part of the window.
 */
static void arm(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;
    uint64_t timeout = timeout_deadline(rq);
    uint64_t due = timeout > TEMPORARY_ENGINE->time
                       ? UTIL_MIN(timeout, early_deadline(rq))
                       : TEMPORARY_ENGINE->time +
                             UTIL_MAX((TEMPORARY_ENGINE->time - timeout) / 4, LEAST_RECHECK);
    uint64_t deadline = requester->paused_until
                            ? requester->paused_until
                            : UTIL_MIN(due, TEMPORARY_ENGINE->time + MOST_EARLY);

    if (!requester->timer.armed || deadline < requester->timer.deadline)
        engine_timer_set(TEMPORARY_ENGINE, &requester->timer, deadline);
}

void roce_retry_start(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;

    if (requester->waiting_since || verbs_sq_is_empty(rq->qp) || !roce_may_send(rq) ||
        !roce_is_reliable(rq))
        return;
    requester->waiting_since = requester->resent_time = engine_now(TEMPORARY_ENGINE);
    arm(rq);
}

void roce_retry_soon(struct roce_qp *rq)
{
    roce_retry_start(rq);
    arm(rq);
}

void roce_retry_turn_has_come(struct roce_qp *rq, bool first_try)
{
    struct roce_requester *requester = &rq->requester;

    if (!requester->waiting_since || requester->probing)
        return;
    requester->waiting_since = first_try ? TEMPORARY_ENGINE->time
                                         : UTIL_MAX(requester->waiting_since, rq->peer->heard_time);
    requester->resent_time = TEMPORARY_ENGINE->time;
    arm(rq);
}

static void go_back(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;

    requester->psn = requester->acked;
    requester->index = verbs_sq_head(rq->qp);
    requester->fetches = 0;
    requester->timing = false;
    requester->resent_time = TEMPORARY_ENGINE->time;
    roce_recharge(rq);
}

void roce_retry_after_loss(struct roce_qp *rq)
{
    rq->peer->loss_time = TEMPORARY_ENGINE->time;
    roce_window_cut(rq->peer, false);
    rq->requester.rewound = true;
    go_back(rq);
    arm(rq);
}

/* The time since `expected` does not count against a late receive if either side lacked a CPU. */
static void extend_grace(struct roce_qp *rq, uint64_t expected)
{
    if (rq->requester.grace_since && rq->peer->local &&
        TEMPORARY_ENGINE->time > expected + DESCHEDULED)
        rq->requester.grace_since =
            UTIL_MIN(rq->requester.grace_since + (TEMPORARY_ENGINE->time - expected),
                     TEMPORARY_ENGINE->time);
}

/* Returns how long to wait before the next try, or 0 if there is to be none. */
static uint64_t rnr_wait(struct roce_qp *rq, uint8_t timer_code)
{
    struct roce_requester *requester = &rq->requester;
    struct verbs_qp *qp = rq->qp;
    uint64_t asked = verbena_rnr_timer_us(timer_code) * UTIL_US;

    if (qp->attr.rnr_retry == RNR_RETRY_FOR_EVER) {
        if (!requester->grace_since)
            requester->grace_since = TEMPORARY_ENGINE->time;
        if (!requester->rnr_naks &&
            TEMPORARY_ENGINE->time - requester->grace_since >= RNR_WORTH_TELLING) {
            requester->rnr_naks = 1;
            verbs_qp_explain(qp,
                             "request %llu waits: QP 0x%06x has no receive posted, and rnr_retry 7 "
                             "retries for ever",
                             (unsigned long long)verbs_sq_at(qp, verbs_sq_head(qp))->wr_id,
                             qp->attr.dest_qp_num);
        }
        return asked;
    }
    if (requester->rnr_naks < qp->attr.rnr_retry) {
        requester->rnr_naks++;
        return asked;
    }
    if (TEMPORARY_DEVICE->strict)
        return 0;
    if (!requester->grace_since) {
        requester->grace_since = TEMPORARY_ENGINE->time;
        VERBS_COUNT(qp, rnr_forgiven, 1);
        verbs_qp_explain(qp,
                         "request %llu found no receive posted at QP 0x%06x, and rnr_retry %u is "
                         "used up: an adapter "
                         "would fail it now; trying for 200 ms more, which --strict turns off",
                         (unsigned long long)verbs_sq_at(qp, verbs_sq_head(qp))->wr_id,
                         qp->attr.dest_qp_num, qp->attr.rnr_retry);
    }
    uint64_t waited = TEMPORARY_ENGINE->time - requester->grace_since;
    return waited < RNR_GRACE ? UTIL_MIN(asked, RNR_GRACE_STEP + waited / 4) : 0;
}

void roce_retry_after_rnr(struct roce_qp *rq, uint8_t timer_code)
{
    struct roce_requester *requester = &rq->requester;
    struct verbs_qp *qp = rq->qp;

    rq->peer->heard_time = engine_now(TEMPORARY_ENGINE);
    extend_grace(rq, requester->resent_time);
    uint64_t wait = rnr_wait(rq, timer_code);
    if (!wait) {
        verbs_sq_done(
            qp, verbs_send_failed(qp, verbs_sq_at(qp, verbs_sq_head(qp)), IBV_WC_RNR_RETRY_EXC_ERR,
                                  "QP 0x%06x at %s had no receive posted, and rnr_retry is %u",
                                  qp->attr.dest_qp_num, util_address_text(&rq->peer->address).text,
                                  qp->attr.rnr_retry));
        return;
    }
    /* The peer is alive. Try with one packet, since all that follows it may be in vain again. */
    requester->timeouts = requester->overflows = requester->backoff = 0;
    requester->answered = true;
    requester->rewound = false;
    requester->probing = true;
    requester->paused_until = TEMPORARY_ENGINE->time + wait;
    go_back(rq);
    arm(rq);
}

static void UTIL_COLD give_up(struct roce_qp *rq, enum roce_silence silence)
{
    const struct roce_requester *requester = &rq->requester;
    struct verbs_qp *qp = rq->qp;
    char cause[256];

    if (silence == ROCE_PEER_GONE && (requester->answered || rq->responder.has_heard))
        snprintf(cause, sizeof(cause), "its process has ended, or has destroyed its QPs");
    else if (silence == ROCE_PEER_GONE)
        snprintf(cause, sizeof(cause), "no process on this host has a QP of that number");
    else if (requester->answered)
        snprintf(cause, sizeof(cause),
                 "it answered earlier requests, so it has gone or failed, or packets are lost");
    else if (requester->psn_differs)
        snprintf(cause, sizeof(cause), "it expects PSN %u; its rq_psn must be our sq_psn",
                 requester->peer_epsn);
    else
        snprintf(cause, sizeof(cause),
                 "check that it exists, is in RTR or RTS, names this QP and %s as its peer, and "
                 "that packets get through",
                 util_address_text(&qp->path.source).text);
    verbs_sq_done(
        qp, verbs_send_failed(
                qp, verbs_sq_at(qp, verbs_sq_head(qp)), IBV_WC_RETRY_EXC_ERR,
                "QP 0x%06x at %s never acknowledged PSN %u (timeout %u, retry_cnt %u); %s",
                qp->attr.dest_qp_num, util_address_text(&rq->peer->address).text,
                requester->acked & VERBENA_PSN_MASK, qp->attr.timeout, qp->attr.retry_cnt, cause));
}

/* The try has run out. Returns whether the next is to begin. */
static bool end_try(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;
    enum roce_silence silence =
        roce_network->judge_silence
            ? roce_network->judge_silence(rq->peer, requester->waiting_since, timeout_deadline(rq))
            : ROCE_UNANSWERED;

    if (silence == ROCE_UNREAD)
        return false;
    if (silence == ROCE_OVERFLOWED && requester->overflows < MOST_OVERFLOWS) {
        requester->overflows++;
    } else if (requester->timeouts++ >= rq->qp->attr.retry_cnt) {
        give_up(rq, silence);
        return false;
    }
    return true;
}

static void probe(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;

    VERBS_COUNT(rq->qp, timeouts, 1);
    /* The first silence may be one lost packet. A second, from the whole peer, is worse. */
    if (rq->peer->link != COUNTERS_LINK_RING && rq->peer->heard_time <= requester->resent_time)
        roce_window_cut(rq->peer, requester->backoff > 1 || requester->timeouts);
    requester->probing = true;
    requester->rewound = false;
    go_back(rq);
}

/* Returns whether the QP has something to send again. */
static bool check_time(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;
    bool in_flight = requester->psn != requester->acked;

    if (requester->paused_until) {
        if (TEMPORARY_ENGINE->time < requester->paused_until)
            return false;
        extend_grace(rq, requester->paused_until);
        requester->paused_until = 0;
        requester->waiting_since = requester->resent_time = TEMPORARY_ENGINE->time;
        return true;
    }
    /* A QP that is only waiting its turn has not timed out while the peer answers others. */
    if (!in_flight && rq->peer->heard_time > requester->waiting_since)
        requester->waiting_since = rq->peer->heard_time;
    if (TEMPORARY_ENGINE->time >= timeout_deadline(rq)) {
        /* One that the window has held back has not had its try yet. */
        bool tried = in_flight || requester->probing || rq->peer->full_since;

        if (tried && !end_try(rq))
            return false;
        requester->waiting_since = TEMPORARY_ENGINE->time;
        if (in_flight && rq->peer->link != COUNTERS_LINK_RING)
            rq->peer->loss_time = TEMPORARY_ENGINE->time;
    } else if (TEMPORARY_ENGINE->time < early_deadline(rq)) {
        return false;
    } else {
        if (early_deadline(rq) - requester->resent_time < MOST_EARLY)
            requester->backoff++;
        if (!in_flight) {
            requester->resent_time = TEMPORARY_ENGINE->time;
            return false;
        }
    }
    probe(rq);
    return true;
}

static void on_timer(struct engine_timer *timer)
{
    struct roce_qp *rq = UTIL_CONTAINER(timer, struct roce_qp, requester.timer);

    /* An ACK for an earlier copy can complete everything during a pause. */
    if (verbs_sq_is_empty(rq->qp))
        rq->requester.waiting_since = rq->requester.paused_until = 0;
    /* In SQD, what is posted but not begun waits for the program, not for the peer. */
    if (rq->qp->state == IBV_QPS_SQD && verbs_sq_head(rq->qp) == verbs_sq_started(rq->qp))
        rq->requester.waiting_since = rq->requester.paused_until = 0;
    if (!rq->requester.waiting_since && !rq->requester.paused_until)
        return;
    if (check_time(rq))
        roce_transmit(rq, true);
    if (roce_may_send(rq) && rq->requester.waiting_since)
        arm(rq);
    roce_peers_resume();
    roce_network->flush();
}

void roce_retry_init(struct roce_qp *rq)
{
    rq->requester.timer.expired = on_timer;
}
