/* Posting to a pair, by either of the two interfaces, and waiting for completions. */
#pragma once

#include "pair.h"

/* Names some bytes of a region. */
static inline struct ibv_sge bytes(const struct ibv_mr *mr, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

static inline void post_receive(struct end *end, struct ibv_sge sge)
{
    struct ibv_recv_wr wr = {.wr_id = ++end->posted, .sg_list = &sge, .num_sge = 1}, *bad;

    check_verb(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad)
                        : ibv_post_recv(end->qp, &wr, &bad),
               "ibv_post_recv");
}

/* Says with ibv_wr_* what `wr` says. */
static inline void build_request(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
    qp->wr_id = wr->wr_id;
    qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
    if (wr->opcode == IBV_WR_SEND)
        ibv_wr_send(qp);
    else if (wr->opcode == IBV_WR_SEND_WITH_IMM)
        ibv_wr_send_imm(qp, wr->imm_data);
    else if (wr->opcode == IBV_WR_RDMA_WRITE)
        ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    else if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
    else if (wr->opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    else if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                                wr->wr.atomic.compare_add);
    else
        ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                              wr->wr.atomic.compare_add, wr->wr.atomic.swap);
    if (qp->qp_base.qp_type == IBV_QPT_UD)
        ibv_wr_set_ud_addr(qp, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
    if (wr->send_flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data(qp, (void *)(uintptr_t)wr->sg_list->addr, wr->sg_list->length);
    else
        ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

/* Posts a list of requests. Returns 0 or the error's number. */
static inline int post_list(struct end *end, struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad;

    if (!settings.wr)
        return abs(ibv_post_send(end->qp, wr, &bad));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    ibv_wr_start(qp);
    for (; wr; wr = wr->next)
        build_request(qp, wr);
    return abs(ibv_wr_complete(qp));
}

/* A request to the peer. An atomic adds 1, or swaps 1 for 2. */
static inline struct ibv_send_wr request(struct end *end, enum ibv_wr_opcode opcode,
                                         struct ibv_sge *sge, unsigned flags)
{
    struct ibv_send_wr wr = {.wr_id = ++end->posted,
                             .sg_list = sge,
                             .num_sge = 1,
                             .opcode = opcode,
                             .send_flags = flags};

    if (end->ah)
        wr.wr.ud = (typeof(wr.wr.ud)){end->ah, end->peer_qp, 1};
    else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
        wr.wr.atomic = (typeof(wr.wr.atomic)){end->remote_address, 1, 2, end->rkey};
    else
        wr.wr.rdma = (typeof(wr.wr.rdma)){end->remote_address, end->rkey};
    return wr;
}

/* Returns 0 or the error's number. */
static inline int try_post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge,
                           unsigned flags)
{
    struct ibv_send_wr wr = request(end, opcode, &sge, flags);

    return post_list(end, &wr);
}

static inline void post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge,
                        unsigned flags)
{
    check_verb(try_post(end, opcode, sge, flags), "posting");
}

/* Polls once. */
static inline bool poll_once(struct end *end, struct ibv_wc *wc)
{
    int count = ibv_poll_cq(end->cq, 1, wc);

    check_verb(count < 0 ? EIO : 0, "ibv_poll_cq"); /* which sets no errno */
    return count;
}

static inline struct ibv_wc next_completion(struct end *end)
{
    time_t limit = time(NULL) + PATIENCE_S;
    struct ibv_wc wc;

    while (!poll_once(end, &wc))
        if (time(NULL) > limit)
            errx(1, "nothing completed in %d s", PATIENCE_S);
    return wc;
}

static inline struct ibv_wc next_success(struct end *end)
{
    struct ibv_wc wc = next_completion(end);

    if (wc.status != IBV_WC_SUCCESS)
        errx(1, "request %" PRIu64 ": %s", wc.wr_id, ibv_wc_status_str(wc.status));
    return wc;
}

static inline void arm(struct end *end)
{
    check_verb(ibv_req_notify_cq(end->cq, 0), "ibv_req_notify_cq");
}

/* Sleeps until the CQ's event, and acknowledges it. */
static inline void await_event(struct end *end)
{
    struct ibv_cq *cq;
    void *context;

    check(!ibv_get_cq_event(end->channel, &cq, &context), "ibv_get_cq_event");
    ibv_ack_cq_events(cq, 1);
}
