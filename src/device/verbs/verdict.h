/* The verdict on a request whose retries have run out. */
#pragma once

#include "common/snapshot/silence.h"
#include "device/verbs/objects.h"

/*
 * Looks at the peer's snapshot if it is in sight, adds what the host knows of the route to
 * `evidence`, and keeps the result for `why`. Call it from a timer, while the request is the
 * oldest.
 */
struct snapshot_verdict verbs_judge_silence(struct verbs_qp *qp,
                                            struct snapshot_evidence evidence) UTIL_COLD;

/* In the child after fork. */
void verbs_forget_peers(struct verbs_device *device);
