/* Commands at the initiator: sending them, moving their data, and taking their answers. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/initiator/session.h"

#define LENGTH_MAX (1U << 30)
#define TEXT_MAX (4U << 20)
#define BURSTS_MAX 4 /* that are queued for one command; MaxOutstandingR2T is 1 */

static bool is_scsi(const struct verbena_iser_command *command)
{
    return iscsi_opcode(command->bhs) == ISCSI_COMMAND;
}

static void fault(struct verbena_iser_session *session, const char *what)
{
    iser_link_fail(session->link, EPROTO, "malformed PDU: %s", what);
}

/* Ending */

static void withdraw(struct verbena_iser_command *command)
{
    struct verbena_iser_session *session = command->session;

    if (command->state == ISER_SENT) {
        session->slots[command->itt & 0xff] = NULL;
        session->commands_sent -= is_scsi(command);
    }
    util_list_remove(&command->node);
}

void iser_command_end(struct verbena_iser_command *command, int result)
{
    withdraw(command);
    command->state = ISER_ENDED;
    command->result = result;
    util_list_append(&command->session->ended, &command->node);
}

static void requeue(struct verbena_iser_command *command, struct util_list *before)
{
    withdraw(command);
    command->state = ISER_QUEUED;
    util_list_append(before, &command->node);
}

void iser_command_work_done(void *session UTIL_UNUSED, void *command)
{
    ((struct verbena_iser_command *)command)->works--;
}

void iser_commands_requeue_or_fail(struct verbena_iser_session *session, bool retry)
{
    struct util_list *first_queued = session->queued.next;
    uint64_t now = util_now();

    util_list_for_each (command, &session->sent, struct verbena_iser_command, node) {
        iser_link_put_buffer(session->link, &command->bounce);
        if (retry && is_scsi(command) && !command->aborting && now < command->deadline &&
            command->attempts < ISER_ATTEMPTS_MAX)
            requeue(command, first_queued);
        else
            iser_command_end(command, session->loss);
    }
    util_list_for_each (command, &session->queued, struct verbena_iser_command, node)
        if (!retry)
            iser_command_end(command, session->loss);
    util_list_for_each (command, &session->ended, struct verbena_iser_command, node)
        iser_link_put_buffer(session->link, &command->bounce);
}

void iser_command_explain(const struct verbena_iser_command *command)
{
    struct verbena_iser_session *session = command->session;
    uint32_t lun = scsi_lun_decode(command->bhs + ISCSI_AT_LUN);
    char text[128];

    if (command->result == -EREMOTEIO && command->has_status)
        iser_session_fail(session, 0, "LUN %u: %s", lun,
                          scsi_describe(text, sizeof(text), command->status,
                                        verbena_iser_sense(command, NULL, NULL)));
    else if (command->result == -EREMOTEIO)
        iser_session_fail(session, 0, "LUN %u: the target reports a failure of its own", lun);
    else if (command->result == -ECANCELED)
        iser_session_fail(session, 0, "LUN %u: the command was aborted", lun);
    else if (command->result == -ESTALE && command->has_status)
        iser_session_fail(
            session, 0,
            "LUN %u: the target may have restarted, and lost the writes since the last flush", lun);
    else if (command->result == -ENOBUFS)
        iser_session_fail(session, 0, "cannot register a buffer of %u bytes (see 'ulimit -l')",
                          command->length);
    else if (command->result)
        iser_session_fail(session, 0, "%s", session->loss_reason);
}

int iser_commands_deliver(struct verbena_iser_session *session)
{
    int count = 0;

    while (!util_list_empty(&session->ended)) {
        struct verbena_iser_command *command =
            util_list_first(&session->ended, struct verbena_iser_command, node);

        if (command->works)
            break;
        iser_link_put_buffer(session->link, &command->bounce);
        if (iser_command_retries(command)) {
            requeue(command, session->queued.next);
            continue;
        }
        util_list_remove(&command->node);
        command->state = ISER_IDLE;
        iser_command_explain(command);
        count++;
        if (command->done)
            command->done(command, command->result, command->context);
    }
    return count;
}

/* Sending */

static void put_sequence(struct verbena_iser_session *session, uint8_t *bhs)
{
    iscsi_put(bhs, ISCSI_AT_CMD_SN, session->cmd_sn);
    iscsi_put(bhs, ISCSI_AT_EXP_STAT_SN, session->exp_stat_sn);
}

