/* Stands in for the connection manager in a tree that lacks it. */
#include "preload/preload.h"
#include "preload/rdma_cm.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define WEAK __attribute__((weak))

WEAK void preload_rdma_cm_configure(const struct preload_rdma_cm_settings *settings)
{
}

WEAK int preload_rdma_cm_open(int flags)
{
    return -ENODEV;
}

WEAK bool preload_rdma_cm_owns(int fd)
{
    return false;
}

WEAK ssize_t preload_rdma_cm_write(int fd, const void *buffer, size_t size)
{
    return -ENOTTY;
}

WEAK void preload_rdma_cm_closing(int fd)
{
}

WEAK bool preload_rdma_cm_share_port(int fd, const struct sockaddr *address, socklen_t length)
{
    return false;
}
