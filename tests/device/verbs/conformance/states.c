/* The QP state machine, and what each state does with work. */
#include "suite.h"

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

/* A QP whose peer is itself, or on iWARP another. */
static struct end *end_in(enum ibv_qp_type type, enum ibv_qp_state state)
{
    struct end *end = rig_end(SETUP(.type = type));

    end->peer = rig_card(end);
    if (type == IBV_QPT_UD)
        end->ah = rig_ah(rig.gid);
    if (rig.iwarp && state == IBV_QPS_RTS)
        rig_join(end, rig_end(SETUP()));
    else
        rig_raise(end, state);
    return end;
}

TEST(each_required_attribute_is_required, QP_ATTRIBUTES)
{
    for (size_t i = 0; i < UTIL_COUNT(types); i++) {
        struct end *end = end_in(types[i], IBV_QPS_RESET);

        for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
            struct ibv_qp_attr attr;
            int mask = rig_transition(end, state, &attr);

            for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
                if (mask & bit)
                    EQUAL(ibv_modify_qp(end->qp, &attr, mask & ~bit), EINVAL);
            EQUAL(rig_state(end), state - 1);
            OK(ibv_modify_qp(end->qp, &attr, mask));
            EQUAL(end->qp->state, state);
        }
    }
}

static void refuse_extra(enum ibv_qp_type type, enum ibv_qp_state state, int extra)
{
    struct end *end = end_in(type, state - 1);
    struct ibv_qp_attr attr;
    int mask = rig_transition(end, state, &attr);

    EQUAL(ibv_modify_qp(end->qp, &attr, mask | extra), EINVAL);
    EQUAL(rig_state(end), state - 1);
}

TEST(an_attribute_of_another_type_or_step_is_refused, QP_ATTRIBUTES)
{
    refuse_extra(IBV_QPT_RC, IBV_QPS_INIT, IBV_QP_QKEY);
    refuse_extra(IBV_QPT_RC, IBV_QPS_RTR, IBV_QP_SQ_PSN);
    refuse_extra(IBV_QPT_RC, IBV_QPS_RTS, IBV_QP_DEST_QPN);
    refuse_extra(IBV_QPT_UC, IBV_QPS_RTS, IBV_QP_RETRY_CNT);
    refuse_extra(IBV_QPT_UD, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS);
    refuse_extra(IBV_QPT_UD, IBV_QPS_RTR, IBV_QP_AV);
}

