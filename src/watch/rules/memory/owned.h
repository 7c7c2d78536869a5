/*
 * Which bytes of the process are registered, and which of them requests own. The rules about memory
 * share this. Everything here needs rules_memory.lock unless it says otherwise. That lock comes
 * after the layer's, the device's and an allocator's, so nothing under it may call any of them.
 */
#pragma once

#include "common/util/intervals.h"
#include "watch/rules/memory/requests.h"
#include "watch/rules/rule.h"

/* A region of the host's memory. */
struct rules_region {
    struct util_interval range; /* listed in rules_memory.regions, unless it is on demand */
    const struct watch_mr *mr;  /* NULL while it is not registered */
    const struct rules_stack *registered;
    uint64_t serial;
    bool on_demand, may_poison;
    /* What the posted requests need of it. */
    const struct watch_pd *pd;
    uint32_t lkey;

    struct util_interval *holes; /* see stale_region.c */
    atomic_bool has_holes;       /* needs no lock */
};

/* A range that requests own. Those that name the very same bytes for the same use share one. */
struct rules_span {
    struct util_interval range;
    bool is_target;
    /* Its holds: those whose bytes must stay as the shadow has them, and the others. */
    struct util_list watched, others;

    /* A source. */
    void *shadow; /* see shadow.c */
    bool hashed;
    uintptr_t exempt_start, exempt_end; /* around all that the device may have written since */
    uint64_t read_at;                   /* the serial when the worst device last read it */
    uint64_t compared_in;               /* the round in which it was last found unchanged */

    /* A target. */
    bool poisoned;
    bool landing; /* the worst device has begun to write it */
};

/* One SGE's part in a span. */
struct rules_hold {
    struct util_list node;
    struct rules_span *span;     /* NULL once the hold is dropped */
    struct rules_region *region; /* NULL once that is deregistered */
    struct rules_owner *owner;
    struct rules_hold *next_visited;
    uint64_t serial;
};

/* A request that has holds. */
struct rules_owner {
    struct util_list in_qp, in_unanswered;
    const struct watch_queue *queue; /* NULL if it never had any */
    const struct watch_request *request;
    const struct rules_stack *posted;
    bool answered; /* it was sent, and its QP has received something since */

    /* A free that is a mistake only if a message comes. */
    const struct rules_stack *freed;
    bool freed_deregistered;

    struct rules_hold first, *further; /* one for each SGE */
};

/* Ends the text of a finding about an `answered` request, which is a warning. */
#define RULES_ANSWERED \
    ". It had been sent and the QP has received something since, so the peer probably has them"

struct rules_qp {
    struct util_list owners, unanswered;
    bool dead; /* it has failed or is disconnected, so its requests own nothing */
    bool disconnected, receiving;
    atomic_bool has_sent, writes_remotely; /* ever. They need no lock. */
};

struct rules_memory {
    struct watch_lock lock;
    struct util_interval *regions, *sources, *targets;
    bool told;          /* the device says which bytes it touches */
    bool copies_untold; /* it copies with memcpy, and does not say so */
    bool (*read)(void *to, const void *from, size_t length); /* the device's, or NULL */

    /* These need no lock. */
    atomic_bool in_use;      /* something has been registered */
    _Atomic uint64_t serial; /* orders holds, regions and the calls that take memory */
    _Atomic uint64_t round;  /* the program has not run since it began */
};

extern WATCH_HIDDEN struct rules_memory rules_memory;

/* Whether this thread has the lock, as in our own system calls, or in a signal's handler. */
static inline bool rules_memory_is_held(void)
{
    return watch_holds(&rules_memory.lock);
}

static inline uint64_t rules_next_serial(void)
{
    uint64_t serial = atomic_load_explicit(&rules_memory.serial, memory_order_relaxed) + 1;

    atomic_store_explicit(&rules_memory.serial, serial, memory_order_relaxed);
    return serial;
}

/* Both declare their first argument. The body may drop a span's holds. */
#define rules_for_each_span(span, set, start, end) \
    util_intervals_for_each (span, rules_memory.set, start, end, struct rules_span, range)
#define rules_for_each_region(region, start, end) \
    util_intervals_for_each (region, rules_memory.regions, start, end, struct rules_region, range)

/* regions.c */

/* It needs no lock. */
struct rules_region *rules_region(const struct watch_mr *mr);

/* spans.c */

/* With no lock: false if no span has any of these bytes. */
bool rules_may_be_owned(uintptr_t start, uintptr_t end);

/* Sets the hold's span, unless memory has run out. The hold is then among the `others`. */
void rules_hold(struct rules_hold *hold, uintptr_t start, uintptr_t end, bool is_target);
void rules_drop(struct rules_hold *hold);

/* Calls `visit` for each hold of each span in the range. It may drop that hold. */
void rules_visit_holds(uintptr_t start, uintptr_t end,
                       void (*visit)(struct rules_hold *hold, void *context), void *context);

/* In the child of a fork, where the requests are the parent's. */
void rules_forget_spans(void);

/* owners.c */

struct rules_qp *rules_qp(const struct watch_qp *qp);

/* Whether a message could come for a receive in this queue now. */
bool rules_is_receiving(const struct watch_queue *queue);

/* shadow.c. Its reading cannot fault, whatever has become of the memory. */

/* Notes what a source holds. Returns false if it cannot be read. */
bool rules_shadow_take(struct rules_span *span);
void rules_shadow_drop(struct rules_span *span);

/* Returns 1 with the offsets of the first and last change, 0 for none, or -1 if it cannot be read.
 */
int rules_shadow_compare(const struct rules_span *span, size_t *first, size_t *last);

/* sanitizers.c */

/* Before the other functions, and without the lock. */
void rules_find_sanitizers(void);
/* Whether one of them has replaced the allocator. It needs no lock. */
bool rules_is_sanitized(void);
/* Without the lock. */
bool rules_may_poison(uintptr_t address);

void rules_poison(struct rules_span *span);
void rules_unpoison(struct rules_span *span);
void rules_unpoison_range(uintptr_t start, uintptr_t end);

/* buffer_changed.c */

/* From now on the hold's bytes must not change. */
void rules_watch(struct rules_hold *hold);
void rules_unwatch(struct rules_hold *hold);

/* Reports a change, if there is one. `when` completes "noticed". Once in a round is enough. */
void rules_compare(struct rules_span *span, const char *when);

/* The same for every source. It takes the lock. With no `unwinds`, a report has no stack of now. */
void rules_compare_all(const char *when, bool unwinds);

/* The worst device is about to read, or to write, these bytes. */
void rules_before_device_reads(uintptr_t start, uintptr_t end);
void rules_before_device_writes(uintptr_t start, uintptr_t end);

/* The device may write these bytes. */
void rules_exempt(uintptr_t start, uintptr_t end);

/* buffer_freed.c */

/* One call's taking of one range. */
struct rules_taking {
    const char *call;
    const struct rules_stack *stack;
    uint64_t serial; /* later holds and regions do not count */
    uintptr_t start, end;
};

void rules_buffers_freed(const struct rules_taking *taking);
void rules_freed_request_completed(const struct rules_owner *owner, enum ibv_wc_status status);

/* stale_region.c */

void rules_pages_lost(const struct rules_taking *taking);
void rules_forget_holes(struct rules_region *region);
