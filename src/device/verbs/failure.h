/* A device's side of --fault and inject: see docs/faults.md. */
#pragma once

#include "device/verbs/device.h"

/* These need the lock. */

/* Moves the QP with this number to ERR, if there is one; with 0, all that are not in RESET. */
void verbs_fail_qps(struct verbs_device *device, uint32_t number);

/* Gives the entries of the GID table other indexes. */
void verbs_move_gids(struct verbs_device *device);

/* Both are for good. */
void verbs_fail_device(struct verbs_device *device);
void verbs_remove_device(struct verbs_device *device);

/* Calls these for each open context, and each of its QPs and CQs. */
void verbs_visit(struct verbs_device *device, void (*context)(struct ibv_context *),
                 void (*qp)(struct ibv_qp *), void (*cq)(struct ibv_cq_ex *));

/* These need no lock. */

static inline bool verbs_is_removed(const struct verbs_device *device)
{
    return __atomic_load_n(&device->faults.health, __ATOMIC_RELAXED) == FAULT_REMOVED;
}

static inline bool verbs_fails_calls(const struct verbs_device *device)
{
    return UTIL_UNLIKELY(__atomic_load_n(&device->faults.fails_calls, __ATOMIC_RELAXED));
}

/* fault_count_call under the lock. It leaves errno alone. */
int verbs_count_call(struct verbs_device *device, enum fault_verb verb, uint32_t qp);

/* Gives 0, or the negative errno that the call is to fail with: VERBS_FAULT(d, ibv_reg_mr, 0). */
#define VERBS_FAULT(device, verb, qp) \
    (verbs_fails_calls(device) ? verbs_count_call(device, FAULT_##verb, qp) : 0)
