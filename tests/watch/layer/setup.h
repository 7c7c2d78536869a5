/* Objects and posts on the mock adapter. */
#pragma once

#include "adapter.h"
#include "harness/check.h"

enum {
    DEPTH = 16,
    LENGTH = 4096,
};

extern struct ibv_context *context;
extern struct ibv_pd *pd;

void open_adapter(void);
void close_adapter(void);
struct ibv_cq *make_cq(void);
struct ibv_srq *make_srq(void);

/* An RC QP in RTS, with both ways to post. `srq` may be NULL. */
struct ibv_qp *make_qp(struct ibv_cq *cq, struct ibv_srq *srq);
void move(struct ibv_qp *qp, enum ibv_qp_state state);

/* Each posts a list, written as "1 2s 3": wr_ids, and an s after those that are signalled. */
int post_writes(struct ibv_qp *qp, const char *list);
int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, const char *list);

/* These leave ibv_wr_complete or ibv_wr_abort to the caller. */
struct ibv_qp_ex *build_writes(struct ibv_qp *qp, const char *list);

/* Polls until the CQ is empty, and returns how many it had. */
int drain(struct ibv_cq *cq);

#define WRITTEN(qp, id) \
    adapter_complete((qp)->send_cq, qp, (struct ibv_wc){.wr_id = (id), .opcode = IBV_WC_RDMA_WRITE})
#define RECEIVED(qp, id)                \
    adapter_complete((qp)->recv_cq, qp, \
                     (struct ibv_wc){.wr_id = (id), .opcode = IBV_WC_RECV, .byte_len = 100})
#define FAILED(qp, id, why) \
    adapter_complete((qp)->send_cq, qp, (struct ibv_wc){.wr_id = (id), .status = IBV_WC_##why})
