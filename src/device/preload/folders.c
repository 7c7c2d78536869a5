/*
 * Listing the tree's folders. A DIR of ours is a real one whose descriptor has been exchanged for
 * the folder's memfd. So closedir, dirfd and rewinddir work as they are, and readdir fails with
 * ENOTDIR, which is our cue.
 */
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/sys.h"
#include "device/preload/preload.h"
#include "device/preload/tree.h"

_Static_assert(sizeof(struct dirent) == sizeof(struct dirent64), "the two must be one");

static DIR *stream_of(int fd)
{
    int cloexec = fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0;
    int ours = fcntl(fd, F_DUPFD_CLOEXEC, 0), real = open("/proc", O_DIRECTORY | O_CLOEXEC);
    DIR *stream = NULL;

    if (ours >= 0 && real >= 0 && util_syscall(SYS_dup3, real, fd, O_CLOEXEC, 0, 0) >= 0) {
        stream = PRELOAD_NEXT(fdopendir)(fd);
        util_syscall(SYS_dup3, ours, fd, cloexec, 0, 0);
    }
    util_close(&ours);
    util_close(&real);
    return stream;
}

PRELOAD_EXPORT DIR *opendir(const char *path)
{
    struct preload_tree_place place;

    if (!preload_tree_claims(&place, AT_FDCWD, path))
        return PRELOAD_NEXT(opendir)(place.path);
    int fd = (int)preload_minus_one(preload_tree_open(place.path, O_DIRECTORY | O_CLOEXEC));
    DIR *stream = fd < 0 ? NULL : stream_of(fd);
    if (!stream)
        util_close(&fd);
    return stream;
}

static bool is_our_folder(int fd)
{
    struct preload_tree_place place;

    return preload_tree_claims_descriptor(&place, fd) && !preload_tree_access(place.path, X_OK);
}

PRELOAD_EXPORT DIR *fdopendir(int fd)
{
    int saved = errno;
    DIR *stream = PRELOAD_NEXT(fdopendir)(fd);

    if (stream || errno != ENOTDIR || !is_our_folder(fd))
        return stream;
    errno = saved;
    return stream_of(fd);
}

#define READDIR(name, type)                                             \
    PRELOAD_EXPORT struct type *name(DIR *stream)                       \
    {                                                                   \
        int saved = errno;                                              \
        struct type *entry = PRELOAD_NEXT(name)(stream);                \
        if (entry || errno != ENOTDIR || !is_our_folder(dirfd(stream))) \
            return entry;                                               \
        errno = saved;                                                  \
        return (struct type *)preload_tree_read_folder(dirfd(stream));  \
    }

READDIR(readdir, dirent)
READDIR(readdir64, dirent64)

/* scandir and glob call opendir inside libc, out of our reach. */

typedef int filter(const struct dirent *entry);
typedef int order(const struct dirent **a, const struct dirent **b);

static int free_entries(struct dirent **list, size_t count)
{
    while (count)
        free(list[--count]);
    free(list);
    return (int)preload_minus_one(-ENOMEM);
}

static int scan(int fd, struct dirent ***out, filter *keep, order *compare)
{
    struct dirent **list = NULL;
    size_t count = 0;

    for (struct dirent *entry; (entry = preload_tree_read_folder(fd));) {
        if (keep && !keep(entry))
            continue;
        struct dirent **longer = reallocarray(list, count + 1, sizeof(*list));
        if (!longer)
            return free_entries(list, count);
        list = longer;
        list[count] = malloc(sizeof(*entry));
        if (!list[count])
            return free_entries(list, count);
        *list[count++] = *entry;
    }
    if (compare && count)
        qsort(list, count, sizeof(*list), (int (*)(const void *, const void *))compare);
    *out = list;
    return (int)count;
}

static int scan_ours(const char *path, struct dirent ***out, filter *keep, order *compare)
{
    int fd = (int)preload_minus_one(preload_tree_open(path, O_DIRECTORY | O_CLOEXEC));
    int count = fd < 0 ? -1 : scan(fd, out, keep, compare);

    util_close(&fd);
    return count;
}

#define SCANNERS(suffix)                                                                           \
    typedef int filter_for##suffix(const struct dirent##suffix *);                                 \
    typedef int order_for##suffix(const struct dirent##suffix **, const struct dirent##suffix **); \
    PRELOAD_EXPORT int scandir##suffix(const char *path, struct dirent##suffix ***out,             \
                                       filter_for##suffix *keep, order_for##suffix *compare)       \
    {                                                                                              \
        return PRELOAD_BY_PATH(                                                                    \
            AT_FDCWD, path, true,                                                                  \
            scan_ours(place.path, (struct dirent ***)out, (filter *)keep, (order *)compare),       \
            PRELOAD_NEXT(scandir##suffix)(place.path, out, keep, compare));                        \
    }                                                                                              \
    PRELOAD_EXPORT int scandirat##suffix(int at, const char *path, struct dirent##suffix ***out,   \
                                         filter_for##suffix *keep, order_for##suffix *compare)     \
    {                                                                                              \
        return PRELOAD_BY_PATH(                                                                    \
            at, path, true,                                                                        \
            scan_ours(place.path, (struct dirent ***)out, (filter *)keep, (order *)compare),       \
            PRELOAD_NEXT(scandirat##suffix)(at, place.path, out, keep, compare));                  \
    }

SCANNERS()
SCANNERS(64)

static void *open_folder(const char *path)
{
    return opendir(path);
}

static void close_folder(void *stream)
{
    closedir(stream);
}

#define GLOB(suffix)                                                                         \
    static struct dirent##suffix *read_next##suffix(void *stream)                            \
    {                                                                                        \
        return readdir##suffix(stream);                                                      \
    }                                                                                        \
    static int follow##suffix(const char *path, struct stat##suffix *status)                 \
    {                                                                                        \
        return preload_stat_as_program(path, status, true);                                  \
    }                                                                                        \
    static int stay##suffix(const char *path, struct stat##suffix *status)                   \
    {                                                                                        \
        return preload_stat_as_program(path, status, false);                                 \
    }                                                                                        \
    PRELOAD_EXPORT int glob##suffix(const char *pattern, int flags,                          \
                                    int (*failed)(const char *, int), glob##suffix##_t *out) \
    {                                                                                        \
        struct preload_tree_place place;                                                     \
        if (!(flags & GLOB_ALTDIRFUNC) && preload_tree_claims(&place, AT_FDCWD, pattern)) {  \
            flags |= GLOB_ALTDIRFUNC;                                                        \
            out->gl_opendir = open_folder;                                                   \
            out->gl_readdir = read_next##suffix;                                             \
            out->gl_closedir = close_folder;                                                 \
            out->gl_stat = follow##suffix;                                                   \
            out->gl_lstat = stay##suffix;                                                    \
        }                                                                                    \
        return PRELOAD_NEXT(glob##suffix)(pattern, flags, failed, out);                      \
    }

GLOB()
GLOB(64)