#define REFUSE_VALUE(state, field, value)                          \
    do {                                                           \
        struct end *end = end_in(IBV_QPT_RC, IBV_QPS_##state - 1); \
        struct ibv_qp_attr attr;                                   \
        int mask = rig_transition(end, IBV_QPS_##state, &attr);    \
                                                                   \
        attr.field = (value);                                      \
        EQUAL(ibv_modify_qp(end->qp, &attr, mask), EINVAL);        \
        EQUAL(rig_state(end), IBV_QPS_##state - 1);                \
    } while (0)

TEST(a_value_out_of_range_is_refused, QP_ATTRIBUTES)
{
    REFUSE_VALUE(INIT, port_num, 2);
    REFUSE_VALUE(RTR, path_mtu, IBV_MTU_4096 + 1);
    REFUSE_VALUE(RTR, ah_attr.is_global, 0);
    REFUSE_VALUE(RTS, timeout, 32);
    REFUSE_VALUE(RTS, max_rd_atomic, rig.device.max_qp_init_rd_atom + 1);
}

TEST(a_partition_index_out_of_range_is_refused, QP_ATTRIBUTES)
{
    REFUSE_VALUE(INIT, pkey_index, rig.port.pkey_tbl_len);
}

TEST(no_step_can_be_left_out_or_taken_back, QP_ATTRIBUTES)
{
    for (enum ibv_qp_state from = IBV_QPS_RESET; from <= IBV_QPS_RTS; from++) {
        struct end *end = end_in(IBV_QPT_RC, from);

        for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++) {
            struct ibv_qp_attr attr;
            int mask = rig_transition(end, to, &attr);

            if (to != from && to != from + 1)
                EQUAL(ibv_modify_qp(end->qp, &attr, mask), EINVAL);
        }
        EQUAL(rig_move(end, IBV_QPS_SQE), EINVAL);
        EQUAL(rig_state(end), from);
    }
}

TEST(error_leads_only_to_reset, QP_ATTRIBUTES)
{
    struct end *end = end_in(IBV_QPT_RC, IBV_QPS_RTS);

    OK(rig_move(end, IBV_QPS_ERR));
    OK(rig_move(end, IBV_QPS_ERR));
    EQUAL(rig_move(end, IBV_QPS_RTS), EINVAL);
    OK(rig_move(end, IBV_QPS_RESET));
    EQUAL(rig_state(end), IBV_QPS_RESET);
}

TEST(a_query_returns_what_was_set, QP_ATTRIBUTES)
{
    struct pair p = PAIR(.mtu = IBV_MTU_512, .retries = 5, .rnr_retries = 3, .signal_all = true);
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;

    OK(ibv_query_qp(p.a->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
    EQUAL(attr.qp_state, IBV_QPS_RTS);
    EQUAL(attr.path_mtu, IBV_MTU_512);
    EQUAL(attr.dest_qp_num, p.b->qp->qp_num);
    EQUAL(attr.sq_psn, p.a->setup.psn);
    EQUAL(attr.rq_psn, p.b->setup.psn);
    EQUAL(attr.qp_access_flags & RIG_REMOTE, RIG_REMOTE);
    EQUAL(attr.timeout, p.a->setup.timeout);
    EQUAL(attr.retry_cnt, 5);
    EQUAL(attr.rnr_retry, 3);
    EQUAL(attr.min_rnr_timer, p.a->setup.rnr_timer);
    EQUAL(attr.max_rd_atomic, 4);
    EQUAL(attr.max_dest_rd_atomic, 4);
    EQUAL(attr.port_num, 1);
    SAME(attr.ah_attr.grh.dgid.raw, rig.gid.raw, 16);
    EQUAL(init.cap.max_send_wr, p.a->cap.max_send_wr);
    EQUAL(init.qp_type, IBV_QPT_RC);
    CHECK(init.sq_sig_all && init.send_cq == p.a->send_cq && init.recv_cq == p.a->recv_cq);
}

TEST(a_send_before_rts_is_refused)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= LAST_QP_TYPE; type++)
        for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++)
            EQUAL(TRY_POST(end_in(type, state), SEND, .length = 1), EINVAL);
}

TEST(a_receive_in_reset_is_refused)
{
    EQUAL(TRY_RECEIVE(end_in(IBV_QPT_RC, IBV_QPS_RESET), .length = 1), EINVAL);
}

TEST(a_receive_posted_in_init_is_used_later)
{
    struct end *end = end_in(IBV_QPT_RC, IBV_QPS_INIT), *peer = rig_end(SETUP());

    RECEIVE(end, .id = 1, .local = 100, .length = 8);
    rig_join(peer, end);
    POST(peer, SEND, .id = 2, .length = 8);
    RECEIVED(end, 1, SUCCESS);
    SENT(peer, 2, SUCCESS);
}

TEST(rtr_receives_and_reports_the_first_packet, QP_ATTRIBUTES)
{
    struct end *a = rig_end(SETUP()), *b = rig_end(SETUP());

    b->peer = rig_card(a);
    rig_raise(b, IBV_QPS_RTR);
    rig_connect(a, rig_card(b));
    rig_exchange(a, b, 100);
    EVENT(COMM_EST, b->qp);
    rig_exchange(a, b, 100);
    NO_EVENT(COMM_EST, b->qp);
}

TEST(a_request_sent_before_the_peer_is_ready_is_sent_again, RETRIES)
{
    struct end *a = rig_end(SETUP(.timeout = 16)), *b = rig_end(SETUP());

    rig_fill(a->data, 3000, 1);
    rig_connect(a, rig_card(b));
    POST(a, RDMA_WRITE, .id = 1, .length = 3000);
    rig_settle();
    EMPTY(a->send_cq);
    rig_connect(b, rig_card(a));
    SENT(a, 1, SUCCESS);
    SAME(b->data, a->data, 3000);
}

TEST(error_flushes_both_queues_in_order, RETRIES)
{
    struct pair p = PAIR();

    for (uint64_t id = 0; id < 5; id++) {
        RECEIVE(p.a, .id = 10 + id, .length = 8);
        POST(p.a, SEND, .id = id, .length = 8, .unsignalled = id % 2);
    }
    OK(rig_move(p.a, IBV_QPS_ERR));
    for (uint64_t id = 0; id < 5; id++) {
        EQUAL(SENT(p.a, id, WR_FLUSH_ERR).qp_num, p.a->qp->qp_num);
        EQUAL(RECEIVED(p.a, 10 + id, WR_FLUSH_ERR).qp_num, p.a->qp->qp_num);
    }
    EMPTY(p.a->send_cq);
    NO_EVENT(QP_FATAL, p.a->qp);
}

TEST(work_posted_in_error_is_flushed)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= LAST_QP_TYPE; type++) {
        struct end *end = end_in(type, IBV_QPS_RTS);

        OK(rig_move(end, IBV_QPS_ERR));
        RECEIVE(end, .id = 1, .length = 8);
        POST(end, SEND, .id = 2, .length = 8, .unsignalled = true);
        RECEIVED(end, 1, WR_FLUSH_ERR);
        SENT(end, 2, WR_FLUSH_ERR);
    }
}

