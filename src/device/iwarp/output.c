/*
 * From the stream to the socket. All connections frame into one buffer; a connection keeps only
 * what its socket did not take, and frames no more until that has gone.
 */
#include <stdlib.h>
#include <string.h>

#include "common/counters/counters.h"
#include "common/util/sys.h"
#include "device/fault/fault.h"
#include "device/iwarp/connection.h"

enum {
    BATCHES_PER_ROUND = 64,
    MAX_DELAYED = 4 * 1024 * 1024,
    /* This many posts with no wait between them go at once. Later ones share system calls. */
    PROMPT_POSTS = 4,
    FPDU_LENGTH_SIZE = 2,
};

static struct iwarp_unsent *first_unsent(const struct iwarp_connection *connection)
{
    return util_list_first(&connection->out.unsent, struct iwarp_unsent, node);
}

static void drop_unsent(struct iwarp_connection *connection, struct iwarp_unsent *unsent)
{
    connection->out.held -= unsent->length;
    connection->iwarp->bytes_held -= unsent->length;
    util_list_remove(&unsent->node);
    free(unsent);
}

void iwarp_clear_output(struct iwarp_connection *connection)
{
    util_list_for_each (unsent, &connection->out.unsent, struct iwarp_unsent, node)
        drop_unsent(connection, unsent);
    engine_task_cancel(connection->engine, &connection->out.flush);
    connection->out.more = false;
}

/* The peer's last FPDUs may still be unread, so it is the input that ends the connection. */
static void break_output(struct iwarp_connection *connection)
{
    connection->out.stopped = true;
    iwarp_clear_output(connection);
    util_syscall(SYS_shutdown, connection->watch.fd, SHUT_RDWR, 0, 0, 0);
}

/* Returns how many bytes the socket took. */
static size_t send_iov(struct iwarp_connection *connection, struct iovec *iov, unsigned count)
{
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = count};
    int fd = connection->watch.fd;
    long result = count == 1 ? util_send(fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
                             : util_sendmsg(fd, &message, MSG_NOSIGNAL);

    if (UTIL_LIKELY(result >= 0))
        return (size_t)result;
    if (result == -EAGAIN || result == -EINTR || result == -ENOBUFS || result == -ENOMEM)
        return 0;
    iwarp_port_counters(connection)->send_errors++;
    if (connection->qp && result != -EPIPE && result != -ECONNRESET)
        verbs_qp_explain(connection->qp, "TCP cannot send: %s", strerror((int)-result));
    break_output(connection);
    return 0;
}

static void record(struct iwarp_connection *connection, const void *bytes, size_t length)
{
    capture_stream_sent(&connection->tap, bytes, length);
    capture_flush();
}

struct remainder {
    const struct iwarp_batch *batch;
    size_t skip;
    uint8_t *to;
};

static void copy_remainder(void *argument)
{
    struct remainder *remainder = argument;

    for (unsigned i = 0; i < remainder->batch->count; i++) {
        const struct iovec *piece = &remainder->batch->iov[i];
        size_t skip = UTIL_MIN(remainder->skip, piece->iov_len);

        remainder->to =
            mempcpy(remainder->to, (char *)piece->iov_base + skip, piece->iov_len - skip);
        remainder->skip -= skip;
    }
}

/* Keeps a batch from byte `done` on. */
static void hold(struct iwarp_connection *connection, const struct iwarp_batch *batch, size_t done,
                 uint64_t due, bool recorded)
{
    UTIL_KEEP_ERRNO;
    size_t length = batch->length - done, room = util_align(length, sizeof(*batch->ends));
    struct iwarp_unsent *unsent =
        malloc(sizeof(*unsent) + room + batch->ended * sizeof(*batch->ends));

    if (!unsent ||
        !verbs_guarded(copy_remainder, &(struct remainder){batch, done, unsent->bytes})) {
        if (connection->qp)
            verbs_qp_explain(connection->qp, "the connection ends: %s",
                             unsent ? "memory that was being sent has been unmapped"
                                    : "memory is short");
        free(unsent);
        break_output(connection);
        return;
    }
    unsent->due = due;
    unsent->length = length;
    unsent->done = 0;
    unsent->next = connection->stream.out.next;
    unsent->ends = memcpy(unsent->bytes + room, batch->ends, batch->ended * sizeof(*batch->ends));
    unsent->first = batch->first;
    unsent->ended = batch->ended;
    unsent->skipped = done;
    unsent->recorded = recorded;
    util_list_append(&connection->out.unsent, &unsent->node);
    connection->out.held += length;
    connection->iwarp->bytes_held += length;
}

