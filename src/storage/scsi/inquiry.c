/* What a disk says about itself: INQUIRY and its pages, READ CAPACITY and REPORT LUNS. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "storage/scsi/operation.h"

#define ABSENT 0x7f /* the peripheral qualifier and type of a LUN that cannot exist */

static void put_padded(uint8_t *out, size_t width, const char *text)
{
    memset(out, ' ', width);
    memcpy(out, text, strnlen(text, width));
}

static uint32_t blocks_per_granule(const struct scsi_disk *disk)
{
    return SCSI_GRANULE / disk->store.block_size;
}

static size_t standard_data(const struct scsi_command *command, uint8_t *data)
{
    /* SAM-5, iSCSI, SPC-4 and SBC-3, with no revision claimed. */
    static const uint16_t versions[] = {0x00a0, 0x0960, 0x0460, 0x04c0};
    char revision[] = VERBENA_VERSION;

    *strrchr(revision, '.') = '\0';
    data[0] = command->disk ? 0 : ABSENT;
    data[2] = 6;    /* SPC-4 */
    data[3] = 0x12; /* HISUP, response format 2 */
    data[4] = 96 - 5;
    data[7] = 0x02; /* CMDQUE */
    put_padded(data + 8, 8, "VERBENA");
    put_padded(data + 16, 16, "DISK");
    put_padded(data + 32, 4, revision);
    for (size_t i = 0; i < UTIL_COUNT(versions); i++)
        wire_put16(data + 58 + 2 * i, versions[i]);
    return 96;
}

/* Each of these fills in a page from its byte 4, and returns the whole page's length. */

static size_t serial_page(const struct scsi_command *command, uint8_t *page)
{
    return 4 + (size_t)snprintf((char *)page + 4, 17, "%016" PRIx64, command->disk->identifier);
}

/* A designator that holds an iSCSI name; `kind` has the association and the type. */
static size_t put_name(uint8_t *out, uint8_t kind, const char *name, const char *suffix)
{
    int length = snprintf((char *)out + 4, 252, "%.223s%s", name, suffix);

    out[0] = 0x53; /* iSCSI, UTF-8 */
    out[1] = kind;
    out[3] = (uint8_t)util_align((size_t)length + 1, 4);
    return 4U + out[3];
}

static size_t identification_page(const struct scsi_command *command, uint8_t *page)
{
    static const uint8_t naa[] = {0x01, 0x03, 0, 8};
    static const uint8_t relative_port[] = {0x51, 0x94, 0, 4, 0, 0, 0, 1};
    const char *name = command->nexus->target->name;
    size_t length = 24;

    memcpy(page + 4, naa, sizeof(naa));
    wire_put64(page + 8, command->disk->identifier);
    memcpy(page + 16, relative_port, sizeof(relative_port));
    length += put_name(page + length, 0x98, name, ",t,0x0001"); /* the port */
    return length + put_name(page + length, 0xa8, name, "");    /* the device */
}

static size_t limits_page(const struct scsi_command *command, uint8_t *page)
{
    const struct scsi_disk *disk = command->disk;
    uint32_t most = UTIL_MAX(command->nexus->transfer_limit, SCSI_GRANULE);

    page[4] = 1; /* WSNZ: WRITE SAME of no blocks is refused, and does not mean all of them */
    page[5] = disk->store.ops.write ? SCSI_COMPARE_MAX : 0;
    wire_put16(page + 6, (uint16_t)blocks_per_granule(disk));
    wire_put32(page + 8, most / disk->store.block_size);
    wire_put32(page + 12, UTIL_MIN(most, 1U << 20) / disk->store.block_size);
    if (disk->store.ops.discard) {
        wire_put32(page + 20, SCSI_UNMAP_BLOCKS_MAX);
        wire_put32(page + 24, SCSI_UNMAP_RANGES_MAX);
        wire_put32(page + 28, blocks_per_granule(disk));
        page[32] = 0x80; /* the granules start at block 0 */
    }
    wire_put64(page + 36, SCSI_WRITE_SAME_MAX);
    return 64;
}

/* The rotation rate and the form factor are "not reported": a store does not tell them. */
static size_t characteristics_page(const struct scsi_command *command UTIL_UNUSED,
                                   uint8_t *page UTIL_UNUSED)
{
    return 64;
}

