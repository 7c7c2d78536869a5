/* A program that loads libibverbs at run time gets our handle, and dlsym finds our wrappers. */
#include <dlfcn.h>
#include <string.h>

#include "common/util/interpose.h"
#include "device/preload/watch.h"

typedef void *opener(const char *name, int flags);
typedef void *finder(void *handle, const char *name);

opener *preload_choose_opener(const char *name) __attribute__((used));
finder *preload_choose_finder(void *handle) __attribute__((used));

bool preload_code_is_in(const void *code, const char *prefix)
{
    Dl_info object;

    return dladdr(code, &object) && !strncmp(basename(object.dli_fname), prefix, strlen(prefix));
}

static void *open_ourselves(const char *name, int flags)
{
    static const char inside = 0;
    opener *real = PRELOAD_NEXT(dlopen);
    Dl_info self;

    /* Loading by path is also how programs make a library known to others that need it. */
    if (strchr(name, '/') && !real(name, flags))
        return NULL;
    dladdr(&inside, &self);
    return real(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

opener *preload_choose_opener(const char *name)
{
    return name && util_names_library(name, "libibverbs") ? open_ourselves : PRELOAD_NEXT(dlopen);
}

/* Through a library's handle, a program would find libc's munmap or free, and so bypass ours. */
static void *find_wrapper(void *handle, const char *name)
{
    void *symbol = preload_watch.next_dlsym(handle, name);
    Dl_info self, holder;

    if (!symbol || !preload_is_next(name, symbol) || !dladdr(&preload_watch, &self))
        return symbol;
    void *ourselves = PRELOAD_NEXT(dlopen)(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *wrapper = ourselves ? preload_watch.next_dlsym(ourselves, name) : NULL;
    dlerror();
    return wrapper && dladdr(wrapper, &holder) && holder.dli_fbase == self.dli_fbase ? wrapper
                                                                                     : symbol;
}

/* A sanitizer comes here while it starts, when the functions that it replaces do not work yet. */
finder *preload_choose_finder(void *handle)
{
    if (!preload_watch.next_dlsym)
        preload_watch.next_dlsym = (finder *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return handle == RTLD_NEXT || handle == RTLD_DEFAULT ? preload_watch.next_dlsym : find_wrapper;
}

UTIL_JUMPING_WRAPPER(dlopen, preload_choose_opener);
UTIL_JUMPING_WRAPPER(dlsym, preload_choose_finder);
