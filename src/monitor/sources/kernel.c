#include "monitor/sources/kernel.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"

/* Together they stay below the time that `top` gives an exporter. */
#define PATIENCE (2 * UTIL_SECOND)     /* for a whole reading */
#define LEAST_PATIENCE (400 * UTIL_MS) /* for each step, however long the earlier ones took */

#define MAX_OPEN_FILES 4096

/* A task's own copy of a port. */
struct port_task {
    struct monitor_port port;
    const char *sysfs;
    struct monitor_files *files; /* which it owns; or NULL */
    bool live, only_port;
};

static void run_tasks(struct monitor_kernel *kernel, const struct monitor_task_kind *kind,
                      struct monitor_task *list, size_t count)
{
    uint64_t least = util_now() + LEAST_PATIENCE;

    monitor_tasks_run(&kernel->tasks, kind, list, count, UTIL_MAX(kernel->deadline, least));
}

static int open_sysfs(const char *path)
{
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static void close_files(struct monitor_files *files)
{
    if (files)
        monitor_files_close(files);
    free(files);
}

static void discard_port(void *data)
{
    struct port_task *task = data;

    close_files(task->files);
    free(task->port.driver_counters);
    free(task);
}

static struct port_task *copy_port(const struct monitor_kernel *kernel,
                                   const struct monitor_port *port)
{
    struct port_task *task = util_allocate(sizeof(*task));

    task->port = *port;
    task->port.row.host = NULL;
    task->port.driver_counters =
        monitor_driver_counters_copy(port->driver_counters, port->driver_counter_count);
    task->sysfs = kernel->sysfs;
    task->live = kernel->live;
    return task;
}

static void take_port(struct monitor_port *port, struct port_task *task)
{
    free(port->driver_counters);
    task->port.row.host = port->row.host;
    *port = task->port;
    free(task);
}

static bool hangs(const struct monitor_port *port)
{
    return !strcmp(port->lacks, MONITOR_NO_ANSWER);
}

static void read_port(void *data)
{
    struct port_task *task = data;
    int sysfs = open_sysfs(task->sysfs);

    monitor_sysfs_read_port(sysfs, task->files, &task->port, task->only_port);
    util_close(&sysfs);
}

static void forget_files(struct monitor_kernel *kernel)
{
    util_table_for_each (slot, &kernel->files)
        close_files(slot->value);
    util_table_clear(&kernel->files);
}

static bool same_device(const struct monitor_rows *ports, size_t first, size_t second)
{
    return first < ports->count && second < ports->count &&
           !strcmp(((const struct monitor_port *)ports->items[first])->device,
                   ((const struct monitor_port *)ports->items[second])->device);
}

static void read_ports(struct monitor_kernel *kernel, const struct monitor_rows *ports)
{
    static const struct monitor_task_kind kind = {read_port, discard_port};
    struct monitor_task *list = util_resize(NULL, ports->count, sizeof(*list));
    size_t open_files = UTIL_MIN(sysconf(_SC_OPEN_MAX) / 4, MAX_OPEN_FILES);

    for (size_t i = 0; i < ports->count; i++) {
        struct port_task *task = copy_port(kernel, (const void *)ports->items[i]);
        uint64_t key = task->port.row.key;

        task->only_port = !same_device(ports, i, i - 1) && !same_device(ports, i, i + 1);
        task->files = util_table_get(&kernel->files, key) ?: util_allocate(sizeof(*task->files));
        task->files->limit = open_files / ports->count;
        util_table_remove(&kernel->files, key);
        list[i] = (struct monitor_task){key, task};
    }
    forget_files(kernel);
    run_tasks(kernel, &kind, list, ports->count);
    for (size_t i = 0; i < ports->count; i++) {
        struct monitor_port *port = (void *)ports->items[i];
        struct port_task *task = list[i].data;

        if (task) {
            util_put(&kernel->files, list[i].key, task->files);
            take_port(port, task);
        } else {
            MONITOR_SET(port->lacks, MONITOR_NO_ANSWER);
        }
    }
    free(list);
}

static void ask_netlink(void *data)
{
    monitor_netlink_read(data);
}

static void discard_reading(void *data)
{
    monitor_snapshot_free(((struct monitor_reading *)data)->snapshot);
    free(data);
}

/* `to` is empty. */
static void move_rows(struct monitor_rows *to, struct monitor_rows *from, struct monitor_host *host)
{
    *to = *from;
    *from = (struct monitor_rows){0};
    monitor_each (struct monitor_row, row, to)
        row->host = host;
}

static void read_netlink(struct monitor_kernel *kernel, const struct monitor_reading *reading)
{
    static const struct monitor_task_kind kind = {ask_netlink, discard_reading};
    struct monitor_snapshot *snapshot = reading->snapshot;
    struct monitor_reading *own = util_allocate(sizeof(*own));
    struct monitor_task task = {0, own};

    *own = *reading;
    own->snapshot = monitor_snapshot_new();
    own->host = monitor_host_get(own->snapshot, reading->host->instance);
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (!hangs(port))
            monitor_port_get(own->snapshot, own->host, port->device, port->number);
    run_tasks(kernel, &kind, &task, 1);
    if (!task.data) {
        monitor_unseen_add(snapshot, "the adapters' QPs, as RDMA netlink does not answer");
        return;
    }
    monitor_each (struct monitor_port, told, &own->snapshot->ports) {
        struct monitor_port *port = monitor_row_find(&snapshot->ports, told->row.key);

        if (port && *told->interface)
            MONITOR_SET(port->interface, told->interface);
    }
    move_rows(&snapshot->processes, &own->snapshot->processes, reading->host);
    move_rows(&snapshot->qps, &own->snapshot->qps, reading->host);
    move_rows(&snapshot->endpoints, &own->snapshot->endpoints, reading->host);
    discard_reading(own);
}

void monitor_kernel_read_adapters(struct monitor_kernel *kernel,
                                  const struct monitor_reading *reading)
{
    int sysfs = open_sysfs(kernel->sysfs);
    struct statfs mount;

    kernel->deadline = util_now() + PATIENCE;
    /* A copied tree describes another machine, of which this kernel knows nothing. */
    kernel->live = !fstatfs(sysfs, &mount) && mount.f_type == SYSFS_MAGIC;
    monitor_sysfs_list_ports(sysfs, reading);
    util_close(&sysfs);
    read_ports(kernel, &reading->snapshot->ports);
    if (kernel->live && reading->snapshot->ports.count)
        read_netlink(kernel, reading);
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

static void list_addresses(void *data)
{
    getifaddrs(data);
}

static void discard_addresses(void *data)
{
    freeifaddrs(*(struct ifaddrs **)data);
    free(data);
}

/* A driver that hangs may hold the lock that this needs. */
static void read_addresses(struct monitor_kernel *kernel, struct monitor_snapshot *snapshot)
{
    static const struct monitor_task_kind kind = {list_addresses, discard_addresses};
    bool wanted = false;

    monitor_each (struct monitor_port, port, &snapshot->ports)
        wanted |= kernel->live || port->source != MONITOR_ADAPTER;
    if (!wanted)
        return;
    struct monitor_task task = {0, util_allocate(sizeof(struct ifaddrs *))};
    run_tasks(kernel, &kind, &task, 1);
    if (!task.data) {
        monitor_unseen_add(snapshot, "the interfaces' addresses, as the kernel does not answer");
        return;
    }
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (kernel->live || port->source != MONITOR_ADAPTER)
            match_interface(port, *(struct ifaddrs **)task.data);
    discard_addresses(task.data);
}

static void read_interface(void *data)
{
    struct port_task *task = data;
    int sysfs = open_sysfs(task->sysfs);

    monitor_interface_read(sysfs, &task->port);
    util_close(&sysfs);
    if (task->live)
        monitor_ethtool_read(&task->port);
}

void monitor_kernel_read_interfaces(struct monitor_kernel *kernel,
                                    const struct monitor_reading *reading)
{
    static const struct monitor_task_kind kind = {read_interface, discard_port};
    const struct monitor_rows *ports = &reading->snapshot->ports;
    struct monitor_task *list = util_resize(NULL, ports->count, sizeof(*list));
    size_t count = 0;

    read_addresses(kernel, reading->snapshot);
    monitor_each (struct monitor_port, port, ports) {
        if (*port->interface && port->source == MONITOR_ADAPTER)
            list[count++] = (struct monitor_task){port->row.key, copy_port(kernel, port)};
        else if (*port->interface)
            monitor_interface_read_mtu(port);
    }
    run_tasks(kernel, &kind, list, count);
    for (size_t i = 0; i < count; i++) {
        struct monitor_port *port = monitor_row_find(ports, list[i].key);

        if (list[i].data)
            take_port(port, list[i].data);
        else
            MONITOR_SET(port->lacks, MONITOR_NO_ANSWER);
    }
    monitor_each (struct monitor_port, port, ports) {
        bool hung = hangs(port);

        if (port->source == MONITOR_ADAPTER)
            monitor_driver_counters_map(port);
        if (hung)
            MONITOR_SET(port->lacks, MONITOR_NO_ANSWER);
    }
    free(list);
}

void monitor_kernel_clear(struct monitor_kernel *kernel)
{
    forget_files(kernel);
    monitor_tasks_clear(&kernel->tasks);
}
