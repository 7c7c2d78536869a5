#include "device/broker/client.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/host/host.h"
#include "common/host/user.h"
#include "common/util/log.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/broker/launch.h"
#include "device/broker/protocol.h"
#include "device/broker/scope.h"
#include "device/engine/engine.h"
#include "device/engine/pause.h"

#define JOIN_PATIENCE (10 * UTIL_SECOND)
#define EXIT_PATIENCE (2 * UTIL_SECOND)
#define SHORTEST_REJOIN_PAUSE (20 * UTIL_MS)
#define LONGEST_REJOIN_PAUSE (5 * UTIL_SECOND)

enum {
    MESSAGES_PER_ROUND = 32,
    MAX_DEPARTURES = 4, /* more than bad luck explains */
    MAX_CLASHES = 8,
    CONNECTION_BUFFER = 1 << 20,
};

/* A message that the connection had no room for. */
struct unsent {
    struct util_list node;
    struct broker_message message;
};

struct broker_client {
    struct engine *engine;
    struct engine_hooks hooks;
    const struct in6_addr *address; /* the device's main one, unless it has all the host's */
    bool confined;
    unsigned holds;
    bool joining; /* a thread is taking the first hold, and has let go of the lock */
    struct broker_lease lease;
    int port_error; /* why the lease has no UDP socket */
    int parked;     /* keeps all the UDP sockets open, should the broker die */
    int tap;
    uint32_t broker_file_limit; /* if that was why it refused us */
    struct util_list unsent;
    struct engine_watch connection;
    struct engine_timer rejoin;
    uint64_t last_rejoin, rejoin_pause;
    struct util_table standing; /* the messages that a new broker must hear again */
    struct broker_receiver *receiver;
    void (*tap_arrived)(int fd);
    bool complained;
    struct broker_holders *holders; /* if it has an address */
    pthread_mutex_t holders_lock;   /* a leaf */
    struct {
        struct broker_message request;
        void (*done)(void *context, unsigned engine); /* NULL while there is no request */
        void *context;
    } steering;
};

/* Returns false once the deadline has passed. With no descriptor it only pauses. It lets go of the
 * lock meanwhile. */
static bool wait_for(struct broker_client *client, int fd, short events, uint64_t deadline)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    uint64_t now = util_now();

    if (now >= deadline)
        return false;
    struct timespec time = util_timespec(fd < 0 ? UTIL_MS : deadline - now);
    struct engine_lock entry = engine_suspend(client->engine);
    util_syscall(SYS_ppoll, (long)&wanted, 1, (long)&time, 0, 0);
    engine_resume(client->engine, entry);
    return true;
}

static void drop_unsent(struct broker_client *client)
{
    util_list_for_each (unsent, &client->unsent, struct unsent, node)
        free(unsent);
    util_list_init(&client->unsent);
}

static void disconnect(struct broker_client *client)
{
    drop_unsent(client);
    engine_unwatch(client->engine, &client->connection);
    util_close(&client->connection.fd);
}

/* Brokers that keep dying are started ever more slowly. */
static void lose_broker(struct broker_client *client)
{
    bool recent = engine_now(client->engine) < client->last_rejoin + UTIL_SECOND;

    disconnect(client);
    client->rejoin_pause =
        recent ? UTIL_MIN(2 * client->rejoin_pause + SHORTEST_REJOIN_PAUSE, LONGEST_REJOIN_PAUSE)
               : 0;
    engine_timer_set(client->engine, &client->rejoin, client->engine->time + client->rejoin_pause);
}

static int file_for(struct broker_client *client, enum broker_type type)
{
    return type == BROKER_REJOIN ? client->parked
           : type == BROKER_TAP  ? client->tap
           : type == BROKER_ACKS ? client->lease.acks_fd
                                 : -1;
}

/* Returns false if the message must be tried again. */
static bool try_to_send(struct broker_client *client, struct broker_message *message)
{
    int fd = client->connection.fd;
    int error =
        broker_send(fd, message, (struct broker_files){{file_for(client, message->type), -1}});

    /* To hang up over the limit on descriptors in flight would disconnect every peer. */
    if (error == -ETOOMANYREFS)
        error = broker_send(fd, message, BROKER_NO_FILES);
    /* A broker that has gone shows as the end of its messages. */
    return error != -EAGAIN && error != -ENOBUFS && error != -ENOMEM;
}

