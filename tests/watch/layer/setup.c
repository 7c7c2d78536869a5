#include "setup.h"

enum {
    MOST = 16
};

struct ibv_context *context;
struct ibv_pd *pd;

static struct ibv_sge sge = {.addr = 0x1000, .length = LENGTH};

void open_adapter(void)
{
    adapter.accepts = -1;
    adapter.completes = false;
    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    pd = ibv_alloc_pd(context);
}

void close_adapter(void)
{
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
}

struct ibv_cq *make_cq(void)
{
    return ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0);
}

struct ibv_srq *make_srq(void)
{
    return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}});
}

void move(struct ibv_qp *qp, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {
        .qp_state = state,
        .port_num = 1,
        .dest_qp_num = 0x77,
        .ah_attr = {.is_global = 1, .grh.dgid.raw = {[10] = 0xff, 0xff, 127, 0, 0, 2}},
    };

    ibv_modify_qp(qp, &attr,
                  IBV_QP_STATE |
                      (state == IBV_QPS_RTS ? IBV_QP_PORT | IBV_QP_AV | IBV_QP_DEST_QPN : 0));
}

struct ibv_qp *make_qp(struct ibv_cq *cq, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = {DEPTH, DEPTH, 1, 1},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(context, &attr);

    move(qp, IBV_QPS_RTS);
    return qp;
}

static bool next_item(const char **list, uint64_t *id, unsigned *flags)
{
    char *end;

    if (!**list)
        return false;
    *id = strtoull(*list, &end, 10);
    *flags = *end == 's' ? IBV_SEND_SIGNALED : 0;
    *list = end + (*end == 's');
    return true;
}

int post_writes(struct ibv_qp *qp, const char *list)
{
    struct ibv_send_wr wr[MOST] = {0}, *bad;

    for (int i = 0; next_item(&list, &wr[i].wr_id, &wr[i].send_flags); i++) {
        wr[i].next = *list ? &wr[i + 1] : NULL;
        wr[i].opcode = IBV_WR_RDMA_WRITE;
        wr[i].sg_list = &sge;
        wr[i].num_sge = 1;
    }
    return ibv_post_send(qp, wr, &bad);
}

int post_receives(struct ibv_qp *qp, struct ibv_srq *srq, const char *list)
{
    struct ibv_recv_wr wr[MOST] = {0}, *bad;
    unsigned unused;

    for (int i = 0; next_item(&list, &wr[i].wr_id, &unused); i++) {
        wr[i].next = *list ? &wr[i + 1] : NULL;
        wr[i].sg_list = &sge;
        wr[i].num_sge = 1;
    }
    return srq ? ibv_post_srq_recv(srq, wr, &bad) : ibv_post_recv(qp, wr, &bad);
}

struct ibv_qp_ex *build_writes(struct ibv_qp *qp, const char *list)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

    ibv_wr_start(ex);
    while (next_item(&list, &ex->wr_id, &ex->wr_flags)) {
        ibv_wr_rdma_write(ex, 0, 0);
        ibv_wr_set_sge(ex, 0, sge.addr, sge.length);
    }
    return ex;
}

int drain(struct ibv_cq *cq)
{
    struct ibv_wc wc[4];
    int total = 0;

    for (int got; (got = ibv_poll_cq(cq, 4, wc)) > 0;)
        total += got;
    return total;
}
