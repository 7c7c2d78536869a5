/* A session's states: connecting, logging in, making progress, and connecting again. */
#include "storage/iser/initiator/session.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"

#define DEFAULT_NAME "iqn.2026-12.invalid.verbena:initiator"
#define DEFAULT_TIMEOUT (30 * UTIL_SECOND)
#define RECONNECT_DELAY (200 * UTIL_MS)
#define REDIRECTIONS_MAX 4

int iser_session_fail(struct verbena_iser_session *session, int error, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(session->error, sizeof(session->error), format, arguments);
    va_end(arguments);
    return -error;
}

const char *verbena_iser_error(const struct verbena_iser_session *session)
{
    return session->error;
}

int iser_session_check(struct verbena_iser_session *session, bool waits)
{
    if (waits && session->processing)
        return iser_session_fail(session, EDEADLK, "a callback cannot make a call that waits");
    if (session->state != ISER_OFFLINE)
        return 0;
    return iser_session_fail(session, ENOTCONN, "%s",
                             session->loss ? session->loss_reason : "the session is not logged in");
}

/* Logging in */

static void redirect(struct verbena_iser_session *session)
{
    const char *address = session->login.reason;

    if (++session->redirections > REDIRECTIONS_MAX) {
        iser_link_fail(session->link, ELOOP, "the target redirects the login again and again");
    } else if (util_endpoint_parse(address, NULL, ISCSI_PORT, &session->redirection)) {
        iser_link_fail(session->link, EPROTO, "the target has moved to '%s', which is no address",
                       address);
    } else {
        session->redirected = true;
        iser_link_fail(session->link, EAGAIN, "the target has moved to %s", address);
    }
}

static void continue_login(struct verbena_iser_session *session, const struct iser_pdu *response)
{
    struct iser_login *login = &session->login;
    struct iser_login_pdu request;

    if (response) {
        session->exp_stat_sn = iscsi_get(response->bhs, ISCSI_AT_STAT_SN) + 1;
        session->max_cmd_sn = iscsi_get(response->bhs, ISCSI_AT_MAX_CMD_SN);
    }
    switch (iser_login_ask(login, response, &request)) {
    case ISER_LOGIN_GOES_ON:
        iscsi_put(request.bhs, ISCSI_AT_CMD_SN, session->cmd_sn);
        iscsi_put(request.bhs, ISCSI_AT_EXP_STAT_SN, session->exp_stat_sn);
        iser_link_send(session->link, request.bhs, request.text.bytes, request.text.length);
        break;
    case ISER_LOGIN_DONE:
        session->link->digests = iser_keys_digests(&login->keys);
        session->state = ISER_ONLINE;
        session->deadline = UTIL_NEVER;
        session->redirections = 0;
        break;
    case ISER_LOGIN_MOVED:
        redirect(session);
        break;
    case ISER_LOGIN_FAILED:
        iser_link_fail(session->link, login->error, "%s", login->reason);
        break;
    }
}

static void begin_login(struct verbena_iser_session *session)
{
    struct iser_login *login = &session->login;

    iser_login_init(login, session->link->rdma);
    login->credentials = &session->url.credentials;
    login->target_name = session->url.target;
    login->discovery = session->discovery;
    login->keys.ours[ISER_KEY_HEADER_DIGEST] = session->url.header_digest && !session->link->rdma;
    memcpy(login->initiator_name, session->initiator_name, sizeof(login->initiator_name));
    memcpy(login->isid, session->isid, sizeof(login->isid));
    session->state = ISER_NEGOTIATING;
    session->cmd_sn = 1;
    session->exp_stat_sn = 0;
    continue_login(session, NULL);
}

static void received(void *owner, const struct iser_pdu *pdu)
{
    struct verbena_iser_session *session = owner;

    if (session->state == ISER_ONLINE)
        iser_commands_receive(session, pdu);
    else if (session->state == ISER_NEGOTIATING)
        continue_login(session, pdu);
    else
        iser_link_fail(session->link, EPROTO, "the peer is not an iSCSI target");
}

/* Connecting and losing the connection */

