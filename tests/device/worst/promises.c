/* What legal programs count on, and the worst device must keep although it holds so much back. */
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/verbs/rig/rig.h"

enum {
    LENGTH = 3000,
    MIB = 1 << 20,
};

/* Returns once b's CQ has the message's completion, without polling that CQ. */
static void deliver(struct pair p, size_t from, size_t to, uint32_t length)
{
    RECEIVE(p.b, .local = to, .length = length);
    POST(p.a, SEND, .local = from, .length = length);
    SENT(p.a, 0, SUCCESS);
    PLACED(p.a);
}

static void a_request_leaves_though_nobody_polls(void)
{
    struct ibv_comp_channel *channel = rig_channel();
    struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = rig_cq(4, channel)));

    RECEIVE(p.b, .length = LENGTH);
    OK(ibv_req_notify_cq(p.b->recv_cq, 0));
    POST(p.a, SEND, .length = LENGTH, .unsignalled = true);
    CHECK(rig_readable(channel->fd, RIG_PATIENCE));
    RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, LENGTH);
}

static void a_request_leaves_before_its_qp_is_destroyed(void)
{
    struct pair p = PAIR();

    rig_exchange(p.a, p.b, 8);
    RECEIVE(p.b, .length = 64);
    POST(p.a, SEND, .length = 64);
    rig_release(p.a->qp);
    RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, 64);
}

/* As rdma-core's test_resize_cq expects. */
static void datagrams_complete_before_their_cq_is_resized(void)
{
    if (rig.iwarp)
        return;
    struct pair p = PAIR(.type = IBV_QPT_UD);

    for (int i = 0; i < 3; i++) {
        RECEIVE(p.b, .length = 128);
        POST(p.a, SEND, .length = 64);
    }
    CHECK(ibv_resize_cq(p.a->qp->send_cq, 1) == EINVAL);
}

static void a_fenced_write_gets_what_a_read_brought(void)
{
    struct pair p = PAIR();

    rig_fill(p.b->data, LENGTH, 2);
    POST(p.a, RDMA_READ, .length = LENGTH, .unsignalled = true);
    POST(p.a, RDMA_WRITE, .length = LENGTH, .remote = LENGTH, .flags = IBV_SEND_FENCE);
    SENT(p.a, 0, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data + LENGTH, p.b->data, LENGTH);
}

/* The fenced request reads no buffer, and its own response comes after the Write has left. */
static void a_fence_on_a_read_serves_the_write_behind_it(void)
{
    struct pair p = PAIR();

    rig_fill(p.b->data, LENGTH, 5);
    POST(p.a, RDMA_READ, .length = LENGTH, .unsignalled = true);
    POST(p.a, RDMA_READ, .local = LENGTH, .length = 8, .unsignalled = true,
         .flags = IBV_SEND_FENCE);
    POST(p.a, RDMA_WRITE, .length = LENGTH, .remote = LENGTH);
    SENT(p.a, 0, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data + LENGTH, p.b->data, LENGTH);
}

static void the_peer_reads_what_it_has_sent(void)
{
    struct pair p = PAIR();

    deliver(p, 0, 0, LENGTH);
    POST(p.a, RDMA_READ, .local = LENGTH, .remote = 100, .length = 200);
    SENT(p.a, 0, SUCCESS);
    SAME(p.a->data + LENGTH, p.a->data + 100, 200);
}

static void a_later_write_stays_on_top_of_two_receives(void)
{
    struct pair p = PAIR();

    deliver(p, 0, 0, LENGTH);
    deliver(p, 10000, 1000, LENGTH);
    POST(p.a, RDMA_WRITE, .local = 20000, .remote = 3500, .length = 100);
    SENT(p.a, 0, SUCCESS);
    PLACED(p.a);
    RECEIVED(p.b, 0, SUCCESS);
    RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, 1000);
    SAME(p.b->data + 1000, p.a->data + 10000, 2500);
    SAME(p.b->data + 3500, p.a->data + 20000, 100);
    SAME(p.b->data + 3600, p.a->data + 12600, 400);
}

static void an_atomic_adds_to_what_was_received(void)
{
    struct pair p = PAIR();
    uint64_t *sent = (uint64_t *)p.a->data;

    deliver(p, 0, 0, 8);
    POST(p.a, ATOMIC_FETCH_AND_ADD, .local = 8, .length = 8, .operand = 5);
    SENT(p.a, 0, SUCCESS);
    RECEIVED(p.b, 0, SUCCESS);
    EQUAL(sent[1], sent[0]);
    EQUAL(*(uint64_t *)p.b->data, sent[0] + 5);
}

static void data_outlives_its_region(void)
{
    struct pair p = PAIR();

    deliver(p, 0, 0, LENGTH);
    rig_release(p.b->mr);
    RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, LENGTH);
}

static void nothing_is_placed_after_the_qp_has_gone(void)
{
    struct pair p = PAIR();

    deliver(p, 0, 0, LENGTH);
    rig_release(p.b->qp);
    memset(p.b->data, 0, LENGTH);
    RECEIVED(p.b, 0, SUCCESS);
    ZERO(p.b->data, LENGTH);
}

