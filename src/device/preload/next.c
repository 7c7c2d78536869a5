/* Finds the functions behind our wrappers. */
#include <dlfcn.h>
#include <string.h>

#include "device/preload/preload.h"

#if defined(__x86_64__)
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

/* The linker gathers every PRELOAD_NEXT between these. */
extern struct preload_next __start_preload_next[] __attribute__((visibility("hidden")));
extern struct preload_next __stop_preload_next[] __attribute__((visibility("hidden")));

/*
 * Before glibc 2.36, RTLD_NEXT finds the oldest version of a function. The old realpath refuses to
 * allocate its result, and the old glob passes over links that dangle.
 */
static void *current_version(const char *name, void *found)
{
    static const struct {
        const char *name, *version;
    } changed[] = {{"realpath", "GLIBC_2.3"}, {"glob", "GLIBC_2.27"}, {"glob64", "GLIBC_2.27"}};

    for (size_t i = 0; found && i < UTIL_COUNT(changed); i++) {
        if (strcmp(name, changed[i].name) != 0)
            continue;
        /* Anything else is a current libc's, or another library's wrapper. */
        if (found == dlvsym(RTLD_NEXT, name, FIRST_VERSION))
            found = dlvsym(RTLD_NEXT, name, changed[i].version) ?: found;
        dlerror();
    }
    return found;
}

void *preload_resolve(struct preload_next *next)
{
    int saved = errno;
    void *function = current_version(next->name, dlsym(RTLD_NEXT, next->name));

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
