/* Turns another process's addresses into functions, files and lines. It reads only local files. */
#pragma once

#include "watch/report/finding.h"

struct report_module {
    const char *path;
    const uint8_t *build_id;
    size_t build_id_length; /* 0 if it has none */
    int pid;                /* of a process that may still have it loaded */
};

struct report_symbols;

/* It takes DEBUGINFOD_URLS out of the environment when first used. */
struct report_symbols *report_symbols_new(void);
void report_symbols_free(struct report_symbols *symbols);

/*
 * Adds to `stack` the frames of the instruction at `offset`: one for the function, and before that
 * one for each function that is inlined there. `module` is NULL for code that is in no file.
 */
void report_symbols_resolve(struct report_symbols *symbols, const struct report_module *module,
                            uint64_t offset, struct report_stack *stack);

/* Leaves the program's own frames: not those inside the verb, nor libc's before main. */
void report_stack_trim(struct report_stack *stack);
