/* Durations and times, as users type them. */
#pragma once

#include <stdbool.h>

/* "1.5" (seconds), "500ms", "5m", "1h30m", "2d". */
bool monitor_parse_duration(const char *text, double *seconds);

/*
 * Gives a Unix time for: "now"; a Unix time; a duration before `now`, as "15m", "-15m", "now-15m"
 * or "15m ago"; "2026-03-01 14:05[:30][Z|+01:00]", with T or a blank, in local time unless a zone
 * is given; "2026-03-01"; or "14:05[:30]", the last time that it was.
 */
bool monitor_parse_time(const char *text, double now, double *time);

void monitor_sleep(double seconds);
