/* The responder of connected QPs: checks each request, in the specification's order, and runs it.
 */
#include "device/roce/protocol/protocol.h"
#include "device/verbs/forward.h"
#include "device/verbs/notice.h"

enum {
    TRIES_THAT_SHOW_A_START = 4 /* a NAK and a duplicate can each bring a later packet again */
};

/* How a request ended. */
enum outcome {
    EXECUTED,
    NOT_READY, /* no receive is posted */
    WAITING,   /* see stall.c */
    REFUSED,   /* and dealt with */
};

/* Sends a NAK that ends the connection. The caller fails the QP. */
static void send_fatal_nak(struct roce_qp *qp, uint8_t syndrome, uint32_t psn)
{
    struct roce_responder *responder = &qp->responder;

    if (!roce_is_reliable(qp))
        return;
    responder->epsn = psn;
    responder->syndrome = syndrome;
    responder->owes_ack = false;
    responder->first_pending = responder->resource_count;
    roce_send_ack(qp);
}

static bool is_invalid_request(enum verbs_refusal refusal)
{
    return refusal == VERBS_QP_LACKS_RIGHT || refusal == VERBS_MISALIGNED;
}

static void count_refusal(struct roce_qp *qp, bool invalid)
{
    if (invalid)
        VERBS_COUNT(qp->verbs, invalid_requests, 1);
    else
        VERBS_COUNT(qp->verbs, remote_access_errors, 1);
}

static void fail_with_nak(struct roce_qp *qp, bool invalid, uint32_t psn)
{
    count_refusal(qp, invalid);
    send_fatal_nak(qp, invalid ? VERBENA_NAK_INVALID_REQUEST : VERBENA_NAK_REMOTE_ACCESS, psn);
    verbs_qp_fail(qp->verbs, invalid ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_ACCESS_ERR);
}

void roce_refuse(struct roce_qp *qp, enum verbs_refusal refusal, uint32_t psn)
{
    fail_with_nak(qp, is_invalid_request(refusal), psn);
}

void roce_owe_nak(struct roce_qp *qp, uint8_t syndrome)
{
    qp->responder.syndrome = syndrome;
    qp->responder.owes_ack = true;
    qp->responder.nak_sent = true;
}

/*
 * Earlier Reads must be answered before a fatal NAK. If they cannot be yet, the request is treated
 * as lost, and is refused when it comes again.
 */
static bool must_answer_reads_first(struct roce_qp *qp)
{
    if (roce_responses_pending(qp))
        roce_send_responses(qp);
    if (roce_responses_pending(qp))
        roce_owe_nak(qp, VERBENA_NAK_SEQUENCE);
    return roce_responses_pending(qp) || qp->verbs->state == IBV_QPS_ERR;
}

/* UC drops the rest of a bad message, and carries on. */
static enum outcome UTIL_COLD refuse(struct roce_qp *qp, bool invalid)
{
    if (!roce_is_reliable(qp))
        count_refusal(qp, invalid);
    else if (!must_answer_reads_first(qp))
        fail_with_nak(qp, invalid, qp->responder.epsn);
    return REFUSED;
}

static enum outcome UTIL_COLD fail_receive(struct roce_qp *qp, enum ibv_wc_status status)
{
    uint8_t syndrome = status == IBV_WC_LOC_LEN_ERR      ? VERBENA_NAK_INVALID_REQUEST
                       : status == IBV_WC_LOC_ACCESS_ERR ? VERBENA_NAK_REMOTE_ACCESS
                                                         : VERBENA_NAK_REMOTE_OPERATION;

    if (must_answer_reads_first(qp))
        return REFUSED;
    if (syndrome != VERBENA_NAK_REMOTE_OPERATION)
        count_refusal(qp, syndrome == VERBENA_NAK_INVALID_REQUEST);
    send_fatal_nak(qp, syndrome, qp->responder.epsn);
    verbs_rq_fail(qp->verbs, status);
    return REFUSED;
}

static UTIL_INLINE struct verbs_arrival describe(const struct roce_qp *qp,
                                                 const struct verbena_ib *packet,
                                                 enum ibv_wc_opcode opcode, uint32_t length)
{
    unsigned headers = verbena_opcodes[packet->opcode].headers;
    struct verbs_arrival arrival = {.opcode = opcode,
                                    .length = length,
                                    .source_qp = qp->verbs->attr.dest_qp_num,
                                    .solicited = packet->solicited};

