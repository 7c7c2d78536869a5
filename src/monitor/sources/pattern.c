#include "monitor/sources/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* People bring \d from Prometheus, and POSIX would take it for the letter. */
static char *spell_out_digits(const char *text)
{
    char *result = util_allocate(strlen(text) * 3 + 1), *out = result;
    bool in_brackets = false;

    for (; *text; text++) {
        if (text[0] == '\\' && text[1] == 'd') {
            out = stpcpy(out, in_brackets ? "0-9" : "[0-9]");
            text++;
            continue;
        }
        if (text[0] == '\\' && text[1])
            *out++ = *text++;
        else if (*text == '[' || *text == ']')
            in_brackets = *text == '[';
        *out++ = *text;
    }
    return result;
}

static const char *compile_regex(regex_t *compiled, const char *text)
{
    static char problem[128];
    char *plain = spell_out_digits(text);
    bool anchored = text[0] == '^' || text[strlen(text) - 1] == '$';
    char *whole = monitor_format("%s%s%s", anchored ? "" : "^(", plain, anchored ? "" : ")$");
    int error = regcomp(compiled, whole, REG_EXTENDED | REG_NOSUB);

    free(plain);
    free(whole);
    if (error)
        regerror(error, compiled, problem, sizeof(problem));
    return error ? problem : NULL;
}

const char *monitor_pattern_compile(struct monitor_pattern *pattern, const char *text, bool hosts)
{
    if (pattern->given)
        return "it is given twice; join the patterns with |";
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    if (!length)
        return "the pattern is empty";
    pattern->text = monitor_format("%.*s", (int)length, text);

    struct monitor_hostlist_form form = monitor_hostlist_examine(pattern->text);
    form.valid &= hosts;
    if (form.valid && form.descends)
        return "a range of a host list goes from the lower number to the higher";
    /* No name has a comma or a blank, so several items are no regular expression. */
    const char *problem =
        form.valid && form.several ? "" : compile_regex(&pattern->compiled, pattern->text);
    /* Slurm writes node12 and never node[12], so that stays node1 or node2. */
    pattern->is_list = form.valid && form.enumerates;
    pattern->ambiguous = form.valid && form.has_brackets && !problem;
    pattern->misread_range = form.long_range && !pattern->is_list;
    pattern->given = pattern->is_list || !problem;
    return pattern->given ? NULL : problem;
}

static bool regex_matches(const struct monitor_pattern *pattern, const char *name)
{
    return !regexec(&pattern->compiled, name, 0, NULL, 0);
}

bool monitor_pattern_matches(const struct monitor_pattern *pattern, const char *name)
{
    return pattern->is_list ? monitor_hostlist_matches(pattern->text, name, true)
                            : pattern->given && regex_matches(pattern, name);
}

bool monitor_pattern_readings_differ(const struct monitor_pattern *pattern, const char *name)
{
    return pattern->ambiguous &&
           regex_matches(pattern, name) != monitor_hostlist_matches(pattern->text, name, false);
}
