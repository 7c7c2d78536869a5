/* What the devices' files hold, in the kernel's formats and places. */
#include <endian.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#include "common/config/config.h"
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"
#include "device/preload/tree.h"
#include "device/verbs/failure.h"
#include "device/verbs/gids.h"
#include "device/verbs/verbs.h"

enum {
    UVERBS_MAJOR = 231,
    UVERBS_MINOR = 192,
    UVERBS_ABI = 6,
    MISC_MAJOR = 10,
    CM_MINOR = 58,

    FIRST_BUS = 0x10,
    PCI_VENDOR = 0x5642, /* the low half of our OUI, which no vendor has */
    PCI_ADAPTER = 1,
    PCI_BRIDGE = 2,
    CLASS_ETHERNET = 0x020000,
    CLASS_BRIDGE = 0x060400,
};

/* Walking */

/* It descends to one folder, and visits the entries of that. */
struct walk {
    const char *rest; /* of the folder's path, from where the walk stands */
    const char *only; /* the one name that is wanted, or NULL */
    bool done;
    preload_tree_visitor *visit;
    void *context;
};

/* Whether the entries of the folder in which the walk stands are wanted. */
static bool is_here(const struct walk *walk)
{
    return !*walk->rest && !walk->done;
}

static bool wants(const struct walk *walk, const char *name)
{
    return is_here(walk) && (!walk->only || !strcmp(walk->only, name));
}

static void add(struct walk *walk, struct preload_tree_entry entry)
{
    if (!wants(walk, entry.name))
        return;
    walk->visit(&entry, walk->context);
    walk->done = walk->only;
}

/* Adds a folder. Returns whether the walk has gone into it, and so has left the present one. */
static bool enter(struct walk *walk, const char *name)
{
    size_t length = strlen(name);

    add(walk, (struct preload_tree_entry){.name = name, .type = S_IFDIR});
    if (*walk->rest != '/' || strncmp(walk->rest + 1, name, length) != 0 ||
        (walk->rest[length + 1] && walk->rest[length + 1] != '/'))
        return false;
    walk->rest += length + 1;
    return true;
}

static UTIL_PRINTF(4, 5) void add_text(struct walk *walk, mode_t type, const char *name,
                                       const char *format, ...)
{
    char text[PRELOAD_TREE_TEXT_SIZE];
    va_list arguments;

    if (!wants(walk, name))
        return;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    add(walk, (struct preload_tree_entry){.name = name, .type = type, .text = text});
}

#define TEXT(walk, name, ...) add_text(walk, S_IFREG, name, __VA_ARGS__)
#define LINK(walk, name, ...) add_text(walk, S_IFLNK, name, __VA_ARGS__)

/* GUIDs and GIDs: groups of two bytes. */
static void identifier(struct walk *walk, const char *name, const void *value, size_t size)
{
    const uint8_t *bytes = value;
    char text[48];

    for (size_t i = 0; i < size; i += 2)
        snprintf(text + i / 2 * 5, 6, "%02x%02x:", bytes[i], bytes[i + 1]);
    TEXT(walk, name, "%.*s", (int)(size / 2 * 5 - 1), text);
}

/* A device's place: a host bridge of its own, a root port, and the adapter on the bus behind it. */
struct slot {
    struct verbs_device *device;
    int numa;
    char root[16], root_bus[8], bridge[16], bus[8], adapter[16];
    char path[64]; /* of the adapter, below /sys */
};

static struct slot slot_of(struct verbs_device *device)
{
    struct slot slot = {.device = device,
                        .numa = config_device(preload_settings(), device->index).numa};
    uint8_t bus = (uint8_t)(FIRST_BUS + 2 * device->index);

    snprintf(slot.root_bus, sizeof(slot.root_bus), PRELOAD_TREE_DOMAIN "%02x", bus);
    snprintf(slot.bus, sizeof(slot.bus), PRELOAD_TREE_DOMAIN "%02x", (uint8_t)(bus + 1));
    snprintf(slot.root, sizeof(slot.root), "pci%s", slot.root_bus);
    snprintf(slot.bridge, sizeof(slot.bridge), "%s:00.0", slot.root_bus);
    snprintf(slot.adapter, sizeof(slot.adapter), "%s:00.0", slot.bus);
    snprintf(slot.path, sizeof(slot.path), "devices/%s/%s/%s", slot.root, slot.bridge,
             slot.adapter);
    return slot;
}

