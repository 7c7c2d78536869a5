/* Work requests that succeed, and those that the post itself refuses. */
#include <unistd.h>

#include "suite.h"

TEST(completions_describe_the_work)
{
    struct pair p = PAIR();

    RECEIVE(p.b, .id = UINT64_MAX, .length = 5000);
    POST(p.a, SEND, .id = UINT64_MAX - 1, .length = 4999);

    struct ibv_wc wc = RECEIVED(p.b, UINT64_MAX, SUCCESS);

    EQUAL(wc.opcode, IBV_WC_RECV);
    EQUAL(wc.byte_len, 4999);
    EQUAL(wc.qp_num, p.b->qp->qp_num);
    EQUAL(wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV), 0);
    EQUAL(SENT(p.a, UINT64_MAX - 1, SUCCESS).qp_num, p.a->qp->qp_num);
    ZERO(p.b->data + 4999, 100);
    POST(p.a, RDMA_READ, .id = 1, .length = 3000);
    EQUAL(SENT(p.a, 1, SUCCESS).byte_len, 3000);
    POST(p.a, ATOMIC_FETCH_AND_ADD, .id = 2, .length = 8);
    EQUAL(SENT(p.a, 2, SUCCESS).byte_len, 8);
}

TEST(a_write_takes_no_receive_unless_it_has_immediate_data)
{
    struct pair p = PAIR();

    RECEIVE(p.b, .id = 1, .local = 10000, .length = 8);
    POST(p.a, RDMA_WRITE, .id = 2, .length = 100);
    POST(p.a, RDMA_WRITE_WITH_IMM, .id = 3, .length = 3000, .imm = 0x01020304);

    struct ibv_wc wc = RECEIVED(p.b, 1, SUCCESS);

    EQUAL(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    EQUAL(wc.byte_len, 3000);
    EQUAL(ntohl(wc.imm_data), 0x01020304);
    SAME(p.b->data, p.a->data, 3000);
    ZERO(p.b->data + 10000, 8);
}

TEST(an_empty_write_or_read_needs_no_valid_key)
{
    struct pair p = PAIR();

    RECEIVE(p.b, .id = 1);
    POST(p.a, RDMA_WRITE, .id = 2, .rkey = 0xbad, .address = 1);
    POST(p.a, RDMA_READ, .id = 3, .rkey = 0xbad, .address = 1);
    POST(p.a, RDMA_WRITE_WITH_IMM, .id = 4, .rkey = 0xbad, .address = 1);
    for (uint64_t id = 2; id <= 4; id++)
        SENT(p.a, id, SUCCESS);
    EQUAL(RECEIVED(p.b, 1, SUCCESS).byte_len, 0);
}

TEST(unsignalled_requests_complete_in_silence_and_free_their_slots)
{
    struct pair p = PAIR(.depth = 8);

    for (uint64_t id = 1; id <= 200; id++) {
        POST(p.a, RDMA_WRITE, .id = id, .local = id, .remote = id, .length = 1,
             .unsignalled = id % 8);
        if (id % 8 == 0)
            SENT(p.a, id, SUCCESS);
    }
    PLACED(p.a);
    SAME(p.b->data + 1, p.a->data + 1, 200);
}

TEST(signal_all_overrides_the_flag)
{
    struct pair p = PAIR(.signal_all = true);

    POST(p.a, RDMA_WRITE, .id = 1, .length = 8, .unsignalled = true);
    SENT(p.a, 1, SUCCESS);
}

TEST(an_unsignalled_request_goes_out_with_no_further_call)
{
    struct pair p = PAIR();
    uint64_t deadline = util_now() + RIG_PATIENCE;
    volatile uint8_t *last = &p.b->data[19999];

    p.a->data[19999] = 1;
    POST(p.a, RDMA_WRITE, .length = 20000, .unsignalled = true);
    while (!*last && util_now() < deadline)
        usleep(100);
    SAME(p.b->data, p.a->data, 20000);
}

TEST(inline_data_is_copied_at_once_and_needs_no_key)
{
    struct pair p = PAIR();
    char first[] = "seen by ", second[] = "the peer";
    struct ibv_sge list[] = {{(uintptr_t)first, 8, 0xbad}, {(uintptr_t)second, 8, 0xbad}};

    /* The fence holds the Send back, and so does the lack of a receive where that is allowed. */
    if (!suite_has(RETRIES))
        RECEIVE(p.b, .id = 2, .length = 16);
    POST(p.a, RDMA_READ, .remote = 100, .length = 60000, .unsignalled = true);
    POST(p.a, SEND, .id = 1, .list = list, .count = 2, .flags = IBV_SEND_INLINE | IBV_SEND_FENCE);
    rig_fill(first, 8, 1);
    rig_fill(second, 8, 2);
    if (suite_has(RETRIES)) {
        rig_settle();
        RECEIVE(p.b, .id = 2, .length = 16);
    }
    RECEIVED(p.b, 2, SUCCESS);
    SAME(p.b->data, "seen by the peer", 16);
}

TEST(inline_data_goes_up_to_the_qp_limit)
{
    struct pair p = PAIR();
    uint32_t limit = p.a->cap.max_inline_data;

    CHECK(TRY_POST(p.a, RDMA_WRITE, .length = limit + 1, .flags = IBV_SEND_INLINE));
    POST(p.a, RDMA_WRITE, .id = 1, .length = limit, .flags = IBV_SEND_INLINE);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, p.a->data, limit);
}

