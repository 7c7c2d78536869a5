/*
 * When to send again. Only the QP's own timeout uses up retry_cnt, and only once the peer's device
 * has had its chance to answer, where the network can tell. Where packets have been seen to
 * get lost, a much earlier timer, drawn from the round trip, resends without counting.
 */
#include "device/roce/protocol/protocol.h"
#include "device/verbs/notice.h"

/* The peer shares its CPU with others, so no try is shorter than this, whatever the QP asks. */
#define LEAST_TIMEOUT (16 * UTIL_MS)

/* While the peer has not read a try, the QP looks again after a quarter of the delay so far. */
#define LEAST_RECHECK (200 * UTIL_US)

#define LEAST_EARLY (150 * UTIL_US)
#define MOST_EARLY (64 * UTIL_MS)
#define EARLY_WITHOUT_SAMPLE (5 * UTIL_MS)

/* How long a late receive is waited for once rnr_retry has run out. */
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
    /* RNR retries that are free, so that a path that is always slow still fails. */
    MOST_STARVED_NAKS = 32,
};

static uint64_t timeout_deadline(const struct roce_qp *qp)
{
    uint8_t code = qp->verbs->attr.timeout;

    return code ? qp->requester.waiting_since + UTIL_MAX(UINT64_C(4096) << code, LEAST_TIMEOUT)
                : UTIL_NEVER;
}

static uint64_t early_deadline(const struct roce_qp *qp)
{
    const struct roce_requester *requester = &qp->requester;
    const struct roce_peer *peer = qp->peer;
    uint64_t wait =
        peer->round_trip ? peer->round_trip + 4 * peer->round_trip_spread : EARLY_WITHOUT_SAMPLE;

    /* With no sign of loss, it serves only a QP that has no timeout or keeps others waiting. */
    if (peer->link->lossless || (!roce_peer_has_shown_loss(peer) && !requester->ack_skipped)) {
        bool holds_others_up =
            !requester->probing && !peer->full_since && !util_list_empty(&peer->requesters.qps);

        if (qp->verbs->attr.timeout && !holds_others_up)
            return UTIL_NEVER;
        wait = MOST_EARLY;
    }
    return requester->resent_time + (UTIL_MAX(wait, LEAST_EARLY) << requester->backoff);
}

/*
 * The timer is moved only to bring it forward: when it fires it looks at the time again. It never
 * sleeps long, since another QP may come to need this one's part of the window.
 */
static void arm(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;
    uint64_t timeout = timeout_deadline(qp);
    uint64_t due =
        timeout > qp->engine->time
            ? UTIL_MIN(timeout, early_deadline(qp))
            : qp->engine->time + UTIL_MAX((qp->engine->time - timeout) / 4, LEAST_RECHECK);
    uint64_t deadline = requester->paused_until ? requester->paused_until
                                                : UTIL_MIN(due, qp->engine->time + MOST_EARLY);

    if (!requester->timer.armed || deadline < requester->timer.deadline)
        engine_timer_set(qp->engine, &requester->timer, deadline);
}

void roce_retry_start(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;

    if (requester->waiting_since || verbs_sq_is_empty(qp->verbs) || !roce_may_send(qp) ||
        !roce_is_reliable(qp))
        return;
    requester->waiting_since = requester->resent_time = engine_now(qp->engine);
    arm(qp);
}

void roce_retry_soon(struct roce_qp *qp)
{
    roce_retry_start(qp);
    arm(qp);
}

void roce_retry_dequeued(struct roce_qp *qp, bool first_try)
{
    struct roce_requester *requester = &qp->requester;

    if (!requester->waiting_since || requester->probing)
        return;
    requester->waiting_since =
        first_try ? qp->engine->time : UTIL_MAX(requester->waiting_since, qp->peer->heard_time);
    requester->resent_time = qp->engine->time;
    arm(qp);
}

static void go_back(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;

    requester->psn = requester->unacked_psn;
    requester->index = verbs_sq_head(qp->verbs);
    requester->rd_atomics = 0;
    requester->timing = false;
    requester->resent_time = qp->engine->time;
    roce_recharge(qp);
}

void roce_retry_after_loss(struct roce_qp *qp)
{
    qp->peer->loss_time = qp->engine->time;
    roce_window_cut(qp->peer, false);
    qp->requester.rewound = true;
    go_back(qp);
    arm(qp);
}