static void send_unsent(struct broker_client *client)
{
    util_list_for_each (unsent, &client->unsent, struct unsent, node) {
        if (!try_to_send(client, &unsent->message))
            return;
        util_list_remove(&unsent->node);
        free(unsent);
    }
    engine_watch(client->engine, &client->connection, EPOLLIN);
}

/*
 * It never waits. While there is no broker it does nothing: the next one hears what still stands.
 * No connection is made while the broker is paused, so what queues up is bounded.
 */
static void tell_with(struct broker_client *client, struct broker_message *message)
{
    if (client->connection.fd < 0 ||
        (util_list_empty(&client->unsent) && try_to_send(client, message)))
        return;
    struct unsent *unsent = malloc(sizeof(*unsent));
    if (!unsent)
        return;
    unsent->message = *message;
    util_list_append(&client->unsent, &unsent->node);
    engine_watch(client->engine, &client->connection, EPOLLIN | EPOLLOUT);
}

static void tell(struct broker_client *client, enum broker_type type, uint32_t key)
{
    tell_with(client, &(struct broker_message){.type = type, .key = key});
}

static void on_exit_of_process(struct engine_hooks *hooks)
{
    struct broker_client *client = UTIL_CONTAINER(hooks, struct broker_client, hooks);
    uint64_t deadline = util_now() + EXIT_PATIENCE;

    while (!util_list_empty(&client->unsent) && wait_for(client, -1, 0, deadline))
        send_unsent(client);
}

static int reach_broker(struct broker_client *client)
{
    int fd = broker_reach(client->lease.label, client->lease.scope);

    if (fd >= 0)
        util_set_option(fd, SOL_SOCKET, SO_SNDBUF, CONNECTION_BUFFER);
    return fd;
}

static void share_acks(struct broker_client *client)
{
    if (client->lease.acks)
        tell(client, BROKER_ACKS, 0);
}

static uint64_t standing_key(enum broker_type type, uint32_t key)
{
    return (uint64_t)type << 32 | key;
}

static int send_standing(struct broker_client *client, const struct broker_message *message)
{
    uint64_t key = standing_key(message->type, message->key);
    struct broker_message *copy =
        util_table_put_copy(&client->standing, key, message, sizeof(*message));

    if (!copy)
        return -ENOMEM;
    tell_with(client, copy);
    return 0;
}

static void withdraw(struct broker_client *client, enum broker_type type, enum broker_type opposite,
                     uint32_t key)
{
    struct broker_message *message = util_table_remove(&client->standing, standing_key(type, key));

    if (message)
        tell(client, opposite, key);
    free(message);
}

/* It does not wait for the new broker: the lease goes on as it is. */
static void rejoin(struct engine_timer *timer)
{
    struct broker_client *client = UTIL_CONTAINER(timer, struct broker_client, rejoin);
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    int fd = reach_broker(client);

    client->last_rejoin = engine_now(client->engine);
    client->connection.fd = fd < 0 ? -1 : fd;
    if (fd < 0 || engine_watch(client->engine, &client->connection, EPOLLIN)) {
        lose_broker(client);
        return;
    }
    tell(client, BROKER_REJOIN, client->lease.prefix);
    share_acks(client);
    util_table_for_each (slot, &client->standing)
        tell_with(client, slot->value);
    if (client->tap >= 0)
        tell(client, BROKER_TAP, 0);
    tell(client, BROKER_READY, 0);
    if (client->steering.done)
        tell_with(client, &client->steering.request);
    if (client->receiver)
        client->receiver->replaced(client->receiver);
}

static void finish_steering(struct broker_client *client, int *fd)
{
    const struct broker_message *request = &client->steering.request;
    void (*done)(void *context, unsigned engine) = client->steering.done;

    if (request->key && client->lease.further_fds[request->key] < 0) {
        client->lease.further_fds[request->key] = *fd;
        *fd = -1;
    }
    verbs_for_each_lane (lane, request->lanes)
        client->lease.steered[lane] = (uint8_t)request->key;
    client->steering.done = NULL;
    done(client->steering.context, request->key);
}

static void take(struct broker_client *client, const struct broker_message *message,
                 struct broker_files *files)
{
    if (message->type == BROKER_STEER && client->steering.done)
        finish_steering(client, &files->fd[0]);
    if (message->type == BROKER_PACKET && client->receiver)
        client->receiver->packet(client->receiver, &message->packet);
    if (message->type == BROKER_TAP && client->tap_arrived && files->fd[0] >= 0) {
        client->tap_arrived(files->fd[0]);
        files->fd[0] = -1;
    }
    broker_close_files(files);
}

