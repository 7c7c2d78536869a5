/* Each end chooses its own MTU. Small messages pass, so nothing seems wrong. */
/* tested as: no-iwarp */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.mtu = MENDED ? IBV_MTU_512 : IBV_MTU_1024, .b.mtu = IBV_MTU_512};
    struct end *end = &pair.a;

    connect_pair(&pair); /* reported */
    post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), IBV_SEND_SIGNALED);
    next_success(end);
    close_pair(&pair);
}
