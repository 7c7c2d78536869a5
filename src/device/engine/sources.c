/* The sources of work (descriptors, pollers and tasks), and one round over them. */
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/engine/internal.h"

struct util_list engine_input_tasks = {&engine_input_tasks, &engine_input_tasks};
struct util_list engine_idle_tasks = {&engine_idle_tasks, &engine_idle_tasks};
unsigned engine_generation, engine_sleeping_pollers;
struct engine_watch *engine_hot;
uint64_t engine_socket_work_time;

static struct util_list pollers = {&pollers, &pollers};
static struct util_table watches; /* by address */
static int epoll_fd = -1, wake_fd = -1;
static bool pollers_woken;
static unsigned sleeping_threads;

/* The events being served, so that a callback can withdraw those of a watch that it removes. */
static struct epoll_event *serving;
static int serving_count;

/* The data socket that last had work, and for how many rounds no other has had any. */
static struct engine_watch *last_busy;
static unsigned last_busy_rounds;

int engine_sources_open(void)
{
    if (epoll_fd < 0)
        epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd >= 0 && wake_fd < 0)
        wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return wake_fd < 0 ? -errno : 0;
}

static int control(int operation, int fd, struct epoll_event *event)
{
    return (int)util_syscall(SYS_epoll_ctl, epoll_fd, operation, fd, (long)event, 0);
}

int engine_watch(struct engine_watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    int error = engine_start();

    if (error || (watch->watched && watch->events == events))
        return error;
    if (util_table_put(&watches, (uintptr_t)watch, watch))
        return -ENOMEM;
    error = control(watch->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd, &event);
    if (error) {
        if (!watch->watched)
            util_table_remove(&watches, (uintptr_t)watch);
        return error;
    }
    watch->watched = true;
    watch->events = events;
    engine_generation++;
    if (engine_hot == watch && !(events & EPOLLIN))
        engine_hot = NULL;
    return 0;
}

void engine_unwatch(struct engine_watch *watch)
{
    if (!watch->watched)
        return;
    watch->watched = false;
    control(EPOLL_CTL_DEL, watch->fd, NULL);
    util_table_remove(&watches, (uintptr_t)watch);
    engine_generation++;
    for (int i = 0; i < serving_count; i++)
        if (serving[i].data.ptr == watch)
            serving[i].data.ptr = NULL;
    if (last_busy == watch)
        last_busy = engine_hot = NULL;
}

int engine_wait(struct epoll_event *events, int milliseconds)
{
    long count =
        util_syscall(SYS_epoll_pwait, epoll_fd, (long)events, ENGINE_MAX_EVENTS, milliseconds, 0);

    return count < 0 ? 0 : (int)count;
}

void engine_wake_pollers(void)
{
    const uint64_t one = 1;

    if (!pollers_woken)
        util_write(wake_fd, &one, sizeof(one));
    pollers_woken = true;
}

void engine_nap(uint64_t nanoseconds)
{
    struct pollfd sources[] = {{.fd = epoll_fd, .events = POLLIN},
                               {.fd = wake_fd, .events = POLLIN}};
    struct timespec limit = util_timespec(nanoseconds);
    uint64_t count;

    /* The last to wake clears the descriptor, so nobody may join them meanwhile. */
    if (pollers_woken)
        return;
    engine_sleeping_pollers++;
    engine_unlock();
    util_syscall(SYS_ppoll, (long)sources, UTIL_COUNT(sources), (long)&limit, 0, 0);
    engine_lock_to_poll();
    if (--engine_sleeping_pollers == 0 && pollers_woken) {
        util_read(wake_fd, &count, sizeof(count));
        pollers_woken = false;
    }
}

static void note_busy_socket(struct engine_watch *watch)
{
    last_busy_rounds = watch == last_busy ? last_busy_rounds + 1 : 0;
    last_busy = watch;
    engine_hot = watch && last_busy_rounds >= 4 && (watch->events & EPOLLIN) ? watch : NULL;
    engine_socket_work_time = engine_time;
}