/* The time since `expected` does not count against a late receive if either side lacked a CPU. */
static void extend_grace(struct roce_qp *qp, uint64_t expected)
{
    if (qp->requester.grace_since && (qp->peer->local || qp->peer->cluster_host) &&
        qp->engine->time > expected + DESCHEDULED)
        qp->requester.grace_since =
            UTIL_MIN(qp->requester.grace_since + (qp->engine->time - expected), qp->engine->time);
}

/* Returns how long to wait before the next try, or 0 if there is to be none. */
static uint64_t rnr_wait(struct roce_qp *qp, uint8_t timer_code)
{
    struct roce_requester *requester = &qp->requester;
    struct verbs_qp *verbs = qp->verbs;
    uint64_t asked = verbena_rnr_timer_us(timer_code) * UTIL_US;

    if (verbs->attr.rnr_retry == RNR_RETRY_FOR_EVER) {
        if (!requester->grace_since)
            requester->grace_since = qp->engine->time;
        if (!requester->rnr_naks &&
            qp->engine->time - requester->grace_since >= RNR_WORTH_TELLING) {
            requester->rnr_naks = 1;
            verbs_qp_explain(verbs,
                             "request %llu waits: QP 0x%06x has no receive posted, and rnr_retry 7 "
                             "retries for ever",
                             (unsigned long long)verbs_sq_at(verbs, verbs_sq_head(verbs))->wr_id,
                             verbs->attr.dest_qp_num);
        }
        return asked;
    }
    if (!requester->rnr_naks) {
        requester->starved_naks = 0;
    } else if (qp->peer->local && qp->engine->time > requester->resent_time + DESCHEDULED &&
               requester->starved_naks < MOST_STARVED_NAKS) {
        requester->starved_naks++;
        verbs_count_accommodation(verbs->device, verbs, VERBS_STARVED_RECEIVER);
        return asked;
    }
    if (requester->rnr_naks < verbs->attr.rnr_retry) {
        requester->rnr_naks++;
        return asked;
    }
    if (!requester->grace_since)
        verbs_notice(verbs, verbs_sq_at(verbs, verbs_sq_head(verbs)), NOTICE_PEER_HAS_NO_RECEIVE,
                     "a message found no receive posted at QP 0x%06x, and rnr_retry %u is used up",
                     verbs->attr.dest_qp_num, verbs->attr.rnr_retry);
    if (!verbs_accommodates(verbs->device, VERBS_LATE_RECEIVE))
        return 0;
    if (!requester->grace_since) {
        requester->grace_since = qp->engine->time;
        verbs_accommodate(verbs->device, verbs, VERBS_LATE_RECEIVE,
                          "request %llu found no receive posted at QP 0x%06x, and rnr_retry %u is "
                          "used up: an adapter would fail it now",
                          (unsigned long long)verbs_sq_at(verbs, verbs_sq_head(verbs))->wr_id,
                          verbs->attr.dest_qp_num, verbs->attr.rnr_retry);
    }
    uint64_t waited = qp->engine->time - requester->grace_since;
    return waited < RNR_GRACE ? UTIL_MIN(asked, RNR_GRACE_STEP + waited / 4) : 0;
}

void roce_retry_after_rnr(struct roce_qp *qp, uint8_t timer_code)
{
    struct roce_requester *requester = &qp->requester;
    struct verbs_qp *verbs = qp->verbs;

    qp->peer->heard_time = engine_now(qp->engine);
    verbs->shown->delivery.rnr_time = qp->engine->time;
    verbs->shown->delivery.rnr_index = verbs_sq_head(verbs);
    extend_grace(qp, requester->resent_time);
    uint64_t wait = rnr_wait(qp, timer_code);
    if (!wait) {
        verbs_sq_done(verbs,
                      verbs_send_failed(
                          verbs, verbs_sq_at(verbs, verbs_sq_head(verbs)), IBV_WC_RNR_RETRY_EXC_ERR,
                          "QP 0x%06x at %s had no receive posted, and rnr_retry is %u",
                          verbs->attr.dest_qp_num, util_address_text(&qp->peer->address).text,
                          verbs->attr.rnr_retry));
        return;
    }
    /* The peer is alive. Try with one packet, since all that follows it may be dropped again. */
    requester->timeouts = requester->overflows = requester->backoff = 0;
    requester->answered = true;
    requester->rewound = false;
    requester->probing = true;
    requester->paused_until = qp->engine->time + wait;
    go_back(qp);
    arm(qp);
}

