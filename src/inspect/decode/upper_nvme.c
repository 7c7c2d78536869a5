/* NVMe over Fabrics: command and response capsules. */
#include "inspect/decode/upper.h"
#include "wire/bytes.h"

enum {
    COMMAND_SIZE = 64,
    RESPONSE_SIZE = 16,
    FABRICS = 0x7f,
    CONNECT = 0x01,
    CONNECT_DATA_SIZE = 1024,
    SGL_KEYED = 0x4,
};

static const char *const fabrics[] = {
    [0x00] = "Property Set",        [0x01] = "Connect",    [0x04] = "Property Get",
    [0x05] = "Authentication Send", [0x08] = "Disconnect", [0x06] = "Authentication Receive",
};
static const char *const admin[] = {
    [0x02] = "Get Log Page",         [0x06] = "Identify",     [0x08] = "Abort",
    [0x09] = "Set Features",         [0x0a] = "Get Features", [0x0c] = "Async Event Request",
    [0x0d] = "Namespace Management", [0x18] = "Keep Alive",   [0x80] = "Format NVM",
};
static const char *const io[] = {
    [0x00] = "Flush",   [0x01] = "Write",        [0x02] = "Read",
    [0x05] = "Compare", [0x08] = "Write Zeroes", [0x09] = "Dataset Management",
};

static uint32_t data_length(const uint8_t *command)
{
    return wire_get32le(command + 32) & (command[39] >> 4 == SGL_KEYED ? 0xffffff : UINT32_MAX);
}

static bool proves(const struct inspect_session *session, const struct inspect_message *message)
{
    const uint8_t *command = message->bytes;

    return session->from_start && message->from_client && message->length >= COMMAND_SIZE &&
           message->captured >= 40 && command[0] == FABRICS && command[4] == CONNECT &&
           data_length(command) == CONNECT_DATA_SIZE;
}

static void decode_command(const struct inspect_session *session, const uint8_t *command,
                           struct inspect_upper *upper)
{
    uint8_t opcode = command[0];
    const char *name =
        session->admin_queue ? WIRE_NAME(admin, opcode, NULL) : WIRE_NAME(io, opcode, NULL);

    if (opcode == FABRICS)
        name = WIRE_NAME(fabrics, command[4], NULL);
    inspect_upper_say(upper, name ? name : "Command");
    inspect_upper_add(upper, "opcode", opcode,
                      INSPECT_FIELD_HEX | (name ? 0 : INSPECT_FIELD_BRIEF));
    inspect_upper_add(upper, "cid", wire_get16le(command + 2), INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "data_length", data_length(command), 0);
    if (command[39] >> 4 == SGL_KEYED) {
        inspect_upper_add(upper, "address", wire_get64le(command + 24), INSPECT_FIELD_HEX);
        inspect_upper_add(upper, "key", wire_get32le(command + 35), INSPECT_FIELD_KEY);
    }
    if (opcode == FABRICS) {
        if (command[4] == CONNECT)
            inspect_upper_add(upper, "queue", wire_get16le(command + 42), INSPECT_FIELD_BRIEF);
        return;
    }
    inspect_upper_add(upper, "nsid", wire_get32le(command + 4),
                      session->admin_queue ? 0 : INSPECT_FIELD_BRIEF);
    if (!session->admin_queue && name && opcode != 0x00 && opcode != 0x09) {
        inspect_upper_add(upper, "lba", wire_get64le(command + 40), INSPECT_FIELD_BRIEF);
        inspect_upper_add(upper, "blocks", wire_get16le(command + 48) + 1U, INSPECT_FIELD_BRIEF);
    }
}

static bool decode(const struct inspect_session *session, const struct inspect_message *message,
                   struct inspect_upper *upper)
{
    if (message->from_client) {
        if (message->captured < COMMAND_SIZE)
            return false;
        decode_command(session, message->bytes, upper);
        return true;
    }
    if (message->captured < RESPONSE_SIZE)
        return false;
    inspect_upper_say(upper, "Completion");
    inspect_upper_add(upper, "cid", wire_get16le(message->bytes + 12), INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "status", wire_get16le(message->bytes + 14) >> 1,
                      INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "result", wire_get64le(message->bytes), INSPECT_FIELD_HEX);
    return true;
}

const struct inspect_upper_reader inspect_nvme_reader = {"NVMe-oF", "nvmeof", proves, decode};