static bool serve_data(void)
{
    bool work = false;

    for (int i = 0; i < serving_count; i++) {
        struct engine_watch *watch = serving[i].data.ptr;

        if (watch && watch->data && watch->ready(watch, serving[i].events)) {
            note_busy_socket(serving[i].data.ptr); /* NULL if the callback removed it */
            work = true;
        }
    }
    return work;
}

/* The callbacks that are off the data path may use libc as they like. */
static bool serve_control(void)
{
    int cancel_state, saved_errno = errno;
    bool work = false;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (int i = 0; i < serving_count; i++) {
        struct engine_watch *watch = serving[i].data.ptr;

        if (watch && !watch->data)
            work |= watch->ready(watch, serving[i].events);
    }
    engine_timers_run();
    engine_run_tasks(&engine_input_tasks);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return work;
}

/*
 * Data comes before control, so that a disconnect does not overtake what was sent before it, and
 * both come before the timers, so that an ACK that has arrived beats its timeout.
 */
bool engine_serve(struct epoll_event *events, int count)
{
    serving = events;
    serving_count = count;
    engine_generation++;
    if (count)
        engine_thread_bypassed(true);
    bool work = engine_run_pollers();
    work |= serve_data();
    engine_run_tasks(&engine_input_tasks);
    if (count || engine_timers_next() <= engine_time)
        work |= serve_control();
    serving_count = 0;
    return work;
}

bool engine_sweep(void)
{
    struct epoll_event events[ENGINE_MAX_EVENTS];

    engine_now();
    return engine_serve(events, epoll_fd < 0 ? 0 : engine_wait(events, 0));
}

void engine_drain(void)
{
    /* Enough rounds for a full window from each peer, and no more, since peers may keep sending. */
    for (int round = 0; round < 16 && !serving_count && engine_sweep(); round++)
        ;
}

void engine_add_poller(struct engine_poller *poller)
{
    util_list_append(&pollers, &poller->node);
    engine_note_pending_work();
}

void engine_remove_poller(struct engine_poller *poller)
{
    util_list_remove(&poller->node);
}

bool engine_run_pollers(void)
{
    bool work = false;

    util_list_for_each (poller, &pollers, struct engine_poller, node)
        work |= poller->poll(poller);
    return work;
}

bool engine_pollers_sleep(bool sleeping)
{
    bool work = false;

    sleeping_threads += sleeping ? 1 : -1;
    if (!sleeping && sleeping_threads)
        return false;

    util_list_for_each (poller, &pollers, struct engine_poller, node)
        work |= poller->sleep(poller, sleeping);
    return work;
}

void engine_task_cancel(struct engine_task *task)
{
    if (task->queued)
        util_list_remove(&task->node);
    task->queued = false;
}

void engine_task_after_input(struct engine_task *task)
{
    engine_task_cancel(task);
    task->queued = true;
    util_list_append(&engine_input_tasks, &task->node);
}

void engine_task_when_idle(struct engine_task *task)
{
    if (task->queued)
        return;
    task->queued = true;
    util_list_append(&engine_idle_tasks, &task->node);
    engine_thread_idle_task();
}

void engine_run_queued(struct util_list *tasks)
{
    while (!util_list_empty(tasks)) {
        struct engine_task *task = util_list_first(tasks, struct engine_task, node);

        engine_task_cancel(task);
        task->run(task);
    }
}

void engine_run_idle_tasks(void)
{
    engine_run_tasks(&engine_idle_tasks);
}

static void forget_tasks(struct util_list *tasks)
{
    util_list_for_each (task, tasks, struct engine_task, node)
        engine_task_cancel(task);
}

void engine_sources_forget(void)
{
    util_close(&epoll_fd);
    util_close(&wake_fd);
    util_table_for_each (slot, &watches)
        ((struct engine_watch *)slot->value)->watched = false;
    util_table_clear(&watches);
    util_list_for_each (poller, &pollers, struct engine_poller, node)
        engine_remove_poller(poller);
    forget_tasks(&engine_input_tasks);
    forget_tasks(&engine_idle_tasks);
    sleeping_threads = engine_sleeping_pollers = 0;
    pollers_woken = false;
    last_busy = engine_hot = NULL;
}