/* The peer may get the requests that TCP has whole, and end before the rest of the batch goes. */
static void complete_sent_part(struct iwarp_connection *connection)
{
    struct iwarp_unsent *unsent = first_unsent(connection);
    uint32_t first = unsent->first;

    for (; unsent->ended && *unsent->ends <= unsent->skipped + unsent->done; unsent->ended--) {
        unsent->ends++;
        unsent->first++;
    }
    if (unsent->first != first)
        iwarp_stream_sent(&connection->stream, unsent->first);
}

/* Returns the time at which the batch, one FPDU or frame, may leave; 0 for at once. */
static uint64_t spoil(struct iwarp_connection *connection, struct iwarp_batch *batch, bool fpdu)
{
    struct fault_packet packet = {.qp = connection->qp ? connection->qp->ibv.qp_num : 0,
                                  .uncounted = !fpdu};
    struct fault_verdict verdict = fault_judge_packet(&connection->device->faults, packet);
    bool corrupt = verdict.corrupt && fpdu;

    /* A wrong length would only make the peer wait, so the bit is taken from what follows. */
    if (corrupt) {
        size_t bit = verdict.random % ((batch->length - FPDU_LENGTH_SIZE) * 8);

        batch->stage[FPDU_LENGTH_SIZE + bit / 8] ^= 1U << bit % 8;
    }
    if (connection->qp)
        VERBS_COUNT(connection->qp, faults_injected, corrupt || verdict.delay);
    return verdict.delay ? engine_now(connection->engine) + verdict.delay : 0;
}

static void dispatch(struct iwarp_connection *connection, struct iwarp_batch *batch, bool fpdu)
{
    uint64_t due = UTIL_UNLIKELY(connection->device->faults.spoils_packets)
                       ? spoil(connection, batch, fpdu)
                       : 0;

    if (UTIL_UNLIKELY(connection->out.stopped))
        return;
    if (UTIL_UNLIKELY(due || connection->out.held || !connection->device->port_active)) {
        hold(connection, batch, 0, due, false);
        return;
    }
    if (UTIL_UNLIKELY(connection->tap.open))
        record(connection, batch->stage, batch->length);

    size_t done = send_iov(connection, batch->iov, batch->count);

    if (done < batch->length && !connection->out.stopped) {
        connection->out.more = true;
        hold(connection, batch, done, 0, true);
        if (connection->out.held)
            complete_sent_part(connection);
    }
}

static void send_unsent(struct iwarp_connection *connection)
{
    while (connection->out.held && first_unsent(connection)->due <= connection->engine->time) {
        struct iwarp_unsent *unsent = first_unsent(connection);
        struct iovec rest = {unsent->bytes + unsent->done, unsent->length - unsent->done};
        uint32_t next = unsent->next;

        if (!unsent->recorded)
            record(connection, unsent->bytes, unsent->length);
        unsent->recorded = true;

        size_t done = send_iov(connection, &rest, 1);

        if (connection->out.stopped)
            return;
        unsent->done += done;
        if (done < rest.iov_len) {
            connection->out.more = true;
            complete_sent_part(connection);
            return;
        }
        drop_unsent(connection, unsent);
        iwarp_stream_sent(&connection->stream, next);
    }
}

uint64_t iwarp_output_deadline(const struct iwarp_connection *connection)
{
    return connection->out.held && !connection->out.more ? first_unsent(connection)->due
                                                         : UTIL_NEVER;
}

