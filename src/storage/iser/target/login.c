/* The target's side of a login. */
#include <stdarg.h>
#include <string.h>
#include <strings.h>

#include "common/util/text.h"
#include "storage/iser/login.h"
#include "storage/iser/reason.h"

static enum iser_login_status refuse(struct iser_login *login, enum iser_login_status status,
                                     const char *format, ...) UTIL_PRINTF(3, 4);

static enum iser_login_status refuse(struct iser_login *login, enum iser_login_status status,
                                     const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(login->reason, sizeof(login->reason), format, arguments);
    va_end(arguments);
    return status;
}

static enum iser_login_status check_header(struct iser_login *login, const uint8_t *bhs)
{
    unsigned current = bhs[1] >> 2 & 3, next = bhs[1] & 3;

    if (!login->steps++) {
        memcpy(login->isid, bhs + ISCSI_AT_ISID, sizeof(login->isid));
        login->stage = current;
    }
    if (bhs[3])
        return refuse(login, ISER_UNSUPPORTED_VERSION, "it needs iSCSI version %u", bhs[3]);
    if (wire_get16(bhs + ISCSI_AT_TSIH))
        return refuse(login, ISER_NO_SUCH_SESSION, "a session has one connection only");
    if (current != login->stage || current > ISER_OPERATIONAL ||
        (bhs[1] & ISCSI_FINAL && (bhs[1] & ISCSI_CONTINUE || next <= current || next == 2)))
        return refuse(login, ISER_INITIATOR_ERROR, "its login stages are out of order");
    if (login->steps > ISER_LOGIN_STEPS_MAX)
        return refuse(login, ISER_INITIATOR_ERROR, "its login takes too many steps");
    return ISER_LOGIN_OK;
}

/* The first request names the initiator, the target and the session type. */
static enum iser_login_status introduce(struct iser_login *login, struct iser_text *out)
{
    const char *initiator = iser_pairs_find(&login->pairs, "InitiatorName");
    const char *target = iser_pairs_find(&login->pairs, "TargetName");
    const char *type = iser_pairs_find(&login->pairs, "SessionType");

    login->introduced = true;
    if (!initiator || !*initiator)
        return refuse(login, ISER_MISSING_PARAMETER, "it gave no InitiatorName");
    if (strlen(initiator) > ISER_NAME_MAX)
        return refuse(login, ISER_INITIATOR_ERROR, "its InitiatorName is too long");
    memcpy(login->initiator_name, initiator, strlen(initiator) + 1);
    if (login->denial)
        return refuse(login, ISER_NOT_AUTHORIZED, "%s", login->denial);
    login->discovery = type && !strcmp(type, "Discovery");
    if (login->discovery)
        return ISER_LOGIN_OK;
    if (type && strcmp(type, "Normal") != 0)
        return refuse(login, ISER_UNSUPPORTED_SESSION_TYPE, "it asked for SessionType %s", type);
    if (!target)
        return refuse(login, ISER_MISSING_PARAMETER, "it gave no TargetName");
    if (strcasecmp(target, login->target_name) != 0)
        return refuse(login, ISER_TARGET_NOT_FOUND, "there is no target %s", target);
    iser_text_add(out, "TargetPortalGroupTag=1");
    return ISER_LOGIN_OK;
}

static bool needs_chap(const struct iser_login *login)
{
    return *login->credentials->initiator.secret && !login->discovery;
}

static enum iser_login_status choose_method(struct iser_login *login, const char *methods,
                                            struct iser_text *out)
{
    int chap = *login->credentials->initiator.secret ? iser_list_index(methods, "CHAP") : -1;
    int none = needs_chap(login) ? -1 : iser_list_index(methods, "None");

