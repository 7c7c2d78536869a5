/* How every test program checks a condition. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* If set, it is called after a failure has been printed. It need not return. */
__attribute__((weak)) void (*check_on_failure)(void);

static inline _Noreturn void check_fail(const char *file, int line, const char *message)
{
    fflush(stdout);
    fprintf(stderr, "%s:%d: %s\n", basename(file), line, message);
    if (check_on_failure)
        check_on_failure();
    exit(1);
}

static inline _Noreturn void check_false(const char *file, int line, const char *condition)
{
    char message[512];

    snprintf(message, sizeof(message), "%s is false (errno: %s)", condition, strerror(errno));
    check_fail(file, line, message);
}

/* Ends the program with 1 unless the condition holds. */
#define CHECK(condition) ((condition) ? (void)0 : check_false(__FILE__, __LINE__, #condition))
