/* A burst of signalled Writes, on a CQ that is smaller than the burst. */
#include <unistd.h>

#include "example.h"

static void example(void)
{
    struct pair pair = {.a.send_depth = 16, .a.cq_size = MENDED ? 16 : 4};
    struct end *end = &pair.a;

    connect_pair(&pair); /* reported */
    for (int i = 0; i < 6; i++)
        post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    usleep(300000);                                                             /* other work */
    for (int i = 0; i < 6; i++)
        next_success(end);
    close_pair(&pair);
}
