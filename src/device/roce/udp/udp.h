/* The UDP link: real RoCEv2 packets. */
#pragma once

#include "device/roce/link.h"

/* sockets.c: the sockets that packets leave from, each with a source port of its own. */

struct udp_source {
    struct in6_addr local; /* what it sends from; loopback's address for peers within the host */
    int fd;
    uint16_t port; /* 0 while it is closed */
    bool batches;  /* it takes UDP_SEGMENT, and has refused no batch */

    /* backlog.c's: the batches that found its buffer full. */
    struct util_list backlog, node;
    uint32_t backlog_bytes; /* 0 if there are none */
    int queued;             /* what the kernel held at `drain_time` */
    uint64_t drain_time, stuck_time;
};

/* The socket for a flow to the peer, or NULL if none can be opened. */
struct udp_source *roce_udp_source_for(struct roce_peer *peer, const struct in6_addr *local,
                                       uint32_t flow);
/* The process's receiving socket, or -1: packets leave from it while no other can be opened. */
void roce_udp_set_last_resort(int fd);
/* Whether any of the peer's sockets has a backlog. */
bool roce_udp_peer_is_backlogged(const struct roce_peer *peer);
/* Puts a socket with an empty buffer on the source's port. Returns false if it has lost the port.
 */
bool roce_udp_source_renew(struct udp_source *source);
void roce_udp_sources_close(void);

/* backlog.c */

bool roce_udp_has_backlog(void);

/* send.c */

/* --no-batching */
extern bool roce_udp_unbatched;

/* Where a packet goes. */
struct udp_target {
    struct udp_source *source;
    struct verbena_route path;
};

int32_t roce_udp_room(const struct roce_peer *peer);
void roce_udp_flush(void);
void roce_udp_send_forget(void);

/* slice.c */

bool roce_udp_send(struct roce_peer *peer, const struct roce_burst *burst);

/* Sends a packet that lacks only its ICRC. `flip` is 1 + the bit to spoil afterwards, or 0. */
void roce_udp_send_packet(const struct udp_target *target, const uint8_t *packet, size_t length,
                          uint32_t flip);

/* fault.c */

/* Does to a packet what --fault says, and sends what is left of it, now or later. */
void roce_udp_spoil(const struct udp_target *target, const uint8_t *packet, size_t length);
bool roce_udp_holds_packets(void);
/* For exit: sends them at once, since lingering would let the program's other threads run on. */
void roce_udp_release_held(void);
void roce_udp_fault_forget(void);

/* receive.c */

/* Asks a socket for what the ICRC and the GRH need, and for batches. */
void roce_udp_prepare_receiver(int fd);

/* The payload that the socket holds, in full batches. net.core.rmem_max bounds it. */
uint32_t roce_udp_capacity(int fd);

/*
 * Reads a bounded number of datagrams, and hands each packet whose ICRC is good to `deliver`.
 * Returns whether there was anything.
 */
bool roce_udp_receive(int fd, void (*deliver)(struct roce_arrival *arrival));

/* The same for one datagram, made of segments of `segment_size` bytes unless that is 0. */
void roce_udp_take_datagram(const struct verbena_route *route, const uint8_t *bytes, size_t length,
                            size_t segment_size, void (*deliver)(struct roce_arrival *arrival));

/* multicast.c */

int roce_udp_join(struct verbs_qp *qp, const struct in6_addr *group);
void roce_udp_leave(struct verbs_qp *qp, const struct in6_addr *group);
void roce_udp_groups_forget(void);
