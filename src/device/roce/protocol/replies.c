/* What the responder sends: Read responses, atomic results, and the ACK or NAK that follows them.
 */
#include <stdlib.h>

#include "device/roce/protocol/protocol.h"

/* An ACK that waited this long for an answer held the peer up, so if that recurs, more and more
 * of the next ones do not wait. */
#define DEFERRED_TOO_LONG (200 * UTIL_US)
enum {
    PENALTY_STEP = 16,
    MOST_PROMPT_ACKS = 1024,
    FAREWELL_REPEATS = 3
};

static struct roce_reply *reply_at(const struct roce_responder *responder, uint32_t index)
{
    return &responder->replies[index & (responder->reply_slots - 1)];
}

int roce_replies_size(struct roce_qp *rq, uint32_t depth)
{
    struct roce_responder *responder = &rq->responder;
    struct roce_responder grown = *responder;

    if (depth <= responder->reply_slots)
        return 0;
    grown.reply_slots = util_power_of_two(depth);
    grown.replies = calloc(grown.reply_slots, sizeof(*grown.replies));
    if (!grown.replies)
        return -ENOMEM;
    for (uint32_t age = 1; age <= responder->reply_slots; age++)
        *reply_at(&grown, grown.reply_count - age) = *reply_at(responder, grown.reply_count - age);
    free(responder->replies);
    responder->replies = grown.replies;
    responder->reply_slots = grown.reply_slots;
    return 0;
}

struct roce_reply *roce_reply_add(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;

    if (!rq->qp->attr.max_dest_rd_atomic)
        return NULL;
    struct roce_reply *reply = reply_at(responder, responder->reply_count);
    if (reply->pending && !reply->answered)
        roce_send_replies(rq);
    if ((reply->pending && !reply->answered) || rq->qp->state == IBV_QPS_ERR)
        return NULL;
    /* The peer has its answer by now, so a replay that is under way can be dropped. */
    if (responder->reply_count - responder->first_pending == responder->reply_slots)
        responder->first_pending++;
    return reply;
}

bool roce_continues_read(const struct roce_qp *rq, const struct verbena_ib *request)
{
    const struct roce_reply *last = reply_at(&rq->responder, rq->responder.reply_count - 1);

    return verbena_opcodes[request->opcode].kind == VERBENA_KIND_READ && !last->atomic &&
           last->length > ROCE_READ_PART / 2 && last->length <= ROCE_READ_PART &&
           request->rkey == last->rkey && request->address == last->value + last->length;
}

/* Only a request whose reply has never been sent whole is sure to be under way. */
bool roce_exceeds_depth(const struct roce_qp *rq, const struct verbena_ib *request)
{
    const struct roce_responder *responder = &rq->responder;
    uint32_t depth = rq->qp->attr.max_dest_rd_atomic, under_way = 0;

    if (responder->reply_count - responder->first_pending < depth ||
        roce_continues_read(rq, request))
        return false;
    for (uint32_t index = responder->first_pending; index != responder->reply_count; index++) {
        const struct roce_reply *reply = reply_at(responder, index);

        under_way += reply->pending && !reply->answered && (!reply->continues || !under_way);
    }
    return under_way >= depth;
}

bool roce_last_reply_is_atomic(const struct roce_qp *rq)
{
    return reply_at(&rq->responder, rq->responder.reply_count - 1)->atomic;
}

void roce_reply_again(struct roce_qp *rq, const struct verbena_ib *request, uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;
    bool atomic = verbena_opcodes[request->opcode].kind != VERBENA_KIND_READ;

    for (uint32_t age = 1; age <= responder->reply_slots; age++) {
        uint32_t index = responder->reply_count - age;
        struct roce_reply *reply = reply_at(responder, index);

        if (psn - reply->first_psn >= reply->psns || reply->atomic != atomic)
            continue;
        /* The replay comes from what was first asked for, so a duplicate cannot reach further. */
        reply->from_psn = reply->next_psn = psn;
        reply->pending = true;
        if (roce_before(index, responder->first_pending))
            responder->first_pending = index;
        return;
    }
}

