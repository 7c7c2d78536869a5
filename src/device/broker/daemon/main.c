/*
 * verbena-broker [ADDRESS]: serves one user on one host, or on one of its addresses. A client
 * starts it, with the listening socket as descriptor 3, and it leaves after the last client. It
 * never waits for a client.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/host/host.h"
#include "common/host/user.h"
#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/broker/daemon/final_acks.h"
#include "device/broker/daemon/port.h"
#include "device/broker/daemon/router.h"
#include "device/broker/holder.h"

#define LINGER (100 * UTIL_MS)
#define PORT_PATIENCE \
    (400 * UTIL_MS) /* for a broker that is lingering, or a client that is dying */
#define SURVIVOR_PATIENCE (2 * UTIL_SECOND)
#define RETRY_PAUSE (10 * UTIL_MS)

enum {
    MAX_CLIENTS = 2 * BROKER_SOCKETS,
    FILES_PER_CLIENT = 3, /* its connection, its pidfd and its UDP socket */
    SPARE_FILES = 12,
    PLENTY_OF_FILES = 1024, /* for every socket and client at once */
    PACKETS_PER_ROUND = 64,
    MESSAGES_PER_ROUND = 1024, /* more than a connection holds */
    CONNECTION_BUFFER = 1 << 20,
};

struct client {
    int fd;         /* -1 in a free slot */
    int process;    /* a pidfd, since a child that it made with clone may keep `fd` open */
    uint8_t prefix; /* 0 until it has said hello */
    bool waiting;   /* for its welcome */
    bool reading;
    struct broker_claim steering; /* its prefix is set while a BROKER_STEER awaits its answer */
    const struct broker_acks *acks;
    int tap;
    uint64_t tap_serial; /* of its offer */
    uint64_t taps_sent;  /* it has had the offers up to this serial */
};

static struct {
    const struct in6_addr *scope;
    uint64_t label, started;
    struct broker_port port;
    int port_error;
    struct broker_router router;
    struct broker_final_acks final_acks;
    struct broker_holders holders;
    uint32_t file_limit;
    uint64_t admit_time; /* after a failed accept */
    struct client clients[MAX_CLIENTS];
    unsigned slots; /* those beyond are free */
    struct client *by_prefix[BROKER_SOCKETS];
    bool awaited[BROKER_SOCKETS]; /* held by a process that may be an earlier broker's client */
    uint64_t tap_serial;
} broker;

#define for_each_client(each)                                                             \
    for (struct client * (each) = broker.clients; (each) < broker.clients + broker.slots; \
         (each)++)                                                                        \
        if ((each)->fd >= 0)

static void read_client(struct client *client);

static void drop(struct client *client)
{
    /* Before its disconnects, which flush what the peer has not completed. */
    if (client->acks)
        broker_final_acks_add(&broker.final_acks, client->acks, util_now());
    client->acks = NULL;
    if (client->prefix) {
        broker.by_prefix[client->prefix] = NULL;
        broker_router_disconnect(&broker.router, client->prefix);
    }
    util_close(&client->fd);
    util_close(&client->process);
    util_close(&client->tap);
    client->prefix = 0;
}

/* Survivors */

static bool prefix_is_held(unsigned prefix)
{
    struct util_unix_name name = broker_prefix_name(broker.label, broker.scope, prefix);

    return util_unix_name_is_held(&name);
}

static bool prefix_is_in_use(unsigned prefix)
{
    return broker.by_prefix[prefix] || prefix_is_held(prefix);
}

/* Until the clients of a dead broker are back, neither the port nor a message is known to be lost.
 */
static bool awaiting_survivors(void)
{
    if (util_now() >= broker.started + SURVIVOR_PATIENCE)
        return false;
    for (unsigned prefix = 1; prefix < BROKER_SOCKETS; prefix++) {
        if (broker.awaited[prefix] && prefix_is_held(prefix))
            return true;
        broker.awaited[prefix] = false;
    }
    return false;
}

/* Packets */

/* What a full connection drops, the CM sends again. */
static void deliver(uint8_t prefix, const struct broker_packet *packet)
{
    struct broker_message message = {.type = BROKER_PACKET, .packet = *packet};

    broker_send(broker.by_prefix[prefix]->fd, &message, BROKER_NO_FILES);
}

