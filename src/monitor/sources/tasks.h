/*
 * Runs calls that a driver may never return from. They cannot be interrupted, so each works on data
 * of its own, in a thread that can be left behind.
 */
#pragma once

#include "monitor/model/model.h"

struct monitor_task {
    uint64_t key; /* it is not started while an earlier task with this key has yet to return */
    void *data;   /* NULL after monitor_tasks_run if it did not finish in time */
};

struct monitor_task_kind {
    void (*run)(void *data);
    void (*discard)(void *data); /* for one that did not finish in time, once it is out of use */
};

/* The tasks that were left behind. A zeroed one is empty. One thread at a time may use it. */
struct monitor_tasks {
    struct monitor_batch *late;
};

/* Returns when all have finished, or at the deadline, by util_now. */
void monitor_tasks_run(struct monitor_tasks *tasks, const struct monitor_task_kind *kind,
                       struct monitor_task *list, size_t count, uint64_t deadline);

/* Frees what it can. A task that still hangs keeps its data. */
void monitor_tasks_clear(struct monitor_tasks *tasks);
