/* What the device's files hold, in the kernel's formats. */
#include <endian.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#include "common/config/config.h"
#include "common/host/host.h"
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"
#include "device/preload/tree.h"
#include "device/verbs/verbs.h"

enum {
    UVERBS_MAJOR = 231,
    UVERBS_MINOR = 192,
    UVERBS_ABI = 6,
    MISC_MAJOR = 10,
    CM_MINOR = 58,
};

struct walk {
    void (*visit)(const struct preload_tree_entry *entry, void *context);
    void *context;
    char folder[PRELOAD_TREE_PATH_SIZE / 2];
};

static UTIL_PRINTF(2, 3) void enter(struct walk *walk, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(walk->folder, sizeof(walk->folder), format, arguments);
    va_end(arguments);
}

static void add(struct walk *walk, const char *name, struct preload_tree_entry entry)
{
    char path[PRELOAD_TREE_PATH_SIZE];

    snprintf(path, sizeof(path), "%s/%s", walk->folder, name);
    entry.path = path;
    walk->visit(&entry, walk->context);
}

static UTIL_PRINTF(3, 4) void file(struct walk *walk, const char *name, const char *format, ...)
{
    char text[128];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    add(walk, name, (struct preload_tree_entry){.type = S_IFREG, .text = text});
}

/* GUIDs and GIDs: groups of two bytes. */
static void identifier(struct walk *walk, const char *name, const void *value, size_t size)
{
    const uint8_t *bytes = value;
    char text[48];

    for (size_t i = 0; i < size; i += 2)
        snprintf(text + i / 2 * 5, 6, "%02x%02x:", bytes[i], bytes[i + 1]);
    file(walk, name, "%.*s", (int)(size / 2 * 5 - 1), text);
}

static void walk_gids(struct walk *walk, const char *device, int count)
{
    static const char *const folders[] = {"gids", "gid_attrs/types", "gid_attrs/ndevs"};

    for (size_t folder = 0; folder < UTIL_COUNT(folders); folder++) {
        struct ibv_gid_entry entry;
        char name[16];

        enter(walk, PRELOAD_TREE_CLASS "/%s/ports/1/%s", device, folders[folder]);
        for (int i = 0; i < count && !verbs_query_gid(verbs_devices, 1, (uint32_t)i, &entry); i++) {
            snprintf(name, sizeof(name), "%d", i);
            if (folder == 0)
                identifier(walk, name, &entry.gid, sizeof(entry.gid));
            else if (folder == 1)
                file(walk, name, entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
            else
                file(walk, name, "%s", verbs_gid(verbs_devices, (unsigned)i)->interface);
        }
        for (int i = (int)verbs_gid_count(verbs_devices); folder == 0 && i < count; i++) {
            snprintf(name, sizeof(name), "%d", i);
            identifier(walk, name, &(union ibv_gid){0}, sizeof(union ibv_gid));
        }
    }
}

static void walk_port(struct walk *walk, const char *device)
{
    static const char *const widths[8] = {"1", "4", "8", "12", "2"};
    static const char *const speeds[8] = {"SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR"};
    struct ibv_port_attr port;
    __be16 pkey;

    if (verbs_query_port(verbs_devices, 1, &port) || verbs_query_pkey(1, 0, &pkey))
        return;
    bool active = port.state == IBV_PORT_ACTIVE;
    unsigned rate = preload_port_rate(&port);
    enter(walk, PRELOAD_TREE_CLASS "/%s/ports/1", device);
    file(walk, "state", "%d: %s", port.state, active ? "ACTIVE" : "DOWN");
    file(walk, "phys_state", "%d: %s", port.phys_state, active ? "LinkUp" : "Disabled");
    file(walk, "link_layer", "Ethernet");
    file(walk, "rate", "%u%s Gb/sec (%sX %s)", rate / 1000, rate % 1000 ? ".5" : "",
         widths[__builtin_ctz(port.active_width)], speeds[__builtin_ctz(port.active_speed)]);
    file(walk, "cap_mask", "0x%08x", port.port_cap_flags);
    file(walk, "lid", "0x%x", port.lid);
    file(walk, "lid_mask_count", "%d", port.lmc);
    file(walk, "sm_lid", "0x%x", port.sm_lid);
    file(walk, "sm_sl", "%d", port.sm_sl);
    file(walk, "pkeys/0", "0x%04x", be16toh(pkey));
    walk_gids(walk, device, port.gid_tbl_len);
}

static void walk_device(struct walk *walk, const struct config *config)
{
    const char *device = config_device_name(config),
               *interface = verbs_gid(verbs_devices, 0)->interface;
    struct ibv_device_attr_ex attr;
    struct utsname host;

    verbs_query_device(verbs_devices, &attr);
    uname(&host);
    enter(walk, PRELOAD_TREE_CLASS "/%s", device);
    file(walk, "node_type", config->transport == CONFIG_IWARP ? "4: RNIC" : "1: CA");
    file(walk, "node_desc", "%.32s %.31s", host.nodename, device);
    identifier(walk, "node_guid", &attr.orig_attr.node_guid, sizeof(__be64));
    identifier(walk, "sys_image_guid", &attr.orig_attr.sys_image_guid, sizeof(__be64));
    file(walk, "fw_ver", "%s", attr.orig_attr.fw_ver);
    file(walk, "parent", "%s", interface);
    file(walk, "uevent", "NAME=%s", device);
    file(walk, "device/numa_node", "-1");
    enter(walk, PRELOAD_TREE_CLASS "/%s/device", device);
    add(walk, "infiniband_verbs/" PRELOAD_TREE_UVERBS,
        (struct preload_tree_entry){.type = S_IFDIR});
    enter(walk, PRELOAD_TREE_CLASS "/%s/device/net", device);
    add(walk, interface, (struct preload_tree_entry){.type = S_IFDIR});
    walk_port(walk, device);
}

void preload_tree_walk(void (*visit)(const struct preload_tree_entry *entry, void *context),
                       void *context)
{
    const struct config *config = preload_settings();
    struct walk walk = {.visit = visit, .context = context};

    if (!config)
        return;
    walk_device(&walk, config);
    enter(&walk, PRELOAD_TREE_VERBS_CLASS);
    file(&walk, "abi_version", "%d", UVERBS_ABI);
    file(&walk, PRELOAD_TREE_UVERBS "/abi_version", "1");
    file(&walk, PRELOAD_TREE_UVERBS "/dev", "%d:%d", UVERBS_MAJOR, UVERBS_MINOR);
    file(&walk, PRELOAD_TREE_UVERBS "/ibdev", "%s", config_device_name(config));
    enter(&walk, PRELOAD_TREE_CM_CLASS);
    file(&walk, "abi_version", PRELOAD_RDMA_CM_ABI);
    enter(&walk, PRELOAD_TREE_NODES);
    add(&walk, PRELOAD_TREE_UVERBS,
        (struct preload_tree_entry){.type = S_IFCHR,
                                    .device = makedev(UVERBS_MAJOR, UVERBS_MINOR)});
    add(&walk, "rdma_cm",
        (struct preload_tree_entry){.type = S_IFCHR, .device = makedev(MISC_MAJOR, CM_MINOR)});
}
