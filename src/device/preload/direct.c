/*
 * The device's own system calls. Another preloaded library, such as librspreload, may replace any
 * of libc's functions, and then call back into the device or take the loader's lock. So the linker
 * sends every call from within this library to a function here, which goes straight to the kernel.
 *
 * CMakeLists.txt reads the names from the lines that start with DIRECT.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>

#include "common/util/base.h"
#include "common/util/clock.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic ignored "-Wunused-parameter"

static inline long enter_kernel(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;

    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;

    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#endif
}

static long call(long number, long a, long b, long c, long d, long e, long f)
{
    enum {
        MAX_ERRNO = 4095
    };
    long result = enter_kernel(number, a, b, c, d, e, f);

    if (UTIL_LIKELY(result >= 0 || result < -MAX_ERRNO))
        return result;
    errno = (int)-result;
    return -1;
}

/* A cancellation point, made as glibc makes them. */
static long wait_in(long number, long a, long b, long c, long d, long e, long f)
{
    int type;

    /* NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous) */
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
    long result = call(number, a, b, c, d, e, f);
    pthread_setcanceltype(type, NULL);
    return result;
}

static long wait_in_poll(long descriptors, unsigned count, int milliseconds)
{
    struct timespec limit = util_timespec((uint64_t)milliseconds * UTIL_MS);

    return wait_in(SYS_ppoll, descriptors, count, milliseconds < 0 ? 0 : (long)&limit, 0, 0, 0);
}

/* On both architectures every argument comes in a register, whatever its type, variadic or not. */
#define DIRECT_AS(name, expression)                                    \
    long __wrap_##name(long a, long b, long c, long d, long e, long f) \
    {                                                                  \
        return (long)(expression);                                     \
    }
#define DIRECT(name) DIRECT_AS(name, call(SYS_##name, a, b, c, d, e, f))

/* clang-format off */
DIRECT(accept4)
DIRECT(bind)
DIRECT(close)
DIRECT(connect)
DIRECT(dup)
DIRECT(dup3)
DIRECT(epoll_create1)
DIRECT(epoll_ctl)
DIRECT(fallocate)
DIRECT(fchmod)
DIRECT(fcntl)
DIRECT(flock)
DIRECT(fstat)
DIRECT(fstatfs)
DIRECT(ftruncate)
DIRECT(getegid)
DIRECT(geteuid)
DIRECT(getgid)
DIRECT(getpeername)
DIRECT(getpid)
DIRECT(getppid)
DIRECT(getrandom)
DIRECT(getsockname)
DIRECT(getsockopt)
DIRECT(gettid)
DIRECT(getuid)
DIRECT(ioctl)
DIRECT(kill)
DIRECT(listen)
DIRECT(lseek)
DIRECT(madvise)
DIRECT(memfd_create)
DIRECT(mincore)
DIRECT(mprotect)
DIRECT(munmap)
DIRECT(openat)
DIRECT(pipe2)
DIRECT(process_vm_readv)
DIRECT(recvmsg)
DIRECT(sched_yield)
DIRECT(sendmsg)
DIRECT(sendto)
DIRECT(setsockopt)
DIRECT(shutdown)
DIRECT(socket)
DIRECT(socketpair)
DIRECT(timerfd_create)
DIRECT(timerfd_settime)
DIRECT(uname)
DIRECT(write)
DIRECT(writev)
DIRECT_AS(eventfd, call(SYS_eventfd2, a, b, 0, 0, 0, 0))
DIRECT_AS(getrlimit, call(SYS_prlimit64, 0, a, 0, b, 0, 0))
DIRECT_AS(setrlimit, call(SYS_prlimit64, 0, a, b, 0, 0, 0))
DIRECT_AS(mmap, call(SYS_mmap, a, b, (int)c, (int)d, (int)e, f))
DIRECT_AS(open, call(SYS_openat, AT_FDCWD, a, b, c, 0, 0))
DIRECT_AS(pread, call(SYS_pread64, a, b, c, d, 0, 0))
DIRECT_AS(pwrite, call(SYS_pwrite64, a, b, c, d, 0, 0))
DIRECT_AS(send, call(SYS_sendto, a, b, c, d, 0, 0))
DIRECT_AS(stat, call(SYS_newfstatat, AT_FDCWD, a, b, 0, 0, 0))
DIRECT_AS(waitpid, call(SYS_wait4, a, b, c, 0, 0, 0))
DIRECT_AS(nanosleep, wait_in(SYS_nanosleep, a, b, 0, 0, 0, 0))
DIRECT_AS(poll, wait_in_poll(a, (unsigned)b, (int)c))
DIRECT_AS(preadv2, wait_in(SYS_preadv2, a, b, (int)c, d, 0, e))
DIRECT_AS(read, wait_in(SYS_read, a, b, c, 0, 0, 0))
DIRECT_AS(recv, wait_in(SYS_recvfrom, a, b, c, d, 0, 0))
/* libc's translates, and may load a character set's module for that, under the loader's lock. */
DIRECT_AS(strerror, strerrordesc_np((int)a) ?: "Unknown error")
/* clang-format on */

long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    return call(number, a, b, c, d, e, f);
}
