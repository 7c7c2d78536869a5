/*
 * The blocks that a program frees. glibc's come through our free and realloc, C++'s delete
 * included. The sanitizers, jemalloc and tcmalloc have their own delete, and may stand before us,
 * so each is asked to call a hook.
 */
#include <gnu/libc-version.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/unmapping/chunk.h"
#include "watch/layer/next.h"
#include "watch/layer/observer.h"
#include "watch/rules/frame.h"
#include "watch/rules/memory/loss.h"

#define OPTIONAL __attribute__((weak, visibility("default")))

OPTIONAL int __sanitizer_install_malloc_and_free_hooks(void (*made)(const volatile void *, size_t),
                                                       void (*freed)(const volatile void *));
OPTIONAL int __sanitizer_get_ownership(const volatile void *block);
OPTIONAL size_t __sanitizer_get_allocated_size(const volatile void *block);
OPTIONAL int MallocHook_AddDeleteHook(void (*freed)(const void *));
OPTIONAL size_t tc_malloc_size(void *block);
OPTIONAL int mallctl(const char *name, void *old, size_t *old_size, void *new, size_t new_size);
OPTIONAL size_t sallocx(const void *block, int flags);

/* The allocator behind our wrappers. It is set before any region exists. */
static struct {
    size_t (*size_of)(void *block); /* NULL if we cannot tell, or a hook tells us */
    bool is_glibc, examined;
    void (*_Atomic free)(void *block);
} behind;

static WATCH_THREAD_LOCAL struct {
    volatile bool resolving, probing, reached;
} self;

/* dlsym frees memory, and that call must not start another. Its block is left alone. */
static void (*next_free(void))(void *)
{
    if (UTIL_UNLIKELY(!atomic_load_explicit(&behind.free, memory_order_relaxed)) &&
        !self.resolving) {
        self.resolving = true;
        behind.free = WATCH_NEXT(free);
        self.resolving = false;
    }
    return atomic_load_explicit(&behind.free, memory_order_relaxed);
}

/* Ahead of the other look-ups, whose errors free memory. */
__attribute__((constructor(101))) static void resolve_free(void)
{
    next_free();
}

static void freeing(const volatile void *block, size_t size)
{
    uintptr_t start = (uintptr_t)block;

    if (UTIL_UNLIKELY(rules_bytes_going(start, start + size)))
        rules_bytes_gone("free", UINT64_MAX, start, start + size);
}

/* glibc gives pages back with no call that we could replace */

static void name_mapping(struct rules_loss *loss, const void *block)
{
    size_t length;
    uintptr_t start = unmapping_chunk_mapping(block, &length);

    unmapping_take(&loss->call, start, length);
}

static UTIL_COLD void heap_shrank(const char *call, uint64_t serial, uintptr_t old_break)
{
    uintptr_t start = util_align(unmapping_known_break(), (size_t)getpagesize());
    struct rules_loss loss;

    rules_loss_begin(&loss, call, true);
    loss.taking.serial = serial;
    if (start < old_break)
        unmapping_take(&loss.call, start, old_break - start);
}

static UTIL_OUT_OF_LINE void free_watched(void (*next)(void *), void *block)
{
    uint64_t serial = atomic_load_explicit(&rules_memory.serial, memory_order_relaxed);
    uintptr_t old_break = unmapping_known_break();

    freeing(block, behind.size_of(block));
    if (behind.is_glibc && UTIL_UNLIKELY(unmapping_chunk_is_mapped(block))) {
        struct rules_loss loss;

        rules_loss_begin(&loss, "free", true);
        name_mapping(&loss, block);
    }
    next(block);
    if (UTIL_UNLIKELY(unmapping_known_break() < old_break))
        heap_shrank("free", serial, old_break);
}

static bool is_watched(const void *block)
{
    return block && rules_memory_in_use() && behind.size_of;
}

WATCH_EXPORT void free(void *block)
{
    void (*next)(void *) = next_free();

    if (UTIL_UNLIKELY(self.probing))
        self.reached |= behind.size_of != NULL;
    if (is_watched(block))
        free_watched(next, block);
    else if (UTIL_LIKELY(next))
        next(block);
}

