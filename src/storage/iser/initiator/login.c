/* The initiator's side of a login. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "storage/iser/login.h"
#include "storage/iser/reason.h"

static bool give_up(struct iser_login *login, int error, const char *format, ...) UTIL_PRINTF(3, 4);

static bool give_up(struct iser_login *login, int error, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(login->reason, sizeof(login->reason), format, arguments);
    va_end(arguments);
    login->error = error;
    return false;
}

static bool refused(struct iser_login *login, unsigned status)
{
    switch (status) {
    case ISER_AUTHENTICATION_FAILED:
        return give_up(login, EACCES, "authentication failed: %s",
                       !*login->credentials->initiator.secret
                           ? "the target requires a CHAP user and secret"
                       : login->auth == ISER_CHALLENGED
                           ? "the target refused the CHAP user or secret, or mutual CHAP"
                           : "the target refused the CHAP user or secret");
    case ISER_NOT_AUTHORIZED:
        return give_up(login, EACCES, "the target does not admit this user, host or initiator (%s)",
                       login->initiator_name);
    case ISER_TARGET_NOT_FOUND:
    case ISER_TARGET_REMOVED:
        return give_up(login, ENOENT, "target not found: the portal offers no %s",
                       login->discovery ? "discovery" : login->target_name);
    case ISER_SERVICE_UNAVAILABLE: /* also what LIO says to a name that it does not know */
        return give_up(login, EAGAIN, "target not found, or not in service: %s",
                       login->discovery ? "discovery" : login->target_name);
    case ISER_TOO_MANY_CONNECTIONS:
    case ISER_OUT_OF_RESOURCES:
        return give_up(login, EAGAIN, "the target takes no login now (status 0x%04x)", status);
    default:
        return give_up(login, EPROTO, "the target refused the login (status 0x%04x)", status);
    }
}

static void introduce(struct iser_login *login, struct iser_text *out)
{
    bool has_secret = *login->credentials->initiator.secret;

    iser_text_add(out, "InitiatorName=%s", login->initiator_name);
    iser_text_add(out, "SessionType=%s", login->discovery ? "Discovery" : "Normal");
    if (!login->discovery)
        iser_text_add(out, "TargetName=%s", login->target_name);
    /* LIO takes CHAP for discovery if that comes first, even when it has no secret for it. */
    iser_text_add(out, "AuthMethod=%s",
                  !has_secret        ? "None"
                  : login->discovery ? "None,CHAP"
                                     : "CHAP,None");
    login->auth = has_secret ? ISER_AUTH_START : ISER_AUTHENTICATED;
}

static bool take_method(struct iser_login *login, struct iser_text *out)
{
    const char *method = iser_pairs_find(&login->pairs, "AuthMethod");

    if (method && !strcmp(method, "CHAP")) {
        iser_text_add(out, "CHAP_A=" ISER_CHAP_ALGORITHMS);
        login->auth = ISER_CHAP_BEGUN;
        return true;
    }
    if (method && strcmp(method, "None") != 0)
        return give_up(login, EACCES, "the target accepts neither CHAP nor no authentication");
    /* Discovery is commonly open even where sessions are not. */
    if (*login->credentials->target.secret && !login->discovery)
        return give_up(login, EACCES, "authentication failed: the target will not do mutual CHAP");
    login->auth = ISER_AUTHENTICATED;
    return true;
}

static bool take_challenge(struct iser_login *login, struct iser_text *out)
{
    const char *algorithm = iser_pairs_find(&login->pairs, "CHAP_A");

    if (!algorithm || !iser_chap_choose(&login->chap, algorithm) ||
        !iser_chap_respond(&login->chap, &login->credentials->initiator, &login->pairs, out))
        return give_up(login, EPROTO, "the target's CHAP challenge is not valid");
    login->auth = *login->credentials->target.secret ? ISER_CHALLENGED : ISER_AUTHENTICATED;
    if (login->auth == ISER_CHALLENGED)
        iser_chap_challenge(&login->chap, out);
    return true;
}

static bool authenticate(struct iser_login *login, struct iser_text *out)
{
    switch (login->auth) {
    case ISER_AUTH_START:
        return take_method(login, out);
    case ISER_CHAP_BEGUN:
        return take_challenge(login, out);
    case ISER_CHALLENGED:
        if (!iser_chap_verify(&login->chap, &login->credentials->target, &login->pairs))
            return give_up(login, EACCES,
                           "authentication failed: the target's own CHAP user or secret is wrong");
        login->auth = ISER_AUTHENTICATED;
        return true;
    default:
        return true;
    }
}

