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
    [VERBS_WR_FLUSH] = VERBENA_OP_FLUSH,
    [IBV_WR_ATOMIC_WRITE] = VERBENA_OP_ATOMIC_WRITE,
};

enum {
    LEAST_TO_SKIP_ACK = 16 * 1024
};

/* What became of one attempt to send. */
enum step {
    SENT,    /* and awaits its answer */
    PASSED,  /* it needs no answer: it is unreliable or local */
    WAIT,    /* for an answer to this QP */
    BLOCKED, /* by what the QP shares with others */
    FAILED,
};

void roce_requester_reset(struct roce_qp *qp, uint32_t psn)
{
    struct roce_requester *requester = &qp->requester;
    uint32_t index = verbs_sq_tail(qp->verbs);

    engine_timer_cancel(qp->engine, &requester->timer);
    if (qp->peer)
        qp->peer->in_flight -= requester->charged;
    *requester = (struct roce_requester){
        .psn = psn, .unacked_psn = psn, .next_psn = psn, .index = index, .begun = index};
    roce_retry_init(qp);
}

static enum step fail(struct roce_qp *qp, enum ibv_wc_status status)
{
    qp->requester.failure = status;
    qp->requester.failed_index = qp->requester.index;
    return FAILED;
}

static UTIL_INLINE void start_burst(struct roce_burst *burst, const struct roce_qp *qp,
                                    const struct verbs_wqe *wqe, uint8_t opcode)
{
    struct verbena_ib *packet = &burst->packet;

    roce_burst_init(burst, qp, opcode, qp->requester.psn);
    packet->ack_request = roce_service_is_reliable(opcode);
    packet->address = wqe->remote_addr;
    packet->rkey = wqe->rkey;
    packet->dma_length = wqe->length;
    packet->immediate = packet->invalidate_rkey = wqe->immediate;
    packet->xrc_srq = wqe->srq_number;
    if ((opcode & VERBENA_SERVICE_MASK) == VERBENA_UD) {
        packet->dest_qp = wqe->ud.qp;
        packet->qkey = wqe->qkey;
        packet->source_qp = qp->verbs->ibv.qp_num;
        burst->path = &wqe->ud.path;
    }
}

/*
 * Moves the cursor over a burst, which may be the `last` of its request. Returns how many of its
 * PSNs had been sent before.
 */
static UTIL_INLINE uint32_t advance(struct roce_sender sender, struct roce_qp *qp, uint8_t opcode,
                                    uint32_t psns, bool last)
{
    struct roce_requester *requester = &qp->requester;
    uint32_t repeated = 0;

    if (UTIL_UNLIKELY(requester->psn != requester->next_psn))
        repeated = UTIL_MIN(requester->next_psn - requester->psn, psns);
    requester->psn += psns;
    if (repeated < psns)
        requester->next_psn = requester->psn;
    requester->index += last;
    if (!roce_service_is_reliable(opcode))
        return 0;
    roce_recharge(qp);
    if (!sender.link->lossless && !requester->timing && !repeated) {
        requester->timing = true;
        requester->timed_psn = requester->psn;
        requester->timed_since = engine_now(qp->engine);
    }
    return repeated;
}

static enum step send_rd_atomic(struct roce_sender sender, struct roce_qp *qp,
                                const struct verbs_wqe *wqe, uint8_t opcode)
{
    struct roce_requester *requester = &qp->requester;
    struct roce_burst burst;

    /* Probes pass the window, and thousands of QPs may send theirs at once. */
    requester->short_read |= requester->probing && requester->psn == requester->next_psn;
    uint32_t offset = (requester->psn - wqe->first_psn) * qp->mtu;
    uint32_t length = roce_read_part(qp, wqe, offset), psns = roce_psns(length, qp->mtu);

    /* Adapters keep the depth as a logarithm, so to them too 0 means 1. */
    if (requester->rd_atomics >= UTIL_MAX(qp->verbs->attr.max_rd_atomic, 1))
        return WAIT;
    if (roce_room(sender, qp, 0) < 0 ||
        (!requester->probing && !roce_window_allows(qp, psns, false)))
        return BLOCKED;
    start_burst(&burst, qp, wqe, opcode);
    burst.packet.address += offset;
    burst.packet.dma_length = length;
    if (wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        burst.packet.compare = wqe->atomic.compare_add;
        burst.packet.swap_add = wqe->atomic.swap;
    } else if (wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        burst.packet.swap_add = wqe->atomic.compare_add;
    } else if (wqe->opcode == VERBS_WR_FLUSH) {
        burst.packet.dma_length = wqe->flush.length;
        burst.packet.flush_placement = wqe->flush.placement;
        burst.packet.flush_selectivity = wqe->flush.selectivity;
    }
    roce_emit(sender, qp, &burst);
    requester->rd_atomics++;
    requester->ack_skipped = false;
    if (advance(sender, qp, opcode, psns, offset + length == wqe->length))
        VERBS_COUNT(qp->verbs, retransmitted_packets, 1);
    return SENT;
}

