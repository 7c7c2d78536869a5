/* The list of devices, contexts, and their asynchronous events. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/config/config.h"
#include "common/util/sys.h"
#include "device/fault/fault.h"
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/preload/tree.h"
#include "device/verbs/verbs.h"

static struct {
    struct ibv_device ibv;
    /* Vendors' libraries look behind a device to see whether it is theirs. */
    char zeros[256];
} the_device;

static void describe_device(void)
{
    const struct config *config = preload_settings();
    struct ibv_device *device = &the_device.ibv;
    bool iwarp = config->transport == CONFIG_IWARP;

    device->node_type = iwarp ? IBV_NODE_RNIC : IBV_NODE_CA;
    device->transport_type = iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    snprintf(device->name, sizeof(device->name), "%s", config_device_name(config));
    snprintf(device->dev_name, sizeof(device->dev_name), PRELOAD_TREE_UVERBS);
    snprintf(device->dev_path, sizeof(device->dev_path),
             PRELOAD_TREE_VERBS_CLASS "/" PRELOAD_TREE_UVERBS);
    snprintf(device->ibdev_path, sizeof(device->ibdev_path), PRELOAD_TREE_CLASS "/%s",
             config_device_name(config));
}

PRELOAD_EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    static pthread_once_t described = PTHREAD_ONCE_INIT;
    int error = preload_start() ?: FAULT_CHECK(ibv_get_device_list);
    struct ibv_device **list = error ? NULL : calloc(2, sizeof(*list));

    if (count)
        *count = list ? 1 : 0;
    if (!list)
        return preload_object(error ?: -ENOMEM, NULL);
    pthread_once(&described, describe_device);
    list[0] = &the_device.ibv;
    return list;
}

PRELOAD_EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

PRELOAD_EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

PRELOAD_EXPORT __be64 ibv_get_device_guid(struct ibv_device *device UTIL_UNUSED)
{
    return verbs_device_guid();
}

/* The kernel does not know the device, so it has no index; librdmacm then goes by the GUID. */
PRELOAD_EXPORT int ibv_get_device_index(struct ibv_device *device UTIL_UNUSED)
{
    return -1;
}

PRELOAD_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct verbs_context *context = NULL;
    int error = device == &the_device.ibv
                    ? preload_start() ?: FAULT_CHECK(ibv_open_device)
                    : util_refuse(ENODEV, "ibv_open_device: %p is not from ibv_get_device_list",
                                  (void *)device);

    error = error ?: verbs_open_device(device, &context);
    if (error)
        return preload_object(error, NULL);
    /* Programs duplicate and inspect it, though no command passes through it. */
    context->context.cmd_fd =
        preload_tree_open(PRELOAD_TREE_NODES "/" PRELOAD_TREE_UVERBS, O_RDWR | O_CLOEXEC);
    if (context->context.cmd_fd < 0) {
        error = context->context.cmd_fd;
        verbs_close_device(&context->context);
        return preload_object(util_refuse(-error, "ibv_open_device: %s", strerror(-error)), NULL);
    }
    preload_query_operations(context);
    preload_memory_operations(context);
    preload_queue_operations(context);
    preload_data_operations(context);
    preload_lacking_operations(context);
    preload_schedule_outages();
    return &context->context;
}

PRELOAD_EXPORT int ibv_close_device(struct ibv_context *context)
{
    util_close(&context->cmd_fd);
    verbs_close_device(context);
    return 0;
}

PRELOAD_EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    return (int)preload_minus_one(FAULT_CHECK(ibv_get_async_event)
                                      ?: verbs_get_async_event(context, event));
}

PRELOAD_EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
    verbs_ack_async_event(event);
}

/* Nothing is pinned, so fork needs no preparation. */

PRELOAD_EXPORT int ibv_fork_init(void)
{
    return 0;
}

PRELOAD_EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *base, size_t size);
int ibv_dofork_range(void *base, size_t size);

PRELOAD_EXPORT int ibv_dontfork_range(void *base UTIL_UNUSED, size_t size UTIL_UNUSED)
{
    return 0;
}

PRELOAD_EXPORT int ibv_dofork_range(void *base UTIL_UNUSED, size_t size UTIL_UNUSED)
{
    return 0;
}
