/* Cutting a file, or a hole into it, takes its pages from every mapping. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/host/mappings.h"
#include "device/preload/preload.h"
#include "device/verbs/pages.h"

struct cut {
    struct stat file;
    uint64_t start, end; /* offsets of whole pages */
};

static bool lose_if_cut(const struct host_mapping *mapping, void *context)
{
    const struct cut *cut = context;
    uint64_t start = UTIL_MAX(cut->start, mapping->offset);
    uint64_t end = UTIL_MIN(cut->end, mapping->offset + (mapping->end - mapping->start));

    if (mapping->inode == cut->file.st_ino && mapping->device == cut->file.st_dev && start < end)
        verbs_pages_lose(mapping->start + (start - mapping->offset), end - start);
    return true;
}

/* Of the file at `path`, or else of `fd`. A page that is cut only in part stays. */
static void before_cut(int fd, const char *path, off_t start, uint64_t end)
{
    size_t page = (size_t)getpagesize();
    int saved = errno;

    if (!verbs_pages_count || start < 0)
        return;
    struct cut cut = {.start = util_align((size_t)start, page), .end = end - end % page};
    if (!(path ? stat(path, &cut.file) : fstat(fd, &cut.file)) && start < cut.file.st_size)
        host_visit_mappings(0, lose_if_cut, &cut);
    errno = saved;
}

static void before_fallocate(int fd, int mode, off_t start, off_t length)
{
    if (length > 0 && mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
        before_cut(fd, NULL, start, (uint64_t)start + (uint64_t)length);
    else if (length > 0 && mode & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE))
        before_cut(fd, NULL, start, UINT64_MAX);
}

/* Each comes twice: the two names differ only where off_t has 32 bits. */
#define CUTTERS(suffix)                                                               \
    PRELOAD_EXPORT int truncate##suffix(const char *path, off_t size)                 \
    {                                                                                 \
        before_cut(-1, path, size, UINT64_MAX);                                       \
        return PRELOAD_NEXT(truncate##suffix)(path, size);                            \
    }                                                                                 \
    PRELOAD_EXPORT int ftruncate##suffix(int fd, off_t size)                          \
    {                                                                                 \
        before_cut(fd, NULL, size, UINT64_MAX);                                       \
        return PRELOAD_NEXT(ftruncate##suffix)(fd, size);                             \
    }                                                                                 \
    PRELOAD_EXPORT int fallocate##suffix(int fd, int mode, off_t start, off_t length) \
    {                                                                                 \
        before_fallocate(fd, mode, start, length);                                    \
        return PRELOAD_NEXT(fallocate##suffix)(fd, mode, start, length);              \
    }

CUTTERS()
CUTTERS(64)
