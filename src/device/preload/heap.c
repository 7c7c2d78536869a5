/*
 * glibc's malloc gives pages back without calling any function that we could replace. A block with
 * a mapping of its own goes when it is freed, which we can see. An arena shrinks whenever any block
 * in it is freed, which we cannot; so once a region lies in an arena, arenas keep their pages.
 *
 * Other allocators call munmap and madvise, and need nothing here.
 */
#include <link.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "device/preload/preload.h"
#include "device/verbs/pages.h"

enum {
    /* In the word before a block, which holds the size of its chunk. */
    CHUNK_IS_MAPPED = 2,
    CHUNK_FLAGS = 7,
    /* The size and alignment of the heaps in a thread's arena. */
    HEAP_SIZE = 64 << 20,
    MAX_MMAP_THRESHOLD = HEAP_SIZE / 2,
};

/* How such a heap begins. */
struct heap_header {
    uintptr_t arena, previous;
    size_t size, accessible;
};

/* What we know of the process's malloc, and have told it. */
static struct {
    atomic_bool is_glibc, trimming_is_off, heaps_stay, program_tunes;
    _Atomic size_t mmap_threshold;
    uintptr_t first_break; /* the main arena lies above it */
} allocator;

/* dlsym frees memory, and that call must not start another. Its block is left alone. */
static void (*next_free(void))(void *)
{
    static __thread volatile bool resolving __attribute__((tls_model("initial-exec")));
    static void (*_Atomic function)(void *);

    if (UTIL_UNLIKELY(!atomic_load_explicit(&function, memory_order_relaxed)) && !resolving) {
        resolving = true;
        function = PRELOAD_NEXT(free);
        resolving = false;
    }
    return atomic_load_explicit(&function, memory_order_relaxed);
}

/* Arenas */

static int tune(int parameter, int value)
{
    return PRELOAD_NEXT(mallopt)(parameter, value);
}

static bool is_tuned_from_outside(void)
{
    const char *tunables = getenv("GLIBC_TUNABLES");

    return getenv("MALLOC_MMAP_THRESHOLD_") || (tunables && strstr(tunables, "mmap_threshold"));
}

static bool in_main_arena(uintptr_t start, size_t length)
{
    return start < (uintptr_t)PRELOAD_NEXT(sbrk)(0) && start + length > allocator.first_break;
}

/* Sets *first to whether that heap is the arena's first, which is never unmapped. */
static bool in_thread_arena(uintptr_t address, bool *first)
{
    uintptr_t base = address - address % HEAP_SIZE;
    struct heap_header heap = {0};
    struct iovec to = {&heap, sizeof(heap)}, from = {(void *)base, sizeof(heap)};

    /* There may be nothing to read, and a fault would stop a debugger. */
    *first = true;
    if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0)
        return errno != EFAULT;
    *first = !heap.previous;
    return heap.arena && heap.previous % HEAP_SIZE == 0 && address - base < heap.size &&
           heap.size <= heap.accessible && heap.accessible <= HEAP_SIZE;
}

static bool hold_heap(const void *address, size_t length)
{
    uintptr_t start = (uintptr_t)address;
    bool first = true;

    if (!in_main_arena(start, length) && !in_thread_arena(start, &first))
        return false;
    if (!allocator.trimming_is_off) {
        allocator.program_tunes = allocator.program_tunes || is_tuned_from_outside();
        tune(M_TRIM_THRESHOLD, -1);
        allocator.trimming_is_off = true;
    }
    /* A further heap is unmapped when it is empty, unless the arena wants this much room. */
    if (!first && !allocator.heaps_stay) {
        tune(M_TOP_PAD, HEAP_SIZE);
        allocator.heaps_stay = true;
    }
    return true;
}

