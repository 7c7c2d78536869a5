/* The system calls by which a program gives pages back or replaces them. */
#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include "common/host/mappings.h"
#include "common/util/sys.h"
#include "device/preload/watch.h"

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
static bool is_range(uintptr_t address, size_t length)
{
    return address == round_up(address) && address + length > address;
}

static bool meets_a_region(uintptr_t address, size_t length)
{
    return verbs_page_map.count && is_range(address, length) && verbs_pages_in_use(address, length);
}

static void before_munmap(struct verbs_loss *loss, uintptr_t address, size_t length)
{
    if (is_range(address, length))
        verbs_pages_suspend(loss, address, length);
}

static void before_mmap(struct verbs_loss *loss, uintptr_t address, size_t length, int flags)
{
    if (flags & MAP_FIXED && !(flags & MAP_FIXED_NOREPLACE))
        before_munmap(loss, address, length);
}

PRELOAD_EXPORT int munmap(void *address, size_t length)
{
    return PRELOAD_WATCHED(before_munmap(&loss, (uintptr_t)address, length),
                           PRELOAD_NEXT(munmap)(address, length), -1);
}

PRELOAD_EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd,
                          off_t offset)
{
    return PRELOAD_WATCHED(before_mmap(&loss, (uintptr_t)address, length, flags),
                           PRELOAD_NEXT(mmap)(address, length, protection, flags, fd, offset),
                           MAP_FAILED);
}

PRELOAD_EXPORT void *mmap64(void *address, size_t length, int protection, int flags, int fd,
                            off64_t offset)
{
    return PRELOAD_WATCHED(before_mmap(&loss, (uintptr_t)address, length, flags),
                           PRELOAD_NEXT(mmap64)(address, length, protection, flags, fd, offset),
                           MAP_FAILED);
}

PRELOAD_EXPORT int remap_file_pages(void *address, size_t length, int protection, size_t page,
                                    int flags)
{
    return PRELOAD_WATCHED(before_munmap(&loss, (uintptr_t)address, length),
                           PRELOAD_NEXT(remap_file_pages)(address, length, protection, page, flags),
                           -1);
}

/* mremap */

/* Whether the kernel will choose between growing a mapping in place and moving a region's pages. */
static bool may_stay(uintptr_t address, size_t length, size_t new_length, int flags)
{
    return flags == MREMAP_MAYMOVE && round_up(new_length) > round_up(length) &&
           meets_a_region(address, length);
}

static void before_mremap(struct verbs_loss *loss, uintptr_t address, size_t length,
                          size_t new_length, int flags, uintptr_t target)
{
    size_t old = round_up(length), kept = round_up(new_length);

    if (!new_length)
        return;
    if (flags & MREMAP_MAYMOVE && flags & MREMAP_FIXED)
        before_munmap(loss, target, new_length);
    if (flags & MREMAP_MAYMOVE && (flags & (MREMAP_FIXED | REMAP_DONTUNMAP) || kept > old))
        before_munmap(loss, address, length);
    else if (kept < old)
        before_munmap(loss, address + kept, old - kept);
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
    return PRELOAD_WATCHED(
        before_mremap(&loss, (uintptr_t)address, length, new_length, flags, (uintptr_t)target),
        PRELOAD_NEXT(mremap)(address, length, new_length, flags, target), MAP_FAILED);
}

/* madvise */

struct discard {
    struct verbs_loss *loss;
    uintptr_t start, end;
    int advice;
};

/* Locked memory refuses to be discarded. This msync only asks whether any is locked. */
static bool is_locked(uintptr_t address, size_t length)
{
    return util_syscall(SYS_msync, (long)address, (long)length, MS_INVALIDATE, 0, 0) == -EBUSY;
}

