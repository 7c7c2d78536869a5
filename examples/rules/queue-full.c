/* A stream of Writes that never asks for a completion. */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.send_depth = 16};
    struct end *end = &pair.a;

    connect_pair(&pair);
    for (int i = 1; i <= 1000; i++) {
        bool signal = MENDED && i % 8 == 0;
        unsigned flags = signal ? IBV_SEND_SIGNALED : 0;

        post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), flags); /* reported */
        if (signal)
            next_success(end);
    }
    close_pair(&pair);
}
