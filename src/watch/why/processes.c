/* Which processes a pid stands for, and their snapshots. */
#include <dirent.h>
#include <signal.h>
#include <stdlib.h>

#include "common/util/proc.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "watch/why/internal.h"

/* What the files that a process has open or mapped say about it. */
enum standing {
    STRANGER,
    PRELOADED, /* it has one of our libraries, and no snapshot */
    SHOWN,
    DENIED,
    UNREADABLE,
};

struct candidate {
    enum standing standing;
    enum snapshot_problem problem;
    struct snapshot_view view;
};

bool why_fail(struct why_report *report, const char *format, ...)
{
    UTIL_FORMAT(report->problem, format);
    return false;
}

bool why_fail_as_unreadable(struct why_report *report, pid_t pid, enum snapshot_problem problem)
{
    if (problem == SNAPSHOT_OTHER_RELEASE)
        return why_fail(report,
                        "process %d runs with another release of Verbena; use that "
                        "release's command, or start the program again with this one",
                        pid);
    if (problem == SNAPSHOT_EMPTY)
        return why_fail(report,
                        "process %d could not write its snapshot; check its limits "
                        "on file size and address space (ulimit -f, ulimit -v)",
                        pid);
    return why_fail(report,
                    "the snapshot of process %d is damaged; the program may have written "
                    "over memory that is not its own",
                    pid);
}

/* The next entry of a folder of /proc that is a number, or -1. */
static int next_number(DIR *folder)
{
    uint64_t number;

    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (util_text_number(entry->d_name, INT32_MAX, &number))
            return (int)number;
    return -1;
}

static void close_folder(DIR *folder)
{
    if (folder)
        closedir(folder);
}

static void take_file(struct candidate *candidate, int fd)
{
    struct snapshot_view view;
    enum snapshot_problem problem = snapshot_view_map(&view, fd);

    if (problem) {
        if (candidate->standing != SHOWN)
            *candidate = (struct candidate){.standing = UNREADABLE, .problem = problem};
        return;
    }
    /* The device knows all that the layer does, and more. */
    if (candidate->standing == SHOWN && view.header.writer != SNAPSHOT_BY_DEVICE) {
        snapshot_view_close(&view);
        return;
    }
    snapshot_view_close(&candidate->view);
    *candidate = (struct candidate){.standing = SHOWN, .view = view};
}

static struct candidate open_snapshot(pid_t pid)
{
    pid_t thread = snapshot_living_thread(pid);
    DIR *files = opendir(why_text("/proc/%d/fd", thread).text);
    struct candidate candidate = {.standing = !files && errno == EACCES ? DENIED : STRANGER};

    for (int number; (number = next_number(files)) >= 0;) {
        int fd = snapshot_open(thread, number);

        if (fd >= 0)
            take_file(&candidate, fd);
        else if (fd == -EACCES && candidate.standing == STRANGER)
            candidate.standing = DENIED;
        util_close(&fd);
    }
    close_folder(files);
    return candidate;
}

static struct candidate look_at(pid_t pid)
{
    struct candidate candidate = open_snapshot(pid);
    FILE *maps =
        candidate.standing == STRANGER ? fopen(why_text("/proc/%d/maps", pid).text, "re") : NULL;
    bool has_counters = false, has_snapshot = false;
    char *line = NULL;
    size_t room = 0;

    while (maps && getline(&line, &room, maps) > 0) {
        has_counters |= strstr(line, "/memfd:verbena-counters") != NULL;
        has_snapshot |= strstr(line, "/memfd:" SNAPSHOT_FILE_NAME) != NULL;
        if (strstr(line, "/libverbena-preload.so") || strstr(line, "/libverbena-watch.so") ||
            strstr(line, "/libverbena-check.so"))
            candidate.standing = PRELOADED;
    }
    free(line);
    if (maps)
        fclose(maps);
    if (!has_counters && !has_snapshot)
        return candidate;
    /* It may have opened its device just now. */
    candidate = open_snapshot(pid);
    if (candidate.standing != STRANGER)
        return candidate;
    return (struct candidate){.standing = UNREADABLE,
                              .problem = has_snapshot ? SNAPSHOT_DAMAGED : SNAPSHOT_OTHER_RELEASE};
}

void why_renew_view(struct why_process *process)
{
    struct candidate candidate = open_snapshot(process->pid);

    if (candidate.standing != SHOWN)
        return;
    snapshot_view_close(&process->view);
    process->view = candidate.view;
}

