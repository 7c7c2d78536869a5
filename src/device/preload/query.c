/* Queries of the device, its port and its tables. Callers bring structures of their own release. */
#include <string.h>

#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/verbs/capabilities.h"
#include "device/verbs/gids.h"
#include "device/verbs/verbs.h"

#undef ibv_query_port

/* The types that sysfs and ibv_query_gid_type know. */
enum sysfs_gid_type {
    SYSFS_GID_IB_OR_ROCE_V1,
    SYSFS_GID_ROCE_V2,
};

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                       enum sysfs_gid_type *type);

static void copy_out(void *to, size_t to_size, const void *from, size_t from_size)
{
    memset(to, 0, to_size);
    memcpy(to, from, UTIL_MIN(to_size, from_size));
}

static int query_device(struct ibv_context *context, void *out, size_t size)
{
    struct ibv_device_attr_ex attr;
    int error = PRELOAD_FAULT(context, ibv_query_device);

    if (error)
        return preload_errno(error);
    verbs_query_device(verbs_device(context), &attr);
    copy_out(out, size, &attr, sizeof(attr));
    return 0;
}

PRELOAD_EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    return query_device(context, attr, sizeof(*attr));
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    if (input && input->comp_mask)
        return preload_errno(
            util_refuse(EINVAL, "ibv_query_device_ex: comp_mask is %#x, not 0", input->comp_mask));
    return query_device(context, attr, size);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out,
                      size_t size)
{
    struct ibv_port_attr attr;
    int error = PRELOAD_FAULT(context, ibv_query_port)
                    ?: verbs_query_port(verbs_device(context), port, &attr);

    if (error)
        return preload_errno(error);
    copy_out(out, size, &attr, sizeof(attr));
    return 0;
}

/* Programs from before the inline function have a shorter structure. */
PRELOAD_EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port,
                                  struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port, (struct ibv_port_attr *)attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

unsigned preload_port_rate(const struct ibv_port_attr *port)
{
    /* Each is a code with one bit set. */
    static const unsigned lanes[8] = {1, 4, 8, 12, 2};
    static const unsigned lane_rate[8] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};

    if (!port->active_width || !port->active_speed)
        return 0;
    return lanes[__builtin_ctz(port->active_width)] * lane_rate[__builtin_ctz(port->active_speed)];
}

static int query_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry)
{
    verbs_refresh_port(verbs_device(context));
    return verbs_query_gid(verbs_device(context), port, index, entry);
}

PRELOAD_EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index,
                                 union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    int error =
        PRELOAD_FAULT(context, ibv_query_gid) ?: query_gid(context, port, (uint32_t)index, &entry);

    if (error && error != -ENODATA)
        return (int)preload_minus_one(error);
    *gid = entry.gid;
    return 0;
}

PRELOAD_EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                                      enum sysfs_gid_type *type)
{
    struct ibv_gid_entry entry;
    int error = query_gid(context, port, index, &entry);

    if (error && error != -ENODATA)
        return (int)preload_minus_one(error);
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? SYSFS_GID_ROCE_V2 : SYSFS_GID_IB_OR_ROCE_V1;
    return 0;
}

static int check_gid_request(const char *verb, uint32_t flags, size_t entry_size)
{
    if (flags)
        return util_refuse(EINVAL, "%s: flags is %#x, not 0", verb, flags);
    if (entry_size < sizeof(struct ibv_gid_entry))
        return util_refuse(EINVAL, "%s: an entry has %zu bytes, not %zu", verb, entry_size,
                           sizeof(struct ibv_gid_entry));
    return 0;
}

PRELOAD_EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                                     struct ibv_gid_entry *out, uint32_t flags, size_t entry_size)
{
    struct ibv_gid_entry entry;
    int error = PRELOAD_FAULT(context, ibv_query_gid)
                    ?: check_gid_request("ibv_query_gid_ex", flags, entry_size);

    error = error ?: query_gid(context, port, index, &entry);
    if (!error)
        copy_out(out, entry_size, &entry, sizeof(entry));
    return preload_errno(error);
}

PRELOAD_EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context,
                                            struct ibv_gid_entry *entries, size_t room,
                                            uint32_t flags, size_t entry_size)
{
    struct verbs_device *device = verbs_device(context);
    int error = check_gid_request("ibv_query_gid_table", flags, entry_size);
    size_t count = 0;

    verbs_refresh_port(device);
    for (unsigned i = 0; !error && i < verbs_gid_table_length(device); i++) {
        struct ibv_gid_entry entry;

        if (!verbs_query_gid(device, 1, i, &entry) && count++ < room)
            copy_out((char *)entries + (count - 1) * entry_size, entry_size, &entry, sizeof(entry));
    }
    if (!error && room < count)
        error = util_refuse(EINVAL, "ibv_query_gid_table: there is room for %zu of the %zu entries",
                            room, count);
    return error ? -preload_errno(error) : (ssize_t)count;
}

PRELOAD_EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index,
                                  __be16 *pkey)
{
    return (int)preload_minus_one(PRELOAD_FAULT(context, ibv_query_pkey)
                                      ?: verbs_query_pkey(port, index, pkey));
}

PRELOAD_EXPORT int ibv_get_pkey_index(struct ibv_context *context UTIL_UNUSED, uint8_t port,
                                      __be16 pkey)
{
    __be16 only;
    int error = verbs_query_pkey(port, 0, &only);

    if (!error && pkey != only)
        error = util_refuse(ENOENT, "ibv_get_pkey_index: the port has P_Key 0x%04x, and not 0x%04x",
                            ntohs(only), ntohs(pkey));
    return (int)preload_minus_one(error);
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
    return preload_errno(
        verbs_check_feature(verbs_device(context), "ibv_query_rt_values_ex", PROFILE_TIMESTAMPS)
            ?: verbs_query_rt_values(values));
}

void preload_query_operations(struct verbs_context *context)
{
    context->context.ops._compat_query_device = ibv_query_device;
    context->context.ops._compat_query_port = ibv_query_port;
    context->query_device_ex = query_device_ex;
    context->query_port = query_port;
    context->query_rt_values = query_rt_values;
}
