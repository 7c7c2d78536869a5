/* Send queues: posting, and what a transport calls to work through them. */
#include <endian.h>

#include "common/util/names.h"
#include "device/verbs/internal.h"
#include "device/verbs/sges.h"

/* Gives a constant, so that the compiler sees a refusal end the post. */
#define REFUSE(error, qp, wr_id, format, ...)                                                    \
    (util_refuse(error, "QP 0x%06x: cannot post request %" PRIu64 ": " format, (qp)->ibv.qp_num, \
                 wr_id, ##__VA_ARGS__),                                                          \
     -(error))

/* No profile has a smaller max_msg_sz, so shorter messages need not look it up. */
#define LEAST_MAX_MESSAGE (UINT32_C(1) << 30)

#define KNOWN_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)

uint32_t verbs_sq_head(const struct verbs_qp *qp)
{
    return qp->sq->done;
}

uint32_t verbs_sq_started(const struct verbs_qp *qp)
{
    return qp->sq->started;
}

uint32_t verbs_sq_tail(const struct verbs_qp *qp)
{
    return qp->sq->rung;
}

struct verbs_wqe *verbs_sq_at(const struct verbs_qp *qp, uint32_t index)
{
    return (struct verbs_wqe *)(qp->sq->slots + (size_t)(index & qp->sq->mask) * qp->sq->stride);
}

struct verbs_wqe *verbs_sq_next(struct verbs_qp *qp, uint32_t index)
{
    if (index == qp->sq->started) {
        if (index == qp->sq->rung || qp->state != IBV_QPS_RTS)
            return NULL;
        qp->sq->started++;
    }
    return verbs_sq_at(qp, index);
}

int verbs_sq_check_state(const struct verbs_qp *qp)
{
    if (UTIL_LIKELY(qp->state >= IBV_QPS_RTS))
        return 0;
    qp->shown->delivery.early_posts = true;
    return util_refuse(
        EINVAL, "QP 0x%06x: cannot post a send request in state %s; move the QP to RTS first",
        qp->ibv.qp_num, util_qp_state_name(qp->state));
}

static void UTIL_COLD explain_opcode(const struct verbs_qp *qp, uint64_t wr_id, unsigned opcode)
{
    enum profile_feature feature = verbs_opcode_needs(opcode);

    if (profile_lacks(qp->device->profile, feature))
        (void)REFUSE(EINVAL, qp, wr_id, "%s has no %s", verbs_adapter(qp->device).text,
                     profile_feature_name(feature));
    else if (opcode == VERBS_WR_FLUSH && verbs_qp_can_flush(qp))
        (void)REFUSE(EINVAL, qp, wr_id, "a Flush is posted with ibv_wr_flush");
    else
        (void)REFUSE(EINVAL, qp, wr_id, "%s (opcode %u) is not an operation of %s QPs%s",
                     util_opcode_name(opcode), opcode, util_qp_type_name(qp->ibv.qp_type),
                     qp->transport->type == IBV_TRANSPORT_IWARP ? " on iWARP" : "");
}

int verbs_sq_add(const struct verbs_qp *qp, uint32_t ahead, const struct verbs_request *request,
                 struct verbs_wqe **out)
{
    uint32_t index = qp->sq->posted + ahead;
    unsigned opcode = request->opcode, flags = request->flags;

    if (UTIL_UNLIKELY(opcode >= 32 || !(qp->opcodes & VERBS_BIT(opcode)))) {
        explain_opcode(qp, request->wr_id, opcode);
        return -EINVAL;
    }
    if (UTIL_UNLIKELY(flags & ~KNOWN_FLAGS))
        return REFUSE(EINVAL, qp, request->wr_id, "the send_flags 0x%x are not supported",
                      flags & ~KNOWN_FLAGS);
    if (UTIL_UNLIKELY(index - __atomic_load_n(&qp->sq->freed, __ATOMIC_ACQUIRE) >=
                      qp->attr.cap.max_send_wr)) {
        qp->shown->sq.refused++;
        return REFUSE(ENOMEM, qp, request->wr_id,
                      "the send queue is full with %u requests (max_send_wr); a slot is freed "
                      "when the completion of its request, or of a later signalled one, is polled",
                      qp->attr.cap.max_send_wr);
    }

    struct verbs_wqe *wqe = *out = verbs_sq_at(qp, index);
    wqe->flags = (uint8_t)((flags & ~IBV_SEND_INLINE) | (qp->signal_all ? IBV_SEND_SIGNALED : 0));
    wqe->wr_id = request->wr_id;
    wqe->opcode = (uint8_t)opcode;
    wqe->num_sge = wqe->zero = 0;
    wqe->length = 0;
    wqe->immediate = request->immediate;
    wqe->rkey = request->rkey;
    wqe->remote_addr = request->remote_addr;
    wqe->srq_number = request->srq_number;
    return 0;
}

static bool is_iwarp_read(const struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    return wqe->opcode == IBV_WR_RDMA_READ && qp->transport->type == IBV_TRANSPORT_IWARP;
}

int verbs_sq_set_sges(struct verbs_qp *qp, struct verbs_wqe *wqe, const struct ibv_sge *list,
                      size_t count)
{
    if (UTIL_UNLIKELY(count > qp->attr.cap.max_send_sge))
        return REFUSE(EINVAL, qp, wqe->wr_id, "it has %d SGEs, and the QP allows %u (max_send_sge)",
                      (int)count, qp->attr.cap.max_send_sge);
    if (UTIL_UNLIKELY(count > 1) && is_iwarp_read(qp, wqe) &&
        !verbs_accommodate(qp->device, qp, VERBS_READ_SCATTER,
                           "an RDMA Read has %zu SGEs, and many iWARP adapters take only one",
                           count))
        return -EINVAL;
    wqe->num_sge = (uint8_t)count;
    wqe->length = verbs_copy_sges(wqe->sge, list, count);
    return 0;
}

int verbs_sq_add_inline(const struct verbs_qp *qp, struct verbs_wqe *wqe, const void *data,
                        size_t length)
{
    if (UTIL_UNLIKELY(verbs_wqe_is_rd_atomic(wqe)))
        return REFUSE(EINVAL, qp, wqe->wr_id, "IBV_SEND_INLINE is for sends and writes, not for %s",
                      util_opcode_name(wqe->opcode));
    if (UTIL_UNLIKELY(length > qp->attr.cap.max_inline_data - wqe->length))
        return REFUSE(EINVAL, qp, wqe->wr_id,
                      "it has %zu bytes of inline data, and the QP allows %u (max_inline_data)",
                      wqe->length + length, qp->attr.cap.max_inline_data);
    if (length)
        util_copy_short((char *)wqe->sge + wqe->length, data, length);
    wqe->length += (uint32_t)length;
    wqe->flags |= IBV_SEND_INLINE;
    return 0;
}

int verbs_sq_set_address(const struct verbs_qp *qp, struct verbs_wqe *wqe, struct ibv_ah *ah,
                         uint32_t remote_qp, uint32_t qkey)
{
    if (!ah)
        return REFUSE(EINVAL, qp, wqe->wr_id, "a UD send needs an address handle, and ah is NULL");
    if (UTIL_UNLIKELY(verbs_ah(ah)->object.device != qp->device))
        return REFUSE(EINVAL, qp, wqe->wr_id, "the address handle belongs to %s, not to %s",
                      verbs_ah(ah)->object.device->ibv.name, qp->device->ibv.name);
    wqe->ud.path = verbs_ah(ah)->path;
    wqe->ud.qp = remote_qp & 0xffffff;
    /* A Q_Key with its top bit set stands for the QP's own. */
    wqe->qkey = qkey >> 31 ? qp->attr.qkey : qkey;
    return 0;
}

int verbs_sq_set_bind(const struct verbs_qp *qp, struct verbs_wqe *wqe, const struct ibv_mw *mw,
                      enum ibv_mw_type type, uint32_t new_key, const struct ibv_mw_bind_info *info)
{
    if (!mw || mw->type != type)
        return REFUSE(EINVAL, qp, wqe->wr_id,
                      "ibv_bind_mw binds windows of type 1, and a posted request those of type 2");
    if (info->length && !info->mr)
        return REFUSE(EINVAL, qp, wqe->wr_id, "it binds %" PRIu64 " bytes, and mr is NULL",
                      info->length);
    wqe->bind.addr = info->addr;
    wqe->bind.length = info->length;
    wqe->bind.window_key = mw->rkey;
    wqe->bind.new_key = new_key;
    wqe->bind.region_key = info->mr ? info->mr->lkey : 0;
    wqe->bind.access = info->mw_access_flags;
    return 0;
}

int verbs_sq_set_flush(const struct verbs_qp *qp, struct verbs_wqe *wqe, size_t length,
                       uint8_t placement, uint8_t selectivity)
{
    if (!placement || (placement & ~(VERBS_FLUSH_GLOBAL | VERBS_FLUSH_PERSISTENT)))
        return REFUSE(EINVAL, qp, wqe->wr_id,
                      "a Flush's type is IBV_FLUSH_GLOBAL, IBV_FLUSH_PERSISTENT or both, not 0x%x",
                      placement);
    if (selectivity > VERBS_FLUSH_REGION)
        return REFUSE(EINVAL, qp, wqe->wr_id,
                      "a Flush's level is IBV_FLUSH_RANGE or IBV_FLUSH_MR, not %u", selectivity);
    if (selectivity == VERBS_FLUSH_RANGE && length > UINT32_MAX)
        return REFUSE(EINVAL, qp, wqe->wr_id,
                      "a Flush's range of %zu bytes does not fit 32 bits; use IBV_FLUSH_MR",
                      length);
    wqe->opcode = VERBS_WR_FLUSH;
    wqe->flags |= IBV_SEND_INLINE; /* it has all its data, which is none */
    wqe->flush.length = (uint32_t)length;
    wqe->flush.placement = placement;
    wqe->flush.selectivity = selectivity;
    return 0;
}

static int set_data(struct verbs_qp *qp, struct verbs_wqe *wqe, unsigned flags,
                    const struct ibv_sge *list, int count)
{
    int error = 0;

    if (!(flags & IBV_SEND_INLINE) ||
        (verbs_wqe_is_rd_atomic(wqe) && verbs_accommodate(qp->device, qp, VERBS_INLINE_READ,
                                                          "a Read or atomic has IBV_SEND_INLINE")))
        return verbs_sq_set_sges(qp, wqe, list, (size_t)count);
    for (int i = 0; i < count && !error; i++)
        error = verbs_sq_add_inline(qp, wqe, (void *)(uintptr_t)list[i].addr, list[i].length);
    return error;
}

static int add_wr(struct verbs_qp *qp, uint32_t ahead, const struct ibv_send_wr *wr,
                  enum ibv_mw_type window_type)
{
    bool invalidates = wr->opcode == IBV_WR_SEND_WITH_INV || wr->opcode == IBV_WR_LOCAL_INV;
    const struct verbs_request request = {
        .wr_id = wr->wr_id,
        .opcode = wr->opcode,
        .flags = wr->send_flags,
        .immediate = invalidates ? wr->invalidate_rkey : be32toh(wr->imm_data),
        .rkey = wr->wr.rdma.rkey,
        .srq_number = wr->qp_type.xrc.remote_srqn,
        .remote_addr = wr->wr.rdma.remote_addr,
    };
    struct verbs_wqe *wqe;
    int count = wr->num_sge;
    int error = verbs_sq_add(qp, ahead, &request, &wqe);

    if (error)
        return error;
    if (UTIL_UNLIKELY(verbs_wqe_is_local(wqe)))
        return wr->opcode == IBV_WR_LOCAL_INV
                   ? 0
                   : verbs_sq_set_bind(qp, wqe, wr->bind_mw.mw, window_type, wr->bind_mw.rkey,
                                       &wr->bind_mw.bind_info);
    if (verbs_wqe_is_atomic(wqe)) {
        wqe->rkey = wr->wr.atomic.rkey;
        wqe->atomic.compare_add = wr->wr.atomic.compare_add;
        wqe->atomic.swap = wr->wr.atomic.swap;
    } else if (qp->ibv.qp_type == IBV_QPT_UD &&
               verbs_sq_set_address(qp, wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
                                    wr->wr.ud.remote_qkey)) {
        return -EINVAL;
    }
    return set_data(qp, wqe, request.flags, wr->sg_list, count);
}

void verbs_sq_publish(struct verbs_qp *qp, uint32_t count)
{
    struct verbs_sq *sq = qp->sq;
    struct snapshot_qp *shown = sq->shown;
    uint64_t now = engine_recent(qp->engine);
    uint32_t index = sq->posted;

    for (uint32_t i = 0; i < count; i++, index++)
        verbs_publish_request(&shown->requests[index & sq->mask], verbs_sq_at(qp, index), now);
    shown->sq.posted = sq->posted = index;
    if (UTIL_UNLIKELY(qp->state >= IBV_QPS_SQE)) {
        verbs_sq_flush(qp);
    } else if (count && UTIL_UNLIKELY(qp->worst != NULL)) {
        worst_posted(qp);
    } else if (count) {
        sq->rung = index;
        qp->transport->kick(qp);
    }
}

static UTIL_OUT_OF_LINE UTIL_FLAT int add_list(struct verbs_qp *qp, struct ibv_send_wr **wr,
                                               uint32_t *count, enum ibv_mw_type window_type)
{
    int error = 0;

    for (; *wr && !(error = add_wr(qp, *count, *wr, window_type)); *wr = (*wr)->next)
        ++*count;
    return error;
}

static inline int post(struct verbs_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad,
                       enum ibv_mw_type window_type)
{
    struct engine *engine = VERBS_LOCK(qp, engine_lock);
    int error = verbs_sq_check_state(qp);
    if (!error && wr && !wr->next && wr->num_sge == 1 && wr->opcode <= IBV_WR_SEND_WITH_IMM) {
        /* The same steps, which the compiler here specialises for a lone Send or Write. */
        error = add_wr(qp, 0, wr, window_type);
        if (!error)
            verbs_sq_publish(qp, 1);
    } else if (!error) {
        struct ibv_send_wr *next = wr;
        uint32_t count = 0;

        error = add_list(qp, &next, &count, window_type);
        verbs_sq_publish(qp, count);
        wr = next;
    }
    engine_unlock(engine);
    if (UTIL_UNLIKELY(error) && bad)
        *bad = wr;
    return error;
}

/* An extended QP may have a batch under construction in its free slots. */
static UTIL_OUT_OF_LINE int post_after_batch(struct verbs_qp *qp, struct ibv_send_wr *wr,
                                             struct ibv_send_wr **bad, enum ibv_mw_type window_type)
{
    pthread_mutex_lock(&qp->batch.lock);
    int error = post(qp, wr, bad, window_type);
    pthread_mutex_unlock(&qp->batch.lock);
    return error;
}

UTIL_FLAT int verbs_post_send(struct ibv_qp *handle, struct ibv_send_wr *wr,
                              struct ibv_send_wr **bad)
{
    struct verbs_qp *qp = verbs_qp(handle);

    return UTIL_UNLIKELY(qp->extended) ? post_after_batch(qp, wr, bad, IBV_MW_TYPE_2)
                                       : post(qp, wr, bad, IBV_MW_TYPE_2);
}

int verbs_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, const struct ibv_mw_bind *bind)
{
    struct ibv_send_wr wr = {
        .wr_id = bind->wr_id,
        .opcode = IBV_WR_BIND_MW,
        .send_flags = bind->send_flags,
        .bind_mw = {.mw = mw, .rkey = ibv_inc_rkey(mw->rkey), .bind_info = bind->bind_info},
    };
    int error = post_after_batch(verbs_qp(qp), &wr, NULL, IBV_MW_TYPE_1);

    if (!error)
        mw->rkey = wr.bind_mw.rkey;
    return error;
}

