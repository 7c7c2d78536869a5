/* The calls that cut a file, or a hole into it. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/preload/tree.h"
#include "device/preload/watch.h"

void preload_before_fopen(struct unmapping *loss, const char *path, const char *mode)
{
    if (mode[0] == 'w')
        unmapping_truncate(loss, AT_FDCWD, path, 0);
}

static void before_freopen(struct unmapping *loss, const char *path, const char *mode, FILE *stream)
{
    if (path)
        preload_before_fopen(loss, path, mode);
    else if (mode[0] == 'w')
        unmapping_cut(loss, fileno(stream), 0, UINT64_MAX);
}

static void before_shm_open(struct unmapping *loss, const char *name, int flags)
{
    char path[sizeof("/dev/shm/") + NAME_MAX + 1];

    snprintf(path, sizeof(path), "/dev/shm/%s", name + strspn(name, "/"));
    unmapping_open(loss, AT_FDCWD, path, flags);
}

PRELOAD_EXPORT int shm_open(const char *name, int flags, mode_t mode)
{
    return PRELOAD_WATCHED(before_shm_open(&loss, name, flags),
                           PRELOAD_NEXT(shm_open)(name, flags, mode), -1);
}

/* Each comes twice: the two names differ only where off_t has 32 bits. */
#define CUTTERS(suffix)                                                                       \
    PRELOAD_EXPORT int truncate##suffix(const char *path, off_t size)                         \
    {                                                                                         \
        return PRELOAD_WATCHED(unmapping_truncate(&loss, AT_FDCWD, path, size),               \
                               PRELOAD_NEXT(truncate##suffix)(path, size), -1);               \
    }                                                                                         \
    PRELOAD_EXPORT int ftruncate##suffix(int fd, off_t size)                                  \
    {                                                                                         \
        return PRELOAD_WATCHED(unmapping_cut(&loss, fd, size, UINT64_MAX),                    \
                               PRELOAD_NEXT(ftruncate##suffix)(fd, size), -1);                \
    }                                                                                         \
    PRELOAD_EXPORT int fallocate##suffix(int fd, int mode, off_t start, off_t length)         \
    {                                                                                         \
        return PRELOAD_WATCHED(unmapping_fallocate(&loss, fd, mode, start, length),           \
                               PRELOAD_NEXT(fallocate##suffix)(fd, mode, start, length), -1); \
    }                                                                                         \
    PRELOAD_EXPORT int creat##suffix(const char *path, mode_t mode)                           \
    {                                                                                         \
        return PRELOAD_WATCHED(unmapping_truncate(&loss, AT_FDCWD, path, 0),                  \
                               PRELOAD_NEXT(creat##suffix)(path, mode), -1);                  \
    }                                                                                         \
    PRELOAD_EXPORT FILE *freopen##suffix(const char *path, const char *mode, FILE *stream)    \
    {                                                                                         \
        struct preload_tree_place place;                                                      \
        if (preload_tree_claims(&place, AT_FDCWD, path))                                      \
            return preload_tree_reopen(place.path, mode, stream);                             \
        path = place.path;                                                                    \
        return PRELOAD_WATCHED(before_freopen(&loss, path, mode, stream),                     \
                               PRELOAD_NEXT(freopen##suffix)(path, mode, stream), NULL);      \
    }

CUTTERS()
CUTTERS(64)
