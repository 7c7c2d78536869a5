/* libverbena-iser through its public calls. Usage: iser_api iser|iscsi ADDRESS */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "api_rig.h"

#define PENDING 1
#define FUA 0x08

enum {
    READ_10 = 0x28,
    WRITE_10 = 0x2a,
    SYNC_CACHE = 0x35,
    INQUIRY = 0x12
};

static uint8_t data[DISK_SIZE];

static void fill(size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        data[i] = (uint8_t)(((uint32_t)i + seed) * 2654435761U >> 24);
}

static void note(struct verbena_iser_command *command, int result, void *context)
{
    assert_int_equal(*(int *)context, PENDING);
    *(int *)context = result;
}

/* A command of ten bytes, whose data lies in `data` where it lies on the disk. */
static struct verbena_iser_command *make(struct verbena_iser_session *session, uint8_t opcode,
                                         uint8_t flags, uint16_t lba, uint16_t blocks)
{
    uint8_t cdb[10] = {opcode, flags, 0, 0, lba >> 8, lba & 255, 0, blocks >> 8, blocks & 255};
    struct verbena_iser_command *command = verbena_iser_command_new(session);

    assert_int_equal(verbena_iser_command_set(command, 0, cdb, sizeof(cdb),
                                              opcode == WRITE_10 ? VERBENA_ISER_TO_TARGET
                                                                 : VERBENA_ISER_FROM_TARGET,
                                              data + 512 * lba, 512 * blocks),
                     0);
    return command;
}

static struct verbena_iser_command *start(uint8_t opcode, uint8_t flags, uint16_t lba,
                                          uint16_t blocks, int *result)
{
    struct verbena_iser_command *command = make(rig.session, opcode, flags, lba, blocks);

    *result = PENDING;
    assert_int_equal(verbena_iser_submit(command, note, result), 0);
    return command;
}

static void drain(void)
{
    while (verbena_iser_process(rig.session, -1) > 0)
        ;
}

static void found(void *context, const char *name, const char *address)
{
    snprintf(context, 128, "%s://%s/%s/0", rig.scheme, address, name);
}

static void discovery_names_the_target_and_its_luns(void **state)
{
    struct verbena_iser_lun_info info;
    char url[128] = "";
    uint32_t luns[2], rdma;

    assert_int_equal(verbena_iser_discover(rig.session, rig.url, found, url), -EISCONN);
    assert_int_equal(verbena_iser_logout(rig.session), 0);
    assert_int_equal(verbena_iser_nop(rig.session), -ENOTCONN);
    assert_int_equal(verbena_iser_discover(rig.session, rig.url, found, url), 1);
    assert_string_equal(url, rig.url);
    assert_int_equal(verbena_iser_login(rig.session, url), 0);
    assert_int_equal(verbena_iser_negotiated(rig.session, "RDMAExtensions", &rdma), 0);
    assert_int_equal(rdma, !strcmp(rig.scheme, "iser"));
    assert_int_equal(verbena_iser_luns(rig.session, luns, 2), 1);
    assert_int_equal(verbena_iser_lun_info(rig.session, luns[0], &info, sizeof(info)), 0);
    assert_int_equal(info.size, DISK_SIZE);
    assert_true(info.write_cache && !info.thin && !info.read_only);
    assert_int_equal(verbena_iser_lun_info(rig.session, 1, &info, sizeof(info)), -ENXIO);
}

static void every_size_arrives_with_and_without_registering(void **state)
{
    static const size_t sizes[] = {512, 8192, 8704, 65536, 66048, 262656, (3 << 20) + 512};

    for (int registered = 0; registered < 2; registered++) {
        for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
            uint64_t offset = 1536 * i;

            fill(sizes[i], (uint32_t)(i + 100 * registered));
            assert_int_equal(verbena_iser_write(rig.session, 0, data, sizes[i], offset), 0);
            rig_entered(WRITE);
            assert_memory_equal(rig.disk + offset, data, sizes[i]);
            memset(data, 0, sizes[i]);
            assert_int_equal(verbena_iser_read(rig.session, 0, data, sizes[i], offset), 0);
            assert_memory_equal(rig.disk + offset, data, sizes[i]);
        }
        assert_int_equal(registered ? verbena_iser_unregister(rig.session, data)
                                    : verbena_iser_register(rig.session, data, 4 << 20),
                         0);
    }
    unsigned writes = rig_entered(WRITE);
    assert_int_equal(verbena_iser_write(rig.session, 0, data, DISK_SIZE, 512), -ERANGE);
    assert_int_equal(verbena_iser_write(rig.session, 0, data, 100, 0), -EINVAL);
    assert_int_equal(rig_entered(WRITE), writes);
}

