/*
 * The thread that makes progress when the program does not.
 *
 * While the program polls, the thread rests: it wakes once a millisecond, sees that the program is
 * still at it, and touches nothing. Otherwise it is alert: it sleeps on every source at once.
 */

#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "device/engine/internal.h"

#define REST UTIL_MS
#define LEAST_STACK ((size_t)256 * 1024)

/* With the program away for this long, its CPU is free: spin a little for a peer's next request. */
#define PROGRAM_AWAY (2 * UTIL_MS)
#define SPIN (50 * UTIL_US)

/* After a reason to be alert, this many wakings for nothing must pass before the thread rests. */
enum {
    ALERT_CREDIT = 8
};

static bool on_alarm(struct engine_watch *watch, uint32_t events);
static bool on_nudge(struct engine_watch *watch, uint32_t events);
static void on_idle_timer(struct engine_timer *timer);

static struct {
    bool running;
    uint32_t resting; /* a futex */
    bool sleeping;    /* in epoll, so a new deadline needs the alarm */
    bool serving;     /* the holder of the lock is this thread */
    bool placed;      /* this round, it placed a silent write */
    int sleepers;
    unsigned alert_credit;
    uint64_t program_time, work_time;
    bool nudged;
    struct engine_watch nudge, alarm;
    uint64_t alarm_time;
    struct engine_timer idle_timer;
} thread = {.nudge = {.ready = on_nudge, .fd = -1},
            .alarm = {.ready = on_alarm, .fd = -1},
            .idle_timer.expired = on_idle_timer};

static bool on_alarm(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    uint64_t expiries;

    if (util_read(watch->fd, &expiries, sizeof(expiries)) > 0)
        thread.alarm_time = UTIL_NEVER;
    return false;
}

/* Only the thread takes a nudge, so that a polling program cannot take it from under it. */
static bool on_nudge(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    uint64_t count;

    if (thread.serving) {
        util_read(watch->fd, &count, sizeof(count));
        thread.nudged = false;
    }
    return false;
}

void engine_thread_bypassed(bool took_events)
{
    const uint64_t one = 1;

    if (!thread.sleeping || thread.nudged || (thread.sleepers && !took_events))
        return;
    thread.nudged = true;
    util_write(thread.nudge.fd, &one, sizeof(one));
}

void engine_note_pending_work(void)
{
    engine_thread_bypassed(true);
}

void engine_thread_deadline(uint64_t deadline)
{
    if (!thread.sleeping || deadline >= thread.alarm_time)
        return;
    deadline = UTIL_MAX(deadline, 1); /* 0 would disarm it */
    struct itimerspec alarm = {.it_value = util_timespec(deadline)};

    util_syscall(SYS_timerfd_settime, thread.alarm.fd, TFD_TIMER_ABSTIME, (long)&alarm, 0, 0);
    thread.alarm_time = deadline;
}

static void on_idle_timer(struct engine_timer *timer UTIL_UNUSED)
{
    engine_run_tasks(&engine_idle_tasks);
}

void engine_thread_idle_task(void)
{
    if (thread.sleeping && !thread.idle_timer.armed)
        engine_timer_set(&thread.idle_timer, engine_time + REST);
}

void engine_count_sleepers(int change)
{
    thread.sleepers += change;
    thread.alert_credit = ALERT_CREDIT;
    if (ENGINE_GET(thread.resting)) {
        ENGINE_SET(thread.resting, 0);
        engine_futex_wake(&thread.resting, 1);
    }
}

void engine_note_silent_write(void)
{
    if (thread.serving) {
        thread.alert_credit = ALERT_CREDIT;
        thread.placed = true;
    }
}

void engine_note_accompanied_write(void)
{
    thread.placed |= thread.serving;
}

static void let_go(void)
{
    thread.serving = false;
    engine_unlock();
}

static void take_hold(void)
{
    engine_lock_last();
    thread.serving = true;
    thread.placed = false;
}

/* Stays out of the way for as long as the program keeps every source served. */
static bool rest(void)
{

    engine_timer_cancel(&thread.idle_timer);
    ENGINE_SET(thread.resting, 1);
    let_go();
    for (;;) {
        ENGINE_SET(engine_program.polled, false);
        ENGINE_SET(engine_program.swept, false);
        engine_futex_wait(&thread.resting, 1, REST);
        if (!ENGINE_GET(thread.resting)) {
            engine_lock_last();
            break;
        }
        /* If the lock is held, the program is still with us, though it may be off its CPU. */
        if (!ENGINE_GET(engine_program.swept) && engine_try_lock())
            break;
    }
    thread.serving = true;
    thread.placed = false;
    ENGINE_SET(thread.resting, 0);
    bool work = engine_sweep();
    engine_run_tasks(&engine_idle_tasks);
    return work;
}

