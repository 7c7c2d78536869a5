#include "watch/report/suppress.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/util/text.h"
#include "shipped.h"
#include "watch/findings/table.h"

#define BLANKS " \t"
#define FORM "a line is 'RULE function PATTERN' or 'RULE library PATTERN'"

enum {
    LARGEST_FILE = 4 << 20
};

struct source {
    struct report_suppressions *all;
    const char *path;
    unsigned line;
};

static UTIL_PRINTF(2, 3) bool refuse(const struct source *source, const char *format, ...)
{
    char cause[480];

    UTIL_FORMAT(cause, format);
    if (source->line)
        snprintf(source->all->problem, sizeof(source->all->problem), "%s, line %u: %s",
                 source->path ?: "the shipped suppressions", source->line, cause);
    else
        snprintf(source->all->problem, sizeof(source->all->problem), "%s: %s", source->path, cause);
    return false;
}

/* A comment starts a line or follows a blank. The name of a C++ lambda has a '#' too. */
static void cut_comment_and_blanks(char *line)
{
    for (char *at = line; (at = strchr(at, '#')); at++)
        if (at == line || strchr(BLANKS, at[-1]))
            *at = '\0';
    for (size_t length = strlen(line); length && strchr(BLANKS, line[length - 1]);)
        line[--length] = '\0';
}

static bool starts_with(const char *text, const char *prefix)
{
    return text && !strncmp(text, prefix, strlen(prefix));
}

static char *next_word(char **rest)
{
    char *word = *rest + strspn(*rest, BLANKS), *end = word + strcspn(word, BLANKS);

    *rest = end + strspn(end, BLANKS);
    *end = '\0';
    return word;
}

static char *unquote(char *text)
{
    size_t length = strlen(text);

    if (length < 2 || !strchr("\"'", text[0]) || text[length - 1] != text[0])
        return text;
    text[length - 1] = '\0';
    return text + 1;
}

static bool names_a_rule(const char *pattern)
{
    for (unsigned i = 0; i < RULE_COUNT; i++)
        if (!fnmatch(pattern, rule_table[i].name, FNM_CASEFOLD))
            return true;
    return false;
}

static bool add_line(const struct source *source, char *line)
{
    struct report_suppressions *all = source->all;

    cut_comment_and_blanks(line);
    line += strspn(line, BLANKS);
    if (starts_with(line, REPORT_SUPPRESS_LABEL))
        line += strlen(REPORT_SUPPRESS_LABEL);
    const char *rule = next_word(&line), *kind = next_word(&line), *pattern = unquote(line);
    bool library = !strcasecmp(kind, "library");

    if (!rule[0])
        return true;
    if (!kind[0] && strpbrk(rule, ":,;="))
        return refuse(source, "'%.100s' is one word; " FORM, rule);
    if (!names_a_rule(rule))
        return refuse(source, "there is no rule '%.100s'; 'verbena check --rules' lists them",
                      rule);
    if (!kind[0])
        return refuse(source, "nothing follows the rule; " FORM);
    if (!library && strcasecmp(kind, "function") != 0)
        return refuse(source, "'%.100s' is neither 'function' nor 'library'; " FORM, kind);
    if (!pattern[0])
        return refuse(source, "the name of a %s is missing; * stands for any", kind);

    struct report_suppression *entry = malloc(sizeof(*entry) + strlen(rule) + strlen(pattern) + 2);
    if (!entry)
        return refuse(source, "out of memory");
    *entry = (struct report_suppression){.rule = (char *)(entry + 1),
                                         .library = library,
                                         .file = source->path,
                                         .line = source->line};
    entry->pattern = stpcpy(entry->rule, rule) + 1;
    stpcpy(entry->pattern, pattern);
    *(all->last ? &all->last->next : &all->first) = entry;
    all->last = entry;
    return true;
}

static bool add_text(struct source *source, char *text)
{
    /* A web page shows a blank as a no-break space, and a copied line keeps it. */
    for (char *at = text; (at = strstr(at, "\xc2\xa0"));) {
        *at++ = ' ';
        *at = ' ';
    }
    while (*text) {
        char *line = text, *end = line + strcspn(line, "\r\n");

        text = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
        *end = '\0';
        source->line++;
        if (!add_line(source, line + (strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3)))
            return false;
    }
    return true;
}

