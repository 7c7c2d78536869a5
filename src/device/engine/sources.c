/* The sources of work (descriptors, pollers and tasks), and one round over them. */

#include "common/util/sys.h"
#include "device/engine/internal.h"

static int control(struct engine_sources *sources, int operation, int fd, struct epoll_event *event)
{
    return (int)util_syscall(SYS_epoll_ctl, sources->epoll_fd, operation, fd, (long)event, 0);
}

int engine_watch(struct engine *engine, struct engine_watch *watch, uint32_t events)
{
    struct engine_sources *sources = &engine->sources;
    struct epoll_event event = {.events = events, .data.ptr = watch};

    if (watch->watched && watch->events == events)
        return 0;
    int error = engine_start(engine);
    if (error)
        return error;
    if (util_table_put(&sources->watches, (uintptr_t)watch, watch))
        return -ENOMEM;
    error = control(sources, watch->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd, &event);
    if (error) {
        if (!watch->watched)
            util_table_remove(&sources->watches, (uintptr_t)watch);
        return error;
    }
    watch->watched = true;
    watch->events = events;
    sources->generation++;
    if (sources->hot == watch && !(events & EPOLLIN))
        sources->hot = NULL;
    return 0;
}

void engine_unwatch(struct engine *engine, struct engine_watch *watch)
{
    struct engine_sources *sources = &engine->sources;

    if (!watch->watched)
        return;
    watch->watched = false;
    control(sources, EPOLL_CTL_DEL, watch->fd, NULL);
    util_table_remove(&sources->watches, (uintptr_t)watch);
    sources->generation++;
    for (int i = 0; i < sources->event_count; i++)
        if (sources->events[i].data.ptr == watch)
            sources->events[i].data.ptr = NULL;
    if (sources->last_busy == watch)
        sources->last_busy = sources->hot = NULL;
    if (engine->sleepers.waker == watch) {
        engine->sleepers.waker = NULL;
        engine_note_pending_work(engine); /* a sleeper's ppoll keeps it open */
    }
}

int engine_watch_move(struct engine *from, struct engine *to, struct engine_watch *watch)
{
    if (!watch->watched)
        return 0;
    engine_unwatch(from, watch);
    return engine_watch(to, watch, watch->events);
}

int engine_wait(struct engine *engine, struct epoll_event *events, int milliseconds)
{
    long count = util_syscall(SYS_epoll_pwait, engine->sources.epoll_fd, (long)events,
                              ENGINE_MAX_EVENTS, milliseconds, 0);

    return count < 0 ? 0 : (int)count;
}

static void note_busy_socket(struct engine *engine, struct engine_watch *watch)
{
    struct engine_sources *sources = &engine->sources;

    sources->last_busy_rounds = watch == sources->last_busy ? sources->last_busy_rounds + 1 : 0;
    sources->last_busy = watch;
    sources->hot =
        watch && sources->last_busy_rounds >= 4 && (watch->events & EPOLLIN) ? watch : NULL;
    sources->socket_time = engine->time;
}

static int fetch_events(struct engine *engine, struct epoll_event *events)
{
    engine_now(engine);
    return engine->sources.epoll_fd < 0 ? 0 : engine_wait(engine, events, 0);
}

/* Begins a round, which ends when event_count is cleared, and serves the pollers and the data. */
static bool serve_data(struct engine *engine, struct epoll_event *events, int count)
{
    engine->sources.events = events;
    engine->sources.event_count = count;
    engine->sources.generation++;
    if (count)
        engine_thread_bypassed(engine, true);
    bool work = engine_run_pollers(engine);

    for (int i = 0; i < count; i++) {
        struct engine_watch *watch = events[i].data.ptr;

        if (watch && watch->data && watch->ready(watch, events[i].events)) {
            note_busy_socket(engine, events[i].data.ptr); /* NULL if the callback removed it */
            work = true;
        }
    }
    return work;
}

static UTIL_OUT_OF_LINE void serve_data_of_others(struct engine *engine)
{
    struct epoll_event events[ENGINE_MAX_EVENTS];

    engine_for_each (other, engine) {
        if (other == engine)
            continue;
        serve_data(other, events, fetch_events(other, events));
        other->sources.event_count = 0;
    }
}

static bool has_event_for_all_locks(const struct engine_sources *sources)
{
    for (int i = 0; i < sources->event_count; i++) {
        const struct engine_watch *watch = sources->events[i].data.ptr;

        if (watch && !watch->data && !watch->own_lock)
            return true;
    }
    return false;
}

