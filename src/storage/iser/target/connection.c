/* A session at the target: its login, its command window, and the requests that are not tasks. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/util/endpoint.h"
#include "storage/iser/target/target.h"

#define LOGIN_TIME (30 * UTIL_SECOND)
#define CLOSE_TIME (2 * UTIL_SECOND)
#define PROBE_TIME (30 * UTIL_SECOND)
#define BULK (1U << 20)

enum reject_reason {
    PROTOCOL_ERROR = 0x04,
    NOT_SUPPORTED = 0x05
};

static struct util_endpoint_text endpoint(const struct sockaddr_storage *address)
{
    uint16_t port;
    struct in6_addr host = util_address_of((const struct sockaddr *)address, &port);

    return util_endpoint_text(&host, port);
}

void iser_connection_log(const struct iser_connection *connection, const char *format, ...)
{
    const char *name = connection->login.initiator_name;
    char text[ISER_REASON_MAX];
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(text, sizeof(text), format, arguments);
    va_end(arguments);
    iser_target_log(connection->target, "%s%s%s: %s", name, *name ? " at " : "",
                    endpoint(&connection->link->peer).text, text);
}

void iser_connection_fault(struct iser_connection *connection, const char *what)
{
    iser_link_fail(connection->link, EPROTO, "malformed PDU: %s", what);
}

void iser_connection_put_sequence(struct iser_connection *connection, uint8_t *bhs, bool has_status)
{
    iscsi_put(bhs, ISCSI_AT_STAT_SN, connection->stat_sn);
    iscsi_put(bhs, ISCSI_AT_EXP_CMD_SN, connection->exp_cmd_sn);
    iscsi_put(bhs, ISCSI_AT_MAX_CMD_SN, connection->max_cmd_sn);
    connection->stat_sn += has_status;
}

static void reply(struct iser_connection *connection, uint8_t *bhs, const void *data,
                  uint32_t length)
{
    iser_connection_put_sequence(connection, bhs, true);
    iser_link_send(connection->link, bhs, data, length);
}

static void start_reply(uint8_t *bhs, enum iscsi_opcode opcode, const struct iser_pdu *request)
{
    memset(bhs, 0, ISCSI_BHS);
    bhs[0] = opcode;
    bhs[1] = ISCSI_FINAL;
    iscsi_put(bhs, ISCSI_AT_ITT, iscsi_get(request->bhs, ISCSI_AT_ITT));
}

static void reject(struct iser_connection *connection, const struct iser_pdu *pdu,
                   enum reject_reason reason)
{
    uint8_t bhs[ISCSI_BHS] = {ISCSI_REJECT, ISCSI_FINAL, reason};

    iscsi_put(bhs, ISCSI_AT_ITT, ISCSI_NO_TAG);
    reply(connection, bhs, pdu->bhs, ISCSI_BHS);
}

void iser_connection_drain(struct iser_connection *connection)
{
    if (connection->phase == ISER_CLOSING)
        return;
    connection->phase = ISER_CLOSING;
    connection->deadline = connection->target->now + CLOSE_TIME;
}

static void close_connection(struct iser_connection *connection)
{
    /* Port scans and orderly ends are not logged. */
    if (connection->phase != ISER_CLOSING &&
        (connection->link->error == -EPROTO || !connection->login.discovery) &&
        (connection->link->error != -ECONNRESET || connection->login.steps))
        iser_connection_log(connection, "%s", connection->link->reason);
    iser_link_shut(connection->link);
    iser_tasks_abort(connection, ISER_EVERY_LUN, false);
}

/* Login */

/* The same initiator and ISID mean the same session, whose old connection must be dead. */
static void reinstate(struct iser_connection *connection)
{
    const struct iser_login *login = &connection->login;

    util_list_for_each (old, &connection->target->connections, struct iser_connection, node) {
        if (old == connection || old->login.stage != ISER_FULL_FEATURE || old->login.discovery ||
            memcmp(old->login.isid, login->isid, sizeof(login->isid)) != 0 ||
            strcasecmp(old->login.initiator_name, login->initiator_name) != 0)
            continue;
        iser_link_fail(old->link, ECONNABORTED, "a new login has replaced the session");
        if (!old->link->closed)
            close_connection(old);
        connection->fenced = true;
    }
}

static void begin_serving(struct iser_connection *connection)
{
    const struct iser_keys *keys = &connection->login.keys;
    struct iser_link *link = connection->link;

    connection->phase = ISER_SERVING;
    connection->deadline = connection->target->now + PROBE_TIME;
    link->digests = iser_keys_digests(keys);
    /* On iSER, an initiator is advised to keep each command within the burst that it asked for. */
    scsi_nexus_init(&connection->nexus, &connection->target->scsi,
                    link->rdma ? keys->value[ISER_KEY_MAX_BURST] : SCSI_TRANSFER_MAX);
    if (connection->login.discovery)
        return;
    reinstate(connection);
    iser_attention_restore(connection);
    iser_connection_log(connection, "logged in over %s", link->rdma ? "iSER" : "iSCSI");
}

