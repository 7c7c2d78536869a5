/*
 * The port space. A bound id holds its port with a socket, so the kernel frees it when the process
 * dies: under `unified` a TCP or UDP socket on that very port, under `separate` an abstract name.
 */
#pragma once

#include "device/cm/cm.h"
#include "device/cm/presence.h"

/* The addresses on which a port is held. */
struct cm_reach {
    struct in6_addr address;
    bool ipv6_only; /* counts for :: alone */
};

struct cm_port {
    struct cm_port *next; /* with the same number */
    struct cm *cm;
    struct cm_id *id;
    struct cm_reach reach;
    uint16_t number;
    int type; /* SOCK_STREAM or SOCK_DGRAM */
    int fd;
    bool chosen;                 /* by the program */
    bool taken;                  /* the handshake closes the socket */
    struct cm_presence presence; /* of a listener */
};

/* port.c */

/* Holds the port, or an ephemeral one for 0, and sets id->local. `call` is for the refusal. */
int cm_port_hold(struct cm_id *id, const char *call, const struct cm_endpoint *local);
void cm_port_release(struct cm_id *id);

/* Ids with address reuse may share a port, but a listener must have it to itself. */
int cm_port_check_alone(const struct cm_id *id);

/* Sets id->ipv6_only, and holds the port anew if that changes its reach. */
int cm_port_set_ipv6_only(struct cm_id *id, bool ipv6_only);

bool cm_reaches_overlap(const struct cm_reach *a, const struct cm_reach *b);

/* The process's ports with this number, linked by `next`. */
struct cm_port *cm_ports_numbered(const struct cm *cm, uint16_t number);

/* Whether `other` is another of the process's ports that has an address in common with `port`. */
bool cm_ports_meet(const struct cm_port *port, const struct cm_port *other);

/* These set port->fd and, if it is 0, port->number. They return 0 or a negative errno, and may let
 * go of the lock meanwhile. */
int cm_port_hold_unified(struct cm_port *port);  /* port_unified.c */
int cm_port_hold_separate(struct cm_port *port); /* port_separate.c */

/* port_unified.c: what a plain bind of such a socket gives, without keeping it. */
int cm_port_try(const struct cm_port *port);

/* The host's default for IPV6_V6ONLY. */
bool cm_port_default_ipv6_only(void);
