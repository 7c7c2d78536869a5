#include "monitor/sources/watch.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "monitor/model/json.h"
#include "monitor/model/metrics.h"
#include "monitor/server/server.h"

#define PARALLEL_SCRAPES 512
#define MAX_LISTED_HOSTS 100000 /* of --hosts, that are looked for */

static void take_details(struct monitor_snapshot *snapshot, struct monitor_host *host,
                         const struct monitor_request *request)
{
    if (request->status == 404)
        snprintf(snapshot->note, sizeof(snapshot->note),
                 "no processes or QPs: the exporter lacks --details on %.60s", host->instance);
    else if (*request->problem ||
             !monitor_json_read_details(snapshot, host, request->body, request->length))
        snprintf(snapshot->note, sizeof(snapshot->note), "no processes from %.60s/stat: %s",
                 host->instance, *request->problem ? request->problem : "not its JSON");
}

static bool read_exporters(const struct monitor_watch *watch, struct monitor_snapshot *snapshot,
                           const char *detailed)
{
    size_t count = watch->exporter_count, answered = 0;
    struct monitor_request *requests = util_allocate((count + 1) * sizeof(*requests));
    struct monitor_request *details = &requests[count];

    details->direct = true;
    details->access = &watch->access;
    for (size_t i = 0; i < count; i++) {
        requests[i].url = monitor_format("%s/metrics", watch->exporters[i].base);
        requests[i].direct = true;
        requests[i].access = &watch->access;
        if (!details->url && !strcmp(watch->exporters[i].instance, detailed))
            details->url = monitor_format("%s/stat", watch->exporters[i].base);
    }
    /* Parsing waits until all are in, so that it does not delay their timestamps. */
    monitor_http_fetch(requests, count + (details->url != NULL),
                       &(struct monitor_fetch){PARALLEL_SCRAPES, watch->timeout, NULL, NULL});
    for (size_t i = 0; i < count; i++) {
        struct monitor_host *host = monitor_host_get(snapshot, watch->exporters[i].instance);

        host->time = requests[i].time;
        MONITOR_SET(host->problem, requests[i].problem);
        if (!*host->problem && !monitor_metrics_read(snapshot, host, requests[i].body))
            MONITOR_SET(host->problem, "not Verbena's metrics");
        answered += !*host->problem;
        monitor_request_clear(&requests[i]);
    }
    if (details->url)
        take_details(snapshot, monitor_host_get(snapshot, detailed), details);
    if (!answered)
        MONITOR_SET(snapshot->note, "no exporter answered");
    monitor_request_clear(details);
    free(requests);
    return answered;
}

/* Prometheus keeps no processes or QPs, so they come from the host itself. */
static void read_details(const struct monitor_watch *watch, struct monitor_snapshot *snapshot,
                         const char *instance)
{
    struct monitor_request request = {.direct = true};
    struct monitor_url url;

    if (watch->at) {
        MONITOR_SET(snapshot->note, "Prometheus keeps no processes or QPs of the past");
        return;
    }
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        if (host->is_switch || *host->problem || strcmp(host->instance, instance) != 0 ||
            monitor_url_parse(&url, instance, MONITOR_EXPORT_PORT, (const char *[]){NULL}))
            continue;
        request.url = monitor_format("%s/stat", url.base);
        monitor_http_fetch(&request, 1, &(struct monitor_fetch){1, watch->timeout, NULL, NULL});
        host->time = request.time;
        take_details(snapshot, host, &request);
        monitor_request_clear(&request);
        free(url.base);
        return;
    }
}

/* A host that has stopped answering keeps its name. */
static void recall_names(struct monitor_snapshot *snapshot, const struct monitor_snapshot *before)
{
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        const struct monitor_host *earlier = monitor_row_find(&before->hosts, host->row.key);
        if (earlier && *host->problem && !*host->name)
            MONITOR_SET(host->name, earlier->name);
    }
}

static void note_other_reading(struct monitor_snapshot *snapshot,
                               const struct monitor_pattern *pattern)
{
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        if (!monitor_pattern_readings_differ(pattern, host->name))
            continue;
        char *note = monitor_format(
            "%s%s--hosts '%.40s' is read as a %s; as a %s, it would %s %.40s", snapshot->note,
            *snapshot->note ? "; " : "", pattern->text,
            pattern->is_list ? "Slurm host list" : "regular expression",
            pattern->is_list ? "regular expression (start it with ^ and end it with $)"
                             : "Slurm host list",
            monitor_pattern_matches(pattern, host->name) ? "leave out" : "choose", host->name);
        MONITOR_SET(snapshot->note, note);
        free(note);
        return;
    }
}

