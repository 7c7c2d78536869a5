/*
 * Reads the answer to an instant query, in place. A tree of a large answer costs as much as the
 * query itself, so Jansson gets only strings with escapes, and values to skip.
 */
#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "monitor/model/metrics.h"

struct cursor {
    char *at; /* NULL after an error */
    const char *end;
};

static bool consume(struct cursor *cursor, char expected)
{
    while (cursor->at && isspace((unsigned char)*cursor->at))
        cursor->at++;
    if (!cursor->at || *cursor->at != expected)
        return false;
    cursor->at++;
    return true;
}

static void expect(struct cursor *cursor, char expected)
{
    if (!consume(cursor, expected))
        cursor->at = NULL;
}

/* The caller owns the value, which is NULL after an error. */
static json_t *read_value(struct cursor *cursor)
{
    json_error_t error;
    json_t *value = cursor->at ? json_loadb(cursor->at, cursor->end - cursor->at,
                                            JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error)
                               : NULL;

    cursor->at = value ? cursor->at + error.position : NULL;
    return value;
}

static const char *read_string(struct cursor *cursor)
{
    expect(cursor, '"');
    if (!cursor->at)
        return "";
    char *start = cursor->at, *stop = start + strcspn(start, "\"\\");
    if (*stop == '"') {
        *stop = '\0';
        cursor->at = stop + 1;
        return start;
    }
    /* Without its escapes, a string is never longer. */
    cursor->at = --start;
    json_t *value = read_value(cursor);
    if (value)
        memcpy(start, json_string_value(value), json_string_length(value) + 1);
    json_decref(value);
    return cursor->at ? start : "";
}

/* Steps to the next member of an open object, and returns its key; NULL at the end. */
static const char *next_key(struct cursor *cursor)
{
    if (!cursor->at || consume(cursor, '}'))
        return NULL;
    consume(cursor, ',');
    const char *key = read_string(cursor);
    expect(cursor, ':');
    return key;
}

/* Opens an object, and steps to the value of one of its members. */
static void enter(struct cursor *cursor, const char *wanted)
{
    expect(cursor, '{');
    for (const char *key; (key = next_key(cursor)); json_decref(read_value(cursor)))
        if (!strcmp(key, wanted))
            return;
    cursor->at = NULL;
}

/* {"metric": {LABEL: VALUE, ...}, "value": [TIME, "NUMBER"]} */
static void read_series(struct cursor *cursor, struct monitor_sample *sample)
{
    expect(cursor, '{');
    for (const char *key; (key = next_key(cursor));) {
        if (!strcmp(key, "metric")) {
            expect(cursor, '{');
            for (const char *name; (name = next_key(cursor));)
                monitor_sample_label(sample, name, read_string(cursor));
        } else if (!strcmp(key, "value") && consume(cursor, '[')) {
            cursor->at += strcspn(cursor->at, ",");
            expect(cursor, ',');
            sample->value = strtod(read_string(cursor), NULL);
            expect(cursor, ']');
        } else {
            json_decref(read_value(cursor));
        }
    }
}

bool monitor_vector_read(char *text, void (*take)(void *context, struct monitor_sample *sample),
                         void *context)
{
    struct cursor cursor = {text, text + strlen(text)};

    enter(&cursor, "data");
    enter(&cursor, "result");
    expect(&cursor, '[');
    while (cursor.at && !consume(&cursor, ']')) {
        struct monitor_sample sample = {.value = NAN};

        consume(&cursor, ',');
        read_series(&cursor, &sample);
        if (cursor.at)
            take(context, &sample);
    }
    return cursor.at;
}
