#include "watch/rules/sleepers.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "common/util/lines.h"
#include "common/util/sys.h"
#include "watch/layer/next.h"
#include "watch/layer/observer.h"
#include "watch/rules/stall.h"

enum {
    DEEPEST_SET = 2,
    MOST_NESTED = 64, /* members of one epoll set that are tried as sets themselves */
};

/* One for each thread that has slept, and then for another. */
struct sleeper {
    struct sleeper *next;
    _Atomic bool taken;
    struct watch_lock lock;
    struct rules_sleep sleep;
};

static struct {
    struct sleeper *_Atomic all;
    struct watch_map channels; /* by descriptor */
    _Atomic unsigned channel_count;
    pthread_key_t key;
    bool has_key;
} sleepers;

static WATCH_THREAD_LOCAL struct sleeper *own;

static struct watch_channel *channel_at(int descriptor)
{
    return watch_map_get(&sleepers.channels, (uint64_t)descriptor);
}

static void wake(struct sleeper *sleeper)
{
    WATCH_HOLD(&sleeper->lock);
    sleeper->sleep.call = NULL;
}

/* A thread that is cancelled in its sleep comes only here. */
static void thread_ended(void *sleeper)
{
    wake(sleeper);
    own = NULL;
    ((struct sleeper *)sleeper)->taken = false;
}

static struct sleeper *take_sleeper(void)
{
    struct sleeper *sleeper = sleepers.all;

    while (sleeper && atomic_exchange(&sleeper->taken, true))
        sleeper = sleeper->next;
    if (!sleeper && (sleeper = rules_allocate(sizeof(*sleeper)))) {
        sleeper->taken = true;
        sleeper->next = sleepers.all;
        while (!atomic_compare_exchange_weak(&sleepers.all, &sleeper->next, sleeper))
            continue;
    }
    pthread_setspecific(sleepers.key, sleeper);
    return sleeper;
}

/* Returns whether the sleep is to be followed, and then awaits its descriptors. */
static bool prepare(struct rules_sleep *sleep, const char *call, uint64_t timeout)
{
    sleep->call = NULL;
    if (!timeout || !sleepers.channel_count)
        return false;
    sleep->stack = rules_stack_here();
    sleep->timeout = timeout;
    sleep->count = 0;
    sleep->call = sleep->stack ? call : NULL;
    return sleep->call;
}

/* Channels displace others, which matter only if they are epoll sets. */
static void add_descriptor(struct rules_sleep *sleep, int descriptor)
{
    if (sleep->count < RULES_SLEEP_DESCRIPTORS) {
        sleep->descriptors[sleep->count++] = descriptor;
    } else if (channel_at(descriptor)) {
        unsigned i = 0;

        while (i + 1 < sleep->count && channel_at(sleep->descriptors[i]))
            i++;
        sleep->descriptors[i] = descriptor;
    }
}

static void fall_asleep(struct rules_sleep *sleep)
{
    UTIL_KEEP_ERRNO;

    sleep->thread = watch_thread();
    sleep->since = util_now();
    if (own || (own = take_sleeper())) {
        WATCH_HOLD(&own->lock);
        own->sleep = *sleep;
    }
}

static int wake_up(const struct rules_sleep *sleep, int ready)
{
    if (sleep->call && own) {
        UTIL_KEEP_ERRNO;

        wake(own);
        rules_sleep_ended(sleep, ready);
    }
    return ready;
}

struct walk {
    const struct rules_sleep *sleep;
    rules_sleep_visitor *visit; /* or NULL, to look for another descriptor that is readable */
    bool other_is_readable;
};

/* The kernel lists an epoll set's members as "tfd: 5 events: 19 data: ...". */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by DEEPEST_SET */
static void walk_from(struct walk *walk, int descriptor, unsigned depth)
{
    struct watch_channel *channel = channel_at(descriptor);
    struct util_lines lines;
    char path[48];
    unsigned tried = 0;
    bool is_set = false;

    if (channel) {
        if (walk->visit)
            walk->visit(channel, walk->sleep);
        return;
    }
    snprintf(path, sizeof(path), "/proc/thread-self/fdinfo/%d", descriptor);
    util_lines_open(&lines, path);
    for (char *line; (line = util_lines_next(&lines));) {
        const char *events = strstr(line, "events:");

        if (strncmp(line, "tfd:", 4) != 0 || !events || !(strtoul(events + 7, NULL, 16) & EPOLLIN))
            continue;
        int member = (int)strtol(line + 4, NULL, 10);

        is_set = true;
        if (channel_at(member) || (depth < DEEPEST_SET && tried++ < MOST_NESTED))
            walk_from(walk, member, depth + 1);
    }
    util_close(&lines.fd);
    if (!is_set && !walk->visit && rules_is_readable(descriptor))
        walk->other_is_readable = true;
}

