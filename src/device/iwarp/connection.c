/* A connection's life: what it waits for in each state, and how it ends. */
#include "device/iwarp/connection.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "device/engine/pause.h"

#define LINGER (10 * UTIL_SECOND)
#define EXIT_WORTH_TELLING (2 * UTIL_SECOND)
#define PORT_CHECK (5 * UTIL_MS)

/* siw fails a request that it has sent whole if our FIN arrives before its send call returns. */
#define QUIET_BEFORE_FIN (100 * UTIL_MS)

enum {
    SMALL_BATCH = 32 * 1024,
    PLENTY_HELD = 8 * 1024 * 1024,
};

size_t iwarp_batch_size(const struct iwarp_device *iwarp)
{
    return iwarp->bytes_held < PLENTY_HELD ? IWARP_MAX_BATCH : SMALL_BATCH;
}

/* Declares `connection`, for those of a device on every engine. */
#define for_each_connection(connection, iwarp) \
    iwarp_for_each (each, iwarp)               \
        util_list_for_each (connection, &each->connections, struct iwarp_connection, node)

bool iwarp_has_sibling(const struct iwarp_connection *connection)
{
    for_each_connection (other, connection->iwarp)
        if (other->state == IWARP_OPEN &&
            memcmp(&other->peer, &connection->peer, sizeof(other->peer)) == 0)
            return true;
    return false;
}

static void call_owner(struct iwarp_connection *connection, const struct iwarp_event *event)
{
    iwarp_callback *callback = connection->callback;
    UTIL_KEEP_ERRNO;

    if (event->type == IWARP_FAILED || event->type == IWARP_CLOSED)
        connection->callback = NULL;
    if (callback)
        callback(connection->owner, event);
}

static bool has_unreported(const struct iwarp_connection *connection)
{
    return connection->unreported.established || connection->unreported.ended;
}

static void report_late(struct iwarp_connection *connection)
{
    if (connection->unreported.established) {
        connection->unreported.established = false;
        call_owner(connection, &(struct iwarp_event){.type = IWARP_ESTABLISHED});
    }
    if (connection->unreported.ended) {
        connection->unreported.ended = false;
        call_owner(connection, &connection->unreported.end);
    }
}

/* MPA's frames are read with every lock, so an event that has to wait for them has no offer. */
void iwarp_report(struct iwarp_connection *connection, const struct iwarp_event *event)
{
    if (engine_holds_all(connection->engine)) {
        report_late(connection);
        call_owner(connection, event);
    } else if (event->type == IWARP_ESTABLISHED) {
        connection->unreported.established = true;
    } else {
        connection->unreported.ended = true;
        connection->unreported.end = *event;
        connection->unreported.end.reason = connection->unreported.reason;
        snprintf(connection->unreported.reason, IWARP_REASON_SIZE, "%s", event->reason);
    }
}

void iwarp_follow_qp(struct iwarp_connection *connection)
{
    struct iwarp_device *to = connection->iwarp->root;
    bool flush = connection->out.flush.queued;

    while (to->engine != connection->qp->engine)
        to = to->sibling;
    if (to == connection->iwarp)
        return;
    /* iwarp_leave sets these two up again. */
    engine_unwatch(connection->engine, &connection->watch);
    engine_timer_cancel(connection->engine, &connection->timer);
    engine_task_cancel(connection->engine, &connection->out.flush);
    iwarp_move_input(connection, to);
    connection->iwarp->bytes_held -= connection->out.held;
    to->bytes_held += connection->out.held;
    util_list_remove(&connection->node);
    util_list_append(&to->connections, &connection->node);
    connection->iwarp = to;
    connection->engine = connection->stream.engine = to->engine;
    engine_now(to->engine);
    if (flush)
        engine_task_when_idle(to->engine, &connection->out.flush);
}

void iwarp_drop_qp(struct iwarp_connection *connection)
{
    if (connection->qp)
        connection->qp->transport_state = NULL;
    connection->qp = NULL;
    iwarp_stream_detach(&connection->stream);
}

