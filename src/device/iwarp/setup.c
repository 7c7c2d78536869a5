/* From a socket to a stream: TCP's connect, the MPA Request and Reply, and the first FPDU. */
#include <netinet/tcp.h>
#include <string.h>

#include "common/counters/counters.h"
#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/iwarp/connection.h"

enum {
    PEER_SECONDS = 10,    /* for what a peer's stack does by itself */
    PROGRAM_SECONDS = 20, /* for its program to accept */
    SILENCE_SECONDS = 30, /* for TCP to get anything through */
};

/*
 * Without an RTR message the responder may not send first, yet some programs do. siw drops the
 * connection if an FPDU arrives before it has read the Reply, so ours waits this long.
 */
#define RESPONDER_PAUSE (250 * UTIL_MS)

/*
 * Clients count on being slower than their server's listen: qperf's, and perftest's, whose server
 * replaces its listener after the first connection. So we retry for longer if we have a
 * connection to that port already.
 */
#define LISTENER_GRACE (200 * UTIL_MS)
#define KNOWN_LISTENER_GRACE (2 * UTIL_SECOND)
#define FIRST_RETRY (2 * UTIL_MS)

/* TCP gives a pair of endpoints out again only once the last connection's FIN is acknowledged. */
#define PREDECESSOR_GRACE (2 * UTIL_SECOND)

/*
 * siw starts to listen for FPDUs only after it has sent its Reply, and leaves one that comes too
 * soon unread until more arrives. So while such a responder is silent it gets a few empty Writes.
 */
#define FIRST_WAKE_UP (20 * UTIL_MS)
#define LAST_WAKE_UP (6 * UTIL_SECOND)

static void wait_in(struct iwarp_connection *connection, enum iwarp_state state, unsigned seconds)
{
    connection->state = state;
    connection->deadline =
        seconds ? engine_now(connection->engine) + seconds * UTIL_SECOND : UTIL_NEVER;
}

static int take_up_socket(struct iwarp_connection *connection, bool active)
{
    struct verbena_route *path = &connection->path;
    int fd = connection->watch.fd;
    int error = util_peer_endpoint(fd, &path->destination, &path->destination_port)
                    ?: util_local_endpoint(fd, &path->source, &path->source_port);

    if (error)
        return error;
    path->traffic_class = util_address_is_ipv4(&path->destination)
                              ? util_get_option(fd, IPPROTO_IP, IP_TOS)
                              : util_get_option(fd, IPPROTO_IPV6, IPV6_TCLASS);
    capture_stream_open(&connection->tap, path, active);
    util_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* Within a host nothing is lost: TCP waits only for a process that is stopped or starved. */
    if (!host_is_local(&path->destination))
        util_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000);
    return 0;
}

static void take_qp(struct iwarp_connection *connection, uint32_t number)
{
    connection->qp = verbs_qp_find(connection->device, number);
    connection->qp->transport_state = connection;
    iwarp_follow_qp(connection);
}

/* Adapters place an FPDU fastest if it fits in a segment. Within a host nothing is segmented. */
static uint32_t max_payload(const struct iwarp_connection *connection, bool markers)
{
    if (host_is_local(&connection->path.destination))
        return IWARP_MAX_PAYLOAD;
    return iwarp_payload_for(util_get_option(connection->watch.fd, IPPROTO_TCP, TCP_MAXSEG),
                             markers);
}

static bool start_stream(struct iwarp_connection *connection, const struct iwarp_terms *terms)
{
    const struct verbena_route *path = &connection->path;
    struct verbs_qp *qp = connection->qp;

    counters_qp_connect(&connection->device->counters, qp->counters, &path->destination, 0);
    qp->counters->link = COUNTERS_LINK_TCP;
    verbs_qp_connected(qp, path, terms->ord, terms->ird);
    if (!iwarp_stream_start(&connection->stream, qp, terms,
                            max_payload(connection, terms->markers)))
        return true;
    iwarp_end(connection, -ENOMEM, "memory is short");
    return false;
}

