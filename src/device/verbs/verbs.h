/*
 * The verbs, for src/device/preload to export. Each takes the engine's lock itself, leaves errno
 * alone, and returns 0 or a negative errno unless it says otherwise. Arguments are those of the
 * ibv_ function of the same name; a new object comes back through the last one.
 */
#pragma once

#include <signal.h>

#include "device/verbs/device.h"

/* The device */

/* The context comes back with its descriptors and sizes set; its operations are the caller's. */
int verbs_open_device(struct verbs_device *device, struct verbs_context **context);
void verbs_close_device(struct ibv_context *context);

/* These fill in the whole structure as our headers know it, and need no open device. */
void verbs_query_device(const struct verbs_device *device, struct ibv_device_attr_ex *attr);
int verbs_query_port(struct verbs_device *device, uint32_t port, struct ibv_port_attr *attr);
/* As on adapters, empty slots follow those in use. They give -ENODATA and a zeroed entry. */
int verbs_query_gid(const struct verbs_device *device, uint32_t port, uint32_t index,
                    struct ibv_gid_entry *entry);
int verbs_query_pkey(uint32_t port, int index, __be16 *pkey);
int verbs_query_rt_values(struct ibv_values_ex *values);

/* Events. The two that wait obey O_NONBLOCK, return -EINTR, and are cancellation points. */

int verbs_get_async_event(struct ibv_context *context, struct ibv_async_event *event);
void verbs_ack_async_event(struct ibv_async_event *event);
int verbs_create_comp_channel(struct ibv_context *context, struct ibv_comp_channel **channel);
int verbs_destroy_comp_channel(struct ibv_comp_channel *channel);
int verbs_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context);
void verbs_ack_cq_events(struct ibv_cq *cq, unsigned count);

/* A call of the program's own that sleeps until one of `fds` is ready, as poll does. */
struct verbs_sleep {
    int (*call)(const struct verbs_sleep *sleep, int milliseconds);
    struct pollfd *fds;
    nfds_t count;
    const sigset_t *mask; /* for the time of the sleep, or NULL */
};

/* Whether this thread has lately taken a completion event, and so may sleep for the next. */
bool verbs_thread_awaits_events(void);
/* For such a thread: makes the call, and serves the device meanwhile. It returns -1 with errno. */
int verbs_sleep_in(const struct verbs_sleep *sleep, int milliseconds);

/* PDs, and thread and XRC domains */

int verbs_alloc_pd(struct ibv_context *context, struct ibv_pd **pd);
int verbs_alloc_parent_domain(struct ibv_context *context,
                              const struct ibv_parent_domain_init_attr *attr, struct ibv_pd **pd);
int verbs_dealloc_pd(struct ibv_pd *pd);
/* Leaves a PD out of the reports of leaks: librdmacm keeps one that the program cannot free. */
void verbs_mark_library_pd(struct ibv_pd *pd);
int verbs_alloc_td(struct ibv_context *context, const struct ibv_td_init_attr *attr,
                   struct ibv_td **td);
int verbs_dealloc_td(struct ibv_td *td);
int verbs_open_xrcd(struct ibv_context *context, const struct ibv_xrcd_init_attr *attr,
                    struct ibv_xrcd **xrcd);
int verbs_close_xrcd(struct ibv_xrcd *xrcd);

/* Memory */

int verbs_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access,
                 struct ibv_mr **mr);
/* After an error the region is as it was. */
int verbs_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length,
                   unsigned access);
int verbs_dereg_mr(struct ibv_mr *mr);
int verbs_advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                    const struct ibv_sge *list, uint32_t count);
int verbs_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type, struct ibv_mw **mw);
int verbs_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, const struct ibv_mw_bind *bind);
int verbs_dealloc_mw(struct ibv_mw *mw);

/*
 * The guarded copies need SIGSEGV and SIGBUS from the first registration on. Pass the program's
 * sigaction calls through here: if it returns true, the call has been served, and the program's
 * handler gets every such signal that is not ours. It takes no lock and is async-signal-safe.
 */
bool verbs_guard_sigaction(int signal, const struct sigaction *action, struct sigaction *old);

/* Call it before the program reads, changes or hands on the thread's signal mask. */
void verbs_guard_restore_mask(void);

/* Address handles */

int verbs_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *attr, struct ibv_ah **ah);
int verbs_init_ah_from_wc(struct ibv_context *context, uint8_t port, const struct ibv_wc *wc,
                          const struct ibv_grh *grh, struct ibv_ah_attr *attr);
int verbs_destroy_ah(struct ibv_ah *ah);

/* Completion queues. ibv_create_cq is the extended call with no flags. */

int verbs_create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr,
                    struct ibv_cq_ex **cq);
int verbs_resize_cq(struct ibv_cq *cq, int entries);
int verbs_modify_cq(struct ibv_cq *cq, const struct ibv_modify_cq_attr *attr);
int verbs_destroy_cq(struct ibv_cq *cq);
int verbs_req_notify_cq(struct ibv_cq *cq, int solicited_only);
/* Returns the number of completions, or a negative errno: it can be the context's poll_cq. */
int verbs_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
/* The extended CQ's start_poll, which returns a positive errno. */
int verbs_start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);

/* Shared receive queues. ibv_create_srq is the extended call with IBV_SRQ_INIT_ATTR_PD. */

int verbs_create_srq(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr,
                     struct ibv_srq **srq);
int verbs_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask);
void verbs_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr);
int verbs_get_srq_num(struct ibv_srq *srq, uint32_t *number);
int verbs_destroy_srq(struct ibv_srq *srq);
int verbs_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* Queue pairs. ibv_create_qp is the extended call with IBV_QP_INIT_ATTR_PD. */

int verbs_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                    struct ibv_qp **qp);
int verbs_open_qp(struct ibv_context *context, const struct ibv_qp_open_attr *attr,
                  struct ibv_qp **qp);
int verbs_modify_qp(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask);
void verbs_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init);
int verbs_query_ece(struct ibv_qp *qp, struct ibv_ece *ece);
int verbs_set_ece(struct ibv_qp *qp, struct ibv_ece *ece);
int verbs_destroy_qp(struct ibv_qp *qp);
/* NULL unless the QP was created with send_ops_flags. */
struct ibv_qp_ex *verbs_qp_to_qp_ex(struct ibv_qp *qp);
/* Its wr_complete, which returns a positive errno. */
int verbs_wr_complete(struct ibv_qp_ex *qp);
int verbs_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int verbs_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int verbs_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid);
int verbs_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid);
int verbs_create_flow(struct ibv_qp *qp, const struct ibv_flow_attr *attr, struct ibv_flow **flow);
int verbs_destroy_flow(struct ibv_flow *flow);