/* A shared mapping gets the same pages back. The kernel stops at one that refuses. */
static bool suspend_if_private(const struct host_mapping *mapping, void *context)
{
    const struct discard *discard = context;
    uintptr_t start = UTIL_MAX(discard->start, mapping->start);
    uintptr_t end = UTIL_MIN(discard->end, mapping->end);

    if (start >= end || (discard->advice == MADV_DONTNEED && is_locked(start, end - start)))
        return false;
    if (!mapping->shared)
        verbs_pages_suspend(discard->loss, start, end - start);
    return end < discard->end;
}

static bool find_end(const struct host_mapping *mapping, void *end)
{
    *(uintptr_t *)end = mapping->end;
    return false;
}

/* The kernel takes one mapping after another, so a call that fails may have done part of its work.
 */
static void note_several_mappings(struct verbs_loss *loss, uintptr_t address, size_t length)
{
    uintptr_t end = 0;

    if (loss->slots) {
        host_visit_mappings(address, find_end, &end);
        loss->in_steps |= end < address + length;
    }
}

static void before_advice(struct verbs_loss *loss, uintptr_t address, size_t length, int advice)
{
    struct discard discard = {loss, address, address + length, advice};

    if (!is_range(address, length))
        return;
    switch (advice) {
    case MADV_FREE:
    case MADV_DONTNEED:
    case ADVICE_DONTNEED_LOCKED:
        if (meets_a_region(address, length) &&
            !host_visit_mappings(address, suspend_if_private, &discard))
            verbs_pages_suspend(loss, address, length);
        break;
    case MADV_REMOVE:
        preload_before_removing(loss, address, length);
        break;
    case ADVICE_GUARD_INSTALL:
        verbs_pages_suspend(loss, address, length);
        break;
    default:
        return;
    }
    note_several_mappings(loss, address, length);
}

/* Only private anonymous memory takes MADV_FREE, which spares that usual case the list. */
static void before_madvise(struct verbs_loss *loss, uintptr_t address, size_t length, int advice)
{
    if (advice == MADV_DONTNEED && meets_a_region(address, length) &&
        !util_syscall(SYS_madvise, (long)address, (long)length, MADV_FREE, 0, 0))
        verbs_pages_lose(address, length);
    else
        before_advice(loss, address, length, advice);
}

/* The kernel would take the pages at a time of its own choice, but never pinned ones. */
static bool is_withheld(uintptr_t address, size_t length, int advice)
{
    return advice == MADV_FREE && meets_a_region(address, length);
}

PRELOAD_EXPORT int madvise(void *address, size_t length, int advice)
{
    if (is_withheld((uintptr_t)address, length, advice))
        return 0;
    return PRELOAD_WATCHED(before_madvise(&loss, (uintptr_t)address, length, advice),
                           PRELOAD_NEXT(madvise)(address, length, advice), -1);
}

/* For another process, the kernel refuses all advice that discards. */
static void before_process_madvise(struct verbs_loss *loss, const struct iovec *ranges,
                                   size_t count, int advice)
{
    for (size_t i = 0; ranges && count <= IOV_MAX && i < count; i++)
        before_advice(loss, (uintptr_t)ranges[i].iov_base, ranges[i].iov_len, advice);
}

PRELOAD_EXPORT ssize_t process_madvise(int pidfd, const struct iovec *ranges, size_t count,
                                       int advice, unsigned flags)
{
    return PRELOAD_WATCHED(before_process_madvise(&loss, ranges, count, advice),
                           PRELOAD_NEXT(process_madvise)(pidfd, ranges, count, advice, flags), -1);
}

/* System V segments */

struct segment {
    struct verbs_loss *loss;
    uintptr_t address;
    uint64_t inode;
    bool found;
};

/* mprotect and munmap may have cut the segment into pieces, which keep their offsets. */
static bool suspend_if_part(const struct host_mapping *mapping, void *context)
{
    struct segment *segment = context;

    if (!mapping->shared || mapping->start - mapping->offset != segment->address ||
        (segment->found && mapping->inode != segment->inode))
        return true;
    segment->found = true;
    segment->inode = mapping->inode;
    verbs_pages_suspend(segment->loss, mapping->start, mapping->end - mapping->start);
    return true;
}

