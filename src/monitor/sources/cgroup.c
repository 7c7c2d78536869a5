/*
 * Finds a process's Slurm job and Kubernetes pod in its /proc/PID/cgroup. A reader in a cgroup
 * namespace sees paths that start with "/..", so no rule depends on how a path starts.
 */
#include <ctype.h>
#include <fcntl.h>
#include <string.h>

#include "monitor/sources/sources.h"

#define SLUID_LENGTH 14

static bool is_numbered(const char *name, const char *prefix)
{
    size_t length = strlen(prefix);

    return !strncmp(name, prefix, length) && name[length] &&
           !name[length + strspn(name + length, "0123456789")];
}

static bool is_sluid(const char *name)
{
    size_t length = 0;

    while (isalnum((unsigned char)name[length]))
        length++;
    return *name == 's' && length == SLUID_LENGTH && !name[length];
}

/*
 * cgroup v1 has slurm/uid_N/job_N. v2 has [NODE_]slurmstepd.scope/job_N or, from Slurm 26.05 on,
 * the job's SLUID in place of job_N. Below either come the job's steps.
 */
static void take_job(struct monitor_workload *workload, const char *parent, const char *name,
                     const char *child)
{
    const char *scope = strstr(parent, "slurmstepd.scope");

    if (!scope && !is_numbered(parent, "uid_") && strncmp(child, "step_", 5) != 0)
        return;
    if (is_numbered(name, "job_"))
        MONITOR_SET(workload->job, name + strlen("job_"));
    else if (is_sluid(name))
        MONITOR_SET(workload->job, name);
}

/*
 * kubelet names a pod's cgroup, whatever the runtime: podUID or, through systemd,
 * kubepods[-CLASS]-podUID.slice with underscores for dashes. A static pod's UID has no dashes.
 */
static void take_pod(struct monitor_workload *workload, const char *name)
{
    for (const char *at = name; (at = strstr(at, "pod")); at++) {
        const char *uid = at + strlen("pod");
        size_t length = strspn(uid, "0123456789abcdef-_");

        if ((at != name && at[-1] != '-') || (length != 32 && length != 36) ||
            (uid[length] && strncmp(uid + length, ".slice", 6) != 0))
            continue;
        monitor_copy(workload->pod, length + 1, uid);
        for (char *mark = workload->pod; (mark = strchr(mark, '_'));)
            *mark = '-';
    }
}

struct monitor_workload monitor_workload_parse(char *text)
{
    struct monitor_workload workload = {0};

    for (char *line; (line = strsep(&text, "\n"));) {
        const char *parent = "";

        strsep(&line, "/"); /* the hierarchy and its controllers */
        for (const char *name; (name = strsep(&line, "/")); parent = name) {
            take_job(&workload, parent, name, line ? line : "");
            take_pod(&workload, name);
        }
    }
    return workload;
}

struct monitor_workload monitor_workload_read(int pid)
{
    char path[32], text[COUNTERS_CGROUP_SIZE];

    snprintf(path, sizeof(path), "/proc/%d/cgroup", pid);
    monitor_read_text(AT_FDCWD, path, text, sizeof(text));
    return monitor_workload_parse(text);
}
