/*
 * What a source held when it was posted. A small one is copied, which tells the very bytes that
 * change. A large one is hashed in blocks, and of a huge one only so many blocks, evenly spread.
 */
#include <string.h>
#include <sys/uio.h>

#include "common/util/sys.h"
#include "watch/rules/memory/owned.h"

enum {
    LARGEST_COPY = 64 << 10,
    ALL_COPIES = 64 << 20,
    BLOCK = 4096,
    MOST_BLOCKS = 4096,
};

static size_t copied;

/* The last bytes that were read. */
static struct {
    uintptr_t start, end;
    uint8_t bytes[LARGEST_COPY];
} window;

static size_t length_of(const struct rules_span *span)
{
    return span->range.end - span->range.start;
}

/* Memory can go in ways that no wrapper sees, so it is never read directly. */
static bool fetch(void *to, uintptr_t from, size_t length)
{
    if (rules_memory.read)
        return rules_memory.read(to, (const void *)from, length);
    struct iovec local = {to, length}, remote = {(void *)from, length};
    long got =
        util_syscall(SYS_process_vm_readv, watch_thread(), (long)&local, 1, (long)&remote, 1);

    if (got == -EPERM || got == -ENOSYS)
        rules_not_applied(RULE_BUFFER_CHANGED, "the process may not call process_vm_readv");
    return got == (long)length;
}

/* The bytes at `address`, or NULL. It may read ahead as far as `limit`. */
static const uint8_t *peek(uintptr_t address, size_t length, uintptr_t limit)
{
    if (address < window.start || address + length > window.end) {
        window.start = address;
        window.end = address + UTIL_MIN(limit - address, sizeof(window.bytes));
        if (!fetch(window.bytes, address, window.end - address))
            return NULL;
    }
    return window.bytes + (address - window.start);
}

/* Hashes */

/* Each step can be undone, so a change within one word always shows. */
static uint64_t hash(const uint8_t *bytes, size_t length)
{
    typedef uint64_t word __attribute__((aligned(1), may_alias));
    const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t lanes[8] = {0}, sum = 0;
    size_t at = 0;

    for (; at + sizeof(lanes) <= length; at += sizeof(lanes))
#pragma GCC unroll 8
        for (size_t i = 0; i < UTIL_COUNT(lanes); i++) {
            uint64_t mixed = (lanes[i] ^ ((const word *)(bytes + at))[i]) * odd;

            lanes[i] = mixed << 29 | mixed >> 35;
        }
    for (size_t i = 0; i < UTIL_COUNT(lanes); i++)
        sum = ((sum << 29 | sum >> 35) ^ lanes[i]) * odd;
    for (; at < length; at++)
        sum = (sum ^ bytes[at]) * odd;
    return sum;
}

static size_t block_count(const struct rules_span *span)
{
    return UTIL_MIN((length_of(span) + BLOCK - 1) / BLOCK, (size_t)MOST_BLOCKS);
}

struct block {
    uintptr_t start, end;
    uint64_t hash;
};

static bool hash_block(const struct rules_span *span, size_t index, struct block *block)
{
    size_t length = length_of(span);
    bool sampled = length > (size_t)MOST_BLOCKS * BLOCK;

    block->start = span->range.start +
                   (sampled ? index * (length - BLOCK) / (MOST_BLOCKS - 1) : index * BLOCK);
    block->end = UTIL_MIN(block->start + BLOCK, span->range.end);
    const uint8_t *bytes =
        peek(block->start, block->end - block->start, sampled ? block->end : span->range.end);

    if (bytes)
        block->hash = hash(bytes, block->end - block->start);
    return bytes;
}

static bool take_hashes(struct rules_span *span)
{
    struct block block;

    for (size_t i = 0; i < block_count(span); i++) {
        if (!hash_block(span, i, &block))
            return false;
        ((uint64_t *)span->shadow)[i] = block.hash;
    }
    return true;
}

static int compare_hashes(const struct rules_span *span, size_t *first, size_t *last)
{
    struct block block;

    for (size_t i = 0; i < block_count(span); i++) {
        if (!hash_block(span, i, &block))
            return -1;
        if (block.hash == ((const uint64_t *)span->shadow)[i] ||
            (block.start < span->exempt_end && span->exempt_start < block.end))
            continue;
        *first = UTIL_MIN(*first, block.start - span->range.start);
        *last = block.end - 1 - span->range.start;
    }
    return *first <= *last;
}

/* Copies */

static void compare_part(const uint8_t *now, const uint8_t *then, size_t from, size_t to,
                         size_t *first, size_t *last)
{
    if (from >= to || UTIL_LIKELY(!memcmp(now + from, then + from, to - from)))
        return;
    while (from < to && now[from] == then[from])
        from++;
    while (from < to && now[to - 1] == then[to - 1])
        to--;
    if (from < to) {
        *first = UTIL_MIN(*first, from);
        *last = to - 1;
    }
}

static int compare_copy(const struct rules_span *span, size_t *first, size_t *last)
{
    uintptr_t start = span->range.start;
    const uint8_t *now = peek(start, length_of(span), span->range.end);
    bool exempts = span->exempt_end;

    if (!now)
        return -1;
    compare_part(now, span->shadow, 0, exempts ? span->exempt_start - start : 0, first, last);
    compare_part(now, span->shadow, exempts ? span->exempt_end - start : 0, length_of(span), first,
                 last);
    return *first <= *last;
}

/* Either */

static size_t shadow_size(const struct rules_span *span)
{
    return span->hashed ? block_count(span) * sizeof(uint64_t) : length_of(span);
}

bool rules_shadow_take(struct rules_span *span)
{
    size_t length = length_of(span);

    if (!span->shadow) {
        span->hashed = length > LARGEST_COPY || copied + length > ALL_COPIES;
        span->shadow = rules_allocate_raw(shadow_size(span));
        if (!span->shadow)
            return false;
        copied += span->hashed ? 0 : length;
    }
    window.end = 0;
    return span->hashed ? take_hashes(span) : fetch(span->shadow, span->range.start, length);
}

void rules_shadow_drop(struct rules_span *span)
{
    if (!span->shadow)
        return;
    copied -= span->hashed ? 0 : length_of(span);
    rules_free(span->shadow, shadow_size(span));
    span->shadow = NULL;
}

int rules_shadow_compare(const struct rules_span *span, size_t *first, size_t *last)
{
    *first = SIZE_MAX;
    *last = 0;
    window.end = 0;
    return (span->hashed ? compare_hashes : compare_copy)(span, first, last);
}
