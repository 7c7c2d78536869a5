/* What `top` looks at: this host, some exporters, or a Prometheus server. */
#pragma once

#include "monitor/sources/http.h"
#include "monitor/sources/local.h"

struct monitor_watch {
    struct monitor_local *local; /* NULL if one of the next two is given */
    struct monitor_url *exporters;
    size_t exporter_count;
    struct monitor_url prometheus;
    struct monitor_access access; /* for those that the user named, and no other server */
    struct monitor_pattern hosts;
    double at;       /* a Unix time, or 0 for the present */
    double window;   /* what Prometheus's rates cover */
    double timeout;  /* for one HTTP request */
    double interval; /* between two looks */
};

/*
 * Takes a finished snapshot, with rates since `before` if that is not NULL. `detailed` is the
 * instance of a remote host whose processes and QPs are wanted too, or "". If nothing at all could
 * be read, *failed is set and the snapshot's note says why.
 */
struct monitor_snapshot *monitor_watch_read(const struct monitor_watch *watch,
                                            const struct monitor_snapshot *before,
                                            const char *detailed, bool *failed);

/* Fills an empty snapshot from Prometheus, with rates. On failure the note says why. */
bool monitor_prometheus_read(const struct monitor_watch *watch, struct monitor_snapshot *snapshot,
                             const char *detailed);

/* Names the hosts, ranks the ports, pairs the flows, and hides what `hosts` does not match. */
void monitor_cluster_finish(struct monitor_snapshot *snapshot, const struct monitor_pattern *hosts);

/* One line on the snapshot: its hosts, how many are down, and so on. The caller frees it. */
char *monitor_watch_summary(const struct monitor_watch *watch,
                            const struct monitor_snapshot *snapshot);

/* Runs the live view until the user quits. False, having said why, if the terminal is unfit. */
bool monitor_screen_run(const struct monitor_watch *watch);