static bool listener_is_coming(const struct broker_packet *packet)
{
    struct verbena_cm request;

    if (!broker_packet_parse(packet, &request) || !request.service_id)
        return false;
    struct util_unix_name anywhere = broker_bound_name(broker.label, NULL, request.service_id);
    struct util_unix_name confined =
        broker_bound_name(broker.label, &packet->route.destination, request.service_id);
    return util_unix_name_is_held(&anywhere) || util_unix_name_is_held(&confined);
}

/* A packet that is neither routed nor refused is sent again by the peer. */
static void route(const struct broker_packet *packet)
{
    if (broker_router_route(&broker.router, packet) || listener_is_coming(packet))
        return;
    /* A listener's claim may have been sent before this packet, and still be unread. */
    for_each_client(client) read_client(client);
    if (!broker_router_route(&broker.router, packet) && !awaiting_survivors())
        broker_router_refuse(&broker.router, packet);
}

/* It speaks to whichever broker serves the address. */
static bool may_send_to(const struct in6_addr *address)
{
    return !broker.scope || util_address_equal(address, broker.scope) ||
           !broker_holder_check(&broker.holders, &(struct broker_holder){0}, address,
                                host_is_local(address), util_now());
}

static void send_packet(const struct verbena_route *route, const uint8_t *packet, size_t length)
{
    if (broker.port.open && may_send_to(&route->destination))
        broker_port_send(&broker.port, route, packet, length);
}

static void transmit(const struct broker_packet *packet)
{
    /* The kernel does not route to an address that the host has lost, whose programs go on. */
    if (broker.port.open &&
        !(util_address_equal(&packet->route.source, &packet->route.destination) &&
          !host_has_address(&packet->route.source)))
        send_packet(&packet->route, packet->bytes, sizeof(packet->bytes));
    else
        route(packet);
}

static void read_port(void)
{
    struct broker_packet packet;
    int error = 0;

    for (unsigned i = 0; i < PACKETS_PER_ROUND && error != -EAGAIN; i++) {
        error = broker_port_receive(&broker.port, &packet);
        if (!error)
            route(&packet);
    }
}

/* Clients */

static bool assign_prefix(struct client *client, uint32_t prefix)
{
    if (client->prefix || !prefix || prefix >= BROKER_SOCKETS)
        return false;
    /* The prefix has changed hands, so its last holder has gone: read its last messages. */
    struct client *old = broker.by_prefix[prefix];
    if (old)
        read_client(old);
    if (broker.by_prefix[prefix])
        drop(old);
    client->prefix = prefix;
    broker.by_prefix[prefix] = client;
    broker.router.claims[prefix].present = true;
    return true;
}

/* Takes the descriptor out of *file if it keeps it. Returns false for a breach of the protocol. */
static bool handle(struct client *client, const struct broker_message *message, int *file)
{
    if (message->type == BROKER_HELLO || message->type == BROKER_REJOIN) {
        if (!assign_prefix(client, message->key))
            return false;
    } else if (!client->prefix) {
        return false;
    }
    switch (message->type) {
    case BROKER_HELLO:
        client->waiting = true;
        UTIL_FALLTHROUGH;
    case BROKER_READY:
        broker.awaited[client->prefix] = false;
        return true;
    case BROKER_REJOIN:
        if (!broker.port.open && *file >= 0 && broker_port_adopt(&broker.port, *file))
            *file = -1;
        return true;
    case BROKER_ACKS:
        broker_acks_unmap(client->acks);
        client->acks = broker_acks_map(*file);
        return true;
    case BROKER_PACKET:
        route(&message->packet);
        return true;
    case BROKER_STEER:
        client->steering = (struct broker_claim){message->lanes, client->prefix, message->key};
        return true;
    case BROKER_TAP:
        util_close(&client->tap);
        client->tap = *file;
        client->tap_serial = ++broker.tap_serial;
        *file = -1;
        return true;
    default:
        return broker_router_note(&broker.router, client->prefix, message);
    }
}

static void read_client(struct client *client)
{
    struct broker_message message;
    struct broker_files files;

    if (client->reading)
        return;
    client->reading = true;
    for (unsigned i = 0; i < MESSAGES_PER_ROUND && client->fd >= 0; i++) {
        int error = broker_receive(client->fd, &message, &files);

        if (error == -EAGAIN)
            break;
        /* The client tells the mismatch from our version in any message. */
        if (error == -EPROTO)
            broker_send(client->fd, &(struct broker_message){.type = BROKER_WELCOME},
                        BROKER_NO_FILES);
        if ((error && error != -EMFILE) || !handle(client, &message, &files.fd[0]))
            drop(client);
        broker_close_files(&files);
    }
    client->reading = false;
}

