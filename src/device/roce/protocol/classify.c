/* What kind of packet a QP is sending, and whether it has sent it before. */
#include "device/roce/classify.h"

#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"

static enum fault_packets kind_of(const struct verbena_ib *packet)
{
    switch (verbena_opcodes[packet->opcode].kind) {
    case VERBENA_KIND_SEND:
        return packet->dest_qp == 1 ? FAULT_CM : FAULT_SEND;
    case VERBENA_KIND_READ:
        return FAULT_READ;
    case VERBENA_KIND_COMPARE_SWAP:
    case VERBENA_KIND_FETCH_ADD:
        return FAULT_ATOMIC;
    case VERBENA_KIND_READ_RESPONSE:
    case VERBENA_KIND_ATOMIC_ACK:
        return FAULT_RESPONSE;
    case VERBENA_KIND_ACK:
        return (packet->syndrome & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_ACK ? FAULT_ACK
                                                                               : FAULT_NAK;
    case VERBENA_KIND_CNP:
        return FAULT_CNP;
    default: /* Atomic Write and Flush too */
        return FAULT_WRITE;
    }
}

/* Responses and ACKs go out in the order of their PSNs, so one mark serves both. */
static bool is_answered_again(struct roce_responder *responder, uint32_t psn)
{
    psn = roce_widen(psn, responder->epsn);
    if (responder->has_answered && !roce_before(responder->answered_psn, psn))
        return true;
    responder->has_answered = true;
    responder->answered_psn = psn;
    return false;
}

struct fault_packet roce_classify(struct roce_device *roce, uint32_t sender,
                                  const struct verbena_ib *packet)
{
    struct fault_packet class = {.kind = kind_of(packet), .qp = sender};
    struct verbs_qp *verbs = verbs_qp_find(roce->device, sender);
    struct roce_qp *qp = verbs && verbs->transport == &roce_transport ? roce_qp(verbs) : NULL;

    if (!qp || !roce_is_reliable(qp))
        return class;
    if (class.kind <= FAULT_ATOMIC)
        class.uncounted = verbena_psn_distance(packet->psn, qp->requester.next_psn) < 0;
    else if (class.kind <= FAULT_ACK)
        class.uncounted = is_answered_again(&qp->responder, packet->psn);
    return class;
}
