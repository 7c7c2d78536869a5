/* What iWARP does where InfiniBand's transport would wait, retry or stay silent. */
#include "suite.h"

/* RFC 5041, section 7.2: an untagged message with no buffer is an error of the stream. */
TEST(a_send_with_no_receive_ends_the_connection, TERMINATES)
{
    struct pair p = PAIR();

    POST(p.a, SEND, .id = 1, .length = 8);
    REFUSED_BY_PEER(p.a, SEND, 1, REM_INV_REQ_ERR);
    EVENT(QP_REQ_ERR, p.b->qp);
    suite_expect_broken(p);
}

TEST(a_qp_that_is_stopped_takes_its_peer_along, TERMINATES)
{
    const enum ibv_qp_state states[] = {IBV_QPS_ERR, IBV_QPS_SQD, IBV_QPS_RESET};

    for (size_t i = 0; i < UTIL_COUNT(states); i++) {
        struct pair p = PAIR();

        RECEIVE(p.a, .id = 1, .length = 8);
        OK(rig_move(p.b, states[i]));
        RECEIVED(p.a, 1, WR_FLUSH_ERR);
        STATE(p.a, ERR);
    }
}

TEST(a_qp_that_is_destroyed_takes_its_peer_along, TERMINATES)
{
    struct pair p = PAIR();

    RECEIVE(p.a, .id = 1, .length = 8);
    rig_release(p.b->qp);
    RECEIVED(p.a, 1, WR_FLUSH_ERR);
    STATE(p.a, ERR);
}
