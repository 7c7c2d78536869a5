/* Timers, in a pairing heap: it needs no memory of its own, so arming cannot fail. */
#include "device/engine/internal.h"

uint64_t engine_time;
uint64_t (*engine_clock)(void) = util_now;

static struct engine_timer *root;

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

void engine_timer_cancel(struct engine_timer *timer)
{
    if (!timer->armed)
        return;
    timer->armed = false;
    if (timer == root) {
        root = NULL;
    } else {
        /* `back` is the parent of a first child, and the left sibling of any other. */
        if (timer->back->child == timer)
            timer->back->child = timer->sibling;
        else
            timer->back->sibling = timer->sibling;
        if (timer->sibling)
            timer->sibling->back = timer->back;
    }
    root = meld(root, meld_row(timer->child));
}

void engine_timer_set(struct engine_timer *timer, uint64_t deadline)
{
    engine_timer_cancel(timer);
    timer->deadline = deadline;
    timer->child = timer->sibling = NULL;
    timer->armed = true;
    root = meld(root, timer);
    if (root == timer)
        engine_thread_deadline(deadline);
}

uint64_t engine_timers_next(void)
{
    return root ? root->deadline : UTIL_NEVER;
}

void engine_timers_run(void)
{
    /* A timer may arm itself for the present, so the round needs a bound. */
    for (int fired = 0; root && root->deadline <= engine_time && fired < 1024; fired++) {
        struct engine_timer *timer = root;

        engine_timer_cancel(timer);
        timer->expired(timer);
    }
}

void engine_timers_forget(void)
{
    while (root)
        engine_timer_cancel(root);
}
