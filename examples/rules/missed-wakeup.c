/* An event loop that arms its CQ once. An arming is good for one event. */
/* tested as: hangs */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};
    struct end *end = &pair.b;

    connect_pair(&pair);
    arm(end);
    for (int i = 0; i < 3; i++) {
        post_receive(end, bytes(end->mr, 0, 64));
        post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), IBV_SEND_SIGNALED);
        next_success(&pair.a);

        await_event(end); /* reported */
        if (MENDED)
            arm(end);
        next_success(end);
    }
    close_pair(&pair);
}
