#include "common/util/units.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"

#define MINUTE (60 * UTIL_SECOND)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)

uint64_t util_time_unit(const char *name, size_t length)
{
    static const struct {
        char name[8];
        uint64_t size;
    } units[] = {
        {"ns", 1},
        {"us", UTIL_US},
        {"usec", UTIL_US},
        {"\xc2\xb5s", UTIL_US}, /* the micro sign */
        {"\xce\xbcs", UTIL_US}, /* the Greek letter */
        {"ms", UTIL_MS},
        {"msec", UTIL_MS},
        {"s", UTIL_SECOND},
        {"sec", UTIL_SECOND},
        {"second", UTIL_SECOND},
        {"m", MINUTE},
        {"min", MINUTE},
        {"minute", MINUTE},
        {"h", HOUR},
        {"hour", HOUR},
        {"d", DAY},
        {"day", DAY},
        {"w", 7 * DAY},
        {"week", 7 * DAY},
    };

    if (length > 3 && (name[length - 1] | 0x20) == 's')
        length--;
    for (size_t i = 0; i < UTIL_COUNT(units); i++)
        if (strlen(units[i].name) == length && !strncasecmp(name, units[i].name, length))
            return units[i].size;
    return 0;
}

struct util_quantity util_scaled_text(double value, double step, const char *const *units,
                                      size_t count)
{
    struct util_quantity out;
    size_t unit = 0;

    /* What would be rounded up to a whole step is 1 of the next unit. */
    for (; value >= step - 0.5 && unit + 1 < count; unit++)
        value = UTIL_MAX(value / step, 1);
    snprintf(out.text, sizeof(out.text), value >= 100 ? "%.0f%s" : "%.3g%s", value, units[unit]);
    return out;
}

struct util_quantity util_size_text(double bytes)
{
    static const char *const units[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};

    return util_scaled_text(bytes, 1024, units, UTIL_COUNT(units));
}

struct util_quantity util_duration_text(uint64_t nanoseconds)
{
    static const char *const units[] = {" ns", " us", " ms", " s"};

    return util_scaled_text((double)nanoseconds, 1000, units, UTIL_COUNT(units));
}

uint64_t util_parse_size(const char *text)
{
    static const char suffixes[] = "kmg";
    char *end;
    double size = strtod(text, &end);
    const char *suffix = *end ? strchr(suffixes, tolower((unsigned char)*end)) : NULL;

    if (suffix)
        end += 1 + (!strcasecmp(end + 1, "b") || !strcasecmp(end + 1, "ib") ? strlen(end + 1) : 0);
    size *= suffix ? 1 << 10 * (suffix - suffixes + 1) : 1e6;
    return !end[strspn(end, " ")] && size >= 1 && size < 1e18 ? (uint64_t)size : 0;
}