/* The try has run out. Returns whether the next is to begin. */
static bool end_try(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;
    enum roce_silence silence = qp->roce->network->judge_silence
                                    ? qp->roce->network->judge_silence(
                                          qp->peer, requester->waiting_since, timeout_deadline(qp))
                                    : ROCE_UNANSWERED;

    if (silence == ROCE_UNREAD) {
        if (!requester->found_unread)
            verbs_count_accommodation(qp->verbs->device, qp->verbs, VERBS_STOPPED_PEER);
        requester->found_unread = true;
        return false;
    }
    requester->found_unread = false;
    if (UINT64_C(4096) << qp->verbs->attr.timeout < LEAST_TIMEOUT)
        verbs_count_accommodation(qp->verbs->device, qp->verbs, VERBS_SHORT_TIMEOUT);
    if (silence == ROCE_OVERFLOWED && requester->overflows < MOST_OVERFLOWS) {
        requester->overflows++;
    } else if (requester->timeouts++ >= qp->verbs->attr.retry_cnt) {
        roce_give_up(qp, silence);
        return false;
    } else {
        roce_plan_probe(qp, timeout_deadline(qp) - requester->waiting_since);
    }
    return true;
}

static void probe(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;

    VERBS_COUNT(qp->verbs, timeouts, 1);
    qp->verbs->shown->delivery.timeout_time = qp->engine->time;
    qp->verbs->shown->delivery.timeout_psn = requester->unacked_psn;
    /* One timeout may be one lost packet. A second, with the whole peer silent, cuts further. */
    if (qp->peer->link->needs_window && qp->peer->heard_time <= requester->resent_time)
        roce_window_cut(qp->peer, requester->backoff > 1 || requester->timeouts);
    requester->probing = true;
    requester->rewound = false;
    go_back(qp);
}

/* Returns whether the QP has something to send again. */
static bool check_time(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;
    bool in_flight = requester->psn != requester->unacked_psn;

    if (requester->paused_until) {
        if (qp->engine->time < requester->paused_until)
            return false;
        extend_grace(qp, requester->paused_until);
        requester->paused_until = 0;
        requester->waiting_since = requester->resent_time = qp->engine->time;
        return true;
    }
    /* A QP that is only queueing has not timed out while the peer answers others. */
    if (!in_flight && qp->peer->heard_time > requester->waiting_since)
        requester->waiting_since = qp->peer->heard_time;
    if (qp->engine->time >= timeout_deadline(qp)) {
        /* One that the window has held back has not had its try yet. */
        bool tried = in_flight || requester->probing || qp->peer->full_since;

        if (tried && !end_try(qp))
            return false;
        requester->waiting_since = qp->engine->time;
        if (in_flight && !qp->peer->link->lossless)
            qp->peer->loss_time = qp->engine->time;
    } else if (qp->engine->time < early_deadline(qp)) {
        return false;
    } else {
        if (early_deadline(qp) - requester->resent_time < MOST_EARLY)
            requester->backoff++;
        if (!in_flight) {
            requester->resent_time = qp->engine->time;
            return false;
        }
    }
    probe(qp);
    return true;
}

static void on_timer(struct engine_timer *timer)
{
    struct roce_qp *qp = UTIL_CONTAINER(timer, struct roce_qp, requester.timer);

    /* An ACK for an earlier copy can complete everything during a pause. */
    if (verbs_sq_is_empty(qp->verbs))
        qp->requester.waiting_since = qp->requester.paused_until = 0;
    /* In SQD, what is posted but not begun waits for the program, not for the peer. */
    if (qp->verbs->state == IBV_QPS_SQD && verbs_sq_head(qp->verbs) == verbs_sq_started(qp->verbs))
        qp->requester.waiting_since = qp->requester.paused_until = 0;
    if (!qp->requester.waiting_since && !qp->requester.paused_until)
        return;
    if (qp->requester.probe_time && qp->requester.probe_time <= qp->engine->time)
        roce_probe_size(qp);
    if (check_time(qp))
        roce_transmit(qp, true);
    if (roce_may_send(qp) && qp->requester.waiting_since)
        arm(qp);
    if (timer->armed && qp->requester.probe_time && qp->requester.probe_time < timer->deadline)
        engine_timer_set(qp->engine, timer, qp->requester.probe_time);
    roce_peers_resume(qp->roce);
    roce_flush(qp->roce);
}

void roce_retry_init(struct roce_qp *qp)
{
    qp->requester.timer.expired = on_timer;
}
