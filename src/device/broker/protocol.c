#include "device/broker/protocol.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>

#include "common/host/user.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(BROKER_SOCKETS * sizeof(int))];
};

/*
 * The kernel counts all of a user's descriptors in flight, every broker's parked sockets among
 * them, against the sender's soft limit.
 */
static long send_past_soft_limit(int fd, const struct msghdr *header, int flags)
{
    int saved = errno;
    struct rlimit old;
    long result = -ETOOMANYREFS;

    if (!getrlimit(RLIMIT_NOFILE, &old) &&
        !setrlimit(RLIMIT_NOFILE, &(struct rlimit){old.rlim_max, old.rlim_max})) {
        result = util_sendmsg(fd, header, flags);
        setrlimit(RLIMIT_NOFILE, &old);
    }
    errno = saved;
    return result;
}

int broker_send_files(int fd, const void *data, size_t size, const int *files, size_t count)
{
    union control control;
    struct iovec piece = {(void *)data, size};
    struct msghdr header = {.msg_iov = &piece, .msg_iovlen = 1};

    if (count) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(count * sizeof(int));
        memset(&control, 0, header.msg_controllen);
        control.header.cmsg_len = CMSG_LEN(count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), files, count * sizeof(int));
    }
    long result = util_sendmsg(fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result == -ETOOMANYREFS)
        result = send_past_soft_limit(fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    return result < 0 ? (int)result : 0;
}

long broker_receive_files(int fd, void *data, size_t size, int *files, size_t count, int flags)
{
    union control control = {0};
    struct iovec piece = {data, size};
    struct msghdr header = {
        .msg_iov = &piece,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = CMSG_LEN(count * sizeof(int)),
    };

    memset(files, -1, count * sizeof(int));
    long result = util_recvmsg(fd, &header, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (result < 0)
        return result;
    if (control.header.cmsg_type == SCM_RIGHTS)
        memcpy(files, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
    if (!(header.msg_flags & MSG_CTRUNC))
        return result;
    for (size_t i = 0; i < count; i++)
        util_close(&files[i]);
    return -EMFILE;
}

int broker_send(int fd, struct broker_message *message, struct broker_files files)
{
    size_t count = files.fd[0] < 0 ? 0 : files.fd[1] < 0 ? 1 : 2;

    message->version = BROKER_VERSION;
    return broker_send_files(fd, message, sizeof(*message), files.fd, count);
}

int broker_receive(int fd, struct broker_message *message, struct broker_files *files)
{
    memset(message, 0, sizeof(*message));
    long size = broker_receive_files(fd, message, sizeof(*message), files->fd, 2, 0);

    /* A peer that left with unread mail causes this once, ahead of what it had sent. */
    if (size == -ECONNRESET)
        size = broker_receive_files(fd, message, sizeof(*message), files->fd, 2, 0);
    if (size <= 0)
        return size ? (int)size : -EPIPE;
    if (size == sizeof(*message) && message->version == BROKER_VERSION)
        return 0;
    broker_close_files(files);
    return -EPROTO;
}

void broker_close_files(struct broker_files *files)
{
    util_close(&files->fd[0]);
    util_close(&files->fd[1]);
}

static uint64_t own_label = BROKER_DEFAULT_LABEL;

void broker_use_label(uint64_t label)
{
    own_label = label;
}

static struct broker_name labelled(const char *kind, uint64_t label, const struct in6_addr *scope)
{
    struct broker_name name = {.address.sun_family = AF_UNIX};
    int length = snprintf(name.address.sun_path + 1, sizeof(name.address.sun_path) - 1,
                          "verbena-%s-%" PRIu64 "-%s", kind, label,
                          scope ? util_address_text(scope).text : "host");

    name.length = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    return name;
}

static struct broker_name name_of(const char *kind, const struct in6_addr *scope)
{
    bool chosen = own_label != BROKER_DEFAULT_LABEL;

    return labelled(kind, chosen ? own_label : host_outer_uid(geteuid()), scope);
}

struct broker_name broker_labelled_lock_name(const struct in6_addr *scope, uint64_t label)
{
    return labelled("broker", label, scope);
}

struct broker_name broker_lock_name(const struct in6_addr *scope)
{
    return name_of("broker", scope);
}

struct broker_name broker_prefix_name(const struct in6_addr *scope, unsigned prefix)
{
    char kind[sizeof("prefix-ff")];

    snprintf(kind, sizeof(kind), "prefix-%02x", (uint8_t)prefix);
    return name_of(kind, scope);
}

struct broker_name broker_notice_name(const struct in6_addr *scope, uint64_t service_id)
{
    char kind[sizeof("bound-ffffffffffffffff")];

    snprintf(kind, sizeof(kind), "bound-%" PRIx64, service_id);
    return name_of(kind, scope);
}

/* A new socket on which `call`, bind or connect, has succeeded. */
static int socket_after(long call, const struct broker_name *name)
{
    int fd = (int)util_syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC,
                               0, 0, 0);

    if (fd < 0)
        return fd;
    int error = (int)util_syscall(call, fd, (long)&name->address, name->length, 0, 0);
    if (!error)
        return fd;
    util_close(&fd);
    return error;
}

/* Passes on a connection to our own user, or an error. */
static int own_user_only(int fd)
{
    if (fd < 0 || host_peer_is_own_user(fd))
        return fd;
    util_close(&fd);
    return -EACCES;
}

int broker_bind(const struct broker_name *name)
{
    return socket_after(SYS_bind, name);
}

int broker_connect(const struct broker_name *name)
{
    return own_user_only(socket_after(SYS_connect, name));
}

int broker_accept(int listener)
{
    return own_user_only(
        (int)util_syscall(SYS_accept4, listener, 0, 0, SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

bool broker_name_is_held(const struct broker_name *name)
{
    int fd = broker_bind(name);
    bool held = fd == -EADDRINUSE;

    util_close(&fd);
    return held;
}
