/* Devices and contexts. */
#include <stdio.h>
#include <stdlib.h>

#include "common/util/sys.h"
#include "watch/layer/snapshot.h"

#undef ibv_query_port

static struct watch_device *known_device(const char *name)
{
    WATCH_HOLD(&watch.lock);
    struct watch_device *device = watch.devices;

    while (device && strcmp(device->name, name) != 0)
        device = device->next;
    return device;
}

static struct watch_device *device_of(struct ibv_context *handle)
{
    struct watch_device *device = known_device(handle->device->name);
    struct ibv_device_attr attr = {0};

    if (device)
        return device;
    if (WATCH_ASK(ibv_query_device, handle, &attr))
        attr.phys_port_cnt = 1;
    WATCH_HOLD(&watch.lock);
    if ((device = known_device(handle->device->name)))
        return device;
    device = calloc(1, sizeof(*device) + attr.phys_port_cnt * sizeof(*device->ports));
    if (!device)
        return NULL;
    snprintf(device->name, sizeof(device->name), "%s", handle->device->name);
    device->is_verbena = watch.on_verbena;
    device->is_iwarp = handle->device->transport_type == IBV_TRANSPORT_IWARP;
    device->attr = attr;
    device->ports = (struct watch_port *)(device + 1);
    device->next = watch.devices;
    return watch.devices = device;
}

void watch_query_port(struct watch_context *context, unsigned number)
{
    UTIL_HOLD_CANCELLATION;
    struct watch_port *port = watch_port(context->device, number);
    struct ibv_context *handle = context->object.handle;
    struct ibv_port_attr attr = {0};
    union ibv_gid gid = {0};

    /* The function fills in the older part of the structure, which has all that we need. */
    if (!port || WATCH_ASK(ibv_query_port, handle, (uint8_t)number, (void *)&attr))
        return;
    WATCH_ASK(ibv_query_gid, handle, (uint8_t)number, 0, &gid);
    WATCH_HOLD(&watch.lock);
    port->attr = attr;
    memcpy(&port->gid, &gid, sizeof(port->gid));
    watch_snapshot_port(context->device, number);
}

static void note_query(struct ibv_context *handle, const void *caller)
{
    struct watch_context *context = watch_find(handle, WATCH_CONTEXT);

    if (context && !watch_code_is_in(caller, "librdmacm") &&
        !watch_code_is_in(caller, "libibverbs"))
        context->device->queried = true;
}

WATCH_EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    WATCH_REAL(ibv_query_device, ENOSYS);

    note_query(context, __builtin_return_address(0));
    return real(context, attr);
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    note_query(context, __builtin_return_address(0));
    return watch_real_ex(context)->query_device_ex(context, input, attr, size);
}

struct watch_context *watch_adopt_context(struct watch_call *call, struct ibv_context *handle)
{
    UTIL_HOLD_CANCELLATION;
    struct watch_context *context = watch_find(handle, WATCH_CONTEXT);

    /* A call has just opened it, so what is known at this address is an earlier one. */
    if (context && !call) {
        WATCH_HOLD(&watch.lock);
        watch_revive(&context->object);
        return context;
    }
    struct watch_device *device = device_of(handle);

    watch_lock_before_the_device();
    if (!device || !(context = watch_new(WATCH_CONTEXT, handle, NULL)))
        return NULL;
    context->device = device;
    context->real = handle->ops;
    watch_query_port(context, 1);

    WATCH_HOLD(&watch.lock);
    if (!call && watch_find(handle, WATCH_CONTEXT)) {
        watch_discard(&context->object);
        return watch_find(handle, WATCH_CONTEXT);
    }
    if (!watch_add(call, &context->object))
        return NULL;
    WATCH_REPLACE_EX(context, query_device_ex, query_device_ex);
    watch_memory_operations(context);
    watch_cq_operations(context);
    watch_srq_operations(context);
    watch_qp_operations(context);
    watch_post_operations(context);
    watch_poll_operations(context);
    watch_event_operations(context);
    return context;
}

struct ibv_context *watch_opened(struct watch_call *call, struct ibv_context *handle)
{
    watch_returned(call, watch_error_if_null(handle));
    if (handle && !watch_made_inside(call, handle, WATCH_CONTEXT))
        watch_adopt_context(call, handle);
    watch_after(call);
    return handle;
}

WATCH_EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    WATCH_REAL(ibv_open_device, NULL);
    struct watch_call call = WATCH_CALL(ibv_open_device, NULL);

    watch_before(&call);
    return watch_opened(&call, real(device));
}

WATCH_EXPORT struct ibv_context *ibv_import_device(int fd)
{
    WATCH_REAL(ibv_import_device, NULL);
    struct watch_call call = WATCH_CALL(ibv_import_device, NULL);

    watch_before(&call);
    return watch_opened(&call, real(fd));
}

WATCH_EXPORT int ibv_close_device(struct ibv_context *handle)
{
    WATCH_REAL(ibv_close_device, -1);

    return WATCH_DESTROY(ibv_close_device, WATCH_CONTEXT, handle, real);
}

WATCH_EXPORT int ibv_fork_init(void)
{
    WATCH_REAL(ibv_fork_init, ENOSYS);
    struct watch_call call = WATCH_CALL(ibv_fork_init, NULL);

    watch_before(&call);
    int result = real();

    watch_returned(&call, watch_error(result));
    watch_after(&call);
    return result;
}
