/* The layer's one thread. It hands the counters to readers, and gives observers their tick. */
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "common/util/thread.h"
#include "watch/layer/counters.h"

#define TICK (100 * UTIL_MS)

enum {
    MOST_LISTENERS = 255
};

static int doorbell = -1;
static pthread_key_t main_thread;
static atomic_bool main_has_ended;

/* After pthread_exit in main, a process ends with its last thread, which must not wait for us. */
static bool is_last_thread(void)
{
    struct stat tasks;

    /* The folder has two links of its own, and one each for the ended main thread and this one. */
    return main_has_ended && (stat("/proc/self/task", &tasks) || tasks.st_nlink <= 4);
}

static void main_ends(void *value UTIL_UNUSED)
{
    WATCH_HOLD(&watch.lock);
    main_has_ended = true;
    if (doorbell >= 0)
        watch_wake_thread();
}

__attribute__((constructor)) static void notice_end_of_main(void)
{
    if (!pthread_key_create(&main_thread, main_ends))
        pthread_setspecific(main_thread, &main_thread);
}

static nfds_t list_sources(struct pollfd *sources, const struct record_writer **records)
{
    WATCH_HOLD(&watch.lock);
    nfds_t count = 1;

    sources[0] = (struct pollfd){.fd = doorbell, .events = POLLIN};
    for (struct watch_device *device = watch.devices; device && count <= MOST_LISTENERS;
         device = device->next) {
        if (device->counters) {
            records[count] = &((struct counters *)device->counters)->record;
            sources[count] = (struct pollfd){.fd = records[count]->listener, .events = POLLIN};
            count++;
        }
    }
    return count;
}

static void *run(void *argument UTIL_UNUSED)
{
    struct pollfd sources[1 + MOST_LISTENERS];
    const struct record_writer *records[1 + MOST_LISTENERS];
    uint64_t next_tick = util_now() + TICK, rings;

    pthread_setname_np(pthread_self(), "verbena-watch");
    while (!is_last_thread()) {
        nfds_t count = list_sources(sources, records);
        uint64_t now = util_now();
        struct timespec limit = util_timespec(next_tick - UTIL_MIN(now, next_tick));
        /* Not libc's, which the rules replace to see the program sleep. */
        long ready = util_syscall(SYS_ppoll, (long)sources, (long)count,
                                  watch.observed || main_has_ended ? (long)&limit : 0, 0, 0);
        bool stuck = ready < 0 && ready != -EINTR;

        if (sources[0].revents)
            stuck |= util_read(sources[0].fd, &rings, sizeof(rings)) < 0;
        for (nfds_t i = 1; i < count; i++)
            if (sources[i].revents)
                stuck |= !record_serve(records[i]);
        if (stuck)
            util_sleep(TICK);
        if ((now = util_now()) >= next_tick) {
            WATCH_HOLD(&watch.lock);
            WATCH_TELL(tick, now);
            next_tick = now + TICK;
        }
    }
    return NULL;
}

void watch_wake_thread(void)
{
    if (doorbell >= 0) {
        util_write(doorbell, &(uint64_t){1}, sizeof(uint64_t));
        return;
    }
    doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = doorbell < 0 ? errno : -util_start_thread(run, NULL);

    if (!error)
        return;
    util_close(&doorbell);
    util_log("cannot start the watch layer's thread: %s; check ulimit -n, ulimit -u and the "
             "cgroup's pids.max",
             strerror(error));
}

void watch_forget_thread(void)
{
    util_close(&doorbell);
    main_has_ended = false;
    pthread_setspecific(main_thread, &main_thread);
}
