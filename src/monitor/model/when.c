#include "monitor/model/when.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/util/clock.h"
#include "common/util/units.h"

#define EARLIEST_UNIX_TIME 1e9 /* a smaller bare number is not meant as a date */
#define LATEST_UNIX_TIME 1e11  /* a larger one counts milliseconds, as Grafana's do */

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t");
}

/* Reads numbers with units, and returns what follows them; NULL if there is none. */
static const char *read_duration(const char *text, double *seconds)
{
    const char *rest = NULL;

    for (*seconds = 0; isdigit((unsigned char)*text) || *text == '.'; text = rest) {
        char *end;
        double number = strtod(text, &end);
        const char *name = skip_blanks(end);
        /* Lower case only: to Grafana, M is a month. */
        size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz");
        double nanoseconds = (double)util_time_unit(name, length);

        if (end == text || !nanoseconds || !isfinite(number * nanoseconds))
            return NULL;
        *seconds += number * nanoseconds / UTIL_SECOND;
        rest = skip_blanks(name + length);
    }
    return rest;
}

static bool read_bare_number(const char *text, double *number)
{
    char *end;

    *number = strtod(text, &end);
    return end != text && !*skip_blanks(end) && isfinite(*number) && *number >= 0;
}

bool monitor_parse_duration(const char *text, double *seconds)
{
    if (read_bare_number(text, seconds))
        return true;
    const char *rest = read_duration(skip_blanks(text), seconds);
    return rest && !*rest;
}

static bool read_time_ago(const char *text, double now, double *time)
{
    double seconds;

    if (!strncmp(text, "now", 3)) {
        text = skip_blanks(text + 3);
        *time = now;
        if (*text != '-')
            return !*text;
    }
    const char *rest = read_duration(skip_blanks(text + (*text == '-')), &seconds);
    if (!rest || (*rest && strcmp(rest, "ago") != 0))
        return false;
    *time = now - seconds;
    return true;
}

/* Reads HH:MM[:SS[.FRACTION]], and returns what follows; NULL if it is not there. */
static const char *read_clock(const char *text, struct tm *parts, double *fraction)
{
    const char *rest = strptime(text, "%H:%M", parts);

    if (rest && *rest == ':')
        rest = strptime(rest, ":%S", parts);
    if (rest && *rest == '.') {
        *fraction = strtod(rest, NULL);
        rest += 1 + strspn(rest + 1, "0123456789");
    }
    return rest;
}

static bool read_calendar_time(const char *text, double now, double *time)
{
    time_t today = (time_t)now;
    struct tm parts = {0}, zone = {0};
    double fraction = 0;
    const char *rest = strptime(text, "%Y-%m-%d", &parts);
    bool dated = rest;

    if (!dated) {
        localtime_r(&today, &parts);
        parts.tm_sec = 0;
        rest = read_clock(text, &parts, &fraction);
    } else if (*skip_blanks(rest)) {
        rest = read_clock(rest + (toupper((unsigned char)*rest) == 'T'), &parts, &fraction);
    }
    if (!rest)
        return false;
    rest = skip_blanks(rest);
    bool local = !*rest;
    if (!local && strcasecmp(rest, "UTC") != 0 && strcasecmp(rest, "Z") != 0 &&
        (!(rest = strptime(rest, "%z", &zone)) || *skip_blanks(rest)))
        return false;

    int day = parts.tm_mday;
    parts.tm_isdst = -1;
    *time = (double)(local ? mktime(&parts) : timegm(&parts) - zone.tm_gmtoff) + fraction;
    if (!dated && *time > now)
        *time -= 86400;
    return parts.tm_mday == day; /* 30 February has moved */
}

bool monitor_parse_time(const char *text, double now, double *time)
{
    text = skip_blanks(text);
    if (read_bare_number(text + (*text == '@'), time)) {
        *time /= *time > LATEST_UNIX_TIME ? 1000 : 1;
        return *time >= EARLIEST_UNIX_TIME;
    }
    return read_time_ago(text, now, time) || read_calendar_time(text, now, time);
}

void monitor_sleep(double seconds)
{
    struct timespec span = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};

    if (seconds > 0)
        nanosleep(&span, NULL);
}
