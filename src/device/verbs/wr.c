/*
 * The ibv_wr_* way to post. Requests are built in the free slots of the send queue, under the QP's
 * own lock alone, and ibv_wr_complete hands over all of them or none.
 */
#include <endian.h>

#include "device/verbs/internal.h"

static struct verbs_qp *whole(struct ibv_qp_ex *qp)
{
    return UTIL_CONTAINER(qp, struct verbs_qp, ex);
}

static void wr_start(struct ibv_qp_ex *handle)
{
    struct verbs_batch *batch = &whole(handle)->batch;

    pthread_mutex_lock(&batch->lock);
    batch->wqe = NULL;
    batch->count = 0;
    batch->error = 0;
}

static void wr_abort(struct ibv_qp_ex *handle)
{
    pthread_mutex_unlock(&whole(handle)->batch.lock);
}

static void finish_request(struct verbs_qp *qp)
{
    struct verbs_batch *batch = &qp->batch;

    if (batch->wqe && !batch->error && qp->ibv.qp_type == IBV_QPT_UD && !batch->addressed)
        batch->error = util_refuse(EINVAL,
                                   "QP 0x%06x: cannot post request %" PRIu64
                                   ": a UD send needs ibv_wr_set_ud_addr",
                                   qp->ibv.qp_num, batch->wqe->wr_id);
    batch->wqe = NULL;
}

UTIL_FLAT int verbs_wr_complete(struct ibv_qp_ex *handle)
{
    struct verbs_qp *qp = whole(handle);

    finish_request(qp);
    VERBS_LOCK(qp, engine_lock);
    int error = qp->batch.error ? qp->batch.error : verbs_sq_check_state(qp);
    if (!error)
        verbs_sq_publish(qp, qp->batch.count);
    engine_unlock(qp->engine);
    pthread_mutex_unlock(&qp->batch.lock);
    return -error;
}

/* Starts the next request. Returns NULL once anything in the batch has gone wrong. */
static UTIL_FLAT struct verbs_wqe *begin(struct ibv_qp_ex *handle, enum ibv_wr_opcode opcode,
                                         uint32_t rkey, uint64_t remote_addr, uint32_t immediate)
{
    struct verbs_qp *qp = whole(handle);
    struct verbs_batch *batch = &qp->batch;
    const struct verbs_request request = {.wr_id = handle->wr_id,
                                          .opcode = opcode,
                                          .flags = handle->wr_flags,
                                          .immediate = immediate,
                                          .rkey = rkey,
                                          .remote_addr = remote_addr};

    finish_request(qp);
    batch->error = batch->error ?: verbs_sq_add(qp, batch->count, &request, &batch->wqe);
    batch->count++;
    batch->addressed = false;
    return batch->wqe;
}

static void wr_send(struct ibv_qp_ex *qp)
{
    begin(qp, IBV_WR_SEND, 0, 0, 0);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
    begin(qp, IBV_WR_SEND_WITH_IMM, 0, 0, be32toh(immediate));
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    begin(qp, IBV_WR_SEND_WITH_INV, 0, 0, rkey);
}

static void wr_send_tso(struct ibv_qp_ex *qp, void *header UTIL_UNUSED, uint16_t size UTIL_UNUSED,
                        uint16_t mss UTIL_UNUSED)
{
    begin(qp, IBV_WR_TSO, 0, 0, 0); /* which no QP accepts */
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    begin(qp, IBV_WR_LOCAL_INV, 0, 0, rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
    begin(qp, IBV_WR_RDMA_READ, rkey, remote_addr, 0);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
    begin(qp, IBV_WR_RDMA_WRITE, rkey, remote_addr, 0);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
                              __be32 immediate)
{
    begin(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, remote_addr, be32toh(immediate));
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
                              uint64_t compare, uint64_t swap)
{
    struct verbs_wqe *wqe = begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, remote_addr, 0);

    if (wqe) {
        wqe->atomic.compare_add = compare;
        wqe->atomic.swap = swap;
    }
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
                                uint64_t add)
{
    struct verbs_wqe *wqe = begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, remote_addr, 0);

    if (wqe)
        wqe->atomic.compare_add = add;
}

static void wr_atomic_write(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t remote_addr,
                            const void *value)
{
    struct verbs_wqe *wqe = begin(handle, IBV_WR_ATOMIC_WRITE, rkey, remote_addr, 0);

    if (wqe)
        whole(handle)->batch.error = verbs_sq_add_inline(whole(handle), wqe, value, 8);
}

