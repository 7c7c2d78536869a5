/* The stat family. */
#include <fcntl.h>
#include <sys/sysmacros.h>

#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"
#include "device/preload/tree.h"

_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "the two must be one");

static int stat_ours(const char *path, void *status)
{
    return (int)preload_minus_one(preload_tree_stat(path, status));
}

int preload_stat_as_program(const char *path, void *status, bool follow)
{
    struct preload_tree_place place;

    if (preload_tree_locate(&place, AT_FDCWD, path, follow))
        return stat_ours(place.path, status);
    return PRELOAD_NEXT(fstatat)(AT_FDCWD, place.path, status, follow ? 0 : AT_SYMLINK_NOFOLLOW);
}

/* Which file of ours a descriptor stands for, given what the kernel says of it; or NULL. */
static const char *path_of(struct preload_tree_place *place, int fd, mode_t mode, nlink_t links,
                           ino_t inode)
{
    if (preload_rdma_cm_is(fd, mode, inode))
        return PRELOAD_RDMA_CM_PATH;
    return preload_tree_may_own(mode, links) && preload_tree_claims_descriptor(place, fd)
               ? place->path
               : NULL;
}

/* Corrects the kernel's answer about a descriptor. */
static int correct(int result, int fd, void *answer)
{
    struct stat *status = answer;
    struct preload_tree_place place;
    const char *path =
        result ? NULL : path_of(&place, fd, status->st_mode, status->st_nlink, status->st_ino);

    return path ? stat_ours(path, status) : result;
}

static bool is_empty(const char *path)
{
    return !path || !*path;
}

/* Before glibc 2.33 the functions were __xstat and so on, with a version as their first argument.
 */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FAMILY(type, stat, lstat, fstat, fstatat, VERSION, PASS)                                 \
    PRELOAD_EXPORT int stat(VERSION const char *path, struct type *status)                       \
    {                                                                                            \
        return PRELOAD_BY_PATH(AT_FDCWD, path, true, stat_ours(place.path, status),              \
                               PRELOAD_NEXT(stat)(PASS place.path, status));                     \
    }                                                                                            \
    PRELOAD_EXPORT int lstat(VERSION const char *path, struct type *status)                      \
    {                                                                                            \
        return PRELOAD_BY_PATH(AT_FDCWD, path, false, stat_ours(place.path, status),             \
                               PRELOAD_NEXT(lstat)(PASS place.path, status));                    \
    }                                                                                            \
    PRELOAD_EXPORT int fstat(VERSION int fd, struct type *status)                                \
    {                                                                                            \
        return correct(PRELOAD_NEXT(fstat)(PASS fd, status), fd, status);                        \
    }                                                                                            \
    PRELOAD_EXPORT int fstatat(VERSION int at, const char *path, struct type *status, int flags) \
    {                                                                                            \
        struct preload_tree_place place;                                                         \
        if (preload_tree_locate(&place, at, path, !(flags & AT_SYMLINK_NOFOLLOW)))               \
            return stat_ours(place.path, status);                                                \
        int result = PRELOAD_NEXT(fstatat)(PASS at, place.path, status, flags);                  \
        return !result && is_empty(place.path) ? correct(result, at, status) : result;           \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#define WITH_VERSION int version,
#define PASS_VERSION version,

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
FAMILY(stat, stat, lstat, fstat, fstatat, , )
FAMILY(stat64, stat64, lstat64, fstat64, fstatat64, , )
FAMILY(stat, __xstat, __lxstat, __fxstat, __fxstatat, WITH_VERSION, PASS_VERSION)
FAMILY(stat64, __xstat64, __lxstat64, __fxstat64, __fxstatat64, WITH_VERSION, PASS_VERSION)

static int statx_ours(const char *path, struct statx *out)
{
    struct stat status;

    if (stat_ours(path, &status))
        return -1;
    *out = (struct statx){
        .stx_mask = STATX_BASIC_STATS,
        .stx_blksize = (uint32_t)status.st_blksize,
        .stx_nlink = (uint32_t)status.st_nlink,
        .stx_mode = (uint16_t)status.st_mode,
        .stx_ino = status.st_ino,
        .stx_size = (uint64_t)status.st_size,
        .stx_rdev_major = major(status.st_rdev),
        .stx_rdev_minor = minor(status.st_rdev),
    };
    return 0;
}

PRELOAD_EXPORT int statx(int at, const char *path, int flags, unsigned mask, struct statx *out)
{
    struct preload_tree_place place;

    if (preload_tree_locate(&place, at, path, !(flags & AT_SYMLINK_NOFOLLOW)))
        return statx_ours(place.path, out);
    int result = PRELOAD_NEXT(statx)(at, place.path, flags, mask, out);
    if (result || !is_empty(place.path))
        return result;
    path = path_of(&place, at, out->stx_mode, out->stx_nlink, out->stx_ino);
    return path ? statx_ours(path, out) : 0;
}
