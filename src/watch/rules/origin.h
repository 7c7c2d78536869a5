/* What several rules say of an object. None of these takes a lock. */
#pragma once

#include "watch/layer/objects.h"
#include "watch/rules/rule.h"

/* Where it was created; for a region, registered. */
const struct rules_stack *rules_origin(const struct watch_object *object);

/* Returned by value, so that it can stand in an argument list. */
struct rules_name {
    char text[56];
};

/* "QP 0x01002a", "CQ 2" or "a region of 4 KiB at 0x7f3a10" */
struct rules_name rules_name_of(const struct watch_object *object);

/* Whether an adapter would pin the region's pages. */
static inline bool rules_pins_pages(const struct watch_mr *mr)
{
    return mr->memory == WATCH_MEMORY_HOST && !(mr->access & IBV_ACCESS_ON_DEMAND);
}
