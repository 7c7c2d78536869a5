/* The system calls by which a program gives pages back or replaces them. */
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include "common/util/sys.h"
#include "device/preload/watch.h"

static bool meets_a_region(uintptr_t address, size_t length)
{
    return verbs_page_map.count && unmapping_is_range(address, length) &&
           verbs_pages_in_use(address, length);
}

PRELOAD_EXPORT int munmap(void *address, size_t length)
{
    return PRELOAD_WATCHED(unmapping_munmap(&loss, (uintptr_t)address, length),
                           PRELOAD_NEXT(munmap)(address, length), -1);
}

PRELOAD_EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd,
                          off_t offset)
{
    return PRELOAD_WATCHED(unmapping_mmap(&loss, (uintptr_t)address, length, flags),
                           PRELOAD_NEXT(mmap)(address, length, protection, flags, fd, offset),
                           MAP_FAILED);
}

PRELOAD_EXPORT void *mmap64(void *address, size_t length, int protection, int flags, int fd,
                            off64_t offset)
{
    return PRELOAD_WATCHED(unmapping_mmap(&loss, (uintptr_t)address, length, flags),
                           PRELOAD_NEXT(mmap64)(address, length, protection, flags, fd, offset),
                           MAP_FAILED);
}

PRELOAD_EXPORT int remap_file_pages(void *address, size_t length, int protection, size_t page,
                                    int flags)
{
    return PRELOAD_WATCHED(unmapping_munmap(&loss, (uintptr_t)address, length),
                           PRELOAD_NEXT(remap_file_pages)(address, length, protection, page, flags),
                           -1);
}

/* mremap */

/* Whether the kernel will choose between growing a mapping in place and moving a region's pages. */
static bool may_stay(uintptr_t address, size_t length, size_t new_length, int flags)
{
    size_t page = (size_t)getpagesize();

    return flags == MREMAP_MAYMOVE && util_align(new_length, page) > util_align(length, page) &&
           meets_a_region(address, length);
}

PRELOAD_EXPORT void *mremap(void *address, size_t length, size_t new_length, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);
    void *target = flags & (MREMAP_FIXED | UNMAPPING_DONTUNMAP) ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (may_stay((uintptr_t)address, length, new_length, flags)) {
        int saved = errno;

        if (PRELOAD_NEXT(mremap)(address, length, new_length, 0) != MAP_FAILED)
            return address;
        errno = saved;
    }
    return PRELOAD_WATCHED(
        unmapping_mremap(&loss, (uintptr_t)address, length, new_length, flags, (uintptr_t)target),
        PRELOAD_NEXT(mremap)(address, length, new_length, flags, target), MAP_FAILED);
}

/* madvise */

/* Only private anonymous memory takes MADV_FREE, which spares that usual case the list. */
static void before_madvise(struct unmapping *loss, uintptr_t address, size_t length, int advice)
{
    if (advice == MADV_DONTNEED && meets_a_region(address, length) &&
        !util_syscall(SYS_madvise, (long)address, (long)length, MADV_FREE, 0, 0))
        verbs_pages_lose(address, length);
    else
        unmapping_madvise(loss, address, length, advice);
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

PRELOAD_EXPORT ssize_t process_madvise(int pidfd, const struct iovec *ranges, size_t count,
                                       int advice, unsigned flags)
{
    return PRELOAD_WATCHED(unmapping_process_madvise(&loss, ranges, count, advice),
                           PRELOAD_NEXT(process_madvise)(pidfd, ranges, count, advice, flags), -1);
}

/* System V segments */

PRELOAD_EXPORT int shmdt(const void *address)
{
    return PRELOAD_WATCHED(unmapping_shmdt(&loss, (uintptr_t)address), PRELOAD_NEXT(shmdt)(address),
                           -1);
}

PRELOAD_EXPORT void *shmat(int id, const void *address, int flags)
{
    return PRELOAD_WATCHED(unmapping_shmat(&loss, id, (uintptr_t)address, flags),
                           PRELOAD_NEXT(shmat)(id, address, flags), (void *)-1);
}

/* The break */

PRELOAD_EXPORT int brk(void *address)
{
    return PRELOAD_WATCHED(unmapping_brk(&loss, (uintptr_t)address), PRELOAD_NEXT(brk)(address),
                           -1);
}

PRELOAD_EXPORT void *sbrk(intptr_t change)
{
    if (change >= 0)
        return PRELOAD_NEXT(sbrk)(change);
    return PRELOAD_WATCHED(unmapping_brk(&loss, unmapping_break() + (uintptr_t)change),
                           PRELOAD_NEXT(sbrk)(change), (void *)-1);
}

/* The same calls by number */

static void before_syscall(struct unmapping *loss, long number, const long word[6])
{
    if (number == SYS_madvise)
        before_madvise(loss, (uintptr_t)word[0], (size_t)word[1], (int)word[2]);
    else
        unmapping_syscall(loss, number, word);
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
    long failure = number == SYS_brk ? (long)unmapping_break() : -1;
    return PRELOAD_WATCHED(before_syscall(&loss, number, word), preload_next_syscall(number, word),
                           failure);
}
