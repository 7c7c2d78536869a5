/* Copying between files and LUNs, with many transfers in flight. */
#pragma once

#include <verbena/iser.h>

/* A LUN of a session that is logged in, or else the file at `name`. */
struct iser_copy_end {
    const char *name; /* "-" as a destination is standard output */
    struct verbena_iser_session *session;
    uint32_t lun;
};

struct iser_copy {
    struct iser_copy_end from, to;
    /* Called after every piece. False stops the copy. */
    bool (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;

    uint64_t size;
    bool written; /* a write to the destination itself has begun */
    char error[2048];
};

/*
 * Copies all of the source, and flushes it. Sizes and permissions are checked before the first
 * write. A regular file is replaced only by a whole copy, and a LUN keeps what lies past the copy.
 */
bool iser_copy(struct iser_copy *copy);
