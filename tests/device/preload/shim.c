/* Preloaded, it is a profiler's malloc. With HEADER, each block that it passes on has one. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

void *__libc_malloc(size_t size);
void __libc_free(void *block);

#ifdef HEADER
#define TAG UINT64_C(0x5eed5eed5eed5eed)

static void *tag(uint64_t *header)
{
    if (header)
        header[1] = TAG;
    return header ? header + 2 : NULL;
}

static void *untag(uint64_t *block)
{
    return block && block[-1] == TAG ? block - 2 : block;
}

void *malloc(size_t size)
{
    return tag(__libc_malloc(size + 2 * sizeof(uint64_t)));
}

void *realloc(void *block, size_t size)
{
    void *(*next)(void *, size_t) = (void *(*)(void *, size_t))dlsym(RTLD_NEXT, "realloc");

    if (untag(block) == block)
        return next(block, size);
    return tag(next(untag(block), size + 2 * sizeof(uint64_t)));
}

void free(void *block)
{
    __libc_free(untag(block));
}
#else
static void (*next_free)(void *);

__attribute__((constructor)) static void find_next(void)
{
    next_free = (void (*)(void *))dlsym(RTLD_NEXT, "free");
}

void free(void *block)
{
    if (next_free)
        next_free(block);
}
#endif
