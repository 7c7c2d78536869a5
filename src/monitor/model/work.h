/* What only the watch layer counts: a traced program's operations, and their latency. */
#pragma once

#include "monitor/model/model.h"

/* It starts with enum counters_operation. */
enum monitor_work_counter {
    MONITOR_READ_BYTES = COUNTERS_OPERATIONS, /* the part of rx_payload_bytes that Reads fetched */
    MONITOR_LATENCY_COUNT,
    MONITOR_LATENCY_SUM, /* in nanoseconds */
    MONITOR_LATENCY_BUCKET,
    MONITOR_WORK_COUNTERS = MONITOR_LATENCY_BUCKET + COUNTERS_LATENCY_BUCKETS,
};

/* As a row's totals and rates. */
struct monitor_work {
    uint64_t total[MONITOR_WORK_COUNTERS];
    double rate[MONITOR_WORK_COUNTERS];
};

extern const char *const monitor_operation_names[COUNTERS_OPERATIONS];

/* The row's work. A new one has every count unknown. */
struct monitor_work *monitor_work_of(struct monitor_row *row);

/* Adds a process's counters to a row: those that their origin can know, and no other counts. */
void monitor_row_take(struct monitor_row *row, enum counters_origin origin,
                      const struct counters_set *counts);

/* Does nothing if `row` has no work. */
void monitor_work_add(struct monitor_row *sum, const struct monitor_row *row);

/* The rest give a total or, with `rate`, a figure of the last interval; NAN if it is unknown. */
double monitor_work_value(const struct monitor_row *row, int counter, bool rate);

/* Operations of the kinds below `end`: COUNTERS_RECEIVE for requests, COUNTERS_OPERATIONS for all.
 */
double monitor_work_operations(const struct monitor_row *row, int end, bool rate);

/* In seconds. A quantile is estimated from buckets, and so is within a factor of two. */
double monitor_latency_mean(const struct monitor_row *row, bool rate);
double monitor_latency_quantile(const struct monitor_row *row, double quantile, bool rate);
double monitor_latency_bucket_end(int bucket);
