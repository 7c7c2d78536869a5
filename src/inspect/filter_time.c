/* The filter's terms for time. */
#include <ctype.h>
#include <time.h>

#include "common/util/clock.h"
#include "inspect/filter_terms.h"

#define EPOCH_MIN 100000000 /* seconds: no capture lasts three years */
#define HOUR (3600 * UTIL_SECOND)

/* Reads ".25" as 250,000,000, and nothing as 0. Returns the place after it. */
static const char *parse_fraction(const char *at, uint64_t *nanoseconds)
{
    *nanoseconds = 0;
    if (*at != '.' || !isdigit((unsigned char)at[1]))
        return at;
    for (uint64_t unit = UTIL_SECOND / 10; isdigit((unsigned char)*++at); unit /= 10)
        *nanoseconds += (uint64_t)(*at - '0') * unit;
    return at;
}

/* Returns the place after it, or NULL. */
static const char *parse_moment(const char *text, struct inspect_moment *moment)
{
    struct tm parts = {.tm_isdst = -1};
    const char *date_end = strptime(text, "%Y-%m-%dT", &parts);
    const char *clock = date_end ? date_end : text;
    const char *at = strptime(clock, "%H:%M:%S", &parts);
    uint64_t seconds, fraction;

    if (!at) {
        parts.tm_sec = 0;
        at = strptime(clock, "%H:%M", &parts);
    }
    if (at && date_end) {
        moment->base = INSPECT_SINCE_EPOCH;
        seconds = (uint64_t)mktime(&parts);
    } else if (at) {
        moment->base = INSPECT_SINCE_MIDNIGHT;
        seconds = (uint64_t)parts.tm_hour * 3600 + (uint64_t)parts.tm_min * 60 + parts.tm_sec;
    } else if (!date_end && (isdigit((unsigned char)*text) || *text == '.')) {
        char *end;

        seconds = strtoull(text, &end, 10);
        moment->base = seconds < EPOCH_MIN ? INSPECT_SINCE_FIRST : INSPECT_SINCE_EPOCH;
        at = end;
    } else {
        return NULL;
    }
    at = parse_fraction(at, &fraction);
    moment->time = seconds * UTIL_SECOND + fraction;
    return seconds <= UINT32_MAX && at != text ? at : NULL;
}

bool inspect_parse_time(struct inspect_term *term, const char *value)
{
    struct inspect_moment *from = &term->times[0], *to = &term->times[1];
    uint64_t ends = term->keyword->constant;

    *from = (struct inspect_moment){INSPECT_SINCE_EPOCH, 0};
    *to = (struct inspect_moment){INSPECT_SINCE_EPOCH, UINT64_MAX};
    value = parse_moment(value, ends & INSPECT_TIME_FROM ? from : to);
    if (value && ends == (INSPECT_TIME_FROM | INSPECT_TIME_TO)) {
        value = *value == '-' ? parse_moment(value + 1, to) : NULL;
        if (from->base == to->base && from->base != INSPECT_SINCE_MIDNIGHT && from->time > to->time)
            return false;
    }
    return value && !*value;
}

/* The first such time of day after `earliest`. */
static uint64_t time_of_day(uint64_t since_midnight, uint64_t earliest)
{
    time_t second = (time_t)(earliest / UTIL_SECOND);

    for (int day = 0;; day++) {
        struct tm parts;

        localtime_r(&second, &parts);
        parts.tm_mday += day;
        parts.tm_hour = (int)(since_midnight / HOUR);
        parts.tm_min = 0;
        parts.tm_sec = (int)(since_midnight % HOUR / UTIL_SECOND);
        parts.tm_isdst = -1;

        uint64_t time = (uint64_t)mktime(&parts) * UTIL_SECOND + since_midnight % UTIL_SECOND;

        if (time > earliest || day)
            return time;
    }
}

static uint64_t earlier_by(uint64_t time, uint64_t span)
{
    return time - UTIL_MIN(time, span);
}

/* A span of the day is the first that the capture reaches. A single time is at most 12 h past. */
void inspect_anchor_time(struct inspect_term *term, uint64_t start)
{
    struct inspect_moment *from = &term->times[0], *to = &term->times[1];

    if (from->base == INSPECT_SINCE_MIDNIGHT && to->base == INSPECT_SINCE_MIDNIGHT) {
        to->time = time_of_day(to->time, start);
        from->time = time_of_day(from->time, earlier_by(to->time, 24 * HOUR));
        return;
    }
    for (struct inspect_moment *moment = from; moment <= to; moment++) {
        if (moment->base == INSPECT_SINCE_FIRST)
            moment->time += start;
        else if (moment->base == INSPECT_SINCE_MIDNIGHT)
            moment->time = time_of_day(moment->time, earlier_by(start, 12 * HOUR));
    }
}

bool inspect_test_time(const struct inspect_term *term, const struct inspect_event *event)
{
    return event->time >= term->times[0].time && event->time < term->times[1].time;
}
