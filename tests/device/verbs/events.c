/*
 * usage: verbs_events arm | fork | purge | destroy
 *
 * What Verbena does with events and completions where the specification leaves it open.
 */
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

static struct ibv_comp_channel *channel;

static struct pair notifying_pair(void)
{
    return rig_pair(SETUP(), SETUP(.recv_cq = rig_cq(64, channel)));
}

static void deliver(struct pair p, uint64_t id, unsigned flags)
{
    RECEIVE(p.b, .id = id);
    POST(p.a, SEND, .id = id, .flags = flags);
    SENT(p.a, id, SUCCESS);
}

static struct ibv_cq *take_event(void)
{
    struct ibv_cq *cq = NULL;

    if (rig_readable(channel->fd, 0)) {
        OK(ibv_get_cq_event(channel, &cq, &(void *){0}));
        ibv_ack_cq_events(cq, 1);
    }
    return cq;
}

static bool arming_raises_event(struct pair p, int solicited_only)
{
    OK(ibv_req_notify_cq(p.b->recv_cq, solicited_only));
    return take_event();
}

static void arm(void)
{
    struct pair any = notifying_pair(), waiting = notifying_pair(), polled = notifying_pair();

    deliver(any, 1, 0);
    CHECK(!arming_raises_event(any, 1));
    CHECK(arming_raises_event(any, 0));
    CHECK(!take_event());
    /* A completion gets one event, however often the CQ is armed before it is polled. */
    CHECK(!arming_raises_event(any, 0));

    /* What a poll leaves behind gets another. */
    deliver(any, 2, 0);
    deliver(any, 3, 0);
    take_event();
    for (uint64_t id = 1; id < 3; id++) {
        RECEIVED(any.b, id, SUCCESS);
        CHECK(arming_raises_event(any, 0));
    }

    deliver(waiting, 1, IBV_SEND_SOLICITED);
    deliver(waiting, 2, 0);
    OK(ibv_resize_cq(waiting.b->recv_cq, 200));
    CHECK(arming_raises_event(waiting, 1));

    deliver(polled, 1, IBV_SEND_SOLICITED);
    deliver(polled, 2, 0);
    RECEIVED(polled.b, 1, SUCCESS);
    CHECK(!arming_raises_event(polled, 1));
    RECEIVED(polled.b, 2, SUCCESS);
    CHECK(!arming_raises_event(polled, 0));
}

static struct end *raise_last_wqe_event(void)
{
    struct end *end = rig_end(SETUP(.srq = rig_srq(rig.pd, 4)));

    rig_raise(end, IBV_QPS_INIT);
    OK(rig_move(end, IBV_QPS_ERR));
    return end;
}

static void fork_with_unread_events(void)
{
    struct pair old = notifying_pair();
    struct end *failed = raise_last_wqe_event();
    int status;

    OK(ibv_req_notify_cq(old.b->recv_cq, 0));
    deliver(old, 1, 0);
    if (fork() == 0) {
        struct pair fresh = notifying_pair();

        OK(ibv_req_notify_cq(fresh.b->recv_cq, 0));
        deliver(fresh, 1, 0);
        CHECK(take_event() == fresh.b->recv_cq);
        CHECK(!take_event());
        EVENT(QP_LAST_WQE_REACHED, raise_last_wqe_event()->qp);
        NO_EVENT(QP_LAST_WQE_REACHED, failed->qp);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(take_event() == old.b->recv_cq);
    EVENT(QP_LAST_WQE_REACHED, failed->qp);
}

static void flush_receive(struct end *end, uint64_t id)
{
    if (rig_state(end) == IBV_QPS_RESET)
        rig_raise(end, IBV_QPS_INIT);
    OK(rig_move(end, IBV_QPS_ERR));
    RECEIVE(end, .id = id);
}

/* A reset takes a QP's completions away, and a destroy its failed ones. Their room is free again.
 */
static void purge(void)
{
    struct ibv_cq *cq = rig_cq(7, NULL);
    struct pair gone = rig_pair(SETUP(), SETUP(.recv_cq = cq));
    struct end *reset = rig_end(SETUP(.recv_cq = cq)), *stays = rig_end(SETUP(.recv_cq = cq));

    flush_receive(reset, 1);
    deliver(gone, 2, 0);
    flush_receive(gone.b, 3);
    flush_receive(stays, 4);
    rig_release(gone.b->qp);
    OK(rig_move(reset, IBV_QPS_RESET));
    flush_receive(reset, 5);
    HERE(rig_expect(cq, 2, IBV_WC_SUCCESS));
    for (uint64_t id = 6; id < 4 + (uint64_t)cq->cqe; id++)
        flush_receive(stays, id);
    for (uint64_t id = 4; id < 4 + (uint64_t)cq->cqe; id++)
        HERE(rig_expect(cq, id, IBV_WC_WR_FLUSH_ERR));
    EMPTY(cq);
    NO_EVENT(CQ_ERR, cq);
}

/* So many that searching the CQ or the events for each QP would exceed the test's time limit. */
static void destroy_many(void)
{
    enum {
        COUNT = 60000,
        RECEIVES = 32
    };
    struct ibv_qp **qps = (struct ibv_qp **)rig_pages(COUNT * sizeof(*qps));
    struct ibv_cq *cq = rig_cq(COUNT / 2 * RECEIVES, NULL);
    struct ibv_srq *srq = rig_srq(rig.pd, 4);

    for (int i = 0; i < COUNT; i++) {
        struct ibv_qp_init_attr init = {.send_cq = cq,
                                        .recv_cq = cq,
                                        .srq = i % 2 ? srq : NULL,
                                        .cap = {1, 1, 1, 1},
                                        .qp_type = IBV_QPT_RC};

        qps[i] = MADE(ibv_create_qp(rig.pd, &init));
        OK(ibv_modify_qp(qps[i], &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1},
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
        OK(ibv_modify_qp(qps[i], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
        for (int posted = 0; !init.srq && posted < RECEIVES; posted++)
            OK(ibv_post_recv(qps[i], &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
    }
    for (int i = 0; i < COUNT; i++) {
        OK(ibv_destroy_qp(qps[i]));
        if (i % 100 == 0)
            CHECK(rig_next(cq).qp_num == qps[i + 2]->qp_num);
    }
    EMPTY(cq);
    CHECK(!rig_readable(rig.context->async_fd, 0));
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    rig_open(NULL);
    channel = rig_channel();
    if (!strcmp(argv[1], "fork"))
        fork_with_unread_events();
    else if (!strcmp(argv[1], "purge"))
        purge();
    else if (!strcmp(argv[1], "destroy"))
        destroy_many();
    else
        arm();
    rig_close();
    return 0;
}
