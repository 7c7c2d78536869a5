/* MODE SENSE and MODE SELECT. Only D_SENSE and SWP of the control page can be changed. */
#include <string.h>

#include "storage/scsi/operation.h"

enum {
    RECOVERY = 0x01,
    CACHING = 0x08,
    CONTROL = 0x0a,
    EXCEPTIONS = 0x1c,
    ALL_PAGES = 0x3f
};
enum view {
    CURRENT,
    CHANGEABLE,
    DEFAULT,
    SAVED
};

#define PAGE_MAX 20
#define D_SENSE 0x04 /* in byte 2 of the control page */
#define SWP 0x08     /* in byte 4 */

static const uint8_t defaults[][PAGE_MAX] = {
    {RECOVERY, 10},
    {CACHING, 18},
    /* A task set for each nexus, unrestricted reordering, TASK ABORTED status, no busy timeout. */
    {CONTROL, 10, 0x20, 0x10, 0, 0x40, 0, 0, 0xff, 0xff},
    {EXCEPTIONS, 10, 0x08},
};

/* Writes one page, and returns its length; 0 if we have no such page. */
static size_t put_page(uint8_t *page, const struct scsi_disk *disk, uint8_t code, enum view view)
{
    size_t i = 0;

    while (i < UTIL_COUNT(defaults) && defaults[i][0] != code)
        i++;
    if (i == UTIL_COUNT(defaults))
        return 0;
    size_t length = 2U + defaults[i][1];
    memset(page, 0, length);
    memcpy(page, defaults[i], view == CHANGEABLE ? 2 : length);
    if (code == CACHING && view != CHANGEABLE && disk->store.ops.flush)
        page[2] |= 0x04; /* WCE */
    if (code == CONTROL && view != DEFAULT) {
        page[2] |= view == CHANGEABLE || disk->descriptor_sense ? D_SENSE : 0;
        page[4] |= view == CHANGEABLE || disk->software_protect ? SWP : 0;
    }
    return length;
}

static bool is_short(const struct scsi_command *command)
{
    return scsi_cdb_length(command->cdb[0]) == 6;
}

static uint32_t length_field(const struct scsi_command *command)
{
    return is_short(command) ? command->cdb[4] : wire_get16(command->cdb + 7);
}

bool scsi_prepare_mode_sense(struct scsi_command *command)
{
    if (command->cdb[2] >> 6 == SAVED)
        return scsi_fail(command, SCSI_SAVING_NOT_SUPPORTED);
    if (command->cdb[3] != 0 && command->cdb[3] != 0xff)
        return scsi_fail_field(command, 3);
    return scsi_expect_reply(command, length_field(command));
}

static size_t put_block_descriptor(uint8_t *out, const struct scsi_disk *disk, bool long_form)
{
    if (long_form) {
        wire_put64(out, disk->blocks);
        wire_put32(out + 12, disk->store.block_size);
        return 16;
    }
    wire_put32(out, (uint32_t)UTIL_MIN(disk->blocks, UINT32_MAX));
    wire_put24(out + 5, disk->store.block_size);
    return 8;
}

void scsi_mode_sense(struct scsi_command *command)
{
    const struct scsi_disk *disk = command->disk;
    const uint8_t *cdb = command->cdb;
    uint8_t data[24 + sizeof(defaults)] = {0}, code = cdb[2] & ALL_PAGES;
    size_t header = is_short(command) ? 4 : 8, descriptor = 0;

    if (!(cdb[1] & 0x08)) /* DBD */
        descriptor = put_block_descriptor(data + header, disk, header == 8 && cdb[1] & 0x10);
    size_t length = header + descriptor;
    for (size_t i = 0; i < UTIL_COUNT(defaults); i++)
        if (code == ALL_PAGES || code == defaults[i][0])
            length += put_page(data + length, disk, defaults[i][0], cdb[2] >> 6);
    if (length == header + descriptor) {
        scsi_fail_field(command, 2);
        return;
    }
    bool protected = !disk->store.ops.write || disk->software_protect;
    data[header == 4 ? 2 : 3] = (uint8_t)(protected << 7 | 0x10); /* WP, DPOFUA */
    data[header - 1] = (uint8_t)descriptor;
    if (header == 4) {
        data[0] = (uint8_t)(length - 1);
    } else {
        wire_put16(data, (uint16_t)(length - 2));
        data[4] = descriptor == 16;
    }
    scsi_reply(command, data, length);
}

bool scsi_prepare_mode_select(struct scsi_command *command)
{
    if ((command->cdb[1] & 0x11) != 0x10) /* PF must be set, and SP clear */
        return scsi_fail_field(command, 1);
    return scsi_expect_list(command, length_field(command));
}

/* Checks the pages of a list against the disk, and finds the control page among them. */
static enum scsi_sense check_pages(const struct scsi_disk *disk, const uint8_t *page, size_t left,
                                   const uint8_t **control)
{
    while (left) {
        uint8_t current[PAGE_MAX], mask[PAGE_MAX], code = page[0] & 0x7f;

        if (left < 2 || left < 2U + page[1])
            return SCSI_PARAMETER_LIST_LENGTH;
        size_t length = put_page(current, disk, code, CURRENT);
        if (length != 2U + page[1])
            return SCSI_INVALID_FIELD_IN_LIST;
        put_page(mask, disk, code, CHANGEABLE);
        for (size_t i = 2; i < length; i++)
            if ((page[i] ^ current[i]) & ~mask[i])
                return SCSI_INVALID_FIELD_IN_LIST;
        if (code == CONTROL)
            *control = page;
        page += length;
        left -= length;
    }
    return SCSI_NO_SENSE;
}

static enum scsi_sense check_list(const struct scsi_command *command, const uint8_t **control)
{
    const uint8_t *list = command->data;
    size_t header = is_short(command) ? 4 : 8;

    if (command->length < header)
        return SCSI_PARAMETER_LIST_LENGTH;
    size_t descriptor = header == 4 ? list[3] : wire_get16(list + 6), pages = header + descriptor;
    if (command->length < pages)
        return SCSI_PARAMETER_LIST_LENGTH;
    /* Both forms of block descriptor end with the block size. */
    if (descriptor && ((descriptor != 8 && descriptor != 16) ||
                       wire_get24(list + pages - 3) != command->disk->store.block_size))
        return SCSI_INVALID_FIELD_IN_LIST;
    return check_pages(command->disk, list + pages, command->length - pages, control);
}

void scsi_mode_select(struct scsi_command *command)
{
    struct scsi_disk *disk = command->disk;
    const uint8_t *control = NULL;
    enum scsi_sense sense = command->length ? check_list(command, &control) : SCSI_NO_SENSE;

    if (sense)
        scsi_fail(command, sense);
    if (sense || !control)
        return;
    bool descriptor_sense = control[2] & D_SENSE, software_protect = control[4] & SWP;
    if (descriptor_sense == disk->descriptor_sense && software_protect == disk->software_protect)
        return;
    disk->descriptor_sense = descriptor_sense;
    disk->software_protect = software_protect;
    /* Everyone else gets a unit attention. */
    disk->events.mode_changes++;
    command->nexus->seen[command->lun].mode_changes++;
}
