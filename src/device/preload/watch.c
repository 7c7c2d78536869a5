#include "device/preload/watch.h"

struct preload_watch preload_watch = {.threads.once = PTHREAD_ONCE_INIT};

static bool watch_region(const void *address, size_t length)
{
    preload_watch_stack();
    return preload_hold_heap(address, length);
}

void preload_watch_regions(void)
{
    verbs_pages_hold_heap = watch_region;
}

void preload_suspend(void *suspended, uintptr_t address, size_t length)
{
    verbs_pages_suspend(suspended, address, length);
}
