/* The requester's sending half: turns the send queue into bursts. */
#include "device/roce/protocol/protocol.h"

static const uint8_t whole_operation[] = {
    [IBV_WR_RDMA_WRITE] = VERBENA_OP_WRITE_ONLY,
    [IBV_WR_RDMA_WRITE_WITH_IMM] = VERBENA_OP_WRITE_ONLY_IMM,
    [IBV_WR_SEND] = VERBENA_OP_SEND_ONLY,
    [IBV_WR_SEND_WITH_IMM] = VERBENA_OP_SEND_ONLY_IMM,
    [IBV_WR_SEND_WITH_INV] = VERBENA_OP_SEND_ONLY_INV,
    [IBV_WR_RDMA_READ] = VERBENA_OP_READ_REQUEST,
    [IBV_WR_ATOMIC_CMP_AND_SWP] = VERBENA_OP_COMPARE_SWAP,
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = VERBENA_OP_FETCH_ADD,
    [IBV_WR_ATOMIC_WRITE] = VERBENA_OP_ATOMIC_WRITE,
};

enum {
    WORTH_SPARING_AN_ACK = 16 * 1024
};

/* What became of one attempt to send. */
enum step {
    SENT,
    WAIT,    /* for an answer to this QP */
    BLOCKED, /* by what the QP shares with others */
    FAILED,
};

void roce_requester_reset(struct roce_qp *rq, uint32_t psn)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t index = verbs_sq_tail(rq->qp);

    engine_timer_cancel(TEMPORARY_ENGINE, &requester->timer);
    if (rq->peer)
        rq->peer->in_flight -= requester->charged;
    *requester = (struct roce_requester){
        .psn = psn, .acked = psn, .sent = psn, .index = index, .begun = index};
    roce_retry_init(rq);
}

static enum step fail(struct roce_qp *rq, enum ibv_wc_status status)
{
    rq->requester.failure = status;
    rq->requester.failed_index = rq->requester.index;
    return FAILED;
}

static void start_burst(struct roce_burst *burst, const struct roce_qp *rq,
                        const struct verbs_wqe *wqe)
{
    struct verbena_ib *packet = &burst->packet;

    roce_burst_init(burst, rq, whole_operation[wqe->opcode], rq->requester.psn);
    packet->ack_request = roce_is_reliable(rq);
    packet->address = wqe->remote_addr;
    packet->rkey = wqe->rkey;
    packet->dma_length = wqe->length;
    packet->immediate = packet->invalidate_rkey = wqe->immediate;
    packet->xrc_srq = wqe->srq_number;
    if (rq->service == VERBENA_UD) {
        packet->dest_qp = wqe->ud.qp;
        packet->qkey = wqe->qkey;
        packet->source_qp = rq->qp->ibv.qp_num;
        burst->path = &wqe->ud.path;
    }
}

/* Moves the cursor over a burst, and returns how many of its PSNs had been sent before. */
static uint32_t advance(struct roce_qp *rq, const struct verbs_wqe *wqe, uint32_t psns)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t repeated = UTIL_MIN(requester->sent - requester->psn, psns);

    requester->psn += psns;
    if (repeated < psns)
        requester->sent = requester->psn;
    if (requester->psn - wqe->first_psn == roce_psns(wqe->length, rq->mtu))
        requester->index++;
    if (!roce_is_reliable(rq))
        return 0;
    roce_recharge(rq);
    if (!requester->timing && !repeated && rq->peer->link != COUNTERS_LINK_RING) {
        requester->timing = true;
        requester->timed_psn = requester->psn;
        requester->timed_since = engine_now(TEMPORARY_ENGINE);
    }
    return repeated;
}

static enum step send_fetch(struct roce_qp *rq, const struct verbs_wqe *wqe)
{
    struct roce_requester *requester = &rq->requester;
    struct roce_burst burst;

    /* Probes pass the window, and thousands of QPs may send theirs at once. */
    requester->short_read |= requester->probing && requester->psn == requester->sent;
    uint32_t offset = (requester->psn - wqe->first_psn) * rq->mtu;
    uint32_t length = roce_read_part(rq, wqe, offset), psns = roce_psns(length, rq->mtu);

