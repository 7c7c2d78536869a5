/* usage: ports_pair mix|talk. Uses the first two devices of the list in one process. */
#include <fcntl.h>

#include "device/verbs/rig/rig.h"

enum {
    SIZE = 20000
};

struct side {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    union ibv_gid gid;
    uint8_t bytes[SIZE];
};

static void open_side(struct side *side, struct ibv_device *device)
{
    side->context = MADE(ibv_open_device(device));
    side->pd = MADE(ibv_alloc_pd(side->context));
    side->cq = MADE(ibv_create_cq(side->context, 16, NULL, NULL, 0));
    side->mr = MADE(ibv_reg_mr(side->pd, side->bytes, SIZE, RIG_ACCESS));
    OK(ibv_query_gid(side->context, 1, 0, &side->gid));
}

static struct ibv_qp_init_attr shape(const struct side *side, enum ibv_qp_type type)
{
    return (struct ibv_qp_init_attr){
        .send_cq = side->cq, .recv_cq = side->cq, .cap = {4, 4, 1, 1, 0}, .qp_type = type};
}

static struct ibv_qp *new_qp(const struct side *side, enum ibv_qp_type type)
{
    struct ibv_qp_init_attr attr = shape(side, type);

    return MADE(ibv_create_qp(side->pd, &attr));
}

static struct ibv_ah_attr towards(union ibv_gid gid)
{
    return (struct ibv_ah_attr){
        .grh = {.dgid = gid, .hop_limit = 1}, .is_global = 1, .port_num = 1};
}

static void make_ready(struct ibv_qp *qp, union ibv_gid gid, uint32_t peer)
{
    bool rc = qp->qp_type == IBV_QPT_RC;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .path_mtu = IBV_MTU_1024,
                               .qkey = RIG_QKEY,
                               .dest_qp_num = peer,
                               .qp_access_flags = RIG_REMOTE,
                               .ah_attr = towards(gid),
                               .port_num = 1,
                               .timeout = 10,
                               .retry_cnt = 2};

    OK(ibv_modify_qp(qp, &attr,
                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                         (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)));
    attr.qp_state = IBV_QPS_RTR;
    int mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (rc ? mask : 0)));
    attr.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (rc ? mask : 0)));
}

/* Writes all of a's bytes to b over new QPs, and returns the status. */
static enum ibv_wc_status write_across(struct side *a, struct side *b, union ibv_gid dgid,
                                       uint32_t lkey, uint32_t rkey)
{
    struct ibv_qp *from = new_qp(a, IBV_QPT_RC), *to = new_qp(b, IBV_QPT_RC);
    struct ibv_sge sge = {(uintptr_t)a->bytes, SIZE, lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_RDMA_WRITE,
                                   .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma = {(uintptr_t)b->bytes, rkey}};

    make_ready(from, dgid, to->qp_num);
    make_ready(to, a->gid, from->qp_num);
    OK(ibv_post_send(from, &wr, &bad));
    return rig_next(a->cq).status;
}

static void talk(struct side *a, struct side *b)
{
    rig_fill(a->bytes, SIZE, 1);
    /* b's QP is not behind a's address. */
    EQUAL(write_across(a, b, a->gid, a->mr->lkey, b->mr->rkey), IBV_WC_RETRY_EXC_ERR);
    EQUAL(write_across(a, b, b->gid, b->mr->lkey, b->mr->rkey), IBV_WC_LOC_PROT_ERR);
    EQUAL(write_across(a, b, b->gid, a->mr->lkey, a->mr->rkey), IBV_WC_REM_ACCESS_ERR);
    rig_zero(b->bytes, SIZE);
    EQUAL(write_across(a, b, b->gid, a->mr->lkey, b->mr->rkey), IBV_WC_SUCCESS);
    rig_same(b->bytes, a->bytes, SIZE);
    rig_fill(b->bytes, SIZE, 2);
    EQUAL(write_across(b, a, a->gid, b->mr->lkey, a->mr->rkey), IBV_WC_SUCCESS);
    rig_same(a->bytes, b->bytes, SIZE);
}

static struct ibv_xrcd *new_xrcd(const struct side *side)
{
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                      O_CREAT};

    return MADE(ibv_open_xrcd(side->context, &attr));
}

static void mix_xrc(struct side *a, struct side *b)
{
    struct ibv_qp_init_attr_ex qp = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = new_xrcd(b)};
    struct ibv_srq_init_attr_ex srq = {.attr = {4, 1, 0},
                                       .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                    IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                       .srq_type = IBV_SRQT_XRC,
                                       .pd = a->pd,
                                       .xrcd = qp.xrcd,
                                       .cq = a->cq};

    REFUSED(ibv_create_qp_ex(a->context, &qp), EINVAL);
    REFUSED(ibv_create_srq_ex(a->context, &srq), EINVAL);
    srq.xrcd = new_xrcd(a);
    srq.cq = b->cq;
    REFUSED(ibv_create_srq_ex(a->context, &srq), EINVAL);
    srq.cq = a->cq;
    srq.pd = b->pd;
    REFUSED(ibv_create_srq_ex(a->context, &srq), EINVAL);
    srq.pd = a->pd;
    MADE(ibv_create_srq_ex(a->context, &srq));
}

static void mix(struct side *a, struct side *b)
{
    struct ibv_qp_init_attr attr = shape(b, IBV_QPT_RC);
    struct ibv_qp_init_attr_ex extended = {.send_cq = b->cq,
                                           .recv_cq = b->cq,
                                           .qp_type = IBV_QPT_RC,
                                           .comp_mask =
                                               IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
                                           .pd = b->pd};
    struct ibv_ah_attr route = towards(a->gid);
    struct ibv_qp *datagram = new_qp(a, IBV_QPT_UD);
    struct ibv_send_wr *bad,
        wr = {.opcode = IBV_WR_SEND, .wr.ud = {MADE(ibv_create_ah(b->pd, &route)), 5, RIG_QKEY}};

    REFUSED(ibv_create_qp(a->pd, &attr), EINVAL);
    REFUSED(ibv_create_qp_ex(a->context, &extended), EINVAL);
    attr = shape(a, IBV_QPT_RC);
    attr.srq = MADE(ibv_create_srq(b->pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
    REFUSED(ibv_create_qp(a->pd, &attr), EINVAL);
    REFUSED(ibv_create_cq(a->context, 4, NULL, MADE(ibv_create_comp_channel(b->context)), 0),
            EINVAL);
    REFUSED(ibv_alloc_parent_domain(a->context, &(struct ibv_parent_domain_init_attr){.pd = b->pd}),
            EINVAL);
    CHECK(ibv_rereg_mr(a->mr, IBV_REREG_MR_CHANGE_PD, b->pd, NULL, 0, 0) && errno == EINVAL);
    make_ready(datagram, a->gid, 0);
    EQUAL(ibv_post_send(datagram, &wr, &bad), EINVAL);
    mix_xrc(a, b);
}

int main(int argc, char **argv)
{
    static struct side sides[2];
    int count;
    struct ibv_device **devices = MADE(ibv_get_device_list(&count));

    CHECK(argc == 2 && count >= 2);
    open_side(&sides[0], devices[0]);
    open_side(&sides[1], devices[1]);
    (strcmp(argv[1], "mix") ? talk : mix)(&sides[0], &sides[1]);
    return 0;
}
