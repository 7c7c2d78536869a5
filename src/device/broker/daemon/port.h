/*
 * UDP port 4791: one SO_REUSEPORT group, in which the top byte of a packet's destination QP picks
 * the socket, and the next six bits may pick a further one of the same process. It grows with the
 * number of processes. Closing a member would renumber the others, so none is closed before all
 * are.
 */
#pragma once

#include "device/broker/protocol.h"
#include "device/crc/ipv4_id.h"

/* Whose packets a socket gets. */
struct broker_claim {
    uint64_t lanes; /* unless it is engine 0's, which gets all that the others do not */
    uint32_t prefix, engine;
};

struct broker_port {
    bool open;
    const struct in6_addr *scope; /* the address to bind to, or NULL for all; the owner sets it */
    unsigned count;
    int sockets[BROKER_SOCKETS];
    struct broker_claim claims[BROKER_SOCKETS];
    int parked; /* holds the sockets and claims in one unread message; negative if refused */
    struct ipv4_ids ids;
};

/* Starts the group. Returns 0 or a negative errno. */
int broker_port_open(struct broker_port *port);

/* Takes over the group that an earlier broker parked, and `parked` itself if it returns true. */
bool broker_port_adopt(struct broker_port *port, int parked);

void broker_port_close(struct broker_port *port);

/*
 * Returns an empty socket that gets the prefix's packets, or a negative errno. It may be that of
 * another prefix that is not `in_use`.
 */
int broker_port_lease(struct broker_port *port, uint8_t prefix, bool (*in_use)(unsigned prefix));

/* Does what BROKER_STEER asks. Returns the engine's socket, or a negative errno. */
int broker_port_steer(struct broker_port *port, struct broker_claim claim,
                      bool (*in_use)(unsigned prefix));

/* Reads from socket 0. Returns 0, -EAGAIN, or -EBADMSG for what is not an intact CM packet. */
int broker_port_receive(struct broker_port *port, struct broker_packet *packet);

void broker_port_send(const struct broker_port *port, const struct verbena_route *route,
                      const uint8_t *packet, size_t length);