    /* Adapters keep the depth as a logarithm, so to them too 0 means 1. */
    if (requester->fetches >= UTIL_MAX(rq->qp->attr.max_rd_atomic, 1))
        return WAIT;
    if (roce_room(rq, 0) < 0 || (!requester->probing && !roce_window_allows(rq, psns, false)))
        return BLOCKED;
    start_burst(&burst, rq, wqe);
    burst.packet.address += offset;
    burst.packet.dma_length = length;
    if (wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        burst.packet.compare = wqe->atomic.compare_add;
        burst.packet.swap_add = wqe->atomic.swap;
    } else if (wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        burst.packet.swap_add = wqe->atomic.compare_add;
    }
    roce_emit(rq, &burst);
    requester->fetches++;
    requester->unasked = false;
    if (advance(rq, wqe, psns))
        VERBS_COUNT(rq->qp, retransmitted_packets, 1);
    return SENT;
}

/* How much of `rest` bytes the link and the window take now, or ROCE_NO_ROOM. */
static int32_t admit(struct roce_qp *rq, uint32_t rest)
{
    int32_t length = roce_room(rq, UTIL_MIN(rest, rq->requester.probing ? rq->mtu : ROCE_TURN));

    if (length < 0 || !roce_is_reliable(rq) || rq->requester.probing)
        return length;
    uint32_t psns = roce_window_allows(rq, roce_psns((uint32_t)length, rq->mtu), true);
    return psns ? (int32_t)UTIL_MIN((uint32_t)length, psns * rq->mtu) : ROCE_NO_ROOM;
}

static void count_datagram(const struct roce_burst *burst)
{
    struct counters_set *totals =
        counters_peer(&TEMPORARY_DEVICE->counters, &burst->path->destination);

    totals->tx_packets++;
    totals->tx_bytes += roce_wire_bytes(&burst->packet, 1, &burst->path->destination);
    totals->tx_payload_bytes += burst->packet.payload_length;
}

/* Whether another burst follows at once, so that one ACK serves both: four to a window at least. */
static bool more_follows(const struct roce_qp *rq, uint32_t length, uint32_t rest, uint32_t budget)
{
    const struct roce_requester *requester = &rq->requester;
    const struct roce_peer *peer = rq->peer;

    if (peer->link == COUNTERS_LINK_RING || requester->probing || length < WORTH_SPARING_AN_ACK ||
        ROCE_TURN - budget + length >= peer->window / 4 || roce_peer_is_lossy(peer) ||
        peer->in_flight + length + ROCE_TURN / 4 + rq->mtu > peer->window)
        return false;
    if (length < rest)
        return true;
    if (requester->index + 1 == verbs_sq_tail(rq->qp) || rq->qp->state != IBV_QPS_RTS)
        return false;
    const struct verbs_wqe *next = verbs_sq_at(rq->qp, requester->index + 1);
    return !verbs_wqe_is_local(next) && !verbs_wqe_is_rd_atomic(next) &&
           !(next->flags & IBV_SEND_FENCE);
}

static enum step send_data(struct roce_qp *rq, struct verbs_wqe *wqe, uint32_t *budget)
{
    struct verbs_qp *qp = rq->qp;
    uint32_t offset = (rq->requester.psn - wqe->first_psn) * rq->mtu, rest = wqe->length - offset;
    int32_t admitted = admit(rq, rest);
    uint32_t length = (uint32_t)admitted;
    struct verbs_iov pieces;
    struct roce_burst burst;