TEST(lists_gather_and_scatter_across_regions_and_packets)
{
    struct pair p = PAIR();
    struct ibv_mr *other = rig_mr(rig.pd, rig_pages(8192), 8192, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge gather[] = {rig_piece(p.a->mr, 9000, 1), rig_piece(p.a->mr, 0, 4100),
                               rig_piece(p.a->mr, 20000, 899)};
    struct ibv_sge scatter[] = {rig_piece(other, 5, 1025), rig_piece(p.b->mr, 7, 3076),
                                rig_piece(other, 4000, 2000)};

    RECEIVE(p.b, .id = 1, .list = scatter, .count = 3);
    POST(p.a, SEND, .id = 2, .list = gather, .count = 3);
    EQUAL(RECEIVED(p.b, 1, SUCCESS).byte_len, 5000);

    uint8_t *bytes = other->addr;

    SAME(bytes + 5, p.a->data + 9000, 1);
    SAME(bytes + 6, p.a->data, 1024);
    SAME(p.b->data + 7, p.a->data + 1024, 3076);
    SAME(bytes + 4000, p.a->data + 20000, 899);
    ZERO(bytes + 1030, 2970);
    ZERO(bytes + 4899, 3293);
}

TEST(the_longest_list_works_for_every_operation)
{
    int count = UTIL_MIN(rig.device.max_sge, 64);
    struct pair p = PAIR(.sges = count);
    struct ibv_sge list[64];

    for (int i = 0; i < count; i++)
        list[i] = rig_piece(p.a->mr, 1000 * (count - i), 333);
    POST(p.a, RDMA_WRITE, .id = 1, .list = list, .count = count);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    for (int i = 0; i < count; i++)
        SAME(p.b->data + 333 * i, p.a->data + 1000 * (count - i), 333);
    count = UTIL_MIN(count, rig.device.max_sge_rd);
    memset(p.a->data, 0, p.a->setup.size);
    POST(p.a, RDMA_READ, .id = 2, .list = list, .count = count);
    SENT(p.a, 2, SUCCESS);
    for (int i = 0; i < count; i++)
        SAME((void *)(uintptr_t)list[i].addr, p.b->data + 333 * i, 333);
}

TEST(an_empty_entry_in_a_list_is_passed_over)
{
    struct pair p = PAIR();
    struct ibv_sge list[] = {rig_piece(p.a->mr, 0, 10), rig_piece(p.a->mr, 500, 0),
                             rig_piece(p.a->mr, 10, 10)};

    POST(p.a, RDMA_WRITE, .id = 1, .list = list, .count = 3);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, p.a->data, 20);
    ZERO(p.b->data + 20, 100);
}

TEST(a_fence_waits_for_the_read_that_fills_the_buffer)
{
    struct pair p = PAIR();

    for (uint64_t round = 0; round < 20; round++) {
        rig_fill(p.b->data, 30000, round);
        POST(p.a, RDMA_READ, .length = 30000, .unsignalled = true);
        POST(p.a, RDMA_WRITE, .id = round, .remote = 30000, .length = 30000,
             .flags = IBV_SEND_FENCE);
        SENT(p.a, round, SUCCESS);
        PLACED(p.a);
        SAME(p.b->data + 30000, p.b->data, 30000);
    }
}