static void more_commands_than_the_window_finish_through_the_descriptor(void **state)
{
    enum {
        COUNT = 500,
        BLOCKS = 24
    };
    struct pollfd watch = {verbena_iser_fd(rig.session), POLLIN, 0};
    static int results[COUNT];

    fill(COUNT * BLOCKS * 512, 7);
    for (int i = 0; i < COUNT; i++)
        start(WRITE_10, 0, (uint16_t)(i * BLOCKS), BLOCKS, &results[i]);
    for (int ended = 0; ended < COUNT; ended += verbena_iser_process(rig.session, 0))
        assert_int_equal(poll(&watch, 1, PATIENCE_MS), 1);
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(results[i], 0);
    assert_int_equal(rig_entered(WRITE), COUNT);
    assert_memory_equal(rig.disk, data, COUNT * BLOCKS * 512);
    /* And then it falls quiet. */
    for (int turns = 0; poll(&watch, 1, 0); turns++) {
        assert_true(turns < 100);
        verbena_iser_process(rig.session, 0);
    }
}

static void any_cdb_returns_sense_and_residuals(void **state)
{
    struct verbena_iser_command *command = make(rig.session, READ_10, 0, DISK_SIZE / 512 - 1, 1);
    const uint8_t inquiry[6] = {INQUIRY, [4] = 200}, two[10] = {READ_10, [8] = 2}, odd[6] = {0x06};
    const uint8_t past[10] = {READ_10, [4] = 0x80, [8] = 1}, *sense;
    size_t length;

    assert_int_equal(verbena_iser_execute(command), 0);
    verbena_iser_command_set(command, 0, inquiry, 6, VERBENA_ISER_FROM_TARGET, data, 200);
    assert_int_equal(verbena_iser_execute(command), 0);
    assert_int_equal(verbena_iser_residual(command), 200 - (data[4] + 5));
    verbena_iser_command_set(command, 0, two, 10, VERBENA_ISER_FROM_TARGET, data, 512);
    assert_int_equal(verbena_iser_execute(command), 0);
    assert_true(verbena_iser_residual(command) == -512);
    verbena_iser_command_set(command, 0, odd, 6, VERBENA_ISER_NO_DATA, NULL, 0);
    assert_int_equal(verbena_iser_execute(command), -EREMOTEIO);
    assert_int_equal(verbena_iser_sense(command, NULL, NULL), 0x052000);
    verbena_iser_command_set(command, 0, past, 10, VERBENA_ISER_FROM_TARGET, data, 512);
    assert_int_equal(verbena_iser_execute(command), -EREMOTEIO);
    assert_int_equal(verbena_iser_status(command), 2);
    assert_int_equal(verbena_iser_sense(command, &sense, &length), 0x052100);
    assert_true(length == 18 && sense[0] == 0x70);
    assert_non_null(strstr(verbena_iser_error(rig.session), "out of range"));
}

/* Answers come in order, so one that had been sent would arrive before the NOP's. */
static void the_reply_waits_for_the_sync(void **state)
{
    static const uint8_t commands[][3] = {{WRITE_10, FUA, 8}, {SYNC_CACHE, 0, 0}};
    int result;

    assert_int_equal(verbena_iser_execute(make(rig.session, WRITE_10, 0, 0, 8)), 0);
    assert_int_equal(rig_entered(FLUSH), 0);
    for (unsigned i = 0; i < 2; i++) {
        rig_hold(FLUSH, true);
        start(commands[i][0], commands[i][1], 0, commands[i][2], &result);
        rig_await_entered(FLUSH, i + 1);
        assert_int_equal(rig_entered(WRITE), 2);
        assert_int_equal(verbena_iser_nop(rig.session), 0);
        assert_int_equal(result, PENDING);
        rig_hold(FLUSH, false);
        drain();
        assert_int_equal(result, 0);
    }
}

