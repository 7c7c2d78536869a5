/* What parse.c and values.c share. Each fault_take function first steps over blanks. */
#pragma once

#include "device/fault/spec.h"

#define BLANKS " \t\r\n"
#define SEPARATORS ",;" BLANKS
#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

struct fault_parser {
    const char *item; /* the start of the current one */
    const char *at;
    const struct fault_use *use;
    struct fault_spec *spec;
    struct fault_problem *problem;
};

/* Blames the current item. Returns false. */
bool fault_refuse(struct fault_parser *parser, const char *format, ...) UTIL_PRINTF(2, 3);

/* Whatever the case. */
bool fault_is_word(struct fault_word word, const char *known);

/* Steps over the character if it comes next. */
bool fault_take(struct fault_parser *parser, char character);

/* Letters, digits, _ and -. It may be empty. */
struct fault_word fault_take_word(struct fault_parser *parser);

bool fault_take_integer(struct fault_parser *parser, uint64_t *value);

/* These two refuse what they cannot take. */
bool fault_take_chance(struct fault_parser *parser, uint32_t *chance);
bool fault_take_time(struct fault_parser *parser, uint64_t *time);