static bool on_ready(struct engine_watch *watch, uint32_t events)
{
    struct broker_client *client = UTIL_CONTAINER(watch, struct broker_client, connection);
    struct broker_message message;
    struct broker_files files;

    if (events & EPOLLOUT)
        send_unsent(client);
    for (unsigned i = 0; i < MESSAGES_PER_ROUND && watch->fd >= 0; i++) {
        int error = broker_receive(watch->fd, &message, &files);

        if (error == -EAGAIN)
            return i > 0;
        if (!error || error == -EMFILE)
            take(client, &message, &files);
        else
            lose_broker(client);
    }
    return true;
}

/* A random start keeps a dead process's late packets away from the next one. */
static int take_prefix(struct broker_client *client)
{
    unsigned count = BROKER_SOCKETS - 1, start = util_random() % count;
    int fd = -EADDRINUSE;

    for (unsigned i = 0; i < count && fd == -EADDRINUSE; i++) {
        client->lease.prefix = 1 + (start + i) % count;
        struct util_unix_name name =
            broker_prefix_name(client->lease.label, client->lease.scope, client->lease.prefix);
        fd = util_unix_bind(SOCK_SEQPACKET, &name);
    }
    if (fd < 0)
        return fd == -EADDRINUSE ? -EUSERS : fd;
    client->lease.prefix_fd = fd;
    return 0;
}

static int await_welcome(struct broker_client *client, uint64_t deadline)
{
    struct broker_message message;
    struct broker_files files;

    for (;;) {
        int error = broker_receive(client->connection.fd, &message, &files);

        if (error == -EAGAIN) {
            if (!wait_for(client, client->connection.fd, POLLIN, deadline))
                return -ETIMEDOUT;
        } else if (error) {
            return error;
        } else if (message.type == BROKER_WELCOME) {
            client->port_error = (int)message.key;
            client->lease.udp_fd = files.fd[0];
            client->parked = files.fd[1];
            return 0;
        } else if (message.type == BROKER_FULL) {
            client->broker_file_limit = message.key;
            return -EMFILE;
        } else if (message.type == BROKER_TAP) {
            take(client, &message, &files);
        }
    }
}

/* Gives -EINPROGRESS if a broker was just coming, and -EPIPE if one has just gone. */
static int join_once(struct broker_client *client, uint64_t deadline)
{
    int fd = reach_broker(client);

    if (fd < 0)
        return fd;
    client->connection.fd = fd;
    struct broker_message hello = {.type = BROKER_HELLO, .key = client->lease.prefix};
    int error = broker_send(fd, &hello, BROKER_NO_FILES);
    /* A broker that has hung up may have said why. */
    if (!error || error == -EPIPE)
        error = await_welcome(client, deadline);
    if (!error)
        return engine_watch(client->engine, &client->connection, EPOLLIN);
    disconnect(client);
    return error == -ECONNRESET ? -EPIPE : error;
}

static int join_under_label(struct broker_client *client, uint64_t deadline)
{
    int error = take_prefix(client);

    if (error)
        return error;
    for (unsigned departures = 0; departures < MAX_DEPARTURES; departures += error == -EPIPE) {
        error = join_once(client, deadline);
        if ((error != -EINPROGRESS && error != -EPIPE) || !wait_for(client, -1, 0, deadline))
            break;
    }
    return error == -EINPROGRESS ? -ETIMEDOUT : error;
}

static int join(struct broker_client *client)
{
    uint64_t deadline = util_now() + JOIN_PATIENCE;
    int error = -EACCES;

    client->broker_file_limit = 0;
    /* Another user may choose the same label at the same time. */
    for (unsigned clashes = 0; error == -EACCES && clashes < MAX_CLASHES; clashes++) {
        util_close(&client->lease.prefix_fd);
        struct engine_lock entry = engine_suspend(client->engine);
        const struct in6_addr *scope = broker_choose_scope(client->address, client->confined);
        uint64_t label = broker_choose_label(scope);
        engine_resume(client->engine, entry);
        client->lease.scope = scope;
        client->lease.label = label;
        error = join_under_label(client, deadline);
    }
    if (!error) {
        client->lease.acks = broker_acks_create(&client->lease.acks_fd);
        share_acks(client);
    }
    return error;
}

