/*
 * Preloaded into a client, it delays rdma_disconnect. A receive can complete before its ACK has
 * left, so a client that disconnects at once may have its server's last Send flushed.
 */
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

__attribute__((visibility("default"))) int rdma_disconnect(struct rdma_cm_id *id)
{
    __typeof__(rdma_disconnect) *next = dlsym(RTLD_NEXT, "rdma_disconnect");

    sleep(2);
    return next(id);
}
