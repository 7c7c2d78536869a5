/*
 * The system calls by which a program gives pages back or replaces them. Each is
 * passed on unchanged, and with no lock held, since UCX and libfabric have hooks inside them.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "watch/layer/next.h"
#include "watch/rules/frame.h"
#include "watch/rules/memory/loss.h"

/* The value of `call`, which is `failure` if it fails. `prepare` names its pages to `loss`. */
#define WATCHED(name, certain, prepare, call_, failure)        \
    ({                                                         \
        struct rules_loss watched;                             \
        struct unmapping *loss = &watched.call;                \
        bool looks = rules_memory_in_use();                    \
        if (looks) {                                           \
            rules_loss_begin(&watched, name, certain);         \
            (prepare);                                         \
        }                                                      \
        __auto_type outcome = call_;                           \
        if (looks)                                             \
            rules_loss_settle(&watched, outcome == (failure)); \
        outcome;                                               \
    })

WATCH_EXPORT int munmap(void *address, size_t length)
{
    return WATCHED("munmap", true, unmapping_munmap(loss, (uintptr_t)address, length),
                   WATCH_NEXT(munmap)(address, length), -1);
}

/* One that has grown where it was has lost nothing. */
static bool has_stayed(uintptr_t address, size_t length, size_t new_length, uintptr_t result)
{
    return result == address && new_length >= length;
}

WATCH_EXPORT void *mremap(void *address, size_t length, size_t new_length, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);
    void *target = flags & (MREMAP_FIXED | UNMAPPING_DONTUNMAP) ? va_arg(rest, void *) : NULL;
    va_end(rest);
    return WATCHED(
        "mremap", false,
        unmapping_mremap(loss, (uintptr_t)address, length, new_length, flags, (uintptr_t)target),
        WATCH_NEXT(mremap)(address, length, new_length, flags, target),
        has_stayed((uintptr_t)address, length, new_length, (uintptr_t)outcome) ? outcome
                                                                               : MAP_FAILED);
}

/* The kernel takes no pinned page for MADV_FREE. */
WATCH_EXPORT int madvise(void *address, size_t length, int advice)
{
    if (advice == MADV_FREE)
        return WATCH_NEXT(madvise)(address, length, advice);
    return WATCHED("madvise", false, unmapping_madvise(loss, (uintptr_t)address, length, advice),
                   WATCH_NEXT(madvise)(address, length, advice), -1);
}

WATCH_EXPORT int shmdt(const void *address)
{
    return WATCHED("shmdt", false, unmapping_shmdt(loss, (uintptr_t)address),
                   WATCH_NEXT(shmdt)(address), -1);
}

WATCH_EXPORT void *shmat(int id, const void *address, int flags)
{
    return WATCHED("shmat", false, unmapping_shmat(loss, id, (uintptr_t)address, flags),
                   WATCH_NEXT(shmat)(id, address, flags), (void *)-1);
}

WATCH_EXPORT int brk(void *address)
{
    return WATCHED("brk", false, unmapping_brk(loss, (uintptr_t)address), WATCH_NEXT(brk)(address),
                   -1);
}

WATCH_EXPORT void *sbrk(intptr_t change)
{
    if (change >= 0)
        return WATCH_NEXT(sbrk)(change);
    return WATCHED("sbrk", false, unmapping_brk(loss, unmapping_break() + (uintptr_t)change),
                   WATCH_NEXT(sbrk)(change), (void *)-1);
}

/* Each comes twice: the two names differ only where off_t has 32 bits. */
#define WITH_OFFSETS(suffix)                                                                     \
    WATCH_EXPORT void *mmap##suffix(void *address, size_t length, int protection, int flags,     \
                                    int fd, off_t offset)                                        \
    {                                                                                            \
        return WATCHED("mmap", false, unmapping_mmap(loss, (uintptr_t)address, length, flags),   \
                       WATCH_NEXT(mmap##suffix)(address, length, protection, flags, fd, offset), \
                       MAP_FAILED);                                                              \
    }                                                                                            \
    WATCH_EXPORT int truncate##suffix(const char *path, off_t size)                              \
    {                                                                                            \
        return WATCHED("truncate", false, unmapping_truncate(loss, AT_FDCWD, path, size),        \
                       WATCH_NEXT(truncate##suffix)(path, size), -1);                            \
    }                                                                                            \
    WATCH_EXPORT int ftruncate##suffix(int fd, off_t size)                                       \
    {                                                                                            \
        return WATCHED("ftruncate", false, unmapping_cut(loss, fd, size, UINT64_MAX),            \
                       WATCH_NEXT(ftruncate##suffix)(fd, size), -1);                             \
    }                                                                                            \
    WATCH_EXPORT int fallocate##suffix(int fd, int mode, off_t start, off_t length)              \
    {                                                                                            \
        return WATCHED("fallocate", false, unmapping_fallocate(loss, fd, mode, start, length),   \
                       WATCH_NEXT(fallocate##suffix)(fd, mode, start, length), -1);              \
    }

WITH_OFFSETS()
WITH_OFFSETS(64)

/* Other code may come to lie where the library was. */
WATCH_EXPORT int dlclose(void *handle)
{
    struct rules_loss loss;

    rules_loss_begin(&loss, "dlclose", true);
    int result = rules_memory_in_use() ? unmapping_dlclose(&loss.call, WATCH_NEXT(dlclose), handle)
                                       : WATCH_NEXT(dlclose)(handle);
    rules_forget_call_sites();
    return result;
}

/* The same calls by number, as the hooks of UCX and libfabric make them */

static void before_syscall(struct unmapping *loss, long number, const long word[6])
{
    if (number != SYS_madvise || word[2] != MADV_FREE)
        unmapping_syscall(loss, number, word);
}

static long failure_of(long number, const long word[6], long outcome)
{
    bool stayed = number == SYS_mremap && has_stayed((uintptr_t)word[0], (size_t)word[1],
                                                     (size_t)word[2], (uintptr_t)outcome);

    /* A brk that fails returns the break as it was. */
    return stayed || (number == SYS_brk && outcome != word[0]) ? outcome : -1;
}

static long pass_on(long number, const long word[6])
{
    return WATCH_NEXT(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}

/* Like libc's syscall, the two below read six arguments however many there are. */
#define READ_WORDS(word, number)                      \
    do {                                              \
        va_list rest;                                 \
        va_start(rest, number);                       \
        for (size_t i = 0; i < UTIL_COUNT(word); i++) \
            (word)[i] = va_arg(rest, long);           \
        va_end(rest);                                 \
    } while (0)

WATCH_EXPORT long syscall(long number, ...)
{
    long word[6];

    READ_WORDS(word, number);
    return WATCHED(number == SYS_munmap ? "munmap" : "a system call", number == SYS_munmap,
                   before_syscall(loss, number, word), pass_on(number, word),
                   failure_of(number, word, outcome));
}

/* The linker sends this library's own calls here, since watching one makes others. */
long __wrap_syscall(long number, ...);

long __wrap_syscall(long number, ...)
{
    long word[6];

    READ_WORDS(word, number);
    return pass_on(number, word);
}
