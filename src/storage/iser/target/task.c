/* A SCSI command at the target, from its PDU through its data to its answer. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/target/target.h"

#define TASKS_MAX 1024       /* the window, and answers that are still on their way */
#define HELD_MAX (16U << 20) /* a connection's tasks wait rather than hold more */
#define FLUSH_AT_ONCE 65536  /* data this long leaves before the next task is looked at */

enum state {
    WAITING,   /* for its unsolicited data, its turn and a buffer */
    GATHERING, /* solicited data is on its way */
    RUNNING,   /* a worker has it */
    ANSWERED,  /* the link still needs its buffer */
};

struct iser_task {
    struct util_list node; /* in `tasks` or `spare` */
    struct iser_job job;   /* its node also serves in `waiting` */
    struct iser_connection *connection;
    struct scsi_command scsi;
    enum state state;
    uint8_t lun[8], flags;
    bool in_window, failed, unsolicited_due, aborted, tell;
    uint32_t itt, ttt, expected;
    uint32_t received, burst_end, data_sn, r2t_sn;
    size_t held;
    struct iser_tag read, write;
    struct iser_buffer *buffer;
};

static uint32_t key(const struct iser_task *task, enum iser_key which)
{
    return task->connection->login.keys.value[which];
}

/* How much of the initiator's data the command uses. */
static uint32_t needed(const struct iser_task *task)
{
    return task->scsi.direction == SCSI_DATA_OUT ? UTIL_MIN(task->scsi.length, task->scsi.offered)
                                                 : 0;
}

static void release(struct iser_task *task)
{
    struct iser_connection *connection = task->connection;

    iser_link_put_buffer(connection->link, &task->buffer);
    connection->held -= task->held;
    connection->task_count--;
    util_list_remove(&task->node);
    util_list_append(connection->spare.next, &task->node);
}

/* The task leaves the task set, which opens the window by one. */
static void conclude(struct iser_task *task)
{
    struct iser_connection *connection = task->connection;

    if (task->state == WAITING) {
        util_list_remove(&task->job.node);
    } else {
        connection->started--;
        connection->ordered_task = false;
    }
    connection->max_cmd_sn += task->in_window;
    task->state = ANSWERED;
}

/* Answering */

static void put_outcome(const struct iser_task *task, uint8_t *bhs)
{
    uint32_t wanted = task->scsi.length;

    bhs[ISCSI_AT_STATUS] = task->scsi.status;
    if (scsi_sense_code(task->scsi.sense, task->scsi.sense_length) == SCSI_POWER_ON_OR_RESET)
        iser_attention_sent(task->connection, task->scsi.lun);
    if (wanted != task->expected) {
        bhs[1] |= wanted > task->expected ? ISCSI_OVERFLOW : ISCSI_UNDERFLOW;
        iscsi_put(bhs, ISCSI_AT_RESIDUAL,
                  UTIL_MAX(wanted, task->expected) - UTIL_MIN(wanted, task->expected));
    }
    iser_connection_put_sequence(task->connection, bhs, true);
}

static struct iser_work *data_work(struct iser_task *task, enum iser_work_kind kind,
                                   uint32_t offset, uint32_t length)
{
    struct iser_work *work = iser_link_work(task->connection->link, kind);

    if (work) {
        work->data = task->buffer->bytes + offset;
        work->length = length;
        work->lkey = task->buffer->lkey;
    }
    return work;
}

/* Data-In PDUs, the last with the status. Returns whether that one was queued. */
static bool send_data_in(struct iser_task *task, uint32_t total)
{
    uint32_t burst = key(task, ISER_KEY_MAX_BURST), segment = key(task, ISER_KEY_PEER_SEGMENT);

    for (uint32_t offset = 0, number = 0; offset < total; number++) {
        uint32_t left = UTIL_MIN(total - offset, burst - offset % burst);
        struct iser_work *work = data_work(task, ISER_SEND, offset, UTIL_MIN(left, segment));

        if (!work)
            return false;
        work->bhs[0] = ISCSI_DATA_IN;
        work->bhs[1] = left <= segment ? ISCSI_FINAL : 0;
        iscsi_put(work->bhs, ISCSI_AT_ITT, task->itt);
        iscsi_put(work->bhs, ISCSI_AT_TTT, ISCSI_NO_TAG);
        iscsi_put(work->bhs, ISCSI_AT_DATA_SN, number);
        iscsi_put(work->bhs, ISCSI_AT_OFFSET, offset);
        offset += work->length;
        if (offset == total) {
            work->bhs[1] |= ISCSI_HAS_STATUS;
            work->cookie = task;
            put_outcome(task, work->bhs);
        } else {
            iser_connection_put_sequence(task->connection, work->bhs, false);
        }
        iser_link_queue(task->connection->link, work);
    }
    return true;
}

