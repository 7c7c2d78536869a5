/* The calls that wait for one request: login, logout, discovery, NOP and task management. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "common/util/text.h"
#include "storage/iser/initiator/session.h"

static void fill_in(char *field, const char *setting)
{
    if (!*field)
        memcpy(field, setting, ISER_SETTING_MAX + 1);
}

/* What the URL says comes before the settings. */
static int open_url(struct verbena_iser_session *session, const char *text, bool discovery)
{
    struct iser_url *url = &session->url;

    if (session->processing)
        return iser_session_check(session, true);
    if (session->state != ISER_OFFLINE)
        return iser_session_fail(session, EISCONN, "the session is logged in already");
    const char *problem = iser_url_parse(url, text);
    if (!problem && !url->scheme)
        problem = "it must start with iser:// or iscsi://";
    if (!problem && !discovery && !*url->target)
        problem = "it names no target";
    if (problem)
        return iser_session_fail(session, EINVAL, "the URL is not valid: %s", problem);
    fill_in(url->credentials.initiator.user, session->credentials.initiator.user);
    fill_in(url->credentials.initiator.secret, session->credentials.initiator.secret);
    fill_in(url->credentials.target.user, session->credentials.target.user);
    fill_in(url->credentials.target.secret, session->credentials.target.secret);
    problem = iser_credentials_check(&url->credentials);
    if (problem)
        return iser_session_fail(session, EINVAL, "%s", problem);
    session->discovery = discovery;
    return iser_session_open(session);
}

int verbena_iser_login(struct verbena_iser_session *session, const char *url)
{
    int error = open_url(session, url, false);

    return error ? error : (int)session->url.lun;
}

static void begin(struct verbena_iser_command *request, struct verbena_iser_session *session,
                  enum iscsi_opcode opcode)
{
    iser_command_init(request, session);
    request->bhs[0] = opcode;
    if (opcode != ISCSI_LOGOUT)
        iscsi_put(request->bhs, ISCSI_AT_TTT, ISCSI_NO_TAG);
}

int verbena_iser_logout(struct verbena_iser_session *session)
{
    uint64_t timeout = session->timeout;
    struct verbena_iser_command request;
    int error = iser_session_check(session, true);

    if (error)
        return error;
    while (verbena_iser_process(session, -1) > 0)
        ;
    begin(&request, session, ISCSI_LOGOUT);
    session->timeout = UTIL_MIN(timeout, ISER_LOGOUT_TIME);
    error =
        session->state == ISER_ONLINE ? iser_request(&request) : iser_session_check(session, true);
    session->timeout = timeout;
    iser_session_close(session, ENOTCONN, "the session has logged out");
    return error;
}

int verbena_iser_negotiated(struct verbena_iser_session *session, const char *key, uint32_t *value)
{
    int index = iser_key_find(key);

    if (index < 0)
        return iser_session_fail(session, ENOENT, "login settles no key '%s'", key);
    if (session->state != ISER_ONLINE)
        return iser_session_fail(session, ENOTCONN, "the session is not logged in");
    *value = session->login.keys.value[index];
    return 0;
}

int verbena_iser_nop(struct verbena_iser_session *session)
{
    struct verbena_iser_command request;

    begin(&request, session, ISCSI_NOP_OUT);
    return iser_request(&request);
}

/* A target that lists no address is at the portal that we asked. */
static int report_targets(const struct iser_pairs *pairs, const char *portal,
                          void (*found)(void *context, const char *name, const char *address),
                          void *context)
{
    char name[4 * ISER_NAME_MAX + 1] = "", address[ISER_SETTING_MAX + 1];
    bool addressed = true;
    struct iser_pair pair;
    int count = 0;

    for (size_t position = 0;;) {
        bool more = iser_pairs_next(pairs, &position, &pair);
        bool begins = more && !strcmp(pair.key, "TargetName");

        if ((!more || begins) && !addressed) {
            found(context, name, portal);
            count++;
        }
        if (!more)
            return count;
        if (begins) {
            util_text_printable(name, sizeof(name), pair.value, strlen(pair.value));
            addressed = false;
        } else if (*name && !strcmp(pair.key, "TargetAddress")) {
            util_text_printable(address, sizeof(address), pair.value, strcspn(pair.value, ","));
            found(context, name, address);
            count++;
            addressed = true;
        }
    }
}

