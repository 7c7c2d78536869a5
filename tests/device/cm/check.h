/* Shared by the CM's test programs. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

/* Ends the program, with errno's text, unless the condition holds. */
#define CHECK(condition)                               \
    do {                                               \
        if (!(condition)) {                            \
            perror(#condition);                        \
            fprintf(stderr, "at line %d\n", __LINE__); \
            exit(1);                                   \
        }                                              \
    } while (0)