/* Out of line, so that its text takes no stack in each inlined copy of `map`. */
static enum ibv_wc_status UTIL_COLD fail_to_map(const struct verbs_qp *qp,
                                                const struct verbs_wqe *wqe,
                                                const struct verbs_sge_fault *fault)
{
    return verbs_send_failed(qp, wqe, IBV_WC_LOC_PROT_ERR, "%s", verbs_sge_reason(fault).text);
}

static inline enum ibv_wc_status map(struct verbs_qp *qp, struct verbs_wqe *wqe, uint32_t offset,
                                     uint32_t length, struct verbs_iov *iov)
{
    unsigned access = verbs_wqe_is_rd_atomic(wqe) ? IBV_ACCESS_LOCAL_WRITE : 0;
    struct verbs_sge_fault fault;

    if (wqe->flags & IBV_SEND_INLINE) {
        iov->count = 1;
        iov->iov[0] = (struct iovec){(char *)wqe->sge + offset, length};
        return IBV_WC_SUCCESS;
    }
    if (verbs_map_sges(wqe->sge, qp->pd, access, offset, length, iov, &fault))
        return IBV_WC_SUCCESS;
    return fail_to_map(qp, wqe, &fault);
}

enum ibv_wc_status verbs_map_send(struct verbs_qp *qp, struct verbs_wqe *wqe, uint32_t offset,
                                  uint32_t length, struct verbs_iov *iov)
{
    enum ibv_wc_status status = map(qp, wqe, offset, length, iov);

    return !status && UTIL_UNLIKELY(qp->worst != NULL)
               ? worst_map_send(qp, wqe, offset, length, iov)
               : status;
}

