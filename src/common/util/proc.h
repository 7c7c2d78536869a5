/* Small files of /proc and /sys. As sys.h, it allocates nothing and leaves errno alone. */
#pragma once

#include <sys/types.h>

#include "common/util/base.h"

/*
 * Reads as much as fits of the file whose path the format gives, and drops its last newline.
 * Returns false, with the text empty, if that leaves nothing.
 */
bool util_read_file(char *text, size_t size, const char *format, ...) UTIL_PRINTF(3, 4);

/*
 * The state's letter in /proc/PID/stat, or 0 if there is no such process. A `pid` of 0 is the
 * caller's, and `parent` may be NULL.
 */
char util_process_state(pid_t pid, pid_t *parent);

/* The process that a thread belongs to, or 0. */
pid_t util_process_of_thread(pid_t thread);
