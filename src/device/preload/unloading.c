/* What libc unmaps or uses again by itself: a library's data, and the stack of a thread that ends.
 */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <threads.h>

#include "common/util/clock.h"
#include "common/util/sys.h"
#include "device/preload/watch.h"
#include "device/verbs/verbs.h"

/* Libraries */

struct object {
    struct object *next;
    uintptr_t start, end;
    bool stays;
};

static struct object extent_of(const struct dl_phdr_info *info)
{
    struct object object = {.start = UINTPTR_MAX};

    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum;
         part++)
        if (part->p_type == PT_LOAD) {
            object.start = UTIL_MIN(object.start, info->dlpi_addr + part->p_vaddr);
            object.end = UTIL_MAX(object.end, info->dlpi_addr + part->p_vaddr + part->p_memsz);
        }
    return object;
}

static int list_if_registered(struct dl_phdr_info *info, size_t size UTIL_UNUSED, void *context)
{
    struct object **list = context, object = extent_of(info), *copy;

    if (object.end && verbs_pages_in_use(object.start, object.end - object.start) &&
        (copy = malloc(sizeof(*copy)))) {
        object.next = *list;
        *copy = object;
        *list = copy;
    }
    return 0;
}

static int note_staying(struct dl_phdr_info *info, size_t size UTIL_UNUSED, void *list)
{
    struct object loaded = extent_of(info);

    for (struct object *object = list; object; object = object->next)
        object->stays |= object->start == loaded.start && object->end == loaded.end;
    return 0;
}

/* Which libraries go, with those that they needed, shows only afterwards. */
PRELOAD_EXPORT int dlclose(void *handle)
{
    struct object *list = NULL;
    uint64_t serial = verbs_pages_serial();

    if (verbs_page_map.count)
        dl_iterate_phdr(list_if_registered, &list);
    int result = PRELOAD_NEXT(dlclose)(handle);
    if (list)
        dl_iterate_phdr(note_staying, list);
    while (list) {
        struct object *object = list;

        if (!object->stays)
            verbs_pages_lose_older(object->start, object->end - object->start, serial);
        list = object->next;
        free(object);
    }
    return result;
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
