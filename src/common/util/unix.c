#include "common/util/unix.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "common/util/sys.h"

struct util_unix_name util_unix_name(const char *format, ...)
{
    struct util_unix_name name = {.address.sun_family = AF_UNIX};
    char *text = name.address.sun_path + 1;
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(name.address.sun_path) - 1, format, arguments);
    va_end(arguments);
    name.length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text);
    return name;
}

/* A new socket on which `call`, bind or connect, has succeeded. */
static int socket_after(long call, int type, const struct util_unix_name *name)
{
    int fd = (int)util_syscall(SYS_socket, AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, 0, 0);

    if (fd < 0)
        return fd;
    int error = (int)util_syscall(call, fd, (long)&name->address, name->length, 0, 0);
    if (!error)
        return fd;
    util_close(&fd);
    return error;
}

int util_unix_bind(int type, const struct util_unix_name *name)
{
    return socket_after(SYS_bind, type, name);
}

int util_unix_connect(int type, const struct util_unix_name *name)
{
    return socket_after(SYS_connect, type, name);
}

bool util_unix_name_is_held(const struct util_unix_name *name)
{
    int fd = util_unix_bind(SOCK_SEQPACKET, name);
    bool held = fd == -EADDRINUSE;

    util_close(&fd);
    return held;
}

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(UTIL_MAX_FILES * sizeof(int))];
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

int util_send_files(int fd, const void *data, size_t size, const int *files, size_t count)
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

long util_receive_files(int fd, void *data, size_t size, int *files, size_t count, int flags)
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
