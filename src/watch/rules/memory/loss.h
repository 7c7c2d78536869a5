/* A call that takes memory from the program. No function here needs the lock or changes errno. */
#pragma once

#include "common/unmapping/unmapping.h"
#include "watch/rules/memory/owned.h"

/* Whether a wrapper has anything to do. Until a region exists it must only pass its call on. */
static inline __attribute__((always_inline)) bool rules_memory_in_use(void)
{
    return atomic_load_explicit(&rules_memory.in_use, memory_order_relaxed);
}

struct rules_loss {
    struct unmapping call; /* for the functions of unmapping.h */
    struct rules_taking taking;
    bool certain;
    uint32_t count;
    struct {
        uintptr_t start, end;
    } ranges[4];
};

/*
 * The ranges of a call that is `certain` to succeed are judged at once, so that a finding precedes
 * it. Those of another are only no longer read, until rules_loss_settle.
 */
void rules_loss_begin(struct rules_loss *loss, const char *call, bool certain);
void rules_loss_settle(struct rules_loss *loss, bool failed);

/* For an allocator: bytes are about to go, which may keep their pages. Returns whether any is
 * owned. */
bool rules_bytes_going(uintptr_t start, uintptr_t end);
void rules_bytes_gone(const char *call, uint64_t serial, uintptr_t start, uintptr_t end);