/* How much of `rest` bytes the link and the window take now, or ROCE_NO_ROOM. */
static UTIL_INLINE int32_t admit(struct roce_sender sender, struct roce_qp *qp, uint32_t rest)
{
    int32_t length = roce_room(
        sender, qp,
        rest <= ROCE_MIN_MTU ? rest
                             : UTIL_MIN(rest, qp->requester.probing ? qp->mtu : ROCE_QUANTUM));

    if (length < 0 || !sender.link->needs_window || !roce_is_reliable(qp) || qp->requester.probing)
        return length;
    uint32_t psns = roce_window_allows(qp, roce_psns((uint32_t)length, qp->mtu), true);
    return psns ? (int32_t)UTIL_MIN((uint32_t)length, psns * qp->mtu) : ROCE_NO_ROOM;
}

static void count_datagram(const struct roce_qp *qp, const struct roce_burst *burst)
{
    struct counters_set *totals =
        counters_peer(&qp->verbs->device->counters, qp->engine->index, &burst->path->destination);

    totals->tx_packets++;
    totals->tx_bytes += roce_wire_bytes(&burst->packet, 1, qp->peer->outer_bytes);
    totals->tx_payload_bytes += burst->packet.payload_length;
}

/* Whether another burst follows at once, so that one ACK serves both: four to a window at least. */
static bool more_follows(const struct roce_qp *qp, uint32_t length, uint32_t rest, uint32_t budget)
{
    const struct roce_requester *requester = &qp->requester;
    const struct roce_peer *peer = qp->peer;

    if (requester->probing || ROCE_QUANTUM - budget + length >= peer->window / 4 ||
        roce_peer_has_shown_loss(peer) ||
        peer->in_flight + length + ROCE_QUANTUM / 4 + qp->mtu > peer->window)
        return false;
    if (length < rest)
        return true;
    if (requester->index + 1 == verbs_sq_tail(qp->verbs) || qp->verbs->state != IBV_QPS_RTS)
        return false;
    const struct verbs_wqe *next = verbs_sq_at(qp->verbs, requester->index + 1);
    return !verbs_wqe_is_local(next) && !verbs_wqe_is_rd_atomic(next) &&
           !(next->flags & IBV_SEND_FENCE);
}