static void offer(struct iser_login *login, struct iser_text *out)
{
    static const enum iser_key for_rdma[] = {ISER_KEY_RDMA, ISER_KEY_TARGET_SEGMENT,
                                             ISER_KEY_INITIATOR_SEGMENT};
    static const enum iser_key for_all[] = {ISER_KEY_HEADER_DIGEST, ISER_KEY_DATA_DIGEST,
                                            ISER_KEY_TIME_TO_WAIT, ISER_KEY_TIME_TO_RETAIN,
                                            ISER_KEY_RECOVERY_LEVEL};
    static const enum iser_key for_data[] = {ISER_KEY_MAX_CONNECTIONS, ISER_KEY_INITIAL_R2T,
                                             ISER_KEY_IMMEDIATE_DATA,  ISER_KEY_MAX_BURST,
                                             ISER_KEY_FIRST_BURST,     ISER_KEY_MAX_R2T,
                                             ISER_KEY_PDU_IN_ORDER,    ISER_KEY_SEQUENCE_IN_ORDER};
    struct iser_keys *keys = &login->keys;

    keys->ours[ISER_KEY_INITIAL_R2T] = true;
    /* RFC 7145 keeps RDMAExtensions out of discovery, but Linux sends it there and expects it. */
    for (size_t i = 0; keys->rdma && i < UTIL_COUNT(for_rdma); i++)
        iser_keys_offer(keys, for_rdma[i], out);
    for (size_t i = 0; i < UTIL_COUNT(for_all); i++)
        iser_keys_offer(keys, for_all[i], out);
    for (size_t i = 0; !login->discovery && i < UTIL_COUNT(for_data); i++)
        iser_keys_offer(keys, for_data[i], out);
    if (!keys->rdma)
        iser_keys_declare(keys, out);
    else if (!login->discovery)
        iser_keys_offer(keys, ISER_KEY_SOLICITED_ONLY, out);
}

static bool negotiate(struct iser_login *login, struct iser_text *out)
{
    static const char *const settled = "TargetAlias,TargetAddress,TargetPortalGroupTag,TargetName,"
                                       "AuthMethod,CHAP_A,CHAP_I,CHAP_C,CHAP_N,CHAP_R";
    struct iser_pair pair;

    for (size_t position = 0; iser_pairs_next(&login->pairs, &position, &pair);)
        if (iser_list_index(settled, pair.key) < 0 && !iser_keys_take(&login->keys, &pair, out))
            return give_up(login, EPROTO, "the target's %s=%s is not valid", pair.key, pair.value);
    return !out->overflowed || give_up(login, EPROTO, "the target sent too many keys");
}

static bool enter_stage(struct iser_login *login, unsigned next, struct iser_text *out)
{
    if (!login->transit || login->auth != ISER_AUTHENTICATED ||
        next != (login->stage == ISER_SECURITY ? ISER_OPERATIONAL : ISER_FULL_FEATURE))
        return give_up(login, EPROTO, "the target's login stages are out of order");
    login->stage = next;
    if (next == ISER_OPERATIONAL)
        offer(login, out);
    else if (login->keys.rdma && !login->discovery && !login->keys.value[ISER_KEY_RDMA])
        return give_up(login, EPROTO, "the target declined iSER (RDMAExtensions)");
    return true;
}

static enum iser_login_step moved(struct iser_login *login)
{
    const char *address = iser_pairs_find(&login->pairs, "TargetAddress");

    if (!address) {
        give_up(login, EPROTO, "the target has moved, and does not say where");
        return ISER_LOGIN_FAILED;
    }
    snprintf(login->reason, sizeof(login->reason), "%.*s", (int)strcspn(address, ","), address);
    return ISER_LOGIN_MOVED;
}

static enum iser_login_step take(struct iser_login *login, const struct iser_pdu *response,
                                 struct iser_text *out)
{
    const uint8_t *bhs = response->bhs;
    unsigned status = wire_get16(bhs + ISCSI_AT_LOGIN_STATUS);
    bool good;

    if (iscsi_opcode(bhs) != ISCSI_LOGIN_RESPONSE)
        good = give_up(login, EPROTO, "the peer is not an iSCSI target");
    else if (++login->steps > ISER_LOGIN_STEPS_MAX ||
             !iser_pairs_append(&login->pairs, response, ISER_LOGIN_TEXT_MAX))
        good = give_up(login, EPROTO, "the target's login does not end");
    else if (status >> 8 == 1)
        return moved(login);
    else if (status)
        good = refused(login, status);
    else if (bhs[1] & ISCSI_CONTINUE)
        return ISER_LOGIN_GOES_ON;
    else if (!iser_pairs_valid(&login->pairs))
        good = give_up(login, EPROTO, "the target's login text is not key=value pairs");
    else
        good = authenticate(login, out) && negotiate(login, out) &&
               (!(bhs[1] & ISCSI_FINAL) || enter_stage(login, bhs[1] & 3, out));
    iser_pairs_clear(&login->pairs);
    if (!good)
        return ISER_LOGIN_FAILED;
    return login->stage == ISER_FULL_FEATURE ? ISER_LOGIN_DONE : ISER_LOGIN_GOES_ON;
}

enum iser_login_step iser_login_ask(struct iser_login *login, const struct iser_pdu *response,
                                    struct iser_login_pdu *request)
{
    enum iser_login_step step = ISER_LOGIN_GOES_ON;

    *request = (struct iser_login_pdu){.bhs = {ISCSI_LOGIN | ISCSI_IMMEDIATE}};
    if (response)
        step = take(login, response, &request->text);
    else
        introduce(login, &request->text);
    /* We are ready to move on once our CHAP response is in the request. */
    login->transit = login->auth >= ISER_CHALLENGED && !login->pairs.length;
    request->bhs[1] = (uint8_t)(login->stage << 2);
    if (login->transit)
        request->bhs[1] |=
            ISCSI_FINAL | (login->stage == ISER_SECURITY ? ISER_OPERATIONAL : ISER_FULL_FEATURE);
    memcpy(request->bhs + ISCSI_AT_ISID, login->isid, sizeof(login->isid));
    return step;
}
