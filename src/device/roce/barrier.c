/*
 * Barriers travel between Unix datagram sockets, one for each process, as hints alone. Anybody can
 * bind a name, and a child can keep it after its process has died. So beside that socket stands a
 * listener, through which the kernel tells the user and the process.
 */
#include "device/roce/barrier.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/sock_diag.h>
#include <poll.h>
#include <stdio.h>

#include "common/host/cluster.h"
#include "common/host/user.h"
#include "common/util/hash.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "device/broker/protocol.h"

/*
 * A reply is lost if our socket is full, so a request is repeated. The interval doubles, since each
 * one that lies unread takes a share of our socket's buffer.
 */
#define FIRST_REPEAT (4 * UTIL_MS)
#define LEAST_INTERVAL UTIL_MS

enum {
    REQUEST = 1,
    REPLY = 2,
    MESSAGES_PER_ROUND = 16,
    SEND_BUFFER = 1024 * 1024,
};

/* The names that a peer may have, in the order in which they are tried. */
enum {
    HAS_PORT = 1,
    HOST_SCOPE = 2,
    CHOICES = 4,
};

#define BARRIER "barrier"
#define LISTENER "process"

/* A reply is its request, with the type and `drops` changed. */
struct message {
    uint16_t type, prefix;
    uint32_t drops; /* the datagrams that the replier's UDP socket has had no room for */
    uint64_t time, token;
    struct in6_addr address;
    struct util_unix_name requester; /* for a request that comes from a socket with no name */
};

/* The holder of port 4791 hears from every user. Anyone else hears only from its own, by ring. */
static struct util_unix_name name_of(const struct roce_barriers *barriers,
                                     const struct in6_addr *scope, uint8_t prefix, bool has_port,
                                     const char *role)
{
    if (has_port)
        return util_unix_name("verbena-port-holder-%02x-%s-%s", prefix,
                              scope ? util_address_text(scope).text : "host", role);
    return util_unix_name(
        "%s-%s", broker_prefix_name(barriers->lease->label, scope, prefix).address.sun_path + 1,
        role);
}

/* An abstract name is known on one host only, so in a cluster a file stands for it. */
static struct util_unix_name on_host(unsigned cluster_host, struct util_unix_name name)
{
    char *path = name.address.sun_path;

    if (!cluster_host)
        return name;
    snprintf(path, sizeof(name.address.sun_path), HOST_CLUSTER_FOLDER "/barrier-%u-%016" PRIx64,
             cluster_host, util_hash(UTIL_HASH_START, &name.address, name.length));
    name.length = sizeof(name.address);
    return name;
}

static struct util_unix_name peer_name(const struct roce_barriers *barriers,
                                       const struct roce_peer *peer, int choice, const char *role)
{
    return on_host(peer->local ? barriers->cluster_host : peer->cluster_host,
                   name_of(barriers, choice & HOST_SCOPE ? NULL : &peer->address, peer->prefix,
                           choice & HAS_PORT, role));
}

static struct util_unix_name own_name(const struct roce_barriers *barriers, const char *role)
{
    const struct broker_lease *lease = barriers->lease;

    return on_host(barriers->cluster_host,
                   name_of(barriers, lease->scope, lease->prefix, lease->udp_fd >= 0, role));
}

/* The lease makes the name ours, so a file that has it is left over from an earlier process. */
static long take_name(int fd, const struct util_unix_name *name)
{
    const char *path = name->address.sun_path;

    if (path[0])
        util_syscall(SYS_unlinkat, AT_FDCWD, (long)path, 0, 0, 0);
    long error = util_syscall(SYS_bind, fd, (long)&name->address, name->length, 0, 0);

    if (path[0] && !error)
        util_syscall(SYS_fchmodat, AT_FDCWD, (long)path, 0666, 0, 0);
    return error;
}

