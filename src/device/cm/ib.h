/* The InfiniBand CM on RoCE: what its files share. */
#pragma once

#include "device/broker/client.h"
#include "device/cm/exchange.h"
#include "device/cm/internal.h"
#include "device/cm/presence.h"

enum {
    CM_IB_PAST_REQUESTS = 1024,
};

/* The InfiniBand CM of one device. */
struct cm_ib {
    struct cm *cm;
    struct verbs_device *device;
    struct engine *engine;
    struct broker_receiver receiver;
    struct engine_hooks hooks;
    const struct broker_lease *lease; /* valid while there is a listener or a connection */
    struct util_table connections;    /* by our communication ID */
    struct util_table requests;       /* passive ones, by peer_key */
    uint64_t secret;                  /* in those keys */
    uint32_t last_id, id_stride;
    struct engine_timer peer_check;
    struct cm_presence presence; /* from a connection within the host until there is none at all */
    /* Requests whose ids have gone. A late copy of one must not become a new request. */
    struct past_request {
        uint64_t peer_key, until;
        uint16_t reason;
    } past[CM_IB_PAST_REQUESTS];
    unsigned next_past;
};

/* The handshake state of a connecting or connected id. Each has a hold on the broker. */
struct cm_ib_connection {
    struct cm_exchange exchange;
    struct cm_ib *ib;
    struct cm_id *id; /* NULL once that is destroyed, while a DREQ is still unanswered */
    struct cm_path_record path;
    struct engine_timer timer;
    uint64_t opened;
    uint64_t peer_key; /* a passive side's, in the table of requests; else 0 */
};

/* ib_connection.c */

/* Makes a connection that has yet to start its exchange. Returns 0 or a negative errno. */
int cm_ib_open(struct cm *cm, struct verbs_device *device, const struct cm_path_record *path,
               bool needs_udp, struct cm_ib_connection **connection);

/* Call after anything is done to the exchange. It frees a connection that has no id and no work. */
void cm_ib_update(struct cm_ib_connection *connection);

/* Files a passive side under the peer's address and communication ID. Returns 0 or -ENOMEM. */
int cm_ib_file(struct cm_ib_connection *connection, uint32_t remote_id);

/* Sends a message that belongs to no connection back the way that `packet` came. */
void cm_ib_answer(struct cm_ib *ib, const struct broker_packet *packet,
                  const struct verbena_cm *answer);

/* Takes a hold on the device's broker, which it may wait for, and has it send us our messages. */
int cm_ib_hold(struct cm *cm, struct verbs_device *device, bool needs_udp);

/* ib_listener.c */

int cm_ib_listen(struct cm_id *id);
void cm_ib_unlisten(struct cm_id *id);
void cm_ib_forget_listener(struct cm_id *id);

/* Takes a REQ or SIDR_REQ that is not a repeat. */
void cm_ib_request(struct cm_ib *ib, const struct broker_packet *packet,
                   const struct verbena_cm *request);
