/*
 * Accommodations: all that the device does for the sake of a program or a peer, beyond the rules.
 * docs/accommodations.md lists them. Nothing else asks whether --strict is on.
 *
 * Counting needs the lock, unless the caller has an object of the device.
 */
#pragma once

#include "device/verbs/device.h"

enum verbs_accommodation {
    VERBS_LATE_RECEIVE,
    VERBS_READ_DEPTH,
    VERBS_LID_ADDRESS,
    VERBS_PATH_MTU,
    VERBS_INLINE_READ,
    VERBS_FLUSH_READ,
    VERBS_READ_SCATTER,
    VERBS_READ_SINK_ACCESS,
    VERBS_IOVA_OFFSET,
    VERBS_INACCESSIBLE_PAGES,
    VERBS_SWAPPED_KEY,

    VERBS_STOPPED_PEER,
    VERBS_STARVED_RECEIVER,
    VERBS_SHORT_TIMEOUT,
    VERBS_LATE_LISTENER,
    VERBS_DEFERRED_DISCONNECT,
    VERBS_DEFERRED_CLOSE,
    VERBS_CLOSED_CHANNEL,
    VERBS_EVENT_ON_ARMING,
    VERBS_LOOPBACK_ALIAS,
    VERBS_RDMA_NETLINK,
    VERBS_LIBRDMACM_PD,

    VERBS_RESPONDER_FIRST,
    VERBS_SILENT_RESPONDER,
    VERBS_DELAYED_FIN,
    VERBS_AVOIDED_RESEND,
};

struct verbs_mr;
struct verbs_qp;
struct verbs_wqe;

/* Whether the accommodation is on. It needs no lock. */
bool verbs_accommodates(const struct verbs_device *device, enum verbs_accommodation which);

/* Counts a use that a healthy run may need, and so says nothing. `qp` may be NULL. */
void verbs_count_accommodation(struct verbs_device *device, struct verbs_qp *qp,
                               enum verbs_accommodation which) UTIL_COLD;

/* The same for a call that concerns no device. It counts on the first, and takes the lock. */
void verbs_count_process_accommodation(enum verbs_accommodation which);

/*
 * Returns whether the accommodation is on, and if so counts its use. Either way --explain gets the
 * situation, which the format describes, and what comes of it, and so do the rules of `check` if it
 * is a mistake. `qp` may be NULL.
 */
bool verbs_accommodate(struct verbs_device *device, struct verbs_qp *qp,
                       enum verbs_accommodation which, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(4, 5);

/* The same for a mistake in a request or with a region. Either may be NULL. */
bool verbs_forgive(struct verbs_qp *qp, const struct verbs_wqe *wqe, struct verbs_mr *mr,
                   enum verbs_accommodation which, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(5, 6);
