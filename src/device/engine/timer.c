/* Timers, in a pairing heap: it needs no memory of its own, so arming cannot fail. */
#include "device/engine/internal.h"

/* Joins two heaps, either of which may be NULL. */
static struct engine_timer *meld(struct engine_timer *a, struct engine_timer *b)
{
    if (!a || !b)
        return a ? a : b;
    struct engine_timer *first = b->deadline < a->deadline ? b : a;
    struct engine_timer *second = first == a ? b : a;

    second->sibling = first->child;
    if (first->child)
        first->child->back = second;
    second->back = first;
    first->child = second;
    return first;
}

/* Joins a row of siblings: in pairs from the left, then the pairs from the right. */
static struct engine_timer *meld_row(struct engine_timer *row)
{
    struct engine_timer *pairs = NULL, *heap = NULL;

    while (row) {
        struct engine_timer *a = row, *b = a->sibling;

        row = b ? b->sibling : NULL;
        a = meld(a, b);
        a->sibling = pairs;
        pairs = a;
    }
    while (pairs) {
        struct engine_timer *pair = pairs;

        pairs = pair->sibling;
        pair->sibling = NULL;
        heap = meld(heap, pair);
    }
    return heap;
}

void engine_timer_cancel(struct engine *engine, struct engine_timer *timer)
{
    if (!timer->armed)
        return;
    timer->armed = false;
    if (timer == engine->timers) {
        engine->timers = NULL;
    } else {
        /* `back` is the parent of a first child, and the left sibling of any other. */
        if (timer->back->child == timer)
            timer->back->child = timer->sibling;
        else
            timer->back->sibling = timer->sibling;
        if (timer->sibling)
            timer->sibling->back = timer->back;
    }
    engine->timers = meld(engine->timers, meld_row(timer->child));
}

UTIL_OUT_OF_LINE void engine_timer_set(struct engine *engine, struct engine_timer *timer,
                                       uint64_t deadline)
{
    engine_timer_cancel(engine, timer);
    if (deadline == UTIL_NEVER)
        return;
    timer->deadline = deadline;
    timer->child = timer->sibling = NULL;
    timer->armed = true;
    engine->timers = meld(engine->timers, timer);
    if (engine->timers == timer)
        engine_thread_deadline(engine, deadline);
}

void engine_timer_move(struct engine *from, struct engine *to, struct engine_timer *timer)
{
    if (!timer->armed)
        return;
    engine_timer_cancel(from, timer);
    engine_timer_set(to, timer, timer->deadline);
}

uint64_t engine_timers_next(const struct engine *engine)
{
    return engine->timers ? engine->timers->deadline : UTIL_NEVER;
}

void engine_timers_run(struct engine *engine)
{
    /* A timer may arm itself for the present, so the round needs a bound. */
    for (int fired = 0; engine->timers && engine->timers->deadline <= engine->time && fired < 1024;
         fired++) {
        struct engine_timer *timer = engine->timers;

        if (!timer->own_lock && !engine_holds_all(engine))
            return;
        engine_timer_cancel(engine, timer);
        timer->expired(timer);
    }
}
