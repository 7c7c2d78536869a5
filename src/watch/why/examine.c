/* Watches the processes for long enough to tell a wait from a moment's delay. */
#include <stdlib.h>

#include "common/util/proc.h"
#include "common/util/sys.h"
#include "watch/why/internal.h"

/* What was under way when we were asked has this long to settle. */
#define SETTLING (150 * UTIL_MS)
#define WINDOW (850 * UTIL_MS)

/* The layer hears of a port's state only when the program asks, or reads the event. */
static void read_port_state(struct snapshot_port *port)
{
    char state[32];

    if (!strchr(port->device, '/') &&
        util_read_file(state, sizeof(state), "/sys/class/infiniband/%s/ports/%u/state",
                       port->device, port->number))
        port->down = strtol(state, NULL, 10) < IBV_PORT_ACTIVE;
    if (port->down && port->down_time <= port->up_time)
        port->down_time = port->up_time + 1; /* at the earliest */
}

static bool sample_all(struct why_report *report)
{
    for (size_t i = 0; i < report->count; i++) {
        struct why_process *process = &report->processes[i];
        struct why_sample oldest = process->before;
        char state = util_process_state(process->pid, NULL);

        why_forget_model(process);
        if (!state && report->count == 1)
            return why_fail(report, "process %d has just ended", process->pid);
        process->stopped = snapshot_is_stopped(state);
        process->before = process->now;
        process->now = oldest;
        why_renew_view(process);
        if (!state)
            snapshot_view_close(&process->view);
        if (!why_sample_take(&process->now, &process->view, util_now()))
            return why_fail_as_unreadable(report, process->pid, SNAPSHOT_DAMAGED);
        struct snapshot_port *ports = process->now.blocks[SNAPSHOT_PORT];

        for (size_t j = 0; !why_is_device(process) && j < process->now.counts[SNAPSHOT_PORT]; j++)
            read_port_state(&ports[j]);
        why_look_at_threads(process);
    }
    return true;
}

static void judge_all(struct why_report *report)
{
    why_judge(report->processes, report->count, true);
}

/*
 * Whether a longer look would add nothing: no object has changed, and only failures are found. With
 * no finding, a program that polls seldom, or waits for a CPU, may yet show what it waits for.
 */
static bool is_settled(const struct why_process *process)
{
    if (!why_samples_equal(&process->before, &process->now))
        return false;
    why_for_each (finding, process, finding)
        if (!process->stopped && !(finding->qp && finding->qp->now->failure.time))
            return false;
    return process->stopped || process->finding_count || !process->cq_count;
}

/* A replier that has ended, or cannot be read, is not known to be at work. */
static bool watch_longer(struct why_report *report, struct why_report *repliers)
{
    bool seen = sample_all(repliers);

    util_sleep(WINDOW);
    if (seen && sample_all(repliers)) {
        judge_all(repliers);
        for (size_t i = 0; i < repliers->count; i++)
            why_note_served(&report->served, &repliers->processes[i]);
    }
    if (!sample_all(report))
        return false;
    for (size_t i = 0; i < report->count; i++)
        report->processes[i].served = &report->served;
    judge_all(report);
    return true;
}

bool why_examine(struct why_report *report, pid_t pid)
{
    struct why_report repliers = {0};
    bool settled = true;

    *report = (struct why_report){.pid = pid};
    if (!why_find_processes(report) || !sample_all(report))
        return false;
    util_sleep(SETTLING);
    if (!sample_all(report))
        return false;
    judge_all(report);
    for (size_t i = 0; i < report->count; i++) {
        settled &= is_settled(&report->processes[i]);
        why_add_repliers(&repliers, &report->processes[i]);
    }
    bool judged = (settled && !repliers.count) || watch_longer(report, &repliers);

    why_report_free(&repliers);
    return judged;
}

void why_report_free(struct why_report *report)
{
    for (size_t i = 0; i < report->count; i++)
        why_process_free(&report->processes[i]);
    free(report->processes);
    util_table_clear(&report->served);
}
