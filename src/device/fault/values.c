/* The words, numbers, shares and times of a SPEC. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "common/util/units.h"
#include "device/fault/parser.h"

#define MAX_TIME (UTIL_SECOND * 3600 * 24 * 365)

bool fault_refuse(struct fault_parser *parser, const char *format, ...)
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

static void skip_blanks(struct fault_parser *parser)
{
    parser->at += strspn(parser->at, BLANKS);
}

bool fault_take(struct fault_parser *parser, char character)
{
    const char *at = parser->at + strspn(parser->at, BLANKS);

    if (*at != character)
        return false;
    parser->at = at + 1;
    return true;
}

bool fault_is_word(struct fault_word word, const char *known)
{
    return strlen(known) == word.length && strncasecmp(word.text, known, word.length) == 0;
}

/* strtod would follow the locale of the program that we are loaded into. */
static bool take_decimal(struct fault_parser *parser, double *value)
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

static bool has_decimal_comma(const struct fault_parser *parser)
{
    return parser->at[0] == ',' && strspn(parser->at + 1, DIGITS) > 0;
}

static bool refuse_decimal_comma(struct fault_parser *parser)
{
    parser->at++;
    return fault_refuse(parser,
                        "a comma separates faults; write fractions with a point, as in 0.5");
}

bool fault_take_integer(struct fault_parser *parser, uint64_t *value)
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

bool fault_take_chance(struct fault_parser *parser, uint32_t *chance)
{
    double percent;

    if (!take_decimal(parser, &percent))
        return fault_refuse(parser,
                            "expected a percentage from 0%% to 100%%, such as 1%% or 0.05%%");
    if (has_decimal_comma(parser))
        return refuse_decimal_comma(parser);
    if (!fault_take(parser, '%') && percent != 0)
        return fault_refuse(parser,
                            "the number needs a percent sign: one packet in a hundred is 1%%");
    if (percent > 100)
        return fault_refuse(parser, "a share of the packets is at most 100%%");
    *chance = (uint32_t)(percent * (FAULT_CERTAIN / 100.0) + 0.5);
    if (percent != 0 && *chance == 0)
        return fault_refuse(parser, "the smallest share is 0.0000001%%");
    return true;
}

bool fault_take_time(struct fault_parser *parser, uint64_t *time)
{
    double value;

    if (!take_decimal(parser, &value))
        return fault_refuse(parser, "expected a time, such as 500us, 2ms or 1.5s");
    if (has_decimal_comma(parser))
        return refuse_decimal_comma(parser);

    const char *unit = parser->at + strspn(parser->at, BLANKS);
    size_t length = strcspn(unit, "+@" SEPARATORS);
    uint64_t size = util_time_unit(unit, length);

    *time = 0;
    if (!size)
        return value == 0 ||
               fault_refuse(parser, "a time needs one of the units ns, us, ms, s, min, h and d");
    parser->at = unit + length;
    value = value * (double)size + 0.5;
    if (value > (double)MAX_TIME)
        return fault_refuse(parser, "a time is at most a year");
    *time = (uint64_t)value;
    return true;
}

struct fault_word fault_take_word(struct fault_parser *parser)
{
    skip_blanks(parser);

    struct fault_word word = {parser->at, strspn(parser->at, LETTERS DIGITS "_-")};

    parser->at += word.length;
    return word;
}
