/*
 * From the socket to the stream. All connections read into one buffer; a connection keeps only the
 * start of an FPDU, or what waits for a receive.
 */
#include <stdlib.h>
#include <string.h>

#include "common/counters/counters.h"
#include "common/util/sys.h"
#include "device/iwarp/connection.h"

/* How long a Send waits for a receive; longer while the program has yet to see earlier ones. */
#define GRACE (50 * UTIL_MS)
#define GRACE_WHILE_BEHIND (500 * UTIL_MS)
#define FIRST_LOOK (50 * UTIL_US)

enum {
    /* While all hold less than this, an emptied buffer is kept for the next time. */
    KEEP_BELOW = 2 * IWARP_MAX_BATCH,
    DISCARDS_AT_CLOSE = 32,
};

static void free_buffer(struct iwarp_connection *connection)
{
    connection->iwarp->bytes_held -= connection->in.capacity;
    free(connection->in.bytes);
    connection->in.bytes = NULL;
    connection->in.start = connection->in.end = connection->in.capacity = 0;
}

static void keep(struct iwarp_connection *connection, const uint8_t *bytes, size_t count)
{
    if (count > connection->in.capacity ||
        (connection->in.capacity > 2 * count && connection->iwarp->bytes_held > KEEP_BELOW)) {
        UTIL_KEEP_ERRNO;

        free_buffer(connection);
        connection->in.bytes = count ? malloc(count) : NULL;
        if (count && !connection->in.bytes) {
            iwarp_end(connection, -ENOMEM, "memory is short");
            return;
        }
        connection->in.capacity = count;
        connection->iwarp->bytes_held += count;
    }
    if (count)
        memcpy(connection->in.bytes, bytes, count);
    connection->in.start = 0;
    connection->in.end = count;
}

/* A late receive */

static void stop_awaiting_receive(struct iwarp_connection *connection)
{
    if (!connection->in.waiting_since)
        return;
    connection->in.waiting_since = 0;
    util_list_remove(&connection->in.waiter);
    if (util_list_empty(&connection->iwarp->waiters))
        engine_remove_poller(connection->engine, &connection->iwarp->poller);
}

static void add_waiter(struct iwarp_device *iwarp, struct iwarp_connection *connection,
                       uint64_t since)
{
    if (util_list_empty(&iwarp->waiters))
        engine_add_poller(iwarp->engine, &iwarp->poller);
    util_list_append(&iwarp->waiters, &connection->in.waiter);
    connection->in.waiting_since = since;
}

static void await_receive(struct iwarp_connection *connection, const uint8_t *fpdu)
{
    verbs_notice(connection->qp, NULL, NOTICE_NO_RECEIVE,
                 "a message from the peer found no receive posted, and iWARP does not retry");
    if (!verbs_accommodates(connection->device, VERBS_LATE_RECEIVE)) {
        iwarp_stream_give_up(&connection->stream, fpdu);
        return;
    }
    add_waiter(connection->iwarp, connection, engine_now(connection->engine));
}

static bool grace_is_over(const struct iwarp_connection *connection)
{
    return connection->engine->time - connection->in.waiting_since >=
           (verbs_cq_has_entries(connection->qp->ibv.recv_cq) ? GRACE_WHILE_BEHIND : GRACE);
}

uint64_t iwarp_receive_deadline(const struct iwarp_connection *connection)
{
    if (!connection->in.waiting_since)
        return UTIL_NEVER;

    uint64_t waited = connection->engine->time - connection->in.waiting_since;

    return connection->engine->time + UTIL_MIN(UTIL_MAX(waited, FIRST_LOOK), UTIL_MS);
}

/* A polling program resumes its connections itself; for any other the timer does. */
static bool poll_waiters(struct engine_poller *poller)
{
    struct iwarp_device *iwarp = UTIL_CONTAINER(poller, struct iwarp_device, poller);
    bool work = false;

    if (!iwarp->device->port_active)
        return false;
    util_list_for_each (connection, &iwarp->waiters, struct iwarp_connection, in.waiter) {
        if (!verbs_rq_claim(connection->qp))
            continue;
        iwarp_enter(connection);
        work |= iwarp_resume(connection);
        iwarp_transmit(connection);
        iwarp_leave(connection);
    }
    return work;
}

void iwarp_move_input(struct iwarp_connection *connection, struct iwarp_device *to)
{
    uint64_t waiting_since = connection->in.waiting_since;

    connection->iwarp->bytes_held -= connection->in.capacity;
    to->bytes_held += connection->in.capacity;
    stop_awaiting_receive(connection);
    if (waiting_since)
        add_waiter(to, connection, waiting_since);
}

void iwarp_init_input(struct iwarp_device *iwarp)
{
    util_list_init(&iwarp->waiters);
    iwarp->poller = (struct engine_poller){.poll = poll_waiters};
}

/* Reading */

