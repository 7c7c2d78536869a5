/*
 * The pages under regions. An adapter pins them, and goes on using them when the program has given
 * them back. We pin nothing, so a region notes which of its pages have gone, and refuses to reach
 * whatever has taken their place.
 */
#pragma once

#include <pthread.h>

#include "common/util/intervals.h"

/* One region's pages. Addresses are multiples of the page size, and ends are exclusive. */
struct verbs_pages {
    struct util_interval range;
    /* All that are lost lie between these. lost_end is 0 until one is lost or suspended. */
    uintptr_t lost_start, lost_end;
    uint8_t *lost;   /* a bit for each page, if some between those are not lost */
    uint64_t serial; /* the order of registration */
    bool on_demand;  /* it follows new mappings, and so loses nothing */
    bool in_heap;    /* they are part of an arena of glibc's malloc */
    bool listed;
};

struct verbs_page_range {
    uintptr_t start, end;
    uint64_t serial; /* later regions do not count */
};

/* The regions of the whole process, whatever their device. */
struct verbs_page_map {
    /* The number of regions that have pages to lose, and of those that lie in a heap. */
    _Atomic size_t count, in_heaps;

    /* Private to pages.c */
    pthread_mutex_t lock;
    struct util_interval *pinned, *on_demand;
    _Atomic uint64_t last_serial;
    uint64_t slots; /* a bit for each of `suspended` that is in use */
    struct verbs_page_range suspended[64];
};

extern struct verbs_page_map verbs_page_map;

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

/* Whether any of these bytes of the region is in a page that is lost or suspended. */
bool verbs_pages_lost(const struct verbs_pages *pages, uintptr_t address, uint64_t length);

/* Whether some region covers the address. The handler of a fault in a copy may call it. */
bool verbs_pages_cover(uintptr_t address);

/*
 * With or without the engine's lock, and from inside any allocator: these allocate nothing and
 * leave errno alone. A range stands for every page that it touches. On-demand regions do not count.
 */

/* Whether a region still has a page in the range. It costs the logarithm of their number. */
bool verbs_pages_in_use(uintptr_t address, size_t length);

/* The range is about to go back to the kernel, or be replaced. On return no copy is using it. */
void verbs_pages_lose(uintptr_t address, size_t length);

/* The ranges that one call may take. It starts zeroed. */
struct verbs_loss {
    uint64_t slots;
    bool in_steps; /* the call may fail when it has taken some of them */
};

/*
 * As verbs_pages_lose, but for a call that may fail: the pages count as lost until it is settled.
 * Then they return to their regions if it has failed and they are still mapped. While 64 ranges are
 * suspended in the process, any more are lost at once.
 */
void verbs_pages_suspend(struct verbs_loss *loss, uintptr_t address, size_t length);
void verbs_pages_settle(struct verbs_loss *loss, bool failed);

/* For a range that has gone already: spares regions that came after verbs_pages_serial's answer. */
uint64_t verbs_pages_serial(void);
void verbs_pages_lose_older(uintptr_t address, size_t length, uint64_t serial);
