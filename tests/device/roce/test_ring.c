/* The ring's format, with both of its ends in this thread. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "device/roce/ring/ring.h"
#include "device/verbs/internal.h"
#include "endpoint.h"
#include "simulation.h"

enum {
    SIZE = 2 * RING_MAX_BURST,
    GUARD = RING_MAX_BURST, /* before and after the region */
    MTU = 1024,
    SEED = 5
};

static struct ring_memory shared;
static struct ring_out out;
static struct ring_in in;
static struct endpoint end;
static uint8_t source[SIZE], guarded[GUARD + SIZE + GUARD];
static uint8_t *const target = guarded + GUARD;
static uint32_t psn, offset;
static uint8_t service;
static struct sigaction guard; /* the device's, which cmocka replaces for each test */

static void open_end(enum ibv_qp_type type)
{
    endpoint_open(&end, 1, type, target, SIZE);
    endpoint_connect(&end, 1, &(struct endpoint_settings){.mtu = IBV_MTU_1024});
    psn = 0;
}

static int set_up(void **unused)
{
    simulation_start(SEED, &(struct simulation_weather){0});
    memset(&shared, 0, sizeof(shared));
    out = (struct ring_out){.memory = &shared};
    in = (struct ring_in){.memory = &shared, .roce = &simulation_hosts[1].roce};
    for (size_t i = 0; i < SIZE; i++)
        source[i] = (uint8_t)simulation_random(256);
    service = VERBENA_UC;
    offset = 0;
    open_end(IBV_QPT_UC);
    return 0;
}

static int tear_down(void **unused)
{
    endpoint_close(&end);
    return 0;
}

static bool write_unpublished(uint8_t *from, uint32_t length)
{
    struct verbs_iov data = {1, {{from, length}}};
    struct roce_burst burst = {.packet = {.opcode = service | VERBENA_OP_WRITE_ONLY,
                                          .pkey = VERBS_PKEY,
                                          .dest_qp = end.qp->qp_num,
                                          .psn = psn,
                                          .address = (uintptr_t)target + offset,
                                          .rkey = end.mr->rkey,
                                          .dma_length = length,
                                          .payload_length = length},
                               .data = &data,
                               .path = &(struct verbena_route){simulation_hosts[0].address.address,
                                                               simulation_hosts[1].address.address},
                               .mtu = MTU};

    if (!roce_ring_write(&out, &burst))
        return false;
    psn += roce_psns(length, MTU);
    return true;
}

static void write_burst(uint32_t from, uint32_t length)
{
    assert_true(write_unpublished(source + from, length));
    roce_ring_publish(&out);
}

static uint32_t some_length(void)
{
    return simulation_random(2) ? simulation_random(64) : simulation_random(RING_MAX_BURST + 1);
}

static void bursts_of_every_size_arrive_whole_lap_after_lap(void **unused)
{
    for (int i = 0; i < 8 * RING_CELLS; i++) {
        uint32_t from = simulation_random(RING_MAX_BURST), length = some_length();

        assert_int_equal(roce_ring_room(&out), RING_MAX_BURST);

        write_burst(from, length);
        assert_true(roce_ring_readable(&in) && roce_ring_read(&in));
        roce_receive_done(in.roce);
        assert_false(roce_ring_readable(&in));
        assert_true(memcmp(target, source + from, length) == 0);
    }
    assert_int_equal(verbs_qp(end.qp)->counters->count.out_of_sequence, 0);
}

static void bursts_that_are_published_together_arrive_whole(void **unused)
{
    uint8_t *gone = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct endpoint owner;

    endpoint_open(&owner, 0, IBV_QPT_UC, gone, SIZE);
    sigaction(SIGSEGV, &guard, NULL);
    assert_int_equal(mprotect(gone, SIZE, PROT_NONE), 0);
    for (int round = 0; round < 2000; round++) {
        uint32_t from = simulation_random(256), length;

        for (offset = 0;
             from + offset + (length = simulation_random(RING_MOST_JOINED + 2000)) <= SIZE;
             offset += length) {
            assert_int_equal(roce_ring_room(&out), RING_MAX_BURST);
            if (!simulation_random(16))
                assert_false(write_unpublished(gone, 1 + simulation_random(RING_MOST_JOINED)));
            assert_true(write_unpublished(source + from + offset, length));
        }
        roce_ring_publish(&out);
        while (roce_ring_readable(&in))
            assert_true(roce_ring_read(&in));
        roce_receive_done(in.roce);
        assert_true(memcmp(target, source + from, offset) == 0);
    }
    endpoint_close(&owner);
    munmap(gone, SIZE);
}

