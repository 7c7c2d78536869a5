/* The ibv_wr_* interface, extended CQs, Atomic Write, and parent domains. */
#include <unistd.h>

#include "suite.h"

#define SENDS (IBV_QP_EX_WITH_SEND | (suite_has(SEND_WITH_IMM) ? IBV_QP_EX_WITH_SEND_WITH_IMM : 0))
#define WRITES (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)
#define RC_OPS                                                                       \
    (SENDS | WRITES | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | \
     IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)

static struct ibv_qp_ex *next(struct end *end, uint64_t id)
{
    end->ex->wr_id = id;
    end->ex->wr_flags = IBV_SEND_SIGNALED;
    return end->ex;
}

static void set_piece(struct end *end, size_t offset, uint32_t length)
{
    ibv_wr_set_sge(end->ex, end->mr->lkey, (uintptr_t)end->data + offset, length);
}

static void add_write(struct end *end, uint64_t id, size_t offset, uint32_t length)
{
    ibv_wr_rdma_write(next(end, id), end->peer.rkey, end->peer.address + offset);
    set_piece(end, offset, length);
}

TEST(one_batch_carries_every_operation)
{
    struct pair p = PAIR(.send_ops = RC_OPS);
    struct card peer = p.a->peer;
    const enum ibv_wc_opcode opcodes[] = {IBV_WC_SEND,       IBV_WC_SEND,      IBV_WC_RDMA_WRITE,
                                          IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_FETCH_ADD,
                                          IBV_WC_COMP_SWAP};

    for (uint64_t id = 0; id < 3; id++)
        RECEIVE(p.b, .id = id, .local = 5000 * id, .length = 5000);
    ibv_wr_start(p.a->ex);
    ibv_wr_send(next(p.a, 0));
    set_piece(p.a, 0, 5000);
    if (suite_has(SEND_WITH_IMM))
        ibv_wr_send_imm(next(p.a, 1), htonl(11));
    else
        ibv_wr_send(next(p.a, 1));
    set_piece(p.a, 5000, 5000);
    add_write(p.a, 2, 10000, 5000);
    ibv_wr_rdma_write_imm(next(p.a, 3), peer.rkey, peer.address + 15000, htonl(22));
    set_piece(p.a, 15000, 5000);
    ibv_wr_rdma_read(next(p.a, 4), peer.rkey, peer.address);
    set_piece(p.a, 20000, 20000);
    ibv_wr_atomic_fetch_add(next(p.a, 5), peer.rkey, peer.address + 50000, 7);
    set_piece(p.a, 50000, 8);
    ibv_wr_atomic_cmp_swp(next(p.a, 6), peer.rkey, peer.address + 50000, 7, 9);
    set_piece(p.a, 50008, 8);
    OK(ibv_wr_complete(p.a->ex));
    for (uint64_t id = 0; id < UTIL_COUNT(opcodes); id++)
        EQUAL(SENT(p.a, id, SUCCESS).opcode, opcodes[id]);
    RECEIVED(p.b, 0, SUCCESS);

    struct ibv_wc second = RECEIVED(p.b, 1, SUCCESS);

    if (suite_has(SEND_WITH_IMM))
        EQUAL(ntohl(second.imm_data), 11);
    EQUAL(ntohl(RECEIVED(p.b, 2, SUCCESS).imm_data), 22);
    SAME(p.b->data, p.a->data, 20000);
    SAME(p.a->data + 20000, p.a->data, 20000);
    SAME(p.a->data + 50000, ((uint64_t[]){0, 7}), 16);
    EQUAL(*(uint64_t *)(p.b->data + 50000), 9);
}

static void write_to_start(struct end *end, size_t offset)
{
    ibv_wr_start(end->ex);
    ibv_wr_rdma_write(next(end, offset), end->peer.rkey, end->peer.address + offset);
}

TEST(data_can_be_a_list_or_inline)
{
    struct pair p = PAIR(.send_ops = RC_OPS);
    struct ibv_sge list[] = {rig_piece(p.a->mr, 0, 3), rig_piece(p.a->mr, 3, 7)};

    write_to_start(p.a, 0);
    ibv_wr_set_sge_list(p.a->ex, 2, list);
    OK(ibv_wr_complete(p.a->ex));
    write_to_start(p.a, 10);
    ibv_wr_set_inline_data(p.a->ex, p.a->data + 10, 10);
    OK(ibv_wr_complete(p.a->ex));
    SENT(p.a, 0, SUCCESS);
    SENT(p.a, 10, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, p.a->data, 20);
}