    if (UTIL_UNLIKELY(admitted < 0)) {
        if (roce_is_reliable(rq) || !roce_peer_is_stalled(rq->peer))
            return BLOCKED;
        admitted = roce_network->backlog_room ? roce_network->backlog_room(rq->peer) : ROCE_NO_ROOM;
        if (admitted < 0) {
            VERBS_COUNT(qp, send_errors, 1);
            verbs_qp_explain(qp, "dropped a message to %s: the link to it has been full for long",
                             util_address_text(&rq->peer->address).text);
            advance(rq, wqe, roce_psns(rest, rq->mtu));
            return SENT;
        }
        length = UTIL_MIN(rest, (uint32_t)admitted);
    }
    enum ibv_wc_status status = verbs_map_send(qp, wqe, offset, length, &pieces);
    if (UTIL_UNLIKELY(status))
        return fail(rq, status);
    start_burst(&burst, rq, wqe);
    if (length != wqe->length)
        burst.packet.opcode = roce_part_opcode(burst.packet.opcode, offset == 0, length == rest);
    burst.packet.payload_length = length;
    burst.packet.solicited =
        (wqe->flags & IBV_SEND_SOLICITED) && length == rest && wqe->opcode != IBV_WR_RDMA_WRITE;
    burst.data = &pieces;
    if (burst.packet.ack_request) {
        rq->requester.unasked = more_follows(rq, length, rest, *budget);
        burst.packet.ack_request = !rq->requester.unasked;
    }
    if (UTIL_UNLIKELY(!roce_emit(rq, &burst)))
        return fail(rq, verbs_send_memory_gone(qp, wqe));
    if (rq->service == VERBENA_UD)
        count_datagram(&burst);

    uint32_t repeated = advance(rq, wqe, roce_psns(length, rq->mtu));
    if (UTIL_UNLIKELY(repeated))
        VERBS_COUNT(qp, retransmitted_packets, repeated);
    VERBS_COUNT(qp, tx_payload_bytes, length - UTIL_MIN(length, repeated * rq->mtu));
    *budget -= UTIL_MIN(*budget, length);
    return SENT;
}

/* A fence waits for earlier Reads and atomics; on a local request, for everything earlier. */
static bool is_fenced(const struct roce_qp *rq, const struct verbs_wqe *wqe)
{
    const struct roce_requester *requester = &rq->requester;

    if (UTIL_LIKELY(!(wqe->flags & IBV_SEND_FENCE)))
        return false;
    if (requester->index != requester->begun && requester->psn != wqe->first_psn)
        return false;
    return verbs_wqe_is_local(wqe) ? requester->acked != requester->psn : requester->fetches > 0;
}

static enum step step(struct roce_qp *rq, uint32_t *budget)
{
    struct roce_requester *requester = &rq->requester;

    if (UTIL_UNLIKELY(requester->failure && requester->index == requester->failed_index))
        return FAILED;
    struct verbs_wqe *wqe = verbs_sq_next(rq->qp, requester->index);
    if (!wqe || is_fenced(rq, wqe) || (requester->probing && requester->psn != requester->acked))
        return WAIT;
    if (requester->index == requester->begun) {
        enum ibv_wc_status status = verbs_sq_begin(rq->qp, wqe);

        wqe->first_psn = requester->psn;
        requester->begun++;
        if (UTIL_UNLIKELY(status))
            return fail(rq, status);
    }
    if (UTIL_UNLIKELY(verbs_wqe_is_local(wqe))) {
        requester->index++;
        return SENT;
    }
    if (rq->service == VERBENA_UD) {
        roce_set_peer(rq, roce_peer_get(&wqe->ud.path.destination, wqe->ud.qp));
        if (!rq->peer)
            return fail(rq, verbs_send_failed(rq->qp, wqe, IBV_WC_GENERAL_ERR, "out of memory"));
    }
    return verbs_wqe_is_rd_atomic(wqe) ? send_fetch(rq, wqe) : send_data(rq, wqe, budget);
}

UTIL_OUT_OF_LINE UTIL_FLAT enum roce_turn roce_send_requests(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t budget = ROCE_TURN;
    enum step last = SENT;

    while (last == SENT && budget && roce_may_send(rq) && !requester->paused_until) {
        last = step(rq, &budget);
        /* What needs no answer is complete: datagrams, local requests and local failures. */
        if (!roce_is_reliable(rq))
            roce_acknowledge(rq, requester->psn);
        else if (last == FAILED ||
                 (requester->psn == requester->acked && requester->index != verbs_sq_head(rq->qp)))
            roce_acknowledge(rq, requester->acked);
    }
    if (UTIL_UNLIKELY(requester->unasked))
        roce_retry_soon(rq);
    return last == BLOCKED ? ROCE_BLOCKED : budget ? ROCE_DONE : ROCE_YIELDED;
}
