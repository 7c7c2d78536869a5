/* --fault and `verbena inject`, for the whole process. */
#pragma once

#include "device/fault/message.h"
#include "device/verbs/device.h"

/* faults.c. The first two take the lock. */

/*
 * The program uses the device or, with NULL, the CM: starts the clock of its timed faults, and lets
 * inject reach the process. Further calls do nothing, except in the child of a fork.
 */
void preload_faults_start(struct verbs_device *device);

/* The program has created a QP. */
void preload_faults_note_qp(struct ibv_qp *qp);

/* Serves a request of inject. */
struct fault_reply preload_inject(const struct fault_request *request, size_t size);

/* control.c: the socket on which requests come. These need the lock. */

struct preload_control {
    struct engine_listener listener;
    struct util_list callers;
    bool open;
};

/* It does nothing if the socket is open. The program works without, so it cannot fail. */
void preload_control_open(struct preload_control *control);

/* In the child after fork. */
void preload_control_forget(struct preload_control *control);