/* One RDMA Write or Read for each burst, up to `end`. The tag's first byte is that at `base`. */
static bool post_rdma(struct iser_task *task, enum iser_work_kind kind, uint32_t offset,
                      uint32_t end, uint32_t base)
{
    while (offset < end) {
        uint32_t length = UTIL_MIN(end - offset, key(task, ISER_KEY_MAX_BURST));
        struct iser_work *work = data_work(task, kind, offset, length);

        if (!work)
            return false;
        work->read = task->read;
        work->write = task->write;
        (kind == ISER_RDMA_WRITE ? &work->read : &work->write)->offset += offset - base;
        offset += length;
        if (kind == ISER_RDMA_READ && offset == end)
            work->cookie = task;
        iser_link_queue(task->connection->link, work);
    }
    return true;
}

static bool send_response(struct iser_task *task)
{
    uint8_t bhs[ISCSI_BHS] = {ISCSI_RESPONSE, ISCSI_FINAL}, sense[2 + sizeof(task->scsi.sense)];
    uint32_t length = task->scsi.sense_length;

    iscsi_put(bhs, ISCSI_AT_ITT, task->itt);
    put_outcome(task, bhs);
    wire_put16(sense, (uint16_t)length);
    memcpy(sense + 2, task->scsi.sense, length);
    struct iser_work *work =
        iser_link_pdu(task->connection->link, bhs, sense, length ? 2 + length : 0);
    if (!work)
        return false;
    work->invalidate = task->read.valid ? task->read : task->write;
    work->invalidate.valid &= work->invalidate.stag != 0;
    work->cookie = task;
    iser_link_queue(task->connection->link, work);
    return true;
}

static void answer(struct iser_task *task)
{
    struct iser_connection *connection = task->connection;
    struct iser_link *link = connection->link;
    const struct scsi_command *scsi = &task->scsi;
    uint32_t total = scsi->direction == SCSI_DATA_IN ? UTIL_MIN(scsi->length, task->expected) : 0;
    bool queued;

    if (scsi->store_error && scsi->store_error != connection->last_store_error) {
        connection->last_store_error = scsi->store_error;
        iser_connection_log(connection, "command 0x%02x failed on LUN %u: %s", scsi->cdb[0],
                            scsi->lun, strerror(-scsi->store_error));
    }
    conclude(task);
    if (total && !link->rdma)
        queued = send_data_in(task, total);
    else
        queued = post_rdma(task, ISER_RDMA_WRITE, 0, total, 0) && send_response(task);
    /* A link that has failed never reads a buffer again. */
    if (!queued)
        release(task);
    else if (total >= FLUSH_AT_ONCE)
        link->ops->flush(link);
}

static void answer_status(struct iser_task *task, enum scsi_status status)
{
    task->scsi.status = status;
    task->scsi.length = task->scsi.sense_length = 0;
    answer(task);
}

/* Aborting */

static void drop(struct iser_task *task)
{
    if (task->tell) {
        answer_status(task, SCSI_TASK_ABORTED);
    } else {
        conclude(task);
        release(task);
    }
}

/* An RDMA Read lasts as long as its initiator likes, so only that initiator waits for it. */
static unsigned *abort_count(const struct iser_task *task)
{
    return task->state == RUNNING ? &task->connection->target->aborting
                                  : &task->connection->aborted_reads;
}

static void abort_task(struct iser_task *task, bool tell)
{
    if (task->state == ANSWERED || task->aborted)
        return;
    task->aborted = true;
    task->tell = tell;
    if (task->state == RUNNING || (task->state == GATHERING && task->connection->link->rdma))
        ++*abort_count(task);
    else
        drop(task);
}

/* A worker or the device has let go of the task. Returns whether it may go on. */
static bool reclaim(struct iser_task *task)
{
    if (!task->aborted && !task->connection->link->error)
        return true;
    *abort_count(task) -= task->aborted;
    drop(task);
    return false;
}

static struct iser_task *find(struct iser_connection *connection, uint32_t itt)
{
    util_list_for_each (task, &connection->tasks, struct iser_task, node)
        if (task->itt == itt && task->state != ANSWERED)
            return task;
    return NULL;
}

bool iser_task_abort(struct iser_connection *connection, uint32_t itt)
{
    struct iser_task *task = find(connection, itt);

    if (task)
        abort_task(task, false);
    return task;
}

void iser_tasks_abort(struct iser_connection *connection, uint32_t lun, bool tell)
{
    util_list_for_each (task, &connection->tasks, struct iser_task, node)
        if (lun == ISER_EVERY_LUN || task->scsi.lun == lun)
            abort_task(task, tell);
}

/* Running */

static void run_in_worker(struct iser_job *job)
{
    scsi_execute(&UTIL_CONTAINER(job, struct iser_task, job)->scsi);
}

