#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "monitor/sources/kernel.h"

struct monitor_local {
    const struct monitor_local_options *options;
    pthread_mutex_t reading_lock; /* guards the next two */
    struct monitor_kernel kernel;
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
    struct monitor_local *local = util_allocate(sizeof(*local));
    local->options = options;
    local->kernel.sysfs = options->sysfs ? options->sysfs : "/sys";
    local->programs = monitor_programs_new(options);
    pthread_mutex_init(&local->reading_lock, NULL);
    return local;
}

void monitor_local_close(struct monitor_local *local)
{
    monitor_ledger_clear(&local->ledger);
    monitor_kernel_clear(&local->kernel);
    monitor_programs_free(local->programs);
    free(local);
}

void monitor_local_admit(struct monitor_local *local, int seat)
{
    monitor_programs_admit(local->programs, seat);
}

static struct monitor_snapshot *read_host(struct monitor_local *local, bool details)
{
    struct monitor_reading reading = {
        .options = local->options,
        .snapshot = monitor_snapshot_new(),
        .details = details,
    };
    struct monitor_snapshot *snapshot = reading.snapshot;
    struct utsname system;

    uname(&system);
    reading.host = monitor_host_get(snapshot, "");
    MONITOR_SET(reading.host->name,
                local->options->host_name ? local->options->host_name : system.nodename);
    monitor_kernel_read_adapters(&local->kernel, &reading);
    monitor_programs_read(local->programs, &reading);
    monitor_unseen_add_qps(snapshot);
    monitor_kernel_read_interfaces(&local->kernel, &reading);
    return snapshot;
}

struct monitor_snapshot *monitor_local_read(struct monitor_local *local, bool details)
{
    pthread_mutex_lock(&local->reading_lock);
    struct monitor_snapshot *snapshot = read_host(local, details);
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (port->driver_counter_count || strcmp(port->lacks, MONITOR_NO_ANSWER) != 0)
            monitor_ledger_follow(&local->ledger, port);
    pthread_mutex_unlock(&local->reading_lock);
    return snapshot;
}
