/*
 * Which pages a call gives back or replaces. The device and the rules of `check` both wrap these
 * calls, and ask here before they pass one on. But for unmapping_dlclose, nothing here allocates or
 * changes errno.
 */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "common/util/base.h"

/* MREMAP_DONTUNMAP, which is newer than some of the headers that we build with. */
enum {
    UNMAPPING_DONTUNMAP = 4
};

/* One call. A range stands for every page that it touches. */
struct unmapping {
    bool (*matters)(uintptr_t address, size_t length);
    /* Gets each range that matters, and that the call takes if it succeeds. */
    void (*take)(void *context, uintptr_t address, size_t length);
    void *context;

    bool any;      /* `take` has been called */
    bool in_steps; /* the call may fail when it has taken some of them */
};

/* Passes on a range, if it matters. */
void unmapping_take(struct unmapping *loss, uintptr_t address, size_t length);

/* The kernel refuses an address within a page, and nothing is lost then. */
bool unmapping_is_range(uintptr_t address, size_t length);

uintptr_t unmapping_break(void);

/* Each of these has the arguments of the call that it is named after. */

void unmapping_munmap(struct unmapping *loss, uintptr_t address, size_t length);
void unmapping_mmap(struct unmapping *loss, uintptr_t address, size_t length, int flags);
/* A mapping that may move in order to grow counts as moved. */
void unmapping_mremap(struct unmapping *loss, uintptr_t address, size_t length, size_t new_length,
                      int flags, uintptr_t target);
/* MADV_FREE counts, though the kernel takes no pinned page for it. */
void unmapping_madvise(struct unmapping *loss, uintptr_t address, size_t length, int advice);
void unmapping_process_madvise(struct unmapping *loss, const struct iovec *ranges, size_t count,
                               int advice);
void unmapping_shmdt(struct unmapping *loss, uintptr_t address);
void unmapping_shmat(struct unmapping *loss, int id, uintptr_t address, int flags);
/* An address of 0 only asks where the break is. */
void unmapping_brk(struct unmapping *loss, uintptr_t wanted);
void unmapping_open(struct unmapping *loss, int directory, const char *path, int flags);
void unmapping_truncate(struct unmapping *loss, int directory, const char *path, off_t size);
void unmapping_fallocate(struct unmapping *loss, int fd, int mode, off_t start, off_t length);

/* The file loses its bytes from `start` to `end`. A page that is cut only in part stays. */
void unmapping_cut(struct unmapping *loss, int fd, off_t start, uint64_t end);

/* Any of them by number. It ignores other calls. */
void unmapping_syscall(struct unmapping *loss, long number, const long word[6]);

/*
 * Makes the call, through `next`. Which libraries go, with those that they needed, shows only
 * afterwards, so `take` gets ranges that have gone already.
 */
int unmapping_dlclose(struct unmapping *loss, int (*next)(void *handle), void *handle);
