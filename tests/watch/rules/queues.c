/* queue-full and cq-overflow */
#include <unistd.h>

#include "cases.h"

static int write_to_peer(struct end *end, unsigned flags)
{
    return try_post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 8), flags);
}

/* rxe frees a place when its request is done, not when it is polled, so it seldom refuses. */
LEGAL(full_queue_is_handled, "clean no-rxe")
{
    struct pair pair = {0};
    int refusals = 0;

    connect_pair(&pair);
    for (int i = 1; i <= 500; i++)
        for (; write_to_peer(&pair.a, i % 4 ? 0 : IBV_SEND_SIGNALED); refusals++)
            next_success(&pair.a);
    if (!refusals)
        errx(1, "the queue was never full");
    close_pair(&pair);
}

LEGAL(queue_is_filled_once_and_destroyed, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 0; i < pair.a.send_depth; i++)
        check_verb(write_to_peer(&pair.a, 0), "posting");
    close_pair(&pair);
}

BROKEN(signal_comes_too_late, "queue-full", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 1; i <= 1000; i++)
        if (write_to_peer(&pair.a, i % 1000 ? 0 : IBV_SEND_SIGNALED)) /* reported */
            break;
    close_pair(&pair);
}

BROKEN(slow_posts_that_rxe_takes, "queue-full", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 0; i < 40; i++) {
        write_to_peer(&pair.a, 0); /* reported */
        usleep(2000);
    }
    close_pair(&pair);
}

BROKEN(only_the_first_is_signalled, "queue-full", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    check_verb(write_to_peer(&pair.a, IBV_SEND_SIGNALED), "posting");
    next_success(&pair.a);
    for (int i = 0; i < 1000; i++)
        write_to_peer(&pair.a, 0); /* reported */
    close_pair(&pair);
}

BROKEN(lists_fill_the_queue, "queue-full", "")
{
    struct pair pair = {0};
    struct ibv_send_wr list[7];

    connect_pair(&pair);
    struct ibv_sge sge = bytes(pair.a.mr, 0, 8);
    for (int i = 0; i < 7; i++) {
        list[i] = request(&pair.a, IBV_WR_RDMA_WRITE, &sge, 0);
        list[i].next = i < 6 ? &list[i + 1] : NULL;
    }
    for (int i = 0; i < 100; i++)
        post_list(&pair.a, list); /* reported */
    close_pair(&pair);
}

BROKEN(inline_datagrams_fill_the_queue, "queue-full", "no-iwarp")
{
    struct pair pair = {.a = {.type = IBV_QPT_UD, .inline_size = 32}, .b.type = IBV_QPT_UD};

    connect_pair(&pair);
    for (int i = 0; i < 100; i++)
        try_post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 8), IBV_SEND_INLINE); /* reported */
    close_pair(&pair);
}

BROKEN(polling_for_room_that_cannot_come, "queue-full", "warning hangs slow")
{
    struct pair pair = {0};
    struct ibv_wc wc;

    connect_pair(&pair);
    for (int i = 0; i < pair.a.send_depth; i++)
        write_to_peer(&pair.a, 0); /* reported */
    while (!poll_once(&pair.a, &wc))
        usleep(1000);
}

LEGAL(small_cq_with_few_signalled, "clean")
{
    struct pair pair = {.a = {.send_depth = 64, .cq_size = 2}};

    connect_pair(&pair);
    for (int round = 0; round < 20; round++) {
        for (int i = 1; i <= 64; i++)
            check_verb(write_to_peer(&pair.a, i % 32 ? 0 : IBV_SEND_SIGNALED), "posting");
        next_success(&pair.a);
        next_success(&pair.a);
    }
    close_pair(&pair);
}

LEGAL(cq_is_resized_in_time, "clean")
{
    struct pair pair = {.a.cq_size = 2};

    connect_pair(&pair);
    check_verb(ibv_resize_cq(pair.a.cq, 16), "ibv_resize_cq");
    for (int i = 0; i < 16; i++)
        check_verb(write_to_peer(&pair.a, IBV_SEND_SIGNALED), "posting");
    for (int i = 0; i < 16; i++)
        next_success(&pair.a);
    close_pair(&pair);
}

static void send_one_at_a_time(struct pair *pair, int count, bool poll_receives)
{
    for (int i = 0; i < count; i++) {
        post(&pair->a, IBV_WR_SEND, bytes(pair->a.mr, 0, 8), IBV_SEND_SIGNALED);
        next_completion(&pair->a);
        if (poll_receives)
            next_success(&pair->b);
    }
}