static bool walk_sleep(const struct rules_sleep *sleep, rules_sleep_visitor *visit)
{
    struct walk walk = {.sleep = sleep, .visit = visit};

    for (unsigned i = 0; i < sleep->count; i++)
        walk_from(&walk, sleep->descriptors[i], 1);
    return walk.other_is_readable;
}

void rules_visit_channels(const struct rules_sleep *sleep, rules_sleep_visitor *visit)
{
    walk_sleep(sleep, visit);
}

bool rules_has_other_waker(const struct rules_sleep *sleep)
{
    return walk_sleep(sleep, NULL);
}

void rules_visit_sleepers(rules_sleep_visitor *visit)
{
    for (struct sleeper *sleeper = sleepers.all; sleeper; sleeper = sleeper->next) {
        watch_lock(&sleeper->lock);
        struct rules_sleep sleep = sleeper->sleep;
        watch_unlock(&sleeper->lock);

        /* After its timeout, a thread only waits for a CPU. */
        if (sleep.call && util_now() - sleep.since <= sleep.timeout)
            rules_visit_channels(&sleep, visit);
    }
}

/* The layer's side. */

static void start(void)
{
    if (!sleepers.has_key)
        sleepers.has_key = !pthread_key_create(&sleepers.key, thread_ended);
}

static void before(const struct watch_call *call)
{
    struct rules_sleep sleep;

    if (call->verb == WATCH_ibv_get_cq_event && call->object &&
        prepare(&sleep, call->name, UTIL_NEVER)) {
        add_descriptor(&sleep, ((const struct watch_channel *)call->object)->fd);
        fall_asleep(&sleep);
    }
}

static void after(const struct watch_call *call)
{
    if (call->verb == WATCH_ibv_get_cq_event && own)
        wake(own);
}

static void add_channel(struct watch_channel *channel)
{
    if (channel && sleepers.has_key && channel_at(channel->fd) != channel &&
        !watch_map_put(&sleepers.channels, (uint64_t)channel->fd, channel))
        sleepers.channel_count++;
}

/* Not the channel's own creation, which in the child of a fork may have been the parent's. */
static void created(struct watch_object *object)
{
    const struct watch_qp *qp = object->kind == WATCH_QP ? (void *)object : NULL;
    const struct watch_cq *cqs[] = {object->kind == WATCH_CQ ? (void *)object : NULL,
                                    qp ? qp->send.cq : NULL, qp ? qp->receive.cq : NULL};

    for (size_t i = 0; i < UTIL_COUNT(cqs); i++)
        add_channel(cqs[i] ? cqs[i]->channel : NULL);
}

static void destroyed(struct watch_object *object)
{
    struct watch_channel *channel = (struct watch_channel *)object;

    if (object->kind != WATCH_CHANNEL)
        return;
    watch_map_remove(&sleepers.channels, (uint64_t)channel->fd, channel);
    sleepers.channel_count = sleepers.channels.count;
}

static void after_fork(bool in_child)
{
    if (!in_child)
        return;
    for (struct sleeper *sleeper = sleepers.all; sleeper; sleeper = sleeper->next)
        *sleeper = (struct sleeper){.next = sleeper->next, .taken = sleeper == own};
    watch_for_each (channel, WATCH_CHANNEL, struct watch_channel)
        destroyed(&channel->object);
}

WATCH_OBSERVER(sleeping) = {
    .start = start,
    .before = before,
    .after = after,
    .created = created,
    .destroyed = destroyed,
    .after_fork = after_fork,
};

/* libc's side. */

static uint64_t nanoseconds(time_t seconds, uint64_t rest)
{
    return (uint64_t)seconds > UINT32_MAX ? UTIL_NEVER : (uint64_t)seconds * UTIL_SECOND + rest;
}

static uint64_t from_milliseconds(int timeout)
{
    return timeout < 0 ? UTIL_NEVER : (uint64_t)timeout * UTIL_MS;
}

static uint64_t from_timespec(const struct timespec *timeout)
{
    return timeout ? nanoseconds(timeout->tv_sec, (uint64_t)timeout->tv_nsec) : UTIL_NEVER;
}

static uint64_t from_timeval(const struct timeval *timeout)
{
    return timeout ? nanoseconds(timeout->tv_sec, (uint64_t)timeout->tv_usec * UTIL_US)
                   : UTIL_NEVER;
}

static void sleep_on_list(struct rules_sleep *sleep, const char *call, uint64_t timeout,
                          const struct pollfd *list, nfds_t count)
{
    if (!prepare(sleep, call, count ? timeout : 0))
        return;
    for (nfds_t i = 0; i < count; i++)
        if (list[i].fd >= 0 && list[i].events & POLLIN)
            add_descriptor(sleep, list[i].fd);
    fall_asleep(sleep);
}

