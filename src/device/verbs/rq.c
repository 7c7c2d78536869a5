/* Receive queues: posting, claiming and completing. */
#include <endian.h>

#include "device/verbs/internal.h"
#include "device/verbs/sges.h"

static struct verbs_recv *slot_at(const struct verbs_rq *rq, uint32_t index)
{
    return (struct verbs_recv *)(rq->slots + (size_t)(index & rq->mask) * rq->stride);
}

int verbs_rq_size(struct verbs_rq *rq, uint32_t max_wr, uint32_t max_sge)
{
    struct verbs_rq fresh = *rq;

    fresh.mask = util_power_of_two(max_wr) - 1;
    fresh.max_wr = max_wr ? fresh.mask + 1 : 0;
    fresh.max_sge = UTIL_MAX(max_sge, 1);
    fresh.stride = sizeof(struct verbs_recv) + fresh.max_sge * sizeof(struct ibv_sge);
    fresh.slots = util_malloc_apart((size_t)(fresh.mask + 1) * fresh.stride);
    if (!fresh.slots)
        return -ENOMEM;
    for (uint32_t i = rq->head; i != rq->tail; i++)
        memcpy(slot_at(&fresh, i), slot_at(rq, i), rq->stride);
    free(rq->slots);
    *rq = fresh;
    return 0;
}

static struct verbs_text UTIL_COLD queue_name(const struct verbs_rq *rq)
{
    if (rq->srq)
        return verbs_text("SRQ %u", rq->srq->object.number);
    return verbs_text("QP 0x%06x", UTIL_CONTAINER(rq, struct verbs_qp, own_rq)->ibv.qp_num);
}

static int UTIL_COLD refuse_post(const struct verbs_rq *rq, const char *verb,
                                 const struct ibv_recv_wr *wr)
{
    if ((uint32_t)wr->num_sge > rq->max_sge)
        return util_refuse(EINVAL,
                           "%s: %s: receive %" PRIu64 " has %d SGEs, and the queue allows %u (%s)",
                           queue_name(rq).text, verb, wr->wr_id, wr->num_sge, rq->max_sge,
                           rq->srq ? "max_sge" : "max_recv_sge");
    return util_refuse(
        ENOMEM, "%s: %s: receive %" PRIu64 " does not fit: the queue is full with %u receives (%s)",
        queue_name(rq).text, verb, wr->wr_id, rq->max_wr, rq->srq ? "max_wr" : "max_recv_wr");
}

int verbs_rq_post(struct verbs_rq *rq, const char *verb, struct ibv_recv_wr *wr,
                  struct ibv_recv_wr **bad)
{
    for (; wr; wr = wr->next) {
        if (UTIL_UNLIKELY((uint32_t)wr->num_sge > rq->max_sge ||
                          rq->tail - rq->head >= rq->max_wr)) {
            *bad = wr;
            return refuse_post(rq, verb, wr);
        }
        struct verbs_recv *recv = slot_at(rq, rq->tail++);

        rq->shown->posted = rq->tail;
        recv->wr_id = wr->wr_id;
        recv->num_sge = (uint32_t)wr->num_sge;
        recv->length = verbs_copy_sges(recv->sge, wr->sg_list, recv->num_sge);
    }
    return 0;
}

static int UTIL_COLD refuse_qp(const struct verbs_qp *qp)
{
    if (qp->rq == &qp->own_rq)
        return util_refuse(EINVAL,
                           "QP 0x%06x: ibv_post_recv: the QP is in RESET; move it to INIT first",
                           qp->ibv.qp_num);
    return util_refuse(EINVAL,
                       "QP 0x%06x: ibv_post_recv: the QP has no receive queue of its own; post "
                       "to the SRQ with ibv_post_srq_recv",
                       qp->ibv.qp_num);
}

UTIL_FLAT int verbs_post_recv(struct ibv_qp *handle, struct ibv_recv_wr *wr,
                              struct ibv_recv_wr **bad)
{
    struct verbs_qp *qp = verbs_qp(handle);
    struct engine *engine = VERBS_LOCK(qp, engine_lock);
    int error;

    if (UTIL_UNLIKELY(qp->rq != &qp->own_rq || qp->state == IBV_QPS_RESET)) {
        *bad = wr;
        error = refuse_qp(qp);
    } else {
        error = verbs_rq_post(qp->rq, "ibv_post_recv", wr, bad);
        if (UTIL_UNLIKELY(qp->state == IBV_QPS_ERR))
            verbs_rq_flush(qp);
    }
    engine_unlock(engine);
    return error;
}