static void run(struct iser_task *task)
{
    task->state = RUNNING;
    if (task->failed || scsi_try(&task->scsi))
        answer(task);
    else
        iser_workers_submit(&task->connection->target->workers, &task->job);
}

void iser_task_executed(struct iser_job *job)
{
    struct iser_task *task = UTIL_CONTAINER(job, struct iser_task, job);

    if (reclaim(task))
        answer(task);
}

void iser_task_work_done(void *connection UTIL_UNUSED, void *cookie)
{
    struct iser_task *task = cookie;

    if (task->state == ANSWERED)
        release(task);
    else if (reclaim(task))
        run(task);
}

/* Gathering data */

static void send_r2t(struct iser_task *task)
{
    struct iser_connection *connection = task->connection;
    uint32_t length = UTIL_MIN(needed(task) - task->received, key(task, ISER_KEY_MAX_BURST));
    uint8_t bhs[ISCSI_BHS] = {ISCSI_R2T, ISCSI_FINAL};

    task->ttt = ++connection->last_ttt & INT32_MAX;
    task->burst_end = task->received + length;
    task->data_sn = 0;
    memcpy(bhs + ISCSI_AT_LUN, task->lun, sizeof(task->lun));
    iscsi_put(bhs, ISCSI_AT_ITT, task->itt);
    iscsi_put(bhs, ISCSI_AT_TTT, task->ttt);
    iscsi_put(bhs, ISCSI_AT_DATA_SN, task->r2t_sn++);
    iscsi_put(bhs, ISCSI_AT_OFFSET, task->received);
    iscsi_put(bhs, ISCSI_AT_DESIRED_LENGTH, length);
    iser_connection_put_sequence(connection, bhs, false);
    iser_link_send(connection->link, bhs, NULL, 0);
}

static void gather(struct iser_task *task)
{
    task->state = GATHERING;
    if (task->received >= needed(task)) {
        run(task);
    } else if (!task->connection->link->rdma) {
        send_r2t(task);
    } else {
        if (!task->write.valid)
            iser_connection_fault(task->connection, "a write has no Write STag");
        if (!post_rdma(task, ISER_RDMA_READ, task->received, needed(task),
                       key(task, ISER_KEY_SOLICITED_ONLY) ? task->received : 0))
            drop(task);
    }
}

/* Grows the buffer, keeping what has come so far. */
static bool provide(struct iser_task *task, uint32_t size)
{
    struct iser_link *link = task->connection->link;

    if (!size || (task->buffer && task->buffer->size >= size))
        return true;
    struct iser_buffer *buffer = iser_link_get_buffer(link, size, ISER_LOCAL);
    if (!buffer)
        return false;
    if (task->buffer)
        memcpy(buffer->bytes, task->buffer->bytes, UTIL_MIN(task->received, needed(task)));
    iser_link_put_buffer(link, &task->buffer);
    task->buffer = buffer;
    task->scsi.data = buffer->bytes;
    return true;
}

static void fail_for_memory(struct iser_task *task)
{
    task->scsi.store_error = -errno;
    task->failed = !scsi_fail(&task->scsi, SCSI_INTERNAL_FAILURE);
}

/* Data past what the CDB calls for is counted and dropped. */
static void take_data(struct iser_task *task, const struct iser_pdu *pdu)
{
    if (pdu->length && task->received < needed(task))
        memcpy(task->buffer->bytes + task->received, pdu->data,
               UTIL_MIN(pdu->length, needed(task) - task->received));
    task->received += pdu->length;
}

void iser_task_data_out(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    struct iser_task *task = find(connection, iscsi_get(pdu->bhs, ISCSI_AT_ITT));

    if (!task) /* it was aborted while its data was on the way */
        return;
    bool solicited = task->state == GATHERING && !connection->link->rdma;
    if ((!solicited && !task->unsolicited_due) || iscsi_get(pdu->bhs, ISCSI_AT_TTT) != task->ttt) {
        iser_connection_fault(connection, "nobody asked for this Data-Out");
        return;
    }
    if (iscsi_get(pdu->bhs, ISCSI_AT_OFFSET) != task->received ||
        pdu->length > task->burst_end - task->received) {
        iser_connection_fault(connection, "a Data-Out is out of order, or outside its burst");
        return;
    }
    /* A gap in the numbers counts as a PDU that was lost (section 7.9). */
    if (iscsi_get(pdu->bhs, ISCSI_AT_DATA_SN) != task->data_sn++)
        task->failed = !scsi_fail(&task->scsi, SCSI_PROTOCOL_CRC_ERROR);
    take_data(task, pdu);
    if (task->received < task->burst_end && !(pdu->bhs[1] & ISCSI_FINAL))
        return;
    task->unsolicited_due = false;
    if (solicited)
        gather(task);
}

