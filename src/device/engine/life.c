/* The process's engines, and its one hook for fork and for exit. */
#include <pthread.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "device/engine/internal.h"

static struct engine *engine_list;

#define for_each_engine(each)                                                            \
    for (struct engine * (each) = __atomic_load_n(&engine_list, __ATOMIC_ACQUIRE); each; \
         (each) = __atomic_load_n(&(each)->next, __ATOMIC_ACQUIRE))

bool engine_holds_any_lock(void)
{
    for_each_engine (engine)
        if (engine_lock_is_mine(engine))
            return true;
    return false;
}

/* A fork from under a lock leaves a device in mid-step. That child can only exec or exit. */
static void before_fork(void)
{
    if (engine_holds_any_lock())
        return;
    for_each_engine (engine)
        if (engine == engine->root)
            engine_enter(engine);
    engine_list->forking = true;
}

static bool is_forking(void)
{
    return engine_lock_is_mine(engine_list) && engine_list->forking;
}

static void in_parent(void)
{
    if (!is_forking())
        return;
    engine_list->forking = false;
    for_each_engine (engine)
        if (engine == engine->root && engine != engine_list)
            engine_unlock_all(engine);
    engine_leave(engine_list);
}

static void in_child(void)
{
    if (!is_forking())
        return;
    for_each_engine (engine) {
        engine->pid = getpid();
        engine->exited = false;
        engine->lock.waiters = engine->lock.sleepers = engine->lock.deferring = 0;
        engine_sources_forget(engine);
        while (engine->timers)
            engine_timer_cancel(engine, engine->timers);
        engine_thread_reset(engine);
    }
    for_each_engine (engine)
        for (struct engine_hooks *hooks = engine->hooks; hooks; hooks = hooks->next)
            if (hooks->forked)
                hooks->forked(hooks);
    in_parent();
}

static void set_up(struct engine *engine, uint64_t (*clock)(void))
{
    *engine = (struct engine){.root = engine,
                              .clock = clock ?: util_now,
                              .simulated = clock,
                              .pid = getpid(),
                              .polling.longest_sleep = ENGINE_TICK / 2,
                              .sources.epoll_fd = -1,
                              .polling.wake_fd = -1,
                              .thread = {.alarm.fd = -1, .wake_up.fd = -1}};
    util_list_init(&engine->sources.pollers);
    util_list_init(&engine->sources.idle_tasks);
}

static void enlist(struct engine *engine)
{
    struct engine **end = &engine_list;

    while (*end)
        end = &(*end)->next;
    __atomic_store_n(end, engine, __ATOMIC_RELEASE);
}

void engine_init(struct engine *engine, uint64_t (*clock)(void))
{
    set_up(engine, clock);
    engine_lock_init();
    enlist(engine);
    if (engine == engine_list)
        pthread_atfork(before_fork, in_parent, in_child);
}

struct engine *engine_add(struct engine *root)
{
    struct engine *last = root;

    while (last->sibling)
        last = last->sibling;
    struct engine *engine =
        root->simulated || last->index + 1 == ENGINE_MAX ? NULL : util_alloc_apart(sizeof(*engine));

    if (!engine)
        return NULL;
    set_up(engine, NULL);
    engine->root = root;
    engine->index = last->index + 1;
    engine_try_lock(engine);
    engine->lock.all = true;
    last->sibling = engine;
    enlist(engine);
    return engine;
}

void engine_add_hooks(struct engine *engine, struct engine_hooks *hooks)
{
    if (hooks->added)
        return;
    hooks->added = true;
    hooks->next = engine->root->hooks;
    engine->root->hooks = hooks;
}

void engine_stop_all(uint64_t patience, void (*work)(void *argument, bool stopped), void *argument)
{
    uint64_t deadline = util_now() + patience, taken = 0, bit = 1;
    bool stopped = true;

    for_each_engine (engine) {
        if (!engine_lock_is_mine(engine) && engine_lock_until(engine, deadline))
            taken |= bit;
        stopped &= engine_lock_is_mine(engine);
        bit <<= 1;
    }
    work(argument, stopped);
    for_each_engine (engine) {
        if (taken & 1)
            engine_unlock(engine);
        taken >>= 1;
    }
}

__attribute__((destructor)) void engine_exit(void)
{
    UTIL_HOLD_CANCELLATION;

    if (engine_holds_any_lock())
        return;
    for_each_engine (engine) {
        if (engine != engine->root || engine->pid != getpid() ||
            !engine_lock_all(engine, util_now() + UTIL_SECOND))
            continue;
        engine_for_each (each, engine)
            engine_run_idle_tasks(each);
        if (!engine->exited)
            for (struct engine_hooks *hooks = engine->hooks; hooks; hooks = hooks->next)
                if (hooks->exiting)
                    hooks->exiting(hooks);
        engine->exited = true;
        engine_unlock_all(engine);
    }
}
