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
    region->pd = mr->pd;
    region->lkey = mr->lkey;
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

static void disown_all(struct rules_region *region)
{
    rules_memory.round++;
    rules_visit_holds(region->range.start, region->range.end, disown, region);
    rules_memory.round++;
}

static void take_out(const struct watch_mr *mr)
{
    struct rules_region *region = rules_region(mr);
    WATCH_HOLD(&rules_memory.lock);

    if (!region->mr)
        return;
    disown_all(region);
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

/*
 * Only a new translation pins pages afresh. Otherwise the drivers keep the old ones, stale or not,
 * and posted requests still reach them unless the PD or the key has changed, as mlx5's may.
 */
static void after(const struct watch_call *call)
{
    const struct watch_mr *mr = (struct watch_mr *)call->object;

    if (call->verb != WATCH_ibv_rereg_mr || call->error || !mr || !is_region(call->object))
        return;
    struct rules_region *region = rules_region(mr);

    if (call->rereg_flags & IBV_REREG_MR_CHANGE_TRANSLATION ||
        region->on_demand != !!(mr->access & IBV_ACCESS_ON_DEMAND)) {
        take_out(mr);
        add(mr);
    } else if (region->mr && (region->pd != mr->pd || region->lkey != mr->lkey)) {
        WATCH_HOLD(&rules_memory.lock);
        disown_all(region);
        region->pd = mr->pd;
        region->lkey = mr->lkey;
    }
}

static void destroyed(struct watch_object *object)
{
    if (is_region(object))
        take_out((struct watch_mr *)object);
}

WATCH_OBSERVER(regions) = {
    .room = {[WATCH_MR] = sizeof(struct rules_region)},
    .before = before,
    .after = after,
    .created = created,
    .destroyed = destroyed,
};