static void drop_link(struct verbena_iser_session *session, bool retry)
{
    if (session->link)
        iser_link_shut(session->link);
    iser_commands_requeue_or_fail(session, retry);
    if (!session->link)
        return;
    session->logout = ISER_LOGOUT_NONE;
    iser_regions_detach(session);
    iser_link_free(session->link);
    session->link = NULL;
}

static void note_loss(struct verbena_iser_session *session, int error, const char *reason)
{
    bool hung_up = session->state == ISER_NEGOTIATING && error == -ECONNRESET;

    session->loss = error;
    snprintf(session->loss_reason, sizeof(session->loss_reason), "%s: %s%s", session->url.portal,
             reason, hung_up ? " during the login; it may want CHAP, or another protocol" : "");
}

void iser_session_close(struct verbena_iser_session *session, int error, const char *reason)
{
    note_loss(session, -error, reason);
    session->state = ISER_OFFLINE;
    session->deadline = UTIL_NEVER;
    drop_link(session, false);
}

static void start_connecting(struct verbena_iser_session *session)
{
    static const struct iser_link_handler handler = {received, iser_command_work_done};
    const struct sockaddr_storage *address =
        session->redirected ? &session->redirection : &session->portal;

    session->redirected = false;
    session->link = session->url.scheme == ISER_SCHEME_ISER
                        ? iser_rdma_connect(session->poller, address)
                        : iser_tcp_connect(session->poller, address);
    if (!session->link) {
        iser_session_close(session, ENOMEM, "out of memory");
        return;
    }
    session->link->handler = &handler;
    session->link->owner = session;
    session->state = ISER_CONNECTING;
    session->deadline = util_now() + session->timeout;
    if (session->give_up_time) /* the last try gets a second */
        session->deadline = UTIL_MIN(session->deadline, session->give_up_time + UTIL_SECOND);
}

static void lose_link(struct verbena_iser_session *session)
{
    const struct iser_link *link = session->link;
    uint64_t now = util_now();

    iser_caches_disconnected(session);
    if (session->state == ISER_ONLINE && !session->discovery && session->reconnect_time)
        session->give_up_time = now + session->reconnect_time;
    else if (session->state == ISER_ONLINE)
        session->give_up_time = 0;
    /* Trying again will not mend a wrong secret. */
    if (!session->redirected && (now >= session->give_up_time || link->error == -EACCES)) {
        iser_session_close(session, -link->error, link->reason);
        return;
    }
    note_loss(session, link->error, link->reason);
    session->deadline =
        session->redirected || session->state == ISER_ONLINE ? now : now + RECONNECT_DELAY;
    session->state = ISER_RECONNECT_WAIT;
    drop_link(session, true);
}

/* Time */

static struct verbena_iser_command *first_of(const struct util_list *list)
{
    return util_list_empty(list) ? NULL : util_list_first(list, struct verbena_iser_command, node);
}

/* The command whose deadline comes first. A target may answer one and never take its data. */
static struct verbena_iser_command *oldest(const struct verbena_iser_session *session)
{
    struct verbena_iser_command *ended = first_of(&session->ended);

    return ended && ended->works ? ended : first_of(&session->sent);
}

static void set_timer(struct verbena_iser_session *session, uint64_t due)
{
    due = UTIL_MAX(due, 1); /* 0 would disarm it */
    if (due >= session->timer_due)
        return;
    struct itimerspec time = {.it_value = util_timespec(due)};
    timerfd_settime(session->timer, TFD_TIMER_ABSTIME, &time, NULL);
    session->timer_due = due;
}

static void timer_ready(struct iser_watch *watch)
{
    struct verbena_iser_session *session =
        UTIL_CONTAINER(watch, struct verbena_iser_session, timer_watch);
    uint64_t count;

    if (read(session->timer, &count, sizeof(count)) > 0) {
        session->timer_due = UTIL_NEVER;
        session->timer_expired = true;
    }
}

