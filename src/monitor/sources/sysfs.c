/* Adapters' ports and counters, from /sys/class/infiniband. */
#include <arpa/inet.h>
#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/sys.h"
#include "common/util/text.h"
#include "monitor/sources/sources.h"

#define MAX_GIDS 256
#define FIRST_MULTICAST_LID 0xc000
#define GID_GAP 4 /* a table is taken to end after this many empty entries */

static int open_folder(int parent, const char *name)
{
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

/* Lists a folder with mlx5_2 before mlx5_10. The caller frees each entry and the list. */
static int list_folder(int parent, const char *name, struct dirent ***entries)
{
    *entries = NULL;
    return scandirat(parent, name, entries, is_visible, versionsort);
}

/* "4: ACTIVE", or the name alone. */
static double read_state(struct monitor_files *files, int folder, const char *file,
                         const char *const names[], size_t count)
{
    char text[64];

    monitor_files_text(files, folder, file, text, sizeof(text));
    if (isdigit((unsigned char)*text))
        return strtod(text, NULL);
    for (size_t i = 0; i < count; i++)
        if (!strcasecmp(text, names[i]))
            return (double)i + 1;
    return NAN;
}

static void read_link(struct monitor_files *files, int folder, struct monitor_port *port)
{
    static const char *const states[] = {"DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"};
    static const char *const physical[] = {
        "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery"};
    double state = read_state(files, folder, "state", states, UTIL_COUNT(states));

    port->fact[MONITOR_STATE] = state;
    port->fact[MONITOR_UP] = isnan(state) ? NAN : (double)(state >= 4);
    port->fact[MONITOR_PHYSICAL_STATE] =
        read_state(files, folder, "phys_state", physical, UTIL_COUNT(physical));
    port->fact[MONITOR_LINK_RATE] = monitor_files_number(files, folder, "rate") * 1e9 / 8;
    monitor_files_text(files, folder, "link_layer", port->link_layer, sizeof(port->link_layer));
}

/* On Ethernet a GID is an IP address. */
static void read_addresses(struct monitor_files *files, int folder, struct monitor_port *port)
{
    for (int i = 0, gap = 0; i < MAX_GIDS && gap < GID_GAP; i++) {
        char name[sizeof("gids/-2147483648")], text[64];
        struct in6_addr gid;

        snprintf(name, sizeof(name), "gids/%d", i);
        monitor_files_text(files, folder, name, text, sizeof(text));
        if (inet_pton(AF_INET6, text, &gid) != 1 || !(gid.s6_addr32[2] | gid.s6_addr32[3])) {
            gap++;
            continue;
        }
        gap = 0;
        monitor_port_add_address(port, &gid);
    }
}

/* What a traced program may name as its peer, besides an IP address. */
static void read_identifiers(struct monitor_files *files, int folder, struct monitor_port *port)
{
    char text[64];
    struct in6_addr gid;

    monitor_files_text(files, folder, "gids/0", text, sizeof(text));
    if (inet_pton(AF_INET6, text, &gid) == 1 && (gid.s6_addr32[2] | gid.s6_addr32[3]))
        port->gid = gid;
    if (strcmp(port->link_layer, "InfiniBand") != 0)
        return;
    double lid = monitor_files_number(files, folder, "lid");
    port->lid = lid > 0 && lid < FIRST_MULTICAST_LID ? (uint16_t)lid : 0;
}

/* The PCI function's interface for this port; they count their ports from 0. */
static void find_interface(int device, struct monitor_port *port)
{
    struct dirent **entries;
    int count = list_folder(device, "device/net", &entries);

    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];

        snprintf(path, sizeof(path), "device/net/%s/dev_port", entries[i]->d_name);
        double index = monitor_read_number(device, path);
        if (!*port->interface && (isnan(index) ? 0 : index) + 1 == port->number)
            MONITOR_SET(port->interface, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

static void read_hardware(struct monitor_files *files, int device, struct monitor_port *port)
{
    char target[PATH_MAX] = "";

    /* irdma and EFA name no model, so the PCI device id stands in. */
    if (!monitor_files_text(files, device, "hca_type", port->model, sizeof(port->model)))
        monitor_files_text(files, device, "device/device", port->model, sizeof(port->model));
    monitor_files_text(files, device, "fw_ver", port->firmware, sizeof(port->firmware));
    if (readlinkat(device, "device", target, sizeof(target) - 1) > 0 &&
        strchr(basename(target), ':'))
        MONITOR_SET(port->pci_address, basename(target));
    ssize_t length = readlinkat(device, "device/driver", target, sizeof(target) - 1);
    target[UTIL_MAX(length, 0)] = '\0';
    MONITOR_SET(port->driver, basename(target));

    /* A virtual function reports 0 or 255 lanes. */
    double lanes = monitor_files_number(files, device, "device/current_link_width");
    double most = monitor_files_number(files, device, "device/max_link_width");
    port->fact[MONITOR_PCIE_LANES] = lanes >= 1 && lanes <= 32 ? lanes : NAN;
    port->fact[MONITOR_PCIE_MAX_LANES] = most >= 1 && most <= 32 ? most : NAN;
    port->fact[MONITOR_PCIE_RATE] =
        monitor_files_number(files, device, "device/current_link_speed") * 1e9;
    port->fact[MONITOR_PCIE_MAX_RATE] =
        monitor_files_number(files, device, "device/max_link_speed") * 1e9;
}

static void read_port(struct monitor_files *files, int device, struct monitor_port *port,
                      bool only_port)
{
    char name[32];

    snprintf(name, sizeof(name), "ports/%u", port->number);
    int folder = open_folder(device, name);
    monitor_files_begin(files, folder, device, only_port);
    read_link(files, folder, port);
    read_hardware(files, device, port);
    if (!monitor_files_text(files, folder, "gid_attrs/ndevs/0", port->interface,
                            sizeof(port->interface)))
        find_interface(device, port);
    if (!strcmp(port->link_layer, "Ethernet"))
        read_addresses(files, folder, port);
    read_identifiers(files, folder, port);
    monitor_files_read_counters(files, port);
    util_close(&folder);
}

void monitor_sysfs_read_port(int sysfs, struct monitor_files *files, struct monitor_port *port,
                             bool only_port)
{
    char path[MONITOR_NAME + 32];

    snprintf(path, sizeof(path), "class/infiniband/%s", port->device);
    int device = open_folder(sysfs, path);
    read_port(files, device, port, only_port);
    util_close(&device);
}

static void list_device(const struct monitor_reading *reading, int devices, const char *name)
{
    char path[NAME_MAX + sizeof("/ports")];
    struct dirent **entries;

    snprintf(path, sizeof(path), "%s/ports", name);
    int count = list_folder(devices, path, &entries);
    for (int i = 0; i < count; i++) {
        uint64_t number;

        if (util_text_number(entries[i]->d_name, UINT32_MAX, &number))
            monitor_port_get(reading->snapshot, reading->host, name, (uint32_t)number);
        free(entries[i]);
    }
    free(entries);
}

void monitor_sysfs_list_ports(int sysfs, const struct monitor_reading *reading)
{
    int devices = open_folder(sysfs, "class/infiniband");
    struct dirent **entries;
    int count = list_folder(devices, ".", &entries);

    for (int i = 0; i < count; i++) {
        if (monitor_device_wanted(reading->options, entries[i]->d_name))
            list_device(reading, devices, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    util_close(&devices);
}
