/*
 * Sends for an XRC SRQ of another process that has opened the same domain file. The receive QP's
 * process gathers a message and hands it over whole, on a Unix connection of its own. The SRQ's
 * process takes a receive only when it has every byte, so none is lost if either end fails halfway,
 * and then answers with the result. Nothing here blocks, and all of it needs the lock.
 */
#pragma once

#include "device/verbs/transport.h"

enum verbs_forwarding {
    VERBS_FORWARD_TAKEN,     /* the part is gathered; or, if it is the last, the message received */
    VERBS_FORWARD_PENDING,   /* offer the same part again when the transport's `resume` is called */
    VERBS_FORWARD_NOT_READY, /* no receive is posted, or no descriptor is free */
    VERBS_FORWARD_NO_SRQ,
    VERBS_FORWARD_TOO_LONG,
    VERBS_FORWARD_FAILED, /* the receive's memory or CQ is at fault, or memory has run out */
};

/* For a transport */

/* Whether the number can only be that of another process's SRQ, in a domain that can be shared. */
static inline bool verbs_xrc_is_foreign(const struct verbs_qp *qp, uint32_t srq_number)
{
    return qp->xrcd->fd >= 0 && srq_number >> 16 != qp->ibv.qp_num >> 16;
}

/* Takes a part of a Send for such an SRQ. `arrival` comes with the last part, and is else NULL. */
enum verbs_forwarding verbs_forward(struct verbs_qp *qp, uint32_t srq_number, uint32_t offset,
                                    const void *data, uint32_t length,
                                    const struct verbs_arrival *arrival);

/* For verbs */

/* Drops the QP's message, if it has one. */
void verbs_forward_cancel(struct verbs_qp *qp);

/* Lets other processes reach an SRQ that has its domain and number, until it is withdrawn. */
int verbs_forward_offer(struct verbs_device *device, struct verbs_srq *srq);
void verbs_forward_withdraw(struct verbs_srq *srq);

/* In the child after fork: the SRQs that were offered are the parent's. */
void verbs_forward_forked(struct verbs_device *device);
