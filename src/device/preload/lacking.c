/*
 * The verbs that the device lacks. They must be defined all the same: the real library would follow
 * its private pointers in our objects. What would destroy an object that cannot be made is only
 * here if libibverbs exports it.
 */
#include "device/preload/context.h"
#include "device/preload/preload.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define SHARING "objects that processes share"
#define DEVICE_MEMORY "memory of its own"
#define RSS "receive work queues or RSS"

static void *no_object(const char *verb, const char *feature)
{
    return preload_object(preload_lacks(verb, feature), NULL);
}

static int no_service(const char *verb, const char *feature)
{
    return preload_errno(preload_lacks(verb, feature));
}

PRELOAD_EXPORT struct ibv_context *ibv_import_device(int fd)
{
    preload_start();
    return no_object(__func__, SHARING);
}

PRELOAD_EXPORT struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t handle)
{
    return no_object(__func__, SHARING);
}

PRELOAD_EXPORT struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t handle)
{
    return no_object(__func__, SHARING);
}

PRELOAD_EXPORT struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t handle)
{
    return no_object(__func__, DEVICE_MEMORY);
}

PRELOAD_EXPORT void ibv_unimport_pd(struct ibv_pd *pd)
{
    no_service(__func__, SHARING);
}

PRELOAD_EXPORT void ibv_unimport_mr(struct ibv_mr *mr)
{
    no_service(__func__, SHARING);
}

PRELOAD_EXPORT void ibv_unimport_dm(struct ibv_dm *dm)
{
    no_service(__func__, DEVICE_MEMORY);
}

PRELOAD_EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                                uint64_t iova, int fd, int access)
{
    return no_object(__func__, "access to dma-buf memory");
}

PRELOAD_EXPORT int ibv_resolve_eth_l2_from_gid(struct ibv_context *context,
                                               struct ibv_ah_attr *attr,
                                               uint8_t mac[ETHERNET_LL_SIZE], uint16_t *vlan)
{
    return -no_service(__func__, "view of the link layer");
}

/* Operations of a context, which bear their verbs' names without the prefix. */
#define NO_OBJECT(type, name, feature, ...)      \
    static struct type *name(__VA_ARGS__)        \
    {                                            \
        return no_object("ibv_" #name, feature); \
    }

NO_OBJECT(ibv_mr, alloc_null_mr, "null regions", struct ibv_pd *pd)
NO_OBJECT(ibv_counters, create_counters, "flow counters", struct ibv_context *context,
          struct ibv_counters_init_attr *attr)
NO_OBJECT(ibv_dm, alloc_dm, DEVICE_MEMORY, struct ibv_context *context,
          struct ibv_alloc_dm_attr *attr)
NO_OBJECT(ibv_flow_action, create_flow_action_esp, "IPsec offload", struct ibv_context *context,
          struct ibv_flow_action_esp_attr *attr)

static int modify_qp_rate_limit(struct ibv_qp *qp, struct ibv_qp_rate_limit_attr *attr)
{
    return no_service("ibv_modify_qp_rate_limit", "packet pacing");
}

static int post_srq_ops(struct ibv_srq *srq, struct ibv_ops_wr *op, struct ibv_ops_wr **bad)
{
    *bad = op;
    return no_service("ibv_post_srq_ops", "tag matching");
}

NO_OBJECT(ibv_wq, create_wq, RSS, struct ibv_context *context, struct ibv_wq_init_attr *attr)
NO_OBJECT(ibv_rwq_ind_table, create_rwq_ind_table, RSS, struct ibv_context *context,
          struct ibv_rwq_ind_table_init_attr *attr)

void preload_lacking_operations(struct verbs_context *context)
{
    context->alloc_null_mr = alloc_null_mr;
    context->create_counters = create_counters;
    context->alloc_dm = alloc_dm;
    context->create_flow_action_esp = create_flow_action_esp;
    context->modify_qp_rate_limit = modify_qp_rate_limit;
    context->post_srq_ops = post_srq_ops;
    context->create_wq = create_wq;
    context->create_rwq_ind_table = create_rwq_ind_table;
}