    if (headers & VERBENA_IMMDT) {
        arrival.flags = IBV_WC_WITH_IMM;
        arrival.immediate = packet->immediate;
    } else if (headers & VERBENA_IETH) {
        arrival.flags = IBV_WC_WITH_INV;
        arrival.immediate = packet->invalidate_rkey;
    }
    return arrival;
}

static void complete_receive(struct roce_qp *qp, const struct verbena_ib *packet,
                             enum ibv_wc_opcode opcode, uint32_t length)
{
    struct verbs_arrival arrival = describe(qp, packet, opcode, length);

    verbs_rq_done(qp->verbs, &arrival);
}

/* A Send for another process's XRC SRQ. Its last packet is accepted once it has been received. */
static UTIL_OUT_OF_LINE enum outcome forward_send(struct roce_qp *qp, struct roce_arrival arrival)
{
    const struct verbena_ib *packet = &arrival.packet;
    unsigned flags = verbena_opcodes[packet->opcode].flags;

    if (flags & VERBENA_FIRST)
        qp->responder.offset = 0;
    uint32_t offset = qp->responder.offset, length = packet->payload_length;
    struct verbs_arrival whole = describe(qp, packet, IBV_WC_RECV, offset + length);

    switch (verbs_forward(qp->verbs, packet->xrc_srq, offset, packet->payload, length,
                          flags & VERBENA_LAST ? &whole : NULL)) {
    case VERBS_FORWARD_TAKEN:
        return EXECUTED;
    case VERBS_FORWARD_NOT_READY:
        return NOT_READY;
    case VERBS_FORWARD_NO_SRQ:
    case VERBS_FORWARD_TOO_LONG:
        return refuse(qp, true);
    case VERBS_FORWARD_PENDING:
        if (roce_stall_begin(qp, arrival))
            return WAITING;
        verbs_forward_cancel(qp->verbs);
        break;
    case VERBS_FORWARD_FAILED:
        break;
    }
    if (!must_answer_reads_first(qp)) {
        send_fatal_nak(qp, VERBENA_NAK_REMOTE_OPERATION, qp->responder.epsn);
        verbs_qp_fail(qp->verbs, IBV_EVENT_QP_FATAL);
    }
    return REFUSED;
}

static enum outcome execute_send(struct roce_qp *qp, const struct verbena_ib *packet,
                                 const struct verbena_opcode *opcode)
{
    struct verbs_qp *verbs = qp->verbs;
    uint32_t offset = qp->responder.offset, length = packet->payload_length;
    struct verbs_iov iov;

    if (UTIL_UNLIKELY(!verbs->recv && !(opcode->flags & VERBENA_FIRST))) /* its XRC SRQ has gone */
        return refuse(qp, true);
    if (UTIL_UNLIKELY(!verbs_rq_claim(verbs)))
        return NOT_READY;

    enum ibv_wc_status status =
        verbs_map_recv(verbs, offset, length, opcode->flags & VERBENA_LAST, &iov);
    if (UTIL_UNLIKELY(status))
        return fail_receive(qp, status);
    if (UTIL_UNLIKELY(opcode->headers & VERBENA_IETH) &&
        verbs_remote_invalidate(verbs, packet->invalidate_rkey))
        return refuse(qp, false);
    if (UTIL_UNLIKELY(!verbs_scatter(&iov, packet->payload)))
        return fail_receive(qp, verbs_recv_memory_gone(verbs));
    if (opcode->flags & VERBENA_LAST)
        complete_receive(qp, packet, IBV_WC_RECV, offset + length);
    return EXECUTED;
}

/* Only a Write's last packet has the immediate data, so a refusal before it uses no receive. */
static enum outcome UTIL_COLD refuse_write(struct roce_qp *qp, bool uses_receive,
                                           enum verbs_refusal refusal)
{

    if (!uses_receive || !roce_is_reliable(qp) || is_invalid_request(refusal))
        return refuse(qp, is_invalid_request(refusal));
    return fail_receive(qp, verbs_recv_failed(qp->verbs, IBV_WC_LOC_ACCESS_ERR,
                                              "the peer's Write with immediate data was refused"));
}