static void before_shmdt(struct verbs_loss *loss, uintptr_t address)
{
    if (meets_a_region(address, UINTPTR_MAX - address))
        host_visit_mappings(address, suspend_if_part,
                            &(struct segment){.loss = loss, .address = address});
}

static void before_shmat(struct verbs_loss *loss, int id, uintptr_t address, int flags)
{
    struct shmid_ds status = {0};

    if (address && flags & SHM_REMAP &&
        !util_syscall(SYS_shmctl, id, IPC_STAT, (long)&status, 0, 0))
        before_munmap(loss, flags & SHM_RND ? address - address % SHMLBA : address,
                      status.shm_segsz);
}

PRELOAD_EXPORT int shmdt(const void *address)
{
    return PRELOAD_WATCHED(before_shmdt(&loss, (uintptr_t)address), PRELOAD_NEXT(shmdt)(address),
                           -1);
}

PRELOAD_EXPORT void *shmat(int id, const void *address, int flags)
{
    return PRELOAD_WATCHED(before_shmat(&loss, id, (uintptr_t)address, flags),
                           PRELOAD_NEXT(shmat)(id, address, flags), (void *)-1);
}

/* The break */

static uintptr_t current_break(void)
{
    return (uintptr_t)util_syscall(SYS_brk, 0, 0, 0, 0, 0);
}

/* An address of 0 only asks where the break is. */
static void before_brk(struct verbs_loss *loss, uintptr_t wanted)
{
    uintptr_t start = round_up(wanted), end = round_up(current_break());

    if (wanted && start < end)
        before_munmap(loss, start, end - start);
}

PRELOAD_EXPORT int brk(void *address)
{
    return PRELOAD_WATCHED(before_brk(&loss, (uintptr_t)address), PRELOAD_NEXT(brk)(address), -1);
}

PRELOAD_EXPORT void *sbrk(intptr_t change)
{
    if (change >= 0)
        return PRELOAD_NEXT(sbrk)(change);
    return PRELOAD_WATCHED(before_brk(&loss, current_break() + (uintptr_t)change),
                           PRELOAD_NEXT(sbrk)(change), (void *)-1);
}

/* The same calls by number */

static void before_syscall(struct verbs_loss *loss, long number, const long word[6])
{
    uintptr_t address = (uintptr_t)word[0];
    size_t length = (size_t)word[1];

    if (number == SYS_munmap || number == SYS_remap_file_pages)
        before_munmap(loss, address, length);
    else if (number == SYS_mmap)
        before_mmap(loss, address, length, (int)word[3]);
    else if (number == SYS_madvise)
        before_madvise(loss, address, length, (int)word[2]);
    else if (number == SYS_process_madvise)
        before_process_madvise(loss, (const void *)word[1], (size_t)word[2], (int)word[3]);
    else if (number == SYS_mremap)
        before_mremap(loss, address, length, (size_t)word[2], (int)word[3], (uintptr_t)word[4]);
    else if (number == SYS_shmdt)
        before_shmdt(loss, address);
    else if (number == SYS_shmat)
        before_shmat(loss, (int)word[0], (uintptr_t)word[1], (int)word[2]);
    else if (number == SYS_brk)
        before_brk(loss, address);
    else
        preload_before_cutting(loss, number, word);
}

long preload_watched_syscall(long number, const long word[6])
{
    uintptr_t address = (uintptr_t)word[0];
    size_t length = (size_t)word[1];

    if (number == SYS_madvise && is_withheld(address, length, (int)word[2]))
        return 0;
    if (number == SYS_mremap && may_stay(address, length, (size_t)word[2], (int)word[3]) &&
        util_syscall(SYS_mremap, word[0], word[1], word[2], 0, 0) == word[0])
        return word[0];
    /* A brk that fails returns the break as it was. */
    long failure = number == SYS_brk ? (long)current_break() : -1;
    return PRELOAD_WATCHED(before_syscall(&loss, number, word), preload_next_syscall(number, word),
                           failure);
}
