/*
 * Preloaded in front of the device, it lets librdmacm's trial of AF_IB succeed. librdmacm then
 * stays with the commands that its other threads use during that trial, or is aborted.
 */
#include <dlfcn.h>
#include <rdma/rdma_user_cm.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
ssize_t write(int fd, const void *bytes, size_t size)
{
    const struct {
        struct rdma_ucm_cmd_hdr header;
        struct rdma_ucm_bind bind;
    } *command = bytes;

    if (size == sizeof(*command) && command->header.cmd == RDMA_USER_CM_CMD_BIND &&
        command->bind.addr.ss_family == AF_IB)
        return (ssize_t)size;
    if (size == sizeof(command->header) + sizeof(struct rdma_ucm_query) &&
        command->header.cmd == RDMA_USER_CM_CMD_QUERY_ROUTE)
        abort();
    return ((__typeof__(write) *)dlsym(RTLD_NEXT, "write"))(fd, bytes, size);
}
