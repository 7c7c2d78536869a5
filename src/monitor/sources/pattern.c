#include <stdlib.h>
#include <string.h>

#include "monitor/sources/local.h"

/* People bring \d from Prometheus, and POSIX would take it for the letter. */
static char *spell_out_digits(const char *text)
{
    char *result = monitor_allocate(strlen(text) * 3 + 1), *out = result;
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

const char *monitor_pattern_compile(struct monitor_pattern *pattern, const char *text)
{
    static char problem[128];

    if (pattern->given)
        return "it is given twice; join the patterns with |";
    if (!*text)
        return "the pattern is empty";
    char *plain = spell_out_digits(text);
    bool anchored = text[0] == '^' || text[strlen(text) - 1] == '$';
    char *whole = monitor_format("%s%s%s", anchored ? "" : "^(", plain, anchored ? "" : ")$");
    int error = regcomp(&pattern->compiled, whole, REG_EXTENDED | REG_NOSUB);

    free(plain);
    free(whole);
    pattern->given = !error;
    if (error)
        regerror(error, &pattern->compiled, problem, sizeof(problem));
    return error ? problem : NULL;
}

bool monitor_pattern_matches(const struct monitor_pattern *pattern, const char *name)
{
    return pattern->given && !regexec(&pattern->compiled, name, 0, NULL, 0);
}