static enum outcome execute_write(struct roce_qp *qp, const struct verbena_ib *packet,
                                  const struct verbena_opcode *opcode)
{
    struct roce_responder *responder = &qp->responder;
    bool first = opcode->flags & VERBENA_FIRST, last = opcode->flags & VERBENA_LAST;
    bool immediate = opcode->headers & VERBENA_IMMDT;
    enum verbs_refusal refusal = VERBS_ALLOWED;
    void *memory;

    if (first) {
        responder->rkey = packet->rkey;
        responder->address = packet->address;
        responder->length = packet->dma_length;
    }
    uint32_t rest = responder->length - responder->offset;
    if (UTIL_UNLIKELY((last ? packet->payload_length != rest : packet->payload_length >= rest) ||
                      responder->length > VERBS_MAX_MESSAGE)) {
        verbs_qp_explain(qp->verbs,
                         "refused the peer's RDMA Write: it announced %u bytes, and has %u%s",
                         responder->length, responder->offset + packet->payload_length,
                         last ? "" : " with more to come");
        return refuse(qp, true);
    }
    /* The whole range is checked before its first byte is written. */
    if (first && !last)
        refusal = verbs_map_remote(qp->verbs, responder->rkey, responder->address,
                                   responder->length, IBV_ACCESS_REMOTE_WRITE, &memory);
    if (!refusal && immediate && !verbs_rq_claim(qp->verbs))
        return NOT_READY;
    if (!refusal)
        refusal =
            verbs_remote_write(qp->verbs, responder->rkey, responder->address + responder->offset,
                               packet->payload, packet->payload_length);
    if (UTIL_UNLIKELY(refusal))
        return refuse_write(qp, immediate && packet->payload_length <= qp->mtu, refusal);
    if (immediate)
        complete_receive(qp, packet, IBV_WC_RECV_RDMA_WITH_IMM, responder->length);
    else if (last)
        engine_note_write(qp->engine, verbs_cq_has_entries(qp->verbs->ibv.send_cq));
    return EXECUTED;
}

static enum outcome execute_atomic_write(struct roce_qp *qp, const struct verbena_ib *packet,
                                         const struct verbena_opcode *opcode)
{
    if (!verbs_serves(qp->verbs, PROFILE_ATOMIC_WRITE))
        return refuse(qp, true);
    if (packet->dma_length == 8 && packet->address % 8 == 0)
        return execute_write(qp, packet, opcode); /* which stores its last 8 bytes at once */
    verbs_qp_explain(qp->verbs,
                     "refused the peer's Atomic Write: %u bytes at 0x%llx are not one aligned word",
                     packet->dma_length, (unsigned long long)packet->address);
    return refuse(qp, true);
}

static enum verbs_refusal run_rd_atomic(struct roce_qp *qp, const struct verbena_ib *packet,
                                        enum verbena_kind kind, uint64_t *value)
{
    struct verbs_atomic atomic = {.compare_swap = kind == VERBENA_KIND_COMPARE_SWAP,
                                  .swap_add = packet->swap_add,
                                  .compare = packet->compare};
    void *memory;

    *value = packet->address;
    if (kind == VERBENA_KIND_READ)
        return verbs_map_remote(qp->verbs, packet->rkey, packet->address, packet->dma_length,
                                IBV_ACCESS_REMOTE_READ, &memory);
    if (kind == VERBENA_KIND_FLUSH)
        return verbs_remote_flush(qp->verbs, packet->rkey, packet->address, packet->dma_length,
                                  packet->flush_placement, packet->flush_selectivity);
    engine_note_write(qp->engine, false);
    return verbs_remote_atomic(qp->verbs, packet->rkey, packet->address, &atomic, value);
}

static bool UTIL_COLD forgive_depth(struct roce_qp *qp)
{
    return verbs_accommodate(qp->verbs->device, qp->verbs, VERBS_READ_DEPTH,
                             "the peer has more Reads and atomics under way than this QP's "
                             "max_dest_rd_atomic of %u, so its max_rd_atomic is too large",
                             qp->verbs->attr.max_dest_rd_atomic);
}

/* A Read takes a PSN for each packet of its response. */
static enum outcome execute_rd_atomic(struct roce_qp *qp, struct roce_arrival *arrival,
                                      enum verbena_kind kind)
{
    struct roce_responder *responder = &qp->responder;
    const struct verbena_ib *packet = &arrival->packet;
    uint32_t length = kind == VERBENA_KIND_READ   ? packet->dma_length
                      : roce_kind_is_atomic(kind) ? 8
                                                  : 0;
    uint64_t value;

