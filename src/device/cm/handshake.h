/*
 * The line between the generic connection manager and a handshake: the InfiniBand CM on RoCE, or
 * MPA on iWARP. The generic side owns ids, addresses, ports, the backlog and events, and checks an
 * id's state before each call. Everything here needs the engine's lock.
 */
#pragma once

#include <infiniband/verbs.h>

#include "common/util/endpoint.h"
#include "device/verbs/device.h"

enum {
    CM_MAX_PRIVATE_DATA = 255,
    CM_UDP_QKEY = 0x01234567,
};

/* These have the values of librdmacm's rdma_port_space and rdma_cm_event_type. */
enum cm_space {
    CM_SPACE_IPOIB = 0x0002,
    CM_SPACE_TCP = 0x0106,
    CM_SPACE_UDP = 0x0111,
    CM_SPACE_IB = 0x013f,
};

enum cm_event_type {
    CM_EVENT_ADDR_RESOLVED = 0,
    CM_EVENT_ADDR_ERROR = 1,
    CM_EVENT_ROUTE_RESOLVED = 2,
    CM_EVENT_CONNECT_REQUEST = 4,
    CM_EVENT_CONNECT_RESPONSE = 5,
    CM_EVENT_CONNECT_ERROR = 6,
    CM_EVENT_UNREACHABLE = 7,
    CM_EVENT_REJECTED = 8,
    CM_EVENT_ESTABLISHED = 9,
    CM_EVENT_DISCONNECTED = 10,
    CM_EVENT_DEVICE_REMOVAL = 11,
    CM_EVENT_MULTICAST_JOIN = 12,
    CM_EVENT_ADDR_CHANGE = 14,
    CM_EVENT_TIMEWAIT_EXIT = 15,
    CM_EVENT_USER = 18,
    CM_EVENT_INTERNAL = 19, /* librdmacm's own, as for rdma_resolve_addrinfo */
};

enum cm_state {
    CM_IDLE,
    CM_BOUND,
    CM_LISTENING,
    CM_RESOLVING,
    CM_ADDRESS_RESOLVED,
    CM_ROUTE_RESOLVED,
    CM_CONNECTING, /* active: waiting for the answer */
    CM_RESPONDED,  /* active: waiting for the program to confirm a CONNECT_RESPONSE */
    CM_REQUESTED,  /* passive: waiting for the program to accept or reject */
    CM_ACCEPTED,   /* passive: waiting for the peer to confirm */
    CM_CONNECTED,
    CM_DISCONNECTING,
    CM_CLOSED,
};

/* The wildcards are :: and ::ffff:0.0.0.0. */
struct cm_endpoint {
    struct in6_addr address;
    uint16_t port;
    uint32_t scope; /* the interface of a link-local address */
};

/*
 * What one side offers. In an event the depths are seen from the side that gets it:
 * `responder_resources` is the peer's initiator depth, and the other way round.
 */
struct cm_parameters {
    uint32_t qp_number;
    uint32_t qkey;               /* datagram ids */
    uint8_t responder_resources; /* IRD */
    uint8_t initiator_depth;     /* ORD */
    uint8_t retry_count, rnr_retry_count;
    bool flow_control, srq;
    struct ibv_ece ece; /* InfiniBand's REQ and REP */
    uint8_t private_length;
    uint8_t private_data[CM_MAX_PRIVATE_DATA];
};

struct cm;
struct cm_channel;
struct cm_port;

struct cm_id {
    void *handshake_state; /* the handshake's own; NULL at first */

    /* A handshake may read these. */
    struct cm *cm;
    struct engine *engine;
    struct verbs_device *device; /* the one with the local address; for a wildcard, the first */
    uint32_t handle;
    enum cm_state state;
    enum cm_space space;
    enum ibv_qp_type qp_type;
    struct cm_endpoint local, peer;
    uint32_t qp_number; /* from connect or accept on */
    uint8_t tos;
    uint8_t ack_timeout;
    bool has_ack_timeout;
    bool ipv6_only; /* once bound */
    uint32_t backlog;

