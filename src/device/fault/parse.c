/* The grammar of --fault. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "common/util/units.h"
#include "device/fault/fault.h"

#define BLANKS " \t\r\n"
#define SEPARATORS ",;" BLANKS
#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define MAX_DELAY (10 * UTIL_SECOND)
#define MAX_TIME (UTIL_SECOND * 3600 * 24 * 365)

struct parser {
    const char *item; /* the start of the current KEY=VALUE */
    const char *at;
    struct fault_spec *spec;
    struct fault_problem *problem;
};

/* Blames the current item. Returns false. */
UTIL_PRINTF(2, 3) static bool refuse(struct parser *parser, const char *format, ...)
{
    size_t length = (size_t)(parser->at - parser->item) + strcspn(parser->at, ",;");
    char *text = parser->problem->text;
    char item[64];
    va_list arguments;
    int used = snprintf(text, sizeof(parser->problem->text),
                        "'%s': ", util_text_printable(item, sizeof(item), parser->item, length));

    va_start(arguments, format);
    vsnprintf(text + used, sizeof(parser->problem->text) - (size_t)used, format, arguments);
    va_end(arguments);
    return false;
}

static void skip_blanks(struct parser *parser)
{
    parser->at += strspn(parser->at, BLANKS);
}

/* Steps over the character, and blanks before it, if it comes next. */
static bool take(struct parser *parser, char character)
{
    const char *at = parser->at + strspn(parser->at, BLANKS);

    if (*at != character)
        return false;
    parser->at = at + 1;
    return true;
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncasecmp(text, word, length) == 0;
}

/* strtod would follow the locale of the program that we are loaded into. */
static bool take_decimal(struct parser *parser, double *value)
{
    double scale = 1;
    bool any = false, fraction = false;

    skip_blanks(parser);
    for (*value = 0;; parser->at++) {
        if (*parser->at >= '0' && *parser->at <= '9') {
            any = true;
            if (fraction)
                *value += (*parser->at - '0') * (scale /= 10);
            else
                *value = *value * 10 + (*parser->at - '0');
        } else if (*parser->at == '.' && !fraction) {
            fraction = true;
        } else {
            return any;
        }
    }
}

static bool has_decimal_comma(const struct parser *parser)
{
    return parser->at[0] == ',' && strspn(parser->at + 1, DIGITS) > 0;
}

static bool refuse_decimal_comma(struct parser *parser)
{
    parser->at++;
    return refuse(parser, "a comma separates faults; write fractions with a point, as in 0.5");
}

static bool take_integer(struct parser *parser, uint64_t *value)
{
    char digits[32];

    skip_blanks(parser);
    size_t length = strspn(parser->at, DIGITS LETTERS);
    if (length >= sizeof(digits))
        return false;
    memcpy(digits, parser->at, length);
    digits[length] = '\0';
    parser->at += length;
    return util_text_number(digits, UINT64_MAX, value);
}

static bool take_chance(struct parser *parser, uint32_t *chance)
{
    double percent;

    if (!take_decimal(parser, &percent))
        return refuse(parser, "expected a percentage from 0%% to 100%%, such as 1%% or 0.05%%");
    if (has_decimal_comma(parser))
        return refuse_decimal_comma(parser);
    if (!take(parser, '%') && percent != 0)
        return refuse(parser, "the number needs a percent sign: one packet in a hundred is 1%%");
    if (percent > 100)
        return refuse(parser, "a share of the packets is at most 100%%");
    *chance = (uint32_t)(percent * (FAULT_CERTAIN / 100.0) + 0.5);
    if (percent != 0 && *chance == 0)
        return refuse(parser, "the smallest share is 0.0000001%%");
    return true;
}

static bool take_time(struct parser *parser, uint64_t *time)
{
    double value;

    if (!take_decimal(parser, &value))
        return refuse(parser, "expected a time, such as 500us, 2ms or 1.5s");
    if (has_decimal_comma(parser))
        return refuse_decimal_comma(parser);

    const char *unit = parser->at + strspn(parser->at, BLANKS);
    size_t length = strcspn(unit, "+" SEPARATORS);
    uint64_t size = util_time_unit(unit, length);

    *time = 0;
    if (!size)
        return value == 0 ||
               refuse(parser, "a time needs one of the units ns, us, ms, s, min, h and d");
    parser->at = unit + length;
    value = value * (double)size + 0.5;
    if (value > (double)MAX_TIME)
        return refuse(parser, "a time is at most a year");
    *time = (uint64_t)value;
    return true;
}

static bool parse_loss(struct parser *parser)
{
    return take_chance(parser, &parser->spec->loss);
}

static bool parse_duplicate(struct parser *parser)
{
    return take_chance(parser, &parser->spec->duplicate);
}

static bool parse_reorder(struct parser *parser)
{
    return take_chance(parser, &parser->spec->reorder);
}

static bool parse_corrupt(struct parser *parser)
{
    return take_chance(parser, &parser->spec->corrupt);
}

static bool parse_delay(struct parser *parser)
{
    if (!take_time(parser, &parser->spec->delay))
        return false;
    return parser->spec->delay <= MAX_DELAY || refuse(parser, "a delay is at most 10s");
}

static bool parse_seed(struct parser *parser)
{
    parser->spec->seeded = true;
    return take_integer(parser, &parser->spec->seed) ||
           refuse(parser, "a seed is a whole number of at most 64 bits");
}

