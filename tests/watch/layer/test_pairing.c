/* Which request each completion ends. */
#include "fixture.h"

static void a_completion_covers_the_unsignalled_before_it(void **state)
{
    post_writes(qp, "1 2 3s 4 5s 6");
    WRITTEN(qp, 3);
    POLLED("1 implied, 2 implied, 3 done");
    WRITTEN(qp, 5);
    POLLED("4 implied, 5 done");
    ibv_destroy_qp(qp);
    qp = NULL;
    LOG("6 destroyed");
}

static void equal_ids_pair_with_the_first_signalled(void **state)
{
    post_writes(qp, "7 7s 7 7s");
    post_receives(qp, NULL, "7");
    WRITTEN(qp, 7);
    RECEIVED(qp, 7);
    POLLED("7 implied, 7 done, r7 done");
    assert_int_equal(watch_outstanding(&SEEN(qp, qp)->send), 2);
}

static void a_list_is_taken_back_from_bad_wr_on(void **state)
{
    adapter.accepts = 2;
    assert_int_equal(post_writes(qp, "1 2s 3s 4s"), ENOMEM);
    LOG("3 refused, 4 refused");
    adapter.accepts = 1;
    assert_int_equal(post_receives(qp, NULL, "5 6"), ENOMEM);
    LOG("r6 refused");
    adapter.accepts = -1;
    post_writes(qp, "8s");
    WRITTEN(qp, 2);
    WRITTEN(qp, 8);
    RECEIVED(qp, 5);
    POLLED("1 implied, 2 done, 8 done, r5 done");
}

static void a_list_that_is_a_circle_ends_with_the_queue(void **state)
{
    struct ibv_send_wr wr = {.next = &wr, .opcode = IBV_WR_RDMA_WRITE}, *bad;

    adapter.accepts = DEPTH;
    assert_int_equal(ibv_post_send(qp, &wr, &bad), ENOMEM);
    assert_in_range(watch_outstanding(&SEEN(qp, qp)->send), 0, DEPTH);
}

static void a_batch_is_all_or_nothing(void **state)
{
    ibv_wr_abort(build_writes(qp, "1s 2s"));
    LOG("");
    adapter.accepts = 1;
    assert_int_equal(ibv_wr_complete(build_writes(qp, "3 4s")), ENOMEM);
    LOG("3 refused, 4 refused");
    adapter.accepts = -1;
    assert_int_equal(ibv_wr_complete(build_writes(qp, "5 6s")), 0);
    assert_int_equal(SEEN(qp, qp)->send.oldest->length, LENGTH);
    post_writes(qp, "7s");
    WRITTEN(qp, 6);
    WRITTEN(qp, 7);
    POLLED("5 implied, 6 done, 7 done");
}

static void an_unsignalled_request_can_fail(void **state)
{
    post_writes(qp, "1 2 3 4s");
    post_receives(qp, NULL, "5 6");
    FAILED(qp, 2, REM_ACCESS_ERR);
    FAILED(qp, 5, WR_FLUSH_ERR);
    FAILED(qp, 3, WR_FLUSH_ERR);
    FAILED(qp, 4, WR_FLUSH_ERR);
    FAILED(qp, 6, WR_FLUSH_ERR);
    POLLED("1 implied, 2 failed, r5 failed, 3 failed, 4 failed, r6 failed");
    assert_int_equal(SEEN(qp, qp)->state, IBV_QPS_ERR);
    assert_int_equal(qp->state, IBV_QPS_RTS);
}

/* The first two sends succeeded, so there are two completions fewer than requests. */
static void nothing_stays_after_a_flush_of_equal_ids(void **state)
{
    post_writes(qp, "0 0 0 0s");
    post_receives(qp, NULL, "0 0");
    FAILED(qp, 0, RETRY_EXC_ERR);
    for (int i = 0; i < 3; i++)
        FAILED(qp, 0, WR_FLUSH_ERR);
    POLLED("0 failed, r0 failed, r0 failed, 0 failed, 0 flushed, 0 flushed");
    UNPAIRED(0);
}

