/*
 * A set of intervals that may overlap, whose nodes live inside their owners. It is a pointer to its
 * root, NULL when empty. Each function costs the logarithm of the set's size. It has no lock.
 */
#pragma once

#include "common/util/base.h"

struct util_interval {
    uintptr_t start, end; /* the end is exclusive; neither changes while it is in a set */

    /* A treap, in which a node knows the highest end of its subtree. */
    struct util_interval *child[2];
    uintptr_t highest_end;
};

void util_intervals_add(struct util_interval **set, struct util_interval *node);
void util_intervals_remove(struct util_interval **set, const struct util_interval *node);

/* One with exactly these bounds, or NULL. */
struct util_interval *util_intervals_find(struct util_interval *set, uintptr_t start,
                                          uintptr_t end);

/* By start, the first that overlaps the range and follows `after`, which may be NULL. */
struct util_interval *util_intervals_next(struct util_interval *set, uintptr_t start, uintptr_t end,
                                          const struct util_interval *after);

static inline void *util_interval_owner(struct util_interval *node, size_t offset)
{
    return node ? (char *)node - offset : NULL;
}

/* Declares `item`, for each that overlaps the range. The body may remove and free it, but no other.
 */
#define util_intervals_for_each(item, set, start, end, type, member)                               \
    for (__typeof__(type) *(item) = util_interval_owner(                                           \
             util_intervals_next(set, start, end, NULL), offsetof(type, member)),                  \
                          *item##_next;                                                            \
         (item) &&                                                                                 \
         (item##_next = util_interval_owner(util_intervals_next(set, start, end, &(item)->member), \
                                            offsetof(type, member)),                               \
         true);                                                                                    \
         (item) = item##_next)
