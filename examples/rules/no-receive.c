/* A Send that is posted just before its receive, with no retries. It mostly wins the race. */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    if (MENDED)
        post_receive(b, bytes(b->mr, 0, 64));
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    if (!MENDED)
        post_receive(b, bytes(b->mr, 0, 64));
    next_success(a);
    next_success(b);
    close_pair(&pair);
}