static bool spin(void)
{
    engine_run_tasks(&engine_idle_tasks);
    let_go();
    take_hold();
    engine_now();
    if (!engine_run_pollers())
        return engine_sweep();
    engine_run_tasks(&engine_input_tasks);
    /* Rings that never run dry must not starve the sockets and the timers. */
    static unsigned rounds;
    if (++rounds % 16 == 0)
        engine_sweep();
    return true;
}

static bool sleep_on_sources(void)
{
    struct epoll_event events[ENGINE_MAX_EVENTS];
    int count = 0;

    /* A program that spins on the memory just written is about to answer, and can take them along.
     */
    if (!thread.placed || thread.sleepers)
        engine_run_tasks(&engine_idle_tasks);
    bool ready = engine_pollers_sleep(true);
    unsigned generation = engine_generation;

    thread.sleeping = !ready;
    if (!util_list_empty(&engine_idle_tasks))
        engine_thread_idle_task();
    engine_thread_deadline(engine_timers_next());
    let_go();
    if (!ready)
        count = engine_wait(events, -1);
    take_hold();
    thread.sleeping = false;
    engine_pollers_sleep(false);
    if (ready || generation != engine_generation)
        return engine_sweep();
    engine_now();
    return engine_serve(events, count);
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

static void *run(void *unused UTIL_UNUSED)
{
    pthread_setname_np(pthread_self(), "verbena");
    ask_for_prompt_waking();
    take_hold();
    for (bool work = false;;) {
        bool polled = __atomic_exchange_n(&engine_program.polled, false, __ATOMIC_RELAXED);

        if (polled || engine_program.called)
            thread.program_time = engine_time;
        engine_program.called = false;
        if (work)
            thread.work_time = engine_time;
        if (polled && thread.alert_credit)
            thread.alert_credit--;

        if (polled && !thread.sleepers && !thread.alert_credit)
            work = rest();
        else if (engine_time - thread.program_time > PROGRAM_AWAY &&
                 engine_time - thread.work_time < SPIN)
            work = spin();
        else
            work = sleep_on_sources();
    }
    return NULL;
}

/* The thread takes no signal that is meant for the program, only those of its own copies. */
static int create_thread(void)
{
    pthread_attr_t attr;
    pthread_t handle;
    sigset_t blocked;
    size_t stack_size;

    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_attr_init(&attr);
    pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
    pthread_attr_setsigmask_np(&attr, &blocked);
    /* The default follows ulimit -s, which may be too little for us, or too much for ulimit -v. */
    pthread_attr_getstacksize(&attr, &stack_size);
    int error = stack_size < LEAST_STACK ? EAGAIN : pthread_create(&handle, &attr, run, NULL);
    if (error == EAGAIN) {
        pthread_attr_setstacksize(&attr, LEAST_STACK);
        error = pthread_create(&handle, &attr, run, NULL);
    }
    pthread_attr_destroy(&attr);
    return error ? util_refuse(error,
                               "cannot start the device's thread: %s; check ulimit -u, ulimit -v "
                               "and the cgroup's pids.max",
                               strerror(error))
                 : 0;
}

int engine_start(void)
{
    static struct engine_hooks no_hooks;

    if (thread.running)
        return 0;
    engine_add_hooks(&no_hooks); /* for fork's sake */
    engine_now();
    int error = engine_sources_open();
    if (error)
        return error;
    thread.alarm.fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    thread.nudge.fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    error = thread.alarm.fd < 0 || thread.nudge.fd < 0 ? -errno : 0;
    thread.alarm_time = UTIL_NEVER;
    thread.running = true;
    if (!error)
        error = engine_watch(&thread.alarm, EPOLLIN);
    if (!error)
        error = engine_watch(&thread.nudge, EPOLLIN);
    if (!error)
        error = create_thread();
    if (error) {
        engine_unwatch(&thread.alarm);
        engine_unwatch(&thread.nudge);
        engine_thread_forget();
    }
    return error;
}

void engine_thread_forget(void)
{
    util_close(&thread.alarm.fd);
    util_close(&thread.nudge.fd);
    thread.nudged = thread.running = thread.sleeping = thread.serving = false;
    thread.resting = 0;
}
