/* The numbers of SAM-5, SPC-4 and SBC-3 that both ends use, and the reading of sense data. */
#pragma once

#include "common/util/base.h"
#include "wire/scsi.h"

#define SCSI_CDB_MAX 16
#define SCSI_SENSE_MAX 252
#define SCSI_LUN_MAX 16383 /* flat space addressing */
#define SCSI_NO_LUN UINT32_MAX

enum scsi_page {
    SCSI_VPD_PAGES = 0x00,
    SCSI_VPD_SERIAL = 0x80,
    SCSI_VPD_IDENTIFICATION = 0x83,
    SCSI_VPD_LIMITS = 0xb0,
    SCSI_VPD_CHARACTERISTICS = 0xb1,
    SCSI_VPD_PROVISIONING = 0xb2,
};

#define SCSI_FUA 0x08        /* in byte 1 of READ and WRITE */
#define SCSI_SAME_UNMAP 0x08 /* in byte 1 of WRITE SAME */

enum scsi_status {
    SCSI_GOOD = 0x00,
    SCSI_CHECK_CONDITION = 0x02,
    SCSI_CONDITION_MET = 0x04,
    SCSI_BUSY = 0x08,
    SCSI_RESERVATION_CONFLICT = 0x18,
    SCSI_TASK_SET_FULL = 0x28,
    SCSI_TASK_ABORTED = 0x40,
};

/* The sense key, the additional sense code and its qualifier, as 0xKKCCQQ. */
enum scsi_sense {
    SCSI_NO_SENSE = 0,
    SCSI_WRITE_ERROR = 0x030c00,
    SCSI_READ_ERROR = 0x031100,
    SCSI_INTERNAL_FAILURE = 0x044400,
    SCSI_INVALID_FIELD_IN_IU = 0x050e03,
    SCSI_PARAMETER_LIST_LENGTH = 0x051a00,
    SCSI_INVALID_OPCODE = 0x052000,
    SCSI_LBA_OUT_OF_RANGE = 0x052100,
    SCSI_INVALID_FIELD_IN_CDB = 0x052400,
    SCSI_LUN_NOT_SUPPORTED = 0x052500,
    SCSI_INVALID_FIELD_IN_LIST = 0x052600,
    SCSI_SAVING_NOT_SUPPORTED = 0x053900,
    SCSI_POWER_ON_OR_RESET = 0x062900,
    SCSI_POWER_ON = 0x062901,
    SCSI_RESET_OCCURRED = 0x062903,
    SCSI_INTERNAL_RESET = 0x062904,
    SCSI_MODE_CHANGED = 0x062a01,
    SCSI_WRITE_PROTECTED = 0x072700,
    SCSI_SOFTWARE_PROTECTED = 0x072702,
    SCSI_OUT_OF_SPACE = 0x072707,
    SCSI_PROTOCOL_CRC_ERROR = 0x0b4705,
    SCSI_MISCOMPARE = 0x0e1d00,
};

#define SCSI_SENSE_KEY(sense) ((sense) >> 16)
#define SCSI_KEY_ILLEGAL_REQUEST 5
#define SCSI_KEY_UNIT_ATTENTION 6

/* The 0xKKCCQQ of sense data in either format; 0 if there is none. */
uint32_t scsi_sense_code(const uint8_t *sense, size_t length);

/* Says in words what a status and its sense code mean, and returns `out`. */
char *scsi_describe(char *out, size_t size, uint8_t status, uint32_t sense);

/* A word for INQUIRY's peripheral device type, such as "disk". */
const char *scsi_device_type_name(uint8_t type);

/* A single-level LUN to and from its eight bytes. Any other decodes as SCSI_NO_LUN. */
void scsi_lun_encode(uint8_t *bytes, uint32_t lun);
uint32_t scsi_lun_decode(const uint8_t *bytes);
