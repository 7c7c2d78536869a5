/* CQs: notification, overrun and resizing. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>

#include "harness/asleep.h"
#include "suite.h"

static struct ibv_comp_channel *channel;

static struct pair notifying_pair(enum ibv_qp_type type)
{
    channel = rig_channel();
    return rig_pair(SETUP(.type = type), SETUP(.type = type, .recv_cq = rig_cq(64, channel)));
}

static void expect_notice(struct ibv_cq *wanted)
{
    struct ibv_cq *cq;
    void *context;

    CHECK(rig_readable(channel->fd, RIG_PATIENCE));
    OK(ibv_get_cq_event(channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
    CHECK(cq == wanted && context == &rig);
}

TEST(arming_gives_one_notice)
{
    struct pair p = notifying_pair(IBV_QPT_RC);

    rig_exchange(p.a, p.b, 8);
    CHECK(!rig_readable(channel->fd, 0));
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    CHECK(!rig_readable(channel->fd, 0));
    rig_exchange(p.a, p.b, 8);
    rig_exchange(p.a, p.b, 8);
    expect_notice(p.b->recv_cq);
    CHECK(!rig_readable(channel->fd, 0));
}

TEST(a_notice_comes_with_no_polling)
{
    struct pair p = notifying_pair(IBV_QPT_RC);
    struct ibv_wc wc;

    for (uint64_t id = 0; id < 20; id++) {
        OK(ibv_req_notify_cq(p.b->recv_cq, 0));
        RECEIVE(p.b, .id = id, .length = 5000);
        POST(p.a, SEND, .length = 5000);
        expect_notice(p.b->recv_cq);
        EQUAL(ibv_poll_cq(p.b->recv_cq, 1, &wc), 1);
    }
}

TEST(solicited_only_waits_for_the_flag)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= LAST_QP_TYPE; type++) {
        struct pair p = notifying_pair(type);

        OK(ibv_req_notify_cq(p.b->recv_cq, 1));
        rig_exchange(p.a, p.b, 8);
        CHECK(!rig_readable(channel->fd, 0));
        RECEIVE(p.b, .length = 10000);
        POST(p.a, SEND, .length = type == IBV_QPT_UD ? 8 : 9000, .flags = IBV_SEND_SOLICITED);
        expect_notice(p.b->recv_cq);
    }
}

TEST(a_write_with_immediate_data_can_solicit)
{
    struct pair p = notifying_pair(IBV_QPT_RC);

    OK(ibv_req_notify_cq(p.b->recv_cq, 1));
    RECEIVE(p.b, .id = 1);
    POST(p.a, RDMA_WRITE_WITH_IMM, .length = 9000, .flags = IBV_SEND_SOLICITED);
    expect_notice(p.b->recv_cq);
}

TEST(an_error_counts_as_solicited)
{
    struct pair p = notifying_pair(IBV_QPT_RC);

    OK(ibv_req_notify_cq(p.b->recv_cq, 1));
    RECEIVE(p.b, .id = 1);
    OK(rig_move(p.b, IBV_QPS_ERR));
    expect_notice(p.b->recv_cq);
}

TEST(arming_for_solicited_does_not_narrow_an_earlier_request)
{
    struct pair p = notifying_pair(IBV_QPT_RC);

    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    OK(ibv_req_notify_cq(p.b->recv_cq, 1));
    rig_exchange(p.a, p.b, 8);
    expect_notice(p.b->recv_cq);
}

static void moderate(struct ibv_cq *cq, uint16_t count, uint16_t period)
{
    OK(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, period}}));
}

static uint16_t longest_period(void)
{
    struct ibv_device_attr_ex attr;

    OK(ibv_query_device_ex(rig.context, NULL, &attr));
    CHECK(attr.cq_mod_caps.max_cq_count >= 100);
    return attr.cq_mod_caps.max_cq_period;
}

/* In the Error state a receive completes as it is posted, so the count alone decides. */
TEST(moderation_holds_a_notice_back_until_the_count_is_reached)
{
    struct pair p = notifying_pair(IBV_QPT_RC);
    uint16_t period = longest_period();

    moderate(p.b->recv_cq, 4, period);
    OK(rig_move(p.b, IBV_QPS_ERR));
    for (int round = 0; round < 3; round++) {
        uint64_t began = util_now();

        OK(ibv_req_notify_cq(p.b->recv_cq, 0));
        for (uint64_t id = 0; id < 4; id++) {
            CHECK(!rig_readable(channel->fd, 0) || util_now() - began >= period * UTIL_US);
            RECEIVE(p.b, .id = id);
        }
        CHECK(rig_readable(channel->fd, 0));
        expect_notice(p.b->recv_cq);
        for (uint64_t id = 0; id < 4; id++)
            RECEIVED(p.b, id, WR_FLUSH_ERR);
    }
}

