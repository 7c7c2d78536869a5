/*
 * Preloaded in front of the layer, it holds a stock program just before it destroys its first
 * connected QP, so that `stat` sees the final counts. It prints "held PID", and goes on once
 * the file that HOLD_UNTIL names exists.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_WAITS 6000 /* of 20 ms */

__attribute__((visibility("default"))) int ibv_destroy_qp(struct ibv_qp *qp)
{
    static bool held;
    int (*next)(struct ibv_qp *) = dlsym(RTLD_NEXT, "ibv_destroy_qp");
    __typeof__(ibv_query_qp) *query = dlsym(RTLD_NEXT, "ibv_query_qp");
    const char *path = getenv("HOLD_UNTIL");
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;

    /* libfabric makes QPs only to learn their limits. */
    if (path && !held && !query(qp, &attr, IBV_QP_STATE, &init) && attr.qp_state >= IBV_QPS_RTR) {
        held = true;
        dprintf(STDERR_FILENO, "held %d\n", getpid());
        for (int i = 0; i < MOST_WAITS && access(path, F_OK); i++)
            usleep(20000);
    }
    return next(qp);
}
