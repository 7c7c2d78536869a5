/* fork and exit. */
#include <pthread.h>
#include <unistd.h>

#include "device/engine/internal.h"

static struct engine_hooks *all_hooks;
static pid_t owner; /* a child of vfork shares our memory, and must leave it alone */
static __thread bool locked_for_fork __attribute__((tls_model("initial-exec")));

static void before_fork(void)
{
    locked_for_fork = !engine_lock_is_mine();
    if (locked_for_fork)
        engine_enter();
}

static void in_parent(void)
{
    if (locked_for_fork)
        engine_leave();
}

static void in_child(void)
{
    /* A fork from under the lock leaves the device in mid-step. That child can only exec or exit.
     */
    if (!locked_for_fork)
        return;
    owner = getpid();
    engine_lock_forget();
    engine_thread_forget();
    engine_sources_forget();
    engine_timers_forget();
    for (struct engine_hooks *hooks = all_hooks; hooks; hooks = hooks->next)
        if (hooks->forked)
            hooks->forked();
    engine_leave();
}

void engine_add_hooks(struct engine_hooks *hooks)
{
    if (hooks->added)
        return;
    if (!all_hooks) {
        ENGINE_SET(owner, getpid());
        pthread_atfork(before_fork, in_parent, in_child);
    }
    hooks->added = true;
    hooks->next = all_hooks;
    all_hooks = hooks;
}

__attribute__((destructor)) void engine_exit(void)
{
    static pid_t exited;
    int cancel_state;

    if (!ENGINE_GET(owner) || owner != getpid() || engine_lock_is_mine() ||
        !engine_lock_until(util_now() + UTIL_SECOND))
        return;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    engine_run_tasks(&engine_idle_tasks);
    if (exited != owner)
        for (struct engine_hooks *hooks = all_hooks; hooks; hooks = hooks->next)
            if (hooks->exiting)
                hooks->exiting();
    exited = owner;
    engine_unlock();
    pthread_setcancelstate(cancel_state, NULL);
}
