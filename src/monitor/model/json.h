/* Snapshots as JSON. The keys are a promise to users: only add. */
#pragma once

#include "monitor/model/model.h"

/* What `stat --json` prints, on one line. */
void monitor_json_write_host(const struct monitor_snapshot *snapshot, FILE *out);

/* What `top --json` prints, on one line. The snapshot has been through monitor_cluster_finish. */
void monitor_json_write_cluster(const struct monitor_snapshot *snapshot, FILE *out);

/* Adds the processes and QPs of monitor_json_write_host's text. False if it is something else. */
bool monitor_json_read_details(struct monitor_snapshot *snapshot, struct monitor_host *host,
                               const char *text, size_t length);
