/*
 * The system calls by which a program gives pages back or replaces them. Regions hear of it first,
 * and the call itself runs with no lock held, since UCX and libfabric have hooks inside it.
 */
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "common/host/mappings.h"
#include "common/util/sys.h"
#include "device/preload/preload.h"
#include "device/verbs/pages.h"

/* Newer than some of the headers that we build with. */
enum {
    ADVICE_DONTNEED_LOCKED = 24,
    ADVICE_GUARD_INSTALL = 102,
    REMAP_DONTUNMAP = 4,
};

static uintptr_t round_up(uintptr_t value)
{
    return util_align(value, (size_t)getpagesize());
}

/* The kernel refuses an address within a page, and nothing is lost then. */
static bool meets_a_region(uintptr_t address, size_t length)
{
    return verbs_pages_count && address == round_up(address) && address + length > address &&
           verbs_pages_in_use(address, length);
}

static void before_munmap(uintptr_t address, size_t length)
{
    if (meets_a_region(address, length))
        verbs_pages_lose(address, length);
}

static void before_mmap(uintptr_t address, size_t length, int flags)
{
    if (flags & MAP_FIXED && !(flags & MAP_FIXED_NOREPLACE))
        before_munmap(address, length);
}

PRELOAD_EXPORT int munmap(void *address, size_t length)
{
    before_munmap((uintptr_t)address, length);
    return PRELOAD_NEXT(munmap)(address, length);
}

PRELOAD_EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd,
                          off_t offset)
{
    before_mmap((uintptr_t)address, length, flags);
    return PRELOAD_NEXT(mmap)(address, length, protection, flags, fd, offset);
}

PRELOAD_EXPORT void *mmap64(void *address, size_t length, int protection, int flags, int fd,
                            off64_t offset)
{
    before_mmap((uintptr_t)address, length, flags);
    return PRELOAD_NEXT(mmap64)(address, length, protection, flags, fd, offset);
}

PRELOAD_EXPORT int remap_file_pages(void *address, size_t length, int protection, size_t page,
                                    int flags)
{
    before_munmap((uintptr_t)address, length);
    return PRELOAD_NEXT(remap_file_pages)(address, length, protection, page, flags);
}

/* mremap */

/* Whether the kernel will choose between growing a mapping in place and moving a region's pages. */
static bool may_stay(uintptr_t address, size_t length, size_t new_length, int flags)
{
    return flags == MREMAP_MAYMOVE && round_up(new_length) > round_up(length) &&
           meets_a_region(address, length);
}

static void before_mremap(uintptr_t address, size_t length, size_t new_length, int flags,
                          uintptr_t target)
{
    size_t old = round_up(length), kept = round_up(new_length);

    if (!new_length)
        return;
    if (flags & MREMAP_MAYMOVE && flags & MREMAP_FIXED)
        before_munmap(target, new_length);
    if (flags & MREMAP_MAYMOVE && (flags & (MREMAP_FIXED | REMAP_DONTUNMAP) || kept > old))
        before_munmap(address, length);
    else if (kept < old)
        before_munmap(address + kept, old - kept);
}

PRELOAD_EXPORT void *mremap(void *address, size_t length, size_t new_length, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);
    void *target = flags & (MREMAP_FIXED | REMAP_DONTUNMAP) ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (may_stay((uintptr_t)address, length, new_length, flags)) {
        int saved = errno;

        if (PRELOAD_NEXT(mremap)(address, length, new_length, 0) != MAP_FAILED)
            return address;
        errno = saved;
    }
    before_mremap((uintptr_t)address, length, new_length, flags, (uintptr_t)target);
    return PRELOAD_NEXT(mremap)(address, length, new_length, flags, target);
}

/* madvise */

struct span {
    uintptr_t start, end;
};

static bool lose_if_private(const struct host_mapping *mapping, void *context)
{
    const struct span *span = context;
    uintptr_t start = UTIL_MAX(span->start, mapping->start);

    if (start < span->end && !mapping->shared)
        verbs_pages_lose(start, UTIL_MIN(span->end, mapping->end) - start);
    return mapping->end < span->end;
}

/* A shared mapping gets the same pages back. */
static void before_discarding(uintptr_t address, size_t length, int advice)
{
    /* Only private anonymous memory takes MADV_FREE, which spares that usual case the list. */
    long refusal = util_syscall(SYS_madvise, (long)address, (long)length, MADV_FREE, 0, 0);

    /* Locked memory refuses to be discarded. This msync only asks whether any is locked. */
    if (refusal && advice == MADV_DONTNEED &&
        util_syscall(SYS_msync, (long)address, (long)length, MS_INVALIDATE, 0, 0) == -EBUSY)
        return;
    if (!refusal ||
        !host_visit_mappings(address, lose_if_private, &(struct span){address, address + length}))
        verbs_pages_lose(address, length);
}

