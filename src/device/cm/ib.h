/* The InfiniBand CM on RoCE: what its files share. */
#pragma once

#include "device/broker/client.h"
#include "device/cm/exchange.h"
#include "device/cm/internal.h"

/* The handshake state of a connecting or connected id. Each has a hold on the broker. */
struct cm_ib_connection {
    struct cm_exchange exchange;
    struct cm_id *id; /* NULL once that is destroyed, while a DREQ is still unanswered */
    struct cm_path_record path;
    struct engine_timer timer;
    uint64_t opened;
    uint64_t peer_key; /* a passive side's, in the table of requests; else 0 */
};

/* ib_connection.c */

/* Makes a connection that has yet to start its exchange. Returns 0 or a negative errno. */
int cm_ib_open(const struct cm_path_record *path, bool needs_udp,
               struct cm_ib_connection **connection);

/* Call after anything is done to the exchange. It frees a connection that has no id and no work. */
void cm_ib_settle(struct cm_ib_connection *connection);

/* Files a passive side under the peer's address and communication ID. Returns 0 or -ENOMEM. */
int cm_ib_file(struct cm_ib_connection *connection, uint32_t remote_id);

/* Sends a message that belongs to no connection back the way that `packet` came. */
void cm_ib_answer(const struct broker_packet *packet, const struct verbena_cm *answer);

/* Takes a hold on the broker, and has it send us our messages. */
int cm_ib_hold(bool needs_udp);

/* ib_listener.c */

int cm_ib_listen(struct cm_id *id);
void cm_ib_unlisten(struct cm_id *id, bool forked);

/* Takes a REQ or SIDR_REQ that is not a repeat. */
void cm_ib_request(const struct broker_packet *packet, const struct verbena_cm *request);
