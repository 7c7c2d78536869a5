/* The list of devices, contexts, and their asynchronous events. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/sys.h"
#include "device/preload/context.h"
#include "device/preload/faults.h"
#include "device/preload/preload.h"
#include "device/preload/tree.h"
#include "device/verbs/verbs.h"

PRELOAD_EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    int error = preload_start() ?: VERBS_FAULT(verbs_devices, ibv_get_device_list, 0);
    int devices = 0;

    for (struct verbs_device *each = error ? NULL : verbs_devices; each; each = each->next)
        devices++;
    struct ibv_device **list = error ? NULL : calloc((size_t)devices + 1, sizeof(*list));
    int listed = 0;

    for (struct verbs_device *each = list ? verbs_devices : NULL; each; each = each->next)
        if (!verbs_is_removed(each))
            list[listed++] = &each->ibv;
    if (count)
        *count = listed;
    return list ?: preload_object(error ?: -ENOMEM, NULL);
}

PRELOAD_EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

PRELOAD_EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

PRELOAD_EXPORT __be64 ibv_get_device_guid(struct ibv_device *device)
{
    return verbs_device_guid((struct verbs_device *)device);
}

/* The kernel does not know the device, so it has no index; librdmacm then goes by the GUID. */
PRELOAD_EXPORT int ibv_get_device_index(struct ibv_device *device UTIL_UNUSED)
{
    return -1;
}

PRELOAD_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *handle)
{
    struct verbs_context *context = NULL;
    struct verbs_device *device = verbs_devices;

    while (device && &device->ibv != handle)
        device = device->next;
    int error = device ? preload_start() ?: VERBS_FAULT(device, ibv_open_device, 0)
                       : util_refuse(ENODEV, "ibv_open_device: %p is not from ibv_get_device_list",
                                     (void *)handle);

    error = error ?: verbs_open_device(device, &context);
    if (error == -EMFILE)
        util_refuse(EMFILE, "ibv_open_device: %s; raise `ulimit -n`", strerror(EMFILE));
    if (error)
        return preload_object(error, NULL);
    /* Programs duplicate and inspect it, though no command passes through it. */
    char node[sizeof(PRELOAD_TREE_NODES) + IBV_SYSFS_NAME_MAX];

    snprintf(node, sizeof(node), PRELOAD_TREE_NODES "/%s", handle->dev_name);
    context->context.cmd_fd = preload_tree_open(node, O_RDWR | O_CLOEXEC);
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
    preload_faults_start(device);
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
    return (int)preload_minus_one(PRELOAD_FAULT(context, ibv_get_async_event)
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
