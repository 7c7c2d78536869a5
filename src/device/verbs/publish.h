/*
 * The device's side of the snapshot, from which `why` reasons. Each object has a block, `shown`, to
 * which the code that changes the object copies the change. The device reads nothing back.
 */
#pragma once

#include "device/verbs/cq.h"

/* The first device's serves them all. */
static inline struct snapshot *verbs_snapshot(void)
{
    return &verbs_devices->snapshot;
}

static inline void verbs_unpublish(struct snapshot_block *block)
{
    snapshot_remove(verbs_snapshot(), block);
}

/* Adds the port's block and, in the child of a fork, those of the objects that it can still use. */
void verbs_publish_device(struct verbs_device *device);
/* Brings the port's block up to date, if there is one. */
void verbs_publish_port(struct verbs_device *device);

/* These add the block of an object that is otherwise complete. */
void verbs_publish_context(struct verbs_ucontext *ucontext);
void verbs_publish_channel(struct verbs_channel *channel);
void verbs_publish_cq(struct verbs_cq *cq);
void verbs_publish_srq(struct verbs_srq *srq);

/* These fill in the block that a QP has had from the start. */
void verbs_publish_qp(struct verbs_qp *qp);
void verbs_publish_state(struct verbs_qp *qp, int mask);
void verbs_publish_failure(struct verbs_qp *qp, struct snapshot_failure failure) UTIL_COLD;

/* The QP has not taken a peer's packet. */
void verbs_publish_drop(struct verbs_qp *qp, enum snapshot_drop_reason reason) UTIL_COLD;

_Static_assert(offsetof(struct verbs_wqe, flags) == offsetof(struct snapshot_request, flags) &&
                   offsetof(struct verbs_wqe, length) == offsetof(struct snapshot_request, length),
               "a request starts as its entry in the snapshot does");

static inline void verbs_publish_request(struct snapshot_request *entry,
                                         const struct verbs_wqe *wqe, uint64_t now)
{
    __builtin_memcpy(entry, wqe, offsetof(struct snapshot_request, time));
    entry->time = now;
}