static void of_equal_ids_one_that_can_have_the_status_fails(void **state)
{
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;

    post_writes(qp, "0");
    ibv_post_send(qp, &send, &bad);
    FAILED(qp, 0, RNR_RETRY_EXC_ERR);
    POLLED("0 implied, 0 failed");

    move(qp, IBV_QPS_RESET);
    move(qp, IBV_QPS_RTS);
    send.send_flags = 0;
    ibv_post_send(qp, &send, &bad);
    post_writes(qp, "0s");
    FAILED(qp, 0, REM_ACCESS_ERR);
    POLLED("0 implied, 0 failed");
}

/* mlx5's for a memory key, a raw WQE and a copy have the bit of IBV_WC_RECV. */
static void a_drivers_opcode_is_no_receive(void **state)
{
    post_receives(qp, NULL, "1");
    adapter_complete(cq, qp, (struct ibv_wc){.wr_id = 1, .opcode = IBV_WC_DRIVER1});
    POLLED("");
}

static void a_completion_from_before_a_reset_ends_nothing(void **state)
{
    post_writes(qp, "1s 2s");
    WRITTEN(qp, 1);
    FAILED(qp, 2, RETRY_EXC_ERR);
    move(qp, IBV_QPS_RESET);
    LOG("1 reset, 2 reset");
    move(qp, IBV_QPS_RTS);
    post_writes(qp, "2s 1s");
    POLLED("");
    assert_int_equal(SEEN(qp, qp)->state, IBV_QPS_RTS);
    WRITTEN(qp, 2);
    POLLED("2 done");
    UNPAIRED(0);
}

static void a_new_qp_does_not_get_the_flushes_of_its_numbers_last(void **state)
{
    post_receives(qp, NULL, "1");
    FAILED(qp, 1, WR_FLUSH_ERR);
    adapter.next_qp = qp->qp_num;
    ibv_destroy_qp(qp);
    qp = make_qp(cq, NULL);
    post_receives(qp, NULL, "1");
    POLLED("r1 destroyed");
    assert_false(SEEN(qp, qp)->failed);
    RECEIVED(qp, 1);
    POLLED("r1 done");
    UNPAIRED(0);
}

static void a_completion_of_no_request_is_counted(void **state)
{
    post_writes(qp, "1s");
    WRITTEN(qp, 9);
    POLLED("");
    UNPAIRED(1);
}

static void an_srq_completes_in_any_order(void **state)
{
    struct ibv_srq *srq = make_srq();
    struct ibv_cq *other_cq = make_cq();
    struct ibv_qp *a = make_qp(cq, srq), *b = make_qp(other_cq, srq);

    for (int round = 0; round < 50; round++) {
        post_receives(NULL, srq, "1 2 3 2");
        RECEIVED(b, 1);
        RECEIVED(a, 3);
        RECEIVED(a, 2);
        RECEIVED(b, 2);
        POLLED("r3 done, r2 done");
        drain(other_cq);
        LOG("r1 done, r2 done");
    }
    adapter.accepts = 1;
    post_receives(NULL, srq, "4 5");
    RECEIVED(a, 4);
    ibv_destroy_qp(a);
    POLLED("r5 refused, r4 done");
    UNPAIRED(0);
    ibv_destroy_qp(b);
    ibv_destroy_srq(srq);
    ibv_destroy_cq(other_cq);
    LOG("");
}

