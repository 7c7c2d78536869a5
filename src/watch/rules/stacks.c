/*
 * Taking stacks. libgcc's unwinder needs no frame pointers, but takes microseconds. So we keep the
 * places on the stack where it found the return addresses. If the stack pointer is the same again,
 * and each place holds the same address, then each frame is the same function's at the same call.
 */
#include <string.h>
#include <unwind.h>

#include "common/util/hash.h"
#include "common/util/sys.h"
#include "watch/rules/frame.h"

enum {
    MAX_SLOTS = FINDINGS_MAX_FRAMES + 16, /* our own frames have some */
    CACHE_SIZE = 2048,
    CACHE_PROBES = 16,
    BUCKETS = 4096,
    /* Past the first number of different stacks, new ones are cut short; past the second, lost. */
    MAX_WHOLE_STACKS = 1 << 15,
    MAX_STACKS = 1 << 17,
    SHORT_DEPTH = 4,
};

#define LOAD(place) atomic_load_explicit(&(place), memory_order_acquire)
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_release)

/* Any thread reads an entry with no lock. Its version is odd while it changes. */
struct cached {
    _Atomic uint32_t version, generation, count;
    _Atomic uintptr_t base;
    const struct rules_stack *_Atomic stack;
    struct {
        const uintptr_t *_Atomic place;
        _Atomic uintptr_t value;
    } slots[MAX_SLOTS];
};

/* One run of the unwinder. */
struct walk {
    uintptr_t base, previous_top;
    bool cacheable;
    uint32_t depth, slot_count;
    struct rules_frame frames[FINDINGS_MAX_FRAMES];
    const uintptr_t *slots[MAX_SLOTS];
};

struct watch_lock rules_frame_lock;

static struct cached cache[CACHE_SIZE + CACHE_PROBES];
static _Atomic uint32_t generation;

/* With the lock. The walk is not on the stack, which may be small. */
static struct {
    struct rules_stack *buckets[BUCKETS];
    uint32_t count, evictions;
    struct walk walk;
} known;

void rules_forget_call_sites(void)
{
    generation++;
}

/* The set of stacks */

static const struct rules_stack *intern(const struct rules_frame *frames, uint32_t depth,
                                        uint32_t limit)
{
    size_t size = depth * sizeof(*frames);
    uint64_t hash = 0;

    for (uint32_t i = 0; i < depth; i++)
        hash = util_mix(util_mix(hash, (uintptr_t)frames[i].module), frames[i].offset);
    struct rules_stack **bucket = &known.buckets[hash % BUCKETS], *stack;

    for (stack = *bucket; stack; stack = stack->next)
        if (stack->hash == hash && stack->depth == depth && !memcmp(stack->frames, frames, size))
            return stack;
    if (known.count >= limit || !(stack = rules_allocate(sizeof(*stack) + size)))
        return NULL;
    *stack = (struct rules_stack){.next = *bucket, .hash = hash, .depth = depth};
    memcpy(stack->frames, frames, size);
    known.count++;
    return *bucket = stack;
}

/* A thread of our own has only libc's frames besides ours. */
static const struct rules_stack *stack_of(const struct walk *walk)
{
    bool only_libc = true;

    for (uint32_t i = 0; i < walk->depth; i++)
        only_libc &= walk->frames[i].module && walk->frames[i].module->is_libc;
    if (only_libc)
        return NULL;
    return intern(walk->frames, walk->depth, MAX_WHOLE_STACKS)
               ?: intern(walk->frames, UTIL_MIN(walk->depth, SHORT_DEPTH), MAX_STACKS);
}

/* Unwinding */

/* Notes where the frame that ends at `top` keeps its return address. */
static __attribute__((no_sanitize("address"))) void find_slots(struct walk *walk, uintptr_t top,
                                                               uintptr_t address)
{
#if defined(__x86_64__)
    const uintptr_t bottom = top - sizeof(uintptr_t), bits = UINTPTR_MAX;
#else
    /* It may be anywhere in the frame, and signed in its upper bits. */
    const uintptr_t bottom = UTIL_MAX(walk->previous_top, walk->base), bits = UINTPTR_MAX >> 16;
#endif
    uint32_t before = walk->slot_count;

    for (const uintptr_t *place = (void *)bottom; walk->cacheable && (uintptr_t)place < top;
         place++) {
        if ((*place & bits) != address)
            continue;
        walk->cacheable = walk->slot_count < MAX_SLOTS;
        if (walk->cacheable)
            walk->slots[walk->slot_count++] = place;
    }
    walk->cacheable &= walk->slot_count > before;
}

