/* Whether a thread that waits will wait for ever. Call these with watch.lock. */
#pragma once

#include "watch/rules/rule.h"

/* A zeroed one has not begun. */
struct rules_stall {
    uint64_t last, lasted;
    uint64_t suspicion; /* its number, while one is noted */
    unsigned hopeless;  /* ticks in a row on which no other thread could act */
    bool told;
};

enum rules_company {
    RULES_ALONE,   /* the program has no other thread */
    RULES_BLOCKED, /* the others all wait, with no timeout, for a lock, a thread or a verb */
    RULES_ACTIVE,
};

enum rules_company rules_company_of(uint32_t thread);

/* Also true if that cannot be told. */
bool rules_is_readable(int descriptor);

enum rules_stage {
    RULES_UNDECIDED,
    RULES_SUSPECT,  /* it has lasted long enough for rules_stall_suspect */
    RULES_OVERDUE,  /* it has lasted for `patience`, but another thread could still end it */
    RULES_HOPELESS, /* no thread can end it */
};

/* On each tick while `thread` waits. After either of the last two, it is undecided until it ends.
 */
enum rules_stage rules_stall_go_on(struct rules_stall *stall, uint32_t thread, uint64_t now,
                                   uint64_t patience);

/* Makes it an error if the process ends, however that is, before the stall does. */
void rules_stall_suspect(struct rules_stall *stall, enum rule_id rule,
                         const struct rules_stack *stack, const char *text);

/* Takes that back, as when the error is reported in full. */
void rules_stall_withdraw(struct rules_stall *stall, enum rule_id rule);

void rules_stall_end(struct rules_stall *stall, enum rule_id rule);