static void a_full_ring_refuses_more_and_loses_nothing(void **unused)
{
    uint64_t written = 0;

    for (int lap = 0; lap < 20; lap++) {
        for (uint32_t length; roce_ring_room(&out) > 0; written += length) {
            length = lap % 2 ? some_length() : 8;
            write_burst(0, length);
        }
        assert_int_equal(roce_ring_room(&out), 0); /* an ACK still fits */
        while (roce_ring_readable(&in))
            assert_true(roce_ring_read(&in));
        roce_receive_done(in.roce);
    }
    assert_int_equal(verbs_qp(end.qp)->counters->count.rx_payload_bytes, written);
}

static void the_doorbell_is_rung_once_for_a_sleeping_reader(void **unused)
{
    assert_false(roce_ring_publish(&out));
    shared.reader_sleeps = 1;
    assert_true(roce_ring_publish(&out));
    assert_false(roce_ring_publish(&out));
}

static void assert_guards_untouched(void)
{
    static const uint8_t zeros[GUARD];

    assert_memory_equal(target - GUARD, zeros, GUARD);
    assert_memory_equal(target + SIZE, zeros, GUARD);
}

static void scribbling_reaches_nothing_outside_the_region(void **unused)
{
    unsigned rejected = 0;

    for (int i = 0; i < 50000; i++) {
        if (roce_ring_room(&out) > 0)
            write_burst(0, some_length() % 2048);
        uint8_t *cell = (uint8_t *)&shared.cells[in.cells_read % RING_CELLS];
        for (unsigned bytes = simulation_random(4); bytes; bytes--)
            cell[simulation_random(RING_CELL_BYTES + 1)] = (uint8_t)simulation_random(256);
        if (simulation_random(50) == 0)
            shared.cells_read = shared.data_read = simulation_random(UINT32_MAX);
        rejected += !roce_ring_read(&in);
        roce_receive_done(in.roce);
    }
    assert_true(rejected > 0);
    assert_guards_untouched();
}

/* The same against an RC QP, whose small messages take the specialised path. Each error ends a QP.
 */
static void scribbled_small_messages_reach_nothing_outside_the_region(void **unused)
{
    unsigned placed = 0;

    service = VERBENA_RC;
    for (int i = 0; i < 20000; i++) {
        offset = i % 2 ? SIZE - 16 : 0; /* at each edge in turn */
        endpoint_close(&end);
        open_end(IBV_QPT_RC);
        for (int message = 0; message < 2; message++) {
            write_burst(0, 16);
            uint8_t *cell = (uint8_t *)&shared.cells[(out.cells_written - 1) % RING_CELLS];
            cell[simulation_random(RING_CELL_BYTES)] ^= message << simulation_random(8);
            while (roce_ring_readable(&in))
                roce_ring_read(&in);
            roce_receive_done(in.roce);
        }
        placed += verbs_qp(end.qp)->counters->count.rx_payload_bytes == 32;
    }
    assert_in_range(placed, 1, 20000 - 1);
    assert_guards_untouched();
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(bursts_of_every_size_arrive_whole_lap_after_lap),
        TEST(bursts_that_are_published_together_arrive_whole),
        TEST(a_full_ring_refuses_more_and_loses_nothing),

        TEST(the_doorbell_is_rung_once_for_a_sleeping_reader),
        TEST(scribbling_reaches_nothing_outside_the_region),
        TEST(scribbled_small_messages_reach_nothing_outside_the_region),
    };

    print_message("seed %d\n", SEED);
    verbs_guard_install();
    sigaction(SIGSEGV, NULL, &guard);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
