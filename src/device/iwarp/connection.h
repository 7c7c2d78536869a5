/*
 * A connection: the socket, the clock and the buffers around a stream.
 *
 * Whatever works on a connection does so between iwarp_enter and iwarp_leave. These nest, and only
 * the outermost iwarp_leave ends, frees or rearms anything.
 */
#pragma once

#include "device/capture/capture.h"
#include "device/iwarp/stream.h"

enum {
    IWARP_MAX_BATCH = 1024 * 1024,
    IWARP_REASON_SIZE = 256,
};

/* A device's state on one engine. The root's is its transport_state. */
struct iwarp_device {
    struct verbs_device *device;
    struct engine *engine;
    struct iwarp_device *root, *sibling; /* as the engines have them */
    struct util_list connections;
    struct util_list waiters;    /* the connections that wait for a receive */
    struct engine_poller poller; /* added while there are any */
    size_t bytes_held;           /* by all connections, in buffers of their own */

    /* These count in the root alone. */
    struct iwarp_settings settings;
    struct engine_hooks hooks;
    uint32_t last_qp_number;
    bool exiting; /* nothing more is framed */

    /* The buffers that all connections share. */
    _Alignas(64) uint8_t input[VERBENA_FPDU_MAX + IWARP_MAX_BATCH];
    _Alignas(64) uint8_t output[IWARP_MAX_BATCH + IWARP_MAX_FRAMED];
    uint8_t unmarked[IWARP_MAX_FRAMED];
    uint32_t ends[VERBS_MAX_WR];
};

/* Declares `each`, for the device's state on every engine. */
#define iwarp_for_each(each, iwarp) \
    for (struct iwarp_device * (each) = (iwarp)->root; each; (each) = (each)->sibling)

enum iwarp_state {
    IWARP_IDLE,
    IWARP_REFUSED,    /* and about to try again */
    IWARP_CONNECTING, /* TCP */
    IWARP_AWAITING_REPLY,
    IWARP_AWAITING_REQUEST,
    IWARP_AWAITING_PROGRAM,
    IWARP_AWAITING_RTR,
    IWARP_OPEN,
    IWARP_CLOSING, /* sending what is left, and discarding what comes */
    IWARP_DONE,    /* the socket only holds the port */
};

/* Bytes that the socket has not taken yet. */
struct iwarp_unsent {
    struct util_list node;
    uint64_t due;
    size_t length, done;
    uint32_t next; /* the stream's out.next when it was framed */
    /* As in its batch, of which `skipped` bytes went earlier. `ends` lies behind the bytes. */
    const uint32_t *ends;
    uint32_t first, ended;
    size_t skipped;
    bool recorded;
    _Alignas(uint32_t) uint8_t bytes[];
};

struct iwarp_connection {
    struct engine_watch watch;
    struct iwarp_device *iwarp;
    struct verbs_device *device;
    struct engine *engine;
    enum iwarp_state state;
    unsigned depth;
    struct iwarp_stream stream;
    struct verbs_qp *qp; /* from connect or accept on; its transport_state points here */

    struct {
        uint8_t *bytes; /* what has been read and not yet used */
        size_t start, end, capacity;
        bool ended;
        uint64_t waiting_since;  /* or 0 */
        struct util_list waiter; /* in iwarp->waiters */
    } in;

    struct {
        struct util_list unsent;
        size_t held;
        bool more;       /* go on when the socket has room */
        bool muted;      /* a responder that has had no FPDU yet */
        bool stopped;    /* shut down, or broken */
        unsigned posts;  /* since the program last waited for anything */
        size_t deferred; /* bytes of posts that wait to share a system call */
        struct engine_task flush;
    } out;

    struct engine_timer timer;
    uint64_t deadline; /* of the state, or UTIL_NEVER */
    uint64_t fin_time; /* until when a closing connection holds its FIN back, or 0 */

