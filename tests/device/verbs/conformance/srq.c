/* Shared receive queues. */
#include "suite.h"

static struct pair on_srq(struct ibv_srq *srq, enum ibv_qp_type type)
{
    return rig_pair(SETUP(.type = type), SETUP(.type = type, .srq = srq));
}

static struct ibv_srq_attr query(struct ibv_srq *srq)
{
    struct ibv_srq_attr attr;

    OK(ibv_query_srq(srq, &attr));
    return attr;
}

static void consume(struct pair p, uint64_t first, uint64_t last)
{
    for (uint64_t id = first; id < last; id++) {
        POST(p.a, SEND, .id = id, .length = 8);
        SENT(p.a, id, SUCCESS);
        EQUAL(RECEIVED(p.b, id, SUCCESS).qp_num, p.b->qp->qp_num);
    }
}

static void supply(struct pair p, uint64_t first, uint64_t last)
{
    for (uint64_t id = first; id < last; id++)
        RECEIVE(p.b, .id = id, .length = 100);
}

TEST(qps_take_receives_in_turn_and_complete_on_their_own_cqs)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 8);
    struct pair rc = on_srq(srq, IBV_QPT_RC), other = on_srq(srq, LAST_QP_TYPE);

    supply(rc, 0, 6);
    consume(rc, 0, 2);
    consume(other, 2, 4);
    consume(rc, 4, 6);
}

TEST(long_messages_of_several_qps_do_not_mix)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 8);
    uint32_t size = 300000;
    struct ibv_mr *mr = rig_mr(rig.pd, rig_pages(4 * size), 4 * size, IBV_ACCESS_LOCAL_WRITE);
    struct pair pairs[4];

    for (size_t i = 0; i < 4; i++) {
        pairs[i] = rig_pair(SETUP(.size = size), SETUP(.srq = srq));
        RECEIVE(pairs[i].b, .id = i, .mr = mr, .local = i * size, .length = size);
    }
    for (size_t i = 0; i < 4; i++)
        POST(pairs[i].a, SEND, .length = size);
    for (size_t i = 0; i < 4; i++) {
        struct ibv_wc wc = rig_next(pairs[i].b->recv_cq);

        EQUAL(wc.status, IBV_WC_SUCCESS);
        SAME((uint8_t *)mr->addr + wc.wr_id * size, pairs[i].a->data, size);
    }
}

TEST(a_qp_on_an_srq_has_no_receive_queue_of_its_own)
{
    struct pair p = on_srq(rig_srq(rig.pd, 8), IBV_QPT_RC);

    EQUAL(ibv_post_recv(p.b->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}), EINVAL);
}

TEST(receives_are_checked_against_the_srqs_pd)
{
    struct ibv_pd *pd = rig_pd();
    struct pair p = on_srq(rig_srq(pd, 8), IBV_QPT_RC);

    RECEIVE(p.b, .id = 1, .mr = rig_mr(pd, p.b->data, 100, IBV_ACCESS_LOCAL_WRITE), .length = 100);
    consume(p, 1, 2);
    supply(p, 2, 3);
    POST(p.a, SEND, .length = 8);
    RECEIVED(p.b, 2, LOC_PROT_ERR);
}

TEST(an_empty_srq_is_waited_for, RETRIES)
{
    struct pair p = on_srq(rig_srq(rig.pd, 8), IBV_QPT_RC);

    POST(p.a, SEND, .id = 1, .length = 8);
    rig_settle();
    EMPTY(p.a->send_cq);
    supply(p, 0, 1);
    SENT(p.a, 1, SUCCESS);
}

TEST(an_srq_keeps_to_its_limits)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 5);
    struct pair p = on_srq(srq, IBV_QPT_RC);
    struct ibv_srq_init_attr deep = {.attr = {rig.device.max_srq_wr + 1, 1}};
    struct ibv_srq_init_attr wide = {.attr = {1, rig.device.max_srq_sge + 1}};

    CHECK(query(srq).max_wr >= 5);
    supply(p, 0, query(srq).max_wr);
    EQUAL(TRY_RECEIVE(p.b, .length = 8), ENOMEM);
    REFUSED(ibv_create_srq(rig.pd, &deep), EINVAL);
    REFUSED(ibv_create_srq(rig.pd, &wide), EINVAL);
    EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 1000}, IBV_SRQ_LIMIT), EINVAL);
}

TEST(the_limit_event_comes_once_when_fewer_receives_are_left)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 16);
    struct pair p = on_srq(srq, IBV_QPT_RC);

    supply(p, 0, 10);
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT));
    EQUAL(query(srq).srq_limit, 4);
    consume(p, 0, 6);
    NO_EVENT(SRQ_LIMIT_REACHED, srq);
    consume(p, 6, 7);
    EVENT(SRQ_LIMIT_REACHED, srq);
    EQUAL(query(srq).srq_limit, 0);
    consume(p, 7, 10);
    NO_EVENT(SRQ_LIMIT_REACHED, srq);
}

TEST(a_qp_in_error_leaves_the_shared_receives_to_others)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 8);
    struct pair failed = on_srq(srq, IBV_QPT_RC), other = on_srq(srq, IBV_QPT_RC);

    supply(other, 0, 3);
    OK(rig_move(failed.b, IBV_QPS_ERR));
    consume(other, 0, 3);
    EMPTY(failed.b->recv_cq);
}

TEST(a_qp_in_error_reports_its_last_wqe)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 8);
    struct pair moved = on_srq(srq, IBV_QPT_RC), failed = on_srq(srq, IBV_QPT_RC);

    OK(rig_move(moved.b, IBV_QPS_ERR));
    EVENT(QP_LAST_WQE_REACHED, moved.b->qp);
    supply(failed, 0, 1);
    POST(failed.a, SEND, .length = 101);
    RECEIVED(failed.b, 0, LOC_LEN_ERR);
    EVENT(QP_LAST_WQE_REACHED, failed.b->qp);
    NO_EVENT(QP_LAST_WQE_REACHED, failed.a->qp);
}

TEST(resizing_keeps_the_receives_in_order)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 7);
    struct pair p = on_srq(srq, IBV_QPT_RC);

    CHECK(rig.device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE);
    supply(p, 0, 5);
    consume(p, 0, 5);
    supply(p, 5, 11);
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 60}, IBV_SRQ_MAX_WR));
    CHECK(query(srq).max_wr >= 60);
    supply(p, 11, 60);
    consume(p, 5, 60);
}

TEST(an_srq_does_not_shrink_below_its_contents)
{
    struct ibv_srq *srq = rig_srq(rig.pd, 32);
    struct pair p = on_srq(srq, IBV_QPT_RC);

    supply(p, 0, 20);
    EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 2}, IBV_SRQ_MAX_WR), EINVAL);
    consume(p, 0, 20);
}
