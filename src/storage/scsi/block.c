/* The commands that reach the store (SBC-3). */
#include <errno.h>
#include <string.h>

#include "storage/scsi/operation.h"

#define CHUNK 65536 /* how much is compared or filled at a time */

/* Bits of byte 1 */
#define PROTECT 0xe0
#define SAME_ANCHOR 0x10
#define SAME_OBSOLETE 0x06
#define SAME_NO_DATA 0x01

enum byte_check {
    CHECK_MEDIUM,
    CHECK_DATA,
    CHECK_RESERVED,
    CHECK_ONE_BLOCK
};

static enum byte_check byte_check(const struct scsi_command *command)
{
    return command->cdb[1] >> 1 & 3;
}

/* Byte 1, where it holds flags: in a six-byte CDB it is part of the address. */
static uint8_t flags(const struct scsi_command *command)
{
    return scsi_cdb_length(command->cdb[0]) == 6 ? 0 : command->cdb[1];
}

static uint64_t bytes(const struct scsi_command *command, uint64_t blocks)
{
    return blocks * command->disk->store.block_size;
}

static bool in_range(struct scsi_command *command, uint64_t lba, uint64_t blocks)
{
    uint64_t capacity = command->disk->blocks;

    return (lba <= capacity && blocks <= capacity - lba) ||
           scsi_fail(command, SCSI_LBA_OUT_OF_RANGE);
}

/* Where the CDB has its number of blocks. */
static unsigned count_field(const struct scsi_command *command)
{
    static const uint8_t by_length[] = {[6] = 4, [10] = 7, [12] = 6, [16] = 10};

    return by_length[scsi_cdb_length(command->cdb[0])];
}

bool scsi_prepare_range(struct scsi_command *command)
{
    const uint8_t *cdb = command->cdb, *count = cdb + count_field(command);
    unsigned length = scsi_cdb_length(cdb[0]);

    if (length == 6) {
        command->lba = wire_get24(cdb + 1) & 0x1fffff;
        command->blocks = *count ? *count : 256;
    } else {
        command->lba = length == 16 ? wire_get64(cdb + 2) : wire_get32(cdb + 2);
        command->blocks = length == 10 ? wire_get16(count) : wire_get32(count);
    }
    return in_range(command, command->lba, command->blocks);
}

static bool prepare_transfer(struct scsi_command *command, enum scsi_direction direction)
{
    if (flags(command) & PROTECT)
        return scsi_fail_field(command, 1);
    if (!scsi_prepare_range(command))
        return false;
    if (bytes(command, command->blocks) > SCSI_TRANSFER_MAX)
        return scsi_fail_field(command, count_field(command));
    command->direction = direction;
    if (direction != SCSI_NO_DATA)
        command->length = (uint32_t)bytes(command, command->blocks);
    return true;
}

/* Turns the store's answer into the command's. */
static bool stored(struct scsi_command *command, int error, enum scsi_sense otherwise)
{
    if (!error)
        return true;
    command->store_error = error;
    if (error == -ENOSPC || error == -EDQUOT || error == -EFBIG)
        return scsi_fail(command, SCSI_OUT_OF_SPACE);
    return scsi_fail(command, error == -EROFS ? SCSI_WRITE_PROTECTED : otherwise);
}

static bool load(struct scsi_command *command, void *data, size_t length, uint64_t offset)
{
    const struct scsi_store *store = &command->disk->store;

    return !length ||
           stored(command, store->ops.read(store->context, data, length, offset), SCSI_READ_ERROR);
}

static bool save(struct scsi_command *command, const void *data, size_t length, uint64_t offset)
{
    const struct scsi_store *store = &command->disk->store;

    return !length || stored(command, store->ops.write(store->context, data, length, offset),
                             SCSI_WRITE_ERROR);
}

static bool flush(struct scsi_command *command)
{
    const struct scsi_store *store = &command->disk->store;

    return !store->ops.flush || stored(command, store->ops.flush(store->context), SCSI_WRITE_ERROR);
}

/* Reading and writing */

bool scsi_prepare_read(struct scsi_command *command)
{
    return prepare_transfer(command, SCSI_DATA_IN);
}

bool scsi_try_read(struct scsi_command *command)
{
    const struct scsi_store *store = &command->disk->store;

    return store->ops.try_read && command->length && !(flags(command) & SCSI_FUA) &&
           !store->ops.try_read(store->context, command->data, command->length,
                                bytes(command, command->lba));
}

void scsi_read(struct scsi_command *command)
{
    if (!(flags(command) & SCSI_FUA) || flush(command))
        load(command, command->data, command->length, bytes(command, command->lba));
}

