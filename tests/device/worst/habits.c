/*
 * Programs that count on a habit of friendly devices. Each prints "holds" or "broken".
 *
 *     worst_habits NAME [--wr] [--srq] [--uc | --ud] [--cq-ex]
 *
 * Those that race with the device try many times, and go by what mostly happens.
 */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "device/verbs/rig/rig.h"

enum {
    TRIES = 9,
    LENGTH = 200,
    QPS = 6,
};

static struct {
    bool wr, srq, cq_ex;
    enum ibv_qp_type type;
} way = {.type = IBV_QPT_RC};

static struct ibv_cq *make_cq(int entries, struct ibv_comp_channel *channel)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = (uint32_t)entries, .channel = channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN};

    if (!way.cq_ex)
        return rig_cq(entries, channel);
    return KEEP(ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(rig.context, &attr))), ibv_destroy_cq);
}

static bool poll_once(struct ibv_cq *cq, struct ibv_wc *wc)
{
    struct ibv_cq_ex *ex = (struct ibv_cq_ex *)cq;

    if (!way.cq_ex)
        return ibv_poll_cq(cq, 1, wc) == 1;
    if (ibv_start_poll(ex, &(struct ibv_poll_cq_attr){0}))
        return false;
    *wc = (struct ibv_wc){.wr_id = ex->wr_id,
                          .status = ex->status,
                          .opcode = ibv_wc_read_opcode(ex),
                          .byte_len = ibv_wc_read_byte_len(ex)};
    ibv_end_poll(ex);
    return true;
}

static struct ibv_wc next(struct ibv_cq *cq, enum ibv_wc_status status)
{
    uint64_t deadline = util_now() + RIG_PATIENCE;
    struct ibv_wc wc;

    while (!poll_once(cq, &wc))
        CHECK(util_now() < deadline);
    EQUAL(wc.status, status);
    return wc;
}

static struct setup setup_with(struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
    uint64_t operations =
        IBV_QP_EX_WITH_SEND | (way.type == IBV_QPT_RC ? IBV_QP_EX_WITH_RDMA_READ : 0);

    return SETUP(.type = way.type, .send_cq = send_cq ?: make_cq(32, NULL),
                 .recv_cq = recv_cq ?: make_cq(32, NULL), .send_ops = way.wr ? operations : 0,
                 .srq = way.srq ? rig_srq(rig.pd, 32) : NULL);
}

static uint32_t header(void)
{
    return way.type == IBV_QPT_UD ? RIG_GRH : 0;
}

/* The first message sets the link up, which no device is prompt about. */
static struct pair connect_with(struct setup a, struct setup b)
{
    struct pair p = rig_pair(a, b);

    RECEIVE(p.b, .length = RIG_GRH);
    POST(p.a, SEND);
    next(p.a->send_cq, IBV_WC_SUCCESS);
    next(p.b->recv_cq, IBV_WC_SUCCESS);
    return p;
}

static struct pair connect_plainly(void)
{
    return connect_with(setup_with(NULL, NULL), setup_with(NULL, NULL));
}

