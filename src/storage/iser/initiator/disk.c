/* The simple calls: SCSI commands for listing, describing, reading and writing disks. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/initiator/session.h"

#define TRANSFER_MOST (1U << 20)
#define TRANSFER_UNSTATED (512U << 10) /* what Linux's iSER initiator keeps to */
#define REPLY_MAX 252

struct reply {
    struct verbena_iser_command command;
    uint8_t data[REPLY_MAX]; /* zeros past what the target sent */
};

static int ask(struct verbena_iser_command *command, uint32_t lun, const uint8_t cdb[SCSI_CDB_MAX],
               uint8_t *data, size_t length)
{
    memset(data, 0, length);
    int error = verbena_iser_command_set(command, lun, cdb, SCSI_CDB_MAX, VERBENA_ISER_FROM_TARGET,
                                         data, length);
    return error ? error : verbena_iser_execute(command);
}

int verbena_iser_luns(struct verbena_iser_session *session, uint32_t *luns, size_t capacity)
{
    const size_t size = 8 * (SCSI_LUN_MAX + 2);
    uint8_t cdb[SCSI_CDB_MAX] = {SCSI_REPORT_LUNS}, *data = malloc(size);
    struct verbena_iser_command command;
    size_t count = 0;

    if (!data)
        return iser_session_fail(session, ENOMEM, "out of memory");
    iser_command_init(&command, session);
    wire_put32(cdb + 6, (uint32_t)size);
    int error = ask(&command, 0, cdb, data, size);
    size_t end = UTIL_MIN(8 + (size_t)wire_get32(data), size - UTIL_MAX(command.residual, 0));
    for (size_t at = 8; !error && at + 8 <= end; at += 8) {
        uint32_t lun = scsi_lun_decode(data + at);

        if (lun != SCSI_NO_LUN && count++ < capacity)
            luns[count - 1] = lun;
    }
    free(data);
    return error ? error : (int)count;
}

/* Describing a LUN */

static void take_text(char *out, size_t size, const uint8_t *field, size_t length)
{
    length = strnlen((const char *)field, length);
    for (; length && *field == ' '; length--)
        field++;
    length = UTIL_MIN(length, size - 1);
    while (length && field[length - 1] == ' ')
        length--;
    for (size_t i = 0; i < length; i++)
        out[i] = (char)(field[i] >= ' ' && field[i] <= '~' ? field[i] : '?');
    out[length] = '\0';
}

/* For what a target need not support: 1 if it answered, 0 if it declined, or a negative errno. */
static int ask_optional(struct reply *reply, uint32_t lun, const uint8_t cdb[SCSI_CDB_MAX],
                        size_t length)
{
    int error = ask(&reply->command, lun, cdb, reply->data, length);
    uint32_t sense = verbena_iser_sense(&reply->command, NULL, NULL);

    if (error == -EREMOTEIO && SCSI_SENSE_KEY(sense) == SCSI_KEY_ILLEGAL_REQUEST)
        return 0;
    return error ? error : 1;
}

static int ask_page(struct reply *reply, uint32_t lun, enum scsi_page page)
{
    return ask_optional(reply, lun, (uint8_t[SCSI_CDB_MAX]){SCSI_INQUIRY, 1, page, 0, REPLY_MAX},
                        REPLY_MAX);
}

static int identify(struct reply *reply, uint32_t lun, struct verbena_iser_lun_info *info)
{
    const uint8_t *data = reply->data;
    int result = ask_optional(reply, lun, (uint8_t[SCSI_CDB_MAX]){SCSI_INQUIRY, [4] = 36}, 36);

    if (result < 0)
        return result;
    if (!result || data[0] >> 5)
        return iser_session_fail(reply->command.session, ENXIO, "LUN %u: there is no such LUN",
                                 lun);
    info->device_type = data[0];
    take_text(info->vendor, sizeof(info->vendor), data + 8, 8);
    take_text(info->product, sizeof(info->product), data + 16, 16);
    take_text(info->revision, sizeof(info->revision), data + 32, 4);
    result = ask_page(reply, lun, SCSI_VPD_SERIAL);
    if (result > 0)
        take_text(info->serial, sizeof(info->serial), data + 4, UTIL_MIN(data[3], REPLY_MAX - 4));
    return UTIL_MIN(result, 0);
}

