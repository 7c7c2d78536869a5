/* What the files of this folder share. */
#pragma once

#include "common/counters/counters.h"

/* The writer's memory, which is mapped on first use. NULL if there is none to be had. */
struct counters_layout *counters_memory(struct counters *counters);

/* Copies the writer's memory into `fd`, and maps `fd` in its place. */
int counters_move_to(struct counters *counters, int fd);

/* Starts from zero, in private memory. */
void counters_reset(struct counters *counters);
