/* Making and connecting QPs, and posting to them. */
#include <arpa/inet.h>

#include "rig.h"

static int free_end(void *end)
{
    free(end);
    return 0;
}

static struct ibv_qp *create_qp(struct end *end)
{
    const struct setup *setup = &end->setup;
    struct ibv_qp_init_attr_ex init = {
        .qp_context = end,
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .srq = setup->xrcd ? NULL : setup->srq,
        .cap = {setup->depth, setup->depth, setup->sges, setup->sges, setup->inline_bytes},
        .qp_type = setup->type,
        .sq_sig_all = setup->signal_all,
        .comp_mask = (setup->xrcd ? IBV_QP_INIT_ATTR_XRCD : IBV_QP_INIT_ATTR_PD) |
                     (setup->send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = setup->pd,
        .xrcd = setup->xrcd,
        .send_ops_flags = setup->send_ops,
    };
    struct ibv_qp *qp = KEEP(ibv_create_qp_ex(rig.context, &init), ibv_destroy_qp);

    end->cap = init.cap;
    return qp;
}

struct end *rig_end(struct setup setup)
{
    struct end *end = KEEP(calloc(1, sizeof(struct end)), free_end);

    setup.pd = setup.pd ?: rig.pd;
    end->setup = setup;
    end->send_cq = setup.send_cq ?: rig_cq(4 * setup.depth, NULL);
    end->recv_cq = setup.recv_cq ?: rig_cq(4 * setup.depth, NULL);
    if (setup.size) {
        end->data = rig_pages(setup.size);
        end->mr = rig_mr(setup.pd, end->data, setup.size, RIG_ACCESS | IBV_ACCESS_MW_BIND);
    }
    end->qp = create_qp(end);
    if (setup.send_ops)
        end->ex = MADE(ibv_qp_to_qp_ex(end->qp));
    return end;
}

struct card rig_card(const struct end *end)
{
    return (struct card){.gid = rig.gid,
                         .address = (uintptr_t)end->data,
                         .qp = end->qp->qp_num,
                         .psn = end->setup.psn,
                         .rkey = end->mr ? end->mr->rkey : 0,
                         .mtu = end->setup.mtu ?: rig.port.active_mtu};
}

/* The required attributes, from the InfiniBand specification's table for Modify QP. */
static int required(enum ibv_qp_type type, enum ibv_qp_state state)
{
    bool datagram = type == IBV_QPT_UD;
    bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;

    if (state == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR)
        return (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
               (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    return IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
           (requests ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
}

int rig_transition(const struct end *end, enum ibv_qp_state state, struct ibv_qp_attr *attr)
{
    const struct setup *setup = &end->setup;

    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .path_mtu = UTIL_MIN(rig_card(end).mtu, end->peer.mtu),
        .qkey = RIG_QKEY,
        .rq_psn = end->peer.psn,
        .sq_psn = setup->psn,
        .dest_qp_num = end->peer.qp,
        .qp_access_flags = setup->access,
        .ah_attr = rig_route(end->peer.gid),
        .max_rd_atomic = setup->reads,
        .max_dest_rd_atomic = setup->reads,
        .min_rnr_timer = setup->rnr_timer,
        .port_num = 1,
        .timeout = setup->timeout,
        .retry_cnt = setup->retries,
        .rnr_retry = setup->rnr_retries,
    };
    return IBV_QP_STATE | required(setup->type, state);
}

enum ibv_qp_state rig_state(const struct end *end)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;

    OK(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init));
    return attr.qp_state;
}

void rig_raise(struct end *end, enum ibv_qp_state state)
{
    for (enum ibv_qp_state next = rig_state(end) + 1; next <= state; next++) {
        struct ibv_qp_attr attr;
        int mask = rig_transition(end, next, &attr);

        OK(ibv_modify_qp(end->qp, &attr, mask));
    }
}

int rig_move(struct end *end, enum ibv_qp_state state)
{
    return ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

void rig_connect(struct end *end, struct card peer)
{
    end->peer = peer;
    if (end->setup.type == IBV_QPT_UD)
        end->ah = rig_ah(peer.gid);
    rig_raise(end, IBV_QPS_RTS);
}

void rig_join(struct end *a, struct end *b)
{
    if (rig.iwarp) {
        rig_join_by_cm(a, b);
        return;
    }
    rig_connect(a, rig_card(b));
    rig_connect(b, rig_card(a));
}

struct pair rig_pair(struct setup a, struct setup b)
{
    struct pair pair;

    pair.a = rig_end(a);
    pair.b = rig_end(b);
    if (a.size)
        rig_fill(pair.a->data, a.size, pair.a->qp->qp_num);
    rig_join(pair.a, pair.b);
    return pair;
}

struct ibv_sge rig_piece(const struct ibv_mr *mr, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

static void default_list(const struct end *end, struct work *work, struct ibv_sge *piece)
{
    if (work->list || !work->length)
        return;
    *piece = rig_piece(work->mr ?: end->mr, work->local, work->length);
    work->list = piece;
    work->count = 1;
}

static void aim(const struct end *end, const struct work *work, struct ibv_send_wr *wr)
{
    uint64_t address = (work->address ?: end->peer.address) + work->remote;
    uint32_t rkey = work->rkey ?: end->peer.rkey;

    if (end->setup.type == IBV_QPT_UD) {
        wr->wr.ud.ah = end->ah;
        wr->wr.ud.remote_qpn = end->peer.qp;
        wr->wr.ud.remote_qkey = work->qkey ?: RIG_QKEY;
    } else if (work->op == IBV_WR_ATOMIC_CMP_AND_SWP || work->op == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr->wr.atomic.remote_addr = address;
        wr->wr.atomic.rkey = rkey;
        wr->wr.atomic.compare_add = work->operand;
        wr->wr.atomic.swap = work->swap;
    } else {
        wr->wr.rdma.remote_addr = address;
        wr->wr.rdma.rkey = rkey;
    }
    wr->qp_type.xrc.remote_srqn = work->srq;
}

int rig_send(struct end *end, struct work work)
{
    struct ibv_sge piece;

    default_list(end, &work, &piece);

    struct ibv_send_wr *bad = NULL,
                       wr = {
                           .wr_id = work.id,
                           .sg_list = work.list,
                           .num_sge = work.count,
                           .opcode = work.op,
                           .send_flags = work.flags | (work.unsignalled ? 0 : IBV_SEND_SIGNALED),
                           .imm_data = work.invalidate ?: htonl(work.imm),
                       };

    aim(end, &work, &wr);

    int error = ibv_post_send(end->qp, &wr, &bad);

    CHECK(!error || bad == &wr);
    return error;
}

int rig_receive(struct end *end, struct work work)
{
    struct ibv_sge piece;

    default_list(end, &work, &piece);

    struct ibv_recv_wr *bad = NULL;
    struct ibv_recv_wr wr = {.wr_id = work.id, .sg_list = work.list, .num_sge = work.count};
    int error = end->setup.srq ? ibv_post_srq_recv(end->setup.srq, &wr, &bad)
                               : ibv_post_recv(end->qp, &wr, &bad);

    CHECK(!error || bad == &wr);
    return error;
}

void rig_exchange(struct end *a, struct end *b, uint32_t length)
{
    uint32_t header = b->setup.type == IBV_QPT_UD ? RIG_GRH : 0;

    memset(b->data, 0, header + length);
    RECEIVE(b, .id = 900, .length = header + length);
    POST(a, SEND, .id = 901, .length = length);
    SENT(a, 901, SUCCESS);
    EQUAL(RECEIVED(b, 900, SUCCESS).byte_len, header + length);
    SAME(b->data + header, a->data, length);
}
