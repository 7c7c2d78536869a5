/* The requester's receiving half: acknowledgements and responses complete the send queue. */
#include "device/roce/protocol/protocol.h"

/* Notes that everything before `psn` is done with, which resets every count of retries. */
static void make_progress(struct roce_qp *rq, uint32_t psn)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t psns = psn - requester->acked;

    requester->acked = psn;
    if (!roce_is_reliable(rq))
        return;
    /* An answer to an earlier copy has overtaken the cursor. */
    if (UTIL_UNLIKELY(roce_before(requester->psn, psn))) {
        requester->psn = psn;
        requester->index = verbs_sq_head(rq->qp);
        requester->fetches = 0;
    }
    if (requester->timing && !roce_before(psn, requester->timed_psn)) {
        requester->timing = false;
        roce_note_round_trip(rq->peer, TEMPORARY_ENGINE->time - UTIL_MIN(TEMPORARY_ENGINE->time,
                                                                         requester->timed_since));
    }
    requester->probing = requester->short_read = requester->rewound = false;
    requester->timeouts = requester->overflows = requester->rnr_naks = requester->backoff = 0;
    requester->answered = true;
    requester->grace_since = 0;
    requester->waiting_since = requester->resent_time = rq->peer->heard_time =
        TEMPORARY_ENGINE->time;
    roce_recharge(rq);
    roce_window_grow(rq->peer, psns * rq->mtu);
}

/* Completes the requests that lie before `psn`, and returns the PSN that this came to. */
static uint32_t complete_requests(struct roce_qp *rq, uint32_t psn)
{
    struct roce_requester *requester = &rq->requester;
    struct verbs_qp *qp = rq->qp;
    uint32_t reached = requester->acked;

    while (verbs_sq_head(qp) != requester->begun) {
        const struct verbs_wqe *wqe = verbs_sq_at(qp, verbs_sq_head(qp));
        uint32_t end = wqe->first_psn + roce_wqe_psns(rq, wqe);

        if (UTIL_UNLIKELY(requester->failure && verbs_sq_head(qp) == requester->failed_index))
            break;
        /* Only its own responses take a fetch forward. */
        if (verbs_wqe_is_rd_atomic(wqe) && roce_before(reached, end))
            break;
        if (roce_before(psn, end))
            return psn;
        reached = end;
        if (requester->index == verbs_sq_head(qp))
            requester->index++;
        verbs_sq_done(qp, IBV_WC_SUCCESS);
    }
    return reached;
}

bool roce_acknowledge(struct roce_qp *rq, uint32_t psn)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t reached = complete_requests(rq, psn);

    if (reached != requester->acked)
        make_progress(rq, reached);
    if (UTIL_UNLIKELY(requester->failure && verbs_sq_head(rq->qp) == requester->failed_index))
        verbs_sq_done(rq->qp, requester->failure);
    else if (verbs_sq_is_empty(rq->qp))
        requester->waiting_since = 0;
    return reached == psn;
}

static struct verbs_wqe *oldest(const struct roce_qp *rq)
{
    return verbs_sq_at(rq->qp, verbs_sq_head(rq->qp));
}

/* Acknowledges what comes before `psn`. Returns whether that is now the oldest outstanding PSN. */
static bool reach(struct roce_qp *rq, uint32_t psn)
{
    if (roce_acknowledge(rq, psn))
        return roce_may_send(rq);
    /* An implied NAK: the responder is past a fetch whose response we lack. */
    if (roce_may_send(rq) && !rq->requester.rewound) {
        VERBS_COUNT(rq->qp, out_of_sequence, 1);
        roce_retry_after_loss(rq);
    }
    return false;
}

