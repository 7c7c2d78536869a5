/* Suppressions: lines of the form RULE function PATTERN, or RULE library PATTERN. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "watch/report/finding.h"

/* What a report prints before the line. A file may keep it. */
#define REPORT_SUPPRESS_LABEL "To suppress it:"

struct report_suppression {
    struct report_suppression *next;
    char *rule, *pattern;
    bool library; /* or else function */
    const char *file;
    unsigned line;
    uint64_t used; /* for the caller to count */
};

/* A zeroed one is empty. */
struct report_suppressions {
    struct report_suppression *first, *last;
    char problem[PATH_MAX + 512]; /* after a failure: a line for a person */
};

/* Adds a file's lines. `path` must outlast them. Returns whether all of them made sense. */
bool report_suppressions_read(struct report_suppressions *all, const char *path);

/* The same for those that come with Verbena, whose `file` is NULL. */
bool report_suppressions_add_shipped(struct report_suppressions *all);

void report_suppressions_free(struct report_suppressions *all);

/* The first that matches a frame of any of the finding's stacks, or NULL. */
struct report_suppression *report_suppressions_match(const struct report_suppressions *all,
                                                     const struct report_finding *finding);

/* Prints the line, without its newline, that would suppress `finding` and little else. */
void report_suggest_suppression(FILE *out, const struct report_finding *finding);
