/* iSER (RFC 7145), and the iSCSI PDUs (RFC 7143) and SCSI commands in it. */
#include "inspect/decode/upper.h"
#include "wire/iscsi.h"
#include "wire/scsi.h"

static const char *const pdus[] = {
    [ISCSI_NOP_OUT] = "NOP-Out",
    [ISCSI_COMMAND] = "SCSI Command",
    [ISCSI_TMF_REQUEST] = "Task Management Request",
    [ISCSI_LOGIN] = "Login Request",
    [ISCSI_TEXT] = "Text Request",
    [ISCSI_DATA_OUT] = "Data-Out",
    [ISCSI_LOGOUT] = "Logout Request",
    [ISCSI_SNACK] = "SNACK Request",
    [ISCSI_NOP_IN] = "NOP-In",
    [ISCSI_RESPONSE] = "SCSI Response",
    [ISCSI_LOGIN_RESPONSE] = "Login Response",
    [ISCSI_TMF_RESPONSE] = "Task Management Response",
    [ISCSI_TEXT_RESPONSE] = "Text Response",
    [ISCSI_DATA_IN] = "Data-In",
    [ISCSI_LOGOUT_RESPONSE] = "Logout Response",
    [ISCSI_R2T] = "R2T",
    [ISCSI_ASYNC] = "Async Message",
    [ISCSI_REJECT] = "Reject",
};

static const struct command {
    const char *name;
    bool has_blocks;
} commands[256] = {
    [SCSI_TEST_UNIT_READY] = {"TEST UNIT READY", false},
    [SCSI_REQUEST_SENSE] = {"REQUEST SENSE", false},
    [SCSI_INQUIRY] = {"INQUIRY", false},
    [SCSI_MODE_SELECT_6] = {"MODE SELECT(6)", false},
    [SCSI_MODE_SENSE_6] = {"MODE SENSE(6)", false},
    [SCSI_START_STOP_UNIT] = {"START STOP UNIT", false},
    [SCSI_READ_CAPACITY_10] = {"READ CAPACITY(10)", false},
    [SCSI_READ_10] = {"READ(10)", true},
    [SCSI_WRITE_10] = {"WRITE(10)", true},
    [SCSI_VERIFY_10] = {"VERIFY(10)", true},
    [SCSI_SYNC_CACHE_10] = {"SYNCHRONIZE CACHE(10)", true},
    [SCSI_WRITE_SAME_10] = {"WRITE SAME(10)", true},
    [SCSI_UNMAP] = {"UNMAP", false},
    [SCSI_LOG_SENSE] = {"LOG SENSE", false},
    [SCSI_MODE_SELECT_10] = {"MODE SELECT(10)", false},
    [SCSI_MODE_SENSE_10] = {"MODE SENSE(10)", false},
    [SCSI_PERSISTENT_RESERVE_IN] = {"PERSISTENT RESERVE IN", false},
    [SCSI_PERSISTENT_RESERVE_OUT] = {"PERSISTENT RESERVE OUT", false},
    [SCSI_READ_16] = {"READ(16)", true},
    [SCSI_COMPARE_AND_WRITE] = {"COMPARE AND WRITE", true},
    [SCSI_WRITE_16] = {"WRITE(16)", true},
    [SCSI_VERIFY_16] = {"VERIFY(16)", true},
    [SCSI_SYNC_CACHE_16] = {"SYNCHRONIZE CACHE(16)", true},
    [SCSI_WRITE_SAME_16] = {"WRITE SAME(16)", true},
    [SCSI_SERVICE_IN_16] = {"SERVICE ACTION IN(16)", false},
    [SCSI_REPORT_LUNS] = {"REPORT LUNS", false},
    [SCSI_MAINTENANCE_IN] = {"MAINTENANCE IN", false},
    [SCSI_READ_12] = {"READ(12)", true},
    [SCSI_WRITE_12] = {"WRITE(12)", true},
};

static bool proves(const struct inspect_session *session, const struct inspect_message *message)
{
    struct verbena_iser_header header;

    if (message->captured < VERBENA_ISER_HEADER_SIZE + 8 ||
        verbena_iser_header_parse(&header, message->bytes, message->captured) ||
        header.opcode != VERBENA_ISER_CONTROL)
        return false;

    const uint8_t *bhs = message->bytes + VERBENA_ISER_HEADER_SIZE;
    uint32_t size = VERBENA_ISER_HEADER_SIZE + ISCSI_BHS + bhs[ISCSI_AT_AHS_LENGTH] * 4 +
                    wire_get24(bhs + ISCSI_AT_DATA_LENGTH);
    bool fits = message->whole ? message->length >= size && message->length <= size + 3
                               : message->length < size;
    unsigned opcode = iscsi_opcode(bhs);

    if (session->from_start)
        return fits && message->from_client && opcode == ISCSI_LOGIN;
    return fits && session->port == ISCSI_PORT && WIRE_NAME(pdus, opcode, NULL);
}

