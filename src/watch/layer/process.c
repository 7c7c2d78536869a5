/* The layer's start, and the process's fork and exit. */
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

#include "common/util/interpose.h"
#include "common/util/sys.h"
#include "watch/layer/internal.h"
#include "watch/layer/journal.h"
#include "watch/layer/snapshot.h"

struct watch watch;
uint32_t watch_rooms[WATCH_KINDS + 1];
WATCH_THREAD_LOCAL bool watch_asking;
WATCH_THREAD_LOCAL const void *watch_caller;

static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static atomic_bool started;

WATCH_EXPORT bool verbena_layer_is_asking(void)
{
    return watch_asking;
}

WATCH_EXPORT const void *verbena_layer_caller(void)
{
    return watch_caller;
}

bool watch_code_is_in(const void *code, const char *library)
{
    struct dl_find_object object;

    return code && !_dl_find_object((void *)code, &object) &&
           util_names_library(object.dlfo_link_map->l_name, library);
}

bool watch_code_is_ours(const void *code)
{
    return watch_code_is_in(code, "libverbena-watch") || watch_code_is_in(code, "libverbena-check");
}

static void before_fork(void)
{
    watch_lock(&watch.lock);
    if (started)
        WATCH_TELL(before_fork);
}

static void after_fork_in_parent(void)
{
    if (started)
        WATCH_TELL(after_fork, false);
    watch_unlock(&watch.lock);
}

/* The child may close every descriptor, and use the numbers for its own files. */
static void after_fork_in_child(void)
{
    UTIL_KEEP_ERRNO;

    watch.lock.holder = watch_learn_thread();
    watch.lock.starved = false;
    if (started) {
        watch_forget_thread();
        watch_forget_waits();
        watch_inherit_objects();
        WATCH_TELL(after_fork, true);
    }
    started = false;
    watch_unlock(&watch.lock);
}

static void exiting(int status UTIL_UNUSED, void *argument UTIL_UNUSED)
{
    if (!started || !watch.observed)
        return;
    UTIL_HOLD_CANCELLATION;
    WATCH_HOLD(&watch.lock);
    WATCH_TELL(exiting);
}

static void arrange_observers(void)
{
    struct watch_observer **all = __start_watch_observers;
    size_t count = (size_t)(__stop_watch_observers - all);

    for (size_t i = 1; i < count; i++) {
        struct watch_observer *observer = all[i];
        size_t place = i;

        for (; place && all[place - 1]->order > observer->order; place--)
            all[place] = all[place - 1];
        all[place] = observer;
    }
    for (size_t i = 0; i < count; i++) {
        for (int kind = 0; kind <= WATCH_REQUEST; kind++) {
            all[i]->room_at[kind] = watch_rooms[kind];
            watch_rooms[kind] += (uint32_t)util_align(all[i]->room[kind], 8);
        }
    }
    watch.observed = count;
}

static void lock_first(void)
{
    watch_lock(&watch.lock);
}

static void unlock_last(void)
{
    watch_unlock(&watch.lock);
}

static void register_lock_first(void)
{
    pthread_atfork(lock_first, unlock_last, unlock_last);
}

/* The device has registered its own handlers by now, and later ones run earlier. */
void watch_lock_before_the_device(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (watch.on_verbena && watch.observed)
        pthread_once(&once, register_lock_first);
}

/*
 * Handlers that are registered this early run last before a fork and at exit: after other
 * libraries have taken their locks, and after their destructors have destroyed their objects.
 */
static void prepare(void)
{
    for (int kind = 0; kind < WATCH_KINDS; kind++)
        util_list_init(&watch.objects[kind]);
    util_list_init(&watch_waits);
    arrange_observers();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    on_exit(exiting, NULL);
}

/* Another library's constructor may call a verb before this one runs. */
__attribute__((constructor)) static void prepare_once(void)
{
    pthread_once(&prepared, prepare);
}

void watch_start(void)
{
    if (UTIL_LIKELY(started))
        return;
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    bool on_verbena = watch_code_is_in(WATCH_NEXT(ibv_get_device_list), "libverbena-preload");

    prepare_once();
    WATCH_HOLD(&watch.lock);
    if (started)
        return;
    watch.on_verbena = on_verbena;
    journal_open(&watch_journal);
    WATCH_TELL(start);
    started = true;
    if (watch.observed)
        watch_wake_thread();
}