/* Gives the command a tag, and the deadline. Its last byte is the slot, and is never 0xff. */
static void enter(struct verbena_iser_command *command, unsigned slot, uint8_t *bhs)
{
    struct verbena_iser_session *session = command->session;

    util_list_remove(&command->node);
    util_list_append(&session->sent, &command->node);
    session->slots[slot] = command;
    session->commands_sent += is_scsi(command);
    command->state = ISER_SENT;
    command->itt = ++session->last_tag << 8 | slot;
    command->cmd_sn = session->cmd_sn;
    command->deadline = util_now() + session->timeout;
    command->attempts++;
    command->writes_before = command->cache ? command->cache->writes : 0;
    command->received = 0;
    command->has_status = false;
    command->sense_length = 0;
    command->residual = command->length;
    memcpy(bhs, command->bhs, ISCSI_BHS);
    iscsi_put(bhs, ISCSI_AT_ITT, command->itt);
    put_sequence(session, bhs);
    session->cmd_sn += !(bhs[0] & ISCSI_IMMEDIATE);
}

/*
 * On iSER a write's data is all immediate or all solicited. Targets disagree on where the Write
 * STag starts when it is some of each.
 */
static uint32_t immediate_length(const struct verbena_iser_command *command)
{
    const struct iser_keys *keys = &command->session->login.keys;
    uint32_t limit = UTIL_MIN(keys->value[ISER_KEY_FIRST_BURST], iser_keys_segment(keys, false));

    if (!(command->bhs[1] & ISCSI_WRITES) || !keys->value[ISER_KEY_IMMEDIATE_DATA])
        return 0;
    return command->length <= limit ? command->length : keys->rdma ? 0 : limit;
}

/* False if the command must wait for memory that others hold. */
static bool send_command(struct verbena_iser_command *command)
{
    struct verbena_iser_session *session = command->session;
    struct iser_link *link = session->link;
    const struct iser_buffer *buffer = NULL;
    uint8_t *bytes = command->data;
    uint32_t immediate = immediate_length(command);
    enum iser_access access = immediate                       ? ISER_LOCAL
                              : command->bhs[1] & ISCSI_READS ? ISER_PEER_WRITES
                                                              : ISER_PEER_READS;

    if (link->rdma && command->length && !(buffer = iser_regions_map(command, access, &bytes))) {
        if (!session->commands_sent)
            iser_command_end(command, -ENOBUFS);
        return !session->commands_sent;
    }
    struct iser_work *work = iser_link_work(link, ISER_SEND);
    if (!work) {
        iser_link_put_buffer(link, &command->bounce);
        return false;
    }
    unsigned slot = session->last_tag % ISER_QUEUE_DEPTH;
    while (session->slots[slot])
        slot = (slot + 1) % ISER_QUEUE_DEPTH;
    enter(command, slot, work->bhs);
    work->length = immediate;
    if (work->length) {
        work->data = bytes;
        work->lkey = buffer ? buffer->lkey : 0;
        work->cookie = command;
        command->works++;
    }
    if (buffer && !work->length)
        *(command->bhs[1] & ISCSI_READS ? &work->read : &work->write) =
            (struct iser_tag){true, buffer->rkey, (uintptr_t)bytes};
    iser_link_queue(link, work);
    return true;
}

void iser_commands_send(struct verbena_iser_session *session)
{
    if (session->resume_time && util_now() >= session->resume_time)
        session->resume_time = 0;
    if (session->resume_time || session->logout)
        return;
    while (!util_list_empty(&session->queued) && session->commands_sent < ISER_QUEUE_DEPTH &&
           !iser_before(session->max_cmd_sn, session->cmd_sn) && !session->link->error &&
           send_command(util_list_first(&session->queued, struct verbena_iser_command, node)))
        ;
}

static void send_request(struct verbena_iser_command *request, uint8_t *bhs)
{
    enter(request, ISER_QUEUE_DEPTH, bhs);
    iser_link_send(request->session->link, bhs, request->data, request->length);
}

int iser_request(struct verbena_iser_command *request)
{
    struct verbena_iser_session *session = request->session;
    uint8_t bhs[ISCSI_BHS];
    int error;

    while (!(error = iser_session_check(session, true)) && session->state != ISER_ONLINE)
        verbena_iser_process(session, 10);
    if (error)
        return error;
    request->bhs[0] |= ISCSI_IMMEDIATE;
    request->bhs[1] |= ISCSI_FINAL;
    send_request(request, bhs);
    iser_session_push(session);
    return iser_session_await(session, request);
}

/* Receiving */

