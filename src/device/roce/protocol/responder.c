/* The responder of connected QPs: checks each request, in the specification's order, and runs it.
 */
#include "device/roce/protocol/protocol.h"

enum {
    TRIES_THAT_SHOW_A_START = 4 /* a NAK and a duplicate can each bring a later packet again */
};

/* How a request ended. */
enum outcome {
    EXECUTED,
    NOT_READY, /* no receive is posted */
    REFUSED,   /* and dealt with */
};

/* Sends a NAK that ends the connection. The caller fails the QP. */
static void send_fatal_nak(struct roce_qp *rq, uint8_t syndrome, uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;

    if (!roce_is_reliable(rq))
        return;
    responder->expected = psn;
    responder->syndrome = syndrome;
    responder->owes_ack = false;
    responder->first_pending = responder->reply_count;
    roce_send_ack(rq, syndrome, psn);
}

static bool is_invalid_request(enum verbs_refusal refusal)
{
    return refusal == VERBS_QP_LACKS_RIGHT || refusal == VERBS_MISALIGNED;
}

static void count_refusal(struct roce_qp *rq, bool invalid)
{
    if (invalid)
        VERBS_COUNT(rq->qp, invalid_requests, 1);
    else
        VERBS_COUNT(rq->qp, remote_access_errors, 1);
}

static void fail_with_nak(struct roce_qp *rq, bool invalid, uint32_t psn)
{
    count_refusal(rq, invalid);
    send_fatal_nak(rq, invalid ? VERBENA_NAK_INVALID_REQUEST : VERBENA_NAK_REMOTE_ACCESS, psn);
    verbs_qp_fail(rq->qp, invalid ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_ACCESS_ERR);
}

void roce_refuse(struct roce_qp *rq, enum verbs_refusal refusal, uint32_t psn)
{
    fail_with_nak(rq, is_invalid_request(refusal), psn);
}

static void owe(struct roce_qp *rq, uint8_t syndrome)
{
    rq->responder.syndrome = syndrome;
    rq->responder.owes_ack = true;
    rq->responder.nak_sent = true;
}

/*
 * Earlier Reads must be answered before a fatal NAK. If they cannot be yet, the request is treated
 * as lost, and is refused when it comes again.
 */
static bool must_answer_reads_first(struct roce_qp *rq)
{
    if (roce_replies_pending(rq))
        roce_send_replies(rq);
    if (roce_replies_pending(rq))
        owe(rq, VERBENA_NAK_SEQUENCE);
    return roce_replies_pending(rq) || rq->qp->state == IBV_QPS_ERR;
}

/* UC drops the rest of a bad message, and carries on. */
static enum outcome UTIL_COLD refuse(struct roce_qp *rq, bool invalid)
{
    if (!roce_is_reliable(rq))
        count_refusal(rq, invalid);
    else if (!must_answer_reads_first(rq))
        fail_with_nak(rq, invalid, rq->responder.expected);
    return REFUSED;
}

static enum outcome UTIL_COLD fail_receive(struct roce_qp *rq, enum ibv_wc_status status)
{
    uint8_t syndrome = status == IBV_WC_LOC_LEN_ERR      ? VERBENA_NAK_INVALID_REQUEST
                       : status == IBV_WC_LOC_ACCESS_ERR ? VERBENA_NAK_REMOTE_ACCESS
                                                         : VERBENA_NAK_REMOTE_OPERATION;

    if (must_answer_reads_first(rq))
        return REFUSED;
    if (syndrome != VERBENA_NAK_REMOTE_OPERATION)
        count_refusal(rq, syndrome == VERBENA_NAK_INVALID_REQUEST);
    send_fatal_nak(rq, syndrome, rq->responder.expected);
    verbs_rq_fail(rq->qp, status);
    return REFUSED;
}

static void complete_receive(struct roce_qp *rq, const struct verbena_ib *packet,
                             enum ibv_wc_opcode opcode, uint32_t length)
{
    unsigned headers = verbena_opcodes[packet->opcode].headers;
    struct verbs_arrival arrival = {.opcode = opcode,
                                    .length = length,
                                    .source_qp = rq->qp->attr.dest_qp_num,
                                    .solicited = packet->solicited};

