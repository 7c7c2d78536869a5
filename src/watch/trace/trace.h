/* What `verbena trace` makes of the journals: lines as they happen, a summary, and a timeline. */
#pragma once

#include <stdio.h>

#include "watch/collector/collector.h"

#define TRACE_LEAST_SIZE (UINT64_C(64) << 10)
#define TRACE_USUAL_SIZE (UINT64_C(64) << 20)
#define TRACE_MOST_SIZE (UINT64_C(1) << 30)

struct trace_options {
    FILE *lines; /* for calls, failures and the summary */
    bool calls;
    uint64_t timeline_size; /* in bytes; 0 for no timeline */
};

/* Sets the collector's wishes and functions, so that it feeds the trace. */
struct trace *trace_start(const struct trace_options *options, struct collector *collector);

/* These three are for when the collector has returned. Write errors are left in the stream. */
void trace_print_summary(struct trace *trace);
void trace_write_json(struct trace *trace, FILE *out);

struct trace_timeline_result {
    uint64_t bytes;
    uint64_t requests, requests_left_out, calls_left_out;
};

/* Chrome's JSON trace format, in at most `timeline_size` bytes. */
struct trace_timeline_result trace_write_timeline(struct trace *trace, FILE *out);

void trace_free(struct trace *trace);