static enum ibv_wc_status run_local(struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    if (wqe->opcode == IBV_WR_BIND_MW)
        return verbs_bind_window(qp, wqe);
    const char *reason = verbs_invalidate(qp, wqe->immediate);
    return reason ? verbs_send_failed(qp, wqe, IBV_WC_MW_BIND_ERR, "rkey 0x%08x %s", wqe->immediate,
                                      reason)
                  : IBV_WC_SUCCESS;
}

/* What a Read needs beyond any other request. */
static UTIL_OUT_OF_LINE enum ibv_wc_status begin_read(struct verbs_qp *qp, struct verbs_wqe *wqe)
{
    void *memory;

    /*
     * To flush its writes, UCX reads at address 0 through a key that only one vendor's adapters
     * have, and that it sets to 0xff on any other. An empty Read flushes as well.
     */
    if (wqe->rkey == 0xff && !wqe->remote_addr &&
        verbs_forgive(qp, wqe, NULL, VERBS_FLUSH_READ,
                      "an RDMA Read has address 0 and rkey 0xff, which an adapter would refuse"))
        wqe->length = 0;
    /* A Read Response is placed as a Write is, through the sink's STag (RFC 5040, section 5.2). */
    if (wqe->length && is_iwarp_read(qp, wqe) &&
        !verbs_key_check(wqe->sge->lkey, qp->pd, NULL, wqe->sge->addr, wqe->sge->length,
                         IBV_ACCESS_LOCAL_WRITE, &memory) &&
        verbs_key_check(wqe->sge->lkey, qp->pd, NULL, wqe->sge->addr, wqe->sge->length,
                        IBV_ACCESS_REMOTE_WRITE, &memory) &&
        !verbs_forgive(
            qp, wqe, NULL, VERBS_READ_SINK_ACCESS,
            "an RDMA Read's buffer lacks IBV_ACCESS_REMOTE_WRITE, which iWARP adapters need"))
        return verbs_send_failed(qp, wqe, IBV_WC_LOC_PROT_ERR,
                                 "lkey 0x%08x lacks IBV_ACCESS_REMOTE_WRITE", wqe->sge->lkey);
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status UTIL_COLD check_length(struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    uint64_t most = verbs_limit(qp->device, PROFILE_MAX_MSG_SZ);

    if (wqe->length <= most)
        return IBV_WC_SUCCESS;
    return verbs_send_failed(qp, wqe, IBV_WC_LOC_LEN_ERR,
                             "it is longer than the %" PRIu64 " bytes that %s allows a message",
                             most, verbs_limit_owner(qp->device, PROFILE_MAX_MSG_SZ).text);
}

enum ibv_wc_status verbs_sq_begin(struct verbs_qp *qp, struct verbs_wqe *wqe)
{
    struct verbs_iov iov;

    if (UTIL_UNLIKELY(wqe->flags & IBV_SEND_FENCE && qp->worst))
        worst_show_all(verbs_cq(qp->ibv.send_cq));
    if (UTIL_UNLIKELY(verbs_wqe_is_local(wqe)))
        return run_local(qp, wqe);
    enum ibv_wc_status status =
        wqe->opcode == IBV_WR_RDMA_READ ? begin_read(qp, wqe) : IBV_WC_SUCCESS;
    if (status)
        return status;
    if (UTIL_UNLIKELY(wqe->length > LEAST_MAX_MESSAGE) && check_length(qp, wqe))
        return IBV_WC_LOC_LEN_ERR;
    if (qp->ibv.qp_type == IBV_QPT_UD && wqe->length > 128U << qp->attr.path_mtu)
        return verbs_send_failed(qp, wqe, IBV_WC_LOC_LEN_ERR,
                                 "it has %u bytes, and a datagram must fit the port's MTU of %u",
                                 wqe->length, 128U << qp->attr.path_mtu);
    if ((verbs_wqe_is_atomic(wqe) || wqe->opcode == IBV_WR_ATOMIC_WRITE) && wqe->length != 8)
        return verbs_send_failed(qp, wqe, IBV_WC_LOC_LEN_ERR,
                                 "its buffer has %u bytes, and must have 8", wqe->length);
    /* What fits the smallest MTU is mapped in one call, which checks it before any is sent. */
    if (wqe->length <= 256 && !verbs_wqe_is_rd_atomic(wqe))
        return IBV_WC_SUCCESS;
    return map(qp, wqe, 0, wqe->length, &iov);
}

static inline void complete(struct verbs_qp *qp, enum ibv_wc_status status)
{
    static const uint8_t wc_opcodes[] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_SEND] = IBV_WC_SEND,
        [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
        [IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
        [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
        [IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
        [VERBS_WR_FLUSH] = VERBS_WC_FLUSH,
        [IBV_WR_ATOMIC_WRITE] = IBV_WC_ATOMIC_WRITE,
    };
    const struct verbs_wqe *wqe = verbs_sq_at(qp, qp->sq->done++);
    struct verbs_cq *cq = verbs_cq(qp->ibv.send_cq);

    qp->shown->sq.done = qp->sq->done;
    if (UTIL_UNLIKELY(qp->worst != NULL))
        worst_send_done(qp, wqe, status == IBV_WC_SUCCESS);
    if (status == IBV_WC_SUCCESS && !(wqe->flags & IBV_SEND_SIGNALED))
        return;
    struct verbs_cqe *entry = verbs_cq_reserve(cq, qp);
    if (!entry)
        return;
    entry->sq = qp->sq;
    entry->sq_end = qp->sq->done;
    entry->wc = (struct ibv_wc){.wr_id = wqe->wr_id,
                                .status = status,
                                .opcode = wc_opcodes[wqe->opcode],
                                .byte_len = wqe->length,
                                .qp_num = qp->ibv.qp_num};
    verbs_cq_push(cq, status != IBV_WC_SUCCESS);
}

void verbs_sq_done(struct verbs_qp *qp, enum ibv_wc_status status)
{
    complete(qp, status);
    if (UTIL_UNLIKELY(status != IBV_WC_SUCCESS)) {
        bool unreliable = qp->ibv.qp_type == IBV_QPT_UC || qp->ibv.qp_type == IBV_QPT_UD;
        const struct verbs_wqe *wqe = verbs_sq_at(qp, qp->sq->done - 1);

        verbs_publish_failure(qp, (struct snapshot_failure){.wr_id = wqe->wr_id,
                                                            .length = wqe->length,
                                                            .status = (uint8_t)status,
                                                            .opcode = wqe->opcode});
        VERBS_COUNT(qp, completion_errors, 1);
        qp->failed = true;
        verbs_qp_enter(qp, unreliable ? IBV_QPS_SQE : IBV_QPS_ERR, 0);
    } else if (UTIL_UNLIKELY(qp->draining)) {
        verbs_qp_check_drained(qp);
    }
}

UTIL_OUT_OF_LINE void verbs_sq_flush(struct verbs_qp *qp)
{
    for (; qp->sq->done != qp->sq->posted; qp->flushed_sends++)
        complete(qp, IBV_WC_WR_FLUSH_ERR);
    qp->sq->started = qp->sq->rung = qp->sq->posted;
}
