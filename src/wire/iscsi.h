/* The basic header segment of iSCSI PDUs (RFC 7143, section 11). */
#pragma once

#include "wire/bytes.h"

#define ISCSI_PORT 3260
#define ISCSI_BHS 48
#define ISCSI_NO_TAG UINT32_MAX

enum iscsi_opcode {
    ISCSI_NOP_OUT = 0x00,
    ISCSI_COMMAND = 0x01,
    ISCSI_TMF_REQUEST = 0x02,
    ISCSI_LOGIN = 0x03,
    ISCSI_TEXT = 0x04,
    ISCSI_DATA_OUT = 0x05,
    ISCSI_LOGOUT = 0x06,
    ISCSI_SNACK = 0x10,
    ISCSI_NOP_IN = 0x20,
    ISCSI_RESPONSE = 0x21,
    ISCSI_TMF_RESPONSE = 0x22,
    ISCSI_LOGIN_RESPONSE = 0x23,
    ISCSI_TEXT_RESPONSE = 0x24,
    ISCSI_DATA_IN = 0x25,
    ISCSI_LOGOUT_RESPONSE = 0x26,
    ISCSI_R2T = 0x31,
    ISCSI_ASYNC = 0x32,
    ISCSI_REJECT = 0x3f,
};

#define ISCSI_IMMEDIATE 0x40 /* in byte 0 */

/* Byte 1 */
#define ISCSI_FINAL 0x80 /* in a login, the transit bit */
#define ISCSI_CONTINUE 0x40
#define ISCSI_READS 0x40
#define ISCSI_WRITES 0x20
#define ISCSI_OVERFLOW 0x04
#define ISCSI_UNDERFLOW 0x02
#define ISCSI_HAS_STATUS 0x01

enum iscsi_attribute {
    ISCSI_SIMPLE = 1,
    ISCSI_ORDERED = 2,
    ISCSI_HEAD_OF_QUEUE = 3
};

/* Where fields are. Several share a place, in different PDUs. */
enum iscsi_field {
    ISCSI_AT_RESPONSE = 2,
    ISCSI_AT_STATUS = 3,
    ISCSI_AT_AHS_LENGTH = 4,
    ISCSI_AT_DATA_LENGTH = 5,
    ISCSI_AT_LUN = 8,
    ISCSI_AT_ISID = 8,
    ISCSI_AT_TSIH = 14,
    ISCSI_AT_ITT = 16,
    ISCSI_AT_TTT = 20,
    ISCSI_AT_EXPECTED_LENGTH = 20,
    ISCSI_AT_REFERENCED_ITT = 20,
    ISCSI_AT_CMD_SN = 24,
    ISCSI_AT_STAT_SN = 24,
    ISCSI_AT_EXP_STAT_SN = 28,
    ISCSI_AT_EXP_CMD_SN = 28,
    ISCSI_AT_MAX_CMD_SN = 32,
    ISCSI_AT_CDB = 32,
    ISCSI_AT_REFERENCED_CMD_SN = 32,
    ISCSI_AT_DATA_SN = 36,
    ISCSI_AT_LOGIN_STATUS = 36,
    ISCSI_AT_ASYNC_EVENT = 36,
    ISCSI_AT_OFFSET = 40,
    ISCSI_AT_LOGOUT_TIME = 42, /* Parameter3 of an asynchronous message */
    ISCSI_AT_RESIDUAL = 44,
    ISCSI_AT_DESIRED_LENGTH = 44,
};

enum iscsi_function {
    ISCSI_ABORT_TASK = 1,
    ISCSI_ABORT_TASK_SET = 2,
    ISCSI_CLEAR_TASK_SET = 4,
    ISCSI_RESET_LUN = 5,
    ISCSI_RESET_TARGET = 6,
    ISCSI_REASSIGN_TASK = 8,
};

enum iscsi_function_response {
    ISCSI_FUNCTION_COMPLETE = 0,
    ISCSI_NO_SUCH_TASK = 1,
    ISCSI_NO_SUCH_LUN = 2,
    ISCSI_CANNOT_REASSIGN = 4,
    ISCSI_FUNCTION_UNSUPPORTED = 5,
};

static inline enum iscsi_opcode iscsi_opcode(const uint8_t *bhs)
{
    return bhs[0] & 0x3f;
}

static inline uint32_t iscsi_get(const uint8_t *bhs, enum iscsi_field field)
{
    return wire_get32(bhs + field);
}

static inline void iscsi_put(uint8_t *bhs, enum iscsi_field field, uint32_t value)
{
    wire_put32(bhs + field, value);
}