struct roll_call {
    struct util_table present; /* names, with and without their domains and ports */
    size_t called, absent;
    char example[MONITOR_HOST_NAME];
};

static void mark_present(struct roll_call *roll, const char *name)
{
    for (size_t length = 0, whole = strlen(name); length <= whole; length++)
        if (length == whole || name[length] == '.' || name[length] == ':')
            util_put(&roll->present, monitor_key_bytes(0, name, length), roll);
}

static bool call_name(void *context, const char *name)
{
    struct roll_call *roll = context;

    if (!util_table_get(&roll->present, monitor_key_text(0, name)) && !roll->absent++)
        MONITOR_SET(roll->example, name);
    return ++roll->called < MAX_LISTED_HOSTS;
}

/* A job's host that has no exporter must not pass for a healthy one. */
static void note_absent_hosts(struct monitor_snapshot *snapshot,
                              const struct monitor_pattern *pattern)
{
    struct roll_call roll = {0};

    if (!pattern->is_list)
        return;
    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        mark_present(&roll, host->name);
        mark_present(&roll, host->instance);
    }
    bool all = monitor_hostlist_expand(pattern->text, call_name, &roll);
    if (roll.absent)
        monitor_unseen_add(
            snapshot, "hosts that --hosts names and no exporter reports: %s%zu (%s%s)",
            all ? "" : "at least ", roll.absent, roll.absent == 1 ? "" : "such as ", roll.example);
    util_table_clear(&roll.present);
}

struct monitor_snapshot *monitor_watch_read(const struct monitor_watch *watch,
                                            const struct monitor_snapshot *before,
                                            const char *detailed, bool *failed)
{
    struct monitor_snapshot *snapshot =
        watch->local ? monitor_local_read(watch->local, true) : monitor_snapshot_new();

    *failed = false;
    if (watch->prometheus.base) {
        *failed = !monitor_prometheus_read(watch, snapshot, detailed);
        if (!*failed && *detailed)
            read_details(watch, snapshot, detailed);
        if (before)
            monitor_compute_detail_rates(snapshot, before);
    } else {
        if (!watch->local)
            *failed = !read_exporters(watch, snapshot, detailed);
        if (before) {
            monitor_compute_rates(snapshot, before);
            recall_names(snapshot, before);
        }
    }
    monitor_cluster_finish(snapshot, &watch->hosts);
    note_absent_hosts(snapshot, &watch->hosts);
    note_other_reading(snapshot, &watch->hosts);
    return snapshot;
}

static void count(FILE *out, unsigned number, const char *one, const char *many)
{
    fprintf(out, ", %u %s", number, number == 1 ? one : many);
}

char *monitor_watch_summary(const struct monitor_watch *watch,
                            const struct monitor_snapshot *snapshot)
{
    unsigned hosts = 0, down = 0, switches = 0, ports = 0, suspects = 0;
    time_t when = (time_t)snapshot->time;
    char clock[32], line[256];
    struct tm parts;

    monitor_each (struct monitor_host, host, &snapshot->hosts) {
        if (host->hidden)
            continue;
        hosts += !host->is_switch;
        switches += host->is_switch;
        down += *host->problem != '\0';
        ports += *host->problem ? 0 : host->ports;
    }
    monitor_each (struct monitor_row, suspect, &snapshot->suspects)
        suspects += monitor_row_shown(suspect);
    strftime(clock, sizeof(clock), watch->at ? "%F %T" : "%T", localtime_r(&when, &parts));
    FILE *out = fmemopen(line, sizeof(line), "w");
    if (!out)
        return monitor_format("%s", clock);
    fputs(clock, out);
    if (!watch->local)
        count(out, hosts, "host", "hosts");
    if (down)
        count(out, down, "DOWN", "DOWN");
    if (switches)
        count(out, switches, "switch", "switches");
    count(out, ports, "port", "ports");
    count(out, suspects, "suspect", "suspects");
    if (snapshot->unseen_count)
        count(out, snapshot->unseen_count, "gap", "gaps");
    if (snapshot->seconds)
        fprintf(out, ", rates over %.*fs", snapshot->seconds < 10, snapshot->seconds);
    fclose(out);
    return monitor_format("%s", line);
}
