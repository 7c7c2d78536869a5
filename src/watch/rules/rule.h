/*
 * How a rule is written. It is a row of findings/table.c and one file here, which watches the
 * program's calls, keeps the stacks that a report may need, and reports:
 *
 *     qp->created = rules_stack_here();
 *     ...
 *     rules_report(RULE_QUEUE_FULL, RULE_ERROR,
 *                  RULES_STACKS({"posted", rules_stack_here()}, {"QP created", qp->created}),
 *                  "QP 0x%06x holds %u requests, and none is signalled", number, depth);
 *
 * Any thread may call these functions, with any lock held and from inside an allocator: they call
 * neither malloc nor the device, and leave errno alone.
 */
#pragma once

#include "watch/findings/table.h"

/* Stacks */

/* Equal stacks are one object, which lasts as long as the process. */
struct rules_stack;

/*
 * The calling thread's stack, without Verbena's frames. One that was seen before costs a few
 * nanoseconds a frame. NULL, which every function here accepts, on a thread of Verbena's own.
 */
const struct rules_stack *rules_stack_here(void);

/* Findings */

struct rules_site {
    const char *what; /* a few words in lower case, such as "posted"; NULL ends a list */
    const struct rules_stack *stack; /* the site is left out if this is NULL */
    bool incidental;                 /* findings that differ only in this stack are equal */
};

/* One to four sites, the offence first. Each is {what, stack} or RULES_INCIDENTAL(what, stack). */
#define RULES_STACKS(...) ((const struct rules_site[]){__VA_ARGS__, {0}})
#define RULES_INCIDENTAL(what, stack) \
    {                                 \
        what, stack, true             \
    }

/*
 * Puts a finding in the journal, where the process's death cannot lose it. So call it before the
 * offending call goes on. Findings with the same rule, severity, `format` and stacks are equal: a
 * repeat is only counted, in some 30 ns, and its text is never formatted. The text says what
 * happened, with the values, and has no final full stop; the table adds the effect and the remedy.
 */
void rules_report(enum rule_id rule, enum rule_severity severity, const struct rules_site *sites,
                  const char *format, ...) UTIL_PRINTF(4, 5);

/*
 * The same, where a string among the arguments says what the mistake is. Findings are then equal
 * only if their texts differ in nothing but numbers, so every repeat is formatted.
 */
void rules_report_by_text(enum rule_id rule, enum rule_severity severity,
                          const struct rules_site *sites, const char *format, ...)
    UTIL_PRINTF(4, 5);

/* Tells the summary that a rule is blind in this process, wholly or in part. Once for a `format`.
 */
void rules_not_applied(enum rule_id rule, const char *format, ...) UTIL_PRINTF(2, 3);

/*
 * Hands the command a fact of at most FINDINGS_MAX_NOTE bytes, for a rule that it applies itself
 * across processes. Returns false if there is no more room for notes.
 */
bool rules_note(enum rule_id rule, const struct rules_stack *stack, const void *bytes, size_t size);

/* A note that ends an earlier one. It has room when others have none, so that nothing stays open.
 */
bool rules_closing_note(enum rule_id rule, const void *bytes, size_t size);

/* Memory */

/* Zeroed memory that does not come from the program's malloc, or NULL. Freeing takes its size. */
void *rules_allocate(size_t size);
void *rules_allocate_raw(size_t size); /* not zeroed */
void rules_free(void *memory, size_t size);
/* Whether the calling thread is inside one of those, as a signal's handler can be. */
bool rules_is_allocating(void);
