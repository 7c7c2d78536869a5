/* A QP that asks for as much inline data as the adapter on the author's desk gave. */
/* tested as: warning */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.inline_size = MENDED ? 64 : 220};
    struct end *end = &pair.a;

    connect_pair(&pair); /* reported */
    post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), IBV_SEND_SIGNALED | IBV_SEND_INLINE);
    next_success(end);
    close_pair(&pair);
}