    /* The generic side's. */
    struct cm_channel *channel;
    struct util_list channel_node;
    uint64_t cookie; /* the program's name for the id; 0 until a passive id is accepted */
    sa_family_t family;
    bool reuse_address, has_ipv6_only;
    uint32_t requests; /* a listener's, not yet read by the program */
    uint32_t events_read;
    struct util_list events; /* not yet read */
    struct util_list groups;
    struct cm_port *port;
    /* A wait that ends when the state changes: for a neighbour, for listen, or for a poll. */
    struct engine_timer timer;
    uint64_t wait_start, wait_end, solicited;
    int bound_marker; /* or -1 */
    bool disconnect_deferred;
    struct {
        unsigned ifindex; /* 0 unless the local address is a bond's */
        uint64_t mac;     /* when the id got that address */
    } bond;
    struct counters_endpoint *slot;
    struct snapshot_cm_id *shown;
};

/* What the generic side calls. Errors are negative errnos, given through cm_refuse. */
struct cm_handshake {
    /* It runs over the TCP socket that holds the id's port, and has no datagram service. */
    bool over_tcp;

    /* The id is bound. */
    int (*listen)(struct cm_id *id);
    /*
     * The route is resolved, and id->local is a bound, specific address. The depths are within the
     * device's limits. After a return of 0, report ESTABLISHED (or CONNECT_RESPONSE), REJECTED,
     * UNREACHABLE or CONNECT_ERROR, at once or later.
     */
    int (*connect)(struct cm_id *id, const struct cm_parameters *parameters);
    /* In CM_REQUESTED. After a return of 0, report ESTABLISHED or a failure, at once or later. */
    int (*accept)(struct cm_id *id, const struct cm_parameters *parameters);
    /* In CM_REQUESTED or CM_RESPONDED; `reason` is InfiniBand's. No event follows. */
    int (*reject)(struct cm_id *id, const struct cm_parameters *parameters, uint8_t reason);
    /* In CM_ACCEPTED or CM_CONNECTED. Report DISCONNECTED, at once or later. */
    void (*disconnect)(struct cm_id *id);
    /* For rdma_init_qp_attr. `attr` is zeroed but for qp_state and port_num. */
    int (*qp_attributes)(struct cm_id *id, struct ibv_qp_attr *attr, int *mask);
    /* In any state, if handshake_state is set: end what is going on, and report nothing. */
    void (*destroy)(struct cm_id *id);
    /* The same in the child after fork: close descriptors and free memory, in silence. */
    void (*forget)(struct cm_id *id);

    /* The rest may be NULL. */
    /* In CM_RESPONDED, or CM_CLOSED if the peer was quicker: the QP is ready. No event follows. */
    int (*confirm)(struct cm_id *id);
    /* In CM_ACCEPTED: the program has seen data arrive. Report ESTABLISHED. */
    void (*notify)(struct cm_id *id);
};

extern const struct cm_handshake cm_ib_handshake;
extern const struct cm_handshake cm_mpa_handshake;

/* What a handshake calls. None of these calls the handshake back, or destroys an id. */

static inline bool cm_listener_has_room(const struct cm_id *listener)
{
    return listener->requests < listener->backlog;
}

/*
 * Makes a passive id in CM_REQUESTED, and queues its CONNECT_REQUEST; the caller then sets its
 * handshake_state. It holds no port. Returns NULL if the backlog is full or memory is short.
 */
struct cm_id *cm_request(struct cm_id *listener, struct verbs_device *device,
                         const struct cm_endpoint *local, const struct cm_endpoint *peer,
                         const struct cm_parameters *parameters);

/* The device that has the address, or else the first. */
struct verbs_device *cm_device_at(const struct in6_addr *address);

/* Queues an event and moves the id to the state that it implies. `parameters` may be NULL. */
void cm_report(struct cm_id *id, enum cm_event_type type, int status,
               const struct cm_parameters *parameters);

/* Tells --explain something, after the id's name and addresses. Use it for every failure. */
void cm_explain(const struct cm_id *id, const char *format, ...) UTIL_COLD UTIL_PRINTF(2, 3);

/* util_refuse, with the same beginning. */
int cm_refuse(const struct cm_id *id, int error, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(3, 4);

/*
 * For a handshake over TCP: hands over the socket that holds the id's port, to listen or connect
 * on. It is bound, non-blocking and close-on-exec, and has SO_REUSEADDR clear. Keep it open until
 * `destroy`, since that holds the port. Returns it, or -EINVAL if it was taken before.
 */
int cm_take_socket(struct cm_id *id);
