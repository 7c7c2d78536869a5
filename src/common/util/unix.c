#include "common/util/unix.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "common/util/apart.h"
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
    int fd = util_socket(AF_UNIX, type);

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

int util_unix_loop(int flags)
{
    struct util_unix_name name = {{.sun_family = AF_UNIX}, sizeof(name.address)};
    long address = (long)&name.address;
    int fd = (int)util_syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | flags, 0, 0, 0);
    long error = fd < 0 ? fd : util_syscall(SYS_bind, fd, address, sizeof(sa_family_t), 0, 0);

    error = error ?: util_syscall(SYS_getsockname, fd, address, (long)&name.length, 0, 0);
    error = error ?: util_syscall(SYS_connect, fd, address, name.length, 0, 0);
    if (error) {
        util_close(&fd);
        return (int)error;
    }
    /* Until it was connected, others could send to it. */
    while (util_recv(fd, NULL, 0, MSG_DONTWAIT) >= 0)
        continue;
    return fd;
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

struct sending {
    int fd;
    const struct msghdr *header;
};

static long send_now(const struct sending *sending)
{
    return util_sendmsg(sending->fd, sending->header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/*
 * The kernel counts all of a user's descriptors in flight, every broker's parked sockets among
 * them, against the sender's soft limit. This runs apart, since the program's limit is its own.
 */
static long send_past_soft_limit(void *sending)
{
    struct rlimit limit = {0};

    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return send_now(sending);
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
    struct sending sending = {fd, &header};
    long result = send_now(&sending);

    if (result == -ETOOMANYREFS && util_run_apart(send_past_soft_limit, &sending) >= 0)
        return 0;
    return result < 0 ? (int)result : 0;
}

static long receive_now(int fd, void *data, size_t size, int *files, size_t count, int flags)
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

/*
 * The kernel can report a peer's close ahead of its last messages. It finds the queue empty before
 * it looks for the close, with no lock across both; and a peer that closed with messages unread
 * causes ECONNRESET, once. After either, all that was sent is in the queue.
 */
long util_receive_files(int fd, void *data, size_t size, int *files, size_t count, int flags)
{
    long result = receive_now(fd, data, size, files, count, flags);

    return !result || result == -ECONNRESET ? receive_now(fd, data, size, files, count, flags)
                                            : result;
}