TEST(reset_drops_work_and_the_qp_can_be_used_again, RETRIES)
{
    struct pair p = PAIR();

    rig_exchange(p.a, p.b, 3000);
    RECEIVE(p.a, .id = 1, .length = 8);
    POST(p.a, SEND, .id = 2, .length = 8);
    OK(rig_move(p.a, IBV_QPS_RESET));
    OK(rig_move(p.b, IBV_QPS_RESET));
    p.a->setup.psn = 77;
    rig_join(p.a, p.b);
    rig_exchange(p.a, p.b, 3000);
    rig_exchange(p.b, p.a, 3000);
}

TEST(a_failed_qp_can_be_reset_and_connected_again)
{
    struct pair p = PAIR();

    ACCESS_ERROR(p, RDMA_READ, .remote = p.b->setup.size, .length = 8);
    OK(rig_move(p.a, IBV_QPS_RESET));
    OK(rig_move(p.b, IBV_QPS_RESET));
    rig_join(p.a, p.b);
    rig_exchange(p.a, p.b, 3000);
    rig_exchange(p.b, p.a, 3000);
}

TEST(rights_can_be_taken_away_in_rts, QP_ATTRIBUTES)
{
    struct pair p = PAIR();
    struct ibv_qp_attr attr = {.qp_access_flags = IBV_ACCESS_REMOTE_READ};

    OK(ibv_modify_qp(p.b->qp, &attr, IBV_QP_ACCESS_FLAGS));
    EQUAL(rig_state(p.b), IBV_QPS_RTS);
    POST(p.a, RDMA_WRITE, .id = 1, .length = 8);
    SENT(p.a, 1, REM_INV_REQ_ERR);
}

static void drain(struct end *end)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};

    OK(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
}

TEST(sqd_holds_new_sends_until_rts, QP_ATTRIBUTES)
{
    for (size_t i = 0; i < UTIL_COUNT(types); i++) {
        struct pair p = PAIR(.type = types[i]);

        drain(p.a);
        EVENT(SQ_DRAINED, p.a->qp);
        EQUAL(rig_state(p.a), IBV_QPS_SQD);
        RECEIVE(p.b, .id = 1, .length = 100);
        POST(p.a, SEND, .id = 2, .length = 8);
        rig_settle();
        EMPTY(p.b->recv_cq);
        EMPTY(p.a->send_cq);
        OK(rig_move(p.a, IBV_QPS_RTS));
        RECEIVED(p.b, 1, SUCCESS);
        SENT(p.a, 2, SUCCESS);
    }
}

TEST(sqd_still_receives, QP_ATTRIBUTES)
{
    struct pair p = PAIR();

    OK(rig_move(p.b, IBV_QPS_SQD));
    rig_exchange(p.a, p.b, 5000);
    NO_EVENT(SQ_DRAINED, p.b->qp);
}

TEST(sqd_finishes_what_has_begun_before_it_reports, QP_ATTRIBUTES)
{
    struct pair p = PAIR();

    /* The Write's completion shows that the queue is moving; the Send then meets RNR NAKs. */
    POST(p.a, RDMA_WRITE, .id = 1, .length = 8);
    POST(p.a, SEND, .id = 2, .length = 8);
    SENT(p.a, 1, SUCCESS);
    rig_settle();
    drain(p.a);
    NO_EVENT(SQ_DRAINED, p.a->qp);
    RECEIVE(p.b, .id = 3, .length = 8);
    SENT(p.a, 2, SUCCESS);
    EVENT(SQ_DRAINED, p.a->qp);
}

TEST(sqd_allows_new_timers, QP_ATTRIBUTES)
{
    struct pair p = PAIR();
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .timeout = 19, .retry_cnt = 6};
    int mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;

    EQUAL(ibv_modify_qp(p.a->qp, &attr, mask), EINVAL);
    drain(p.a);
    EVENT(SQ_DRAINED, p.a->qp);
    OK(ibv_modify_qp(p.a->qp, &attr, IBV_QP_STATE | mask));
    OK(rig_move(p.a, IBV_QPS_RTS));
    rig_exchange(p.a, p.b, 100);
}

static void recover_from_sqe(enum ibv_qp_type type)
{
    struct pair p = PAIR(.type = type);
    struct ibv_sge piece = {(uintptr_t)p.a->data, 8, p.a->mr->lkey ^ 0x5500};

    POST(p.a, SEND, .id = 1, .list = &piece, .count = 1);
    SENT(p.a, 1, LOC_PROT_ERR);
    EQUAL(rig_state(p.a), IBV_QPS_SQE);
    POST(p.a, SEND, .id = 2, .length = 8);
    SENT(p.a, 2, WR_FLUSH_ERR);
    rig_exchange(p.b, p.a, 100);
    OK(rig_move(p.a, IBV_QPS_RTS));
    rig_exchange(p.a, p.b, 100);
}

TEST(a_uc_send_error_stops_only_the_send_queue, UNRELIABLE)
{
    recover_from_sqe(IBV_QPT_UC);
}

TEST(a_ud_send_error_stops_only_the_send_queue, UNRELIABLE)
{
    recover_from_sqe(IBV_QPT_UD);
}
