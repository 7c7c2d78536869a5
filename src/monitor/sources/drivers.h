/* The table of drivers.c, for counters.c. */
#pragma once

#include "monitor/sources/sources.h"

#define MONITOR_NO_RECIPE UINT8_MAX

/*
 * One way to get a common counter: the sum of those of `names` that the port has, on all legs. A #
 * stands for a priority.
 */
struct monitor_recipe {
    enum monitor_counter counter;
    enum monitor_folder folder;
    uint8_t unit;
    uint8_t bits; /* an InfiniBand counter of this width stops at its maximum; 0 for others */
    const char *names[4];
    bool any_priority; /* with no #, a name is of PFC and not of link-wide pause */
};

extern const struct monitor_recipe monitor_recipes[];
extern const size_t monitor_recipe_count; /* below MONITOR_NO_RECIPE */
