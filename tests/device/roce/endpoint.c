#include "endpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "simulation.h"

#define RIGHTS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define MUST(call) must(call, #call)

static void must(int error, const char *call)
{
    if (error) {
        fprintf(stderr, "%s failed with %d\n", call, error);
        abort();
    }
}

static struct ibv_cq *create_cq(struct ibv_context *context)
{
    struct ibv_cq_ex *cq;

    MUST(verbs_create_cq(context, &(struct ibv_cq_init_attr_ex){.cqe = ENDPOINT_DEPTH}, &cq));
    return ibv_cq_ex_to_cq(cq);
}

void endpoint_open(struct endpoint *end, int host, enum ibv_qp_type type, uint8_t *memory,
                   size_t size)
{
    static struct verbs_context *contexts[2];

    if (!contexts[host])
        MUST(verbs_open_device(simulation_hosts[host].roce.device, &contexts[host]));
    end->context = &contexts[host]->context;
    end->host = host;
    end->splits = true;
    end->memory = memory;
    MUST(verbs_alloc_pd(end->context, &end->pd));
    MUST(verbs_reg_mr(end->pd, memory, size, (uintptr_t)memory, IBV_ACCESS_LOCAL_WRITE | RIGHTS,
                      &end->mr));
    end->send_cq = create_cq(end->context);
    end->recv_cq = create_cq(end->context);

    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .cap = {ENDPOINT_DEPTH, ENDPOINT_DEPTH, 2, 2, ENDPOINT_INLINE},
        .qp_type = type,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = end->pd};
    MUST(verbs_create_qp(end->context, &init, &end->qp));
}

void endpoint_connect(struct endpoint *end, uint32_t peer_qp,
                      const struct endpoint_settings *settings)
{
    bool reliable = end->qp->qp_type == IBV_QPT_RC, datagram = end->qp->qp_type == IBV_QPT_UD;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = 1,
                               .qkey = ENDPOINT_QKEY,
                               .qp_access_flags = RIGHTS,
                               .ah_attr = {.is_global = 1, .port_num = 1},
                               .path_mtu = settings->mtu,
                               .dest_qp_num = peer_qp,
                               .rq_psn = settings->psn,
                               .sq_psn = settings->psn,
                               .timeout = settings->timeout,
                               .retry_cnt = settings->retry_cnt,
                               .rnr_retry = settings->rnr_retry,
                               .min_rnr_timer = settings->min_rnr_timer,
                               .max_rd_atomic = settings->rd_atomic,
                               .max_dest_rd_atomic = settings->rd_atomic};

    memcpy(&attr.ah_attr.grh.dgid, &simulation_hosts[!end->host].address.address,
           sizeof(union ibv_gid));
    MUST(verbs_modify_qp(end->qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                             (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
    attr.qp_state = IBV_QPS_RTR;
    MUST(verbs_modify_qp(
        end->qp, &attr,
        IBV_QP_STATE |
            (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
            (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0)));
    attr.qp_state = IBV_QPS_RTS;
    MUST(verbs_modify_qp(end->qp, &attr,
                         IBV_QP_STATE | IBV_QP_SQ_PSN |
                             (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                             IBV_QP_MAX_QP_RD_ATOMIC
                                       : 0)));
}

void endpoint_close(struct endpoint *end)
{
    MUST(verbs_destroy_qp(end->qp));
    MUST(verbs_destroy_cq(end->send_cq));
    MUST(verbs_destroy_cq(end->recv_cq));
    MUST(verbs_dereg_mr(end->mr));
    MUST(verbs_dealloc_pd(end->pd));
}

/* Returns the number of SGEs. Two meet at an odd place, so that packets straddle them. */
static int describe(const struct endpoint *end, struct ibv_sge *sges, size_t offset,
                    uint32_t length)
{
    uintptr_t start = (uintptr_t)end->memory + offset;

    uint32_t first = end->splits ? length / 3 : length;

    sges[0] = (struct ibv_sge){start, first, end->mr->lkey};
    sges[1] = (struct ibv_sge){start + first, length - first, end->mr->lkey};
    return 1 + end->splits;
}

void endpoint_post(struct endpoint *end, struct ibv_send_wr wr, size_t offset, uint32_t length)
{
    struct ibv_sge sges[2];
    struct ibv_send_wr *bad;

    wr.num_sge = describe(end, sges, offset, length);
    wr.sg_list = sges;

    wr.send_flags |= IBV_SEND_SIGNALED;
    MUST(verbs_post_send(end->qp, &wr, &bad));
}

void endpoint_receive(struct endpoint *end, uint64_t wr_id, size_t offset, uint32_t length)
{
    struct ibv_sge sges[2];
    struct ibv_recv_wr wr = {.wr_id = wr_id, .sg_list = sges}, *bad;

    wr.num_sge = describe(end, sges, offset, length);
    MUST(verbs_post_recv(end->qp, &wr, &bad));
}
