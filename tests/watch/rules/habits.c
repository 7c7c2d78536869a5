/* not-portable, memlock, fork and leak */
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

BROKEN(too_many_reads, "not-portable", "warning")
{
    struct pair pair = {.a.reads = 16, .b.peer_reads = 16};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}

BROKEN(atomics, "not-portable", "warning no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_sge result = bytes(pair.a.mr, 0, 8);
    post(&pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, result, IBV_SEND_SIGNALED); /* reported */
    next_success(&pair.a);
    close_pair(&pair);
}

BROKEN(unreliable_connection, "not-portable", "warning no-iwarp")
{
    struct pair pair = {.a.type = IBV_QPT_UC, .b.type = IBV_QPT_UC};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}

BROKEN(two_forgiven_mistakes_in_one_call, "not-portable", "warning iwarp no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_sge sges[] = {bytes(pair.a.mr, 0, 8), bytes(pair.a.mr, 8, 8)};
    for (int i = 0; i < 21; i++) {
        struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_READ, sges, IBV_SEND_SIGNALED), *bad;

        wr.send_flags |= IBV_SEND_INLINE;
        wr.num_sge = i ? 1 : 2;
        check_verb(ibv_post_send(pair.a.qp, &wr, &bad), "posting"); /* reported */
        next_success(&pair.a);
    }
    close_pair(&pair);
}

BROKEN(two_limits_from_one_place, "not-portable", "warning no-iwarp no-rxe")
{
    struct pair pairs[] = {{.a.inline_size = 100},
                           {.a.inline_size = 101},
                           {.a.type = IBV_QPT_UC, .b.type = IBV_QPT_UC}};

    for (volatile int i = 0; i < 3; i++) {
        connect_pair(&pairs[i]); /* reported */
        close_pair(&pairs[i]);
    }
}

LEGAL(at_the_smallest_limits, "clean")
{
    struct pair pair = {.a = {.inline_size = 96, .reads = 8, .send_depth = 8127},
                        .b.peer_reads = 8};

    connect_pair(&pair);
    if (ibv_create_cq(pair.a.context, 1 << 30, NULL, NULL, 0))
        errx(1, "no device has such a CQ");
    close_pair(&pair);
}

LEGAL(takes_the_devices_limits, "clean")
{
    struct pair first = {0}, second = {0};
    struct ibv_device_attr_ex limits;

    connect_pair(&first);
    check_verb(ibv_query_device_ex(first.a.context, NULL, &limits), "ibv_query_device_ex");
    second.a.reads = second.b.peer_reads = limits.orig_attr.max_qp_rd_atom;
    connect_pair(&second);
    close_pair(&second);
    close_pair(&first);
}

BROKEN(assumes_the_devices_limit, "not-portable", "warning")
{
    struct pair pair = {.a.reads = 128, .b.peer_reads = 128};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}

static void limit_locked_memory(rlim_t size)
{
    check(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){size, size}), "setrlimit");
}

BROKEN(small_regions_add_up, "memlock", "warning no-threads")
{
    struct pair pair = {0};
    struct ibv_mr *regions[20];

    limit_locked_memory(16L * getpagesize());
    connect_pair(&pair);
    for (int i = 0; i < 20; i++)
        regions[i] = register_memory(&pair.a, pair.a.buffer, 1); /* reported */
    for (int i = 0; i < 20; i++)
        ibv_dereg_mr(regions[i]);
    close_pair(&pair);
}

LEGAL(regions_come_and_go, "clean no-threads")
{
    struct pair pair = {0};

    limit_locked_memory(16L * getpagesize());
    connect_pair(&pair);
    for (int i = 0; i < 100; i++)
        ibv_dereg_mr(register_memory(&pair.a, pair.a.buffer, 1));
    close_pair(&pair);
}

static void fork_a_helper(void)
{
    pid_t child = fork();

    if (!child)
        exit(0);
    check(waitpid(child, NULL, 0) == child, "fork");
}

BROKEN(prepared_too_late, "fork", "warning no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    ibv_fork_init();
    fork_a_helper(); /* reported */
    close_pair(&pair);
}

LEGAL(prepared_by_the_variable, "clean no-threads")
{
    struct pair pair = {0};

    setenv("RDMAV_FORK_SAFE", "1", 1);
    connect_pair(&pair);
    fork_a_helper();
    close_pair(&pair);
}

LEGAL(spawns_and_forks_with_no_region, "clean no-threads")
{
    struct pair pair = {0};
    pid_t child;

    connect_pair(&pair);
    check_verb(posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ),
               "spawn");
    waitpid(child, NULL, 0);
    close_pair(&pair);
    fork_a_helper();
}

BROKEN(nothing_is_destroyed, "leak", "warning")
{
    struct pair pair = {0};

    connect_pair(&pair); /* reported */
}

static struct pair kept;

static void close_kept(void)
{
    close_pair(&kept);
}

LEGAL(destroyed_by_an_exit_handler, "clean no-threads")
{
    atexit(close_kept);
    connect_pair(&kept);
}
