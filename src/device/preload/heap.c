/*
 * glibc's malloc gives pages back without calling any function that we could replace. A block with
 * a mapping of its own goes when it is freed, which we can see. An arena shrinks whenever any block
 * in it is freed, which we cannot; so once a region lies in an arena, we stop arenas from
 * shrinking, and give their free pages back ourselves.
 *
 * That hides a program's mistake. So under `check` the main arena may shrink, as the break shows
 * afterwards. Until then a region reaches at most the blocks that it would reach in a held arena.
 * It has to shrink in earnest: registration caches listen for that, and then drop their regions.
 *
 * Other allocators call munmap and madvise, and need nothing here.
 */
#include <link.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/unmapping/chunk.h"
#include "common/util/sys.h"
#include "device/preload/watch.h"
#include "device/verbs/notice.h"

/* glibc's own names, by which programs that replace malloc pass their calls on. */
void *__libc_malloc(size_t size);
void *__libc_realloc(void *block, size_t size);
void __libc_free(void *block);

enum {
    /* The size and alignment of the heaps in a thread's arena. */
    HEAP_SIZE = 64 << 20,
    MIN_MMAP_THRESHOLD = 128 << 10,
    MAX_MMAP_THRESHOLD = HEAP_SIZE / 2,

    /* A thread looks for free pages when it has freed this much, and takes them in pieces. */
    TRIM_INTERVAL = 32 << 20,
    MIN_PIECE = 4 << 20,
    SPARED_PIECES = 2, /* malloc, too, keeps twice its threshold for the next blocks */
    MAX_PIECES = 1 << 16,
};

/* How such a heap begins. */
struct heap_header {
    uintptr_t arena, previous;
    size_t size, accessible;
};

static struct preload_heap *const heap = &preload_watch.heap;

static __thread struct {
    volatile bool resolving;
    ssize_t freed; /* since this thread last trimmed */
} self __attribute__((tls_model("initial-exec")));

/* dlsym frees memory, and that call must not start another. Its block is left alone. */
static void (*next_free(void))(void *)
{
    if (UTIL_UNLIKELY(!atomic_load_explicit(&heap->next_free, memory_order_relaxed)) &&
        !self.resolving) {
        self.resolving = true;
        heap->next_free = PRELOAD_NEXT(free);
        self.resolving = false;
    }
    return atomic_load_explicit(&heap->next_free, memory_order_relaxed);
}

/* Ahead of the other look-ups, whose errors free memory. */
__attribute__((constructor(101))) static void resolve_free(void)
{
    next_free();
}

/* Chunks */

static bool is_glibc_block(const void *block)
{
    return atomic_load_explicit(&heap->is_glibc, memory_order_relaxed) && block;
}

/* Whose malloc it is */

/*
 * Whether the functions behind ours are glibc's, or a profiler's that pass its blocks on. An
 * allocator that was preloaded before us keeps every call, so that we see none of its blocks.
 */
static bool next_deals_in_chunks(void)
{
    size_t page = (size_t)getpagesize();

    if (preload_code_is_in((void *)next_free(), "libc.so"))
        return true;
    /* volatile, or the compiler objects to a look before the block */
    void *volatile block = PRELOAD_NEXT(malloc)(HEAP_SIZE);
    bool is_chunk = (uintptr_t)block % page == UNMAPPING_CHUNK_HEADER &&
                    unmapping_chunk_is_mapped(block) &&
                    unmapping_chunk_size(block) == HEAP_SIZE + page;
    next_free()(block);
    return is_chunk;
}

/* The heap follows the program's own file, which is the first that the loader lists. */
static int find_first_break(struct dl_phdr_info *info, size_t size UTIL_UNUSED,
                            void *context UTIL_UNUSED)
{
    uintptr_t end = 0;

    for (size_t i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_LOAD)
            end = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr + info->dlpi_phdr[i].p_memsz;
    /* Not so when the loader was run as a command. */
    heap->first_break = end > (uintptr_t)PRELOAD_NEXT(sbrk)(0) ? 0 : end;
    return 1;
}

static bool environment_sets(const char *variable, const char *tunable)
{
    const char *tunables = getenv("GLIBC_TUNABLES");

    return getenv(variable) || (tunables && strstr(tunables, tunable));
}

