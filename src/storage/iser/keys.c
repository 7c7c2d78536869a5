#include "storage/iser/keys.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/util/text.h"
#include "storage/scsi/disk.h"

void iser_text_add(struct iser_text *text, const char *format, ...)
{
    size_t room = sizeof(text->bytes) - text->length;
    va_list arguments;

    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(text->bytes + text->length, room, format, arguments);
    va_end(arguments);
    if (length < room)
        text->length += (uint32_t)length + 1;
    else
        text->overflowed = true;
}

bool iser_pairs_append(struct iser_pairs *pairs, const struct iser_pdu *pdu, size_t limit)
{
    size_t length = pairs->length + pdu->length;
    char *bytes = length <= limit ? realloc(pairs->bytes, length + 1) : NULL;

    if (!bytes)
        return false;
    memcpy(bytes + pairs->length, pdu->data, pdu->length);
    bytes[length] = '\0';
    *pairs = (struct iser_pairs){bytes, length};
    return true;
}

void iser_pairs_clear(struct iser_pairs *pairs)
{
    free(pairs->bytes);
    *pairs = (struct iser_pairs){0};
}

bool iser_pairs_next(const struct iser_pairs *pairs, size_t *position, struct iser_pair *pair)
{
    while (*position < pairs->length && !pairs->bytes[*position])
        ++*position;
    if (*position >= pairs->length)
        return false;
    const char *text = pairs->bytes + *position;
    size_t length = strcspn(text, "=");
    if (!length || length >= sizeof(pair->key) || !text[length])
        return false;
    memcpy(pair->key, text, length);
    pair->key[length] = '\0';
    pair->value = text + length + 1;
    *position += strlen(text);
    return true;
}

bool iser_pairs_valid(const struct iser_pairs *pairs)
{
    struct iser_pair pair;
    size_t position = 0;

    while (iser_pairs_next(pairs, &position, &pair))
        ;
    return position >= pairs->length;
}

const char *iser_pairs_find(const struct iser_pairs *pairs, const char *key)
{
    struct iser_pair pair;

    for (size_t position = 0; iser_pairs_next(pairs, &position, &pair);)
        if (!strcmp(pair.key, key))
            return pair.value;
    return NULL;
}

int iser_list_index(const char *list, const char *item)
{
    for (int index = 0;; index++) {
        size_t length = strcspn(list, ",");

        if (length == strlen(item) && !memcmp(list, item, length))
            return index;
        if (!list[length])
            return -1;
        list += length + 1;
    }
}

bool iser_name_valid(const char *name)
{
    size_t length = strlen(name);

    if (length <= 4 || length > ISER_NAME_MAX ||
        (strncasecmp(name, "iqn.", 4) != 0 && strncasecmp(name, "eui.", 4) != 0 &&
         strncasecmp(name, "naa.", 4) != 0))
        return false;
    /* The underscore is not in RFC 3722, but it is in common use. */
    for (const unsigned char *c = (const unsigned char *)name; *c; c++)
        if (*c < 0x80 && !strchr("-.:_0123456789", *c) && ((*c | 0x20) < 'a' || (*c | 0x20) > 'z'))
            return false;
    return true;
}

/* AND is LEAST of two booleans, and OR is MOST. */
enum rule {
    LEAST,
    MOST,
    DECLARED,
    DIGEST
};

#define LENGTHS 512, 0xffffff
#define YES_OR_NO 0, 1

static const struct key {
    const char *name;
    enum rule rule;
    uint32_t low, high, standard, ours;
} table[ISER_KEY_COUNT] = {
    [ISER_KEY_RDMA] = {"RDMAExtensions", LEAST, YES_OR_NO, 0, 0},
    [ISER_KEY_HEADER_DIGEST] = {"HeaderDigest", DIGEST, YES_OR_NO, 0, 0},
    [ISER_KEY_DATA_DIGEST] = {"DataDigest", DIGEST, YES_OR_NO, 0, 0},
    [ISER_KEY_MAX_CONNECTIONS] = {"MaxConnections", LEAST, 1, 65535, 1, 1},
    [ISER_KEY_INITIAL_R2T] = {"InitialR2T", MOST, YES_OR_NO, 1, 0},
    [ISER_KEY_IMMEDIATE_DATA] = {"ImmediateData", LEAST, YES_OR_NO, 1, 1},
    [ISER_KEY_PEER_SEGMENT] = {"MaxRecvDataSegmentLength", DECLARED, LENGTHS, 8192, 0},
    [ISER_KEY_MAX_BURST] = {"MaxBurstLength", LEAST, LENGTHS, 262144, SCSI_TRANSFER_MAX},
    [ISER_KEY_FIRST_BURST] = {"FirstBurstLength", LEAST, LENGTHS, 65536, 65536},
    [ISER_KEY_TIME_TO_WAIT] = {"DefaultTime2Wait", MOST, 0, 3600, 2, 0},
    [ISER_KEY_TIME_TO_RETAIN] = {"DefaultTime2Retain", LEAST, 0, 3600, 20, 0},
    [ISER_KEY_MAX_R2T] = {"MaxOutstandingR2T", LEAST, 1, 65535, 1, 1},
    [ISER_KEY_PDU_IN_ORDER] = {"DataPDUInOrder", MOST, YES_OR_NO, 1, 1},
    [ISER_KEY_SEQUENCE_IN_ORDER] = {"DataSequenceInOrder", MOST, YES_OR_NO, 1, 1},
    [ISER_KEY_RECOVERY_LEVEL] = {"ErrorRecoveryLevel", LEAST, 0, 2, 0, 0},
    [ISER_KEY_IF_MARKER] = {"IFMarker", LEAST, YES_OR_NO, 0, 0},
    [ISER_KEY_OF_MARKER] = {"OFMarker", LEAST, YES_OR_NO, 0, 0},
    [ISER_KEY_PROTOCOL_LEVEL] = {"iSCSIProtocolLevel", LEAST, 0, 31, 1, 1},
    [ISER_KEY_TARGET_SEGMENT] = {"TargetRecvDataSegmentLength", LEAST, LENGTHS, 8192,
                                 ISER_SEGMENT_RDMA},
    [ISER_KEY_INITIATOR_SEGMENT] = {"InitiatorRecvDataSegmentLength", LEAST, LENGTHS, 8192,
                                    ISER_SEGMENT_RDMA},
    [ISER_KEY_UNEXPECTED_PDUS] = {"MaxOutstandingUnexpectedPDUs", DECLARED, 0, UINT32_MAX, 0, 0},
    [ISER_KEY_MAX_AHS] = {"MaxAHSLength", DECLARED, 0, UINT32_MAX, 256, 0},
    [ISER_KEY_SOLICITED_ONLY] = {"TaggedBufferForSolicitedDataOnly", DECLARED, YES_OR_NO, 0, 0},
    [ISER_KEY_HELLO] = {"iSERHelloRequired", LEAST, YES_OR_NO, 0, 1},
};