bool verbs_rq_claim(struct verbs_qp *qp)
{
    struct verbs_rq *rq = qp->rq;

    if (qp->recv)
        return true;
    if (UTIL_UNLIKELY(!rq || rq->head == rq->tail))
        return false;
    qp->recv = slot_at(rq, rq->head);
    if (rq->srq) {
        /* Other QPs go on past it, so it cannot stay in the shared queue. */
        qp->recv = memcpy(qp->shared_recv, qp->recv, rq->stride);
        rq->shown->done = ++rq->head;
        if (UTIL_UNLIKELY(rq->tail - rq->head < rq->srq->limit))
            verbs_srq_limit_reached(rq->srq);
    }
    return true;
}

static enum ibv_wc_status UTIL_COLD fail_to_map(const struct verbs_qp *qp,
                                                const struct verbs_sge_fault *fault)
{
    return verbs_recv_failed(qp, IBV_WC_LOC_PROT_ERR, "%s", verbs_sge_reason(fault).text);
}

enum ibv_wc_status verbs_map_recv(struct verbs_qp *qp, uint32_t offset, uint32_t length, bool last,
                                  struct verbs_iov *iov)
{
    const struct verbs_recv *recv = qp->recv;
    struct verbs_sge_fault fault;

    if (UTIL_UNLIKELY((uint64_t)offset + length > recv->length))
        return verbs_recv_failed(qp, IBV_WC_LOC_LEN_ERR,
                                 "it holds %u bytes, and the peer sent %s%" PRIu64, recv->length,
                                 last ? "" : "more than ", (uint64_t)offset + length);
    if (verbs_map_sges(recv->sge, qp->rq->pd, IBV_ACCESS_LOCAL_WRITE, offset, length, iov, &fault))
        return UTIL_UNLIKELY(qp->worst != NULL) ? worst_map_recv(qp, offset, length, iov)
                                                : IBV_WC_SUCCESS;
    return fail_to_map(qp, &fault);
}

/* Takes the claimed receive off the QP. Returns its completion, or NULL after an overrun. */
static inline struct ibv_wc *retire(struct verbs_qp *qp, struct verbs_cq *cq, bool has_data)
{
    if (UTIL_UNLIKELY(qp->worst != NULL))
        worst_recv_done(qp, has_data);
    struct verbs_cqe *entry = verbs_cq_reserve(cq, qp);
    struct verbs_rq *rq = qp->rq;
    uint64_t wr_id = qp->recv->wr_id;

    qp->recv = NULL;
    if (!rq->srq)
        rq->shown->done = ++rq->head;
    if (!entry)
        return NULL;
    entry->sq = NULL;
    entry->wc = (struct ibv_wc){.wr_id = wr_id, .opcode = IBV_WC_RECV, .qp_num = qp->ibv.qp_num};
    return &entry->wc;
}

static inline struct verbs_cq *receive_cq(const struct verbs_qp *qp)
{
    return qp->rq->cq ? qp->rq->cq : verbs_cq(qp->ibv.recv_cq);
}

void verbs_rq_done(struct verbs_qp *qp, const struct verbs_arrival *arrival)
{
    struct verbs_cq *cq = receive_cq(qp);
    struct ibv_wc *wc = retire(qp, cq, arrival->opcode == IBV_WC_RECV);

    if (!wc)
        return;
    wc->opcode = arrival->opcode;
    wc->byte_len = arrival->length;
    wc->wc_flags = arrival->flags;
    wc->imm_data =
        arrival->flags & IBV_WC_WITH_IMM ? htobe32(arrival->immediate) : arrival->immediate;
    wc->src_qp = arrival->source_qp;
    wc->sl = arrival->service_level;
    wc->slid = arrival->source_lid ?: VERBS_LID;
    verbs_cq_push(cq, arrival->solicited);
}

void verbs_rq_complete_in_error(struct verbs_qp *qp, enum ibv_wc_status status)
{
    struct verbs_cq *cq = receive_cq(qp);
    struct ibv_wc *wc = retire(qp, cq, false);

    if (wc) {
        wc->status = status;
        verbs_cq_push(cq, true);
    }
}

void verbs_rq_fail(struct verbs_qp *qp, enum ibv_wc_status status)
{
    struct snapshot_failure failure = {.wr_id = qp->recv->wr_id,
                                       .length = qp->recv->length,
                                       .status = (uint8_t)status,
                                       .receive = true};

    VERBS_COUNT(qp, completion_errors, 1);
    verbs_rq_complete_in_error(qp, status);
    if (qp->ibv.qp_type == IBV_QPT_UD && status == IBV_WC_LOC_LEN_ERR)
        return;
    verbs_publish_failure(qp, failure);
    qp->failed = true;
    verbs_qp_fail(qp, VERBS_NO_EVENT);
}

UTIL_OUT_OF_LINE void verbs_rq_flush(struct verbs_qp *qp)
{
    while (qp->recv || (qp->rq == &qp->own_rq && verbs_rq_claim(qp))) {
        verbs_rq_complete_in_error(qp, IBV_WC_WR_FLUSH_ERR);
        qp->flushed_recvs++;
    }
}
