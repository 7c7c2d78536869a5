/* Reads this host: adapters through the kernel, and Verbena's devices and traced programs
 * through their processes. */
#pragma once

#include "monitor/sources/pattern.h"

#define MONITOR_NO_ANSWER "answer" /* the `lacks` of a port whose driver hangs */

struct monitor_local_options {
    const char *sysfs;     /* NULL for /sys */
    const char *host_name; /* NULL for the kernel's */
    struct monitor_pattern include, exclude;
    bool by_command; /* also give totals by programs' names and by jobs */
};

struct monitor_local;

/* `options` must outlive it. Returns NULL, having said why, if the sysfs folder cannot be read. */
struct monitor_local *monitor_local_open(const struct monitor_local_options *options);
void monitor_local_close(struct monitor_local *local);

/*
 * Takes a snapshot, with processes, QPs and endpoints if `details` is set. From one call to the
 * next, the totals of Verbena's devices keep what ended processes counted. Any thread may call it.
 */
struct monitor_snapshot *monitor_local_read(struct monitor_local *local, bool details);

/* For an exporter: takes in the processes that came to its seat, and lets go of ended ones. */
void monitor_local_admit(struct monitor_local *local, int seat);

bool monitor_device_wanted(const struct monitor_local_options *options, const char *device);
