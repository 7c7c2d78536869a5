#include "device/cm/exchange.h"

#include <endian.h>

#include "device/verbs/capabilities.h"

/* A message is repeated early at first, since a loss is likelier than a slow peer. */
#define FIRST_PAUSE (100 * UTIL_MS)
#define LONGEST_PAUSE UTIL_SECOND
#define PAUSE_AFTER_MRA (4 * UTIL_SECOND)

/* Timeouts on the wire are exponents: 4.096 microseconds times 2^n. */
enum {
    RESPONSE_TIMEOUT = 18, /* LONGEST_PAUSE */
    SERVICE_TIMEOUT = 24,  /* 69 s for a program to answer an event */
    LONGEST_SERVICE_TIMEOUT = 26,
    TARGET_ACK_DELAY = 15,
    MAX_CM_RETRIES = 15,
    MAX_RETRY_COUNT = 7,
    MTU_SHIFT = 4, /* in the information of a REJ for the path MTU */
};

static bool has_ip_header(uint16_t type)
{
    return type == VERBENA_CM_REQ || type == VERBENA_CM_SIDR_REQ;
}

size_t cm_exchange_room(enum verbena_cm_type type)
{
    return verbena_cm_private_size(type) - (has_ip_header(type) ? VERBENA_CM_IP_SIZE : 0);
}

struct cm_parameters cm_exchange_offer(const struct verbena_cm *message)
{
    size_t length = cm_exchange_room(message->mad.attribute);
    struct cm_parameters offer = {
        .qp_number = message->qp,
        .qkey = message->qkey,
        .responder_resources = message->initiator_depth,
        .initiator_depth = message->responder_resources,
        .retry_count = message->retry_count,
        .rnr_retry_count = message->rnr_retry_count,
        .flow_control = message->flow_control,
        .srq = message->srq,
        .ece.vendor_id = message->vendor_id,
        .ece.options = message->vendor_id ? message->mad.attribute_modifier : 0,
        .private_length = length,
    };

    memcpy(offer.private_data, message->private_data + message->private_length - length, length);
    return offer;
}

/* Messages out */

static struct verbena_cm message_of(const struct cm_exchange *exchange, enum verbena_cm_type type)
{
    return (struct verbena_cm){
        .mad = {.attribute = type, .transaction_id = exchange->transaction},
        .local_id = exchange->local_id,
        .remote_id = exchange->remote_id,
    };
}

/* The fields that a REQ and a REP have in common. */
static void put_offer(struct cm_exchange *exchange, struct verbena_cm *message,
                      const struct cm_parameters *offer)
{
    message->ca_guid = exchange->guid;
    message->starting_psn = exchange->receive_psn;
    message->qp = exchange->local_qp = offer->qp_number;
    message->responder_resources = exchange->responder_resources = offer->responder_resources;
    message->initiator_depth = exchange->initiator_depth = offer->initiator_depth;
    message->rnr_retry_count = UTIL_MIN(offer->rnr_retry_count, MAX_RETRY_COUNT);
    exchange->peer_rnr_retry_count = message->rnr_retry_count;
    message->flow_control = offer->flow_control;
    message->srq = offer->srq;
}

static void put_ece(struct verbena_cm *message, const struct ibv_ece *ece)
{
    message->vendor_id = ece->vendor_id;
    message->mad.attribute_modifier = ece->options;
}

/*
 * librdmacm fails a connection whose REP names another vendor than its REQ did. So between the
 * device and an adapter the REP counts as having no ECE. What programs set themselves passes.
 */
static bool is_foreign(uint32_t our_vendor, uint32_t their_vendor)
{
    return our_vendor != their_vendor && (!our_vendor || our_vendor == VERBS_VENDOR_ID);
}

static void take_offer(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    exchange->remote_id = message->local_id;
    exchange->remote_qp = message->qp;
    exchange->send_psn = message->starting_psn;
    exchange->responder_resources = message->initiator_depth;
    exchange->initiator_depth = message->responder_resources;
    exchange->rnr_retry_count = message->rnr_retry_count;
}

static struct verbena_cm rej_of(const struct cm_exchange *exchange, uint16_t reason)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_REJ);

    message.reason = reason;
    message.answered = exchange->state == CM_EXCHANGE_REQ_RCVD   ? VERBENA_CM_ANSWERS_REQ
                       : exchange->state == CM_EXCHANGE_REP_RCVD ? VERBENA_CM_ANSWERS_REP
                                                                 : VERBENA_CM_ANSWERS_OTHER;
    return message;
}