    if (headers & VERBENA_IMMDT) {
        arrival.flags = IBV_WC_WITH_IMM;
        arrival.immediate = packet->immediate;
    } else if (headers & VERBENA_IETH) {
        arrival.flags = IBV_WC_WITH_INV;
        arrival.immediate = packet->invalidate_rkey;
    }
    verbs_rq_done(rq->qp, &arrival);
}

static enum outcome execute_send(struct roce_qp *rq, const struct verbena_ib *packet,
                                 const struct verbena_opcode *opcode)
{
    struct verbs_qp *qp = rq->qp;
    uint32_t offset = rq->responder.offset, length = packet->payload_length;
    struct verbs_iov pieces;

    if (UTIL_UNLIKELY(!qp->recv && !(opcode->flags & VERBENA_FIRST))) /* its XRC SRQ has gone */
        return refuse(rq, true);
    if (UTIL_UNLIKELY(!verbs_rq_claim(qp)))
        return NOT_READY;
    enum ibv_wc_status status =
        verbs_map_recv(qp, offset, length, opcode->flags & VERBENA_LAST, &pieces);
    if (UTIL_UNLIKELY(status))
        return fail_receive(rq, status);
    if (UTIL_UNLIKELY(opcode->headers & VERBENA_IETH) &&
        verbs_remote_invalidate(qp, packet->invalidate_rkey))
        return refuse(rq, false);
    if (UTIL_UNLIKELY(!verbs_scatter(&pieces, packet->payload)))
        return fail_receive(rq, verbs_recv_memory_gone(qp));
    if (opcode->flags & VERBENA_LAST)
        complete_receive(rq, packet, IBV_WC_RECV, offset + length);
    return EXECUTED;
}

void roce_note_write(const struct verbs_qp *qp)
{
    engine_note_write(qp->engine, verbs_cq_has_entries(qp->ibv.send_cq));
}

/* Only a Write's last packet has the immediate data, so a refusal before it uses no receive. */
static enum outcome UTIL_COLD refuse_write(struct roce_qp *rq, const struct verbena_ib *packet,
                                           enum verbs_refusal refusal)
{
    bool uses_receive = (verbena_opcodes[packet->opcode].headers & VERBENA_IMMDT) &&
                        packet->payload_length <= rq->mtu;

    if (!uses_receive || !roce_is_reliable(rq) || is_invalid_request(refusal))
        return refuse(rq, is_invalid_request(refusal));
    return fail_receive(rq, verbs_recv_failed(rq->qp, IBV_WC_LOC_ACCESS_ERR,
                                              "the peer's Write with immediate data was refused"));
}

static enum outcome execute_write(struct roce_qp *rq, const struct verbena_ib *packet,
                                  const struct verbena_opcode *opcode)
{
    struct roce_responder *responder = &rq->responder;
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
        verbs_qp_explain(rq->qp,
                         "refused the peer's RDMA Write: it announced %u bytes, and has %u%s",
                         responder->length, responder->offset + packet->payload_length,
                         last ? "" : " with more to come");
        return refuse(rq, true);
    }
    /* The whole range is checked before its first byte is written. */
    if (first && !last)
        refusal = verbs_map_remote(rq->qp, responder->rkey, responder->address, responder->length,
                                   IBV_ACCESS_REMOTE_WRITE, &memory);
    if (!refusal && immediate && !verbs_rq_claim(rq->qp))
        return NOT_READY;
    if (!refusal)
        refusal =
            verbs_remote_write(rq->qp, responder->rkey, responder->address + responder->offset,
                               packet->payload, packet->payload_length);
    if (UTIL_UNLIKELY(refusal))
        return refuse_write(rq, packet, refusal);
    if (immediate)
        complete_receive(rq, packet, IBV_WC_RECV_RDMA_WITH_IMM, responder->length);
    else if (last)
        roce_note_write(rq->qp);
    return EXECUTED;
}