TEST(moderation_holds_a_notice_back_for_the_period_and_no_completion_at_all)
{
    struct pair p = notifying_pair(IBV_QPT_RC);
    uint16_t period = longest_period();
    uint64_t began = util_now();

    moderate(p.b->recv_cq, 100, period);
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    rig_exchange(p.a, p.b, 8);
    expect_notice(p.b->recv_cq);
    CHECK(util_now() - began >= period * UTIL_US);
}

TEST(moderation_ends_when_it_is_turned_off_and_with_its_cq)
{
    struct pair p = notifying_pair(IBV_QPT_RC);
    struct ibv_cq *cq = p.b->recv_cq;

    moderate(cq, 100, longest_period());
    OK(ibv_req_notify_cq(cq, 0));
    rig_exchange(p.a, p.b, 8);
    moderate(cq, 0, 0);
    CHECK(rig_readable(channel->fd, 0));
    expect_notice(cq);
    CHECK(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){.attr_mask = 2}) != 0);
    moderate(cq, 100, longest_period());
    OK(ibv_req_notify_cq(cq, 0));
    rig_exchange(p.a, p.b, 8);
}

TEST(every_completion_vector_gives_notices)
{
    channel = rig_channel();
    for (int vector = 0; vector < rig.context->num_comp_vectors; vector += 1 + vector) {
        struct ibv_cq *cq =
            KEEP(ibv_create_cq(rig.context, 8, &rig, channel, vector), ibv_destroy_cq);
        struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = cq));

        OK(ibv_req_notify_cq(cq, 0));
        rig_exchange(p.a, p.b, 8);
        expect_notice(cq);
    }
}

TEST(one_channel_serves_several_cqs)
{
    struct pair first = notifying_pair(IBV_QPT_RC);
    struct pair second = rig_pair(SETUP(.send_cq = rig_cq(8, channel)), SETUP());

    OK(ibv_req_notify_cq(first.b->recv_cq, 0));
    OK(ibv_req_notify_cq(second.a->send_cq, 0));
    rig_exchange(second.a, second.b, 8);
    rig_exchange(first.a, first.b, 8);
    expect_notice(second.a->send_cq);
    expect_notice(first.b->recv_cq);
}

TEST(an_unread_notice_goes_with_its_cq)
{
    struct pair p = notifying_pair(IBV_QPT_RC);

    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    rig_exchange(p.a, p.b, 8);
    CHECK(rig_readable(channel->fd, RIG_PATIENCE));
    rig_release(p.b->qp);
    rig_release(p.b->recv_cq);
    CHECK(!rig_readable(channel->fd, 0));
}

TEST(descriptors_that_do_not_block_say_eagain)
{
    struct ibv_context *context = KEEP(ibv_open_device(rig.context->device), ibv_close_device);

    channel = rig_channel();
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    EQUAL(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}), -1);
    EQUAL(errno, EAGAIN);
    OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
    EQUAL(ibv_get_async_event(context, &(struct ibv_async_event){0}), -1);
    EQUAL(errno, EAGAIN);
}

static void ignore(int number)
{
}

