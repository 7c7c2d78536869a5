/* The UDP link: the sockets that carry the packet stage's datagrams. */
#pragma once

#include <sys/socket.h>

#include "device/broker/holder.h"
#include "device/roce/packet/packet.h"

enum {
    UDP_PORTS_PER_PEER = 8,
    UDP_POOL_SIZE = 2048,
    UDP_MESSAGES = 32, /* in one system call */
    UDP_DATAGRAM_SIZE = 65536,
};

/* A socket that packets leave from. */
struct udp_source {
    struct packet_source packets;
    struct in6_addr local; /* what it sends from; loopback's address for peers within the host */
    int fd;

    /* backlog.c: the batches that found its buffer full. */
    struct util_list backlog, node;
    uint32_t backlog_bytes; /* 0 if there are none */
    int queued;             /* what the kernel held at `drain_time` */
    uint64_t drain_time, stuck_time;
};

struct udp_peer {
    struct roce_channel channel;
    struct udp_link *udp;
    struct roce_peer *peer;
    struct util_list node;
    struct broker_holder holder; /* of a local peer's port */
    uint64_t send_time;
    struct udp_source *sources[UDP_PORTS_PER_PEER];
};

/* What sendmmsg and recvmmsg need beside the bytes. */
struct udp_envelope {
    struct sockaddr_storage address;
    struct iovec piece;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in6_pktinfo)) +
                                          4 * CMSG_SPACE(sizeof(struct in_pktinfo))];
};

struct udp_link {
    struct roce_device *roce;
    bool unbatched;            /* --no-batching */
    struct engine_watch watch; /* port 4791; its descriptor is -1 without one */
    struct util_list peers;

    /* sockets.c */
    struct udp_source last_resort; /* port 4791, while no other socket can be opened */
    unsigned pool_used;
    bool told_of_failure;

    /* backlog.c */
    struct util_list backlogged; /* sources */
    struct engine_timer retry;

    uint64_t refusal_time;   /* send.c: when --explain was last told of one */
    struct util_list groups; /* multicast.c */
    unsigned group_count;

    /* receive.c */
    unsigned unread;         /* datagrams in the buffers, which wait since one holds a stray */
    uint64_t mixed_lanes;    /* of several engines, that have come in one datagram */
    struct udp_link *behind; /* while lanes are being steered here: where they came before */
    unsigned datagrams_per_call;
    bool single_small; /* the last call brought one small datagram */
    struct {
        struct mmsghdr messages[UDP_MESSAGES];
        struct udp_envelope envelopes[UDP_MESSAGES];
    } sending, receiving;

    struct packet_stage stage;
    struct udp_source pool[UDP_POOL_SIZE];
    _Alignas(64) uint8_t buffers[UDP_MESSAGES][UDP_DATAGRAM_SIZE + 64];
};

/* link.c: what the network calls. The link and a peer must be zeroed at first. */

void roce_udp_init(struct udp_link *udp, struct roce_device *roce, bool unbatched);
/* `fd` is the process's first socket on port 4791, or -1. It stays the caller's. */
void roce_udp_open(struct udp_link *udp, int fd);
/* Receives from this engine's socket, unless that is -1. Returns 0 or a negative errno. */
int roce_udp_listen(struct udp_link *udp, int fd);
void roce_udp_close(struct udp_link *udp);
/* In the child after fork. */
void roce_udp_forget(struct udp_link *udp);
/* While the network is catching up: reads all that the socket can hold. */
void roce_udp_catch_up(struct udp_link *udp);
void roce_udp_add_peer(struct udp_link *udp, struct udp_peer *own, struct roce_peer *peer);
void roce_udp_drop_peer(struct udp_peer *own);

/* multicast.c */

int roce_udp_join(struct udp_link *udp, struct verbs_qp *qp, const struct in6_addr *group);
void roce_udp_leave(struct udp_link *udp, struct verbs_qp *qp, const struct in6_addr *group);
void roce_udp_groups_forget(struct udp_link *udp);

/* sockets.c */

/* The socket for a flow to the peer, or NULL if none can be opened. */
struct udp_source *roce_udp_source_for(struct udp_peer *own, const struct in6_addr *local,
                                       uint32_t flow);
void roce_udp_set_last_resort(struct udp_link *udp, int fd);
/* Puts a socket with an empty buffer on the source's port. Returns false if the port is lost. */
bool roce_udp_source_renew(struct udp_link *udp, struct udp_source *source);
void roce_udp_sources_close(struct udp_link *udp);

static inline struct udp_source *roce_udp_source_of(const struct packet_batch *batch)
{
    return UTIL_CONTAINER(batch->target.source, struct udp_source, packets);
}

/*
 * When the host has lost its main address, packets from that address to itself travel over loopback
 * under two that spell it: A.B.C.D sends as 127.B.C.D to 127.255.254.A.
 */
#define UDP_DETOUR_NETWORK "\177\377\376"

/* send.c */

/*
 * Hands the kernel the first of `count` batches, and those after it that share its socket. Returns
 * how many were sent or counted as lost, which is 0 if the socket is full.
 */
uint32_t roce_udp_send(struct udp_link *udp, const struct packet_batch *batches, uint32_t count);

/* backlog.c */

void roce_udp_backlog_init(struct udp_link *udp);
/* Keeps a copy of a batch until its socket has room. */
void roce_udp_backlog_add(struct udp_link *udp, const struct packet_batch *batch);
void roce_udp_backlog_forget(struct udp_link *udp);

/* receive.c */

/* Asks a socket for what the ICRC and the GRH need, and for batches. */
void roce_udp_prepare_receiver(const struct udp_link *udp, int fd);

/* Passes a bounded number of datagrams to the packet stage. Returns whether there were any. */
bool roce_udp_receive(struct udp_link *udp, int fd, packet_receiver *receiver);
