/* `verbena analyze`: reads captures, and reports on their connections. */
#pragma once

#include "inspect/analysis/wording.h"
#include "inspect/filter.h"

struct inspect_analyze_options {
    const char *paths[INSPECT_FILES_MAX];
    unsigned count;
    const char *html; /* or NULL; "-" is standard output, instead of the usual report */
    uint16_t roce_port;
    unsigned link_gbits; /* or 0 */
    bool json;
};

/*
 * Counts the findings of each severity in `found`. A file that is damaged part of the way is still
 * reported on, before the failure is returned.
 */
bool inspect_analyze(struct inspect_filter *filter, const struct inspect_analyze_options *options,
                     size_t found[INSPECT_ERROR + 1], struct inspect_problem *problem);

/* Whether it is a regular file with binary data, as every capture is, compressed or not. */
bool inspect_may_be_capture(const char *path);