TEST(inline_data_can_be_a_list)
{
    struct pair p = PAIR(.send_ops = RC_OPS);
    char first[] = "seen by ", second[] = "the peer";

    write_to_start(p.a, 0);
    ibv_wr_set_inline_data_list(p.a->ex, 2, (struct ibv_data_buf[]){{first, 8}, {second, 8}});
    rig_fill(first, 8, 1);
    OK(ibv_wr_complete(p.a->ex));
    SENT(p.a, 0, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, "seen by the peer", 16);
}

TEST(an_aborted_batch_does_nothing)
{
    struct pair p = PAIR(.send_ops = RC_OPS);

    ibv_wr_start(p.a->ex);
    add_write(p.a, 1, 1000, 100);
    add_write(p.a, 2, 1100, 100);
    ibv_wr_abort(p.a->ex);
    rig_exchange(p.a, p.b, 100);
    ZERO(p.b->data + 1000, 200);
}

TEST(a_batch_with_a_bad_request_does_nothing)
{
    struct pair p = PAIR(.send_ops = RC_OPS);

    ibv_wr_start(p.a->ex);
    add_write(p.a, 1, 1000, 100);
    ibv_wr_send(next(p.a, 2));
    ibv_wr_set_inline_data(p.a->ex, p.a->data, p.a->cap.max_inline_data + 1);
    CHECK(ibv_wr_complete(p.a->ex));
    rig_exchange(p.a, p.b, 100);
    ZERO(p.b->data + 1000, 100);
}

TEST(a_batch_longer_than_the_queue_does_nothing)
{
    struct pair p = PAIR(.send_ops = RC_OPS, .depth = 4);

    ibv_wr_start(p.a->ex);
    for (uint64_t id = 0; id <= p.a->cap.max_send_wr; id++)
        add_write(p.a, id, 1000, 100);
    CHECK(ibv_wr_complete(p.a->ex));
    rig_exchange(p.a, p.b, 100);
    ZERO(p.b->data + 1000, 100);
}

TEST(a_datagram_takes_its_address_from_a_setter, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD, .send_ops = SENDS);

    RECEIVE(p.b, .id = 1, .length = 200);
    ibv_wr_start(p.a->ex);
    ibv_wr_send(next(p.a, 2));
    ibv_wr_set_ud_addr(p.a->ex, p.a->ah, p.a->peer.qp, RIG_QKEY);
    set_piece(p.a, 0, 100);
    OK(ibv_wr_complete(p.a->ex));
    RECEIVED(p.b, 1, SUCCESS);
    SAME(p.b->data + RIG_GRH, p.a->data, 100);
}

TEST(operations_that_the_qp_cannot_have_are_refused_at_creation)
{
    struct ibv_cq *cq = rig_cq(1, NULL);
    struct ibv_qp_init_attr_ex init = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {1, 1, 1, 1},
                                       .qp_type = IBV_QPT_UD,
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = rig.pd,
                                       .send_ops_flags = IBV_QP_EX_WITH_RDMA_READ};

    REFUSED(ibv_create_qp_ex(rig.context, &init), EOPNOTSUPP);
    init.qp_type = IBV_QPT_RC;
    init.send_ops_flags =
        suite_has(SEND_WITH_IMM) ? IBV_QP_EX_WITH_TSO : IBV_QP_EX_WITH_SEND_WITH_IMM;
    REFUSED(ibv_create_qp_ex(rig.context, &init), EOPNOTSUPP);
    CHECK(!ibv_qp_to_qp_ex(rig_end(SETUP())->qp));
}

static void atomic_write(struct end *end, uint64_t id, size_t offset)
{
    ibv_wr_start(end->ex);
    ibv_wr_atomic_write(next(end, id), end->peer.rkey, end->peer.address + offset, end->data);
    OK(ibv_wr_complete(end->ex));
}

