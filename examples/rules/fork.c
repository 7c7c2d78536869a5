/* A helper process that is forked while memory is registered. */
/* tested as: warning */
#include <sys/wait.h>
#include <unistd.h>

#include "example.h"

static void example(void)
{
    struct pair pair = {0};

    if (MENDED)
        check_verb(ibv_fork_init(), "ibv_fork_init");
    connect_pair(&pair);
    pid_t child = fork(); /* reported */
    if (!child)
        _exit(0);
    check(waitpid(child, NULL, 0) == child, "fork");
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), IBV_SEND_SIGNALED);
    next_success(&pair.a);
    close_pair(&pair);
}