void why_add_process(struct why_report *report, pid_t pid, const struct snapshot_view *view)
{
    char name[32];

    report->processes =
        util_resize(report->processes, report->count + 1, sizeof(*report->processes));

    struct why_process *process = &report->processes[report->count++];

    *process = (struct why_process){.pid = pid, .view = *view};
    util_read_file(name, sizeof(name), "/proc/%d/comm", pid);
    util_text_printable(process->command, sizeof(process->command), name, strlen(name));
}

struct kin {
    pid_t pid, parent;
};

/* The ancestor's descendants, but for ourselves. The caller frees the array. */
static size_t descendants_of(pid_t ancestor, struct kin **found)
{
    DIR *proc = opendir("/proc");
    struct kin *all = NULL;
    size_t count = 0, kept = 0;

    for (struct kin each; (each.pid = next_number(proc)) >= 0;) {
        if (each.pid == getpid() || !util_process_state(each.pid, &each.parent))
            continue;
        if (!(count & (count - 1)))
            all = util_resize(all, 2 * count + 1, sizeof(*all));
        all[count++] = each;
    }
    close_folder(proc);
    /* Children move to the front, behind their parents. */
    for (size_t next = 0; next <= kept && kept < count; next++) {
        pid_t parent = next ? all[next - 1].pid : ancestor;

        for (size_t i = kept; i < count; i++) {
            struct kin child = all[i];

            if (child.parent != parent)
                continue;
            all[i] = all[kept];
            all[kept++] = child;
        }
    }
    *found = all;
    return kept;
}

static bool has_queues(const struct snapshot_view *view)
{
    struct snapshot_block block = {0};

    while (view->memory && snapshot_next(view, &block) > 0)
        if (block.kind == SNAPSHOT_QP || block.kind == SNAPSHOT_CQ)
            return true;
    return false;
}

static bool fail_as_denied(struct why_report *report, pid_t pid)
{
    if (kill(pid, 0) && errno == EPERM)
        return why_fail(report,
                        "process %d belongs to another user; only that user and root may "
                        "look into it",
                        pid);
    return why_fail(report,
                    "process %d does not let others look into it, as after a change of user "
                    "or of capabilities; ask as root",
                    pid);
}

/* Adds those that have a snapshot. Returns the most telling of the others, with its pid. */
static struct candidate add_descendants(struct why_report *report, pid_t *pid)
{
    struct candidate best = {0};
    struct kin *kin;
    size_t count = descendants_of(*pid, &kin);

    for (size_t i = 0; i < count; i++) {
        struct candidate candidate = look_at(kin[i].pid);

        if (candidate.standing == SHOWN) {
            why_add_process(report, kin[i].pid, &candidate.view);
        } else if (candidate.standing > best.standing) {
            best = candidate;
            *pid = kin[i].pid;
        }
    }
    free(kin);
    return best;
}

bool why_find_processes(struct why_report *report)
{
    pid_t pid = util_process_of_thread(report->pid);

    if (!pid && kill(report->pid, 0) && errno == EPERM)
        return fail_as_denied(report, report->pid);
    if (!pid)
        return why_fail(report, "there is no process %d", report->pid);
    if (snapshot_living_thread(pid) < 0)
        return why_fail(report, "process %d has ended, and its parent has not waited for it", pid);
    struct candidate candidate = look_at(pid);

    if (candidate.standing == UNREADABLE)
        return why_fail_as_unreadable(report, pid, candidate.problem);
    if (candidate.standing == SHOWN)
        why_add_process(report, pid, &candidate.view);
    if (has_queues(&candidate.view))
        return true;
    pid_t other = pid;
    struct candidate below = add_descendants(report, &other);

    if (report->count)
        return true;
    if (below.standing > candidate.standing) {
        candidate = below;
        pid = other;
    }
    if (candidate.standing == UNREADABLE)
        return why_fail_as_unreadable(report, pid, candidate.problem);
    if (candidate.standing == DENIED)
        return fail_as_denied(report, pid);
    if (candidate.standing == STRANGER)
        return why_fail(report,
                        "process %d does not run under Verbena, nor does any that it has "
                        "started; start the program with 'verbena run' or 'verbena trace'",
                        pid);
    why_add_process(report, pid, &candidate.view);
    return true;
}