static void nothing_is_placed_in_memory_that_replaced_the_buffer(void)
{
    struct pair p = PAIR();

    deliver(p, 0, 0, LENGTH);
    CHECK(mmap(p.b->data, p.b->setup.size, PROT_READ | PROT_WRITE,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == p.b->data);
    RECEIVED(p.b, 0, SUCCESS);
    ZERO(p.b->data, LENGTH);
}

static void a_child_leaves_its_parents_requests_alone(void)
{
    struct pair p = PAIR();
    int status;

    deliver(p, 0, 0, LENGTH);
    RECEIVE(p.b, .id = 1, .local = LENGTH, .length = LENGTH);
    POST(p.a, SEND, .local = LENGTH, .length = LENGTH);
    pid_t child = fork();
    if (!child)
        _exit(ibv_destroy_qp(p.a->qp) || ibv_destroy_qp(p.b->qp));
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
    RECEIVED(p.b, 0, SUCCESS);
    RECEIVED(p.b, 1, SUCCESS);
    SAME(p.b->data, p.a->data, 2 * (size_t)LENGTH);
}

static void a_very_long_message_arrives_whole(void)
{
    const uint32_t length = 40 * MIB + 123;
    struct pair p = PAIR(.size = length);
    struct ibv_sge halves[] = {rig_piece(p.b->mr, 0, 17 * MIB + 1),
                               rig_piece(p.b->mr, 17 * MIB + 1, length - 17 * MIB - 1)};

    RECEIVE(p.b, .list = halves, .count = 2);
    POST(p.a, SEND, .length = length);
    RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, length);
    SENT(p.a, 0, SUCCESS);
}

static long peak_mib(void)
{
    struct rusage usage;

    OK(getrusage(RUSAGE_SELF, &usage));
    return usage.ru_maxrss / 1024;
}

/* Half a GiB arrives in one buffer, and nothing is polled for until the end. */
static void memory_is_bounded(void)
{
    struct pair p = PAIR(.size = MIB, .depth = 512);
    long before = peak_mib();

    for (int i = 0; i < 512; i++) {
        memcpy(p.a->data, &i, sizeof(i));
        deliver(p, 0, 0, MIB);
    }
    for (int i = 0; i < 512; i++)
        RECEIVED(p.b, 0, SUCCESS);
    SAME(p.b->data, p.a->data, MIB);
    printf("grew by %ld MiB\n", peak_mib() - before);
}

static size_t allocated(void)
{
    struct mallinfo2 heap = mallinfo2();

    return heap.uordblks + heap.hblkhd;
}

/* Each CQ takes a long message, and is then left with a short one. */
static void many_cqs_keep_little_memory(void)
{
    struct pair pairs[24];

    for (size_t i = 0; i < UTIL_COUNT(pairs); i++)
        pairs[i] = PAIR(.size = 2 * MIB);
    size_t before = allocated();

    for (struct pair *p = pairs; p < pairs + UTIL_COUNT(pairs); p++) {
        deliver(*p, 0, 0, 2 * MIB);
        RECEIVED(p->b, 0, SUCCESS);
        deliver(*p, 100, 0, 64);
    }
    CHECK(allocated() < before + (size_t)32 * MIB);
    for (struct pair *p = pairs; p < pairs + UTIL_COUNT(pairs); p++) {
        RECEIVED(p->b, 0, SUCCESS);
        SAME(p->b->data, p->a->data + 100, 64);
    }
}

int main(void)
{
#define PROMISE(function)   \
    {                       \
#function, function \
    }
    static const struct {
        const char *name;
        void (*keep)(void);
    } promises[] = {
        PROMISE(memory_is_bounded),
        PROMISE(many_cqs_keep_little_memory),
        PROMISE(a_request_leaves_though_nobody_polls),
        PROMISE(a_request_leaves_before_its_qp_is_destroyed),
        PROMISE(datagrams_complete_before_their_cq_is_resized),
        PROMISE(a_fenced_write_gets_what_a_read_brought),
        PROMISE(a_fence_on_a_read_serves_the_write_behind_it),
        PROMISE(the_peer_reads_what_it_has_sent),
        PROMISE(a_later_write_stays_on_top_of_two_receives),
        PROMISE(an_atomic_adds_to_what_was_received),
        PROMISE(data_outlives_its_region),
        PROMISE(nothing_is_placed_after_the_qp_has_gone),
        PROMISE(nothing_is_placed_in_memory_that_replaced_the_buffer),
        PROMISE(a_child_leaves_its_parents_requests_alone),
        PROMISE(a_very_long_message_arrives_whole),
    };

    rig_open(NULL);
    for (size_t i = 0; i < UTIL_COUNT(promises); i++) {
        puts(promises[i].name);
        fflush(stdout);
        promises[i].keep();
        rig_release_all();
    }
    rig_close();
    return 0;
}