BROKEN(receives_could_overflow, "cq-overflow", "warning")
{
    struct pair pair = {.b.cq_size = 4};

    connect_pair(&pair);
    for (size_t i = 0; i < 8; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 8 * i, 8)); /* reported */
    send_one_at_a_time(&pair, 8, true);
    close_pair(&pair);
}

BROKEN(shared_receives_could_overflow, "cq-overflow", "warning")
{
    struct pair pair = {.b = {.cq_size = 4, .shared_receives = true}};

    connect_pair(&pair);
    for (size_t i = 0; i < 8; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 8 * i, 8)); /* reported */
    send_one_at_a_time(&pair, 8, true);
    close_pair(&pair);
}

BROKEN(receives_are_never_polled, "cq-overflow", "")
{
    struct pair pair = {.b.cq_size = 4};

    connect_pair(&pair);
    for (size_t i = 0; i < 6; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 8 * i, 8)); /* reported */
    send_one_at_a_time(&pair, 5, false);
    usleep(300000);
    close_pair(&pair);
}

BROKEN(spare_entries_hide_an_overflow, "cq-overflow", "--friendly")
{
    struct pair pair = {.b.cq_size = 4};

    connect_pair(&pair);
    for (size_t i = 0; i < 5; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 8 * i, 8)); /* reported */
    send_one_at_a_time(&pair, 5, false);
    usleep(300000);
    for (int i = 0; i < 5; i++)
        next_success(&pair.b);
    close_pair(&pair);
}

/* An end with an SRQ, a CQ and an unconnected QP of its own. */
static struct end with_srq(const struct end *model, int cq_size)
{
    struct end end = {.cq_size = cq_size, .shared_receives = true};

    make_end(&end, model->context);
    return end;
}

/* A further QP, which has the one end's SRQ and the other's CQ. */
static struct end joining(const struct end *of_srq, const struct end *of_cq)
{
    struct end end = *of_srq;

    end.cq = of_cq->cq;
    make_qp(&end);
    return end;
}

static void post_receives(struct end *end, size_t count)
{
    for (size_t i = 0; i < count; i++)
        post_receive(end, bytes(end->mr, 8 * i, 8));
}

LEGAL(srq_has_left_a_small_cq, "clean unportable no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end shared = with_srq(&pair.a, 16), visitor = joining(&shared, &pair.a);
    destroy_qp(&visitor);
    post_receives(&shared, 8);
    check_verb(write_to_peer(&pair.a, IBV_SEND_SIGNALED), "posting");
    next_success(&pair.a);
    close_end(&shared);
    close_pair(&pair);
}

BROKEN(srq_keeps_one_qp_on_a_small_cq, "cq-overflow", "warning no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end shared = with_srq(&pair.a, 16), visitor = joining(&shared, &pair.a);
    joining(&shared, &pair.a);
    destroy_qp(&visitor);
    post_receives(&shared, 8); /* reported */
}

BROKEN(srq_outlives_its_smallest_cq, "cq-overflow", "warning no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end shared = with_srq(&pair.a, 2);
    joining(&shared, &pair.a);
    destroy_qp(&shared);
    check_verb(ibv_destroy_cq(shared.cq), "ibv_destroy_cq");
    post_receives(&shared, 8); /* reported */
}

BROKEN(smallest_cq_of_an_srq_grows, "cq-overflow", "warning no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end shared = with_srq(&pair.a, 2);
    joining(&shared, &pair.a);
    check_verb(ibv_resize_cq(shared.cq, 16), "ibv_resize_cq");
    post_receives(&shared, 8); /* reported */
}

BROKEN(two_srqs_add_up, "cq-overflow", "warning no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end first = with_srq(&pair.a, 16), second = with_srq(&pair.a, 16);
    joining(&first, &pair.a);
    joining(&second, &pair.a);
    post_receives(&first, 3);
    post_receives(&second, 3); /* reported */
}

/* The layer keeps what it knows of a new SRQ in a destroyed one's memory. */
LEGAL(srq_follows_a_destroyed_one, "clean unportable no-iwarp")
{
    struct pair pair = {.a.cq_size = 4};

    connect_pair(&pair);
    struct end old = with_srq(&pair.a, 2), visitor = joining(&old, &pair.a);
    destroy_qp(&visitor);
    destroy_qp(&old);
    check_verb(ibv_destroy_cq(old.cq), "ibv_destroy_cq");
    old.cq = NULL;
    close_end(&old);
    struct end next = with_srq(&pair.a, 16);
    post_receives(&next, 8);
    check_verb(write_to_peer(&pair.a, IBV_SEND_SIGNALED), "posting");
    next_success(&pair.a);
    close_end(&next);
    close_pair(&pair);
}
