/* What the layer knows of objects and events. */
#include <sched.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "common/util/clock.h"
#include "common/util/sys.h"
#include "fixture.h"
#include "vendor.h"

static void a_region_is_found_by_its_keys(void **state)
{
    char buffer[64];
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
    struct watch_mr *seen = SEEN(mr, mr);
    uint32_t lkey = mr->lkey;

    assert_int_equal(seen->object.number, 1);
    assert_ptr_equal(audit_find_mr(context, lkey, false), seen);
    assert_ptr_equal(audit_find_mr(context, mr->rkey, true), seen);
    assert_null(audit_find_mr(context, mr->rkey, false));
    ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, buffer + 8, 16, 0);
    assert_null(audit_find_mr(context, lkey, false));
    assert_ptr_equal(audit_find_mr(context, lkey = mr->lkey, false), seen);
    assert_true(seen->address == (uintptr_t)buffer + 8 && seen->length == 16 &&
                seen->access == IBV_ACCESS_LOCAL_WRITE);
    ibv_dereg_mr(mr);
    assert_null(audit_find_mr(context, lkey, false));
}

static void a_vendors_region_is_known_too(void **state)
{
    struct ibv_mr *mr = mlx5dv_reg_dmabuf_mr(pd, 0, LENGTH, 0x1000, -1, 0, 77);
    const struct watch_mr *seen = audit_find_mr(context, 77, false);

    assert_true(seen && seen->memory == WATCH_MEMORY_DMABUF && seen->iova == 0x1000);
    ibv_dereg_mr(mr);
}

static void many_objects_come_and_go(void **state)
{
    static struct ibv_pd *pds[5000];

    for (size_t i = 0; i < UTIL_COUNT(pds); i++)
        pds[i] = ibv_alloc_pd(context);
    for (size_t step = 0; step < 3; step++) {
        for (size_t i = step; i < UTIL_COUNT(pds); i += 3) {
            assert_ptr_equal(SEEN(pd, pds[i])->object.handle, pds[i]);
            ibv_dealloc_pd(pds[i]);
        }
    }
    assert_int_equal(audit_watch()->handles.count, 4);
}

static void closing_a_context_ends_all_that_it_has(void **state)
{
    struct ibv_qp *left = qp;

    post_writes(qp, "1s");
    ibv_close_device(context);
    LOG("1 destroyed");
    assert_null(audit_find(left));
    assert_int_equal(audit_watch()->handles.count, 0);
    free(pd);
    open_adapter();
}

static void take_event(struct ibv_comp_channel *channel)
{
    struct ibv_cq *fired;
    void *unused;

    ibv_get_cq_event(channel, &fired, &unused);
}

static void an_event_disarms_unless_the_cq_was_armed_since(void **state)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *own = ibv_create_cq(context, DEPTH, NULL, channel, 0);
    const struct watch_cq *seen = SEEN(cq, own);

    ibv_req_notify_cq(own, 1);
    assert_int_equal(seen->arming, WATCH_ARMED_SOLICITED);
    ibv_req_notify_cq(own, 0);
    adapter_complete(own, NULL, (struct ibv_wc){0});
    take_event(channel);
    assert_int_equal(seen->arming, WATCH_NOT_ARMED);

    ibv_req_notify_cq(own, 0);
    adapter_complete(own, NULL, (struct ibv_wc){0});
    ibv_req_notify_cq(own, 0);
    take_event(channel);
    assert_int_equal(seen->arming, WATCH_ARMED);
    ibv_ack_cq_events(own, 1);
    assert_true(seen->events_got == 2 && seen->events_acked == 1);
    ibv_destroy_cq(own);
    ibv_destroy_comp_channel(channel);
}

/* AddressSanitizer leaves the frames that a cancellation has unwound poisoned. */
static void clean_stack(void *top)
{
#ifdef __SANITIZE_ADDRESS__
    __asan_unpoison_memory_region((char *)top - 65536, 65536);
#endif
}

static void *wait_for_event(void *channel)
{
    pthread_cleanup_push(clean_stack, __builtin_frame_address(0));
    take_event(channel);
    pthread_cleanup_pop(0);
    return NULL;
}

static void a_cancelled_thread_waits_no_more(void **state)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    pthread_t thread;

    pthread_create(&thread, NULL, wait_for_event, channel);
    while (!audit_waits())
        sched_yield();
    pthread_cancel(thread);
    pthread_join(thread, NULL);
    assert_int_equal(audit_waits(), 0);
    assert_int_equal(SEEN(channel, channel)->waiters, 0);
    ibv_destroy_comp_channel(channel);
}