/* The peer may not have told us its ID, so it finds the connection by ours and our GUID. */
static struct verbena_cm timeout_rej_of(const struct cm_exchange *exchange, uint64_t *guid)
{
    struct verbena_cm message = rej_of(exchange, VERBENA_CM_REJ_TIMEOUT);

    *guid = htobe64(exchange->guid);
    message.info = (const uint8_t *)guid;
    message.info_length = sizeof(*guid);
    return message;
}

static struct verbena_cm dreq_of(const struct cm_exchange *exchange)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_DREQ);

    message.mad.transaction_id = ~exchange->transaction;
    message.qp = exchange->remote_qp;
    return message;
}

static void send_dreq_on_exit(struct cm_exchange *exchange)
{
    struct verbena_cm message = dreq_of(exchange);

    exchange->calls->exit_message(exchange, &message);
}

static void send_once(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    uint8_t mad[VERBENA_MAD_SIZE];

    verbena_cm_build(mad, message);
    exchange->calls->send(exchange, mad);
}

static void send_again(struct cm_exchange *exchange)
{
    exchange->calls->send(exchange, exchange->last);
}

static void enter(struct cm_exchange *exchange, enum cm_exchange_state state)
{
    exchange->state = state;
    exchange->deadline = UTIL_NEVER;
}

static void send_and_keep(struct cm_exchange *exchange, const struct verbena_cm *message,
                          enum cm_exchange_state state)
{
    enter(exchange, state);
    verbena_cm_build(exchange->last, message);
    send_again(exchange);
}

static void send_until_answered(struct cm_exchange *exchange, const struct verbena_cm *message,
                                enum cm_exchange_state state, uint64_t now)
{
    send_and_keep(exchange, message, state);
    exchange->extended = false;
    exchange->pause = FIRST_PAUSE;
    exchange->deadline = now + FIRST_PAUSE;
    exchange->give_up = now + CM_EXCHANGE_PATIENCE;
}

static void send_final(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    send_and_keep(exchange, message, CM_EXCHANGE_ANSWERED);
    exchange->calls->exit_message(exchange, NULL);
}

static void send_mra(struct cm_exchange *exchange, enum verbena_cm_answered answered)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_MRA);

    message.answered = answered;
    message.service_timeout = SERVICE_TIMEOUT;
    send_once(exchange, &message);
}

static void send_sidr_rep(struct cm_exchange *exchange, const struct cm_parameters *offer,
                          enum verbena_sidr_status status)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_SIDR_REP);

    message.local_id = exchange->remote_id;
    message.service_id = exchange->service_id;
    message.status = status;
    if (status == VERBENA_SIDR_SUCCESS) {
        message.qp = offer->qp_number;
        message.qkey = offer->qkey ? offer->qkey : CM_UDP_QKEY;
    }
    message.private_data = offer->private_data;
    message.private_length = offer->private_length;
    send_final(exchange, &message);
}

/* Endings */

static void fail(struct cm_exchange *exchange, enum cm_event_type type, int status,
                 const struct cm_parameters *parameters)
{
    enter(exchange, CM_EXCHANGE_CLOSED);
    exchange->calls->exit_message(exchange, NULL);
    exchange->calls->report(exchange, type, status, parameters);
}

static void finish(struct cm_exchange *exchange, int status, uint64_t now)
{
    enter(exchange, CM_EXCHANGE_TIMEWAIT);
    exchange->deadline = now + CM_EXCHANGE_QUIET_TIME;
    exchange->disconnected = true;
    exchange->calls->exit_message(exchange, NULL);
    exchange->calls->report(exchange, CM_EVENT_DISCONNECTED, status, NULL);
}

static void give_up(struct cm_exchange *exchange)
{
    uint64_t guid;
    struct verbena_cm message = timeout_rej_of(exchange, &guid);

    if (exchange->datagram)
        enter(exchange, CM_EXCHANGE_CLOSED);
    else
        send_final(exchange, &message);
}

/* What the program does */

