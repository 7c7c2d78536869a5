/* libc's ways to open a file or ask about a path. */
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

#include "common/util/sys.h"
#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"
#include "device/preload/tree.h"
#include "device/preload/watch.h"

/* What programs that are built with _FORTIFY_SOURCE call. */
int __open_2(const char *path, int flags);
int __open64_2(const char *path, int flags);
int __openat_2(int directory, const char *path, int flags);
int __openat64_2(int directory, const char *path, int flags);
char *__realpath_chk(const char *path, char *out, size_t size);
ssize_t __readlink_chk(const char *path, char *out, size_t size, size_t room);
ssize_t __readlinkat_chk(int at, const char *path, char *out, size_t size, size_t room);

static int open_ours(const char *path, int flags)
{
    if (strcmp(path, PRELOAD_RDMA_CM_PATH) != 0 || flags & (O_PATH | O_DIRECTORY))
        return (int)preload_minus_one(preload_tree_open(path, flags));
    return (int)preload_minus_one(preload_start() ?: preload_rdma_cm_open(flags));
}

/* The argument after `flags`, which is there only if the call may create a file. */
#define MODE_ARGUMENT(flags)                                                \
    ({                                                                      \
        va_list rest;                                                       \
        va_start(rest, flags);                                              \
        bool creates = (flags)&O_CREAT || ((flags)&O_TMPFILE) == O_TMPFILE; \
        mode_t mode = creates ? va_arg(rest, mode_t) : 0;                   \
        va_end(rest);                                                       \
        mode;                                                               \
    })

/* The arguments are for libc. O_TRUNC takes the file's pages from regions. */
#define OPEN(function, directory, ...)                                                    \
    PRELOAD_BY_PATH(directory, path, !(flags & O_NOFOLLOW), open_ours(place.path, flags), \
                    PRELOAD_WATCHED(unmapping_open(&loss, directory, place.path, flags),  \
                                    PRELOAD_NEXT(function)(__VA_ARGS__), -1))

