/*
 * A mock of libibverbs with one adapter, mock0. It moves no data, and completes what a test tells
 * it to, so that a test can stage what only some adapters do. Like rxe, it never purges a CQ.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct adapter {
    uint32_t next_qp;  /* the number of the next QP */
    int accepts;       /* if not negative, posts fail with ENOMEM after so many more requests */
    bool completes;    /* each signalled request succeeds inside its post */
    uint64_t wc_flags; /* what the last extended CQ was asked for */
    void (*posted)(struct ibv_qp *qp); /* if set, it is the last step of ibv_post_send */
};

extern struct adapter adapter;

/* A failed one gets junk in its undefined fields, and puts the QP in ERR if `qp` is given. */
void adapter_complete(struct ibv_cq *cq, struct ibv_qp *qp, struct ibv_wc wc);
void adapter_raise(struct ibv_async_event event);
