/*
 * Further shapes of a mistake, and legal programs that resemble it. test_cases.py finds them here:
 *
 *     BROKEN(name, "rule", "TAGS") { ... }    gets that rule, at the lines marked as reported
 *     LEGAL(name, "TAGS") { ... }             gets no error
 *
 * subjects.py lists the tags. Run one as: rules_FILE NAME [--wr] [--threads]
 */
#pragma once

#include "start.h"

struct rule_case {
    const char *name;
    void (*function)(void);
    const struct rule_case *next;
};

static const struct rule_case *all_cases;

#define LEGAL(name, tags)                                     \
    static void name(void);                                   \
    __attribute__((constructor)) static void add_##name(void) \
    {                                                         \
        static struct rule_case entry = {#name, name, NULL};  \
        entry.next = all_cases;                               \
        all_cases = &entry;                                   \
    }                                                         \
    static void name(void)

#define BROKEN(name, rule, tags) LEGAL(name, tags)

int main(int argc, char **argv)
{
    for (const struct rule_case *each = all_cases; each && argc > 1; each = each->next)
        if (!strcmp(each->name, argv[1]))
            return start(each->function, argv + 2);
    errx(2, "name a case");
}
