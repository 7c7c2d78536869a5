/* A CM message as a whole RoCEv2 packet to QP 1. No I/O. */
#pragma once

#include <verbena/wire.h>

enum {
    BROKER_DETH_SIZE = 8,
    BROKER_PACKET_SIZE = VERBENA_BTH_SIZE + BROKER_DETH_SIZE + VERBENA_MAD_SIZE + VERBENA_ICRC_SIZE,
};

struct broker_packet {
    struct verbena_route route;
    uint16_t ip_id;
    uint8_t bytes[BROKER_PACKET_SIZE];
};

/* Builds the packet for packet->route, which the caller has filled in. */
void broker_packet_build(struct broker_packet *packet, const struct verbena_cm *message);

/* Whether it is a CM message for QP 1. The message points into the packet. The ICRC is not read. */
bool broker_packet_parse(const struct broker_packet *packet, struct verbena_cm *message);

/* Checks the ICRC of a received packet, and works out packet->ip_id. */
bool broker_packet_verify(struct broker_packet *packet);

/* The route of an answer. */
struct verbena_route broker_route_back(const struct verbena_route *route);

/* A communication ID starts with its process's prefix, as a QP number does. */
static inline uint8_t broker_id_prefix(uint32_t id)
{
    return id >> 24;
}

/*
 * The answer to a message that nobody claims: a request for a port without a listener, or a message
 * for a connection that has gone. Returns false if the answer is silence.
 */
bool broker_answer_unclaimed(const struct verbena_cm *message, struct verbena_cm *answer);

/* What a listener listens on. The address may be :: or ::ffff:0.0.0.0. */
struct broker_service {
    uint64_t id;
    struct in6_addr address;
    uint8_t ipv6_only;
};

/* Whether a request for this service ID and address is the listener's. */
bool broker_service_covers(const struct broker_service *service, uint64_t service_id,
                           const struct in6_addr *address);
