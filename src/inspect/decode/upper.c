#include "inspect/decode/upper.h"

#include "wire/bytes.h"

#define ATTEMPTS_MAX 8

static const struct inspect_upper_reader *const readers[] = {
    [INSPECT_UPPER_ISER] = &inspect_iser_reader,
    [INSPECT_UPPER_NVME] = &inspect_nvme_reader,
    [INSPECT_UPPER_RPC] = &inspect_rpc_reader,
    [INSPECT_UPPER_SMB] = &inspect_smb_reader,
};

const char *inspect_upper_name(enum inspect_upper_protocol protocol)
{
    return protocol ? readers[protocol]->name : NULL;
}

const char *inspect_upper_key(enum inspect_upper_protocol protocol)
{
    return protocol ? readers[protocol]->key : NULL;
}

void inspect_upper_add(struct inspect_upper *upper, const char *name, uint64_t value,
                       unsigned style)
{
    uint8_t hex_digits = style & INSPECT_FIELD_KEY ? 8 : style & INSPECT_FIELD_HEX ? 1 : 0;

    if (upper->count < INSPECT_UPPER_FIELDS)
        upper->fields[upper->count++] = (struct inspect_upper_field){
            name, value, hex_digits, style & INSPECT_FIELD_BRIEF, style & INSPECT_FIELD_KEY};
}

void inspect_upper_say(struct inspect_upper *upper, const char *word)
{
    size_t used = strlen(upper->operation), size = strlen(word) + 1;

    if (used + 1 + size > sizeof(upper->operation))
        return;
    if (used)
        upper->operation[used++] = ' ';
    memcpy(upper->operation + used, word, size);
}

void inspect_session_start(struct inspect_session *session, uint16_t port,
                           const uint8_t *private_data, size_t length)
{
    /* If it proves to be NVMe, the private data starts with a format, 0, and the queue's ID. */
    *session = (struct inspect_session){
        .from_start = true,
        .port = port,
        .admin_queue = length >= 4 && wire_get32(private_data) == 0,
    };
}

static void identify(struct inspect_session *session, const struct inspect_message *message)
{
    for (unsigned protocol = INSPECT_UPPER_ISER; protocol < UTIL_COUNT(readers); protocol++) {
        if (readers[protocol]->proves(session, message)) {
            session->protocol = (uint8_t)protocol;
            return;
        }
    }
    session->attempts++;
}

bool inspect_session_decode(struct inspect_session *session, const struct inspect_message *message,
                            struct inspect_upper *upper)
{
    if (!session->protocol && session->attempts < ATTEMPTS_MAX)
        identify(session, message);
    if (!session->protocol)
        return false;
    upper->protocol = session->protocol;
    upper->operation[0] = '\0';
    upper->count = 0;
    return readers[session->protocol]->decode(session, message, upper);
}