/* The port goes first, so that it is free by the time the broker sees its last client go. */
static void leave(struct broker_client *client)
{
    engine_unwatch(client->engine, &client->connection);
    engine_timer_cancel(client->engine, &client->rejoin);
    util_close(&client->lease.udp_fd);
    for (unsigned i = 0; i < ENGINE_MAX; i++)
        util_close(&client->lease.further_fds[i]);
    memset(client->lease.steered, 0, sizeof(client->lease.steered));
    client->steering.done = NULL;
    util_close(&client->parked);
    util_close(&client->connection.fd);
    util_close(&client->lease.prefix_fd);
    util_close(&client->lease.acks_fd);
    broker_acks_unmap(client->lease.acks);
    client->lease.acks = NULL;
    drop_unsent(client);
    util_table_free_all(&client->standing);
    client->joining = false;
    client->holds = 0;
    client->tap = -1;
}

static void on_fork(struct engine_hooks *hooks)
{
    leave(UTIL_CONTAINER(hooks, struct broker_client, hooks));
}

int broker_attach(struct verbs_device *device, bool confined)
{
    struct broker_client *client = device->broker = malloc(sizeof(*client));

    if (!client)
        return -ENOMEM;
    *client = (struct broker_client){
        .engine = device->engine,
        .hooks = {.forked = on_fork, .exiting = on_exit_of_process},
        .address = device->shares_host ? &verbs_main_address(device)->address : NULL,
        .confined = confined,
        .lease = {.udp_fd = -1, .prefix_fd = -1, .acks_fd = -1},
        .parked = -1,
        .tap = -1,
        .connection = {.ready = on_ready, .fd = -1},
        .rejoin.expired = rejoin,
        .holders_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    memset(client->lease.further_fds, -1, sizeof(client->lease.further_fds));
    client->holders = client->address ? calloc(1, sizeof(*client->holders)) : NULL;
    if (client->address && !client->holders)
        return -ENOMEM;
    util_list_init(&client->unsent);
    engine_add_hooks(client->engine, &client->hooks);
    return 0;
}

static bool first_complaint(struct broker_client *client)
{
    bool first = !client->complained;

    client->complained = true;
    return first;
}

static void complain_of_broker(struct broker_client *client, int error)
{
    if (error == -EUSERS)
        util_log("%d of your processes use RoCE on this host already, which is the limit",
                 BROKER_SOCKETS - 1);
    else if (client->broker_file_limit)
        util_log("the broker can serve no more processes: it has the limit of %u open files from "
                 "the program that started it; raise that program's `ulimit -Hn`",
                 client->broker_file_limit);
    else if (error == -EAGAIN)
        util_log("cannot start the broker: the limit on processes (`ulimit -u`, or the cgroup's) "
                 "is reached; RoCE needs it, and --transport iwarp does not");
    else if (error == -EPROTO)
        util_log("another release of Verbena is running your RoCE programs on this host; end them, "
                 "or use a network namespace");
    else
        util_log("cannot start or reach the broker, %s: %s; RoCE needs it, and --transport iwarp "
                 "does not",
                 broker_program(), error == -EPIPE ? "it ends at once" : strerror(-error));
}

static void complain_of_port(struct broker_client *client, bool fatal)
{
    const char *outcome =
        fatal ? "no RoCE packet can arrive" : "RoCE reaches only your own programs on this host";

    if (client->port_error == EADDRINUSE)
        util_log(
            "UDP port %d is taken (by another user, or the kernel's rxe), so %s; give each side "
            "its own --address, use a network namespace, or use --transport iwarp",
            VERBENA_ROCE_PORT, outcome);
    else
        util_log("cannot open UDP port %d (%s), so %s", VERBENA_ROCE_PORT,
                 strerror(client->port_error), outcome);
}

int broker_hold(struct broker_client *client, bool needs_udp, const struct broker_lease **lease)
{
    while (client->joining)
        engine_sleep(client->engine, UTIL_MS);
    client->joining = !client->holds;
    int error = client->joining ? join(client) : 0;
    client->joining = false;
    if (error) {
        if (first_complaint(client))
            complain_of_broker(client, error);
        leave(client);
        return error;
    }
    client->holds++;
    if (client->lease.udp_fd < 0 && first_complaint(client))
        complain_of_port(client, needs_udp);
    if (client->lease.udp_fd < 0 && needs_udp) {
        broker_release(client);
        return -EADDRINUSE;
    }
    *lease = &client->lease;
    return 0;
}

void broker_release(struct broker_client *client)
{
    if (client->holds && !--client->holds)
        leave(client);
}

bool broker_is_held(const struct broker_client *client)
{
    return client->holds;
}

bool broker_steer(struct broker_client *client, uint64_t lanes, unsigned engine,
                  void (*done)(void *context, unsigned engine), void *context)
{
    _Static_assert(VERBS_LANES == 64 && VERBS_LANE_SHIFT == 10, "as the broker steers");

    if (client->steering.done)
        return false;
    client->steering.request =
        (struct broker_message){.type = BROKER_STEER, .key = engine, .lanes = lanes};
    client->steering.done = done;
    client->steering.context = context;
    tell_with(client, &client->steering.request);
    return true;
}

/* A broker that is confined to an address gets that address's packets; else the host's does. */
static const struct in6_addr *scope_of(struct broker_client *client, const struct in6_addr *address)
{
    struct util_unix_name name = broker_lock_name(client->lease.label, address);
    const struct in6_addr *own = client->lease.scope;

    return (own && util_address_equal(own, address)) || util_unix_name_is_held(&name) ? address
                                                                                      : NULL;
}

int broker_connect_prefix(struct broker_client *client, const struct in6_addr *address,
                          uint8_t prefix)
{
    struct util_unix_name name =
        broker_prefix_name(client->lease.label, scope_of(client, address), prefix);

    return broker_connect(&name);
}

int broker_accept_prefix(struct broker_client *client)
{
    return broker_accept(client->lease.prefix_fd);
}

bool broker_prefix_is_vacant(struct broker_client *client, const struct in6_addr *address,
                             uint8_t prefix)
{
    const struct in6_addr *own = client->lease.scope;
    struct util_unix_name name = broker_prefix_name(client->lease.label, own, prefix);
    bool ours = own ? util_address_equal(own, address)
                    : host_is_local(address) && !scope_of(client, address);

    return ours && !util_unix_name_is_held(&name);
}

int broker_check_destination(struct broker_client *client, struct engine *engine,
                             struct broker_holder *holder, const struct in6_addr *address,
                             bool local)
{
    const struct in6_addr *own = client->lease.scope;

    if (client->lease.udp_fd < 0)
        return -EACCES;
    if (!own || util_address_equal(own, address))
        return 0;
    if (engine_now(engine) < holder->check_time)
        return holder->verdict;
    pthread_mutex_lock(&client->holders_lock);
    int verdict = broker_holder_check(client->holders, holder, address, local, engine_now(engine));
    pthread_mutex_unlock(&client->holders_lock);
    return verdict;
}

int broker_offer_tap(struct broker_client *client, int fd)
{
    if (!client->holds)
        return -ENOTCONN;
    client->tap = fd;
    tell(client, BROKER_TAP, 0);
    return 0;
}

void broker_on_tap(struct broker_client *client, void (*arrived)(int fd))
{
    client->tap_arrived = arrived;
}

void broker_set_receiver(struct broker_client *client, struct broker_receiver *receiver)
{
    client->receiver = receiver;
}

int broker_mark_bound(struct broker_client *client, uint64_t service_id)
{
    uint64_t label = client->holds ? client->lease.label : host_outer_uid(geteuid());
    struct util_unix_name name =
        broker_bound_name(label, client->confined ? client->address : NULL, service_id);

    return util_unix_bind(SOCK_SEQPACKET, &name);
}

int broker_listen(struct broker_client *client, uint32_t key, const struct broker_service *service)
{
    return send_standing(
        client, &(struct broker_message){.type = BROKER_LISTEN, .key = key, .service = *service});
}

void broker_unlisten(struct broker_client *client, uint32_t key)
{
    withdraw(client, BROKER_LISTEN, BROKER_UNLISTEN, key);
}

void broker_send_on_exit(struct broker_client *client, uint32_t key,
                         const struct broker_packet *packet)
{
    send_standing(client,
                  &(struct broker_message){.type = BROKER_ON_EXIT, .key = key, .packet = *packet});
}

void broker_cancel_on_exit(struct broker_client *client, uint32_t key)
{
    withdraw(client, BROKER_ON_EXIT, BROKER_CANCEL, key);
}

void broker_route(struct broker_client *client, const struct broker_packet *packet)
{
    /* The CM sends again what is dropped here. */
    if (util_list_empty(&client->unsent))
        tell_with(client, &(struct broker_message){.type = BROKER_PACKET, .packet = *packet});
}
