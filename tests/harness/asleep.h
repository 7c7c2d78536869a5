/* Waiting until another thread has blocked. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#include "harness/check.h"

static inline bool thread_is_asleep(pid_t thread)
{
    char path[64], state = 0;

    snprintf(path, sizeof(path), "/proc/self/task/%d/stat", thread);

    FILE *file = fopen(path, "re");

    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && !fclose(file));
    return state == 'S';
}

/* The thread stores its id just before the call that is to block. Fails if it ends instead. */
static inline void await_asleep(const atomic_int *thread)
{
    for (int tries = 0; !*thread || !thread_is_asleep(*thread); tries++) {
        CHECK(tries < 60000);
        usleep(1000);
    }
}
