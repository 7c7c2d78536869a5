/* The checks that every arrival passes before a QP acts on it. What fails them gets silence. */
#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"
#include "device/verbs/gids.h"
#include "device/verbs/notice.h"
#include "wire/ib_codec.h"

enum {
    PKEY_NUMBER = 0x7fff,
    ECN_CE = 3,
    SHORTEST_RNR_TIMER = 1,
};

/* In healthy programs a first request can beat the move to RTR, and is simply sent again. */
#define LATE_FOR_RTR (100 * UTIL_MS)

/* Has the QP transmit at the end of this round of arrivals. */
static void touch(struct roce_qp *qp)
{
    if (util_list_empty(&qp->touched_node))
        util_list_append(&qp->roce->touched, &qp->touched_node);
}

void roce_trim(struct roce_arrival *arrival, uint32_t psns, uint32_t mtu)
{
    struct verbena_ib *packet = &arrival->packet;

    packet->opcode = roce_part_opcode(packet->opcode, false, true);
    packet->payload += (size_t)psns * mtu;
    packet->payload_length -= psns * mtu;
    arrival->psns -= psns;
}

static bool UTIL_COLD drop_in_state(struct roce_qp *qp, const struct in6_addr *source)
{
    struct verbs_qp *verbs = qp->verbs;

    if (verbs->state != IBV_QPS_ERR)
        verbs_publish_drop(verbs, SNAPSHOT_DROP_NOT_READY);
    if (!qp->responder.early_time)
        qp->responder.early_time = qp->engine->time;
    if (verbs->state != IBV_QPS_ERR &&
        (!roce_is_reliable(qp) || qp->engine->time - qp->responder.early_time >= LATE_FOR_RTR))
        verbs_qp_explain(verbs, "dropped a packet from %s: the QP is not yet in RTR",
                         util_address_text(source).text);
    return false;
}

static bool UTIL_COLD is_from_peer(struct roce_qp *qp, const struct verbena_route *route)
{
    struct verbs_qp *verbs = qp->verbs;
    bool v1 = verbs_gid_is_v1(verbs_gid_kind(verbs->device, route));

    if (!roce_has_peers_address(verbs, route))
        verbs_qp_explain(verbs, "dropped a packet from %s: the QP's peer is %s",
                         util_address_text(&route->source).text,
                         util_address_text(&verbs->path.destination).text);
    else if (v1 != verbs_gid_is_v1(verbs_gid_kind(verbs->device, &verbs->path)))
        verbs_qp_explain(verbs,
                         "dropped a packet from %s: it is RoCE v%d, and sgid_index %u is RoCE v%d; "
                         "both ends must choose alike",
                         util_address_text(&route->source).text, v1 ? 1 : 2,
                         verbs->attr.ah_attr.grh.sgid_index, v1 ? 2 : 1);
    else
        return true;
    /* Once the peer has been heard, this is somebody else. */
    if (!qp->responder.has_heard && !qp->requester.answered && !verbs->was_reset)
        verbs_notice(verbs, NULL, NOTICE_PATH_MISMATCH,
                     "packets come from %s as RoCE v%d, and this QP's dgid is %s with RoCE v%d",
                     util_address_text(&route->source).text, v1 ? 1 : 2,
                     util_address_text(&verbs->path.destination).text,
                     verbs_gid_is_v1(verbs_gid_kind(verbs->device, &verbs->path)) ? 1 : 2);
    VERBS_COUNT(verbs, wrong_source, 1);
    verbs_publish_drop(verbs, SNAPSHOT_DROP_STRANGER);
    return false;
}

/* A broker steers by QP number alone, and may serve several devices. */
static UTIL_OUT_OF_LINE bool is_for_another_device(struct roce_qp *qp,
                                                   const struct verbena_route *route)
{
    const struct in6_addr *destination = &route->destination;

    if (verbs_may_receive_at(qp->verbs->device, destination) ||
        roce_is_by_own_lid(qp->verbs, route))
        return false;
    VERBS_COUNT(qp->verbs, wrong_source, 1);
    verbs_qp_explain(qp->verbs, "dropped a packet to %s: that is not an address of %s",
                     util_address_text(destination).text, qp->verbs->device->ibv.name);
    return true;
}