static void wr_flush(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t remote_addr, size_t length,
                     uint8_t placement, uint8_t selectivity)
{
    struct verbs_qp *qp = whole(handle);
    /* Where the QP has no Flush, its own opcode gets the refusal. */
    unsigned opcode = verbs_qp_can_flush(qp) ? IBV_WR_RDMA_READ : VERBS_WR_FLUSH;
    struct verbs_wqe *wqe = begin(handle, opcode, rkey, remote_addr, 0);

    if (wqe)
        qp->batch.error = verbs_sq_set_flush(qp, wqe, length, placement, selectivity);
}

static void wr_bind_mw(struct ibv_qp_ex *handle, struct ibv_mw *mw, uint32_t rkey,
                       const struct ibv_mw_bind_info *info)
{
    struct verbs_wqe *wqe = begin(handle, IBV_WR_BIND_MW, 0, 0, 0);

    if (wqe)
        whole(handle)->batch.error =
            verbs_sq_set_bind(whole(handle), wqe, mw, IBV_MW_TYPE_2, rkey, info);
}

/* The request that a setter adds to, or NULL. */
static struct verbs_wqe *current(struct verbs_qp *qp)
{
    if (!qp->batch.wqe && !qp->batch.error)
        qp->batch.error = util_refuse(
            EINVAL, "QP 0x%06x: an ibv_wr_set_ call comes before the call that names the operation",
            qp->ibv.qp_num);
    return qp->batch.error ? NULL : qp->batch.wqe;
}

static void wr_set_ud_addr(struct ibv_qp_ex *handle, struct ibv_ah *ah, uint32_t remote_qp,
                           uint32_t qkey)
{
    struct verbs_qp *qp = whole(handle);

    if (current(qp) && qp->ibv.qp_type == IBV_QPT_UD) {
        qp->batch.error = verbs_sq_set_address(qp, qp->batch.wqe, ah, remote_qp, qkey);
        qp->batch.addressed = true;
    }
}

static void wr_set_xrc_srqn(struct ibv_qp_ex *handle, uint32_t number)
{
    if (current(whole(handle)))
        whole(handle)->batch.wqe->srq_number = number;
}

static void wr_set_inline_data_list(struct ibv_qp_ex *handle, size_t count,
                                    const struct ibv_data_buf *list)
{
    struct verbs_qp *qp = whole(handle);

    if (current(qp))
        qp->batch.wqe->length = 0;
    for (size_t i = 0; i < count && current(qp); i++)
        qp->batch.error = verbs_sq_add_inline(qp, qp->batch.wqe, list[i].addr, list[i].length);
}

static UTIL_FLAT void wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
    wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){address, length});
}

static void wr_set_sge_list(struct ibv_qp_ex *handle, size_t count, const struct ibv_sge *list)
{
    struct verbs_qp *qp = whole(handle);
    struct verbs_wqe *wqe = current(qp);

    /* An Atomic Write has its data already, and a Flush has none. */
    if (wqe && !(wqe->flags & IBV_SEND_INLINE))
        qp->batch.error = verbs_sq_set_sges(qp, wqe, list, count);
}

static UTIL_FLAT void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address,
                                 uint32_t length)
{
    wr_set_sge_list(qp, 1, &(struct ibv_sge){address, length, lkey});
}

void verbs_wr_init(struct ibv_qp_ex *qp)
{
    qp->wr_start = wr_start;
    qp->wr_complete = verbs_wr_complete;
    qp->wr_abort = wr_abort;
    qp->wr_send = wr_send;
    qp->wr_send_imm = wr_send_imm;
    qp->wr_send_inv = wr_send_inv;
    qp->wr_send_tso = wr_send_tso;
    qp->wr_local_inv = wr_local_inv;
    qp->wr_rdma_read = wr_rdma_read;
    qp->wr_rdma_write = wr_rdma_write;
    qp->wr_rdma_write_imm = wr_rdma_write_imm;
    qp->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
    qp->wr_atomic_fetch_add = wr_atomic_fetch_add;
    qp->wr_atomic_write = wr_atomic_write;
    whole(qp)->newer.wr_flush = wr_flush;
    qp->wr_bind_mw = wr_bind_mw;
    qp->wr_set_ud_addr = wr_set_ud_addr;
    qp->wr_set_xrc_srqn = wr_set_xrc_srqn;
    qp->wr_set_inline_data = wr_set_inline_data;
    qp->wr_set_inline_data_list = wr_set_inline_data_list;
    qp->wr_set_sge = wr_set_sge;
    qp->wr_set_sge_list = wr_set_sge_list;
}
