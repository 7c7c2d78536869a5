/*
 * Which regions have which pages. Memory belongs to the process, so all devices share these trees,
 * under a lock of their own. An unmapping stops the engines only if it meets a region.
 */
#include "device/verbs/pages.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"

/*
 * An allocator may give pages back while it holds a lock for which the holder of an engine's lock
 * waits. That holder is not copying, so after this long the pages are marked without its lock.
 */
#define LOCK_PATIENCE UTIL_SECOND

struct verbs_page_map verbs_page_map = {.lock = PTHREAD_MUTEX_INITIALIZER};
bool (*verbs_pages_hold_heap)(const void *address, size_t length);

static struct verbs_page_map *const map = &verbs_page_map;
static __thread volatile bool in_tree __attribute__((tls_model("initial-exec")));

static void lock_tree(void)
{
    in_tree = true;
    pthread_mutex_lock(&map->lock);
}

static void unlock_tree(void)
{
    pthread_mutex_unlock(&map->lock);
    in_tree = false;
}

void verbs_pages_forked(void)
{
    pthread_mutex_init(&map->lock, NULL);
}

static struct verbs_page_range range_of(uintptr_t address, size_t length, uint64_t serial)
{
    size_t page = (size_t)getpagesize();
    uintptr_t top = -page, start = address & top;

    if (!length)
        return (struct verbs_page_range){0};
    bool wraps = address > top || length > top - address;
    return (struct verbs_page_range){start, wraps ? top : util_align(address + length, page),
                                     serial};
}

/* Whether any page of the range, as far as it lies in the region, is lost (or else, is not). */
static bool has_page(const struct verbs_pages *pages, struct verbs_page_range range, bool lost)
{
    size_t page = (size_t)getpagesize();
    uintptr_t start = UTIL_MAX(range.start, pages->range.start),
              end = UTIL_MIN(range.end, pages->range.end);

    if (start >= end)
        return false;
    if (!lost && (start < pages->lost_start || end > pages->lost_end))
        return true;
    start = UTIL_MAX(start, pages->lost_start);
    end = UTIL_MIN(end, pages->lost_end);
    if (!pages->lost)
        return lost && start < end;
    for (; start < end; start += page) {
        size_t index = (start - pages->range.start) / page;

        if ((pages->lost[index / 8] >> index % 8 & 1) == lost)
            return true;
    }
    return false;
}

/* Whether a region still has a page in the range. */
static bool find(struct util_interval *set, const struct verbs_page_range *range)
{
    for (struct util_interval *node = NULL;
         (node = util_intervals_next(set, range->start, range->end, node));) {
        const struct verbs_pages *pages = UTIL_CONTAINER(node, struct verbs_pages, range);

        if (pages->serial <= range->serial && has_page(pages, *range, false))
            return true;
    }
    return false;
}

/* Lost pages */

static size_t bitmap_size(const struct verbs_pages *pages)
{
    return (pages->range.end - pages->range.start) / (size_t)getpagesize() / 8 + 1;
}

static void set_bits(struct verbs_pages *pages, uintptr_t start, uintptr_t end)
{
    size_t page = (size_t)getpagesize();

    for (size_t i = (start - pages->range.start) / page; i < (end - pages->range.start) / page; i++)
        pages->lost[i / 8] |= 1U << i % 8;
}

/* Whether the range would be a second hole in the region. */
static bool is_apart(const struct verbs_pages *pages, uintptr_t start, uintptr_t end)
{
    return start > pages->lost_end || end < pages->lost_start;
}