    if (length > VERBS_MAX_MESSAGE) {
        verbs_qp_explain(qp->verbs,
                         "refused the peer's RDMA Read: %u bytes are more than a message can be",
                         length);
        return refuse(qp, true);
    }
    if (!qp->verbs->attr.max_dest_rd_atomic) {
        verbs_qp_explain(qp->verbs, "refused the peer's Read or atomic: max_dest_rd_atomic is 0");
        verbs_notice(qp->verbs, NULL, NOTICE_READ_DEPTH,
                     "the peer sent a Read or atomic, and this QP's max_dest_rd_atomic is 0");
        return refuse(qp, true);
    }
    if (UTIL_UNLIKELY(roce_exceeds_depth(qp, packet)) && !forgive_depth(qp))
        return refuse(qp, true);
    bool continues = roce_continues_read(qp, packet);
    struct roce_resource *resource = roce_resource_take(qp);

    /* The parts of one long Read can fill every slot, so this one is asked for again afterwards. */
    if (!resource) {
        if (qp->verbs->state != IBV_QPS_ERR)
            roce_owe_nak(qp, VERBENA_NAK_SEQUENCE);
        return REFUSED;
    }
    enum verbs_refusal refusal = run_rd_atomic(qp, packet, kind, &value);
    if (UTIL_UNLIKELY(refusal))
        return refuse(qp, is_invalid_request(refusal));
    arrival->psns = roce_psns(length, qp->mtu);
    *resource = (struct roce_resource){.first_psn = responder->epsn,
                                       .psns = arrival->psns,
                                       .from_psn = responder->epsn,
                                       .next_psn = responder->epsn,
                                       .rkey = packet->rkey,
                                       .length = length,
                                       .msn = responder->msn + 1,
                                       .srq_number = packet->xrc_srq,
                                       .value = value,
                                       .atomic = roce_kind_is_atomic(kind),
                                       .pending = true,
                                       .continues = continues};
    responder->resource_count++;
    VERBS_COUNT(qp->verbs, tx_payload_bytes, length);
    return EXECUTED;
}

static bool is_rd_atomic(enum verbena_kind kind)
{
    return kind == VERBENA_KIND_READ || kind == VERBENA_KIND_FLUSH || roce_kind_is_atomic(kind);
}

static enum outcome execute(struct roce_qp *qp, struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    const struct verbena_opcode *opcode = &verbena_opcodes[packet->opcode];
    bool first = opcode->flags & VERBENA_FIRST;

    if (UTIL_UNLIKELY(!opcode->name || opcode->kind == VERBENA_KIND_RESYNC)) {
        verbs_qp_explain(qp->verbs, "refused the peer's request: opcode 0x%02x is not supported",
                         packet->opcode);
        return refuse(qp, true);
    }
    if (UTIL_UNLIKELY(qp->responder.message != (first ? VERBENA_KIND_NONE : opcode->kind))) {
        verbs_qp_explain(qp->verbs, "refused the peer's %s: it comes %s", opcode->name,
                         first ? "in the middle of another message"
                               : "without the start of its message");
        return refuse(qp, true);
    }
    if (UTIL_UNLIKELY(!roce_length_fits(arrival, qp->mtu))) {
        verbs_qp_explain(
            qp->verbs,
            "refused the peer's %s: %u bytes in %u packets do not fit this QP's path MTU of %u",
            opcode->name, packet->payload_length, arrival->psns, qp->mtu);
        verbs_notice(qp->verbs, NULL, NOTICE_PATH_MISMATCH,
                     "the peer sends packets of %u bytes, and this QP's path_mtu is %u",
                     packet->payload_length / arrival->psns, qp->mtu);
        return refuse(qp, true);
    }
    /* A request may overtake an unfenced Read, but few devices let it, so few programs fence. */
    if (UTIL_UNLIKELY(roce_responses_pending(qp)) && opcode->kind != VERBENA_KIND_READ &&
        !(is_rd_atomic(opcode->kind) && roce_last_resource_is_atomic(qp))) {
        roce_send_responses(qp);
        if (qp->verbs->state == IBV_QPS_ERR)
            return REFUSED;
    }
    if (opcode->service == VERBENA_XRC) {
        if (opcode->kind == VERBENA_KIND_SEND && !(opcode->headers & VERBENA_IETH) &&
            verbs_xrc_is_foreign(qp->verbs, packet->xrc_srq))
            return forward_send(qp, *arrival);
        if (!verbs_xrc_select(qp->verbs, packet->xrc_srq))
            return refuse(qp, true);
    }
    if (first)
        qp->responder.offset = 0;
    switch (opcode->kind) {
    case VERBENA_KIND_SEND:
        return execute_send(qp, packet, opcode);
    case VERBENA_KIND_WRITE:
        return execute_write(qp, packet, opcode);
    case VERBENA_KIND_ATOMIC_WRITE:
        return execute_atomic_write(qp, packet, opcode);
    default:
        return execute_rd_atomic(qp, arrival, opcode->kind);
    }
}

