/* The options that stat, top and export share. */
#pragma once

#include <getopt.h>

#include "monitor/sources/local.h"

enum {
    CLI_SYSFS = 1000,
    CLI_DEVICE_INCLUDE,
    CLI_DEVICE_EXCLUDE
};

/* clang-format off */
#define CLI_LOCAL_OPTIONS                                            \
    {"sysfs", required_argument, NULL, CLI_SYSFS},                   \
    {"device-include", required_argument, NULL, CLI_DEVICE_INCLUDE}, \
    {"device-exclude", required_argument, NULL, CLI_DEVICE_EXCLUDE}
/* clang-format on */

#define CLI_LOCAL_HELP                                                        \
    "  --sysfs DIR             Read adapters from DIR instead of /sys.\n"     \
    "  --device-include REGEX  Read only devices whose whole name matches.\n" \
    "  --device-exclude REGEX  Never read devices whose whole name matches.\n"

/* Each takes optarg, and returns 0 or, having said why, CLI_USAGE. */
int cli_local_option(int option, char **argv, struct monitor_local_options *options);
int cli_pattern_option(const char *name, struct monitor_pattern *pattern, bool hosts);
int cli_duration_option(const char *name, double least, double *seconds);
int cli_count_option(uint64_t *count);
