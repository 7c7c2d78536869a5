/* Cutting a file, or a hole into it, takes its pages from every mapping. */
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/host/mappings.h"
#include "common/unmapping/internal.h"
#include "common/util/sys.h"

struct cut {
    struct unmapping *loss;
    uint64_t device, inode;
    bool layered;        /* the list of mappings may give the file another device or inode */
    bool is_segment;     /* of System V */
    uint64_t start, end; /* offsets of whole pages */
};

/* A segment shows its id for an inode, which a memfd on the same device may have too. */
static bool is_segment(const struct host_mapping *mapping)
{
    char name[32];

    return host_mapping_name(mapping, name, sizeof(name)) &&
           !strncmp(name, "/SYSV", strlen("/SYSV"));
}

static bool maps_file(const struct host_mapping *mapping, const struct cut *cut)
{
    char name[1024];
    struct stat file;

    if (mapping->inode == cut->inode && mapping->device == cut->device)
        return is_segment(mapping) == cut->is_segment;
    if (!cut->layered)
        return false;
    if (!host_mapping_name(mapping, name, sizeof(name)) || stat(name, &file))
        return mapping->inode == cut->inode;
    return file.st_ino == cut->inode && file.st_dev == cut->device;
}

static bool take_if_cut(const struct host_mapping *mapping, void *context)
{
    const struct cut *cut = context;
    uint64_t start = UTIL_MAX(cut->start, mapping->offset);
    uint64_t end = UTIL_MIN(cut->end, mapping->offset + (mapping->end - mapping->start));
    uintptr_t address = mapping->start + (start - mapping->offset);

    if (mapping->device && start < end && cut->loss->matters(address, end - start) &&
        maps_file(mapping, cut))
        unmapping_take(cut->loss, address, end - start);
    return true;
}

void unmapping_cut(struct unmapping *loss, int fd, off_t start, uint64_t end)
{
    size_t page = (size_t)getpagesize();
    struct stat file;
    struct statfs system;
    UTIL_KEEP_ERRNO;

    if (start >= 0 && !fstat(fd, &file) && start < file.st_size && !fstatfs(fd, &system)) {
        struct cut cut = {
            .loss = loss,
            .device = file.st_dev,
            .inode = file.st_ino,
            .layered = system.f_type == OVERLAYFS_SUPER_MAGIC || system.f_type == BTRFS_SUPER_MAGIC,
            .start = util_align((size_t)start, page),
            .end = end - end % page,
        };
        host_visit_mappings(0, take_if_cut, &cut);
    }
}

/* With O_PATH, since closing any other descriptor of a file drops the program's locks on it. */
void unmapping_truncate(struct unmapping *loss, int directory, const char *path, off_t size)
{
    int fd = (int)util_syscall(SYS_openat, directory, (long)path, O_PATH | O_CLOEXEC, 0, 0);

    if (fd >= 0)
        unmapping_cut(loss, fd, size, UINT64_MAX);
    util_close(&fd);
}

void unmapping_fallocate(struct unmapping *loss, int fd, int mode, off_t start, off_t length)
{
    if (length > 0 && mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
        unmapping_cut(loss, fd, start, (uint64_t)start + (uint64_t)length);
    else if (length > 0 && mode & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE))
        unmapping_cut(loss, fd, start, UINT64_MAX);
}

void unmapping_open(struct unmapping *loss, int directory, const char *path, int flags)
{
    if (flags & O_TRUNC && !(flags & O_PATH))
        unmapping_truncate(loss, directory, path, 0);
}

struct removal {
    struct unmapping *loss;
    uintptr_t start, end;
};

/* The kernel stops at the first private mapping. */
static bool cut_what_is_mapped(const struct host_mapping *mapping, void *context)
{
    const struct removal *removal = context;

    if (!mapping->shared || mapping->start >= removal->end)
        return false;
    struct cut cut = {
        .loss = removal->loss,
        .device = mapping->device,
        .inode = mapping->inode,
        .is_segment = is_segment(mapping),
        .start = mapping->offset + (UTIL_MAX(removal->start, mapping->start) - mapping->start),
        .end = mapping->offset + (UTIL_MIN(removal->end, mapping->end) - mapping->start),
    };
    host_visit_mappings(0, take_if_cut, &cut);
    return true;
}

void unmapping_remove(struct unmapping *loss, uintptr_t address, size_t length)
{
    struct removal removal = {loss, address, util_align(address + length, (size_t)getpagesize())};

    if (!host_visit_mappings(address, cut_what_is_mapped, &removal))
        unmapping_take(loss, address, length);
}

void unmapping_cutting_syscall(struct unmapping *loss, long number, const long word[6])
{
    if (number == SYS_truncate)
        unmapping_truncate(loss, AT_FDCWD, (const char *)word[0], word[1]);
    else if (number == SYS_ftruncate)
        unmapping_cut(loss, (int)word[0], word[1], UINT64_MAX);
    else if (number == SYS_fallocate)
        unmapping_fallocate(loss, (int)word[0], (int)word[1], word[2], word[3]);
    else if (number == SYS_openat)
        unmapping_open(loss, (int)word[0], (const char *)word[1], (int)word[2]);
    else if (number == SYS_openat2 && word[2]) /* struct open_how starts with the flags */
        unmapping_open(loss, (int)word[0], (const char *)word[1], (int)*(uint64_t *)word[2]);
#ifdef SYS_open
    else if (number == SYS_open || number == SYS_creat)
        unmapping_open(loss, AT_FDCWD, (const char *)word[0],
                       number == SYS_creat ? O_TRUNC : (int)word[1]);
#endif
}
