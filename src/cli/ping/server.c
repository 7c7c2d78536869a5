/*
 * A thread for each client, with verbs objects of its own.
 *
 * A client may name any address as its own, so the server never takes its word. It sends only to
 * the peer of the control connection, or in answer to a probe that came from that address. Since a
 * source can be forged, those answers are few and no larger than the probe until a probe returns
 * the cookie that they carry.
 */
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>

#include "cli/ping/host.h"
#include "cli/ping/ping.h"
#include "common/util/clock.h"
#include "common/util/log.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define MAX_CLIENTS 16
#define MAX_CLIENTS_PER_ADDRESS 4
#define HELLO_TIME (5 * UTIL_SECOND)
#define IDLE_TIME (30 * UTIL_SECOND)
#define SESSION_TIME (300 * UTIL_SECOND)
#define RATE_PERIOD (100 * UTIL_MS)
#define EVENTS_PER_PERIOD 1000 /* probes and requests; a client sends half as many */

struct path {
    struct ping_message opening; /* its client's end, as the client gave it */
    struct ping_target target;
    uint64_t cookie;
    uint32_t arrived, dscp, greetings;
    int error;
};

struct session {
    struct server *server;
    unsigned seat;
    int fd;
    struct in6_addr peer;
    uint64_t token;
    struct ping_host host;
    struct path paths[PING_MAX_PATHS];
    unsigned path_count;
    struct rdma_cm_id *listener; /* for the path that was opened last */
};

struct server {
    pthread_mutex_t lock;
    struct session *seats[MAX_CLIENTS];
};

static const struct ping_gid *gid_of(const struct session *session, const struct path *path)
{
    return &session->host.gids.items[path->opening.gid];
}

static void send_echo(struct session *session, struct path *path, struct ping_probe echo,
                      unsigned size)
{
    const struct ping_message *client = &path->opening;

    if (!path->error && !path->target.ah && gid_of(session, path)->kind != PING_IWARP)
        path->error = ping_target_open(&path->target, &session->host, client->gid, &client->address,
                                       (uint16_t)client->lid, client->dscp);
    echo.cookie = path->cookie;
    if (!path->error && path->target.queue)
        ping_send_probe(&path->target, &echo, size);
}

static void greet(struct session *session, struct path *path, struct ping_probe echo)
{
    if (path->greetings == PING_GREETINGS)
        return;
    path->greetings++;
    send_echo(session, path, echo, sizeof(echo));
}

static void take_probe(struct session *session, const struct ping_arrival *arrival)
{
    uint32_t number = ntohl(arrival->probe.path);

    if (arrival->probe.token != session->token || number >= session->path_count)
        return;
    struct path *path = &session->paths[number];
    const struct ping_gid *gid = gid_of(session, path);
    if (arrival->queue != path->target.queue || arrival->size > gid->mtu ||
        !ping_came_from(arrival, gid->kind, &path->opening.address, (uint16_t)path->opening.lid))
        return;
    path->arrived++;
    /* One packet that was rewritten is enough. */
    if (path->dscp == PING_NO_DSCP || path->dscp == path->opening.dscp)
        path->dscp = ping_arrival_dscp(arrival, gid);
    if (arrival->probe.cookie == path->cookie)
        send_echo(session, path, arrival->probe, arrival->size);
    else
        greet(session, path, arrival->probe);
}

static void close_listener(struct session *session)
{
    ping_iwarp_close(session->listener);
    session->listener = NULL;
}

static void open_path(struct session *session, struct ping_message *message)
{
    struct path *path = &session->paths[session->path_count++];

    *path = (struct path){.opening = *message,
                          .target = {session->host.gid_queues[message->gid], NULL, message->qpn},
                          .cookie = util_random(),
                          .dscp = PING_NO_DSCP};
    const struct ping_gid *gid = gid_of(session, path);
    close_listener(session);
    path->error = -(int)gid->error;
    if (!path->error && ping_is_routable(gid))
        path->error = ping_check_route(&gid->address, &message->address);
    if (!path->error && gid->kind == PING_IWARP)
        path->error = ping_iwarp_listen(&gid->address, &session->listener);
    message->port = session->listener ? ntohs(rdma_get_src_port(session->listener)) : 0;
}

static void accept_path(struct session *session)
{
    struct ping_host *host = &session->host;

    if (session->listener && !ping_iwarp_accept(host, session->listener, session->token))
        session->paths[session->path_count - 1].target.queue = &host->queues[host->queue_count - 1];
    close_listener(session);
}

/* Turns a request into its reply. */
static int take_request(struct session *session, struct ping_message *message)
{
    if (message->request == PING_OPEN && message->path == session->path_count &&
        message->path < PING_MAX_PATHS && message->gid < session->host.gids.count &&
        message->dscp < 64)
        open_path(session, message);
    else if (message->request == PING_OPEN || message->path >= session->path_count ||
             message->request == PING_HELLO || message->request > PING_HAIL)
        return -EPROTO;
    struct path *path = &session->paths[message->path];
    if (message->request == PING_ACCEPT)
        accept_path(session);
    if (message->request == PING_HAIL && gid_of(session, path)->kind == PING_ROCE_V2 &&
        util_address_equal(&path->opening.address, &session->peer))
        greet(session, path,
              (struct ping_probe){
                  .token = session->token, .path = htonl(message->path), .step = UINT32_MAX});
    message->error = -path->error;
    message->count = path->arrived;
    message->dscp = path->dscp;
    return 0;
}

