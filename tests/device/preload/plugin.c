/* A module that is linked with libibverbs, as a Python extension is. */
#include <infiniband/verbs.h>

const char *plugin_device(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);

    return list && list[0] ? ibv_get_device_name(list[0]) : "no device";
}
