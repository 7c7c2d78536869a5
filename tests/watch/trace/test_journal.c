/* The journal's writer against its reader, in one process. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/sealed.h"
#include "watch/journal/internal.h"
#include "watch/journal/reader.h"

#include <cmocka.h>

static struct journal journal;
static struct journal_reader reader;
static struct {
    uint64_t calls, failures, qps, bytes, requests;
} seen;

static void on_record(void *context UTIL_UNUSED, enum journal_lane lane,
                      const struct journal_record *record)
{
    char expected[32];

    if (lane == JOURNAL_FAILURES) {
        seen.failures++;
        return;
    }
    int length = snprintf(expected, sizeof(expected), "%" PRIu64 ":", seen.calls++);

    assert_memory_equal(((const struct journal_call *)record->data)->text, expected, length);
}

static void on_qp(void *context UTIL_UNUSED, const struct journal_statistics *qp)
{
    seen.qps++;
    seen.bytes += qp->posted.traffic[JOURNAL_SEND].bytes;
}

static void on_block(void *context UTIL_UNUSED, const struct journal_block *block)
{
    seen.requests += block->count;
}

static const struct journal_visitor visitor = {on_record, on_qp, on_block, NULL};

static int set_up(void **state UTIL_UNUSED)
{
    memset(&seen, 0, sizeof(seen));
    journal = (struct journal){0};
    int file = journal_create(&journal, JOURNAL_WANT_CALLS | JOURNAL_WANT_TIMELINE);
    void *memory = util_sealed_map(file, sizeof(struct journal_layout), PROT_READ | PROT_WRITE);

    close(file);
    return !memory || !journal_reader_open(&reader, memory);
}

static int tear_down(void **state UTIL_UNUSED)
{
    munmap(reader.memory, sizeof(*reader.memory));
    journal_forget(&journal);
    return reader.damage != NULL;
}

static struct journal_qp open_qp(void)
{
    struct journal_qp qp;

    journal_qp_open(&journal, &qp, &(struct journal_qp_info){.type = IBV_QPT_RC});
    return qp;
}

static void send_one(struct journal_qp *qp, enum ibv_wc_status status)
{
    journal_posted(qp, IBV_WR_SEND, 10, 1);
    journal_sent(qp, &(struct journal_request){.opcode = IBV_WR_SEND, .status = status}, 0);
}

static void record_call(uint64_t number, int padding)
{
    char text[2048];

    snprintf(text, sizeof(text), "%" PRIu64 ":%*s", number, padding, "");
    journal_call(&journal, 0, text);
}

static void test_records_of_any_size_survive_many_turns_of_a_lane(void **state UTIL_UNUSED)
{
    for (uint64_t i = 0; i < 40000; i++) {
        record_call(i, (int)(i * 37 % 1500));
        if (i % 1000 == 999)
            assert_true(journal_read(&reader, &visitor));
    }
    assert_int_equal(seen.calls, 40000);
    assert_false(journal_read(&reader, &visitor));
}

static void test_a_full_lane_drops_only_its_own_records_and_counts_them(void **state UTIL_UNUSED)
{
    struct journal_qp qp = open_qp();

    for (uint64_t i = 0; i < 10000; i++)
        record_call(i, 1100);
    send_one(&qp, IBV_WC_RETRY_EXC_ERR);
    send_one(&qp, IBV_WC_RETRY_EXC_ERR);
    journal_read_rest(&reader, &visitor);
    assert_in_range(seen.calls, 1, 9999);
    assert_int_equal(seen.calls + journal_total(&reader, JOURNAL_DROPPED + JOURNAL_CALLS), 10000);
    assert_int_equal(seen.failures, 1);
    assert_int_equal(seen.bytes, 20);
}

static void test_a_slot_is_used_again_only_after_it_is_read(void **state UTIL_UNUSED)
{
    for (int i = 0; i < 1000; i++) {
        struct journal_qp qp = open_qp();

        send_one(&qp, IBV_WC_SUCCESS);
        journal_qp_close(&qp);
        if (i % 10 == 9 && i < 990)
            journal_read(&reader, &visitor);
    }
    journal_read_rest(&reader, &visitor);
    assert_int_equal(reader.memory->header.slots_used, 10);
    assert_int_equal(seen.qps, 1000);
    assert_int_equal(seen.bytes, 10000);
}

static void test_a_late_qp_has_room_in_a_full_timeline(void **state UTIL_UNUSED)
{
    struct journal_qp early = open_qp(), late = open_qp();

    journal_limit_timeline(&reader, 1000);
    for (int i = 0; i < 5000; i++)
        send_one(&early, IBV_WC_SUCCESS);
    uint64_t before = (uint64_t)reader.memory->header.blocks_used * JOURNAL_BLOCK_REQUESTS;

    send_one(&late, IBV_WC_SUCCESS);
    journal_read_rest(&reader, &visitor);
    assert_in_range(before, 1000, 1100);
    assert_int_equal(seen.requests, before + 1);
}

static void test_what_a_child_inherits_does_not_reach_the_parents_journal(void **state UTIL_UNUSED)
{
    struct journal_qp qp = open_qp();

    send_one(&qp, IBV_WC_SUCCESS);
    journal_forget(&journal);
    send_one(&qp, IBV_WC_RETRY_EXC_ERR);
    journal_qp_close(&qp);
    journal_read_rest(&reader, &visitor);
    assert_int_equal(seen.bytes, 10);
    assert_int_equal(seen.failures, 0);
}

static void test_latency_buckets_are_an_eighth_wide(void **state UTIL_UNUSED)
{
    for (uint64_t time = 0; time < UINT64_C(250000000000); time += 1 + time / 50) {
        unsigned bucket = journal_latency_bucket(time);
        uint64_t floor = journal_latency_floor(bucket), next = journal_latency_floor(bucket + 1);

        assert_in_range(time, floor, next - 1);
        assert_in_range(next - floor, 16, UTIL_MAX(16, floor / 8));
    }
    assert_int_equal(journal_latency_bucket(UINT64_MAX), JOURNAL_LATENCY_BUCKETS - 1);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_records_of_any_size_survive_many_turns_of_a_lane),
        TEST(test_a_full_lane_drops_only_its_own_records_and_counts_them),
        TEST(test_a_slot_is_used_again_only_after_it_is_read),
        TEST(test_a_late_qp_has_room_in_a_full_timeline),
        TEST(test_what_a_child_inherits_does_not_reach_the_parents_journal),
        TEST(test_latency_buckets_are_an_eighth_wide),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
