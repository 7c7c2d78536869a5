/* What the responder sends: Read responses, atomic results, and the ACK or NAK that follows them.
 */
#include <stdlib.h>

#include "device/roce/protocol/protocol.h"
#include "device/verbs/worst/worst.h"

/*
 * An ACK that was delayed this long, and then went without a reply, has held the peer up. Each time
 * that this happens, more of the next ACKs are not delayed.
 */
#define DEFERRED_TOO_LONG (200 * UTIL_US)
enum {
    PENALTY_STEP = 16,
    MOST_PROMPT_ACKS = 1024,
    FINAL_ACK_REPEATS = 3
};

static struct roce_resource *resource_at(const struct roce_responder *responder, uint32_t index)
{
    return &responder->resources[index & (responder->resource_slots - 1)];
}

int roce_resources_size(struct roce_qp *qp, uint32_t depth)
{
    struct roce_responder *responder = &qp->responder;
    struct roce_responder grown = *responder;

    if (depth <= responder->resource_slots)
        return 0;
    grown.resource_slots = util_power_of_two(depth);
    grown.resources = calloc(grown.resource_slots, sizeof(*grown.resources));
    if (!grown.resources)
        return -ENOMEM;
    for (uint32_t age = 1; age <= responder->resource_slots; age++)
        *resource_at(&grown, grown.resource_count - age) =
            *resource_at(responder, grown.resource_count - age);
    free(responder->resources);
    responder->resources = grown.resources;
    responder->resource_slots = grown.resource_slots;
    return 0;
}

struct roce_resource *roce_resource_take(struct roce_qp *qp)
{
    struct roce_responder *responder = &qp->responder;

    if (!qp->verbs->attr.max_dest_rd_atomic)
        return NULL;
    struct roce_resource *resource = resource_at(responder, responder->resource_count);
    if (resource->pending && !resource->answered)
        roce_send_responses(qp);
    if ((resource->pending && !resource->answered) || qp->verbs->state == IBV_QPS_ERR)
        return NULL;
    /* The peer has its answer by now, so a replay that is under way can be dropped. */
    if (responder->resource_count - responder->first_pending == responder->resource_slots)
        responder->first_pending++;
    return resource;
}

bool roce_continues_read(const struct roce_qp *qp, const struct verbena_ib *request)
{
    const struct roce_resource *last =
        resource_at(&qp->responder, qp->responder.resource_count - 1);

    return verbena_opcodes[request->opcode].kind == VERBENA_KIND_READ && !last->atomic &&
           last->length > ROCE_READ_PART / 2 && last->length <= ROCE_READ_PART &&
           request->rkey == last->rkey && request->address == last->value + last->length;
}

/* Only a request whose response has never been sent whole is sure to be under way. */
bool roce_exceeds_depth(const struct roce_qp *qp, const struct verbena_ib *request)
{
    const struct roce_responder *responder = &qp->responder;
    uint32_t depth = qp->verbs->attr.max_dest_rd_atomic, under_way = 0;

    if (responder->resource_count - responder->first_pending < depth ||
        roce_continues_read(qp, request))
        return false;
    for (uint32_t index = responder->first_pending; index != responder->resource_count; index++) {
        const struct roce_resource *resource = resource_at(responder, index);

        under_way +=
            resource->pending && !resource->answered && (!resource->continues || !under_way);
    }
    return under_way >= depth;
}

bool roce_last_resource_is_atomic(const struct roce_qp *qp)
{
    return resource_at(&qp->responder, qp->responder.resource_count - 1)->atomic;
}

void roce_respond_again(struct roce_qp *qp, enum verbena_kind kind, uint32_t psn)
{
    struct roce_responder *responder = &qp->responder;
    bool atomic = roce_kind_is_atomic(kind);

    for (uint32_t age = 1; age <= responder->resource_slots; age++) {
        uint32_t index = responder->resource_count - age;
        struct roce_resource *resource = resource_at(responder, index);

        if (psn - resource->first_psn >= resource->psns || resource->atomic != atomic)
            continue;
        /* The replay comes from what was first asked for, so a duplicate cannot reach further. */
        resource->from_psn = resource->next_psn = psn;
        resource->pending = true;
        if (roce_before(index, responder->first_pending))
            responder->first_pending = index;
        return;
    }
}

