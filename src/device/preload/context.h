/* The operations that rdma-core's inline functions reach through a context. */
#pragma once

#include <infiniband/verbs.h>

/* Each file fills in its own. */
void preload_query_operations(struct verbs_context *context);
void preload_memory_operations(struct verbs_context *context);
void preload_queue_operations(struct verbs_context *context);
void preload_data_operations(struct verbs_context *context);
void preload_lacking_operations(struct verbs_context *context);

/* Make a new QP's and CQ's extended interface obey --fault fail=. */
void preload_count_batches(struct ibv_qp *qp);
void preload_count_polls(struct ibv_cq_ex *cq);

/*
 * The length of the GID table that programs see. As on adapters, empty slots follow those in use,
 * and a new address of the host takes one.
 */
int preload_gid_slots(int used);

/* The port's rate in Mb/s, from its width and speed. */
unsigned preload_port_rate(const struct ibv_port_attr *port);
