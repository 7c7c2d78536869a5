/* Barriers travel between Unix datagram sockets, one for each process, as hints alone. */
#include "device/roce/barrier.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/sock_diag.h>
#include <stdio.h>

#include "common/host/cluster.h"
#include "common/util/hash.h"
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

/* A reply is its request, with the type and `drops` changed. */
struct message {
    uint16_t type, prefix;
    uint32_t drops; /* the datagrams that the replier's UDP socket has had no room for */
    uint64_t time;
    struct in6_addr address;
};

/* The holder of port 4791 hears from every user. Anyone else hears only from its own, by ring. */
static struct util_unix_name name_of(const struct roce_barriers *barriers,
                                     const struct in6_addr *scope, uint8_t prefix, bool has_port)
{
    if (has_port)
        return util_unix_name("verbena-port-holder-%02x-%s-barrier", prefix,
                              scope ? util_address_text(scope).text : "host");
    return util_unix_name(
        "%s-barrier",
        broker_prefix_name(barriers->lease->label, scope, prefix).address.sun_path + 1);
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

/* The lease makes the name ours, so a file that has it is left over from an earlier process. */
static long take_name(int fd, const struct util_unix_name *name)
{
    const char *path = name->address.sun_path;

    if (path[0])
        util_syscall(SYS_unlinkat, AT_FDCWD, (long)path, 0, 0, 0);
    long error = util_syscall(SYS_bind, fd, (long)&name->address, name->length, 0, 0);

    if (path[0])
        util_syscall(SYS_fchmodat, AT_FDCWD, (long)path, 0666, 0, 0);
    return error;
}

static int open_socket(void)
{
    return (int)util_syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, 0,
                             0);
}

static long send_to(const struct roce_barriers *barriers, struct util_unix_name *name,
                    struct message *message)
{
    struct iovec piece = {message, sizeof(*message)};
    struct msghdr header = {.msg_name = &name->address,
                            .msg_namelen = name->length,
                            .msg_iov = &piece,
                            .msg_iovlen = 1};

    return util_sendmsg(barriers->watch.fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static uint32_t own_drops(const struct roce_barriers *barriers)
{
    uint32_t memory[SK_MEMINFO_VARS] = {0};

    util_syscall(SYS_getsockopt, barriers->lease->udp_fd, SOL_SOCKET, SO_MEMINFO, (long)memory,
                 (long)&(socklen_t){sizeof(memory)});
    return memory[SK_MEMINFO_DROPS] - barriers->inherited_drops;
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

static void take_reply(struct roce_barriers *barriers, const struct message *reply,
                       uint32_t drops_here)
{
    util_list_for_each (peer, &barriers->roce->peers, struct roce_peer, node) {
        struct roce_barrier *barrier = barriers->of_peer(peer);

        if (peer->prefix != reply->prefix || !util_address_equal(&peer->address, &reply->address) ||
            reply->time > barrier->request_time || reply->time <= barrier->passed_time)
            continue;
        barrier->passed_time = reply->time;
        barrier->repeat_after = FIRST_REPEAT;
        /* Either the packet or its answer may have met a full socket. */
        if (reply->drops + drops_here != barrier->drops)
            barrier->overflow_time = barriers->roce->engine->time;
        barrier->drops = reply->drops + drops_here;
    }
}

static bool on_messages(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct roce_barriers *barriers = UTIL_CONTAINER(watch, struct roce_barriers, watch);
    struct message messages[MESSAGES_PER_ROUND];
    struct util_unix_name senders[MESSAGES_PER_ROUND];
    unsigned count = 0;

    for (int round = 0; round < MESSAGES_PER_ROUND; round++) {
        struct iovec piece = {&messages[count], sizeof(*messages)};
        struct msghdr header = {.msg_name = &senders[count].address,
                                .msg_namelen = sizeof(senders->address),
                                .msg_iov = &piece,
                                .msg_iovlen = 1};
        long length = util_recvmsg(watch->fd, &header, MSG_DONTWAIT);

        if (length < 0)
            break;
        if (length == sizeof(*messages))
            senders[count++].length = header.msg_namelen;
    }
    if (!count)
        return false;
    /* For a reply too: the answers that came before it may still lie unread here. */
    catch_up(barriers);
    uint32_t drops = own_drops(barriers);

    for (unsigned i = 0; i < count; i++) {
        if (messages[i].type == REPLY) {
            take_reply(barriers, &messages[i], drops);
        } else if (messages[i].type == REQUEST) {
            messages[i].type = REPLY;
            messages[i].drops = drops;
            send_to(barriers, &senders[i], &messages[i]);
        }
    }
    return true;
}

/*
 * Sends a request; or connects `probe`, if that is not -1, which leaves nothing in a queue. Returns
 * -ECONNREFUSED if no process has any of the names that the peer could have.
 */
static long reach(const struct roce_barriers *barriers, const struct roce_peer *peer, int probe)
{
    struct message request = {REQUEST, peer->prefix, 0, barriers->roce->engine->time,
                              peer->address};
    long result = -ECONNREFUSED;

    for (int choice = 0; choice < 4 && result == -ECONNREFUSED; choice++) {
        struct util_unix_name name = on_host(
            peer->local ? barriers->cluster_host : peer->cluster_host,
            name_of(barriers, choice < 2 ? &peer->address : NULL, peer->prefix, choice % 2));

        result = probe < 0
                     ? send_to(barriers, &name, &request)
                     : util_syscall(SYS_connect, probe, (long)&name.address, name.length, 0, 0);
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
    long result = due ? reach(barriers, peer, -1) : -EAGAIN;

    if (result >= 0) {
        barrier->request_time = barriers->roce->engine->time;
        barrier->repeat_after = awaited ? 2 * barrier->repeat_after : FIRST_REPEAT;
    } else if (result == -EAGAIN) {
        int probe = open_socket();

        if (probe >= 0)
            result = reach(barriers, peer, probe);
        util_close(&probe);
    }
    /* Any other failure, such as a sandbox's refusal, must not make us wait for ever. */
    if (result < 0 && result != -EAGAIN && result != -ENOBUFS && result != -ENOMEM) {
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

int roce_barriers_open(struct roce_barriers *barriers, const struct broker_lease *lease)
{
    int fd = open_socket();

    if (fd < 0)
        return fd;
    barriers->lease = lease;
    barriers->watch = (struct engine_watch){.ready = on_messages, .fd = fd};
    barriers->catch_up_timer.expired = on_catch_up;
    barriers->inherited_drops += own_drops(barriers);
    barriers->cluster_host = host_cluster_self();
    struct util_unix_name name = on_host(
        barriers->cluster_host, name_of(barriers, lease->scope, lease->prefix, lease->udp_fd >= 0));

    util_syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_SNDBUF, (long)&(int){SEND_BUFFER}, sizeof(int));
    long error = take_name(fd, &name);

    /* Without the name we can still ask, under one that the kernel chooses. */
    if (error)
        error = util_syscall(SYS_bind, fd, (long)&name.address, sizeof(sa_family_t), 0, 0);
    return error ? (int)error : engine_watch(barriers->roce->engine, &barriers->watch, EPOLLIN);
}

void roce_barriers_close(struct roce_barriers *barriers)
{
    if (!barriers->lease)
        return;
    barriers->lease = NULL;
    engine_timer_cancel(barriers->roce->engine, &barriers->catch_up_timer);
    engine_unwatch(barriers->roce->engine, &barriers->watch);
    util_close(&barriers->watch.fd);
}