/* The RDMA device */

enum gid_file {
    GID,
    GID_TYPE,
    GID_INTERFACE,
};

static void walk_gids(struct walk *walk, struct verbs_device *device, enum gid_file file)
{
    struct ibv_port_attr port;

    if (!is_here(walk) || verbs_query_port(device, 1, &port))
        return;
    for (int i = 0; i < port.gid_tbl_len; i++) {
        struct verbs_gid_entry entry;
        char name[16];

        snprintf(name, sizeof(name), "%d", i);
        if (!wants(walk, name))
            continue;
        const struct host_address *address =
            verbs_gid_entry(device, (unsigned)i, &entry) ? entry.address : NULL;

        if (file == GID)
            identifier(walk, name, &entry.gid, sizeof(entry.gid));
        else if (address && file == GID_TYPE)
            TEXT(walk, name,
                 device->ibv.transport_type == IBV_TRANSPORT_IB && !verbs_gid_is_v1(entry.kind)
                     ? "RoCE v2"
                     : "IB/RoCE v1");
        else if (address)
            TEXT(walk, name, "%s", address->interface);
    }
}

static void add_port_files(struct walk *walk, struct verbs_device *device)
{
    static const char *const widths[8] = {"1", "4", "8", "12", "2"};
    static const char *const speeds[8] = {"SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR"};
    struct ibv_port_attr port;

    if (!is_here(walk) || verbs_query_port(device, 1, &port))
        return;
    bool active = port.state == IBV_PORT_ACTIVE;
    unsigned rate = preload_port_rate(&port);
    TEXT(walk, "state", "%d: %s", port.state, active ? "ACTIVE" : "DOWN");
    TEXT(walk, "phys_state", "%d: %s", port.phys_state, active ? "LinkUp" : "Disabled");
    TEXT(walk, "link_layer", "Ethernet");
    TEXT(walk, "rate", "%u%s Gb/sec (%sX %s)", rate / 1000, rate % 1000 ? ".5" : "",
         widths[__builtin_ctz(port.active_width)], speeds[__builtin_ctz(port.active_speed)]);
    TEXT(walk, "cap_mask", "0x%08x", port.port_cap_flags);
    TEXT(walk, "lid", "0x%x", port.lid);
    TEXT(walk, "lid_mask_count", "%d", port.lmc);
    TEXT(walk, "sm_lid", "0x%x", port.sm_lid);
    TEXT(walk, "sm_sl", "%d", port.sm_sl);
}

static void walk_port(struct walk *walk, struct verbs_device *device)
{
    __be16 pkey;

    if (enter(walk, "gids")) {
        walk_gids(walk, device, GID);
    } else if (enter(walk, "gid_attrs")) {
        if (enter(walk, "types"))
            walk_gids(walk, device, GID_TYPE);
        else if (enter(walk, "ndevs"))
            walk_gids(walk, device, GID_INTERFACE);
    } else if (enter(walk, "pkeys")) {
        if (!verbs_query_pkey(1, 0, &pkey))
            TEXT(walk, "0", "0x%04x", be16toh(pkey));
    } else {
        add_port_files(walk, device);
    }
}

static void walk_device(struct walk *walk, const struct slot *slot)
{
    struct verbs_device *device = slot->device;
    struct ibv_device_attr_ex attr;
    struct utsname host;

    if (enter(walk, "ports")) {
        if (enter(walk, "1"))
            walk_port(walk, device);
        return;
    }
    LINK(walk, "device", "../../../%s", slot->adapter);
    if (!is_here(walk))
        return;
    verbs_query_device(device, &attr);
    uname(&host);
    TEXT(walk, "node_type", device->ibv.node_type == IBV_NODE_RNIC ? "4: RNIC" : "1: CA");
    TEXT(walk, "node_desc", "%.32s %.31s", host.nodename, device->ibv.name);
    identifier(walk, "node_guid", &attr.orig_attr.node_guid, sizeof(__be64));
    identifier(walk, "sys_image_guid", &attr.orig_attr.sys_image_guid, sizeof(__be64));
    TEXT(walk, "fw_ver", "%s", attr.orig_attr.fw_ver);
    TEXT(walk, "parent", "%s", verbs_main_address(device)->interface);
    TEXT(walk, "uevent", "NAME=%s", device->ibv.name);
}