static void UTIL_COLD fail_remotely(struct roce_qp *rq, uint8_t syndrome)
{
    const struct verbs_wqe *wqe = oldest(rq);
    bool is_send = wqe->opcode == IBV_WR_SEND || wqe->opcode == IBV_WR_SEND_WITH_IMM ||
                   wqe->opcode == IBV_WR_SEND_WITH_INV;
    struct util_endpoint_text peer = util_address_text(&rq->peer->address);
    struct verbs_qp *qp = rq->qp;
    enum ibv_wc_status status;

#define PEER "QP 0x%06x at %s "
    if (syndrome == VERBENA_NAK_REMOTE_ACCESS && is_send)
        status = verbs_send_failed(qp, wqe, IBV_WC_REM_ACCESS_ERR,
                                   PEER "refused to invalidate rkey 0x%08x", qp->attr.dest_qp_num,
                                   peer.text, wqe->immediate);
    else if (syndrome == VERBENA_NAK_REMOTE_ACCESS)
        status = verbs_send_failed(qp, wqe, IBV_WC_REM_ACCESS_ERR,
                                   PEER "refused %u bytes at 0x%llx with rkey 0x%08x; check the "
                                        "key, the range and the region's access flags there",
                                   qp->attr.dest_qp_num, peer.text, wqe->length,
                                   (unsigned long long)wqe->remote_addr, wqe->rkey);
    else if (syndrome == VERBENA_NAK_INVALID_REQUEST && is_send)
        status = verbs_send_failed(
            qp, wqe, IBV_WC_REM_INV_REQ_ERR,
            PEER "refused its %u bytes; its receive may be smaller, or its path MTU not %u",
            qp->attr.dest_qp_num, peer.text, wqe->length, rq->mtu);
    else if (syndrome == VERBENA_NAK_INVALID_REQUEST)
        status = verbs_send_failed(
            qp, wqe, IBV_WC_REM_INV_REQ_ERR,
            PEER "refused %u bytes at 0x%llx as invalid; check its qp_access_flags, its "
                 "max_dest_rd_atomic, its path MTU against %u, and that an atomic's address is "
                 "aligned to 8",
            qp->attr.dest_qp_num, peer.text, wqe->length, (unsigned long long)wqe->remote_addr,
            rq->mtu);
    else if (syndrome == VERBENA_NAK_REMOTE_OPERATION)
        status = verbs_send_failed(
            qp, wqe, IBV_WC_REM_OP_ERR,
            PEER "failed on its own side; check the lkey and the range of its receive",
            qp->attr.dest_qp_num, peer.text);
    else
        status = verbs_send_failed(qp, wqe, IBV_WC_BAD_RESP_ERR,
                                   PEER "answered with the unknown syndrome 0x%02x",
                                   qp->attr.dest_qp_num, peer.text, syndrome);
#undef PEER
    verbs_sq_done(qp, status);
}

static bool is_fatal(uint8_t syndrome)
{
    return (syndrome & VERBENA_AETH_TYPE_MASK) != VERBENA_AETH_RNR &&
           syndrome != VERBENA_NAK_SEQUENCE;
}

static void UTIL_COLD take_nak(struct roce_qp *rq, uint8_t syndrome, uint32_t psn)
{
    if (!reach(rq, psn) || (rq->requester.paused_until && !is_fatal(syndrome)))
        return;
    if (is_fatal(syndrome))
        fail_remotely(rq, syndrome);
    else if (syndrome != VERBENA_NAK_SEQUENCE)
        roce_retry_after_rnr(rq, syndrome & VERBENA_AETH_VALUE_MASK);
    else if (!rq->requester.rewound)
        roce_retry_after_loss(rq);
}

static void count_nak(struct roce_qp *rq, uint8_t syndrome)
{
    if ((syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_RNR)
        VERBS_COUNT(rq->qp, rnr_naks_received, 1);
    else if (syndrome == VERBENA_NAK_SEQUENCE)
        VERBS_COUNT(rq->qp, sequence_naks_received, 1);
    else
        VERBS_COUNT(rq->qp, naks_received, 1);
}

/* Whether a response is the one that the oldest request is waiting for at this offset. */
static bool response_fits(const struct roce_qp *rq, const struct verbs_wqe *wqe,
                          const struct roce_arrival *arrival, uint32_t offset)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    uint32_t rest = roce_read_part(rq, wqe, offset);
    uint32_t length = arrival->packet.payload_length;

    if (opcode->kind == VERBENA_KIND_ATOMIC_ACK)
        return verbs_wqe_is_atomic(wqe) && length == 0;
    return wqe->opcode == IBV_WR_RDMA_READ && roce_length_fits(arrival, rq->mtu) &&
           (opcode->flags & VERBENA_LAST ? length == rest : length < rest);
}

