/*
 * Where CM messages go: to the process that listens for them or owns their communication ID. It
 * answers for those that nobody claims, and sends the disconnects of processes that end. No sockets
 * and no clock.
 */
#pragma once

#include "common/util/list.h"
#include "common/util/table.h"
#include "device/broker/protocol.h"

struct broker_claims {
    struct util_table services; /* of struct broker_service */
    struct util_table exit_messages;
    bool present;
};

struct broker_router {
    /* Passes a packet to a process. */
    void (*deliver)(uint8_t prefix, const struct broker_packet *packet);
    /* Sends a packet of the broker's own. It may come straight back in. */
    void (*transmit)(const struct broker_packet *packet);
    struct broker_claims claims[256];
    struct util_list exit_messages; /* of ended processes, until they are answered or given up */
    struct util_table unanswered;   /* the same, by communication ID */
};

void broker_router_init(struct broker_router *router);

/* Takes a LISTEN, UNLISTEN, ON_EXIT or CANCEL. Returns false if it is bad, or there are too many.
 */
bool broker_router_note(struct broker_router *router, uint8_t prefix,
                        const struct broker_message *message);

/* The process has gone: its listeners end and its exit messages fall due. */
void broker_router_disconnect(struct broker_router *router, uint8_t prefix);

/* Passes a packet on. Returns false if it is a CM message that nobody claims. */
bool broker_router_route(struct broker_router *router, const struct broker_packet *packet);

/* Answers such a message. */
void broker_router_refuse(struct broker_router *router, const struct broker_packet *packet);

/* Sends exit messages that are due. Returns when to call again, or UTIL_NEVER. */
uint64_t broker_router_run(struct broker_router *router, uint64_t now);
