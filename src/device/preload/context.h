/* The operations that rdma-core's inline functions reach through a context. */
#pragma once

#include "device/verbs/device.h"

/* Counts a call for --fault fail= on the context's device: see FAULT_CHECK. */
#define PRELOAD_FAULT(context, verb) FAULT_CHECK(&verbs_device(context)->faults, verb)

/* Each file fills in its own. */
void preload_query_operations(struct verbs_context *context);
void preload_memory_operations(struct verbs_context *context);
void preload_queue_operations(struct verbs_context *context);
void preload_data_operations(struct verbs_context *context);
void preload_lacking_operations(struct verbs_context *context);

/* Make a new QP's and CQ's extended interface obey --fault fail=. */
void preload_count_batches(struct ibv_qp *qp);
void preload_count_polls(struct ibv_cq_ex *cq);

/* The port's rate in Mb/s, from its width and speed. */
unsigned preload_port_rate(const struct ibv_port_attr *port);