static void establish(struct iwarp_connection *connection, const struct iwarp_offer *offer)
{
    wait_in(connection, IWARP_OPEN, 0);
    iwarp_report(connection, &(struct iwarp_event){.type = IWARP_ESTABLISHED, .offer = offer});
}

/* The initiator */

/* Plans another connect, unless *first_failure, which it sets if need be, is `patience` ago. */
static bool retry(struct iwarp_connection *connection, uint64_t *first_failure, uint64_t patience)
{
    uint64_t now = engine_now(connection->engine);

    *first_failure = *first_failure ?: now;
    if (now - *first_failure >= patience)
        return false;
    connection->state = IWARP_REFUSED;
    connection->deadline = now + FIRST_RETRY + (now - *first_failure) / 4;
    return true;
}

static void fail_to_connect(struct iwarp_connection *connection, int error)
{
    if ((error == -ECONNREFUSED &&
         retry(connection, &connection->first_refusal,
               iwarp_has_sibling(connection) ? KNOWN_LISTENER_GRACE : LISTENER_GRACE)) ||
        (error == -EADDRNOTAVAIL && retry(connection, &connection->first_clash, PREDECESSOR_GRACE)))
        return;
    if (error == -EADDRNOTAVAIL)
        iwarp_end(connection, error, "TCP still has a connection between these two ports");
    else if (error == -ECONNREFUSED)
        iwarp_end(connection, error,
                  "nothing listens on the peer's TCP port; an iWARP client needs "
                  "a server that runs on iWARP too");
    else
        iwarp_end(connection, error, "TCP cannot connect: %s", strerror(-error));
}

static void dial(struct iwarp_connection *connection)
{
    const struct sockaddr nobody = {.sa_family = AF_UNSPEC};
    int fd = connection->watch.fd;

    if (connection->state == IWARP_REFUSED)
        util_syscall(SYS_connect, fd, (long)&nobody, sizeof(nobody), 0, 0);
    wait_in(connection, IWARP_CONNECTING, PEER_SECONDS);

    long error =
        util_syscall(SYS_connect, fd, (long)&connection->peer, sizeof(connection->peer), 0, 0);

    if (error && error != -EINPROGRESS)
        fail_to_connect(connection, (int)error);
    /* Within a host it is connected already, and the Request goes before a debugger can stop us. */
    else if (iwarp_tcp_is_up(connection))
        iwarp_tcp_connected(connection);
}

bool iwarp_tcp_is_up(const struct iwarp_connection *connection)
{
    return connection->device->port_active &&
           !util_peer_endpoint(connection->watch.fd, &(struct in6_addr){0}, NULL);
}

void iwarp_wait_longer(struct iwarp_connection *connection)
{
    iwarp_enter(connection);
    verbs_accommodate(connection->device, connection->qp, VERBS_STOPPED_PEER,
                      "the peer's process does not run");
    if (connection->state == IWARP_CONNECTING || connection->state == IWARP_AWAITING_REPLY ||
        connection->state == IWARP_AWAITING_RTR)
        wait_in(connection, connection->state, PROGRAM_SECONDS);
    iwarp_leave(connection);
}

void iwarp_connect(struct iwarp_connection *connection, const struct sockaddr *peer,
                   socklen_t peer_size, uint32_t qp_number, const struct iwarp_offer *offer)
{
    iwarp_enter(connection);
    take_qp(connection, qp_number);
    memcpy(&connection->peer, peer, peer_size);
    connection->stream.terms.initiator = true;
    connection->request = iwarp_make_request(&connection->iwarp->root->settings, offer);
    connection->request.private_data =
        memcpy(connection->private_data, offer->private_data, offer->private_length);
    dial(connection);
    iwarp_leave(connection);
}

void iwarp_tcp_connected(struct iwarp_connection *connection)
{
    int error = -util_get_option(connection->watch.fd, SOL_SOCKET, SO_ERROR);

    if (error || (error = take_up_socket(connection, true))) {
        fail_to_connect(connection, error);
        return;
    }
    if (connection->first_refusal)
        verbs_count_accommodation(connection->device, connection->qp, VERBS_LATE_LISTENER);
    wait_in(connection, IWARP_AWAITING_REPLY, PROGRAM_SECONDS);
    iwarp_send_frame(connection, &connection->request);
}

