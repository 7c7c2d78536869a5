/*
 * What a program's threads sleep on. A wait in its own poll or epoll passes no verb, so only the
 * kernel knows of it. Where that will not say, as under Yama, less is known.
 */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/select.h>

#include "common/util/lines.h"
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "watch/why/internal.h"

enum {
    MOST_POLLED = 65536,
    MOST_NESTING = 4,  /* of epoll descriptors, as in the kernel */
    CM_ID_SIZE = 2048, /* librdmacm's structure is smaller */
};

enum call {
    RUNS,
    DELAYS,
    SLEEPS,
    POLL,
    SELECT,
    EPOLL,
    FUTEX,
};

struct look {
    struct why_process *process;
    const char *task; /* the thread's folder: the process's is empty once its main thread ends */
    int memory;
    struct util_table seen; /* descriptors */
};

static enum call kind_of(long number)
{
    switch (number) {
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
    case SYS_restart_syscall: /* a poll with a timeout that was stopped; it keeps its arguments */
        return POLL;
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:
        return SELECT;
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
    case SYS_epoll_pwait2:
        return EPOLL;
    case SYS_futex:
        return FUTEX;
    case SYS_nanosleep:
    case SYS_clock_nanosleep:
        return DELAYS;
#ifdef SYS_pause
    case SYS_pause:
#endif
    case SYS_rt_sigsuspend:
    case SYS_rt_sigtimedwait:
    case SYS_read:
    case SYS_recvfrom:
    case SYS_accept:
    case SYS_accept4:
    case SYS_wait4:
    case SYS_waitid:
    case SYS_kill:
    case SYS_tgkill:
        return SLEEPS;
    default:
        return RUNS;
    }
}

static bool peek(const struct look *look, uint64_t address, void *to, size_t size)
{
    return pread(look->memory, to, size, (off_t)address) == (ssize_t)size;
}

/* An epoll's line is like "tfd: 5 events: 19 data: ...". EPOLLONESHOT clears the events. */
static bool watches_for_input(const char *line)
{
    const char *events = strstr(line, "events:");

    return !strncmp(line, "tfd:", strlen("tfd:")) && events &&
           (strtoul(events + strlen("events:"), NULL, 16) & POLLIN);
}

/* Notes the descriptor and, if it is an epoll's, those that it watches. */
static void note(struct look *look, int fd, int depth)
{
    struct util_lines lines;

    if (fd < 0 || util_table_get(&look->seen, (uint32_t)fd))
        return;
    util_put(&look->seen, (uint32_t)fd, look);
    util_put(&look->process->threads.fds, (uint32_t)fd, look->process);
    if (depth == MOST_NESTING)
        return;
    util_lines_open(&lines, why_text("%s/fdinfo/%d", look->task, fd).text);
    for (const char *line; (line = util_lines_next(&lines));)
        if (watches_for_input(line))
            note(look, (int)strtol(line + strlen("tfd:"), NULL, 10), depth + 1);
    util_close(&lines.fd);
}

static void note_poll(struct look *look, uint64_t address, uint64_t count)
{
    struct pollfd entry;

    for (uint64_t i = 0; count <= MOST_POLLED && i < count &&
                         peek(look, address + i * sizeof(entry), &entry, sizeof(entry));
         i++)
        if (entry.events & POLLIN)
            note(look, entry.fd, 0);
}

static void note_select(struct look *look, int count, uint64_t address)
{
    fd_set readable;

    count = UTIL_MIN(count, FD_SETSIZE);
    if (count > 0 && peek(look, address, &readable, util_align((size_t)count, 64) / 8))
        for (int fd = 0; fd < count; fd++)
            if (FD_ISSET(fd, &readable))
                note(look, fd, 0);
}

/*
 * rdma_destroy_id waits on a condition inside the id, after the device has forgotten it. Until the
 * id is freed, its second word leads to its channel, which starts with the descriptor.
 */
static void note_futex(struct look *look, uint64_t address)
{
    why_for_each_block (channel, &look->process->now, SNAPSHOT_CHANNEL, snapshot_channel) {
        uint64_t id = channel->destroyed_address;
        uintptr_t pointer;
        int fd;

        if (id && address - id < CM_ID_SIZE &&
            peek(look, id + sizeof(pointer), &pointer, sizeof(pointer)) &&
            peek(look, pointer, &fd, sizeof(fd)) && fd == channel->fd)
            look->process->threads.destroying_id = true;
    }
}

static struct why_text text_of(const char *task, const char *name)
{
    struct why_text line;

    util_read_file(line.text, sizeof(line.text), "%s/%s", task, name);
    return line;
}

static enum call look_at_thread(struct look *look, const char *task)
{
    struct why_text line = text_of(task, "syscall");
    char *rest;
    long number = strtol(line.text, &rest, 10);
    enum call call = rest == line.text ? RUNS : kind_of(number);
    uint64_t first = strtoull(rest, &rest, 16), second = strtoull(rest, NULL, 16);

    look->task = task;
    if (look->memory < 0)
        look->memory = open(why_text("%s/mem", task).text, O_RDONLY | O_CLOEXEC);
    if (!line.text[0]) {
        line = text_of(task, "wchan");
        look->process->threads.polls_unknown |=
            strstr(line.text, "poll") || strstr(line.text, "select");
    } else if (call == POLL) {
        note_poll(look, first, second);
    } else if (call == SELECT) {
        note_select(look, (int)first, second);
    } else if (call == EPOLL) {
        note(look, (int)first, 0);
    } else if (call == FUTEX) {
        note_futex(look, first);
    }
    return call;
}

/* The device's thread, or the layer's. A program's own threads bear its name, whatever that is. */
static bool is_ours(const char *task)
{
    struct why_text name = text_of(task, "comm");

    return !strcmp(name.text, "verbena") || !strcmp(name.text, "verbena-watch");
}

void why_look_at_threads(struct why_process *process)
{
    struct why_threads *threads = &process->threads;
    struct why_text folder = why_text("/proc/%d/task", process->pid);
    DIR *tasks = opendir(folder.text);
    struct look look = {.process = process, .memory = -1};
    uint64_t id;

    threads->count = 0;
    threads->all_asleep = true;
    threads->destroying_id = false;
    for (const struct dirent *entry; tasks && (entry = readdir(tasks));) {
        struct why_text task = why_text("%s/%s", folder.text, entry->d_name);

        if (!util_text_number(entry->d_name, INT32_MAX, &id) ||
            util_process_state((pid_t)id, NULL) == 'Z' ||
            ((pid_t)id != process->pid && is_ours(task.text)))
            continue;
        enum call call = look_at_thread(&look, task.text);

        threads->count++;
        threads->all_asleep &= call != RUNS;
        threads->works |= call == RUNS || call == DELAYS;
    }
    if (tasks)
        closedir(tasks);
    util_close(&look.memory);
    util_table_clear(&look.seen);
}