static void *leave_a_batch_open(void *unused)
{
    return build_writes(qp, "1s");
}

static void a_lock_does_not_end_with_its_thread(void **state)
{
    pthread_t thread;

    pthread_create(&thread, NULL, leave_a_batch_open, NULL);
    pthread_join(thread, NULL);
    post_writes(qp, "2s");
    WRITTEN(qp, 2);
    POLLED("2 done");
}

static bool outlived;

/* A destroy that does not wait for the post is over within this time. */
static void linger(struct ibv_qp *own)
{
    while (audit_find(own) && !audit_waits())
        sched_yield();
    util_sleep(20 * UTIL_MS);
    outlived = !audit_find(own);
}

static void *post_the_last(void *own)
{
    post_writes(own, "1s");
    return NULL;
}

/* On Soft-RoCE a post ends with a system call, during which another thread sees it complete. */
static void a_destroy_waits_for_the_post_that_has_completed(void **state)
{
    struct ibv_qp *own = make_qp(cq, NULL);
    pthread_t thread;

    adapter.completes = true;
    adapter.posted = linger;
    pthread_create(&thread, NULL, post_the_last, own);
    while (!drain(cq))
        sched_yield();
    ibv_destroy_qp(own);
    pthread_join(thread, NULL);
    adapter.posted = NULL;
    assert_false(outlived);
}

static void an_asynchronous_error_moves_the_qp(void **state)
{
    const struct watch_qp *seen = SEEN(qp, qp);
    struct ibv_async_event event;

    adapter_raise((struct ibv_async_event){.element.qp = qp, .event_type = IBV_EVENT_QP_FATAL});
    ibv_get_async_event(context, &event);
    assert_true(seen->state == IBV_QPS_ERR && seen->object.events_got == 1 &&
                !seen->object.events_acked);
    ibv_ack_async_event(&event);
    assert_int_equal(seen->object.events_acked, 1);
}

static void errno_is_left_alone(void **state)
{
    errno = EDOM;
    struct ibv_qp *own = make_qp(cq, NULL);

    post_writes(own, "1s");
    FAILED(own, 1, RETRY_EXC_ERR);
    drain(cq);
    ibv_destroy_qp(own);
    assert_int_equal(errno, EDOM);
}

static void a_post_has_the_clocks_time(void **state)
{
    for (uint64_t start = util_now(), before; (before = util_now()) < start + 50 * UTIL_MS;) {
        post_writes(qp, "1s");
        assert_in_range(SEEN(qp, qp)->send.oldest->posted, before - UTIL_US, util_now() + UTIL_US);
        WRITTEN(qp, 1);
        POLLED("1 done");
    }
}

static void a_vendors_qp_is_followed_until_its_memory_is_handed_out(void **state)
{
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *own = mlx5dv_create_qp(context, &attr, NULL);

    post_writes(own, "1s 2s");
    WRITTEN(own, 1);
    POLLED("1 done");
    assert_null(audit_watch()->unseen);
    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp.in = own}, MLX5DV_OBJ_QP);
    assert_string_equal(SEEN(qp, own)->unseen, "mlx5dv_init_obj");
    assert_null(SEEN(qp, qp)->unseen);
    post_writes(own, "3s");
    WRITTEN(own, 77);
    POLLED("2 lost, 3 lost");
    UNPAIRED(0);
    ibv_destroy_qp(own);

    mlx5dv_init_obj(&(struct mlx5dv_obj){.cq.in = cq}, MLX5DV_OBJ_CQ);
    own = make_qp(cq, NULL);
    assert_true(SEEN(qp, qp)->unseen && SEEN(qp, own)->unseen);
    ibv_destroy_qp(own);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_region_is_found_by_its_keys),
        TEST(a_vendors_region_is_known_too),
        TEST(many_objects_come_and_go),
        TEST(closing_a_context_ends_all_that_it_has),
        TEST(an_event_disarms_unless_the_cq_was_armed_since),
        TEST(a_cancelled_thread_waits_no_more),
        TEST(a_lock_does_not_end_with_its_thread),
        TEST(a_destroy_waits_for_the_post_that_has_completed),
        TEST(an_asynchronous_error_moves_the_qp),
        TEST(errno_is_left_alone),
        TEST(a_post_has_the_clocks_time),
        TEST(a_vendors_qp_is_followed_until_its_memory_is_handed_out),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
