/*
 * Progress in a thread of the program that waits for an event. It sleeps on the engine's sources
 * itself, so an arrival wakes one thread and not two, and the engine's thread stands by.
 *
 * Nothing is served between two such waits, so a program has to earn this with a streak of waits
 * that are short and close together. Each time that it has then left the engine unserved for too
 * long, it needs a longer streak.
 */
#include "common/util/sys.h"
#include "device/engine/internal.h"

/*
 * The time allowed between two waits, on average, and by how much they may run over in all. Until
 * the thread stands by, its work and the switches to it fall into that time too.
 */
#define GAP ENGINE_SPIN
#define GAP_WITH_THREAD (4 * GAP)
#define MOST_DEBT (ENGINE_TICK / 2)
/*
 * The thread's tick ends a sleep, since a limit that near would reprogram the CPU's timer for each.
 * This one is for a server that has missed its recall, because it was kept off its CPU.
 */
#define LONGEST_SLEEP (20 * UTIL_MS)

enum {
    LEAST_STREAK = 8,
    MOST_PENALTY = 256,
    WAKER_ROUNDS = 4,
    WAITS_PER_PARDON = 16, /* so many take one from the penalty */
};

static void penalize(struct engine_sleepers *sleepers)
{
    if (sleepers->trusted)
        sleepers->penalty = UTIL_MIN(2 * sleepers->penalty + LEAST_STREAK, MOST_PENALTY);
}

static void wake_up(struct engine *engine)
{
    engine->thread.sleeping = false;
    engine_pollers_sleep(engine, false);
}

/* The engine's thread serves again. */
static void end_streak(struct engine *engine)
{
    struct engine_sleepers *sleepers = &engine->sleepers;

    sleepers->streak = sleepers->debt = sleepers->server = 0;
    sleepers->awake = NULL;
    if (sleepers->trusted) {
        ENGINE_SET(sleepers->trusted, false);
        engine_thread_alert(engine);
    }
}

bool engine_sleepers_recall(struct engine *engine)
{
    struct engine_sleepers *sleepers = &engine->sleepers;

    if (!sleepers->trusted)
        return true;
    if (ENGINE_GET(sleepers->began))
        return false;
    if (sleepers->server && !sleepers->recalled) {
        sleepers->recalled = true;
        engine_note_pending_work(engine);
        return false;
    }
    /* A server that does not answer is off its CPU, in a signal handler, or has jumped out of one.
     */
    if (engine->thread.sleeping)
        wake_up(engine);
    penalize(sleepers);
    end_streak(engine);
    return true;
}

bool engine_sleeper_begin(struct engine *engine, struct engine_sleeper *sleeper)
{
    struct engine_sleepers *sleepers = &engine->sleepers;

    sleeper->begin_time = engine_now(engine);
    if (sleepers->server || !engine->thread.running)
        return false;
    if (engine->thread.armed_cqs)
        engine_thread_expect_sleep(engine);
    sleepers->debt += engine->time - sleepers->end_time;
    sleepers->debt -= UTIL_MIN(sleepers->debt, sleepers->trusted ? GAP : GAP_WITH_THREAD);
    sleepers->end_time = engine->time;
    if (sleepers->debt > MOST_DEBT) {
        penalize(sleepers);
        end_streak(engine);
        return false;
    }
    if (++sleepers->streak % WAITS_PER_PARDON == 0 && sleepers->penalty)
        sleepers->penalty--;
    return sleepers->streak >= LEAST_STREAK + sleepers->penalty;
}

void engine_sleeper_decline(struct engine *engine)
{
    end_streak(engine);
}

void engine_sleeper_end(struct engine *engine, const struct engine_sleeper *sleeper)
{
    struct engine_sleepers *sleepers = &engine->sleepers;

    sleepers->end_time = engine_now(engine);
    if (!sleepers->server && engine->time - sleeper->begin_time > ENGINE_TICK)
        end_streak(engine);
}

bool engine_sleeper_takes_event(struct engine *engine, const void *queue)
{
    struct engine_sleeper *sleeper = engine->sleepers.awake;

    if (!sleeper || sleeper->done || (sleeper->queue && sleeper->queue != queue))
        return false;
    sleeper->done = true;
    return sleeper->queue;
}

