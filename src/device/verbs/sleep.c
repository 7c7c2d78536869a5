/*
 * Threads of the program that sleep for a completion event, in ibv_get_cq_event or in their own
 * poll or epoll_wait. In a quick exchange they serve the engine meanwhile (engine/sleeper.c). That
 * lasts about two ticks, and then they block in the call that they would have made anyway.
 *
 * A signal that comes while such a thread is awake interrupts nothing. So early in the call, the
 * program cannot tell that from a signal which came just before it.
 */
#include <fcntl.h>
#include <semaphore.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"
#include "device/verbs/restart.h"

enum {
    SLEEPS_PER_EVENT = 4, /* a thread that sleeps more often waits for something else */
    MOST_DESCRIPTORS = 64
};

/* Where this thread's last event came from, and for how many more of its own sleeps that counts. */
static __thread struct {
    struct engine *engine;
    unsigned sleeps;
} last_event __attribute__((tls_model("initial-exec")));

/* In ibv_get_cq_event */

/* One that has just been found non-blocking is not asked again. */
static bool would_block(struct verbs_channel *channel)
{
    return !__atomic_load_n(&channel->events, __ATOMIC_RELAXED) &&
           !__atomic_exchange_n(&channel->found_empty, false, __ATOMIC_RELAXED) &&
           !(util_syscall(SYS_fcntl, channel->queue.fd, F_GETFL, 0, 0, 0) & O_NONBLOCK);
}

/* A read of a descriptor that has been closed meanwhile goes on until a signal ends it. */
static int UTIL_COLD wait_for_signal(void)
{
    UTIL_KEEP_ERRNO;
    sem_t never;

    sem_init(&never, 0, 0);
    sem_wait(&never);
    return -EINTR;
}

/* Returns 0 with a count, -EAGAIN with none, -EINTR, or -EBADF if the channel has gone. */
static int serve_for_count(struct verbs_channel *channel, struct engine *engine,
                           struct engine_sleeper *sleeper)
{
    __atomic_fetch_add(&channel->servers, 1, __ATOMIC_RELAXED);
    snapshot_wait_begin(channel->queue.shown);
    int result = engine_sleeper_serve(engine, sleeper);
    bool destroyed = channel->destroyed;

    if (!destroyed)
        snapshot_wait_end(channel->queue.shown);
    if (!__atomic_sub_fetch(&channel->servers, 1, __ATOMIC_ACQ_REL) && destroyed)
        free(channel);
    if (result == -EINTR && verbs_handler_interrupts())
        return -EINTR;
    return destroyed ? -EBADF : sleeper->done ? 0 : -EAGAIN;
}

/* It returns with the engine's lock, even if it fails. */
static int sleep_for_count(struct verbs_channel *channel, struct engine *engine)
{
    struct pollfd fds[1 + ENGINE_SLEEPER_FDS] = {{.fd = channel->queue.fd, .events = POLLIN}};
    struct engine_sleeper sleeper = {
        .fds = fds, .count = 1, .deadline = UTIL_NEVER, .queue = &channel->queue};
    int error = -EAGAIN;

    pthread_testcancel();
    engine_lock(engine);
    if (engine_sleeper_begin(engine, &sleeper)) {
        if (verbs_handlers_agree(engine->time))
            error = serve_for_count(channel, engine, &sleeper);
        else
            engine_sleeper_decline(engine);
    }
    if (error == -EAGAIN || error == -EBADF) {
        engine_unlock(engine);
        error = error == -EAGAIN ? verbs_queue_take_count(&channel->queue) : wait_for_signal();
        engine_lock(engine);
    }
    engine_sleeper_end(engine, &sleeper);
    return error;
}

/* With a count it takes an engine's lock: any would do, and this is likely to be its own. */
static int take_count(struct verbs_channel *channel, struct engine **locked)
{
    struct engine *engine = *locked = __atomic_load_n(&channel->engine, __ATOMIC_ACQUIRE);
    int error;

    if (would_block(channel)) {
        if ((error = sleep_for_count(channel, engine)))
            engine_unlock(engine);
        return error;
    }
    error = verbs_queue_take_count(&channel->queue);
    if (error == -EAGAIN)
        __atomic_store_n(&channel->found_empty, true, __ATOMIC_RELAXED);
    if (!error)
        engine_lock(engine);
    return error;
}

int verbs_get_cq_event(struct ibv_comp_channel *handle, struct ibv_cq **out, void **cq_context)
{
    struct verbs_channel *channel = verbs_channel(handle);
    struct engine *engine;
    int error;

    while (!(error = take_count(channel, &engine))) {
        error = verbs_take_cq_event(channel, out, cq_context);
        engine_unlock(engine);
        last_event.engine = engine;
        last_event.sleeps = SLEEPS_PER_EVENT;
        if (error != -EAGAIN)
            break;
    }
    return error;
}

/* In the program's own call */

bool verbs_thread_awaits_events(void)
{
    return last_event.sleeps;
}

static int milliseconds_until(uint64_t deadline, uint64_t now)
{
    return deadline == UTIL_NEVER
               ? -1
               : (int)((deadline - UTIL_MIN(deadline, now) + UTIL_MS - 1) / UTIL_MS);
}

int verbs_sleep_in(const struct verbs_sleep *sleep, int milliseconds)
{
    struct engine *engine = last_event.engine;
    struct pollfd fds[MOST_DESCRIPTORS + ENGINE_SLEEPER_FDS];
    struct engine_sleeper sleeper = {
        .fds = fds, .count = (unsigned)sleep->count, .mask = sleep->mask};

    last_event.sleeps--;
    /* The call may come from a signal handler that has interrupted a verb. */
    if (sleep->count > MOST_DESCRIPTORS || engine_holds_any_lock())
        return sleep->call(sleep, milliseconds);
    for (unsigned i = 0; i < sleeper.count; i++)
        fds[i] = (struct pollfd){.fd = sleep->fds[i].fd, .events = sleep->fds[i].events};
    engine_lock(engine);
    bool serves = engine_sleeper_begin(engine, &sleeper);
    int result;

    sleeper.deadline =
        milliseconds < 0 ? UTIL_NEVER : sleeper.begin_time + (uint64_t)milliseconds * UTIL_MS;
    do {
        int ready = serves ? engine_sleeper_serve(engine, &sleeper) : 0;

        if (ready == -EINTR) {
            errno = EINTR;
            result = -1;
            break;
        }
        serves = ready > 0 || sleeper.done;
        sleeper.done = false;
        milliseconds = serves ? 0 : milliseconds_until(sleeper.deadline, engine->time);
        engine_unlock(engine);
        result = sleep->call(sleep, milliseconds);
        engine_lock(engine);
    } while (!result && serves);
    engine_sleeper_end(engine, &sleeper);
    engine_unlock(engine);
    return result;
}