TEST(an_atomic_write_places_eight_aligned_bytes, ATOMIC_WRITE)
{
    struct pair p = PAIR(.send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE);

    atomic_write(p.a, 1, 16);
    EQUAL(SENT(p.a, 1, SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
    SAME(p.b->data + 16, p.a->data, 8);
    atomic_write(p.a, 2, 28);
    SENT(p.a, 2, REM_INV_REQ_ERR);
    ZERO(p.b->data + 24, 16);
}

static struct ibv_cq_ex *extended_cq(uint64_t fields)
{
    struct ibv_cq_init_attr_ex init = {.cqe = 16, .wc_flags = fields};

    return KEEP(ibv_create_cq_ex(rig.context, &init), ibv_destroy_cq);
}

static void start_poll(struct ibv_cq_ex *cq)
{
    uint64_t deadline = util_now() + RIG_PATIENCE;
    int error;

    while ((error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) == ENOENT &&
           util_now() < deadline)
        usleep(100);
    OK(error);
}

TEST(an_extended_cq_gives_each_field, UNRELIABLE)
{
    struct ibv_cq_ex *cq = extended_cq(IBV_WC_STANDARD_FLAGS);
    struct pair p = rig_pair(SETUP(.type = IBV_QPT_UD),
                             SETUP(.type = IBV_QPT_UD, .recv_cq = ibv_cq_ex_to_cq(cq)));

    EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), ENOENT);
    RECEIVE(p.b, .id = 1, .length = 200);
    POST(p.a, SEND_WITH_IMM, .length = 100, .imm = 33);
    start_poll(cq);

    uint64_t got[] = {cq->wr_id,
                      cq->status,
                      ibv_wc_read_opcode(cq),
                      ibv_wc_read_byte_len(cq),
                      ntohl(ibv_wc_read_imm_data(cq)),
                      ibv_wc_read_qp_num(cq),
                      ibv_wc_read_src_qp(cq),
                      ibv_wc_read_wc_flags(cq) & (IBV_WC_GRH | IBV_WC_WITH_IMM)};
    uint64_t wanted[] = {1,  IBV_WC_SUCCESS,  IBV_WC_RECV,     RIG_GRH + 100,
                         33, p.b->qp->qp_num, p.a->qp->qp_num, IBV_WC_GRH | IBV_WC_WITH_IMM};

    ibv_end_poll(cq);
    for (size_t i = 0; i < UTIL_COUNT(got); i++)
        EQUAL(got[i], wanted[i]);
}

TEST(a_poll_takes_only_the_completions_that_it_visited)
{
    struct ibv_cq_ex *cq = extended_cq(IBV_WC_STANDARD_FLAGS);
    struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = ibv_cq_ex_to_cq(cq)));

    for (uint64_t id = 0; id < 4; id++) {
        RECEIVE(p.b, .id = id);
        POST(p.a, SEND, .id = id);
        SENT(p.a, id, SUCCESS);
    }
    PLACED(p.a);
    start_poll(cq);
    OK(ibv_next_poll(cq));
    EQUAL(cq->wr_id, 1);
    /* Programs post from within a poll. */
    RECEIVE(p.b, .id = 4);
    ibv_end_poll(cq);
    RECEIVED(p.b, 2, SUCCESS);
    start_poll(cq);
    EQUAL(cq->wr_id, 3);
    EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

static uint64_t device_clock(void)
{
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};

    OK(ibv_query_rt_values_ex(rig.context, &values));
    return values.raw_clock.tv_sec * UTIL_SECOND + values.raw_clock.tv_nsec;
}

TEST(timestamps_lie_between_the_post_and_the_poll)
{
    struct ibv_cq_ex *cq = extended_cq(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                       IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
    struct pair p = rig_pair(SETUP(.send_cq = ibv_cq_ex_to_cq(cq)), SETUP());
    struct ibv_device_attr_ex attr;
    uint64_t before = device_clock(), wall_before = util_clock(CLOCK_REALTIME);

    OK(ibv_query_device_ex(rig.context, NULL, &attr));
    CHECK(attr.completion_timestamp_mask && attr.hca_core_clock);
    POST(p.a, RDMA_WRITE, .length = 8);
    start_poll(cq);

    uint64_t stamp = ibv_wc_read_completion_ts(cq), wall = ibv_wc_read_completion_wallclock_ns(cq);

    ibv_end_poll(cq);
    CHECK(before <= stamp && stamp <= device_clock());
    /* A device derives the wall clock from its own, so the two may differ a little. */
    CHECK(wall_before - UTIL_SECOND <= wall && wall <= util_clock(CLOCK_REALTIME) + UTIL_SECOND);
}

TEST(a_parent_domain_shares_its_pds_regions)
{
    struct ibv_pd *pd = rig_pd();
    struct ibv_td *td =
        KEEP(ibv_alloc_td(rig.context, &(struct ibv_td_init_attr){0}), ibv_dealloc_td);
    struct ibv_parent_domain_init_attr init = {.pd = pd, .td = td};
    struct ibv_pd *parent = KEEP(ibv_alloc_parent_domain(rig.context, &init), ibv_dealloc_pd);

    EQUAL(ibv_dealloc_td(td), EBUSY);
    EQUAL(ibv_dealloc_pd(pd), EBUSY);

    struct pair p = rig_pair(SETUP(.pd = parent), SETUP());

    POST(p.a, RDMA_WRITE, .id = 1, .mr = rig_mr(pd, p.a->data, 100, 0), .length = 100);
    SENT(p.a, 1, SUCCESS);
    rig_exchange(p.a, p.b, 100);
}
