/* Memory windows, and invalidation. */
#include "suite.h"

#define START 1000
#define LENGTH 6000

static struct ibv_mw *window(enum ibv_mw_type type)
{
    return KEEP(ibv_alloc_mw(rig.pd, type), ibv_dealloc_mw);
}

static struct ibv_mw_bind_info range(struct end *end, unsigned access)
{
    return (struct ibv_mw_bind_info){end->mr, (uintptr_t)end->data + START, LENGTH, access};
}

/* Binds through `end`, and returns the completion's status. mw->rkey is then the new key. */
static enum ibv_wc_status try_bind(struct end *end, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
    struct ibv_mw_bind bind = {.wr_id = 700, .send_flags = IBV_SEND_SIGNALED, .bind_info = info};
    struct ibv_send_wr wr = {.wr_id = 700,
                             .opcode = IBV_WR_BIND_MW,
                             .send_flags = IBV_SEND_SIGNALED,
                             .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}};

    /* A device may see the fault already in the post. */
    if (mw->type == IBV_MW_TYPE_1 ? ibv_bind_mw(end->qp, mw, &bind)
                                  : ibv_post_send(end->qp, &wr, &(struct ibv_send_wr *){0}))
        return IBV_WC_MW_BIND_ERR;

    struct ibv_wc wc = rig_next(end->send_cq);

    EQUAL(wc.wr_id, 700);
    if (wc.status == IBV_WC_SUCCESS) {
        EQUAL(wc.opcode, IBV_WC_BIND_MW);
        if (mw->type == IBV_MW_TYPE_2)
            mw->rkey = wr.bind_mw.rkey;
    }
    return wc.status;
}

static struct ibv_mw *bound(struct end *end, enum ibv_mw_type type, unsigned access)
{
    struct ibv_mw *mw = window(type);

    EQUAL(try_bind(end, mw, range(end, access)), IBV_WC_SUCCESS);
    return mw;
}

static void write_through(struct pair p, uint32_t rkey)
{
    memset(p.b->data + START, 0, LENGTH);
    POST(p.a, RDMA_WRITE, .id = 1, .remote = START, .length = LENGTH, .rkey = rkey);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data + START, p.a->data, LENGTH);
}

TEST(a_window_opens_its_range_and_no_more)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        struct pair p = PAIR();
        uint32_t rkey = bound(p.b, type, IBV_ACCESS_REMOTE_WRITE)->rkey;

        write_through(p, rkey);
        ACCESS_ERROR(p, RDMA_WRITE, .remote = START + LENGTH - 7, .length = 8, .rkey = rkey);
        ZERO(p.b->data + START + LENGTH, 100);
    }
}

TEST(a_window_has_its_own_rights)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        struct pair p = PAIR();

        p.b->mr = rig_mr(rig.pd, p.b->data, 10000, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);

        uint32_t rkey = bound(p.b, type, IBV_ACCESS_REMOTE_WRITE)->rkey;

        write_through(p, rkey);
        ACCESS_ERROR(p, RDMA_READ, .remote = START, .length = 8, .rkey = rkey);
    }
}

TEST(an_unbound_window_opens_nothing)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        ACCESS_ERROR(PAIR(), RDMA_WRITE, .length = 8, .rkey = window(type)->rkey);
    }
}

TEST(a_freed_window_opens_nothing)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        struct pair p = PAIR();
        struct ibv_mw *mw = bound(p.b, type, RIG_REMOTE);
        uint32_t rkey = mw->rkey;

        rig_release(mw);
        ACCESS_ERROR(p, RDMA_WRITE, .remote = START, .length = 8, .rkey = rkey);
    }
}

TEST(a_window_key_is_no_local_key)
{
    struct pair p = PAIR();
    struct ibv_sge piece = rig_piece(p.a->mr, START, 8);

    piece.lkey = bound(p.a, IBV_MW_TYPE_2, RIG_REMOTE)->rkey;
    POST(p.a, RDMA_WRITE, .id = 1, .list = &piece, .count = 1);
    SENT(p.a, 1, LOC_PROT_ERR);
}

TEST(a_region_under_a_window_is_not_deregistered)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = bound(p.b, IBV_MW_TYPE_1, RIG_REMOTE);

    EQUAL(ibv_dereg_mr(p.b->mr), EBUSY);
    write_through(p, mw->rkey);
}

static void expect_bind_error(enum ibv_mw_type type, unsigned access, size_t length)
{
    struct end *b = PAIR().b;

    b->mr = rig_mr(rig.pd, b->data, length, access);
    EQUAL(try_bind(b, window(type), range(b, IBV_ACCESS_REMOTE_WRITE)), IBV_WC_MW_BIND_ERR);
}

TEST(a_bind_needs_the_regions_leave_and_must_fit_it)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        expect_bind_error(type, RIG_ACCESS, 10000);
        expect_bind_error(type, IBV_ACCESS_MW_BIND, 10000);
        expect_bind_error(type, RIG_ACCESS | IBV_ACCESS_MW_BIND, START + LENGTH - 1);
    }
}

TEST(a_bind_needs_one_pd_for_window_region_and_qp)
{
    struct end *b = PAIR().b;
    struct ibv_pd *pd = rig_pd();
    struct ibv_mw *mw = KEEP(ibv_alloc_mw(pd, IBV_MW_TYPE_2), ibv_dealloc_mw);

    EQUAL(try_bind(b, mw, range(b, RIG_REMOTE)), IBV_WC_MW_BIND_ERR);
}

TEST(binding_type_1_again_ends_the_old_key)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = bound(p.b, IBV_MW_TYPE_1, RIG_REMOTE);
    uint32_t old = mw->rkey;

    EQUAL(try_bind(p.b, mw, range(p.b, RIG_REMOTE)), IBV_WC_SUCCESS);
    write_through(p, mw->rkey);
    ACCESS_ERROR(p, RDMA_WRITE, .remote = START, .length = 8, .rkey = old);
}

