/* A finding as the command holds it: with names in place of addresses. */
#pragma once

#include "watch/findings/layout.h"

enum {
    REPORT_MOST_FRAMES = 96 /* inlined ones too */
};

/* Its texts are safe on a terminal, and belong to the report_symbols that made it. */
struct report_frame {
    const char *function, *file; /* NULL if not known */
    int line;                    /* or 0 */
    const char *library;         /* the path of the library or program; NULL if not known */
    uint64_t offset;             /* in that file, as addr2line takes it */
    bool replaced;               /* the file at that path is not the one that ran */
};

struct report_stack {
    char what[FINDINGS_MAX_WHAT];
    unsigned count;
    struct report_frame frames[REPORT_MOST_FRAMES]; /* the innermost first */
};

struct report_finding {
    const struct rule *rule;
    enum rule_severity severity;
    const char *text;
    int pid;
    const char *program;
    unsigned stack_count;
    struct report_stack stacks[FINDINGS_MAX_STACKS];
};
