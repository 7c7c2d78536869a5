/* Copies within the peer's memory: a Read, and straight after it a Write of what it fetches. */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};
    struct end *end = &pair.a;

    connect_pair(&pair);
    struct ibv_sge copy = bytes(end->mr, 0, 1024);
    unsigned flags = IBV_SEND_SIGNALED | (MENDED ? IBV_SEND_FENCE : 0);

    post(end, IBV_WR_RDMA_READ, copy, 0); /* reported */
    end->remote_address += 1024;
    post(end, IBV_WR_RDMA_WRITE, copy, flags); /* reported */
    next_success(end);
    close_pair(&pair);
}