/* TIME_WAIT inherits the option, and only then lets another id bind the port. */
static void allow_reuse(int fd, bool on)
{
    util_set_option(fd, SOL_SOCKET, SO_REUSEADDR, on);
}

/* SO_REUSEADDR lets other sockets in while the id still holds the port, so a second one holds it.
 */
static void keep_port(struct iwarp_connection *connection)
{
    struct sockaddr_storage local = {0};
    socklen_t size = sizeof(local);

    if (!connection->stream.terms.initiator || connection->released || connection->port_keeper >= 0)
        return;
    util_syscall(SYS_getsockname, connection->watch.fd, (long)&local, (long)&size, 0, 0);
    connection->port_keeper = util_socket(local.ss_family, SOCK_STREAM);
    allow_reuse(connection->port_keeper, true);
    util_syscall(SYS_bind, connection->port_keeper, (long)&local, size, 0, 0);
    allow_reuse(connection->port_keeper, false);
}

/* When our FIN may go, or 0 for at once. */
static uint64_t choose_fin_time(const struct iwarp_connection *connection)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);

    if (connection->state != IWARP_OPEN || connection->in.ended ||
        host_is_local(&connection->path.destination))
        return 0;
    util_syscall(SYS_getsockopt, connection->watch.fd, IPPROTO_TCP, TCP_INFO, (long)&info,
                 (long)&size);
    uint64_t quiet = info.tcpi_last_data_recv * UTIL_MS;

    if (quiet >= QUIET_BEFORE_FIN)
        return 0;
    verbs_count_accommodation(connection->device, connection->qp, VERBS_DELAYED_FIN);
    return engine_now(connection->engine) + QUIET_BEFORE_FIN - quiet;
}

static void end_stream(struct iwarp_connection *connection)
{
    struct iwarp_stream *stream = &connection->stream;

    if (stream->state == IWARP_REFUSING) {
        /* Earlier Reads get their answers, as far as the socket has room for them. */
        connection->out.muted = false;
        iwarp_transmit(connection);
        iwarp_send_terminate(connection);
    }

    struct verbs_qp *qp = connection->qp;

    iwarp_drop_qp(connection);
    if (qp)
        verbs_qp_fail(qp, stream->terminate.event);
}

void iwarp_end(struct iwarp_connection *connection, int error, const char *format, ...)
{
    enum iwarp_state state = connection->state;
    char reason[IWARP_REASON_SIZE];

    if (state >= IWARP_CLOSING)
        return;
    connection->fin_time = choose_fin_time(connection);
    if (iwarp_is_streaming(connection))
        end_stream(connection);
    iwarp_drop_qp(connection);
    connection->state = state <= IWARP_CONNECTING ? IWARP_DONE : IWARP_CLOSING;
    connection->deadline =
        state <= IWARP_CONNECTING ? UTIL_NEVER : engine_now(connection->engine) + LINGER;
    UTIL_FORMAT(reason, format);
    iwarp_report(connection, &(struct iwarp_event){
                                 .type = state == IWARP_OPEN ? IWARP_CLOSED : IWARP_FAILED,
                                 .error = error,
                                 .reason = reason,
                             });
}

static bool has_unsent(const struct iwarp_connection *connection)
{
    int bytes = 0;

    if (connection->state != IWARP_OPEN && connection->state != IWARP_CLOSING)
        return false;
    util_syscall(SYS_ioctl, connection->watch.fd, SIOCOUTQNSD, (long)&bytes, 0, 0);
    return bytes > 0 || connection->out.held;
}

static void destroy(struct iwarp_connection *connection)
{
    iwarp_drop_qp(connection);
    iwarp_clear_input(connection);
    iwarp_clear_output(connection);
    engine_timer_cancel(connection->engine, &connection->timer);
    engine_unwatch(connection->engine, &connection->watch);
    util_close(&connection->watch.fd);
    util_close(&connection->port_keeper);
    util_list_remove(&connection->node);
    free(connection);
}

