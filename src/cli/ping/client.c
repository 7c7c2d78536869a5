/* Measures every path: first whether anything passes, then round trips and loss by size. */
#include <errno.h>
#include <stdlib.h>

#include "cli/ping/host.h"
#include "cli/ping/ping.h"
#include "common/util/clock.h"
#include "common/util/sys.h"

#define CONNECT_TIME (10 * UTIL_SECOND)
#define REPLY_TIME (30 * UTIL_SECOND)
#define PROBE_GAP (200 * UTIL_US) /* keeps well within the server's limit */
#define ECHO_TIME (10 * UTIL_MS)  /* then the next probe goes; a later echo still counts */
/* In all, longer than it takes to repeat a lost ARP request. */
#define GREETING_GAP (150 * UTIL_MS)
#define LAST_ECHO_TIME UTIL_SECOND
#define TCP_TIME (2 * UTIL_SECOND)
#define TCP_BATCH 64
#define MOST_ROUNDS 100
#define FEWEST_ROUNDS 20 /* also after which a size that never returns is given up */
#define PROBES_PER_SIZE 20000
#define NO_STEP UINT32_MAX

static const unsigned sizes[PING_SIZES] = {64, 256, 512, 1024, 2048, PING_MAX_SIZE};

struct client {
    struct ping_survey *survey;
    int fd;
    int error; /* of the control connection; once set, nothing more is done */
    uint64_t token;
    struct ping_host host;
    struct link {
        struct ping_target target; /* with no queue if nothing can be sent */
        uint64_t cookie;
        uint32_t arrived; /* by the server's last count */
    } links[PING_MAX_PATHS];
    unsigned outstanding; /* probes of the present size */
    uint32_t step;
    uint64_t last_sent_ns;
    bool last_answered;
};

#define each_path(number, client)                                                           \
    for (unsigned(number) = 0; !(client)->error && (number) < (client)->survey->path_count; \
         (number)++)

static void tell(struct client *client, struct ping_message request)
{
    if (!client->error)
        client->error = ping_send_message(client->fd, request, util_now() + REPLY_TIME);
}

static struct ping_message hear(struct client *client)
{
    struct ping_message reply;

    if (!client->error)
        client->error = ping_receive_message(client->fd, &reply, util_now() + REPLY_TIME);
    return client->error ? (struct ping_message){.dscp = PING_NO_DSCP} : reply;
}

static struct ping_message ask(struct client *client, enum ping_request request, unsigned number)
{
    tell(client, (struct ping_message){.request = request, .path = number});
    return hear(client);
}

static void take_echo(struct client *client, const struct ping_arrival *arrival)
{
    const struct ping_probe *echo = &arrival->probe;
    uint64_t time = util_now() - echo->sent_ns;
    uint32_t number = ntohl(echo->path);

    if (echo->token != client->token || number >= client->survey->path_count)
        return;
    struct ping_path *path = &client->survey->paths[number];
    uint32_t dscp = ping_arrival_dscp(arrival, path->local);

    /* A path that first answers while sizes are tried has missed the smaller ones. */
    path->returns |= client->step == NO_STEP;
    client->links[number].cookie = echo->cookie;
    client->last_answered |= echo->sent_ns == client->last_sent_ns;
    if (dscp != PING_NO_DSCP && (path->dscp_back < 0 || dscp != client->survey->dscp))
        path->dscp_back = (int)dscp;
    if (echo->step >= path->step_count)
        return;
    struct ping_step *step = &path->steps[echo->step];
    if (arrival->size != step->size || step->answered == step->sent)
        return;
    step->min_ns = step->answered++ ? UTIL_MIN(step->min_ns, time) : time;
    step->max_ns = UTIL_MAX(step->max_ns, time);
    step->total_ns += time;
    client->outstanding -= echo->step == client->step;
}

/* Takes echoes until `done`, which may be NULL, or the deadline. */
static void collect(struct client *client, uint64_t deadline, bool (*done)(const struct client *))
{
    struct ping_arrival arrival;

    /* Past the deadline it takes what is waiting, but a flood cannot keep it here. */
    for (unsigned late = 0; late < PING_MAX_PATHS && !(done && done(client)) &&
                            !ping_receive_probe(&client->host, -1, deadline, &arrival);
         late += util_now() > deadline)
        take_echo(client, &arrival);
}

static bool last_is_answered(const struct client *client)
{
    return client->last_answered;
}

static bool all_are_answered(const struct client *client)
{
    return !client->outstanding;
}

static bool is_silent(const struct client *client, unsigned number)
{
    return client->links[number].target.queue && !client->survey->paths[number].returns;
}

static bool none_is_silent(const struct client *client)
{
    each_path(number, client) if (is_silent(client, number)) return false;
    return true;
}