static void take_status(struct verbena_iser_command *command, const uint8_t *bhs)
{
    uint32_t residual = iscsi_get(bhs, ISCSI_AT_RESIDUAL);

    command->has_status = true;
    command->status = bhs[ISCSI_AT_STATUS];
    command->residual = bhs[1] & ISCSI_UNDERFLOW  ? UTIL_MIN(residual, command->length)
                        : bhs[1] & ISCSI_OVERFLOW ? -(int64_t)residual
                                                  : 0;
    bool good = command->status == SCSI_GOOD || command->status == SCSI_CONDITION_MET;
    if (command->bhs[1] & ISCSI_READS && command->bounce)
        memcpy(command->data, command->bounce->bytes,
               command->length - (size_t)UTIL_MAX(command->residual, 0));
    else if (command->bhs[1] & ISCSI_READS && !command->session->link->rdma &&
             command->received < command->length)
        command->residual = command->length - command->received;
    iser_command_end(command, iser_cache_complete(command, good ? 0 : -EREMOTEIO));
}

static void on_response(struct verbena_iser_command *command, const struct iser_pdu *pdu)
{
    if (pdu->bhs[ISCSI_AT_RESPONSE]) {
        iser_command_end(command, -EREMOTEIO);
        return;
    }
    if (pdu->length >= 2) {
        uint32_t length = UTIL_MIN(wire_get16(pdu->data), pdu->length - 2);

        command->sense_length = (uint8_t)UTIL_MIN(length, sizeof(command->sense));
        memcpy(command->sense, pdu->data + 2, command->sense_length);
    }
    take_status(command, pdu->bhs);
}

static void on_data_in(struct verbena_iser_command *command, const struct iser_pdu *pdu)
{
    if (command->session->link->rdma || !(command->bhs[1] & ISCSI_READS) ||
        iscsi_get(pdu->bhs, ISCSI_AT_OFFSET) != command->received ||
        pdu->length > command->length - command->received) {
        fault(command->session, "a Data-In is out of order, or outside its command's data");
        return;
    }
    memcpy(command->data + command->received, pdu->data, pdu->length);
    command->received += pdu->length;
    if (pdu->bhs[1] & ISCSI_HAS_STATUS)
        take_status(command, pdu->bhs);
}

static void on_r2t(struct verbena_iser_command *command, const uint8_t *bhs)
{
    struct verbena_iser_session *session = command->session;
    uint32_t offset = iscsi_get(bhs, ISCSI_AT_OFFSET),
             left = iscsi_get(bhs, ISCSI_AT_DESIRED_LENGTH);

    if (session->link->rdma || !(command->bhs[1] & ISCSI_WRITES) || command->works > BURSTS_MAX ||
        offset > command->length || left > command->length - offset) {
        fault(session, "an R2T asks for data that its command does not have");
        return;
    }
    for (uint32_t number = 0; left; number++) {
        struct iser_work *work = iser_link_work(session->link, ISER_SEND);

        if (!work)
            return;
        work->data = command->data + offset;
        work->length = UTIL_MIN(left, iser_keys_segment(&session->login.keys, false));
        work->bhs[0] = ISCSI_DATA_OUT;
        memcpy(work->bhs + ISCSI_AT_LUN, bhs + ISCSI_AT_LUN, 16); /* and both tags */
        iscsi_put(work->bhs, ISCSI_AT_EXP_STAT_SN, session->exp_stat_sn);
        iscsi_put(work->bhs, ISCSI_AT_DATA_SN, number);
        iscsi_put(work->bhs, ISCSI_AT_OFFSET, offset);
        offset += work->length;
        left -= work->length;
        if (!left) {
            work->bhs[1] = ISCSI_FINAL;
            work->cookie = command;
            command->works++;
        }
        iser_link_queue(session->link, work);
    }
}

static void on_text(struct verbena_iser_command *request, const struct iser_pdu *pdu)
{
    struct verbena_iser_session *session = request->session;
    uint8_t bhs[ISCSI_BHS] = {ISCSI_TEXT | ISCSI_IMMEDIATE, ISCSI_FINAL};

    if (!iser_pairs_append(&session->text, pdu, TEXT_MAX)) {
        iser_link_fail(session->link, E2BIG, "the list of targets is longer than 4 MiB");
    } else if (pdu->bhs[1] & ISCSI_FINAL) {
        iser_command_end(request, 0);
    } else {
        memcpy(bhs + ISCSI_AT_LUN, pdu->bhs + ISCSI_AT_LUN, 16);
        put_sequence(session, bhs);
        iser_link_send(session->link, bhs, NULL, 0);
    }
}

