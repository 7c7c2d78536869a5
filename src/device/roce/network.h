/* The real network's state: what network.c and steering.c share. */
#pragma once

#include <pthread.h>

#include "device/roce/handover.h"
#include "device/roce/ring/link.h"
#include "device/roce/udp/udp.h"

/* One for each device and engine. */
struct network {
    struct roce_device roce;
    bool wire_only;
    const struct broker_lease *lease;
    struct roce_handovers handovers;
    struct ring_link rings;

    /* These count in the root alone. */
    uint32_t management_psn;
    uint32_t last_fence;
    bool lacks_sockets;        /* the broker has had none for a further engine */
    pthread_mutex_t acks_lock; /* a leaf, for taking and releasing entries of lease->acks */
    struct engine_hooks hooks;
    struct roce_barriers barriers;

    struct udp_link udp;
};

struct network_peer {
    struct roce_peer peer;
    struct ring_peer ring;
    struct udp_peer udp;
    struct roce_barrier barrier;
    struct roce_handover handover;
};

static inline struct network *network_of(struct roce_device *roce)
{
    return UTIL_CONTAINER(roce, struct network, roce);
}

static inline struct network_peer *network_peer_of(struct roce_peer *peer)
{
    return UTIL_CONTAINER(peer, struct network_peer, peer);
}

/* steering.c. Both need every lock. */

/* Reads and answers what has arrived, on every link and engine. */
void roce_catch_up(struct roce_device *root);

/* The same, and has the packets that follow steered to their engines. */
void roce_take_strays(struct roce_device *root);