static void converse(struct session *session)
{
    uint64_t now = util_now(), end = now + SESSION_TIME, deadline = now + IDLE_TIME, period = now;
    struct ping_arrival arrival;
    struct ping_message message;

    for (unsigned events = 1; util_now() < deadline; events++) {
        int error = ping_receive_probe(&session->host, session->fd, deadline, &arrival);

        if (!error)
            take_probe(session, &arrival);
        else if (error != -EAGAIN || ping_receive_message(session->fd, &message, deadline) ||
                 take_request(session, &message) ||
                 ping_send_message(session->fd, message, deadline))
            return;
        now = util_now();
        deadline = UTIL_MIN(end, now + IDLE_TIME);
        if (events % EVENTS_PER_PERIOD)
            continue;
        if (now < period + RATE_PERIOD)
            ping_await(-1, 0, period + RATE_PERIOD);
        period = util_now();
    }
}

static void welcome(struct session *session)
{
    struct ping_host *host = &session->host;

    session->token = util_random();
    struct ping_message hello = {
        .request = PING_HELLO, .error = -ping_host_open(host), .token = session->token};
    uint64_t deadline = util_now() + IDLE_TIME;

    hello.count = host->gids.count;
    if (!ping_send_message(session->fd, hello, deadline) && !hello.error &&
        !ping_send_gids(session->fd, &host->gids, deadline))
        converse(session);
    close_listener(session);
    for (unsigned i = 0; i < session->path_count; i++)
        if (session->paths[i].target.ah)
            ibv_destroy_ah(session->paths[i].target.ah);
    ping_host_close(host);
    util_log("%s tried %u path%s", util_address_text(&session->peer).text, session->path_count,
             session->path_count == 1 ? "" : "s");
}

static void end_session(struct session *session)
{
    pthread_mutex_lock(&session->server->lock);
    session->server->seats[session->seat] = NULL;
    pthread_mutex_unlock(&session->server->lock);
    util_close(&session->fd);
    free(session);
}

static void *run_session(void *context)
{
    struct session *session = context;
    struct ping_message hello;

    if (!ping_receive_message(session->fd, &hello, util_now() + HELLO_TIME) &&
        hello.request == PING_HELLO)
        welcome(session);
    end_session(session);
    return NULL;
}

/* NULL if there is no room for this peer. */
static struct session *take_seat(struct server *server, const struct in6_addr *peer)
{
    unsigned same = 0, seat = MAX_CLIENTS;

    pthread_mutex_lock(&server->lock);
    for (unsigned i = 0; i < MAX_CLIENTS; i++) {
        if (!server->seats[i])
            seat = i;
        else
            same += util_address_equal(&server->seats[i]->peer, peer);
    }
    struct session *session =
        seat < MAX_CLIENTS && same < MAX_CLIENTS_PER_ADDRESS ? calloc(1, sizeof(*session)) : NULL;
    if (session) {
        session->server = server;
        session->seat = seat;
        session->peer = *peer;
        server->seats[seat] = session;
    }
    pthread_mutex_unlock(&server->lock);
    return session;
}

static void admit(struct server *server, int fd, const struct in6_addr *peer)
{
    struct session *session = take_seat(server, peer);
    pthread_t thread;

    if (!session) {
        ping_send_message(fd, (struct ping_message){.request = PING_HELLO, .error = EUSERS}, 0);
        util_close(&fd);
        return;
    }
    session->fd = fd;
    if (pthread_create(&thread, NULL, run_session, session))
        end_session(session);
    else
        pthread_detach(thread);
}

static int listen_on(const struct sockaddr_storage *address)
{
    int fd = socket(address->ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0), yes = 1, no = 0;

    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
    if (!bind(fd, (const struct sockaddr *)address, sizeof(*address)) && !listen(fd, SOMAXCONN))
        return fd;
    int error = -errno;
    util_close(&fd);
    return error;
}

static bool has_usable_port(void)
{
    struct ping_host *host = calloc(1, sizeof(*host));
    int error = host ? ping_host_open(host) : -ENOMEM;

    if (error)
        util_log("cannot use this host's RDMA devices: %s", strerror(-error));
    if (host)
        ping_host_close(host);
    free(host);
    return !error;
}

void ping_serve(const struct sockaddr_storage *wanted)
{
    struct server server = {.lock = PTHREAD_MUTEX_INITIALIZER};
    struct sockaddr_storage address = *wanted;
    uint16_t port;
    struct in6_addr ip = util_address_of((struct sockaddr *)&address, &port);

    if (!has_usable_port())
        return;
    int listener = listen_on(&address);
    if (listener == -EAFNOSUPPORT && IN6_IS_ADDR_UNSPECIFIED(&ip)) {
        ip = util_address_from_ipv4(&(in_addr_t){INADDR_ANY});
        util_socket_address(&address, &ip, port);
        listener = listen_on(&address);
    }
    if (listener < 0) {
        util_log("cannot listen on TCP %s: %s", util_endpoint_text(&ip, port).text,
                 strerror(-listener));
        return;
    }
    getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)});
    ip = util_address_of((struct sockaddr *)&address, &port);
    util_log("listening on TCP %s; on the other host, run 'verbena ping' with this one's name",
             util_endpoint_text(&ip, port).text);
    for (;;) {
        int fd = accept4(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)},
                         SOCK_NONBLOCK | SOCK_CLOEXEC);

        if (fd < 0) {
            ping_await(-1, 0, util_now() + RATE_PERIOD); /* such as for want of descriptors */
            continue;
        }
        ip = util_address_of((struct sockaddr *)&address, NULL);
        admit(&server, fd, &ip);
    }
}