static void admit(void)
{
    int fd = broker_accept(BROKER_LOCK_FD);
    unsigned free = 0;

    while (free < broker.slots && broker.clients[free].fd >= 0)
        free++;
    /* The connection that could not be accepted keeps the lock readable. */
    if (fd < 0 && fd != -EACCES && fd != -EAGAIN)
        broker.admit_time = util_now() + RETRY_PAUSE;
    if (fd < 0)
        return;
    if (free == MAX_CLIENTS || SPARE_FILES + FILES_PER_CLIENT * (free + 1) > broker.file_limit) {
        if (free < MAX_CLIENTS)
            broker_send(fd, &(struct broker_message){.type = BROKER_FULL, .key = broker.file_limit},
                        BROKER_NO_FILES);
        util_close(&fd);
        return;
    }
    util_set_option(fd, SOL_SOCKET, SO_SNDBUF, CONNECTION_BUFFER);
    broker.clients[free] = (struct client){.fd = fd, .process = host_peer_process(fd), .tap = -1};
    broker.slots = UTIL_MAX(broker.slots, free + 1);
}

/* Returns false if the connection was full. The next try repeats some, which does no harm. */
static bool send_taps(struct client *client)
{
    if (client->taps_sent == broker.tap_serial)
        return true;
    for_each_client(owner)
    {
        if (owner->tap >= 0 && owner->tap_serial > client->taps_sent &&
            broker_send(client->fd, &(struct broker_message){.type = BROKER_TAP},
                        (struct broker_files){{owner->tap, -1}}) == -EAGAIN)
            return false;
    }
    client->taps_sent = broker.tap_serial;
    return true;
}

/* Tries for the port, and returns whether a new client should be told the outcome. */
static bool port_is_settled(void)
{
    if (!broker.port.open)
        broker.port_error = -broker_port_open(&broker.port);
    return broker.port_error != EADDRINUSE || broker.port.open ||
           (util_now() >= broker.started + PORT_PATIENCE && !awaiting_survivors());
}

static void welcome(struct client *client)
{
    struct broker_message message = {.type = BROKER_WELCOME};
    struct broker_files files = BROKER_NO_FILES;
    int fd = broker.port.open ? broker_port_lease(&broker.port, client->prefix, prefix_is_in_use)
                              : -broker.port_error;

    if (fd >= 0)
        files = (struct broker_files){{fd, broker.port.parked}};
    else
        message.key = -fd;
    client->waiting = false;
    if (broker_send(client->fd, &message, files))
        drop(client);
}

/* A full connection has it tried again, which does no harm. */
static void steer(struct client *client)
{
    struct broker_claim claim = client->steering;
    struct broker_message answer = {
        .type = BROKER_STEER, .key = claim.engine, .lanes = claim.lanes};
    int fd = broker.port.open && (!claim.engine || broker.file_limit >= PLENTY_OF_FILES)
                 ? broker_port_steer(&broker.port, claim, prefix_is_in_use)
                 : -1;
    bool with_socket = claim.engine && fd >= 0;

    if ((with_socket && !broker_send(client->fd, &answer, (struct broker_files){{fd, -1}})) ||
        broker_send(client->fd, &answer, BROKER_NO_FILES) != -EAGAIN)
        client->steering.prefix = 0;
}

/* The loop */

/* Does the work that no descriptor signals. Returns its next deadline. */
static uint64_t run_timers(uint64_t now)
{
    uint64_t next = UTIL_NEVER;

    for_each_client(client)
    {
        if (client->prefix && send_taps(client) && client->waiting && port_is_settled())
            welcome(client);
        if (client->prefix && client->steering.prefix)
            steer(client);
        if (client->prefix && (client->waiting || client->steering.prefix))
            next = now + RETRY_PAUSE;
    }
    if (now < broker.admit_time)
        next = UTIL_MIN(next, broker.admit_time);
    uint64_t acks = broker_final_acks_run(&broker.final_acks, now);
    uint64_t exit_messages = broker_router_run(&broker.router, now);
    return UTIL_MIN(next, UTIL_MIN(acks, exit_messages));
}

