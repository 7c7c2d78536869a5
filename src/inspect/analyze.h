/* `verbena analyze`: reads a capture, and reports on its connections. */
#pragma once

#include "inspect/analysis/wording.h"
#include "inspect/filter.h"

struct inspect_analyze_options {
    const char *html; /* or NULL; "-" is standard output, instead of the usual report */
    bool json;
};

/*
 * Counts the findings of each severity in `found`. A file that is damaged part of the way is still
 * reported on, before the failure is returned.
 */
bool inspect_analyze(struct inspect_source *source, struct inspect_filter *filter,
                     const struct inspect_analyze_options *options, size_t found[INSPECT_ERROR + 1],
                     struct inspect_problem *problem);
