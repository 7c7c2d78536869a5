/*
 * UDP port 4791: one SO_REUSEPORT group, in which the top byte of a packet's destination QP picks
 * the socket. Closing a member would renumber the others, so all live and die together.
 */
#pragma once

#include "device/broker/protocol.h"

struct broker_port {
    bool open;
    int sockets[BROKER_SOCKETS];
    int parked; /* holds all of them in one unread message; -1 if the kernel refused */
};

/* Binds the group to the address, or to all if that is NULL. Returns 0 or a negative errno. */
int broker_port_open(struct broker_port *port, const struct in6_addr *scope);

/* Takes over the group that an earlier broker parked, and `parked` itself if it returns true. */
bool broker_port_adopt(struct broker_port *port, int parked);

void broker_port_close(struct broker_port *port);

/* A prefix's socket, emptied and with its buffer sized. */
int broker_port_lend(const struct broker_port *port, uint8_t prefix);

/* Reads from socket 0. Returns 0, -EAGAIN, or -EBADMSG for what is not an intact CM packet. */
int broker_port_receive(const struct broker_port *port, struct broker_packet *packet);

void broker_port_send(const struct broker_port *port, const struct broker_packet *packet);
