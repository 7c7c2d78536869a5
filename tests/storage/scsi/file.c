/* A disk on a real file: which commands reach fdatasync, and what its failure does. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "storage/scsi/disk.h"

static struct scsi_target target = {.name = "iqn.2026-01.com.example:disk"};
static struct scsi_nexus nexus;
static int syncs, sync_error;
static uint8_t first_byte_at_sync;

int __wrap_fdatasync(int fd)
{
    syncs++;
    assert_int_equal(pread(fd, &first_byte_at_sync, 1, 0), 1);
    errno = sync_error;
    return sync_error ? -1 : 0;
}

static int open_disk(void **state)
{
    char path[] = "/tmp/verbena-scsi-XXXXXX";
    struct scsi_store store;
    const char *reason;
    int fd = mkstemp(path);

    assert_int_equal(ftruncate(fd, 4096), 0);
    assert_int_equal(scsi_file_open(&store, path, false, 0, &reason), 0);
    unlink(path);
    close(fd);
    assert_null(scsi_target_add(&target, &store));
    scsi_nexus_init(&nexus, &target, SCSI_TRANSFER_MAX);
    nexus.power_on_reported[0] = true;
    syncs = sync_error = 0;
    return 0;
}

static int close_disk(void **state)
{
    scsi_target_close(&target);
    return 0;
}

/* Runs a command of ten bytes on block 0, with data that is all `byte`. Returns its sense code. */
static uint32_t run(uint8_t opcode, uint8_t flags, uint8_t byte)
{
    uint8_t data[512];
    struct scsi_command command = {.cdb = {opcode, flags, [8] = 1}, .offered = 512, .data = data};

    memset(data, byte, sizeof(data));
    if (scsi_prepare(&command, &nexus) && !scsi_try(&command))
        scsi_execute(&command);
    return scsi_sense_code(command.sense, command.sense_length);
}

static void the_data_is_in_the_file_before_the_sync(void **state)
{
    assert_int_equal(run(SCSI_WRITE_10, 0, 1), 0);
    assert_int_equal(syncs, 0);
    assert_int_equal(run(SCSI_SYNC_CACHE_10, 0, 0), 0);
    assert_true(syncs == 1 && first_byte_at_sync == 1);
    assert_int_equal(run(SCSI_WRITE_10, SCSI_FUA, 2), 0);
    assert_true(syncs == 2 && first_byte_at_sync == 2);
    assert_int_equal(run(SCSI_WRITE_VERIFY_10, 0, 3), 0);
    assert_true(syncs == 3 && first_byte_at_sync == 3);
}

static void no_flush_succeeds_after_one_has_failed(void **state)
{
    sync_error = EIO;
    assert_int_equal(run(SCSI_WRITE_10, SCSI_FUA, 1), 0x030c00);
    sync_error = 0;
    assert_int_equal(run(SCSI_SYNC_CACHE_10, 0, 0), 0x030c00);
    assert_int_equal(scsi_target_flush(&target), -EIO);
    assert_int_equal(run(SCSI_READ_10, 0, 0), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_data_is_in_the_file_before_the_sync, open_disk,
                                        close_disk),
        cmocka_unit_test_setup_teardown(no_flush_succeeds_after_one_has_failed, open_disk,
                                        close_disk),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