/* Only dropping the connection makes sure that the target will not touch the command's data. */
static void check_deadlines(struct verbena_iser_session *session)
{
    const struct verbena_iser_command *command = oldest(session);
    double seconds = (double)session->timeout / UTIL_SECOND;
    uint64_t now = util_now();

    session->timer_expired = false;
    if (command && now >= command->deadline)
        iser_link_fail(session->link, ETIMEDOUT, "the target did not answer within %g s", seconds);
    else if (now >= session->deadline && session->state == ISER_RECONNECT_WAIT)
        start_connecting(session);
    else if (now >= session->deadline)
        iser_link_fail(session->link, ETIMEDOUT, "%s",
                       session->state == ISER_CONNECTING    ? "cannot connect: timed out"
                       : session->state == ISER_NEGOTIATING ? "the login timed out"
                                                            : "the target takes no more commands");
}

/* Progress */

void iser_session_push(struct verbena_iser_session *session)
{
    struct iser_link *link = session->link;

    if (session->state == ISER_ONLINE) {
        iser_commands_send(session);
        if (session->logout)
            iser_logout_progress(session);
        if (session->logout || session->resume_time)
            set_timer(session, session->logout ? session->logout_deadline : session->resume_time);
        if (util_list_empty(&session->queued) || oldest(session) || session->logout)
            session->deadline = UTIL_NEVER;
        else if (session->deadline == UTIL_NEVER)
            session->deadline = util_now() + session->timeout;
    }
    if (link && !link->error)
        link->ops->flush(link);
    set_timer(session, oldest(session) ? oldest(session)->deadline : session->deadline);
    /* This work raises no event, so the timer must make the descriptor readable. */
    if (session->polled && !session->processing &&
        ((link && (link->error || link->pending)) || !util_list_empty(&session->ended)))
        set_timer(session, 1);
}

/* Does what can be done without waiting, and returns the number of commands called back. */
static int step(struct verbena_iser_session *session, bool arm)
{
    struct iser_link *link = session->link;
    bool worked = link && link->pending && !link->error && link->ops->progress(link);

    session->processing = true;
    if (worked)
        session->last_work = util_now();
    else if (arm && link && link->pending && !link->error)
        link->ops->arm(link);
    if (session->state == ISER_CONNECTING && link->connected)
        begin_login(session);
    /* An answer that has been waiting for the caller is not late. */
    if (session->timer_expired && !(worked && session->state == ISER_ONLINE && link->pending))
        check_deadlines(session);
    if (session->link && session->link->error)
        lose_link(session);
    int count = iser_commands_deliver(session);
    iser_session_push(session);
    session->processing = false;
    return count;
}

static bool has_work(const struct verbena_iser_session *session)
{
    if (first_of(&session->ended) && !first_of(&session->ended)->works)
        return true;
    return session->timer_expired ||
           (session->link && (session->link->pending || session->link->error));
}

/* One step, after waiting until `deadline` at most for something to do. */
static int advance(struct verbena_iser_session *session, uint64_t deadline)
{
    iser_watch_wait(session->poller, has_work(session) ? 0 : deadline);
    return step(session, util_now() - session->last_work > ISER_SPIN);
}

/* Before returning to a caller who may go to sleep on the descriptor. */
static int settle(struct verbena_iser_session *session)
{
    int count = session->polled && has_work(session) ? step(session, true) : 0;

    if (session->polled && has_work(session))
        set_timer(session, 1);
    return count;
}

static bool in_flight(const struct verbena_iser_session *session)
{
    return !util_list_empty(&session->queued) || !util_list_empty(&session->sent) ||
           !util_list_empty(&session->ended);
}

int verbena_iser_process(struct verbena_iser_session *session, int timeout_ms)
{
    uint64_t deadline = timeout_ms < 0 ? UTIL_NEVER : util_now() + (uint64_t)timeout_ms * UTIL_MS;
    int count;

    if (session->processing)
        return iser_session_check(session, true);
    do {
        count = advance(session, timeout_ms < 0 && !in_flight(session) ? 0 : deadline);
    } while (!count && (timeout_ms < 0 ? in_flight(session) : util_now() < deadline));
    return count + settle(session);
}

int iser_session_await(struct verbena_iser_session *session, struct verbena_iser_command *command)
{
    session->last_work = util_now();
    while (command->state != ISER_IDLE)
        advance(session, UTIL_NEVER);
    /* No callback may come now: it would replace this command's error with its own. */
    iser_session_push(session);
    return command->result;
}

int verbena_iser_fd(struct verbena_iser_session *session)
{
    if (!session->polled)
        set_timer(session, 1);
    session->polled = true;
    return session->poller;
}

