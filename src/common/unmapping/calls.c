/* The calls that act on mappings. */
#include <limits.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "common/host/mappings.h"
#include "common/unmapping/internal.h"
#include "common/util/sys.h"

/* Newer than some of the headers that we build with. */
enum {
    ADVICE_DONTNEED_LOCKED = 24,
    ADVICE_GUARD_INSTALL = 102,
};

static uintptr_t round_up(uintptr_t value)
{
    return util_align(value, (size_t)getpagesize());
}

bool unmapping_is_range(uintptr_t address, size_t length)
{
    return address == round_up(address) && address + length > address;
}

void unmapping_take(struct unmapping *loss, uintptr_t address, size_t length)
{
    if (!loss->matters(address, length))
        return;
    loss->any = true;
    loss->take(loss->context, address, length);
}

void unmapping_munmap(struct unmapping *loss, uintptr_t address, size_t length)
{
    if (unmapping_is_range(address, length))
        unmapping_take(loss, address, length);
}

void unmapping_mmap(struct unmapping *loss, uintptr_t address, size_t length, int flags)
{
    if (flags & MAP_FIXED && !(flags & MAP_FIXED_NOREPLACE))
        unmapping_munmap(loss, address, length);
}

void unmapping_mremap(struct unmapping *loss, uintptr_t address, size_t length, size_t new_length,
                      int flags, uintptr_t target)
{
    size_t old = round_up(length), kept = round_up(new_length);

    if (!new_length)
        return;
    if (flags & MREMAP_MAYMOVE && flags & MREMAP_FIXED)
        unmapping_munmap(loss, target, new_length);
    if (flags & MREMAP_MAYMOVE && (flags & (MREMAP_FIXED | UNMAPPING_DONTUNMAP) || kept > old))
        unmapping_munmap(loss, address, length);
    else if (kept < old)
        unmapping_munmap(loss, address + kept, old - kept);
}

struct discard {
    struct unmapping *loss;
    uintptr_t start, end;
    int advice;
};

/* Locked memory refuses to be discarded. This msync only asks whether any is locked. */
static bool is_locked(uintptr_t address, size_t length)
{
    return util_syscall(SYS_msync, (long)address, (long)length, MS_INVALIDATE, 0, 0) == -EBUSY;
}

/* A shared mapping gets the same pages back. The kernel stops at one that refuses. */
static bool take_if_private(const struct host_mapping *mapping, void *context)
{
    const struct discard *discard = context;
    uintptr_t start = UTIL_MAX(discard->start, mapping->start);
    uintptr_t end = UTIL_MIN(discard->end, mapping->end);

    if (start >= end || (discard->advice == MADV_DONTNEED && is_locked(start, end - start)))
        return false;
    if (!mapping->shared)
        unmapping_take(discard->loss, start, end - start);
    return end < discard->end;
}

static bool find_end(const struct host_mapping *mapping, void *end)
{
    *(uintptr_t *)end = mapping->end;
    return false;
}

/* The kernel takes one mapping after another, so a call that fails may have done part of its work.
 */
static void note_several_mappings(struct unmapping *loss, uintptr_t address, size_t length)
{
    uintptr_t end = 0;

    if (loss->any) {
        host_visit_mappings(address, find_end, &end);
        loss->in_steps |= end < address + length;
    }
}

void unmapping_madvise(struct unmapping *loss, uintptr_t address, size_t length, int advice)
{
    struct discard discard = {loss, address, address + length, advice};

    if (!unmapping_is_range(address, length))
        return;
    switch (advice) {
    case MADV_FREE:
    case MADV_DONTNEED:
    case ADVICE_DONTNEED_LOCKED:
        if (loss->matters(address, length) &&
            !host_visit_mappings(address, take_if_private, &discard))
            unmapping_take(loss, address, length);
        break;
    case MADV_REMOVE:
        unmapping_remove(loss, address, length);
        break;
    case ADVICE_GUARD_INSTALL:
        unmapping_take(loss, address, length);
        break;
    default:
        return;
    }
    note_several_mappings(loss, address, length);
}

/* For another process, the kernel refuses all advice that discards. */
void unmapping_process_madvise(struct unmapping *loss, const struct iovec *ranges, size_t count,
                               int advice)
{
    for (size_t i = 0; ranges && count <= IOV_MAX && i < count; i++)
        unmapping_madvise(loss, (uintptr_t)ranges[i].iov_base, ranges[i].iov_len, advice);
}

struct segment {
    struct unmapping *loss;
    uintptr_t address;
    uint64_t inode;
    bool found;
};

/* mprotect and munmap may have cut the segment into pieces, which keep their offsets. */
static bool take_if_part(const struct host_mapping *mapping, void *context)
{
    struct segment *segment = context;

    if (!mapping->shared || mapping->start - mapping->offset != segment->address ||
        (segment->found && mapping->inode != segment->inode))
        return true;
    segment->found = true;
    segment->inode = mapping->inode;
    unmapping_take(segment->loss, mapping->start, mapping->end - mapping->start);
    return true;
}

void unmapping_shmdt(struct unmapping *loss, uintptr_t address)
{
    if (unmapping_is_range(address, UINTPTR_MAX - address) &&
        loss->matters(address, UINTPTR_MAX - address))
        host_visit_mappings(address, take_if_part,
                            &(struct segment){.loss = loss, .address = address});
}

void unmapping_shmat(struct unmapping *loss, int id, uintptr_t address, int flags)
{
    struct shmid_ds status = {0};

    if (address && flags & SHM_REMAP &&
        !util_syscall(SYS_shmctl, id, IPC_STAT, (long)&status, 0, 0))
        unmapping_munmap(loss, flags & SHM_RND ? address - address % SHMLBA : address,
                         status.shm_segsz);
}

uintptr_t unmapping_break(void)
{
    return (uintptr_t)util_syscall(SYS_brk, 0, 0, 0, 0, 0);
}

void unmapping_brk(struct unmapping *loss, uintptr_t wanted)
{
    uintptr_t start = round_up(wanted), end = round_up(unmapping_break());

    if (wanted && start < end)
        unmapping_munmap(loss, start, end - start);
}

void unmapping_syscall(struct unmapping *loss, long number, const long word[6])
{
    uintptr_t address = (uintptr_t)word[0];
    size_t length = (size_t)word[1];

    if (number == SYS_munmap || number == SYS_remap_file_pages)
        unmapping_munmap(loss, address, length);
    else if (number == SYS_mmap)
        unmapping_mmap(loss, address, length, (int)word[3]);
    else if (number == SYS_madvise)
        unmapping_madvise(loss, address, length, (int)word[2]);
    else if (number == SYS_process_madvise)
        unmapping_process_madvise(loss, (const void *)word[1], (size_t)word[2], (int)word[3]);
    else if (number == SYS_mremap)
        unmapping_mremap(loss, address, length, (size_t)word[2], (int)word[3], (uintptr_t)word[4]);
    else if (number == SYS_shmdt)
        unmapping_shmdt(loss, address);
    else if (number == SYS_shmat)
        unmapping_shmat(loss, (int)word[0], (uintptr_t)word[1], (int)word[2]);
    else if (number == SYS_brk)
        unmapping_brk(loss, address);
    else
        unmapping_cutting_syscall(loss, number, word);
}
