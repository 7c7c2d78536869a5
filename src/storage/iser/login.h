/* The login phase of both ends (RFC 7143, section 6.3): a PDU comes in, and the next goes out. */
#pragma once

#include "storage/iser/chap.h"

#define ISER_LOGIN_TEXT_MAX 65536
#define ISER_LOGIN_STEPS_MAX 32

enum iser_stage {
    ISER_SECURITY = 0,
    ISER_OPERATIONAL = 1,
    ISER_FULL_FEATURE = 3
};

enum iser_login_status {
    ISER_LOGIN_OK = 0,
    ISER_INITIATOR_ERROR = 0x0200,
    ISER_AUTHENTICATION_FAILED = 0x0201,
    ISER_NOT_AUTHORIZED = 0x0202,
    ISER_TARGET_NOT_FOUND = 0x0203,
    ISER_TARGET_REMOVED = 0x0204,
    ISER_UNSUPPORTED_VERSION = 0x0205,
    ISER_TOO_MANY_CONNECTIONS = 0x0206,
    ISER_MISSING_PARAMETER = 0x0207,
    ISER_UNSUPPORTED_SESSION_TYPE = 0x0209,
    ISER_NO_SUCH_SESSION = 0x020a,
    ISER_TARGET_ERROR = 0x0300,
    ISER_SERVICE_UNAVAILABLE = 0x0301,
    ISER_OUT_OF_RESOURCES = 0x0302,
};

enum iser_auth_state {
    ISER_AUTH_START,    /* no method is agreed */
    ISER_CHAP_BEGUN,    /* the algorithm comes next */
    ISER_CHALLENGED,    /* the peer's response comes next */
    ISER_AUTHENTICATED, /* or no authentication is needed */
};

enum iser_login_step {
    ISER_LOGIN_GOES_ON,
    ISER_LOGIN_DONE,
    ISER_LOGIN_FAILED,
    ISER_LOGIN_MOVED
};

struct iser_login {
    /* The caller sets these after iser_login_init; a target learns the last three. */
    const struct iser_credentials *credentials;
    const char *target_name;
    char initiator_name[ISER_NAME_MAX + 1];
    uint8_t isid[6];
    bool discovery;

    const char *denial; /* if a target sets it, why this peer may not log in */

    struct iser_keys keys;
    int error;        /* a positive errno, once it has failed */
    char reason[400]; /* why it failed; or where the target has moved */

    struct iser_pairs pairs;
    struct iser_chap chap;
    enum iser_stage stage;
    enum iser_auth_state auth;
    unsigned steps;
    bool introduced, declared, transit;
    bool write_base_declared; /* TaggedBufferForSolicitedDataOnly has come */
};

/* What to send. The caller adds the sequence numbers, and a target the TSIH. */
struct iser_login_pdu {
    uint8_t bhs[ISCSI_BHS];
    struct iser_text text;
};

static inline void iser_login_init(struct iser_login *login, bool rdma)
{
    iser_pairs_clear(&login->pairs);
    *login = (struct iser_login){0};
    iser_keys_init(&login->keys, rdma);
}

/* The target's side. There is always a response to send. */
enum iser_login_step iser_login_answer(struct iser_login *login, const struct iser_pdu *request,
                                       struct iser_login_pdu *response);

/* The initiator's side; `response` is NULL at first. There is a request while it goes on. */
enum iser_login_step iser_login_ask(struct iser_login *login, const struct iser_pdu *response,
                                    struct iser_login_pdu *request);
