/* A large pool of which little is used, registered whole. */
/* tested as: warning */
#include <sys/resource.h>

#include "example.h"

static void example(void)
{
    enum {
        POOL = 16 << 20,
        USED = 64 << 10
    };
    struct pair pair = {0};
    char *pool = calloc(1, POOL);
    struct rlimit limit;

    /* The usual `ulimit -l`, in case this host has a higher one. */
    check(pool && !getrlimit(RLIMIT_MEMLOCK, &limit), "getrlimit");
    limit.rlim_cur = limit.rlim_cur < 8 << 20 ? limit.rlim_cur : 8 << 20;
    check(!setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");

    connect_pair(&pair);
    struct ibv_mr *mr = register_memory(&pair.a, pool, MENDED ? USED : POOL); /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), IBV_SEND_SIGNALED);
    next_success(&pair.a);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    free(pool);
    close_pair(&pair);
}