static void start_response(struct roce_burst *burst, const struct roce_qp *qp, uint8_t opcode,
                           uint32_t psn, uint32_t msn)
{
    roce_burst_init(burst, qp, opcode, psn);
    burst->packet.syndrome = ROCE_PLAIN_ACK;
    burst->packet.msn = msn & VERBENA_PSN_MASK;
}

/* Sends the next burst of a response, and returns its length, or ROCE_NO_ROOM. */
static int32_t send_response(struct roce_sender sender, struct roce_qp *qp,
                             struct roce_resource *resource)
{
    uint32_t offset = (resource->next_psn - resource->first_psn) * qp->mtu;
    uint32_t rest = resource->atomic ? 0 : resource->length - offset;
    int32_t length = roce_room(sender, qp, UTIL_MIN(rest, ROCE_QUANTUM));
    struct verbs_iov iov;
    struct roce_burst burst;

    if (length < 0)
        return length;
    start_response(&burst, qp,
                   qp->service |
                       (resource->atomic ? VERBENA_OP_ATOMIC_ACK : VERBENA_OP_READ_RESPONSE_ONLY),
                   resource->next_psn, resource->msn);
    burst.packet.opcode = roce_part_opcode(
        burst.packet.opcode, resource->next_psn == resource->from_psn, (uint32_t)length == rest);
    burst.packet.original = resource->value;
    burst.packet.payload_length = (uint32_t)length;
    burst.data = &iov;
    iov.count = 1;
    iov.iov[0].iov_len = (size_t)length;

    enum verbs_refusal refusal = VERBS_ALLOWED;
    if (length && qp->service == VERBENA_XRC)
        refusal =
            verbs_xrc_map_read(qp->verbs, resource->srq_number, resource->rkey,
                               resource->value + offset, (uint32_t)length, &iov.iov[0].iov_base);
    else if (length)
        refusal = verbs_map_remote(qp->verbs, resource->rkey, resource->value + offset,
                                   (uint32_t)length, IBV_ACCESS_REMOTE_READ, &iov.iov[0].iov_base);
    if (!refusal && !roce_emit(sender, qp, &burst)) {
        verbs_qp_explain(qp->verbs,
                         "refused the peer's RDMA Read: the memory at %p was unmapped or protected "
                         "while it was registered",
                         iov.iov[0].iov_base);
        refusal = VERBS_MEMORY_GONE;
    }
    /* A stray duplicate may come long after its region has gone. */
    if (UTIL_UNLIKELY(refusal) && !resource->answered)
        roce_refuse(qp, refusal, resource->next_psn);
    resource->next_psn += roce_psns((uint32_t)length, qp->mtu);
    if (refusal || (uint32_t)length == rest) {
        resource->pending = false;
        resource->answered = true;
    }
    return length;
}

UTIL_OUT_OF_LINE enum roce_progress roce_send_responses(struct roce_qp *qp)
{
    struct roce_responder *responder = &qp->responder;

    for (uint32_t sent = 0; roce_responses_pending(qp);) {
        struct roce_resource *resource = resource_at(responder, responder->first_pending);

        if (!resource->pending) {
            responder->first_pending++;
            continue;
        }
        if (sent >= ROCE_QUANTUM)
            return ROCE_YIELDED;
        int32_t length = send_response(roce_choose(qp), qp, resource);
        if (length < 0)
            return ROCE_BLOCKED;
        sent += (uint32_t)length;
    }
    return ROCE_DONE;
}