static bool admit(struct roce_qp *qp, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_qp *verbs = qp->verbs;

    if (UTIL_UNLIKELY(!roce_may_receive(qp)))
        return drop_in_state(qp, &arrival->route->source);
    if (UTIL_UNLIKELY(!util_address_equal(&arrival->route->source, &qp->plain_source)) &&
        qp->service != VERBENA_UD && !is_from_peer(qp, arrival->route))
        return false;
    if (UTIL_UNLIKELY(verbs->device->shares_host) &&
        !util_address_equal(&arrival->route->destination, &verbs->path.source) &&
        is_for_another_device(qp, arrival->route))
        return false;
    if (UTIL_UNLIKELY((packet->pkey & PKEY_NUMBER) != (VERBS_PKEY & PKEY_NUMBER))) {
        VERBS_COUNT(qp->verbs, wrong_pkey, 1);
        __atomic_fetch_add(&qp->verbs->device->wrong_pkeys, 1, __ATOMIC_RELAXED);
        return false;
    }
    if (UTIL_UNLIKELY(packet->opcode == VERBENA_OPCODE_CNP)) {
        VERBS_COUNT(qp->verbs, cnps_received, 1);
        if (roce_is_reliable(qp))
            roce_window_cut(qp->peer, false);
        return false;
    }
    if (UTIL_UNLIKELY((packet->opcode & VERBENA_SERVICE_MASK) != qp->service || packet->version)) {
        VERBS_COUNT(qp->verbs, malformed_packets, 1);
        verbs_qp_explain(
            verbs,
            "dropped a packet with opcode 0x%02x, version %u: it is meant for another type of QP",
            packet->opcode, packet->version);
        return false;
    }
    return true;
}

/* It comes before `admit`, so it makes sure itself that a stranger gets no answer. */
static void take_mark(struct roce_qp *qp, const struct roce_arrival *arrival)
{
    VERBS_COUNT(qp->verbs, ecn_marks, arrival->psns);
    if (roce_may_receive(qp) && (arrival->packet.opcode & VERBENA_SERVICE_MASK) == qp->service &&
        arrival->packet.dest_qp != VERBENA_QP_MULTICAST &&
        (qp->service == VERBENA_UD ? arrival->packet.qkey == qp->verbs->attr.qkey
                                   : roce_has_peers_address(qp->verbs, arrival->route)))
        roce_notify_congestion(qp, arrival->route, arrival->packet.source_qp);
}

void roce_receive_for(struct verbs_qp *verbs, struct roce_arrival *arrival)
{
    struct roce_qp *qp = roce_qp(verbs);
    uint8_t service = arrival->packet.opcode & VERBENA_SERVICE_MASK;
    bool response = verbena_opcodes[arrival->packet.opcode].flags & VERBENA_RESPONSE;

    VERBS_COUNT(qp->verbs, rx_packets, arrival->psns);
    VERBS_COUNT(qp->verbs, rx_bytes,
                roce_wire_bytes(&arrival->packet, arrival->psns,
                                roce_outer_bytes(&arrival->route->source)));
    if (UTIL_UNLIKELY((arrival->route->traffic_class & ECN_CE) == ECN_CE))
        take_mark(qp, arrival);
    if (!admit(qp, arrival))
        return;
    if (service == VERBENA_UD) {
        roce_take_datagram(qp, arrival);
        return;
    }
    if (service == VERBENA_XRC &&
        verbs->ibv.qp_type == (response ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND)) {
        VERBS_COUNT(qp->verbs, malformed_packets, 1);
        return;
    }
    touch(qp);
    if (response) {
        roce_take_response(qp, arrival);
        return;
    }
    verbs_qp_note_request(verbs);
    if (service == VERBENA_XRC && qp->responder.stall.waits)
        roce_stall_add(qp, *arrival);
    else
        roce_take_request(qp, arrival);
}

void roce_resume(struct verbs_qp *verbs)
{
    struct roce_qp *qp = roce_qp(verbs);

    touch(qp);
    roce_stall_run(qp);
    roce_receive_done(qp->roce);
}

static struct verbs_qp *find_qp(const struct roce_device *roce, uint32_t number)
{
    struct verbs_qp *verbs = verbs_qp_find(roce->device, number);

    return verbs && verbs->transport == &roce_transport ? verbs : NULL;
}