static void on_reply(struct iwarp_connection *connection, const struct verbena_mpa *reply)
{
    struct iwarp_offer offer = iwarp_offer_of(reply);
    struct iwarp_terms terms;

    if (reply->rejected) {
        iwarp_report(connection, &(struct iwarp_event){IWARP_FAILED, -ECONNRESET,
                                                       "the peer rejected the request", &offer});
        iwarp_end(connection, 0, "rejected");
        return;
    }

    uint16_t error = iwarp_read_reply(&connection->request, reply, &terms);

    if (!start_stream(connection, &terms))
        return;
    if (error) {
        connection->state = IWARP_AWAITING_RTR;
        iwarp_stream_refuse(&connection->stream, error, NULL, 0);
        iwarp_end(connection, -EPROTO, "the peer's MPA Reply asks for what we cannot give (%s)",
                  verbena_terminate_name(error));
        return;
    }
    establish(connection, &offer);
    /* siw never allows a Send as RTR, and within a host we are not quick enough to overtake it. */
    if (!reply->rtr_send && !host_is_local(&connection->path.destination)) {
        connection->wake_up_pause = FIRST_WAKE_UP;
        connection->deadline = engine_now(connection->engine) + FIRST_WAKE_UP;
    }
}

static void wake_responder(struct iwarp_connection *connection)
{
    struct iwarp_stream *stream = &connection->stream;

    connection->deadline = UTIL_NEVER;
    if (stream->in.heard)
        return;
    verbs_count_accommodation(connection->device, connection->qp, VERBS_SILENT_RESPONDER);
    if (!stream->out.rtr_due)
        stream->out.rtr_due = IWARP_RTR_WRITE;
    connection->wake_up_pause *= 4;
    if (connection->wake_up_pause <= LAST_WAKE_UP)
        connection->deadline = connection->engine->time + connection->wake_up_pause;
}

/* The responder */

int iwarp_await(struct iwarp_connection *connection)
{
    int error = take_up_socket(connection, false);

    if (error || (error = engine_watch(connection->engine, &connection->watch, EPOLLIN)))
        return error;
    wait_in(connection, IWARP_AWAITING_REQUEST, PEER_SECONDS);
    engine_timer_set(connection->engine, &connection->timer, connection->deadline);
    return 0;
}

static void on_request(struct iwarp_connection *connection, const struct verbena_mpa *request)
{
    struct iwarp_offer offer = iwarp_offer_of(request);

    wait_in(connection, IWARP_AWAITING_PROGRAM, 0);
    iwarp_report(connection, &(struct iwarp_event){.type = IWARP_REQUESTED, .offer = &offer});
}

void iwarp_accept(struct iwarp_connection *connection, uint32_t qp_number,
                  const struct iwarp_offer *offer)
{
    struct iwarp_terms terms;
    struct verbena_mpa reply =
        iwarp_make_reply(&connection->iwarp->root->settings, &connection->request, offer, &terms);

    iwarp_enter(connection);
    take_qp(connection, qp_number);
    if (start_stream(connection, &terms)) {
        iwarp_send_frame(connection, &reply);
        connection->out.muted = true;
        if (terms.rtr) {
            wait_in(connection, IWARP_AWAITING_RTR, PEER_SECONDS);
        } else {
            establish(connection, NULL);
            connection->deadline = engine_now(connection->engine) + RESPONDER_PAUSE;
        }
        if (iwarp_resume(connection))
            iwarp_transmit(connection);
    }
    iwarp_leave(connection);
}

static void send_rejection(struct iwarp_connection *connection, const struct iwarp_offer *offer)
{
    struct iwarp_terms terms;
    struct verbena_mpa reply =
        iwarp_make_reply(&connection->iwarp->root->settings, &connection->request, offer, &terms);

    reply.rejected = true;
    iwarp_send_frame(connection, &reply);
}

