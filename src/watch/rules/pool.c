/*
 * The rules' own memory. They run inside free, and inside the calls that an allocator makes with
 * its locks held, so they cannot use malloc. Small blocks are kept for reuse and never given back.
 */
#include <string.h>
#include <sys/mman.h>

#include "common/util/sys.h"
#include "watch/layer/observer.h"
#include "watch/rules/rule.h"

enum {
    SMALLEST_BITS = 5,
    LARGEST_BITS = 16,
    /* Large, so that it seldom lands in a hole that the program has made and means to fill. */
    CHUNK_SIZE = 16 << 20,
};

static struct {
    struct watch_lock lock;
    char *next, *end;
    void *spare[LARGEST_BITS + 1];
} pool;

static unsigned bits_for(size_t size)
{
    return size <= 1 << SMALLEST_BITS ? SMALLEST_BITS : 64 - (unsigned)__builtin_clzl(size - 1);
}

static void *map(size_t size)
{
    long address = util_syscall(SYS_mmap, 0, (long)size, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);

    return address < 0 ? NULL : (void *)address;
}

void *rules_allocate_raw(size_t size)
{
    unsigned bits = bits_for(size);

    if (bits > LARGEST_BITS)
        return map(size);
    WATCH_HOLD(&pool.lock);
    void *block = pool.spare[bits];

    if (block) {
        pool.spare[bits] = *(void **)block;
        return block;
    }
    if (pool.end - pool.next < 1 << bits) {
        char *chunk = map(CHUNK_SIZE);

        if (!chunk)
            return NULL;
        pool.next = chunk;
        pool.end = chunk + CHUNK_SIZE;
    }
    block = pool.next;
    pool.next += 1 << bits;
    return block;
}

void *rules_allocate(size_t size)
{
    void *block = rules_allocate_raw(size);

    return block && size <= 1 << LARGEST_BITS ? memset(block, 0, size) : block;
}

void rules_free(void *memory, size_t size)
{
    unsigned bits = bits_for(size);

    if (!memory)
        return;
    if (bits > LARGEST_BITS) {
        util_syscall(SYS_munmap, (long)memory, (long)size, 0, 0, 0);
        return;
    }
    WATCH_HOLD(&pool.lock);
    *(void **)memory = pool.spare[bits];
    pool.spare[bits] = memory;
}

bool rules_is_allocating(void)
{
    return watch_holds(&pool.lock);
}

/* The lock is not held across fork, where an allocator's handler may wait for a thread in here. */
static void after_fork(bool in_child)
{
    if (in_child)
        memset(&pool, 0, sizeof(pool));
}

WATCH_OBSERVER(pool_observer) = {.order = -2, .after_fork = after_fork};
