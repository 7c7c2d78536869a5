/* usage: watch_guest CASE: programs on any device, for a preloaded layer. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/verbs/rig/rig.h"
#include "vendor.h"

/* Posts through both interfaces until one call fails, and says which. */
static void post_until_refused(void)
{
    struct pair pair = PAIR(.send_ops = IBV_QP_EX_WITH_RDMA_WRITE);
    struct ibv_qp_ex *ex = pair.a->ex;

    puts("posting");
    fflush(stdout);
    for (uint64_t i = 1, limit = util_now() + RIG_PATIENCE; util_now() < limit; i++) {
        ibv_wr_start(ex);
        ex->wr_id = i;
        ex->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(ex, pair.a->peer.rkey, pair.a->peer.address);
        ibv_wr_set_sge(ex, pair.a->mr->lkey, (uintptr_t)pair.a->data, 8);
        int error = ibv_wr_complete(ex);

        if (error) {
            printf("post %lu: %s\n", i, strerrorname_np(error));
            return;
        }
        SENT(pair.a, i, SUCCESS);
        usleep(1000);
    }
}

static void *wait_for_event(void *channel)
{
    struct ibv_cq *cq;
    void *unused;

    ibv_get_cq_event(channel, &cq, &unused);
    return NULL;
}

/* On each tick, a rule asks the device about every CQ of a channel that a thread sleeps on. */
static void fork_beside_a_sleeper(void)
{
    struct ibv_comp_channel *channel = rig_channel();
    pthread_t thread;

    for (int i = 0; i < 1000; i++)
        ibv_req_notify_cq(rig_cq(1, channel), 0);
    CHECK(!pthread_create(&thread, NULL, wait_for_event, channel));
    for (uint64_t end = util_now() + UTIL_SECOND; util_now() < end;) {
        if (!fork())
            _exit(0);
        CHECK(wait(NULL) > 0);
    }
    _exit(0);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    rig_open(NULL);
    if (!strcmp(argv[1], "post_until_refused")) {
        post_until_refused();
    } else if (!strcmp(argv[1], "fork_beside_a_sleeper")) {
        fork_beside_a_sleeper();
    } else if (!strcmp(argv[1], "exposes_its_qp")) {
        mlx5dv_init_obj(&(struct mlx5dv_obj){.qp.in = PAIR().a->qp}, MLX5DV_OBJ_QP);
    } else {
        CHECK(!strcmp(argv[1], "makes_a_devx_qp"));
        mlx5dv_devx_obj_create(rig.context, "\x05\x00", 2, (char[16]){0}, 16);
    }
    rig_release_all();
    rig_close();
    return 0;
}
