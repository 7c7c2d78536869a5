/* Rings between processes: setting them up, waking the other side, and noticing that it has gone.
 */
#pragma once

#include "device/roce/ring/backlog.h"
#include "device/roce/ring/ring.h"

/* A ring to a peer. Its socket carries the ring's memory once, and after that only bells. */
struct ring_writer {
    struct ring_out ring;
    struct util_list unpublished_node;
    struct util_list node;
    struct engine_watch watch;
    struct roce_peer *peer;
    struct ring_backlog backlog;
    bool backlogged;           /* UC and UD bursts go there */
    struct engine_timer check; /* for a ring that is not accepted, or has fallen idle */
    uint64_t offer_time;
    uint32_t cells_at_check;
};

/*
 * Accepts rings on the process's prefix socket, until roce_ring_link_close. `reroute` gets what was
 * written to a ring that its reader could not accept.
 */
int roce_ring_link_listen(int prefix_fd,
                          void (*reroute)(struct roce_peer *peer, const struct roce_burst *burst));

/* Accepts the rings that are on offer, and reads as much as each can hold. */
void roce_ring_link_catch_up(void);

/* Closes every ring, both ways. It serves after fork too. */
void roce_ring_link_close(void);

/* Tries to set peer->ring. It does not wait: the peer finds what was written when it accepts. */
void roce_ring_link_connect(struct roce_peer *peer);
void roce_ring_link_disconnect(struct roce_peer *peer);

/* As `room` and `backlog_room` in struct roce_network. */
int32_t roce_ring_link_room(struct ring_writer *writer);
int32_t roce_ring_backlog_room(struct ring_writer *writer);

/* Returns the ring, for entries that the next flush is to publish. */
struct ring_out *roce_ring_link_use(struct ring_writer *writer);
bool roce_ring_link_send(struct ring_writer *writer, const struct roce_burst *burst);
void roce_ring_link_flush(void);
void roce_ring_link_await_room(struct ring_writer *writer);