void iser_keys_init(struct iser_keys *keys, bool rdma)
{
    *keys = (struct iser_keys){.rdma = rdma};
    for (int i = 0; i < ISER_KEY_COUNT; i++) {
        keys->value[i] = table[i].standard;
        keys->ours[i] = table[i].ours;
    }
    keys->ours[ISER_KEY_RDMA] = rdma;
    /* Every PDU of unsolicited data takes a receive, and RDMA Read is better at the rest. */
    if (rdma)
        keys->ours[ISER_KEY_FIRST_BURST] = ISER_SEGMENT_RDMA;
}

int iser_key_find(const char *name)
{
    for (int i = 0; i < ISER_KEY_COUNT; i++)
        if (!strcmp(table[i].name, name))
            return i;
    return -1;
}

static void add_value(struct iser_text *out, const struct key *key, uint32_t value)
{
    if (key->rule == DIGEST)
        iser_text_add(out, "%s=%s", key->name, value ? "CRC32C" : "None");
    else if (key->high == 1)
        iser_text_add(out, "%s=%s", key->name, value ? "Yes" : "No");
    else
        iser_text_add(out, "%s=%u", key->name, value);
}

void iser_keys_offer(struct iser_keys *keys, enum iser_key key, struct iser_text *out)
{
    keys->offered[key] = true;
    if (table[key].rule == DIGEST && !keys->ours[key] && !keys->rdma)
        iser_text_add(out, "%s=None,CRC32C", table[key].name);
    else
        add_value(out, &table[key], keys->ours[key]);
}

void iser_keys_declare(const struct iser_keys *keys, struct iser_text *out)
{
    if (!keys->value[ISER_KEY_RDMA])
        add_value(out, &table[ISER_KEY_PEER_SEGMENT],
                  keys->rdma ? ISER_SEGMENT_RDMA : ISER_SEGMENT_TCP);
}

static bool parse_value(const struct iser_keys *keys, const struct key *key, const char *text,
                        uint32_t *value)
{
    uint64_t number;

    if (key->rule == DIGEST) {
        /* The first that we know. As unsigned, an absent one comes last. */
        unsigned none = (unsigned)iser_list_index(text, "None");
        unsigned crc = (unsigned)iser_list_index(text, "CRC32C");

        *value = !keys->rdma && crc < none;
        return crc != none;
    }
    if (key->high == 1) {
        *value = !strcmp(text, "Yes");
        return *value || !strcmp(text, "No");
    }
    if (!util_text_number(text, key->high, &number) || number < key->low)
        return false;
    *value = (uint32_t)number;
    return true;
}

static bool declines(const char *value)
{
    return iser_list_index("NotUnderstood,Irrelevant,Reject", value) >= 0;
}

bool iser_keys_take(struct iser_keys *keys, const struct iser_pair *pair, struct iser_text *out)
{
    int index = iser_key_find(pair->key);
    uint32_t theirs;

    if (declines(pair->value))
        return true;
    if (index < 0) {
        bool obsolete = iser_list_index("IFMarkInt,OFMarkInt", pair->key) >= 0; /* section 13.25 */

        iser_text_add(out, "%s=%s", pair->key, obsolete ? "Reject" : "NotUnderstood");
        return true;
    }
    const struct key *key = &table[index];
    bool answers = !keys->offered[index] && key->rule != DECLARED;
    if (!parse_value(keys, key, pair->value, &theirs)) {
        if (answers)
            iser_text_add(out, "%s=Reject", key->name);
        return answers;
    }
    uint32_t ours = keys->ours[index];
    keys->value[index] = key->rule == LEAST  ? UTIL_MIN(ours, theirs)
                         : key->rule == MOST ? UTIL_MAX(ours, theirs)
                                             : theirs;
    if (answers)
        add_value(out, key, keys->value[index]);
    return true;
}

uint32_t iser_keys_segment(const struct iser_keys *keys, bool as_target)
{
    if (keys->value[ISER_KEY_RDMA])
        return keys->value[as_target ? ISER_KEY_INITIATOR_SEGMENT : ISER_KEY_TARGET_SEGMENT];
    return keys->value[ISER_KEY_PEER_SEGMENT];
}

struct iser_digests iser_keys_digests(const struct iser_keys *keys)
{
    return (struct iser_digests){keys->value[ISER_KEY_HEADER_DIGEST],
                                 keys->value[ISER_KEY_DATA_DIGEST]};
}