int verbena_iser_discover(struct verbena_iser_session *session, const char *url,
                          void (*found)(void *context, const char *name, const char *address),
                          void *context)
{
    char question[] = "SendTargets=All", portal[sizeof(session->url.portal)];
    struct verbena_iser_command request;
    int result = open_url(session, url, true);

    if (result)
        return result;
    begin(&request, session, ISCSI_TEXT);
    request.data = (uint8_t *)question;
    request.length = sizeof(question);
    result = iser_request(&request);
    struct iser_pairs pairs = session->text;
    session->text = (struct iser_pairs){0};
    memcpy(portal, session->url.portal, sizeof(portal));
    if (!result) {
        verbena_iser_logout(session);
        result = report_targets(&pairs, portal, found, context);
    }
    iser_pairs_clear(&pairs);
    return result;
}

static int manage(struct verbena_iser_command *request, enum iscsi_function function)
{
    request->bhs[1] = function;
    int error = iser_request(request);

    if (error || request->status == ISCSI_FUNCTION_COMPLETE ||
        request->status == ISCSI_NO_SUCH_TASK)
        return error;
    if (request->status == ISCSI_NO_SUCH_LUN)
        return iser_session_fail(request->session, ENXIO, "LUN %u: there is no such LUN",
                                 scsi_lun_decode(request->bhs + ISCSI_AT_LUN));
    if (request->status == ISCSI_FUNCTION_UNSUPPORTED)
        return iser_session_fail(request->session, EOPNOTSUPP,
                                 "the target does not support that task management function");
    return iser_session_fail(request->session, EREMOTEIO,
                             "the target refused the task management function (response %u)",
                             request->status);
}

static void call_back_ended(struct verbena_iser_session *session)
{
    while (!util_list_empty(&session->ended))
        verbena_iser_process(session, -1);
}

int verbena_iser_abort(struct verbena_iser_command *command)
{
    struct verbena_iser_session *session = command->session;
    struct verbena_iser_command request;

    if (session->processing)
        return iser_session_check(session, true);
    command->aborting = true;
    if (command->state == ISER_QUEUED)
        iser_command_end(command, -ECANCELED);
    if (command->state != ISER_SENT) {
        call_back_ended(session);
        return 0;
    }
    begin(&request, session, ISCSI_TMF_REQUEST);
    memcpy(request.bhs + ISCSI_AT_LUN, command->bhs + ISCSI_AT_LUN, 8);
    iscsi_put(request.bhs, ISCSI_AT_REFERENCED_ITT, command->itt);
    iscsi_put(request.bhs, ISCSI_AT_REFERENCED_CMD_SN, command->cmd_sn);
    uint32_t itt = command->itt;
    int error = manage(&request, ISCSI_ABORT_TASK);
    /* "No such task" means that its answer is on the way. A callback may free the command. */
    while (!error && session->slots[itt & 0xff] && session->slots[itt & 0xff]->itt == itt)
        verbena_iser_process(session, -1);
    if (!error)
        call_back_ended(session);
    return error;
}

int verbena_iser_reset_lun(struct verbena_iser_session *session, uint32_t lun)
{
    struct verbena_iser_command request;
    int error = iser_session_check(session, true);

    if (error)
        return error;
    if (lun > SCSI_LUN_MAX)
        return iser_session_fail(session, EINVAL, "LUN %u is above %u", lun, SCSI_LUN_MAX);
    util_list_for_each (command, &session->queued, struct verbena_iser_command, node)
        if (scsi_lun_decode(command->bhs + ISCSI_AT_LUN) == lun)
            iser_command_end(command, -ECANCELED);
    begin(&request, session, ISCSI_TMF_REQUEST);
    scsi_lun_encode(request.bhs + ISCSI_AT_LUN, lun);
    return manage(&request, ISCSI_RESET_LUN);
}
