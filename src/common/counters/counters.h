/*
 * The writer of a process's counters. Callers hold the device lock, so an update is a plain add.
 *
 * No function here returns NULL. Until counters_open, or if it fails, the counters live in private
 * memory; past the limits of layout.h an object gets a slot that no reader sees.
 */
#pragma once

#include "common/counters/layout.h"

/* The process's share of the port. The pointer changes, so do not keep a copy. */
extern struct counters_set *counters_port;

/* Counts for a QP's slot and for the port alike: COUNTERS_ADD(qp->counters, timeouts, 1). */
#define COUNTERS_ADD(slot, field, amount)        \
    do {                                         \
        uint64_t counters_amount = (amount);     \
        (slot)->count.field += counters_amount;  \
        counters_port->field += counters_amount; \
    } while (0)

/*
 * Shows the counters, with what they already hold, to `stat`, `top` and `export`. `address` is the
 * device's main address, and `mtu` the port's active MTU in bytes. Returns 0, also if already open,
 * or a negative errno; the device works without.
 */
int counters_open(const char *device_name, const char *transport, const struct in6_addr *address,
                  uint32_t mtu);

/* Ends the showing, and starts again from zero. Slots still held stay safe to use and release. */
void counters_close(void);

/* The same for a child after fork, which must not count into its parent's memory. */
void counters_forget(void);

/*
 * The listening descriptor, or -1. When it is readable, call counters_serve, which never blocks. If
 * that returns false the process is out of descriptors or memory, and the descriptor stays readable.
 */
int counters_descriptor(void);
bool counters_serve(void);

void counters_set_port_down(bool down);

/* A zeroed slot for a QP of an enum ibv_qp_type. Write `state`, `link` and `count` directly. */
struct counters_qp *counters_qp_acquire(uint32_t number, unsigned type);

/*
 * Names a connected QP's peer; `peer_qp` is 0 if unknown. If the QP had another address before, its
 * counts stay with that peer and start afresh.
 */
void counters_qp_connect(struct counters_qp *qp, const struct in6_addr *peer, uint32_t peer_qp);

/* Frees the slot. Its counts stay with its peer. */
void counters_qp_release(struct counters_qp *qp);

/*
 * The totals of a peer, for a QP that has no single one (UD): add each datagram's bytes, packets
 * and payload here too. Valid while the lock is held.
 */
struct counters_set *counters_peer(const struct in6_addr *address);

/* A zeroed slot for a CM id. Write every field from `local` on directly. */
struct counters_endpoint *counters_endpoint_acquire(void);
void counters_endpoint_release(struct counters_endpoint *endpoint);