void cm_exchange_connect(struct cm_exchange *exchange, const struct verbena_cm *request,
                         const struct verbena_cm_ip *header, const struct cm_parameters *offer,
                         uint64_t now)
{
    uint8_t private_data[VERBENA_CM_PRIVATE_MAX];
    struct verbena_cm message = *request;
    size_t used = verbena_cm_ip_build(private_data, header);

    memcpy(private_data + used, offer->private_data, offer->private_length);
    exchange->datagram = request->mad.attribute == VERBENA_CM_SIDR_REQ;
    exchange->transaction = (uint64_t)exchange->receive_psn << 32 | exchange->local_id;
    exchange->service_id = request->service_id;
    exchange->path_mtu = request->path_mtu;
    put_offer(exchange, &message, offer);
    exchange->vendor_id = offer->ece.vendor_id;
    if (!exchange->datagram)
        put_ece(&message, &offer->ece);
    message.mad.transaction_id = exchange->transaction;
    message.local_id = exchange->local_id;
    message.pkey = VERBENA_PKEY_DEFAULT;
    message.retry_count = exchange->retry_count = UTIL_MIN(offer->retry_count, MAX_RETRY_COUNT);
    message.remote_response_timeout = message.local_response_timeout = RESPONSE_TIMEOUT;
    message.max_cm_retries = MAX_CM_RETRIES;
    message.private_data = private_data;
    message.private_length = used + offer->private_length;
    if (!exchange->datagram) {
        uint64_t guid;
        struct verbena_cm exit_message = timeout_rej_of(exchange, &guid);

        exchange->calls->exit_message(exchange, &exit_message);
    }
    send_until_answered(exchange, &message, CM_EXCHANGE_REQ_SENT, now);
}

void cm_exchange_requested(struct cm_exchange *exchange, const struct verbena_cm *request)
{
    enter(exchange, CM_EXCHANGE_REQ_RCVD);
    take_offer(exchange, request);
    exchange->datagram = request->mad.attribute == VERBENA_CM_SIDR_REQ;
    exchange->transaction = request->mad.transaction_id;
    exchange->service_id = request->service_id;
    exchange->path_mtu = request->path_mtu;
    exchange->vendor_id = request->vendor_id;
    exchange->retry_count = request->retry_count;
    exchange->peer_rnr_retry_count = request->rnr_retry_count;
    if (!exchange->datagram) {
        struct verbena_cm exit_message = rej_of(exchange, VERBENA_CM_REJ_CONSUMER);

        exchange->calls->exit_message(exchange, &exit_message);
    }
}

void cm_exchange_accept(struct cm_exchange *exchange, const struct cm_parameters *offer,
                        uint64_t now)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_REP);

    if (exchange->state != CM_EXCHANGE_REQ_RCVD)
        return;
    if (exchange->datagram) {
        send_sidr_rep(exchange, offer, VERBENA_SIDR_SUCCESS);
        return;
    }
    put_offer(exchange, &message, offer);
    if (!is_foreign(offer->ece.vendor_id, exchange->vendor_id))
        put_ece(&message, &offer->ece);
    message.target_ack_delay = TARGET_ACK_DELAY;
    message.private_data = offer->private_data;
    message.private_length = offer->private_length;
    send_dreq_on_exit(exchange);
    send_until_answered(exchange, &message, CM_EXCHANGE_REP_SENT, now);
}

void cm_exchange_reject(struct cm_exchange *exchange, const struct cm_parameters *offer,
                        uint16_t reason)
{
    struct verbena_cm message = rej_of(exchange, reason);

    if (exchange->state != CM_EXCHANGE_REQ_RCVD && exchange->state != CM_EXCHANGE_REP_RCVD)
        return;
    message.private_data = offer->private_data;
    message.private_length = offer->private_length;
    if (exchange->datagram)
        send_sidr_rep(exchange, offer, VERBENA_SIDR_REJECT);
    else
        send_final(exchange, &message);
}

void cm_exchange_confirm(struct cm_exchange *exchange)
{
    struct verbena_cm message = message_of(exchange, VERBENA_CM_RTU);

    if (exchange->state != CM_EXCHANGE_REP_RCVD)
        return;
    send_dreq_on_exit(exchange);
    send_and_keep(exchange, &message, CM_EXCHANGE_ESTABLISHED);
}

void cm_exchange_notify(struct cm_exchange *exchange)
{
    if (exchange->state != CM_EXCHANGE_REP_SENT)
        return;
    enter(exchange, CM_EXCHANGE_ESTABLISHED);
    exchange->calls->report(exchange, CM_EVENT_ESTABLISHED, 0, NULL);
}

/* After our REP the peer may count itself connected, so it is owed a DREQ rather than a REJ. */
void cm_exchange_disconnect(struct cm_exchange *exchange, uint64_t now)
{
    struct verbena_cm message = dreq_of(exchange);

    if (exchange->state == CM_EXCHANGE_ESTABLISHED || exchange->state == CM_EXCHANGE_REP_SENT)
        send_until_answered(exchange, &message, CM_EXCHANGE_DREQ_SENT, now);
}