    if (chap >= 0 && (none < 0 || chap < none))
        login->auth = ISER_CHAP_BEGUN;
    else if (none >= 0)
        login->auth = ISER_AUTHENTICATED;
    else
        return refuse(login, ISER_AUTHENTICATION_FAILED, "it offered AuthMethod=%s, but needs %s",
                      methods, needs_chap(login) ? "CHAP" : "None");
    iser_text_add(out, "AuthMethod=%s", login->auth == ISER_AUTHENTICATED ? "None" : "CHAP");
    return ISER_LOGIN_OK;
}

static enum iser_login_status challenge(struct iser_login *login, const char *algorithms,
                                        struct iser_text *out)
{
    const char *chosen = iser_chap_choose(&login->chap, algorithms);

    if (!chosen)
        return refuse(login, ISER_AUTHENTICATION_FAILED, "it offered no known CHAP algorithm");
    iser_text_add(out, "CHAP_A=%s", chosen);
    iser_chap_challenge(&login->chap, out);
    login->auth = ISER_CHALLENGED;
    return ISER_LOGIN_OK;
}

static enum iser_login_status verify(struct iser_login *login, struct iser_text *out)
{
    const struct iser_credentials *credentials = login->credentials;

    if (!iser_chap_verify(&login->chap, &credentials->initiator, &login->pairs))
        return refuse(login, ISER_AUTHENTICATION_FAILED, "its CHAP user or secret is wrong");
    if (iser_pairs_find(&login->pairs, "CHAP_C")) {
        if (!*credentials->target.secret)
            return refuse(login, ISER_AUTHENTICATION_FAILED,
                          "it asked for mutual CHAP, and the target has no secret of its own");
        if (!iser_chap_respond(&login->chap, &credentials->target, &login->pairs, out))
            return refuse(login, ISER_AUTHENTICATION_FAILED, "its CHAP challenge is not valid");
    }
    login->auth = ISER_AUTHENTICATED;
    return ISER_LOGIN_OK;
}

static enum iser_login_status authenticate(struct iser_login *login, bool transit,
                                           struct iser_text *out)
{
    const char *methods = iser_pairs_find(&login->pairs, "AuthMethod");
    const char *algorithms = iser_pairs_find(&login->pairs, "CHAP_A");
    bool secure = login->stage == ISER_SECURITY;

    switch (login->auth) {
    case ISER_AUTH_START:
        if (secure && methods)
            return choose_method(login, methods, out);
        if (secure && !transit)
            return ISER_LOGIN_OK;
        if (needs_chap(login))
            return refuse(login, ISER_AUTHENTICATION_FAILED, "it did not offer CHAP");
        login->auth = ISER_AUTHENTICATED;
        return ISER_LOGIN_OK;
    case ISER_CHAP_BEGUN:
        return challenge(login, algorithms ? algorithms : "", out);
    case ISER_CHALLENGED:
        return verify(login, out);
    default:
        return ISER_LOGIN_OK;
    }
}

/* FirstBurstLength may exceed neither MaxBurstLength nor, on iSER, one receive. */
static void limit_first_burst(struct iser_login *login, const char *key)
{
    const char *offer = iser_pairs_find(&login->pairs, key);
    uint32_t *ours = &login->keys.ours[ISER_KEY_FIRST_BURST];
    uint64_t limit;

    if (offer && util_text_number(offer, *ours, &limit) && limit >= 512)
        *ours = (uint32_t)limit;
}

/*
 * Without TaggedBufferForSolicitedDataOnly, a Write STag starts at a write's first byte by RFC 7145
 * (section 6.9), but at its first solicited byte in Linux. The two agree if all data is solicited,
 * so that is our answer to such an initiator's offers. Linux offers both keys. An initiator that
 * leaves ImmediateData at its default keeps immediate data, under the RFC's rule.
 */
static void limit_unsolicited_data(struct iser_login *login)
{
    login->write_base_declared |=
        iser_pairs_find(&login->pairs, "TaggedBufferForSolicitedDataOnly") != NULL;
    login->keys.ours[ISER_KEY_IMMEDIATE_DATA] = login->write_base_declared;
    login->keys.ours[ISER_KEY_INITIAL_R2T] = !login->write_base_declared;
}