static void sweep(struct engine *engine)
{
    struct engine_sleepers *sleepers = &engine->sleepers;
    struct epoll_event events[ENGINE_MAX_EVENTS];
    int count = engine_wait(engine, events, 0);
    struct engine_watch *first = count ? events[0].data.ptr : NULL;

    if (first && first != &engine->thread.alarm && first != &engine->thread.wake_up) {
        sleepers->waker_rounds =
            count == 1 && first == sleepers->waker ? sleepers->waker_rounds + 1 : 0;
        sleepers->waker = first->data || first->own_lock ? first : NULL;
    }
    engine->polling.sweep_time = engine->time;
    engine_serve(engine, events, count);
}

/* While one descriptor brings all the work, the others are looked at only now and then. */
static void serve_waker(struct engine *engine)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = engine->sleepers.waker};

    if (engine->sleepers.waker && engine->sleepers.waker_rounds >= WAKER_ROUNDS &&
        engine->time - engine->polling.sweep_time < 4 * ENGINE_SPIN)
        engine_serve(engine, &event, 1);
    else
        sweep(engine);
}

/* The engine keeps no pointer to a sleeper that sleeps: a signal handler may never return. */
static void serve(struct engine *engine, struct engine_sleeper *sleeper,
                  void (*work)(struct engine *engine))
{
    engine->sleepers.awake = sleeper;
    work(engine);
    if (engine->sleepers.awake == sleeper)
        engine->sleepers.awake = NULL;
}

/*
 * Returns how many of the sleeper's descriptors are ready, or -errno. ppoll fails with EINTR only
 * if a handler has run, where epoll_wait also does when the process is stopped and continued.
 */
static int sleep_once(struct engine *engine, struct engine_sleeper *sleeper, uint64_t ticket)
{
    struct pollfd *sources = &sleeper->fds[sleeper->count], *direct = sources + 1;
    const struct engine_watch *waker = engine->sleepers.waker;
    bool ready = engine_pollers_sleep(engine, true);
    uint64_t left = sleeper->deadline - UTIL_MIN(sleeper->deadline, engine->time);
    struct timespec limit = util_timespec(ready ? 0 : UTIL_MIN(left, LONGEST_SLEEP));

    *sources = (struct pollfd){.fd = engine->sources.epoll_fd, .events = POLLIN};
    /*
     * A socket tells the scheduler that its sender is about to sleep, so that the receiver may take
     * its CPU and no idle one has to wake. That hint is lost on the way through an epoll set.
     */
    *direct =
        (struct pollfd){.fd = waker && waker->events == EPOLLIN ? waker->fd : -1, .events = POLLIN};
    engine->thread.sleeping = true;
    engine_thread_deadline(engine, engine_timers_next(engine));
    engine_unlock(engine);
    long count = util_syscall(SYS_ppoll, (long)sleeper->fds, sleeper->count + ENGINE_SLEEPER_FDS,
                              (long)&limit, (long)sleeper->mask, NSIG / 8);
    engine_lock(engine);
    engine_now(engine);
    if (engine->sleepers.server == ticket) {
        wake_up(engine);
        if (count > 0 && direct->revents == POLLIN && waker == engine->sleepers.waker)
            serve(engine, sleeper, serve_waker);
        else if (count >= 0 && (ready || sources->revents))
            serve(engine, sleeper, sweep);
    }
    return count > 0 ? (int)count - !!sources->revents - !!direct->revents : (int)count;
}

static bool may_go_on(const struct engine *engine, const struct engine_sleeper *sleeper)
{
    return engine->thread.standby && !engine->sleepers.recalled &&
           engine->time < UTIL_MIN(sleeper->begin_time + ENGINE_TICK, sleeper->deadline);
}

int engine_sleeper_serve(struct engine *engine, struct engine_sleeper *sleeper)
{
    struct engine_sleepers *sleepers = &engine->sleepers;

    if (sleepers->server)
        return 0;
    uint64_t ticket = sleepers->server = ++sleepers->tickets;

    sleepers->recalled = false;
    ENGINE_SET(sleepers->trusted, true);
    ENGINE_SET(sleepers->began, true);
    int result = engine_thread_await_standby(engine);

    while (!result && !sleeper->done && sleepers->server == ticket && may_go_on(engine, sleeper)) {
        serve(engine, sleeper, engine_run_idle_tasks);
        if (!sleeper->done && sleepers->server == ticket)
            result = sleep_once(engine, sleeper, ticket);
    }
    if (sleepers->server == ticket && (result > 0 || sleeper->done))
        sleepers->server = 0;
    else if (sleepers->server == ticket)
        end_streak(engine);
    return result;
}
