/* SMB Direct, and the SMB2 commands in it. */
#include "inspect/decode/upper.h"
#include "wire/bytes.h"

enum {
    VERSION = 0x0100,
    NEGOTIATE_REQUEST_SIZE = 20,
    NEGOTIATE_RESPONSE_SIZE = 32,
    TRANSFER_SIZE = 20,
    DATA_OFFSET = 24,
    SMB2_NEEDED = 32,
};

static const char *const commands[] = {
    "NEGOTIATE",     "SESSION_SETUP", "LOGOFF",   "TREE_CONNECT", "TREE_DISCONNECT",
    "CREATE",        "CLOSE",         "FLUSH",    "READ",         "WRITE",
    "LOCK",          "IOCTL",         "CANCEL",   "ECHO",         "QUERY_DIRECTORY",
    "CHANGE_NOTIFY", "QUERY_INFO",    "SET_INFO", "OPLOCK_BREAK",
};

static bool is_negotiation(const struct inspect_message *message, uint32_t size)
{
    const uint8_t *at = message->bytes;

    /* The lowest and highest version, the chosen one, and a receive size of at least 128. */
    return message->length == size && message->captured == size && wire_get16le(at) == VERSION &&
           wire_get16le(at + 2) == VERSION &&
           wire_get16le(at + 4) == (size == NEGOTIATE_REQUEST_SIZE ? 0 : VERSION) &&
           wire_get32le(at + size - 8) >= 128;
}

/* The SMB message with which a data transfer starts, if any. */
static const uint8_t *smb_header(const struct inspect_message *message)
{
    const uint8_t *at = message->bytes;

    if (message->captured < DATA_OFFSET + 4 || wire_get32le(at + 12) != DATA_OFFSET ||
        at[DATA_OFFSET] < 0xfc || memcmp(at + DATA_OFFSET + 1, "SMB", 3) != 0)
        return NULL;
    return at + DATA_OFFSET;
}

static bool proves(const struct inspect_session *session, const struct inspect_message *message)
{
    return (session->from_start && message->from_client &&
            is_negotiation(message, NEGOTIATE_REQUEST_SIZE)) ||
           smb_header(message);
}

static void decode_transfer(const struct inspect_message *message, struct inspect_upper *upper)
{
    const uint8_t *at = message->bytes, *smb = smb_header(message);

    inspect_upper_add(upper, "credits_requested", wire_get16le(at), 0);
    inspect_upper_add(upper, "credits_granted", wire_get16le(at + 2), 0);
    inspect_upper_add(upper, "remaining_length", wire_get32le(at + 8), 0);
    inspect_upper_add(upper, "data_length", wire_get32le(at + 16), 0);
    if (smb && smb[0] == 0xfe && message->captured >= DATA_OFFSET + SMB2_NEEDED) {
        inspect_upper_say(upper, "SMB2");
        inspect_upper_say(upper, WIRE_NAME(commands, wire_get16le(smb + 12), "command"));
        inspect_upper_say(upper, smb[16] & 1 ? "Response" : "Request");
        inspect_upper_add(upper, "message_id", wire_get64le(smb + 24), INSPECT_FIELD_BRIEF);
        if (smb[16] & 1)
            inspect_upper_add(upper, "status", wire_get32le(smb + 8),
                              INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    } else if (smb && smb[0] == 0xfd) {
        inspect_upper_say(upper, "SMB3 encrypted message");
    } else {
        inspect_upper_say(upper, wire_get32le(at + 16) ? "Data Transfer" : "Credits");
    }
}

static bool decode(const struct inspect_session *session, const struct inspect_message *message,
                   struct inspect_upper *upper)
{
    (void)session;
    if (is_negotiation(message, NEGOTIATE_REQUEST_SIZE)) {
        inspect_upper_say(upper, "Negotiate Request");
        inspect_upper_add(upper, "credits_requested", wire_get16le(message->bytes + 6), 0);
    } else if (is_negotiation(message, NEGOTIATE_RESPONSE_SIZE)) {
        inspect_upper_say(upper, "Negotiate Response");
        inspect_upper_add(upper, "credits_granted", wire_get16le(message->bytes + 10), 0);
        inspect_upper_add(upper, "status", wire_get32le(message->bytes + 12),
                          INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    } else if (message->captured >= TRANSFER_SIZE) {
        decode_transfer(message, upper);
    }
    return upper->operation[0];
}

const struct inspect_upper_reader inspect_smb_reader = {"SMB Direct", "smb_direct", proves, decode};
