/*
 * The thread that makes progress when the program does not.
 *
 * While the program serves the sources (poll.c, sleeper.c), the thread stands by: it wakes once a
 * tick, sees that this is still so, and touches nothing. Otherwise it sleeps on all of them.
 */

#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "common/util/thread.h"
#include "device/engine/internal.h"

enum {
    /* Once the program has needed the thread, it must poll in so many rounds before that stands by.
     */
    ALERT_CREDIT = 8,
    /* So many Writes between two polls are a stream, for which the program probably does not wait.
     */
    STREAM = 4,
    MOST_MISSES = 8,
};

/*
 * A miss is a standby that ends this soon, with Writes left unserved. None then count as a stream
 * for a while, which doubles with each miss in a row.
 */
#define SHORT_STANDBY (50 * UTIL_MS)
#define MISS_HOLDS (250 * UTIL_MS)

/* A program that armed its CQs this long ago, and spins, is not about to sleep. */
#define ARMING_HOLDS (20 * UTIL_MS)

/* UCX, for one, keeps a CQ armed for a helper thread while it spins. */
static bool program_may_sleep(const struct engine *engine)
{
    return engine->thread.armed_cqs && (engine->time - engine->thread.arming_time < ARMING_HOLDS ||
                                        !engine_program_spins(engine));
}

static bool on_alarm(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    uint64_t expiries;

    if (util_read(watch->fd, &expiries, sizeof(expiries)) > 0)
        UTIL_CONTAINER(watch, struct engine_thread, alarm)->alarm_time = UTIL_NEVER;
    return false;
}

/* Whoever is asleep would sleep on if a polling program cleared the wake-up. */
static bool on_wake_up(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct engine_thread *thread = UTIL_CONTAINER(watch, struct engine_thread, wake_up);
    uint64_t count;

    if (!thread->sleeping) {
        util_read(watch->fd, &count, sizeof(count));
        thread->woken = false;
    }
    return false;
}

void engine_thread_bypassed(struct engine *engine, bool took_events)
{
    struct engine_thread *thread = &engine->thread;
    const uint64_t one = 1;

    if (!thread->sleeping || thread->woken || (!took_events && program_may_sleep(engine)))
        return;
    thread->woken = true;
    util_write(thread->wake_up.fd, &one, sizeof(one));
}

void engine_note_pending_work(struct engine *engine)
{
    engine_thread_bypassed(engine, true);
}

void engine_thread_deadline(struct engine *engine, uint64_t deadline)
{
    struct engine_thread *thread = &engine->thread;

    if (!thread->sleeping || deadline >= thread->alarm_time)
        return;
    deadline = UTIL_MAX(deadline, 1); /* 0 would disarm it */
    struct itimerspec alarm = {.it_value = util_timespec(deadline)};

    util_syscall(SYS_timerfd_settime, thread->alarm.fd, TFD_TIMER_ABSTIME, (long)&alarm, 0, 0);
    thread->alarm_time = deadline;
}

static void on_idle_timer(struct engine_timer *timer)
{
    engine_run_idle_tasks(UTIL_CONTAINER(timer, struct engine, thread.idle_timer));
}

void engine_thread_idle_task(struct engine *engine)
{
    if (engine->thread.sleeping && !engine->thread.idle_timer.armed)
        engine_timer_set(engine, &engine->thread.idle_timer, engine->time + ENGINE_TICK);
}

void engine_thread_alert(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;

    thread->alert_credit = ALERT_CREDIT;
    if (ENGINE_GET(thread->standby)) {
        ENGINE_SET(thread->standby, 0);
        engine_futex_wake(&thread->standby, 1);
    }
}

void engine_thread_expect_sleep(struct engine *engine)
{
    engine->thread.arming_time = engine_recent(engine);
    if (!engine->sleepers.trusted)
        engine_thread_alert(engine);
}

void engine_count_armed(struct engine *engine, int change)
{
    engine->thread.armed_cqs += change;
    engine_thread_expect_sleep(engine);
}

int engine_thread_await_standby(struct engine *engine)
{
    if (engine->thread.standby)
        return 0;
    engine_note_pending_work(engine);
    engine_unlock(engine);
    int error = engine_futex_wait(&engine->thread.standby, 0, ENGINE_TICK);

    engine_lock(engine);
    return error == -EINTR ? error : 0;
}

