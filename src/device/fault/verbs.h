/* The verbs that `fail=` can name, each with the error that a real device is likeliest to give. */
#pragma once

#include <errno.h>

#define FAULT_VERBS(X)                 \
    X(ibv_get_device_list, ENOMEM)     \
    X(ibv_open_device, ENOMEM)         \
    X(ibv_query_device, EIO)           \
    X(ibv_query_port, EIO)             \
    X(ibv_query_gid, EIO)              \
    X(ibv_query_pkey, EIO)             \
    X(ibv_get_async_event, EIO)        \
    X(ibv_alloc_pd, ENOMEM)            \
    X(ibv_dealloc_pd, EBUSY)           \
    X(ibv_alloc_td, ENOMEM)            \
    X(ibv_alloc_parent_domain, ENOMEM) \
    X(ibv_open_xrcd, ENOMEM)           \
    X(ibv_close_xrcd, EBUSY)           \
    X(ibv_reg_mr, ENOMEM)              \
    X(ibv_rereg_mr, ENOMEM)            \
    X(ibv_dereg_mr, EBUSY)             \
    X(ibv_advise_mr, ENOMEM)           \
    X(ibv_alloc_mw, ENOMEM)            \
    X(ibv_bind_mw, ENOMEM)             \
    X(ibv_dealloc_mw, EBUSY)           \
    X(ibv_create_ah, ENOMEM)           \
    X(ibv_destroy_ah, EBUSY)           \
    X(ibv_create_comp_channel, EMFILE) \
    X(ibv_destroy_comp_channel, EBUSY) \
    X(ibv_create_cq, ENOMEM)           \
    X(ibv_resize_cq, ENOMEM)           \
    X(ibv_destroy_cq, EBUSY)           \
    X(ibv_req_notify_cq, EIO)          \
    X(ibv_get_cq_event, EIO)           \
    X(ibv_poll_cq, EIO)                \
    X(ibv_create_srq, ENOMEM)          \
    X(ibv_modify_srq, EINVAL)          \
    X(ibv_query_srq, EIO)              \
    X(ibv_destroy_srq, EBUSY)          \
    X(ibv_post_srq_recv, ENOMEM)       \
    X(ibv_create_qp, ENOMEM)           \
    X(ibv_open_qp, ENOMEM)             \
    X(ibv_modify_qp, EINVAL)           \
    X(ibv_query_qp, EIO)               \
    X(ibv_destroy_qp, EBUSY)           \
    X(ibv_post_send, ENOMEM)           \
    X(ibv_post_recv, ENOMEM)           \
    X(ibv_attach_mcast, ENOMEM)        \
    X(ibv_detach_mcast, EINVAL)        \
    X(ibv_create_flow, ENOMEM)         \
    X(ibv_destroy_flow, EBUSY)

enum fault_verb {
#define FAULT_ENUMERATOR(name, error) FAULT_##name,
    FAULT_VERBS(FAULT_ENUMERATOR)
#undef FAULT_ENUMERATOR
    FAULT_VERB_COUNT
};

const char *fault_verb_name(enum fault_verb verb);
