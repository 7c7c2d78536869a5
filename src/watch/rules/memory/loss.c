#include "watch/rules/memory/loss.h"

#include <unistd.h>

#include "common/util/sys.h"

static uintptr_t page_start(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

static uintptr_t page_end(uintptr_t address, size_t length)
{
    uintptr_t top = page_start(UINTPTR_MAX);

    return address > top || length > top - address
               ? top
               : util_align(address + length, (size_t)getpagesize());
}

static bool is_owned(uintptr_t start, uintptr_t end)
{
    return util_intervals_next(rules_memory.sources, start, end, NULL) ||
           util_intervals_next(rules_memory.targets, start, end, NULL);
}

static bool matters(uintptr_t address, size_t length)
{
    uintptr_t start = page_start(address), end = page_end(address, length);

    if (!length || rules_memory_is_held())
        return false;
    WATCH_HOLD(&rules_memory.lock);
    return util_intervals_next(rules_memory.regions, start, end, NULL) || is_owned(start, end);
}

static void let_go(struct rules_hold *hold, void *context UTIL_UNUSED)
{
    rules_compare(hold->span, "when the buffer was given back");
    rules_unwatch(hold);
    rules_unpoison(hold->span);
}

static void stop_reading(uintptr_t start, uintptr_t end)
{
    rules_memory.round++;
    rules_visit_holds(start, end, let_go, NULL);
    rules_memory.round++;
}

static void judge(struct rules_loss *loss, uintptr_t start, uintptr_t end)
{
    loss->taking.start = start;
    loss->taking.end = end;
    rules_buffers_freed(&loss->taking);
    rules_pages_lost(&loss->taking);
}

static void take(void *context, uintptr_t address, size_t length)
{
    struct rules_loss *loss = context;
    uintptr_t start = page_start(address), end = page_end(address, length);
    UTIL_KEEP_ERRNO;

    loss->taking.stack = rules_stack_here();
    WATCH_HOLD(&rules_memory.lock);
    stop_reading(start, end);
    if (loss->certain || loss->count == UTIL_COUNT(loss->ranges)) {
        judge(loss, start, end);
        return;
    }
    loss->ranges[loss->count].start = start;
    loss->ranges[loss->count++].end = end;
}

void rules_loss_begin(struct rules_loss *loss, const char *call, bool certain)
{
    *loss = (struct rules_loss){
        .call = {.matters = matters, .take = take, .context = loss},
        .taking = {.call = call, .serial = rules_memory.serial},
        .certain = certain,
    };
}

void rules_loss_settle(struct rules_loss *loss, bool failed)
{
    if (failed || !loss->count)
        return;
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_memory.lock);

    for (uint32_t i = 0; i < loss->count; i++)
        judge(loss, loss->ranges[i].start, loss->ranges[i].end);
}

bool rules_bytes_going(uintptr_t start, uintptr_t end)
{
    if (UTIL_LIKELY(!rules_may_be_owned(start, end)) || rules_memory_is_held())
        return false;
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_memory.lock);

    if (!is_owned(start, end))
        return false;
    stop_reading(start, end);
    return true;
}

void rules_bytes_gone(const char *call, uint64_t serial, uintptr_t start, uintptr_t end)
{
    const struct rules_taking taking = {call, rules_stack_here(), serial, start, end};
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_memory.lock);

    if (start < end)
        rules_buffers_freed(&taking);
}
