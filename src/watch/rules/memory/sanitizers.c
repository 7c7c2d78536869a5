/*
 * Tells AddressSanitizer and Valgrind which bytes the device may write, so that they report the
 * very line that touches a posted receive's or Read's buffer.
 */
#include <stdlib.h>
#include <string.h>

#include "watch/rules/memory.h"
#include "watch/rules/memory/owned.h"

#define OPTIONAL __attribute__((weak, visibility("default")))

OPTIONAL int __sanitizer_get_ownership(const volatile void *block);
OPTIONAL void __asan_poison_memory_region(const volatile void *address, size_t length);
OPTIONAL void __asan_unpoison_memory_region(const volatile void *address, size_t length);
OPTIONAL void *__asan_region_is_poisoned(void *address, size_t length);
OPTIONAL const char *__asan_locate_address(void *address, char *name, size_t name_size,
                                           void **start, size_t *size);

/* Valgrind's client requests. Their numbers and the instructions that make them are its ABI. */
enum {
    VALGRIND_IS_RUNNING = 0x1001,
    MEMCHECK_NO_ACCESS = 'M' << 24 | 'C' << 16,
    MEMCHECK_DEFINED = MEMCHECK_NO_ACCESS + 2,
};

static struct {
    bool allocator, address, valgrind;
} found;

/* Outside Valgrind the instructions change nothing, and the answer is 0. */
static uintptr_t ask_valgrind(uintptr_t request, uintptr_t address, size_t length)
{
    volatile uintptr_t words[6] = {request, address, length};

#if defined(__x86_64__)
    uintptr_t answer = 0;

    __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi\n"
                     "xchgq %%rbx, %%rbx"
                     : "+d"(answer)
                     : "a"(words)
                     : "cc", "memory");
#else
    register uintptr_t answer __asm__("x3") = 0;
    register volatile uintptr_t *list __asm__("x4") = words;

    __asm__ volatile("ror x12, x12, 3; ror x12, x12, 13; ror x12, x12, 51; ror x12, x12, 61\n"
                     "orr x10, x10, x10"
                     : "+r"(answer)
                     : "r"(list)
                     : "cc", "memory");
#endif
    return answer;
}

/* A sanitizer's library may be loaded for another's sake, behind libc and so with no allocator. */
void rules_find_sanitizers(void)
{
    void *block = calloc(1, 1);

    found.allocator = block && __sanitizer_get_ownership && __sanitizer_get_ownership(block);
    found.address = found.allocator && __asan_poison_memory_region;
    found.valgrind = ask_valgrind(VALGRIND_IS_RUNNING, 0, 0);
    free(block);
}

bool rules_under_valgrind(void)
{
    return ask_valgrind(VALGRIND_IS_RUNNING, 0, 0);
}

bool rules_is_sanitized(void)
{
    return found.allocator || found.valgrind;
}

/* Poison on a stack would outlive the function, and meet the variables of the next. */
bool rules_may_poison(uintptr_t address)
{
    if (!found.address)
        return found.valgrind;
    return strcmp(__asan_locate_address((void *)address, NULL, 0, NULL, NULL), "stack") != 0;
}

void rules_poison(struct rules_span *span)
{
    void *start = (void *)span->range.start;
    size_t length = span->range.end - span->range.start;

    /* What has poison already is not ours to clean afterwards. */
    if (rules_memory.copies_untold || (found.address && __asan_region_is_poisoned(start, length)))
        return;
    span->poisoned = true;
    if (found.address)
        __asan_poison_memory_region(start, length);
    else
        ask_valgrind(MEMCHECK_NO_ACCESS, span->range.start, length);
}

void rules_unpoison(struct rules_span *span)
{
    size_t length = span->range.end - span->range.start;

    if (!span->poisoned)
        return;
    span->poisoned = false;
    if (found.address)
        __asan_unpoison_memory_region((void *)span->range.start, length);
    else
        ask_valgrind(MEMCHECK_DEFINED, span->range.start, length);
}

void rules_unpoison_range(uintptr_t start, uintptr_t end)
{
    if (UTIL_LIKELY(!found.address && !found.valgrind))
        return;
    rules_for_each_span (span, targets, start, end)
        rules_unpoison(span);
}