/* One at a time, so that neither end's receive queue overflows, however slow the other is. */
static void probe(struct client *client, unsigned number, unsigned size)
{
    struct link *link = &client->links[number];

    collect(client, client->last_sent_ns + PROBE_GAP, NULL);
    client->last_sent_ns = util_now();
    client->last_answered = false;
    ping_send_probe(&link->target,
                    &(struct ping_probe){client->token, link->cookie, client->last_sent_ns,
                                         htonl(number), client->step},
                    size);
    collect(client, client->last_sent_ns + (client->step == NO_STEP ? PROBE_GAP : ECHO_TIME),
            last_is_answered);
    if (!client->last_answered)
        ask(client, PING_COUNT, number);
}

/* Returns how many probes have arrived since the last count. */
static unsigned count_arrivals(struct client *client, unsigned number)
{
    struct ping_path *path = &client->survey->paths[number];
    struct ping_message reply = ask(client, PING_COUNT, number);
    unsigned fresh = reply.count - client->links[number].arrived;

    client->links[number].arrived = reply.count;
    path->arrives = reply.count;
    path->remote_error = (int)reply.error;
    path->dscp_there = reply.dscp < 64 ? (int)reply.dscp : -1;
    return fresh;
}

static int connect_iwarp(struct client *client, unsigned number, uint16_t port)
{
    const struct ping_path *path = &client->survey->paths[number];
    struct ping_host *host = &client->host;

    tell(client, (struct ping_message){.request = PING_ACCEPT, .path = number});
    int error = ping_iwarp_connect(host, &path->local->address, &path->remote->address, port,
                                   client->token);
    hear(client);
    if (!error)
        client->links[number].target.queue = &host->queues[host->queue_count - 1];
    return error;
}

static void open_path(struct client *client, unsigned number)
{
    struct ping_survey *survey = client->survey;
    struct ping_path *path = &survey->paths[number];
    const struct ping_gid *local = path->local, *remote = path->remote;
    struct ping_target target = {.qpn = remote->qpn};

    tell(client, (struct ping_message){.request = PING_OPEN,
                                       .path = number,
                                       .gid = remote - survey->remote.items,
                                       .lid = local->lid,
                                       .qpn = local->qpn,
                                       .dscp = survey->dscp,
                                       .address = local->address});
    struct ping_message reply = hear(client);
    path->remote_error = (int)reply.error;
    path->local_error = (int)local->error;
    if (!path->local_error && ping_is_routable(local))
        path->local_error = -ping_check_route(&local->address, &remote->address);
    if (client->error || path->local_error || path->remote_error)
        return;
    if (local->kind == PING_IWARP)
        path->local_error = -connect_iwarp(client, number, (uint16_t)reply.port);
    else
        path->local_error =
            -ping_target_open(&target, &client->host, local - survey->local.items, &remote->address,
                              (uint16_t)remote->lid, survey->dscp);
    if (target.ah)
        client->links[number].target = target;
}

static void find_live_paths(struct client *client)
{
    client->step = NO_STEP;
    for (int round = 0; round < PING_GREETINGS && !none_is_silent(client); round++) {
        each_path(number, client) if (is_silent(client, number)) probe(client, number, sizes[0]);
        collect(client, util_now() + GREETING_GAP, none_is_silent);
    }
    each_path(number, client) for (int i = 0; i < 3 && is_silent(client, number); i++)
        ask(client, PING_HAIL, number);
    collect(client, util_now() + LAST_ECHO_TIME, none_is_silent);
    each_path(number, client) count_arrivals(client, number);
}

static void try_size(struct client *client, uint32_t index)
{
    struct ping_path *paths = client->survey->paths;
    unsigned live = 0;

    client->step = index;
    client->outstanding = 0;
    each_path(number, client)
    {
        struct ping_path *path = &paths[number];

        if (ping_connects(path) && client->links[number].target.queue &&
            sizes[index] <= UTIL_MIN(path->local->mtu, path->remote->mtu)) {
            path->steps[path->step_count++].size = sizes[index];
            live++;
        }
    }
    for (unsigned round = 0;
         live && round < UTIL_MIN(MOST_ROUNDS, UTIL_MAX(FEWEST_ROUNDS, PROBES_PER_SIZE / live));
         round++) {
        each_path(number, client)
        {
            struct ping_step *step = &paths[number].steps[index];

            if (!step->size || (round >= FEWEST_ROUNDS && !step->answered))
                continue;
            step->sent++;
            client->outstanding++;
            probe(client, number, step->size);
        }
    }
    collect(client, util_now() + LAST_ECHO_TIME, all_are_answered);
    each_path(number, client)
    {
        struct ping_step *step = &paths[number].steps[index];
        unsigned arrived = step->size ? count_arrivals(client, number) : 0;

        step->arrived = UTIL_MIN(arrived, step->sent);
    }
}

