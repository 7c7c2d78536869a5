/*
 * Reads a snapshot. It is untrusted input that changes while it is read, so all that these give is
 * a checked copy. They may change errno.
 */
#pragma once

#include <sys/types.h>

#include "common/snapshot/layout.h"

enum snapshot_problem {
    SNAPSHOT_READABLE,
    SNAPSHOT_DAMAGED,
    SNAPSHOT_OTHER_RELEASE,
    SNAPSHOT_EMPTY, /* its process has not been able to write it, or has only begun to */
};

struct snapshot_view {
    const char *memory;
    size_t size;
    bool mapped;
    struct snapshot_header header; /* as it was when the view was made: later blocks are not seen */
};

/* Maps the file, which stays the caller's. Only a readable view needs closing. */
enum snapshot_problem snapshot_view_map(struct snapshot_view *view, int fd);
/* The same for aligned memory that stays the caller's. */
enum snapshot_problem snapshot_view_of(struct snapshot_view *view, const void *memory, size_t size);
void snapshot_view_close(struct snapshot_view *view);

/*
 * Steps to the next block, from a zeroed one to the first. A free block has the kind SNAPSHOT_FREE.
 * Returns 1, or 0 at the end, or -1 if the file is damaged.
 */
int snapshot_next(const struct snapshot_view *view, struct snapshot_block *block);

/* The size of a kind's struct. */
size_t snapshot_size_of(enum snapshot_kind kind);

/*
 * Copies a block into its kind's struct. Its texts are then printable, and a QP's indexes are in
 * order and within its requests. Returns false, with the struct zeroed, if there is no such block.
 */
bool snapshot_read(const struct snapshot_view *view, uint32_t id, enum snapshot_kind kind,
                   void *copy);

/* `qp` is a copy that snapshot_read has made from this view. */
struct snapshot_request snapshot_read_request(const struct snapshot_view *view,
                                              const struct snapshot_qp *qp, uint32_t index);

/* How many receives are posted and not done. */
static inline uint32_t snapshot_receives(const struct snapshot_rq *rq)
{
    return (uint32_t)UTIL_MAX((int32_t)(rq->posted - rq->done), 0);
}