static int measure(struct reply *reply, uint32_t lun, struct verbena_iser_lun_info *info)
{
    const uint8_t *data = reply->data;
    int wide = ask_optional(
        reply, lun, (uint8_t[SCSI_CDB_MAX]){SCSI_SERVICE_IN_16, SCSI_READ_CAPACITY_16, [13] = 32},
        32);
    int error = wide ? UTIL_MIN(wide, 0)
                     : ask(&reply->command, lun, (uint8_t[SCSI_CDB_MAX]){SCSI_READ_CAPACITY_10},
                           reply->data, 8);

    if (error)
        return error;
    /* SBC-3: this is no size, but says that the disk is too large for the field. */
    if (wide ? wire_get64(data) == UINT64_MAX : wire_get32(data) == UINT32_MAX)
        return iser_session_fail(
            reply->command.session, EOVERFLOW,
            "LUN %u: its size is unknown: it has too many blocks for READ CAPACITY (%s", lun,
            wide ? "16)" : "10), and the target refuses READ CAPACITY (16)");
    info->block_size = wire_get32(data + (wide ? 8 : 4));
    info->thin = wide && data[14] & 0x80;
    info->unmapped_reads_zeros = info->thin && data[14] & 0x40;
    if (!info->block_size || info->block_size > TRANSFER_UNSTATED ||
        __builtin_mul_overflow((wide ? wire_get64(data) : wire_get32(data)) + 1,
                               (uint64_t)info->block_size, &info->size))
        return iser_session_fail(reply->command.session, EPROTO,
                                 "LUN %u: the target reports an impossible capacity", lun);
    return 0;
}

static int describe_disk(struct reply *reply, uint32_t lun, struct verbena_iser_lun_info *info)
{
    const uint8_t caching[SCSI_CDB_MAX] = {SCSI_MODE_SENSE_6, 0x08, 0x08, 0, REPLY_MAX};
    const uint8_t *data = reply->data;
    int result = measure(reply, lun, info);

    if (result >= 0 && (result = ask_page(reply, lun, SCSI_VPD_LIMITS)) > 0) {
        uint64_t most = (uint64_t)wire_get32(data + 8) * info->block_size;

        info->max_transfer = most <= UINT32_MAX ? (uint32_t)most : 0;
    }
    if (result >= 0 && (result = ask_optional(reply, lun, caching, REPLY_MAX)) > 0) {
        info->read_only = data[2] & 0x80;
        info->write_cache = data[3] < REPLY_MAX - 6 && data[6 + data[3]] & 0x04;
    }
    return UTIL_MIN(result, 0);
}

int verbena_iser_lun_info(struct verbena_iser_session *session, uint32_t lun,
                          struct verbena_iser_lun_info *out, size_t size)
{
    struct verbena_iser_lun_info info = {0};
    struct reply reply;

    iser_command_init(&reply.command, session);
    int error = identify(&reply, lun, &info);
    if (!error && info.device_type == 0)
        error = describe_disk(&reply, lun, &info);
    if (error)
        return error;
    memset(out, 0, size);
    memcpy(out, &info, UTIL_MIN(size, sizeof(info)));
    free(util_table_remove(&session->geometry, lun));
    return 0;
}

int iser_lba_status(struct verbena_iser_session *session, uint32_t lun, uint64_t lba,
                    bool *deallocated, uint64_t *blocks)
{
    enum {
        LENGTH = 24, /* the header and one descriptor */
        DEALLOCATED = 1
    };
    uint8_t cdb[SCSI_CDB_MAX] = {SCSI_SERVICE_IN_16, SCSI_GET_LBA_STATUS, [13] = LENGTH};
    struct reply reply;

    iser_command_init(&reply.command, session);
    wire_put64(cdb + 2, lba);
    int error = ask(&reply.command, lun, cdb, reply.data, LENGTH);
    uint64_t first = wire_get64(reply.data + 8), count = wire_get32(reply.data + 16);
    bool usable = !error && wire_get32(reply.data) >= LENGTH - 4 && reply.command.residual <= 0 &&
                  first <= lba && lba - first < count;

    *deallocated = usable && (reply.data[20] & 0x0f) == DEALLOCATED;
    /* tgt cuts the count to 32 bits, so it may say 0 here and something useful further on. */
    *blocks = usable ? count - (lba - first) : error ? UINT64_MAX : 1;
    return error == -EREMOTEIO ? 0 : error;
}

/* Reading and writing */

void iser_geometry_forget(struct verbena_iser_session *session)
{
    util_table_for_each (slot, &session->geometry)
        free(slot->value);
    util_table_clear(&session->geometry);
}

static int learn_geometry(struct verbena_iser_session *session, uint32_t lun,
                          struct verbena_iser_lun_info *info)
{
    struct verbena_iser_lun_info *known = util_table_get(&session->geometry, lun);

