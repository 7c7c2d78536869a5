/* The calls that `fail=` can name. */
#pragma once

#include <errno.h>

/* The narrowest thing that a fault of the call can be limited to. */
enum fault_scope {
    FAULT_OF_PROCESS,
    FAULT_OF_DEVICE,
    FAULT_OF_QP,
};

/* Where an adapter's call is served, which decides what a fatal or removed device does to it. */
enum fault_place {
    FAULT_IN_LIBRARY, /* it goes on; so do the CM's calls, which have their own rule */
    FAULT_IN_KERNEL,  /* it fails once the device is removed */
    FAULT_DESTROYS,   /* likewise, unless the program has asked libibverbs to hide that */
    FAULT_IN_ADAPTER, /* it fails after a fatal error too */
};

/* The name, the error that a real device is likeliest to give, the scope and the place. */
#define FAULT_VERBS(X)                                           \
    X(ibv_get_device_list, ENOMEM, OF_PROCESS, IN_LIBRARY)       \
    X(ibv_open_device, ENOMEM, OF_DEVICE, IN_ADAPTER)            \
    X(ibv_query_device, EIO, OF_DEVICE, IN_KERNEL)               \
    X(ibv_query_port, EIO, OF_DEVICE, IN_KERNEL)                 \
    X(ibv_query_gid, EIO, OF_DEVICE, IN_KERNEL)                  \
    X(ibv_query_pkey, EIO, OF_DEVICE, IN_KERNEL)                 \
    X(ibv_get_async_event, EIO, OF_DEVICE, IN_LIBRARY)           \
    X(ibv_alloc_pd, ENOMEM, OF_DEVICE, IN_ADAPTER)               \
    X(ibv_dealloc_pd, EBUSY, OF_DEVICE, DESTROYS)                \
    X(ibv_alloc_td, ENOMEM, OF_DEVICE, IN_LIBRARY)               \
    X(ibv_alloc_parent_domain, ENOMEM, OF_DEVICE, IN_LIBRARY)    \
    X(ibv_open_xrcd, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_close_xrcd, EBUSY, OF_DEVICE, DESTROYS)                \
    X(ibv_reg_mr, ENOMEM, OF_DEVICE, IN_ADAPTER)                 \
    X(ibv_rereg_mr, ENOMEM, OF_DEVICE, IN_ADAPTER)               \
    X(ibv_dereg_mr, EBUSY, OF_DEVICE, DESTROYS)                  \
    X(ibv_advise_mr, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_alloc_mw, ENOMEM, OF_DEVICE, IN_ADAPTER)               \
    X(ibv_bind_mw, ENOMEM, OF_QP, IN_LIBRARY)                    \
    X(ibv_dealloc_mw, EBUSY, OF_DEVICE, DESTROYS)                \
    X(ibv_create_ah, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_destroy_ah, EBUSY, OF_DEVICE, DESTROYS)                \
    X(ibv_create_comp_channel, EMFILE, OF_DEVICE, IN_KERNEL)     \
    X(ibv_destroy_comp_channel, EBUSY, OF_DEVICE, IN_LIBRARY)    \
    X(ibv_create_cq, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_resize_cq, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_modify_cq, EINVAL, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_destroy_cq, EBUSY, OF_DEVICE, DESTROYS)                \
    X(ibv_req_notify_cq, EIO, OF_DEVICE, IN_LIBRARY)             \
    X(ibv_get_cq_event, EIO, OF_DEVICE, IN_LIBRARY)              \
    X(ibv_poll_cq, EIO, OF_DEVICE, IN_LIBRARY)                   \
    X(ibv_create_srq, ENOMEM, OF_DEVICE, IN_ADAPTER)             \
    X(ibv_modify_srq, EINVAL, OF_DEVICE, IN_ADAPTER)             \
    X(ibv_query_srq, EIO, OF_DEVICE, IN_ADAPTER)                 \
    X(ibv_destroy_srq, EBUSY, OF_DEVICE, DESTROYS)               \
    X(ibv_post_srq_recv, ENOMEM, OF_DEVICE, IN_LIBRARY)          \
    X(ibv_create_qp, ENOMEM, OF_DEVICE, IN_ADAPTER)              \
    X(ibv_open_qp, ENOMEM, OF_DEVICE, IN_ADAPTER)                \
    X(ibv_modify_qp, EINVAL, OF_QP, IN_KERNEL)                   \
    X(ibv_query_qp, EIO, OF_QP, IN_KERNEL)                       \
    X(ibv_query_ece, EIO, OF_QP, IN_LIBRARY)                     \
    X(ibv_set_ece, EINVAL, OF_QP, IN_LIBRARY)                    \
    X(ibv_destroy_qp, EBUSY, OF_QP, DESTROYS)                    \
    X(ibv_post_send, ENOMEM, OF_QP, IN_LIBRARY)                  \
    X(ibv_post_recv, ENOMEM, OF_QP, IN_LIBRARY)                  \
    X(ibv_attach_mcast, ENOMEM, OF_QP, IN_ADAPTER)               \
    X(ibv_detach_mcast, EINVAL, OF_QP, DESTROYS)                 \
    X(ibv_create_flow, ENOMEM, OF_QP, IN_ADAPTER)                \
    X(ibv_destroy_flow, EBUSY, OF_DEVICE, DESTROYS)              \
    X(rdma_create_event_channel, EMFILE, OF_PROCESS, IN_LIBRARY) \
    X(rdma_create_id, ENOMEM, OF_PROCESS, IN_LIBRARY)            \
    X(rdma_bind_addr, EADDRINUSE, OF_PROCESS, IN_LIBRARY)        \
    X(rdma_resolve_addr, ENODEV, OF_PROCESS, IN_LIBRARY)         \
    X(rdma_resolve_route, ENODEV, OF_DEVICE, IN_LIBRARY)         \
    X(rdma_listen, EADDRINUSE, OF_DEVICE, IN_LIBRARY)            \
    X(rdma_connect, ENOMEM, OF_DEVICE, IN_LIBRARY)               \
    X(rdma_accept, ENOMEM, OF_DEVICE, IN_LIBRARY)                \
    X(rdma_reject, EINVAL, OF_DEVICE, IN_LIBRARY)                \
    X(rdma_disconnect, EINVAL, OF_DEVICE, IN_LIBRARY)            \
    X(rdma_get_cm_event, EINTR, OF_PROCESS, IN_LIBRARY)          \
    X(rdma_set_option, EINVAL, OF_PROCESS, IN_LIBRARY)           \
    X(rdma_notify, EINVAL, OF_DEVICE, IN_LIBRARY)                \
    X(rdma_join_multicast, ENOMEM, OF_DEVICE, IN_LIBRARY)        \
    X(rdma_migrate_id, EINVAL, OF_PROCESS, IN_LIBRARY)

enum fault_verb {
#define FAULT_ENUMERATOR(name, error, scope, place) FAULT_##name,
    FAULT_VERBS(FAULT_ENUMERATOR)
#undef FAULT_ENUMERATOR
    FAULT_VERB_COUNT
};

struct fault_verb_info {
    const char *name;
    int error;
    enum fault_scope scope;
    enum fault_place place;
};

const struct fault_verb_info *fault_verb_info(enum fault_verb verb);
