/*
 * UDP port 4791: one SO_REUSEPORT group, in which the top byte of a packet's destination QP picks
 * the socket. It grows with the number of processes. Closing a member would renumber the others, so
 * none is closed before all are.
 */
#pragma once

#include "device/broker/protocol.h"
#include "device/crc/ipv4_id.h"

struct broker_port {
    bool open;
    const struct in6_addr *scope; /* the address to bind to, or NULL for all; the owner sets it */
    unsigned count;
    int sockets[BROKER_SOCKETS];
    uint8_t prefixes[BROKER_SOCKETS]; /* whose packets each socket gets */
    int parked; /* holds the sockets and prefixes in one unread message; negative if the kernel
                   refused */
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

/* Reads from socket 0. Returns 0, -EAGAIN, or -EBADMSG for what is not an intact CM packet. */
int broker_port_receive(struct broker_port *port, struct broker_packet *packet);

void broker_port_send(const struct broker_port *port, const struct verbena_route *route,
                      const uint8_t *packet, size_t length);
