/* Proof that the peer has read a burst, for a link that must leave its memory alone until then. */
#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"

static const struct roce_qp *find(uint32_t number)
{
    const struct verbs_qp *qp = verbs_qp_find(number);

    return qp && qp->transport == &roce_transport ? roce_qp(qp) : NULL;
}

void roce_void_receipts(struct roce_qp *rq)
{
    static uint64_t last;

    rq->receipt_serial = ++last;
}

bool roce_receipt_for(const struct roce_burst *burst, struct roce_receipt *receipt)
{
    const struct roce_qp *rq = burst->only_copy ? find(burst->flow) : NULL;

    if (!rq)
        return false;
    *receipt = (struct roce_receipt){
        .serial = rq->receipt_serial,
        .qp = burst->flow,
        .end = burst->packet.psn + roce_psns(burst->packet.payload_length, burst->mtu),
        .reply = rq->responder.first_pending,
        .is_reply = verbena_opcodes[burst->packet.opcode].flags & VERBENA_RESPONSE};
    return true;
}

/*
 * Nothing acknowledges a response, but later requests imply it. Over UDP, Verbena asks for no more
 * than a window at a time, and any other requester for no more Reads than we have slots. A peer on
 * this host is Verbena, and one on another could be either.
 */
static bool reply_is_delivered(const struct roce_qp *rq, const struct roce_receipt *receipt)
{
    const struct roce_responder *responder = &rq->responder;

    return !responder->fetch_by_ring &&
           verbena_psn_distance(responder->fetch_end, receipt->end) >=
               (int32_t)(ROCE_WINDOW_MOST / rq->mtu) &&
           (rq->peer->local || responder->reply_count - receipt->reply > responder->reply_slots);
}

bool roce_is_delivered(const struct roce_receipt *receipt)
{
    const struct roce_qp *rq = find(receipt->qp);

    if (!rq || rq->receipt_serial != receipt->serial)
        return false;
    return receipt->is_reply ? reply_is_delivered(rq, receipt)
                             : verbena_psn_distance(rq->requester.acked, receipt->end) >= 0;
}
