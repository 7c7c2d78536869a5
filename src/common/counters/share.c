/* Hands the process's record to readers: to those who call, and to the exporters that run. */
#include <stdio.h>
#include <sys/stat.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/host/user.h"
#include "common/util/proc.h"
#include "common/util/sys.h"

static void offer_to_exporters(struct counters *counters, uid_t user)
{
    for (unsigned seat = 0; seat < COUNTERS_EXPORT_SEATS; seat++) {
        struct util_unix_name name = util_unix_name(COUNTERS_EXPORT_NAME, user, seat);

        record_offer(&counters->record, &name);
    }
}

static void describe_process(struct counters_layout *memory)
{
    struct stat file;

    util_read_file(memory->cgroup, sizeof(memory->cgroup), "/proc/self/cgroup");
    util_read_file(memory->header.command, sizeof(memory->header.command), "/proc/self/comm");
    memory->header.pid = (uint32_t)getpid();
    memory->header.pid_namespace = stat("/proc/self/ns/pid", &file) ? 0 : (uint32_t)file.st_ino;
}

int counters_show(struct counters *counters, const char *device_name)
{
    struct counters_header *header = &counters->memory->header;

    snprintf(header->device, sizeof(header->device), "%s", device_name);
    describe_process(counters->memory);

    int error = counters->record.memory ? 0 : counters_move_to_record(counters);
    if (!error)
        error = record_listen(&counters->record);
    if (error)
        return error;
    /* An exporter listens before it looks for processes, so one of us finds the other. */
    uid_t root = host_outer_uid(0), user = host_outer_uid(geteuid());
    offer_to_exporters(counters, root);
    if (user != root)
        offer_to_exporters(counters, user);
    return 0;
}

int counters_open(struct counters *counters, const char *device_name, const char *transport,
                  const struct in6_addr *address, uint32_t mtu)
{
    if (counters->record.listener >= 0)
        return 0;
    struct counters_layout *memory = counters_memory(counters);
    if (!memory)
        return -ENOMEM;
    counters_set_address(counters, address, mtu);
    snprintf(memory->header.transport, sizeof(memory->header.transport), "%s", transport);
    return counters_show(counters, device_name);
}