int iser_session_open(struct verbena_iser_session *session)
{
    const char *problem =
        util_endpoint_parse(session->url.portal, NULL, ISCSI_PORT, &session->portal);

    if (problem)
        return iser_session_fail(session, EINVAL, "%s: %s", session->url.portal, problem);
    iser_geometry_forget(session);
    if (!session->discovery && strcmp(session->cached_target, session->url.target) != 0) {
        iser_caches_forget(session);
        memcpy(session->cached_target, session->url.target, sizeof(session->cached_target));
    }
    session->give_up_time = 0;
    session->redirections = 0;
    start_connecting(session);
    iser_session_push(session);
    while (session->state != ISER_ONLINE && session->state != ISER_OFFLINE)
        advance(session, UTIL_NEVER);
    iser_session_push(session);
    if (session->state == ISER_ONLINE)
        return 0;
    return iser_session_fail(session, -session->loss, "%s", session->loss_reason);
}

/* The session itself */

struct verbena_iser_session *verbena_iser_session_new(void)
{
    struct verbena_iser_session *session = calloc(1, sizeof(*session));

    if (!session)
        return NULL;
    util_list_init(&session->commands);
    util_list_init(&session->queued);
    util_list_init(&session->sent);
    util_list_init(&session->ended);
    util_list_init(&session->regions);
    verbena_iser_set_text(session, VERBENA_ISER_INITIATOR_NAME, NULL);
    session->timeout = DEFAULT_TIMEOUT;
    session->deadline = session->timer_due = UTIL_NEVER;
    /* A random ISID, so that programs with one initiator name do not end each other's sessions. */
    uint64_t random = util_random();
    session->isid[0] = 0x80;
    memcpy(session->isid + 1, &random, sizeof(session->isid) - 1);
    session->timer_watch.ready = timer_ready;
    session->poller = epoll_create1(EPOLL_CLOEXEC);
    session->timer =
        session->poller < 0 ? -1 : timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (session->timer >= 0 &&
        !iser_watch_add(session->poller, session->timer, &session->timer_watch))
        return session;
    int error = errno;
    verbena_iser_session_free(session);
    errno = error;
    return NULL;
}

void verbena_iser_session_free(struct verbena_iser_session *session)
{
    if (!session)
        return;
    iser_session_close(session, ENOTCONN, "the session was freed");
    util_list_for_each (command, &session->commands, struct verbena_iser_command, member)
        free(command);
    util_list_for_each (region, &session->regions, struct iser_region, node)
        free(region);
    iser_geometry_forget(session);
    iser_caches_forget(session);
    iser_pairs_clear(&session->login.pairs);
    iser_pairs_clear(&session->text);
    if (session->timer >= 0)
        close(session->timer);
    if (session->poller >= 0)
        close(session->poller);
    explicit_bzero(session, sizeof(*session));
    free(session);
}

int verbena_iser_set_text(struct verbena_iser_session *session,
                          enum verbena_iser_text_setting setting, const char *value)
{
    if (setting != VERBENA_ISER_INITIATOR_NAME) {
        const char *problem = iser_credentials_set(&session->credentials, setting, value);

        return problem ? iser_session_fail(session, EINVAL, "%s", problem) : 0;
    }
    if (!value || !*value)
        value = DEFAULT_NAME;
    if (!iser_name_valid(value))
        return iser_session_fail(session, EINVAL,
                                 "'%s' is not an iSCSI name, such as iqn.2026-01.com.example:host",
                                 value);
    memcpy(session->initiator_name, value, strlen(value) + 1);
    return 0;
}

int verbena_iser_set_number(struct verbena_iser_session *session,
                            enum verbena_iser_number_setting setting, uint32_t value)
{
    if (setting == VERBENA_ISER_TIMEOUT_MS && value)
        session->timeout = value * UTIL_MS;
    else if (setting == VERBENA_ISER_RECONNECT_MS)
        session->reconnect_time = value * UTIL_MS;
    else if (setting == VERBENA_ISER_REPORT_ATTENTION && value <= 1)
        session->report_attention = value;
    else
        return iser_session_fail(session, EINVAL, "setting %d cannot be %u", setting, value);
    return 0;
}