TEST(a_fence_waits_for_an_atomic)
{
    struct pair p = PAIR();
    uint64_t *words = (uint64_t *)p.b->data;

    words[0] = 41;
    POST(p.a, ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 1, .unsignalled = true);
    POST(p.a, RDMA_WRITE, .id = 1, .remote = 8, .length = 8, .flags = IBV_SEND_FENCE);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    EQUAL(words[0], 42);
    EQUAL(words[1], 41);
}

TEST(a_read_sees_the_write_before_it)
{
    struct pair p = PAIR();

    POST(p.a, RDMA_WRITE, .id = 1, .length = 30000);
    POST(p.a, RDMA_READ, .id = 2, .local = 30000, .length = 30000);
    SENT(p.a, 1, SUCCESS);
    SENT(p.a, 2, SUCCESS);
    SAME(p.a->data + 30000, p.a->data, 30000);
}

TEST(reads_beyond_the_outstanding_limit_wait_and_all_complete_in_order)
{
    struct pair p = PAIR(.reads = 1);

    rig_fill(p.b->data, 45000, 2);
    for (uint64_t id = 0; id < 30; id++) {
        if (id % 2)
            POST(p.a, RDMA_WRITE, .id = id, .local = 60000, .remote = 60000, .length = 8);
        else
            POST(p.a, RDMA_READ, .id = id, .local = id * 1500, .remote = id * 1500, .length = 3000);
    }
    for (uint64_t id = 0; id < 30; id++)
        SENT(p.a, id, SUCCESS);
    SAME(p.a->data, p.b->data, 45000);
}

TEST(both_sides_read_each_other_at_once)
{
    size_t half = 1 << 20;
    struct pair p = PAIR(.size = 2 * half);

    rig_fill(p.b->data, half, 2);
    POST(p.a, RDMA_READ, .id = 1, .local = half, .length = half);
    POST(p.b, RDMA_READ, .id = 2, .local = half, .length = half);
    SENT(p.a, 1, SUCCESS);
    SENT(p.b, 2, SUCCESS);
    SAME(p.a->data + half, p.b->data, half);
    SAME(p.b->data + half, p.a->data, half);
}

TEST(atomics_use_all_64_bits)
{
    struct pair p = PAIR();
    uint64_t *result = (uint64_t *)p.a->data, *word = (uint64_t *)p.b->data;

    *word = UINT64_MAX;
    POST(p.a, ATOMIC_FETCH_AND_ADD, .id = 1, .length = 8, .operand = 2);
    POST(p.a, ATOMIC_CMP_AND_SWP, .id = 2, .local = 8, .length = 8, .operand = 1 + (1ULL << 63),
         .swap = 5);
    POST(p.a, ATOMIC_CMP_AND_SWP, .id = 3, .local = 16, .length = 8, .operand = 1,
         .swap = 0x0102030405060708);
    for (uint64_t id = 1; id <= 3; id++)
        SENT(p.a, id, SUCCESS);
    SAME(result, ((uint64_t[]){UINT64_MAX, 1, 1}), 24);
    EQUAL(*word, 0x0102030405060708);
}

TEST(every_path_mtu_carries_data_across_the_psn_wrap, QP_ATTRIBUTES)
{
    for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= rig.port.active_mtu; mtu++) {
        struct pair p = PAIR(.mtu = mtu, .psn = 0xfffffd);

        rig_exchange(p.a, p.b, 30001);
        POST(p.b, RDMA_READ, .id = 1, .length = 60001);
        SENT(p.b, 1, SUCCESS);
        SAME(p.b->data, p.a->data, 60001);
    }
}

TEST(a_late_receive_is_waited_for, RETRIES)
{
    struct pair p = PAIR();

    POST(p.a, SEND, .id = 1, .length = 5000);
    POST(p.a, RDMA_WRITE_WITH_IMM, .id = 2, .local = 5000, .remote = 5000, .length = 5000);
    for (uint64_t id = 1; id <= 2; id++) {
        rig_settle();
        EMPTY(p.a->send_cq);
        RECEIVE(p.b, .id = id, .length = 5000);
        EQUAL(RECEIVED(p.b, id, SUCCESS).byte_len, 5000);
        SENT(p.a, id, SUCCESS);
    }
    SAME(p.b->data, p.a->data, 10000);
}

