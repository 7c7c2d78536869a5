/* CHAP (RFC 1994), as iSCSI carries it in keys (RFC 7143, section 12.1.3). */
#pragma once

#include <verbena/iser.h>

#include "storage/iser/keys.h"

#define ISER_SETTING_MAX 255
#define ISER_CHAP_ALGORITHMS "7,8,6,5" /* SHA-256, SHA3-256, SHA-1, MD5 */

/* It is in use when it has a secret. */
struct iser_identity {
    char user[ISER_SETTING_MAX + 1], secret[ISER_SETTING_MAX + 1];
};

struct iser_credentials {
    struct iser_identity initiator, target;
};

/* Returns NULL, or a phrase that says what is wrong. */
const char *iser_credentials_set(struct iser_credentials *credentials,
                                 enum verbena_iser_text_setting setting, const char *value);
const char *iser_credentials_check(const struct iser_credentials *credentials);

struct iser_chap {
    const struct nettle_hash *hash;
    uint8_t id, challenge[32]; /* ours */
    size_t challenge_length;
};

/* Takes the first algorithm of a CHAP_A list that we know, and returns its number; or NULL. */
const char *iser_chap_choose(struct iser_chap *chap, const char *list);

/* Adds a new CHAP_I and CHAP_C. */
void iser_chap_challenge(struct iser_chap *chap, struct iser_text *out);

/* Answers the peer's CHAP_I and CHAP_C. False if they are malformed, or are our own come back. */
bool iser_chap_respond(const struct iser_chap *chap, const struct iser_identity *self,
                       const struct iser_pairs *pairs, struct iser_text *out);

/* Whether the peer's CHAP_N and CHAP_R answer our challenge. */
bool iser_chap_verify(const struct iser_chap *chap, const struct iser_identity *peer,
                      const struct iser_pairs *pairs);
