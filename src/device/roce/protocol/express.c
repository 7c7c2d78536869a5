#include "device/roce/protocol/express.h"

#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"
#include "wire/bytes.h"

/* The BTH as three words, and the sizes of the headers that may follow it here. */
enum {
    OPCODE_SHIFT = 24,
    SOLICITED = 1 << 23,
    MIGRATED = 1 << 22,
    PAD_SHIFT = 20,
    VERSION_AND_PKEY = 0xfffff,
    QP_AT = 4,
    PSN_AT = 8,
    RETH_RKEY_AT = 8,
    RETH_LENGTH_AT = 12,
    RETH_SIZE = 16,
    AETH_SIZE = 4,
    IMMDT_SIZE = 4,
};
#define ACK_REQUEST 0x80000000U

/* What one call has sent. */
struct tally {
    uint32_t packets, bytes, payload;
};

static inline uint8_t *put_bth(uint8_t *at, const struct roce_qp *rq, uint32_t opcode,
                               uint32_t flags, uint32_t psn_word)
{
    at = wire_put32(at, opcode << OPCODE_SHIFT | MIGRATED | flags | VERBS_PKEY);
    return wire_put32(wire_put32(at, rq->qp->attr.dest_qp_num), psn_word);
}

static void send_ack(struct roce_qp *rq, struct ring_out *ring, struct tally *tally)
{
    const struct roce_responder *responder = &rq->responder;
    struct ring_entry entry = roce_ring_open_entry(ring, VERBENA_BTH_SIZE + AETH_SIZE, 0, rq->mtu);
    uint8_t *at = put_bth(entry.headers, rq, VERBENA_RC | VERBENA_OP_ACK, 0,
                          (responder->expected - 1) & VERBENA_PSN_MASK);

    wire_put32(at, (uint32_t)responder->syndrome << 24 | (responder->msn & VERBENA_PSN_MASK));
    roce_ring_close_entry(ring, &entry);
    roce_ack_is_sent(rq);
    tally->packets++;
    tally->bytes += VERBENA_BTH_SIZE + AETH_SIZE;
}

static inline bool send_request(struct roce_qp *rq, struct ring_out *ring, struct verbs_wqe *wqe,
                                uint32_t psn, struct tally *tally)
{
    bool write = wqe->opcode == IBV_WR_RDMA_WRITE || wqe->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    bool immediate =
        wqe->opcode == IBV_WR_SEND_WITH_IMM || wqe->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    uint32_t length = wqe->length, pad = verbena_ib_pad(length);

    if ((!write && !immediate && wqe->opcode != IBV_WR_SEND) || length > rq->mtu ||
        (wqe->flags & IBV_SEND_FENCE) || !roce_ring_has_room(ring))
        return false;
    const void *data = verbs_try_send(rq->qp, wqe);
    if (!data)
        return false;

    uint32_t headers = VERBENA_BTH_SIZE + (write ? RETH_SIZE : 0) + (immediate ? IMMDT_SIZE : 0);
    uint32_t opcode = write ? (immediate ? VERBENA_OP_WRITE_ONLY_IMM : VERBENA_OP_WRITE_ONLY)
                            : (immediate ? VERBENA_OP_SEND_ONLY_IMM : VERBENA_OP_SEND_ONLY);
    bool solicited = (wqe->flags & IBV_SEND_SOLICITED) && (immediate || !write);
    struct ring_entry entry = roce_ring_open_entry(ring, headers, length, rq->mtu);
    uint8_t *at = put_bth(entry.headers, rq, VERBENA_RC | opcode,
                          (solicited ? SOLICITED : 0) | pad << PAD_SHIFT,
                          ACK_REQUEST | (psn & VERBENA_PSN_MASK));

    if (write)
        at = wire_put32(wire_put32(wire_put64(at, wqe->remote_addr), wqe->rkey), length);
    if (immediate)
        wire_put32(at, wqe->immediate);
    if (wqe->flags & IBV_SEND_INLINE)
        util_copy_short(entry.payload, data, length);
    else if (!verbs_place(entry.payload, data, length))
        return false;
    roce_ring_close_entry(ring, &entry);
    wqe->first_psn = psn;
    tally->bytes += headers + length + pad;
    tally->payload += length;
    return true;
}

/* Whether the cursor stands at a request that has never been tried, and nothing holds it back. */
static bool is_steady(const struct roce_qp *rq)
{
    const struct roce_requester *requester = &rq->requester;

    return rq->qp->state == IBV_QPS_RTS && requester->index == requester->begun &&
           requester->index == verbs_sq_started(rq->qp) && requester->psn == requester->sent &&
           !requester->probing && !requester->paused_until && !requester->failure;
}

static void send_requests(struct roce_qp *rq, struct ring_out *ring, struct tally *tally)
{
    struct roce_requester *requester = &rq->requester;
    struct verbs_qp *qp = rq->qp;
    uint32_t first = requester->index, count = 0;

    while (first + count != verbs_sq_tail(qp) && tally->payload < ROCE_TURN &&
           send_request(rq, ring, verbs_sq_at(qp, first + count), requester->psn + count, tally))
        verbs_sq_next(qp, first + count++);
    if (!count)
        return;
    requester->index = requester->begun = first + count;
    requester->sent = requester->psn += count;
    requester->unasked = false;
    rq->peer->full_since = 0;
    roce_recharge(rq);
    tally->packets += count;
}

