/* Connects through the CM, trades a greeting as private data, and disconnects. */
#include "end.h"

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    char greeting[32] = "";
    struct ibv_qp_init_attr created;
    struct ibv_qp_attr attr;

    snprintf(greeting, sizeof(greeting), "hello from the %s", argv[1]);
    establish(&end, greeting, sizeof(greeting));
    printf("the peer says \"%.31s\"\n", end.peer_data);

    check_verb(ibv_query_qp(end.id->qp, &attr, IBV_QP_DEST_QPN, &created), "ibv_query_qp");
    printf("QP 0x%06x is connected to QP 0x%06x\n", end.id->qp->qp_num, attr.dest_qp_num);

    hang_up(&end);
    puts("disconnected");
    close_end(&end);
    return 0;
}