bool report_suppressions_read(struct report_suppressions *all, const char *path)
{
    struct source source = {all, path, 0};
    FILE *file = fopen(path, "re");
    char *text = file ? calloc(1, LARGEST_FILE + 2) : NULL;
    size_t length = text ? fread(text, 1, LARGEST_FILE + 1, file) : 0;
    bool good;

    if (!text || ferror(file))
        good = refuse(&source, "%s", strerror(errno));
    else if (length > LARGEST_FILE)
        good = refuse(&source, "it is larger than %d MiB", LARGEST_FILE >> 20);
    else if (!util_is_text(text, length))
        good = refuse(&source, "it is not plain text; if it is UTF-16, save it as UTF-8");
    else
        good = add_text(&source, text);
    if (file)
        fclose(file);
    free(text);
    return good;
}

bool report_suppressions_add_shipped(struct report_suppressions *all)
{
    char text[] = {SHIPPED_SUPPRESSIONS 0};

    return add_text(&(struct source){all, NULL, 0}, text);
}

void report_suppressions_free(struct report_suppressions *all)
{
    while (all->first) {
        struct report_suppression *entry = all->first;

        all->first = entry->next;
        free(entry);
    }
    all->last = NULL;
}

/* The length of a C++ function's name without its parameters. */
static size_t name_length(const char *function)
{
    const char *at = strrchr(function, ')');

    if (at && strstr(at, "::"))
        return strlen(function);
    for (int depth = 0; at && at > function; at--)
        if (!(depth += (*at == ')') - (*at == '(')))
            return (size_t)(at - function);
    return strlen(function);
}

static bool names_function(const char *pattern, const char *function)
{
    char bare[PATH_MAX];

    if (!function)
        return false;
    snprintf(bare, sizeof(bare), "%.*s", (int)name_length(function), function);
    return !strcmp(pattern, function) || !fnmatch(pattern, function, 0) ||
           !fnmatch(pattern, bare, 0);
}

/* libfoo.so also names libfoo.so.1.2. */
static bool names_library(const char *pattern, const char *path)
{
    char bare[PATH_MAX];

    if (!path)
        return false;
    const char *name = strchr(pattern, '/') ? path : basename(path),
               *version = strstr(name, ".so.");
    snprintf(bare, sizeof(bare), "%.*s", version ? (int)(version - name) + 3 : 0, name);
    return !fnmatch(pattern, name, 0) || (version && !fnmatch(pattern, bare, 0));
}

static bool covers(const struct report_suppression *entry, const struct report_finding *finding)
{
    if (fnmatch(entry->rule, finding->rule->name, FNM_CASEFOLD))
        return false;
    for (unsigned i = 0; i < finding->stack_count; i++) {
        const struct report_stack *stack = &finding->stacks[i];

        for (const struct report_frame *at = stack->frames; at < stack->frames + stack->count; at++)
            if (entry->library ? names_library(entry->pattern, at->library)
                               : names_function(entry->pattern, at->function))
                return true;
    }
    return !strcmp(entry->pattern, "*");
}

struct report_suppression *report_suppressions_match(const struct report_suppressions *all,
                                                     const struct report_finding *finding)
{
    struct report_suppression *entry = all->first;

    while (entry && !covers(entry, finding))
        entry = entry->next;
    return entry;
}

static void put_pattern(FILE *out, const char *kind, const char *name, size_t length)
{
    fprintf(out, " %s ", kind);
    for (size_t i = 0; i < length; i++) {
        if (strchr("*?[\\", name[i]) || (name[i] == '#' && (!i || name[i - 1] == ' ')))
            fputc('\\', out);
        fputc(name[i], out);
    }
}

/* A line that named such a frame would hide the same mistake all over the program. */
static bool is_in_standard_library(const struct report_frame *frame)
{
    return starts_with(frame->function, "std::") || starts_with(frame->function, "__gnu_cxx::") ||
           (frame->file && strstr(frame->file, "/include/c++/")) ||
           (frame->library && starts_with(basename(frame->library), "libstdc++."));
}

static const struct report_frame *first_own_frame(const struct report_stack *stack)
{
    for (unsigned i = 0; i < stack->count; i++)
        if (!is_in_standard_library(&stack->frames[i]))
            return &stack->frames[i];
    return stack->frames;
}

void report_suggest_suppression(FILE *out, const struct report_finding *finding)
{
    const struct report_stack *stack = finding->stacks, *end = stack + finding->stack_count;

    while (stack < end && !stack->count)
        stack++;
    const struct report_frame *frame = stack < end ? first_own_frame(stack) : NULL;

    fputs(finding->rule->name, out);
    if (frame && frame->function)
        put_pattern(out, "function", frame->function, name_length(frame->function));
    else if (frame && frame->library)
        put_pattern(out, "library", basename(frame->library), strlen(basename(frame->library)));
    else
        fputs(" function *", out);
}
