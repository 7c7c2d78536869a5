#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/log.h"
#include "common/util/sys.h"
#include "monitor/sources/sources.h"

struct monitor_local {
    const struct monitor_local_options *options;
    const char *sysfs;
    pthread_mutex_t reading_lock; /* guards the next two */
    struct monitor_files files;
    struct monitor_ledger ledger;
    struct monitor_programs *programs;
};

bool monitor_device_wanted(const struct monitor_local_options *options, const char *device)
{
    return (!options->include.given || monitor_pattern_matches(&options->include, device)) &&
           !monitor_pattern_matches(&options->exclude, device);
}

static bool check_sysfs(const char *path)
{
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (folder < 0) {
        util_log("cannot read %s: %s", path, strerror(errno));
        return false;
    }
    if (faccessat(folder, "class", F_OK, 0))
        util_log("%s has no folder class, so it shows no adapter: --sysfs stands for /sys", path);
    util_close(&folder);
    return true;
}

struct monitor_local *monitor_local_open(const struct monitor_local_options *options)
{
    if (options->sysfs && !check_sysfs(options->sysfs))
        return NULL;
    monitor_raise_descriptor_limit();
    struct monitor_local *local = monitor_allocate(sizeof(*local));
    local->options = options;
    local->sysfs = options->sysfs ? options->sysfs : "/sys";
    local->programs = monitor_programs_new(options);
    pthread_mutex_init(&local->reading_lock, NULL);
    return local;
}

void monitor_local_close(struct monitor_local *local)
{
    monitor_ledger_clear(&local->ledger);
    monitor_files_sweep(&local->files);
    monitor_programs_free(local->programs);
    free(local);
}

void monitor_local_admit(struct monitor_local *local, int seat)
{
    monitor_programs_admit(local->programs, seat);
}

static bool ip_address(const struct ifaddrs *entry, struct in6_addr *address)
{
    if (!entry->ifa_addr ||
        (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6))
        return false;
    *address = util_address_of(entry->ifa_addr, NULL);
    return true;
}

/* Finds a Verbena port's interface by its address, and any port's addresses by its interface. */
static void match_interface(struct monitor_port *port, const struct ifaddrs *list)
{
    struct in6_addr address;

    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (port->source == MONITOR_VERBENA && ip_address(entry, &address) &&
            util_address_equal(&address, &port->addresses[0]))
            MONITOR_SET(port->interface, entry->ifa_name);
    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (!strcmp(entry->ifa_name, port->interface) && ip_address(entry, &address))
            monitor_port_add_address(port, &address);
}

static void finish_ports(const struct monitor_reading *reading, bool live)
{
    struct ifaddrs *interfaces = NULL;

    monitor_each (struct monitor_port, port, &reading->snapshot->ports) {
        bool adapter = port->source == MONITOR_ADAPTER;

        if ((live || !adapter) && (interfaces || !getifaddrs(&interfaces)))
            match_interface(port, interfaces);
        if (*port->interface && adapter)
            monitor_interface_read(reading->sysfs, port);
        else if (*port->interface)
            monitor_interface_read_mtu(port);
        if (adapter && live && *port->interface)
            monitor_ethtool_read(port);
        if (adapter)
            monitor_driver_counters_map(port);
    }
    freeifaddrs(interfaces);
}

static void drop_rows(struct monitor_rows *rows)
{
    while (rows->count)
        free(rows->items[--rows->count]);
    util_table_clear(&rows->index);
}

static struct monitor_snapshot *read_host(struct monitor_local *local, bool details)
{
    struct monitor_reading reading = {
        .options = local->options,
        .snapshot = monitor_snapshot_new(),
        .sysfs = open(local->sysfs, O_RDONLY | O_DIRECTORY | O_CLOEXEC),
        .files = &local->files,
        .details = details,
    };
    struct monitor_snapshot *snapshot = reading.snapshot;
    struct utsname system;
    struct statfs mount;

    uname(&system);
    reading.host = monitor_host_get(snapshot, "");
    MONITOR_SET(reading.host->name,
                local->options->host_name ? local->options->host_name : system.nodename);
    monitor_sysfs_read(&reading);

    /* A copied tree describes another machine, of which this kernel knows nothing. */
    bool live = !fstatfs(reading.sysfs, &mount) && mount.f_type == SYSFS_MAGIC;
    if (live && snapshot->ports.count)
        monitor_netlink_read(&reading);

    monitor_programs_read(local->programs, &reading);
    if (!local->options->by_command)
        drop_rows(&snapshot->commands);
    if (snapshot->unread_processes)
        snprintf(snapshot->note, sizeof(snapshot->note),
                 "%u processes that use Verbena are left out: stopped, or of another release",
                 snapshot->unread_processes);
    finish_ports(&reading, live);
    util_close(&reading.sysfs);
    return snapshot;
}

struct monitor_snapshot *monitor_local_read(struct monitor_local *local, bool details)
{
    pthread_mutex_lock(&local->reading_lock);
    struct monitor_snapshot *snapshot = read_host(local, details);
    monitor_each (struct monitor_port, port, &snapshot->ports)
        monitor_ledger_follow(&local->ledger, port);
    pthread_mutex_unlock(&local->reading_lock);
    return snapshot;
}
