/* System calls by number. It has a file to itself, since a call from within it would not be direct.
 */
#include <stdarg.h>
#include <unistd.h>

#include "device/preload/watch.h"

long preload_next_syscall(long number, const long word[6])
{
    return PRELOAD_NEXT(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}

/* Like libc's, it reads six arguments however many there are. */
PRELOAD_EXPORT long syscall(long number, ...)
{
    long word[6];
    va_list rest;

    va_start(rest, number);
    for (size_t i = 0; i < UTIL_COUNT(word); i++)
        word[i] = va_arg(rest, long);
    va_end(rest);
    return verbs_page_map.count ? preload_watched_syscall(number, word)
                                : preload_next_syscall(number, word);
}
