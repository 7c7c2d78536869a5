/* The ibv_wr_* way to post. Its functions are pointers in each QP. */
#include "watch/layer/queue.h"

/* A batch is many calls on one QP, so the thread remembers which. */
static WATCH_THREAD_LOCAL struct watch_qp *latest;

static UTIL_INLINE struct watch_qp *whole(struct ibv_qp_ex *handle)
{
    return UTIL_LIKELY(latest && latest->object.handle == handle) ? latest
                                                                  : watch_find(handle, WATCH_QP);
}

/* Whether the calling thread is between ibv_wr_start and its end, on a QP that is followed. */
static UTIL_INLINE bool in_batch(struct watch_qp *qp)
{
    return UTIL_LIKELY(atomic_load_explicit(&qp->send.post_lock.holder, memory_order_relaxed));
}

static int wr_complete(struct ibv_qp_ex *handle);

static void wr_start(struct ibv_qp_ex *handle)
{
    struct watch_qp *qp = latest = watch_find(handle, WATCH_QP);

    if (UTIL_LIKELY(!qp->object.inherited)) {
        watch_lock(&qp->send.post_lock);
        watch_queue_begin(&qp->send);
        /* A driver may put another function there when the QP changes its state. */
        if (UTIL_UNLIKELY(handle->wr_complete != wr_complete))
            watch_wrap_batches(qp);
    }
    qp->real_ex.ex.wr_start(handle);
}

static int wr_complete(struct ibv_qp_ex *handle)
{
    struct watch_qp *qp = whole(handle);

    latest = NULL;
    if (!in_batch(qp))
        return qp->real_ex.ex.wr_complete(handle);
    watch_queue_publish(&qp->send, true);
    int result = qp->real_ex.ex.wr_complete(handle);

    watch_queue_settle(&qp->send, true, watch_error(result), 0);
    watch_unlock(&qp->send.post_lock);
    return result;
}

static void wr_abort(struct ibv_qp_ex *handle)
{
    struct watch_qp *qp = whole(handle);

    latest = NULL;
    qp->real_ex.ex.wr_abort(handle);
    if (in_batch(qp))
        watch_unlock(&qp->send.post_lock);
}

static UTIL_INLINE struct watch_qp *begin(struct ibv_qp_ex *handle, unsigned opcode, uint32_t rkey,
                                          uint64_t remote_address)
{
    struct watch_qp *qp = whole(handle);
    /* Here it is the setter that makes data inline, not the flag. */
    unsigned flags =
        (handle->wr_flags & ~IBV_SEND_INLINE) | (qp->signals_all ? IBV_SEND_SIGNALED : 0);
    struct watch_request *request =
        in_batch(qp) ? watch_queue_add(&qp->send, handle->wr_id, opcode, flags) : NULL;

    if (UTIL_LIKELY(request)) {
        request->rkey = rkey;
        request->remote_address = remote_address;
    }
    return qp;
}

/* The request that a setter adds to, or NULL. */
static UTIL_INLINE struct watch_request *current(struct watch_qp *qp)
{
    return in_batch(qp) && !qp->send.missed_in_call ? qp->send.last_in_call : NULL;
}

