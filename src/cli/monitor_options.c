#include "cli/monitor_options.h"

#include "cli/cli.h"
#include "common/util/log.h"
#include "common/util/text.h"
#include "monitor/model/when.h"

#define LONGEST_DURATION 86400

int cli_pattern_option(const char *name, struct monitor_pattern *pattern, bool hosts)
{
    const char *problem = monitor_pattern_compile(pattern, optarg, hosts);

    if (problem)
        return cli_usage("%s '%s': %s", name, optarg, problem);
    if (pattern->misread_range)
        util_log("%s '%s' is read as a regular expression, in which brackets stand for one "
                 "character: [1-12] is 1 or 2%s",
                 name, optarg, hosts ? ". A host list has only names, ranges and commas" : "");
    return 0;
}

int cli_local_option(int option, char **argv, struct monitor_local_options *options)
{
    switch (option) {
    case CLI_SYSFS:
        options->sysfs = optarg;
        return 0;
    case CLI_DEVICE_INCLUDE:
        return cli_pattern_option("--device-include", &options->include, false);
    case CLI_DEVICE_EXCLUDE:
        return cli_pattern_option("--device-exclude", &options->exclude, false);
    default:
        return cli_bad_option(option, argv);
    }
}

int cli_duration_option(const char *name, double least, double *seconds)
{
    if (monitor_parse_duration(optarg, seconds) && *seconds >= least &&
        *seconds <= LONGEST_DURATION)
        return 0;
    return cli_usage("%s takes a duration from %gs to 24h, such as 2, 1.5s or 5m, not '%s'", name,
                     least, optarg);
}

int cli_count_option(uint64_t *count)
{
    if (util_text_number(optarg, UINT32_MAX, count))
        return 0;
    return cli_usage("--count takes a whole number, not '%s'", optarg);
}