/* Each comes twice: the two names differ only where off_t has 32 bits. */
#define OPENERS(suffix)                                                                       \
    PRELOAD_EXPORT int open##suffix(const char *path, int flags, ...)                         \
    {                                                                                         \
        return OPEN(open##suffix, AT_FDCWD, place.path, flags, MODE_ARGUMENT(flags));         \
    }                                                                                         \
    PRELOAD_EXPORT int openat##suffix(int at, const char *path, int flags, ...)               \
    {                                                                                         \
        return OPEN(openat##suffix, at, at, place.path, flags, MODE_ARGUMENT(flags));         \
    }                                                                                         \
    PRELOAD_EXPORT int __open##suffix##_2(const char *path, int flags)                        \
    {                                                                                         \
        return OPEN(__open##suffix##_2, AT_FDCWD, place.path, flags);                         \
    }                                                                                         \
    PRELOAD_EXPORT int __openat##suffix##_2(int at, const char *path, int flags)              \
    {                                                                                         \
        return OPEN(__openat##suffix##_2, at, at, place.path, flags);                         \
    }                                                                                         \
    PRELOAD_EXPORT FILE *fopen##suffix(const char *path, const char *mode)                    \
    {                                                                                         \
        return PRELOAD_BY_PATH(AT_FDCWD, path, true, open_stream(place.path, mode),           \
                               PRELOAD_WATCHED(preload_before_fopen(&loss, place.path, mode), \
                                               PRELOAD_NEXT(fopen##suffix)(place.path, mode), \
                                               NULL));                                        \
    }

static FILE *open_stream(const char *path, const char *mode)
{
    int access = mode[0] == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;
    int fd = preload_tree_open(path, access | (strchr(mode, 'e') ? O_CLOEXEC : 0));

    if (preload_minus_one(fd) < 0)
        return NULL;
    FILE *stream = fdopen(fd, mode);
    if (!stream)
        util_close(&fd);
    return stream;
}

FILE *preload_tree_reopen(const char *path, const char *mode, FILE *stream)
{
    char link[32] = "";
    int access = mode[0] == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;
    int fd = preload_tree_open(path, access | O_CLOEXEC);

    if (fd >= 0)
        snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    /* The empty name fails, and closes the stream as any failure must. */
    stream = PRELOAD_NEXT(freopen)(link, mode, stream);
    preload_minus_one(fd);
    util_close(&fd);
    return stream;
}

OPENERS()
OPENERS(64)

#define ACCESS(name)                                                                          \
    PRELOAD_EXPORT int name(const char *path, int mode)                                       \
    {                                                                                         \
        return PRELOAD_BY_PATH(AT_FDCWD, path, true,                                          \
                               (int)preload_minus_one(preload_tree_access(place.path, mode)), \
                               PRELOAD_NEXT(name)(place.path, mode));                         \
    }

ACCESS(access)
ACCESS(eaccess)
ACCESS(euidaccess)

PRELOAD_EXPORT int faccessat(int at, const char *path, int mode, int flags)
{
    return PRELOAD_BY_PATH(at, path, !(flags & AT_SYMLINK_NOFOLLOW),
                           (int)preload_minus_one(preload_tree_access(place.path, mode)),
                           PRELOAD_NEXT(faccessat)(at, place.path, mode, flags));
}

static char *resolve(const char *path, char *out)
{
    if (preload_errno(preload_tree_access(path, F_OK)))
        return NULL;
    return out ? memcpy(out, path, strlen(path) + 1) : strdup(path);
}

PRELOAD_EXPORT char *realpath(const char *path, char *out)
{
    return PRELOAD_BY_PATH(AT_FDCWD, path, true, resolve(place.path, out),
                           PRELOAD_NEXT(realpath)(place.path, out));
}

PRELOAD_EXPORT char *__realpath_chk(const char *path, char *out, size_t size)
{
    struct preload_tree_place place;

    if (preload_tree_claims(&place, AT_FDCWD, path) && size >= PATH_MAX)
        return resolve(place.path, out);
    return PRELOAD_NEXT(__realpath_chk)(place.path, out, size);
}

PRELOAD_EXPORT char *canonicalize_file_name(const char *path)
{
    return realpath(path, NULL);
}

/* The answer about a file that is there, or the reason that it is not. */
static ssize_t answer(const char *path, long result)
{
    return preload_minus_one(preload_tree_access(path, F_OK) ?: result);
}

PRELOAD_EXPORT ssize_t readlink(const char *path, char *out, size_t size)
{
    return PRELOAD_BY_PATH(AT_FDCWD, path, false,
                           preload_minus_one(preload_tree_read_link(place.path, out, size)),
                           PRELOAD_NEXT(readlink)(place.path, out, size));
}

/* With an empty path it reads the link that `at` was opened on. */
PRELOAD_EXPORT ssize_t readlinkat(int at, const char *path, char *out, size_t size)
{
    struct preload_tree_place place;

    if (preload_tree_locate(&place, at, path, false) ||
        (place.path && !*place.path && preload_tree_claims_descriptor(&place, at)))
        return preload_minus_one(preload_tree_read_link(place.path, out, size));
    return PRELOAD_NEXT(readlinkat)(at, place.path, out, size);
}

PRELOAD_EXPORT ssize_t __readlink_chk(const char *path, char *out, size_t size, size_t room)
{
    struct preload_tree_place place;

    if (preload_tree_locate(&place, AT_FDCWD, path, false) && size <= room)
        return readlink(path, out, size);
    return PRELOAD_NEXT(__readlink_chk)(place.path, out, size, room);
}

PRELOAD_EXPORT ssize_t __readlinkat_chk(int at, const char *path, char *out, size_t size,
                                        size_t room)
{
    struct preload_tree_place place;

    if (preload_tree_locate(&place, at, path, false) && size <= room)
        return readlinkat(at, path, out, size);
    return PRELOAD_NEXT(__readlinkat_chk)(at, place.path, out, size, room);
}

/* `ls -l` asks for security labels and ACLs. */
#define ATTRIBUTES(prefix)                                                                     \
    PRELOAD_EXPORT ssize_t prefix##getxattr(const char *path, const char *name, void *value,   \
                                            size_t size)                                       \
    {                                                                                          \
        return PRELOAD_BY_PATH(AT_FDCWD, path, true, answer(place.path, -ENODATA),             \
                               PRELOAD_NEXT(prefix##getxattr)(place.path, name, value, size)); \
    }                                                                                          \
    PRELOAD_EXPORT ssize_t prefix##listxattr(const char *path, char *list, size_t size)        \
    {                                                                                          \
        return PRELOAD_BY_PATH(AT_FDCWD, path, true, answer(place.path, 0),                    \
                               PRELOAD_NEXT(prefix##listxattr)(place.path, list, size));       \
    }

ATTRIBUTES()
ATTRIBUTES(l)