void roce_receive(struct roce_device *roce, struct roce_arrival *arrival)
{
    struct verbs_qp *verbs = find_qp(roce, arrival->packet.dest_qp);

    if (UTIL_LIKELY(verbs != NULL)) {
        roce_receive_for(verbs, arrival);
        return;
    }
    struct counters_set *port = roce_port_counters(roce);

    port->rx_packets += arrival->psns;
    port->rx_bytes +=
        roce_wire_bytes(&arrival->packet, arrival->psns, roce_outer_bytes(&arrival->route->source));
    port->unknown_qp += arrival->psns;
}

static UTIL_INLINE void parse_and_receive(struct roce_device *roce,
                                          const struct verbena_route *route, uint8_t opcode,
                                          const uint8_t *headers, const uint8_t *payload,
                                          uint32_t length, uint32_t psns)
{
    struct roce_arrival arrival;

    wire_ib_read(&arrival.packet, headers, opcode, payload, length);
    arrival.route = route;
    arrival.psns = psns;
    arrival.ipv4_id = 0;
    roce_receive(roce, &arrival);
}

static UTIL_OUT_OF_LINE void receive_any(struct roce_device *roce,
                                         const struct verbena_route *route, const uint8_t *headers,
                                         const uint8_t *payload, uint32_t length, uint32_t mtu)
{
    parse_and_receive(roce, route, headers[0], headers, payload, length, roce_psns(length, mtu));
}

void roce_receive_raw(struct roce_device *roce, const struct verbena_route *route,
                      const uint8_t *headers, const uint8_t *payload, uint32_t length, uint32_t mtu)
{
    enum {
        SEND = VERBENA_RC | VERBENA_OP_SEND_ONLY,
        WRITE = VERBENA_RC | VERBENA_OP_WRITE_ONLY,
        ACK = VERBENA_RC | VERBENA_OP_ACK,
    };

    /*
     * These three do what receive_any does, with constants that let the compiler leave most out.
     * It cannot if a function that is out of line, even a cold one, gets a pointer to the arrival.
     */
    if (headers[0] == SEND && length <= ROCE_MIN_MTU)
        parse_and_receive(roce, route, SEND, headers, payload, length, 1);
    else if (headers[0] == ACK && length == 0)
        parse_and_receive(roce, route, ACK, headers, payload, 0, 1);
    else if (headers[0] == WRITE && length <= ROCE_MIN_MTU)
        parse_and_receive(roce, route, WRITE, headers, payload, length, 1);
    else
        receive_any(roce, route, headers, payload, length, mtu);
}

/*
 * An ACK or NAK has no payload, and one with a known syndrome for a PSN that is outstanding has had
 * the rest checked. It may not come again: its QP may have failed, or its program ended.
 */
static bool is_awaited_ack(const struct roce_qp *qp, const struct verbena_ib *packet)
{
    const struct roce_requester *requester = &qp->requester;
    uint32_t psn = roce_widen(packet->psn, requester->unacked_psn);
    uint8_t type = packet->syndrome & ~VERBENA_AETH_VALUE_MASK;
    bool is_nak = type == VERBENA_AETH_NAK && packet->syndrome <= VERBENA_NAK_INVALID_RD_REQUEST;

    if (packet->opcode != (qp->service | VERBENA_OP_ACK) || packet->payload_length ||
        requester->unacked_psn == requester->next_psn || !roce_before(psn, requester->next_psn))
        return false;
    /* A Read that fails midway may be refused at its start. */
    if (is_nak)
        return !roce_before(psn, verbs_sq_at(qp->verbs, verbs_sq_head(qp->verbs))->first_psn);
    return type == VERBENA_AETH_ACK && !roce_before(psn, requester->unacked_psn);
}

/* One that acknowledges nothing outstanding, as for roce_elicit_ack. To drop it loses nothing. */
static bool is_idle_ack(const struct roce_qp *qp, const struct verbena_ib *packet)
{
    uint32_t ahead = (packet->psn - qp->requester.unacked_psn) & VERBENA_PSN_MASK;

    return packet->opcode == (qp->service | VERBENA_OP_ACK) &&
           (packet->syndrome & ~VERBENA_AETH_VALUE_MASK) == VERBENA_AETH_ACK &&
           ahead >= qp->requester.next_psn - qp->requester.unacked_psn;
}

