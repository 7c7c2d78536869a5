/* What entering each state does to a QP, whether the program or an error led there. */
#include "common/util/names.h"
#include "device/verbs/forward.h"
#include "device/verbs/internal.h"

void verbs_qp_sum_up_flushes(struct verbs_qp *qp)
{
    /* Every orderly end of a connection flushes the receives that were left. */
    if (qp->flushed_sends || (qp->flushed_recvs && qp->failed))
        util_explain(
            "QP 0x%06x: flushed %u send request%s and %u receive%s, since the QP is in state %s",
            qp->ibv.qp_num, qp->flushed_sends, qp->flushed_sends == 1 ? "" : "s", qp->flushed_recvs,
            qp->flushed_recvs == 1 ? "" : "s", util_qp_state_name(qp->state));
    qp->flushed_sends = qp->flushed_recvs = 0;
}

void verbs_qp_check_drained(struct verbs_qp *qp)
{
    if (qp->sq->done != qp->sq->started)
        return;
    qp->draining = false;
    if (qp->drain_event)
        verbs_qp_event(qp, IBV_EVENT_SQ_DRAINED);
}

/*
 * Everything that was posted vanishes, with no completions. The specification leaves open what
 * becomes of a destroyed QP's completions; its successes stay, since libfabric polls for them.
 */
static void reset(struct verbs_qp *qp)
{
    if (qp->ibv.send_cq)
        verbs_cq_purge(verbs_cq(qp->ibv.send_cq), qp, qp->closed);
    if (qp->ibv.recv_cq && qp->ibv.recv_cq != qp->ibv.send_cq)
        verbs_cq_purge(verbs_cq(qp->ibv.recv_cq), qp, qp->closed);
    qp->sq->started = qp->sq->done = qp->sq->posted;
    __atomic_store_n(&qp->sq->freed, qp->sq->posted, __ATOMIC_RELEASE);
    qp->own_rq.head = qp->own_rq.tail;
    qp->recv = NULL;
    qp->established = qp->failed = false;
    qp->was_reset = true;
    engine_timer_cancel(qp->engine, &qp->overrun);
}

int verbs_qp_enter(struct verbs_qp *qp, enum ibv_qp_state state, int mask)
{
    enum ibv_qp_state from = qp->state;

    if (state != from)
        verbs_qp_sum_up_flushes(qp);
    if (qp->worst)
        worst_enter(qp, state);
    qp->state = state;
    int error = qp->transport->modify(qp, from, mask);
    if (error) {
        qp->state = from;
        return error;
    }
    if (qp->state != state) /* the transport has failed it meanwhile */
        return 0;
    qp->counters->state = (uint8_t)state;
    verbs_publish_state(qp, mask);
    if (state == from)
        return 0;
    qp->draining = state == IBV_QPS_SQD;
    if (state == IBV_QPS_RESET || state == IBV_QPS_ERR)
        verbs_forward_cancel(qp);
    if (state == IBV_QPS_RESET)
        reset(qp);
    if (state == IBV_QPS_SQD)
        verbs_qp_check_drained(qp);
    if (state == IBV_QPS_RTS && qp->sq->started != qp->sq->rung)
        qp->transport->kick(qp);
    if (state == IBV_QPS_SQE || state == IBV_QPS_ERR)
        verbs_sq_flush(qp);
    if (state == IBV_QPS_ERR) {
        verbs_rq_flush(qp);
        if (qp->ibv.srq)
            verbs_qp_event(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
    }
    verbs_qp_sum_up_flushes(qp);
    return 0;
}

void verbs_qp_fail(struct verbs_qp *qp, enum ibv_event_type event)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    if (event != VERBS_NO_EVENT) {
        verbs_publish_failure(qp, (struct snapshot_failure){.event = (uint8_t)event});
        qp->failed = true;
        verbs_qp_event(qp, event);
    }
    verbs_qp_enter(qp, IBV_QPS_ERR, 0);
}

void verbs_qp_note_request(struct verbs_qp *qp)
{
    if (UTIL_UNLIKELY(qp->state == IBV_QPS_RTR && !qp->established)) {
        qp->established = true;
        verbs_qp_event(qp, IBV_EVENT_COMM_EST);
    }
}

static uint64_t key_of_ports(uint16_t source, uint16_t destination)
{
    return (uint64_t)source << 16 | destination;
}

struct verbs_qp *verbs_qp_find_by_ports(const struct verbs_device *device, uint16_t source,
                                        uint16_t destination)
{
    return util_table_get(&device->qps_by_ports, key_of_ports(source, destination));
}

void verbs_qp_forget_ports(struct verbs_qp *qp)
{
    uint64_t key = key_of_ports(qp->path.source_port, qp->path.destination_port);

    if (util_table_get(&qp->device->qps_by_ports, key) == qp)
        util_table_remove(&qp->device->qps_by_ports, key);
}

void verbs_qp_connected(struct verbs_qp *qp, const struct verbena_route *path,
                        uint8_t max_rd_atomic, uint8_t max_dest_rd_atomic)
{
    verbs_qp_forget_ports(qp);
    qp->path = *path;
    /* It serves only the placement, which can do without. */
    util_table_put(&qp->device->qps_by_ports,
                   key_of_ports(path->source_port, path->destination_port), qp);
    qp->attr.max_rd_atomic = max_rd_atomic;
    qp->attr.max_dest_rd_atomic = max_dest_rd_atomic;
    /* iWARP has no rights per QP: a region's own decide. */
    qp->attr.qp_access_flags |= VERBS_REMOTE_RIGHTS;
    qp->state = IBV_QPS_RTS;
    qp->counters->state = IBV_QPS_RTS;
    verbs_publish_state(qp, IBV_QP_AV | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC);
}