static long send_to(const struct roce_barriers *barriers, struct util_unix_name *name,
                    struct message *message)
{
    struct iovec piece = {message, sizeof(*message)};
    struct msghdr header = {.msg_name = &name->address,
                            .msg_namelen = name->length,
                            .msg_iov = &piece,
                            .msg_iovlen = 1};
    long result = util_sendmsg(barriers->watch.fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    /* What stopped peers leave unread may fill our socket's buffer. A new socket has its own. */
    int spare = result == -EAGAIN ? util_socket(AF_UNIX, SOCK_DGRAM) : -1;

    if (spare >= 0)
        result = util_sendmsg(spare, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    util_close(&spare);
    return result;
}

static uint32_t drops_of(int fd)
{
    uint32_t memory[SK_MEMINFO_VARS] = {0};

    if (fd >= 0)
        util_syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_MEMINFO, (long)memory,
                     (long)&(socklen_t){sizeof(memory)});
    return memory[SK_MEMINFO_DROPS];
}

static uint32_t own_drops(const struct roce_barriers *barriers)
{
    uint32_t drops = drops_of(barriers->lease->udp_fd);

    for (unsigned i = 0; i < ENGINE_MAX; i++)
        drops += drops_of(barriers->lease->further_fds[i]);
    return drops - barriers->inherited_drops;
}

static void catch_up(struct roce_barriers *barriers)
{
    barriers->caught_up_time = engine_now(barriers->roce->engine);
    barriers->catch_up(barriers->roce);
}

static void on_catch_up(struct engine_timer *timer)
{
    catch_up(UTIL_CONTAINER(timer, struct roce_barriers, catch_up_timer));
}

void roce_barrier_forget_process(struct roce_barrier *barrier)
{
    barrier->verified = 0;
    util_close(&barrier->process);
}

static void take_reply(struct roce_barriers *barriers, struct roce_device *roce,
                       const struct message *reply, uint32_t drops_here)
{
    util_list_for_each (peer, &roce->peers, struct roce_peer, node) {
        struct roce_barrier *barrier = barriers->of_peer(peer);

        if (peer->prefix != reply->prefix || !util_address_equal(&peer->address, &reply->address) ||
            reply->token != barrier->token || reply->time > barrier->request_time ||
            reply->time <= barrier->passed_time)
            continue;
        roce_barrier_forget_process(barrier);
        barrier->passed_time = reply->time;
        barrier->repeat_after = FIRST_REPEAT;
        /* Either the packet or its answer may have met a full socket. */
        if (reply->drops + drops_here != barrier->drops)
            barrier->overflow_time = barriers->roce->engine->time;
        barrier->drops = reply->drops + drops_here;
    }
}

/* A name in a message is only a claim, so no reply goes to any but a barrier's socket. */
static bool names_a_barrier(const struct util_unix_name *name)
{
    return name->length <= sizeof(name->address) &&
           memmem(&name->address, name->length, BARRIER, strlen(BARRIER));
}

static bool on_messages(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct roce_barriers *barriers = UTIL_CONTAINER(watch, struct roce_barriers, watch);
    struct message messages[MESSAGES_PER_ROUND];
    unsigned count = 0;

    for (int round = 0; round < MESSAGES_PER_ROUND; round++) {
        struct message *message = &messages[count];
        struct util_unix_name sender = {0};
        struct iovec piece = {message, sizeof(*message)};
        struct msghdr header = {.msg_name = &sender.address,
                                .msg_namelen = sizeof(sender.address),
                                .msg_iov = &piece,
                                .msg_iovlen = 1};
        long length = util_recvmsg(watch->fd, &header, MSG_DONTWAIT);

        if (length < 0)
            break;
        sender.length = header.msg_namelen;
        if (sender.length > sizeof(sa_family_t))
            message->requester = sender;
        count += length == sizeof(*message) &&
                 (sender.length > sizeof(sa_family_t) || message->type == REPLY ||
                  names_a_barrier(&message->requester));
    }
    if (!count)
        return false;
    /* For a reply too: the answers that came before it may still lie unread here. */
    catch_up(barriers);
    uint32_t drops = own_drops(barriers);

    for (unsigned i = 0; i < count; i++) {
        if (messages[i].type == REPLY) {
            roce_for_each (roce, barriers->roce)
                take_reply(barriers, roce, &messages[i], drops);
        } else if (messages[i].type == REQUEST) {
            messages[i].type = REPLY;
            messages[i].drops = drops;
            send_to(barriers, &messages[i].requester, &messages[i]);
        }
    }
    return true;
}

static bool has_ended(int process)
{
    return process == -ESRCH || util_syscall(SYS_ppoll, (long)&(struct pollfd){process, POLLIN, 0},
                                             1, (long)&(struct timespec){0}, 0, 0) > 0;
}

/*
 * Returns a connection to the listener under one of the peer's names, and sets *process. Gives
 * -ECONNREFUSED unless that belongs to a live process of a user who may be the peer.
 */
static int connect_as(const struct roce_barriers *barriers, struct roce_peer *peer, int choice,
                      int *process)
{
    struct util_unix_name name = peer_name(barriers, peer, choice, LISTENER);
    int fd = util_unix_connect(SOCK_SEQPACKET, &name);

    if (fd < 0)
        return fd == -ENOENT || fd == -EAGAIN ? -ECONNREFUSED : fd;
    bool allowed = peer->cluster_host || (choice == HAS_PORT && barriers->is_another_users(peer)) ||
                   host_peer_is_trusted(fd);

    *process = host_peer_process(fd);
    if (allowed && !has_ended(*process))
        return fd;
    util_close(process);
    util_close(&fd);
    return -ECONNREFUSED;
}

int roce_barrier_connect(struct roce_barriers *barriers, struct roce_peer *peer)
{
    int fd = -ECONNREFUSED, process = -1;

    for (int choice = 0; choice < CHOICES && fd == -ECONNREFUSED; choice++)
        fd = connect_as(barriers, peer, choice, &process);
    util_close(&process);
    return fd;
}

/* Whether the name is the peer's. With no descriptor to find out, it is taken on trust. */
static bool is_peers(const struct roce_barriers *barriers, struct roce_peer *peer, int choice)
{
    struct roce_barrier *barrier = barriers->of_peer(peer);

    if (barrier->verified)
        return barrier->verified == 1 + choice && !has_ended(barrier->process);
    int fd = connect_as(barriers, peer, choice, &barrier->process);
    bool refused = fd == -ECONNREFUSED;

    if (fd >= 0)
        barrier->verified = (uint8_t)(1 + choice);
    util_close(&fd);
    return !refused;
}

/* Connecting a socket leaves nothing in a queue. Returns -EAGAIN if the name is still held. */
static long probe(const struct util_unix_name *name)
{
    int fd = util_socket(AF_UNIX, SOCK_DGRAM);
    long error =
        fd < 0 ? 0 : util_syscall(SYS_connect, fd, (long)&name->address, name->length, 0, 0);

    util_close(&fd);
    return error ?: -EAGAIN;
}

/*
 * Sends a request if one is `due`. Returns -EAGAIN if none has left, or -ECONNREFUSED if the peer
 * has no process.
 */
static long reach(const struct roce_barriers *barriers, struct roce_peer *peer, bool due)
{
    struct roce_barrier *barrier = barriers->of_peer(peer);
    struct message request;
    long result = -ECONNREFUSED;

    barrier->token = barrier->token ?: util_random();
    memset(&request, 0, sizeof(request));
    request.type = REQUEST;
    request.prefix = peer->prefix;
    request.time = barriers->roce->engine->time;
    request.token = barrier->token;
    request.address = peer->address;
    request.requester = barriers->name;
    for (int choice = 0; choice < CHOICES && result == -ECONNREFUSED; choice++) {
        if (!is_peers(barriers, peer, choice))
            continue;
        struct util_unix_name name = peer_name(barriers, peer, choice, BARRIER);

        result = due ? send_to(barriers, &name, &request) : probe(&name);
        if (result == -ENOENT)
            result = -ECONNREFUSED;
    }
    return result;
}

static void ask(struct roce_barriers *barriers, struct roce_peer *peer)
{
    struct roce_barrier *barrier = barriers->of_peer(peer);
    bool awaited = barrier->request_time > UTIL_MAX(barrier->passed_time, barrier->absent_time);
    bool due =
        !awaited || barriers->roce->engine->time - barrier->request_time >= barrier->repeat_after;

    if (barriers->roce->engine->time - barrier->check_time < LEAST_INTERVAL)
        return;
    barrier->check_time = barriers->roce->engine->time;
    long result = reach(barriers, peer, due);

    if (result >= 0) {
        barrier->request_time = barriers->roce->engine->time;
        barrier->repeat_after = awaited ? 2 * barrier->repeat_after : FIRST_REPEAT;
    }
    /* Any other failure, such as a sandbox's refusal, must not make us wait for ever. */
    if (result < 0 && result != -EAGAIN && result != -ENOBUFS && result != -ENOMEM) {
        roce_barrier_forget_process(barrier);
        barrier->absent_time = barriers->roce->engine->time;
        barrier->vacant = result == -ECONNREFUSED;
        engine_timer_set(barriers->roce->engine, &barriers->catch_up_timer,
                         barriers->roce->engine->time);
    }
}

enum roce_silence roce_barrier_judge(struct roce_barriers *barriers, struct roce_peer *peer,
                                     uint64_t began, uint64_t ended)
{
    const struct roce_barrier *barrier = barriers->of_peer(peer);

    if (!peer->local && !peer->cluster_host)
        return ROCE_UNANSWERED;
    if (barrier->passed_time >= ended)
        return barrier->overflow_time > began ? ROCE_OVERFLOWED : ROCE_UNANSWERED;
    if (barrier->absent_time < ended) {
        engine_now(barriers->roce->engine);
        ask(barriers, peer);
        return ROCE_UNREAD;
    }
    /* Its last answers may still lie unread here. */
    if (barriers->caught_up_time < barrier->absent_time)
        return ROCE_UNREAD;
    return barrier->vacant ? ROCE_PEER_GONE : ROCE_UNANSWERED;
}

/* Leaves it at -1 if another has the name, and then our peers find no process. */
static int open_listener(struct roce_barriers *barriers)
{
    struct util_unix_name name = own_name(barriers, LISTENER);

    barriers->listener = util_socket(AF_UNIX, SOCK_SEQPACKET);
    if (barriers->listener < 0)
        return barriers->listener;
    if (take_name(barriers->listener, &name) ||
        util_syscall(SYS_listen, barriers->listener, SOMAXCONN, 0, 0, 0))
        util_close(&barriers->listener);
    return 0;
}

int roce_barriers_open(struct roce_barriers *barriers, const struct broker_lease *lease)
{
    int fd = util_socket(AF_UNIX, SOCK_DGRAM);

    if (fd < 0)
        return fd;
    barriers->lease = lease;
    barriers->listener = -1;
    barriers->watch = (struct engine_watch){.ready = on_messages, .fd = fd};
    barriers->catch_up_timer.expired = on_catch_up;
    barriers->inherited_drops += own_drops(barriers);
    barriers->cluster_host = host_cluster_self();
    barriers->name = own_name(barriers, BARRIER);
    util_set_option(fd, SOL_SOCKET, SO_SNDBUF, SEND_BUFFER);
    /* Without the name we can still ask, under one that the kernel chooses. */
    long error =
        take_name(fd, &barriers->name)
            ? util_syscall(SYS_bind, fd, (long)&barriers->name.address, sizeof(sa_family_t), 0, 0)
            : open_listener(barriers);

    return error ? (int)error : engine_watch(barriers->roce->engine, &barriers->watch, EPOLLIN);
}

void roce_barriers_close(struct roce_barriers *barriers)
{
    if (!barriers->lease)
        return;
    barriers->lease = NULL;
    roce_for_each (roce, barriers->roce)
        util_list_for_each (peer, &roce->peers, struct roce_peer, node)
            roce_barrier_forget_process(barriers->of_peer(peer));
    util_close(&barriers->listener);
    engine_timer_cancel(barriers->roce->engine, &barriers->catch_up_timer);
    engine_unwatch(barriers->roce->engine, &barriers->watch);
    util_close(&barriers->watch.fd);
}
