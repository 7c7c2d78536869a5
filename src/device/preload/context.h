/* The operations that rdma-core's inline functions reach through a context. */
#pragma once

#include "device/verbs/failure.h"

/* Count a call for the fault fail=, on a context's device or a QP: see VERBS_FAULT. */
#define PRELOAD_FAULT(context, verb) VERBS_FAULT(verbs_device(context), verb, 0)
#define PRELOAD_QP_FAULT(qp, verb) VERBS_FAULT(verbs_device((qp)->context), verb, (qp)->qp_num)

/* Each file fills in its own. */
void preload_query_operations(struct verbs_context *context);
void preload_memory_operations(struct verbs_context *context);
void preload_queue_operations(struct verbs_context *context);
void preload_data_operations(struct verbs_context *context);
void preload_lacking_operations(struct verbs_context *context);

/* Make a new QP's and CQ's extended interface obey --fault fail=. */
void preload_count_batches(struct ibv_qp *qp);
void preload_count_polls(struct ibv_cq_ex *cq);

/* With the lock: has the data calls of existing objects count, or stop, as the faults need. */
void preload_count_data_calls(struct verbs_device *device);

/* The port's rate in Mb/s, from its width and speed. */
unsigned preload_port_rate(const struct ibv_port_attr *port);
