/*
 * roce_small_sends (pingpong | stream) COUNT: 8-byte Sends between two QPs of one thread, so that
 * the instructions for each are the same in every run. As in perftest, the ping-pong's are inline,
 * and the stream's are posted in groups.
 */
#include "../verbs/rig/rig.h"

enum {
    GROUP = 64
};

static struct ibv_sge sge_of(const struct end *end)
{
    return (struct ibv_sge){(uintptr_t)end->data, 8, end->mr->lkey};
}

static void post_receive(const struct end *end)
{
    struct ibv_sge sge = sge_of(end);
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

    CHECK(ibv_post_recv(end->qp, &wr, &bad) == 0);
}

static void post_send(const struct end *end, struct ibv_send_wr *wr)
{
    struct ibv_sge sge = sge_of(end);
    struct ibv_send_wr *bad;

    wr->sg_list = &sge;
    CHECK(ibv_post_send(end->qp, wr, &bad) == 0);
    wr->sg_list = NULL;
}

static void reap(struct ibv_cq *cq, int count)
{
    struct ibv_wc wc[GROUP];

    for (int polls = 0; count; polls++) {
        int found = ibv_poll_cq(cq, count, wc);

        CHECK(found >= 0 && polls < 100000000 && (!found || wc[found - 1].status == 0));
        count -= found;
    }
}

static void pingpong(struct end *from, struct end *to, long count)
{
    struct ibv_send_wr wr = {
        .opcode = IBV_WR_SEND, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};

    for (long i = 0; i < count; i++) {
        struct end *next = to;

        post_receive(to);
        post_send(from, &wr);
        reap(to->recv_cq, 1);
        if (i)
            reap(to->send_cq, 1);
        to = from;
        from = next;
    }
}

static void stream(struct end *from, struct end *to, long count)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED};

    for (long sent = 0; sent < count; sent += GROUP) {
        for (int i = 0; i < GROUP; i++)
            post_receive(to);
        for (int i = 0; i < GROUP; i++)
            post_send(from, &wr);
        reap(to->recv_cq, GROUP);
        reap(from->send_cq, GROUP);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    rig_open(NULL);
    struct pair pair = PAIR(.depth = 2 * GROUP);

    (strcmp(argv[1], "stream") == 0 ? stream : pingpong)(pair.a, pair.b, strtol(argv[2], NULL, 0));
    return 0;
}
