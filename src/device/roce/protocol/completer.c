/* The requester's receiving half: acknowledgements and responses complete the send queue. */
#include <stdio.h>

#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"
#include "device/verbs/notice.h"

/* Notes that everything before `psn` is done with, which resets every count of retries. */
static void make_progress(struct roce_qp *qp, uint32_t psn)
{
    struct roce_requester *requester = &qp->requester;
    uint32_t psns = psn - requester->unacked_psn;

    requester->unacked_psn = psn;
    if (!roce_is_reliable(qp))
        return;
    /* An answer to an earlier copy has overtaken the cursor. */
    if (UTIL_UNLIKELY(roce_before(requester->psn, psn))) {
        requester->psn = psn;
        requester->index = verbs_sq_head(qp->verbs);
        requester->rd_atomics = 0;
    }
    if (requester->timing && !roce_before(psn, requester->timed_psn)) {
        requester->timing = false;
        roce_note_round_trip(qp->peer,
                             qp->engine->time - UTIL_MIN(qp->engine->time, requester->timed_since));
    }
    requester->probing = requester->short_read = requester->rewound = false;
    requester->timeouts = requester->overflows = requester->rnr_naks = requester->backoff = 0;
    requester->answered = true;
    requester->grace_since = 0;
    requester->waiting_since = requester->resent_time = qp->peer->heard_time = qp->engine->time;
    roce_recharge(qp);
    roce_window_grow(qp->peer, psns * qp->mtu);
}

/* Completes the requests that lie before `psn`, and returns the PSN that this came to. */
static uint32_t complete_requests(struct roce_qp *qp, uint32_t psn)
{
    struct roce_requester *requester = &qp->requester;
    struct verbs_qp *verbs = qp->verbs;
    uint32_t reached = requester->unacked_psn;

    while (verbs_sq_head(verbs) != requester->begun) {
        const struct verbs_wqe *wqe = verbs_sq_at(verbs, verbs_sq_head(verbs));
        uint32_t end = wqe->first_psn + roce_wqe_psns(qp, wqe);

        if (UTIL_UNLIKELY(requester->failure && verbs_sq_head(verbs) == requester->failed_index))
            break;
        /* A Read or atomic is completed only by its own responses. */
        if (UTIL_UNLIKELY(verbs_wqe_is_rd_atomic(wqe)) && roce_before(reached, end))
            break;
        if (roce_before(psn, end))
            return psn;
        reached = end;
        if (requester->index == verbs_sq_head(verbs))
            requester->index++;
        verbs_sq_done(verbs, IBV_WC_SUCCESS);
    }
    return reached;
}

bool roce_acknowledge(struct roce_qp *qp, uint32_t psn)
{
    struct roce_requester *requester = &qp->requester;
    uint32_t reached = complete_requests(qp, psn);

    if (reached != requester->unacked_psn)
        make_progress(qp, reached);
    if (UTIL_UNLIKELY(requester->failure && verbs_sq_head(qp->verbs) == requester->failed_index))
        verbs_sq_done(qp->verbs, requester->failure);
    else if (verbs_sq_is_empty(qp->verbs))
        requester->waiting_since = 0;
    return reached == psn;
}

static struct verbs_wqe *oldest(const struct roce_qp *qp)
{
    return verbs_sq_at(qp->verbs, verbs_sq_head(qp->verbs));
}

/* Acknowledges what comes before `psn`. Returns whether that is now the oldest outstanding PSN. */
static bool reach(struct roce_qp *qp, uint32_t psn)
{
    if (roce_acknowledge(qp, psn))
        return roce_may_send(qp);
    /* An implied NAK: the responder is past a Read or atomic whose response we lack. */
    if (roce_may_send(qp) && !qp->requester.rewound) {
        VERBS_COUNT(qp->verbs, out_of_sequence, 1);
        qp->requester.stale_answers++;
        roce_retry_after_loss(qp);
    }
    return false;
}