UTIL_FLAT void roce_express_send(struct roce_qp *rq, struct ring_out *ring, bool may_request)
{
    struct verbs_qp *qp = rq->qp;
    struct tally tally = {0};

    if (rq->service != VERBENA_RC || roce_replies_pending(rq) ||
        roce_ring_room(ring) != RING_MAX_BURST || !roce_ring_follows(ring, &qp->path))
        return;
    if (rq->responder.owes_ack) {
        if (rq->responder.syndrome != ROCE_PLAIN_ACK)
            return;
        send_ack(rq, ring, &tally);
    }
    if (may_request && is_steady(rq))
        send_requests(rq, ring, &tally);
    qp->counters->link = COUNTERS_LINK_RING;
    VERBS_COUNT(qp, tx_packets, tally.packets);
    VERBS_COUNT(qp, tx_bytes, tally.bytes + tally.packets * rq->peer->outer_bytes);
    VERBS_COUNT(qp, tx_payload_bytes, tally.payload);
}

static inline bool take_request(struct roce_qp *rq, const uint8_t *headers, const uint8_t *payload,
                                uint32_t length, bool write, bool immediate)
{
    struct roce_responder *responder = &rq->responder;
    struct verbs_qp *qp = rq->qp;
    const uint8_t *at = headers + VERBENA_BTH_SIZE;
    void *memory;

    if (((wire_get32(headers + PSN_AT) ^ responder->expected) & VERBENA_PSN_MASK) ||
        responder->message != VERBENA_KIND_NONE || roce_replies_pending(rq) || length > rq->mtu)
        return false;
    if (write) {
        memory = verbs_try_write(qp, wire_get32(at + RETH_RKEY_AT), wire_get64(at), length);
        if (!memory || wire_get32(at + RETH_LENGTH_AT) != length ||
            (immediate && !verbs_rq_claim(qp)))
            return false;
        at += RETH_SIZE;
    } else {
        memory = verbs_try_recv(qp, length);
    }
    if (!memory || !verbs_place(memory, payload, length))
        return false;
    if (write && !immediate)
        roce_note_write(qp);
    else
        verbs_rq_done(qp, &(struct verbs_arrival){
                              .opcode = write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                              .length = length,
                              .flags = immediate ? IBV_WC_WITH_IMM : 0,
                              .immediate = immediate ? wire_get32(at) : 0,
                              .source_qp = qp->attr.dest_qp_num,
                              .solicited = wire_get32(headers) & SOLICITED,
                          });
    VERBS_COUNT(qp, rx_payload_bytes, length);
    responder->expected++;
    responder->owes_ack = true;
    roce_note_executed(responder, true);
    return true;
}

static inline bool take_ack(struct roce_qp *rq, const uint8_t *headers, uint32_t length)
{
    if (length || headers[VERBENA_BTH_SIZE] != ROCE_PLAIN_ACK)
        return false;
    roce_take_ack(rq, wire_get32(headers + PSN_AT) & VERBENA_PSN_MASK);
    return true;
}

/* The QP, if it is in service and packets on this route pass the checks of receive.c. */
static UTIL_OUT_OF_LINE struct roce_qp *find(struct ring_in *ring, uint32_t number)
{
    struct verbs_qp *qp = verbs_qp_find(TEMPORARY_DEVICE, number);

    if (!qp || qp->transport != &roce_transport || qp->ibv.qp_type != IBV_QPT_RC ||
        !(qp->state == IBV_QPS_RTS || (qp->state == IBV_QPS_RTR && qp->established)) ||
        !util_address_equal(&ring->route.source, &qp->path.destination) ||
        roce_is_congested(&ring->route))
        return NULL;
    ring->known_number = number;
    ring->known_epoch = roce_epoch;
    return ring->known = roce_qp(qp);
}

bool roce_express_take(struct ring_in *ring, const uint8_t *headers, const uint8_t *payload,
                       uint32_t length)
{
    uint32_t number = wire_get32(headers + QP_AT);
    struct roce_qp *rq =
        UTIL_LIKELY(ring->known_epoch == roce_epoch && ring->known_number == number)
            ? ring->known
            : find(ring, number);
    uint8_t opcode = headers[0];
    bool immediate = verbena_opcodes[opcode].headers & VERBENA_IMMDT, taken;

    if (!rq || (wire_get32(headers) & VERSION_AND_PKEY) != VERBS_PKEY)
        return false;
    if (opcode == (VERBENA_RC | VERBENA_OP_SEND_ONLY) ||
        opcode == (VERBENA_RC | VERBENA_OP_SEND_ONLY_IMM))
        taken = take_request(rq, headers, payload, length, false, immediate);
    else if (opcode == (VERBENA_RC | VERBENA_OP_WRITE_ONLY) ||
             opcode == (VERBENA_RC | VERBENA_OP_WRITE_ONLY_IMM))
        taken = take_request(rq, headers, payload, length, true, immediate);
    else
        taken = opcode == (VERBENA_RC | VERBENA_OP_ACK) && take_ack(rq, headers, length);
    if (!taken)
        return false;
    VERBS_COUNT(rq->qp, rx_packets, 1);
    VERBS_COUNT(rq->qp, rx_bytes,
                rq->peer->outer_bytes + verbena_opcodes[opcode].header_length + length +
                    verbena_ib_pad(length));
    roce_touch(rq);
    return true;
}