void cm_exchange_abandon(struct cm_exchange *exchange, uint64_t now)
{
    static const struct cm_parameters nothing;

    if (exchange->state == CM_EXCHANGE_REQ_SENT)
        give_up(exchange);
    cm_exchange_reject(exchange, &nothing, VERBENA_CM_REJ_CONSUMER);
    cm_exchange_disconnect(exchange, now);
}

void cm_exchange_peer_died(struct cm_exchange *exchange, uint64_t now)
{
    switch (exchange->state) {
    case CM_EXCHANGE_REQ_SENT:
    case CM_EXCHANGE_REQ_RCVD:
        fail(exchange, CM_EVENT_REJECTED, VERBENA_CM_REJ_CONSUMER, NULL);
        break;
    case CM_EXCHANGE_REP_SENT:
        /* Only a connected peer disconnects: the RTU was lost, or overtaken. */
        cm_exchange_notify(exchange);
        UTIL_FALLTHROUGH;
    case CM_EXCHANGE_REP_RCVD:
    case CM_EXCHANGE_ESTABLISHED:
    case CM_EXCHANGE_DREQ_SENT:
        finish(exchange, 0, now);
        break;
    default:
        break;
    }
}

/* Messages in */

static void on_req(struct cm_exchange *exchange)
{
    if (exchange->state == CM_EXCHANGE_REP_SENT || exchange->state == CM_EXCHANGE_ANSWERED)
        send_again(exchange);
    else if (exchange->state == CM_EXCHANGE_REQ_RCVD && !exchange->datagram)
        send_mra(exchange, VERBENA_CM_ANSWERS_REQ);
}

static void on_rep(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    struct cm_parameters offer = cm_exchange_offer(message);
    struct verbena_cm rtu = message_of(exchange, VERBENA_CM_RTU);

    switch (exchange->state) {
    case CM_EXCHANGE_REQ_SENT:
        enter(exchange, CM_EXCHANGE_REP_RCVD);
        take_offer(exchange, message);
        if (is_foreign(exchange->vendor_id, offer.ece.vendor_id))
            offer.ece = (struct ibv_ece){0};
        exchange->calls->report(exchange, CM_EVENT_CONNECT_RESPONSE, 0, &offer);
        break;
    case CM_EXCHANGE_REP_RCVD:
        send_mra(exchange, VERBENA_CM_ANSWERS_REP);
        break;
    case CM_EXCHANGE_ESTABLISHED:
    case CM_EXCHANGE_DREQ_SENT:
        send_once(exchange, &rtu);
        break;
    case CM_EXCHANGE_ANSWERED:
        send_again(exchange);
        break;
    default:
        break;
    }
}

/* Only the first MRA counts, so that a peer cannot keep us waiting for ever. */
static void on_mra(struct cm_exchange *exchange, const struct verbena_cm *message, uint64_t now)
{
    enum cm_exchange_state waiting =
        message->answered == VERBENA_CM_ANSWERS_REQ ? CM_EXCHANGE_REQ_SENT : CM_EXCHANGE_REP_SENT;
    uint64_t asked = UINT64_C(4096) << UTIL_MIN(message->service_timeout, LONGEST_SERVICE_TIMEOUT);

    if (exchange->state != waiting || exchange->extended)
        return;
    exchange->extended = true;
    exchange->give_up = now + asked + CM_EXCHANGE_PATIENCE;
    exchange->pause = PAUSE_AFTER_MRA;
    exchange->deadline = now + PAUSE_AFTER_MRA;
}

/* Asks again with the path MTU that a REJ names, if that is smaller. Returns whether it was dealt
 * with. */
static bool lower_mtu(struct cm_exchange *exchange, const struct verbena_cm *rej, uint64_t now)
{
    uint8_t mtu = rej->info_length ? rej->info[0] >> MTU_SHIFT : 0, copy[VERBENA_MAD_SIZE];
    struct verbena_cm request;

    if (rej->reason != VERBENA_CM_REJ_INVALID_MTU || !mtu || mtu > exchange->path_mtu)
        return false;
    /* The same MTU again is the answer to an earlier copy of the REQ. */
    if (mtu < exchange->path_mtu) {
        verbena_cm_parse(&request, memcpy(copy, exchange->last, sizeof(copy)), sizeof(copy));
        request.path_mtu = exchange->path_mtu = mtu;
        send_until_answered(exchange, &request, CM_EXCHANGE_REQ_SENT, now);
    }
    return true;
}