static enum outcome execute_atomic_write(struct roce_qp *rq, const struct verbena_ib *packet,
                                         const struct verbena_opcode *opcode)
{
    if (packet->dma_length == 8 && packet->address % 8 == 0)
        return execute_write(rq, packet, opcode); /* which stores its last 8 bytes at once */
    verbs_qp_explain(rq->qp,
                     "refused the peer's Atomic Write: %u bytes at 0x%llx are not one aligned word",
                     packet->dma_length, (unsigned long long)packet->address);
    return refuse(rq, true);
}

static enum verbs_refusal run_fetch(struct roce_qp *rq, const struct verbena_ib *packet,
                                    enum verbena_kind kind, uint64_t *value)
{
    struct verbs_atomic atomic = {.compare_swap = kind == VERBENA_KIND_COMPARE_SWAP,
                                  .swap_add = packet->swap_add,
                                  .compare = packet->compare};
    void *memory;

    *value = packet->address;
    if (kind == VERBENA_KIND_READ)
        return verbs_map_remote(rq->qp, packet->rkey, packet->address, packet->dma_length,
                                IBV_ACCESS_REMOTE_READ, &memory);
    engine_note_write(TEMPORARY_ENGINE, false);
    return verbs_remote_atomic(rq->qp, packet->rkey, packet->address, &atomic, value);
}

static bool UTIL_COLD forgive_depth(struct roce_qp *rq)
{
    verbs_qp_explain(rq->qp,
                     "the peer has more Reads and atomics under way than this QP's "
                     "max_dest_rd_atomic of %u, so its max_rd_atomic is too large: %s",
                     rq->qp->attr.max_dest_rd_atomic,
                     TEMPORARY_DEVICE->strict ? "refused the request"
                                              : "an adapter may refuse them, as --strict does");
    if (!TEMPORARY_DEVICE->strict)
        VERBS_COUNT(rq->qp, read_depth_forgiven, 1);
    return !TEMPORARY_DEVICE->strict;
}

/* A Read takes a PSN for each packet of its response. */
static enum outcome execute_fetch(struct roce_qp *rq, struct roce_arrival *arrival,
                                  enum verbena_kind kind)
{
    struct roce_responder *responder = &rq->responder;
    const struct verbena_ib *packet = &arrival->packet;
    uint32_t length = kind == VERBENA_KIND_READ ? packet->dma_length : 8;
    uint64_t value;

    if (length > VERBS_MAX_MESSAGE) {
        verbs_qp_explain(rq->qp,
                         "refused the peer's RDMA Read: %u bytes are more than a message can be",
                         length);
        return refuse(rq, true);
    }
    if (!rq->qp->attr.max_dest_rd_atomic) {
        verbs_qp_explain(rq->qp, "refused the peer's Read or atomic: max_dest_rd_atomic is 0");
        return refuse(rq, true);
    }
    if (UTIL_UNLIKELY(roce_exceeds_depth(rq, packet)) && !forgive_depth(rq))
        return refuse(rq, true);
    bool continues = roce_continues_read(rq, packet);
    struct roce_reply *reply = roce_reply_add(rq);

    /* The parts of one long Read can fill every slot, so this one is asked for again afterwards. */
    if (!reply) {
        if (rq->qp->state != IBV_QPS_ERR)
            owe(rq, VERBENA_NAK_SEQUENCE);
        return REFUSED;
    }
    enum verbs_refusal refusal = run_fetch(rq, packet, kind, &value);
    if (UTIL_UNLIKELY(refusal))
        return refuse(rq, is_invalid_request(refusal));
    arrival->psns = roce_psns(length, rq->mtu);
    *reply = (struct roce_reply){.first_psn = responder->expected,
                                 .psns = arrival->psns,
                                 .from_psn = responder->expected,
                                 .next_psn = responder->expected,
                                 .rkey = packet->rkey,
                                 .length = length,
                                 .msn = responder->msn + 1,
                                 .srq_number = packet->xrc_srq,
                                 .value = value,
                                 .atomic = kind != VERBENA_KIND_READ,
                                 .pending = true,
                                 .continues = continues};
    responder->reply_count++;
    VERBS_COUNT(rq->qp, tx_payload_bytes, length);
    return EXECUTED;
}

