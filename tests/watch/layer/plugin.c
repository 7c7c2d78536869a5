/* A plug-in that brings its libibverbs with it, as those of UCX and libfabric do. */
#include <infiniband/verbs.h>

struct ibv_context *open_first(void);

struct ibv_context *open_first(void)
{
    return ibv_open_device(ibv_get_device_list(NULL)[0]);
}
