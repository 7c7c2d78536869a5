/* Rings between processes: setting them up, waking the other side, and noticing that it has gone.
 */
#pragma once

#include "device/roce/ring/ring.h"

/* A ring to a peer. Its socket carries the ring's memory once, and after that only bells. */
struct ring_writer {
    struct ring_out ring;
    struct util_list unpublished_node;
    struct util_list node;
    struct engine_watch watch;
    struct roce_peer *peer;
};

/* Accepts rings on the process's prefix socket, until ring_link_close. */
int roce_ring_link_listen(int prefix_fd);

/* Closes every ring, both ways. It serves after fork too. */
void roce_ring_link_close(void);

/* Tries to set peer->ring. It does not wait: the peer finds what was written when it accepts. */
void roce_ring_link_connect(struct roce_peer *peer);
void roce_ring_link_disconnect(struct roce_peer *peer);

/* Returns the ring, for entries that the next flush is to publish. */
struct ring_out *roce_ring_link_use(struct ring_writer *writer);
bool roce_ring_link_send(struct ring_writer *writer, const struct roce_burst *burst);
void roce_ring_link_flush(void);
void roce_ring_link_await_room(struct ring_writer *writer);
