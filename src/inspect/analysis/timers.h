/* The messages that await their answers, oldest first. A zeroed queue is empty. */
#pragma once

#include "inspect/support.h"

#define INSPECT_TIMERS_MAX 4096

struct inspect_timer {
    uint64_t started;
    int64_t psn : 62; /* of the last request packet */
    bool is_read : 1;
};

struct inspect_timers {
    struct inspect_timer *items;
    uint16_t first, count, capacity;
};

/* Takes the room from `*budget`. A message that finds none goes untimed: returns false. */
static inline bool inspect_timers_push(struct inspect_timers *timers, struct inspect_timer timer,
                                       size_t *budget)
{
    if (timers->count == timers->capacity) {
        uint16_t old = timers->capacity, more = old ? old : 1;

        if (old == INSPECT_TIMERS_MAX || *budget < more)
            return false;
        *budget -= more;
        timers->capacity += more;
        timers->items = util_resize(timers->items, timers->capacity, sizeof(timer));
        memcpy(timers->items + old, timers->items, timers->first * sizeof(timer));
    }
    timers->items[(timers->first + timers->count++) & (timers->capacity - 1)] = timer;
    return true;
}

static inline const struct inspect_timer *inspect_timers_first(const struct inspect_timers *timers)
{
    return timers->count ? &timers->items[timers->first] : NULL;
}

static inline void inspect_timers_pop(struct inspect_timers *timers)
{
    timers->first = (timers->first + 1) & (timers->capacity - 1);
    timers->count--;
}
