/* Writes the next message into a buffer that the last one may not have left yet. */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};
    struct end *end = &pair.a;

    connect_pair(&pair);
    post_receive(&pair.b, bytes(pair.b.mr, 0, 64));

    snprintf(end->buffer, 64, "message %d", 1);
    post(end, IBV_WR_SEND, bytes(end->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    if (MENDED)
        next_success(end);
    snprintf(end->buffer, 64, "message %d", 2);
    if (!MENDED)
        next_success(end);

    next_success(&pair.b);
    close_pair(&pair);
}