static void go_on_closing(struct iwarp_connection *connection)
{
    iwarp_clear_input(connection);
    if (connection->in.ended || connection->engine->time >= connection->fin_time)
        connection->fin_time = 0;
    if (!connection->out.stopped) {
        allow_reuse(connection->watch.fd, true);
        keep_port(connection);
    }
    /* A stopped peer on this host still gets what has been reported as sent. */
    if (connection->deadline && connection->engine->time >= connection->deadline &&
        connection->device->port_active && !connection->in.ended &&
        host_is_local(&connection->path.destination) && has_unsent(connection))
        connection->deadline = connection->engine->time + LINGER;
    if (!connection->out.stopped && !connection->out.held && !connection->fin_time &&
        connection->device->port_active) {
        capture_stream_close(&connection->tap, false);
        util_syscall(SYS_shutdown, connection->watch.fd, SHUT_WR, 0, 0, 0);
        connection->out.stopped = true;
    }
    if ((connection->out.stopped && connection->in.ended) ||
        connection->engine->time >= connection->deadline) {
        connection->state = IWARP_DONE;
        connection->deadline = UTIL_NEVER;
        iwarp_clear_output(connection);
        capture_stream_close(&connection->tap, true);
        /* An initiator's id still holds its port. */
        if (connection->stream.terms.initiator)
            allow_reuse(connection->watch.fd, false);
        util_close(&connection->port_keeper);
    }
}

static uint32_t wanted_events(const struct iwarp_connection *connection)
{
    uint32_t events = connection->out.more ? EPOLLOUT : 0;

    if (!connection->device->port_active || connection->state == IWARP_DONE ||
        connection->state == IWARP_REFUSED)
        return 0;
    if (connection->state == IWARP_CONNECTING)
        return EPOLLOUT;
    if (connection->state == IWARP_AWAITING_PROGRAM || connection->stream.in.needs_receive ||
        connection->in.ended)
        return events;
    return events | EPOLLIN;
}

static void rearm_timer(struct iwarp_connection *connection)
{
    bool holds_fin = connection->state == IWARP_CLOSING && connection->fin_time;
    uint64_t deadline = holds_fin ? connection->fin_time : connection->deadline;

    if (UTIL_UNLIKELY(!connection->device->port_active && connection->state != IWARP_DONE)) {
        deadline = engine_now(connection->engine) + PORT_CHECK;
    } else if (UTIL_UNLIKELY(connection->out.held || connection->stream.in.needs_receive)) {
        uint64_t output = iwarp_output_deadline(connection);
        uint64_t input = iwarp_receive_deadline(connection);

        deadline = UTIL_MIN(deadline, UTIL_MIN(output, input));
    }
    engine_timer_set(connection->engine, &connection->timer,
                     UTIL_UNLIKELY(has_unreported(connection)) ? 0 : deadline);
}

static int rearm(struct iwarp_connection *connection)
{
    uint32_t events = wanted_events(connection);

    connection->watch.data = connection->state >= IWARP_AWAITING_RTR;
    rearm_timer(connection);
    /* epoll reports a hang-up even to those who ask for nothing. */
    if (!events) {
        engine_unwatch(connection->engine, &connection->watch);
        return 0;
    }
    return engine_watch(connection->engine, &connection->watch, events);
}

static bool can_go(const struct iwarp_connection *connection)
{
    return connection->released && (connection->state == IWARP_DONE ||
                                    (connection->out.stopped && !has_unsent(connection)));
}