static void serve(uint64_t now, uint64_t deadline)
{
    enum {
        LOCK,
        PORT,
        FIRST_CLIENT
    };
    struct pollfd watched[FIRST_CLIENT + 2 * MAX_CLIENTS] = {
        [LOCK] = {now < broker.admit_time ? -1 : BROKER_LOCK_FD, POLLIN, 0},
        [PORT] = {broker.port.open ? broker.port.sockets[0] : -1, POLLIN, 0},
    };
    unsigned slots = broker.slots;
    struct pollfd *processes = &watched[FIRST_CLIENT + slots];

    for (unsigned i = 0; i < slots; i++) {
        const struct client *client = &broker.clients[i];
        bool owed = client->prefix && client->taps_sent != broker.tap_serial;

        watched[FIRST_CLIENT + i] = (struct pollfd){client->fd, POLLIN | (owed ? POLLOUT : 0), 0};
        processes[i] = (struct pollfd){client->process, POLLIN, 0};
    }
    int timeout = deadline == UTIL_NEVER ? -1 : (int)((deadline - now + UTIL_MS - 1) / UTIL_MS);
    if (poll(watched, FIRST_CLIENT + 2 * slots, timeout) <= 0)
        return;
    for (unsigned i = 0; i < slots; i++) {
        if (watched[FIRST_CLIENT + i].revents || processes[i].revents)
            read_client(&broker.clients[i]);
        if (processes[i].revents)
            drop(&broker.clients[i]);
    }
    if (watched[PORT].revents)
        read_port();
    if (watched[LOCK].revents)
        admit();
}

static bool has_clients(void)
{
    while (broker.slots && broker.clients[broker.slots - 1].fd < 0)
        broker.slots--;
    return broker.slots;
}

static void run(void)
{
    uint64_t leave_at = UTIL_NEVER;

    for (;;) {
        uint64_t now = util_now(), next = run_timers(now);

        if (has_clients() || next != UTIL_NEVER)
            leave_at = UTIL_NEVER;
        else if (leave_at == UTIL_NEVER)
            leave_at = now + LINGER;
        else if (now >= leave_at)
            return;
        serve(now, UTIL_MIN(next, leave_at));
    }
}

/* Lets go of the starter's descriptors and directory, so that no pipe or mount waits for us. */
static void detach(void)
{
    closefrom(BROKER_LOCK_FD + 1);
    int null = open("/dev/null", O_RDWR);
    for (int fd = 0; fd < BROKER_LOCK_FD; fd++)
        if (null < 0 || dup2(null, fd) < 0)
            close(fd);
    if (null > BROKER_LOCK_FD)
        close(null);
    if (chdir("/"))
        return;
}

/* The starter's soft limits were meant for itself. Returns the new one. */
static rlim_t raise_limit(int resource)
{
    struct rlimit limit = {0};

    getrlimit(resource, &limit);
    setrlimit(resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return limit.rlim_max;
}

static void take_over_lock(void)
{
    struct sockaddr_un name = {0};

    getsockname(BROKER_LOCK_FD, (struct sockaddr *)&name, &(socklen_t){sizeof(name) - 1});
    broker.label = strtoull(name.sun_path + 1 + strlen("verbena-broker-"), NULL, 10);
    /* Clients see the credentials of the last process that listened, and the starter may end. */
    listen(BROKER_LOCK_FD, SOMAXCONN);
}

int main(int argc, char **argv)
{
    static struct in6_addr scope;

    if (util_get_option(BROKER_LOCK_FD, SOL_SOCKET, SO_ACCEPTCONN) <= 0 || argc > 2 ||
        (argc == 2 && !util_address_parse(argv[1], &scope))) {
        fputs("verbena-broker: Verbena starts this program itself, when RoCE needs it\n", stderr);
        return 2;
    }
    detach();
    broker.scope = argc == 2 ? &scope : NULL;
    take_over_lock();
    rlim_t files = raise_limit(RLIMIT_NOFILE);
    broker.file_limit = (uint32_t)UTIL_MIN(files, UINT32_MAX);
    raise_limit(RLIMIT_CPU);
    raise_limit(RLIMIT_AS);
    broker.port.scope = broker.scope;
    broker.final_acks.transmit = send_packet;
    util_list_init(&broker.final_acks.processes);
    broker.started = util_now();
    broker.router.deliver = deliver;
    broker.router.transmit = transmit;
    broker_router_init(&broker.router);
    for (unsigned prefix = 1; prefix < BROKER_SOCKETS; prefix++)
        broker.awaited[prefix] = true;
    run();
    /* Before the lock goes, so that the next broker finds the port free. */
    broker_port_close(&broker.port);
    return 0;
}