static void decode_command(const uint8_t *bhs, struct inspect_upper *upper)
{
    const uint8_t *cdb = bhs + ISCSI_AT_CDB;
    const struct command *command = &commands[cdb[0]];
    bool capacity = cdb[0] == SCSI_SERVICE_IN_16 && (cdb[1] & 0x1f) == SCSI_READ_CAPACITY_16;

    if (command->name)
        inspect_upper_say(upper, capacity ? "READ CAPACITY(16)" : command->name);
    inspect_upper_add(upper, "cdb_opcode", cdb[0],
                      INSPECT_FIELD_HEX | (command->name ? 0 : INSPECT_FIELD_BRIEF));
    inspect_upper_add(upper, "lun", wire_get16(bhs + ISCSI_AT_LUN) & 0x3fff, INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "transfer_length", iscsi_get(bhs, ISCSI_AT_EXPECTED_LENGTH), 0);
    if (!command->has_blocks)
        return;

    /* The opcode's group gives the CDB's length: 16, 12 or 10 bytes. */
    unsigned group = cdb[0] >> 5;

    inspect_upper_add(upper, "lba", group == 4 ? wire_get64(cdb + 2) : wire_get32(cdb + 2),
                      INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "blocks",
                      group >= 4 ? wire_get32(cdb + (group == 4 ? 10 : 6)) : wire_get16(cdb + 7),
                      INSPECT_FIELD_BRIEF);
}

static void decode_pdu(const uint8_t *bhs, size_t captured, struct inspect_upper *upper)
{
    unsigned opcode = iscsi_opcode(bhs);

    inspect_upper_say(upper, "iSCSI");
    inspect_upper_say(upper, WIRE_NAME(pdus, opcode, "PDU"));
    inspect_upper_add(upper, "iscsi_opcode", opcode, INSPECT_FIELD_HEX);
    if (captured >= ISCSI_AT_ITT + 4)
        inspect_upper_add(upper, "itt", iscsi_get(bhs, ISCSI_AT_ITT),
                          INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    if (captured < ISCSI_BHS)
        return;
    inspect_upper_add(upper, "data_length", wire_get24(bhs + ISCSI_AT_DATA_LENGTH), 0);
    if (opcode == ISCSI_COMMAND)
        decode_command(bhs, upper);
    else if (opcode == ISCSI_RESPONSE)
        inspect_upper_add(upper, "status", bhs[ISCSI_AT_STATUS], INSPECT_FIELD_BRIEF);
    else if (opcode == ISCSI_LOGIN_RESPONSE)
        inspect_upper_add(upper, "status", wire_get16(bhs + ISCSI_AT_LOGIN_STATUS),
                          INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
}

static bool decode(const struct inspect_session *session, const struct inspect_message *message,
                   struct inspect_upper *upper)
{
    struct verbena_iser_header header;

    (void)session;
    if (verbena_iser_header_parse(&header, message->bytes, message->captured))
        return false;
    if (header.opcode != VERBENA_ISER_CONTROL) {
        inspect_upper_say(upper, header.opcode == VERBENA_ISER_HELLO ? "Hello" : "HelloReply");
        inspect_upper_add(upper, "depth", header.depth, INSPECT_FIELD_BRIEF);
        inspect_upper_add(upper, "rejected", header.rejected, 0);
        return true;
    }
    if (message->captured == VERBENA_ISER_HEADER_SIZE)
        return false;
    decode_pdu(message->bytes + VERBENA_ISER_HEADER_SIZE,
               message->captured - VERBENA_ISER_HEADER_SIZE, upper);
    if (header.write_valid) {
        inspect_upper_add(upper, "write_stag", header.write_stag, INSPECT_FIELD_KEY);
        inspect_upper_add(upper, "write_offset", header.write_offset, INSPECT_FIELD_HEX);
    }
    if (header.read_valid) {
        inspect_upper_add(upper, "read_stag", header.read_stag, INSPECT_FIELD_KEY);
        inspect_upper_add(upper, "read_offset", header.read_offset, INSPECT_FIELD_HEX);
    }
    return true;
}

const struct inspect_upper_reader inspect_iser_reader = {"iSER", "iser", proves, decode};
