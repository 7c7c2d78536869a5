/* The calls in which a program may sleep on a completion channel. */
#include <poll.h>
#include <sys/epoll.h>

#include "device/preload/preload.h"
#include "device/verbs/verbs.h"

int __poll_chk(struct pollfd *fds, nfds_t count, int milliseconds, size_t size);

struct epoll_sleep {
    struct verbs_sleep sleep;
    struct pollfd set;
    struct epoll_event *events;
    int room;
};

static bool may_await_event(int milliseconds)
{
    return milliseconds && UTIL_UNLIKELY(verbs_thread_awaits_events());
}

static int call_poll(const struct verbs_sleep *sleep, int milliseconds)
{
    return PRELOAD_NEXT(poll)(sleep->fds, sleep->count, milliseconds);
}

static int sleep_in_poll(struct pollfd *fds, nfds_t count, int milliseconds)
{
    return verbs_sleep_in(&(struct verbs_sleep){.call = call_poll, .fds = fds, .count = count},
                          milliseconds);
}

PRELOAD_EXPORT int poll(struct pollfd *fds, nfds_t count, int milliseconds)
{
    return may_await_event(milliseconds) ? sleep_in_poll(fds, count, milliseconds)
                                         : PRELOAD_NEXT(poll)(fds, count, milliseconds);
}

PRELOAD_EXPORT int __poll_chk(struct pollfd *fds, nfds_t count, int milliseconds, size_t size)
{
    return may_await_event(milliseconds) && count <= size / sizeof(*fds)
               ? sleep_in_poll(fds, count, milliseconds)
               : PRELOAD_NEXT(__poll_chk)(fds, count, milliseconds, size);
}

static int call_epoll(const struct verbs_sleep *sleep, int milliseconds)
{
    const struct epoll_sleep *epoll = UTIL_CONTAINER(sleep, struct epoll_sleep, sleep);

    return PRELOAD_NEXT(epoll_pwait)(epoll->set.fd, epoll->events, epoll->room, milliseconds,
                                     sleep->mask);
}

static int sleep_in_epoll(int set, struct epoll_event *events, int room, int milliseconds,
                          const sigset_t *mask)
{
    struct epoll_sleep epoll = {
        .sleep = {.call = call_epoll, .fds = &epoll.set, .count = 1, .mask = mask},
        .set = {.fd = set, .events = POLLIN},
        .events = events,
        .room = room};

    return verbs_sleep_in(&epoll.sleep, milliseconds);
}

PRELOAD_EXPORT int epoll_wait(int set, struct epoll_event *events, int room, int milliseconds)
{
    return may_await_event(milliseconds)
               ? sleep_in_epoll(set, events, room, milliseconds, NULL)
               : PRELOAD_NEXT(epoll_wait)(set, events, room, milliseconds);
}

PRELOAD_EXPORT int epoll_pwait(int set, struct epoll_event *events, int room, int milliseconds,
                               const sigset_t *mask)
{
    return may_await_event(milliseconds)
               ? sleep_in_epoll(set, events, room, milliseconds, mask)
               : PRELOAD_NEXT(epoll_pwait)(set, events, room, milliseconds, mask);
}