TEST(a_full_send_queue_refuses_more, RETRIES)
{
    struct pair p = PAIR(.depth = 4);

    for (uint64_t id = 0; id < p.a->cap.max_send_wr; id++)
        POST(p.a, SEND, .id = id);
    EQUAL(TRY_POST(p.a, SEND, .id = 99), ENOMEM);
    RECEIVE(p.b, .id = 1);
    SENT(p.a, 0, SUCCESS);
    POST(p.a, SEND, .id = 99);
}

TEST(a_slot_is_free_only_once_its_completion_is_polled, TERMINATES)
{
    struct pair p = PAIR(.depth = 4);

    for (uint64_t id = 0; id < p.a->cap.max_send_wr; id++)
        POST(p.a, RDMA_WRITE, .id = id);
    EQUAL(TRY_POST(p.a, RDMA_WRITE, .id = 99), ENOMEM);
    SENT(p.a, 0, SUCCESS);
    POST(p.a, RDMA_WRITE, .id = 99);
}

TEST(a_full_receive_queue_refuses_more)
{
    struct pair p = PAIR(.depth = 4);

    for (uint64_t id = 0; id < p.b->cap.max_recv_wr; id++)
        RECEIVE(p.b, .id = id);
    EQUAL(TRY_RECEIVE(p.b, .id = 99), ENOMEM);
}

TEST(a_chain_stops_at_its_first_bad_request)
{
    struct pair p = PAIR();
    struct ibv_sge list[256] = {0};
    struct ibv_send_wr *bad_send,
        sends[] = {
            {1, &sends[1], .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED},
            {2, &sends[2], list, (int)p.a->cap.max_send_sge + 1, IBV_WR_SEND, IBV_SEND_SIGNALED},
            {3, NULL, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}};
    struct ibv_recv_wr *bad_receive,
        receives[] = {
            {1, &receives[1]}, {2, &receives[2], list, (int)p.b->cap.max_recv_sge + 1}, {3}};

    EQUAL(ibv_post_recv(p.b->qp, receives, &bad_receive), EINVAL);
    EQUAL(ibv_post_send(p.a->qp, sends, &bad_send), EINVAL);
    CHECK(bad_receive == &receives[1] && bad_send == &sends[1]);
    SENT(p.a, 1, SUCCESS);
    RECEIVED(p.b, 1, SUCCESS);
    rig_exchange(p.a, p.b, 8);
}

/* The rules allow an error from the post, or in a completion. */
static void expect_rejected(struct end *end, struct work work)
{
    if (!rig_send(end, work))
        CHECK(rig_next(end->send_cq).status != IBV_WC_SUCCESS);
}

TEST(an_operation_that_the_qp_type_lacks_is_rejected, UNRELIABLE)
{
    expect_rejected(PAIR(.type = IBV_QPT_UC).a, (struct work){IBV_WR_RDMA_READ, .length = 8});
    expect_rejected(PAIR(.type = IBV_QPT_UC).a,
                    (struct work){IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8});
    expect_rejected(PAIR(.type = IBV_QPT_UD).a, (struct work){IBV_WR_RDMA_WRITE, .length = 8});
    expect_rejected(PAIR().a, (struct work){IBV_WR_TSO, .length = 8});
}

/* As the kernel's siw refuses them. */
TEST(an_operation_that_iwarp_lacks_is_invalid, TERMINATES)
{
    struct pair p = PAIR();

    EQUAL(TRY_POST(p.a, SEND_WITH_IMM, .length = 8), EINVAL);
    EQUAL(TRY_POST(p.a, ATOMIC_WRITE, .length = 8), EINVAL);
    rig_exchange(p.a, p.b, 8);
}

TEST(an_unknown_opcode_is_rejected)
{
    expect_rejected(PAIR().a, (struct work){(enum ibv_wr_opcode)1000, .length = 8});
}

TEST(an_atomic_with_no_room_for_its_result_is_rejected)
{
    expect_rejected(PAIR().a, (struct work){IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 4});
}

TEST(lengths_that_add_up_past_32_bits_are_rejected)
{
    struct end *a = PAIR().a;
    struct ibv_sge list[] = {rig_piece(a->mr, 0, 1U << 31), rig_piece(a->mr, 0, 1U << 31),
                             rig_piece(a->mr, 0, 8)};

    expect_rejected(a, (struct work){IBV_WR_RDMA_WRITE, .list = list, .count = 3});
}