/* Starting */

static bool may_start(const struct iser_task *task)
{
    const struct iser_connection *connection = task->connection;

    if (task->unsolicited_due || connection->ordered_task || connection->fenced)
        return false;
    if ((task->flags & 7) == ISCSI_ORDERED && connection->started)
        return false;
    return !connection->held || connection->held + task->scsi.length <= HELD_MAX;
}

void iser_tasks_start(struct iser_connection *connection)
{
    connection->fenced &= connection->target->aborting > 0;
    while (!util_list_empty(&connection->waiting) && !connection->link->error) {
        struct iser_task *task = util_list_first(&connection->waiting, struct iser_task, job.node);

        if (!may_start(task))
            return;
        if (!provide(task, task->scsi.length)) {
            if (connection->held) /* other tasks will give memory back */
                return;
            fail_for_memory(task);
        }
        if (task->failed) {
            answer(task);
            continue;
        }
        util_list_remove(&task->job.node);
        task->held = task->scsi.length;
        connection->held += task->held;
        connection->started++;
        connection->ordered_task = (task->flags & 7) == ISCSI_ORDERED;
        gather(task);
    }
}

static struct iser_task *create(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    const uint8_t *bhs = pdu->bhs;
    struct iser_task *task = NULL;

    if (!util_list_empty(&connection->spare)) {
        task = util_list_first(&connection->spare, struct iser_task, node);
        util_list_remove(&task->node);
    } else if (connection->task_count < TASKS_MAX) {
        task = malloc(sizeof(*task));
    }
    if (!task)
        return NULL;
    *task = (struct iser_task){
        .job.run = run_in_worker,
        .connection = connection,
        .scsi.lun = scsi_lun_decode(bhs + ISCSI_AT_LUN),
        .flags = bhs[1],
        .in_window = !(bhs[0] & ISCSI_IMMEDIATE),
        .itt = iscsi_get(bhs, ISCSI_AT_ITT),
        .ttt = ISCSI_NO_TAG,
        .read = pdu->read,
        .write = pdu->write,
    };
    if (bhs[1] & (ISCSI_READS | ISCSI_WRITES))
        task->expected = iscsi_get(bhs, ISCSI_AT_EXPECTED_LENGTH);
    task->scsi.offered = bhs[1] & ISCSI_WRITES ? task->expected : 0;
    memcpy(task->lun, bhs + ISCSI_AT_LUN, sizeof(task->lun));
    memcpy(task->scsi.cdb, bhs + ISCSI_AT_CDB, SCSI_CDB_MAX);
    connection->task_count++;
    util_list_append(&connection->tasks, &task->node);
    /* The place before the first member is the head of the queue. */
    util_list_append((bhs[1] & 7) == ISCSI_HEAD_OF_QUEUE ? connection->waiting.next
                                                         : &connection->waiting,
                     &task->job.node);
    return task;
}

static bool prepare(struct iser_task *task)
{
    struct scsi_command *scsi = &task->scsi;

    if (!scsi_prepare(scsi, &task->connection->nexus))
        return false;
    if (scsi->direction == SCSI_DATA_IN && !(task->flags & ISCSI_READS))
        task->expected = 0; /* it has no room for the data, which the residual will show */
    else if (scsi->direction == SCSI_DATA_OUT && task->expected && task->flags & ISCSI_READS)
        return scsi_fail(scsi, SCSI_INVALID_FIELD_IN_IU);
    return true;
}

void iser_task_command(struct iser_connection *connection, const struct iser_pdu *pdu)
{
    struct iser_task *task = create(connection, pdu);

    if (!task) {
        iser_link_fail(connection->link, ENOBUFS, "it has too many commands in flight");
        return;
    }
    task->burst_end = UTIL_MIN(task->scsi.offered, key(task, ISER_KEY_FIRST_BURST));
    if (pdu->length > (key(task, ISER_KEY_IMMEDIATE_DATA) ? task->burst_end : 0))
        iser_connection_fault(connection, "a command has more immediate data than was agreed");
    if (connection->link->rdma && task->flags & ISCSI_READS && task->expected && !task->read.valid)
        iser_connection_fault(connection, "a read has no Read STag");
    if (connection->link->error)
        return;
    task->unsolicited_due = !(task->flags & ISCSI_FINAL) && !key(task, ISER_KEY_INITIAL_R2T) &&
                            pdu->length < task->burst_end;
    task->failed = !prepare(task);
    if ((pdu->length || task->unsolicited_due) &&
        !provide(task, UTIL_MIN(needed(task), task->burst_end)))
        fail_for_memory(task);
    take_data(task, pdu);
    iser_tasks_start(connection);
}

void iser_tasks_free(struct iser_connection *connection)
{
    util_list_for_each (task, &connection->spare, struct iser_task, node)
        free(task);
}