static bool is_fetch(enum verbena_kind kind)
{
    return kind == VERBENA_KIND_READ || kind == VERBENA_KIND_COMPARE_SWAP ||
           kind == VERBENA_KIND_FETCH_ADD;
}

static enum outcome execute(struct roce_qp *rq, struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    const struct verbena_opcode *opcode = &verbena_opcodes[packet->opcode];
    bool first = opcode->flags & VERBENA_FIRST;

    if (UTIL_UNLIKELY(!opcode->name || opcode->kind == VERBENA_KIND_FLUSH ||
                      opcode->kind == VERBENA_KIND_RESYNC)) {
        verbs_qp_explain(rq->qp, "refused the peer's request: opcode 0x%02x is not supported",
                         packet->opcode);
        return refuse(rq, true);
    }
    if (UTIL_UNLIKELY(rq->responder.message != (first ? VERBENA_KIND_NONE : opcode->kind))) {
        verbs_qp_explain(rq->qp, "refused the peer's %s: it comes %s", opcode->name,
                         first ? "in the middle of another message"
                               : "without the start of its message");
        return refuse(rq, true);
    }
    if (UTIL_UNLIKELY(!roce_length_fits(arrival, rq->mtu))) {
        verbs_qp_explain(
            rq->qp,
            "refused the peer's %s: %u bytes in %u packets do not fit this QP's path MTU of %u",
            opcode->name, packet->payload_length, arrival->psns, rq->mtu);
        return refuse(rq, true);
    }
    /* The rules let a request overtake an unfenced Read, but few devices do, so few programs fence.
     */
    if (UTIL_UNLIKELY(roce_replies_pending(rq)) && opcode->kind != VERBENA_KIND_READ &&
        !(is_fetch(opcode->kind) && roce_last_reply_is_atomic(rq))) {
        roce_send_replies(rq);
        if (rq->qp->state == IBV_QPS_ERR)
            return REFUSED;
    }
    if (rq->service == VERBENA_XRC && !verbs_xrc_select(rq->qp, packet->xrc_srq))
        return refuse(rq, true);
    if (first)
        rq->responder.offset = 0;
    switch (opcode->kind) {
    case VERBENA_KIND_SEND:
        return execute_send(rq, packet, opcode);
    case VERBENA_KIND_WRITE:
        return execute_write(rq, packet, opcode);
    case VERBENA_KIND_ATOMIC_WRITE:
        return execute_atomic_write(rq, packet, opcode);
    default:
        return execute_fetch(rq, arrival, opcode->kind);
    }
}

/* Moves on past a request that has been executed. */
static void accept_request(struct roce_qp *rq, const struct roce_arrival *arrival)
{
    struct roce_responder *responder = &rq->responder;
    const struct verbena_opcode *opcode = &verbena_opcodes[arrival->packet.opcode];
    bool last = opcode->flags & VERBENA_LAST;

    VERBS_COUNT(rq->qp, rx_payload_bytes, arrival->packet.payload_length);
    responder->expected += arrival->psns;
    responder->offset += arrival->packet.payload_length;
    responder->message = last ? VERBENA_KIND_NONE : opcode->kind;
    if (!roce_is_reliable(rq))
        return;
    roce_note_executed(responder, last);
    /* A reply acknowledges all that came before it. */
    if (is_fetch(opcode->kind))
        responder->owes_ack = false;
    else if (arrival->packet.ack_request ||
             (last && (opcode->flags & VERBENA_FIRST) && arrival->psns == 1))
        responder->owes_ack = true;
}

/*
 * The first request to arrive lies beyond rq_psn. Those before it may merely have been lost, but
 * then the peer's retries go back to them.
 */
