/* A connection from a process to itself, for programs in other languages. Failures end it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Registers `size` bytes at each of the two, which must not move. */
void traffic_open(void *source, void *target, size_t size);

/* Starts an RDMA write from the source to the target; the second waits for it. */
void traffic_start(void);
void traffic_finish(void);

/* Whether a write to memory that has been unmapped ends in a completion error. */
bool traffic_survives_lost_memory(void);
