#include "watch/report/print.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "watch/findings/table.h"
#include "watch/report/suppress.h"

enum {
    WIDTH = 96
};

/* Its later lines are indented further. */
static void print_paragraph(FILE *out, const char *label, const char *text)
{
    int column = fprintf(out, "  %s", label);

    for (int length; (length = (int)strcspn(text += strspn(text, " "), " ")); text += length) {
        if (column + 1 + length > WIDTH)
            column = fprintf(out, "\n   ") - 1;
        column += fprintf(out, " %.*s", length, text);
    }
    fputc('\n', out);
}

/* A path below the current folder is shown from there. */
static const char *shortened(const char *path)
{
    char folder[PATH_MAX];
    size_t length = getcwd(folder, sizeof(folder)) ? strlen(folder) : 0;

    return length > 1 && !strncmp(path, folder, length) && path[length] == '/' ? path + length + 1
                                                                               : path;
}

static void print_frame(FILE *out, unsigned number, const struct report_frame *frame)
{
    fprintf(out, "    #%u", number);
    if (frame->function)
        fprintf(out, " %s", frame->function);
    if (frame->file && frame->line)
        fprintf(out, " at %s:%d\n", shortened(frame->file), frame->line);
    else if (frame->library)
        fprintf(out, " in %s+0x%" PRIx64 "%s\n", shortened(frame->library), frame->offset,
                frame->replaced ? " (the file has been replaced or cannot be read)" : "");
    else
        fprintf(out, " at 0x%" PRIx64 "\n", frame->offset);
}

void report_print_finding(FILE *out, const struct report_finding *finding)
{
    bool has_line = !finding->stack_count;

    fprintf(out, "verbena: %s: %s, in process %d (%s)\n  %s\n",
            rule_severity_name(finding->severity), finding->rule->name, finding->pid,
            finding->program, finding->text);
    for (unsigned i = 0; i < finding->stack_count; i++) {
        const struct report_stack *stack = &finding->stacks[i];

        fprintf(out, "  %s:\n", stack->what);
        for (unsigned k = 0; k < stack->count; k++) {
            print_frame(out, k, &stack->frames[k]);
            has_line = has_line || stack->frames[k].line || stack->frames[k].replaced;
        }
    }
    if (!has_line)
        fputs("  For files and lines, build with -g or install the debugging symbols.\n", out);
    print_paragraph(out, "On an adapter:", finding->rule->effect);
    print_paragraph(out, "To mend it:", finding->rule->remedy);
    fputs("  " REPORT_SUPPRESS_LABEL " ", out);
    report_suggest_suppression(out, finding);
    fputs("\n\n", out);
}

void report_print_rules(FILE *out)
{
    static const char *const places[] = {
        [RULE_NEEDS_LAYER] = "on any device",
        [RULE_NEEDS_PEER] = "on Verbena's device, or with both ends under one check",
    };

    for (const struct rule *rule = rule_table; rule < rule_table + RULE_COUNT; rule++) {
        fprintf(out, "%s: %s, %s\n", rule->name, rule_severity_name(rule->severity),
                places[rule->needs]);
        print_paragraph(out, " ", rule->mistake);
    }
}