TEST(an_empty_bind_unbinds_type_1)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = bound(p.b, IBV_MW_TYPE_1, RIG_REMOTE);

    EQUAL(try_bind(p.b, mw, (struct ibv_mw_bind_info){p.b->mr}), IBV_WC_SUCCESS);
    rig_release(p.b->mr);
    ACCESS_ERROR(p, RDMA_WRITE, .remote = START, .length = 8, .rkey = mw->rkey);
}

TEST(type_1_serves_the_whole_pd_and_type_2_one_qp)
{
    struct pair p = PAIR(), other = PAIR();

    other.a->peer.address = p.a->peer.address;
    POST(other.a, RDMA_WRITE, .id = 1, .remote = START, .length = 8,
         .rkey = bound(p.b, IBV_MW_TYPE_1, RIG_REMOTE)->rkey);
    SENT(other.a, 1, SUCCESS);
    PLACED(other.a);
    ACCESS_ERROR(other, RDMA_WRITE, .remote = START, .length = 8,
                 .rkey = bound(p.b, IBV_MW_TYPE_2, RIG_REMOTE)->rkey);
}

TEST(type_2_is_not_bound_twice)
{
    struct end *b = PAIR().b;
    struct ibv_mw *mw = bound(b, IBV_MW_TYPE_2, RIG_REMOTE);

    EQUAL(try_bind(b, mw, range(b, RIG_REMOTE)), IBV_WC_MW_BIND_ERR);
    STATE(b, ERR);
}

TEST(type_2_can_count_from_zero)
{
    struct pair p = PAIR();
    uint32_t rkey = bound(p.b, IBV_MW_TYPE_2, RIG_REMOTE | IBV_ACCESS_ZERO_BASED)->rkey;

    POST(p.a, RDMA_WRITE, .id = 1, .address = 16, .length = 100, .rkey = rkey);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data + START + 16, p.a->data, 100);
}

TEST(local_invalidation_ends_the_key_and_frees_the_window)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = bound(p.b, IBV_MW_TYPE_2, RIG_REMOTE);
    uint32_t old = mw->rkey;

    POST(p.b, LOCAL_INV, .id = 1, .invalidate = old);
    EQUAL(SENT(p.b, 1, SUCCESS).opcode, IBV_WC_LOCAL_INV);
    EQUAL(try_bind(p.b, mw, range(p.b, RIG_REMOTE)), IBV_WC_SUCCESS);
    write_through(p, mw->rkey);
    POST(p.b, LOCAL_INV, .id = 2, .invalidate = mw->rkey);
    SENT(p.b, 2, SUCCESS);
    ACCESS_ERROR(p, RDMA_WRITE, .remote = START, .length = 8, .rkey = mw->rkey);
}

TEST(a_send_invalidates_the_key_and_says_so)
{
    struct pair p = PAIR();
    uint32_t rkey = bound(p.b, IBV_MW_TYPE_2, RIG_REMOTE)->rkey;

    write_through(p, rkey);
    RECEIVE(p.b, .id = 2, .local = 20000, .length = 9000);
    POST(p.a, SEND_WITH_INV, .id = 3, .length = 9000, .invalidate = rkey);
    EQUAL(SENT(p.a, 3, SUCCESS).opcode, IBV_WC_SEND);

    struct ibv_wc wc = RECEIVED(p.b, 2, SUCCESS);

    EQUAL(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
    EQUAL(wc.invalidated_rkey, rkey);
    SAME(p.b->data + 20000, p.a->data, 9000);
    ACCESS_ERROR(p, RDMA_WRITE, .remote = START, .length = 8, .rkey = rkey);
}

TEST(type_1_is_not_invalidated)
{
    struct end *b = PAIR().b;

    POST(b, LOCAL_INV, .invalidate = bound(b, IBV_MW_TYPE_1, RIG_REMOTE)->rkey);
    CHECK(rig_next(b->send_cq).status != IBV_WC_SUCCESS);
    STATE(b, ERR);
}

TEST(a_peer_cannot_invalidate_an_ordinary_region)
{
    struct pair p = PAIR(), other = PAIR();

    RECEIVE(p.b, .length = 8);
    POST(p.a, SEND_WITH_INV, .length = 8, .invalidate = other.b->mr->rkey);
    CHECK(rig_next(p.b->recv_cq).status != IBV_WC_SUCCESS);
    STATE(p.b, ERR);
    write_through(other, other.b->mr->rkey);
}

TEST(local_requests_complete_in_their_turn)
{
    struct pair p =
        PAIR(.send_ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV);
    struct ibv_mw *mw = window(IBV_MW_TYPE_2);
    struct ibv_mw_bind_info info = range(p.a, RIG_REMOTE);
    struct ibv_qp_ex *qp = p.a->ex;

    /* The Send waits for its receive, or on iWARP the Read for its answer. */
    OK(rig_send(p.a, (struct work){suite_has(RETRIES) ? IBV_WR_SEND : IBV_WR_RDMA_READ, .id = 1,
                                   .length = 8}));
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    qp->wr_id = 2;
    ibv_wr_bind_mw(qp, mw, ibv_inc_rkey(mw->rkey), &info);
    qp->wr_id = 3;
    ibv_wr_local_inv(qp, ibv_inc_rkey(mw->rkey));
    OK(ibv_wr_complete(qp));
    if (suite_has(RETRIES)) {
        rig_settle();
        EMPTY(p.a->send_cq);
        RECEIVE(p.b, .length = 8);
    }
    for (uint64_t id = 1; id <= 3; id++)
        SENT(p.a, id, SUCCESS);
}
