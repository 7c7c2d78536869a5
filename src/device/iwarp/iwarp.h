/* iWARP: RDMAP, DDP and MPA over one TCP connection for each QP. */
#pragma once

#include "device/verbs/transport.h"

extern const struct verbs_transport iwarp_transport;

/* What we ask of a peer. What a peer asks of us is granted whatever stands here. */
struct iwarp_settings {
    bool crc;
    uint8_t revision; /* of MPA: 1 or 2 */
    bool rtr;         /* in revision 2, offer a ready-to-receive message */
};

/* Call once for each device of this transport. It opens nothing. Returns 0 or -ENOMEM. */
int iwarp_attach(struct verbs_device *device, const struct iwarp_settings *settings);

/* Connections, for the connection manager. All of this needs every engine's lock. */

struct iwarp_connection;

/* What one side's program offers. */
struct iwarp_offer {
    uint8_t ird, ord; /* the Reads and atomics that it serves, and issues, at once */
    uint8_t private_length;
    const uint8_t *private_data;
};

enum iwarp_event_type {
    IWARP_REQUESTED, /* accept or reject it */
    IWARP_ESTABLISHED,
    IWARP_FAILED, /* it ended before it was established */
    IWARP_CLOSED,
};

struct iwarp_event {
    enum iwarp_event_type type;
    int error;                       /* a negative errno, if it failed */
    const char *reason;              /* likewise */
    const struct iwarp_offer *offer; /* the peer's, or NULL */
};

/* It may be called from inside any function here but iwarp_await, and may call them. */
typedef void iwarp_callback(void *owner, const struct iwarp_event *event);

/* Takes over a non-blocking TCP socket. Returns NULL, having closed it, if memory is short. */
struct iwarp_connection *iwarp_adopt(struct verbs_device *device, int fd, iwarp_callback *callback,
                                     void *owner);

/* Whether the QP exists and can take a connection. Returns NULL, or a phrase that says why not. */
const char *iwarp_check_qp(const struct verbs_device *device, uint32_t number);

/* Connects a bound socket, for a QP that has passed iwarp_check_qp. */
void iwarp_connect(struct iwarp_connection *connection, const struct sockaddr *peer,
                   socklen_t peer_size, uint32_t qp_number, const struct iwarp_offer *offer);

/* The peer's process has not been running: the wait for its answer starts again. */
void iwarp_wait_longer(struct iwarp_connection *connection);

/* Waits on an accepted socket for the peer's request. Returns 0 or a negative errno. */
int iwarp_await(struct iwarp_connection *connection);

/* The answers to IWARP_REQUESTED. No event follows a rejection. */
void iwarp_accept(struct iwarp_connection *connection, uint32_t qp_number,
                  const struct iwarp_offer *offer);
void iwarp_reject(struct iwarp_connection *connection, const struct iwarp_offer *offer);

/* Flushes the QP and ends the connection in order. No event follows. */
void iwarp_disconnect(struct iwarp_connection *connection);

/* Ends it likewise, rejecting a request, and gives up the handle and the port. In a child
 * after fork every connection is gone without it. */
void iwarp_release(struct iwarp_connection *connection);
