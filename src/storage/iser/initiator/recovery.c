/* What the initiator does when the target asks it to try again, to wait or to log out. */
#include <errno.h>

#include "storage/iser/initiator/session.h"

#define BACKOFF_MIN UTIL_MS
#define BACKOFF_MAX (100 * UTIL_MS)
#define LOGOUT_TAG 0xfe /* the ITT of a logout that nobody waits for; it names no slot */

/* AsyncEvent (RFC 7143, section 11.9.1) */
enum {
    LOGOUT_REQUESTED = 1,
    CONNECTION_DROPPED = 2,
    SESSION_DROPPED = 3
};

/* The delay doubles, until the command has been refused for as long as the session's timeout. */
static bool back_off(struct verbena_iser_command *command)
{
    struct verbena_iser_session *session = command->session;
    uint64_t now = util_now();

    if (!command->busy_since)
        command->busy_since = now;
    uint64_t waited = now - command->busy_since;
    uint64_t delay = UTIL_MIN(waited + BACKOFF_MIN, BACKOFF_MAX);
    if (waited + delay >= session->timeout)
        return false;
    session->resume_time = UTIL_MAX(session->resume_time, now + delay);
    command->attempts--;
    return true;
}

bool iser_command_retries(struct verbena_iser_command *command)
{
    const struct verbena_iser_session *session = command->session;

    if (command->result != -EREMOTEIO || !command->has_status || command->aborting ||
        session->state == ISER_OFFLINE)
        return false;
    if (command->status == SCSI_BUSY || command->status == SCSI_TASK_SET_FULL)
        return back_off(command);
    return !session->report_attention && command->attempts < ISER_ATTEMPTS_MAX &&
           SCSI_SENSE_KEY(verbena_iser_sense(command, NULL, NULL)) == SCSI_KEY_UNIT_ATTENTION;
}

void iser_async_message(struct verbena_iser_session *session, const uint8_t *bhs)
{
    uint8_t event = bhs[ISCSI_AT_ASYNC_EVENT];

    if (event == CONNECTION_DROPPED || event == SESSION_DROPPED) {
        iser_link_fail(session->link, ECONNRESET, "the target has ended the connection");
    } else if (event == LOGOUT_REQUESTED && !session->logout) {
        /* Commands in flight get half of the time that the target allows. */
        session->logout = ISER_LOGOUT_REQUESTED;
        session->logout_deadline =
            util_now() + wire_get16(bhs + ISCSI_AT_LOGOUT_TIME) * UTIL_SECOND / 2;
    }
}

void iser_logout_progress(struct verbena_iser_session *session)
{
    uint8_t bhs[ISCSI_BHS] = {ISCSI_LOGOUT | ISCSI_IMMEDIATE, ISCSI_FINAL};
    uint64_t now = util_now();
    bool late = now >= session->logout_deadline;

    if (session->logout == ISER_LOGOUT_SENT && late) {
        iser_link_fail(session->link, ECONNRESET, "the target asked us to log out");
    } else if (session->logout == ISER_LOGOUT_REQUESTED &&
               (late || util_list_empty(&session->sent))) {
        iscsi_put(bhs, ISCSI_AT_ITT, LOGOUT_TAG);
        iscsi_put(bhs, ISCSI_AT_CMD_SN, session->cmd_sn);
        iscsi_put(bhs, ISCSI_AT_EXP_STAT_SN, session->exp_stat_sn);
        iser_link_send(session->link, bhs, NULL, 0);
        session->logout = ISER_LOGOUT_SENT;
        session->logout_deadline = now + UTIL_MIN(session->timeout, ISER_LOGOUT_TIME);
    }
}