static void on_login(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    struct verbena_iser_target *target = connection->target;
    struct iser_login_pdu response;

    connection->exp_cmd_sn = iscsi_get(pdu->bhs, ISCSI_AT_CMD_SN);
    connection->max_cmd_sn = connection->exp_cmd_sn + ISER_QUEUE_DEPTH - 1;
    enum iser_login_step step = iser_login_answer(&connection->login, pdu, &response);
    if (step == ISER_LOGIN_DONE) {
        target->last_tsih = target->last_tsih % UINT16_MAX + 1;
        wire_put16(response.bhs + ISCSI_AT_TSIH, target->last_tsih);
    }
    reply(connection, response.bhs, response.text.bytes, response.text.length);
    if (step == ISER_LOGIN_DONE) {
        begin_serving(connection);
    } else if (step == ISER_LOGIN_FAILED) {
        iser_connection_log(connection, "login refused: %s", connection->login.reason);
        iser_connection_drain(connection);
    }
}

/* Full feature phase */

static void on_nop(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    uint8_t bhs[ISCSI_BHS];

    if (iscsi_get(pdu->bhs, ISCSI_AT_ITT) == ISCSI_NO_TAG)
        return;
    start_reply(bhs, ISCSI_NOP_IN, pdu);
    memcpy(bhs + ISCSI_AT_LUN, pdu->bhs + ISCSI_AT_LUN, 8);
    iscsi_put(bhs, ISCSI_AT_TTT, ISCSI_NO_TAG);
    uint32_t limit = iser_keys_segment(&connection->login.keys, true);
    reply(connection, bhs, pdu->data, UTIL_MIN(pdu->length, limit));
}

static void answer_text(struct iser_connection *connection, struct iser_text *out)
{
    struct iser_login *login = &connection->login;
    const char *name = connection->target->name;
    struct iser_pair pair;

    for (size_t position = 0; iser_pairs_next(&login->pairs, &position, &pair);) {
        int key = iser_key_find(pair.key);

        if (!strcmp(pair.key, "SendTargets")) {
            if (*pair.value && strcmp(pair.value, "All") != 0 && strcasecmp(pair.value, name) != 0)
                continue;
            iser_text_add(out, "TargetName=%s", name);
            iser_text_add(out, "TargetAddress=%s,1", endpoint(&connection->link->local).text);
        } else if (key < 0 || key == ISER_KEY_PEER_SEGMENT) {
            iser_keys_take(&login->keys, &pair, out);
        } else {
            iser_text_add(out, "%s=Reject", pair.key);
        }
    }
}

static void on_text(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    struct iser_pairs *pairs = &connection->login.pairs;
    bool good = iser_pairs_append(pairs, pdu, ISER_LOGIN_TEXT_MAX);
    struct iser_text text = {0};
    uint8_t bhs[ISCSI_BHS];

    if (!good || !(pdu->bhs[1] & ISCSI_CONTINUE)) {
        good = good && iser_pairs_valid(pairs);
        if (good)
            answer_text(connection, &text);
        iser_pairs_clear(pairs);
    }
    if (!good || text.overflowed ||
        text.length > iser_keys_segment(&connection->login.keys, true)) {
        reject(connection, pdu, PROTOCOL_ERROR);
        return;
    }
    start_reply(bhs, ISCSI_TEXT_RESPONSE, pdu);
    bhs[1] &= pdu->bhs[1];
    iscsi_put(bhs, ISCSI_AT_TTT, bhs[1] ? ISCSI_NO_TAG : 0);
    reply(connection, bhs, text.bytes, text.length);
}

static void send_deferred(struct iser_connection *connection)
{
    if (connection->target->aborting || connection->aborted_reads)
        return;
    for (unsigned i = 0; i < connection->deferred_count; i++)
        reply(connection, connection->deferred[i], NULL, 0);
    connection->deferred_count = 0;
}

static void defer(struct iser_connection *connection, enum iscsi_opcode opcode,
                  const struct iser_pdu *request, uint8_t response)
{
    if (connection->deferred_count == ISER_DEFERRED_MAX) {
        iser_link_fail(connection->link, ENOBUFS, "it has too many management requests in flight");
        return;
    }
    uint8_t *bhs = connection->deferred[connection->deferred_count++];
    start_reply(bhs, opcode, request);
    bhs[ISCSI_AT_RESPONSE] = response;
    send_deferred(connection);
}