    struct sockaddr_in6 peer; /* or a sockaddr_in: where an initiator connects to */
    uint64_t first_refusal, first_clash;
    uint64_t wake_up_pause;
    struct verbena_mpa request;
    uint8_t private_data[UINT8_MAX]; /* of our request */
    struct verbena_route path;       /* once TCP is up */
    struct capture_stream tap;
    iwarp_callback *callback; /* NULL once the owner needs no more events */
    void *owner;
    struct { /* the events that came about under one engine's lock, since the owner needs all */
        bool established, ended;
        struct iwarp_event end;
        char reason[IWARP_REASON_SIZE];
    } unreported;
    bool released;
    int port_keeper; /* a socket that holds an initiator's port while it closes, or -1 */
    struct util_list node;
};

static inline bool iwarp_is_streaming(const struct iwarp_connection *connection)
{
    return connection->state == IWARP_OPEN || connection->state == IWARP_AWAITING_RTR;
}

static inline struct counters_set *iwarp_port_counters(const struct iwarp_connection *connection)
{
    return verbs_port_counters(connection->device, connection->engine);
}

/* connection.c */

static inline void iwarp_enter(struct iwarp_connection *connection)
{
    connection->depth++;
}

void iwarp_leave(struct iwarp_connection *connection);

void iwarp_report(struct iwarp_connection *connection, const struct iwarp_event *event);

/* With every lock: puts the connection on its QP's engine. Call it after iwarp_enter. */
void iwarp_follow_qp(struct iwarp_connection *connection);

/* As in struct verbs_transport. */
int iwarp_serve(struct verbs_device *device, struct engine *engine);

/* Detaches the connection from its QP. */
void iwarp_drop_qp(struct iwarp_connection *connection);

/* Starts closing, flushes a connected QP and tells the owner. */
void iwarp_end(struct iwarp_connection *connection, int error, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(3, 4);

/* Whether another of our connections to the same listener is open. */
bool iwarp_has_sibling(const struct iwarp_connection *connection);

/* How much one system call should move. It shrinks while many connections hold bytes. */
size_t iwarp_batch_size(const struct iwarp_device *iwarp);

/* setup.c */

bool iwarp_tcp_is_up(const struct iwarp_connection *connection);

/* The TCP connection is up, or has failed. */
void iwarp_tcp_connected(struct iwarp_connection *connection);

/* Acts on the MPA frame at the start of `bytes` and returns its size, or 0 if it is not whole. */
size_t iwarp_read_frame(struct iwarp_connection *connection, const uint8_t *bytes, size_t count);

/* The responder has heard from the initiator, or has waited long enough. */
void iwarp_unmute(struct iwarp_connection *connection);

/* The deadline of a state before IWARP_CLOSING has passed. */
void iwarp_setup_expired(struct iwarp_connection *connection);

/* input.c */

/* Reads once and acts on it. Returns whether anything came. */
bool iwarp_receive(struct iwarp_connection *connection);

/* Acts on what was read earlier, if it can be used now. Returns whether any was. */
bool iwarp_resume(struct iwarp_connection *connection);

/* When to look again for a receive. */
uint64_t iwarp_receive_deadline(const struct iwarp_connection *connection);

/* Empties the socket: closing one with unread bytes would reset the connection. */
void iwarp_discard_input(const struct iwarp_connection *connection);

void iwarp_init_input(struct iwarp_device *iwarp);
/* Call it before connection->iwarp changes to `to`. */
void iwarp_move_input(struct iwarp_connection *connection, struct iwarp_device *to);
void iwarp_clear_input(struct iwarp_connection *connection);

/* output.c */

/* Sends a bounded amount of what there is to send. */
void iwarp_transmit(struct iwarp_connection *connection);

/* The same between iwarp_enter and iwarp_leave. */
void iwarp_flush(struct iwarp_connection *connection);

/* The program has posted requests. */
void iwarp_kick(struct iwarp_connection *connection);

void iwarp_send_frame(struct iwarp_connection *connection, const struct verbena_mpa *frame);
void iwarp_send_terminate(struct iwarp_connection *connection);

/* When the first FPDU that a fault delays is due, or UTIL_NEVER. */
uint64_t iwarp_output_deadline(const struct iwarp_connection *connection);

void iwarp_init_output(struct iwarp_connection *connection);
void iwarp_clear_output(struct iwarp_connection *connection);