/* Threads may do this side by side. One that waited for another might hold the loader's lock. */
static void examine(void)
{
    if (environment_sets("MALLOC_MMAP_THRESHOLD_", "mmap_threshold"))
        heap->program_sets_threshold = true;
    if (environment_sets("MALLOC_MMAP_MAX_", "mmap_max"))
        heap->program_keeps_memory = true;
    dl_iterate_phdr(find_first_break, NULL);
    if (next_deals_in_chunks())
        heap->is_glibc = true;
    heap->examined = true;
}

/* Arenas */

static int tune(int parameter, int value)
{
    return PRELOAD_NEXT(mallopt)(parameter, value);
}

/* malloc learns to take blocks of a size that was freed from an arena, but not after any mallopt.
 */
static void set_mmap_threshold(size_t size)
{
    heap->mmap_threshold = size;
    if (heap->trimming_is_off && !heap->program_sets_threshold)
        tune(M_MMAP_THRESHOLD, (int)size);
}

static bool in_main_arena(uintptr_t start, size_t length)
{
    return start < (uintptr_t)PRELOAD_NEXT(sbrk)(0) && start + length > heap->first_break;
}

/* Sets *first to whether that heap is known to be the arena's first, which is never unmapped. */
static bool in_thread_arena(uintptr_t address, bool *first)
{
    uintptr_t base = address - address % HEAP_SIZE;
    struct heap_header header = {0};
    struct iovec to = {&header, sizeof(header)}, from = {(void *)base, sizeof(header)};

    /* There may be nothing to read, and a fault would stop a debugger. */
    *first = false;
    if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0)
        return errno != EFAULT;
    *first = !header.previous;
    return header.arena && header.previous % HEAP_SIZE == 0 && address - base < header.size &&
           header.size <= header.accessible && header.accessible <= HEAP_SIZE;
}

bool preload_hold_heap(const void *address, size_t length)
{
    uintptr_t start = (uintptr_t)address;
    bool first = true;

    if (!heap->examined)
        examine();
    if (!heap->is_glibc)
        return false;
    bool in_main = in_main_arena(start, length);

    if (in_main && verbs_is_checked()) {
        heap->break_is_watched = true;
        return true;
    }
    if (!in_main && !in_thread_arena(start, &first))
        return false;
    if (!heap->trimming_is_off) {
        tune(M_TRIM_THRESHOLD, -1);
        heap->trimming_is_off = true;
        set_mmap_threshold(UTIL_MAX((size_t)heap->mmap_threshold, (size_t)MIN_MMAP_THRESHOLD));
    }
    /* A further heap is unmapped when it is empty, unless the arena wants this much room. */
    if (!first && !heap->heaps_stay) {
        tune(M_TOP_PAD, HEAP_SIZE);
        heap->heaps_stay = true;
    }
    return true;
}

/* Discards a block's whole pages, but for its first word's. Returns whether it could. */
static bool discard(void *block, size_t size)
{
    size_t page = (size_t)getpagesize();
    uintptr_t start = util_align((uintptr_t)block + sizeof(void *), page);
    size_t length = ((uintptr_t)block + size - start) / page * page;

    return !verbs_pages_in_use(start, length) && !madvise((void *)start, length, MADV_DONTNEED);
}

/*
 * Gives back the large free parts of this thread's arena that no region has, and returns whether
 * there were any. We allocate them first, so that no other thread can meanwhile. A piece is above
 * the threshold, so malloc maps one when the arena has no more.
 */
static UTIL_COLD bool trim(void)
{
    size_t threshold = heap->program_sets_threshold ? MAX_MMAP_THRESHOLD : heap->mmap_threshold;
    size_t size = UTIL_MAX(threshold, (size_t)MIN_PIECE), count = 0;
    void *top = PRELOAD_NEXT(sbrk)(0), *pieces = NULL;
    bool discarded = false;
    UTIL_KEEP_ERRNO;

    for (void *piece; count < MAX_PIECES && (piece = PRELOAD_NEXT(__libc_malloc)(size)); count++) {
        *(void **)piece = pieces;
        pieces = piece;
        if (unmapping_chunk_is_mapped(piece) || PRELOAD_NEXT(sbrk)(0) != top)
            break;
        discarded |= count >= SPARED_PIECES && discard(piece, size);
    }
    for (void *piece; (piece = pieces); PRELOAD_NEXT(__libc_free)(piece))
        pieces = *(void **)piece;
    /* The next look costs as much, so it waits the longer. */
    self.freed = -(ssize_t)(count * size / 16);
    return discarded;
}

static bool gives_pages_back(void)
{
    return heap->trimming_is_off && !heap->program_keeps_memory;
}

