/* RC requests that fail: the status on each side, the QPs' states, the events, and the flush. */
#include "suite.h"

#define WRONG(key) ((key) ^ 0x5500)

static const enum ibv_wr_opcode one_sided[] = {
    IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP};
static const unsigned rights[] = {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ,
                                  IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC};

/* Tries each one-sided operation on eight bytes of the responder, as `spoil` aims it. */
static void refuse_each(void (*spoil)(struct pair, struct work *, unsigned right))
{
    for (size_t i = 0; i < UTIL_COUNT(one_sided); i++) {
        struct pair p = PAIR();
        struct work work = {.op = one_sided[i], .id = 1, .length = 8, .swap = 1};
        uint64_t before = *(uint64_t *)p.a->data;

        work.operand = work.op == IBV_WR_ATOMIC_FETCH_AND_ADD;
        spoil(p, &work, rights[i]);
        suite_expect_access_error(p, work);
        ZERO(p.b->data, p.b->setup.size);
        EQUAL(*(uint64_t *)p.a->data, before);
    }
}

#define REMOTE_TEST(name)                                                       \
    static void spoil_##name(struct pair p, struct work *work, unsigned right); \
    TEST(name)                                                                  \
    {                                                                           \
        refuse_each(spoil_##name);                                              \
    }                                                                           \
    static void spoil_##name(struct pair p, struct work *work, unsigned right)

REMOTE_TEST(an_unknown_remote_key_is_refused)
{
    work->rkey = WRONG(p.b->mr->rkey);
}

REMOTE_TEST(a_remote_key_with_another_tag_is_refused)
{
    work->rkey = ibv_inc_rkey(p.b->mr->rkey);
}

REMOTE_TEST(a_deregistered_remote_key_is_refused)
{
    rig_release(p.b->mr);
}

REMOTE_TEST(a_remote_key_of_another_pd_is_refused)
{
    work->rkey = rig_mr(rig_pd(), p.b->data, 4096, RIG_ACCESS)->rkey;
}

REMOTE_TEST(a_region_without_the_right_is_refused)
{
    work->rkey = rig_mr(rig.pd, p.b->data, 4096, RIG_ACCESS & ~right)->rkey;
}

REMOTE_TEST(a_range_that_starts_a_byte_early_is_refused)
{
    work->rkey = rig_mr(rig.pd, p.b->data + 1, 4096, RIG_ACCESS)->rkey;
}

REMOTE_TEST(a_range_that_ends_a_byte_late_is_refused)
{
    work->rkey = rig_mr(rig.pd, p.b->data, 4095, RIG_ACCESS)->rkey;
    work->remote = 4088;
}

REMOTE_TEST(a_range_that_wraps_around_is_refused)
{
    work->address = UINT64_MAX - 7;
}

TEST(a_long_write_that_overruns_places_nothing, RETRIES)
{
    struct pair p = PAIR();

    ACCESS_ERROR(p, RDMA_WRITE, .remote = p.b->setup.size - 19999, .length = 20000);
    ZERO(p.b->data, p.b->setup.size);
}

/* A DDP segment does not say how long its message is, so those that fit are placed. */
TEST(a_long_write_that_overruns_places_nothing_past_the_region)
{
    struct pair p = PAIR(.size = 200000);

    ACCESS_ERROR(p, RDMA_WRITE, .length = 100001,
                 .rkey = rig_mr(rig.pd, p.b->data, 100000, RIG_ACCESS)->rkey);
    ZERO(p.b->data + 100000, 100000);
}

TEST(the_last_byte_of_a_region_is_within_it)
{
    struct pair p = PAIR();

    POST(p.a, RDMA_WRITE, .id = 1, .local = 65535, .remote = 65535, .length = 1);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    EQUAL(p.b->data[65535], p.a->data[65535]);
}

TEST(an_access_error_is_an_event_for_the_responder_alone)
{
    struct pair p = PAIR();

    ACCESS_ERROR(p, RDMA_WRITE, .length = 8, .rkey = WRONG(p.b->mr->rkey));
    EVENT(QP_ACCESS_ERR, p.b->qp);
    NO_EVENT(QP_FATAL, p.a->qp);
}

TEST(requests_before_the_failure_succeed_and_later_ones_do_nothing)
{
    struct pair p = PAIR();

    rig_fill(p.b->data + 20000, 9000, 2);
    RECEIVE(p.a, .id = 9, .length = 8);
    POST(p.a, RDMA_WRITE, .id = 1, .length = 5000);
    POST(p.a, RDMA_READ, .id = 2, .local = 20000, .remote = 20000, .length = 9000);
    /* On iWARP only a Read is sure to be pending still when it is refused. */
    OK(rig_send(p.a,
                (struct work){rig.iwarp ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, .id = 3,
                              .length = 8, .rkey = WRONG(p.b->mr->rkey), .unsignalled = true}));
    POST(p.a, RDMA_WRITE, .id = 4, .remote = 5000, .length = 5000);
    SENT(p.a, 1, SUCCESS);
    SENT(p.a, 2, SUCCESS);
    SENT(p.a, 3, REM_ACCESS_ERR);
    SENT(p.a, 4, WR_FLUSH_ERR);
    RECEIVED(p.a, 9, WR_FLUSH_ERR);
    SAME(p.b->data, p.a->data, 5000);
    SAME(p.a->data + 20000, p.b->data + 20000, 9000);
    ZERO(p.b->data + 5000, 5000);
}

TEST(a_nak_does_not_overtake_the_read_before_it)
{
    for (uint32_t length = 8; length < 20000; length *= 2) {
        struct pair p = PAIR();
        struct ibv_sge piece = rig_piece(p.a->mr, 0, length);
        struct ibv_send_wr chain[3];

        for (size_t i = 0; i < 3; i++)
            chain[i] = (struct ibv_send_wr){
                .wr_id = i,
                .next = i < 2 ? &chain[i + 1] : NULL,
                .sg_list = &piece,
                .num_sge = 1,
                .opcode = IBV_WR_RDMA_READ,
                .send_flags = IBV_SEND_SIGNALED,
                .wr.rdma = {p.a->peer.address + (i == 1 ? p.b->setup.size : 0), p.a->peer.rkey}};
        OK(ibv_post_send(p.a->qp, chain, &(struct ibv_send_wr *){0}));
        SENT(p.a, 0, SUCCESS);
        SENT(p.a, 1, REM_ACCESS_ERR);
        SENT(p.a, 2, WR_FLUSH_ERR);
        ZERO(p.a->data, length);
    }
}

TEST(an_operation_that_the_responder_has_not_enabled_is_an_invalid_request, QP_ATTRIBUTES)
{
    for (size_t i = 0; i < UTIL_COUNT(one_sided); i++) {
        struct pair p = PAIR(.access = RIG_REMOTE & ~rights[i]);

        OK(rig_send(p.a, (struct work){one_sided[i], .id = 1, .length = 8, .operand = 1}));
        SENT(p.a, 1, REM_INV_REQ_ERR);
        suite_expect_broken(p);
        ZERO(p.b->data, 8);
    }
}

TEST(an_invalid_request_is_an_event_for_the_responder, QP_ATTRIBUTES)
{
    struct pair p = PAIR(.access = 0);

    POST(p.a, RDMA_READ, .id = 1, .length = 8);
    SENT(p.a, 1, REM_INV_REQ_ERR);
    EVENT(QP_REQ_ERR, p.b->qp);
}

TEST(a_misaligned_atomic_is_an_invalid_request)
{
    struct pair p = PAIR();

    POST(p.a, ATOMIC_FETCH_AND_ADD, .id = 1, .remote = 4, .length = 8, .operand = 1);
    SENT(p.a, 1, REM_INV_REQ_ERR);
    suite_expect_broken(p);
    ZERO(p.b->data, 16);
}

TEST(a_send_longer_than_the_receive_fails_on_both_sides)
{
    const uint32_t room[] = {0, 100, rig.mtu, 20000};

    for (size_t i = 0; i < UTIL_COUNT(room); i++) {
        struct pair p = PAIR();

        RECEIVE(p.b, .id = 1, .length = room[i]);
        RECEIVE(p.b, .id = 2, .length = 30000);
        POST(p.a, SEND, .id = 3, .length = room[i] + 1);
        RECEIVED(p.b, 1, LOC_LEN_ERR);
        RECEIVED(p.b, 2, WR_FLUSH_ERR);
        REFUSED_BY_PEER(p.a, SEND, 3, REM_INV_REQ_ERR);
        suite_expect_broken(p);
        ZERO(p.b->data + room[i], 30000);
    }
}

enum flaw {
    UNKNOWN_KEY,
    OTHER_PD,
    PAST_THE_END,
    BEFORE_THE_START,
    NOT_WRITABLE,
};

static struct ibv_sge flawed(struct end *end, enum flaw flaw)
{
    struct ibv_mr *mr = rig_mr(flaw == OTHER_PD ? rig_pd() : rig.pd, end->data + 8, 100,
                               flaw == NOT_WRITABLE ? 0 : IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge piece = rig_piece(mr, flaw == PAST_THE_END ? 93 : 0, 8);

    piece.addr -= flaw == BEFORE_THE_START;
    piece.lkey = flaw == UNKNOWN_KEY ? WRONG(piece.lkey) : piece.lkey;
    return piece;
}

TEST(a_flawed_receive_buffer_fails_on_both_sides)
{
    for (enum flaw flaw = 0; flaw <= NOT_WRITABLE; flaw++) {
        struct pair p = PAIR();
        struct ibv_sge piece = flawed(p.b, flaw);

        RECEIVE(p.b, .id = 1, .list = &piece, .count = 1);
        POST(p.a, SEND, .id = 2, .length = 8);
        RECEIVED(p.b, 1, LOC_PROT_ERR);
        REFUSED_BY_PEER(p.a, SEND, 2, REM_OP_ERR);
        suite_expect_broken(p);
        ZERO(p.b->data, 200);
    }
}

TEST(a_flawed_source_fails_in_its_turn_and_sends_nothing)
{
    for (enum flaw flaw = 0; flaw < NOT_WRITABLE; flaw++) {
        struct pair p = PAIR();
        struct ibv_sge piece = flawed(p.a, flaw);

        POST(p.a, RDMA_WRITE, .id = 1, .remote = 1000, .length = 5000);
        POST(p.a, RDMA_WRITE, .id = 2, .list = &piece, .count = 1, .unsignalled = true);
        POST(p.a, RDMA_WRITE, .id = 3, .length = 8);
        SENT(p.a, 1, SUCCESS);
        SENT(p.a, 2, LOC_PROT_ERR);
        SENT(p.a, 3, WR_FLUSH_ERR);
        STATE(p.a, ERR);
        if (suite_has(TERMINATES))
            STATE(p.b, ERR);
        else
            EQUAL(rig_state(p.b), IBV_QPS_RTS);
        ZERO(p.b->data, 1000);
    }
}

TEST(a_flawed_destination_fails_a_read_or_an_atomic)
{
    for (enum flaw flaw = 0; flaw <= NOT_WRITABLE; flaw++) {
        for (size_t i = 1; i <= 2; i++) {
            struct pair p = PAIR();
            struct ibv_sge piece = flawed(p.b, flaw);

            OK(rig_send(p.b, (struct work){one_sided[i], .id = 1, .list = &piece, .count = 1}));
            SENT(p.b, 1, LOC_PROT_ERR);
            STATE(p.b, ERR);
            ZERO(p.b->data, 200);
        }
    }
}

TEST(a_source_needs_no_access_flag)
{
    struct pair p = PAIR();

    POST(p.a, RDMA_WRITE, .id = 1, .mr = rig_mr(rig.pd, p.a->data, 100, 0), .length = 100);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, p.a->data, 100);
}

TEST(a_region_deregistered_under_a_posted_receive_is_not_written)
{
    struct pair p = PAIR();

    RECEIVE(p.b, .id = 1, .length = 100);
    rig_release(p.b->mr);
    POST(p.a, SEND, .id = 2, .length = 100);
    RECEIVED(p.b, 1, LOC_PROT_ERR);
    REFUSED_BY_PEER(p.a, SEND, 2, REM_OP_ERR);
    ZERO(p.b->data, 100);
}

TEST(rnr_retries_run_out, RETRIES)
{
    for (uint8_t retries = 0; retries <= 6; retries += 6) {
        struct pair p = PAIR(.rnr_retries = retries);

        POST(p.a, SEND, .id = 1, .length = 8);
        POST(p.a, SEND, .id = 2, .length = 8);
        SENT(p.a, 1, RNR_RETRY_EXC_ERR);
        SENT(p.a, 2, WR_FLUSH_ERR);
        STATE(p.a, ERR);
        EQUAL(rig_state(p.b), IBV_QPS_RTS);
    }
}

static void expect_no_answer(struct end *end)
{
    POST(end, RDMA_WRITE, .id = 1, .length = 8, .unsignalled = true);
    POST(end, RDMA_READ, .id = 2, .length = 8);
    SENT(end, 1, RETRY_EXC_ERR);
    SENT(end, 2, WR_FLUSH_ERR);
    STATE(end, ERR);
}

#define IMPATIENT .timeout = 10, .retries = 2

TEST(retries_run_out_when_the_peer_is_destroyed, RETRIES)
{
    struct pair p = PAIR(IMPATIENT);

    rig_release(p.b->qp);
    expect_no_answer(p.a);
}

TEST(retries_run_out_when_the_peer_is_in_error, RETRIES)
{
    struct pair p = PAIR(IMPATIENT);

    OK(rig_move(p.b, IBV_QPS_ERR));
    expect_no_answer(p.a);
    ZERO(p.b->data, 8);
}

TEST(retries_run_out_when_the_psns_disagree, RETRIES)
{
    struct end *a = rig_end(SETUP(IMPATIENT)), *b = rig_end(SETUP());

    rig_fill(a->data, 8, 1);
    rig_connect(b, rig_card(a));
    a->setup.psn += 1000;
    rig_connect(a, rig_card(b));
    expect_no_answer(a);
    ZERO(b->data, 8);
}

TEST(a_timeout_of_zero_waits_for_ever, RETRIES)
{
    struct pair p = PAIR(.timeout = 0, .retries = 0), witness = PAIR(IMPATIENT);

    OK(rig_move(p.b, IBV_QPS_ERR));
    POST(p.a, RDMA_WRITE, .id = 1, .length = 8);
    /* Meanwhile a QP with a timeout uses up all its retries. */
    OK(rig_move(witness.b, IBV_QPS_ERR));
    expect_no_answer(witness.a);
    EMPTY(p.a->send_cq);
}

TEST(a_failure_leaves_other_qps_of_the_same_cq_alone)
{
    struct ibv_cq *cq = rig_cq(64, NULL);
    struct pair bad = rig_pair(SETUP(.send_cq = cq), SETUP());
    struct pair good = rig_pair(SETUP(.send_cq = cq), SETUP());

    ACCESS_ERROR(bad, RDMA_READ, .length = 8, .rkey = WRONG(bad.b->mr->rkey));
    rig_exchange(good.a, good.b, 5000);
}

TEST(a_write_with_immediate_data_and_a_wrong_key_fails_its_receive, RETRIES)
{
    struct pair p = PAIR();

    RECEIVE(p.b, .id = 1);
    RECEIVE(p.b, .id = 2);
    POST(p.a, RDMA_WRITE_WITH_IMM, .id = 3, .length = 8, .rkey = p.b->mr->rkey ^ 0x5500);
    SENT(p.a, 3, REM_ACCESS_ERR);
    RECEIVED(p.b, 1, LOC_ACCESS_ERR);
    RECEIVED(p.b, 2, WR_FLUSH_ERR);
    ZERO(p.b->data, 8);
}

/* RFC 7306: the immediate data is a message of its own, which follows the Write. */
TEST(a_write_with_immediate_data_and_a_wrong_key_takes_no_receive, TERMINATES)
{
    struct pair p = PAIR();

    ACCESS_ERROR(p, RDMA_WRITE_WITH_IMM, .length = 8, .rkey = WRONG(p.b->mr->rkey));
    ZERO(p.b->data, 8);
}
