/*
 * Memory that is shared with another process through a file, which is sealed so that neither side
 * can cut it from under the other. The calls are no cancellation points.
 */
#pragma once

#include <stddef.h>

/* Returns a file of zeros, or a negative errno. */
int util_sealed_file(const char *name, size_t size);

/* Returns zeroed memory, and its file in *fd; or NULL with errno set, and -1. */
void *util_sealed_create(const char *name, size_t size, int *fd);

/* Maps another process's file. Returns NULL unless it is sealed and of this size. */
void *util_sealed_map(int fd, size_t size, int protection);