static void reset(struct iser_connection *connection, uint32_t lun)
{
    struct verbena_iser_target *target = connection->target;

    util_list_for_each (other, &target->connections, struct iser_connection, node)
        iser_tasks_abort(other, lun, other != connection);
    for (uint32_t i = 0; i < target->scsi.count; i++)
        if (lun == ISER_EVERY_LUN || lun == i)
            scsi_disk_reset(&target->scsi.disks[i]);
}

static enum iscsi_function_response abort_one(struct iser_connection *connection,
                                              const uint8_t *bhs)
{
    uint32_t number = iscsi_get(bhs, ISCSI_AT_REFERENCED_CMD_SN);

    if (iser_task_abort(connection, iscsi_get(bhs, ISCSI_AT_REFERENCED_ITT)))
        return ISCSI_FUNCTION_COMPLETE;
    /* A command that was numbered and never sent counts as aborted (section 11.5.1). */
    return !iser_before(number, connection->exp_cmd_sn) &&
                   iser_before(number, iscsi_get(bhs, ISCSI_AT_CMD_SN))
               ? ISCSI_FUNCTION_COMPLETE
               : ISCSI_NO_SUCH_TASK;
}

static enum iscsi_function_response manage(struct iser_connection *connection, const uint8_t *bhs)
{
    enum iscsi_function function = bhs[1] & 0x7f;
    uint32_t lun = scsi_lun_decode(bhs + ISCSI_AT_LUN);

    if (function <= ISCSI_RESET_LUN && lun >= connection->target->scsi.count)
        return ISCSI_NO_SUCH_LUN;
    switch (function) {
    case ISCSI_ABORT_TASK:
        return abort_one(connection, bhs);
    case ISCSI_ABORT_TASK_SET:
    case ISCSI_CLEAR_TASK_SET: /* each nexus has a task set of its own */
        iser_tasks_abort(connection, lun, false);
        return ISCSI_FUNCTION_COMPLETE;
    case ISCSI_RESET_LUN:
    case ISCSI_RESET_TARGET:
        reset(connection, function == ISCSI_RESET_LUN ? lun : ISER_EVERY_LUN);
        return ISCSI_FUNCTION_COMPLETE;
    case ISCSI_REASSIGN_TASK:
        return ISCSI_CANNOT_REASSIGN;
    default:
        return ISCSI_FUNCTION_UNSUPPORTED;
    }
}

static void on_logout(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    enum {
        FOR_RECOVERY = 2,
        CLOSED = 0,
        NO_RECOVERY = 2
    };

    if ((pdu->bhs[1] & 0x7f) == FOR_RECOVERY) {
        defer(connection, ISCSI_LOGOUT_RESPONSE, pdu, NO_RECOVERY);
        return;
    }
    iser_tasks_abort(connection, ISER_EVERY_LUN, false);
    defer(connection, ISCSI_LOGOUT_RESPONSE, pdu, CLOSED);
    if (!connection->login.discovery)
        iser_connection_log(connection, "logged out");
    iser_connection_drain(connection);
}

/*
 * Whether a request lies in the command window; others are ignored (section 4.2.2.1). One
 * connection loses and reorders nothing, so a number that was skipped will never come.
 */
static bool admit(struct iser_connection *connection, const uint8_t *bhs)
{
    uint32_t number = iscsi_get(bhs, ISCSI_AT_CMD_SN), skipped = number - connection->exp_cmd_sn;

    if (bhs[0] & ISCSI_IMMEDIATE)
        return true;
    if (skipped >= connection->max_cmd_sn + 1 - connection->exp_cmd_sn)
        return false;
    connection->exp_cmd_sn = number + 1;
    /* A task keeps its place in the window until it ends. */
    connection->max_cmd_sn += skipped + (iscsi_opcode(bhs) != ISCSI_COMMAND);
    return true;
}

static void on_request(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    enum iscsi_opcode opcode = iscsi_opcode(pdu->bhs);

    if (opcode == ISCSI_SNACK)
        reject(connection, pdu, NOT_SUPPORTED);
    else if (opcode > ISCSI_LOGOUT || opcode == ISCSI_LOGIN)
        iser_connection_fault(connection, "its opcode has no place in a session");
    else if (connection->login.discovery &&
             (opcode == ISCSI_COMMAND || opcode == ISCSI_TMF_REQUEST))
        iser_connection_fault(connection, "a discovery session has no LUNs");
    else if (!admit(connection, pdu->bhs))
        return;
    else if (opcode == ISCSI_COMMAND)
        iser_task_command(connection, pdu);
    else if (opcode == ISCSI_NOP_OUT)
        on_nop(connection, pdu);
    else if (opcode == ISCSI_TMF_REQUEST)
        defer(connection, ISCSI_TMF_RESPONSE, pdu, manage(connection, pdu->bhs));
    else if (opcode == ISCSI_TEXT)
        on_text(connection, pdu);
    else
        on_logout(connection, pdu);
}