static void start_response(struct roce_burst *burst, const struct roce_qp *rq, uint8_t operation,
                           uint32_t psn, uint32_t msn)
{
    roce_burst_init(burst, rq, operation, psn);
    burst->packet.syndrome = ROCE_PLAIN_ACK;
    burst->packet.msn = msn & VERBENA_PSN_MASK;
}

/* Sends the next burst of a reply, and returns its length, or ROCE_NO_ROOM. */
static int32_t send_reply(struct roce_qp *rq, struct roce_reply *reply)
{
    uint32_t offset = (reply->next_psn - reply->first_psn) * rq->mtu;
    uint32_t rest = reply->atomic ? 0 : reply->length - offset;
    int32_t length = roce_room(rq, UTIL_MIN(rest, ROCE_TURN));
    struct verbs_iov pieces;
    struct roce_burst burst;

    if (length < 0)
        return length;
    start_response(&burst, rq,
                   reply->atomic ? VERBENA_OP_ATOMIC_ACK : VERBENA_OP_READ_RESPONSE_ONLY,
                   reply->next_psn, reply->msn);
    burst.packet.opcode = roce_part_opcode(burst.packet.opcode, reply->next_psn == reply->from_psn,
                                           (uint32_t)length == rest);
    burst.packet.original = reply->value;
    burst.packet.payload_length = (uint32_t)length;
    burst.data = &pieces;
    pieces.count = 1;
    pieces.iov[0].iov_len = (size_t)length;

    enum verbs_refusal refusal = VERBS_ALLOWED;
    if (length && rq->service == VERBENA_XRC)
        refusal = verbs_xrc_map_read(rq->qp, reply->srq_number, reply->rkey, reply->value + offset,
                                     (uint32_t)length, &pieces.iov[0].iov_base);
    else if (length)
        refusal = verbs_map_remote(rq->qp, reply->rkey, reply->value + offset, (uint32_t)length,
                                   IBV_ACCESS_REMOTE_READ, &pieces.iov[0].iov_base);
    if (!refusal && !roce_emit(rq, &burst)) {
        verbs_qp_explain(rq->qp,
                         "refused the peer's RDMA Read: the memory at %p was unmapped or protected "
                         "while it was registered",
                         pieces.iov[0].iov_base);
        refusal = VERBS_MEMORY_GONE;
    }
    /* A stray duplicate may come long after its region has gone. */
    if (UTIL_UNLIKELY(refusal) && !reply->answered)
        roce_refuse(rq, refusal, reply->next_psn);
    reply->next_psn += roce_psns((uint32_t)length, rq->mtu);
    if (refusal || (uint32_t)length == rest) {
        reply->pending = false;
        reply->answered = true;
    }
    return length;
}

UTIL_OUT_OF_LINE enum roce_turn roce_send_replies(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;

    for (uint32_t sent = 0; roce_replies_pending(rq);) {
        struct roce_reply *reply = reply_at(responder, responder->first_pending);

        if (!reply->pending) {
            responder->first_pending++;
            continue;
        }
        if (sent >= ROCE_TURN)
            return ROCE_YIELDED;
        int32_t length = send_reply(rq, reply);
        if (length < 0)
            return ROCE_BLOCKED;
        sent += (uint32_t)length;
    }
    return ROCE_DONE;
}

