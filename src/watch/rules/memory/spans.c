/* The ranges that requests own. */
#include <string.h>

#include "watch/rules/memory/owned.h"

enum {
    GRAIN_BITS = 12,
    GRAINS = 16384,
    MOST_GRAINS_ASKED = 64,
};

struct rules_memory rules_memory;

/* How many spans touch the addresses of each grain. Most calls of free get no further than this. */
static _Atomic uint32_t grains[GRAINS];

static void count(const struct util_interval *range, int change)
{
    size_t first = range->start >> GRAIN_BITS, last = (range->end - 1) >> GRAIN_BITS;

    for (size_t i = first; i <= last && i - first < GRAINS; i++) {
        _Atomic uint32_t *grain = &grains[i % GRAINS];

        atomic_store_explicit(grain, atomic_load_explicit(grain, memory_order_relaxed) + change,
                              memory_order_relaxed);
    }
}

bool rules_may_be_owned(uintptr_t start, uintptr_t end)
{
    size_t first = start >> GRAIN_BITS, last = (end - 1) >> GRAIN_BITS;

    for (size_t i = first; start < end && i <= last; i++)
        if (i - first == MOST_GRAINS_ASKED ||
            atomic_load_explicit(&grains[i % GRAINS], memory_order_relaxed))
            return true;
    return false;
}

static struct util_interval **set_of(bool is_target)
{
    return is_target ? &rules_memory.targets : &rules_memory.sources;
}

static struct rules_span *make_span(uintptr_t start, uintptr_t end, bool is_target)
{
    struct rules_span *span = rules_allocate_raw(sizeof(*span));

    if (!span)
        return NULL;
    *span = (struct rules_span){.range = {.start = start, .end = end}, .is_target = is_target};
    util_list_init(&span->watched);
    util_list_init(&span->others);
    util_intervals_add(set_of(is_target), &span->range);
    count(&span->range, 1);
    return span;
}

void rules_hold(struct rules_hold *hold, uintptr_t start, uintptr_t end, bool is_target)
{
    struct util_interval *same = util_intervals_find(*set_of(is_target), start, end);

    hold->span =
        same ? UTIL_CONTAINER(same, struct rules_span, range) : make_span(start, end, is_target);
    hold->serial = rules_next_serial();
    if (hold->span)
        util_list_append(&hold->span->others, &hold->node);
}

void rules_drop(struct rules_hold *hold)
{
    struct rules_span *span = hold->span;

    if (!span)
        return;
    hold->span = NULL;
    util_list_remove(&hold->node);
    span->landing = false;
    if (!util_list_empty(&span->watched) || !util_list_empty(&span->others))
        return;
    rules_unpoison(span);
    rules_shadow_drop(span);
    count(&span->range, -1);
    util_intervals_remove(set_of(span->is_target), &span->range);
    rules_free(span, sizeof(*span));
}

/* A visit may move holds between the lists, or free the span, so they go through a third list. */
static void visit_span(struct rules_span *span,
                       void (*visit)(struct rules_hold *hold, void *context), void *context)
{
    struct rules_hold *first = NULL;

    util_list_for_each (hold, &span->watched, struct rules_hold, node) {
        hold->next_visited = first;
        first = hold;
    }
    util_list_for_each (hold, &span->others, struct rules_hold, node) {
        hold->next_visited = first;
        first = hold;
    }
    for (struct rules_hold *hold = first; hold; hold = hold->next_visited)
        visit(hold, context);
}

void rules_visit_holds(uintptr_t start, uintptr_t end,
                       void (*visit)(struct rules_hold *hold, void *context), void *context)
{
    rules_for_each_span (span, sources, start, end)
        visit_span(span, visit, context);
    rules_for_each_span (span, targets, start, end)
        visit_span(span, visit, context);
}

void rules_forget_spans(void)
{
    /* A thread that is not in the child may have been changing the sets. */
    if (!rules_memory.lock.holder)
        rules_unpoison_range(0, UINTPTR_MAX);
    /* The child may go on with a context that it has inherited. */
    rules_memory = (struct rules_memory){.told = rules_memory.told,
                                         .copies_untold = rules_memory.copies_untold,
                                         .read = rules_memory.read};
    memset(grains, 0, sizeof(grains));
}