static void xrc_receives_are_found_without_their_qp(void **state)
{
    struct ibv_srq_init_attr_ex attr = {
        .attr = {DEPTH, 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .cq = cq,
    };
    struct ibv_srq *srqs[] = {ibv_create_srq_ex(context, &attr), ibv_create_srq_ex(context, &attr)};

    post_receives(NULL, srqs[0], "1 3");
    post_receives(NULL, srqs[1], "2");
    for (uint64_t id = 1; id <= 3; id++)
        adapter_complete(cq, NULL,
                         (struct ibv_wc){.wr_id = id, .opcode = IBV_WC_RECV, .qp_num = 5});
    POLLED("r1 done, r2 done, r3 done");
    ibv_destroy_srq(srqs[0]);
    ibv_destroy_srq(srqs[1]);
}

/* Soft-RoCE lets a program go on for ever without a signalled request. */
static void what_never_completes_is_given_up(void **state)
{
    uint64_t lost = audit_watch()->lost_requests;

    for (int i = 0; i < 100000; i++)
        post_writes(qp, "1");
    uint32_t kept = watch_outstanding(&SEEN(qp, qp)->send);

    assert_in_range(kept, DEPTH, 20 * DEPTH);
    assert_in_range(SEEN(qp, qp)->send.capacity, DEPTH, 40 * DEPTH);
    assert_int_equal(audit_watch()->lost_requests - lost, 100000 - kept);
}

static void an_extended_cq_needs_no_flags(void **state)
{
    struct ibv_cq_init_attr_ex attr = {.cqe = DEPTH};
    struct ibv_cq_ex *ex = ibv_create_cq_ex(context, &attr);
    struct ibv_qp *own = make_qp(ibv_cq_ex_to_cq(ex), NULL);

    assert_int_equal(attr.wc_flags, 0);
    post_writes(own, "1 2s");
    post_receives(own, NULL, "3");
    WRITTEN(own, 2);
    RECEIVED(own, 3);
    assert_int_equal(ibv_start_poll(ex, &(struct ibv_poll_cq_attr){0}), 0);
    LOG("1 implied, 2 done");
    assert_int_equal(ibv_next_poll(ex), 0);
    assert_int_equal(ibv_next_poll(ex), ENOENT);
    ibv_destroy_qp(own);
    ibv_end_poll(ex);
    LOG("r3 done");
    ibv_destroy_cq(ibv_cq_ex_to_cq(ex));
}

static void a_look_loses_and_reorders_nothing(void **state)
{
    struct ibv_wc wc[4];

    post_writes(qp, "1s 2s 3s");
    assert_int_equal(audit_look(cq, wc, 1), 0);
    WRITTEN(qp, 1);
    WRITTEN(qp, 2);
    assert_int_equal(audit_look(cq, wc, 1), 2);
    assert_int_equal(wc[0].wr_id, 1);
    LOG("");
    WRITTEN(qp, 3);
    assert_int_equal(ibv_poll_cq(cq, 1, wc), 1);
    assert_int_equal(ibv_poll_cq(cq, 4, wc + 1), 2);
    for (int i = 0; i < 3; i++)
        assert_int_equal(wc[i].wr_id, i + 1);
    LOG("1 done, 2 done, 3 done");
}

static void a_look_into_an_extended_cq_likewise(void **state)
{
    struct ibv_cq_ex *ex = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH});
    struct ibv_qp *own = make_qp(ibv_cq_ex_to_cq(ex), NULL);

    post_receives(own, NULL, "1");
    post_writes(own, "2s");
    RECEIVED(own, 1);
    assert_int_equal(audit_look(own->send_cq, NULL, 0), 1);
    WRITTEN(own, 2);
    assert_int_equal(ibv_start_poll(ex, &(struct ibv_poll_cq_attr){0}), 0);
    assert_int_equal(audit_look(own->send_cq, NULL, 0), -1);
    assert_true(ex->wr_id == 1 && ibv_wc_read_opcode(ex) == IBV_WC_RECV &&
                ibv_wc_read_byte_len(ex) == 100);
    assert_int_equal(ibv_next_poll(ex), 0);
    assert_true(ex->wr_id == 2 && ibv_wc_read_opcode(ex) == IBV_WC_RDMA_WRITE);
    assert_int_equal(ibv_next_poll(ex), ENOENT);
    ibv_end_poll(ex);
    LOG("r1 done, 2 done");
    ibv_destroy_qp(own);
    ibv_destroy_cq(ibv_cq_ex_to_cq(ex));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_completion_covers_the_unsignalled_before_it),
        TEST(equal_ids_pair_with_the_first_signalled),
        TEST(a_list_is_taken_back_from_bad_wr_on),
        TEST(a_list_that_is_a_circle_ends_with_the_queue),
        TEST(a_batch_is_all_or_nothing),
        TEST(an_unsignalled_request_can_fail),
        TEST(nothing_stays_after_a_flush_of_equal_ids),
        TEST(of_equal_ids_one_that_can_have_the_status_fails),
        TEST(a_drivers_opcode_is_no_receive),
        TEST(a_completion_from_before_a_reset_ends_nothing),
        TEST(a_new_qp_does_not_get_the_flushes_of_its_numbers_last),
        TEST(a_completion_of_no_request_is_counted),
        TEST(an_srq_completes_in_any_order),
        TEST(xrc_receives_are_found_without_their_qp),
        TEST(what_never_completes_is_given_up),
        TEST(an_extended_cq_needs_no_flags),
        TEST(a_look_loses_and_reorders_nothing),
        TEST(a_look_into_an_extended_cq_likewise),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