/* If TCP passes between two addresses and RoCE does not, something filters it. A refusal passes. */
static void try_tcp(struct ping_survey *survey)
{
    struct sockaddr_storage to;
    uint16_t port;

    util_address_of((struct sockaddr *)&survey->server, &port);
    for (unsigned first = 0; first < survey->path_count; first += TCP_BATCH) {
        unsigned count = UTIL_MIN(TCP_BATCH, survey->path_count - first);
        struct ping_path *paths = survey->paths + first;
        int fds[TCP_BATCH];

        for (unsigned i = 0; i < count; i++) {
            const struct ping_path *path = &paths[i];
            bool asked = !path->named && !ping_connects(path) && ping_is_routable(path->local) &&
                         !path->local_error && !path->remote_error;

            util_socket_address(&to, &path->remote->address, port);
            fds[i] = asked ? ping_connect_start(&path->local->address, &to) : -ENOTCONN;
        }
        uint64_t deadline = util_now() + TCP_TIME;
        for (unsigned i = 0; i < count; i++) {
            int error = ping_connect_finish(fds[i], deadline);

            paths[i].tcp_passes = paths[i].named || !error || error == -ECONNREFUSED;
            if (fds[i] >= 0)
                util_close(&fds[i]);
        }
    }
}

static const char *advice_for(int error)
{
    switch (error) {
    case ECONNREFUSED:
        return "; run 'verbena ping --serve' there";
    case ENETUNREACH:
    case EHOSTUNREACH:
        return "; there is no route to it, or it is down";
    case ETIMEDOUT:
        return "; it is down, or a firewall drops this TCP port";
    case EPROTO:
        return "; what answers there is not this release's 'verbena ping --serve'";
    default:
        return "";
    }
}

static void fail(struct ping_survey *survey, const char *what, int error)
{
    uint16_t port;
    struct in6_addr address = util_address_of((struct sockaddr *)&survey->server, &port);

    snprintf(survey->problem, sizeof(survey->problem), "%s %s: %s%s", what,
             util_endpoint_text(&address, port).text, strerror(error), advice_for(error));
}

static bool meet(struct client *client)
{
    struct ping_survey *survey = client->survey;
    struct sockaddr_storage own = {0}, peer = {0};

    client->fd = ping_connect_start(NULL, &survey->server);
    client->error = ping_connect_finish(client->fd, util_now() + CONNECT_TIME);
    struct ping_message hello = ask(client, PING_HELLO, 0);
    if (!client->error && !hello.error)
        client->error =
            ping_receive_gids(client->fd, &survey->remote, hello.count, util_now() + REPLY_TIME);
    if (client->error)
        fail(survey, "cannot reach the server at TCP", -client->error);
    else if (hello.error)
        fail(survey, hello.error == EUSERS ? "try again later at" : "no RDMA device can be used at",
             (int)hello.error);
    if (*survey->problem)
        return false;
    client->token = hello.token;
    getsockname(client->fd, (struct sockaddr *)&own, &(socklen_t){sizeof(own)});
    getpeername(client->fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)});
    struct in6_addr ours = util_address_of((struct sockaddr *)&own, NULL);
    struct in6_addr theirs = util_address_of((struct sockaddr *)&peer, NULL);
    survey->local = client->host.gids;
    ping_choose_paths(survey, &ours, &theirs);
    return true;
}

static void measure(struct client *client)
{
    struct ping_survey *survey = client->survey;

    each_path(number, client) open_path(client, number);
    find_live_paths(client);
    for (uint32_t i = 0; i < PING_SIZES; i++)
        try_size(client, i);
    for (unsigned i = 0; i < survey->path_count; i++)
        if (client->links[i].target.ah)
            ibv_destroy_ah(client->links[i].target.ah);
    if (client->error) {
        fail(survey, "lost the control connection to", -client->error);
        survey->path_count = 0;
    }
}

void ping_measure(struct ping_survey *survey)
{
    struct client *client = calloc(1, sizeof(*client));
    int error = client ? ping_host_open(&client->host) : -ENOMEM;

    if (error)
        snprintf(survey->problem, sizeof(survey->problem),
                 "cannot use this host's RDMA devices: %s", strerror(-error));
    if (!client)
        return;
    client->survey = survey;
    client->fd = -1;
    if (!error && meet(client))
        measure(client);
    if (client->fd >= 0)
        util_close(&client->fd);
    ping_host_close(&client->host);
    free(client);
    try_tcp(survey);
}