void iwarp_leave(struct iwarp_connection *connection)
{
    if (connection->depth > 1) {
        connection->depth--;
        return;
    }
    if (UTIL_UNLIKELY(iwarp_is_streaming(connection) && connection->stream.state != IWARP_RUNNING))
        iwarp_end(connection, -ECONNRESET, "it ended before the peer was ready to receive");
    else if (UTIL_UNLIKELY(connection->state < IWARP_AWAITING_REQUEST && !connection->qp))
        iwarp_end(connection, -ECONNABORTED, "the QP was destroyed, reset or moved to ERR");
    if (UTIL_UNLIKELY(connection->state == IWARP_CLOSING))
        go_on_closing(connection);

    int error = rearm(connection);

    if (UTIL_UNLIKELY(error)) {
        iwarp_end(connection, error, "its socket cannot be watched: %s", strerror(-error));
        connection->deadline = 0;
        go_on_closing(connection);
        rearm(connection);
    }
    connection->depth = 0;
    if (UTIL_UNLIKELY(can_go(connection))) {
        capture_stream_close(&connection->tap, true);
        allow_reuse(connection->watch.fd, true);
        iwarp_discard_input(connection);
        destroy(connection);
    }
}

static bool on_ready(struct engine_watch *watch, uint32_t events)
{
    struct iwarp_connection *connection = UTIL_CONTAINER(watch, struct iwarp_connection, watch);
    bool writable = connection->out.more && events != EPOLLIN;
    bool work = true;

    iwarp_enter(connection);
    if (UTIL_UNLIKELY(!connection->device->port_active)) {
        work = false;
    } else if (UTIL_UNLIKELY(connection->state == IWARP_CONNECTING)) {
        iwarp_tcp_connected(connection);
    } else {
        bool received = events != EPOLLOUT && watch->events & EPOLLIN && iwarp_receive(connection);

        if (writable || (received && !connection->out.more))
            iwarp_transmit(connection);
        work = received || writable;
    }
    iwarp_leave(connection);
    return work;
}

/* This process may have been stopped, while what it waits for came in good time. */
static void catch_up(struct iwarp_connection *connection)
{
    enum iwarp_state state = connection->state;

    if (state == IWARP_CONNECTING && iwarp_tcp_is_up(connection))
        iwarp_tcp_connected(connection);
    else if (state == IWARP_AWAITING_REPLY || state == IWARP_AWAITING_REQUEST ||
             (state == IWARP_AWAITING_RTR && !connection->stream.in.needs_receive))
        iwarp_receive(connection);
}

static void on_timer(struct engine_timer *timer)
{
    struct iwarp_connection *connection = UTIL_CONTAINER(timer, struct iwarp_connection, timer);

    iwarp_enter(connection);
    report_late(connection);
    if (connection->engine->time >= connection->deadline && connection->device->port_active)
        catch_up(connection);
    if (connection->state < IWARP_CLOSING && connection->engine->time >= connection->deadline)
        iwarp_setup_expired(connection);
    if (connection->device->port_active) {
        iwarp_resume(connection);
        iwarp_transmit(connection);
    }
    iwarp_leave(connection);
}

void iwarp_disconnect(struct iwarp_connection *connection)
{
    iwarp_enter(connection);
    connection->callback = NULL;
    if (connection->state == IWARP_AWAITING_PROGRAM)
        iwarp_reject(connection, &(struct iwarp_offer){0});
    iwarp_transmit(connection);
    iwarp_end(connection, 0, "the program closed it");
    iwarp_leave(connection);
}

void iwarp_release(struct iwarp_connection *connection)
{
    iwarp_enter(connection);
    connection->released = true;
    util_close(&connection->port_keeper);
    iwarp_disconnect(connection);
    iwarp_leave(connection);
}

/* The CM drops its handles without calling iwarp_release. */
static void on_fork(struct engine_hooks *hooks)
{
    struct iwarp_device *iwarp = UTIL_CONTAINER(hooks, struct iwarp_device, hooks);

    for_each_connection (connection, iwarp)
        destroy(connection);
    iwarp->exiting = false;
}

static bool holds_up_exit(const struct iwarp_connection *connection)
{
    struct pollfd socket = {connection->watch.fd, POLLRDHUP, 0};
    /* Within a host, what has been sent has arrived. */
    long question = host_is_local(&connection->path.destination) ? SIOCOUTQNSD : SIOCOUTQ;
    int bytes = 0;

    if ((connection->state != IWARP_OPEN && connection->state != IWARP_CLOSING) ||
        poll(&socket, 1, 0))
        return false;
    util_syscall(SYS_ioctl, socket.fd, question, (long)&bytes, 0, 0);
    return bytes > 0 || engine_now(connection->engine) < connection->fin_time;
}

