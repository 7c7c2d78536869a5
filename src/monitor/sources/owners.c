/* Who holds a QP, as the kernel's list and the programs' own counters both name it. */
#include <fcntl.h>
#include <string.h>

#include "monitor/sources/sources.h"

uint64_t monitor_process_key(const struct monitor_host *host, const char *device, int pid,
                             const char *module)
{
    return monitor_key_text(monitor_key_number(monitor_key_text(host->row.key, device), pid),
                            module);
}

uint64_t monitor_qp_key(const struct monitor_host *host, const char *device, uint32_t port,
                        uint32_t number)
{
    /* Only QPs 0 and 1 exist once on every port. */
    return monitor_key_number(monitor_key_number(monitor_key_text(host->row.key, device), number),
                              number <= 1 ? port : 0);
}

void monitor_owner_read(struct monitor_owner *owner, const char *device, int pid)
{
    char path[32];

    MONITOR_SET(owner->device, device);
    owner->pid = pid;
    snprintf(path, sizeof(path), "/proc/%d/comm", pid);
    monitor_read_text(AT_FDCWD, path, owner->command, sizeof(owner->command));
    owner->workload = monitor_workload_read(pid);
}