static void on_rej(struct cm_exchange *exchange, const struct verbena_cm *message, uint64_t now)
{
    struct cm_parameters offer = cm_exchange_offer(message);

    switch (exchange->state) {
    case CM_EXCHANGE_REQ_SENT:
        if (lower_mtu(exchange, message, now))
            break;
        UTIL_FALLTHROUGH;
    case CM_EXCHANGE_REQ_RCVD:
    case CM_EXCHANGE_REP_SENT:
    case CM_EXCHANGE_REP_RCVD:
        fail(exchange, CM_EVENT_REJECTED, message->reason, &offer);
        break;
    case CM_EXCHANGE_ESTABLISHED:
    case CM_EXCHANGE_DREQ_SENT:
        finish(exchange, 0, now);
        break;
    default:
        break;
    }
}

static void on_dreq(struct cm_exchange *exchange, const struct verbena_cm *message, uint64_t now)
{
    struct verbena_cm drep = message_of(exchange, VERBENA_CM_DREP);

    if (message->qp != exchange->local_qp)
        return;
    drep.mad.transaction_id = message->mad.transaction_id;
    drep.remote_id = message->local_id;
    send_once(exchange, &drep);
    cm_exchange_peer_died(exchange, now);
}

static void on_sidr_rep(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    struct cm_parameters offer = cm_exchange_offer(message);

    if (exchange->state != CM_EXCHANGE_REQ_SENT)
        return;
    enter(exchange, CM_EXCHANGE_CLOSED);
    exchange->calls->report(exchange, message->status ? CM_EVENT_UNREACHABLE : CM_EVENT_ESTABLISHED,
                            message->status, &offer);
}

/* Once we know the peer's ID, its messages must carry it. */
static bool is_from_peer(const struct cm_exchange *exchange, const struct verbena_cm *message)
{
    uint16_t type = message->mad.attribute;

    if (exchange->datagram != (type == VERBENA_CM_SIDR_REQ || type == VERBENA_CM_SIDR_REP))
        return false;
    return exchange->state == CM_EXCHANGE_REQ_SENT || message->local_id == exchange->remote_id ||
           (exchange->state >= CM_EXCHANGE_ANSWERED && !exchange->remote_id);
}

void cm_exchange_receive(struct cm_exchange *exchange, const struct verbena_cm *message,
                         uint64_t now)
{
    if (!is_from_peer(exchange, message))
        return;
    switch (message->mad.attribute) {
    case VERBENA_CM_REQ:
    case VERBENA_CM_SIDR_REQ:
        on_req(exchange);
        break;
    case VERBENA_CM_MRA:
        on_mra(exchange, message, now);
        break;
    case VERBENA_CM_REJ:
        on_rej(exchange, message, now);
        break;
    case VERBENA_CM_REP:
        on_rep(exchange, message);
        break;
    case VERBENA_CM_RTU:
        cm_exchange_notify(exchange);
        break;
    case VERBENA_CM_DREQ:
        on_dreq(exchange, message, now);
        break;
    case VERBENA_CM_DREP:
        if (exchange->state == CM_EXCHANGE_DREQ_SENT)
            finish(exchange, 0, now);
        break;
    default:
        on_sidr_rep(exchange, message);
        break;
    }
}

void cm_exchange_expire(struct cm_exchange *exchange, uint64_t now)
{
    if (now < exchange->deadline)
        return;
    if (exchange->state == CM_EXCHANGE_TIMEWAIT) {
        enter(exchange, CM_EXCHANGE_CLOSED);
        exchange->calls->report(exchange, CM_EVENT_TIMEWAIT_EXIT, 0, NULL);
    } else if (now < exchange->give_up) {
        if (exchange->pause < LONGEST_PAUSE)
            exchange->pause = UTIL_MIN(2 * exchange->pause, LONGEST_PAUSE);
        exchange->deadline = UTIL_MIN(now + exchange->pause, exchange->give_up);
        send_again(exchange);
    } else if (exchange->state == CM_EXCHANGE_DREQ_SENT) {
        finish(exchange, -ETIMEDOUT, now);
    } else {
        give_up(exchange);
        exchange->calls->report(exchange, CM_EVENT_UNREACHABLE, -ETIMEDOUT, NULL);
    }
}