static _Unwind_Reason_Code step(struct _Unwind_Context *context, void *argument)
{
    struct walk *walk = argument;
    int interrupted = 0;
    uintptr_t address = _Unwind_GetIPInfo(context, &interrupted), top = _Unwind_GetCFA(context);

    if (!address)
        return _URC_END_OF_STACK;
    /* A signal's handler may run on another stack. */
    walk->cacheable &= !interrupted && top > walk->previous_top;
    if (top > walk->base)
        find_slots(walk, top, address);
    walk->previous_top = top;

    address -= !interrupted;
    struct rules_module *module = rules_module_at(address);
    if (!module || !module->is_ours)
        walk->frames[walk->depth++] =
            (struct rules_frame){module, address - (module ? module->bias : 0)};
    return module && walk->depth < FINDINGS_MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* The cache */

static struct cached *first_probe(uintptr_t base)
{
    return &cache[util_mix(0, base) % CACHE_SIZE];
}

static void remember(const struct walk *walk, const struct rules_stack *stack, uint32_t current)
{
    struct cached *first = first_probe(walk->base), *entry = first;

    while (entry < first + CACHE_PROBES && entry->base && entry->generation == current)
        entry++;
    if (entry == first + CACHE_PROBES)
        entry = first + util_mix(0, ++known.evictions) % CACHE_PROBES;
    entry->version |= 1;
    STORE(entry->generation, current);
    STORE(entry->base, walk->base);
    STORE(entry->stack, stack);
    STORE(entry->count, walk->slot_count);
    for (uint32_t i = 0; i < walk->slot_count; i++) {
        STORE(entry->slots[i].place, walk->slots[i]);
        STORE(entry->slots[i].value, *walk->slots[i]);
    }
    entry->version++;
}

/* From the innermost frame outwards, so that a place is read only if it is on this stack. */
static __attribute__((no_sanitize("address"))) bool recall(struct cached *entry, uintptr_t base,
                                                           const struct rules_stack **stack)
{
    uint32_t version = LOAD(entry->version);

    if (LOAD(entry->base) != base || version & 1 || LOAD(entry->generation) != LOAD(generation))
        return false;
    for (uint32_t i = 0, count = LOAD(entry->count); i < count; i++) {
        const uintptr_t *place = LOAD(entry->slots[i].place);
        uintptr_t value = LOAD(entry->slots[i].value);

        if (LOAD(entry->version) != version || *place != value)
            return false;
    }
    *stack = LOAD(entry->stack);
    return LOAD(entry->version) == version;
}

static UTIL_COLD const struct rules_stack *unwind(uintptr_t base)
{
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_frame_lock);
    struct walk *walk = &known.walk;
    uint32_t current = generation;

    /* A signal's handler has interrupted the lock's holder. */
    if (rules_frame_lock.depth)
        return NULL;
    walk->base = base;
    walk->previous_top = walk->depth = walk->slot_count = 0;
    walk->cacheable = true;
    _Unwind_Backtrace(step, walk);
    const struct rules_stack *stack = stack_of(walk);
    if (walk->cacheable)
        remember(walk, stack, current);
    return stack;
}

UTIL_OUT_OF_LINE const struct rules_stack *rules_stack_here(void)
{
    uintptr_t base = (uintptr_t)__builtin_frame_address(0);
    struct cached *first = first_probe(base);
    const struct rules_stack *stack;

    for (struct cached *entry = first; entry < first + CACHE_PROBES; entry++)
        if (recall(entry, base, &stack))
            return stack;
    stack = unwind(base);
    /* No tail call: the places are those of this frame and its callers. */
    __asm__ volatile("" : "+r"(stack));
    return stack;
}