static size_t provisioning_page(const struct scsi_command *command, uint8_t *page)
{
    if (command->disk->store.ops.discard) {
        page[5] = 0xe4; /* LBPU, LBPWS, LBPWS10, LBPRZ */
        page[6] = 2;    /* thin */
    }
    return 8;
}

static size_t list_page(const struct scsi_command *command, uint8_t *page);

static const struct {
    uint8_t code;
    size_t (*fill)(const struct scsi_command *command, uint8_t *page);
} pages[] = {
    {SCSI_VPD_PAGES, list_page},
    {SCSI_VPD_SERIAL, serial_page},
    {SCSI_VPD_IDENTIFICATION, identification_page},
    {SCSI_VPD_LIMITS, limits_page},
    {SCSI_VPD_CHARACTERISTICS, characteristics_page},
    {SCSI_VPD_PROVISIONING, provisioning_page},
};

static size_t list_page(const struct scsi_command *command UTIL_UNUSED, uint8_t *page)
{
    for (size_t i = 0; i < UTIL_COUNT(pages); i++)
        page[4 + i] = pages[i].code;
    return 4 + UTIL_COUNT(pages);
}

bool scsi_prepare_inquiry(struct scsi_command *command)
{
    bool vital = command->cdb[1] & 1;

    if (command->cdb[1] & 2) /* CMDDT, obsolete */
        return scsi_fail_field(command, 1);
    if (!vital && command->cdb[2])
        return scsi_fail_field(command, 2);
    if (vital && !command->disk)
        return scsi_fail(command, SCSI_LUN_NOT_SUPPORTED);
    return scsi_expect_reply(command, wire_get16(command->cdb + 3));
}

void scsi_inquiry(struct scsi_command *command)
{
    uint8_t data[SCSI_REPLY_MAX] = {0};

    if (!(command->cdb[1] & 1)) {
        scsi_reply(command, data, standard_data(command, data));
        return;
    }
    for (size_t i = 0; i < UTIL_COUNT(pages); i++) {
        if (pages[i].code != command->cdb[2])
            continue;
        size_t length = pages[i].fill(command, data);
        data[1] = pages[i].code;
        wire_put16(data + 2, (uint16_t)(length - 4));
        scsi_reply(command, data, length);
        return;
    }
    scsi_fail_field(command, 2);
}

bool scsi_prepare_capacity(struct scsi_command *command)
{
    const uint8_t *cdb = command->cdb;

    return scsi_expect_reply(command, cdb[0] == SCSI_READ_CAPACITY_10 ? 8 : wire_get32(cdb + 10));
}

void scsi_capacity(struct scsi_command *command)
{
    const struct scsi_disk *disk = command->disk;
    uint8_t data[32] = {0};

    if (command->cdb[0] == SCSI_READ_CAPACITY_10) {
        wire_put32(data, (uint32_t)UTIL_MIN(disk->blocks - 1, UINT32_MAX));
        wire_put32(data + 4, disk->store.block_size);
    } else {
        wire_put64(data, disk->blocks - 1);
        wire_put32(data + 8, disk->store.block_size);
        data[14] = disk->store.ops.discard ? 0xc0 : 0; /* LBPME, LBPRZ */
    }
    scsi_reply(command, data, sizeof(data));
}

bool scsi_prepare_report(struct scsi_command *command)
{
    return scsi_expect_reply(command, wire_get32(command->cdb + 6));
}

void scsi_report_luns(struct scsi_command *command)
{
    enum {
        ORDINARY,
        WELL_KNOWN,
        ALL
    };
    unsigned count = command->cdb[2] == WELL_KNOWN ? 0 : command->nexus->target->count;
    uint8_t data[8 + 8 * SCSI_DISKS_MAX] = {0};

    if (command->cdb[2] > ALL) {
        scsi_fail_field(command, 2);
        return;
    }
    wire_put32(data, 8 * count);
    for (unsigned lun = 0; lun < count; lun++)
        scsi_lun_encode(data + 8 + 8 * lun, lun);
    scsi_reply(command, data, 8 + 8 * count);
}