UTIL_OUT_OF_LINE bool roce_send_ack(struct roce_qp *rq, uint8_t syndrome, uint32_t psn)
{
    struct counters_qp *counters = rq->qp->counters;
    uint8_t type = syndrome & VERBENA_AETH_TYPE_MASK;
    struct roce_burst burst;

    if (roce_network->room(rq->peer) == ROCE_NO_ROOM && roce_room(rq, 0) < 0)
        return false;
    start_response(&burst, rq, VERBENA_OP_ACK, psn, rq->responder.msn);
    burst.packet.syndrome = syndrome;
    roce_emit(rq, &burst);
    if (type == VERBENA_AETH_RNR)
        COUNTERS_ADD(&TEMPORARY_DEVICE->counters, counters, rnr_naks_sent, 1);
    else if (syndrome == VERBENA_NAK_SEQUENCE)
        COUNTERS_ADD(&TEMPORARY_DEVICE->counters, counters, sequence_naks_sent, 1);
    else if (type == VERBENA_AETH_NAK)
        COUNTERS_ADD(&TEMPORARY_DEVICE->counters, counters, naks_sent, 1);
    return true;
}

/* An ACK names the last PSN that was executed, and a NAK the one that was not. */
static bool send_last_word(struct roce_qp *rq)
{
    const struct roce_responder *responder = &rq->responder;
    bool is_ack = (responder->syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_ACK;

    return roce_send_ack(rq, responder->syndrome, responder->expected - is_ack);
}

void roce_ack_is_sent(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;

    responder->owes_ack = false;
    responder->unacked_messages = 0;
    if (responder->deferred_ack.queued && responder->penalty)
        responder->penalty--;
    engine_task_cancel(TEMPORARY_ENGINE, &responder->deferred_ack);
}

enum roce_turn roce_send_owed_ack(struct roce_qp *rq)
{
    if (!rq->responder.owes_ack || roce_replies_pending(rq))
        return ROCE_DONE;
    if (!send_last_word(rq))
        return ROCE_BLOCKED;
    roce_ack_is_sent(rq);
    return ROCE_DONE;
}

bool roce_defer_ack(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;

    if (!responder->owes_ack || !responder->may_defer || responder->unacked_messages != 1 ||
        responder->nak_sent || roce_replies_pending(rq))
        return false;
    if (responder->prompt_acks) {
        responder->prompt_acks--;
        return false;
    }
    if (!responder->deferred_ack.queued)
        responder->deferred_time = TEMPORARY_ENGINE->time;
    engine_task_when_idle(TEMPORARY_ENGINE, &responder->deferred_ack);
    if (roce_network->expect_send)
        roce_network->expect_send(rq->peer);
    return true;
}

/* The program did not answer after all. */
static void on_deferred_ack(struct engine_task *task)
{
    struct roce_qp *rq = UTIL_CONTAINER(task, struct roce_qp, responder.deferred_ack);
    struct roce_responder *responder = &rq->responder;

    responder->may_defer = false;
    roce_transmit(rq, false);
    roce_network->flush();
    if (engine_now(TEMPORARY_ENGINE) - responder->deferred_time > DEFERRED_TOO_LONG) {
        responder->prompt_acks = responder->penalty;
        responder->penalty = UTIL_MIN(4 * responder->penalty + PENALTY_STEP, MOST_PROMPT_ACKS);
    }
}

void roce_replies_init(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;

    engine_task_cancel(TEMPORARY_ENGINE, &responder->deferred_ack);
    free(responder->replies);
    *responder =
        (struct roce_responder){.syndrome = ROCE_PLAIN_ACK, .deferred_ack.run = on_deferred_ack};
}

void roce_say_farewell(struct roce_qp *rq)
{
    struct roce_responder *responder = &rq->responder;
    bool is_ack = (responder->syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_ACK;

    if (!roce_is_reliable(rq) || !rq->peer || roce_replies_pending(rq))
        return;
    roce_send_owed_ack(rq);
    roce_network->flush();
    /* Programs exit right after their last receive, and nobody would answer a retry. */
    if (rq->peer->link == COUNTERS_LINK_RING || (is_ack && !responder->has_heard) ||
        !(roce_peer_is_lossy(rq->peer) || (is_ack && !rq->peer->local)))
        return;
    for (int i = 0; i < FAREWELL_REPEATS; i++) {
        send_last_word(rq);
        roce_network->flush();
    }
}
