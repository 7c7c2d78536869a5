/*
 * What client and server say to each other: requests over TCP, and probes over RDMA.
 *
 * The client says HELLO, and gets the server's GIDs. It OPENs each path, and sends probes, which
 * the server echoes. After HELLO each request has one reply, of the same kind. The server deals
 * with the probes that have arrived before it replies, so a slow server is not taken for loss.
 */
#pragma once

#include "common/util/endpoint.h"

#define PING_VERSION UINT32_C(0x76706e01) /* "vpn", 1 */
#define PING_MAX_GIDS 256
#define PING_MAX_PATHS 1024
#define PING_MAX_SIZE 4096
/* Small echoes to an address that has not shown that it is the client. */
#define PING_GREETINGS 10
#define PING_NO_DSCP UINT32_MAX

enum ping_kind {
    PING_ROCE_V2,
    PING_INFINIBAND,
    PING_IWARP,
    PING_ROCE_V1,
    PING_KINDS,
};

/* One address of a port. The numbers before `address` travel in network order. */
struct ping_gid {
    uint32_t kind, port, index, mtu, lid, qpn;
    uint32_t prefix; /* the length of its subnet's, counted as in IPv6; 128 if unknown */
    uint32_t error;  /* an errno value: ENETDOWN, or why the port cannot be used */
    struct in6_addr address;
    char device[64];
};

struct ping_gids {
    struct ping_gid items[PING_MAX_GIDS];
    unsigned count;
};

enum ping_request {
    PING_HELLO,  /* reply: `count` GIDs follow, and `token` marks this client's probes */
    PING_OPEN,   /* `path` joins the server's GID `gid` to `address`, `lid` and `qpn` */
    PING_ACCEPT, /* iWARP: wait for the connection to the `port` that OPEN's reply gave */
    PING_COUNT,  /* reply: the `count` of probes that arrived on `path`, and their `dscp` */
    PING_HAIL,   /* send an echo unasked, if `path` leads to the control connection's own address */
};

/* Likewise. */
struct ping_message {
    uint32_t version, request, error, path, gid, lid, qpn, port, count, dscp;
    struct in6_addr address;
    uint64_t token;
};

/* The start of a probe and of its echo. Only `path`, in network order, is read by both ends. */
struct ping_probe {
    uint64_t token;
    uint64_t cookie; /* from an echo: the proof that the client receives at its address */
    uint64_t sent_ns;
    uint32_t path, step;
};

/* channel.c. Each returns 0 or a negative errno; -ETIMEDOUT at the deadline, by util_now. */
int ping_send_message(int fd, struct ping_message message, uint64_t deadline);
int ping_receive_message(int fd, struct ping_message *message, uint64_t deadline);
int ping_send_gids(int fd, const struct ping_gids *gids, uint64_t deadline);
int ping_receive_gids(int fd, struct ping_gids *gids, unsigned count, uint64_t deadline);
int ping_await(int fd, short events, uint64_t deadline);

/* Starts a TCP connection, from any address if `from` is NULL. Returns a descriptor. */
int ping_connect_start(const struct in6_addr *from, const struct sockaddr_storage *to);
int ping_connect_finish(int fd, uint64_t deadline);

/* Asks the kernel, and sends nothing. */
int ping_check_route(const struct in6_addr *from, const struct in6_addr *to);
