/* Replacing a function, and finding the one that it replaces. */
#pragma once

#include "watch/layer/lock.h"

/* The libraries hide every other symbol. */
#define WATCH_EXPORT __attribute__((visibility("default")))

struct watch_next {
    const char *name;
    void *_Atomic function;
};

/* Leaves errno alone. It takes the loader's lock, so hold none of the layer's. */
void *watch_resolve(struct watch_next *next) UTIL_COLD;

/*
 * The definition that the program would have called without us, or NULL. Those that exist at the
 * start are found then. A look-up of it with dlsym or dlvsym gives our function of that name.
 */
#define WATCH_NEXT_AS(type, name_)                                                         \
    ({                                                                                     \
        static struct watch_next next                                                      \
            __attribute__((used, section("watch_next"), aligned(16))) = {.name = (name_)}; \
        void *found = atomic_load_explicit(&next.function, memory_order_relaxed);          \
        (type)(UTIL_LIKELY(found) ? found : watch_resolve(&next));                         \
    })
#define WATCH_NEXT(function) WATCH_NEXT_AS(__typeof__(&(function)), #function)