void iwarp_reject(struct iwarp_connection *connection, const struct iwarp_offer *offer)
{
    iwarp_enter(connection);
    connection->callback = NULL;
    if (connection->state == IWARP_AWAITING_PROGRAM)
        send_rejection(connection, offer);
    iwarp_end(connection, 0, "rejected");
    iwarp_leave(connection);
}

void iwarp_unmute(struct iwarp_connection *connection)
{
    connection->out.muted = false;
    connection->deadline = UTIL_NEVER;
    if (connection->state == IWARP_AWAITING_RTR)
        establish(connection, NULL);
}

/* Either side */

/* Ends the connection unless the program can be shown the frame. */
static bool check_frame(struct iwarp_connection *connection, const struct verbena_mpa *frame)
{
    if (frame->revision >= 1 && frame->private_length <= UINT8_MAX &&
        (!frame->reply || frame->revision <= 2))
        return true;
    if (!frame->reply)
        send_rejection(connection, &(struct iwarp_offer){0});
    if (frame->private_length > UINT8_MAX)
        iwarp_end(connection, -EMSGSIZE,
                  "the peer sent %u bytes of private data, and an event holds at most %u",
                  frame->private_length, UINT8_MAX);
    else
        iwarp_end(connection, -EPROTO, "the peer speaks MPA revision %u, and we 1 and 2",
                  frame->revision);
    return false;
}

size_t iwarp_read_frame(struct iwarp_connection *connection, const uint8_t *bytes, size_t count)
{
    bool reply = connection->state == IWARP_AWAITING_REPLY;
    struct verbena_mpa frame;
    int status = verbena_mpa_parse(&frame, bytes, count);

    if (status == VERBENA_CUT)
        return 0;

    bool valid = !status && frame.reply == reply;
    size_t size = valid ? frame.size : count;

    capture_stream_received(&connection->tap, bytes, size);
    iwarp_port_counters(connection)->rx_packets++;
    iwarp_port_counters(connection)->rx_bytes +=
        size + iwarp_outer_headers(&connection->path.destination);
    if (!valid) {
        iwarp_port_counters(connection)->malformed_packets++;
        iwarp_end(connection, -EPROTO,
                  "what the peer sent is not an MPA %s; is it an iWARP program?",
                  reply ? "Reply" : "Request");
        return size;
    }
    if (!reply) {
        connection->request = frame;
        connection->request.private_data = NULL;
    }
    if (check_frame(connection, &frame))
        (reply ? on_reply : on_request)(connection, &frame);
    return size;
}

void iwarp_setup_expired(struct iwarp_connection *connection)
{
    const char *down = connection->device->port_active ? "" : ", and our port is down";

    switch (connection->state) {
    case IWARP_REFUSED:
        dial(connection);
        break;
    case IWARP_CONNECTING:
        iwarp_end(connection, -ETIMEDOUT, "the peer's TCP did not answer in %d s%s", PEER_SECONDS,
                  down);
        break;
    case IWARP_AWAITING_REPLY:
        iwarp_end(connection, -ETIMEDOUT,
                  "the peer took the TCP connection, but neither accepted nor rejected in %d s%s",
                  PROGRAM_SECONDS, down);
        break;
    case IWARP_AWAITING_REQUEST:
        iwarp_end(connection, -ETIMEDOUT, "no whole MPA Request came in %d s%s", PEER_SECONDS,
                  down);
        break;
    case IWARP_AWAITING_RTR:
        iwarp_end(connection, -ETIMEDOUT,
                  "the peer's ready-to-receive message did not come in %d s%s", PEER_SECONDS, down);
        break;
    default:
        if (connection->stream.terms.initiator) {
            wake_responder(connection);
            break;
        }
        if (connection->qp && !verbs_sq_is_empty(connection->qp))
            verbs_accommodate(connection->device, connection->qp, VERBS_RESPONDER_FIRST,
                              "MPA lets a responder send only after the initiator has");
        iwarp_unmute(connection);
        break;
    }
}
