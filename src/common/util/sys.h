/*
 * System calls for code that runs inside other people's threads, often under the device lock.
 * Unlike libc's they are not cancellation points, leave errno alone, bypass our own wrappers of
 * write and close, and return a negative errno.
 */
#pragma once

#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline long util_syscall(long number, long a, long b, long c, long d, long e)
{
    int saved = errno;
    long result = syscall(number, a, b, c, d, e, 0L);

    if (result == -1)
        result = -errno;
    errno = saved;
    return result;
}

static inline long util_read(int fd, void *buffer, size_t size)
{
    return util_syscall(SYS_read, fd, (long)buffer, (long)size, 0, 0);
}

static inline long util_write(int fd, const void *buffer, size_t size)
{
    return util_syscall(SYS_write, fd, (long)buffer, (long)size, 0, 0);
}

static inline long util_send(int fd, const void *buffer, size_t size, int flags)
{
    return util_syscall(SYS_sendto, fd, (long)buffer, (long)size, flags, 0);
}

static inline long util_recv(int fd, void *buffer, size_t size, int flags)
{
    return util_syscall(SYS_recvfrom, fd, (long)buffer, (long)size, flags, 0);
}

static inline long util_sendmsg(int fd, const struct msghdr *message, int flags)
{
    return util_syscall(SYS_sendmsg, fd, (long)message, flags, 0, 0);
}

static inline long util_recvmsg(int fd, struct msghdr *message, int flags)
{
    return util_syscall(SYS_recvmsg, fd, (long)message, flags, 0, 0);
}

static inline long util_sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    return util_syscall(SYS_sendmmsg, fd, (long)messages, count, flags, 0);
}

static inline long util_recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    return util_syscall(SYS_recvmmsg, fd, (long)messages, count, flags, 0);
}

/* Closes *fd unless it is negative, and sets it to -1. */
static inline void util_close(int *fd)
{
    if (*fd >= 0)
        util_syscall(SYS_close, *fd, 0, 0, 0, 0);
    *fd = -1;
}