/* Moves on past a request that has been executed. */
static void accept_request(struct roce_qp *qp, const struct roce_arrival *arrival)
{
    struct roce_responder *responder = &qp->responder;
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    bool last = opcode->flags & VERBENA_LAST;

    VERBS_COUNT(qp->verbs, rx_payload_bytes, arrival->packet.payload_length);
    responder->epsn += arrival->psns;
    responder->offset += arrival->packet.payload_length;
    responder->message = last ? VERBENA_KIND_NONE : opcode->kind;
    if (!roce_service_is_reliable(arrival->packet.opcode))
        return;
    responder->msn += last;
    responder->syndrome = ROCE_PLAIN_ACK;
    responder->nak_sent = false;
    responder->has_heard = responder->answering = true;
    responder->unacked_messages += last ? 1 : 2; /* only an ACK for one whole message is delayed */
    /* A response acknowledges all that came before it. */
    if (is_rd_atomic(opcode->kind))
        responder->owes_ack = false;
    else if (arrival->packet.ack_request ||
             (last && (opcode->flags & VERBENA_FIRST) && arrival->psns == 1))
        responder->owes_ack = true;
}

/* After a reset, what comes may still belong to the connection before. */
static void notice_first_psn(struct roce_qp *qp, uint32_t psn)
{
    if (!qp->verbs->was_reset)
        verbs_notice(qp->verbs, NULL, NOTICE_PATH_MISMATCH,
                     "the peer's first PSN is %u, and this QP's rq_psn is %u",
                     psn & VERBENA_PSN_MASK, qp->responder.epsn & VERBENA_PSN_MASK);
}

/*
 * The first request to arrive lies beyond rq_psn. Those before it may merely have been lost, but
 * then the peer's retries go back to them.
 */
static void note_gap_at_start(struct roce_qp *qp, uint32_t psn)
{
    struct roce_responder *responder = &qp->responder;

    if (!responder->gap_tries || roce_before(psn, responder->gap_psn)) {
        responder->gap_tries = 1;
        responder->gap_psn = psn;
        responder->gap_time = qp->engine->time;
    } else if (psn == responder->gap_psn && responder->gap_tries < TRIES_THAT_SHOW_A_START &&
               qp->engine->time - responder->gap_time >= UTIL_MS) {
        responder->gap_time = qp->engine->time;
        if (++responder->gap_tries < TRIES_THAT_SHOW_A_START)
            return;
        /* Where packets get lost, so may the first in every try. */
        if (qp->peer->link && qp->peer->link->lossless)
            notice_first_psn(qp, psn);
        verbs_qp_explain(qp->verbs, "the peer's first PSN is %u in %d tries, and rq_psn is %u",
                         psn & VERBENA_PSN_MASK, TRIES_THAT_SHOW_A_START,
                         responder->epsn & VERBENA_PSN_MASK);
    }
}

static void UTIL_COLD take_out_of_sequence(struct roce_qp *qp, uint32_t psn, uint32_t psns)
{
    struct roce_responder *responder = &qp->responder;

    /* What follows a request that got an RNR NAK is no sign of loss. */
    if (responder->nak_sent && responder->syndrome != VERBENA_NAK_SEQUENCE)
        return;
    VERBS_COUNT(qp->verbs, out_of_sequence, psns);
    if (!responder->has_heard)
        note_gap_at_start(qp, psn);
    qp->peer->loss_time = qp->engine->time;
    if (!responder->nak_sent)
        roce_owe_nak(qp, VERBENA_NAK_SEQUENCE);
}

/*
 * `psns` PSNs have come again. If `more`, the rest of their burst is new, and is answered instead.
 * A `probe` is the peer's test of the path: see silence.c.
 */