static void walk_uverbs(struct walk *walk, const struct slot *slot)
{
    LINK(walk, "device", "../../../%s", slot->adapter);
    TEXT(walk, "abi_version", "1");
    TEXT(walk, "dev", "%d:%u", UVERBS_MAJOR, UVERBS_MINOR + slot->device->index);
    TEXT(walk, "ibdev", "%s", slot->device->ibv.name);
}

/* The PCI tree */

/* From "0-3,64" to "00000001,00000000,0000000f". */
static void list_to_mask(char text[PRELOAD_TREE_TEXT_SIZE])
{
    uint32_t words[PRELOAD_TREE_TEXT_SIZE / sizeof("00000000")] = {0};
    size_t top = 0;
    int saved = errno;

    for (char *at = text; *at >= '0' && *at <= '9'; at += *at == ',') {
        size_t cpu = strtoul(at, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : cpu;

        for (; cpu <= last && cpu / 32 < UTIL_COUNT(words); cpu++)
            words[top = cpu / 32] |= 1U << cpu % 32;
    }
    errno = saved;
    for (size_t i = 0; i <= top; i++)
        snprintf(text + 9 * i, 10, i < top ? "%08x," : "%08x", words[top - i]);
}

/* Those of the NUMA node, or all where the machine has no such node. */
static void add_local_cpus(struct walk *walk, int numa)
{
    char text[PRELOAD_TREE_TEXT_SIZE];

    if (!wants(walk, "local_cpulist") && !wants(walk, "local_cpus"))
        return;
    if (!util_read_file(text, sizeof(text), "/sys/devices/system/node/node%d/cpulist", numa) &&
        !util_read_file(text, sizeof(text), "/sys/devices/system/cpu/online"))
        return;
    TEXT(walk, "local_cpulist", "%s", text);
    list_to_mask(text);
    TEXT(walk, "local_cpus", "%s", text);
}

/* PCIe 4.0 x16 carries the port's rate with room to spare, so no program takes it for the limit. */
static void add_pci_files(struct walk *walk, const struct slot *slot, bool bridge)
{
    unsigned id = bridge ? PCI_BRIDGE : PCI_ADAPTER, class = bridge ? CLASS_BRIDGE : CLASS_ETHERNET;

    TEXT(walk, "class", "0x%06x", class);
    TEXT(walk, "vendor", "0x%04x", PCI_VENDOR);
    TEXT(walk, "device", "0x%04x", id);
    TEXT(walk, "subsystem_vendor", "0x%04x", PCI_VENDOR);
    TEXT(walk, "subsystem_device", "0x%04x", id);
    TEXT(walk, "revision", "0x00");
    TEXT(walk, "numa_node", "%d", slot->numa);
    TEXT(walk, "current_link_speed", "16.0 GT/s PCIe");
    TEXT(walk, "max_link_speed", "16.0 GT/s PCIe");
    TEXT(walk, "current_link_width", "16");
    TEXT(walk, "max_link_width", "16");
    TEXT(walk, "uevent", "PCI_CLASS=%X\nPCI_ID=%04X:%04X\nPCI_SLOT_NAME=%s", class, PCI_VENDOR, id,
         bridge ? slot->bridge : slot->adapter);
    add_local_cpus(walk, slot->numa);
}

static void walk_adapter(struct walk *walk, const struct slot *slot)
{
    const struct ibv_device *names = &slot->device->ibv;

    if (enter(walk, "infiniband")) {
        if (enter(walk, names->name))
            walk_device(walk, slot);
    } else if (enter(walk, "infiniband_verbs")) {
        if (enter(walk, names->dev_name))
            walk_uverbs(walk, slot);
    } else if (enter(walk, "net")) {
        enter(walk, verbs_main_address(slot->device)->interface);
    } else {
        add_pci_files(walk, slot, false);
    }
}

static void walk_root(struct walk *walk, const struct slot *slot)
{
    if (enter(walk, "pci_bus"))
        enter(walk, slot->root_bus);
    else if (!enter(walk, slot->bridge))
        return;
    else if (enter(walk, "pci_bus"))
        enter(walk, slot->bus);
    else if (enter(walk, slot->adapter))
        walk_adapter(walk, slot);
    else
        add_pci_files(walk, slot, true);
}

/* The folders that have an entry for each device */

static void add_to_class(struct walk *walk, const struct slot *slot)
{
    const char *name = slot->device->ibv.name;

    LINK(walk, name, "../../%s/infiniband/%s", slot->path, name);
}

static void add_to_verbs_class(struct walk *walk, const struct slot *slot)
{
    const char *name = slot->device->ibv.dev_name;

    LINK(walk, name, "../../%s/infiniband_verbs/%s", slot->path, name);
}

static void add_to_bus_class(struct walk *walk, const struct slot *slot)
{
    LINK(walk, slot->root_bus, "../../devices/%s/pci_bus/%s", slot->root, slot->root_bus);
    LINK(walk, slot->bus, "../../devices/%s/%s/pci_bus/%s", slot->root, slot->bridge, slot->bus);
}

static void add_to_bus(struct walk *walk, const struct slot *slot)
{
    LINK(walk, slot->bridge, "../../../devices/%s/%s", slot->root, slot->bridge);
    LINK(walk, slot->adapter, "../../../%s", slot->path);
}

static void add_to_devices(struct walk *walk, const struct slot *slot)
{
    if (!enter(walk, slot->root))
        return;
    walk_root(walk, slot);
    walk->done = true;
}

static void add_to_nodes(struct walk *walk, const struct slot *slot)
{
    add(walk, (struct preload_tree_entry){
                  .name = slot->device->ibv.dev_name,
                  .type = S_IFCHR,
                  .device = makedev(UVERBS_MAJOR, UVERBS_MINOR + slot->device->index)});
}

static void for_each_device(struct walk *walk, void (*step)(struct walk *, const struct slot *))
{
    for (struct verbs_device *device = verbs_devices; device && !walk->done;
         device = device->next) {
        struct slot slot = slot_of(device);

        if (!verbs_is_removed(device))
            step(walk, &slot);
    }
}

static void walk_classes(struct walk *walk)
{
    if (enter(walk, "infiniband")) {
        for_each_device(walk, add_to_class);
    } else if (enter(walk, "infiniband_verbs")) {
        TEXT(walk, "abi_version", "%d", UVERBS_ABI);
        for_each_device(walk, add_to_verbs_class);
    } else if (enter(walk, "pci_bus")) {
        for_each_device(walk, add_to_bus_class);
    } else if (enter(walk, "misc") && enter(walk, "rdma_cm")) {
        TEXT(walk, "abi_version", PRELOAD_RDMA_CM_ABI);
    }
}

static void walk_sys(struct walk *walk)
{
    if (enter(walk, "class"))
        walk_classes(walk);
    else if (enter(walk, "devices"))
        for_each_device(walk, add_to_devices);
    else if (enter(walk, "bus") && enter(walk, "pci") && enter(walk, "devices"))
        for_each_device(walk, add_to_bus);
}

void preload_tree_list(const char *folder, const char *only, preload_tree_visitor *visit,
                       void *context)
{
    struct walk walk = {.rest = folder, .only = only, .visit = visit, .context = context};

    if (!preload_settings())
        return;
    if (enter(&walk, "sys")) {
        walk_sys(&walk);
    } else if (enter(&walk, "dev") && enter(&walk, "infiniband")) {
        for_each_device(&walk, add_to_nodes);
        add(&walk, (struct preload_tree_entry){.name = "rdma_cm",
                                               .type = S_IFCHR,
                                               .device = makedev(MISC_MAJOR, CM_MINOR)});
    }
}