static void a_failure_of_the_store_becomes_sense_data(void **state)
{
    static const struct {
        enum call call;
        int error;
        uint8_t opcode, flags, blocks;
        uint32_t sense;
    } cases[] = {
        {READ, -EIO, READ_10, 0, 1, 0x031100},        {WRITE, -EIO, WRITE_10, 0, 1, 0x030c00},
        {WRITE, -ENOSPC, WRITE_10, 0, 99, 0x072707},  {FLUSH, -EIO, WRITE_10, FUA, 1, 0x030c00},
        {FLUSH, -ENOSPC, SYNC_CACHE, 0, 0, 0x072707},
    };

    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        struct verbena_iser_command *command =
            make(rig.session, cases[i].opcode, cases[i].flags, 0, cases[i].blocks);

        rig_fail(cases[i].call, cases[i].error);
        assert_int_equal(verbena_iser_execute(command), -EREMOTEIO);
        assert_int_equal(verbena_iser_sense(command, NULL, NULL), cases[i].sense);
        rig_fail(cases[i].call, 0);
        assert_int_equal(verbena_iser_execute(command), 0);
    }
}

static void release_reads(struct verbena_iser_command *command, int result, void *context)
{
    assert_int_equal(verbena_iser_nop(rig.session), -EDEADLK);
    rig_hold(READ, false);
}

/*
 * Lets the held read go once the target has had the next request. A callback submits a command that
 * waits in the queue, and so leaves only after that request.
 */
static void submit_release(struct verbena_iser_command *command, int result, void *context)
{
    assert_int_equal(verbena_iser_submit(command, release_reads, NULL), 0);
}

static void release_after_next_request(void)
{
    struct verbena_iser_command *command = verbena_iser_command_new(rig.session);

    /* LUN 1 does not exist, so no reset touches it. */
    verbena_iser_command_set(command, 1, (uint8_t[6]){0}, 6, VERBENA_ISER_NO_DATA, NULL, 0);
    assert_int_equal(verbena_iser_submit(command, submit_release, NULL), 0);
}

static void abort_ends_one_command(void **state)
{
    int aborted, other;

    rig_hold(READ, true);
    struct verbena_iser_command *command = start(READ_10, 0, 0, 1, &aborted);
    start(READ_10, 0, 1, 1, &other);
    rig_await_entered(READ, 2);
    assert_int_equal(verbena_iser_command_free(command), -EBUSY);
    release_after_next_request();
    assert_int_equal(verbena_iser_abort(command), 0);
    assert_int_equal(aborted, -ECANCELED);
    drain();
    assert_int_equal(other, 0);
    assert_int_equal(verbena_iser_execute(command), 0);
}

static void reset_ends_everyones_commands_and_raises_attention(void **state)
{
    struct verbena_iser_session *other = rig_log_in();
    struct verbena_iser_command *theirs = make(other, READ_10, 0, 1, 1);
    int our_result, their_result = PENDING;

    verbena_iser_set_number(other, VERBENA_ISER_REPORT_ATTENTION, 1);
    rig_hold(READ, true);
    verbena_iser_submit(theirs, note, &their_result);
    struct verbena_iser_command *ours = start(READ_10, 0, 0, 1, &our_result);
    rig_await_entered(READ, 2);
    release_after_next_request();
    assert_int_equal(verbena_iser_reset_lun(rig.session, 0), 0);
    assert_int_equal(our_result, -ECANCELED);
    assert_int_equal(verbena_iser_process(other, -1), 1);
    assert_int_equal(verbena_iser_status(theirs), 0x40); /* TASK ABORTED */
    assert_int_equal(verbena_iser_execute(theirs), -EREMOTEIO);
    assert_int_equal(verbena_iser_sense(theirs, NULL, NULL), 0x062903);
    assert_int_equal(verbena_iser_execute(theirs), 0);
    assert_int_equal(verbena_iser_execute(ours), 0); /* sent again in silence */
    assert_int_equal(verbena_iser_reset_lun(rig.session, 9), -ENXIO);
    verbena_iser_session_free(other);
}

static void a_command_that_hangs_times_out(void **state)
{
    rig_hold(READ, true);
    verbena_iser_set_number(rig.session, VERBENA_ISER_TIMEOUT_MS, 50);
    assert_int_equal(verbena_iser_execute(make(rig.session, READ_10, 0, 0, 1)), -ETIMEDOUT);
    assert_non_null(strstr(verbena_iser_error(rig.session), "did not answer"));
    assert_int_equal(verbena_iser_nop(rig.session), -ENOTCONN);
}

