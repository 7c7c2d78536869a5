/*
 * The pages under regions. An adapter pins them, and goes on using them when the program has given
 * them back. We pin nothing, so a region notes which of its pages have gone, and refuses to reach
 * whatever has taken their place.
 */
#pragma once

#include "common/util/base.h"

/* One region's pages. Addresses are multiples of the page size, and ends are exclusive. */
struct verbs_pages {
    uintptr_t start, end;
    uintptr_t lost_start, lost_end; /* all that are lost lie between these; lost_end 0 for none */
    uint8_t *lost;                  /* a bit for each page, if some between those are not lost */
    uint64_t serial;                /* the order of registration */
    bool on_demand;                 /* it follows new mappings, and so loses nothing */
    bool in_heap;                   /* they are part of an arena of glibc's malloc */

    /* A treap by `start`, in which a node knows the highest end of its subtree. */
    struct verbs_pages *child[2];
    uintptr_t highest_end;
    bool listed;
};

/*
 * If set, it is called without the lock before memory is registered. It returns whether the memory
 * lies in a heap, having seen to it that the heap does not shrink unannounced.
 */
extern bool (*verbs_pages_hold_heap)(const void *address, size_t length);

/* With the engine's lock */

/* In the child after fork. */
void verbs_pages_forked(void);

/* `pages` is zeroed but for on_demand and in_heap. */
void verbs_pages_add(struct verbs_pages *pages, const void *address, size_t length);
void verbs_pages_remove(struct verbs_pages *pages);

/* Whether any of these bytes of the region is in a page that is lost. */
bool verbs_pages_lost(const struct verbs_pages *pages, uintptr_t address, uint64_t length);

/* Whether some region covers the address. The handler of a fault in a copy may call it. */
bool verbs_pages_cover(uintptr_t address);

/*
 * With or without the engine's lock, and from inside any allocator: these allocate nothing and
 * leave errno alone. A range stands for every page that it touches. On-demand regions do not count.
 */

/* The number of regions that have pages to lose, and of those that lie in a heap. */
extern _Atomic size_t verbs_pages_count, verbs_pages_in_heaps;

/* Whether a region still has a page in the range. It costs the logarithm of their number. */
bool verbs_pages_in_use(uintptr_t address, size_t length);

/* The range is about to go back to the kernel, or be replaced. On return no copy is using it. */
void verbs_pages_lose(uintptr_t address, size_t length);

/* For a range that has gone already: spares regions that came after verbs_pages_serial's answer. */
uint64_t verbs_pages_serial(void);
void verbs_pages_lose_older(uintptr_t address, size_t length, uint64_t serial);
