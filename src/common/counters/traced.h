/*
 * The counters as the watch layer writes them: one `struct counters` for each device that a process
 * opens, and a slot for each QP from counters_qp_acquire. Write a slot's `state`, `port` and
 * `unseen` directly, and name its peer with counters_qp_connect (a GID, or counters_lid_address).
 *
 * Counts only grow, so count a request after the real call has accepted it. What concerns a QP's
 * send queue must be serialised, and so must what concerns its receives; the two may run at once.
 * Threads with their own QPs share nothing.
 */
#pragma once

#include "common/counters/counters.h"

/*
 * As counters_open, for the device of this name. `on_verbena` says that it is Verbena's own, which
 * counts bytes and errors itself: readers then take only operations and latency from here.
 */
int counters_open_traced(struct counters *counters, const char *device_name, bool on_verbena);

/* A request was posted. `bytes` is a Send's or Write's payload, and 0 for a Read or an atomic. */
static inline void counters_posted(struct counters_qp *qp, enum counters_operation operation,
                                   uint64_t bytes)
{
    qp->count.work.operations[operation]++;
    qp->count.work.sent_bytes += bytes;
}

/* A Read succeeded, signalled or not. */
static inline void counters_read_completed(struct counters_qp *qp, uint64_t bytes)
{
    qp->count.work.read_bytes += bytes;
}

/* A receive succeeded. `bytes` leaves out a datagram's GRH. */
static inline void counters_received(struct counters_qp *qp, uint64_t bytes)
{
    qp->count.work.operations[COUNTERS_RECEIVE]++;
    qp->count.work.received_bytes += bytes;
}

/* The time from the post of a signalled request to the poll of its successful completion. */
static inline void counters_latency(struct counters_qp *qp, uint64_t nanoseconds)
{
    unsigned bucket = 63 - __builtin_clzll(nanoseconds / (COUNTERS_LATENCY_FIRST / 2) | 1);

    qp->count.work.latency[UTIL_MIN(bucket, COUNTERS_LATENCY_BUCKETS - 1)]++;
    qp->count.work.latency_sum += nanoseconds;
}

/* A completion of either queue has this enum ibv_wc_status. A flushed request is no error. */
void counters_failed(struct counters_qp *qp, unsigned status);

/*
 * Besides the above, for a QP whose requests each name their peer (UD and SRD): a Send or Write was
 * posted to this one, or a Read from it has succeeded.
 */
void counters_datagram(struct counters *counters, const struct counters_qp *qp,
                       const struct in6_addr *peer, enum counters_operation operation,
                       uint64_t bytes);