/* Sends `length` bytes of a Send or Write from `offset` on, for which there is room. */
static UTIL_INLINE enum step send_burst(struct roce_sender sender, struct roce_qp *qp,
                                        struct verbs_wqe *wqe, uint8_t opcode, uint32_t offset,
                                        uint32_t length, uint32_t rest, uint32_t *budget)
{
    uint32_t psns = roce_psns(length, qp->mtu);
    bool last = length == rest;
    struct verbs_iov iov;
    struct roce_burst burst;
    enum ibv_wc_status status = verbs_map_send(qp->verbs, wqe, offset, length, &iov);

    if (UTIL_UNLIKELY(status))
        return fail(qp, status);
    start_burst(&burst, qp, wqe,
                offset || !last ? roce_part_opcode(opcode, !offset, last) : opcode);
    burst.packet.payload_length = length;
    burst.packet.solicited =
        (wqe->flags & IBV_SEND_SOLICITED) && last && wqe->opcode != IBV_WR_RDMA_WRITE;
    burst.data = &iov;
    burst.is_inline = wqe->flags & IBV_SEND_INLINE;
    if (burst.packet.ack_request) {
        qp->requester.ack_skipped = length >= LEAST_TO_SKIP_ACK && sender.link->needs_window &&
                                    more_follows(qp, length, rest, *budget);
        burst.packet.ack_request = !qp->requester.ack_skipped;
    }
    if (UTIL_UNLIKELY(!roce_emit(sender, qp, &burst)))
        return fail(qp, verbs_send_memory_gone(qp->verbs, wqe));
    if ((opcode & VERBENA_SERVICE_MASK) == VERBENA_UD)
        count_datagram(qp, &burst);

    uint32_t repeated = advance(sender, qp, opcode, psns, last);
    if (UTIL_UNLIKELY(repeated))
        VERBS_COUNT(qp->verbs, retransmitted_packets, repeated);
    VERBS_COUNT(qp->verbs, tx_payload_bytes,
                repeated ? length - UTIL_MIN(length, repeated * qp->mtu) : length);
    *budget -= UTIL_MIN(*budget, length);
    return roce_service_is_reliable(opcode) ? SENT : PASSED;
}

/* The link has no room. A UC or UD message does not wait for long. */
static enum step UTIL_COLD send_to_full_link(struct roce_channel *channel, struct roce_qp *qp,
                                             struct verbs_wqe *wqe, uint8_t opcode, uint32_t offset)
{
    struct roce_sender sender = roce_sender(channel);
    uint32_t rest = wqe->length - offset;

    if (roce_is_reliable(qp) || !roce_peer_is_stalled(qp->peer))
        return BLOCKED;
    int32_t room = sender.link->backlog_room ? sender.link->backlog_room(channel) : ROCE_NO_ROOM;
    if (room >= 0)
        return send_burst(sender, qp, wqe, opcode, offset, UTIL_MIN(rest, (uint32_t)room), rest,
                          &(uint32_t){0});
    VERBS_COUNT(qp->verbs, send_errors, 1);
    verbs_qp_explain(qp->verbs, "dropped a message to %s: the link to it has been full for long",
                     util_address_text(&qp->peer->address).text);
    advance(sender, qp, opcode, roce_psns(rest, qp->mtu), true);
    return PASSED;
}

static UTIL_INLINE enum step send_data(struct roce_sender sender, struct roce_qp *qp,
                                       struct verbs_wqe *wqe, uint8_t opcode, uint32_t offset,
                                       uint32_t rest, uint32_t *budget)
{
    int32_t length = admit(sender, qp, rest);

    if (UTIL_UNLIKELY(length < 0))
        return send_to_full_link(sender.channel, qp, wqe, opcode, offset);
    /* What fits every MTU is admitted whole, which the compiler cannot tell by itself. */
    return send_burst(sender, qp, wqe, opcode, offset,
                      rest <= ROCE_MIN_MTU ? rest : (uint32_t)length, rest, budget);
}

/* A fence waits for earlier Reads and atomics; on a local request, for everything earlier. */
static bool is_fenced(const struct roce_qp *qp, const struct verbs_wqe *wqe)
{
    const struct roce_requester *requester = &qp->requester;

    if (UTIL_LIKELY(!(wqe->flags & IBV_SEND_FENCE)))
        return false;
    if (requester->index != requester->begun && requester->psn != wqe->first_psn)
        return false;
    return verbs_wqe_is_local(wqe) ? requester->unacked_psn != requester->psn
                                   : requester->rd_atomics > 0;
}

/* Gives the request at the cursor its first PSN, and has verbs check it. */
static UTIL_INLINE bool begin(struct roce_qp *qp, struct verbs_wqe *wqe)
{
    enum ibv_wc_status status = verbs_sq_begin(qp->verbs, wqe);

    wqe->first_psn = qp->requester.psn;
    qp->requester.begun++;
    if (UTIL_UNLIKELY(status))
        fail(qp, status);
    return !status;
}