static const struct iwarp_connection *first_to_hold_up_exit(const struct iwarp_device *iwarp)
{
    for_each_connection (connection, iwarp)
        if (holds_up_exit(connection))
            return connection;
    return NULL;
}

/*
 * A request completes when the kernel has its bytes. They would be lost if the peer's next bytes
 * met a closed socket, so the process stays until they are out and its FIN may go, or the peer
 * ends. The engine's thread serves the connections meanwhile.
 */
static void on_exit_of_process(struct engine_hooks *hooks)
{
    struct iwarp_device *iwarp = UTIL_CONTAINER(hooks, struct iwarp_device, hooks);
    struct engine *engine = iwarp->device->engine;
    uint64_t tell_time = engine_now(engine) + EXIT_WORTH_TELLING;

    iwarp->exiting = true;
    for_each_connection (connection, iwarp)
        connection->fin_time = connection->fin_time ?: choose_fin_time(connection);
    for (const struct iwarp_connection *slow; (slow = first_to_hold_up_exit(iwarp));) {
        if (engine->time >= tell_time) {
            verbs_count_accommodation(iwarp->device, slow->qp, VERBS_STOPPED_PEER);
            util_log("waiting to exit: %s has yet to take data whose requests have completed",
                     util_endpoint_text(&slow->path.destination, slow->path.destination_port).text);
            tell_time = UTIL_NEVER;
        }
        engine_sleep(engine, UTIL_MS);
    }
    iwarp->exiting = false;
    for_each_connection (connection, iwarp) {
        iwarp_clear_output(connection);
        iwarp_discard_input(connection);
        allow_reuse(connection->watch.fd, true);
        capture_stream_close(&connection->tap, false);
    }
}

static struct iwarp_device *new_state(struct verbs_device *device, struct engine *engine)
{
    struct iwarp_device *iwarp = util_malloc_apart(sizeof(*iwarp));

    if (!iwarp)
        return NULL;
    memset(iwarp, 0, offsetof(struct iwarp_device, input));
    iwarp->device = device;
    iwarp->engine = engine;
    iwarp->root = device->transport_state ?: iwarp;
    util_list_init(&iwarp->connections);
    iwarp_init_input(iwarp);
    return iwarp;
}

int iwarp_attach(struct verbs_device *device, const struct iwarp_settings *settings)
{
    struct iwarp_device *iwarp = new_state(device, device->engine);

    if (!iwarp)
        return -ENOMEM;
    iwarp->settings = *settings;
    iwarp->hooks = (struct engine_hooks){.forked = on_fork, .exiting = on_exit_of_process};
    engine_add_hooks(device->engine, &iwarp->hooks);
    device->transport_state = iwarp;
    return 0;
}

int iwarp_serve(struct verbs_device *device, struct engine *engine)
{
    struct iwarp_device *last = device->transport_state;

    while (last->engine != engine && last->sibling)
        last = last->sibling;
    if (last->engine == engine)
        return 0;
    last->sibling = new_state(device, engine);
    return last->sibling ? 0 : -ENOMEM;
}

struct iwarp_connection *iwarp_adopt(struct verbs_device *device, int fd, iwarp_callback *callback,
                                     void *owner)
{
    struct iwarp_connection *connection = malloc(sizeof(*connection));

    if (!connection) {
        util_close(&fd);
        return NULL;
    }
    *connection = (struct iwarp_connection){
        .watch = {.ready = on_ready, .fd = fd},
        .iwarp = device->transport_state,
        .device = device,
        .engine = device->engine,
        .timer.expired = on_timer,
        .deadline = UTIL_NEVER,
        .callback = callback,
        .owner = owner,
        .port_keeper = -1,
    };
    util_list_init(&connection->in.waiter);
    iwarp_init_output(connection);
    util_list_append(&connection->iwarp->connections, &connection->node);
    return connection;
}
