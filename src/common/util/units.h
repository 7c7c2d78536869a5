/* Numbers with units, as people type and read them. */
#pragma once

#include "common/util/base.h"

/* The nanoseconds in a unit of time, such as us, s, min or days, in either case; 0 if it is none.
 */
uint64_t util_time_unit(const char *name, size_t length);

/* Returned by value, so that it can stand in an argument list. */
struct util_quantity {
    char text[32];
};

/* Three significant digits, and the largest of `units`, each `step` times the last, that leaves 1.
 */
struct util_quantity util_scaled_text(double value, double step, const char *const *units,
                                      size_t count);

/* "512 B" or "1.5 MiB" */
struct util_quantity util_size_text(double bytes);

/* "250 ns" or "1.5 ms" */
struct util_quantity util_duration_text(uint64_t nanoseconds);

/* As tcpdump: millions of bytes, or with a suffix KiB, MiB or GiB. Returns 0 for anything else. */
uint64_t util_parse_size(const char *text);