/* Whether a block moves shows only afterwards. One that stays loses at most its end. */
static UTIL_OUT_OF_LINE void *realloc_watched(void *block, size_t size)
{
    uintptr_t start = (uintptr_t)block, end = start + behind.size_of(block);
    uintptr_t old_break = unmapping_known_break();
    struct rules_loss loss;

    rules_loss_begin(&loss, "realloc", false);
    bool owned = rules_bytes_going(start, end);
    if (behind.is_glibc && unmapping_chunk_is_mapped(block))
        name_mapping(&loss, block);
    void *result = WATCH_NEXT(realloc)(block, size);

    if (!result && size)
        return NULL;
    if ((uintptr_t)result == start) {
        start += behind.size_of(result);
        loss.ranges[0].start = util_align(start, (size_t)getpagesize());
        loss.count &= loss.ranges[0].start < loss.ranges[0].end;
    }
    if (owned)
        rules_bytes_gone("realloc", loss.taking.serial, start, end);
    rules_loss_settle(&loss, false);
    if (unmapping_known_break() < old_break)
        heap_shrank("realloc", loss.taking.serial, old_break);
    return result;
}

WATCH_EXPORT void *realloc(void *block, size_t size)
{
    return is_watched(block) ? realloc_watched(block, size) : WATCH_NEXT(realloc)(block, size);
}

/* Hooks */

static bool hook_has_work(const volatile void *block)
{
    if (UTIL_UNLIKELY(self.probing))
        self.reached = true;
    return block && rules_memory_in_use();
}

static void sanitizer_made(const volatile void *block UTIL_UNUSED, size_t size UTIL_UNUSED)
{
}

static void sanitizer_frees(const volatile void *block)
{
    if (hook_has_work(block) && __sanitizer_get_ownership(block))
        freeing(block, __sanitizer_get_allocated_size(block));
}

static void tcmalloc_frees(const void *block)
{
    if (hook_has_work(block))
        freeing(block, tc_malloc_size((void *)block));
}

static void jemalloc_frees(void *extra UTIL_UNUSED, int kind UTIL_UNUSED, void *block,
                           uintptr_t arguments[3] UTIL_UNUSED)
{
    if (hook_has_work(block))
        freeing(block, sallocx(block, 0));
}

static void install_hooks(void)
{
    /* jemalloc's hooks_t: for allocating, freeing and expanding, and their first argument. */
    void *hooks[4] = {[1] = (void *)jemalloc_frees}, *handle;

    if (__sanitizer_install_malloc_and_free_hooks && __sanitizer_get_ownership)
        __sanitizer_install_malloc_and_free_hooks(sanitizer_made, sanitizer_frees);
    if (MallocHook_AddDeleteHook && tc_malloc_size)
        MallocHook_AddDeleteHook(tcmalloc_frees);
    if (mallctl && sallocx)
        mallctl("experimental.hooks.install", &handle, &(size_t){sizeof(handle)}, hooks,
                sizeof(hooks));
}

static void examine(void)
{
    void *allocate = (void *)WATCH_NEXT(malloc);
    size_t (*size_of)(void *) = WATCH_NEXT(malloc_usable_size);

    behind.examined = true;
    behind.is_glibc = rules_same_module(allocate, gnu_get_libc_version());
    /* A sanitizer takes a question about a block that was freed for a mistake of its own kind. */
    if (rules_same_module(allocate, (void *)size_of) &&
        !rules_same_module(allocate, (void *)__sanitizer_get_ownership))
        behind.size_of = size_of;
    install_hooks();
}

/* Valgrind, and a program with an allocator of its own, replace our free too. */
static void start(void)
{
    void (*volatile programs_free)(void *) = free;

    if (!behind.examined)
        examine();
    self.probing = true;
    programs_free(malloc(1));
    self.probing = false;
    if (!self.reached)
        rules_not_applied(RULE_BUFFER_FREED, "free is hidden, by Valgrind or an unknown allocator");
}

WATCH_OBSERVER(allocator) = {.start = start};
