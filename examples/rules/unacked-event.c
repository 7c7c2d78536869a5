/* A completion event that is read and never acknowledged. */
/* tested as: hangs */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};
    struct end *end = &pair.a;
    struct ibv_cq *cq;
    void *context;

    connect_pair(&pair);
    arm(end);
    post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), IBV_SEND_SIGNALED);
    check(!ibv_get_cq_event(end->channel, &cq, &context), "ibv_get_cq_event"); /* reported */
    if (MENDED)
        ibv_ack_cq_events(cq, 1);
    next_success(end);
    close_pair(&pair); /* reported */
}