/* The tap and the faults work on single FPDUs, whole in our own memory. */
static void start_batch(const struct iwarp_connection *connection, struct iwarp_batch *batch)
{
    batch->may_skip_copy = !connection->tap.open && !connection->device->faults.spoils_packets;
    batch->limit = batch->may_skip_copy ? iwarp_batch_size(connection->iwarp) : 1;
    batch->stage = connection->iwarp->output;
    batch->unmarked = connection->iwarp->unmarked;
    batch->ends = connection->iwarp->ends;
    batch->first = connection->stream.out.next;
    batch->ended = 0;
    batch->staged = batch->length = batch->count = 0;
}

static bool may_frame(const struct iwarp_connection *connection)
{
    return iwarp_is_streaming(connection) && !connection->out.muted && !connection->out.stopped &&
           !connection->out.more && connection->out.held < MAX_DELAYED &&
           !connection->iwarp->root->exiting;
}

void iwarp_transmit(struct iwarp_connection *connection)
{
    struct iwarp_stream *stream = &connection->stream;
    struct iwarp_batch batch;
    size_t bytes = 0;

    if (UTIL_UNLIKELY(!connection->device->port_active))
        return;
    connection->out.more = false;
    connection->out.deferred = 0;
    send_unsent(connection);
    for (unsigned round = 0; may_frame(connection); round++) {
        if (bytes >= IWARP_MAX_BATCH || round == BATCHES_PER_ROUND) {
            connection->out.more = true;
            break;
        }
        start_batch(connection, &batch);
        iwarp_stream_frame(stream, &batch);
        if (batch.length)
            dispatch(connection, &batch, true);
        /* Local requests have no bytes, and complete with whatever went before them. */
        if (connection->out.held)
            UTIL_CONTAINER(connection->out.unsent.prev, struct iwarp_unsent, node)->next =
                stream->out.next;
        else if (!connection->out.stopped)
            iwarp_stream_sent(stream, stream->out.next);
        if (!iwarp_batch_is_full(&batch))
            break;
        bytes += batch.length;
    }
}

void iwarp_flush(struct iwarp_connection *connection)
{
    iwarp_enter(connection);
    iwarp_transmit(connection);
    iwarp_leave(connection);
}

static void on_idle(struct engine_task *task)
{
    struct iwarp_connection *connection = UTIL_CONTAINER(task, struct iwarp_connection, out.flush);

    connection->out.posts = 0;
    if (!connection->out.deferred || connection->out.more)
        return;
    iwarp_flush(connection);
}

void iwarp_kick(struct iwarp_connection *connection)
{
    struct verbs_qp *qp = connection->qp;
    bool may_sleep = verbs_cq_is_armed(qp->ibv.send_cq);

    for (struct verbs_wqe *wqe; (wqe = verbs_sq_next(qp, verbs_sq_started(qp)));)
        connection->out.deferred += wqe->length + VERBENA_DDP_UNTAGGED_SIZE;
    if (connection->out.more)
        return;
    if (++connection->out.posts > 1)
        engine_task_when_idle(connection->engine, &connection->out.flush);
    if (connection->out.posts > PROMPT_POSTS && !may_sleep &&
        connection->out.deferred < IWARP_MAX_BATCH)
        return;
    iwarp_flush(connection);
}

void iwarp_send_frame(struct iwarp_connection *connection, const struct verbena_mpa *frame)
{
    struct iwarp_batch batch;

    start_batch(connection, &batch);
    batch.length = verbena_mpa_build(batch.stage, frame);
    batch.iov[batch.count++] = (struct iovec){batch.stage, batch.length};
    iwarp_port_counters(connection)->tx_packets++;
    iwarp_port_counters(connection)->tx_bytes +=
        batch.length + iwarp_outer_headers(&connection->path.destination);
    dispatch(connection, &batch, false);
}

void iwarp_send_terminate(struct iwarp_connection *connection)
{
    struct iwarp_batch batch;

    start_batch(connection, &batch);
    iwarp_stream_frame_terminate(&connection->stream, &batch);
    dispatch(connection, &batch, true);
}

void iwarp_init_output(struct iwarp_connection *connection)
{
    util_list_init(&connection->out.unsent);
    connection->out.flush.run = on_idle;
}