TEST(a_signal_interrupts_the_wait_for_a_notice)
{
    channel = rig_channel();
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));

    int result = ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}), error = errno;

    OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    EQUAL(result, -1);
    EQUAL(error, EINTR);
}

static void *wait_for_notice(void *id)
{
    static struct ibv_cq *cq;
    static void *context;

    *(atomic_int *)id = gettid();
    ibv_get_cq_event(channel, &cq, &context);
    return NULL;
}

TEST(a_waiting_thread_can_be_cancelled)
{
    struct pair p = notifying_pair(IBV_QPT_RC);
    atomic_int id = 0;
    pthread_t thread;
    void *result;

    OK(pthread_create(&thread, NULL, wait_for_notice, &id));
    await_asleep(&id);
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    rig_exchange(p.a, p.b, 8);
    expect_notice(p.b->recv_cq);
}

/* Returns once `count` completions, with ids from `first`, lie in b's receive CQ. */
static void fill_cq(struct pair p, uint64_t first, int count)
{
    for (uint64_t id = first; id < first + count; id++) {
        RECEIVE(p.b, .id = id);
        POST(p.a, SEND, .id = id);
        SENT(p.a, id, SUCCESS);
    }
    PLACED(p.a);
}

TEST(a_cq_holds_its_size_and_a_poll_takes_no_more_than_asked)
{
    struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = rig_cq(6, NULL)));
    struct ibv_wc wc[4];

    fill_cq(p, 0, p.b->recv_cq->cqe);
    EQUAL(ibv_poll_cq(p.b->recv_cq, 0, wc), 0);
    EQUAL(ibv_poll_cq(p.b->recv_cq, 4, wc), 4);
    EQUAL(wc[3].wr_id, 3);
    for (int id = 4; id < p.b->recv_cq->cqe; id++)
        RECEIVED(p.b, id, SUCCESS);
    NO_EVENT(CQ_ERR, p.b->recv_cq);
}

static struct pair overrun(void)
{
    struct pair p = rig_pair(SETUP(.send_cq = rig_cq(2, NULL)), SETUP());

    for (int i = 0; i <= p.a->send_cq->cqe; i++)
        POST(p.a, RDMA_WRITE, .length = 8);
    EVENT(CQ_ERR, p.a->send_cq);
    return p;
}

TEST(overrun_is_an_event_and_spares_other_cqs)
{
    struct pair other = PAIR();

    overrun();
    rig_exchange(other.a, other.b, 8);
}

TEST(overrun_is_fatal_to_the_qp)
{
    struct pair p = overrun();

    EVENT(QP_FATAL, p.a->qp);
    STATE(p.a, ERR);
}

TEST(resizing_keeps_the_completions_in_order)
{
    struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = rig_cq(7, NULL)));

    /* The entries straddle the end of a ring of seven or eight. */
    for (int i = 0; i < 5; i++)
        rig_exchange(p.a, p.b, 8);
    fill_cq(p, 0, 6);
    OK(ibv_resize_cq(p.b->recv_cq, 100));
    CHECK(p.b->recv_cq->cqe >= 100);
    fill_cq(p, 6, 50);
    for (uint64_t id = 0; id < 50; id++)
        RECEIVED(p.b, id, SUCCESS);
    OK(ibv_resize_cq(p.b->recv_cq, 10));
    for (uint64_t id = 50; id < 56; id++)
        RECEIVED(p.b, id, SUCCESS);
    rig_exchange(p.a, p.b, 8);
}

TEST(a_cq_does_not_shrink_below_its_contents_or_grow_past_the_limit)
{
    struct pair p = PAIR();

    fill_cq(p, 0, 20);
    EQUAL(ibv_resize_cq(p.b->recv_cq, 2), EINVAL);
    EQUAL(ibv_resize_cq(p.b->recv_cq, rig.device.max_cqe + 1), EINVAL);
    for (uint64_t id = 0; id < 20; id++)
        RECEIVED(p.b, id, SUCCESS);
}
