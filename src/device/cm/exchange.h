/*
 * One exchange of the InfiniBand CM: a connection from its REQ to the end of its time-wait, or one
 * SIDR query. It has no sockets and no clock: messages and the time come in, and messages, events
 * and a deadline go out. The states have the specification's names.
 */
#pragma once

#include <verbena/wire.h>

#include "common/util/clock.h"
#include "device/cm/handshake.h"

/* How long a message is repeated before the peer counts as unreachable. */
#define CM_EXCHANGE_PATIENCE (12 * UTIL_SECOND)
#define CM_EXCHANGE_QUIET_TIME UTIL_SECOND

enum cm_exchange_state {
    CM_EXCHANGE_IDLE,
    CM_EXCHANGE_REQ_SENT, /* a SIDR_REQ too */
    CM_EXCHANGE_REQ_RCVD, /* likewise */
    CM_EXCHANGE_REP_SENT,
    CM_EXCHANGE_REP_RCVD,
    CM_EXCHANGE_ESTABLISHED,
    CM_EXCHANGE_DREQ_SENT,
    CM_EXCHANGE_TIMEWAIT,
    CM_EXCHANGE_ANSWERED, /* over, and `last` is a REJ or SIDR_REP for whoever asks again */
    CM_EXCHANGE_CLOSED,
};

struct cm_exchange;

/* None of these may call the exchange back. */
struct cm_exchange_calls {
    /* Sends VERBENA_MAD_SIZE bytes. */
    void (*send)(struct cm_exchange *exchange, const uint8_t *mad);
    /* `parameters` may be NULL. */
    void (*report)(struct cm_exchange *exchange, enum cm_event_type type, int status,
                   const struct cm_parameters *parameters);
    /* From now on this is what the peer must hear if the process dies; NULL for nothing. */
    void (*exit_message)(struct cm_exchange *exchange, const struct verbena_cm *message);
};

struct cm_exchange {
    /* The owner fills these in, and zeroes the rest. */
    const struct cm_exchange_calls *calls;
    uint32_t local_id;
    uint32_t receive_psn;
    uint64_t guid;

    enum cm_exchange_state state;
    bool datagram;
    bool disconnected; /* it has ended as a connection, not as a failed attempt */
    bool extended;     /* an MRA has lengthened the current wait */
    uint32_t remote_id;
    uint64_t transaction, service_id;

    uint32_t vendor_id; /* of the ECE options in the REQ */

    /* What has been agreed for the QP. */
    uint32_t local_qp, remote_qp;
    uint32_t send_psn;
    uint8_t path_mtu;
    uint8_t responder_resources, initiator_depth;
    uint8_t retry_count, rnr_retry_count;
    uint8_t peer_rnr_retry_count; /* what we have told the peer to use, or expect to */

    uint64_t deadline; /* when cm_exchange_expire is due, or UTIL_NEVER */
    uint64_t pause, give_up;
    uint8_t last[VERBENA_MAD_SIZE]; /* the message to repeat */
};

/* The room for a program's private data in a type of message. */
size_t cm_exchange_room(enum verbena_cm_type type);

/*
 * Starts the active side. `request` is a REQ or SIDR_REQ with its service ID, transport, path and
 * MTU. Here and below, the private data must fit.
 */
void cm_exchange_connect(struct cm_exchange *exchange, const struct verbena_cm *request,
                         const struct verbena_cm_ip *header, const struct cm_parameters *offer,
                         uint64_t now);

/* What a received REQ, REP, REJ or SIDR message offers, as the receiver sees it. */
struct cm_parameters cm_exchange_offer(const struct verbena_cm *message);

/* Starts the passive side. */
void cm_exchange_requested(struct cm_exchange *exchange, const struct verbena_cm *request);

/* What the program does. In a state where it makes no sense, each does nothing. */
void cm_exchange_accept(struct cm_exchange *exchange, const struct cm_parameters *offer,
                        uint64_t now);
void cm_exchange_reject(struct cm_exchange *exchange, const struct cm_parameters *offer,
                        uint16_t reason);
void cm_exchange_confirm(struct cm_exchange *exchange);
void cm_exchange_notify(struct cm_exchange *exchange);
void cm_exchange_disconnect(struct cm_exchange *exchange, uint64_t now);

/* The program has destroyed the id. Only in DREQ_SENT is anything left to do afterwards. */
void cm_exchange_abandon(struct cm_exchange *exchange, uint64_t now);

/* The peer is known to be dead. */
void cm_exchange_peer_died(struct cm_exchange *exchange, uint64_t now);

/* Takes any message from the peer's address that names this exchange. */
void cm_exchange_receive(struct cm_exchange *exchange, const struct verbena_cm *message,
                         uint64_t now);
void cm_exchange_expire(struct cm_exchange *exchange, uint64_t now);
