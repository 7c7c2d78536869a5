/* Text of key=value pairs, and the negotiation of operational keys (RFC 7143, sections 6 and 13).
 */
#pragma once

#include "storage/iser/pdu.h"

#define ISER_NAME_MAX 223

/* Text to send. One PDU holds it. */
struct iser_text {
    uint32_t length;
    bool overflowed;
    char bytes[ISER_SEGMENT_RDMA];
};

/* Appends one pair; the format yields "key=value". */
void iser_text_add(struct iser_text *text, const char *format, ...) UTIL_PRINTF(2, 3);

/* Text that was received, perhaps in several PDUs. A zeroed one is empty. */
struct iser_pairs {
    char *bytes;
    size_t length;
};

struct iser_pair {
    char key[64];
    const char *value;
};

/* False if the whole would exceed `limit`, or memory has run out. */
bool iser_pairs_append(struct iser_pairs *pairs, const struct iser_pdu *pdu, size_t limit);
void iser_pairs_clear(struct iser_pairs *pairs);
bool iser_pairs_valid(const struct iser_pairs *pairs);

/* Takes the pair at *position, which starts at 0. False at the end, and at a malformed pair. */
bool iser_pairs_next(const struct iser_pairs *pairs, size_t *position, struct iser_pair *pair);

/* The value of a key, or NULL. */
const char *iser_pairs_find(const struct iser_pairs *pairs, const char *key);

/* The place of `item` in a list with commas, or -1. */
int iser_list_index(const char *list, const char *item);

/* Whether it has the form of an iSCSI name: iqn., eui. or naa., and then a name's characters. */
bool iser_name_valid(const char *name);

enum iser_key {
    ISER_KEY_RDMA, /* first, as RFC 7145 asks */
    ISER_KEY_HEADER_DIGEST,
    ISER_KEY_DATA_DIGEST,
    ISER_KEY_MAX_CONNECTIONS,
    ISER_KEY_INITIAL_R2T,
    ISER_KEY_IMMEDIATE_DATA,
    ISER_KEY_PEER_SEGMENT, /* the peer's MaxRecvDataSegmentLength */
    ISER_KEY_MAX_BURST,
    ISER_KEY_FIRST_BURST,
    ISER_KEY_TIME_TO_WAIT,
    ISER_KEY_TIME_TO_RETAIN,
    ISER_KEY_MAX_R2T,
    ISER_KEY_PDU_IN_ORDER,
    ISER_KEY_SEQUENCE_IN_ORDER,
    ISER_KEY_RECOVERY_LEVEL,
    ISER_KEY_IF_MARKER,
    ISER_KEY_OF_MARKER,
    ISER_KEY_PROTOCOL_LEVEL,
    ISER_KEY_TARGET_SEGMENT,
    ISER_KEY_INITIATOR_SEGMENT,
    ISER_KEY_UNEXPECTED_PDUS,
    ISER_KEY_MAX_AHS,
    ISER_KEY_SOLICITED_ONLY,
    ISER_KEY_HELLO,
    ISER_KEY_COUNT,
};

struct iser_keys {
    uint32_t value[ISER_KEY_COUNT]; /* in force; booleans and digests are 0 or 1 */
    uint32_t ours[ISER_KEY_COUNT];  /* what this end offers, or the most that it accepts */
    bool offered[ISER_KEY_COUNT];
    bool rdma;
};

void iser_keys_init(struct iser_keys *keys, bool rdma);

/* The key of that name, or -1. */
int iser_key_find(const char *name);

void iser_keys_offer(struct iser_keys *keys, enum iser_key key, struct iser_text *out);

/* Declares our MaxRecvDataSegmentLength, which iSER does without. */
void iser_keys_declare(const struct iser_keys *keys, struct iser_text *out);

/*
 * Takes a pair from the peer: its answer to an offer, or its own offer, which is answered in `out`.
 * False if it is an answer or a declaration that the key's rule forbids.
 */
bool iser_keys_take(struct iser_keys *keys, const struct iser_pair *pair, struct iser_text *out);

/* The longest data segment that this end may send. */
uint32_t iser_keys_segment(const struct iser_keys *keys, bool as_target);
struct iser_digests iser_keys_digests(const struct iser_keys *keys);