static void UTIL_COLD fail_remotely(struct roce_qp *qp, uint8_t syndrome)
{
    const struct verbs_wqe *wqe = oldest(qp);
    bool is_send = wqe->opcode == IBV_WR_SEND || wqe->opcode == IBV_WR_SEND_WITH_IMM ||
                   wqe->opcode == IBV_WR_SEND_WITH_INV;
    uint32_t length = wqe->opcode == VERBS_WR_FLUSH ? wqe->flush.length : wqe->length;
    struct util_endpoint_text peer = util_address_text(&qp->peer->address);
    struct verbs_qp *verbs = qp->verbs;
    enum ibv_wc_status status;
    char srq[96] = "";

    if (qp->service == VERBENA_XRC)
        snprintf(srq, sizeof(srq), "SRQ 0x%06x may not be in its XRC domain%s, or ",
                 wqe->srq_number,
                 is_send && wqe->opcode != IBV_WR_SEND_WITH_INV ? "" : " and its process");

#define PEER "QP 0x%06x at %s "
    if (syndrome == VERBENA_NAK_REMOTE_ACCESS && is_send)
        status = verbs_send_failed(verbs, wqe, IBV_WC_REM_ACCESS_ERR,
                                   PEER "refused to invalidate rkey 0x%08x",
                                   verbs->attr.dest_qp_num, peer.text, wqe->immediate);
    else if (syndrome == VERBENA_NAK_REMOTE_ACCESS)
        status = verbs_send_failed(verbs, wqe, IBV_WC_REM_ACCESS_ERR,
                                   PEER "refused %u bytes at 0x%llx with rkey 0x%08x; check the "
                                        "key, the range and the region's access flags there",
                                   verbs->attr.dest_qp_num, peer.text, length,
                                   (unsigned long long)wqe->remote_addr, wqe->rkey);
    else if (syndrome == VERBENA_NAK_INVALID_REQUEST && is_send)
        status = verbs_send_failed(
            verbs, wqe, IBV_WC_REM_INV_REQ_ERR,
            PEER "refused its %u bytes; %sits receive may be smaller, or its path MTU not %u",
            verbs->attr.dest_qp_num, peer.text, length, srq, qp->mtu);
    else if (syndrome == VERBENA_NAK_INVALID_REQUEST)
        status = verbs_send_failed(
            verbs, wqe, IBV_WC_REM_INV_REQ_ERR,
            PEER "refused %u bytes at 0x%llx as invalid; %scheck its qp_access_flags, its "
                 "max_dest_rd_atomic, its path MTU against %u, and that an atomic's address is "
                 "aligned to 8",
            verbs->attr.dest_qp_num, peer.text, length, (unsigned long long)wqe->remote_addr, srq,
            qp->mtu);
    else if (syndrome == VERBENA_NAK_REMOTE_OPERATION)
        status = verbs_send_failed(
            verbs, wqe, IBV_WC_REM_OP_ERR,
            PEER "failed on its own side; check the lkey and the range of its receive",
            verbs->attr.dest_qp_num, peer.text);
    else
        status = verbs_send_failed(verbs, wqe, IBV_WC_BAD_RESP_ERR,
                                   PEER "answered with the unknown syndrome 0x%02x",
                                   verbs->attr.dest_qp_num, peer.text, syndrome);
#undef PEER
    verbs_sq_done(verbs, status);
}

static bool is_fatal(uint8_t syndrome)
{
    return (syndrome & VERBENA_AETH_TYPE_MASK) != VERBENA_AETH_RNR &&
           syndrome != VERBENA_NAK_SEQUENCE;
}

static void UTIL_COLD take_nak(struct roce_qp *qp, uint8_t syndrome, uint32_t psn)
{
    qp->requester.stale_answers++;
    if (!reach(qp, psn) || (qp->requester.paused_until && !is_fatal(syndrome)))
        return;
    if (is_fatal(syndrome))
        fail_remotely(qp, syndrome);
    else if (syndrome != VERBENA_NAK_SEQUENCE)
        roce_retry_after_rnr(qp, syndrome & VERBENA_AETH_VALUE_MASK);
    else if (!qp->requester.rewound)
        roce_retry_after_loss(qp);
}

static void UTIL_COLD count_nak(struct roce_qp *qp, uint8_t syndrome)
{
    if ((syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_RNR)
        VERBS_COUNT(qp->verbs, rnr_naks_received, 1);
    else if (syndrome == VERBENA_NAK_SEQUENCE)
        VERBS_COUNT(qp->verbs, sequence_naks_received, 1);
    else
        VERBS_COUNT(qp->verbs, naks_received, 1);
}

/* Whether a response is the one that the oldest request is waiting for at this offset. */
static bool response_fits(const struct roce_qp *qp, const struct verbs_wqe *wqe,
                          const struct roce_arrival *arrival, uint32_t offset)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    uint32_t rest = roce_read_part(qp, wqe, offset);
    uint32_t length = arrival->packet.payload_length;

    if (opcode->kind == VERBENA_KIND_ATOMIC_ACK)
        return verbs_wqe_is_atomic(wqe) && length == 0;
    return (wqe->opcode == IBV_WR_RDMA_READ || wqe->opcode == VERBS_WR_FLUSH) &&
           roce_length_fits(arrival, qp->mtu) &&
           (opcode->flags & VERBENA_LAST ? length == rest : length < rest);
}

