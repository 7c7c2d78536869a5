/* The UDP link: real RoCEv2 packets. */
#pragma once

#include "device/roce/link.h"

/* udp_sockets.c: the sockets that packets leave from, each with a source port of its own. */

struct udp_source {
    int fd;
    uint16_t port;
    bool batches; /* the kernel knows UDP_SEGMENT */
};

/* The socket for a flow to the peer, or NULL if none can be opened. */
const struct udp_source *roce_udp_source_for(struct roce_peer *peer, uint32_t flow);
void roce_udp_sources_close(void);

/* udp_send.c */

/* Set by --no-batching, and when a batch is refused whose packets are then accepted one by one. */
extern bool roce_udp_unbatched;

/* Where a packet goes. */
struct udp_target {
    const struct udp_source *source;
    struct verbs_path path;
};

int32_t roce_udp_room(void);
void roce_udp_flush(void);
void roce_udp_send_forget(void);

/* udp_slice.c */

bool roce_udp_send(struct roce_peer *peer, const struct roce_burst *burst);

/* Sends a packet that lacks only its ICRC. `flip` is 1 + the bit to spoil afterwards, or 0. */
void roce_udp_send_packet(const struct udp_target *target, const uint8_t *packet, size_t length,
                          uint32_t flip);

/* udp_fault.c */

/* Does to a packet what --fault says, and sends what is left of it, now or later. */
void roce_udp_spoil(const struct udp_target *target, const uint8_t *packet, size_t length);
bool roce_udp_holds_packets(void);
/* For exit: sends them at once, since lingering would let the program's other threads run on. */
void roce_udp_release_held(void);
void roce_udp_fault_forget(void);

/* udp_receive.c */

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