static void take_data(struct roce_qp *rq, const struct roce_arrival *arrival)
{
    struct roce_requester *requester = &rq->requester;
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_wqe *wqe = oldest(rq);
    uint32_t offset = (requester->acked - wqe->first_psn) * rq->mtu,
             end = requester->acked + arrival->psns;
    bool atomic = verbs_wqe_is_atomic(wqe);
    uint32_t length = atomic ? 8 : packet->payload_length;
    struct verbs_iov pieces;
    enum ibv_wc_status status;

    /* Some responders answer an Atomic Write with an empty Read response. */
    if (wqe->opcode == IBV_WR_ATOMIC_WRITE && length == 0) {
        roce_acknowledge(rq, requester->acked + 1);
        return;
    }
    if (UTIL_UNLIKELY(!response_fits(rq, wqe, arrival, offset)))
        status = verbs_send_failed(
            rq->qp, wqe, IBV_WC_BAD_RESP_ERR,
            "the peer answered with %s of %u bytes at offset %u; its path MTU may not be %u",
            verbena_opcodes[packet->opcode].name, packet->payload_length, offset, rq->mtu);
    else
        status = verbs_map_send(rq->qp, wqe, offset, length, &pieces);
    if (!status &&
        !verbs_scatter(&pieces, atomic ? (const void *)&packet->original : packet->payload))
        status = verbs_send_memory_gone(rq->qp, wqe);
    if (UTIL_UNLIKELY(status)) {
        verbs_sq_done(rq->qp, status);
        return;
    }
    VERBS_COUNT(rq->qp, rx_payload_bytes, length);
    bool last = verbena_opcodes[packet->opcode].flags & VERBENA_LAST;
    if (last && !roce_before(requester->psn, end))
        requester->fetches--;
    make_progress(rq, end);
    if (last)
        roce_acknowledge(rq, end);
}

/* A response that ends at any other PSN is stale, or a ghost. */
static bool is_outstanding(const struct roce_qp *rq, uint32_t end)
{
    return roce_may_send(rq) && roce_before(rq->requester.acked, end) &&
           !roce_before(rq->requester.sent, end);
}

/* An ACK or NAK that concerns no outstanding request still tells which PSN the peer expects. */
static void UTIL_COLD note_stray(struct roce_qp *rq, uint32_t epsn)
{
    struct roce_requester *requester = &rq->requester;

    if (requester->answered || !roce_may_send(rq) ||
        epsn - requester->acked <= requester->sent - requester->acked)
        return;
    requester->psn_differs = true;
    requester->peer_epsn = epsn & VERBENA_PSN_MASK;
}

void roce_take_ack(struct roce_qp *rq, uint32_t psn)
{
    uint32_t end = roce_widen(psn, rq->requester.acked) + 1;

    if (is_outstanding(rq, end))
        reach(rq, end);
    else
        note_stray(rq, end);
}

void roce_take_response(struct roce_qp *rq, struct roce_arrival *arrival)
{
    struct roce_requester *requester = &rq->requester;
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    uint8_t syndrome = opcode->headers & VERBENA_AETH ? arrival->packet.syndrome & 0x7f : 0;
    bool is_nak = (syndrome & VERBENA_AETH_TYPE_MASK) != VERBENA_AETH_ACK;
    uint32_t psn = roce_widen(arrival->packet.psn, requester->acked);

    if (UTIL_UNLIKELY(is_nak)) {
        count_nak(rq, syndrome);
        /* A Read that fails in mid-burst is refused at the burst's start, which may have arrived.
         */
        if (is_fatal(syndrome) && requester->acked != requester->sent &&
            !roce_before(psn, oldest(rq)->first_psn) && roce_before(psn, requester->acked))
            psn = requester->acked;
    }
    if (!is_outstanding(rq, psn + arrival->psns)) {
        if (opcode->kind == VERBENA_KIND_ACK)
            note_stray(rq, psn + !is_nak);
        return;
    }
    if (UTIL_UNLIKELY(roce_before(psn, requester->acked))) {
        if (is_nak || !roce_length_fits(arrival, rq->mtu))
            return;
        roce_trim(arrival, requester->acked - psn, rq->mtu);
        psn = requester->acked;
    }
    if (UTIL_UNLIKELY(is_nak))
        take_nak(rq, syndrome, psn);
    else if (opcode->kind == VERBENA_KIND_ACK)
        reach(rq, psn + 1);
    else if (psn == requester->acked || reach(rq, psn))
        take_data(rq, arrival);
}