PRELOAD_EXPORT int mallopt(int parameter, int value)
{
    if (parameter == M_MMAP_THRESHOLD)
        heap->program_sets_threshold = true;
    if ((parameter == M_TRIM_THRESHOLD && value < 0) || (parameter == M_MMAP_MAX && !value))
        heap->program_keeps_memory = true;
    if ((parameter == M_TRIM_THRESHOLD && heap->trimming_is_off) ||
        (parameter == M_TOP_PAD && heap->heaps_stay))
        return 1;
    return tune(parameter, value);
}

PRELOAD_EXPORT int malloc_trim(size_t room)
{
    if (!verbs_page_map.in_heaps)
        return PRELOAD_NEXT(malloc_trim)(room);
    return gives_pages_back() && trim();
}

/* free and realloc */

static UTIL_OUT_OF_LINE void before_unmapping(const void *block)
{
    size_t length;
    uintptr_t start = unmapping_chunk_mapping(block, &length);

    verbs_pages_lose(start, length);
    if (length > heap->mmap_threshold && length <= MAX_MMAP_THRESHOLD)
        set_mmap_threshold(length);
}

static bool break_is_watched(void)
{
    return UTIL_UNLIKELY(atomic_load_explicit(&heap->break_is_watched, memory_order_relaxed));
}

static void lose_above_break(uintptr_t old_break, uint64_t serial)
{
    uintptr_t start = util_align(unmapping_known_break(), (size_t)getpagesize());

    if (start < old_break)
        verbs_pages_lose_older(start, old_break - start, serial);
}

static UTIL_OUT_OF_LINE void free_watching_break(void (*next)(void *), void *block)
{
    uint64_t serial = verbs_pages_serial();
    uintptr_t old_break = unmapping_known_break();

    next(block);
    lose_above_break(old_break, serial);
}

static void *realloc_with(void *(*next)(void *, size_t), void *block, size_t size)
{
    if (!break_is_watched())
        return next(block, size);
    uint64_t serial = verbs_pages_serial();
    uintptr_t old_break = unmapping_known_break();
    void *result = next(block, size);

    lose_above_break(old_break, serial);
    return result;
}

static inline void free_with(void (*next)(void *), void *block)
{
    bool trims = false;

    if (is_glibc_block(block)) {
        if (UTIL_UNLIKELY(unmapping_chunk_is_mapped(block)))
            before_unmapping(block);
        else
            trims = (self.freed += (ssize_t)unmapping_chunk_size(block)) >= TRIM_INTERVAL;
    }
    if (break_is_watched())
        free_watching_break(next, block);
    else if (UTIL_LIKELY(next))
        next(block);
    if (UTIL_UNLIKELY(trims)) {
        self.freed = 0;
        if (gives_pages_back())
            trim();
    }
}

PRELOAD_EXPORT void free(void *block)
{
    free_with(next_free(), block);
}

PRELOAD_EXPORT void __libc_free(void *block)
{
    free_with(PRELOAD_NEXT(__libc_free), block);
}

static bool is_registered_mapping(const void *block)
{
    size_t length;

    if (UTIL_LIKELY(!is_glibc_block(block) || !unmapping_chunk_is_mapped(block)))
        return false;
    uintptr_t start = unmapping_chunk_mapping(block, &length);
    return verbs_pages_in_use(start, length);
}

/*
 * In place of the mremap that libc would make, of which we could not tell beforehand what it does.
 * The new block comes from the old one's allocator, which need not be the program's malloc.
 */
static UTIL_OUT_OF_LINE void *resize_mapped(void *block, size_t size, void *(*allocate)(size_t),
                                            void (*release)(void *))
{
    size_t usable = unmapping_chunk_size(block) - UNMAPPING_CHUNK_HEADER;

    if (size && size <= usable)
        return block;
    void *moved = size ? allocate(size) : NULL;
    if (size && !moved)
        return NULL;
    if (moved)
        memcpy(moved, block, usable);
    free_with(release, block);
    return moved;
}

PRELOAD_EXPORT void *realloc(void *block, size_t size)
{
    if (is_registered_mapping(block))
        return resize_mapped(block, size, PRELOAD_NEXT(malloc), next_free());
    return realloc_with(PRELOAD_NEXT(realloc), block, size);
}

PRELOAD_EXPORT void *__libc_realloc(void *block, size_t size)
{
    if (is_registered_mapping(block))
        return resize_mapped(block, size, PRELOAD_NEXT(__libc_malloc), PRELOAD_NEXT(__libc_free));
    return realloc_with(PRELOAD_NEXT(__libc_realloc), block, size);
}
