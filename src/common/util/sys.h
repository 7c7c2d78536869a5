/*
 * System calls for code that runs inside other people's threads, often under the device lock.
 * Unlike libc's they are not cancellation points, leave errno alone, bypass our own wrappers of
 * write and close, and return a negative errno.
 */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util/clock.h"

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

static inline int util_set_option(int fd, int level, int name, int value)
{
    return (int)util_syscall(SYS_setsockopt, fd, level, name, (long)&value, sizeof(value));
}

/* Returns -1 if the descriptor has no such option. */
static inline int util_get_option(int fd, int level, int name)
{
    int value = -1;

    util_syscall(SYS_getsockopt, fd, level, name, (long)&value, (long)&(socklen_t){sizeof(value)});
    return value;
}

/* This socket and the next are non-blocking and close-on-exec. */
static inline int util_socket(int family, int type)
{
    return (int)util_syscall(SYS_socket, family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, 0, 0);
}

static inline int util_accept(int listener)
{
    return (int)util_syscall(SYS_accept4, listener, 0, 0, SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static inline void util_sleep(uint64_t nanoseconds)
{
    struct timespec time = util_timespec(nanoseconds);

    util_syscall(SYS_nanosleep, (long)&time, 0, 0, 0, 0);
}

/* For code that calls libc all the same. Each is a declaration, and holds until its block ends. */

static inline void util_restore_errno(const int *saved)
{
    errno = *saved;
}

static inline int util_hold_cancellation(void)
{
    int state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void util_restore_cancellation(const int *state)
{
    pthread_setcancelstate(*state, NULL);
}

#define UTIL_KEEP_ERRNO __attribute__((cleanup(util_restore_errno), unused)) int kept_errno = errno
#define UTIL_HOLD_CANCELLATION                                                          \
    __attribute__((cleanup(util_restore_cancellation), unused)) int kept_cancellation = \
        util_hold_cancellation()