/* What a successful task management function has ended gets no answer of its own. */
static void cancel_aborted_tasks(struct verbena_iser_command *request)
{
    const uint8_t *bhs = request->bhs;
    bool one = (bhs[1] & 0x7f) == ISCSI_ABORT_TASK;

    if (request->status != ISCSI_FUNCTION_COMPLETE)
        return;
    util_list_for_each (command, &request->session->sent, struct verbena_iser_command, node)
        if (is_scsi(command) &&
            (one ? command->itt == iscsi_get(bhs, ISCSI_AT_REFERENCED_ITT)
                 : iser_before(command->cmd_sn, request->cmd_sn) &&
                       !memcmp(command->bhs + ISCSI_AT_LUN, bhs + ISCSI_AT_LUN, 8)))
            iser_command_end(command, -ECANCELED);
}

static void on_answer(struct verbena_iser_command *command, const struct iser_pdu *pdu)
{
    enum iscsi_opcode opcode = iscsi_opcode(pdu->bhs);

    if (is_scsi(command) && opcode == ISCSI_RESPONSE) {
        on_response(command, pdu);
    } else if (is_scsi(command) && opcode == ISCSI_DATA_IN) {
        on_data_in(command, pdu);
    } else if (is_scsi(command) && opcode == ISCSI_R2T) {
        on_r2t(command, pdu->bhs);
    } else if (opcode != (iscsi_opcode(command->bhs) | 0x20)) {
        fault(command->session, "an answer is of the wrong kind for its request");
    } else if (opcode == ISCSI_TEXT_RESPONSE) {
        on_text(command, pdu);
    } else {
        command->status = pdu->bhs[ISCSI_AT_RESPONSE];
        if (opcode == ISCSI_TMF_RESPONSE)
            cancel_aborted_tasks(command);
        iser_command_end(command, 0);
    }
}

static void on_unsolicited(struct verbena_iser_session *session, const uint8_t *bhs)
{
    uint8_t pong[ISCSI_BHS] = {ISCSI_IMMEDIATE, ISCSI_FINAL};

    if (iscsi_opcode(bhs) == ISCSI_REJECT) {
        iser_link_fail(session->link, EPROTO, "the target rejected a PDU (reason 0x%02x)", bhs[2]);
    } else if (iscsi_opcode(bhs) == ISCSI_ASYNC) {
        iser_async_message(session, bhs);
    } else if (iscsi_opcode(bhs) != ISCSI_NOP_IN) {
        fault(session, "its opcode has no place in a session");
    } else if (iscsi_get(bhs, ISCSI_AT_TTT) != ISCSI_NO_TAG) {
        memcpy(pong + ISCSI_AT_LUN, bhs + ISCSI_AT_LUN, 16);
        put_sequence(session, pong);
        iser_link_send(session->link, pong, NULL, 0);
    }
}

static bool uses_stat_sn(const uint8_t *bhs)
{
    switch (iscsi_opcode(bhs)) {
    case ISCSI_DATA_IN:
        return bhs[1] & ISCSI_HAS_STATUS;
    case ISCSI_NOP_IN:
        return iscsi_get(bhs, ISCSI_AT_ITT) != ISCSI_NO_TAG;
    default:
        return iscsi_opcode(bhs) != ISCSI_R2T;
    }
}

void iser_commands_receive(struct verbena_iser_session *session, const struct iser_pdu *pdu)
{
    const uint8_t *bhs = pdu->bhs;
    uint32_t itt = iscsi_get(bhs, ISCSI_AT_ITT), most = iscsi_get(bhs, ISCSI_AT_MAX_CMD_SN);

    if (uses_stat_sn(bhs))
        session->exp_stat_sn = iscsi_get(bhs, ISCSI_AT_STAT_SN) + 1;
    if (!iser_before(most + 1, iscsi_get(bhs, ISCSI_AT_EXP_CMD_SN)) &&
        iser_before(session->max_cmd_sn, most))
        session->max_cmd_sn = most;
    if (iscsi_opcode(bhs) == ISCSI_LOGOUT_RESPONSE && session->logout == ISER_LOGOUT_SENT)
        session->logout_deadline = 0;
    if (itt == ISCSI_NO_TAG) {
        on_unsolicited(session, bhs);
        return;
    }
    struct verbena_iser_command *command =
        (itt & 0xff) < ISER_SLOTS ? session->slots[itt & 0xff] : NULL;
    /* An answer may cross an abort. */
    if (command && command->itt == itt)
        on_answer(command, pdu);
}

