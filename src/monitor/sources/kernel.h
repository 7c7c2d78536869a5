/* Asks the kernel about this host's ports, so that a driver that hangs costs only its own figures.
 */
#pragma once

#include "monitor/sources/sources.h"
#include "monitor/sources/tasks.h"

/* What lasts from one reading to the next. It starts zeroed, but for the path. */
struct monitor_kernel {
    const char *sysfs;
    struct monitor_tasks tasks;
    struct util_table files; /* each port's open ones */
    /* Of the present reading: */
    uint64_t deadline;
    bool live; /* the tree is this kernel's own */
};

/* Adds the adapters' ports, processes, QPs and endpoints. */
void monitor_kernel_read_adapters(struct monitor_kernel *kernel,
                                  const struct monitor_reading *reading);

/* After that, adds what each port's network interface has, on Verbena's devices too. */
void monitor_kernel_read_interfaces(struct monitor_kernel *kernel,
                                    const struct monitor_reading *reading);

void monitor_kernel_clear(struct monitor_kernel *kernel);
