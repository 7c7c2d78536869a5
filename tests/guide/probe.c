/*
 * Asks a device for the facts in the guide's tables.
 *
 * usage: guide_probe statuses | opcodes QP-TYPE | transitions QP-TYPE INIT-MASK RTR-MASK RTS-MASK
 */
#include "guide/check.h"

static struct ibv_qp *make_qp(enum ibv_qp_type type)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    check(devices && devices[0], "ibv_get_device_list");
    struct ibv_context *context = ibv_open_device(devices[0]);
    check(context, "ibv_open_device");
    ibv_free_device_list(devices);

    struct ibv_cq *cq = ibv_create_cq(context, 64, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .qp_type = type, .send_cq = cq, .recv_cq = cq, .cap = {32, 1, 1, 1}};
    struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(context), &attr);
    check(qp, "ibv_create_qp");
    return qp;
}

/* Each mask must be enough, and must not be with any one bit less. */
static void transitions(struct ibv_qp *qp, char **masks)
{
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .path_mtu = IBV_MTU_256,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}},
    };

    check(!ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid), "ibv_query_gid");
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++) {
        int mask = (int)strtol(*masks++, NULL, 0) | IBV_QP_STATE;

        for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
            if (mask & bit && !ibv_modify_qp(qp, &attr, mask & ~bit))
                errx(1, "state %d does not need attribute %#x", attr.qp_state, bit);
        check_verb(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp");
    }
}

/* Prints the opcodes that can be posted. In the error state they are only flushed. */
static void opcodes(struct ibv_qp *qp)
{
    static uint64_t word;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    struct ibv_ah_attr address = {.dlid = 1, .port_num = 1};
    bool datagram = qp->qp_type == IBV_QPT_UD;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
    struct ibv_mr *mr = ibv_reg_mr(qp->pd, &word, sizeof(word), access);
    struct ibv_sge sge = {(uintptr_t)&word, sizeof(word), mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

    check_verb(ibv_modify_qp(qp, &attr,
                             IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX |
                                 (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)),
               "ibv_modify_qp");
    attr.qp_state = IBV_QPS_ERR;
    check_verb(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "ibv_modify_qp");
    wr.wr.ud.ah = datagram ? ibv_create_ah(qp->pd, &address) : NULL;
    wr.bind_mw.mw = ibv_alloc_mw(qp->pd, IBV_MW_TYPE_2);
    wr.bind_mw.bind_info.mr = mr;
    for (wr.opcode = 0; wr.opcode <= IBV_WR_ATOMIC_WRITE; wr.opcode++)
        if (!ibv_post_send(qp, &wr, &bad))
            printf("%d\n", wr.opcode);
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "statuses"))
        for (int status = 0; status <= IBV_WC_GENERAL_ERR; status++)
            puts(ibv_wc_status_str(status));
    else if (argc == 3 && !strcmp(argv[1], "opcodes"))
        opcodes(make_qp(strtol(argv[2], NULL, 0)));
    else if (argc == 6 && !strcmp(argv[1], "transitions"))
        transitions(make_qp(strtol(argv[2], NULL, 0)), argv + 3);
    else
        errx(2, "wrong usage");
    return 0;
}