static void note_gap_at_start(struct roce_qp *rq, uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;

    if (!responder->gap_tries || roce_before(psn, responder->gap_psn)) {
        responder->gap_tries = 1;
        responder->gap_psn = psn;
        responder->gap_time = TEMPORARY_ENGINE->time;
    } else if (psn == responder->gap_psn && responder->gap_tries < TRIES_THAT_SHOW_A_START &&
               TEMPORARY_ENGINE->time - responder->gap_time >= UTIL_MS) {
        responder->gap_time = TEMPORARY_ENGINE->time;
        if (++responder->gap_tries == TRIES_THAT_SHOW_A_START)
            verbs_qp_explain(rq->qp, "the peer's first PSN is %u in %d tries, and rq_psn is %u",
                             psn & VERBENA_PSN_MASK, TRIES_THAT_SHOW_A_START,
                             responder->expected & VERBENA_PSN_MASK);
    }
}

/* Deals with a request that is not the expected one. Returns whether a part of it is. */
static bool UTIL_COLD take_unexpected(struct roce_qp *rq, struct roce_arrival *arrival,
                                      uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;
    uint32_t behind = responder->expected - psn;

    if (roce_before(responder->expected, psn)) {
        /* What follows a request that got an RNR NAK is no sign of loss. */
        if (responder->nak_sent && responder->syndrome != VERBENA_NAK_SEQUENCE)
            return false;
        VERBS_COUNT(rq->qp, out_of_sequence, arrival->psns);
        if (!responder->has_heard)
            note_gap_at_start(rq, psn);
        rq->peer->loss_time = TEMPORARY_ENGINE->time;
        if (!responder->nak_sent)
            owe(rq, VERBENA_NAK_SEQUENCE);
        return false;
    }
    VERBS_COUNT(rq->qp, duplicates, UTIL_MIN(behind, arrival->psns));
    if (!responder->has_heard)
        verbs_qp_explain(rq->qp,
                         "the peer's first PSN is %u and rq_psn is %u, so its requests count as "
                         "duplicates and are not run",
                         arrival->packet.psn, responder->expected & VERBENA_PSN_MASK);
    if (is_fetch(verbena_opcodes[arrival->packet.opcode].kind)) {
        roce_reply_again(rq, &arrival->packet, psn);
        return false;
    }
    if (behind < arrival->psns && roce_length_fits(arrival, rq->mtu)) {
        roce_trim(arrival, behind, rq->mtu);
        return true;
    }
    if (!responder->owes_ack)
        responder->syndrome = responder->nak_sent && responder->syndrome == VERBENA_NAK_SEQUENCE
                                  ? VERBENA_NAK_SEQUENCE
                                  : ROCE_PLAIN_ACK;
    responder->owes_ack = true;
    responder->unacked_messages += 2; /* the peer is waiting already */
    return false;
}

/* UC has no retries: after a gap it drops what is left of the message, and waits for a new one. */
static void take_unreliable(struct roce_qp *rq, struct roce_arrival *arrival, uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;
    bool first = verbena_opcodes[arrival->packet.opcode].flags & VERBENA_FIRST;

    if (psn != responder->expected)
        VERBS_COUNT(rq->qp, out_of_sequence, 1);
    if (psn != responder->expected || first)
        responder->message = VERBENA_KIND_NONE;
    responder->expected = psn;
    enum outcome outcome = first || responder->message ? execute(rq, arrival) : REFUSED;
    if (outcome == EXECUTED) {
        accept_request(rq, arrival);
        return;
    }
    if (outcome == NOT_READY) {
        VERBS_COUNT(rq->qp, no_receive_drops, 1);
        verbs_qp_explain(rq->qp, "dropped a message from the peer: no receive is posted");
    }
    responder->message = VERBENA_KIND_NONE;
    responder->expected += arrival->psns;
}

void roce_take_request(struct roce_qp *rq, struct roce_arrival *arrival)
{
    uint32_t psn = roce_widen(arrival->packet.psn, rq->responder.expected);

    if (!roce_is_reliable(rq)) {
        take_unreliable(rq, arrival, psn);
        return;
    }
    if (UTIL_UNLIKELY(psn != rq->responder.expected) && !take_unexpected(rq, arrival, psn))
        return;
    enum outcome outcome = execute(rq, arrival);
    if (UTIL_LIKELY(outcome == EXECUTED))
        accept_request(rq, arrival);
    else if (outcome == NOT_READY)
        owe(rq, VERBENA_AETH_RNR | rq->qp->attr.min_rnr_timer);
}