void engine_note_write(struct engine *engine, bool polling)
{
    if (!engine->thread.serving)
        return;
    engine->thread.placed = true;
    engine->thread.awaited_writes += !polling;
}

/*
 * The program has polled. To serve a stream for it would wake the thread for each Write, and where
 * the two share a CPU they then take turns for ever.
 */
static void weigh_writes(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;

    if (thread->awaited_writes &&
        (thread->awaited_writes < STREAM || engine->time < thread->wary_until))
        thread->alert_credit = ALERT_CREDIT;
    thread->awaited_writes = 0;
    thread->alert_credit -= thread->alert_credit != 0;
}

void engine_thread_judge_standby(struct engine *engine, uint64_t began)
{
    struct engine_thread *thread = &engine->thread;

    if (engine->time - began >= SHORT_STANDBY) {
        thread->misses = 0;
    } else if (thread->awaited_writes) {
        thread->wary_until = engine->time + (MISS_HOLDS << thread->misses);
        thread->misses += thread->misses < MOST_MISSES;
    }
}

static void unlock(struct engine *engine)
{
    engine->thread.serving = false;
    engine_unlock(engine);
}

static void begin_round(struct engine *engine)
{
    engine->thread.serving = true;
    engine->thread.placed = false;
}

static void lock(struct engine *engine)
{
    engine_lock_last(engine);
    begin_round(engine);
}

/* Takes the lock if the program has not served the sources for a tick. */
static bool take_over(struct engine *engine)
{
    bool served = ENGINE_GET(engine->sleepers.trusted) ? ENGINE_GET(engine->sleepers.began)
                                                       : ENGINE_GET(engine->program.swept);

    /* If the lock is held, the program is inside a verb, though it may be off its CPU. */
    if (served || !engine_try_lock(engine))
        return false;
    if (engine_sleepers_recall(engine))
        return true;
    engine_unlock(engine);
    return false;
}

/* Lasts for as long as the program keeps every source served. */
static bool stand_by(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;
    bool awaited = engine->sleepers.server;
    uint64_t began = engine->time;

    engine_timer_cancel(engine, &thread->idle_timer);
    ENGINE_SET(thread->standby, 1);
    unlock(engine);
    if (awaited)
        engine_futex_wake(&thread->standby, 1);
    for (;;) {
        ENGINE_SET(engine->program.polled, false);
        ENGINE_SET(engine->program.swept, false);
        ENGINE_SET(engine->sleepers.began, false);
        engine_futex_wait(&thread->standby, 1, ENGINE_TICK);
        if (!ENGINE_GET(thread->standby)) {
            engine_lock_last(engine);
            break;
        }
        if (take_over(engine))
            break;
    }
    begin_round(engine);
    ENGINE_SET(thread->standby, 0);
    bool work = engine_sweep(engine);
    engine_run_idle_tasks(engine);
    engine_thread_judge_standby(engine, began);
    return work;
}

static bool busy_poll(struct engine *engine)
{
    engine_run_idle_tasks(engine);
    unlock(engine);
    lock(engine);
    engine_now(engine);
    if (!engine_run_pollers(engine))
        return engine_sweep(engine);
    /* Rings that always have work must not starve the sockets and the timers. */
    if (++engine->thread.spins % 16 == 0)
        engine_sweep(engine);
    return true;
}

static bool sleep_on_sources(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;
    struct epoll_event events[ENGINE_MAX_EVENTS];
    int count = 0;

    /* A program that spins on the memory just written replies soon, and ACKs can go with that. */
    if (!thread->placed || thread->armed_cqs)
        engine_run_idle_tasks(engine);
    bool ready = engine_pollers_sleep(engine, true);
    unsigned generation = engine->sources.generation;

    thread->sleeping = !ready;
    if (!util_list_empty(&engine->sources.idle_tasks))
        engine_thread_idle_task(engine);
    engine_thread_deadline(engine, engine_timers_next(engine));
    unlock(engine);
    if (!ready)
        count = engine_wait(engine, events, -1);
    lock(engine);
    thread->sleeping = false;
    engine_pollers_sleep(engine, false);
    if (ready || generation != engine->sources.generation)
        return engine_sweep(engine);
    engine_now(engine);
    return engine_serve(engine, events, count);
}

