/* Processes, summed by their Slurm job or pod. */
#include <string.h>

#include "monitor/model/model.h"

struct monitor_job *monitor_job_get(struct monitor_rows *rows, struct monitor_host *host,
                                    const char *device, const struct monitor_workload *workload)
{
    uint64_t key = monitor_key_text(monitor_key_text(host->row.key, device), workload->job);
    struct monitor_job *job =
        monitor_row_get(rows, monitor_key_text(key, workload->pod), host, sizeof(*job));

    MONITOR_SET(job->owner.device, device);
    job->owner.workload = *workload;
    return job;
}

/* Rates are summed and not taken from the sums, which fall when a process ends. */
void monitor_jobs_find(struct monitor_snapshot *snapshot)
{
    monitor_each (struct monitor_process, process, &snapshot->processes) {
        const struct monitor_owner *owner = &process->owner;

        if (!monitor_workload_known(&owner->workload))
            continue;
        struct monitor_job *job =
            monitor_job_get(&snapshot->jobs, process->row.host, owner->device, &owner->workload);
        job->uid = !job->processes++ || job->uid == process->uid ? process->uid : -1;
        job->qps += process->qps;
        job->counted += process->row.total[MONITOR_tx_payload_bytes] != MONITOR_UNKNOWN;
        monitor_row_add(&job->row, &process->row);
    }
}