/* Waits for a completion and leaves it in the CQ. */
static void await_event(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq;
    void *context;

    CHECK(rig_readable(channel->fd, RIG_PATIENCE));
    OK(ibv_get_cq_event(channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
}

/* These two use bytes that the device owns, on purpose. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread"), noinline))

static UNCHECKED void change(volatile uint8_t *byte, uint8_t value)
{
    *byte = value;
}

static UNCHECKED uint8_t peek(const volatile uint8_t *byte)
{
    return *byte;
}

static bool buffer_is_read_at_the_post(void)
{
    struct pair p = connect_plainly();
    int early = 0;

    for (int i = 0; i < TRIES; i++) {
        RECEIVE(p.b, .length = header() + LENGTH);
        p.a->data[0] = 1;
        POST(p.a, SEND, .length = LENGTH);
        change(p.a->data, 2);
        next(p.a->send_cq, IBV_WC_SUCCESS);
        next(p.b->recv_cq, IBV_WC_SUCCESS);
        early += p.b->data[header()] == 1;
    }
    return early > TRIES / 2;
}

static bool is_there_before_the_poll(struct ibv_cq *cq, const uint8_t *got, const uint8_t *wanted,
                                     size_t length)
{
    await_event(cq->channel);
    bool there = true, untouched = true;

    for (size_t i = 0; i < length; i++) {
        there &= peek(got + i) == wanted[i];
        untouched &= peek(got + i) == 0;
    }
    CHECK(there || untouched);
    next(cq, IBV_WC_SUCCESS);
    SAME(got, wanted, length);
    return there;
}

static bool receive_shows_before_the_poll(void)
{
    struct pair p =
        connect_with(setup_with(NULL, NULL), setup_with(NULL, make_cq(32, rig_channel())));

    RECEIVE(p.b, .length = header() + LENGTH);
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    POST(p.a, SEND, .length = LENGTH);
    next(p.a->send_cq, IBV_WC_SUCCESS);
    return is_there_before_the_poll(p.b->recv_cq, p.b->data + header(), p.a->data, LENGTH);
}

static struct pair connect_to_read(void)
{
    struct pair p =
        connect_with(setup_with(make_cq(32, rig_channel()), NULL), setup_with(NULL, NULL));

    memset(p.a->data, 0, p.a->setup.size);
    rig_fill(p.b->data, p.b->setup.size, 5);
    OK(ibv_req_notify_cq(p.a->send_cq, 0));
    return p;
}

static bool read_shows_before_the_poll(void)
{
    struct pair p = connect_to_read();

    POST(p.a, RDMA_READ, .length = 20000);
    return is_there_before_the_poll(p.a->send_cq, p.a->data, p.b->data, 20000);
}

static bool unsignalled_read_shows_before_a_later_poll(void)
{
    struct pair p = connect_to_read();

    POST(p.a, RDMA_READ, .length = LENGTH, .unsignalled = true);
    POST(p.a, RDMA_READ);
    return is_there_before_the_poll(p.a->send_cq, p.a->data, p.b->data, LENGTH);
}

static bool atomic_shows_before_the_poll(void)
{
    struct pair p = connect_to_read();

    POST(p.a, ATOMIC_FETCH_AND_ADD, .length = 8);
    return is_there_before_the_poll(p.a->send_cq, p.a->data, p.b->data, 8);
}

static bool failed_completion_has_its_opcode(void)
{
    struct pair p = connect_plainly();

    RECEIVE(p.b, .id = 7, .length = LENGTH);
    OK(rig_move(p.b, IBV_QPS_ERR));
    struct ibv_wc wc = next(p.b->recv_cq, IBV_WC_WR_FLUSH_ERR);

    EQUAL(wc.wr_id, 7);
    CHECK(way.cq_ex || wc.qp_num == p.b->qp->qp_num);
    EQUAL(wc.byte_len == 0, wc.opcode == IBV_WC_RECV);
    return wc.opcode & IBV_WC_RECV;
}

static bool cq_has_spare_entries(void)
{
    struct pair p = connect_with(setup_with(NULL, NULL), setup_with(NULL, make_cq(4, NULL)));
    struct ibv_wc wc;
    int count = 0;

    for (int i = 0; i < 5; i++)
        RECEIVE(p.b, .length = LENGTH);
    OK(rig_move(p.b, IBV_QPS_ERR));
    while (poll_once(p.b->recv_cq, &wc))
        count++;
    EQUAL(count, UTIL_MIN(p.b->recv_cq->cqe, 5));
    if (count < 5)
        EVENT(CQ_ERR, p.b->recv_cq);
    return count == 5;
}

static bool keys_are_equal(void)
{
    struct ibv_mr *mr = rig_mr(rig.pd, rig_pages(4096), 4096, RIG_ACCESS);

    return mr->lkey == mr->rkey;
}

static void *receive_later(void *end)
{
    /* Not a wait for anything: the completion is to be a little way off. */
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    RECEIVE((struct end *)end, .length = LENGTH);
    return NULL;
}

/* The Send cannot complete before another thread has posted its receive. */
static bool completes_between_poll_and_arming(void)
{
    struct setup receiver = setup_with(NULL, NULL);

    receiver.rnr_timer = 1;
    struct pair p = connect_with(setup_with(make_cq(32, rig_channel()), NULL), receiver);
    struct ibv_wc wc;
    pthread_t thread;
    bool in_gap = false;

    POST(p.a, SEND, .length = LENGTH);
    OK(pthread_create(&thread, NULL, receive_later, p.b));
    if (!poll_once(p.a->send_cq, &wc)) {
        OK(ibv_req_notify_cq(p.a->send_cq, 0));
        in_gap = rig_readable(p.a->send_cq->channel->fd, 0);
        await_event(p.a->send_cq->channel);
        next(p.a->send_cq, IBV_WC_SUCCESS);
    }
    OK(pthread_join(thread, NULL));
    return in_gap;
}

/* On a busy machine, the other thread is often too late for the gap. */
static bool nothing_completes_between_poll_and_arming(void)
{
    int in_gap = 0;

    for (int i = 0; i < 5 * TRIES; i++)
        if (completes_between_poll_and_arming() && ++in_gap > TRIES / 2)
            return false;
    return true;
}

/* Also prints the order of each try. */
static bool qps_keep_the_order_of_their_posts(void)
{
    struct ibv_cq *cq = make_cq(32, NULL);
    struct pair pairs[QPS];
    int in_order = 0;

    for (int i = 0; i < QPS; i++)
        pairs[i] = connect_with(setup_with(NULL, NULL), setup_with(NULL, cq));
    for (int attempt = 0; attempt < TRIES; attempt++) {
        char order[QPS + 1] = "";

        for (int i = 0; i < QPS; i++)
            RECEIVE(pairs[i].b, .id = (uint64_t)i, .length = LENGTH);
        for (int i = 0; i < QPS; i++)
            POST(pairs[i].a, SEND, .length = 8);
        for (int i = 0; i < QPS; i++)
            order[i] = (char)('0' + next(cq, IBV_WC_SUCCESS).wr_id);
        for (int i = 0; i < QPS; i++)
            next(pairs[i].a->send_cq, IBV_WC_SUCCESS);
        puts(order);
        in_order += strcmp(order, "012345") == 0;
    }
    return in_order > TRIES / 2;
}

static bool is_whole_at_last_byte(const uint8_t *data, uint8_t value)
{
    for (uint64_t deadline = util_now() + RIG_PATIENCE; peek(data + LENGTH - 1) != value;)
        CHECK(util_now() < deadline);
    return peek(data) == value;
}

static bool last_byte_of_a_write_comes_last(void)
{
    struct pair p = connect_plainly();

    for (int value = 1; value < 256; value++) {
        memset(p.a->data, value, LENGTH);
        POST(p.a, RDMA_WRITE, .length = LENGTH);
        bool whole = is_whole_at_last_byte(p.b->data, (uint8_t)value);

        next(p.a->send_cq, IBV_WC_SUCCESS);
        PLACED(p.a);
        SAME(p.b->data, p.a->data, LENGTH);
        if (!whole)
            return false;
    }
    return true;
}

int main(int argc, char **argv)
{
#define HABIT(function)     \
    {                       \
#function, function \
    }
    static const struct {
        const char *name;
        bool (*holds)(void);
    } habits[] = {
        HABIT(buffer_is_read_at_the_post),
        HABIT(receive_shows_before_the_poll),
        HABIT(read_shows_before_the_poll),
        HABIT(unsignalled_read_shows_before_a_later_poll),
        HABIT(atomic_shows_before_the_poll),
        HABIT(failed_completion_has_its_opcode),
        HABIT(cq_has_spare_entries),
        HABIT(keys_are_equal),
        HABIT(nothing_completes_between_poll_and_arming),
        HABIT(qps_keep_the_order_of_their_posts),
        HABIT(last_byte_of_a_write_comes_last),
    };

    CHECK(argc >= 2);
    for (char **word = argv + 2; *word; word++) {
        way.wr |= !strcmp(*word, "--wr");
        way.srq |= !strcmp(*word, "--srq");
        way.cq_ex |= !strcmp(*word, "--cq-ex");
        way.type = !strcmp(*word, "--uc")   ? IBV_QPT_UC
                   : !strcmp(*word, "--ud") ? IBV_QPT_UD
                                            : way.type;
    }
    rig_open(NULL);
    for (size_t i = 0; i < UTIL_COUNT(habits); i++) {
        if (strcmp(argv[1], habits[i].name) == 0) {
            puts(habits[i].holds() ? "holds" : "broken");
            rig_release_all();
            rig_close();
            return 0;
        }
    }
    return 2;
}
