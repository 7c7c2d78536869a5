/* The ways in which a user chooses devices and hosts by name. */
#pragma once

#include <regex.h>

#include "monitor/model/model.h"

/* A pattern that a user gave. A zeroed one is absent. */
struct monitor_pattern {
    bool given;
    bool is_list;       /* it is read as a host list, and otherwise as a regular expression */
    bool ambiguous;     /* it could be read the other way */
    bool misread_range; /* a regular expression with [1-12], which there means 1 or 2 */
    char *text;
    regex_t compiled;
};

/*
 * Compiles an extended regular expression. It has to match a whole name, unless it starts with ^ or
 * ends with $. With `hosts`, a Slurm host list is taken too. Returns NULL, or what is wrong in a
 * static buffer.
 */
const char *monitor_pattern_compile(struct monitor_pattern *pattern, const char *text, bool hosts);
bool monitor_pattern_matches(const struct monitor_pattern *pattern, const char *name);

/* Whether the other reading of an ambiguous pattern would decide otherwise on `name`. */
bool monitor_pattern_readings_differ(const struct monitor_pattern *pattern, const char *name);

/* hostlist.c */
struct monitor_hostlist_form {
    bool valid;
    bool has_brackets, several; /* of numbers; of items */
    bool enumerates;            /* it has a range, or something after a comma */
    bool descends, long_range;  /* some range does; some range has a bound of several digits */
};

struct monitor_hostlist_form monitor_hostlist_examine(const char *text);

/* The list is valid. With `with_domain`, node1 also gives node1.example. */
bool monitor_hostlist_matches(const char *list, const char *name, bool with_domain);

/* Visits each name of a valid list while `visit` returns true. Returns whether it visited all. */
bool monitor_hostlist_expand(const char *list, bool (*visit)(void *context, const char *name),
                             void *context);