static void UTIL_COLD take_duplicate(struct roce_qp *qp, enum verbena_kind kind, uint32_t psn,
                                     uint32_t psns, bool more, bool probe)
{
    struct roce_responder *responder = &qp->responder;

    VERBS_COUNT(qp->verbs, duplicates, psns);
    /* Our answer may have been lost. */
    qp->peer->loss_time = qp->engine->time;
    if (!probe)
        verbs_publish_drop(qp->verbs, SNAPSHOT_DROP_DUPLICATE);
    if (!probe && !responder->has_heard) {
        notice_first_psn(qp, psn);
        verbs_qp_explain(qp->verbs,
                         "the peer's first PSN is %u and rq_psn is %u, so its requests count as "
                         "duplicates and are not run",
                         psn & VERBENA_PSN_MASK, responder->epsn & VERBENA_PSN_MASK);
    }
    if (is_rd_atomic(kind)) {
        roce_respond_again(qp, kind, psn);
    } else if (!more) {
        if (!responder->owes_ack &&
            !(responder->nak_sent && responder->syndrome == VERBENA_NAK_SEQUENCE))
            responder->syndrome = ROCE_PLAIN_ACK;
        responder->owes_ack = true;
        responder->unacked_messages += 2; /* the peer is waiting already */
    }
}

/* Deals with a request that does not start at the ePSN. Returns whether a part of it does. */
static bool take_unexpected(struct roce_qp *qp, struct roce_arrival *arrival, uint32_t psn)
{
    enum verbena_kind kind = verbena_opcodes[arrival->packet.opcode].kind;
    uint32_t behind = qp->responder.epsn - psn;

    if (roce_before(qp->responder.epsn, psn)) {
        take_out_of_sequence(qp, psn, arrival->psns);
        return false;
    }
    bool more = arrival->psns > 1 && behind < arrival->psns && !is_rd_atomic(kind) &&
                roce_length_fits(arrival, qp->mtu);

    take_duplicate(qp, kind, psn, UTIL_MIN(behind, arrival->psns), more,
                   kind == VERBENA_KIND_WRITE && !arrival->packet.payload_length);
    if (more)
        roce_trim(arrival, behind, qp->mtu);
    return more;
}

/* UC has no retries: after a gap it drops what is left of the message, and waits for a new one. */
static void take_unreliable(struct roce_qp *qp, struct roce_arrival *arrival, uint32_t psn)
{
    struct roce_responder *responder = &qp->responder;
    bool first = verbena_opcodes[arrival->packet.opcode].flags & VERBENA_FIRST;

    if (psn != responder->epsn)
        VERBS_COUNT(qp->verbs, out_of_sequence, 1);
    if (psn != responder->epsn || first)
        responder->message = VERBENA_KIND_NONE;
    responder->epsn = psn;
    enum outcome outcome = first || responder->message ? execute(qp, arrival) : REFUSED;
    if (outcome == EXECUTED) {
        accept_request(qp, arrival);
        return;
    }
    if (outcome == NOT_READY) {
        VERBS_COUNT(qp->verbs, no_receive_drops, 1);
        verbs_publish_drop(qp->verbs, SNAPSHOT_DROP_NO_RECEIVE);
        verbs_qp_explain(qp->verbs, "dropped a message from the peer: no receive is posted");
        verbs_notice(qp->verbs, NULL, NOTICE_DROPPED,
                     "a message from the peer found no receive posted, and UC drops it");
    }
    responder->message = VERBENA_KIND_NONE;
    responder->epsn += arrival->psns;
}

static void UTIL_COLD refuse_for_now(struct roce_qp *qp)
{
    verbs_publish_drop(qp->verbs, SNAPSHOT_DROP_NO_RECEIVE);
    roce_owe_nak(qp, VERBENA_AETH_RNR | qp->verbs->attr.min_rnr_timer);
}

void roce_take_request(struct roce_qp *qp, struct roce_arrival *arrival)
{
    uint32_t psn = roce_widen(arrival->packet.psn, qp->responder.epsn);

    if (!roce_service_is_reliable(arrival->packet.opcode)) {
        take_unreliable(qp, arrival, psn);
        return;
    }
    if (UTIL_UNLIKELY(psn != qp->responder.epsn) && !take_unexpected(qp, arrival, psn))
        return;
    enum outcome outcome = execute(qp, arrival);
    if (UTIL_LIKELY(outcome == EXECUTED))
        accept_request(qp, arrival);
    else if (outcome == NOT_READY)
        refuse_for_now(qp);
}