/* A write that was given up must not land on top of one that came after it. */
static void a_new_login_waits_for_the_old_sessions_writes(void **state)
{
    int result;

    rig_hold(WRITE, true);
    verbena_iser_set_number(rig.session, VERBENA_ISER_RECONNECT_MS, PATIENCE_MS);
    verbena_iser_set_number(rig.session, VERBENA_ISER_TIMEOUT_MS, 100);
    start(WRITE_10, 0, 0, 1, &result);
    verbena_iser_set_number(rig.session, VERBENA_ISER_TIMEOUT_MS, PATIENCE_MS);
    rig_await_entered(WRITE, 1);
    drain();
    assert_int_equal(result, -ETIMEDOUT);
    assert_int_equal(verbena_iser_nop(rig.session), 0);
    start(READ_10, 0, 0, 1, &result);
    assert_int_equal(verbena_iser_nop(rig.session), 0);
    assert_int_equal(verbena_iser_nop(rig.session), 0);
    assert_int_equal(rig_entered(READ), 0);
    rig_hold(WRITE, false);
    drain();
    assert_int_equal(result, 0);
}

static void commands_outlive_a_restart_of_the_target(void **state)
{
    int results[8];

    verbena_iser_set_number(rig.session, VERBENA_ISER_RECONNECT_MS, PATIENCE_MS);
    assert_int_equal(verbena_iser_register(rig.session, data, 1 << 20), 0);
    fill(1 << 20, 3);
    rig_stop_target();
    for (int i = 0; i < 8; i++)
        start(WRITE_10, 0, (uint16_t)(256 * i), 256, &results[i]);
    assert_int_equal(verbena_iser_process(rig.session, 20), 0);
    assert_int_equal(verbena_iser_unregister(rig.session, data), -EBUSY);
    rig_start_target();
    drain();
    for (int i = 0; i < 8; i++)
        assert_int_equal(results[i], 0);
    assert_int_equal(rig_entered(WRITE), 8);
    assert_memory_equal(rig.disk, data, 1 << 20);
}

static void a_flush_fails_once_after_a_restart_with_unflushed_writes(void **state)
{
    verbena_iser_set_number(rig.session, VERBENA_ISER_RECONNECT_MS, PATIENCE_MS);
    for (int flushed = 0; flushed < 2; flushed++) {
        assert_int_equal(verbena_iser_write(rig.session, 0, data, 512, 0), 0);
        if (flushed)
            assert_int_equal(verbena_iser_flush(rig.session, 0), 0);
        rig_stop_target();
        rig_start_target();
        assert_int_equal(verbena_iser_flush(rig.session, 0), flushed ? 0 : -ESTALE);
        assert_int_equal(verbena_iser_flush(rig.session, 0), 0);
    }
}

static void a_new_connection_to_the_same_target_loses_no_write(void **state)
{
    assert_int_equal(verbena_iser_write(rig.session, 0, data, 512, 0), 0);
    assert_int_equal(verbena_iser_logout(rig.session), 0);
    assert_int_equal(verbena_iser_login(rig.session, rig.url), 0);
    assert_int_equal(verbena_iser_flush(rig.session, 0), 0);
}

static void reconnecting_gives_up_in_time(void **state)
{
    verbena_iser_set_number(rig.session, VERBENA_ISER_RECONNECT_MS, 50);
    rig_stop_target();
    assert_true(verbena_iser_execute(make(rig.session, READ_10, 0, 0, 1)) < 0);
    assert_int_equal(verbena_iser_nop(rig.session), -ENOTCONN);
    assert_int_equal(verbena_iser_login(rig.session, rig.url), -ECONNREFUSED);
}

int main(int argc, char **argv)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, rig_up, rig_down)
    const struct CMUnitTest tests[] = {
        TEST(discovery_names_the_target_and_its_luns),
        TEST(every_size_arrives_with_and_without_registering),
        TEST(more_commands_than_the_window_finish_through_the_descriptor),
        TEST(any_cdb_returns_sense_and_residuals),
        TEST(the_reply_waits_for_the_sync),
        TEST(a_failure_of_the_store_becomes_sense_data),
        TEST(abort_ends_one_command),
        TEST(reset_ends_everyones_commands_and_raises_attention),
        TEST(a_command_that_hangs_times_out),
        TEST(a_new_login_waits_for_the_old_sessions_writes),
        TEST(commands_outlive_a_restart_of_the_target),
        TEST(a_flush_fails_once_after_a_restart_with_unflushed_writes),
        TEST(a_new_connection_to_the_same_target_loses_no_write),
        TEST(reconnecting_gives_up_in_time),
    };

    if (argc != 3)
        return 2;
    rig.scheme = argv[1];
    rig.address = argv[2];
    return cmocka_run_group_tests(tests, NULL, NULL);
}