static size_t use_fpdu(struct iwarp_connection *connection, const uint8_t *bytes, size_t count)
{
    size_t size = iwarp_stream_deliver(&connection->stream, bytes, count);

    if (UTIL_UNLIKELY(connection->tap.open) && size)
        capture_stream_received(&connection->tap, bytes, size);
    if (UTIL_UNLIKELY(connection->stream.in.needs_receive))
        await_receive(connection, bytes);
    if (UTIL_UNLIKELY(connection->out.muted) && connection->stream.state == IWARP_RUNNING &&
        (size || connection->stream.in.needs_receive))
        iwarp_unmute(connection);
    return size;
}

/* Returns how many of the bytes it has used. */
static size_t use(struct iwarp_connection *connection, const uint8_t *bytes, size_t count)
{
    size_t used = 0;

    for (size_t size = 1; size && used < count; used += size) {
        if (iwarp_is_streaming(connection) && connection->stream.state == IWARP_RUNNING) {
            size = use_fpdu(connection, bytes + used, count - used);
        } else if (connection->state == IWARP_AWAITING_REPLY ||
                   connection->state == IWARP_AWAITING_REQUEST) {
            size = iwarp_read_frame(connection, bytes + used, count - used);
        } else if (connection->state == IWARP_AWAITING_PROGRAM) {
            size = 0;
        } else {
            size = count - used;
            capture_stream_received(&connection->tap, bytes + used, size);
        }
    }
    if (UTIL_UNLIKELY(connection->tap.open))
        capture_flush();
    return used;
}

static void explain_loss(const struct iwarp_connection *connection, int error)
{
    struct verbs_qp *qp = connection->qp;

    if (error)
        verbs_qp_explain(
            qp, "the TCP connection to %s is lost: %s",
            util_endpoint_text(&connection->path.destination, connection->path.destination_port)
                .text,
            strerror(-error));
    else if (connection->in.end > connection->in.start ||
             iwarp_stream_in_mid_message(&connection->stream))
        verbs_qp_explain(qp, "the peer closed the connection in the middle of a message");
    else if (!verbs_sq_is_empty(qp))
        verbs_qp_explain(qp, "the peer closed the connection before %u of our requests were done",
                         verbs_sq_tail(qp) - verbs_sq_head(qp));
}

static void on_end_of_input(struct iwarp_connection *connection, int error)
{
    connection->in.ended = true;
    capture_stream_peer_closed(&connection->tap, error != 0);
    if (error) {
        connection->out.stopped = true;
        iwarp_clear_output(connection);
    }
    if (connection->state == IWARP_OPEN && connection->qp)
        explain_loss(connection, error);
    if (connection->state == IWARP_AWAITING_REPLY && connection->request.enhanced)
        iwarp_end(connection, error ? error : -ECONNRESET,
                  "the peer closed the connection without an MPA Reply; if it knows only "
                  "revision 1, use --mpa 1");
    else
        iwarp_end(connection, error ? error : -ECONNRESET,
                  "the peer closed the connection during the MPA handshake");
}

bool iwarp_receive(struct iwarp_connection *connection)
{
    uint8_t *shared = connection->iwarp->input;
    size_t kept = connection->in.end - connection->in.start;
    size_t room =
        UTIL_MIN(iwarp_batch_size(connection->iwarp), sizeof(connection->iwarp->input) - kept);
    long count = util_recv(connection->watch.fd, shared + kept, room, 0);

    if (count == -EAGAIN || count == -EINTR)
        return false;
    if (UTIL_UNLIKELY(count <= 0)) {
        on_end_of_input(connection, (int)count);
        return true;
    }
    if (kept)
        memcpy(shared, connection->in.bytes + connection->in.start, kept);

    size_t total = kept + (size_t)count;
    size_t used = use(connection, shared, total);

    connection->out.posts = 0;
    keep(connection, shared + used, total - used);
    return true;
}

bool iwarp_resume(struct iwarp_connection *connection)
{
    if (!iwarp_is_streaming(connection) || connection->in.start == connection->in.end)
        return false;

    const uint8_t *bytes = connection->in.bytes + connection->in.start;

    if (connection->stream.in.needs_receive) {
        if (!verbs_rq_claim(connection->qp)) {
            if (grace_is_over(connection))
                iwarp_stream_give_up(&connection->stream, bytes);
            return false;
        }
        stop_awaiting_receive(connection);
        verbs_accommodate(connection->device, connection->qp, VERBS_LATE_RECEIVE,
                          "a message arrived before a receive was posted, and an iWARP adapter "
                          "would have ended the connection");
    }

    size_t used = use(connection, bytes, connection->in.end - connection->in.start);

    connection->in.start += used;
    return used > 0;
}

void iwarp_discard_input(const struct iwarp_connection *connection)
{
    for (int i = 0; i < DISCARDS_AT_CLOSE; i++)
        if (util_recv(connection->watch.fd, connection->iwarp->input, IWARP_MAX_BATCH, MSG_TRUNC) <=
            0)
            break;
}

void iwarp_clear_input(struct iwarp_connection *connection)
{
    if (connection->in.end > connection->in.start && connection->state == IWARP_CLOSING)
        capture_stream_received(&connection->tap, connection->in.bytes + connection->in.start,
                                connection->in.end - connection->in.start);
    stop_awaiting_receive(connection);
    free_buffer(connection);
}