static void received(void *owner, const struct iser_pdu *pdu)
{
    struct iser_connection *connection = owner;
    enum iscsi_opcode opcode = iscsi_opcode(pdu->bhs);

    iser_attention_acknowledge(connection, iscsi_get(pdu->bhs, ISCSI_AT_EXP_STAT_SN));
    if (connection->phase == ISER_LOGGING_IN && opcode == ISCSI_LOGIN)
        on_login(connection, pdu);
    else if (connection->phase == ISER_LOGGING_IN)
        iser_connection_fault(connection, "a login must come first");
    else if (opcode == ISCSI_DATA_OUT)
        iser_task_data_out(connection, pdu);
    else if (connection->phase == ISER_SERVING)
        on_request(connection, pdu);
}

/* Setup, timeouts and teardown */

void iser_connection_start(struct verbena_iser_target *target, struct iser_link *link)
{
    static const struct iser_link_handler handler = {received, iser_task_work_done};
    struct iser_connection *connection = calloc(1, sizeof(*connection));

    if (!connection) {
        iser_link_free(link);
        return;
    }
    connection->target = target;
    connection->link = link;
    connection->deadline = util_now() + LOGIN_TIME;
    iser_login_init(&connection->login, link->rdma);
    connection->login.credentials = &target->credentials;
    connection->login.target_name = target->name;
    connection->login.denial = target->screen ? target->screen(link) : NULL;
    util_list_init(&connection->tasks);
    util_list_init(&connection->waiting);
    util_list_init(&connection->spare);
    link->handler = &handler;
    link->owner = connection;
    util_list_append(&target->connections, &connection->node);
    if (++target->connection_count == ISER_CONNECTIONS_MAX)
        iser_target_log(
            target,
            "there are %d connections; more are refused, or replace one that has no session",
            ISER_CONNECTIONS_MAX);
}

bool iser_connection_evict(struct verbena_iser_target *target)
{
    struct iser_connection *chosen = NULL;

    util_list_for_each (connection, &target->connections, struct iser_connection, node) {
        const struct iser_login *login = &connection->login;

        if (connection->link->error || (login->stage == ISER_FULL_FEATURE && !login->discovery))
            continue;
        if (!chosen || (login->denial && !chosen->login.denial))
            chosen = connection;
    }
    if (chosen)
        iser_link_fail(chosen->link, ECONNRESET,
                       "it had no session, and a new connection needed its place");
    return chosen;
}

static void destroy(struct iser_connection *connection)
{
    util_list_remove(&connection->node);
    connection->target->connection_count--;
    iser_link_free(connection->link);
    iser_tasks_free(connection);
    iser_pairs_clear(&connection->login.pairs);
    free(connection);
}

/* An empty RDMA Write needs nothing from the initiator's program, and fails if its host is gone. */
static void probe(struct iser_connection *connection)
{
    struct iser_link *link = connection->link;
    struct iser_work *work = link->needs_keepalive && iser_link_drained(link)
                                 ? iser_link_work(link, ISER_RDMA_WRITE)
                                 : NULL;

    if (work)
        iser_link_queue(link, work);
    connection->deadline = connection->target->now + PROBE_TIME;
}

static void check_time(struct iser_connection *connection)
{
    struct iser_link *link = connection->link;
    bool late = connection->target->now >= connection->deadline;

    if (connection->phase == ISER_CLOSING) {
        bool finished =
            !connection->task_count && !connection->deferred_count && iser_link_drained(link);

        /* A queue pair that is torn down may lose its last message, so the initiator goes first. */
        if (late || (finished && (!link->rdma || connection->target->stopping)))
            iser_link_fail(link, ENOTCONN, "the session has ended");
    } else if (late && connection->phase == ISER_LOGGING_IN) {
        iser_link_fail(link, ETIMEDOUT, "it did not log in within 30 seconds");
    } else if (late && connection->login.discovery) {
        /* Anyone may open one, and must not keep the places of those who can log in. */
        iser_link_fail(link, ETIMEDOUT, "the discovery session has lasted 30 seconds");
    } else if (late) {
        probe(connection);
    }
}

bool iser_connection_serve(struct iser_connection *connection, bool arm)
{
    struct iser_link *link = connection->link;
    bool worked = link->pending && !link->error && link->ops->progress(link);

    /* Bulk data takes longer than any spin, and its copies can use the CPU. */
    if ((arm || connection->held >= BULK) && !worked && link->pending && !link->error)
        link->ops->arm(link);
    /* Sending frees buffers, which lets more tasks start. */
    for (size_t held = SIZE_MAX; !link->error && connection->held < held;) {
        iser_tasks_start(connection);
        send_deferred(connection);
        held = connection->held;
        link->ops->flush(link);
    }
    check_time(connection);
    if (link->error && !link->closed)
        close_connection(connection);
    if (link->closed && !connection->task_count)
        destroy(connection);
    return worked;
}