static UTIL_OUT_OF_LINE UTIL_FLAT enum step
send_any(struct roce_channel *channel, struct roce_qp *qp, struct verbs_wqe *wqe, uint32_t *budget)
{
    struct roce_requester *requester = &qp->requester;
    uint8_t opcode = qp->service | whole_operation[wqe->opcode];
    struct roce_sender sender = roce_sender(channel);

    if (requester->index == requester->begun && !begin(qp, wqe))
        return FAILED;
    if (UTIL_UNLIKELY(verbs_wqe_is_local(wqe))) {
        requester->index++;
        return PASSED;
    }
    if (qp->service == VERBENA_UD) {
        roce_set_peer(qp, roce_peer_get(qp->roce, &wqe->ud.path.destination, wqe->ud.qp));
        if (!qp->peer)
            return fail(qp, verbs_send_failed(qp->verbs, wqe, IBV_WC_GENERAL_ERR, "out of memory"));
        sender = roce_choose(qp);
    }
    if (verbs_wqe_is_rd_atomic(wqe))
        return send_rd_atomic(sender, qp, wqe, opcode);
    uint32_t offset = (requester->psn - wqe->first_psn) * qp->mtu;
    return send_data(sender, qp, wqe, opcode, offset, wqe->length - offset, budget);
}

static UTIL_INLINE enum step step(struct roce_sender sender, struct roce_qp *qp, uint32_t *budget)
{
    struct roce_requester *requester = &qp->requester;

    if (UTIL_UNLIKELY(requester->failure && requester->index == requester->failed_index))
        return FAILED;
    struct verbs_wqe *wqe = verbs_sq_next(qp->verbs, requester->index);
    if (!wqe || is_fenced(qp, wqe) ||
        (requester->probing && requester->psn != requester->unacked_psn))
        return WAIT;
    /* These two do what send_any does, with constants that let the compiler leave most of it out.
     */
    uint32_t length = wqe->length;
    if (UTIL_LIKELY(qp->service == VERBENA_RC && requester->index == requester->begun &&
                    length <= ROCE_MIN_MTU)) {
        if (UTIL_LIKELY(wqe->opcode == IBV_WR_SEND))
            return begin(qp, wqe)
                       ? send_data(sender, qp, wqe, VERBENA_RC | whole_operation[IBV_WR_SEND], 0,
                                   length, budget)
                       : FAILED;
        if (wqe->opcode == IBV_WR_RDMA_WRITE)
            return begin(qp, wqe)
                       ? send_data(sender, qp, wqe, VERBENA_RC | whole_operation[IBV_WR_RDMA_WRITE],
                                   0, length, budget)
                       : FAILED;
    }
    return send_any(sender.channel, qp, wqe, budget);
}

static UTIL_OUT_OF_LINE void complete_unanswered(struct roce_qp *qp)
{
    roce_acknowledge(qp, roce_is_reliable(qp) ? qp->requester.unacked_psn : qp->requester.psn);
}

enum roce_progress roce_send_requests(roce_room_op *room, roce_send_op *send,
                                      struct roce_channel *channel, struct roce_qp *qp)
{
    struct roce_sender sender = {room, send, channel->link, channel};
    struct roce_requester *requester = &qp->requester;
    uint32_t budget = ROCE_QUANTUM, tail = verbs_sq_tail(qp->verbs);
    enum step last = SENT;

    while (last <= PASSED && budget && requester->index != tail && roce_may_send(qp) &&
           !requester->paused_until) {
        do
            last = step(sender, qp, &budget);
        while (last == SENT && budget && requester->index != tail);
        if (UTIL_LIKELY(last == SENT))
            break;
        /* What needs no answer is complete: datagrams, local requests and local failures. */
        if (!roce_is_reliable(qp) || last == FAILED ||
            (requester->psn == requester->unacked_psn &&
             requester->index != verbs_sq_head(qp->verbs)))
            complete_unanswered(qp);
    }
    if (UTIL_UNLIKELY(requester->ack_skipped))
        roce_retry_soon(qp);
    return last == BLOCKED ? ROCE_BLOCKED : budget ? ROCE_DONE : ROCE_YIELDED;
}