/* Serves what the locks at hand allow. These callbacks may use libc as they like. */
static bool serve_control(struct engine *engine, struct epoll_event *events, int count)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    bool work = false;

    if (engine->lock.all && engine->root->sibling && has_event_for_all_locks(&engine->sources))
        serve_data_of_others(engine);
    for (int i = 0; i < count; i++) {
        struct engine_watch *watch = events[i].data.ptr;

        if (watch && !watch->data && (watch->own_lock || engine->lock.all))
            work |= watch->ready(watch, events[i].events);
    }
    engine_timers_run(engine);
    return work;
}

/* The events may go stale on the way to the other locks, so it is a new round. */
static UTIL_OUT_OF_LINE bool sweep_with_all_locks(struct engine *engine)
{
    engine_lock_others(engine);
    engine_for_each (each, engine)
        engine_now(each);
    bool work = engine_sweep(engine);

    engine_unlock_others(engine);
    return work;
}

/*
 * Data comes before control, so that a disconnect does not overtake what was sent before it, and
 * both come before the timers, so that an ACK that has arrived beats its timeout.
 */
bool engine_serve(struct engine *engine, struct epoll_event *events, int count)
{
    bool work = serve_data(engine, events, count), needs_all = false;

    if (count || engine_timers_next(engine) <= engine->time) {
        bool alone = !engine->lock.all && engine_holds_all(engine);

        /* A callback may add an engine, whose lock is then among the others. */
        if (alone)
            engine_lock_others(engine);
        work |= serve_control(engine, events, count);
        needs_all = !engine->lock.all &&
                    (has_event_for_all_locks(&engine->sources) ||
                     (engine_timers_next(engine) <= engine->time && !engine->timers->own_lock));
        if (alone)
            engine_unlock_others(engine);
    }
    engine->sources.event_count = 0;
    return (needs_all && sweep_with_all_locks(engine)) || work;
}

bool engine_sweep(struct engine *engine)
{
    struct epoll_event events[ENGINE_MAX_EVENTS];

    return engine_serve(engine, events, fetch_events(engine, events));
}

void engine_drain(struct engine *engine)
{
    bool work = true;

    engine_for_each (each, engine)
        work &= !each->sources.event_count;
    /* Enough rounds for a full window from each peer, and no more, since peers may keep sending. */
    for (int round = 0; round < 16 && work; round++) {
        work = false;
        engine_for_each (each, engine)
            work |= engine_sweep(each);
    }
}

void engine_add_poller(struct engine *engine, struct engine_poller *poller)
{
    util_list_append(&engine->sources.pollers, &poller->node);
    engine_note_pending_work(engine);
}

void engine_remove_poller(struct engine *engine UTIL_UNUSED, struct engine_poller *poller)
{
    util_list_remove(&poller->node);
}

bool engine_run_pollers(struct engine *engine)
{
    bool work = false;

    util_list_for_each (poller, &engine->sources.pollers, struct engine_poller, node)
        work |= poller->poll(poller);
    return work;
}

bool engine_pollers_sleep(struct engine *engine, bool sleeping)
{
    bool work = false;

    engine->sources.sleeping_threads += sleeping ? 1 : -1;
    if (!sleeping && engine->sources.sleeping_threads)
        return false;

    util_list_for_each (poller, &engine->sources.pollers, struct engine_poller, node)
        work |= poller->sleep && poller->sleep(poller, sleeping);
    return work;
}

void engine_task_cancel(struct engine *engine UTIL_UNUSED, struct engine_task *task)
{
    if (task->queued)
        util_list_remove(&task->node);
    task->queued = false;
}

void engine_task_when_idle(struct engine *engine, struct engine_task *task)
{
    if (task->queued)
        return;
    task->queued = true;
    util_list_append(&engine->sources.idle_tasks, &task->node);
    engine_thread_idle_task(engine);
}

static UTIL_OUT_OF_LINE void run_tasks(struct engine *engine, struct util_list *tasks)
{
    while (!util_list_empty(tasks)) {
        struct engine_task *task = util_list_first(tasks, struct engine_task, node);

        engine_task_cancel(engine, task);
        task->run(task);
    }
}

void engine_run_idle_tasks(struct engine *engine)
{
    if (!util_list_empty(&engine->sources.idle_tasks))
        run_tasks(engine, &engine->sources.idle_tasks);
}

void engine_sources_forget(struct engine *engine)
{
    struct engine_sources *sources = &engine->sources;

    util_table_for_each (slot, &sources->watches)
        ((struct engine_watch *)slot->value)->watched = false;
    util_table_clear(&sources->watches);
    util_list_for_each (poller, &sources->pollers, struct engine_poller, node)
        engine_remove_poller(engine, poller);
    util_list_for_each (task, &sources->idle_tasks, struct engine_task, node)
        engine_task_cancel(engine, task);
    sources->sleeping_threads = engine->polling.sleepers = 0;
    engine->polling.woken = false;
    sources->last_busy = sources->hot = NULL;
}