static void take_data(struct roce_qp *qp, const struct roce_arrival *arrival)
{
    struct roce_requester *requester = &qp->requester;
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_wqe *wqe = oldest(qp);
    uint32_t offset = (requester->unacked_psn - wqe->first_psn) * qp->mtu,
             end = requester->unacked_psn + arrival->psns;
    bool atomic = verbs_wqe_is_atomic(wqe);
    uint32_t length = atomic ? 8 : packet->payload_length;
    struct verbs_iov iov;
    enum ibv_wc_status status;

    /* Some responders answer an Atomic Write with an empty Read response. */
    if (wqe->opcode == IBV_WR_ATOMIC_WRITE && length == 0) {
        roce_acknowledge(qp, requester->unacked_psn + 1);
        return;
    }
    if (UTIL_UNLIKELY(!response_fits(qp, wqe, arrival, offset))) {
        if (wqe->opcode == IBV_WR_RDMA_READ && length && !roce_length_fits(arrival, qp->mtu))
            verbs_notice(qp->verbs, wqe, NOTICE_PATH_MISMATCH,
                         "the peer answers in packets of %u bytes, and this QP's path_mtu is %u",
                         length / arrival->psns, qp->mtu);
        status = verbs_send_failed(
            qp->verbs, wqe, IBV_WC_BAD_RESP_ERR,
            "the peer answered with %s of %u bytes at offset %u; its path MTU may not be %u",
            verbena_opcodes[packet->opcode].name, packet->payload_length, offset, qp->mtu);
    } else {
        status = verbs_map_send(qp->verbs, wqe, offset, length, &iov);
    }
    if (!status && !verbs_scatter(&iov, atomic ? (const void *)&(uint64_t){packet->original}
                                               : packet->payload))
        status = verbs_send_memory_gone(qp->verbs, wqe);
    if (UTIL_UNLIKELY(status)) {
        verbs_sq_done(qp->verbs, status);
        return;
    }
    VERBS_COUNT(qp->verbs, rx_payload_bytes, length);
    bool last = verbena_opcodes[packet->opcode].flags & VERBENA_LAST;
    if (last && !roce_before(requester->psn, end))
        requester->rd_atomics--;
    make_progress(qp, end);
    if (last)
        roce_acknowledge(qp, end);
}

/* A response that ends at any other PSN is a duplicate, or answers nothing that was sent. */
static bool is_outstanding(const struct roce_qp *qp, uint32_t end)
{
    return roce_may_send(qp) && roce_before(qp->requester.unacked_psn, end) &&
           !roce_before(qp->requester.next_psn, end);
}

/* An ACK or NAK that concerns no outstanding request still tells which PSN the peer expects. */
static void UTIL_COLD note_stray(struct roce_qp *qp, uint32_t epsn)
{
    struct roce_requester *requester = &qp->requester;

    requester->stale_answers++;
    /* The CM makes the PSNs agree, and before its first request rxe's ACKs have a wrong one. */
    if (requester->answered || qp->by_cm || !roce_may_send(qp) ||
        epsn - requester->unacked_psn <= requester->next_psn - requester->unacked_psn)
        return;
    requester->psn_differs = true;
    requester->peer_epsn = epsn & VERBENA_PSN_MASK;
}

void roce_take_response(struct roce_qp *qp, struct roce_arrival *arrival)
{
    struct roce_requester *requester = &qp->requester;
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    uint8_t syndrome = opcode->headers & VERBENA_AETH ? arrival->packet.syndrome & 0x7f : 0;
    bool is_nak = (syndrome & VERBENA_AETH_TYPE_MASK) != VERBENA_AETH_ACK;
    uint32_t psn = roce_widen(arrival->packet.psn, requester->unacked_psn);

    if (UTIL_UNLIKELY(is_nak)) {
        count_nak(qp, syndrome);
        /* A Read that fails in mid-burst is refused at the burst's start, which may have arrived.
         */
        if (is_fatal(syndrome) && requester->unacked_psn != requester->next_psn &&
            !roce_before(psn, oldest(qp)->first_psn) && roce_before(psn, requester->unacked_psn))
            psn = requester->unacked_psn;
    }
    if (!is_outstanding(qp, psn + arrival->psns)) {
        if (opcode->kind == VERBENA_KIND_ACK)
            note_stray(qp, psn + !is_nak);
        return;
    }
    if (UTIL_UNLIKELY(roce_before(psn, requester->unacked_psn))) {
        if (is_nak || arrival->psns == 1 || !roce_length_fits(arrival, qp->mtu))
            return;
        roce_trim(arrival, requester->unacked_psn - psn, qp->mtu);
        psn = requester->unacked_psn;
    }
    if (UTIL_UNLIKELY(is_nak))
        take_nak(qp, syndrome, psn);
    else if (opcode->kind == VERBENA_KIND_ACK)
        reach(qp, psn + 1);
    else if (psn == requester->unacked_psn || reach(qp, psn))
        take_data(qp, arrival);
}

void UTIL_COLD roce_receive_final_ack(struct roce_device *roce, const struct verbena_route *route,
                                      uint8_t prefix, uint32_t qp_number, uint32_t psn)
{
    struct verbs_qp *verbs = verbs_qp_find(roce->device, qp_number);
    struct roce_qp *qp = verbs && verbs->transport == &roce_transport ? roce_qp(verbs) : NULL;

    if (!qp || !roce_is_reliable(qp) || !roce->device->port_active)
        return;
    uint32_t end = roce_widen(psn & VERBENA_PSN_MASK, qp->requester.unacked_psn) + 1;

    if (is_outstanding(qp, end) && qp->peer->prefix == prefix &&
        (roce_is_by_own_lid(verbs, route) ||
         (util_address_equal(&route->source, &verbs->path.destination) &&
          util_address_equal(&route->destination, &verbs->path.source)))) {
        reach(qp, end);
        roce_transmit(qp, false);
    }
}
