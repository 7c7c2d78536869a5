/*
 * Memory that went away while it was registered. An adapter would go on using the pinned pages.
 * Verbena pins nothing, so it must fail the request as on-demand paging does, and must not crash.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "suite.h"

static const uint32_t lengths[] = {8, 60000};

/* Takes away the page that holds the last byte, and keeps its address from being used again. */
static struct pair with_hole(bool in_responder, uint32_t length)
{
    struct pair p = PAIR();
    size_t page = getpagesize();
    uint8_t *hole = (in_responder ? p.b : p.a)->data + (length - 1) / page * page;

    CHECK(mmap(hole, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == hole);
    return p;
}

static void expect_local_error(enum ibv_wr_opcode op, uint32_t length)
{
    struct pair p = with_hole(false, length);

    RECEIVE(p.b, .length = length);
    OK(rig_send(p.a, (struct work){op, .id = 1, .length = length}));
    SENT(p.a, 1, LOC_PROT_ERR);
    STATE(p.a, ERR);
    suite_expect_no_message(p.b);
}

static void expect_remote_error(struct pair p, enum ibv_wr_opcode op, uint32_t length)
{
    OK(rig_send(p.a, (struct work){op, .length = length}));

    enum ibv_wc_status status = rig_next(p.a->send_cq).status;

    /* On iWARP a Send or a Write has succeeded once TCP has its bytes. */
    if (suite_has(RETRIES) || (op != IBV_WR_SEND && op != IBV_WR_RDMA_WRITE) || status)
        CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
    suite_expect_broken(p);
}

TEST(a_lost_source_fails_the_request)
{
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        expect_local_error(IBV_WR_SEND, lengths[i]);
        expect_local_error(IBV_WR_RDMA_WRITE, lengths[i]);
    }
}

TEST(a_lost_destination_fails_a_read_or_an_atomic)
{
    expect_local_error(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        expect_local_error(IBV_WR_RDMA_READ, lengths[i]);
    }
}

TEST(a_lost_target_fails_the_peers_request)
{
    expect_remote_error(with_hole(true, 8), IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        expect_remote_error(with_hole(true, lengths[i]), IBV_WR_RDMA_WRITE, lengths[i]);
        expect_remote_error(with_hole(true, lengths[i]), IBV_WR_RDMA_READ, lengths[i]);
    }
}

TEST(a_lost_receive_buffer_fails_on_both_sides)
{
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        struct pair p = with_hole(true, lengths[i]);

        RECEIVE(p.b, .id = 1, .length = lengths[i]);
        expect_remote_error(p, IBV_WR_SEND, lengths[i]);
        RECEIVED(p.b, 1, LOC_PROT_ERR);
    }
}

TEST(a_file_cut_short_under_a_region_fails_the_peers_request)
{
    struct pair p = PAIR();
    int file = memfd_create("region", MFD_CLOEXEC);

    OK(ftruncate(file, 65536));
    CHECK(mmap(p.b->data, 65536, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) ==
          p.b->data);
    OK(ftruncate(file, 0));
    OK(close(file));
    expect_remote_error(p, IBV_WR_RDMA_WRITE, 5000);
}

/* Valgrind does not grow the stack for a handler with SA_ONSTACK, as the device's is. */
static __attribute__((noinline)) void grow_stack(void)
{
    volatile char room[65536];

    for (size_t i = sizeof(room); i > 0; i -= 1024)
        room[i - 1] = 0;
}

/* The device is not told of mprotect, so it is the copy that faults. */
TEST(memory_that_is_protected_while_in_use_fails_the_request)
{
    grow_stack();
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        struct pair source = PAIR(), target = PAIR();

        rig_exchange(source.a, source.b, lengths[i]);
        OK(mprotect(source.a->data, source.a->setup.size, PROT_NONE));
        RECEIVE(source.b, .length = lengths[i]);
        POST(source.a, SEND, .id = 1, .length = lengths[i]);
        SENT(source.a, 1, LOC_PROT_ERR);
        rig_exchange(target.a, target.b, 1000); /* the link carries on */
        suite_expect_no_message(source.b);

        OK(mprotect(target.b->data, target.b->setup.size, PROT_READ));
        expect_remote_error(target, IBV_WR_RDMA_WRITE, lengths[i]);
    }
}