bool scsi_prepare_write(struct scsi_command *command)
{
    return prepare_transfer(command, SCSI_DATA_OUT);
}

/* The whole blocks of data-out. If the initiator offered too few, the residual tells it so. */
static uint32_t received(const struct scsi_command *command)
{
    return UTIL_MIN(command->length, command->offered) & ~(command->disk->store.block_size - 1);
}

void scsi_write(struct scsi_command *command)
{
    if (save(command, command->data, received(command), bytes(command, command->lba)) &&
        flags(command) & SCSI_FUA)
        flush(command);
}

void scsi_sync_cache(struct scsi_command *command)
{
    flush(command);
}

/* The disk never stops, and has no medium to eject; the command only flushes it. */
bool scsi_prepare_start_stop(struct scsi_command *command)
{
    bool ejects = (command->cdb[4] & 0xf2) == 0x02;

    return !ejects || scsi_fail_field(command, 4);
}

/* Verifying */

/* Reads `length` bytes, and compares them with the data-out, which repeats after `period`. */
static bool compare(struct scsi_command *command, uint32_t length, uint32_t period)
{
    uint8_t chunk[CHUNK];
    uint32_t block = command->disk->store.block_size;

    for (uint32_t done = 0; done < length; done += CHUNK) {
        uint32_t count = UTIL_MIN(length - done, CHUNK);

        if (!load(command, chunk, count, bytes(command, command->lba) + done))
            return false;
        for (uint32_t at = 0; period && at < count; at += block) {
            const uint8_t *expected = command->data + (done + at) % period;

            if (!memcmp(chunk + at, expected, block))
                continue;
            uint32_t same = 0;
            while (chunk[at + same] == expected[same])
                same++;
            return scsi_fail_compare(command, (done + at) % period + same);
        }
    }
    return true;
}

bool scsi_prepare_verify(struct scsi_command *command)
{
    enum byte_check check = byte_check(command);

    if (check == CHECK_RESERVED)
        return scsi_fail_field(command, 1);
    if (!prepare_transfer(command, check == CHECK_MEDIUM ? SCSI_NO_DATA : SCSI_DATA_OUT))
        return false;
    if (check == CHECK_ONE_BLOCK && command->blocks)
        command->length = command->disk->store.block_size;
    return command->offered >= command->length || scsi_fail(command, SCSI_INVALID_FIELD_IN_IU);
}

void scsi_verify(struct scsi_command *command)
{
    compare(command, (uint32_t)bytes(command, command->blocks), command->length);
}

bool scsi_prepare_write_verify(struct scsi_command *command)
{
    return byte_check(command) > CHECK_DATA ? scsi_fail_field(command, 1)
                                            : scsi_prepare_write(command);
}

void scsi_write_verify(struct scsi_command *command)
{
    uint32_t length = received(command);

    if (save(command, command->data, length, bytes(command, command->lba)) && flush(command))
        compare(command, length, byte_check(command) == CHECK_DATA ? length : 0);
}

/* Atomic updates */

bool scsi_prepare_compare_write(struct scsi_command *command)
{
    if (!scsi_prepare_write(command))
        return false;
    command->length *= 2; /* what to compare, and then what to write */
    return (command->blocks <= SCSI_COMPARE_MAX && command->offered == command->length) ||
           scsi_fail_field(command, 13);
}

void scsi_compare_write(struct scsi_command *command)
{
    uint32_t half = command->length / 2;

    if (half && compare(command, half, half) &&
        save(command, command->data + half, half, bytes(command, command->lba)) &&
        flags(command) & SCSI_FUA)
        flush(command);
}

void scsi_or_write(struct scsi_command *command)
{
    uint8_t chunk[CHUNK];

    for (uint32_t done = 0, length = received(command); done < length; done += CHUNK) {
        uint32_t count = UTIL_MIN(length - done, CHUNK);

        if (!load(command, chunk, count, bytes(command, command->lba) + done))
            return;
        for (uint32_t i = 0; i < count; i++)
            command->data[done + i] |= chunk[i];
    }
    scsi_write(command);
}

/* Provisioning */

/* Writes one block again and again; NULL is a block of zeros. */
static bool fill(struct scsi_command *command, const uint8_t *block, uint64_t lba, uint64_t blocks)
{
    uint8_t chunk[CHUNK] = {0};
    uint32_t size = command->disk->store.block_size;
    uint64_t end = bytes(command, lba + blocks);

    for (uint32_t at = 0; block && at < CHUNK; at += size)
        memcpy(chunk + at, block, size);
    for (uint64_t offset = bytes(command, lba); offset < end; offset += CHUNK)
        if (!save(command, chunk, UTIL_MIN(end - offset, CHUNK), offset))
            return false;
    return true;
}

