/* The ring link: setting rings up, waking the other side, and noticing that it has gone. */
#pragma once

#include "device/roce/ring/ring.h"

/* A device's rings on one engine, both ways. */
struct ring_link {
    struct roce_device *roce;
    struct ring_link *sibling; /* as in `roce` */
    uint32_t fence;            /* the last, or 0; a new ring starts with it */
    struct util_list readers, writers;
    struct util_list unpublished; /* writers */
    struct engine_poller poller;
    struct engine_listener listener;
    struct engine_timer room_recheck;
};

struct ring_peer {
    struct roce_channel *channel; /* NULL while there is no ring to it */
    struct ring_link *rings;
    struct roce_peer *peer;
    uint64_t retry_time; /* no ring is tried before this */
    bool shortage;       /* the last try failed for want of descriptors or memory, at either end */
    uint8_t refusals;    /* in a row */
};

void roce_rings_init(struct ring_link *rings, struct roce_device *roce);

/* Reads rings until roce_rings_close. The root's accepts them, on the process's prefix socket. */
void roce_rings_open(struct ring_link *rings);
int roce_rings_listen(struct ring_link *root, int prefix_fd);

/*
 * While the network is catching up: accepts the rings that are on offer, reads as much as each can
 * hold, on every engine, and tells the writers of strays where those belong.
 */
void roce_rings_catch_up(struct ring_link *root);

/* roce_ring_fence for every ring, present and future. */
void roce_rings_fence(struct ring_link *rings, uint32_t number);

/* Whether bursts wait outside a ring, where no fence keeps them in order. */
bool roce_rings_are_backlogged(struct ring_link *rings);

/* With every lock, behind a fence: they wait on another engine, to which all their QPs are going.
 */
void roce_rings_take_backlogs(struct ring_link *to, struct ring_link *from);

/* Shows the readers what has been written. */
void roce_rings_flush(struct ring_link *rings);

/* Close the rings of one way. What has been written is still read by its reader, if that stays. */
void roce_ring_writers_close(struct ring_link *rings);
void roce_ring_readers_close(struct ring_link *rings);

/* Closes every ring, both ways. It serves after fork too. */
void roce_rings_close(struct ring_link *rings);

/* Tries to set own->channel. It does not wait: the peer finds what was written when it accepts. */
void roce_ring_connect(struct ring_peer *own);

/* Its last step. It takes over the mapping, and the socket for doorbells unless that is -1. */
void roce_ring_start(struct ring_peer *own, struct ring_memory *memory, int fd);

void roce_ring_disconnect(struct ring_peer *own);

/* Between reader.c and writer.c */

/* A ring's socket carries its memory, and then doorbells both ways. One may bring the backlog. */
void roce_ring_doorbell(const struct engine_watch *watch);
void roce_ring_close_end(struct ring_link *rings, struct engine_watch *watch,
                         struct ring_memory *memory);
