/* Keeps the list of regions. */
#include "watch/layer/observer.h"
#include "watch/rules/memory/owned.h"

WATCH_DECLARE_OBSERVER(regions);

struct rules_region *rules_region(const struct watch_mr *mr)
{
    return watch_room(&regions, &mr->object);
}

static void add(const struct watch_mr *mr)
{
    if (mr->memory != WATCH_MEMORY_HOST && mr->memory != WATCH_MEMORY_NULL)
        for (enum rule_id rule = RULE_BUFFER_CHANGED; rule <= RULE_STALE_REGION; rule++)
            rules_not_applied(rule, "to regions that are imported, or in a dma-buf or an adapter");
    if (mr->memory != WATCH_MEMORY_HOST || !mr->length)
        return;
    struct rules_region *region = rules_region(mr);
    const struct rules_stack *stack = rules_stack_here();
    bool on_demand = mr->access & IBV_ACCESS_ON_DEMAND;
    bool may_poison = !on_demand && rules_may_poison(mr->address);
    WATCH_HOLD(&rules_memory.lock);

    region->range.start = mr->address;
    region->range.end = mr->address + UTIL_MIN(mr->length, UINTPTR_MAX - mr->address);
    region->mr = mr;
    region->registered = stack;
    region->serial = rules_next_serial();
    region->on_demand = on_demand;
    region->may_poison = may_poison;
    if (!on_demand)
        util_intervals_add(&rules_memory.regions, &region->range);
    rules_memory.in_use = true;
}

static void disown(struct rules_hold *hold, void *region)
{
    if (hold->region != region)
        return;
    rules_compare(hold->span, "when its region was deregistered");
    rules_unwatch(hold);
    rules_unpoison(hold->span);
    hold->region = NULL;
}

static void take_out(const struct watch_mr *mr)
{
    struct rules_region *region = rules_region(mr);
    WATCH_HOLD(&rules_memory.lock);

    if (!region->mr)
        return;
    rules_memory.round++;
    rules_visit_holds(region->range.start, region->range.end, disown, region);
    rules_memory.round++;
    if (!region->on_demand)
        util_intervals_remove(&rules_memory.regions, &region->range);
    rules_forget_holes(region);
    region->mr = NULL;
}

static bool is_region(const struct watch_object *object)
{
    return object->kind == WATCH_MR && !object->inherited;
}

/* Verbena's device tries the pages that it is to register. */
static void before(const struct watch_call *call)
{
    if (call->verb != WATCH_ibv_reg_mr && call->verb != WATCH_ibv_rereg_mr)
        return;
    const struct watch_mr *mr = call->reg_mr;
    WATCH_HOLD(&rules_memory.lock);

    if (mr && mr->memory == WATCH_MEMORY_HOST)
        rules_unpoison_range(mr->address, mr->address + mr->length);
}

static void created(struct watch_object *object)
{
    if (is_region(object))
        add((struct watch_mr *)object);
}

/* ibv_rereg_mr may have pinned the pages afresh. */
static void changed(struct watch_object *object)
{
    const struct watch_mr *mr = (struct watch_mr *)object;

    if (!is_region(object))
        return;
    take_out(mr);
    add(mr);
}

static void destroyed(struct watch_object *object)
{
    if (is_region(object))
        take_out((struct watch_mr *)object);
}

WATCH_OBSERVER(regions) = {
    .room = {[WATCH_MR] = sizeof(struct rules_region)},
    .before = before,
    .created = created,
    .changed = changed,
    .destroyed = destroyed,
};