enum engine_mode engine_thread_choose(struct engine *engine, bool worked)
{
    struct engine_thread *thread = &engine->thread;
    bool polled = __atomic_exchange_n(&engine->program.polled, false, __ATOMIC_RELAXED);

    if (polled || engine->program.called)
        thread->program_time = engine->time;
    engine->program.called = false;
    if (worked)
        thread->work_time = engine->time;
    if (polled)
        weigh_writes(engine);

    if (engine->sleepers.trusted || (polled && !thread->alert_credit && !program_may_sleep(engine)))
        return ENGINE_STAND_BY;
    /* A program that makes no calls leaves its CPU free to wait for a peer's next request. */
    if (engine->time - thread->program_time > ENGINE_RECENT &&
        engine->time - thread->work_time < ENGINE_SPIN)
        return ENGINE_BUSY_POLL;
    return ENGINE_SLEEP;
}

/*
 * Asks for the shortest time slice, which since Linux 6.12 lets a waking thread take the CPU from
 * one that spins. Earlier kernels do that anyway, and ignore the request.
 */
static void ask_for_prompt_waking(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attr = {0};

    if (util_syscall(SYS_sched_getattr, 0, (long)&attr, sizeof(attr), 0, 0) == 0) {
        attr.runtime = 100 * UTIL_US;
        util_syscall(SYS_sched_setattr, 0, (long)&attr, 0, 0, 0);
    }
}

static void *run(void *engine)
{
    pthread_setname_np(pthread_self(), "verbena");
    ask_for_prompt_waking();
    lock(engine);
    for (bool worked = false;;) {
        enum engine_mode mode = engine_thread_choose(engine, worked);

        worked = mode == ENGINE_STAND_BY    ? stand_by(engine)
                 : mode == ENGINE_BUSY_POLL ? busy_poll(engine)
                                            : sleep_on_sources(engine);
    }
    return NULL;
}

static int create_thread(struct engine *engine)
{
    int error = -util_start_thread(run, engine);

    return error ? util_refuse(error,
                               "cannot start the device's thread: %s; check ulimit -u, ulimit -v "
                               "and the cgroup's pids.max",
                               strerror(error))
                 : 0;
}

static int keep(int *place, int fd)
{
    *place = fd;
    return fd < 0 ? -errno : 0;
}

int engine_start(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;

    if (thread->running)
        return 0;
    engine_now(engine);
    thread->running = true;
    thread->alarm_time = UTIL_NEVER;
    thread->alarm.ready = on_alarm;
    thread->wake_up.ready = on_wake_up;
    thread->idle_timer.expired = on_idle_timer;
    thread->alarm.own_lock = thread->wake_up.own_lock = thread->idle_timer.own_lock = true;

    int error = keep(&engine->sources.epoll_fd, epoll_create1(EPOLL_CLOEXEC));
    error = error ?: keep(&engine->polling.wake_fd, eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    error = error ?: keep(&thread->wake_up.fd, eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    error =
        error
            ?: keep(&thread->alarm.fd, timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    error = error ?: engine_watch(engine, &thread->alarm, EPOLLIN);
    error = error ?: engine_watch(engine, &thread->wake_up, EPOLLIN);
    if (!error && !engine->simulated)
        error = create_thread(engine);
    if (error) {
        engine_unwatch(engine, &thread->alarm);
        engine_unwatch(engine, &thread->wake_up);
        engine_thread_reset(engine);
    }
    return error;
}

void engine_thread_reset(struct engine *engine)
{
    struct engine_thread *thread = &engine->thread;

    util_close(&engine->sources.epoll_fd);
    util_close(&engine->polling.wake_fd);
    util_close(&thread->alarm.fd);
    util_close(&thread->wake_up.fd);
    thread->woken = thread->running = thread->sleeping = thread->serving = false;
    thread->standby = 0;
    engine->sleepers = (struct engine_sleepers){.tickets = engine->sleepers.tickets};
}
