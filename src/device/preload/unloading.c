/* What libc unmaps or uses again by itself: a library's data, and the stack of a thread that ends.
 */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <threads.h>

#include "common/util/clock.h"
#include "common/util/sys.h"
#include "device/preload/watch.h"
#include "device/verbs/verbs.h"

/* Libraries */

static void lose_older(void *serial, uintptr_t address, size_t length)
{
    verbs_pages_lose_older(address, length, *(uint64_t *)serial);
}

PRELOAD_EXPORT int dlclose(void *handle)
{
    uint64_t serial = verbs_pages_serial();
    struct unmapping loss = {.matters = verbs_pages_in_use, .take = lose_older, .context = &serial};

    return verbs_page_map.count ? unmapping_dlclose(&loss, PRELOAD_NEXT(dlclose), handle)
                                : PRELOAD_NEXT(dlclose)(handle);
}

/* Stacks */

/* The key's value counts the rounds of destructors, from 1, unless it is this. */
#define STACK_STAYS ((void *)UINTPTR_MAX)

/* Other destructors may still use the stack's regions, and sanitizers end a thread in the last
 * round. */
static void end_thread(void *round)
{
    pthread_attr_t attributes;
    void *stack;
    size_t size;

    if (!verbs_page_map.count || round == STACK_STAYS)
        return;
    if ((uintptr_t)round < PTHREAD_DESTRUCTOR_ITERATIONS - 1) {
        pthread_setspecific(preload_watch.threads.ending, (char *)round + 1);
    } else if (!pthread_getattr_np(pthread_self(), &attributes)) {
        if (!pthread_attr_getstack(&attributes, &stack, &size))
            verbs_pages_lose((uintptr_t)stack, size);
        pthread_attr_destroy(&attributes);
    }
}

static void *begin_thread(void *slot)
{
    struct preload_thread_start *start = slot;
    void *(*routine)(void *) = start->routine;
    void *argument = start->argument;

    pthread_setspecific(preload_watch.threads.ending, start->own_stack ? STACK_STAYS : (void *)1);
    start->taken = false;
    return routine(argument);
}

static int begin_c11_thread(void *slot)
{
    struct preload_thread_start *start = slot;
    thrd_start_t routine = start->c11_routine;
    void *argument = start->argument;

    pthread_setspecific(preload_watch.threads.ending, (void *)1);
    start->taken = false;
    return routine(argument);
}

/* In the child after fork. Threads start with no device, so the engine's hook cannot serve. */
static void free_starts(void)
{
    for (size_t i = 0; i < UTIL_COUNT(preload_watch.threads.starts); i++)
        preload_watch.threads.starts[i].taken = false;
}

static void make_key(void)
{
    preload_watch.threads.has_key =
        !pthread_key_create(&preload_watch.threads.ending, end_thread) &&
        !pthread_atfork(NULL, NULL, free_starts);
}

static bool has_key(void)
{
    pthread_once(&preload_watch.threads.once, make_key);
    return preload_watch.threads.has_key;
}

/* For the threads that libc starts by itself, as for SIGEV_THREAD. The first one's stack stays. */
void preload_watch_stack(void)
{
    if (has_key() && !pthread_getspecific(preload_watch.threads.ending))
        pthread_setspecific(preload_watch.threads.ending,
                            gettid() == getpid() ? STACK_STAYS : (void *)1);
}

/* If that many threads have yet to begin, the caller waits for one of them. */
static struct preload_thread_start *take_start(void *argument)
{
    struct preload_thread_start *starts = preload_watch.threads.starts;

    for (;; util_sleep(100 * UTIL_US))
        for (size_t i = 0; i < UTIL_COUNT(preload_watch.threads.starts); i++)
            if (!atomic_exchange(&starts[i].taken, true)) {
                starts[i].argument = argument;
                return &starts[i];
            }
}

/* Such a stack keeps its pages. With none set, glibc gives 0 as its top. */
static bool has_own_stack(const pthread_attr_t *attributes)
{
    void *stack;
    size_t size;

    return attributes && !pthread_attr_getstack(attributes, &stack, &size) && stack &&
           (uintptr_t)stack + size;
}

PRELOAD_EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                                  void *(*routine)(void *), void *argument)
{
    verbs_guard_restore_mask();
    if (!has_key())
        return PRELOAD_NEXT(pthread_create)(thread, attributes, routine, argument);
    struct preload_thread_start *start = take_start(argument);
    start->routine = routine;
    start->own_stack = has_own_stack(attributes);
    int error = PRELOAD_NEXT(pthread_create)(thread, attributes, begin_thread, start);
    if (error)
        start->taken = false;
    return error;
}

PRELOAD_EXPORT int thrd_create(thrd_t *thread, thrd_start_t routine, void *argument)
{
    verbs_guard_restore_mask();
    if (!has_key())
        return PRELOAD_NEXT(thrd_create)(thread, routine, argument);
    struct preload_thread_start *start = take_start(argument);
    start->c11_routine = routine;
    int result = PRELOAD_NEXT(thrd_create)(thread, begin_c11_thread, start);
    if (result != thrd_success)
        start->taken = false;
    return result;
}
