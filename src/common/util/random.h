/* Random numbers: unpredictable ones, and seeded ones that repeat. */
#pragma once

#include <stdint.h>

/* From the kernel, for keys and identifiers. */
uint64_t util_random(void);

/* The next number of the sequence whose state is *seed (SplitMix64). Any seed will do. */
static inline uint64_t util_seeded(uint64_t *seed)
{
    uint64_t mixed = *seed += UINT64_C(0x9e3779b97f4a7c15);

    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return mixed ^ mixed >> 31;
}
