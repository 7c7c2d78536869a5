/* Finds the functions behind our wrappers. */
#include <dlfcn.h>

#include "preload/preload.h"

/* The linker gathers every PRELOAD_NEXT between these. */
extern struct preload_next __start_preload_next[] __attribute__((visibility("hidden")));
extern struct preload_next __stop_preload_next[] __attribute__((visibility("hidden")));

void *preload_resolve(struct preload_next *next)
{
    int saved = errno;
    void *function = dlsym(RTLD_NEXT, next->name);

    /* An older libc lacks some, which its programs then never call. Leave them no stale error. */
    if (!function)
        dlerror();
    atomic_store_explicit(&next->function, function, memory_order_relaxed);
    errno = saved;
    return function;
}

/* Ahead of need, since dlsym is not safe in a signal handler or in the child of a fork. */
__attribute__((constructor)) static void resolve_all(void)
{
    for (struct preload_next *next = __start_preload_next; next < __stop_preload_next; next++)
        preload_resolve(next);
}
