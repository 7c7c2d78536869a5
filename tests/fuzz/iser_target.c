/* uses: iser */
/* PDUs for the target, from the login on, down to its SCSI disk. The first byte sets the scene. */
#undef NDEBUG
#include <assert.h>

#include "fuzz/iser_fuzz.h"
#include "storage/iser/target/target.h"

enum {
    RDMA = 1,
    LOGGED_IN = 2,
    WITH_CHAP = 4,
    SLOW_LINK = 8
};

#define NAME "iqn.2026-01.com.example:disk"

static uint8_t disk[64 << 10];

static int disk_read(void *context, void *data, size_t length, uint64_t offset)
{
    assert(offset <= sizeof(disk) && length <= sizeof(disk) - offset);
    memcpy(data, disk + offset, length);
    return offset == 512 ? -EIO : 0;
}

static int disk_write(void *context, const void *data, size_t length, uint64_t offset)
{
    assert(offset <= sizeof(disk) && length <= sizeof(disk) - offset);
    memcpy(disk + offset, data, length);
    return offset == 512 ? -ENOSPC : 0;
}

static int disk_discard(void *context, uint64_t length, uint64_t offset)
{
    assert(offset <= sizeof(disk) && length <= sizeof(disk) - offset);
    return -EOPNOTSUPP;
}

static void ignore(void *context, const char *line)
{
    assert(!strchr(line, '\n') && !strchr(line, '\033'));
}

static void log_in(struct iser_link *link)
{
    static const char text[] = "InitiatorName=i\0TargetName=" NAME "\0RDMAExtensions=Yes\0"
                               "InitialR2T=No\0MaxBurstLength=1024\0"
                               "TaggedBufferForSolicitedDataOnly=No";
    uint8_t bhs[ISCSI_BHS] = {ISCSI_LOGIN | ISCSI_IMMEDIATE, 0x87};

    link->handler->received(link->owner,
                            &(struct iser_pdu){bhs, (const uint8_t *)text, sizeof(text)});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct verbena_iser_store store = {
        .read = disk_read, .write = disk_write, .discard = disk_discard};

    if (!size)
        return 0;
    struct verbena_iser_target *target = verbena_iser_target_new(NAME);
    struct iser_link *link = fake_link(data[0] & RDMA);
    target->workers.limit = 0;
    verbena_iser_target_set_log(target, ignore, NULL);
    verbena_iser_target_add_store(target, &store, sizeof(store), NULL, sizeof(disk), 0);
    store.write = NULL;
    store.try_read = disk_read;
    verbena_iser_target_add_store(target, &store, sizeof(store), NULL, sizeof(disk), 4096);
    if (data[0] & WITH_CHAP) {
        verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_USER, "me");
        verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_SECRET, "secret");
    }
    iser_connection_start(target, link);
    struct iser_connection *connection = link->owner;
    if (data[0] & LOGGED_IN)
        log_in(link);
    connection->nexus.power_on_reported[0] = true;

    for (size_t at = 1, taken, turn = 0; (taken = fake_feed(link, data + at, size - at));
         at += taken) {
        /* No input can know the answer to a random challenge. */
        assert(!(data[0] & WITH_CHAP) || !connection->task_count);
        if (data[0] & SLOW_LINK && ++turn % 4)
            continue;
        fake_finish(link);
        iser_target_step(target, false);
        if (!target->connection_count)
            break;
    }
    if (target->connection_count)
        iser_link_fail(link, ECONNRESET, "the input has ended");
    for (int turns = 0; target->connection_count; turns++) {
        assert(turns < 4);
        iser_target_step(target, false);
    }
    assert(!target->aborting);
    verbena_iser_target_free(target);
    return 0;
}