/* The same, emptied, if it is one that takes data. */
static UTIL_INLINE struct watch_request *data_of(struct watch_qp *qp, unsigned inline_flag)
{
    struct watch_request *request = current(qp);

    if (UTIL_UNLIKELY(!request || request->opcode == WATCH_WR_ATOMIC_WRITE ||
                      request->opcode == WATCH_WR_FLUSH))
        return NULL;
    request->length = request->sge_count = 0;
    request->flags = (uint8_t)((request->flags & ~IBV_SEND_INLINE) | inline_flag);
    return request;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address,
                              uint64_t compare, uint64_t swap)
{
    begin(handle, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address)
        ->real_ex.ex.wr_atomic_cmp_swp(handle, rkey, address, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address,
                                uint64_t add)
{
    begin(handle, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address)
        ->real_ex.ex.wr_atomic_fetch_add(handle, rkey, address, add);
}

static void wr_bind_mw(struct ibv_qp_ex *handle, struct ibv_mw *mw, uint32_t rkey,
                       const struct ibv_mw_bind_info *info)
{
    begin(handle, IBV_WR_BIND_MW, rkey, 0)->real_ex.ex.wr_bind_mw(handle, mw, rkey, info);
}

static void wr_local_inv(struct ibv_qp_ex *handle, uint32_t rkey)
{
    begin(handle, IBV_WR_LOCAL_INV, rkey, 0)->real_ex.ex.wr_local_inv(handle, rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address)
{
    begin(handle, IBV_WR_RDMA_READ, rkey, address)->real_ex.ex.wr_rdma_read(handle, rkey, address);
}

static void wr_rdma_write(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address)
{
    begin(handle, IBV_WR_RDMA_WRITE, rkey, address)
        ->real_ex.ex.wr_rdma_write(handle, rkey, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address,
                              __be32 immediate)
{
    begin(handle, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address)
        ->real_ex.ex.wr_rdma_write_imm(handle, rkey, address, immediate);
}

static void wr_send(struct ibv_qp_ex *handle)
{
    begin(handle, IBV_WR_SEND, 0, 0)->real_ex.ex.wr_send(handle);
}

static void wr_send_imm(struct ibv_qp_ex *handle, __be32 immediate)
{
    begin(handle, IBV_WR_SEND_WITH_IMM, 0, 0)->real_ex.ex.wr_send_imm(handle, immediate);
}

static void wr_send_inv(struct ibv_qp_ex *handle, uint32_t rkey)
{
    begin(handle, IBV_WR_SEND_WITH_INV, rkey, 0)->real_ex.ex.wr_send_inv(handle, rkey);
}

static void wr_send_tso(struct ibv_qp_ex *handle, void *header, uint16_t size, uint16_t mss)
{
    begin(handle, IBV_WR_TSO, 0, 0)->real_ex.ex.wr_send_tso(handle, header, size, mss);
}

static void wr_atomic_write(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address,
                            const void *value)
{
    struct watch_qp *qp = begin(handle, WATCH_WR_ATOMIC_WRITE, rkey, address);
    struct watch_request *request = current(qp);

    if (request) {
        request->flags |= IBV_SEND_INLINE;
        watch_request_add_data(&qp->send, request, (struct ibv_sge){(uintptr_t)value, 8, 0});
    }
    qp->real_ex.wr_atomic_write(handle, rkey, address, value);
}

static void wr_flush(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address, size_t length,
                     uint8_t placement, uint8_t selectivity)
{
    begin(handle, WATCH_WR_FLUSH, rkey, address)
        ->real_ex.wr_flush(handle, rkey, address, length, placement, selectivity);
}

static void wr_set_ud_addr(struct ibv_qp_ex *handle, struct ibv_ah *ah, uint32_t remote_qp,
                           uint32_t qkey)
{
    struct watch_qp *qp = whole(handle);
    struct watch_request *request = current(qp);

    if (request) {
        request->ah = watch_find(ah, WATCH_AH);
        request->rkey = qp->type == IBV_QPT_UD ? qkey : request->rkey;
    }
    qp->real_ex.ex.wr_set_ud_addr(handle, ah, remote_qp, qkey);
}

static void wr_set_inline_data(struct ibv_qp_ex *handle, void *address, size_t length)
{
    struct watch_qp *qp = whole(handle);
    struct watch_request *request = data_of(qp, IBV_SEND_INLINE);

    if (request)
        watch_request_add_data(&qp->send, request,
                               (struct ibv_sge){(uintptr_t)address, (uint32_t)length, 0});
    qp->real_ex.ex.wr_set_inline_data(handle, address, length);
}

static void wr_set_inline_data_list(struct ibv_qp_ex *handle, size_t count,
                                    const struct ibv_data_buf *list)
{
    struct watch_qp *qp = whole(handle);
    struct watch_request *request = data_of(qp, IBV_SEND_INLINE);

    for (size_t i = 0; request && i < count && request->length <= qp->attr.cap.max_inline_data; i++)
        watch_request_add_data(
            &qp->send, request,
            (struct ibv_sge){(uintptr_t)list[i].addr, (uint32_t)list[i].length, 0});
    qp->real_ex.ex.wr_set_inline_data_list(handle, count, list);
}

static void wr_set_sge(struct ibv_qp_ex *handle, uint32_t lkey, uint64_t address, uint32_t length)
{
    struct watch_qp *qp = whole(handle);
    struct watch_request *request = data_of(qp, 0);

    if (UTIL_LIKELY(request))
        watch_request_add_data(&qp->send, request, (struct ibv_sge){address, length, lkey});
    qp->real_ex.ex.wr_set_sge(handle, lkey, address, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *handle, size_t count, const struct ibv_sge *list)
{
    struct watch_qp *qp = whole(handle);
    struct watch_request *request = data_of(qp, 0);

    if (UTIL_LIKELY(request))
        watch_request_set_sges(&qp->send, request, list, count);
    qp->real_ex.ex.wr_set_sge_list(handle, count, list);
}

#define REPLACE(member, function)                             \
    do {                                                      \
        if (handle->member && handle->member != (function)) { \
            qp->real_ex.member = handle->member;              \
            handle->member = (function);                      \
        }                                                     \
    } while (0)

enum {
    WITH_FLUSH = 1 << 11,
    WITH_ATOMIC_WRITE = 1 << 12,
};

void watch_wrap_batches(struct watch_qp *qp)
{
    struct watch_qp_ex *handle = qp->object.handle;

    REPLACE(ex.wr_atomic_cmp_swp, wr_atomic_cmp_swp);
    REPLACE(ex.wr_atomic_fetch_add, wr_atomic_fetch_add);
    REPLACE(ex.wr_bind_mw, wr_bind_mw);
    REPLACE(ex.wr_local_inv, wr_local_inv);
    REPLACE(ex.wr_rdma_read, wr_rdma_read);
    REPLACE(ex.wr_rdma_write, wr_rdma_write);
    REPLACE(ex.wr_rdma_write_imm, wr_rdma_write_imm);
    REPLACE(ex.wr_send, wr_send);
    REPLACE(ex.wr_send_imm, wr_send_imm);
    REPLACE(ex.wr_send_inv, wr_send_inv);
    REPLACE(ex.wr_send_tso, wr_send_tso);
    REPLACE(ex.wr_set_ud_addr, wr_set_ud_addr);
    REPLACE(ex.wr_set_inline_data, wr_set_inline_data);
    REPLACE(ex.wr_set_inline_data_list, wr_set_inline_data_list);
    REPLACE(ex.wr_set_sge, wr_set_sge);
    REPLACE(ex.wr_set_sge_list, wr_set_sge_list);
    REPLACE(ex.wr_start, wr_start);
    REPLACE(ex.wr_complete, wr_complete);
    REPLACE(ex.wr_abort, wr_abort);
    /* An older library's structure ends before these, and it would have refused the flags. */
    if (qp->send_ops & WITH_ATOMIC_WRITE)
        REPLACE(wr_atomic_write, wr_atomic_write);
    if (qp->send_ops & WITH_FLUSH)
        REPLACE(wr_flush, wr_flush);
}
