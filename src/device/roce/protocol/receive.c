/* The checks that every arrival passes before a QP acts on it. What fails them gets silence. */
#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"

enum {
    PKEY_NUMBER = 0x7fff
};

/* In healthy programs a first request can beat the move to RTR, and is simply sent again. */
#define LATE_FOR_RTR (100 * UTIL_MS)

/* The QPs that this round of arrivals may have given something to send. */
static struct util_list touched = {&touched, &touched};

void roce_touch(struct roce_qp *rq)
{
    if (util_list_empty(&rq->touched_node))
        util_list_append(&touched, &rq->touched_node);
}

void roce_trim(struct roce_arrival *arrival, uint32_t psns, uint32_t mtu)
{
    struct verbena_ib *packet = &arrival->packet;

    packet->opcode = roce_part_opcode(packet->opcode, false, true);
    packet->payload += (size_t)psns * mtu;
    packet->payload_length -= psns * mtu;
    arrival->psns -= psns;
}

static bool UTIL_COLD drop_in_state(struct verbs_qp *qp, const struct roce_arrival *arrival)
{
    struct roce_qp *rq = roce_qp(qp);

    if (!rq->responder.early_time)
        rq->responder.early_time = TEMPORARY_ENGINE->time;
    if (qp->state != IBV_QPS_ERR &&
        (!roce_is_reliable(rq) ||
         TEMPORARY_ENGINE->time - rq->responder.early_time >= LATE_FOR_RTR))
        verbs_qp_explain(qp, "dropped a packet from %s: the QP is not yet in RTR",
                         util_address_text(&arrival->route->source).text);
    return false;
}

static bool admit(struct roce_qp *rq, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_qp *qp = rq->qp;

    if (UTIL_UNLIKELY(qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR))
        return drop_in_state(qp, arrival);
    if (UTIL_UNLIKELY(rq->service != VERBENA_UD &&
                      !util_address_equal(&arrival->route->source, &qp->path.destination))) {
        VERBS_COUNT(qp, wrong_source, 1);
        verbs_qp_explain(qp, "dropped a packet from %s: the QP's peer is %s",
                         util_address_text(&arrival->route->source).text,
                         util_address_text(&qp->path.destination).text);
        return false;
    }
    if (UTIL_UNLIKELY((packet->pkey & PKEY_NUMBER) != (VERBS_PKEY & PKEY_NUMBER))) {
        VERBS_COUNT(qp, wrong_pkey, 1);
        return false;
    }
    if (UTIL_UNLIKELY(packet->opcode == VERBENA_OPCODE_CNP)) {
        VERBS_COUNT(qp, cnps_received, 1);
        if (roce_is_reliable(rq))
            roce_window_cut(rq->peer, false);
        return false;
    }
    if (UTIL_UNLIKELY((packet->opcode & VERBENA_SERVICE_MASK) != rq->service || packet->version)) {
        VERBS_COUNT(qp, malformed_packets, 1);
        verbs_qp_explain(
            qp,
            "dropped a packet with opcode 0x%02x, version %u: it is meant for another type of QP",
            packet->opcode, packet->version);
        return false;
    }
    return true;
}

void roce_receive_for(struct verbs_qp *qp, struct roce_arrival *arrival)
{
    struct roce_qp *rq = roce_qp(qp);
    bool response = verbena_opcodes[arrival->packet.opcode].flags & VERBENA_RESPONSE;

    VERBS_COUNT(qp, rx_packets, arrival->psns);
    VERBS_COUNT(qp, rx_bytes,
                roce_wire_bytes(&arrival->packet, arrival->psns, &arrival->route->source));
    if (UTIL_UNLIKELY(roce_is_congested(arrival->route)))
        VERBS_COUNT(qp, ecn_marks, arrival->psns);
    if (!admit(rq, arrival))
        return;
    if (rq->service == VERBENA_UD) {
        roce_take_datagram(rq, arrival);
        return;
    }
    if (UTIL_UNLIKELY(qp->ibv.qp_type == (response ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND))) {
        VERBS_COUNT(qp, malformed_packets, 1);
        return;
    }
    roce_touch(rq);
    if (response) {
        roce_take_response(rq, arrival);
        return;
    }
    verbs_qp_note_request(qp);
    roce_take_request(rq, arrival);
}

void roce_receive(struct roce_arrival *arrival)
{
    struct verbs_qp *qp = verbs_qp_find(TEMPORARY_DEVICE, arrival->packet.dest_qp);

    if (UTIL_LIKELY(qp && qp->transport == &roce_transport)) {
        roce_receive_for(qp, arrival);
        return;
    }
    TEMPORARY_DEVICE->counters.port->rx_packets += arrival->psns;
    TEMPORARY_DEVICE->counters.port->rx_bytes +=
        roce_wire_bytes(&arrival->packet, arrival->psns, &arrival->route->source);
    TEMPORARY_DEVICE->counters.port->unknown_qp += arrival->psns;
}

/* The program sees this round's completions only once the lock is free, and may then end at once.
 */
static bool ack_would_outlive_process(struct roce_qp *rq)
{
    return !roce_network->record_final_ack ||
           (rq->responder.has_heard && rq->qp->state != IBV_QPS_ERR &&
            roce_network->record_final_ack(rq));
}

void roce_receive_done(void)
{
    while (!util_list_empty(&touched)) {
        struct roce_qp *rq = util_list_first(&touched, struct roce_qp, touched_node);

        util_list_remove(&rq->touched_node);
        if (!ack_would_outlive_process(rq))
            rq->responder.may_defer = false;
        if (rq->requester.index != verbs_sq_tail(rq->qp) ||
            ((rq->responder.owes_ack || roce_replies_pending(rq)) && !roce_defer_ack(rq)))
            roce_transmit(rq, false);
    }
    roce_peers_resume();
    roce_network->flush();
}