static enum iser_login_status negotiate(struct iser_login *login, struct iser_text *out)
{
    static const char *const settled = "InitiatorName,InitiatorAlias,TargetName,SessionType,"
                                       "AuthMethod,CHAP_A,CHAP_I,CHAP_C,CHAP_N,CHAP_R";
    struct iser_pair pair;

    limit_first_burst(login, "MaxBurstLength");
    if (login->keys.rdma) {
        limit_first_burst(login, "TargetRecvDataSegmentLength");
        limit_unsolicited_data(login);
    }
    for (size_t position = 0; iser_pairs_next(&login->pairs, &position, &pair);)
        if (iser_list_index(settled, pair.key) < 0 && !iser_keys_take(&login->keys, &pair, out))
            return refuse(login, ISER_INITIATOR_ERROR, "%s=%s is not valid", pair.key, pair.value);
    if (login->stage == ISER_OPERATIONAL && !login->declared) {
        iser_keys_declare(&login->keys, out);
        login->declared = true;
    }
    return out->overflowed ? refuse(login, ISER_INITIATOR_ERROR, "it sent too many keys")
                           : ISER_LOGIN_OK;
}

static enum iser_login_status answer(struct iser_login *login, const struct iser_pdu *request,
                                     struct iser_login_pdu *response)
{
    const uint8_t *bhs = request->bhs;
    bool transit = bhs[1] & ISCSI_FINAL;
    enum iser_login_status status = check_header(login, bhs);

    if (status)
        return status;
    response->bhs[1] = (uint8_t)(login->stage << 2);
    if (!iser_pairs_append(&login->pairs, request, ISER_LOGIN_TEXT_MAX))
        return refuse(login, ISER_OUT_OF_RESOURCES, "its login text is too long");
    if (bhs[1] & ISCSI_CONTINUE)
        return ISER_LOGIN_OK;
    if (!iser_pairs_valid(&login->pairs))
        return refuse(login, ISER_INITIATOR_ERROR, "its login text is not key=value pairs");
    if (!login->introduced)
        status = introduce(login, &response->text);
    if (!status)
        status = authenticate(login, transit, &response->text);
    if (!status)
        status = negotiate(login, &response->text);
    iser_pairs_clear(&login->pairs);
    if (status || !transit || login->auth != ISER_AUTHENTICATED)
        return status;
    login->stage = bhs[1] & 3;
    if (login->stage == ISER_FULL_FEATURE && login->keys.rdma && !login->discovery &&
        !login->keys.value[ISER_KEY_RDMA])
        return refuse(login, ISER_MISSING_PARAMETER,
                      "it came over RDMA without RDMAExtensions=Yes");
    response->bhs[1] |= ISCSI_FINAL | login->stage;
    return ISER_LOGIN_OK;
}

enum iser_login_step iser_login_answer(struct iser_login *login, const struct iser_pdu *request,
                                       struct iser_login_pdu *response)
{
    *response = (struct iser_login_pdu){.bhs = {ISCSI_LOGIN_RESPONSE}};
    memcpy(response->bhs + ISCSI_AT_ISID, request->bhs + ISCSI_AT_ISID, sizeof(login->isid));
    iscsi_put(response->bhs, ISCSI_AT_ITT, iscsi_get(request->bhs, ISCSI_AT_ITT));

    enum iser_login_status status = answer(login, request, response);
    if (!status)
        return login->stage == ISER_FULL_FEATURE ? ISER_LOGIN_DONE : ISER_LOGIN_GOES_ON;
    wire_put16(response->bhs + ISCSI_AT_LOGIN_STATUS, status);
    response->bhs[1] = 0;
    response->text.length = 0;
    return ISER_LOGIN_FAILED;
}
