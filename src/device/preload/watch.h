/* Watching for the calls by which a program gives back memory that is registered. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "common/unmapping/unmapping.h"
#include "device/preload/preload.h"
#include "device/verbs/pages.h"

/* What we know of glibc's malloc, and have told it. See heap.c. */
struct preload_heap {
    void (*_Atomic next_free)(void *block);
    atomic_bool examined, is_glibc;
    atomic_bool trimming_is_off, heaps_stay, break_is_watched;
    atomic_bool program_sets_threshold, program_keeps_memory;
    _Atomic size_t mmap_threshold;
    _Atomic uintptr_t first_break; /* the main arena lies above it */
};

/* What a new thread is to run. A call of free there would give every thread an arena. */
struct preload_thread_start {
    atomic_bool taken;
    bool own_stack;
    void *(*routine)(void *argument);
    int (*c11_routine)(void *argument);
    void *argument;
};

struct preload_watch {
    struct preload_heap heap;
    struct {
        pthread_once_t once;
        pthread_key_t ending;
        bool has_key;
        struct preload_thread_start starts[256];
    } threads;
    void *(*_Atomic next_dlsym)(void *handle, const char *name);
};

extern struct preload_watch preload_watch;

/* Has verbs tell us of each registration. */
void preload_watch_regions(void);

/* Keeps the range's arena from shrinking unnoticed. Returns whether it lies in one. */
bool preload_hold_heap(const void *address, size_t length);

/* Sees to it that regions hear of the end of the calling thread's stack. */
void preload_watch_stack(void);

/*
 * The value of `call`, which is `failure` if it fails. Before it, `prepare` names the pages that it
 * may take to the variable `loss`, which suspends them. No lock is held during the call, since UCX
 * and libfabric have hooks inside it.
 */
#define PRELOAD_WATCHED(prepare, call, failure)                                             \
    ({                                                                                      \
        struct verbs_loss suspended = {0};                                                  \
        struct unmapping loss = {                                                           \
            .matters = verbs_pages_in_use, .take = preload_suspend, .context = &suspended}; \
        if (verbs_page_map.count)                                                           \
            (prepare);                                                                      \
        suspended.in_steps = loss.in_steps;                                                 \
        __auto_type outcome = call;                                                         \
        if (UTIL_UNLIKELY(suspended.slots))                                                 \
            verbs_pages_settle(&suspended, outcome == (failure));                           \
        outcome;                                                                            \
    })

void preload_suspend(void *suspended, uintptr_t address, size_t length);

/* Such a `prepare`, as are the functions of unmapping.h. */
void preload_before_fopen(struct unmapping *loss, const char *path, const char *mode);

/* Makes a system call by number, and tells regions of the pages that it takes. */
long preload_watched_syscall(long number, const long word[6]);

/* Makes it unwatched, through the definition of `syscall` that follows ours. */
long preload_next_syscall(long number, const long word[6]);