static void sleep_on_bits(struct rules_sleep *sleep, const char *call, uint64_t timeout,
                          const fd_set *readable, int count)
{
    if (!prepare(sleep, call, readable ? timeout : 0))
        return;
    for (int descriptor = 0; descriptor < UTIL_MIN(count, FD_SETSIZE); descriptor++)
        if (FD_ISSET(descriptor, readable))
            add_descriptor(sleep, descriptor);
    fall_asleep(sleep);
}

static void sleep_on_set(struct rules_sleep *sleep, const char *call, uint64_t timeout, int set)
{
    if (!prepare(sleep, call, timeout))
        return;
    add_descriptor(sleep, set);
    fall_asleep(sleep);
}

/* glibc's header says that these only write their list, and the compiler believes it. */
int plain_poll(struct pollfd *list, nfds_t count, int timeout) __asm__("poll");
int plain_ppoll(struct pollfd *list, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask) __asm__("ppoll");
/* What _FORTIFY_SOURCE makes of poll and ppoll. */
int checked_poll(struct pollfd *list, nfds_t count, int timeout, size_t size) __asm__("__poll_chk");
int checked_ppoll(struct pollfd *list, nfds_t count, const struct timespec *timeout,
                  const sigset_t *mask, size_t size) __asm__("__ppoll_chk");

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

WATCH_EXPORT int plain_poll(struct pollfd *list, nfds_t count, int timeout)
{
    struct rules_sleep sleep;

    sleep_on_list(&sleep, "poll", from_milliseconds(timeout), list, count);
    return wake_up(&sleep, WATCH_NEXT(poll)(list, count, timeout));
}

WATCH_EXPORT int checked_poll(struct pollfd *list, nfds_t count, int timeout, size_t size)
{
    struct rules_sleep sleep;

    sleep_on_list(&sleep, "poll", from_milliseconds(timeout), list,
                  UTIL_MIN(count, size / sizeof(*list)));
    return wake_up(
        &sleep, WATCH_NEXT_AS(__typeof__(&checked_poll), "__poll_chk")(list, count, timeout, size));
}

WATCH_EXPORT int plain_ppoll(struct pollfd *list, nfds_t count, const struct timespec *timeout,
                             const sigset_t *mask)
{
    struct rules_sleep sleep;

    sleep_on_list(&sleep, "ppoll", from_timespec(timeout), list, count);
    return wake_up(&sleep, WATCH_NEXT(ppoll)(list, count, timeout, mask));
}

WATCH_EXPORT int checked_ppoll(struct pollfd *list, nfds_t count, const struct timespec *timeout,
                               const sigset_t *mask, size_t size)
{
    struct rules_sleep sleep;

    sleep_on_list(&sleep, "ppoll", from_timespec(timeout), list,
                  UTIL_MIN(count, size / sizeof(*list)));
    return wake_up(&sleep, WATCH_NEXT_AS(__typeof__(&checked_ppoll),
                                         "__ppoll_chk")(list, count, timeout, mask, size));
}

WATCH_EXPORT int select(int count, fd_set *readable, fd_set *writable, fd_set *urgent,
                        struct timeval *timeout)
{
    struct rules_sleep sleep;

    sleep_on_bits(&sleep, "select", from_timeval(timeout), readable, count);
    return wake_up(&sleep, WATCH_NEXT(select)(count, readable, writable, urgent, timeout));
}

WATCH_EXPORT int pselect(int count, fd_set *readable, fd_set *writable, fd_set *urgent,
                         const struct timespec *timeout, const sigset_t *mask)
{
    struct rules_sleep sleep;

    sleep_on_bits(&sleep, "pselect", from_timespec(timeout), readable, count);
    return wake_up(&sleep, WATCH_NEXT(pselect)(count, readable, writable, urgent, timeout, mask));
}

WATCH_EXPORT int epoll_wait(int set, struct epoll_event *events, int most, int timeout)
{
    struct rules_sleep sleep;

    sleep_on_set(&sleep, "epoll_wait", from_milliseconds(timeout), set);
    return wake_up(&sleep, WATCH_NEXT(epoll_wait)(set, events, most, timeout));
}

WATCH_EXPORT int epoll_pwait(int set, struct epoll_event *events, int most, int timeout,
                             const sigset_t *mask)
{
    struct rules_sleep sleep;

    sleep_on_set(&sleep, "epoll_pwait", from_milliseconds(timeout), set);
    return wake_up(&sleep, WATCH_NEXT(epoll_pwait)(set, events, most, timeout, mask));
}

WATCH_EXPORT int epoll_pwait2(int set, struct epoll_event *events, int most,
                              const struct timespec *timeout, const sigset_t *mask)
{
    struct rules_sleep sleep;

    sleep_on_set(&sleep, "epoll_pwait2", from_timespec(timeout), set);
    return wake_up(&sleep, WATCH_NEXT(epoll_pwait2)(set, events, most, timeout, mask));
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
