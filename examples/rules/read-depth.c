/* Eight Reads at once, to a peer that allows two. */
/* tested as: no-iwarp */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.reads = MENDED ? 2 : 8, .b.peer_reads = 2};
    struct end *end = &pair.a;

    connect_pair(&pair);
    for (size_t i = 0; i < 8; i++)
        post(end, IBV_WR_RDMA_READ, bytes(end->mr, i * 64, 64), IBV_SEND_SIGNALED); /* reported */
    for (int i = 0; i < 8; i++)
        next_success(end);
    close_pair(&pair);
}
