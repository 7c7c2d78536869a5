/* iSER (RFC 7145), and the iSCSI PDUs (RFC 7143) and SCSI commands in it. */
#include "inspect/decode/upper.h"
#include "wire/bytes.h"

enum {
    ISCSI_PORT = 3260,
    BHS_SIZE = 48,
    SCSI_COMMAND = 0x01,
    LOGIN_REQUEST = 0x03,
    SCSI_RESPONSE = 0x21,
    LOGIN_RESPONSE = 0x23,
    SERVICE_ACTION_IN = 0x9e,
};

static const char *const pdus[] = {
    [0x00] = "NOP-Out",
    [0x01] = "SCSI Command",
    [0x02] = "Task Management Request",
    [0x03] = "Login Request",
    [0x04] = "Text Request",
    [0x05] = "Data-Out",
    [0x06] = "Logout Request",
    [0x10] = "SNACK Request",
    [0x20] = "NOP-In",
    [0x21] = "SCSI Response",
    [0x23] = "Login Response",
    [0x22] = "Task Management Response",
    [0x24] = "Text Response",
    [0x25] = "Data-In",
    [0x26] = "Logout Response",
    [0x31] = "R2T",
    [0x32] = "Async Message",
    [0x3f] = "Reject",
};

static const struct command {
    const char *name;
    bool has_blocks;
} commands[256] = {
    [0x00] = {"TEST UNIT READY", false},
    [0x03] = {"REQUEST SENSE", false},
    [0x12] = {"INQUIRY", false},
    [0x15] = {"MODE SELECT(6)", false},
    [0x1a] = {"MODE SENSE(6)", false},
    [0x1b] = {"START STOP UNIT", false},
    [0x25] = {"READ CAPACITY(10)", false},
    [0x28] = {"READ(10)", true},
    [0x2a] = {"WRITE(10)", true},
    [0x2f] = {"VERIFY(10)", true},
    [0x35] = {"SYNCHRONIZE CACHE(10)", true},
    [0x41] = {"WRITE SAME(10)", true},
    [0x42] = {"UNMAP", false},
    [0x4d] = {"LOG SENSE", false},
    [0x55] = {"MODE SELECT(10)", false},
    [0x5a] = {"MODE SENSE(10)", false},
    [0x5e] = {"PERSISTENT RESERVE IN", false},
    [0x5f] = {"PERSISTENT RESERVE OUT", false},
    [0x88] = {"READ(16)", true},
    [0x89] = {"COMPARE AND WRITE", true},
    [0x8a] = {"WRITE(16)", true},
    [0x8f] = {"VERIFY(16)", true},
    [0x91] = {"SYNCHRONIZE CACHE(16)", true},
    [0x93] = {"WRITE SAME(16)", true},
    [0x9e] = {"SERVICE ACTION IN(16)", false},
    [0xa0] = {"REPORT LUNS", false},
    [0xa3] = {"MAINTENANCE IN", false},
    [0xa8] = {"READ(12)", true},
    [0xaa] = {"WRITE(12)", true},
};

static bool proves(const struct inspect_session *session, const struct inspect_message *message)
{
    struct verbena_iser_header header;

    if (message->captured < VERBENA_ISER_HEADER_SIZE + 8 ||
        verbena_iser_header_parse(&header, message->bytes, message->captured) ||
        header.opcode != VERBENA_ISER_CONTROL)
        return false;

    const uint8_t *bhs = message->bytes + VERBENA_ISER_HEADER_SIZE;
    uint32_t size = VERBENA_ISER_HEADER_SIZE + BHS_SIZE + bhs[4] * 4 + wire_get24(bhs + 5);
    bool fits = message->whole ? message->length >= size && message->length <= size + 3
                               : message->length < size;
    unsigned opcode = bhs[0] & 0x3f;

    if (session->from_start)
        return fits && message->from_client && opcode == LOGIN_REQUEST;
    return fits && session->port == ISCSI_PORT && WIRE_NAME(pdus, opcode, NULL);
}

static void decode_command(const uint8_t *bhs, struct inspect_upper *upper)
{
    const uint8_t *cdb = bhs + 32;
    const struct command *command = &commands[cdb[0]];
    bool capacity = cdb[0] == SERVICE_ACTION_IN && (cdb[1] & 0x1f) == 0x10;

    if (command->name)
        inspect_upper_say(upper, capacity ? "READ CAPACITY(16)" : command->name);
    inspect_upper_add(upper, "cdb_opcode", cdb[0],
                      INSPECT_FIELD_HEX | (command->name ? 0 : INSPECT_FIELD_BRIEF));
    inspect_upper_add(upper, "lun", wire_get16(bhs + 8) & 0x3fff, INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "transfer_length", wire_get32(bhs + 20), 0);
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
    unsigned opcode = bhs[0] & 0x3f;

    inspect_upper_say(upper, "iSCSI");
    inspect_upper_say(upper, WIRE_NAME(pdus, opcode, "PDU"));
    inspect_upper_add(upper, "iscsi_opcode", opcode, INSPECT_FIELD_HEX);
    if (captured >= 20)
        inspect_upper_add(upper, "itt", wire_get32(bhs + 16),
                          INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    if (captured < BHS_SIZE)
        return;
    inspect_upper_add(upper, "data_length", wire_get24(bhs + 5), 0);
    if (opcode == SCSI_COMMAND)
        decode_command(bhs, upper);
    else if (opcode == SCSI_RESPONSE)
        inspect_upper_add(upper, "status", bhs[3], INSPECT_FIELD_BRIEF);
    else if (opcode == LOGIN_RESPONSE)
        inspect_upper_add(upper, "status", wire_get16(bhs + 36),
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
