/* Finds the functions behind our wrappers. */
#include <dlfcn.h>
#include <string.h>

#include "common/util/sys.h"
#include "device/preload/preload.h"

#if !__GLIBC_PREREQ(2, 36)
#error "Verbena needs glibc 2.36 or later: before it, RTLD_NEXT finds a function's oldest version"
#endif

/* The linker gathers every PRELOAD_NEXT between these. */
extern struct preload_next __start_preload_next[] __attribute__((visibility("hidden")));
extern struct preload_next __stop_preload_next[] __attribute__((visibility("hidden")));

void *preload_resolve(struct preload_next *next)
{
    UTIL_KEEP_ERRNO;
    void *function = dlsym(RTLD_NEXT, next->name);

    /* This libc may lack it, and then its programs never call it. Leave them no stale error. */
    if (!function)
        dlerror();
    atomic_store_explicit(&next->function, function, memory_order_relaxed);
    return function;
}

bool preload_is_next(const char *name, const void *function)
{
    for (struct preload_next *next = __start_preload_next; next < __stop_preload_next; next++)
        if (!strcmp(next->name, name))
            return function == (next->function ?: preload_resolve(next));
    return false;
}

/* Ahead of need, since dlsym is not safe in a signal handler or in the child of a fork. */
__attribute__((constructor)) static void resolve_all(void)
{
    for (struct preload_next *next = __start_preload_next; next < __stop_preload_next; next++)
        preload_resolve(next);
}
