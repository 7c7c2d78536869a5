/* Finds the functions behind our wrappers, and shows the wrappers to dlsym and dlvsym. */
#include "watch/layer/next.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <link.h>

#include "common/util/interpose.h"
#include "common/util/sys.h"

typedef void *finder(void *handle, const char *name);
typedef void *version_finder(void *handle, const char *name, const char *version);

finder *watch_choose_finder(void *handle) __attribute__((used));
version_finder *watch_choose_version_finder(void *handle) __attribute__((used));

/* The linker gathers every WATCH_NEXT between these. */
extern struct watch_next __start_watch_next[] __attribute__((weak)) WATCH_HIDDEN;
extern struct watch_next __stop_watch_next[] __attribute__((weak)) WATCH_HIDDEN;

/* The device's, if it stands behind us. */
static finder *_Atomic next_dlsym;
static version_finder *_Atomic next_dlvsym;

/* A sanitizer comes here while it starts, when its strcmp does not work yet. */
static bool same_name(const char *a, const char *b)
{
    while (*a && *a == *b)
        a++, b++;
    return *a == *b;
}

/* We replace both functions that could find it, so this reads libc's table of symbols. */
static finder *dlsym_of_libc(void)
{
    struct dl_find_object libc;
    const Elf64_Sym *symbols = NULL;
    const uint32_t *table = NULL;
    const char *names = NULL;
    uint32_t hash = 5381;

    if (_dl_find_object((void *)gnu_get_libc_version(), &libc))
        return NULL;
    for (const Elf64_Dyn *entry = libc.dlfo_link_map->l_ld; entry->d_tag; entry++) {
        if (entry->d_tag == DT_SYMTAB)
            symbols = (const Elf64_Sym *)entry->d_un.d_ptr;
        else if (entry->d_tag == DT_STRTAB)
            names = (const char *)entry->d_un.d_ptr;
        else if (entry->d_tag == DT_GNU_HASH)
            table = (const uint32_t *)entry->d_un.d_ptr;
    }
    if (!symbols || !names || !table)
        return NULL;
    for (const char *c = "dlsym"; *c; c++)
        hash = hash * 33 + (uint8_t)*c;

    /* The header has the number of buckets, the first symbol, and the filter's 64-bit words. */
    const uint32_t *buckets = table + 4 + 2 * (size_t)table[2];
    uint32_t index = buckets[hash % table[0]];

    while (!same_name(names + symbols[index].st_name, "dlsym"))
        index++;
    return (finder *)(libc.dlfo_link_map->l_addr + symbols[index].st_value);
}

static void find_finders(void)
{
    if (next_dlsym)
        return;
    finder *first = dlsym_of_libc();

    if (!first)
        __builtin_trap();
    next_dlvsym = (version_finder *)first(RTLD_NEXT, "dlvsym");
    next_dlsym = (finder *)first(RTLD_NEXT, "dlsym");
}

static const char *library_of(const char *name)
{
    static const char *const libraries[][2] = {
        {"ibv_", "libibverbs"}, {"rdma_", "librdmacm"}, {"mlx5dv_", "libmlx5"},
        {"mlx4dv_", "libmlx4"}, {"efadv_", "libefa"},   {"manadv_", "libmana"},
        {"hnsdv_", "libhns"},
    };

    for (size_t i = 0; i < UTIL_COUNT(libraries); i++)
        if (!strncmp(name, libraries[i][0], strlen(libraries[i][0])))
            return libraries[i][1];
    return NULL;
}

struct search {
    const char *library, *path;
    unsigned skip;
};

static int match_library(struct dl_phdr_info *object, size_t size UTIL_UNUSED, void *argument)
{
    struct search *search = argument;

    if (!util_names_library(object->dlpi_name, search->library) || search->skip--)
        return 0;
    search->path = object->dlpi_name;
    return 1;
}

/* RTLD_NEXT does not reach a library that came in with a plug-in. It is kept loaded from here on.
 */
static void *find_in_plugins(const char *name)
{
    const char *library = library_of(name);

    for (unsigned copy = 0; library; copy++) {
        struct search search = {.library = library, .skip = copy};

        if (!dl_iterate_phdr(match_library, &search))
            break;
        void *handle = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        void *function = handle ? next_dlsym(handle, name) : NULL;

        if (function)
            return function;
    }
    return NULL;
}

void *watch_resolve(struct watch_next *next)
{
    UTIL_KEEP_ERRNO;

    find_finders();
    void *function = next_dlsym(RTLD_NEXT, next->name) ?: find_in_plugins(next->name);

    /* Leave the program no stale error. */
    if (!function)
        dlerror();
    atomic_store_explicit(&next->function, function, memory_order_relaxed);
    return function;
}

/* Ahead of need, since dlsym is not safe in a signal handler or in the child of a fork. */
__attribute__((constructor)) static void resolve_all(void)
{
    UTIL_KEEP_ERRNO;

    find_finders();
    for (struct watch_next *next = __start_watch_next; next < __stop_watch_next; next++)
        next->function = next_dlsym(RTLD_NEXT, next->name);
    dlerror();
}

/* Our function of that name, if `symbol` is the one to which it passes calls; or else `symbol`. */
static void *wrapper_of(const char *name, void *symbol)
{
    struct watch_next *next = __start_watch_next;
    struct dl_find_object self, holder;

    while (symbol && next < __stop_watch_next && !same_name(next->name, name))
        next++;
    if (!symbol || next == __stop_watch_next || symbol != (next->function ?: watch_resolve(next)) ||
        _dl_find_object(next, &self))
        return symbol;
    void *ourselves = dlopen(self.dlfo_link_map->l_name, RTLD_LAZY | RTLD_NOLOAD);
    void *wrapper = ourselves ? next_dlsym(ourselves, name) : NULL;

    dlerror();
    return wrapper && !_dl_find_object(wrapper, &holder) &&
                   holder.dlfo_link_map == self.dlfo_link_map
               ? wrapper
               : symbol;
}

static void *find_wrapper(void *handle, const char *name)
{
    return wrapper_of(name, next_dlsym(handle, name));
}

static void *find_versioned_wrapper(void *handle, const char *name, const char *version)
{
    return wrapper_of(name, next_dlvsym(handle, name, version));
}

finder *watch_choose_finder(void *handle)
{
    find_finders();
    return handle == RTLD_NEXT || handle == RTLD_DEFAULT ? next_dlsym : find_wrapper;
}

version_finder *watch_choose_version_finder(void *handle)
{
    find_finders();
    return handle == RTLD_NEXT || handle == RTLD_DEFAULT ? next_dlvsym : find_versioned_wrapper;
}

UTIL_JUMPING_WRAPPER(dlsym, watch_choose_finder);
UTIL_JUMPING_WRAPPER(dlvsym, watch_choose_version_finder);