static void make_bitmap(struct verbs_pages *pages)
{
    if (pages->lost)
        return;
    void *bitmap =
        mmap(NULL, bitmap_size(pages), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    pages->lost = bitmap == MAP_FAILED ? NULL : bitmap;
    if (pages->lost)
        set_bits(pages, pages->lost_start, pages->lost_end);
}

/* If there is no memory for a bitmap, the pages between two holes count as lost too. */
static void mark(struct verbs_pages *pages, uintptr_t start, uintptr_t end)
{
    bool has_lost = pages->lost_start < pages->lost_end;

    if (has_lost && is_apart(pages, start, end))
        make_bitmap(pages);
    if (pages->lost)
        set_bits(pages, start, end);
    pages->lost_start = has_lost ? UTIL_MIN(pages->lost_start, start) : start;
    pages->lost_end = has_lost ? UTIL_MAX(pages->lost_end, end) : end;
}

static void uncount(struct verbs_pages *pages)
{
    pages->listed = false;
    map->count -= !pages->on_demand;
    map->in_heaps -= pages->in_heap;
}

/* With `prune`, regions that have lost everything leave the set. */
static void mark_all(const struct verbs_page_range *range, bool prune)
{
    util_intervals_for_each (node, map->pinned, range->start, range->end, struct verbs_pages,
                             range) {
        if (node->serial > range->serial || !has_page(node, *range, false))
            continue;
        mark(node, UTIL_MAX(range->start, node->range.start),
             UTIL_MIN(range->end, node->range.end));
        if (prune && !node->lost && node->lost_start == node->range.start &&
            node->lost_end == node->range.end) {
            uncount(node);
            util_intervals_remove(&map->pinned, &node->range);
        }
    }
}

/*
 * Makes the key check ask verbs_pages_lost about the regions in the range. A bitmap is mapped
 * beforehand, or it would fill the very hole that the program has made.
 */
static void doubt_all(const struct verbs_page_range *range)
{
    util_intervals_for_each (node, map->pinned, range->start, range->end, struct verbs_pages,
                             range) {
        if (!node->lost_end)
            node->lost_start = node->lost_end = UTIL_MAX(range->start, node->range.start);
        else if (is_apart(node, range->start, range->end))
            make_bitmap(node);
    }
}

void verbs_pages_add(struct verbs_pages *pages, const void *address, size_t length)
{
    struct util_interval **tree = pages->on_demand ? &map->on_demand : &map->pinned;
    struct verbs_page_range range = range_of((uintptr_t)address, length, 0);

    if (!length)
        return;
    pages->range.start = range.start;
    pages->range.end = range.end;
    pages->serial = ++map->last_serial;
    pages->listed = true;
    lock_tree();
    util_intervals_add(tree, &pages->range);
    map->count += !pages->on_demand;
    map->in_heaps += pages->in_heap;
    unlock_tree();
}

void verbs_pages_remove(struct verbs_pages *pages)
{
    struct util_interval **tree = pages->on_demand ? &map->on_demand : &map->pinned;

    lock_tree();
    if (pages->listed) {
        util_intervals_remove(tree, &pages->range);
        uncount(pages);
    }
    unlock_tree();
    if (pages->lost)
        munmap(pages->lost, bitmap_size(pages));
}

UTIL_COLD bool verbs_pages_lost(const struct verbs_pages *pages, uintptr_t address, uint64_t length)
{
    struct verbs_page_range range = range_of(address, length, 0);

    for (uint64_t slots = map->slots; slots; slots &= slots - 1) {
        const struct verbs_page_range *suspended = &map->suspended[__builtin_ctzll(slots)];

        if (pages->serial <= suspended->serial && range.start < suspended->end &&
            suspended->start < range.end)
            return true;
    }
    return has_page(pages, range, true);
}

bool verbs_pages_cover(uintptr_t address)
{
    struct verbs_page_range range = range_of(address, 1, UINT64_MAX);
    bool locks = !in_tree;

    if (locks)
        lock_tree();
    bool found = find(map->pinned, &range) || find(map->on_demand, &range);
    if (locks)
        unlock_tree();
    return found;
}

bool verbs_pages_in_use(uintptr_t address, size_t length)
{
    /* A signal handler that has interrupted this file cannot wait for it. */
    if (!map->count || in_tree)
        return false;
    struct verbs_page_range range = range_of(address, length, UINT64_MAX);

    lock_tree();
    bool found = find(map->pinned, &range);
    unlock_tree();
    return found;
}

uint64_t verbs_pages_serial(void)
{
    return map->last_serial;
}

static void lose(void *range, bool stopped)
{
    lock_tree();
    mark_all(range, stopped);
    unlock_tree();
}

void verbs_pages_lose_older(uintptr_t address, size_t length, uint64_t serial)
{
    if (!verbs_pages_in_use(address, length))
        return;
    struct verbs_page_range range = range_of(address, length, serial);
    UTIL_KEEP_ERRNO;

    engine_stop_all(LOCK_PATIENCE, lose, &range);
}

void verbs_pages_lose(uintptr_t address, size_t length)
{
    verbs_pages_lose_older(address, length, UINT64_MAX);
}

/* Calls that may fail */

struct suspension {
    struct verbs_loss *loss;
    struct verbs_page_range range;
};

static void suspend(void *argument, bool stopped)
{
    struct suspension *suspension = argument;

    lock_tree();
    if (~map->slots) {
        int slot = __builtin_ctzll(~map->slots);

        map->suspended[slot] = suspension->range;
        map->slots |= UINT64_C(1) << slot;
        suspension->loss->slots |= UINT64_C(1) << slot;
        doubt_all(&suspension->range);
    } else {
        mark_all(&suspension->range, stopped);
    }
    unlock_tree();
}

void verbs_pages_suspend(struct verbs_loss *loss, uintptr_t address, size_t length)
{
    if (!verbs_pages_in_use(address, length))
        return;
    struct suspension suspension = {loss, range_of(address, length, map->last_serial)};
    UTIL_KEEP_ERRNO;

    engine_stop_all(LOCK_PATIENCE, suspend, &suspension);
}

struct settlement {
    uint64_t slots;
    bool failed;
};

/* This msync only asks whether there is a hole, as a MAP_FIXED that fails can leave. */
static bool is_mapped(const struct verbs_page_range *range)
{
    return util_syscall(SYS_msync, (long)range->start, (long)(range->end - range->start), MS_ASYNC,
                        0, 0) != -ENOMEM;
}

static void settle(void *argument, bool stopped)
{
    const struct settlement *settlement = argument;

    lock_tree();
    for (uint64_t slots = settlement->slots; slots; slots &= slots - 1) {
        const struct verbs_page_range *range = &map->suspended[__builtin_ctzll(slots)];

        if (!settlement->failed || !is_mapped(range))
            mark_all(range, stopped);
    }
    map->slots &= ~settlement->slots;
    unlock_tree();
}

void verbs_pages_settle(struct verbs_loss *loss, bool failed)
{
    UTIL_KEEP_ERRNO;

    engine_stop_all(LOCK_PATIENCE, settle,
                    &(struct settlement){loss->slots, failed && !loss->in_steps});
}
