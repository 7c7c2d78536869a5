/* A connection that has just carried a message checks the next one as closely as the first. */
#include "suite.h"

enum {
    SMALL = 8,
    LATER = 512, /* where the second message goes */
};

/* Sends and Writes have used both QPs and both regions, each way. */
static struct pair warm_pair(void)
{
    struct pair p = PAIR(.size = 4096);

    for (int round = 0; round < 2; round++) {
        rig_exchange(p.a, p.b, SMALL);
        POST(p.a, RDMA_WRITE, .id = 1, .length = SMALL);
        SENT(p.a, 1, SUCCESS);
        PLACED(p.a);
    }
    return p;
}

TEST(a_write_to_a_region_deregistered_since_is_refused)
{
    struct pair p = warm_pair();

    rig_release(p.b->mr);
    ACCESS_ERROR(p, RDMA_WRITE, .remote = LATER, .length = SMALL);
    ZERO(p.b->data + LATER, SMALL);
}

TEST(a_write_to_a_region_that_lost_the_right_is_refused)
{
    struct pair p = warm_pair();

    OK(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    ACCESS_ERROR(p, RDMA_WRITE, .remote = LATER, .length = SMALL);
    ZERO(p.b->data + LATER, SMALL);
}

TEST(a_write_just_outside_the_same_region_is_refused)
{
    struct pair p = warm_pair();

    ACCESS_ERROR(p, RDMA_WRITE, .remote = 4096 - SMALL + 1, .length = SMALL);
    ZERO(p.b->data + 4096 - SMALL, SMALL);
    p = warm_pair();
    ACCESS_ERROR(p, RDMA_WRITE, .address = p.a->peer.address - 1, .length = SMALL);
}

TEST(a_write_with_another_tag_is_refused)
{
    struct pair p = warm_pair();

    ACCESS_ERROR(p, RDMA_WRITE, .remote = LATER, .length = SMALL,
                 .rkey = ibv_inc_rkey(p.b->mr->rkey));
    ZERO(p.b->data + LATER, SMALL);
}

TEST(a_receive_in_a_region_deregistered_since_fails)
{
    struct pair p = warm_pair();

    RECEIVE(p.b, .id = 1, .local = LATER, .length = SMALL);
    rig_release(p.b->mr);
    POST(p.a, SEND, .id = 2, .length = SMALL);
    RECEIVED(p.b, 1, LOC_PROT_ERR);
    REFUSED_BY_PEER(p.a, SEND, 2, REM_OP_ERR);
    ZERO(p.b->data + LATER, SMALL);
}

TEST(a_send_from_a_region_deregistered_since_fails)
{
    struct pair p = warm_pair();
    struct ibv_sge piece = rig_piece(p.a->mr, 0, SMALL);

    RECEIVE(p.b, .id = 1, .local = LATER, .length = SMALL);
    rig_release(p.a->mr);
    POST(p.a, SEND, .id = 2, .list = &piece, .count = 1);
    SENT(p.a, 2, LOC_PROT_ERR);
    suite_expect_no_message(p.b);
}

TEST(a_responder_moved_to_error_since_takes_nothing, RETRIES)
{
    struct pair p = warm_pair();

    OK(rig_move(p.b, IBV_QPS_ERR));
    POST(p.a, RDMA_WRITE, .id = 1, .remote = LATER, .length = SMALL);
    rig_settle();
    EMPTY(p.a->send_cq);
    ZERO(p.b->data + LATER, SMALL);
}

TEST(messages_of_every_small_size_arrive_with_their_immediate_data)
{
    struct pair p = warm_pair();

    for (uint32_t length = 1; length <= 80; length++) {
        unsigned flags = length % 2 && length <= 64 ? IBV_SEND_INLINE : 0;

        rig_fill(p.a->data, length, length);
        RECEIVE(p.b, .id = 1, .length = length);
        RECEIVE(p.b, .id = 2);
        OK(rig_send(p.a,
                    (struct work){suite_has(SEND_WITH_IMM) ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
                                  .id = 3, .length = length, .imm = length, .flags = flags}));
        POST(p.a, RDMA_WRITE_WITH_IMM, .id = 4, .remote = LATER, .length = length, .imm = ~length,
             .flags = flags);
        struct ibv_wc send = RECEIVED(p.b, 1, SUCCESS), write = RECEIVED(p.b, 2, SUCCESS);

        EQUAL(send.opcode, IBV_WC_RECV);
        EQUAL(write.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
        CHECK(send.byte_len == length && write.byte_len == length);
        CHECK(!suite_has(SEND_WITH_IMM) || ntohl(send.imm_data) == length);
        CHECK(ntohl(write.imm_data) == ~length);
        SAME(p.b->data, p.a->data, length);
        SAME(p.b->data + LATER, p.a->data, length);
        ZERO(p.b->data + LATER + length, 1);
        SENT(p.a, 3, SUCCESS);
        SENT(p.a, 4, SUCCESS);
    }
}
