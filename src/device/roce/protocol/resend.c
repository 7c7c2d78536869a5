/* A packet has come that may be damaged. A reliable QP asks for it again instead of taking it. */
#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"

static void ask_requester(struct roce_qp *rq, uint32_t psn)
{
    struct roce_responder *responder = &rq->responder;

    /* A gap gets one NAK, and another only if its resend is in doubt too. */
    if (responder->nak_sent && psn != (responder->expected & VERBENA_PSN_MASK))
        return;
    responder->syndrome = VERBENA_NAK_SEQUENCE;
    responder->owes_ack = responder->nak_sent = true;
}

bool roce_ask_again(const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_qp *qp = verbs_qp_find(TEMPORARY_DEVICE, packet->dest_qp);
    struct roce_qp *rq = qp && qp->transport == &roce_transport ? roce_qp(qp) : NULL;

    if (!rq || !roce_is_reliable(rq) || qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR ||
        !util_address_equal(&arrival->route->source, &qp->path.destination) ||
        packet->opcode == VERBENA_OPCODE_CNP)
        return false;
    /* The two ends of a connection usually allow the same number of retries. */
    if (roce_may_send(rq) && !qp->attr.retry_cnt)
        return false;
    if (!(verbena_opcodes[packet->opcode].flags & VERBENA_RESPONSE))
        ask_requester(rq, packet->psn);
    else if (roce_may_send(rq) && rq->requester.acked != rq->requester.sent &&
             !rq->requester.rewound)
        roce_retry_after_loss(rq);
    roce_touch(rq);
    return true;
}
