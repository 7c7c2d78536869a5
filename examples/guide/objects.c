/* Makes each object, connects two queue pairs by hand, and sends one message between them. */
#include <netinet/in.h>
#include <unistd.h>

#include "check.h"

enum {
    PORT = 1,
    FIRST_PSN = 100
};

/* The address of our own port: a LID on InfiniBand, and a GID of an IPv4 address on RoCE. */
static struct ibv_ah_attr own_address(struct ibv_context *context, const struct ibv_port_attr *port)
{
    struct ibv_ah_attr address = {.dlid = port->lid, .port_num = PORT};
    struct ibv_gid_entry entry;

    if (port->link_layer != IBV_LINK_LAYER_ETHERNET)
        return address;
    for (int index = 0; index < port->gid_tbl_len; index++) {
        if (ibv_query_gid_ex(context, PORT, index, &entry, 0) ||
            entry.gid_type != IBV_GID_TYPE_ROCE_V2 ||
            !IN6_IS_ADDR_V4MAPPED((struct in6_addr *)entry.gid.raw))
            continue;
        address.is_global = 1;
        address.grh.dgid = entry.gid;
        address.grh.sgid_index = index;
        address.grh.hop_limit = 64;
        return address;
    }
    errx(1, "the port has no RoCEv2 GID for IPv4 (iWARP connects only through the CM)");
}

static struct ibv_qp *make_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);

    check(qp, "ibv_create_qp");
    return qp;
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer, struct ibv_ah_attr address,
                       enum ibv_mtu mtu)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = PORT};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    check_verb(ibv_modify_qp(qp, &init, mask), "ibv_modify_qp to INIT");

    struct ibv_qp_attr rtr = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = address,
        .path_mtu = mtu,
        .dest_qp_num = peer,
        .rq_psn = FIRST_PSN, /* the peer's sq_psn */
        .min_rnr_timer = 12, /* 0.64 ms */
    };
    mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    check_verb(ibv_modify_qp(qp, &rtr, mask), "ibv_modify_qp to RTR");

    struct ibv_qp_attr rts = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = FIRST_PSN,
        .timeout = 18, /* 1.07 s */
        .retry_cnt = 6,
        .rnr_retry = 6,
    };
    mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    mask |= IBV_QP_MAX_QP_RD_ATOMIC;
    check_verb(ibv_modify_qp(qp, &rts, mask), "ibv_modify_qp to RTS");
}

/* Sends the first half of the region into its second half. */
static void transfer(struct ibv_qp *from, struct ibv_qp *to, struct ibv_mr *mr)
{
    uint32_t half = mr->length / 2;
    struct ibv_sge source = {(uintptr_t)mr->addr, half, mr->lkey};
    struct ibv_sge target = {(uintptr_t)mr->addr + half, half, mr->lkey};
    struct ibv_recv_wr receive = {.wr_id = 1, .sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr *bad_send;
    struct ibv_send_wr send = {
        .wr_id = 2,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &source,
        .num_sge = 1,
    };

    check_verb(ibv_post_recv(to, &receive, &bad_receive), "ibv_post_recv");
    check_verb(ibv_post_send(from, &send, &bad_send), "ibv_post_send");
    for (int pending = 2; pending > 0; pending--) {
        struct ibv_wc wc;
        int count;

        while ((count = ibv_poll_cq(from->send_cq, 1, &wc)) == 0)
            usleep(1000);
        check(count > 0, "ibv_poll_cq");
        check_status(&wc);
    }
}

int main(void)
{
    static char memory[2][16] = {"hello, verbs"};
    struct ibv_port_attr port;

    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0])
        errx(1, "there is no RDMA device; 'verbena run' gives a program one");
    struct ibv_context *context = ibv_open_device(devices[0]);
    check(context, "ibv_open_device");
    ibv_free_device_list(devices);
    check_verb(ibv_query_port(context, PORT, &port), "ibv_query_port");

    struct ibv_pd *pd = ibv_alloc_pd(context);
    check(pd, "ibv_alloc_pd");
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
    check(mr, "ibv_reg_mr");
    struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
    check(cq, "ibv_create_cq");
    struct ibv_qp *a = make_qp(pd, cq), *b = make_qp(pd, cq);

    struct ibv_ah_attr address = own_address(context, &port);
    connect_qp(a, b->qp_num, address, port.active_mtu);
    connect_qp(b, a->qp_num, address, port.active_mtu);
    transfer(a, b, mr);
    printf("QP 0x%06x received \"%s\" from QP 0x%06x\n", b->qp_num, memory[1], a->qp_num);

    check_verb(ibv_destroy_qp(a), "ibv_destroy_qp");
    check_verb(ibv_destroy_qp(b), "ibv_destroy_qp");
    check_verb(ibv_destroy_cq(cq), "ibv_destroy_cq");
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    check_verb(ibv_dealloc_pd(pd), "ibv_dealloc_pd");
    check(!ibv_close_device(context), "ibv_close_device");
    return 0;
}
