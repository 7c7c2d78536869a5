/* The calls that may concern the rdma_cm device or the ports that it holds. */
#include <fcntl.h>
#include <unistd.h>

#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"

PRELOAD_EXPORT ssize_t write(int fd, const void *buffer, size_t size)
{
    if (UTIL_UNLIKELY(preload_rdma_cm_owns(fd))) {
        ssize_t result = preload_rdma_cm_write(fd, buffer, size);

        if (result != -ENOTTY)
            return preload_minus_one(result);
    }
    return PRELOAD_NEXT(write)(fd, buffer, size);
}

/* The child of a vfork shares our memory, but closes only its own descriptors. */
static void closing(int fd)
{
    if (UTIL_UNLIKELY(preload_rdma_cm_owns(fd)) && preload_started())
        preload_rdma_cm_closing(fd);
}

PRELOAD_EXPORT int close(int fd)
{
    closing(fd);
    return PRELOAD_NEXT(close)(fd);
}

static void replacing(int from, int to)
{
    if (UTIL_UNLIKELY(preload_rdma_cm_owns(to)) && from != to && fcntl(from, F_GETFD) >= 0)
        closing(to);
}

PRELOAD_EXPORT int dup2(int from, int to)
{
    replacing(from, to);
    return PRELOAD_NEXT(dup2)(from, to);
}

PRELOAD_EXPORT int dup3(int from, int to, int flags)
{
    replacing(from, to);
    return PRELOAD_NEXT(dup3)(from, to, flags);
}

PRELOAD_EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    int saved = errno;
    int result = PRELOAD_NEXT(bind)(fd, address, length);

    if (!result || errno != EADDRINUSE ||
        !preload_rdma_cm_share_port(fd, address.__sockaddr__, length))
        return result;
    errno = saved;
    return PRELOAD_NEXT(bind)(fd, address, length);
}