/* Returns false if the advice is not to be passed on. */
static bool before_madvise(uintptr_t address, size_t length, int advice)
{
    switch (advice) {
    case MADV_FREE:
        /* The kernel would take the pages at a time of its own choice, but never pinned ones. */
        return !meets_a_region(address, length);
    case MADV_DONTNEED:
    case ADVICE_DONTNEED_LOCKED:
        if (meets_a_region(address, length))
            before_discarding(address, length, advice);
        return true;
    case MADV_REMOVE:
    case ADVICE_GUARD_INSTALL:
        before_munmap(address, length);
        return true;
    default:
        return true;
    }
}

PRELOAD_EXPORT int madvise(void *address, size_t length, int advice)
{
    if (!before_madvise((uintptr_t)address, length, advice))
        return 0;
    return PRELOAD_NEXT(madvise)(address, length, advice);
}

/* System V segments */

struct segment {
    uintptr_t address;
    uint64_t inode;
    bool found;
};

/* mprotect and munmap may have cut the segment into pieces, which keep their offsets. */
static bool lose_if_part(const struct host_mapping *mapping, void *context)
{
    struct segment *segment = context;

    if (!mapping->shared || mapping->start - mapping->offset != segment->address ||
        (segment->found && mapping->inode != segment->inode))
        return true;
    segment->found = true;
    segment->inode = mapping->inode;
    verbs_pages_lose(mapping->start, mapping->end - mapping->start);
    return true;
}

static void before_shmdt(uintptr_t address)
{
    if (meets_a_region(address, UINTPTR_MAX - address))
        host_visit_mappings(address, lose_if_part, &(struct segment){.address = address});
}

static void before_shmat(int id, uintptr_t address, int flags)
{
    struct shmid_ds status = {0};

    if (verbs_pages_count && address && flags & SHM_REMAP &&
        !util_syscall(SYS_shmctl, id, IPC_STAT, (long)&status, 0, 0))
        before_munmap(flags & SHM_RND ? address - address % SHMLBA : address, status.shm_segsz);
}

PRELOAD_EXPORT int shmdt(const void *address)
{
    before_shmdt((uintptr_t)address);
    return PRELOAD_NEXT(shmdt)(address);
}

PRELOAD_EXPORT void *shmat(int id, const void *address, int flags)
{
    before_shmat(id, (uintptr_t)address, flags);
    return PRELOAD_NEXT(shmat)(id, address, flags);
}

/* The break */

static uintptr_t current_break(void)
{
    return (uintptr_t)util_syscall(SYS_brk, 0, 0, 0, 0, 0);
}

/* An address of 0 only asks where the break is. */
static void before_brk(uintptr_t wanted)
{
    uintptr_t start = round_up(wanted), end = round_up(current_break());

    if (wanted && start < end)
        before_munmap(start, end - start);
}

PRELOAD_EXPORT int brk(void *address)
{
    if (verbs_pages_count)
        before_brk((uintptr_t)address);
    return PRELOAD_NEXT(brk)(address);
}

PRELOAD_EXPORT void *sbrk(intptr_t change)
{
    if (change < 0 && verbs_pages_count)
        before_brk(current_break() + (uintptr_t)change);
    return PRELOAD_NEXT(sbrk)(change);
}

/* The same calls by number */

bool preload_before_syscall(long number, long a, long b, long c, long d, long e, long *result)
{
    uintptr_t address = (uintptr_t)a;
    size_t length = (size_t)b;

    *result = 0;
    if (number == SYS_munmap || number == SYS_remap_file_pages) {
        before_munmap(address, length);
    } else if (number == SYS_mmap) {
        before_mmap(address, length, (int)d);
    } else if (number == SYS_madvise) {
        return before_madvise(address, length, (int)c);
    } else if (number == SYS_mremap) {
        if (may_stay(address, length, (size_t)c, (int)d) &&
            (*result = util_syscall(SYS_mremap, a, b, c, 0, 0)) == a)
            return false;
        before_mremap(address, length, (size_t)c, (int)d, (uintptr_t)e);
    } else if (number == SYS_shmdt) {
        before_shmdt(address);
    } else if (number == SYS_shmat) {
        before_shmat((int)a, (uintptr_t)b, (int)c);
    } else if (number == SYS_brk) {
        before_brk(address);
    }
    return true;
}
