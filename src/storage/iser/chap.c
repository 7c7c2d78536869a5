#include "storage/iser/chap.h"

#include <limits.h>
#include <nettle/base16.h>
#include <nettle/base64.h>
#include <nettle/md5.h>
#include <nettle/memops.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <nettle/sha3.h>
#include <string.h>
#include <strings.h>

#include "common/util/random.h"
#include "common/util/text.h"

#define DIGEST_MAX 32
#define TEXT_MAX 2048 /* the digits of the longest binary value, 1024 bytes */

const char *iser_credentials_set(struct iser_credentials *credentials,
                                 enum verbena_iser_text_setting setting, const char *value)
{
    char *fields[] = {
        [VERBENA_ISER_CHAP_USER] = credentials->initiator.user,
        [VERBENA_ISER_CHAP_SECRET] = credentials->initiator.secret,
        [VERBENA_ISER_CHAP_TARGET_USER] = credentials->target.user,
        [VERBENA_ISER_CHAP_TARGET_SECRET] = credentials->target.secret,
    };
    size_t length = value ? strlen(value) : 0;

    if ((size_t)setting >= UTIL_COUNT(fields) || !fields[setting])
        return "there is no such setting";
    if (length > ISER_SETTING_MAX)
        return "a CHAP user or secret holds at most 255 bytes";
    explicit_bzero(fields[setting], ISER_SETTING_MAX + 1);
    memcpy(fields[setting], length ? value : "", length);
    return NULL;
}

const char *iser_credentials_check(const struct iser_credentials *credentials)
{
    const struct iser_identity *initiator = &credentials->initiator, *target = &credentials->target;

    if (!*initiator->user != !*initiator->secret)
        return "CHAP needs both a user and a secret";
    if (!*target->user != !*target->secret)
        return "mutual CHAP needs both the target's user and its secret";
    if (*target->secret && !*initiator->secret)
        return "mutual CHAP needs the initiator's user and secret too";
    if (*target->secret && !strcmp(target->secret, initiator->secret))
        return "mutual CHAP needs a different secret for each direction";
    return NULL;
}

const char *iser_chap_choose(struct iser_chap *chap, const char *list)
{
    static const struct {
        const char *number;
        const struct nettle_hash *hash;
    } known[] = {
        {"5", &nettle_md5}, {"6", &nettle_sha1}, {"7", &nettle_sha256}, {"8", &nettle_sha3_256}};
    const char *chosen = NULL;
    int first = INT_MAX;

    for (size_t i = 0; i < UTIL_COUNT(known); i++) {
        int index = iser_list_index(list, known[i].number);

        if (index >= 0 && index < first) {
            first = index;
            chosen = known[i].number;
            chap->hash = known[i].hash;
        }
    }
    return chosen;
}

static void add_binary(struct iser_text *out, const char *key, const uint8_t *bytes, size_t length)
{
    char digits[2 * DIGEST_MAX + 1] = {0};

    base16_encode_update(digits, length, bytes);
    iser_text_add(out, "%s=0x%s", key, digits);
}

/* Decodes 0x hexadecimal or 0b base64 into TEXT_MAX bytes. Returns the length; 0 if malformed. */
static size_t take_binary(const char *text, uint8_t *bytes)
{
    size_t digits = text ? strlen(text) : 0, length = 0;

    if (digits <= 2 || digits - 2 > TEXT_MAX)
        return 0;
    digits -= 2;
    if (!strncasecmp(text, "0x", 2)) {
        struct base16_decode_ctx context;

        base16_decode_init(&context);
        if (digits % 2) /* a leading zero is implied */
            base16_decode_single(&context, bytes, '0');
        if (base16_decode_update(&context, &length, bytes, digits, text + 2) &&
            base16_decode_final(&context))
            return length;
    } else if (!strncasecmp(text, "0b", 2)) {
        struct base64_decode_ctx context;

        base64_decode_init(&context);
        if (base64_decode_update(&context, &length, bytes, digits, text + 2) &&
            base64_decode_final(&context))
            return length;
    }
    return 0;
}

static void digest(const struct nettle_hash *hash, uint8_t id, const char *secret,
                   const uint8_t *challenge, size_t length, uint8_t *out)
{
    union {
        struct md5_ctx md5;
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
        struct sha3_256_ctx sha3;
    } context;

    hash->init(&context);
    hash->update(&context, 1, &id);
    hash->update(&context, strlen(secret), (const uint8_t *)secret);
    hash->update(&context, length, challenge);
    hash->digest(&context, hash->digest_size, out);
    explicit_bzero(&context, sizeof(context));
}

void iser_chap_challenge(struct iser_chap *chap, struct iser_text *out)
{
    for (size_t i = 0; i < sizeof(chap->challenge); i += 8)
        wire_put64(chap->challenge + i, util_random());
    chap->challenge_length = chap->hash->digest_size;
    chap->id = (uint8_t)util_random();
    iser_text_add(out, "CHAP_I=%u", chap->id);
    add_binary(out, "CHAP_C", chap->challenge, chap->challenge_length);
}

bool iser_chap_respond(const struct iser_chap *chap, const struct iser_identity *self,
                       const struct iser_pairs *pairs, struct iser_text *out)
{
    const char *id_text = iser_pairs_find(pairs, "CHAP_I");
    uint8_t challenge[TEXT_MAX], response[DIGEST_MAX];
    size_t length = take_binary(iser_pairs_find(pairs, "CHAP_C"), challenge);
    uint64_t id;

    if (!id_text || !util_text_number(id_text, UINT8_MAX, &id) || !length)
        return false;
    if (length == chap->challenge_length && !memcmp(challenge, chap->challenge, length))
        return false;
    digest(chap->hash, (uint8_t)id, self->secret, challenge, length, response);
    iser_text_add(out, "CHAP_N=%s", self->user);
    add_binary(out, "CHAP_R", response, chap->hash->digest_size);
    return true;
}

bool iser_chap_verify(const struct iser_chap *chap, const struct iser_identity *peer,
                      const struct iser_pairs *pairs)
{
    const char *user = iser_pairs_find(pairs, "CHAP_N");
    uint8_t response[TEXT_MAX], expected[DIGEST_MAX];
    size_t length = take_binary(iser_pairs_find(pairs, "CHAP_R"), response);

    digest(chap->hash, chap->id, peer->secret, chap->challenge, chap->challenge_length, expected);
    return length == chap->hash->digest_size && memeql_sec(response, expected, length) && user &&
           !strcmp(user, peer->user);
}
