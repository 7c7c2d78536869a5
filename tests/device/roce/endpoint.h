/* One end of a connection on the simulated network. Any failure of a verb aborts. */
#pragma once

#include "device/verbs/verbs.h"

enum {
    ENDPOINT_DEPTH = 64,
    ENDPOINT_INLINE = 64,
    ENDPOINT_QKEY = 0x1234
};

struct endpoint {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *memory;
    int host;
    bool splits; /* its buffers are posted as two SGEs, as at first; or else as one */
};

struct endpoint_settings {
    enum ibv_mtu mtu;
    uint32_t psn; /* both ways */
    uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer, rd_atomic;
};

/* On host 0 or 1; its peer is on the other. Registers `size` bytes at `memory` with every right. */
void endpoint_open(struct endpoint *end, int host, enum ibv_qp_type type, uint8_t *memory,
                   size_t size);
void endpoint_connect(struct endpoint *end, uint32_t peer_qp,
                      const struct endpoint_settings *settings);
void endpoint_close(struct endpoint *end);

/* Posts a signalled request for `length` bytes at `offset`; the rest of `wr` is the caller's. */
void endpoint_post(struct endpoint *end, struct ibv_send_wr wr, size_t offset, uint32_t length);
void endpoint_receive(struct endpoint *end, uint64_t wr_id, size_t offset, uint32_t length);
