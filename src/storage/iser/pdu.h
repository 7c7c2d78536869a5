/* iSCSI PDUs (RFC 7143, section 11), and their framing in a TCP stream and in iSER messages. */
#pragma once

#include "common/util/base.h"
#include "storage/scsi/bytes.h"

#define ISER_PORT 3260
#define ISER_BHS 48    /* the basic header segment */
#define ISER_HEADER 28 /* what iSER puts before it */
#define ISER_DIGEST 4
#define ISER_NO_TAG UINT32_MAX

/* The longest data segments that we receive. The first also holds for every login. */
#define ISER_SEGMENT_RDMA 8192
#define ISER_SEGMENT_TCP 262144

enum iser_opcode {
    ISER_NOP_OUT = 0x00,
    ISER_COMMAND = 0x01,
    ISER_MANAGE = 0x02,
    ISER_LOGIN = 0x03,
    ISER_TEXT = 0x04,
    ISER_DATA_OUT = 0x05,
    ISER_LOGOUT = 0x06,
    ISER_SNACK = 0x10,
    ISER_NOP_IN = 0x20,
    ISER_RESPONSE = 0x21,
    ISER_MANAGE_RESPONSE = 0x22,
    ISER_LOGIN_RESPONSE = 0x23,
    ISER_TEXT_RESPONSE = 0x24,
    ISER_DATA_IN = 0x25,
    ISER_LOGOUT_RESPONSE = 0x26,
    ISER_R2T = 0x31,
    ISER_ASYNC = 0x32,
    ISER_REJECT = 0x3f,
};

#define ISER_IMMEDIATE 0x40 /* in byte 0 */

/* Byte 1 */
#define ISER_FINAL 0x80 /* in a login, the transit bit */
#define ISER_CONTINUE 0x40
#define ISER_READS 0x40
#define ISER_WRITES 0x20
#define ISER_OVERFLOW 0x04
#define ISER_UNDERFLOW 0x02
#define ISER_HAS_STATUS 0x01

enum iser_attribute {
    ISER_SIMPLE = 1,
    ISER_ORDERED = 2,
    ISER_HEAD_OF_QUEUE = 3
};

/* Where fields are. Several share a place, in different PDUs. */
enum iser_field {
    ISER_AT_RESPONSE = 2,
    ISER_AT_STATUS = 3,
    ISER_AT_AHS_LENGTH = 4,
    ISER_AT_DATA_LENGTH = 5,
    ISER_AT_LUN = 8,
    ISER_AT_ISID = 8,
    ISER_AT_TSIH = 14,
    ISER_AT_ITT = 16,
    ISER_AT_TTT = 20,
    ISER_AT_EXPECTED_LENGTH = 20,
    ISER_AT_REFERENCED_ITT = 20,
    ISER_AT_CMD_SN = 24,
    ISER_AT_STAT_SN = 24,
    ISER_AT_EXP_STAT_SN = 28,
    ISER_AT_EXP_CMD_SN = 28,
    ISER_AT_MAX_CMD_SN = 32,
    ISER_AT_CDB = 32,
    ISER_AT_REFERENCED_CMD_SN = 32,
    ISER_AT_DATA_SN = 36,
    ISER_AT_LOGIN_STATUS = 36,
    ISER_AT_ASYNC_EVENT = 36,
    ISER_AT_OFFSET = 40,
    ISER_AT_RESIDUAL = 44,
    ISER_AT_DESIRED_LENGTH = 44,
};

enum iser_function {
    ISER_ABORT_TASK = 1,
    ISER_ABORT_TASK_SET = 2,
    ISER_CLEAR_TASK_SET = 4,
    ISER_RESET_LUN = 5,
    ISER_RESET_TARGET = 6,
    ISER_REASSIGN_TASK = 8,
};

enum iser_function_response {
    ISER_FUNCTION_COMPLETE = 0,
    ISER_NO_SUCH_TASK = 1,
    ISER_NO_SUCH_LUN = 2,
    ISER_CANNOT_REASSIGN = 4,
    ISER_FUNCTION_UNSUPPORTED = 5,
};

/* A buffer that the initiator has advertised. */
struct iser_tag {
    bool valid;
    uint32_t stag;
    uint64_t offset;
};

/* A received PDU. It points into the link's buffer, and lasts as long as the callback. */
struct iser_pdu {
    const uint8_t *bhs, *data;
    uint32_t length;
    struct iser_tag read, write;
};

struct iser_digests {
    bool header, data;
};

static inline enum iser_opcode iser_opcode(const uint8_t *bhs)
{
    return bhs[0] & 0x3f;
}

static inline uint32_t iser_get(const uint8_t *bhs, enum iser_field field)
{
    return scsi_get32(bhs + field);
}

static inline void iser_put(uint8_t *bhs, enum iser_field field, uint32_t value)
{
    scsi_put32(bhs + field, value);
}

/* Serial number arithmetic (RFC 1982). */
static inline bool iser_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

/*
 * Takes the next PDU of a TCP stream. Returns its size, 0 if it is not all there yet, or -1 with a
 * phrase in *fault.
 */
long iser_pdu_from_stream(struct iser_pdu *pdu, const uint8_t *bytes, size_t available,
                          struct iser_digests digests, const char **fault);

/* Writes the padding and any digest that follow a data segment, and returns their length. */
size_t iser_pdu_trailer(uint8_t *out, const void *data, uint32_t length, bool digest);
void iser_pdu_header_digest(uint8_t *out, const uint8_t *bhs);

enum iser_message {
    ISER_MALFORMED,
    ISER_CONTROL,
    ISER_HELLO,
    ISER_UNUSABLE_HELLO
};

/* Reads one iSER message. *pdu is set for ISER_CONTROL, and *fault for ISER_MALFORMED. */
enum iser_message iser_pdu_from_message(struct iser_pdu *pdu, const uint8_t *bytes, size_t length,
                                        const char **fault);

/* Both write ISER_HEADER bytes. */
void iser_pdu_control_header(uint8_t *out, struct iser_tag read, struct iser_tag write);
void iser_pdu_hello_reply(uint8_t *out, bool reject, uint16_t read_depth);
