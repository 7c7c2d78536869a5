/* Says what a verdict does not cover. Each gap is said once, with a count and an example. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"

#define DRIVERS 4 /* that are named for one gap */
#define SILENT_SECONDS 180

struct gap {
    const char *word; /* in a port's `lacks` */
    bool (*applies)(const struct monitor_snapshot *snapshot, const struct monitor_port *port);
    const char *text;
};

static bool has_no_rate(const struct monitor_snapshot *snapshot, const struct monitor_port *port)
{
    return snapshot->seconds && port->source != MONITOR_VERBENA && port->fact[MONITOR_UP] != 0 &&
           isnan(monitor_packet_rate(&port->row)) && !strstr(port->lacks, "traffic");
}

static bool has_older_exporter(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                               const struct monitor_port *port)
{
    return port->source == MONITOR_ADAPTER && !strcmp(port->lacks, "release");
}

static bool is_stuck(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                     const struct monitor_port *port)
{
    return port->stuck;
}

static bool is_outlined(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                        const struct monitor_port *port)
{
    return port->outlined;
}

static bool is_uncabled(const struct monitor_snapshot *snapshot UTIL_UNUSED,
                        const struct monitor_port *port)
{
    return port->uncabled;
}

static bool is_silent(const struct monitor_snapshot *snapshot, const struct monitor_port *port)
{
    return snapshot->time - port->fact[MONITOR_REPORTED_AT] > SILENT_SECONDS;
}

static const struct gap gaps[] = {
    {"answer", NULL, "counters, as the driver does not answer"},
    {NULL, has_older_exporter,
     "FCS errors, discards and bonds, as the exporter is an older release"},
    {"driver", NULL, "an unknown driver's counters"},
    {"traffic", NULL, "traffic, for which there is no counter"},
    {"loss", NULL, "loss, for which there is no counter"},
    {"ethtool", NULL, "pause, discards and link errors, as ethtool gives no known statistics"},
    {"link", NULL, "link errors, for which there is no counter"},
    {"pause", NULL, "pause, for which there is no counter"},
    {NULL, has_no_rate, "the rate of traffic, which takes two readings with no reset between them"},
    {NULL, is_uncabled, "links that are down, and taken to have no cable"},
    {NULL, is_stuck, "counters that have stopped at their maximum"},
    {NULL, is_silent, "the present, as the switch has stopped reporting"},
    {NULL, is_outlined, "each kind of error by itself, which --hosts asks for"},
};

/* The example does not depend on the order in which the hosts answered. */
static bool precedes(const struct monitor_port *a, const struct monitor_port *b)
{
    int order = strverscmp(a->row.host->name, b->row.host->name);

    order = order ? order : strverscmp(a->device, b->device);
    return order ? order < 0 : a->number < b->number;
}

static void report_gap(struct monitor_snapshot *snapshot, const struct gap *gap)
{
    const struct monitor_port *example = NULL;
    const char *drivers[DRIVERS];
    char names[DRIVERS * (sizeof(example->driver) + 2) + 16] = "", *end = names,
                                                         label[2 * MONITOR_NAME];
    size_t count = 0, named = 0;

    monitor_each (struct monitor_port, port, &snapshot->ports) {
        if (!monitor_row_shown(&port->row) ||
            !(gap->word ? strstr(port->lacks, gap->word) != NULL : gap->applies(snapshot, port)))
            continue;
        if (!count++ || precedes(port, example))
            example = port;
        size_t i = 0;
        while (i < named && strcmp(drivers[i], port->driver) != 0)
            i++;
        if (gap->word && *port->driver && i == named && named < DRIVERS) {
            end = stpcpy(stpcpy(end, named ? ", " : " of "), port->driver);
            drivers[named++] = port->driver;
        }
    }
    if (example)
        monitor_unseen_add(snapshot, "%s: %zu port%s%s (%s%s %s)", gap->text, count,
                           count == 1 ? "" : "s", names, count == 1 ? "" : "such as ",
                           example->row.host->name,
                           monitor_port_label(example, label, sizeof(label)));
}

static void report_hosts(struct monitor_snapshot *snapshot, bool down, const char *text)
{
    const struct monitor_host *example = NULL;
    size_t count = 0;

    monitor_each (struct monitor_host, host, &snapshot->hosts)
        if (!host->hidden &&
            (down ? *host->problem : !*host->problem && !host->ports && !host->collects))
            example = count++ ? example : host;
    if (example)
        monitor_unseen_add(snapshot, "%s: %zu host%s (%s%s)", text, count, count == 1 ? "" : "s",
                           count == 1 ? "" : "such as ", example->name);
}

void monitor_unseen_add_qps(struct monitor_snapshot *snapshot)
{
    if (snapshot->unseen_qps)
        monitor_unseen_add(snapshot,
                           "the traffic of %u traced QP%s, to which programs post through a "
                           "vendor's own interface",
                           snapshot->unseen_qps, snapshot->unseen_qps == 1 ? "" : "s");
}

void monitor_unseen_find(struct monitor_snapshot *snapshot)
{
    bool switches = false;

    report_hosts(snapshot, true, "everything, as the exporter does not answer");
    report_hosts(snapshot, false, "any RDMA port");
    if (!snapshot->seconds)
        monitor_unseen_add(snapshot, "errors and pause, whose rates take a second reading");
    for (size_t i = 0; i < UTIL_COUNT(gaps); i++)
        report_gap(snapshot, &gaps[i]);
    if (snapshot->unread_processes)
        monitor_unseen_add(
            snapshot,
            "%u processes' counters, which are out of reach, damaged or of another release",
            snapshot->unread_processes);
    monitor_unseen_add_qps(snapshot);
    monitor_each (struct monitor_host, host, &snapshot->hosts)
        switches |= host->is_switch;
    if (!switches && snapshot->hosts.count)
        monitor_unseen_add(snapshot, "the switches' ports, as no counters came by sFlow");
}