/* The heap follows the program's own file, which is the first that the loader lists. */
static int find_first_break(struct dl_phdr_info *info, size_t size UTIL_UNUSED,
                            void *context UTIL_UNUSED)
{
    for (size_t i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_LOAD)
            allocator.first_break =
                info->dlpi_addr + info->dlpi_phdr[i].p_vaddr + info->dlpi_phdr[i].p_memsz;
    /* Not so when the loader was run as a command. */
    if (allocator.first_break > (uintptr_t)PRELOAD_NEXT(sbrk)(0))
        allocator.first_break = 0;
    return 1;
}

/*
 * Ahead of the other look-ups, whose errors free memory. An allocator that was preloaded before us
 * keeps every call, so that the functions here see none of its blocks.
 */
__attribute__((constructor(101))) static void watch_heap(void)
{
    void *next = (void *)next_free();

    if (!preload_code_is_in(next, "libc.so"))
        return;
    dl_iterate_phdr(find_first_break, NULL);
    verbs_pages_hold_heap = hold_heap;
    allocator.is_glibc = true;
}

PRELOAD_EXPORT int mallopt(int parameter, int value)
{
    if (parameter == M_TRIM_THRESHOLD || parameter == M_TOP_PAD || parameter == M_MMAP_THRESHOLD ||
        parameter == M_MMAP_MAX)
        allocator.program_tunes = true;
    if ((parameter == M_TRIM_THRESHOLD && allocator.trimming_is_off) ||
        (parameter == M_TOP_PAD && allocator.heaps_stay))
        return 1;
    return tune(parameter, value);
}

PRELOAD_EXPORT int malloc_trim(size_t room)
{
    return verbs_pages_in_heaps ? 0 : PRELOAD_NEXT(malloc_trim)(room);
}

/* Blocks with a mapping of their own */

static bool is_mapped(const void *block)
{
    return atomic_load_explicit(&allocator.is_glibc, memory_order_relaxed) && block &&
           ((const size_t *)block)[-1] & CHUNK_IS_MAPPED;
}

/* The chunk starts two words before the block, and the first of them is its offset in the mapping.
 */
static uintptr_t mapping_of(const void *block, size_t *length)
{
    const size_t *chunk = (const size_t *)block - 2;

    *length = chunk[0] + (chunk[1] & ~(size_t)CHUNK_FLAGS);
    return (uintptr_t)chunk - chunk[0];
}

static UTIL_OUT_OF_LINE void before_unmapping(const void *block)
{
    size_t length;
    uintptr_t start = mapping_of(block, &length);

    verbs_pages_lose(start, length);
    /* malloc learns to take blocks of this size from an arena, but not after any mallopt. */
    if (length <= allocator.mmap_threshold || length > MAX_MMAP_THRESHOLD)
        return;
    allocator.mmap_threshold = length;
    if (allocator.trimming_is_off && !allocator.program_tunes)
        tune(M_MMAP_THRESHOLD, (int)length);
}

PRELOAD_EXPORT void free(void *block)
{
    void (*next)(void *) = next_free();

    if (UTIL_UNLIKELY(is_mapped(block)))
        before_unmapping(block);
    if (UTIL_LIKELY(next))
        next(block);
}

/* In place of the mremap that libc would make, of which we could not tell beforehand what it does.
 */
static UTIL_OUT_OF_LINE void *resize_mapped(void *block, size_t size)
{
    size_t length;
    uintptr_t start = mapping_of(block, &length);
    size_t usable = start + length - (uintptr_t)block;

    if (!verbs_pages_in_use(start, length))
        return PRELOAD_NEXT(realloc)(block, size);
    if (size && size <= usable)
        return block;
    void *moved = size ? malloc(size) : NULL;
    if (size && !moved)
        return NULL;
    if (moved)
        memcpy(moved, block, usable);
    before_unmapping(block);
    next_free()(block);
    return moved;
}

PRELOAD_EXPORT void *realloc(void *block, size_t size)
{
    if (UTIL_UNLIKELY(is_mapped(block)))
        return resize_mapped(block, size);
    return PRELOAD_NEXT(realloc)(block, size);
}
