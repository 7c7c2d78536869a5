/* Sense data and LUNs, as an initiator reads them. */
#include <stdio.h>

#include "storage/scsi/codes.h"
#include "wire/bytes.h"

struct meaning {
    unsigned code;
    const char *text;
};

static const struct meaning statuses[] = {
    {SCSI_GOOD, "good"},
    {SCSI_CHECK_CONDITION, "check condition, without sense data"},
    {SCSI_BUSY, "the device is busy"},
    {SCSI_RESERVATION_CONFLICT, "another initiator has reserved the device"},
    {SCSI_TASK_SET_FULL, "the device's task set is full"},
    {SCSI_TASK_ABORTED, "another initiator aborted the command"},
};

static const char *const keys[16] = {
    "no sense",       "recovered error", "not ready",      "medium error",
    "hardware error", "illegal request", "unit attention", "data protect",
    "blank check",    "vendor specific", "copy aborted",   "aborted command",
    "reserved",       "volume overflow", "miscompare",     "completed",
};

static const struct meaning additions[] = {
    {0x0c00, "write error"},
    {0x0e03, "invalid field in the command information unit"},
    {0x1100, "unrecovered read error"},
    {0x1a00, "parameter list length error"},
    {0x1d00, "the data differs"},
    {0x2000, "the command is not supported"},
    {0x2100, "the block address is out of range"},
    {0x2400, "invalid field in the CDB"},
    {0x2500, "there is no such LUN"},
    {0x2600, "invalid field in the parameter list"},
    {0x2700, "the disk is write-protected"},
    {0x2702, "the disk is write-protected by software"},
    {0x2707, "the target is out of space"},
    {0x2900, "power on or reset"},
    {0x2901, "power on"},
    {0x2903, "the device was reset"},
    {0x2a01, "mode parameters changed"},
    {0x3a00, "no medium"},
    {0x4400, "internal target failure"},
    {0x4705, "data was lost on the way"},
};

static const char *look_up(const struct meaning *table, size_t count, unsigned code)
{
    for (size_t i = 0; i < count; i++)
        if (table[i].code == code)
            return table[i].text;
    return NULL;
}

uint32_t scsi_sense_code(const uint8_t *sense, size_t length)
{
    if (length < 4)
        return 0;
    switch (sense[0] & 0x7e) {
    case 0x70:
        return (uint32_t)(sense[2] & 15) << 16 | (length >= 14 ? wire_get16(sense + 12) : 0);
    case 0x72:
        return (uint32_t)(sense[1] & 15) << 16 | wire_get16(sense + 2);
    default:
        return 0;
    }
}

char *scsi_describe(char *out, size_t size, uint8_t status, uint32_t sense)
{
    if (status == SCSI_CHECK_CONDITION && sense) {
        const char *addition = look_up(additions, UTIL_COUNT(additions), sense & 0xffff);

        snprintf(out, size, "%s%s%s (sense %x/%02x/%02x)", keys[SCSI_SENSE_KEY(sense) & 15],
                 addition ? ": " : "", addition ? addition : "", SCSI_SENSE_KEY(sense),
                 sense >> 8 & 0xff, sense & 0xff);
        return out;
    }
    const char *text = look_up(statuses, UTIL_COUNT(statuses), status);
    snprintf(out, size, "%s (status 0x%02x)", text ? text : "unknown status", status);
    return out;
}

void scsi_lun_encode(uint8_t *bytes, uint32_t lun)
{
    wire_put64(bytes, (uint64_t)(lun < 256 ? lun : 0x4000 | lun) << 48);
}

uint32_t scsi_lun_decode(const uint8_t *bytes)
{
    if (wire_get64(bytes) << 16 || bytes[0] & 0x80)
        return SCSI_NO_LUN;
    return wire_get16(bytes) & SCSI_LUN_MAX;
}

const char *scsi_device_type_name(uint8_t type)
{
    static const char *const names[32] = {
        [0x00] = "disk",    [0x01] = "tape",       [0x05] = "optical",
        [0x08] = "changer", [0x0c] = "controller", [0x0d] = "enclosure",
    };

    return type < UTIL_COUNT(names) && names[type] ? names[type] : "other";
}