/* The public calls */

void iser_command_init(struct verbena_iser_command *command, struct verbena_iser_session *session)
{
    *command = (struct verbena_iser_command){.session = session};
    util_list_init(&command->member);
    util_list_init(&command->node);
}

struct verbena_iser_command *verbena_iser_command_new(struct verbena_iser_session *session)
{
    struct verbena_iser_command *command = malloc(sizeof(*command));

    if (!command) {
        iser_session_fail(session, ENOMEM, "out of memory");
        return NULL;
    }
    iser_command_init(command, session);
    util_list_append(&session->commands, &command->member);
    return command;
}

static int check_idle(struct verbena_iser_command *command)
{
    return command->state == ISER_IDLE
               ? 0
               : iser_session_fail(command->session, EBUSY, "the command is still in flight");
}

int verbena_iser_command_free(struct verbena_iser_command *command)
{
    int error = command ? check_idle(command) : 0;

    if (command && !error) {
        util_list_remove(&command->member);
        free(command);
    }
    return error;
}

int verbena_iser_command_set(struct verbena_iser_command *command, uint32_t lun, const void *cdb,
                             size_t cdb_length, enum verbena_iser_direction direction, void *data,
                             size_t length)
{
    struct verbena_iser_session *session = command->session;

    if (check_idle(command))
        return -EBUSY;
    if (lun > SCSI_LUN_MAX)
        return iser_session_fail(session, EINVAL, "LUN %u is above %u", lun, SCSI_LUN_MAX);
    if (cdb_length < 6 || cdb_length > SCSI_CDB_MAX)
        return iser_session_fail(session, EINVAL, "a CDB has 6 to 16 bytes, not %zu", cdb_length);
    if (length > LENGTH_MAX)
        return iser_session_fail(session, EINVAL, "a command moves at most 1 GiB");
    if ((unsigned)direction > VERBENA_ISER_TO_TARGET || (length && (!direction || !data)))
        return iser_session_fail(session, EINVAL, "data needs both memory and a direction");
    memset(command->bhs, 0, ISCSI_BHS);
    command->bhs[0] = ISCSI_COMMAND;
    command->bhs[1] = ISCSI_FINAL | ISCSI_SIMPLE;
    if (length)
        command->bhs[1] |= direction == VERBENA_ISER_FROM_TARGET ? ISCSI_READS : ISCSI_WRITES;
    scsi_lun_encode(command->bhs + ISCSI_AT_LUN, lun);
    iscsi_put(command->bhs, ISCSI_AT_EXPECTED_LENGTH, (uint32_t)length);
    memcpy(command->bhs + ISCSI_AT_CDB, cdb, cdb_length);
    command->data = data;
    command->length = (uint32_t)length;
    return 0;
}

int verbena_iser_submit(struct verbena_iser_command *command, verbena_iser_done *done,
                        void *context)
{
    struct verbena_iser_session *session = command->session;
    int error = check_idle(command) ? -EBUSY : iser_session_check(session, false);

    if (error)
        return error;
    if (!is_scsi(command))
        return iser_session_fail(session, EINVAL, "the command has no CDB");
    command->cache = iser_cache_of(session, scsi_lun_decode(command->bhs + ISCSI_AT_LUN));
    if (!command->cache)
        return iser_session_fail(session, ENOMEM, "out of memory");
    command->busy_since = 0;
    command->done = done;
    command->context = context;
    command->attempts = 0;
    command->aborting = command->has_status = false;
    command->sense_length = 0;
    command->residual = command->length;
    requeue(command, &session->queued);
    /* What callbacks submit leaves together, after the last of them. */
    if (!session->processing)
        iser_session_push(session);
    return 0;
}

int verbena_iser_execute(struct verbena_iser_command *command)
{
    int error = iser_session_check(command->session, true);

    if (!error)
        error = verbena_iser_submit(command, NULL, NULL);
    return error ? error : iser_session_await(command->session, command);
}

int verbena_iser_status(const struct verbena_iser_command *command)
{
    return command->has_status ? command->status : -ENODATA;
}

uint32_t verbena_iser_sense(const struct verbena_iser_command *command, const uint8_t **bytes,
                            size_t *length)
{
    if (bytes)
        *bytes = command->sense;
    if (length)
        *length = command->sense_length;
    return scsi_sense_code(command->sense, command->sense_length);
}

int64_t verbena_iser_residual(const struct verbena_iser_command *command)
{
    return command->residual;
}