    if (known) {
        *info = *known;
        return 0;
    }
    int error = verbena_iser_lun_info(session, lun, info, sizeof(*info));
    if (error)
        return error;
    if (!info->block_size)
        return iser_session_fail(session, ENOTBLK, "LUN %u: it is not a disk", lun);
    known = malloc(sizeof(*known));
    if (known && !util_table_put(&session->geometry, lun, known))
        *known = *info;
    else
        free(known);
    return 0;
}

uint32_t iser_transfer_size(const struct verbena_iser_lun_info *info)
{
    uint32_t size =
        info->max_transfer ? UTIL_MIN(info->max_transfer, TRANSFER_MOST) : TRANSFER_UNSTATED;

    return size - size % info->block_size;
}

int iser_command_set_transfer(struct verbena_iser_command *command, uint32_t lun, bool writes,
                              uint32_t block_size, void *data, uint32_t length, uint64_t offset)
{
    uint64_t lba = offset / block_size;
    uint32_t blocks = length / block_size;
    uint8_t cdb[SCSI_CDB_MAX] = {0};

    if (lba <= UINT32_MAX - blocks && blocks <= UINT16_MAX) {
        cdb[0] = writes ? SCSI_WRITE_10 : SCSI_READ_10;
        wire_put32(cdb + 2, (uint32_t)lba);
        wire_put16(cdb + 7, (uint16_t)blocks);
    } else {
        cdb[0] = writes ? SCSI_WRITE_16 : SCSI_READ_16;
        wire_put64(cdb + 2, lba);
        wire_put32(cdb + 10, blocks);
    }
    return verbena_iser_command_set(command, lun, cdb, sizeof(cdb),
                                    writes ? VERBENA_ISER_TO_TARGET : VERBENA_ISER_FROM_TARGET,
                                    data, length);
}

int iser_command_check_whole(struct verbena_iser_command *command)
{
    if (!command->residual)
        return 0;
    return iser_session_fail(
        command->session, EIO, "LUN %u: a transfer of %u bytes left a residual of %" PRId64,
        scsi_lun_decode(command->bhs + ISCSI_AT_LUN), command->length, command->residual);
}

static int transfer(struct verbena_iser_session *session, uint32_t lun, bool writes, uint8_t *data,
                    size_t length, uint64_t offset)
{
    struct verbena_iser_lun_info info;
    struct verbena_iser_command command;
    int error = learn_geometry(session, lun, &info);

    if (error)
        return error;
    if (length % info.block_size || offset % info.block_size)
        return iser_session_fail(session, EINVAL,
                                 "LUN %u: the length and the offset must be multiples of %u", lun,
                                 info.block_size);
    /* Found before the first piece is written, rather than after the last that fits. */
    if (offset > info.size || length > info.size - offset)
        return iser_session_fail(session, ERANGE,
                                 "LUN %u: %zu bytes at %" PRIu64 " lie past its end, at %" PRIu64,
                                 lun, length, offset, info.size);
    iser_command_init(&command, session);
    for (size_t done = 0; !error && done < length; done += command.length) {
        uint32_t piece = (uint32_t)UTIL_MIN(length - done, iser_transfer_size(&info));

        error = iser_command_set_transfer(&command, lun, writes, info.block_size, data + done,
                                          piece, offset + done);
        if (!error)
            error = verbena_iser_execute(&command);
        if (!error)
            error = iser_command_check_whole(&command);
    }
    return error;
}

int verbena_iser_read(struct verbena_iser_session *session, uint32_t lun, void *data, size_t length,
                      uint64_t offset)
{
    return transfer(session, lun, false, data, length, offset);
}

int verbena_iser_write(struct verbena_iser_session *session, uint32_t lun, const void *data,
                       size_t length, uint64_t offset)
{
    return transfer(session, lun, true, (uint8_t *)data, length, offset);
}

int verbena_iser_flush(struct verbena_iser_session *session, uint32_t lun)
{
    const uint8_t cdb[10] = {SCSI_SYNC_CACHE_10};
    struct verbena_iser_command command;

    iser_command_init(&command, session);
    int error =
        verbena_iser_command_set(&command, lun, cdb, sizeof(cdb), VERBENA_ISER_NO_DATA, NULL, 0);
    if (!error)
        error = verbena_iser_execute(&command);
    /* A disk that has no cache need not know the command. */
    return verbena_iser_sense(&command, NULL, NULL) == SCSI_INVALID_OPCODE ? 0 : error;
}