static bool parse_down(struct parser *parser)
{
    struct fault_spec *spec = parser->spec;
    struct fault_outage outage = {.up = UTIL_NEVER};
    uint64_t length = 0;

    if (!take_time(parser, &outage.down))
        return false;
    if (take(parser, '+')) {
        if (!take_time(parser, &length))
            return false;
        if (length == 0)
            return refuse(parser, "the time after + is how long the port stays down, so not 0");
        outage.up = outage.down + length;
    }
    if (spec->outage_count == FAULT_MAX_OUTAGES)
        return refuse(parser, "the port can go down at most %d times", FAULT_MAX_OUTAGES);
    for (unsigned i = 0; i < spec->outage_count; i++)
        if (outage.down <= spec->outages[i].up && spec->outages[i].down <= outage.up)
            return refuse(parser, "another down= has the port down in that time");

    unsigned place = spec->outage_count++;

    for (; place > 0 && spec->outages[place - 1].down > outage.down; place--)
        spec->outages[place] = spec->outages[place - 1];
    spec->outages[place] = outage;
    return true;
}

/* Takes a verb's name, with or without "ibv_". */
static bool take_verb(struct parser *parser, enum fault_verb *verb)
{
    skip_blanks(parser);

    const char *name = parser->at;
    size_t length = strspn(name, LETTERS DIGITS "_");

    parser->at += length;
    if (length == 0)
        return refuse(parser, "expected a verb and the number of its call, as in ibv_reg_mr:3");
    for (*verb = 0; *verb < FAULT_VERB_COUNT; ++*verb) {
        const char *known = fault_verb_name(*verb);

        if (is_word(name, length, known) || is_word(name, length, known + strlen("ibv_")))
            return true;
    }
    for (*verb = 0; *verb < FAULT_VERB_COUNT; ++*verb) {
        const char *known = fault_verb_name(*verb);

        if (length > strlen("ibv_") &&
            strncasecmp(name, known, UTIL_MIN(length, strlen(known))) == 0)
            return refuse(parser, "no such verb; did you mean %s, which counts its variants too?",
                          known);
    }
    return refuse(parser, "that is not a verb that can be made to fail, as ibv_reg_mr, "
                          "ibv_create_qp and ibv_post_send are; docs/faults.md lists them all");
}

static bool parse_fail(struct parser *parser)
{
    struct fault_spec *spec = parser->spec;
    struct fault_failure failure = {0};

    if (!take_verb(parser, &failure.verb))
        return false;

    const char *name = fault_verb_name(failure.verb);

    if (!take(parser, ':') || !take_integer(parser, &failure.first))
        return refuse(parser, "say which call fails: %s:3 is the third, %s:3+ all from the third",
                      name, name);
    if (failure.first == 0)
        return refuse(parser, "calls are counted from 1");
    failure.last = take(parser, '+') ? UINT64_MAX : failure.first;
    if (spec->failure_count == FAULT_MAX_FAILURES)
        return refuse(parser, "there can be at most %d fail= items", FAULT_MAX_FAILURES);
    spec->failures[spec->failure_count++] = failure;
    return true;
}

static const struct key {
    const char *name, *other_name, *example;
    bool (*parse)(struct parser *parser);
    bool repeats;
} keys[] = {
    {"loss", "drop", "1%", parse_loss, false},   {"dup", "duplicate", "1%", parse_duplicate, false},
    {"reorder", "", "1%", parse_reorder, false}, {"corrupt", "", "1%", parse_corrupt, false},
    {"delay", "", "2ms", parse_delay, false},    {"seed", "", "7", parse_seed, false},
    {"down", "", "5s+2s", parse_down, true},     {"fail", "", "ibv_reg_mr:3", parse_fail, true},
};

/* `seen` has a bit for each key. */
static bool parse_item(struct parser *parser, unsigned *seen)
{
    size_t length = strspn(parser->at, LETTERS DIGITS "_-");
    const struct key *key = NULL;

    parser->item = parser->at;
    for (size_t i = 0; length && i < UTIL_COUNT(keys); i++)
        if (is_word(parser->at, length, keys[i].name) ||
            is_word(parser->at, length, keys[i].other_name))
            key = &keys[i];
    parser->at += length;
    if (!key)
        return refuse(parser, "no such fault; there are loss, dup, reorder, corrupt, delay, seed, "
                              "down and fail");
    if (!take(parser, '='))
        return refuse(parser, "expected = and a value, as in %s=%s", key->name, key->example);
    if (*seen & 1U << (key - keys) && !key->repeats)
        return refuse(parser, "%s is given twice", key->name);
    *seen |= 1U << (key - keys);
    if (!key->parse(parser))
        return false;
    if (*parser->at && !strchr(SEPARATORS, *parser->at))
        return refuse(parser,
                      "unexpected text after the value; write it as in %s=%s, with a "
                      "comma before the next fault",
                      key->name, key->example);
    return true;
}

bool fault_parse(const char *text, bool over_tcp, struct fault_spec *spec,
                 struct fault_problem *problem)
{
    struct parser parser = {.at = text, .spec = spec, .problem = problem};
    unsigned seen = 0;

    *spec = (struct fault_spec){0};
    while (*(parser.at += strspn(parser.at, SEPARATORS))) {
        if (!parse_item(&parser, &seen))
            return false;
        if (over_tcp && (spec->loss || spec->duplicate || spec->reorder))
            return refuse(&parser, "iWARP runs on TCP, which hides loss, duplication and "
                                   "reordering; use corrupt, delay or down, or --transport roce");
    }
    if (!seen)
        snprintf(problem->text, sizeof(problem->text),
                 "no fault is named; an example is loss=1%%,delay=2ms");
    return seen != 0;
}