/* We promise that unmapped blocks read as zeros (LBPRZ), whatever the store can do. */
static bool discard(struct scsi_command *command, uint64_t lba, uint64_t blocks)
{
    const struct scsi_store *store = &command->disk->store;
    int error = -EOPNOTSUPP;

    if (blocks && store->ops.discard)
        error = store->ops.discard(store->context, bytes(command, blocks), bytes(command, lba));
    return error == -EOPNOTSUPP ? fill(command, NULL, lba, blocks)
                                : stored(command, error, SCSI_WRITE_ERROR);
}

bool scsi_prepare_write_same(struct scsi_command *command)
{
    uint8_t refused = PROTECT | SAME_ANCHOR | SAME_OBSOLETE;

    if (command->cdb[0] == SCSI_WRITE_SAME_10)
        refused |= SAME_NO_DATA;
    if (flags(command) & refused)
        return scsi_fail_field(command, 1);
    if (!scsi_prepare_range(command))
        return false;
    if (!command->blocks || command->blocks > SCSI_WRITE_SAME_MAX)
        return scsi_fail_field(command, count_field(command));
    if (!(flags(command) & SAME_NO_DATA)) {
        command->direction = SCSI_DATA_OUT;
        command->length = command->disk->store.block_size;
    }
    return command->offered == command->length || scsi_fail(command, SCSI_INVALID_FIELD_IN_IU);
}

void scsi_write_same(struct scsi_command *command)
{
    const uint8_t *block = command->length ? command->data : NULL;
    bool zeros = !block || (!block[0] && !memcmp(block, block + 1, command->length - 1));

    if (zeros && flags(command) & SCSI_SAME_UNMAP)
        discard(command, command->lba, command->blocks);
    else
        fill(command, block, command->lba, command->blocks);
}

bool scsi_prepare_unmap(struct scsi_command *command)
{
    uint16_t length = wire_get16(command->cdb + 7);

    if (command->cdb[1] & 1) /* ANCHOR */
        return scsi_fail_field(command, 1);
    if (length && length < 8)
        return scsi_fail(command, SCSI_PARAMETER_LIST_LENGTH);
    return scsi_expect_list(command, length);
}

void scsi_unmap(struct scsi_command *command)
{
    if (!command->length)
        return;
    const uint8_t *first = command->data + 8;
    size_t count = UTIL_MIN(wire_get16(command->data + 2), command->length - 8) / 16;
    uint64_t total = 0;

    /* A list with one bad range unmaps nothing. */
    for (const uint8_t *range = first; range < first + 16 * count; range += 16) {
        if (!in_range(command, wire_get64(range), wire_get32(range + 8)))
            return;
        total += wire_get32(range + 8);
    }
    if (count > SCSI_UNMAP_RANGES_MAX || total > SCSI_UNMAP_BLOCKS_MAX) {
        scsi_fail(command, SCSI_INVALID_FIELD_IN_LIST);
        return;
    }
    for (const uint8_t *range = first; range < first + 16 * count; range += 16)
        if (!discard(command, wire_get64(range), wire_get32(range + 8)))
            return;
}

bool scsi_prepare_lba_status(struct scsi_command *command)
{
    command->lba = wire_get64(command->cdb + 2);
    return in_range(command, command->lba, 1) &&
           scsi_expect_reply(command, wire_get32(command->cdb + 10));
}

/* Reports one extent. Whatever is in doubt counts as mapped, which is always safe to say. */
void scsi_lba_status(struct scsi_command *command)
{
    const struct scsi_store *store = &command->disk->store;
    uint64_t end = UINT64_MAX, last = bytes(command, command->disk->blocks);
    bool allocated = true;
    uint8_t data[24] = {[3] = 20};

    if (store->ops.extent &&
        !stored(command,
                store->ops.extent(store->context, bytes(command, command->lba), &allocated, &end),
                SCSI_READ_ERROR))
        return;
    end = UTIL_MIN(end, last) / store->block_size;
    if (end <= command->lba) {
        end = command->lba + 1;
        allocated = true;
    }
    wire_put64(data + 8, command->lba);
    wire_put32(data + 16, (uint32_t)UTIL_MIN(end - command->lba, 1U << 31));
    data[20] = !allocated;
    scsi_reply(command, data, sizeof(data));
}
