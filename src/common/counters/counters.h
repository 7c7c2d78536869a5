/*
 * The writer of one device's counters in one process. An update is a plain add, to a QP's slot or
 * to a shard, each of which its user guards. Any thread may take, connect and release slots.
 *
 * No function here returns NULL. Until counters_open, or if it fails, the counters live in private
 * memory; past the limits of layout.h an object gets a slot that no reader sees.
 */
#pragma once

#include <pthread.h>

#include "common/counters/layout.h"

struct counters {
    struct counters_set *port;   /* shard 0; the pointer changes, so keep no copy */
    struct record_writer record; /* when its listener is readable, call record_serve */

    /* The rest is the writer's own. */
    pthread_mutex_t lock;
    struct counters_layout *memory;
    uint32_t free_qp, free_endpoint; /* an index plus one, or 0 */
    uint32_t held;                   /* slots of `memory` that callers point to */
    struct counters_set early_port, unseen_peer;
    struct counters_qp unseen_qp;
    struct counters_endpoint unseen_endpoint;
};

/* It maps and opens nothing. The structure must not move afterwards. */
void counters_init(struct counters *counters);

/* Counts for a QP. Readers add that to its peer and its port. */
#define COUNTERS_ADD(slot, field, amount) ((void)((slot)->count.field += (amount)))

/* For what belongs to no QP. Threads that share no lock use different shards. Keep no copy. */
static inline struct counters_set *counters_port(struct counters *counters, unsigned shard)
{
    return counters->memory ? &counters->memory->ports[shard] : &counters->early_port;
}

/*
 * Shows the counters, with what they already hold, to `stat`, `top` and `export`. `address` is the
 * device's main address, and `mtu` the port's active MTU in bytes. Returns 0, also if already open,
 * or a negative errno; the device works without.
 */
int counters_open(struct counters *counters, const char *device_name, const char *transport,
                  const struct in6_addr *address, uint32_t mtu);

/*
 * Ends the showing, and starts again from zero. Slots still held stay safe to use and release. A
 * child after fork must call it, so as not to count into its parent's memory.
 */
void counters_close(struct counters *counters);

void counters_set_port_down(struct counters *counters, bool down);
void counters_set_address(struct counters *counters, const struct in6_addr *address, uint32_t mtu);

/* A zeroed slot for a QP of an enum ibv_qp_type. Write `state`, `link` and `count` directly. */
struct counters_qp *counters_qp_acquire(struct counters *counters, uint32_t number, unsigned type);

/*
 * Names a connected QP's peer; `peer_qp` is 0 if unknown. If the QP had another address before, its
 * counts stay with that peer and start afresh. No other thread may count for it meanwhile.
 */
void counters_qp_connect(struct counters *counters, struct counters_qp *qp,
                         const struct in6_addr *peer, uint32_t peer_qp);

/* Frees the slot. Its counts stay with its peer. */
void counters_qp_release(struct counters *counters, struct counters_qp *qp);

/*
 * The totals of a peer, for a QP that has no single one (UD): add each datagram's bytes, packets
 * and payload here too. It takes a lock only for a new peer.
 */
struct counters_set *counters_peer(struct counters *counters, unsigned shard,
                                   const struct in6_addr *address);

/* A zeroed slot for a CM id. Write every field from `local` on directly. */
struct counters_endpoint *counters_endpoint_acquire(struct counters *counters);
void counters_endpoint_release(struct counters *counters, struct counters_endpoint *endpoint);
