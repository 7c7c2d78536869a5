/* buffer-changed: a source must hold what it held at the post, but for what the device writes. */
#include <stdio.h>

#include "watch/layer/observer.h"
#include "watch/rules/memory/owned.h"

enum {
    /* A tick compares at most this much, and the next goes on from there. */
    TICK_SPANS = 1024,
    TICK_BYTES = 16 << 20,
    PEER_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND,
};

/* The last span that a tick compared, and the serial at that tick. */
static struct util_interval cursor;
static uint64_t serial_at_tick;

static bool may_unwind = true;

static void exempt(struct rules_span *span, uintptr_t start, uintptr_t end)
{
    start = UTIL_MAX(start, span->range.start);
    end = UTIL_MIN(end, span->range.end);
    span->exempt_start = span->exempt_end ? UTIL_MIN(span->exempt_start, start) : start;
    span->exempt_end = UTIL_MAX(span->exempt_end, end);
}

void rules_exempt(uintptr_t start, uintptr_t end)
{
    rules_for_each_span (span, sources, start, end)
        exempt(span, start, end);
}

static bool is_all_exempt(const struct rules_span *span)
{
    return span->exempt_start == span->range.start && span->exempt_end == span->range.end;
}

/* Reports */

/*
 * Where the device does not tell, a peer's Write looks like the program's own change. It is likely
 * only where the program itself writes to its peer, or awaits no completion.
 */
static bool peer_may_have_written(const struct rules_hold *hold, uintptr_t start, uintptr_t end)
{
    const struct watch_qp *qp = hold->owner->queue->qp, *peer = rules_local_peer(qp);
    bool open = hold->region->mr->access & PEER_ACCESS;

    if (rules_memory.told || !(rules_qp(peer ?: qp)->writes_remotely ||
                               (!peer && !(hold->owner->request->flags & IBV_SEND_SIGNALED))))
        return false;
    rules_for_each_region (region, start, end)
        if (region->mr->access & PEER_ACCESS)
            return true;
    return open;
}

static void report(const struct rules_hold *hold, size_t first, size_t last, const char *when)
{
    const struct rules_owner *owner = hold->owner;
    const struct util_interval *range = &hold->span->range;
    const struct rules_site *sites =
        RULES_STACKS({"posted", owner->posted},
                     RULES_INCIDENTAL("noticed", may_unwind ? rules_stack_here() : NULL));
    char bytes[64];
    const char *doubt = "";

    if (first == last)
        snprintf(bytes, sizeof(bytes), "byte %zu", first);
    else
        snprintf(bytes, sizeof(bytes), "%sbytes %zu to %zu", hold->span->hashed ? "some of " : "",
                 first, last);
    if (owner->answered)
        doubt = RULES_ANSWERED;
    else if (peer_may_have_written(hold, range->start + first, range->start + last + 1))
        doubt = ". A peer may write there, which on this device looks the same";
    rules_report(RULE_BUFFER_CHANGED, *doubt ? RULE_WARNING : RULE_ERROR, sites,
                 "%s of the %zu at %#jx changed while %s" RULES_REQUEST
                 " owned the buffer; it was noticed %s%s",
                 bytes, range->end - range->start, (uintmax_t)range->start,
                 owner->request->flags & IBV_SEND_SIGNALED ? "" : "the unsignalled ",
                 RULES_REQUEST_OF(owner->queue, owner->request), when, doubt);
}

/* Watching */

void rules_unwatch(struct rules_hold *hold)
{
    util_list_remove(&hold->node);
    util_list_append(&hold->span->others, &hold->node);
}

static void compare(struct rules_span *span, const char *when)
{
    if (util_list_empty(&span->watched) || is_all_exempt(span))
        return;
    size_t first, last;
    int outcome = rules_shadow_compare(span, &first, &last);

    if (UTIL_LIKELY(!outcome))
        return;
    util_list_for_each (hold, &span->watched, struct rules_hold, node) {
        if (outcome > 0)
            report(hold, first, last, when);
        rules_unwatch(hold);
    }
}

void rules_compare(struct rules_span *span, const char *when)
{
    uint64_t round = atomic_load_explicit(&rules_memory.round, memory_order_relaxed);

    if (span->compared_in == round)
        return;
    span->compared_in = round;
    compare(span, when);
}

static bool take_shadow(struct rules_span *span, const struct rules_region *region)
{
    span->exempt_start = span->exempt_end = span->compared_in = 0;
    rules_for_each_span (target, targets, span->range.start, span->range.end) {
        if (!rules_memory.told || target->landing)
            exempt(span, target->range.start, target->range.end);
        if (is_all_exempt(span))
            return true;
    }
    if (rules_shadow_take(span))
        return true;
    if (!region->has_holes)
        rules_not_applied(RULE_BUFFER_CHANGED, "some buffers cannot be read, such as a GPU's");
    return false;
}

void rules_watch(struct rules_hold *hold)
{
    struct rules_span *span = hold->span;

    compare(span, "when the buffer was posted again");
    if (util_list_empty(&span->watched) && !take_shadow(span, hold->region))
        return;
    util_list_remove(&hold->node);
    util_list_append(&span->watched, &hold->node);
}

/* The worst device. Each comparison here is made once for a message, not for each packet. */

/* The wrong bytes may make the program fail an assertion before it polls for their completion. */
void rules_before_device_reads(uintptr_t start, uintptr_t end)
{
    rules_for_each_span (span, sources, start, end) {
        if (span->range.start == start && span->read_at != rules_memory.serial)
            compare(span, "as the device read it");
        span->read_at = rules_memory.serial;
    }
}

/* Afterwards, the program's change could not be told from the device's. */
void rules_before_device_writes(uintptr_t start, uintptr_t end)
{
    rules_for_each_span (span, sources, start, end) {
        if (!span->exempt_end)
            compare(span, "before the device wrote there");
        exempt(span, start, end);
    }
}

/* For a program that makes no further call */

static bool has_waited(struct rules_span *span)
{
    return !util_list_empty(&span->watched) &&
           util_list_first(&span->watched, struct rules_hold, node)->serial <= serial_at_tick;
}

static void tick(uint64_t now UTIL_UNUSED)
{
    WATCH_HOLD(&rules_memory.lock);
    struct util_interval *next = &cursor;

    for (size_t spans = 0, bytes = 0; next && spans < TICK_SPANS && bytes < TICK_BYTES; spans++) {
        next = util_intervals_next(rules_memory.sources, 0, UINTPTR_MAX, next);
        struct rules_span *span = util_interval_owner(next, offsetof(struct rules_span, range));

        if (span && has_waited(span)) {
            compare(span, "while the request was outstanding");
            bytes += next->end - next->start;
        }
    }
    cursor =
        (struct util_interval){.start = next ? next->start : 0, .end = next ? next->end + 1 : 0};
    serial_at_tick = rules_memory.serial;
}

void rules_compare_all(const char *when, bool unwinds)
{
    WATCH_HOLD(&rules_memory.lock);

    may_unwind = unwinds;
    rules_for_each_span (span, sources, 0, UINTPTR_MAX)
        compare(span, when);
}

WATCH_OBSERVER(buffer_changed) = {.tick = tick};
