/* System calls by number. It has a file to itself, since a call from within it would not be direct.
 */
#include <stdarg.h>
#include <unistd.h>

#include "device/preload/preload.h"
#include "device/verbs/pages.h"

/* Like libc's, it reads six arguments however many there are. */
__attribute__((no_sanitize("address"))) PRELOAD_EXPORT long syscall(long number, ...)
{
    long word[6], result;
    va_list rest;

    va_start(rest, number);
    for (size_t i = 0; i < UTIL_COUNT(word); i++)
        word[i] = va_arg(rest, long);
    va_end(rest);
    if (verbs_pages_count &&
        !preload_before_syscall(number, word[0], word[1], word[2], word[3], word[4], &result))
        return result;
    return PRELOAD_NEXT(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
