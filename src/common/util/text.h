/* Text that comes from users, peers or other processes. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "common/util/base.h"

/*
 * Copies `length` bytes into `out` as valid UTF-8 that is safe on a terminal: control characters
 * and invalid bytes become \xNN. Cuts at a whole character, always terminates, and returns `out`.
 */
char *util_text_printable(char *out, size_t size, const char *text, size_t length);

/* Whether the start of a file is text, which has no control character below the tab. */
bool util_is_text(const void *start, size_t length);

/* Parses a whole decimal or 0x number of at most `limit`; blanks around it are allowed. */
bool util_text_number(const char *text, uint64_t limit, uint64_t *value);

/* In a function whose last named parameter is `format`: prints its arguments into an array. */
#define UTIL_FORMAT(array, format)                          \
    do {                                                    \
        va_list arguments;                                  \
        va_start(arguments, format);                        \
        vsnprintf(array, sizeof(array), format, arguments); \
        va_end(arguments);                                  \
    } while (0)