/* The two ends of a connection usually allow the same numbers of retries. */
static bool ask_for_request(struct roce_qp *qp, const struct verbena_ib *packet)
{
    struct roce_responder *responder = &qp->responder;
    bool expected = packet->psn == (responder->epsn & VERBENA_PSN_MASK);
    bool no_retries = roce_may_send(qp) && !qp->verbs->attr.retry_cnt;

    /* An RNR NAK uses up none of retry_cnt. A packet that is not the expected one is not executed.
     */
    if (no_retries && (!expected || !qp->verbs->attr.rnr_retry))
        return false;
    /* A gap gets one NAK, and another only if its resend is in doubt too. */
    if (!responder->nak_sent || expected) {
        responder->syndrome =
            no_retries ? VERBENA_AETH_RNR | SHORTEST_RNR_TIMER : VERBENA_NAK_SEQUENCE;
        responder->owes_ack = responder->nak_sent = true;
    }
    return true;
}

bool UTIL_COLD roce_ask_again(struct roce_device *roce, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_qp *verbs = find_qp(roce, packet->dest_qp);
    struct roce_qp *qp = verbs ? roce_qp(verbs) : NULL;

    if (!qp || !roce_is_reliable(qp) || !roce_may_receive(qp) ||
        !roce_has_peers_address(verbs, arrival->route) || packet->opcode == VERBENA_OPCODE_CNP)
        return false;
    if (!(verbena_opcodes[packet->opcode].flags & VERBENA_RESPONSE)) {
        if (!ask_for_request(qp, packet))
            return false;
    } else if (roce_may_send(qp) && is_awaited_ack(qp, packet)) {
        return false;
    } else if (roce_may_send(qp) && qp->requester.unacked_psn != qp->requester.next_psn &&
               !qp->requester.rewound && !is_idle_ack(qp, packet)) {
        roce_retry_after_loss(qp);
    }
    touch(qp);
    return true;
}

/*
 * When rxe resends, it also runs again the memory registrations that stand between the requests,
 * and fails its QP. The kernel's iSER, NVMe and NFS post those, and always connect through the CM.
 */
bool UTIL_COLD roce_ask_for_next(struct roce_device *roce, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    struct verbs_qp *verbs = find_qp(roce, packet->dest_qp);
    struct roce_qp *qp = verbs ? roce_qp(verbs) : NULL;

    /* With no retries at all the request is taken in any case. */
    if (!qp || !qp->by_cm || qp->service != VERBENA_RC || !roce_may_send(qp) ||
        !(verbs->attr.retry_cnt || verbs->attr.rnr_retry) ||
        !roce_has_peers_address(verbs, arrival->route) ||
        !(verbena_opcodes[packet->opcode].flags & VERBENA_REQUEST) ||
        packet->psn != (qp->responder.epsn & VERBENA_PSN_MASK) || !roce_elicit_ack(qp))
        return false;
    verbs_count_accommodation(verbs->device, verbs, VERBS_AVOIDED_RESEND);
    return true;
}

/* The program sees this round's completions once the lock is free, and may then end at once.
 * Returns whether the QP's final ACK is on record. */
static bool record_final_ack(struct roce_device *roce, struct roce_qp *qp)
{
    const struct roce_network *network = roce->network;

    if (UTIL_UNLIKELY(!qp->final_ack)) {
        if (!network->add_final_ack)
            return true;
        /* The network would send it as RoCE v2. */
        if (verbs_gid_is_v1(verbs_gid_kind(roce->device, &qp->verbs->path)))
            return false;
        if (!qp->responder.has_heard || qp->verbs->state == IBV_QPS_ERR ||
            !network->add_final_ack(roce, &qp->final_ack, qp->verbs, qp->service | VERBENA_OP_ACK))
            return false;
    }
    return network->record_final_ack(roce, qp->final_ack, qp->responder.epsn - 1,
                                     qp->responder.msn);
}

UTIL_OUT_OF_LINE UTIL_FLAT void roce_receive_done(struct roce_device *roce)
{
    while (!util_list_empty(&roce->touched)) {
        struct roce_qp *qp = util_list_first(&roce->touched, struct roce_qp, touched_node);

        util_list_remove(&qp->touched_node);
        if (!record_final_ack(roce, qp))
            qp->responder.may_defer = false;
        if (qp->requester.index != verbs_sq_tail(qp->verbs) ||
            ((qp->responder.owes_ack || roce_responses_pending(qp)) && !roce_defer_ack(qp)))
            roce_transmit(qp, false);
    }
    roce_peers_resume(roce);
    roce_flush(roce);
}