static void UTIL_COLD count_nak(struct roce_qp *qp, uint8_t syndrome)
{
    if ((syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_RNR)
        VERBS_COUNT(qp->verbs, rnr_naks_sent, 1);
    else if (syndrome == VERBENA_NAK_SEQUENCE)
        VERBS_COUNT(qp->verbs, sequence_naks_sent, 1);
    else
        VERBS_COUNT(qp->verbs, naks_sent, 1);
}

static bool is_ack(uint8_t syndrome)
{
    return (syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_ACK;
}

/* An ACK names the last PSN that was executed, and a NAK the one that was not. */
static UTIL_INLINE bool send_ack(struct roce_sender sender, struct roce_qp *qp, uint8_t service)
{
    const struct roce_responder *responder = &qp->responder;
    uint8_t syndrome = responder->syndrome;
    struct roce_burst burst;

    if (UTIL_UNLIKELY(sender.room(sender.channel) == ROCE_NO_ROOM)) {
        qp->peer->full_since = qp->peer->full_since ?: engine_now(qp->engine);
        return false;
    }
    start_response(&burst, qp, service | VERBENA_OP_ACK, responder->epsn - is_ack(syndrome),
                   responder->msn);
    burst.packet.syndrome = syndrome;
    roce_emit(sender, qp, &burst);
    if (UTIL_UNLIKELY(!is_ack(syndrome)))
        count_nak(qp, syndrome);
    return true;
}

UTIL_OUT_OF_LINE bool roce_send_ack(struct roce_qp *qp)
{
    struct roce_sender sender = roce_choose(qp);

    return send_ack(sender, qp, qp->service);
}

enum roce_progress roce_send_owed_ack(roce_room_op *room, roce_send_op *send,
                                      struct roce_channel *channel, struct roce_qp *qp)
{
    struct roce_sender sender = {room, send, channel->link, channel};
    struct roce_responder *responder = &qp->responder;

    if (!responder->owes_ack || roce_responses_pending(qp))
        return ROCE_DONE;
    if (!(qp->service == VERBENA_RC ? send_ack(sender, qp, VERBENA_RC) : roce_send_ack(qp)))
        return ROCE_BLOCKED;
    responder->owes_ack = false;
    responder->unacked_messages = 0;
    if (responder->deferred_ack.queued && responder->penalty)
        responder->penalty--;
    engine_task_cancel(qp->engine, &responder->deferred_ack);
    return ROCE_DONE;
}

bool roce_defer_ack(struct roce_qp *qp)
{
    struct roce_responder *responder = &qp->responder;

    if (roce_responses_pending(qp))
        return UTIL_UNLIKELY(qp->verbs->worst != NULL) && worst_delays_responses(qp->verbs);
    if (!responder->owes_ack || !responder->may_defer || responder->unacked_messages != 1 ||
        responder->nak_sent)
        return false;
    if (UTIL_UNLIKELY(!qp->peer->has_final_acks)) {
        qp->roce->network->share_final_acks(qp->peer);
        return false;
    }
    if (responder->prompt_acks) {
        responder->prompt_acks--;
        return false;
    }
    if (!responder->deferred_ack.queued)
        responder->deferred_time = qp->engine->time;
    engine_task_when_idle(qp->engine, &responder->deferred_ack);
    if (qp->peer->link->expect_send) {
        struct roce_channel *channel = qp->roce->network->choose(qp->peer);

        if (channel->link->expect_send)
            channel->link->expect_send(channel);
    }
    return true;
}

/* The program did not reply after all. */
static void on_deferred_ack(struct engine_task *task)
{
    struct roce_qp *qp = UTIL_CONTAINER(task, struct roce_qp, responder.deferred_ack);
    struct roce_responder *responder = &qp->responder;

    responder->may_defer = false;
    roce_transmit(qp, false);
    roce_flush(qp->roce);
    if (engine_now(qp->engine) - responder->deferred_time > DEFERRED_TOO_LONG) {
        responder->prompt_acks = responder->penalty;
        responder->penalty = UTIL_MIN(4 * responder->penalty + PENALTY_STEP, MOST_PROMPT_ACKS);
    }
}

void roce_responder_reset(struct roce_qp *qp)
{
    struct roce_responder *responder = &qp->responder;

    engine_task_cancel(qp->engine, &responder->deferred_ack);
    roce_stall_clear(qp);
    free(responder->resources);
    *responder =
        (struct roce_responder){.syndrome = ROCE_PLAIN_ACK, .deferred_ack.run = on_deferred_ack};
}

void roce_send_final_ack(struct roce_qp *qp)
{
    struct roce_responder *responder = &qp->responder;
    struct roce_peer *peer = qp->peer;
    bool positive = is_ack(responder->syndrome);

    if (!roce_is_reliable(qp) || !peer || roce_responses_pending(qp))
        return;
    if (responder->owes_ack && roce_send_ack(qp))
        responder->owes_ack = false;
    roce_flush(qp->roce);
    /* Programs exit right after their last receive, and nobody would answer a retry. */
    if (peer->link->lossless || (positive && !responder->has_heard) ||
        !(roce_peer_has_shown_loss(peer) || (positive && !peer->local)))
        return;
    for (int i = 0; i < FINAL_ACK_REPEATS; i++) {
        roce_send_ack(qp);
        roce_flush(qp->roce);
    }
}
